"""Compares RoPE with a float64 formula."""

import itertools
import math

import pytest
import torch
from elementwise_helpers import (
    LETTERS,
    attention_operands,
    bytes_saved_beside,
    check_rope,
    exact_rope,
    heads_first,
    in_a_projection,
    tables,
)
from fusion_helpers import noise
from helpers import LAYOUTS, allocated_bytes, assert_same_bits, with_grads
from torch.autograd import gradcheck, gradgradcheck

import torch_ops
from torch_ops._ops.rope.functional import rotate

PAIRINGS = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
ENTRIES = pytest.mark.parametrize("per_pair", [False, True], ids=["per element", "per pair"])


def operands(shape, table_shape, dtype, device, table_dtype=None):
    x, grad = (noise(shape, dtype, device) for _ in range(2))
    return [x, *tables(table_shape, table_dtype or dtype, device), grad]


def test_a_quarter_turn(device):
    x = torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0], device=device)
    cos, sin = x.new_zeros(4), x.new_ones(4)
    assert torch_ops.rope(x, cos, sin).tolist() == [-3, -4, 1, 2, 5]
    assert torch_ops.rope(x, cos, sin, interleaved=True).tolist() == [-2, 1, -4, 3, 5]


@PAIRINGS
@ENTRIES
@pytest.mark.parametrize(
    ("shape", "table_shape"),
    [
        ((2,), (2,)),
        ((5, 7), (5, 6)),
        ((3, 19, 5, 64), (19, 1, 64)),
        ((2, 3, 67, 80), (2, 1, 67, 20)),
        ((131, 3, 250), (131, 3, 126)),
        ((2, 3, 2, 5, 3, 16), (2, 1, 2, 1, 3, 16)),
        ((3, 20002), (20002,)),
    ],
    ids=str,
)
def test_values_and_gradients(device, dtype, shape, table_shape, interleaved, per_pair):
    table_shape = (*table_shape[:-1], table_shape[-1] // (1 + per_pair))
    check_rope(*operands(shape, table_shape, dtype, device), interleaved, per_pair)


@pytest.mark.parametrize("model", ["Flux", "Wan", "Llama"])
@pytest.mark.parametrize("head", [64, 72, 80, 96, 128, 256])
def test_head_widths_and_partial_rotations(device, model, head):
    for parts in (1, 2, 4):
        tensors, options = attention_operands(model, device, 5, head, head // parts)
        check_rope(*tensors, **options)


@pytest.mark.parametrize("model", ["Flux", "Wan", "Llama", "Qwen3"])
@pytest.mark.parametrize("tokens", [1, 37])
def test_the_layouts_of_models_are_not_copied(device, model, tokens):
    (x, cos, sin, grad), options = attention_operands(model, device, tokens)
    arguments = cos, sin, "interleaved" in options, "per_pair" in options, None
    sliced = in_a_projection(x) if options else in_a_projection(x.transpose(1, 2)).transpose(1, 2)
    for query, incoming in itertools.product((x, sliced), (grad.contiguous(), heads_first(grad))):
        check_rope(query, cos, sin, incoming, **options)
        allocated, _ = allocated_bytes(
            lambda q=query, g=incoming: with_grads(lambda x: rotate(x, *arguments), [q], g), device
        )
        assert allocated == 2 * x.nbytes


@PAIRINGS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, interleaved):
    for which in ([0], [1], [2], [1, 2], [3], [0, 1, 2, 3]):
        tensors = operands((3, 6, 5, 48), (3, 6, 1, 32), torch.bfloat16, device, torch.float32)
        check_rope(
            *(LAYOUTS[layout](t) if i in which else t for i, t in enumerate(tensors)), interleaved
        )


@PAIRINGS
def test_the_parts_of_a_complex_table(device, dtype, interleaved):
    x, *_, grad = operands((2, 9, 3, 32), (1,), dtype, device)
    table = torch.randn(9, 1, 16, dtype=torch.complex64, device=device)
    for turns in (table, table.conj()):  # The second one's imaginary part is a negated view.
        check_rope(x, turns.real, turns.imag, grad, interleaved, per_pair=True)


@PAIRINGS
@pytest.mark.parametrize("width", [64, 22])
# The letters are the dtypes of the input, the tables and the output.
@pytest.mark.parametrize("dtypes", ["bfb", "bff", "bbf", "hfh", "hff", "hhf", "fbf", "bhb", "dfd"])
def test_mixed_dtypes(device, dtypes, width, interleaved):
    dtype, of_tables, out_dtype = map(LETTERS.get, dtypes)
    x, cos, sin, _ = operands((7, 3, width), (7, 1, width - 16), dtype, device, of_tables)
    check_rope(x, cos, sin, noise(x.shape, out_dtype, device), interleaved, out_dtype=out_dtype)


def test_float64_tables_are_rounded_to_float32(device):
    x, cos, sin, _ = operands((7, 16), (7, 16), torch.bfloat16, device, torch.float64)
    assert_same_bits(torch_ops.rope(x, cos, sin), torch_ops.rope(x, cos.float(), sin.float()))


@PAIRINGS
@ENTRIES
@pytest.mark.parametrize("table_shape", [(8,), (5, 1, 8), (2, 5, 3, 4)], ids=str)
def test_gradients_of_the_tables(device, dtype, table_shape, interleaved, per_pair):
    tensors = operands((2, 5, 3, 16), table_shape, dtype, device)
    check_rope(*tensors, interleaved, per_pair, learns_tables=True)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_any_operands_may_want_a_gradient(device, wanted):
    *tensors, grad = operands((5, 3, 16), (5, 1, 8), torch.float32, device)
    expected = with_grads(torch_ops.rope, tensors, grad)[1:]
    torch_ops.rope(*map(torch.Tensor.requires_grad_, tensors, wanted)).backward(grad)
    full = [grad if want else None for grad, want in zip(expected, wanted, strict=True)]
    torch.testing.assert_close([tensor.grad for tensor in tensors], full)


@PAIRINGS
@ENTRIES
def test_gradcheck(device, interleaved, per_pair):
    tensors = operands((2, 2, 5), (2, 1, 2 if per_pair else 4), torch.float64, device)[:3]
    x, cos, sin = (tensor.requires_grad_() for tensor in tensors)

    def function(x, cos=cos.detach(), sin=sin.detach()):  # noqa: B008
        return rotate(x, cos, sin, interleaved, per_pair, None)

    for leaves in ([x], [x, cos, sin]):
        assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, leaves, check_fwd_over_rev=True)


def test_only_the_tables_are_saved(device):
    x, cos, sin, _ = operands((9, 3, 16), (9, 1, 16), torch.bfloat16, device, torch.float32)
    assert not bytes_saved_beside(lambda: torch_ops.rope(x.requires_grad_(), cos, sin), cos, sin)


def test_a_table_that_changes_before_the_backward_pass_is_noticed(device):
    x, cos, sin, grad = operands((9, 16), (9, 16), torch.float32, device)
    output = torch_ops.rope(x.requires_grad_(), cos, sin)
    sin.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward(grad)


@PAIRINGS
@pytest.mark.parametrize("width", [32, 6])
def test_an_infinity_or_a_nan_spoils_only_its_pair(device, dtype, width, interleaved):
    x, cos, sin, grad = operands((4, width + 8), (4, width), dtype, device)
    for tensor in (x, grad):
        tensor[0, 1], tensor[1, 2], tensor[2, width - 1] = math.inf, math.nan, -math.inf
        tensor[3, -4:] = tensor.new_tensor([math.inf, math.nan, -0.0, -math.inf])
    actual = with_grads(lambda x: torch_ops.rope(x, cos, sin, interleaved=interleaved), [x], grad)
    expected = with_grads(
        lambda x: exact_rope(x, cos.double(), sin.double(), interleaved), [x.double()], grad
    )
    torch.testing.assert_close(actual, [t.to(dtype) for t in expected], equal_nan=True)
    assert_same_bits(actual[0][:, width:], x[:, width:])


@pytest.mark.parametrize(
    ("shape", "table_shape"), [((0, 3, 8), (3, 8)), ((2, 0, 8), (0, 4)), ((3, 0), (3, 0))], ids=str
)
def test_an_empty_input(device, shape, table_shape):
    x, cos, sin, grad = operands(shape, table_shape, torch.float32, device)
    output, of_x, *of_tables = with_grads(torch_ops.rope, [x, cos, sin], grad)
    assert output.shape == of_x.shape == shape
    assert all(t.shape == table_shape and not t.any() for t in of_tables)


@PAIRINGS
def test_tables_without_columns_rotate_nothing(device, interleaved):
    x, cos, sin, grad = operands((3, 8), (3, 0), torch.float32, device)
    results = with_grads(lambda x: torch_ops.rope(x, cos, sin, interleaved=interleaved), [x], grad)
    assert all(map(torch.equal, results, (x, grad)))


def both_tables(*shape, **options):
    return dict.fromkeys(("cos", "sin"), torch.ones(shape, **options))


@pytest.mark.parametrize("op", ["rope", "rms_norm_rope"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a tensor"),
        ({"cos": None}, TypeError, "cos must be a tensor"),
        ({"sin": 0.5}, TypeError, "sin must be a tensor"),
        ({"input": torch.ones(2, 8).long()}, RuntimeError, "input"),
        ({"input": torch.ones(2, 8).to_sparse()}, RuntimeError, "input"),
        ({"sin": torch.ones(2, 4)}, RuntimeError, "sin"),
        ({"sin": torch.ones(2, 8).half()}, RuntimeError, "sin"),
        ({"sin": torch.ones(2, 8, device="meta")}, RuntimeError, "sin"),
        (both_tables(2, 7), RuntimeError, "cos"),
        (both_tables(2, 10), RuntimeError, "cos"),
        (both_tables(3, 8), RuntimeError, "cos"),
        (both_tables(3, 2, 8), RuntimeError, "cos"),
        (both_tables(), RuntimeError, "cos"),
        (both_tables(2, 8, dtype=torch.complex64), RuntimeError, "cos"),
        ({"interleaved": 1}, TypeError, "interleaved must be a bool"),
        ({"out_dtype": torch.int32}, RuntimeError, "out_dtype"),
        ({"out_dtype": "float"}, TypeError, "out_dtype"),
    ],
)
def test_bad_input(op, change, error, message):
    good = {"input": torch.ones(2, 8)} | both_tables(2, 8)
    good |= {} if op == "rope" else {"normalized_shape": 8}
    with pytest.raises(error, match=message):
        getattr(torch_ops, op)(**good | change)
