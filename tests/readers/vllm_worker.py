"""Loads checkpoints with vLLM's own loader, in a process of its own. `vllm_reader.py` starts it.

The arguments are a compute capability and a scratch folder. For each checkpoint that a line of the
input names, it saves what vLLM holds in the scratch folder, and answers with an empty line. A line
may also name a file with a tensor, which vLLM then rounds.
"""

import os
import sys
import traceback
from pathlib import Path

import torch
import vllm_card
import vllm_weights

_WEIGHTS = "weight", "w13_weight", "w2_weight"


def watch_kernels():
    """Returns a dict that will tell, by a kernel's name, what that kernel rounds its inputs to."""
    from vllm.model_executor.layers.quantization.utils import quant_utils

    check, inputs = quant_utils.check_activation_quant_fallback, {}
    names = {
        quant_utils.kInt8DynamicTokenSym: "int8 per token",
        quant_utils.kFp8DynamicTokenSym: "e4m3 per token",
        quant_utils.kFp8Dynamic128Sym: "e4m3 in groups of 128",
        quant_utils.kNvfp4Dynamic: "nvfp4",
        quant_utils.kMxfp4Dynamic: "mxfp4",
        quant_utils.kMxfp8Dynamic: "mxfp8",
    }

    def check_and_note(kernel, requested_key, executed_key):
        inputs[kernel] = executed_key and names.get(executed_key, str(executed_key))
        return check(kernel, requested_key, executed_key)

    for name, module in [*sys.modules.items()]:
        if name.startswith("vllm.") and vars(module).get(check.__name__) is check:
            setattr(module, check.__name__, check_and_note)
    return inputs


def spoil(model):
    """Fills the parameters with NaN or nonsense, since vLLM does not notice a missing tensor."""
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan if parameter.is_floating_point() else 85)


def load(folder, scratch):
    """Takes vLLM's steps up to the repacking of the weights for its kernels, which needs a GPU."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    options = {"enforce_eager": True, "skip_tokenizer_init": True, "use_tqdm_on_load": False}
    config = EngineArgs(model=folder, max_model_len=64, **options).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/rendezvous", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        try:
            loader = get_model_loader(config.load_config)
            model = loader.create_model(config, config.model_config)
            spoil(model)
            loader.load_weights(model, config.model_config)
        finally:
            distributed.destroy_model_parallel()
    return model, config.model_config.dtype


def method_of(layer):
    """Returns the object that serves a layer's codes, or None if the layer has no codes."""
    if any(name.endswith(("weight_scale", "weight_scale_inv")) for name in layer._parameters):
        return getattr(layer, "scheme", layer.quant_method)
    return None


def decoded(parameters, method, dtype):
    """Puts a layer's weights in the place of their codes and scales."""
    bits = getattr(method, "num_bits", 4)  # Only the class for "w4afp8" does not say.
    is_tiled = getattr(method, "weight_block_size", None) == [128, 128]
    found = {key: tensor for key, tensor in parameters.items() if key.endswith("bias")}
    for weight in _WEIGHTS:
        parts = {k.removeprefix(weight): t for k, t in parameters.items() if k.startswith(weight)}
        if parts:
            found[weight] = vllm_weights.decode(parts, bits, is_tiled).float().to(dtype)
    return found


def describe(parameters, method, inputs):
    """Returns the fields of a `vllm_reader.Layer`."""
    kernel = getattr(method, "kernel", getattr(method, "fp8_linear", None))
    is_weight_only = getattr(method, "use_a16", False)
    scales = [t for key, t in parameters.items() if key.endswith("input_global_scale")]
    scheme = type(method).__name__.removeprefix("CompressedTensors")
    rounded = inputs.get(type(kernel).__name__)
    # The kernels for integer weights state the type of their inputs instead.
    if getattr(getattr(kernel, "config", None), "act_type", None) is torch.float8_e4m3fn:
        rounded = "e4m3 per token"
    return (
        f"{scheme}, weight-only" if is_weight_only else scheme,
        rounded,
        [] if is_weight_only else [value for t in scales for value in t.flatten().tolist()],
    )


def read(folder, scratch, inputs):
    """Returns the model's tensors, and a description of each of its quantized layers."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    inputs.clear()
    model, dtype = load(folder, scratch)
    tensors, layers = {}, {}
    for name, layer in model.named_modules():
        parameters = {key: p.data for key, p in layer.named_parameters(recurse=False)}
        if isinstance(layer, AttentionLayerBase):  # These scales are for a quantized cache.
            unused = [f"{x}_{y}" for x in ("q", "k", "v", "prob") for y in ("scale", "zero_point")]
            parameters = {key: t for key, t in parameters.items() if key not in unused}
        if method := method_of(layer):
            layers[name] = describe(parameters, method, inputs)
            parameters = decoded(parameters, method, dtype)
        tensors |= {f"{name}.{key}": tensor for key, tensor in parameters.items()}
    return tensors, layers


def round_tensor(file):
    """Returns the codes and scales of a matrix under those of vLLM's rules that need no GPU."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.input_quant_fp8 import GroupShape, QuantFP8
    from vllm.model_executor.layers.quantization.utils import fp8_utils, mxfp8_utils

    x, codes, scales = torch.load(file)
    with set_current_vllm_config(VllmConfig()):
        tokens = QuantFP8(False, GroupShape.PER_TOKEN, use_ue8m0=False, compile_native=False)
        groups = QuantFP8(False, GroupShape(1, 128), use_ue8m0=True, compile_native=False)
    fp8_utils.requant_weight_ue8m0_inplace(codes, scales)
    return {
        "fp8": tokens.forward_native(x),
        "fp8-block": groups.forward_native(x),
        "mxfp8": mxfp8_utils._mxfp8_e4m3_quantize_torch(x),
        "tiles": (codes, scales),
    }


def main():
    capability, scratch = int(sys.argv[1]), Path(sys.argv[2])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What vLLM prints must not be taken for an answer.
    vllm_card.stay_local(scratch)
    vllm_card.pretend(capability)
    inputs = watch_kernels()
    for line in sys.stdin:
        try:
            path = line.rstrip("\n")
            result = round_tensor(path) if os.path.isfile(path) else read(path, scratch, inputs)
        except Exception:
            result = traceback.format_exc()
        torch.save(result, scratch / "result.pt")
        print(file=answers, flush=True)


if __name__ == "__main__":
    main()
