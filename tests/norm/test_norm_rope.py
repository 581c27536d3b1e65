"""Compares the RMS norm that is fused with RoPE with a float64 formula.

test_rope.py has the errors that the two functions share.
"""

import itertools
import math

import pytest
import torch
from elementwise_helpers import (
    LETTERS,
    assert_fused,
    attention_operands,
    bytes_saved_beside,
    check_norm_rope,
    heads_first,
    in_a_projection,
    refuse_to_fuse,
    tables,
)
from fusion_helpers import noise
from helpers import LAYOUTS, assert_same_bits, with_grads
from torch.autograd import gradcheck, gradgradcheck

import torch_ops
from torch_ops._ops.norm.rope.functional import normalize_and_rotate

PAIRINGS = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
DIMS = pytest.mark.parametrize("dims", [1, 2], ids=["one head", "all heads"])


def operands(shape, table_shape, dtype, device, dims=1):
    x, weight, grad = (noise(own, dtype, device) for own in (shape, shape[-dims:], shape))
    return [x * 2, *tables(table_shape, dtype, device), weight, grad]


def norm_rope(x, cos, sin, weight):
    return torch_ops.rms_norm_rope(x, cos, sin, x.shape[-1], weight)


@DIMS
@PAIRINGS
@pytest.mark.parametrize(
    ("shape", "table_shape", "per_pair"),
    [
        ((5, 7), (6,), False),
        ((3, 19, 5, 64), (19, 1, 64), False),
        ((2, 67, 3, 80), (2, 67, 1, 10), True),
        ((67, 4, 128), (67, 4, 64), False),
        ((31, 3, 250), (31, 1, 63), True),
        ((2, 2, 20000), (20000,), False),
    ],
    ids=str,
)
def test_values_and_gradients(device, dtype, shape, table_shape, per_pair, interleaved, dims):
    tensors = operands(shape, table_shape, dtype, device, dims)
    check_norm_rope(*tensors, dims, interleaved=interleaved, per_pair=per_pair)


@pytest.mark.parametrize("model", ["Flux", "Wan", "Qwen3"])
@pytest.mark.parametrize("tokens", [1, 37])
def test_the_layouts_of_models_are_fused(device, model, tokens):
    (x, cos, sin, grad), options = attention_operands(model, device, tokens)
    dims = 2 if model == "Wan" else 1
    weight = noise(x.shape[-dims:], x.dtype, device)
    sliced = in_a_projection(x) if options else in_a_projection(x.transpose(1, 2)).transpose(1, 2)
    for query, incoming in itertools.product((x, sliced), (grad.contiguous(), heads_first(grad))):
        _, calls = check_norm_rope(query, cos, sin, weight, incoming, dims, **options)
        assert_fused(calls, "rms_norm_rope", device)


@pytest.mark.parametrize("model", ["Flux", "Wan", "Llama"])
@pytest.mark.parametrize("head", [64, 72, 80, 96, 128, 256])
def test_head_widths_and_partial_rotations(device, model, head):
    dims = 2 if model == "Wan" else 1
    for parts in (1, 2, 4):
        (x, cos, sin, grad), options = attention_operands(model, device, 5, head, head // parts)
        weight = noise(x.shape[-dims:], x.dtype, device)
        check_norm_rope(x, cos, sin, weight, grad, dims, **options)


@DIMS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, dims):
    for which in ([0], [1], [1, 2], [3], [4], [0, 1, 2, 3, 4]):
        tensors = operands((3, 6, 5, 48), (3, 6, 1, 32), torch.bfloat16, device, dims)
        check_norm_rope(
            *(LAYOUTS[layout](t) if i in which else t for i, t in enumerate(tensors)), dims
        )


@PAIRINGS
@pytest.mark.parametrize("width", [64, 22])
# The letters are the dtypes of the input, the tables, the weight and the output.
@pytest.mark.parametrize("dtypes", ["bfbb", "bbfb", "bfff", "bbbf", "hffh", "hfff", "fbff", "dfdd"])
def test_mixed_dtypes(device, dtypes, width, interleaved):
    tensors = operands((7, 3, width), (7, 1, width - 16), torch.float32, device)
    letters = dtypes[:2] + dtypes[1:]  # There are two tables.
    tensors = [t.to(LETTERS[d]) for t, d in zip(tensors, letters, strict=True)]
    check_norm_rope(*tensors, interleaved=interleaved, out_dtype=tensors[-1].dtype)


@DIMS
def test_a_weight_offset_and_no_weight(device, dims):
    x, cos, sin, weight, grad = operands((7, 3, 32), (7, 1, 32), torch.bfloat16, device, dims)
    for own in (weight, None):
        check_norm_rope(x, cos, sin, own, grad, dims, weight_offset=1.0)


def test_the_default_eps_is_that_of_the_plain_norm(device, dtype):
    x, cos, *_ = operands((7, 32), (7, 32), dtype, device)
    x = x * torch.finfo(torch.promote_types(dtype, torch.float32)).eps ** 0.5
    unturned = torch_ops.rms_norm_rope(x, torch.ones_like(cos), torch.zeros_like(cos), 32)
    torch.testing.assert_close(unturned, torch_ops.rms_norm(x, 32))


@DIMS
@pytest.mark.parametrize(
    "unfused",
    [["rms_norm_rope"], ["rms_norm_rope_backward"], ["rms_norm_rope", "rms_norm_rope_backward"]],
    ids=["forward", "backward", "both"],
)
def test_either_pass_may_be_composed(device, dtype, unfused, dims, monkeypatch, without_layer):
    refuse_to_fuse(monkeypatch, *unfused)
    x, cos, sin, weight, grad = operands((2, 9, 3, 64), (9, 1, 16), dtype, device, dims)
    for out_dtype in {dtype, torch.promote_types(dtype, torch.float32)}:
        options = {"weight_offset": 1.0, "per_pair": True, "out_dtype": out_dtype}
        _, calls = check_norm_rope(heads_first(x), cos, sin, weight, grad, dims, **options)
        assert calls["rope"] >= len(unfused)
        assert all(calls[name.replace("rms_norm_rope", "norm")] for name in unfused)


@DIMS
@PAIRINGS
@pytest.mark.parametrize("per_pair", [False, True], ids=["per element", "per pair"])
def test_gradients_of_the_tables(device, dtype, per_pair, interleaved, dims):
    tensors = operands((2, 5, 3, 16), (5, 1, 8), dtype, device, dims)
    check_norm_rope(*tensors, dims, interleaved=interleaved, per_pair=per_pair, learns_tables=True)


@pytest.mark.parametrize("wanted", range(4), ids=["input", "cos", "sin", "weight"])
def test_one_gradient_alone(device, wanted):
    *tensors, grad = operands((5, 3, 16), (5, 1, 16), torch.float32, device)
    expected = with_grads(norm_rope, tensors, grad)[1 + wanted]
    leaf = tensors[wanted].requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(norm_rope(*tensors), leaf, grad)[0], expected)


@pytest.mark.parametrize(("dims", "interleaved", "per_pair"), [(1, False, False), (2, True, True)])
def test_gradcheck(device, dims, interleaved, per_pair):
    tensors = operands((2, 2, 5), (2, 1, 2 if per_pair else 4), torch.float64, device, dims)[:4]
    x, cos, sin, weight = (tensor.requires_grad_() for tensor in tensors)

    def function(x, weight, cos=cos.detach(), sin=sin.detach()):  # noqa: B008
        options = 1e-3, 1.0, interleaved, per_pair, None
        return normalize_and_rotate(x, cos, sin, dims, weight, *options)

    for leaves in ([x, weight], [x, weight, cos, sin]):
        assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, leaves, check_fwd_over_rev=True)


def test_only_the_operands_and_a_number_for_each_row_are_saved(device):
    x, cos, sin, weight, _ = operands((9, 3, 64), (9, 1, 64), torch.bfloat16, device)
    tensors = x.requires_grad_(), cos, sin, weight.requires_grad_()
    assert bytes_saved_beside(lambda: norm_rope(*tensors), *tensors) == 9 * 3 * 4


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_infinity_or_a_nan_spoils_only_its_row(device, dtype, value):
    x, cos, sin, weight, grad = operands((9, 3, 64), (9, 1, 32), dtype, device)
    clean = with_grads(lambda x: norm_rope(x, cos, sin, weight), [x], grad)
    x[4, 1, 5] = value
    spoiled = with_grads(lambda x: norm_rope(x, cos, sin, weight), [x], grad)
    for actual, expected in zip(spoiled, clean, strict=True):
        expected[4, 1] = math.nan
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(("shape", "table_shape"), [((0, 3, 8), (3, 8)), ((2, 0, 8), (0, 4))])
def test_an_empty_input(device, shape, table_shape):
    x, cos, sin, weight, grad = operands(shape, table_shape, torch.float32, device)
    *wholes, of_weight = with_grads(lambda x, w: norm_rope(x, cos, sin, w), [x, weight], grad)
    assert all(t.shape == shape for t in wholes) and not of_weight.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"normalized_shape": 4}, RuntimeError, "normalized_shape"),
        ({"normalized_shape": (2, 3, 8)}, RuntimeError, "normalized_shape"),
        ({"normalized_shape": 8.0}, TypeError, "normalized_shape"),
        ({"weight": torch.ones(4)}, RuntimeError, "weight must have shape"),
        ({"weight": 1.0}, TypeError, "weight must be"),
        ({"eps": math.nan}, RuntimeError, "eps"),
        ({"weight_offset": None}, TypeError, "weight_offset"),
    ],
)
def test_bad_input(change, error, message):
    good = {"input": torch.ones(2, 3, 8), "cos": torch.ones(8), "sin": torch.ones(8)}
    with pytest.raises(error, match=message):
        torch_ops.rms_norm_rope(**good | {"normalized_shape": 8} | change)
