"""Layer norm's values and gradients against the float64 reference."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, LAYOUTS, check_layer_norm, exact_layer_norm, norm_operands, with_grads

import torch_ops

# Primes, and both sides of each size at which a team, a block or a cluster changes.
WIDTHS = [1, 2, 3, 8, 17, 24, 96, 127, 128, 264, 520, 768, 1000, 1031, 2056, 4096, 4097, 4224]
WIDTHS += [8192, 8200, 12288, 16384, 16392, 32776, 65536, 65544, 100003]


@pytest.mark.parametrize("width", WIDTHS)
def test_widths(device, dtype, width):
    x, weight, bias = norm_operands((13, width), 1, dtype, device)
    check_layer_norm(x, 1, weight, bias)


@pytest.mark.parametrize(
    "shape",
    [(1, 64), (65535, 8), (65537, 7), (70001, 16), (4099, 384), (701, 1031), (601, 8320)],
    ids=str,
)
def test_row_counts(device, dtype, shape):
    x, weight, bias = norm_operands(shape, 1, dtype, device)
    check_layer_norm(x, 1, weight, bias)


def test_rows_of_a_million(device):
    x, weight, bias = norm_operands((2, 1 << 20), 1, torch.float32, device)
    check_layer_norm(x, 1, weight, bias)


@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("shape", "dims"), [((2, 2, 2, 2), 3), ((37,), 1), ((3, 5, 7), 3), ((3, 300, 6, 8), 2)], ids=str
)
def test_shapes_and_absent_parameters(device, dtype, shape, dims, has_weight, has_bias):
    x, weight, bias = norm_operands(shape, dims, dtype, device)
    check_layer_norm(x, dims, weight if has_weight else None, bias if has_bias else None)


@pytest.mark.parametrize("normalized_shape", [5, [5], (5,), torch.Size([5])], ids=repr)
def test_forms_of_normalized_shape(normalized_shape):
    x = torch.randn(3, 5)
    torch.testing.assert_close(torch_ops.layer_norm(x, normalized_shape), F.layer_norm(x, (5,)))


@pytest.mark.parametrize("out_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [61, 768, 9000])
def test_out_dtype_and_fp32_parameters(device, dtype, out_dtype, width):
    for parameter_dtype in {dtype, torch.promote_types(dtype, torch.float32)}:
        x, weight, bias = norm_operands((67, width), 1, dtype, device, parameter_dtype)
        results = check_layer_norm(x, 1, weight, bias, out_dtype=out_dtype)
        assert [t.dtype for t in results] == [out_dtype, dtype, parameter_dtype, parameter_dtype]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operand", ["input", "weight", "bias", "grad"])
def test_layouts(device, dtype, operand, layout):
    x, weight, bias = norm_operands((5, 7, 4, 16), 2, dtype, device)
    tensors = {"input": x, "weight": weight, "bias": bias, "grad": torch.randn_like(x)}
    tensors[operand] = LAYOUTS[layout](tensors[operand])
    x, weight, bias, grad = tensors.values()
    output = check_layer_norm(x, 2, weight, bias, grad)[0]
    assert output.stride() == F.layer_norm(x, (4, 16), weight, bias).stride()


@pytest.mark.parametrize("seed", range(40))
def test_random_problems(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dims, dtype = rng.randint(1, 2), rng.choice(DTYPES)
    shape = [rng.randint(1, 12) for _ in range(rng.randint(0, 2) + dims - 1)]
    shape.append(rng.choice([rng.randint(1, 300), 8 * rng.randint(1, 300)]))
    parameter_dtype = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
    out_dtype = rng.choice([None, None, *DTYPES])
    x, weight, bias = norm_operands(shape, dims, dtype, device, parameter_dtype)
    grad = torch.randn(shape, device=device).to(out_dtype or dtype)
    x, weight, bias, grad = (rng.choice(list(LAYOUTS.values()))(t) for t in (x, weight, bias, grad))
    weight, bias = rng.choice([weight, None]), rng.choice([bias, None])
    check_layer_norm(x, dims, weight, bias, grad, rng.choice([1e-5, 1e-2]), out_dtype)


@pytest.mark.parametrize("shape", [(512, 96), (512, 768), (256, 4097), (128, 16384)], ids=str)
@pytest.mark.parametrize("offset", [0, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_error_is_at_most_torchs_or_one_rounding(device, dtype, shape, offset):
    x, weight, bias = norm_operands(shape, 1, dtype, device)
    operands, grad = (x + offset, weight, bias), torch.randn_like(x)
    ours, stock = (
        with_grads(lambda x, w, b, f=f: f(x, shape[-1:], w, b), operands, grad)
        for f in (torch_ops.layer_norm, F.layer_norm)
    )
    for our, their, exact in zip(ours, stock, exact_layer_norm(operands, 1, grad), strict=True):
        one_rounding = torch.finfo(dtype).eps / 2 * exact.norm()
        assert (our - exact).norm() <= max((their - exact).norm(), one_rounding)


@pytest.mark.parametrize("shape", [(5, 4), (5, 1000), (5, 1001)], ids=str)
def test_large_mean(device, shape):
    x = torch.randn(shape, device=device) + 2000
    output = check_layer_norm(x, 1, None, None)[0]
    assert (output.var(-1, correction=0) - 1).abs().max() < 1e-3


@pytest.mark.parametrize("value", [0.0, 0.1, -1234.5678])
@pytest.mark.parametrize("width", [10, 768])
def test_constant_rows_give_zeros(device, dtype, value, width):
    x = torch.full((1, width), value, dtype=dtype, device=device)
    assert (torch_ops.layer_norm(x, (width,), eps=1e-12) == 0).all()


def test_known_row(device):
    output = torch_ops.layer_norm(torch.tensor([[1.5, 0, 0, 0]], device=device), (4,))
    assert output[0].tolist() == pytest.approx([1.732, -0.577, -0.577, -0.577], abs=1e-3)


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
@pytest.mark.parametrize("width", [7, 32, 2048])
def test_a_special_value_spoils_only_its_row(device, dtype, special, width):
    x = torch.randn(9, width, dtype=dtype, device=device)
    x[4, 3] = special
    for result in with_grads(lambda x: torch_ops.layer_norm(x, (width,)), [x], torch.randn_like(x)):
        assert result[4].isnan().all()
        assert result[:4].isfinite().all() and result[5:].isfinite().all()


def test_a_variance_that_overflows_gives_nan(device):
    x = torch.tensor([[1e25, -1e25, 3e24, 0], [1, 2, 3, 4]], device=device)
    output = torch_ops.layer_norm(x, (4,))
    assert output[0].isnan().all() and output[1].isfinite().all()


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 8), (4, 0)], ids=str)
def test_empty(device, shape):
    operands = norm_operands(shape, 1, torch.bfloat16, device)
    output, grad_input, *parameter_grads = with_grads(
        lambda x, w, b: torch_ops.layer_norm(x, shape[-1:], w, b), operands, operands[0]
    )
    assert output.shape == grad_input.shape == shape
    for grad in parameter_grads:
        assert torch.equal(grad, torch.zeros_like(operands[1]))


@pytest.mark.parametrize("shape", [(3001, 256), (301, 1001), (301, 16384)], ids=str)
def test_results_repeat_bit_for_bit(device, shape):
    operands = norm_operands(shape, 1, torch.float32, device)
    grad = torch.randn(shape, device=device)
    first, *others = (
        with_grads(lambda x, w, b: torch_ops.layer_norm(x, shape[-1:], w, b), operands, grad)
        for _ in range(4)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_agree_with_torchs(device, narrow):
    """With a zero weight the output is the bias, so it shows the conversions alone."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(narrow)
    wide = every.float()
    midpoints = wide[:-1] / 2 + wide[1:] / 2
    above, below = (midpoints.nextafter(end) for end in (wide[1:], wide[:-1]))
    edges = torch.tensor([65519.99, 65520, 3.4e38, 1e-45], device=device)
    for bias, out_dtype in [
        (every, torch.float32),
        (torch.cat([wide, midpoints, above, below, edges]), narrow),
    ]:
        zeros = torch.zeros_like(bias)
        output = torch_ops.layer_norm(zeros, bias.shape, zeros, bias, out_dtype=out_dtype)
        torch.testing.assert_close(output, bias.to(out_dtype), rtol=0, atol=0, equal_nan=True)
