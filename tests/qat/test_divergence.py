"""The kernels of the KL divergence give what its definition gives in float64."""

import pytest
import torch
from guards import guard_native_ops
from helpers import assert_same_bits, native_calls
from torch.utils.flop_counter import FlopCounterMode

from torch_ops._ops.divergence import divergences


def logits(rows, width, device, dtype, noise=0.5):
    target = 4 * torch.randn(rows, width, dtype=torch.float64) + 300 * torch.randn(rows, 1)
    return (target + noise * torch.randn_like(target)).to(device, dtype), target.to(device, dtype)


def assert_right(input, target):
    exact, chances = input.double().requires_grad_(), target.double().softmax(-1)
    terms = chances.xlogy(chances) - chances * exact.log_softmax(-1).nan_to_num(torch.nan)
    (expected_grad,) = torch.autograd.grad(terms.sum(), exact)
    grad = torch.empty_like(input)
    found = divergences(input, target, grad)
    real = torch.promote_types(input.dtype, torch.float32)
    assert found.dtype == real
    least = 32 * torch.finfo(real).eps
    torch.testing.assert_close(found.double(), terms.sum(-1).detach(), rtol=least, atol=least)
    step = torch.finfo(input.dtype).eps
    torch.testing.assert_close(grad.double(), expected_grad, rtol=step, atol=least)
    return found, grad


@pytest.mark.parametrize(
    "shape", [(0, 5), (3, 1), (70, 7), (5, 513), (3, 4096), (2, 50257)], ids=str
)
def test_values_and_gradients(device, dtype, shape, monkeypatch):
    input, target = logits(*shape, device, dtype)
    assert native_calls(lambda: divergences(input, target))[0] == {"divergence": 1}
    in_place = input.clone()
    again = divergences(in_place, target, in_place)
    guard_native_ops(monkeypatch)
    found, grad = assert_right(input, target)
    assert_same_bits(again, found)
    assert_same_bits(in_place, grad)
    assert_same_bits(divergences(input, target), found)


def test_equal_rows_give_exact_zeros(device, dtype):
    input, target = logits(4, 5000, device, dtype, noise=0)
    assert not divergences(input, target, input).any() and not input.any()


def test_tokens_that_are_ruled_out_add_nothing(device, dtype):
    input, target = logits(4, 999, device, dtype)
    target[:, ::3], input[:, ::6] = -torch.inf, -torch.inf
    assert_right(input, target)


def test_a_nan_spoils_only_its_own_row(device, dtype):
    input, target = logits(3, 999, device, dtype)
    input[0, 5] = target[1, 998] = torch.nan
    assert divergences(input, target, input).isnan().tolist() == [True, True, False]
    assert input.isnan().all(-1).tolist() == [True, True, False]


def test_the_reference_serves_a_dispatch_mode(device, dtype):
    input, target = logits(4, 999, device, dtype)
    target[:, ::3], input[:, ::6] = -torch.inf, -torch.inf
    with FlopCounterMode(display=False):
        assert_right(input, target)
