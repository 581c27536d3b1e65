"""Tests what `quantize` returns, also in torch's modes. `check_dynamic` checks its values."""

import io

import pytest
import torch
from dynamic_helpers import as_bytes, noise
from helpers import native_calls
from torch.utils._python_dispatch import TorchDispatchMode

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

E4M3, BF16, F32 = torch.float8_e4m3fn, torch.bfloat16, torch.float32
# The results for a bfloat16 input of shape [6, 64]: the shape and dtype of the codes, those of the
# scales, and the dtypes of the zero points and of the global scale.
RESULTS = {
    NVFP4(): ((6, 32), torch.uint8, (6, 4), E4M3, None, F32),
    MX(): ((6, 32), torch.uint8, (6, 2), torch.float8_e8m0fnu, None, None),
    MX("e5m2"): ((6, 64), torch.float8_e5m2, (6, 2), torch.float8_e8m0fnu, None, None),
    Q4_0(): ((6, 32), torch.uint8, (6, 2), torch.float16, None, None),
    Float8(block=(4, 48)): ((6, 64), E4M3, (2, 2), BF16, None, None),
    Float8(per_tensor=True): ((6, 64), E4M3, (), BF16, None, None),
    SymmetricInt(3): ((6, 64), torch.int8, (6, 1), F32, None, None),
    AsymmetricInt(4, group_size=8): ((6, 32), torch.uint8, (6, 8), F32, torch.int32, None),
    MinMaxInt(8, group_size=32): ((6, 64), torch.uint8, (6, 2), F32, F32, None),
    Float8ThenInt4(group_size=32): ((6, 32), torch.uint8, (6, 2), BF16, None, None),
}
each_scheme = pytest.mark.parametrize("scheme", RESULTS, ids=lambda s: repr(s)[:24])


def tensors_of(found):
    parts = found.codes, found.scales, found.zero_points, found.global_scale
    return [part for part in parts if part is not None]


def assert_same(actual, expected):
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    torch.testing.assert_close([*map(as_bytes, actual)], [*map(as_bytes, expected)], rtol=0, atol=0)


@each_scheme
@pytest.mark.parametrize("where", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_shapes_and_dtypes(where, scheme):
    x = noise((6, 64), BF16, where).requires_grad_()
    found, across = quantize(x, scheme), quantize(x.T, scheme, dim=0)
    codes, scales, optional = found.codes, found.scales, (found.zero_points, found.global_scale)
    described = codes.shape, codes.dtype, scales.shape, scales.dtype
    assert (*described, *(getattr(t, "dtype", None) for t in optional)) == RESULTS[scheme]
    assert not any(t.requires_grad for t in (*tensors_of(found), found.dequantize()))
    assert [t.t().shape for t in tensors_of(across)] == [t.shape for t in tensors_of(found)]
    assert (across.dim, across.dequantize().shape) == (-2, (64, 6))


def test_the_even_element_is_in_the_low_nibble(device):
    x = torch.tensor([-7.0, 0, 1, 7], device=device)
    assert quantize(x, SymmetricInt(4, narrow_range=True)).codes.tolist() == [0x81, 0xF9]
    assert quantize(x, SymmetricInt(2, narrow_range=True)).codes.tolist() == [-1, 0, 0, 1]
    assert quantize(torch.tensor([0.5, -6] * 16, device=device), MX()).codes.tolist() == [0xF1] * 16


def test_codes_of_4_bits_need_pairs(device):
    with pytest.raises(
        RuntimeError, match=r"packed in pairs, so dimension -2 of input, .* must be even"
    ):
        quantize(torch.ones(3, 4, device=device), SymmetricInt(4), dim=0)
    with pytest.raises(RuntimeError, match="so group_size 3 must be even"):
        quantize(torch.ones(2, 6, device=device), MinMaxInt(group_size=3))


def test_it_can_be_stored():
    x, file = noise((2, 32), BF16, "cpu"), io.BytesIO()
    torch.save(quantize(x, NVFP4()), file)
    file.seek(0)
    assert torch.equal(
        torch.load(file, weights_only=False).dequantize(), dynamic_fake_quantize(x, NVFP4())
    )


class Everything(torch.nn.Module):
    def forward(self, x, amax):
        results = [quantize(x, scheme) for scheme in RESULTS]
        results.append(quantize(x.mT, NVFP4(convention="torchao"), dim=-2, amax=amax))
        return [t for found in results for t in (*tensors_of(found), found.dequantize())]


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def watched(module):
    def call(*args):
        with Watching():
            return module(*args)

    return call


def mapped(module):
    return lambda x, amax: [t[0] for t in torch.vmap(module)(x[None], amax[None])]


@pytest.mark.versioned
@pytest.mark.parametrize("mode", ["compiled", "dynamic shapes", "watched", "vmap", "exported"])
def test_modes(device, mode):
    torch.compiler.reset()
    module, operands = (
        Everything(),
        (noise((6, 64), BF16, device), torch.tensor(9.0, device=device)),
    )
    run = {
        "compiled": lambda: torch.compile(module, backend="aot_eager", fullgraph=True),
        "dynamic shapes": lambda: torch.compile(
            module, backend="aot_eager", fullgraph=True, dynamic=True
        ),
        "watched": lambda: watched(module),
        "vmap": lambda: mapped(module),
        "exported": lambda: torch.export.export(module, operands).module(),
    }[mode]()
    run(*operands)
    calls, results = native_calls(lambda: run(*operands))
    assert calls["codes"] == (0 if mode in ("vmap", "exported") else len(RESULTS) + 1)
    assert_same(results, module(*operands))


def test_inductor(device):
    def function(x):
        return [
            t
            for scheme in (NVFP4(), MX(), Q4_0())
            for t in tensors_of(quantize(x * 2, scheme, dim=0))
        ]

    torch.compiler.reset()
    x = noise((64, 6), BF16, device)
    assert_same(torch.compile(function, fullgraph=True)(x), function(x))


def test_torch_fx_records_one_node():
    def function(x, amax):
        return quantize(x, NVFP4(), dim=0, amax=amax).dequantize(), torch_ops.dynamic_fake_quantize(
            x, NVFP4(), dim=0, amax=amax
        )

    graph = torch.fx.symbolic_trace(function)
    x, amax = noise((32, 3), F32, "cpu"), torch.tensor(4.0)
    torch.testing.assert_close(graph(x, amax), function(x, amax), rtol=0, atol=0)
    assert quantize in [node.target for node in graph.graph.nodes]


@pytest.mark.parametrize("scheme", [NVFP4(), AsymmetricInt(4, group_size=8)], ids=["nvfp4", "int4"])
def test_opcheck(device, scheme):
    x = noise((3, 5, 32), BF16, device).transpose(0, 1)
    results = torch.library.opcheck(
        torch.ops.torch_ops._quantize.default, (x, None, None, *scheme._spec())
    )
    assert set(results.values()) == {"SUCCESS"}
