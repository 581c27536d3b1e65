"""Compares `dynamic_fake_quantize` with its reference."""

import math

import torch
from helpers import assert_same_bits, with_grads

from torch_ops import dynamic_fake_quantize
from torch_ops.dynamic import reference
from torch_ops.schemes import MinMaxInt


def check_dynamic(x, scheme, grad=None):
    grad = torch.randn_like(x) if grad is None else grad
    output, grad_input = with_grads(lambda x: dynamic_fake_quantize(x, scheme), [x], grad)
    expected = with_grads(lambda x: reference.fake_quantize(x, scheme._spec()), [x], grad)
    assert_same_bits(output, expected[0])
    assert_same_bits(dynamic_fake_quantize(x, scheme), output)
    assert output.stride() == torch.empty_like(x).stride()
    if not isinstance(scheme, MinMaxInt):
        torch.testing.assert_close(grad_input, expected[1], rtol=0, atol=0)
        return
    # The ends of a range get a sum over the group, which the reference takes with cancellation.
    members = scheme.group_size or (x.shape[-1] if x.ndim else 1)
    slack = 64 * math.sqrt(members) * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    torch.testing.assert_close(grad_input, expected[1], rtol=torch.finfo(x.dtype).eps, atol=slack)
