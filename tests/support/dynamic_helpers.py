"""Compares `dynamic_fake_quantize` and `quantize` with their references."""

import math

import torch
from helpers import assert_same_bits, with_grads

from torch_ops import dynamic_fake_quantize, quantize
from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant.dynamic import codes, reference
from torch_ops.schemes import MinMaxInt


def noise(shape, dtype, device):
    """Returns rows of very different magnitudes, so that using the wrong row's scale fails."""
    sizes = 10 ** torch.empty((*shape[:-1], 1) if shape else ()).uniform_(-2, 1)
    return (torch.randn(shape) * sizes).to(device, dtype)


def last(tensor, dim):
    return tensor if tensor is None or tensor.ndim == 0 else tensor.movedim(dim, -1)


def widened(importance, x):
    return None if importance is None else importance.to(compute_dtype(x.dtype))


def by_reference(x, scheme, dim=-1, amax=None, importance=None):
    operands = {"amax": last(amax, dim), "importance": widened(importance, x)}
    output = reference.fake_quantize(last(x, dim), scheme._spec(), **operands)
    return output.movedim(-1, dim)


def as_bytes(tensor):
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def check_quantize(x, scheme, dim=-1, amax=None, importance=None):
    """Checks `quantize` against `dynamic_fake_quantize` and against the reference's codes.

    Codes mean nothing under a scale that is not finite, so then only the values are compared.
    """
    options = {"dim": dim, "amax": amax, "importance": importance}
    found, spec = quantize(x, scheme, **options), scheme._spec()
    values, fake = found.dequantize(), dynamic_fake_quantize(x, scheme, **options)
    if amax is not None:
        # With a given amax a NaN gets a finite scale, and most formats have no code for NaN.
        values, fake = (torch.where(x.isnan(), 0, tensor) for tensor in (values, fake))
    assert_same_bits(values, fake)
    assert last(found.codes, dim).is_contiguous() and last(found.scales, dim).is_contiguous()
    if x.numel() == 0 or not (fake.isfinite().all() and x.isfinite().all()):
        return found
    source = last(x, dim)
    if spec.after_float8:
        source = reference.fake_quantize(source, reference.FLOAT8_STAGE)
    for name, expected in codes.encode(
        source, spec, last(amax, dim), widened(importance, x)
    ).items():
        actual = as_bytes(last(getattr(found, name), dim))
        torch.testing.assert_close(actual, as_bytes(expected).expand_as(actual), rtol=0, atol=0)
    return found


def check_dynamic(x, scheme, grad=None, **options):
    """Checks the output, the gradient and the codes of a scheme against its reference."""
    grad = torch.randn_like(x) if grad is None else grad
    if options.get("amax") is not None:  # The reference passes no gradient to an infinity.
        grad = torch.where(x.isinf(), 0, grad)
    output, grad_input = with_grads(
        lambda x: dynamic_fake_quantize(x, scheme, **options), [x], grad
    )
    expected = with_grads(lambda x: by_reference(x, scheme, **options), [x], grad)
    assert_same_bits(output, expected[0])
    assert_same_bits(dynamic_fake_quantize(x, scheme, **options), output)
    dim = options.get("dim", -1)
    assert last(output, dim).stride() == torch.empty_like(last(x, dim)).stride()
    members = scheme._spec().group_size or (x.shape[dim] if x.ndim else 1)
    if members % 2 == 0 or not scheme._spec().packs_codes():
        check_quantize(x, scheme, **options)
    if not isinstance(scheme, MinMaxInt):
        torch.testing.assert_close(grad_input, expected[1], rtol=0, atol=0)
        return
    # The gradient of a group's lowest and highest element is a sum over the group. The reference
    # loses bits to cancellation in that sum.
    slack = 64 * math.sqrt(members) * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    torch.testing.assert_close(grad_input, expected[1], rtol=torch.finfo(x.dtype).eps, atol=slack)
