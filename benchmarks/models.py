"""Measures the wall time and peak memory of whole models on a GPU, with and without `accelerate`.

The QAT recipes here are torchao's. `qat.py` times those of `torch_ops.qat`.
"""

import functools
import gc
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import torch_ops
from benchmarks.cases import INT4
from benchmarks.timing import take_turns

Figures = dict[str, dict[str, float]]
Step = Callable[[], None]

VISION_MODELS = ("convnext_tiny", "swin_tiny_patch4_window7_224", "vit_base_patch16_224")
IMAGES = (128, 3, 224, 224)
LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
TOKENS = (2, 2048)
RECIPES = ("no QAT", "int8 x int4", "int4", "fp8", "mxfp4", "nvfp4")
ROUNDS = 3
BURST = 6  # steps in a row with no wait for the GPU between them, as in training


def step_of(model: Module, forward: Callable[[], Tensor]) -> Step:
    """Returns a function that runs a forward and a backward pass, with no optimizer."""
    grad = None

    def step() -> None:
        nonlocal grad
        model.zero_grad()
        output = forward()
        grad = torch.randn_like(output) if grad is None else grad
        output.backward(grad)

    return step


def vision_step(name: str, accelerated: bool, device: torch.device) -> Step:
    import timm

    model = timm.create_model(name).to(device, memory_format=torch.channels_last)
    images = torch.randn(IMAGES, device=device).contiguous(memory_format=torch.channels_last)
    if accelerated:
        torch_ops.accelerate(model, low_precision_norms=True)
    return step_of(model, torch.autocast(device.type, torch.bfloat16)(lambda: model(images)))


def _prepare(model: Module, recipe: str) -> None:
    from torchao import quantization as ao
    from torchao.prototype import mx_formats as mx
    from torchao.quantization.qat import QATConfig
    from torchao.quantization.quantize_.common import KernelPreference

    fp4 = torch.float4_e2m1fn_x2
    configs = {
        "int8 x int4": ao.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=INT4, weight_granularity=ao.PerGroup(32)
        ),
        "int4": ao.Int4WeightOnlyConfig(group_size=128),
        "fp8": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
        "mxfp4": mx.MXDynamicActivationMXWeightConfig(
            activation_dtype=fp4, weight_dtype=fp4, kernel_preference=KernelPreference.EMULATED
        ),
        "nvfp4": mx.NVFP4DynamicActivationNVFP4WeightConfig(),
    }
    ao.quantize_(model, QATConfig(configs[recipe], step="prepare"))


def llama_step(recipe: str, accelerated: bool, compiled: bool, device: torch.device) -> Step:
    import transformers

    with device:
        model = transformers.LlamaModel(transformers.LlamaConfig(**LLAMA, use_cache=False))
    model.to(torch.bfloat16)
    if recipe != "no QAT":
        _prepare(model, recipe)
    if accelerated:
        torch_ops.accelerate(model)
    if compiled:
        for layer in model.layers:
            layer.compile()
    tokens = torch.randint(LLAMA["vocab_size"], TOKENS, device=device)
    return step_of(model, lambda: model(tokens).last_hidden_state)


def time_steps(steps: Mapping[str, Step], rounds: int) -> dict[str, float]:
    """Returns each contender's wall time for one step, in microseconds."""

    def burst(step: Step) -> None:
        for _ in range(BURST):
            step()
        torch.cuda.synchronize()

    times = take_turns({who: functools.partial(burst, s) for who, s in steps.items()}, rounds, 1)
    return {who: round(time / BURST, 1) for who, time in times.items()}


def measure_steps(builders: Mapping[str, Callable[[], Step]]) -> Figures:
    torch.compiler.reset()
    steps, peaks = {}, {}
    for who, build in builders.items():
        gc.collect()
        before = torch.cuda.memory_allocated()
        steps[who] = build()
        steps[who]()
        torch.cuda.reset_peak_memory_stats()
        steps[who]()
        peaks[who] = (torch.cuda.max_memory_allocated() - before) / 2**30
    times = time_steps(steps, ROUNDS)
    return {who: {"ms": round(times[who] / 1e3, 2), "GiB": round(peaks[who], 2)} for who in steps}


def _builders(device: torch.device, compiled: bool) -> Iterator[tuple[str, list[str], Any]]:
    """Yields each row's name, the packages that it needs, and a step builder for each contender."""
    for name in VISION_MODELS:
        build = functools.partial(vision_step, name, device=device)
        yield (
            name,
            ["timm"],
            {"stock": functools.partial(build, False), "torch_ops": functools.partial(build, True)},
        )
    for recipe in RECIPES:
        contenders = {
            f"{who}{', compiled' * compiles}": functools.partial(
                llama_step, recipe, who == "torch_ops", compiles, device
            )
            for compiles in ((False, True) if compiled else (False,))
            for who in ("stock", "torch_ops")
            # Torchao's own NVFP4 needs a Blackwell GPU.
            if who != "stock"
            or recipe != "nvfp4"
            or torch.cuda.get_device_capability(device)[0] >= 10
        }
        if recipe != "no QAT":  # the baseline that a step with QAT should not exceed
            contenders["no QAT"] = functools.partial(llama_step, "no QAT", False, False, device)
        yield f"llama, {recipe}", ["transformers", *["torchao"] * (recipe != "no QAT")], contenders


def measure_models(
    device: torch.device, wanted: re.Pattern[str], compiled: bool
) -> Iterator[tuple[str, Figures]]:
    for name, packages, contenders in _builders(device, compiled):
        if not wanted.search(name):
            continue
        if missing := [package for package in packages if not importlib.util.find_spec(package)]:
            print(f"{name}: skipped, because it needs {' and '.join(missing)}", file=sys.stderr)
            continue
        print(name, file=sys.stderr, flush=True)
        yield name, measure_steps(contenders)
