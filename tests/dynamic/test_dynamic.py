"""Compares `dynamic_fake_quantize` with its reference, on awkward sizes, layouts and values."""

import dataclasses
import math
import pickle
import random

import numpy
import pytest
import torch
from dynamic_helpers import by_reference, check_dynamic, noise
from helpers import DTYPES, LAYOUTS, allocated_bytes, assert_same_bits, native_calls, with_grads

import torch_ops
from torch_ops import dynamic_fake_quantize, schemes
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops.schemes import AsymmetricInt, Float8, Float8ThenInt4, MinMaxInt, SymmetricInt

ROW_SCHEMES = [
    AsymmetricInt(8, scale_dtype=None),
    SymmetricInt(4),
    MinMaxInt(group_size=None),
    Float8(),
    Float8("e5m2", min_amax=0.5, max_amax=2.0),
    Float8ThenInt4(group_size=None),
    SymmetricInt(4, scale_dtype=None, narrow_range=True),
    SymmetricInt(2, scale_dtype=torch.bfloat16, convention="compressed-tensors"),
]
GROUP_SCHEMES = [dataclasses.replace(scheme, group_size=16) for scheme in ROW_SCHEMES]
TENSOR_SCHEMES = [
    dataclasses.replace(scheme, per_tensor=True)
    for scheme in ROW_SCHEMES
    if hasattr(scheme, "per_tensor")
]
SCHEMES = ROW_SCHEMES + GROUP_SCHEMES + TENSOR_SCHEMES


def name_of(scheme):
    spread = "tensor" if getattr(scheme, "per_tensor", False) else scheme.group_size or "row"
    kind = "Narrow" if getattr(scheme, "narrow_range", False) else type(scheme).__name__
    return f"{kind}{getattr(scheme, 'format', '')}-{spread}"


def each(schemes):
    return pytest.mark.parametrize("scheme", schemes, ids=name_of)


@each(SCHEMES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, dtype, scheme, layout):
    x, grad = (noise((3, 37, 48), dtype, device) for _ in range(2))
    check_dynamic(LAYOUTS[layout](x), scheme)
    check_dynamic(x, scheme, LAYOUTS[layout](grad.clamp(-3, 3)))


@each(ROW_SCHEMES + TENSOR_SCHEMES)
def test_widths(device, dtype, scheme):
    for width in (1, 2, 7, 8, 24, 33, 264, 520, 1001, 4096, 4104, 11008, 16384, 32768, 32776):
        check_dynamic(noise((3, width), dtype, device), scheme)


@each(GROUP_SCHEMES)
def test_group_sizes(device, dtype, scheme):
    for size in (1, 3, 4, 8, 24, 32, 48, 64, 128, 256, 512):
        for groups in (1, 5, 36):
            x = noise((7, size * groups), dtype, device)
            check_dynamic(x, dataclasses.replace(scheme, group_size=size))


@each(SCHEMES)
def test_many_rows_and_transposed_ones(device, scheme):
    check_dynamic(noise((70001, 16), torch.bfloat16, device), scheme)
    check_dynamic(LAYOUTS["transposed"](noise((67, 2064), torch.bfloat16, device)), scheme)


@pytest.mark.parametrize("seed", range(8))
def test_random_schemes(device, seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    for _ in range(25):
        size = pick([None, 2, 16, 40])
        per_tensor = size is None and pick([False, True])
        scheme = pick([AsymmetricInt, SymmetricInt])(
            pick(range(2, 9)),
            group_size=size,
            per_tensor=per_tensor,
            scale_dtype=pick([None, *DTYPES[:3]]),
            eps=pick([None, 1e-7, 0.01]),
        )
        if isinstance(scheme, SymmetricInt):
            scheme = dataclasses.replace(scheme, narrow_range=pick([False, True]))
        scheme = pick([scheme, scheme, MinMaxInt(scheme.bits, group_size=size)])
        shape = (*[pick([1, 2, 5]) for _ in range(pick(range(4)))], 80)
        check_dynamic(LAYOUTS[pick(list(LAYOUTS))](noise(shape, pick(DTYPES), device)), scheme)


@each(SCHEMES)
def test_extreme_values(device, dtype, scheme):
    info = torch.finfo(dtype)
    x = noise((9, 32), dtype, device)
    x[0], x[1], x[2] = 0, -0.0, 0.75
    x[3] = x[3].sign() * info.tiny * torch.arange(32, device=device) / 4
    x[4] = x[4].abs() + 1
    x[5, :2] = torch.tensor([info.max / 4, -info.max / 4], dtype=dtype)
    check_dynamic(x, scheme)
    x[6, 3], x[7, 20], x[8, 5] = math.nan, math.inf, -math.inf
    check_dynamic(x, scheme)


@pytest.mark.parametrize("kind", [AsymmetricInt, SymmetricInt, MinMaxInt])
def test_bits_of_a_narrow_integer_type(kind):
    x = torch.randn(3, 128)
    assert torch.equal(
        dynamic_fake_quantize(x, kind(numpy.int8(8))), dynamic_fake_quantize(x, kind(8))
    )


def test_eps_keeps_the_reciprocal_of_a_float16_scale_finite(device):
    x = torch.randn(4, 64, device=device) * 1e-4
    output = dynamic_fake_quantize(x, SymmetricInt(8, scale_dtype=torch.float16, eps=2e-5))
    assert (output - x).abs().max() < 1.1e-5


def test_a_scale_that_underflows_its_dtype(device):
    x = torch.tensor([-1e-7, 1e-7, -0.0, -1e-39], dtype=torch.bfloat16, device=device)
    check_dynamic(x, SymmetricInt(5, group_size=1, scale_dtype=torch.float16))


@each(SCHEMES)
def test_zeros_stay_zeros(device, dtype, scheme):
    x = torch.zeros(4, 32, dtype=dtype, device=device)
    output, grad = with_grads(lambda x: dynamic_fake_quantize(x, scheme), [x], x + 1)
    assert torch.equal(output, x)
    assert torch.equal(grad, x + 1)


@each(SCHEMES)
def test_a_nan_spoils_only_its_own_scale(device, scheme):
    x = noise((2, 32), torch.float32, device)
    x[0, 3] = math.nan
    spoiled = 64 if getattr(scheme, "per_tensor", False) else scheme.group_size or 32
    spoiled = 32 if isinstance(scheme, Float8ThenInt4) else spoiled
    is_nan = dynamic_fake_quantize(x, scheme).isnan().flatten().tolist()
    assert is_nan == [True] * spoiled + [False] * (64 - spoiled)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("kind", [AsymmetricInt, SymmetricInt, MinMaxInt])
def test_the_error_is_at_most_half_a_step(device, kind, bits):
    x = noise((64, 256), torch.float32, device) + 0.3
    output = dynamic_fake_quantize(x, kind(bits, group_size=32)).double().view(-1, 32)
    groups = x.double().view(-1, 32)
    low, high = groups.amin(-1), groups.amax(-1)
    spans = {
        AsymmetricInt: high.clamp(min=0) - low.clamp(max=0),
        SymmetricInt: 2 * torch.maximum(-low, high),
        MinMaxInt: high - low,
    }
    half_steps = spans[kind] / (2**bits - 1) / 2
    assert ((output - groups).abs().amax(-1) <= half_steps * 1.001 + 1e-7).all()
    assert max(len(group.unique()) for group in output[:32]) <= 2**bits


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_float8_is_torchs_cast_for_every_value(device, format):
    dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[format]
    every = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16).float()
    x = every[every.abs() <= torch.finfo(dtype).max]
    scale = x.amax() / torch.finfo(dtype).max
    assert_same_bits(
        dynamic_fake_quantize(x, Float8(format)), (x / scale).to(dtype).float() * scale
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float8_then_int4_under_every_16_bit_maximum(device, dtype):
    maxima = torch.arange(2**15).short().view(dtype).float()[:, None]
    x = maxima * torch.empty(len(maxima), 32).uniform_(-1, 1)
    x[:, :1] = maxima
    check_dynamic(x.to(device, dtype), Float8ThenInt4(group_size=8))


def test_small_float8_gradients_pass_unchanged(device):
    x = noise((8, 64), torch.bfloat16, device)
    grad = torch.randn_like(x) * 0.01
    assert torch.equal(with_grads(lambda x: dynamic_fake_quantize(x, Float8()), [x], grad)[1], grad)


def test_the_gradient_passes_at_the_bounds_and_is_selected_beyond(device):
    x = torch.tensor([-7.5, 7.0, 7.4, 7.5, 0, 1, 2, 3], device=device)
    grad = torch.tensor([1, 1, 1, math.inf, 1, 1, 1, 1], device=device)
    output, grad = with_grads(lambda x: dynamic_fake_quantize(x, SymmetricInt(4)), [x], grad)
    torch.testing.assert_close(output[:4].tolist(), [-8.0, 7.0, 7.0, 7.0])
    assert grad.tolist() == [1, 1, 1, 0, 1, 1, 1, 1]


def test_tied_ends_of_a_range_share_its_gradient(device):
    x = torch.tensor([0, 0, 1.25, 15, 15, 15], dtype=torch.float64, device=device)
    scheme = MinMaxInt(group_size=None)
    _, grad = with_grads(lambda x: dynamic_fake_quantize(x, scheme), [x], torch.ones_like(x))
    by_range = -0.25 / 15
    expected = [1 - by_range / 2] * 2 + [1.0] + [1 + by_range / 3] * 3
    torch.testing.assert_close(grad.tolist(), expected)


@each(ROW_SCHEMES + TENSOR_SCHEMES)
@pytest.mark.parametrize("shape", [(), (0,), (0, 16), (3, 0), (2, 0, 5)], ids=str)
def test_scalars_and_empty_inputs(device, scheme, shape):
    check_dynamic(noise(shape, torch.float32, device), scheme)


@each(SCHEMES)
@pytest.mark.parametrize("layout", ["contiguous", "row gaps", "transposed"])
def test_one_kernel_each_way_and_no_copy(device, scheme, layout):
    x = LAYOUTS[layout](noise((512, 512), torch.float32, device)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        size, output = allocated_bytes(lambda: dynamic_fake_quantize(x, scheme), device)
    assert size < 1.1 * x.nbytes
    assert all(t is x or t.nbytes == x.numel() // 8 for t in saved)
    calls, _ = native_calls(lambda: dynamic_fake_quantize(x, scheme))
    assert calls == {"scheme": 1} | ({"range": 1} if scheme in TENSOR_SCHEMES else {})
    calls, _ = native_calls(lambda: output.backward(output.detach()))
    assert calls["scheme_backward"] + calls["fake_quantize_backward"] == len(saved) <= 1


@pytest.mark.cuda
@each([AsymmetricInt(), MinMaxInt(), Float8(per_tensor=True), Float8ThenInt4()])
def test_a_captured_step_follows_new_inputs(scheme):
    x, grad = (noise((64, 256), torch.bfloat16, "cuda") for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_grads(lambda x: dynamic_fake_quantize(x, scheme), [x], grad)
    x.copy_(noise(x.shape, x.dtype, "cuda"))
    graph.replay()
    expected = with_grads(lambda x: dynamic_fake_quantize(x, scheme), [x], grad)
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


def test_module(device):
    module = pickle.loads(pickle.dumps(torch_ops.nn.DynamicFakeQuantize(MinMaxInt(group_size=16))))
    x = noise((3, 32), torch.float32, device)
    assert torch.equal(module(x), dynamic_fake_quantize(x, MinMaxInt(group_size=16)))
    assert repr(module) == "DynamicFakeQuantize(MinMaxInt(bits=4, group_size=16))"
    assert module.state_dict() == {}
    module.enabled = False
    assert module(x) is x


def test_schemes_are_frozen_values():
    assert len({SymmetricInt(4), SymmetricInt(4), AsymmetricInt(4)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        SymmetricInt().bits = 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SymmetricInt(1), "bits must be an integer from 2 to 8, got 1"),
        (lambda: MinMaxInt(9), "bits must be"),
        (lambda: AsymmetricInt(4.0), "bits must be"),
        (lambda: Float8("e3m4"), 'format must be "e4m3" or "e5m2", got \'e3m4\''),
        (lambda: Float8ThenInt4(group_size=0), "group_size must be a positive integer"),
        (lambda: Float8(group_size=8, per_tensor=True), "group_size must be None with per_tensor"),
        (lambda: Float8(per_tensor="yes"), "per_tensor must be True or False"),
        (lambda: Float8(min_amax=2, max_amax=1), "min_amax must be at most max_amax"),
        (lambda: SymmetricInt(eps=math.nan), "eps must be a positive, finite number"),
        (lambda: SymmetricInt(scale_dtype=torch.int8), "scale_dtype must be"),
        (lambda: SymmetricInt(narrow_range=1), "narrow_range must be True or False"),
        (lambda: Float8("e2m1"), "format must be"),
        (lambda: Float8(block=128), "block must be two positive integers"),
        (lambda: Float8(block=(128, 0)), "block must be two positive integers"),
        (lambda: Float8(block=(8, 8), group_size=8), "block must be None with a group_size"),
        (lambda: schemes.MX("e3m2"), 'format must be "e2m1", "e4m3" or "e5m2"'),
        (lambda: schemes.MX(scale_rounding=["floor"]), 'scale_rounding must be "floor", '),
        (lambda: schemes.NVFP4(convention="modelopt"), "convention must be"),
    ],
)
def test_impossible_schemes(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("where", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bad_calls(where):
    x = torch.ones(2, 48, device=where)
    with pytest.raises(RuntimeError, match=r"group_size 32 does not divide .* \[2, 48\]"):
        dynamic_fake_quantize(x, SymmetricInt(group_size=32))
    with pytest.raises(RuntimeError, match="input must be float16, bfloat16, float32 or float64"):
        dynamic_fake_quantize(x.int(), Float8(per_tensor=True))
    with pytest.raises(RuntimeError, match="input must be an ordinary strided tensor"):
        dynamic_fake_quantize(torch.ones(2, 8).to_sparse(), Float8())
    with pytest.raises(TypeError, match="input must be a tensor, got list"):
        dynamic_fake_quantize([1.0], Float8())
    for scheme in ("int8", Float8, torch_ops.schemes.Scheme()):
        with pytest.raises(TypeError, match="scheme must be an instance of a subclass in"):
            dynamic_fake_quantize(x, scheme)
        with pytest.raises(TypeError, match="scheme must be"):
            torch_ops.nn.DynamicFakeQuantize(scheme)


@each([GROUP_SCHEMES[0], GROUP_SCHEMES[2], TENSOR_SCHEMES[1], ROW_SCHEMES[3]])
def test_opcheck(device, scheme):
    x = noise((3, 5, 32), torch.bfloat16, device).transpose(0, 1).requires_grad_()
    ops, fields, strides = torch.ops.torch_ops, scheme._spec(), x.stride()
    with_mask = scheme is GROUP_SCHEMES[0] or scheme is TENSOR_SCHEMES[1]
    for op, arguments in (
        (ops._dynamic_fake_quantize, (x, None, None, None, None, strides, with_mask, False)),
        (
            ops._dynamic_fake_quantize_backward,
            (x.detach().cos(), x.detach(), None, None, None, strides, [False] * 2),
        ),
    ):
        assert set(torch.library.opcheck(op.default, (*arguments, *fields)).values()) == {"SUCCESS"}


def test_inductor_keeps_the_masks_order_between_other_layouts(device):
    def function(x):
        permuted = (x * 2).permute(2, 0, 1, 3)
        return dynamic_fake_quantize(permuted, SymmetricInt(2, group_size=8)).transpose(0, 2) * 2

    torch.compiler.reset()
    x, grad = noise((3, 4, 5, 16), torch.float32, device), torch.randn(4, 3, 5, 16, device=device)
    compiled = with_grads(torch.compile(function, fullgraph=True), [x], grad)
    torch.testing.assert_close(compiled, with_grads(function, [x], grad), rtol=0, atol=0)
    assert (compiled[1] == 0).any()


@each([GROUP_SCHEMES[0], GROUP_SCHEMES[2]])
def test_a_compiled_step_calls_the_native_ops_with_no_python_op_around_them(device, scheme):
    torch.compiler.reset()
    x = noise((4, 64), torch.float32, device)
    compiled = torch.compile(lambda x: dynamic_fake_quantize(x, scheme), backend="aot_eager")
    with_grads(compiled, [x], x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        with_grads(compiled, [x], x)
    ours = [event.name for event in profiler.events() if event.name.startswith("torch_ops::")]
    assert len(ours) == 2 and all(name.endswith("_into") for name in ours), ours


@pytest.mark.versioned
def test_a_compiled_step_saves_no_buffer_for_a_gradient(device):
    def function(x, weight):
        return (x @ dynamic_fake_quantize(weight, MinMaxInt(group_size=32)).T).sin()

    torch.compiler.reset()
    x, weight = (torch.randn(rows, 64, device=device, requires_grad=True) for rows in (4, 48))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.compile(function, backend="aot_eager_decomp_partition")(x, weight)
    assert sum(t.numel() == weight.numel() for t in saved) == 2  # the weight, and its rounded copy


def test_the_paths_in_stored_pickles_resolve():
    stored = b"ctorch_ops.dynamic.modules\nDynamicFakeQuantize\n."
    assert pickle.loads(stored) is torch_ops.nn.DynamicFakeQuantize
    assert {type(scheme).__module__ for scheme in ROW_SCHEMES} == {"torch_ops.schemes"}


@pytest.mark.parametrize(("exponent_bits", "mantissa_bits", "top"), [(2, 1, 6), (3, 2, 28)])
def test_a_float_format_is_only_data(device, dtype, exponent_bits, mantissa_bits, top):
    """Defines float formats that have no public class, and checks them against their values."""

    class Small(torch_ops.schemes.Scheme):
        def _spec(self):
            rule, scaling = rules.ABS_MAX, rules.DIVIDE
            return Spec(32, exponent_bits, mantissa_bits, -top, top, rule, scaling)

    steps, bias = 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    fields = [divmod(code, steps) for code in range(steps << exponent_bits)]
    values = [((e > 0) + m / steps) * 2.0 ** (max(e, 1) - bias) for e, m in fields]
    table = torch.tensor(values, dtype=torch.float64, device=device)
    x = (top * torch.rand(9, 96, device=device) ** 3).to(dtype)
    x[:, ::32] = top  # so that every scale is 1
    distances = (x.double()[..., None] - table).abs()
    distances[..., 1::2] += 1e-12  # a tie goes to the even code
    signs = torch.randn_like(x).sign()
    expected = table[distances.argmin(-1)].to(dtype) * signs
    torch.testing.assert_close(dynamic_fake_quantize(x * signs, Small()), expected)
    x = torch.randn_like(x)
    assert_same_bits(dynamic_fake_quantize(x, Small()), by_reference(x, Small()))
