"""Compares the group norm with the float64 reference."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import check_group, noise
from helpers import LAYOUTS, allocated_bytes, assert_same_bits, with_grads
from torch.autograd import gradcheck, gradgradcheck

import torch_ops


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim in (4, 5) else x


FORMATS = pytest.mark.parametrize("format", [lambda x: x, channels_last], ids=["nchw", "nhwc"])
# Pairs of a shape and a number of groups. They cover channels that do and do not fill 16-byte
# packs, one channel in each group, a single group, groups that need a cluster of blocks, and
# channels that are split into many parts.
SHAPES = [
    ((5, 12), 3),
    ((3, 6, 11), 6),
    ((2, 64, 8, 8), 32),
    ((3, 40, 7, 7), 4),
    ((2, 30, 14, 14), 1),
    ((2, 320, 24, 24), 32),
    ((2, 20, 64, 64), 2),
    ((1, 16, 128, 128), 2),
    ((1, 6, 301, 299), 2),
    ((1, 8, 512, 512), 4),
    ((2, 2056, 3, 2), 8),
    ((2, 10, 3, 5, 8), 5),
    ((2, 4, 3, 2, 3, 2), 2),
]


def operands(shape, dtype, device, parameter_dtype=None):
    x = noise(shape, dtype, device, 2, 0.5)
    return (
        x,
        *(noise(shape[1:2], parameter_dtype or dtype, device) for _ in range(2)),
        noise(shape, dtype, device),
    )


@FORMATS
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("shape", "groups"), SHAPES, ids=str)
def test_values_and_gradients(device, dtype, shape, groups, activation, format):
    x, weight, bias, grad = operands(shape, dtype, device)
    output, of_x, *_ = check_group(
        format(x), groups, weight, bias, format(grad), activation=activation
    )
    assert output.dtype is dtype
    assert output.stride() == of_x.stride() == format(x).stride()


@FORMATS
@pytest.mark.parametrize(
    ("dtype", "of_parameters", "out_dtype"),
    [
        (torch.bfloat16, torch.float32, None),
        (torch.bfloat16, None, torch.float32),
        (torch.float16, torch.float32, torch.float32),
        (torch.float32, None, torch.bfloat16),
        (torch.float32, None, torch.float16),
        (torch.bfloat16, None, torch.float16),
        (torch.float32, None, torch.float64),
    ],
)
@pytest.mark.parametrize("shape", [(3, 24, 16, 20), (3, 12, 9, 7)], ids=str)
def test_mixed_dtypes(device, shape, dtype, of_parameters, out_dtype, format):
    x, weight, bias, grad = operands(shape, dtype, device, of_parameters)
    output, *_ = check_group(
        format(x), 4, weight, bias, grad, activation="silu", out_dtype=out_dtype
    )
    assert output.dtype is (out_dtype or dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_missing_parameters(device, layout):
    x, weight, bias, grad = operands((3, 8, 5, 16), torch.float32, device)
    lay_out = LAYOUTS[layout]
    for parameters in ((None, None), (lay_out(weight), None), (None, bias)):
        output, *_ = check_group(lay_out(x), 2, *parameters, lay_out(grad), activation="silu")
        assert output.is_contiguous()


@FORMATS
def test_the_input_is_not_copied(device, format):
    x, weight, bias, _ = operands((4, 32, 64, 64), torch.float32, device)
    for input in (format(x), torch.cat([x, x], 1)[:, 32:]):
        torch_ops.group_norm(input, 4, weight, bias)
        size, _ = allocated_bytes(lambda: torch_ops.group_norm(input, 4, weight, bias), device)  # noqa: B023
        assert size < 1.2 * x.nbytes


@FORMATS
@pytest.mark.parametrize("shape", [(2, 8, 16, 16), (1, 8, 300, 300)], ids=str)
def test_a_large_mean_and_an_outlier_cost_no_accuracy(device, shape, format):
    x, weight, bias, grad = operands(shape, torch.float32, device)
    check_group(format(x + 1e4), 2, weight, bias, grad, activation="silu")
    x[:, :, 0, 0] = 3000
    check_group(format(x), 2, weight, bias, grad, ulps=32)
    constant = torch_ops.group_norm(format(torch.full_like(x, 1.234e25)), 2, weight, bias)
    assert torch.equal(constant, bias.view(-1, 1, 1).expand_as(x))


@FORMATS
@pytest.mark.parametrize("special", [torch.nan, torch.inf, 1e30])
def test_a_special_value_spoils_its_own_group(device, special, format):
    x, weight, bias, grad = operands((3, 16, 9, 8), torch.float32, device)

    def step():
        return with_grads(
            lambda x: torch_ops.group_norm(x, 8, weight, bias, activation="silu"), [format(x)], grad
        )

    clean = step()
    x[1, 5, 8, 7] = special
    for spoiled, expected in zip(step(), clean, strict=True):
        expected[1, 4:6] = torch.nan
        assert_same_bits(spoiled, expected)


def test_silu_at_its_extremes(device):
    bias = torch.tensor(
        [-1e30, -200, -88.5, -87.2, -20, -1e-20, 0, 1e-3, 20, 88.5, 200, 1e30], device=device
    )
    x, weight = torch.ones(1, 12, 8, device=device), torch.ones_like(bias)
    output, of_bias = with_grads(
        lambda b: torch_ops.group_norm(x, 1, weight, b, activation="silu")[0, :, 0], [bias], weight
    )
    exact = with_grads(F.silu, [bias.double()], weight)
    torch.testing.assert_close([output.double(), of_bias.double()], exact, rtol=3e-6, atol=1e-35)


@FORMATS
@pytest.mark.parametrize("activation", [None, "silu"])
def test_gradcheck(device, activation, format):
    x, weight, bias, _ = operands((2, 4, 3, 2), torch.float64, device)
    leaves = [t.requires_grad_() for t in (format(x), weight, bias)]

    def norm(x, weight, bias):
        return torch_ops.group_norm(x, 2, weight, bias, activation=activation)

    assert gradcheck(norm, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(norm, leaves, check_fwd_over_rev=True)


@FORMATS
@pytest.mark.parametrize("learning", range(3))
def test_one_gradient_alone_has_the_same_bits(device, learning, format):
    *tensors, grad = operands((5, 16, 12, 12), torch.bfloat16, device)
    tensors[0] = format(tensors[0])
    expected = with_grads(lambda x, *rest: torch_ops.group_norm(x, 4, *rest), tensors, grad)
    tensors[learning].requires_grad_()
    torch_ops.group_norm(tensors[0], 4, *tensors[1:]).backward(grad)
    assert torch.equal(tensors[learning].grad, expected[1 + learning])


def test_an_empty_batch(device):
    shape = (0, 4, 3)
    x, weight, bias, grad = operands(shape, torch.float32, device)
    output, of_x, *others = with_grads(
        lambda x, *rest: torch_ops.group_norm(x, 2, *rest), [x, weight, bias], grad
    )
    assert output.shape == of_x.shape == shape and not any(t.any() for t in others)


def test_autocast_is_as_in_torch(device):
    x, weight, bias, _ = operands((2, 8, 4, 4), torch.bfloat16, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(
            torch_ops.group_norm(x, 2, weight, bias), F.group_norm(x, 2, weight, bias)
        )


def test_the_module(device):
    ours, stock = (
        torch_ops.nn.GroupNorm(2, 6, 1e-3, activation="silu"),
        torch.nn.GroupNorm(2, 6, 1e-3),
    )
    torch.nn.init.normal_(stock.weight)
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, torch.nn.GroupNorm) and "activation='silu'" in repr(ours)
    x = torch.randn(3, 6, 5, device=device)
    for module in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.testing.assert_close(module.to(device)(x), F.silu(stock.to(device)(x)))
    with pytest.raises(RuntimeError, match="activation must be None or 'silu', got 'gelu'"):
        torch_ops.nn.GroupNorm(2, 6, activation="gelu")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": None}, TypeError, "input must be a tensor"),
        ({"input": torch.ones(6)}, RuntimeError, r"input has shape \[6\]"),
        ({"input": torch.ones(2, 6, dtype=torch.int32)}, RuntimeError, "input must be float16"),
        ({"input": torch.ones(2, 6, 0)}, RuntimeError, "input has shape .* greater than 0"),
        ({"num_groups": 4}, RuntimeError, "num_groups is 4"),
        ({"num_groups": 0}, RuntimeError, "num_groups must be positive"),
        ({"num_groups": 2.0}, TypeError, "num_groups must be an integer"),
        ({"weight": torch.ones(3)}, RuntimeError, r"weight must have shape \[6\]"),
        ({"bias": torch.ones(6).double()}, RuntimeError, "bias must have the input's dtype"),
        ({"eps": torch.nan}, RuntimeError, "eps must be finite"),
        ({"activation": "relu"}, RuntimeError, "activation must be"),
        ({"out_dtype": torch.int8}, RuntimeError, "out_dtype must be"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        torch_ops.group_norm(**{"input": torch.ones(2, 6, 3), "num_groups": 2} | change)
