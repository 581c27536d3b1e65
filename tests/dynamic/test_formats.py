"""Compares each format's codes, scales and values, bit for bit, with its defining library's."""

import pytest
import torch
from dynamic_helpers import as_bytes
from helpers import assert_same_bits, native_calls

from torch_ops import dynamic_fake_quantize, quantize
from torch_ops._ops.quant.dynamic import op, reference
from torch_ops._ops.quant.dynamic.spec import DIVIDE, GIVEN
from torch_ops.schemes import MX, NVFP4, Q4_0, Float8, SymmetricInt

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES.keys())


def seeded(dtype, device):
    """Yields random inputs from many seeds, since different conventions can agree on one seed."""
    decades = range(-3, 3) if dtype is torch.float16 else range(-12, 12, 2)
    for seed in range(24):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(64, 256, generator=generator) * 2 * 10.0 ** decades[seed % len(decades)]
        if seed % 3 == 0:  # This puts some blocks far below the tensor's largest magnitude.
            x *= 10 ** torch.empty(64, 1).uniform_(-7, 0, generator=generator)
        yield x.to(device, dtype)


def with_ties(dtype, device):
    """Yields inputs that test every tie.

    Elements lie on and next to the midpoints between codes. Each block's largest magnitude lies on
    or next to a value at which the scale's rounding changes.
    """
    grid = torch.arange(-248, 248).view(16, 31) / 248
    for top in (1, 4, 6, 7, 7.5, 7.75, 8, 448, 480, 496):
        for nudge in (0, 1, 2, 3, 6, 12, -1):
            peak = top * (1 + nudge * torch.finfo(dtype).eps)
            steps = (grid * top * 4).round() / 4 if top < 100 else (grid * top).round()
            rows = torch.cat([torch.full((16, 1), peak), steps], 1)
            rows[::2, 16] = -rows[::2, 0]  # This also gives NVFP4's second block its own peak.
            yield torch.cat([rows * 2.0**e * sign for e in (-9, -4, 0, 5) for sign in (1, -1)]).to(
                device, dtype
            )


def every_value(dtype, device):
    """Yields, for several peaks, every 16-bit number up to the peak, in blocks that contain it."""
    narrow = torch.bfloat16 if dtype is torch.float32 else dtype
    every = torch.arange(-(2**15), 2**15).short().view(narrow).float()
    peaks = (3e-4, 0.011, 0.3, 1.0, 5.3, 448.0, 3e4) + (1e-20, 7e19) * (narrow is torch.bfloat16)
    for peak in torch.tensor(peaks).to(narrow).float():
        values = every[every.abs() <= peak]
        rows = torch.nn.functional.pad(values, (0, -len(values) % 30)).view(-1, 15)
        yield torch.cat([peak.expand(len(rows), 1), rows], 1).view(-1, 32).to(device, dtype)


def inputs(dtype, device):
    for source in (seeded, with_ties, every_value):
        yield from source(dtype, device)


def assert_is(scheme, x, codes, scales, values, global_scale=None, **options):
    found = quantize(x, scheme, **options)
    assert torch.equal(as_bytes(found.codes), as_bytes(codes))
    assert torch.equal(as_bytes(found.scales), as_bytes(scales).view(found.scales.shape))
    if global_scale is not None:
        assert torch.equal(found.global_scale, global_scale.view(found.global_scale.shape))
    for ours in (found.dequantize(), dynamic_fake_quantize(x, scheme, **options)):
        assert_same_bits(ours, values.to(x.dtype))


def for_torchao(x):
    """Casts float16 to float32. Torchao rejects float16, and computes in float32 anyway."""
    return x.float() if x.dtype is torch.float16 else x


@each_dtype
@pytest.mark.parametrize("rounding", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("format", ["e2m1", "e4m3", "e5m2"])
def test_mx_is_torchaos(device, dtype, format, rounding):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = {
        "e2m1": torch.float4_e2m1fn_x2,
        "e4m3": torch.float8_e4m3fn,
        "e5m2": torch.float8_e5m2,
    }[format]
    mode = mx.ScaleCalculationMode[rounding.upper()]
    for x in inputs(dtype, device):
        stock = mx.MXTensor.to_mx(for_torchao(x), element, 32, mode)
        scheme = MX(format, scale_rounding=rounding)
        assert_is(scheme, x, stock.qdata, stock.scale, stock.dequantize(torch.float32))


def test_the_smallest_mx_scale_is_a_scale_like_any_other(device):
    """Torchao 0.18 halves such a block, or with "rceil" zeroes it."""
    x = torch.tensor([6, -3, 0.5, 0.25] * 8, device=device) * 2.0**-127
    for rounding in ("floor", "rceil", "even"):
        found = quantize(x, MX(scale_rounding=rounding))
        assert as_bytes(found.scales).tolist() == [0]
        assert (found.dequantize().double() * 2.0**127)[:4].tolist() == [6, -3, 0.5, 0]


@each_dtype
@pytest.mark.parametrize("share", [None, 0.3, 900.0])
def test_nvfp4_is_torchaos(device, dtype, share):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    for x in inputs(dtype, device):
        amax = x.abs().max().float() * (share or 1)
        scale = nvfp4.per_tensor_amax_to_scale(amax)
        stock = nvfp4.NVFP4Tensor.to_nvfp4(for_torchao(x), per_tensor_scale=scale)
        expected = stock.qdata, stock.scale, stock.dequantize(torch.float32), scale
        assert_is(NVFP4(convention="torchao"), x, *expected, amax=amax if share else None)


def by_compressed_tensors(x, **arguments):
    """Returns compressed-tensors' scales, levels and values, and its global scale or None."""
    ct = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.lifecycle import forward
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    amax, scale = arguments.pop("amax", None), arguments.pop("scale", None)
    args = ct.QuantizationArgs(symmetric=True, **arguments)
    divisor = None if amax is None else generate_gparam(-amax, amax)
    low, high = x.unflatten(-1, (-1, args.group_size)).aminmax(dim=-1)
    found, zero_point = calculate_qparams(low, high, args, divisor)
    scale = found if scale is None else scale
    values = forward.fake_quantize(x, scale, zero_point, args, global_scale=divisor)
    each = (scale if divisor is None else scale / divisor).repeat_interleave(args.group_size, -1)
    return scale, values / each, values, divisor


def packed_fp4(levels):
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

    return pack_fp4_to_uint8(((levels * 2).round() / 2).cpu()).to(levels.device)


@each_dtype
@pytest.mark.parametrize("share", [None, 0.3, 900.0])
def test_nvfp4_is_compressed_tensors(device, dtype, share):
    """Compressed-tensors runs on the CPU here, because its Triton kernels divide approximately."""
    format = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    for x in inputs(dtype, device):
        amax = x.abs().max().float() * (share or 1)
        scale, levels, values, divisor = (
            tensor.to(device)
            for tensor in by_compressed_tensors(
                x.float().cpu(), amax=amax.cpu(), scale_dtype=torch.float8_e4m3fn, **format
            )
        )
        expected = packed_fp4(levels), scale.to(torch.float8_e4m3fn), values, divisor
        assert_is(NVFP4(), x, *expected, amax=amax if share else None)


@each_dtype
def test_mxfp4_is_compressed_tensors(device, dtype):
    format = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    for x in seeded(dtype, device):
        scale, _, values, _ = by_compressed_tensors(
            x.float().cpu(), scale_dtype=torch.uint8, **format
        )
        found = quantize(x, MX())
        assert torch.equal(found.scales.float().cpu(), scale)
        assert torch.equal(found.dequantize().cpu(), values.to(dtype))


@each_dtype
def test_narrow_int4_is_compressed_tensors_with_a_seventh_of_the_peak(device, dtype):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    scheme = SymmetricInt(4, group_size=32, scale_dtype=None, narrow_range=True)
    for x in inputs(dtype, device):
        scale = (x.unflatten(-1, (-1, 32)).abs().amax(-1) / 7).clamp(min=torch.finfo(dtype).tiny)
        _, levels, values, _ = by_compressed_tensors(
            x.cpu(), scale=scale.cpu(), num_bits=4, type="int", strategy="group", group_size=32
        )
        packed = helpers.pack_to_int32(levels.round().to(torch.int8), 4).view(torch.uint8)
        assert_is(scheme, x, packed.to(device), scale, values.to(device) + 0)


def test_narrow_int4_is_a_fixed_point(device):
    scheme = SymmetricInt(4, group_size=32, scale_dtype=None, narrow_range=True)
    for x in seeded(torch.bfloat16, device):
        once = dynamic_fake_quantize(x, scheme)
        assert torch.equal(dynamic_fake_quantize(once, scheme), once)


@each_dtype
@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
def test_q4_0_is_ggufs(device, dtype):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType.Q4_0
    for x in inputs(dtype, device):
        stored = gguf.quantize(x.float().cpu().numpy(), kind)
        values = torch.from_numpy(gguf.dequantize(stored, kind)).to(device)
        blocks = torch.from_numpy(stored).to(device).view(len(x), -1, 18)
        # GGUF packs elements i and i + 16 of a block into one byte.
        codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1).flatten(1)
        scales = blocks[..., :2].contiguous().view(torch.float16)
        assert_is(Q4_0(), x, codes[:, ::2] | codes[:, 1::2] << 4, scales, values)


@each_dtype
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_float8_tiles_are_torchaos(device, dtype, format):
    ao = pytest.importorskip("torchao.quantization.quant_primitives")
    element = torch.float8_e4m3fn if format == "e4m3" else torch.float8_e5m2
    for x in inputs(dtype, device):
        x = x[: len(x) // 16 * 16]
        scale = ao._choose_scale_float8(x, [16, 32], element)
        if not scale.all():  # Torchao would divide by a scale of zero.
            continue
        codes = ao._quantize_affine_float8(x, scale, element)
        values = ao._dequantize_affine_float8(codes, scale, dtype)
        assert_is(Float8(format, block=(16, 32)), x, codes, scale.to(dtype), values)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_integers_by_the_convention_of_compressed_tensors(bits, dtype):
    library = pytest.importorskip("compressed_tensors.quantization")
    x = torch.randn(37, 96, dtype=dtype)
    arguments = library.QuantizationArgs(num_bits=bits, strategy="group", group_size=32)
    qparams = library.utils.calculate_qparams(*x.view(37, 3, 32).aminmax(dim=-1), arguments)
    scheme = SymmetricInt(bits, group_size=32, scale_dtype=None, convention="compressed-tensors")
    output = dynamic_fake_quantize(x.requires_grad_(), scheme)
    assert torch.equal(output, library.fake_quantize(x, *qparams, arguments))
    assert torch.equal(quantize(x, scheme).dequantize(), output)
    assert torch.autograd.grad(output.sum(), x)[0].eq(1).all()


@each_dtype
@pytest.mark.parametrize(
    ("scheme", "top", "least"),
    [
        (SymmetricInt(8, narrow_range=True, convention="vllm"), 127, 0),
        (Float8(convention="vllm"), 448, 1 / 512),
        (Float8(convention="deepgemm"), 448, 1e-10),
    ],
    ids=str,
)
def test_the_servers_conventions_derive_scales_in_float32(device, dtype, scheme, top, least):
    """tests/readers/test_vllm.py compares with vLLM itself."""
    for x in inputs(dtype, device):
        tiny = torch.finfo(dtype).tiny if top == 127 else 0
        scales = (x.float().abs().amax(-1, True).clamp(min=least) / top).clamp(min=tiny)
        if scheme.convention == "deepgemm":
            # On a GPU, neither the logarithm nor the power is exact.
            scales = (2 ** scales.cpu().double().log2().ceil()).to(scales)
        units = (x.float() / scales).clamp(-top, top)
        codes = units.round().to(torch.int8) if top == 127 else units.to(torch.float8_e4m3fn)
        assert_is(scheme, x, codes, scales, codes.float() * scales)


@each_dtype
@pytest.mark.parametrize("scheme", [NVFP4(), MX(), Float8(), Float8(block=(16, 48))], ids=str)
def test_floats_with_given_scales_are_torchs_casts(device, dtype, scheme):
    """A weight that keeps the scales of its checkpoint is rounded like this."""
    spec = scheme._spec()._replace(scale_rule=GIVEN, scaling=DIVIDE, per_tensor=False)
    x = torch.randn(3, 37, 128).to(device, dtype).requires_grad_()
    scale = (torch.rand(spec.shape_of_scales(x), device=device) + 0.1) * 3 / spec.quant_max
    each = scale.repeat_interleave(spec.tile_rows or 1, -2)[:, :37]
    each = each.repeat_interleave(spec.group_size or 128, -1)[..., :128]
    units = (x.detach().float() / each).clamp(spec.quant_min, spec.quant_max)
    if spec.quant_max == 448:
        levels = units.to(torch.float8_e4m3fn).float()
    else:  # A tie goes to the first of these, which are those with an even code.
        grid = units.new_tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])
        levels = grid[(units.abs()[..., None] - grid).abs().argmin(-1)].copysign(units)
    for input in (x, x.mT.contiguous().mT):
        calls, output = native_calls(lambda input=input: op.fake_quantize(input, spec, scale))
        assert calls
        assert_same_bits(output, (levels * each).to(dtype))
    assert_same_bits(reference.fake_quantize(x, spec, scale), output)
    assert torch.autograd.grad(output.sum(), x)[0].eq(1).all()
