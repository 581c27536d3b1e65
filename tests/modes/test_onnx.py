"""A model of a torch.ao flow exports to ONNX in the QDQ form, and onnxruntime runs it."""

import collections

import pytest
import torch
from helpers import needs_torchscript
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import torch_ops
from torch_ops._core import compat

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore")

QUANTIZERS = {
    "plain": torch_ops.nn.FakeQuantize,
    "fused": torch_ops.nn.FusedMovingAvgObsFakeQuantize,
    "learnable": torch_ops.nn.LearnableFakeQuantize,
    "accelerated plain": ao.FakeQuantize,
    "accelerated fused": ao.FusedMovingAvgObsFakeQuantize,
    "accelerated learnable": _LearnableFakeQuantize,
}
EXPORTERS = [
    pytest.param(True, id="export"),
    pytest.param(False, id="trace", marks=needs_torchscript),
]
LAYERS = {"Conv", "Relu", "Reshape", "Flatten", "Gemm", "Shape", "Concat", "Constant", "Identity"}


def trained(name, activations=(0, 255), weights=(-128, 127)):
    """Returns a small network after a step of training, with its observers switched off."""
    kind, bounds = QUANTIZERS[name], ("quant_min", "quant_max")
    per_channel = {"observer": ao.MovingAveragePerChannelMinMaxObserver, "dtype": torch.qint8}
    per_channel |= {
        "qscheme": torch.per_channel_symmetric,
        **dict(zip(bounds, weights, strict=True)),
    }
    per_channel |= {"channel_len": 5} if kind is _LearnableFakeQuantize else {}
    layers = nn.Conv2d(3, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(45, 5)
    model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub())
    model.qconfig = ao.QConfig(
        kind.with_args(
            observer=ao.MovingAverageMinMaxObserver, **dict(zip(bounds, activations, strict=True))
        ),
        kind.with_args(**per_channel),
    )
    model = ao.prepare_qat(model)
    model = torch_ops.accelerate(model) if name.startswith("accelerated") else model
    model(torch.randn(8, 3, 5, 5)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 1e-4).step()
    for module in model.modules():
        if isinstance(module, _LearnableFakeQuantize):
            module.enable_param_learning()
    return model.eval().apply(ao.disable_observer)


def exported(model, x, folder, dynamo=True):
    """Exports with a dynamic batch. Returns the file, and how often it has each kind of node."""
    dynamic = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    file = folder / "model.onnx"
    torch.onnx.export(model, (x,), file, dynamo=dynamo, input_names=["x"], verbose=False, **dynamic)
    onnx.checker.check_model(file, full_check=True)
    return file, nodes_of(file)


def nodes_of(file):
    return collections.Counter(node.op_type for node in onnx.load(file).graph.node)


def run(file, x, optimized=None):
    """Runs the graph as it is, or else has the runtime fuse it and save that as `optimized`."""
    options, levels = runtime.SessionOptions(), runtime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    if optimized:
        options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
    return torch.from_numpy(runtime.InferenceSession(file, options).run(None, {"x": x.numpy()})[0])


def assert_same_outputs(file, model, shape=(3, 5, 5), dtype=torch.float32):
    for batch in (1, 7):
        x = (torch.randn(batch, *shape) * 1.5).to(dtype)  # Some of it is clipped.
        torch.testing.assert_close(run(file, x), model(x).detach())


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_each_quantizer_becomes_two_nodes_and_nothing_else(name, dynamo, tmp_path):
    model = trained(name)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    file, nodes = exported(model, torch.randn(4, 3, 5, 5), tmp_path, dynamo)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert nodes.pop("QuantizeLinear") == nodes.pop("DequantizeLinear") == 5
    assert nodes.keys() <= LAYERS
    assert_same_outputs(file, model)


def test_the_runtime_fuses_the_nodes_into_integer_kernels(tmp_path):
    model = trained("fused", activations=(0, 127))  # With 8 bits, some processors saturate.
    x, step = torch.randn(64, 3, 5, 5), model[4].activation_post_process.scale.item()
    file, _ = exported(model, x, tmp_path)
    # Those kernels round the biases too, which can move a code.
    assert (run(file, x, tmp_path / "fused.onnx") - model(x)).abs().max() < 1.5 * step
    assert "QLinearConv" in nodes_of(tmp_path / "fused.onnx")


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_narrower_ranges(dynamo, tmp_path):
    model = trained("plain", activations=(0, 15), weights=(-7, 7))
    file, nodes = exported(model, torch.randn(4, 3, 5, 5), tmp_path, dynamo)
    assert nodes["QuantizeLinear"] == (5 if dynamo else 0)
    assert_same_outputs(file, model)


def test_a_quantizer_that_is_switched_off_leaves_no_nodes(tmp_path):
    model = trained("fused")
    model[4].activation_post_process.disable_fake_quant()
    file, nodes = exported(model, torch.randn(4, 3, 5, 5), tmp_path)
    assert nodes["QuantizeLinear"] == 4 and "Where" not in nodes
    assert_same_outputs(file, model)


def test_an_observer_that_is_on_stays_in_the_graph(tmp_path):
    quantizer, x = torch_ops.nn.FakeQuantize(averaging_constant=1).eval(), torch.randn(4, 9)
    quantizer(x)
    file, nodes = exported(quantizer, x, tmp_path)
    assert nodes["ReduceMax"] == nodes["QuantizeLinear"] == 1
    assert_same_outputs(file, quantizer, (9,))


def test_the_switches_stay_in_the_graph_if_torch_hides_their_values(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "original_of", lambda tensor: None)
    model = trained("plain")
    file, nodes = exported(model, torch.randn(4, 3, 5, 5), tmp_path)
    assert nodes["QuantizeLinear"] == nodes["Where"] == 5
    assert_same_outputs(file, model)


PER_CHANNEL = {"observer": ao.PerChannelMinMaxObserver, "ch_axis": 1}


@pytest.mark.parametrize(
    ("options", "dtype", "pairs"),
    [
        (PER_CHANNEL | {"qscheme": torch.per_channel_affine}, torch.float32, 1),
        (PER_CHANNEL | {"qscheme": torch.per_channel_affine_float_qparams}, torch.float32, 0),
        ({"observer": ao.HistogramObserver, "reduce_range": True}, torch.float32, 1),
        ({"dtype": torch.qint32, "quant_min": -512, "quant_max": 511}, torch.float32, 0),
        ({}, torch.float16, 1),
    ],
    ids=["channels", "fractional zero points", "histogram", "10 bits", "float16"],
)
def test_other_quantizers_of_activations(options, dtype, pairs, tmp_path):
    quantizer, x = torch_ops.nn.FakeQuantize(**options), torch.randn(4, 3, 5, 5).to(dtype)
    quantizer(x)
    quantizer.eval().disable_observer()
    file, nodes = exported(quantizer, x, tmp_path)
    assert nodes["QuantizeLinear"] == nodes["DequantizeLinear"] == pairs
    assert_same_outputs(file, quantizer, dtype=dtype)


def test_the_function_with_onnxs_convention_is_exact_on_ties(tmp_path):
    class Rounding(nn.Module):
        def forward(self, x):
            return torch_ops.fake_quantize(x, 0.3, 2, -8, 7, convention="onnx")

    ties = (torch.arange(-12, 12.0).view(-1, 3) + 0.5) * 0.3
    file, nodes = exported(Rounding().eval(), ties[:2], tmp_path)
    assert nodes["QuantizeLinear"] == 1
    assert torch.equal(run(file, ties), Rounding()(ties))


def test_the_fx_flow_with_its_default_quantizers(tmp_path):
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 2, 1))
    x, mapping = torch.randn(4, 3, 5, 5), ao.get_default_qat_qconfig_mapping("x86")
    model = torch_ops.accelerate(prepare_qat_fx(model, mapping, (x,)))
    model(x)
    file, nodes = exported(model.eval().apply(ao.disable_observer), x, tmp_path)
    assert nodes["QuantizeLinear"] == 5 and not nodes.keys() & {"Round", "Where", "ReduceMax"}
    assert_same_outputs(file, model)
