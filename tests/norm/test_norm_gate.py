"""Compares the fused adds that have a gate with a float64 formula."""

import math

import pytest
import torch
from elementwise_helpers import (
    LETTERS,
    assert_fused,
    bytes_saved_beside,
    check_gated_add_norm,
    refuse_to_fuse,
)
from fusion_helpers import check_rows, check_step, exact_norm, noise
from helpers import LAYOUTS, assert_same_bits, with_grads
from torch.autograd import gradcheck, gradgradcheck

import torch_ops
from torch_ops._ops.norm.functional import norm

ADDS = pytest.mark.parametrize("op", ["add_layer_norm", "add_rms_norm"])
NAMES = "x", "gate", "residual", "weight", "bias", "grad", "grad_summed"


def operands(shape, gate_shape, dtype, device, weight_shape=None):
    weight_shape = weight_shape or gate_shape
    shapes = shape, gate_shape, shape, weight_shape, weight_shape, shape, shape
    return [noise(own, dtype, device) for own in shapes]


def add_norm(x, gate, residual, weight, bias):
    return torch_ops.add_layer_norm(x, residual, x.shape[-1], weight, bias, 1e-3, gate=gate)


@ADDS
@pytest.mark.parametrize(
    ("shape", "gate_shape", "weight_shape"),
    [
        ((3, 8), (8,), None),
        ((33, 77), (77,), None),
        ((3, 41, 1000), (3, 1, 1000), None),
        ((5, 67, 128), (5, 1, 128), (128,)),
        ((5, 67, 128), (128,), (5, 1, 128)),
        ((3, 7, 40), (3, 7, 40), None),
        ((3, 7, 40), (3, 7, 1), (40,)),
        ((4, 9, 3, 40), (4, 1, 3, 40), (1, 9, 1, 40)),
        ((2, 2, 20000), (2, 1, 20000), None),
    ],
    ids=str,
)
def test_values_and_gradients(device, dtype, op, shape, gate_shape, weight_shape):
    check_gated_add_norm(op, *operands(shape, gate_shape, dtype, device, weight_shape))


@pytest.mark.parametrize(
    ("shape", "gate_dtype", "has_modulation"),
    [
        ((5, 32, 1152), torch.bfloat16, True),
        ((1, 67, 3072), torch.bfloat16, True),
        ((1, 78, 1536), torch.float32, True),
        ((1, 78, 1536), torch.float32, False),
    ],
    ids=["DiT", "Flux", "Wan", "Wan with a shared weight"],
)
def test_the_calls_of_models_are_fused(device, shape, gate_dtype, has_modulation):
    x, _, residual, weight, bias, *grads = operands(shape, shape[-1:], torch.bfloat16, device)
    shift, scale, gate, *_ = noise((shape[0], 6, shape[2]), gate_dtype, device).chunk(6, 1)
    parameters = (scale, shift) if has_modulation else (weight, bias)
    _, calls = check_gated_add_norm(
        "add_layer_norm",
        x,
        gate,
        residual,
        *parameters,
        *grads,
        weight_offset=float(has_modulation),
    )
    assert_fused(calls, "gated_add_norm", device)
    _, calls = check_rows("layer_norm", x, scale, shift, grads[0], residual, weight_offset=1.0)
    assert_fused(calls, "norm", device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    for which in (["x"], ["gate"], ["residual"], ["grad"], ["grad_summed"], NAMES):
        tensors = zip(NAMES, operands((5, 6, 24), (5, 1, 24), torch.bfloat16, device), strict=True)
        laid_out = [LAYOUTS[layout](t) if name in which else t for name, t in tensors]
        output, summed, *_ = check_gated_add_norm("add_layer_norm", *laid_out)[0]
        assert output.is_contiguous() and summed.is_contiguous()


@pytest.mark.parametrize("width", [64, 21])
# The letters are the dtypes of the input, the gate, the residual, the parameters and the output.
@pytest.mark.parametrize(
    "dtypes", ["bfbbb", "bbbfb", "bbfbb", "bfffb", "bffff", "bbbbf", "hfhfh", "ffbff", "ffffb"]
)
def test_mixed_dtypes(device, dtypes, width):
    *tensors, grad_summed = operands((3, 13, width), (3, 1, width), torch.float32, device)
    letters = dtypes[:4] + dtypes[3:]  # There are two parameters.
    tensors = [t.to(LETTERS[d]) for t, d in zip(tensors, letters, strict=True)]
    check_gated_add_norm("add_layer_norm", *tensors, grad_summed, out_dtype=tensors[-1].dtype)


@ADDS
def test_without_parameters_and_over_two_dimensions(device, op):
    x, gate, residual, weight, bias, *grads = operands((7, 3, 16), (3, 16), torch.float32, device)
    for parameters in ((weight, bias), (None, bias), (None, None)):
        check_gated_add_norm(op, x, gate, residual, *parameters, *grads, dims=2)


@pytest.mark.parametrize("gate_shape", [(6,), (2, 6, 1, 1)], ids=str)
def test_a_norm_over_the_channels(device, gate_shape):
    x, gate, residual, weight, _, *grads = operands((2, 6, 5, 6), gate_shape, torch.float64, device)
    torch.testing.assert_close(
        *(
            with_grads(function, [x, gate, residual, weight], *grads)
            for function in (
                lambda x, g, r, w: torch_ops.add_rms_norm(x, r, 6, w, dim=1, gate=g),
                lambda x, g, r, w: torch_ops.add_rms_norm(x * g.view(-1, 6, 1, 1), r, 6, w, dim=1),
            )
        )
    )


@pytest.mark.parametrize(
    "unfused",
    [
        ["gated_add_norm"],
        ["gated_add_norm_backward"],
        ["gated_add_norm", "gated_add_norm_backward"],
    ],
    ids=["forward", "backward", "both"],
)
@ADDS
def test_either_pass_may_be_composed(device, dtype, op, unfused, monkeypatch, without_layer):
    refuse_to_fuse(monkeypatch, *unfused)
    x, gate, residual, *rest = operands((3, 13, 64), (3, 1, 64), dtype, device)
    for stream in {dtype, torch.promote_types(dtype, torch.float32)}:
        _, calls = check_gated_add_norm(op, x, gate, residual.to(stream), *rest, weight_offset=1.0)
        for name in unfused:
            assert calls[name.replace("_norm", "")] and calls[name.replace("gated_add_", "")]


@ADDS
def test_a_gradient_through_the_norm_alone(device, dtype, op):
    check_gated_add_norm(op, *operands((3, 13, 64), (3, 1, 64), dtype, device)[:-1], None)


def test_a_gradient_through_the_sum_alone(device):
    *tensors, weight, bias, _, grad = operands((3, 13, 64), (3, 1, 64), torch.float64, device)
    torch.testing.assert_close(
        with_grads(lambda *terms: add_norm(*terms, weight, bias)[1], tensors, grad),
        with_grads(lambda x, gate, residual: residual + x * gate, tensors, grad),
    )


@pytest.mark.parametrize("wanted", range(5), ids=NAMES[:5])
def test_one_gradient_alone(device, wanted):
    *tensors, grad, grad_summed = operands((3, 13, 64), (3, 1, 64), torch.float32, device)
    expected = with_grads(add_norm, tensors, grad, grad_summed)[2 + wanted]
    leaf, count = tensors[wanted].requires_grad_(), 2 if wanted < 3 else 1
    outputs = add_norm(*tensors)
    assert outputs[1].requires_grad == (count == 2)
    (actual,) = torch.autograd.grad(outputs[:count], leaf, (grad, grad_summed)[:count])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("gate_shape", [(4,), (2, 1, 4)], ids=str)
def test_gradcheck(device, gate_shape):
    leaves = [
        t.requires_grad_() for t in operands((2, 2, 4), gate_shape, torch.float64, device)[:5]
    ]
    assert gradcheck(add_norm, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(add_norm, leaves, check_fwd_over_rev=True)


def test_the_sum_is_saved_in_place_of_the_residual(device):
    tensors = [t.requires_grad_() for t in operands((9, 64), (64,), torch.bfloat16, device)[:4]]
    x, gate, _, weight = tensors
    moments = 2 * 9 * 4
    saved = bytes_saved_beside(lambda: add_norm(*tensors, None), x, gate, weight)
    assert saved == x.nbytes + moments


def test_a_frozen_gate_needs_no_saved_input(device):
    x, gate, residual, *_ = operands((9, 64), (64,), torch.bfloat16, device)
    saved = bytes_saved_beside(
        lambda: add_norm(x.requires_grad_(), gate, residual, None, None), gate
    )
    assert saved == x.nbytes + 2 * 9 * 4


@pytest.mark.parametrize("centered", [False, True], ids=["RMS", "layer"])
@pytest.mark.parametrize("terms", range(3), ids=["alone", "added", "gated"])
def test_the_private_norm_takes_a_bias_with_either_kind_of_norm(device, terms, centered):
    x, gate, residual, weight, bias, *grads = operands(
        (3, 13, 64), (3, 1, 64), torch.float32, device
    )

    def ours(*tensors):
        output, summed = norm(*tensors, 1e-3, 1.0, centered, None)
        return output if summed is None else (output, summed)

    def exact(x, residual, gate, weight, bias):
        summed = x if residual is None else residual + x * (1 if gate is None else gate)
        output = exact_norm(summed, -1, weight, bias, 1e-3, 1.0, centered)
        return output if residual is None else (output, summed)

    tensors = [x, residual if terms else None, gate if terms == 2 else None, weight, bias]
    _, calls = check_step(ours, exact, tensors, *grads[: 1 + bool(terms)])
    assert calls["gated_add_norm" if terms == 2 else "norm"]


def test_fx_records_the_private_norm_with_all_its_operands():
    def function(x, gate, residual, weight, bias):
        output, summed = norm(x, residual, gate, weight, bias, 1e-3, 1.0, False, None)
        return output * summed

    tensors = operands((3, 5, 8), (3, 1, 8), torch.float32, "cpu")[:5]
    assert torch.equal(torch.fx.symbolic_trace(function)(*tensors), function(*tensors))


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_infinity_or_a_nan_spoils_only_its_row(device, dtype, value):
    x, *others, grad, grad_summed = operands((3, 5, 64), (3, 1, 64), dtype, device)
    clean = with_grads(lambda x: add_norm(x, *others), [x], grad, grad_summed)
    x[1, 2, 5] = value
    spoiled = with_grads(lambda x: add_norm(x, *others), [x], grad, grad_summed)
    assert spoiled[1].isfinite().sum() == x.numel() - 1
    for index in (0, 2):
        clean[index][1, 2] = math.nan
        assert_same_bits(spoiled[index], clean[index])


@pytest.mark.parametrize("shape", [(2, 0, 8), (0, 3, 8)], ids=str)
def test_an_empty_input(device, shape):
    *tensors, grad, grad_summed = operands(shape, (shape[0], 1, 8), torch.float32, device)
    output, summed, *grads = with_grads(add_norm, tensors, grad, grad_summed)
    assert output.shape == summed.shape == shape
    assert all(map(torch.equal, grads, map(torch.zeros_like, tensors)))


@ADDS
@pytest.mark.parametrize(
    ("gate", "error"),
    [
        (1.0, TypeError),
        (torch.ones(4), RuntimeError),
        (torch.ones(3, 1, 8), RuntimeError),
        (torch.ones(1, 2, 1, 8), RuntimeError),
        (torch.ones(8).long(), RuntimeError),
        (torch.ones(8, device="meta"), RuntimeError),
        (torch.ones(8).to_sparse(), RuntimeError),
    ],
)
def test_a_bad_gate(op, gate, error):
    x = torch.ones(2, 3, 8)
    with pytest.raises(error, match="gate"):
        getattr(torch_ops, op)(x, x, 8, gate=gate)
