"""Captures every op in each kind of graph, and compares it with torch's op or the reference."""

import io
import pickle
import re

import pytest
import subjects
import torch
from helpers import LAYOUTS, native_calls, needs_torchscript
from norm_helpers import OPS, Norm
from subjects import SHAPE, assert_close, step
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ops

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
    pytest.mark.usefixtures("fresh_compiler"),
]

FAMILIES = {
    "norms": subjects.NORMS,
    "elementwise": subjects.ELEMENTWISE,
    "static": subjects.STATIC_QUANTIZERS | subjects.QUANTIZER_MODULES,
    "dynamic": subjects.DYNAMIC_QUANTIZERS,
}
each_family = pytest.mark.parametrize("family", FAMILIES)
each_subject = pytest.mark.parametrize("name", subjects.SUBJECTS)


def batch(size, device):
    return torch.randn(size, *SHAPE[1:], device=device)


def assert_same_step(function, ours, stock, x):
    assert_close(step(function, x, ours.parameters()), step(stock, x, stock.parameters()))


@each_family
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "row gaps"])
def test_inductor_compiles_one_graph_for_every_batch_size(device, family, layout):
    ours, stock = subjects.build_together(FAMILIES[family], device)
    compiled = torch.compile(ours, fullgraph=True)
    x = LAYOUTS[layout](batch(7, device))
    for size, stance in (
        (7, "default"),
        (9, "default"),
        (3, "fail_on_recompile"),
        (30, "fail_on_recompile"),
    ):
        with torch.compiler.set_stance(stance):
            x = LAYOUTS[layout](batch(size, device)) if size != 7 else x
            assert_same_step(compiled, ours, stock, x)
    calls, outputs = native_calls(lambda: compiled(x.detach().requires_grad_()))
    # The layer and RMS norm modules leave their work to Inductor.
    on_kernels = FAMILIES[family].keys() - {"layer_norm", "layer_norm_2d", "rms_norm"}
    assert calls.total() >= sum("accelerated" not in name for name in on_kernels)
    assert [y.stride() for y in outputs] == [y.stride() for y in ours(x)]


@each_family
def test_reduce_overhead(device, family):
    ours, stock = subjects.build_together(FAMILIES[family], device)
    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters["inductor"]
    skipped = counters["cudagraph_skips"]
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_step(compiled, ours, stock, batch(4, device))
    assert device == "cpu" or counters["cudagraph_skips"] == skipped


@each_family
def test_checkpointing_inside_a_compiled_graph(device, family):
    # Torchao's module assigns `scale` in each call, which a compiled checkpoint does not allow.
    names = [name for name in FAMILIES[family] if name != "accelerated torchao"]
    ours, stock = subjects.build_together(names, device)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x):
        return torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=False)

    assert_same_step(compiled, ours, stock, batch(4, device))


@each_subject
@pytest.mark.parametrize("strict", [False, True])
def test_export(device, name, strict):
    ours, stock = subjects.build(name, device)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(ours, (batch(4, device),), dynamic_shapes=shapes, strict=strict)
    assert all("torch_ops" not in str(node.target) for node in program.graph.nodes)
    assert program.state_dict.keys() == ours.state_dict().keys()
    module = program.module()
    assert_same_step(module, module, stock, batch(7, device))


@pytest.mark.parametrize(
    "dynamo", [True, pytest.param(False, marks=needs_torchscript)], ids=["export", "trace"]
)
@each_subject
def test_onnx(name, dynamo):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    if not dynamo and any(
        part in name.lower() for part in ("rms", "gate", "float8", "nvfp4", "mx")
    ):
        pytest.skip("torch's tracing exporter has neither rms_norm nor exp2")
    ours, stock = (module.eval() for module in subjects.build(name, "cpu"))
    file, example = io.BytesIO(), (batch(4, "cpu"),)
    if dynamo:
        file.write(torch.onnx.export(ours, example, verbose=False).model_proto.SerializeToString())
    else:
        torch.onnx.export(ours, example, file, dynamo=False)
    assert {node.domain for node in onnx.load_from_string(file.getvalue()).graph.node} == {""}
    session, x = onnxruntime.InferenceSession(file.getvalue()), batch(4, "cpu")
    (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(output), stock(x))


@needs_torchscript
@each_subject
def test_trace(device, name):
    ours, stock = subjects.build(name, device)
    traced = torch.jit.trace(ours, batch(4, device))
    assert "torch_ops::" not in str(traced.inlined_graph)
    with torch.jit.optimized_execution(False):  # its CUDA fuser rounds divisions differently
        assert_same_step(traced, traced, stock, batch(4, device))
    assert traced(batch(4, device)).isfinite().all()


@each_subject
def test_fx(device, name):
    ours, stock = subjects.build(name, device)
    if name in ("accelerated torchao", "accelerated FakeQuantize"):
        # Torch.fx cannot trace into these modules, with or without `accelerate`.

        class Tracer(torch.fx.Tracer):
            def is_leaf_module(self, module, path):
                return True

        traced = torch.fx.GraphModule(ours, Tracer().trace(ours))
    else:
        traced = torch.fx.symbolic_trace(ours)
    calls, _ = native_calls(lambda: assert_same_step(traced, traced, stock, batch(7, device)))
    assert calls or name == "accelerated Llama"  # torch.fx traces the stock code of Llama's norm


@each_subject
def test_make_fx(device, name):
    ours, stock = subjects.build(name, device)
    parameters = dict(ours.named_parameters())

    def function(x, parameters):
        return torch.func.functional_call(ours, parameters, (x,))

    traced = make_fx(function, decomposition_table={})(batch(4, device), parameters)
    assert_same_step(lambda x: traced(x, parameters), ours, stock, batch(4, device))


def test_an_fx_graph_names_public_functions_and_pickles():
    ours, stock = subjects.build_together(["layer_norm", "min_max", "groups"], "cpu")
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(ours)))
    targets = [node.target for node in traced.graph.nodes]
    for function in (
        torch_ops.layer_norm,
        torch_ops.dynamic_fake_quantize,
        torch_ops.fake_quantize,
    ):
        assert function in targets
    assert_same_step(traced, traced, stock, batch(3, "cpu"))


def test_a_traced_observer_goes_on_observing():
    model = torch.nn.Sequential(torch_ops.nn.FakeQuantize())
    torch.fx.symbolic_trace(model)(torch.tensor([0.0, 255 * 3]))
    assert model[0].scale == 3


SCRIPTABLE = [
    name for name in subjects.NORMS if not re.search("add|gate|adaptive|saving|rope", name)
]


@needs_torchscript
@pytest.mark.parametrize("name", [*SCRIPTABLE, "FakeQuantize", "Fused", "accelerated FakeQuantize"])
def test_script_of_modules(device, name):
    ours, stock = subjects.build(name, device)
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(ours), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_same_step(scripted, scripted, stock, batch(4, device))
    assert native_calls(lambda: ours(batch(4, device)))[0]


@needs_torchscript
def test_script_of_functions(device):
    def function(x: Tensor, scale: Tensor):
        y, x = torch_ops.add_layer_norm(x, x, [6, 5], dim=1)
        y, x = torch_ops.add_rms_norm(y, x, [16], scale, weight_offset=1.0)
        x = torch_ops.fake_quantize_per_channel_affine(x, scale, (scale * 0).long(), -1, -8, 7)
        x = torch_ops.fake_quantize_per_tensor_affine(x, scale[0], 2, -8, 7)
        return y, torch_ops.fake_quantize_per_tensor_affine(x, 0.3, 1, -8, 7)

    operands = batch(4, device), torch.linspace(0.2, 0.5, 16, device=device)
    assert_close(torch.jit.script(function)(*operands), function(*operands))


@needs_torchscript
def test_script_of_the_fused_norms(device):
    def function(x: Tensor, weight: Tensor):
        each = x[:, :1, :1]
        return [
            torch_ops.gated_rms_norm(x, x.cos(), [16], weight),
            torch_ops.gated_rms_norm(x, x.cos(), [16], each, activation="sigmoid", gate_first=True),
            torch_ops.layer_norm(x, [16], each, weight, weight_offset=1.0),
            torch_ops.layer_norm(x, [16], weight, each, save_output=True),
            torch_ops.layer_norm(x, [6], x[:, :, :1, :1], weight[:6], dim=1),
        ]

    operands = batch(4, device), torch.linspace(0.2, 0.5, 16, device=device)
    assert_close(torch.jit.script(function)(*operands), function(*operands))


@needs_torchscript
def test_script_of_rope_and_the_gates(device):
    def function(x: Tensor, weight: Tensor):
        cos, sin = x[:, :, :1, :8].cos(), x[:, :, :1, 8:].sin()
        normalized, summed = torch_ops.add_layer_norm(x, x.cos(), [16], weight, gate=x[:, :1, :1])
        return [
            torch_ops.rope(x, cos, sin),
            torch_ops.rope(x.half(), cos, sin, interleaved=True, out_dtype=torch.float32),
            torch_ops.rms_norm_rope(x, cos, sin, [16], weight, weight_offset=1.0),
            torch_ops.rms_norm_rope(x, cos, sin, [5, 16], interleaved=True),
            torch_ops.act_and_mul(x, x.cos()),
            torch_ops.act_and_mul(x, x.cos(), activation="gelu"),
            torch_ops.act_and_mul(x, x.cos(), activation="gelu_tanh"),
            torch_ops.add_rms_norm(x, x.cos(), [6], dim=1, gate=weight[:6])[0],
            normalized,
            summed,
        ]

    operands = batch(4, device), torch.linspace(0.2, 0.5, 16, device=device)
    assert_close(torch.jit.script(function)(*operands), function(*operands))


class NormCall(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, *operands):
        given = iter(operands)
        return self.norm(*(None if t is None else next(given) for t in self.norm.operands))


MODES = {
    "export": lambda module, operands: torch.export.export(module, operands).module(),
    "trace": lambda module, operands: torch.jit.trace(module, operands),
    "func": lambda module, _: lambda *operands: torch.func.vjp(module, *operands)[0],
}


@pytest.mark.parametrize("mode", ["export", pytest.param("trace", marks=needs_torchscript), "func"])
@pytest.mark.parametrize("keywords", [{}, {"dim": 1, "weight_offset": 1.0}], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_every_norm_in_modes_without_a_kernel(device, op, keywords, mode):
    norm = Norm(op, (2, 8, 3, 5), torch.bfloat16, device, residual_dtype=torch.float32, **keywords)
    operands = tuple(t for t in norm.operands if t is not None)
    converted = MODES[mode](NormCall(norm), tuple(t.cos() for t in operands))
    torch.testing.assert_close(converted(*operands), norm(*norm.operands), check_stride=True)
