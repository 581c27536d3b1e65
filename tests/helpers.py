"""Operands in awkward layouts, and comparisons with the fake-quantization reference."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import torch_ops
from torch_ops.quant import reference as quant_reference

ROOT = Path(__file__).parents[1]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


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


def _padded(x, extra, step=1):
    buffer = x.new_full((*x.shape[:-1], x.shape[-1] * step + extra), float("nan"))
    return buffer[..., : x.shape[-1] * step : step].copy_(x)


def _reversed(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


# Each lays a tensor out anew. Gaps hold NaN, so that a stray read shows.
LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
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


def assert_same_bits(actual, expected):
    """Equal down to the sign of zero. Any NaN matches any other."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert ((actual.signbit() == expected.signbit()) | actual.isnan()).all()


def fake_quantize(library, x, scale, zero_point, axis, quant_min=-128, quant_max=127):
    """Through `library`'s per-tensor function if `axis` is None, else its per-channel one."""
    if axis is None:
        return library.fake_quantize_per_tensor_affine(x, scale, zero_point, quant_min, quant_max)
    return library.fake_quantize_per_channel_affine(
        x, scale, zero_point, axis, quant_min, quant_max
    )


def quant_parameters(x, axis):
    """A scale and a zero point that clip some of unit noise in int8."""
    if axis is None:
        return 0.013, 3
    count = x.shape[axis]
    scale = 0.005 + 0.02 * torch.rand(count, device=x.device)
    return scale, torch.randint(-20, 20, (count,), dtype=torch.int32, device=x.device)


def check_fake_quantize(x, scale, zero_point, axis, bounds=(-128, 127), grad=None):
    """Holds the output and the gradient to the reference exactly, and returns them."""
    grad = torch.randn_like(x) if grad is None else grad
    before = x.clone()

    def ours(x):
        return fake_quantize(torch_ops, x, scale, zero_point, axis, *bounds)

    def reference(x):
        positive_axis = None if axis is None else axis % x.ndim
        return quant_reference.fake_quantize(x, scale, zero_point, positive_axis, *bounds)

    results = with_grads(ours, [x], grad)
    for actual, expected in zip(results, with_grads(reference, [x], grad), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert_same_bits(ours(x), results[0])
    assert_same_bits(x, before)
    return results
