"""Compares the functions that have torch's signatures with torch, and with their definition."""

import random

import pytest
import torch
from helpers import DTYPES, LAYOUTS, assert_same_bits, with_grads
from quant_helpers import (
    INF,
    NAN,
    check_fake_quantize,
    fake_quantize,
    quant_parameters,
)

import torch_ops

# Float64 is left out, because torch rounds such an input through float32.
TORCH_DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def uniform_parameters(x, axis, scale, zero_point):
    if axis is None:
        return scale, zero_point
    count = (x.shape[axis],)
    return x.new_full(count, scale, dtype=torch.float32), x.new_full(
        count, zero_point, dtype=torch.int32
    )


def assert_same_as_torch(x, *arguments):
    grad = torch.randn_like(x)
    (output, grad_input), (expected, expected_grad) = (
        with_grads(lambda x, library=library: fake_quantize(library, x, *arguments), [x], grad)
        for library in (torch_ops, torch)
    )
    assert torch.equal(output, expected)
    assert torch.equal(grad_input, expected_grad)
    assert output.stride() == expected.stride()
    return output, expected


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
@pytest.mark.parametrize("axis", [None, 0, 1, 2])
@pytest.mark.parametrize("bounds", [(-128, 127), (-20, 235), (-32768, 32767)], ids=str)
def test_bit_equal_to_torch(device, dtype, axis, bounds):
    x = torch.randn(37, 24, 131, dtype=dtype, device=device)
    assert_same_bits(*assert_same_as_torch(x, *quant_parameters(x, axis), axis, *bounds))


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_tensor_parameters_per_tensor_as_torch(device, dtype):
    x = torch.randn(1001, dtype=dtype, device=device)
    scale, zero_point = torch.tensor([0.013], device=device), torch.tensor([5], device=device).int()
    assert_same_as_torch(x, scale, zero_point, None)


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_floating_zero_point_per_channel_as_torch(device, dtype):
    x = torch.randn(64, 1001, dtype=dtype, device=device)
    scale, zero_point = quant_parameters(x, 0)
    assert_same_as_torch(x, scale, zero_point + torch.rand_like(scale), 0)


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("count", [1, 2, 7, 8, 9, 31, 255, 1023, 1025, 4096, 8193, 70001])
def test_sizes(device, dtype, axis, count):
    x = torch.randn(3, count, dtype=dtype, device=device)
    check_fake_quantize(x, *quant_parameters(x, axis), axis)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, dtype, axis, layout):
    x = LAYOUTS[layout](torch.randn(5, 12, 3, 40, dtype=dtype, device=device))
    for lay_out in LAYOUTS.values():
        grad = lay_out(torch.randn(x.shape, dtype=dtype, device=device))
        output, _ = check_fake_quantize(x, *quant_parameters(x, axis), axis, grad=grad)
    assert output.stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice([1, 2, 3, 8, 9, 16, 33]) for _ in range(rng.randint(1, 4))]
    dtype, axis = rng.choice(DTYPES), rng.choice([None, *range(len(shape))])
    x, grad = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
    x[torch.rand(shape, device=device) < 0.02] = rng.choice([INF, -INF, NAN])
    x, grad = (rng.choice(list(LAYOUTS.values()))(t) for t in (x, grad))
    scale, zero_point = quant_parameters(x, axis)
    if axis is not None:
        scale = rng.choice(list(LAYOUTS.values()))(scale.to(rng.choice(DTYPES)))
        zero_point = rng.choice([zero_point, zero_point.long(), zero_point + 0.25])
    check_fake_quantize(
        x, scale, zero_point, axis, (-rng.randint(20, 200), rng.randint(20, 200)), grad
    )


@pytest.mark.parametrize(
    "zero_dtype", [torch.uint8, torch.int8, torch.int16, torch.int64, *DTYPES], ids=str
)
@pytest.mark.parametrize("axis", [None, 0])
def test_parameter_dtypes(device, dtype, zero_dtype, axis):
    x = torch.randn(4, 64, device=device)
    count = 1 if axis is None else 4
    scale = torch.full((count,), 0.02, dtype=dtype, device=device)
    check_fake_quantize(x, scale, (torch.arange(count, device=device) + 2.75).to(zero_dtype), axis)


@pytest.mark.parametrize("axis", [None, 0])
def test_gradient_matches_its_definition(device, dtype, axis):
    """Uses multiples of 1/4, which are exact in every dtype and include ties and both bounds."""
    x = (torch.arange(-60, 61, device=device) / 4).to(dtype).repeat(2, 1)
    grad = torch.randn_like(x)
    output, grad_input = check_fake_quantize(
        x, *uniform_parameters(x, axis, 1.0, 1), axis, (-8, 7), grad
    )
    codes = [round(value) + 1 for value in x[0].tolist()]
    assert output[0].tolist() == [min(max(code, -8), 7) - 1 for code in codes]
    passed = [g if -8 <= code <= 7 else 0 for g, code in zip(grad[0].tolist(), codes, strict=True)]
    assert grad_input[0].tolist() == passed


@pytest.mark.parametrize("axis", [None, 0])
def test_special_values(device, axis):
    x = torch.tensor([[1, INF, NAN, -INF, 26]], device=device)
    grad = torch.tensor([[2, INF, 3, NAN, -INF]], device=device)
    output, grad_input = check_fake_quantize(
        x, *uniform_parameters(x, axis, 0.1, 0), axis, grad=grad
    )
    assert output[0].tolist() == pytest.approx([1, 12.7, NAN, -12.8, 12.7], nan_ok=True)
    assert grad_input[0].tolist() == [2, 0, 0, 0, 0]


@pytest.mark.parametrize("axis", [None, 0])
def test_zero_point_is_added_after_rounding(device, axis):
    x = torch.tensor([0.5], device=device)
    assert fake_quantize(torch_ops, x, *uniform_parameters(x, axis, 1.0, 1), axis).item() == 0


def test_float64_keeps_its_precision(device):
    x = torch.tensor([0.3, 0.25 + 1e-12], dtype=torch.float64, device=device)
    assert fake_quantize(torch_ops, x, 0.1, 0, None).tolist() == [3 * 0.1, 3 * 0.1]


@pytest.mark.parametrize(
    ("shape", "axis"), [((), None), ((0,), None), ((3, 0), 0), ((3, 0), 1)], ids=str
)
def test_scalar_and_empty(device, shape, axis):
    x = torch.randn(shape, device=device)
    results = check_fake_quantize(x, *quant_parameters(x, axis), axis)
    assert [t.shape for t in results] == [shape, shape]


@pytest.mark.parametrize("axis", [None, 0])
def test_saves_one_bit_an_element(device, axis):
    x = torch.randn(11, 101, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda _: None):
        fake_quantize(torch_ops, x, *quant_parameters(x, axis), axis)
    assert saved == [(11 * 101 + 7) // 8]


def test_parameters_get_no_gradient(device):
    x = torch.randn(3, 8, device=device)
    scale, zero_point = quant_parameters(x, 0)
    assert not fake_quantize(torch_ops, x, scale.requires_grad_(), zero_point, 0).requires_grad
    fake_quantize(torch_ops, x.requires_grad_(), scale, zero_point, 0).sum().backward()
    assert scale.grad is None and x.grad is not None


def test_second_derivative(device):
    x = torch.randn(40, 5, dtype=torch.float64, device=device).t().requires_grad_()
    output = fake_quantize(torch_ops, x, 0.01, 0, None)
    (slope,) = torch.autograd.grad(output.pow(3).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    inside = (x > -1.285) & (x < 1.275)
    torch.testing.assert_close(curvature, 6 * output * inside)
