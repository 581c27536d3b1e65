"""Each norm of transformers, diffusers, timm and torchvision that `accelerate` knows, by itself."""

import copy
import importlib
import itertools
import re

import norm_census
import pytest
import torch
from accelerate_helpers import randomized
from helpers import DTYPES, LAYOUTS, ROOT, native_calls
from subjects import assert_close, step

import torch_ops

pytest.importorskip("transformers")


def of_library(path, name, *arguments, **keywords):
    def build():
        kind = getattr(pytest.importorskip(path), name, None)
        return kind(*arguments, **keywords) if kind else pytest.skip(f"{path} has no {name}")

    return build


def of_transformers(model, name, arguments=(8,), **keywords):
    return of_library(f"transformers.models.{model}.modeling_{model}", name, *arguments, **keywords)


def of_diffusers(module, name, **keywords):
    return of_library(f"diffusers.models.{module}", name, 8, **keywords)


def of_timm(name, fast=False):
    def build():
        norm = getattr(pytest.importorskip("timm.layers"), name)(8)
        norm._fast_norm = fast
        return norm

    return build


WAN = "autoencoders.autoencoder_kl_wan"
NORMS_OF_ANY_DTYPES = {
    "llama": of_transformers("llama", "LlamaRMSNorm", eps=0.1),
    "gemma": of_transformers("gemma", "GemmaRMSNorm", eps=0.1),
    "gemma3n": of_transformers("gemma3n", "Gemma3nRMSNorm", eps=0.1),
    "llama4": of_transformers("llama4", "Llama4TextRMSNorm", eps=0.1),
    "olmo2": of_transformers("olmo2", "Olmo2RMSNorm", eps=0.1),
    "t5": of_transformers("t5", "T5LayerNorm", eps=0.1),
    "gemma4 weightless": of_transformers("gemma4", "Gemma4RMSNorm", eps=0.1, with_scale=False),
    "deepseek_v4": of_transformers("deepseek_v4", "DeepseekV4UnweightedRMSNorm", (), eps=0.1),
    "nanochat": of_transformers("nanochat", "NanoChatRMSNorm", (), eps=0.1),
    "cohere": of_transformers("cohere", "CohereLayerNorm", eps=0.1),
    "helium": of_transformers("helium", "HeliumRMSNorm", eps=0.1),
    "moshi": of_transformers("moshi", "MoshiRMSNorm", eps=0.1),
    "deberta": of_transformers("deberta", "DebertaLayerNorm", eps=0.1),
    "olmo": of_transformers("olmo", "OlmoLayerNorm"),
    "diffusers": of_diffusers("normalization", "RMSNorm", eps=0.1),
    "diffusers bias": of_diffusers("normalization", "RMSNorm", eps=0.1, bias=True),
    "diffusers weightless": of_diffusers(
        "normalization", "RMSNorm", eps=0.1, elementwise_affine=False
    ),
    "mochi": of_diffusers("normalization", "MochiRMSNorm", eps=0.1),
    "fp32": of_diffusers("normalization", "FP32LayerNorm", eps=0.1),
    "fp32 weightless": of_diffusers("normalization", "FP32LayerNorm", elementwise_affine=False),
    "wan": of_diffusers(WAN, "WanRMS_norm"),
    "wan bias": of_diffusers(WAN, "WanRMS_norm", bias=True),
    "wan channels last": of_diffusers(WAN, "WanRMS_norm", channel_first=False),
}
NORMS = NORMS_OF_ANY_DTYPES | {
    "convnext": of_transformers("convnext", "ConvNextLayerNorm"),
    "convnext 2d": of_transformers("convnext", "ConvNextLayerNorm", data_format="channels_first"),
    "torchvision": lambda: pytest.importorskip("torchvision.models.convnext").LayerNorm2d(8),
    **{
        f"timm {name}{' fast' * fast}": of_timm(name, fast)
        for name in ("LayerNorm", "LayerNorm2d", "RmsNorm")
        for fast in (False, True)
    },
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("name", NORMS)
def test_each_norm_keeps_its_dtypes_and_strides(device, name):
    pairs = itertools.product(DTYPES[:3], repeat=2)
    if name not in NORMS_OF_ANY_DTYPES:  # torch's layer norm mixes dtypes under autocast alone
        pairs = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16)]
    cases = [(*dtypes, False) for dtypes in pairs]
    cases += [(dtype, torch.float32, True) for dtype in DTYPES[:2]]
    for (input_dtype, weight_dtype, autocast), layout in itertools.product(
        cases, ["contiguous", "last two swapped"]
    ):
        stock = randomized(NORMS[name]()).to(device, weight_dtype)
        ours = torch_ops.accelerate(copy.deepcopy(stock))
        x = LAYOUTS[layout](torch.randn(2, 8, 3, 8, device=device, dtype=input_dtype))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            (calls, output), expected = native_calls(lambda m=ours, x=x: m(x)), stock(x)
        assert calls == {"norm": 1}
        torch.testing.assert_close(output, expected, rtol=0.02, atol=0.02, check_stride=True)
        if input_dtype is weight_dtype is torch.float32 and not autocast:
            assert_close(step(ours, x, ours.parameters()), step(stock, x, stock.parameters()))


def test_code_decides_and_not_the_name(monkeypatch):
    llama = importlib.import_module("transformers.models.llama.modeling_llama")
    gemma = importlib.import_module("transformers.models.gemma.modeling_gemma")

    class Unscaled(gemma.GemmaRMSNorm):
        def _norm(self, x):
            return x

    others = [Unscaled(8), of_transformers("pocket_tts", "PocketTTSTimestepNorm")()]
    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", lambda self, x: x)
    model = torch_ops.accelerate(torch.nn.Sequential(*others, llama.LlamaRMSNorm(8)))
    assert not native_calls(lambda: model(torch.randn(2, 8)))[0]
    reason = "its forward is not one that torch_ops knows"
    assert torch_ops.report(model).skipped == dict.fromkeys("012", reason)


GROUPED = {
    "qwen4.Qwen4TextRMSNorm": ({"group_size": 16}, (3, 5, 64), "norm"),
    "chameleon.ChameleonLayerNorm": ({"hidden_size": (4, 16)}, (3, 4, 16), "norm"),
    "zamba2.Zamba2RMSNormGated": ({"group_size": 16}, (3, 5, 64), "gated_norm"),
    "falcon_h1.FalconH1RMSNormGated": ({"n_groups": 4}, (3, 5, 64), "gated_norm"),
    "qwen3_next.Qwen3NextRMSNormGated": ({}, (15, 64), "gated_norm"),
    "glm5_next.Glm5NextTextRMSNormGated": ({}, (15, 64), "gated_norm"),
}


@pytest.mark.parametrize("path", GROUPED)
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_gated_and_grouped_norms(device, path, weight_dtype):
    (model, name), (options, shape, op) = path.split("."), GROUPED[path]
    kind = getattr(pytest.importorskip(f"transformers.models.{model}.modeling_{model}"), name)
    stock = randomized(kind(**{"hidden_size": 64} | options)).to(device, weight_dtype)
    ours = torch_ops.accelerate(copy.deepcopy(stock))
    x, gate = torch.randn(2, *shape, dtype=torch.bfloat16, device=device)
    for args, kwargs in [((gate,), {}), ((), {"gate": gate})] if "Gated" in name else [((), {})]:
        calls, output = native_calls(lambda: ours(x, *args, **kwargs))  # noqa: B023
        assert calls[op] == 1
        torch.testing.assert_close(output, stock(x, *args, **kwargs), rtol=0.02, atol=0.02)
    if model in ("zamba2", "falcon_h1"):  # whose gate is optional
        assert torch.equal(ours(x), stock(x))


def take_census(library):
    """Tells for each norm class whether all of it runs on the kernels."""
    on_kernels = {}
    for kind in norm_census.classes(library):
        module = norm_census.instantiate(kind)
        found = torch_ops.report(torch_ops.accelerate(module))
        assert found.accelerated or found.skipped, f"{kind} is in neither list"
        assert not any("verification" in reason for reason in found.skipped.values()), (kind, found)
        on_kernels[kind] = not found.skipped
    return on_kernels


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_every_norm_class_is_reported_and_the_manual_has_the_share(library):
    version = ".".join(pytest.importorskip(library).__version__.split(".")[:2])
    on_kernels, manual = take_census(library), (ROOT / "docs/accelerate.md").read_text()
    row = re.search(rf"^\| {library} (\S+) \| (\d+) \| (\d+) \|", manual, re.M)
    classes, accelerated = int(row[2]), int(row[3])
    if version == row[1]:
        assert (len(on_kernels), sum(on_kernels.values())) == (classes, accelerated)
        others = [is_on for kind, is_on in on_kernels.items() if "BatchNorm" not in kind.__name__]
        assert library != "transformers" or sum(others) >= 0.95 * len(others)
    assert sum(on_kernels.values()) / len(on_kernels) > accelerated / classes - 0.1
