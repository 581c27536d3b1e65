"""Operands in awkward layouts, and comparisons with the references."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import torch_ops
from torch_ops.norm import reference as norm_reference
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
    "element gaps": lambda x: _padded(x, 1, step=2),
    "transposed": _reversed,
    "first dim innermost": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "expanded": lambda x: x[:1].expand(x.shape),
}


def with_grads(function, operands, grad):
    """The output, then a gradient for each operand that is not None."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in operands]
    output = function(*leaves)
    grads = torch.autograd.grad(output, [t for t in leaves if t is not None], grad.to(output.dtype))
    return [output.detach(), *grads]


def norm_operands(shape, dims, dtype, device, parameter_dtype=None):
    x = (torch.randn(shape, device=device) * 2 + 0.5).to(dtype)
    weight, bias = (
        torch.randn(shape[-dims:], device=device).to(parameter_dtype or dtype) for _ in range(2)
    )
    return x, weight, bias


def exact_layer_norm(operands, dims, grad, eps=1e-5):
    return with_grads(
        lambda x, w, b: norm_reference.layer_norm(x, dims, w, b, eps, torch.float64),
        [None if t is None else t.double() for t in operands],
        grad,
    )


def assert_rounded_from(actual, exact, terms, compute_dtype):
    """`actual` is one rounding from `exact`, give or take a few ulps of the `terms` behind it."""
    assert actual.shape == exact.shape
    info = torch.finfo(actual.dtype)
    allowed = info.eps / 2 * exact.abs().clamp_min(info.tiny)
    allowed = allowed + 8 * torch.finfo(compute_dtype).eps * terms
    excess = (actual.double() - exact).abs() / allowed
    assert (excess <= 1).all(), f"the error is {excess.max():.3g} times what is allowed"


def check_layer_norm(x, dims, weight, bias, grad=None, eps=1e-5, out_dtype=None):
    """Holds the output and every gradient to the float64 reference, and returns them."""
    shape, axes = x.shape[-dims:], list(range(-dims, 0))
    if grad is None:
        grad = torch.randn(x.shape, device=x.device).to(out_dtype or x.dtype)
    operands = (x, weight, bias)
    before = [t.clone() for t in (*operands, grad) if t is not None]

    def ours(x, weight, bias):
        return torch_ops.layer_norm(x, shape, weight, bias, eps, out_dtype=out_dtype)

    results = with_grads(ours, operands, grad)
    assert torch.equal(ours(*operands), results[0]), "the output depends on requires_grad"
    assert results[0].dtype == (out_dtype or x.dtype)
    assert results[0].is_contiguous()
    after = [t for t in (*operands, grad) if t is not None]
    assert all(map(torch.equal, before, after)), "an operand was changed"

    # The sizes of the terms that each result is made of. The saved mean is rounded, which shows
    # in the gradients where the mean is large beside the spread.
    variance, mean = torch.var_mean(x.double(), axes, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    normal = (x.double() - mean).abs() * scale + 1
    blurred = normal + mean.abs() * scale
    w, g = 1 if weight is None else weight.double().abs(), grad.double().abs()
    terms = [
        (blurred if x.dtype == torch.float64 else normal) * w + (0 if bias is None else bias.abs()),
        scale * (g * w + normal * (g * w * blurred).mean(axes, keepdim=True)),
    ]
    terms += [(g * blurred).sum_to_size(shape)] * (weight is not None)
    terms += [g.sum_to_size(shape)] * (bias is not None)
    compute_dtype = torch.float64 if torch.float64 in (x.dtype, out_dtype) else torch.float32
    exact = exact_layer_norm(operands, dims, grad, eps)
    for actual, expected, size in zip(results, exact, terms, strict=True):
        assert_rounded_from(actual, expected, size, compute_dtype)
    return results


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
