"""Tests the norms under autograd and autocast."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, with_grads
from norm_helpers import OPS, Norm, check_layer_norm, norm_operands
from torch.autograd import gradcheck, gradgradcheck

import torch_ops


@pytest.mark.parametrize("library", [torch_ops, torch.ops.torch_ops], ids=["eager", "op"])
@pytest.mark.parametrize(
    ("shape", "dims", "keywords"),
    [
        ((3, 7), 1, {}),
        ((2, 2, 4), 2, {"weight_offset": 1.0}),
        ((6,), 1, {}),
        ((2, 3, 2), 1, {"dim": 1}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("op", "absent"),
    [
        *((op, "") for op in OPS),
        ("layer_norm", "w"),
        ("layer_norm", "b"),
        ("layer_norm", "wb"),
        ("rms_norm", "w"),
    ],
)
def test_gradcheck_and_gradgradcheck(device, library, op, shape, dims, keywords, absent):
    norm = Norm(op, shape, torch.float64, device, dims, **keywords)
    operands = dict(zip("xrwb", norm.operands, strict=True))
    present = [name for name, t in operands.items() if t is not None and name not in absent]

    def function(*tensors):
        given = dict(zip(present, tensors, strict=True))
        return norm(*map(given.get, "xrwb"), library=library)

    inputs = [operands[name].requires_grad_() for name in present]
    assert gradcheck(function, inputs, check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(function, inputs)


def test_gradient_penalty(device):
    operands = norm_operands((5, 33), 1, torch.float64, device)

    def penalty_grads(layer_norm):
        x, weight, bias = (t.clone().requires_grad_() for t in operands)
        (slope,) = torch.autograd.grad(
            layer_norm(x, (33,), weight, bias).sin().sum(), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), (x, weight, bias))

    torch.testing.assert_close(penalty_grads(torch_ops.layer_norm), penalty_grads(F.layer_norm))


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
@pytest.mark.parametrize(
    "shape", [(5, 64), (700, 256), (700, 255), (40, 16384), (3, 400_008)], ids=str
)
def test_only_wanted_gradients_are_computed(device, shape, wanted):
    operands = norm_operands(shape, 1, torch.float32, device)
    grad = torch.randn(shape, device=device)
    expected = check_layer_norm(operands[0], 1, *operands[1:], grad)[1:]

    x, weight, bias = map(torch.Tensor.requires_grad_, operands, wanted)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profiler:
        torch_ops.layer_norm(x, shape[-1:], weight, bias).backward(grad)
    *_, call = (event for event in profiler.events() if event.name.endswith("backward_into"))
    assert tuple(bool(call.input_shapes[place]) for place in (10, 12, 13)) == wanted
    for operand, want, full in zip(operands, wanted, expected, strict=True):
        assert torch.equal(operand.grad, full) if want else operand.grad is None


def test_gradient_with_stride_zero(device):
    x, weight, bias = norm_operands((33, 256), 1, torch.bfloat16, device, torch.float32)
    expected = check_layer_norm(x, 1, weight, bias, torch.ones_like(x))[1:]
    leaves = [t.requires_grad_() for t in (x, weight, bias)]
    torch_ops.layer_norm(x, (256,), weight, bias).sum().backward()
    assert all(torch.equal(t.grad, dense) for t, dense in zip(leaves, expected, strict=True))


def test_gradient_of_zeros_without_memory(device):
    x, weight, bias = (t.requires_grad_() for t in norm_operands((5, 64), 1, torch.float32, device))
    torch_ops.layer_norm(x, (64,), weight, bias).sgn().sum().backward()
    assert all((t.grad == 0).all() for t in (x, weight, bias))


def test_changing_a_saved_input_is_noticed(device):
    x = torch.randn(3, 8, device=device, requires_grad=True).clone()
    output = torch_ops.layer_norm(x, (8,))
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_output_may_be_changed_in_place(device):
    x = torch.randn(3, 8, device=device)
    ours, stock = (
        with_grads(lambda x, f=f: f(x, (8,)).relu_(), [x], x.cos())
        for f in (torch_ops.layer_norm, F.layer_norm)
    )
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_without_grad_mode(device, mode):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    with mode():
        output = torch_ops.layer_norm(x, (8,))
    assert not output.requires_grad
    torch.testing.assert_close(output, F.layer_norm(x, (8,)))


@pytest.mark.parametrize("parameter_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("op", OPS[:2])
def test_autocast_follows_torch(device, op, dtype, parameter_dtype, autocast_dtype):
    norm = Norm(op, (9, 64), dtype, device, parameter_dtype=parameter_dtype)

    def run(library):
        function = torch.autocast(device, autocast_dtype)(lambda *t: norm(*t, library=library))
        return with_grads(function, norm.operands, norm.grad)

    try:
        expected = run(F)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="weight must have the input's dtype"):
            run(torch_ops)
        return
    for actual, stock in zip(run(torch_ops), expected, strict=True):
        # Torch's CPU kernel rounds the gradients of float32 parameters to the input's dtype.
        eps = max(torch.finfo(stock.dtype).eps, torch.finfo(dtype).eps if device == "cpu" else 0)
        if op == "rms_norm" and stock.dtype is torch.float64 and dtype is not torch.float64:
            eps = max(eps, torch.finfo(torch.float32).eps)  # The arithmetic is in float32.
        torch.testing.assert_close(actual, stock, rtol=0, atol=8 * eps * float(stock.abs().max()))


def test_out_dtype_overrides_autocast(device):
    x, weight, bias = norm_operands((9, 64), 1, torch.float32, device)
    expected = torch_ops.layer_norm(x, (64,), weight, bias, out_dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        output = torch_ops.layer_norm(x, (64,), weight, bias, out_dtype=torch.bfloat16)
    torch.testing.assert_close(output, expected, rtol=0, atol=0)
