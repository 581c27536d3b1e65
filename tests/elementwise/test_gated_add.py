"""Compares the gated add that has no norm after it with a float64 formula."""

import itertools
import math

import pytest
import torch
from elementwise_helpers import LETTERS, bytes_saved_beside, check_gated_add
from fusion_helpers import noise
from helpers import LAYOUTS, allocated_bytes, with_grads
from torch.autograd import gradcheck, gradgradcheck

from torch_ops._ops.gated_add.functional import gated_add


def operands(shape, gate_shape, dtype, device):
    return [noise(own, dtype, device) for own in (shape, gate_shape, shape, shape)]


@pytest.mark.parametrize(
    ("shape", "gate_shape"),
    [
        ((1,), (1,)),
        ((33, 77), (77,)),
        ((5, 8), (5, 8)),
        ((3, 61, 1152), (3, 1, 1152)),
        ((1, 4099, 24), (1, 1, 24)),
        ((4, 9, 3, 40), (4, 1, 3, 40)),
        ((4, 9, 3, 40), (9, 1, 40)),
        ((2, 70001), (1, 70001)),
    ],
    ids=str,
)
def test_values_and_gradients(device, dtype, shape, gate_shape):
    tensors = operands(shape, gate_shape, dtype, device)
    results = check_gated_add(*tensors)
    assert all(map(torch.equal, results, with_grads(gated_add, tensors[:3], tensors[3])))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    for which in ([0], [1], [2], [3], [0, 1, 2, 3]):
        tensors = operands((5, 6, 24), (5, 1, 24), torch.bfloat16, device)
        check_gated_add(*(LAYOUTS[layout](t) if i in which else t for i, t in enumerate(tensors)))


def test_a_gate_that_is_a_slice_is_not_copied(device):
    x, _, residual, grad = operands((3, 50, 128), (1,), torch.bfloat16, device)
    gate = noise((3, 6, 128), torch.float32, device)[:, 2:3]
    check_gated_add(x, gate, residual, grad)
    assert allocated_bytes(lambda: gated_add(x, gate, residual), device)[0] == x.nbytes


@pytest.mark.parametrize("width", [64, 21])
# The letters are the dtypes of the input, the gate and the residual.
@pytest.mark.parametrize("dtypes", ["bfb", "bbf", "bff", "hfh", "hhf", "ffb", "ffh"])
def test_mixed_dtypes(device, dtypes, width):
    *tensors, grad = operands((3, 37, width), (3, 1, width), torch.float32, device)
    check_gated_add(*(t.to(LETTERS[d]) for t, d in zip(tensors, dtypes, strict=True)), grad)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_any_operands_may_want_a_gradient(device, wanted):
    *tensors, grad = operands((3, 37, 64), (3, 1, 64), torch.bfloat16, device)
    expected = with_grads(gated_add, tensors, grad)[1:]
    gated_add(*map(torch.Tensor.requires_grad_, tensors, wanted)).backward(grad)
    full = [grad if want else None for grad, want in zip(expected, wanted, strict=True)]
    torch.testing.assert_close([tensor.grad for tensor in tensors], full)


def test_gradcheck(device):
    leaves = [t.requires_grad_() for t in operands((2, 3, 3), (2, 1, 3), torch.float64, device)[:3]]
    assert gradcheck(gated_add, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(gated_add, leaves, check_fwd_over_rev=True)


def test_only_the_input_and_the_gate_are_saved(device):
    tensors = [t.requires_grad_() for t in operands((9, 16), (16,), torch.bfloat16, device)[:3]]
    assert not bytes_saved_beside(lambda: gated_add(*tensors), *tensors[:2])


def test_infinities_and_nan(device, dtype):
    *tensors, grad = operands((2, 3, 40), (2, 1, 40), dtype, device)
    for index, tensor in enumerate((*tensors, grad)):
        tensor[1, 0, index:12:4] = tensor.new_tensor([math.inf, -math.inf, math.nan])
    exact = with_grads(lambda x, g, r: r + x * g, [t.double() for t in tensors], grad)
    torch.testing.assert_close(
        with_grads(gated_add, tensors, grad), [t.to(dtype) for t in exact], equal_nan=True
    )


@pytest.mark.parametrize("shape", [(2, 0, 8), (0, 3, 8), (2, 3, 0)], ids=str)
def test_an_empty_input(device, shape):
    *tensors, grad = operands(shape, (shape[0], 1, shape[2]), torch.float32, device)
    output, of_x, of_gate, of_residual = with_grads(gated_add, tensors, grad)
    assert output.shape == of_x.shape == of_residual.shape == shape
    assert torch.equal(of_gate, torch.zeros_like(tensors[1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate": torch.ones(3, 8)}, "gate"),
        ({"gate": torch.ones(2, 4)}, "gate"),
        ({"gate": torch.ones(3, 2, 8)}, "gate"),
        ({"gate": torch.ones(8).long()}, "gate"),
        ({"residual": torch.ones(8)}, "residual"),
        ({"residual": torch.ones(2, 8).double()}, "residual"),
    ],
)
def test_bad_input(change, message):
    good = {"input": torch.ones(2, 8), "gate": torch.ones(8), "residual": torch.ones(2, 8)}
    with pytest.raises(RuntimeError, match=message):
        gated_add(*(good | change).values())
