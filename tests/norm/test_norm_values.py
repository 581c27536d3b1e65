"""Compares the norms' values and gradients with the float64 reference."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, LAYOUTS, with_grads
from norm_helpers import OPS, Norm, check_layer_norm, norm_operands

import torch_ops

# The widths include primes, and both sides of each size at which the CUDA launch plan changes.
WIDTHS = [1, 2, 3, 8, 17, 24, 96, 127, 128, 264, 520, 768, 1000, 1031, 2056, 4096, 4097, 4224]
WIDTHS += [8192, 8200, 12288, 16384, 16392, 32776, 50257, 65536, 65544, 100003, 131072, 147464]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("op", ["layer_norm", "add_rms_norm"])
def test_widths(device, dtype, op, width):
    Norm(op, (13, width), dtype, device).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_narrow_width(device, dtype):
    for width in range(1, 170):
        Norm("layer_norm", (40000 // width, width), dtype, device).check()


@pytest.mark.parametrize(
    "shape",
    [
        (1, 64),
        (65535, 8),
        (65537, 7),
        (70001, 16),
        (4099, 384),
        (701, 1031),
        (601, 8320),
        (67, 20001),
        (45, 65537),
        (23, 100002),
        (150, 75_000),
    ],
    ids=str,
)
@pytest.mark.parametrize("op", ["layer_norm", "add_rms_norm"])
def test_row_counts(device, dtype, op, shape):
    Norm(op, shape, dtype, device).check()


@pytest.mark.parametrize(
    "shape", [(2, 1 << 20), (23, 530_008), (5, 500_009), (1, 3_000_008)], ids=str
)
@pytest.mark.parametrize(
    ("op", "dtype"),
    list(zip(OPS, [torch.float32, torch.bfloat16, torch.float16, torch.float64], strict=True)),
    ids=str,
)
def test_rows_of_a_million(device, op, dtype, shape):
    Norm(op, shape, dtype, device).check()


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
@pytest.mark.parametrize("width", [61, 768, 9000, 530_008])
def test_out_dtype_and_fp32_parameters(device, dtype, out_dtype, width):
    for parameter_dtype in {dtype, torch.promote_types(dtype, torch.float32)}:
        x, weight, bias = norm_operands(
            (67 if width < 10**5 else 3, width), 1, dtype, device, parameter_dtype
        )
        results = check_layer_norm(x, 1, weight, bias, out_dtype=out_dtype)
        assert [t.dtype for t in results] == [out_dtype, dtype, parameter_dtype, parameter_dtype]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [7, 264, 1001])
def test_weight_offset(device, dtype, op, width):
    Norm(op, (67, width), dtype, device, weight_offset=1.0).check()


def test_weight_offset_is_added_before_rounding(device):
    x = torch.tensor([[1.0, -1.0]], dtype=torch.bfloat16, device=device)
    weight = torch.full_like(x[0], 2**-10)
    output = torch_ops.rms_norm(x, 2, weight, 0.0, weight_offset=1, out_dtype=torch.float32)
    assert output.tolist() == [[1 + 2**-10, -1 - 2**-10]]
    assert torch.equal(torch_ops.rms_norm(x, 2, None, 0.0, weight_offset=1), x)


@pytest.mark.parametrize("shape", [(512, 96), (512, 768), (256, 4097), (128, 16384)], ids=str)
@pytest.mark.parametrize("offset", [0, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", OPS[:2])
def test_error_is_at_most_torchs_or_one_rounding(device, op, dtype, shape, offset):
    norm = Norm(op, shape, dtype, device)
    norm.input += offset
    stock = with_grads(lambda *operands: norm(*operands, library=F), norm.operands, norm.grad)
    for our, their, exact in zip(norm.step(), stock, norm.exact_step(), strict=True):
        one_rounding = torch.finfo(dtype).eps / 2 * exact.norm()
        assert (our - exact).norm() <= max((their - exact).norm(), one_rounding)


# Together, these shapes and layouts reach every kind of kernel.
KINDS = {
    "direct": ((16, 768), "contiguous"),
    "narrow": ((16, 10), "contiguous"),
    "peeled": ((16, 1001), "contiguous"),
    "crosswise": ((16, 96), "transposed"),
    "staged": ((9, 2048), "misaligned"),
    "cluster": ((9, 40000), "contiguous"),
    "spread": ((9, 600_008), "contiguous"),
    "streaming": ((9, 600_009), "contiguous"),
    "gaps": ((9, 32), "element gaps"),
}


@pytest.fixture(params=KINDS)
def kind(request):
    shape, layout = KINDS[request.param]
    return shape, LAYOUTS[layout]


@pytest.mark.parametrize("shape", [(5, 4), (5, 1000), (5, 1001)], ids=str)
def test_large_mean(device, shape):
    x = torch.randn(shape, device=device) + 2000
    output = check_layer_norm(x, 1, None, None)[0]
    assert (output.var(-1, correction=0) - 1).abs().max() < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("spoil", ["large mean", "first column", "every eighth column"])
def test_rows_that_mislead_an_estimate_of_the_mean(device, dtype, kind, spoil):
    norm = Norm("layer_norm", kind[0], dtype, device)
    step = {"large mean": 1, "first column": kind[0][1], "every eighth column": 8}[spoil]
    norm.input[:, ::step] += 2000
    norm.lay_out(kind[1]).check()


@pytest.mark.parametrize("value", [0.0, 0.1, -1234.5678, 9.87e19])
def test_constant_rows_give_zeros(device, dtype, kind, value):
    value = min(value, torch.finfo(dtype).max)
    x = kind[1](torch.full(kind[0], value, dtype=dtype, device=device))
    assert (torch_ops.layer_norm(x, x.shape[-1:], eps=1e-12) == 0).all()


@pytest.mark.parametrize("value", [0.1, -1234.5678])
def test_constant_rows_give_zeros_in_primitives_too(device, value):
    x = torch.full((3, 1000), value, device=device)
    assert (torch.vmap(lambda row: torch_ops.layer_norm(row, (1000,), eps=1e-12))(x) == 0).all()


def test_a_huge_constant_row_gives_zeros_or_nan(device, kind):
    x = kind[1](torch.full(kind[0], 1.234e25, device=device))
    assert not torch_ops.layer_norm(x, x.shape[-1:]).nan_to_num(0).any()


def test_the_gradients_lose_no_more_than_the_rounding_of_a_large_mean(device, kind):
    norm = Norm("layer_norm", kind[0], torch.float32, device)
    norm.input += 2000
    norm.lay_out(kind[1])
    bound = 2**-24 * 2000 / norm.input.double().std(-1).min()
    for ours, exact in zip(norm.step()[1:], norm.exact_step()[1:], strict=True):
        assert (ours - exact).norm() <= bound * exact.norm()


def test_half_zeros_with_a_tiny_eps(device):
    x = torch.zeros(1, 10, dtype=torch.float16, device=device)
    for function in (torch_ops.layer_norm, torch_ops.rms_norm):
        assert torch.equal(function(x, (10,), eps=1e-12), x)


def test_known_row(device):
    output = torch_ops.layer_norm(torch.tensor([[1.5, 0, 0, 0]], device=device), (4,))
    assert output[0].tolist() == pytest.approx([1.732, -0.577, -0.577, -0.577], abs=1e-3)


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
@pytest.mark.parametrize("function", [torch_ops.layer_norm, torch_ops.rms_norm])
def test_a_special_value_spoils_only_its_row(device, dtype, kind, function, special):
    x = torch.randn(kind[0], dtype=dtype, device=device)
    grad = torch.randn_like(x)
    x[4, [0, -1]] = grad[4, [0, -1]] = special
    for result in with_grads(lambda x: function(x, x.shape[-1:]), [kind[1](x)], grad):
        assert result[4].isnan().all()
        assert result[:4].isfinite().all() and result[5:].isfinite().all()


def test_a_variance_that_overflows_gives_nan(device):
    x = torch.tensor([[1e25, -1e25, 3e24, 0], [1, 2, 3, 4]], device=device)
    output = torch_ops.layer_norm(x, (4,))
    assert output[0].isnan().all() and output[1].isfinite().all()


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 8), (4, 0)], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_empty(device, op, shape):
    norm = Norm(op, shape, torch.bfloat16, device)
    results = norm.step()
    count = 2 * len(norm.grads)
    assert all(result.shape == shape for result in results[:count])
    assert all(torch.equal(grad, torch.zeros_like(norm.weight)) for grad in results[count:])
    Norm(op, (3, 8), torch.bfloat16, device).check()


@pytest.mark.parametrize("op", ["layer_norm", "add_rms_norm"])
def test_results_repeat_bit_for_bit(device, op, kind):
    width = kind[0][1]
    norm = Norm(op, (max(16, 2_000_000 // width // 8 * 8), width), torch.float32, device).lay_out(
        kind[1]
    )
    first = norm.step()
    assert all(all(map(torch.equal, first, norm.step())) for _ in range(3))


@pytest.mark.parametrize("op", OPS[:2])
def test_the_reference_is_torchs_definition(op):
    norm = Norm(op, (5, 3, 7), torch.float64, "cpu", dims=2)
    stock = with_grads(lambda *operands: norm(*operands, library=F), norm.operands, norm.grad)
    torch.testing.assert_close(norm.exact_step(), stock, rtol=1e-12, atol=1e-12)


def test_rms_norm_takes_torchs_default_eps(device, dtype):
    size = 1e-8 if dtype is torch.float64 else 3e-4
    x = (torch.randn(5, 64, device=device) * size).to(dtype)
    torch.testing.assert_close(torch_ops.rms_norm(x, (64,)), F.rms_norm(x, (64,)))
    torch.testing.assert_close(torch_ops.add_rms_norm(x, 0 * x, (64,))[0], F.rms_norm(x, (64,)))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_rms_norm_takes_any_floating_weight_as_torch_does(device, dtype, weight_dtype):
    x, weight, _ = norm_operands((5, 64), 1, dtype, device, weight_dtype)
    ours, stock = (
        with_grads(lambda x, w, f=f: f(x, (64,), w), [x, weight], x.cos())
        for f in (torch_ops.rms_norm, F.rms_norm)
    )
    for actual, expected in zip(ours, stock, strict=True):
        eps = max(torch.finfo(expected.dtype).eps, torch.finfo(torch.float32).eps)
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=8 * eps * float(expected.abs().max())
        )


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_agree_with_torchs(device, narrow):
    """With a zero weight the output is the bias, so only the dtype conversions affect it."""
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
