"""Operands in awkward layouts, and ways to run and watch a call."""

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
    """On an old GPU, or on a new one with the PTX of an old one."""
    if device != "cuda":
        return False
    major, minor = torch.cuda.get_device_capability()
    built = [int(re.search(r"\d+", target)[0]) for target in torch_ops.list_targets()["cuda"]]
    return max(number for number in built if number <= 10 * major + minor) < architecture


def run_python(*arguments, cwd=ROOT, **environment):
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
    """What `load` gets from huggingface.co. Without a network the test skips, except in CI."""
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


# Each lays a tensor out anew. Gaps hold NaN, so that a stray read shows.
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
    """The outputs, one for each of `grads`, then a gradient for each operand that is not None."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in operands]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
    results = torch.autograd.grad(outputs, [t for t in leaves if t is not None], grads)
    return [*(output.detach() for output in outputs), *results]


def native_calls(run):
    """How often `run` calls each of our kernels' ops, and its result."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        result = run()
    names = (event.name for event in profiler.events())
    ours = (name for name in names if name.startswith("torch_ops::") and name.endswith("_into"))
    return Counter(name.removeprefix("torch_ops::_").removesuffix("_into") for name in ours), result


def assert_same_bits(actual, expected):
    """The sign of a zero counts, and a NaN's payload does not."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


def allocated_bytes(run, device):
    """What `run` takes from torch's allocator in all, whether or not it frees it again."""
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        results = run()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before, results
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        results = run()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events()), results
