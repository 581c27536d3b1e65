"""Compares the gated activations with float64 formulas."""

import math

import pytest
import torch
import torch.nn.functional as F
from elementwise_helpers import ACTIVATIONS, bytes_saved_beside, check_act_and_mul, check_halves
from fusion_helpers import noise
from helpers import LAYOUTS, allocated_bytes, with_grads
from norm_helpers import assert_rounded_from
from torch.autograd import gradcheck, gradgradcheck

import torch_ops
from torch_ops._core import eager
from torch_ops._ops.activation.functional import act_and_mul_halves

EACH_ACTIVATION = pytest.mark.parametrize("activation", ACTIVATIONS)
ORDERS = pytest.mark.parametrize("gate_first", [False, True], ids=["gate last", "gate first"])


def operands(shape, dtype, device):
    return [noise(shape, dtype, device, scale) for scale in (3, 2, 1)]


def with_activation(activation):
    return lambda gate, up: torch_ops.act_and_mul(gate, up, activation=activation)


@EACH_ACTIVATION
@pytest.mark.parametrize(
    "shape", [(), (1,), (3, 8), (33, 77), (5, 13, 1000), (2, 3, 2, 5, 3, 7), (70001,)], ids=str
)
def test_values_and_gradients(device, dtype, shape, activation):
    check_act_and_mul(*operands(shape, dtype, device), activation)


@EACH_ACTIVATION
def test_every_size_of_gate(device, dtype, activation):
    """Each element has a tolerance of its own here, so that large ones cannot hide small ones."""
    patterns = torch.arange(-(2**15), 2**15, device=device).short()
    gate = patterns.view(dtype if dtype.itemsize == 2 else torch.float16).to(dtype)
    gate = gate[gate.float().abs() < 10_000]
    up, grad = (torch.rand_like(gate) + 0.5 for _ in range(2))
    actual = with_grads(with_activation(activation), [gate, up], grad)
    gate, up, grad = gate.double(), up.double(), grad.double()
    exact = with_grads(lambda gate, up: ACTIVATIONS[activation](gate) * up, [gate, up], grad)
    size = gate.abs() + torch.finfo(torch.float32).tiny * 2**24  # a GPU may flush subnormals
    terms = size * up, (1 + size.clamp_max(20)) * up * grad, size * grad
    for results in zip(actual, exact, terms, strict=True):
        assert_rounded_from(*results, torch.promote_types(dtype, torch.float32))


@EACH_ACTIVATION
def test_gates_whose_squares_overflow(device, activation):
    gate = torch.tensor([-3e38, -1e20, 1e20, 3e38], device=device).repeat(9)
    ones = torch.ones_like(gate)
    results = with_grads(with_activation(activation), [gate, ones], ones)
    torch.testing.assert_close(results, [gate.relu(), (gate > 0).float(), gate.relu()])


@EACH_ACTIVATION
def test_infinities_and_nan(device, dtype, activation):
    gate, up, grad = operands((3, 40), dtype, device)
    for row, tensor in enumerate((gate, up, grad)):
        gate[row, 7:10] = 1
        tensor[row, 7:10] = tensor.new_tensor([math.inf, -math.inf, math.nan])
    actual = with_grads(with_activation(activation), [gate, up], grad)
    exact = with_grads(
        lambda gate, up: ACTIVATIONS[activation](gate) * up, [gate.double(), up.double()], grad
    )
    for results in (actual, exact):  # The slope at an infinity may be its limit or NaN.
        results[1][0, 7:9] = 0
    expected = [result.to(dtype) for result in exact]
    tolerance = max(torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    for which in ([0], [1], [2], [0, 1, 2]):
        tensors = operands((5, 6, 24), torch.bfloat16, device)
        gate, up, grad = (LAYOUTS[layout](t) if i in which else t for i, t in enumerate(tensors))
        output = check_act_and_mul(gate, up, grad)[0]
        is_dense = torch.empty_like(gate).stride() == gate.stride()
        assert output.stride() == gate.stride() if is_dense else output.is_contiguous()


@ORDERS
@EACH_ACTIVATION
@pytest.mark.parametrize("shape", [(2,), (7, 3, 128), (33, 154)], ids=str)
def test_the_halves_of_one_tensor(device, dtype, shape, activation, gate_first):
    x, _, grad = operands(shape, dtype, device)
    check_halves(x, grad.chunk(2, -1)[0].contiguous(), activation, gate_first)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_halves(device, layout):
    x, _, grad = operands((5, 6, 48), torch.bfloat16, device)
    check_halves(LAYOUTS[layout](x), grad[..., :24])


@pytest.mark.parametrize("keeper", ["nobody", "hook", "view", "node hook", "caller", "sibling"])
def test_the_incoming_gradient_is_overwritten_only_if_nobody_holds_it(device, keeper):
    gate, up, grad = operands((3, 7, 40), torch.float32, device)
    leaves = [t.requires_grad_() for t in (gate, up, torch.zeros_like(up))]
    weight, kept = torch.eye(40, device=device, dtype=grad.dtype), []
    expected = torch.autograd.grad(F.silu(gate) * up, leaves[:2], grad)
    original, output = grad.clone(), torch_ops.act_and_mul(gate, up)
    if keeper in ("hook", "view"):
        output.register_hook(lambda g: kept.append(g if keeper == "hook" else g.view(g.shape)))
    elif keeper == "node hook":
        output.grad_fn.register_hook(lambda _, incoming: kept.append(incoming[0]))
    output = output + leaves[2] if keeper == "sibling" else output
    output = output if keeper == "caller" else output @ weight
    *found, sibling = torch.autograd.grad(output, leaves, grad, allow_unused=True)
    torch.testing.assert_close(found, list(expected))
    for tensor in (grad, *kept, *[sibling] * (keeper == "sibling")):
        torch.testing.assert_close(tensor, original)


def test_the_backward_pass_after_a_linear_layer_allocates_one_gradient(device):
    gate, up, grad = operands((4, 64, 256), torch.float32, device)
    leaves, weight = (gate.requires_grad_(), up.requires_grad_()), torch.eye(256, device=device)

    def allocated():
        output = F.linear(torch_ops.act_and_mul(gate, up), weight)
        return allocated_bytes(lambda: torch.autograd.grad(output, leaves, grad), device)[0]

    allocated()  # cuBLAS allocates its workspace once.
    # The linear layer allocates one more, and so does the Python path.
    assert allocated() == (3 if eager.layer is eager.ABSENT else 2) * gate.nbytes


def test_halves_are_neither_copied_nor_concatenated(device):
    x, _, grad = operands((64, 256), torch.bfloat16, device)
    assert (
        allocated_bytes(lambda: torch_ops.act_and_mul(*x.chunk(2, -1)), device)[0] == x.nbytes / 2
    )

    def step():
        return with_grads(lambda x: act_and_mul_halves(x, "silu", True), [x], grad[:, :128])

    assert allocated_bytes(step, device)[0] == 1.5 * x.nbytes


@pytest.mark.parametrize("wanted", [0, 1], ids=["gate", "up"])
def test_one_gradient_alone(device, wanted):
    *tensors, grad = operands((33, 40), torch.bfloat16, device)
    expected = with_grads(torch_ops.act_and_mul, tensors, grad)[1 + wanted]
    leaf = tensors[wanted].requires_grad_()
    output = torch_ops.act_and_mul(*tensors)
    allocated, (actual,) = allocated_bytes(lambda: torch.autograd.grad(output, leaf, grad), device)
    assert torch.equal(actual, expected) and allocated == grad.nbytes


def test_one_tensor_as_both_operands(device):
    x, _, grad = operands((5, 24), torch.float64, device)
    torch.testing.assert_close(
        with_grads(lambda x: torch_ops.act_and_mul(x, x), [x], grad),
        with_grads(lambda x: F.silu(x) * x, [x], grad),
    )


@EACH_ACTIVATION
def test_gradcheck(device, activation):
    gate, up, _ = (t.requires_grad_() for t in operands((2, 4), torch.float64, device))
    for function, leaves in (
        (with_activation(activation), [gate, up]),
        (lambda x: act_and_mul_halves(x, activation, False), [gate]),
    ):
        assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, leaves, check_fwd_over_rev=True)


def test_only_the_operands_are_saved(device):
    gate, up, _ = (t.requires_grad_() for t in operands((9, 16), torch.bfloat16, device))
    assert not bytes_saved_beside(lambda: torch_ops.act_and_mul(gate, up), gate, up)
    assert not bytes_saved_beside(lambda: act_and_mul_halves(gate, "gelu", True), gate)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_an_empty_input(device, shape):
    gate, up, grad = operands(shape, torch.float32, device)
    assert [t.shape for t in with_grads(torch_ops.act_and_mul, [gate, up], grad)] == [shape] * 3
    half = grad[:, : shape[1] // 2]
    results = with_grads(lambda x: act_and_mul_halves(x, "silu", True), [gate], half)
    assert [t.shape for t in results] == [half.shape, shape]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate": None}, TypeError, "gate must be a tensor"),
        ({"up": 2.0}, TypeError, "up must be a tensor"),
        ({"up": torch.ones(8)}, RuntimeError, r"up must have shape \[2, 8\]"),
        ({"up": torch.ones(2, 8).half()}, RuntimeError, "up must have .*dtype"),
        ({"up": torch.ones(2, 8, device="meta")}, RuntimeError, "up is on"),
        ({"up": torch.ones(2, 8).to_sparse()}, RuntimeError, "up must be"),
        (dict.fromkeys(("gate", "up"), torch.ones(2).long()), RuntimeError, "gate must"),
        ({"activation": "relu"}, RuntimeError, "activation must be .*'gelu_tanh'"),
        ({"activation": None}, RuntimeError, "activation must be"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        torch_ops.act_and_mul(**{"gate": torch.ones(2, 8), "up": torch.ones(2, 8)} | change)


@pytest.mark.parametrize("shape", [(), (2, 7)], ids=str)
def test_an_input_without_two_halves(shape):
    with pytest.raises(RuntimeError, match="input"):
        act_and_mul_halves(torch.ones(shape), "silu", True)
