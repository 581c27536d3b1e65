"""Loads the model, and prepares it as the options say."""

import gc
from pathlib import Path
from typing import Any

import torch
import transformers

from torch_ops import qat
from torch_ops._cli.quantize.options import Options, Refusal
from torch_ops.qat.recipes import NAMED

LORA_RANK = 32


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def outline(options: Options) -> Any:
    """Returns the prepared model without any values, which shows whether the recipe fits it."""
    try:
        config = transformers.AutoConfig.from_pretrained(options.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Refusal(f"MODEL {options.model} cannot be loaded: {_first_line(error)}") from error
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_encoder or config.is_encoder_decoder or not is_causal:
        raise Refusal(f"MODEL is a {config.model_type}, which is not a causal language model")
    if getattr(config, "quantization_config", None) is not None:
        raise Refusal("MODEL is quantized already: start from the model in floating point")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    try:
        return qat.prepare(model, options.recipe, ignore=options.ignore)
    except ValueError as error:
        reason = str(error).removeprefix("torch_ops.qat.prepare: ")
        raise Refusal(
            f"--recipe {options.recipe}: {reason.replace('to ignore', 'with --ignore')}"
        ) from error


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Refusal(f"MODEL's tokenizer cannot be loaded: {_first_line(error)}") from error
    # For some architectures, transformers makes an empty tokenizer if it finds no files.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise Refusal(f"MODEL {name} has no tokenizer: save one in its folder")
    return tokenizer


def load(name: str | Path) -> Any:
    """Returns a model on the CPU, in the dtypes in which it is stored."""
    from safetensors import SafetensorError

    try:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            name, output_loading_info=True, trust_remote_code=False
        )
    except (OSError, SafetensorError) as error:
        raise Refusal(f"the weights of {name} cannot be loaded: {_first_line(error)}") from error
    if found["missing_keys"]:
        raise Refusal(f"{name} lacks the weight {min(found['missing_keys'])} of a language model")
    return model


def load_export(folder: str | Path, recipe: str) -> Any:
    """Loads the result. Transformers leaves many activations unrounded, and would flatter it."""
    return load(folder) if NAMED[recipe].activations is None else qat.load(folder).eval()


def placed(model: Any, device: torch.device) -> Any:
    """Moves a model to the device. Most CPUs are slow in 16 bits, so there it gets float32."""
    if device.type == "cpu":
        widen(model)
    return model.to(device)


def widen(model: Any) -> None:
    for parameter in model.parameters():
        parameter.data = parameter.data.float()


def with_adapters(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
