"""Helpers for all tests: tensors in awkward layouts, and ways to run and inspect a call."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import torch_ops

ROOT = Path(__file__).parents[2]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


def runs_code_older_than(device, architecture):
    """Returns whether the GPU runs kernels that were compiled for an older `architecture`.

    That happens on an old GPU, and on a new one that has only the PTX of an old one.
    """
    if device != "cuda":
        return False
    major, minor = torch.cuda.get_device_capability()
    built = [int(re.search(r"\d+", target)[0]) for target in torch_ops.list_targets()["cuda"]]
    return max(number for number in built if number <= 10 * major + minor) < architecture


def run_python(*arguments, cwd=ROOT, **environment):
    """Runs Python in a subprocess. The result's `text` has both its stdout and its stderr."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    done.text = done.stdout + done.stderr
    return done


def downloaded(load, name, **options):
    """Returns `load(name)` from huggingface.co. Without a network the test skips, except in CI."""
    try:
        return load(name, **options)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot load {name}: {str(error).splitlines()[0]}")


def _padded(x, extra, step=1):
    buffer = x.new_full((*x.shape[:-1], x.shape[-1] * step + extra), float("nan"))
    return buffer[..., : x.shape[-1] * step : step].copy_(x)


def _reversed(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


# Each function returns a tensor in another memory layout. The gaps between its elements hold NaN,
# so a kernel that reads one spoils its result.
LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "misaligned": lambda x: x.new_full((x.numel() + 1,), torch.nan)[1:].view(x.shape).copy_(x),
    "row gaps": lambda x: _padded(x, 8),
    "odd row gaps": lambda x: _padded(x, 3),
    "element gaps": lambda x: _padded(x, 1, step=2),
    "transposed": _reversed,
    "first dim innermost": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "last two swapped": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
    "expanded": lambda x: x[:1].expand(x.shape),
    "expanded along the last dim": lambda x: x[..., :1].expand(x.shape),
}


def with_grads(function, operands, *grads):
    """Runs `function` forward and backward, with one of `grads` for each output.

    Returns the outputs, followed by the gradient of each operand that is not None.
    """
    leaves = [None if t is None else t.detach().requires_grad_() for t in operands]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
    results = torch.autograd.grad(outputs, [t for t in leaves if t is not None], grads)
    return [*(output.detach() for output in outputs), *results]


def native_calls(run):
    """Calls `run`, and returns how often it called each native op, together with its result."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        result = run()
    names = (event.name for event in profiler.events())
    ours = (name for name in names if name.startswith("torch_ops::") and name.endswith("_into"))
    return Counter(name.removeprefix("torch_ops::_").removesuffix("_into") for name in ours), result


def assert_same_bits(actual, expected):
    """Asserts exact equality, including the signs of zeros but not the payloads of NaNs."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


def allocated_bytes(run, device):
    """Calls `run`, and returns the total bytes that it allocated, freed or not, and its result."""
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        results = run()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before, results
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        results = run()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events()), results
