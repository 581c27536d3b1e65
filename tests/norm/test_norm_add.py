"""Tests what only the norms with a fused residual add do."""

import itertools

import pytest
import torch
from helpers import DTYPES, runs_code_older_than, with_grads
from norm_helpers import Norm

import torch_ops

ADDS = ["add_layer_norm", "add_rms_norm"]
bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    "shape", [(67, 61), (67, 768), (131, 1001), (9, 20000), (2, 400_008)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "parameter_dtype"),
    [(bf16, fp32, bf16), (fp16, fp32, fp32), (bf16, bf16, fp32), (fp32, fp16, fp32)],
    ids=str,
)
@pytest.mark.parametrize("out_dtype", [None, fp32], ids=str)
def test_mixed_dtypes(device, dtype, residual_dtype, parameter_dtype, out_dtype, shape):
    norm = Norm(
        ADDS[0],
        shape,
        dtype,
        device,
        residual_dtype=residual_dtype,
        parameter_dtype=parameter_dtype,
        out_dtype=out_dtype,
    )
    summed_dtype = torch.promote_types(dtype, residual_dtype)
    expected = [out_dtype or dtype, summed_dtype, dtype, residual_dtype, *[parameter_dtype] * 2]
    assert [result.dtype for result in norm.check()] == expected


@pytest.mark.parametrize("out_dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "residual_dtype"), [(bf16, fp32), (fp32, bf16), (fp32, fp32)], ids=str
)
def test_every_out_dtype(device, dtype, residual_dtype, out_dtype):
    Norm(
        ADDS[1], (9, 64), dtype, device, residual_dtype=residual_dtype, out_dtype=out_dtype
    ).check()


@pytest.mark.parametrize("used", [0, 1], ids=["normalized", "summed"])
@pytest.mark.parametrize("residual_dtype", [bf16, fp32], ids=str)
@pytest.mark.parametrize("op", ADDS)
def test_a_gradient_through_one_output_alone(device, op, residual_dtype, used):
    norm = Norm(op, (33, 256), bf16, device, residual_dtype=residual_dtype)
    norm.grads[1 - used].zero_()
    expected = norm.check()[2:4]
    alone = with_grads(
        lambda x, r: norm(x, r, norm.weight, norm.bias)[used], norm.operands[:2], norm.grads[used]
    )
    if runs_code_older_than(device, 80):
        # These GPUs have little shared memory, so a second incoming gradient changes how threads
        # split a row, and with that the order of the sums.
        torch.testing.assert_close(alone[1:], expected)
    else:
        assert all(map(torch.equal, alone[1:], expected))


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
@pytest.mark.parametrize("residual_dtype", [bf16, fp32], ids=str)
def test_any_operands_may_want_a_gradient(device, residual_dtype, wanted):
    norm = Norm(ADDS[1], (33, 256), bf16, device, residual_dtype=residual_dtype)
    expected = norm.step()[2:]
    operands = list(map(torch.Tensor.requires_grad_, norm.operands, wanted))
    outputs = norm(*operands, None)
    assert outputs[1].requires_grad == (wanted[0] or wanted[1])
    torch.autograd.backward(outputs[: 1 + any(wanted[:2])], norm.grads[: 1 + any(wanted[:2])])
    for operand, want, full in zip(operands, wanted, expected, strict=True):
        assert torch.equal(operand.grad, full) if want else operand.grad is None


def test_the_two_terms_do_not_share_a_gradient_buffer(device):
    x, residual = (torch.randn(3, 8, device=device, requires_grad=True) for _ in range(2))
    torch_ops.add_layer_norm(x, residual, (8,))[0].sin().sum().backward()
    assert torch.equal(x.grad, residual.grad) and x.grad.data_ptr() != residual.grad.data_ptr()


def test_one_tensor_as_both_terms(device):
    x = torch.randn(3, 8, device=device)
    fused = with_grads(lambda x: torch_ops.add_rms_norm(x, x, (8,))[0], [x], x.cos())
    torch.testing.assert_close(
        fused, with_grads(lambda x: torch_ops.rms_norm(x + x, (8,)), [x], x.cos())
    )


def test_a_residual_stream_follows_the_unfused_one(device):
    def stream(add_norm, x, weight):
        residual = x.float()
        for _ in range(4):
            x, residual = add_norm(x.sin(), residual, (64,), weight)
        return x, residual

    def unfused(x, residual, shape, weight):
        summed = x + residual
        return torch.nn.functional.rms_norm(summed, shape, weight), summed

    x, weight = torch.randn(9, 64, device=device), torch.randn(64, device=device)
    ours, stock = (
        with_grads(lambda *t, f=f: stream(f, *t), [x, weight], x.cos(), x.sin())
        for f in (torch_ops.add_rms_norm, unfused)
    )
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", ADDS)
def test_autocast_treats_it_as_the_plain_norm(device, op):
    norm = Norm(op, (9, 64), bf16, device, parameter_dtype=fp32, residual_dtype=fp32)
    plain = Norm(op.removeprefix("add_"), (9, 64), bf16, device, parameter_dtype=fp32)
    with torch.autocast(device, bf16):
        output, summed = norm(*norm.operands)
        assert (output.dtype, summed.dtype) == (plain(*plain.operands).dtype, fp32)
