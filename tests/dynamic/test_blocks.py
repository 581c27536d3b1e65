"""Compares the block formats, `dim` and `amax` with the reference, and tests their errors."""

import math
import pickle

import pytest
import torch
from dynamic_helpers import check_dynamic, noise
from helpers import LAYOUTS, allocated_bytes, assert_same_bits, native_calls, with_grads

import torch_ops
from torch_ops import dynamic_fake_quantize, quantize
from torch_ops.schemes import (
    MX,
    NVFP4,
    Q4_0,
    AsymmetricInt,
    Float8,
    Float8ThenInt4,
    MinMaxInt,
    SymmetricInt,
)

BLOCKS = {
    "nvfp4": NVFP4(),
    "nvfp4-torchao": NVFP4(convention="torchao"),
    "mxfp4": MX(),
    "mxfp4-rceil": MX(scale_rounding="rceil"),
    "mxfp8": MX("e4m3", scale_rounding="floor"),
    "mxfp8-e5m2": MX("e5m2", scale_rounding="ceil"),
    "q4_0": Q4_0(),
    "tiles": Float8(block=(16, 32)),
    "narrow": SymmetricInt(4, group_size=32, scale_dtype=torch.bfloat16, narrow_range=True),
}
OTHERS = {
    "asymmetric": AsymmetricInt(4, group_size=16),
    "symmetric rows": SymmetricInt(8),
    "min-max": MinMaxInt(group_size=96),
    "clipped tiles": Float8("e5m2", block=(5, 24), max_amax=2.0),
    "fp8 then int4": Float8ThenInt4(group_size=8),
}
WHOLE = {
    "nvfp4": NVFP4(),
    "nvfp4-torchao": NVFP4(convention="torchao"),
    "asymmetric": AsymmetricInt(per_tensor=True),
    "symmetric": SymmetricInt(4, per_tensor=True),
    "narrow": SymmetricInt(per_tensor=True, narrow_range=True),
    "fp8": Float8(per_tensor=True),
    "clipped fp8": Float8(per_tensor=True, max_amax=2.0),
}


def each(table):
    return pytest.mark.parametrize("scheme", table.values(), ids=table.keys())


@each(BLOCKS)
def test_layouts(device, dtype, scheme):
    x = noise((3, 37, 96), dtype, device)
    for lay_out in LAYOUTS.values():
        check_dynamic(lay_out(x), scheme)


@each(BLOCKS | OTHERS)
def test_any_dim_is_the_last_one_of_a_copy(device, dtype, scheme):
    for shape, dim in (((3, 96, 37), -2), ((192, 5, 40), 0), ((2, 96, 264), 1), ((3, 96), 1)):
        x = noise(shape, dtype, device)
        check_dynamic(x, scheme, dim=dim)
        check_dynamic(LAYOUTS["odd row gaps"](x), scheme, LAYOUTS["transposed"](x.cos()), dim=dim)
        of_copy = dynamic_fake_quantize(x.movedim(dim, -1).contiguous(), scheme)
        assert_same_bits(dynamic_fake_quantize(x, scheme, dim=dim), of_copy.movedim(-1, dim))


@pytest.mark.parametrize("size", [8, 16, 24, 32, 40, 64, 128, 136, 256, 512, 520])
def test_group_sizes_across_memory(device, dtype, size):
    x = noise((2 * size, 203), dtype, device)
    for kind in (AsymmetricInt, MinMaxInt):
        check_dynamic(x, kind(4, group_size=size), dim=0)
    check_dynamic(x, Float8(group_size=size), dim=0)


@pytest.mark.parametrize(
    "block", [(128, 128), (1, 128), (128, 1), (3, 5), (64, 200), (10**9,) * 2], ids=str
)
def test_ragged_tiles(device, dtype, block):
    for shape in ((256, 384), (2, 300, 328), (129, 257), (130, 132), (1, 8), (5, 1), (0, 9)):
        x = noise(shape, dtype, device)
        check_dynamic(x, Float8(block=block))
        check_dynamic(x, Float8(block=block), dim=-2)


@each(BLOCKS)
def test_extreme_values(device, dtype, scheme):
    info = torch.finfo(dtype)
    x = noise((9, 64), dtype, device)
    x[0], x[1], x[2] = 0, -0.0, 0.75
    x[3] = x[3].sign() * info.tiny * torch.arange(64, device=device) / 4
    for rows in (x[:2], x[:4:3], x):
        check_dynamic(rows, scheme)
    x[5, :2] = torch.tensor([info.max, -info.max / 4], dtype=dtype)
    check_dynamic(x, scheme)
    for row, value in enumerate((math.inf, -math.inf, math.nan), 6):
        x[row, 3 * row] = value
        check_dynamic(x, scheme)


@each(BLOCKS)
def test_zeros_give_zeros_and_the_gradient_passes_with_nothing_saved(device, dtype, scheme):
    x = noise((32, 64), dtype, device)
    x[:16] = 0
    assert not dynamic_fake_quantize(x, scheme)[:16].any()
    assert not dynamic_fake_quantize(x * 0, scheme).any()
    assert not quantize(x * 0, scheme).dequantize().any()
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        _, grad = with_grads(lambda x: dynamic_fake_quantize(x, scheme), [x], x.cos())
    assert torch.equal(grad, x.cos())


@each(BLOCKS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_all_that_shares_a_scale_with_it(device, scheme, value):
    x = noise((32, 64), torch.float32, device)
    x[1, 3] = value
    spoiled = torch.zeros_like(x, dtype=torch.bool)
    spoiled[{NVFP4: (), Float8: (slice(16), slice(32))}.get(type(scheme), (1, slice(32)))] = True
    assert torch.equal(~dynamic_fake_quantize(x, scheme).isfinite(), spoiled)
    assert torch.equal(~quantize(x, scheme).dequantize().isfinite(), spoiled)


@each(WHOLE)
def test_amax(device, dtype, scheme):
    x = noise((3, 32, 48), dtype, device)
    own = x.abs().amax((1, 2), keepdim=True)
    per_row = x.abs().amax(2, keepdim=True)
    for amax in (own.max(), own.max().float() / 3, own, own * 0, per_row, per_row[:1] / 2):
        check_dynamic(x, scheme, amax=amax)
        check_dynamic(LAYOUTS["transposed"](x), scheme, amax=amax)
    check_dynamic(x, scheme, dim=-2, amax=own * 2)
    check_dynamic(x, scheme, dim=1, amax=x.abs().amax(1, keepdim=True))
    x[0, 0, :3] = torch.tensor([math.inf, -torch.finfo(dtype).max, math.nan], dtype=dtype)
    check_dynamic(x, scheme, amax=own)


@each({name: scheme for name, scheme in WHOLE.items() if name != "asymmetric"})
def test_an_amax_for_each_expert_is_a_call_for_each(device, scheme):
    x = noise((4, 16, 32), torch.bfloat16, device)
    expected = torch.stack([dynamic_fake_quantize(expert, scheme) for expert in x])
    amax = x.abs().amax((1, 2))
    for form in (
        amax,
        amax[:, None, None],
        amax.double().requires_grad_(),
        -amax.repeat(2, 1).T[:, 0],
    ):
        assert_same_bits(dynamic_fake_quantize(x, scheme, amax=form), expected)
        assert_same_bits(quantize(x, scheme, amax=form).dequantize(), expected)


@each(BLOCKS)
@pytest.mark.parametrize("dim", [-1, -2])
def test_one_pass_and_no_copy(device, scheme, dim):
    x = noise((512, 512), torch.float32, device)
    amax = x.abs().max() if isinstance(scheme, NVFP4) else None
    for function, op, share in ((dynamic_fake_quantize, "scheme", 1.01), (quantize, "codes", 0.3)):

        def call(function=function):
            return function(x, scheme, dim=dim, amax=amax)

        assert allocated_bytes(call, device)[0] < share * x.nbytes
        assert native_calls(call)[0] == {op: 1}


@pytest.mark.cuda
def test_a_captured_call_follows_a_new_amax():
    x, amax = noise((64, 256), torch.bfloat16, "cuda"), torch.ones((), device="cuda")

    def both():
        return dynamic_fake_quantize(x, NVFP4(), amax=amax), quantize(
            x, NVFP4(), amax=amax
        ).dequantize()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = both()
    amax.fill_(7)
    graph.replay()
    torch.testing.assert_close(captured, both(), rtol=0, atol=0)


def test_the_module_takes_a_dim(device):
    module = pickle.loads(pickle.dumps(torch_ops.nn.DynamicFakeQuantize(Q4_0(), dim=-2)))
    x = noise((64, 3), torch.float32, device)
    assert torch.equal(module(x), dynamic_fake_quantize(x.T, Q4_0()).T)
    assert repr(module) == "DynamicFakeQuantize(Q4_0(), dim=-2)"
    with pytest.raises(TypeError, match="dim must be an integer, got str"):
        torch_ops.nn.DynamicFakeQuantize(Q4_0(), dim="rows")


@pytest.mark.parametrize("function", [dynamic_fake_quantize, quantize])
@pytest.mark.parametrize(
    ("scheme", "options", "error", "message"),
    [
        (
            MX(),
            {},
            RuntimeError,
            r"group_size 32 does not divide the last dimension .* \[4, 6, 48\]",
        ),
        (NVFP4(), {"dim": 1}, RuntimeError, r"16 does not divide dimension -2 .* \[4, 6, 48\]"),
        (NVFP4(), {"dim": 3}, IndexError, r"dim must lie in \[-3, 2\], got 3"),
        (NVFP4(), {"dim": -1.0}, TypeError, "dim must be an integer, got float"),
        (NVFP4(), {"amax": 2.0}, TypeError, "amax must be a tensor, got float"),
        (Float8(), {"amax": ()}, RuntimeError, "amax needs a scheme with a scale for the whole"),
        (NVFP4(), {"amax": (6,)}, RuntimeError, r"amax must .* got shape \[6\]"),
        (NVFP4(), {"amax": (6, 1)}, RuntimeError, r"amax must .* got shape \[6, 1\]"),
        (NVFP4(), {"amax": (4, 1)}, RuntimeError, r"amax must .* got shape \[4, 1\]"),
        (NVFP4(), {"amax": (1, 1, 48)}, RuntimeError, "must not vary along dim"),
        (NVFP4(), {"amax": (1, 1, 1, 1)}, RuntimeError, "amax must"),
        (NVFP4(), {"amax": (0,)}, RuntimeError, "amax must"),
    ],
)
def test_bad_calls(device, function, scheme, options, error, message):
    if isinstance(options.get("amax"), tuple):
        options = {"amax": torch.ones(options["amax"], device=device)}
    with pytest.raises(error, match=f"torch_ops.{function.__name__}: .*{message}"):
        function(torch.ones(4, 6, 48, device=device), scheme, **options)


@pytest.mark.parametrize("function", [dynamic_fake_quantize, quantize])
def test_bad_tensors(device, function):
    x, elsewhere = torch.ones(32, device=device), "meta" if device == "cpu" else "cpu"
    with pytest.raises(RuntimeError, match=f"amax is on {elsewhere}, but input is on {device}"):
        function(x, NVFP4(), amax=torch.ones((), device=elsewhere))
    with pytest.raises(RuntimeError, match="amax must be float16"):
        function(x, NVFP4(), amax=x.int().max())
    with pytest.raises(
        RuntimeError, match=r"input needs two dimensions for a block, got shape \[32\]"
    ):
        function(x, Float8(block=(4, 4)))


@each({"nvfp4": NVFP4(), "mx": MX(), "tiles": Float8(block=(4, 4))})
def test_nested_inputs(scheme):
    parts = [noise((rows, 4, 32), torch.float32, "cpu") for rows in (3, 5)]
    x = torch.nested.as_nested_tensor(parts, layout=torch.jagged)
    assert torch.equal(
        dynamic_fake_quantize(x, scheme).values(), dynamic_fake_quantize(torch.cat(parts), scheme)
    )
    with pytest.raises(RuntimeError, match="dim must be the last one for a nested input"):
        dynamic_fake_quantize(x, scheme, dim=0)
    with pytest.raises(RuntimeError, match="input must not be nested"):
        quantize(x, scheme)
