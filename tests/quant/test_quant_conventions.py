"""Compares each rounding convention with the library or formula that defines it, near ties."""

import math

import numpy
import pytest
import torch
from quant_helpers import CONVENTIONS, INF, NAN, Problem, assert_equal

import torch_ops

RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767), "uint16": (0, 65535)}


def near_ties(scale, limit, shape):
    """Returns values at or next to a tie between two codes, up to a little beyond ±`limit`."""
    steps = torch.randint(-limit - 9, limit + 9, shape) + 0.5
    x = steps * scale
    return torch.where(torch.rand(shape) < 0.5, x, x.nextafter(torch.randn(shape) * INF))


def through_onnxruntime(x, scale, zero_point, **attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    make = onnx.helper
    nodes = [
        make.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        make.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
    ]
    ends = ([make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape)] for name in "xy")
    constants = [onnx.numpy_helper.from_array(*pair) for pair in ((scale, "s"), (zero_point, "z"))]
    model = make.make_model(
        make.make_graph(nodes, "round trip", *ends, constants),
        opset_imports=[make.make_opsetid("", 21)],
        ir_version=10,
    )
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return torch.from_numpy(session.run(None, {"x": x})[0])


@pytest.mark.parametrize("code", RANGES)
@pytest.mark.parametrize(
    ("segments", "attributes"),
    [((), {}), ((48, 1), {"axis": 0}), ((48, 7), {"axis": 1, "block_size": 32})],
    ids=["tensor", "rows", "groups"],
)
def test_onnx_is_onnxruntimes(device, code, segments, attributes):
    low, high = RANGES[code]
    group_size = attributes.get("block_size")
    scale = 0.01 + torch.rand(segments)
    zero_point = torch.randint(low, high, segments)
    each = scale.repeat_interleave(group_size, 1)[:, :200] if group_size else scale
    x = near_ties(each, high - low, (48, 200))
    stored = [t.squeeze(-1).numpy() for t in (scale, zero_point)]
    expected = through_onnxruntime(x.numpy(), stored[0], stored[1].astype(code), **attributes)

    operands = [t.to(device) for t in (x, scale, zero_point)]
    results = {
        name: torch_ops.fake_quantize(*operands, low, high, group_size=group_size, convention=name)
        for name in CONVENTIONS
    }
    assert_equal(results["onnx"].cpu(), expected)
    assert not torch.equal(results["megengine"], results["onnx"])
    assert not segments or not torch.equal(results["torch"], results["onnx"])


@pytest.mark.parametrize("code", RANGES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_torch_is_torchs(device, dtype, code):
    low, high = RANGES[code]
    scale, zero_point = 0.01 + torch.rand(48) / 2, torch.randint(low, high, (48,)).int()
    x = near_ties(scale[:, None], high - low, (48, 200)).to(device, dtype)
    scale, zero_point = scale.to(device), zero_point.to(device)
    assert_equal(
        torch_ops.fake_quantize(x, scale[:, None], zero_point[:, None], low, high),
        torch.fake_quantize_per_channel_affine(x, scale, zero_point, 0, low, high),
    )


@pytest.mark.parametrize("zero_point", [0, 3, 2.25])
@pytest.mark.parametrize("scale", [0.25, 0.1, 0.37])
def test_megengine_is_its_formula(device, scale, zero_point):
    real = numpy.float32
    x = near_ties(real(scale).item(), 10, (500,))
    x[0] = real(scale).item() * (0.5 - 2**-25)  # floor(x + 0.5) rounds this value wrongly

    def formula(value):
        steps = float(real(value) / real(scale))
        code = real(math.copysign(math.floor(abs(steps) + 0.5), steps)) + real(zero_point)
        return float((min(max(code, real(-8)), real(7)) - real(zero_point)) * real(scale))

    output = torch_ops.fake_quantize(x.to(device), scale, zero_point, -8, 7, convention="megengine")
    assert output.tolist() == [formula(value) for value in x.tolist()]


@pytest.mark.parametrize(
    ("convention", "expected"),
    [("torch", [-2, 0, 0, 2, 4]), ("onnx", [-2, 0, 0, 2, 4]), ("megengine", [-2, -1, 1, 3, 4.25])],
)
def test_ties_and_a_fractional_zero_point(device, convention, expected):
    x = torch.tensor([-1.5, -0.5, 0.5, 2.5, 100], device=device)
    for zero_point in (2.75, torch.full((5,), 2.75, device=device)):
        output = torch_ops.fake_quantize(x, 1.0, zero_point, -8, 7, convention=convention)
        assert output.tolist() == expected


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_special_values(device, convention):
    x = torch.tensor([1, INF, NAN, -INF, 26], device=device, requires_grad=True)
    output = torch_ops.fake_quantize(x, 0.1, 0, -128, 127, convention=convention)
    output.backward(torch.tensor([2, INF, 3, NAN, -INF], device=device))
    assert output.tolist() == pytest.approx([1, 12.7, NAN, -12.8, 12.7], nan_ok=True)
    assert x.grad.tolist() == [2, 0, 0, 0, 0]


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_scales_that_cannot_be_checked(device, convention):
    x = torch.tensor([1.0, 0], device=device).repeat(2, 1).requires_grad_()
    scale = torch.tensor([[0], [NAN]], device=device)
    output = torch_ops.fake_quantize(x, scale, 0, -8, 7, convention=convention)
    output.sum().backward()
    assert output.flatten().tolist() == pytest.approx([0, NAN, NAN, NAN], nan_ok=True)
    assert not x.grad.any()


@pytest.mark.parametrize("convention", ["onnx", "megengine"])
@pytest.mark.parametrize("per_row", [1, 512])
def test_division_is_exact_for_scales_of_any_size(device, convention, per_row):
    scale = torch.randint(1, 0x7F800000, (4096, per_row), dtype=torch.int32)
    scale[:256] |= 0x7FFFFF  # a significand of all ones is hardest to divide by exactly
    scale = scale.view(torch.float32)
    x = near_ties(scale, 30000, (4096, 512))
    x[:, :3] = torch.tensor([3e38, 1e-44, -INF])
    x, scale = x.to(device), scale.to(device)
    Problem(x, x, scale, scale.new_zeros(()), None, convention, (-32768, 32767)).check()
