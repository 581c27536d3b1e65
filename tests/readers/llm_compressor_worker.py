"""Has llm-compressor quantize a model. It runs in a process of its own, beside its own libraries.

Its argument lists folders that have a model in "float", each with a method and a scheme. It adds
"packed", the checkpoint that the tool saves, and "values", a stock model with the weights that the
tool's own library decodes from that.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling import repack_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

IGNORE = ["lm_head", r"re:.*\.(gate|router|shared_expert_gate)$"]


def modifiers_for(method, scheme):
    options = {"targets": ["Linear"], "scheme": scheme, "ignore": IGNORE}
    if isinstance(scheme, dict):
        groups = {name: preset_name_to_scheme(name, [target]) for target, name in scheme.items()}
        options = {"config_groups": groups, "ignore": IGNORE}
    before = {"AWQ": [AWQModifier], "SmoothQuant": [SmoothQuantModifier]}.get(method, [])
    last = GPTQModifier if method in ("GPTQ", "SmoothQuant") else QuantizationModifier
    return [*(kind() for kind in before), last(**options)]


def compress(folder, method, scheme):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "float")
    rows = torch.randint(model.config.vocab_size, (4, 64)).tolist()
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * 64] * 4})
    words = transformers.AutoTokenizer.from_pretrained(folder / "float")
    recipe = modifiers_for(method, scheme)
    oneshot(model=model, processor=words, recipe=recipe, dataset=data, num_calibration_samples=4)
    model.save_pretrained(folder / "packed")

    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder / "float")
    state = repack_moe(model).state_dict()
    stock.load_state_dict({key: state[key] for key in stock.state_dict()})
    stock.save_pretrained(folder / "values")


if __name__ == "__main__":
    torch.Tensor.pin_memory = lambda tensor: tensor  # AWQ pins its batches, which needs a GPU.
    for folder, method, scheme in json.loads(sys.argv[1]):
        compress(Path(folder), method, scheme)
