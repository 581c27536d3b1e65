"""The schemes that search for their scales."""

import math
from dataclasses import replace

import pytest
import torch
from dynamic_helpers import check_dynamic, noise
from helpers import assert_same_bits, native_calls

from torch_ops import dynamic_fake_quantize, quantize
from torch_ops._ops.quant.dynamic import op, quantize_op
from torch_ops.schemes import MX, NVFP4, SymmetricInt

INT4 = SymmetricInt(4, group_size=32, scale_dtype=torch.bfloat16, search=True)
SCHEMES = {
    "int4": INT4,
    "narrow int4": replace(INT4, narrow_range=True),
    "int3": SymmetricInt(3, group_size=128, convention="compressed-tensors", search=True),
    "narrow int2": SymmetricInt(2, group_size=8, narrow_range=True, search=True),
    "int8 rows": SymmetricInt(8, scale_dtype=torch.float16, search=True),
    "nvfp4": NVFP4(search=True),
    "torchao's nvfp4": NVFP4(convention="torchao", search=True),
    "mxfp4": MX(search=True),
    "mxfp4 rounded down": MX(scale_rounding="floor", search=True),
    "mxfp8": MX("e4m3", scale_rounding="rceil", search=True),
}
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES.keys())
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def importance_of(width, device):
    """Returns values that span four decades, as the mean squares of a layer's inputs do."""
    return 10 ** torch.empty(width).uniform_(-2, 2).to(device)


def errors(x, output, scheme, importance):
    """Returns the weighted squared error of each group, in float64."""
    squares = (x.double() - output.double()).square() * importance.double()
    return squares.unflatten(-1, (-1, scheme._spec().group_size or x.shape[-1])).sum(-1)


def plain(scheme):
    divides = {"convention": "compressed-tensors"} if isinstance(scheme, SymmetricInt) else {}
    return replace(scheme, search=False, **divides)


@each_dtype
@each_scheme
def test_the_kernel_gives_the_bits_of_the_reference(device, scheme, dtype):
    x, importance = noise((3, 37, 384), dtype, device), importance_of(384, device)
    check_dynamic(x, scheme)
    check_dynamic(x, scheme, importance=importance)
    check_dynamic(x.mT.contiguous(), scheme, dim=1, importance=importance)
    # The first of these has rows that are not aligned, and the second has gaps between its rows.
    check_dynamic(noise((5, 385), dtype, device)[:, 1:], scheme, importance=importance)
    check_dynamic(noise((5, 392), dtype, device)[:, 8:], scheme, importance=importance)


@pytest.mark.parametrize("width", [1, 2, 7, 16, 31, 33, 64, 72, 96, 1000, 1024, 1025, 2056, 4099])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_rows_of_any_width(device, dtype, width):
    """At 8 bits the candidates are close, so another order of the sums would choose others."""
    x = noise((130, width), dtype, device)
    check_dynamic(x, SymmetricInt(8, search=True), importance=importance_of(width + 1, device)[1:])


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("narrow_range", [False, True])
def test_bfloat16_scales_of_any_size(device, bits, narrow_range):
    """A GPU rounds up to 6 bits in 16-bit arithmetic, unless a scale in the warp is far from 1."""
    scheme = replace(INT4, bits=bits, narrow_range=narrow_range)
    sizes = torch.arange(-80, 81, device=device).exp2()[:, None]
    x = (torch.randn(161, 512, device=device) * sizes).bfloat16()
    check_dynamic(x, scheme, importance=importance_of(512, device))


@each_dtype
@each_scheme
def test_extreme_values(device, scheme, dtype):
    limits = torch.finfo(dtype)
    x = torch.randn(12, 128, dtype=torch.float64)
    x[0], x[1], x[2, ::2], x[3, 5] = 0, -0.0, 0, 1e3
    x[4] *= limits.tiny
    x[5] *= limits.tiny * limits.eps * 4
    x[6] = x[6].clamp(-1, 1) * limits.max
    x[7] = x[7].sign()
    x[8, 3], x[9, 70], x[10, 9] = math.nan, math.inf, -math.inf
    x, importance = x.to(device, dtype), importance_of(128, device)
    importance[:40] = 0
    for rows in (x[:4], x[4:5], x[5:6], x[6:7], x[7:8], x[8:9], x[9:]):
        check_dynamic(rows, scheme, importance=importance)


@pytest.mark.parametrize("size", [2.0**-140, 2.0**-120, 2.0**95, 2.0**120])
@each_scheme
def test_extreme_importances(device, scheme, size):
    """Even subnormal and overflowing products must not depend on whether they are fused."""
    x, importance = torch.randn(64, 128, device=device) * 100, importance_of(128, device)
    check_dynamic(x, scheme, importance=(importance.double() * size).float())


@each_dtype
@each_scheme
def test_no_group_is_worse_than_under_the_plain_rule(device, scheme, dtype):
    x, importance = noise((64, 512), dtype, device), importance_of(512, device)
    found = errors(x, dynamic_fake_quantize(x, scheme, importance=importance), scheme, importance)
    usual = errors(x, dynamic_fake_quantize(x, plain(scheme)), scheme, importance)
    assert (found <= usual * (1 + 1e-4)).all()
    assert (found < usual).any() or scheme == SCHEMES["mxfp8"]


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_integers_come_close_to_the_best_of_all_scales(device, bits):
    scheme, top = SymmetricInt(bits, group_size=32, search=True), 2 ** (bits - 1)
    x, importance = torch.randn(256, 32, device=device), torch.rand(32, device=device) + 0.1
    reach = torch.linspace(0.3, 2.5, 1000, device=device, dtype=torch.float64) * top
    scales = x.abs().amax(-1, True).double() / torch.cat([reach, -reach])[:, None, None]
    every = errors(x, (x / scales).round().clamp(-top, top - 1) * scales, scheme, importance)
    found = errors(x, dynamic_fake_quantize(x, scheme, importance=importance), scheme, importance)
    assert found.sum() < 1.1 * every.amin(0).sum()


def test_nvfp4_comes_close_to_the_best_of_all_block_scales(device):
    x, importance = torch.randn(500, 16).to(device).double(), importance_of(16, device)
    amax, levels = x.new_tensor(2688 / 64), x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.arange(1, 127, dtype=torch.uint8, device=device)
    scales = codes.view(torch.float8_e4m3fn).double()[:, None, None] / 64
    nearest = levels[((x.abs() / scales)[..., None] - levels).abs().argmin(-1)]
    scheme = SCHEMES["nvfp4"]
    every = errors(x, nearest * x.sign() * scales, scheme, importance)
    output = dynamic_fake_quantize(x, scheme, amax=amax, importance=importance)
    found = errors(x, output, scheme, importance)
    assert found.sum() < 1.15 * every.amin(0).sum()


def test_an_nvfp4_block_scale_at_most_doubles(device):
    """`export` counts on this when it moves a weight's block scales to a shared global scale."""
    x, importance = torch.randn(4000, 16).to(device), torch.zeros(16, device=device)
    importance[3], amax = 1, x.new_tensor(64)
    found = quantize(x, SCHEMES["nvfp4"], amax=amax, importance=importance).scales.float()
    assert 1.5 < (found / quantize(x, NVFP4(), amax=amax).scales.float()).max() <= 2


@pytest.mark.parametrize("scale_rounding", ["floor", "ceil", "rceil", "even"])
def test_mxfp4_takes_the_best_of_three_powers_of_two(device, scale_rounding):
    x, importance = torch.randn(500, 32).to(device).double(), importance_of(32, device)
    scheme = MX(scale_rounding=scale_rounding, search=True)
    levels = x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    usual = (quantize(x, plain(scheme)).scales.view(torch.uint8).double() - 127).exp2()
    scales = usual * x.new_tensor([0.5, 1, 2])[:, None, None]
    nearest = levels[((x.abs() / scales)[..., None] - levels).abs().argmin(-1)]
    every = errors(x, nearest * x.sign() * scales, scheme, importance)
    output = dynamic_fake_quantize(x, scheme, importance=importance)
    torch.testing.assert_close(errors(x, output, scheme, importance), every.amin(0))


def test_an_important_position_is_rounded_more_closely(device):
    x, importance = torch.randn(500, 32, device=device), torch.ones(32, device=device)
    importance[7] = 1e4
    weighted = dynamic_fake_quantize(x, INT4, importance=importance)
    uniform = dynamic_fake_quantize(x, INT4)
    assert (weighted - x)[:, 7].square().sum() < 0.3 * (uniform - x)[:, 7].square().sum()
    assert_same_bits(dynamic_fake_quantize(x, INT4, importance=torch.ones_like(x[0])), uniform)


def test_only_the_full_range_of_codes_has_negative_scales(device):
    x = torch.randn(64, 64, device=device)
    assert (quantize(x, INT4).scales < 0).any()
    assert (quantize(x, SCHEMES["narrow int4"]).scales > 0).all()


@each_scheme
def test_the_kernel_runs_and_every_gradient_passes(device, scheme):
    x, importance = torch.randn(4, 128, device=device), importance_of(128, device)
    x, importance, grad = x.requires_grad_(), importance.requires_grad_(), torch.randn_like(x)
    calls, output = native_calls(lambda: dynamic_fake_quantize(x, scheme, importance=importance))
    output.backward(grad)
    assert calls and torch.equal(x.grad, grad) and importance.grad is None


@each_scheme
def test_each_matrix_of_a_stack_may_have_its_own_importance(device, scheme):
    x, spec = noise((3, 5, 128), torch.bfloat16, device), scheme._spec()
    importance = importance_of(3 * 128, device).view(3, 128)
    amax = x.abs().max() if spec.per_tensor else None
    output = op.fake_quantize(x, spec, amax=amax, importance=importance)
    codes = quantize_op.quantize(x, spec, amax, importance)["codes"]
    for i in range(3):
        alone = quantize(x[i], scheme, amax=amax, importance=importance[i])
        assert_same_bits(output[i], alone.dequantize())
        assert torch.equal(codes[i].view(torch.uint8), alone.codes.view(torch.uint8))


@pytest.mark.cuda
@each_dtype
@each_scheme
def test_a_gpu_gives_the_bits_of_the_cpu(scheme, dtype):
    x, importance = noise((700, 2176), dtype, "cpu"), importance_of(2176, "cpu")
    on_gpu = dynamic_fake_quantize(x.cuda(), scheme, importance=importance.cuda())
    assert_same_bits(on_gpu.cpu(), dynamic_fake_quantize(x, scheme, importance=importance))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("name", ["nvfp4", "torchao's nvfp4"])
@pytest.mark.parametrize("shared", ["importance", "nothing", "not importance", "not amax"])
def test_a_gpu_thread_takes_several_groups_of_a_large_nvfp4_tensor(name, dtype, shared):
    """It may do so only if they share their importances and their amax."""
    x, spec = noise((3, 1001, 2176), dtype, "cpu"), SCHEMES[name]._spec()
    importance = importance_of(3 * 2176, "cpu").view(3, 2176)
    importance = {"nothing": None, "not importance": importance}.get(shared, importance[0])
    amax = x.abs().max() * (torch.arange(1, 4).view(3, 1, 1) if shared == "not amax" else 1)

    def results(device):
        tensor, top = x.to(device), amax.to(device)
        weights = None if importance is None else importance.to(device)
        found = quantize_op.quantize(tensor, spec, top, weights)
        output = op.fake_quantize(tensor, spec, amax=top, importance=weights)
        return output, found["codes"].view(torch.uint8), found["scales"].view(torch.uint8)

    for on_gpu, on_cpu in zip(results("cuda"), results("cpu"), strict=True):
        assert torch.equal(on_gpu.cpu(), on_cpu)


@pytest.mark.parametrize("function", [dynamic_fake_quantize, quantize])
@pytest.mark.parametrize(
    ("importance", "scheme", "message"),
    [
        (torch.ones(64), plain(INT4), "importance needs a scheme with search=True"),
        (torch.ones(32), INT4, r"one value for each position along the last .* shape \[32\]"),
        (torch.ones(2, 64), INT4, r"importance must be a vector .* shape \[2, 64\]"),
        (torch.ones(64, dtype=torch.int32), INT4, "importance"),
        (torch.ones(64, device="meta"), INT4, "importance"),
        ([1.0] * 64, INT4, "importance must be a"),
        (-torch.ones(64), INT4, "importance must be finite and not negative, got -1.0"),
        (torch.full((64,), math.nan), INT4, "importance must be finite and not negative, got nan"),
    ],
)
def test_a_bad_importance_is_refused(function, importance, scheme, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        function(torch.randn(2, 64), scheme, importance=importance)


def test_bad_options_are_refused():
    for scheme in (SymmetricInt, NVFP4, MX):
        with pytest.raises(ValueError, match="search must be True or False, got 1"):
            scheme(search=1)
    with pytest.raises(ValueError, match="search must be False with per_tensor=True"):
        SymmetricInt(per_tensor=True, search=True)
