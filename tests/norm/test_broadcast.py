"""Compares norms whose weight and bias broadcast with the float64 reference."""

import pytest
import torch
from fusion_helpers import check_rows, noise
from helpers import LAYOUTS, runs_code_older_than
from torch.autograd import gradcheck, gradgradcheck

import torch_ops

OPS = pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
FUSED = {"norm": 1, "norm_backward": 1}


def operands(shape, of_weight, of_bias, dtype, device):
    sizes = shape, of_weight, of_bias, shape
    return [None if own is None else noise(own, dtype, device) for own in sizes]


@OPS
@pytest.mark.parametrize("adds", [False, True], ids=["plain", "add"])
@pytest.mark.parametrize(
    ("shape", "own"),
    [
        ((3, 701, 384), (3, 1, 384)),
        ((150, 9, 1152), (150, 1, 1152)),
        ((2, 37, 5120), (2, 1, 5120)),
        ((3, 211, 5, 128), (1, 1, 5, 128)),
        ((3, 4, 50, 64), (1, 4, 1, 64)),
        ((4, 33, 64), (4, 33, 64)),
        ((4, 33, 64), (1, 1, 64)),
    ],
    ids=str,
)
def test_sets_of_parameters_are_fused(device, dtype, op, shape, own, adds):
    residual = noise(shape, dtype, device) if adds else None
    tensors = operands(shape, own, own, dtype, device)
    results, calls = check_rows(op, *tensors, residual, weight_offset=1.0)
    # Before sm_90 there are no thread block clusters, and the widest rows may not be fused.
    assert calls == FUSED or (shape[-1] == 5120 and runs_code_older_than(device, 90))
    again, _ = check_rows(op, *tensors, residual, weight_offset=1.0)
    assert all(map(torch.equal, results, again))


@OPS
@pytest.mark.parametrize("adds", [False, True], ids=["plain", "add"])
@pytest.mark.parametrize(
    ("shape", "of_weight", "of_bias", "dim"),
    [
        ((3, 5, 4, 16), (3, 1, 4, 16), (3, 1, 4, 16), None),
        ((3, 5, 16), (16,), (3, 1, 16), None),
        ((3, 5, 16), (3, 1, 1), (1, 5, 16), None),
        ((3, 5, 16), None, (3, 1, 16), None),
        ((3, 5, 16), (3, 1, 16), None, None),
        ((3, 50, 37), (3, 1, 37), (3, 1, 37), None),
        ((2, 2, 140001), (2, 1, 140001), (2, 1, 140001), None),
        ((70000, 8), (70000, 8), (70000, 8), None),
        ((3, 16, 4, 5), (3, 16, 1, 1), (16,), 1),
    ],
    ids=str,
)
def test_any_other_shapes(device, op, shape, of_weight, of_bias, dim, adds):
    for dtype in (torch.bfloat16, torch.float32):
        residual = noise(shape, torch.float32, device) if adds else None
        check_rows(op, *operands(shape, of_weight, of_bias, dtype, device), residual, dim)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", range(4), ids=["input", "weight", "bias", "grad"])
def test_layouts(device, layout, which):
    tensors = operands((3, 10, 24), (3, 1, 24), (3, 1, 24), torch.bfloat16, device)
    tensors[which] = LAYOUTS[layout](tensors[which])
    check_rows("layer_norm", *tensors)


def test_chunks_of_a_modulation_are_not_copied(device):
    x, _, _, grad = operands((3, 40, 64), None, None, torch.bfloat16, device)
    shift, scale, _ = noise((3, 1, 192), x.dtype, device).chunk(3, -1)
    assert check_rows("layer_norm", x, scale, shift, grad, weight_offset=1.0)[1] == FUSED
    with torch.profiler.profile() as profiler:
        torch_ops.layer_norm(x, 64, scale, shift)
    assert "aten::clone" not in {event.name for event in profiler.events()}


@pytest.mark.parametrize(("of_weight", "of_bias"), [((2, 1, 5), (2, 1, 5)), ((5,), (1, 3, 1))])
def test_gradcheck(device, of_weight, of_bias):
    leaves = [
        t.requires_grad_() for t in operands((2, 3, 5), of_weight, of_bias, torch.float64, device)
    ]

    def norms(x, weight, bias, residual):
        return (
            torch_ops.layer_norm(x, 5, weight, bias, weight_offset=1.0),
            *torch_ops.add_rms_norm(x, residual, 5, bias),
        )

    assert gradcheck(norms, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(norms, leaves, check_fwd_over_rev=True)


@pytest.mark.parametrize("shape", [(3, 1, 8), (1, 8), (1, 1, 1, 8), (2, 1, 4), (2, 5, 8)], ids=str)
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_shapes_that_do_not_broadcast(name, shape):
    with pytest.raises(RuntimeError, match=rf"{name} must have shape \[8\], got .* broadcast"):
        torch_ops.layer_norm(torch.ones(2, 1, 8), 8, **{name: torch.ones(shape)})
