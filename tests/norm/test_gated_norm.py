"""Compares the gated RMS norm with the float64 reference."""

import pytest
import torch
from fusion_helpers import check_gated, noise
from helpers import LAYOUTS, allocated_bytes, runs_code_older_than, with_grads
from torch.autograd import gradcheck, gradgradcheck

import torch_ops

ORDERS = pytest.mark.parametrize("gate_first", [False, True], ids=["gate last", "gate first"])
FUSED = {"gated_norm": 1, "gated_norm_backward": 1}


def operands(shape, dtype, device, weight_shape=None):
    x, gate, grad = (noise(shape, dtype, device, scale) for scale in (2, 3, 1))
    return x, gate, noise(weight_shape or shape[-1:], dtype, device), grad


@ORDERS
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize(
    "shape",
    [(3, 8), (777, 128), (5, 61, 1000), (70, 5120), (9, 20000), (33, 77), (2, 140001)],
    ids=str,
)
def test_values_and_gradients(device, dtype, shape, activation, gate_first):
    results, calls = check_gated(
        *operands(shape, dtype, device), activation=activation, gate_first=gate_first
    )
    assert results[0].dtype is dtype
    widest = 2048 if runs_code_older_than(device, 90) else 8000
    is_direct = shape[-1] % 8 == 0 and shape[-1] < widest and dtype is not torch.float64
    assert calls == FUSED if device == "cpu" or is_direct else calls["gated_norm"] > 0


@ORDERS
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", [0, 1, 3], ids=["input", "gate", "grad"])
def test_layouts(device, layout, which, gate_first):
    tensors = list(operands((5, 6, 24), torch.bfloat16, device))
    tensors[which] = LAYOUTS[layout](tensors[which])
    assert check_gated(*tensors, gate_first=gate_first)[0][0].is_contiguous()


def test_a_gate_that_is_a_slice_is_not_copied(device):
    x, _, weight, grad = operands((64, 4, 128), torch.bfloat16, device, (1, 4, 128))
    gate = noise((64, 1296), x.dtype, device)[:, 16:528].unflatten(1, (4, 128))
    assert check_gated(x, gate, weight, grad, gate_first=True)[1] == FUSED
    assert (
        allocated_bytes(lambda: torch_ops.gated_rms_norm(x, gate, 128, weight), device)[0]
        == x.nbytes
    )


@ORDERS
@pytest.mark.parametrize(
    "weight_shape", [(1, 1, 3, 40), (4, 1, 1, 40), (4, 1, 3, 40), (4, 9, 3, 1)], ids=str
)
def test_weights_that_broadcast(device, dtype, weight_shape, gate_first):
    check_gated(
        *operands((4, 9, 3, 40), dtype, device, weight_shape),
        gate_first=gate_first,
        weight_offset=1.0,
    )


@ORDERS
@pytest.mark.parametrize("width", [64, 21])
@pytest.mark.parametrize(
    "dtypes",
    [
        "bbfb",
        "bbff",
        "bbbf",
        "hhff",
        "fbff",
        "bfbb",
        "fffb",
        "bbhb",
        "bbbh",
        "fffd",
    ],  # The letters are the dtypes of x, the gate, the weight and the output.
)
def test_mixed_dtypes(device, dtypes, width, gate_first):
    named = {"b": torch.bfloat16, "h": torch.float16, "f": torch.float32, "d": torch.float64}
    tensors = [
        t.to(named[d])
        for t, d in zip(operands((37, width), torch.float64, device), dtypes, strict=True)
    ]
    (output, *_), _ = check_gated(*tensors, gate_first=gate_first, out_dtype=tensors[3].dtype)
    assert output.dtype is tensors[3].dtype


@ORDERS
def test_without_a_weight_and_over_two_dimensions(device, gate_first):
    x, gate, weight, grad = operands((7, 3, 16), torch.float32, device, (3, 16))
    for own in (weight, None):
        assert check_gated(x, gate, own, grad, dims=2, gate_first=gate_first)[1] == FUSED


@ORDERS
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("weight_shape", [(5,), (1, 3, 5)], ids=str)
def test_gradcheck(device, weight_shape, activation, gate_first):
    leaves = [
        t.requires_grad_() for t in operands((2, 3, 5), torch.float64, device, weight_shape)[:3]
    ]

    def norm(x, gate, weight):
        return torch_ops.gated_rms_norm(
            x, gate, 5, weight, 1e-3, activation=activation, gate_first=gate_first
        )

    assert gradcheck(norm, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(norm, leaves, check_fwd_over_rev=True)


def test_an_empty_input(device):
    *tensors, grad = operands((0, 8), torch.float32, device)
    *wholes, of_weight = with_grads(
        lambda x, gate, w: torch_ops.gated_rms_norm(x, gate, 8, w), tensors, grad
    )
    assert all(t.shape == (0, 8) for t in wholes) and not of_weight.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate": None}, TypeError, "gate must be a tensor"),
        ({"gate": torch.ones(8)}, RuntimeError, r"gate must have shape \[2, 8\]"),
        ({"gate": torch.ones(2, 8).double()}, RuntimeError, "gate must have the input's dtype"),
        ({"normalized_shape": 4}, RuntimeError, "normalized_shape"),
        ({"weight": torch.ones(3, 8)}, RuntimeError, "weight must have shape"),
        ({"activation": None}, RuntimeError, "activation must be 'silu' or 'sigmoid'"),
        ({"gate_first": 1}, TypeError, "gate_first must be a bool"),
    ],
)
def test_bad_input(change, error, message):
    good = {"input": torch.ones(2, 8), "gate": torch.ones(2, 8), "normalized_shape": 8}
    with pytest.raises(error, match=message):
        torch_ops.gated_rms_norm(**good | change)
