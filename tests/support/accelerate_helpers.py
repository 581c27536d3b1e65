"""Small models to accelerate, and ways to see what then runs."""

import copy

import pytest
import torch
from helpers import native_calls
from torch import nn

TINY_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
}
LLAMA_NORMS = 5


def randomized(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return module


def build(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8), nn.LayerNorm(8, bias=False)
    )
    model[3].weight = model[1].weight
    return model.to(device)


def norms_on_kernels(model, device="cpu"):
    return native_calls(lambda: model(torch.ones(3, 8, device=device)))[0]["norm"]


def save_llama(folder):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_LLAMA))
    for name, module in model.named_modules():
        if name.endswith("norm"):
            randomized(module)
    model.save_pretrained(folder)
    return copy.deepcopy(model).eval()


def run_llama(model):
    """The number of norms on the kernels, and the logits."""
    tokens = torch.arange(12).view(2, 6)
    calls, output = native_calls(lambda: model(tokens))
    return calls["norm"], output.logits
