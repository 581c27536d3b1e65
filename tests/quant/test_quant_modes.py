"""Tests `fake_quantize` and the quantizer modules under torch.compile, export and torch.func."""

import copy

import pytest
import torch
from helpers import LAYOUTS, needs_torchscript, with_grads
from quant_helpers import Problem, assert_equal
from torch._dynamo.testing import CompileCounterWithBackend
from torch.ao import quantization as ao
from torch.library import opcheck

import torch_ops
from torch_ops._torch_ao import observers

pytestmark = pytest.mark.usefixtures("fresh_compiler")

OPS = torch.ops.torch_ops
ROWS = {"observer": ao.MovingAveragePerChannelMinMaxObserver, "ch_axis": 1}
MODULES = ["FakeQuantize", "FusedMovingAvgObsFakeQuantize", "LearnableFakeQuantize"]


@pytest.fixture
def problem(device):
    problem = Problem.random((6, 20), (0, 1), torch.float32, device, 8, "onnx")
    problem.input = LAYOUTS["transposed"](problem.input)
    return problem


@pytest.fixture(params=[(name, rows) for name in MODULES for rows in (False, True)], ids=str)
def module(request, device):
    name, rows = request.param
    return getattr(torch_ops.nn, name)(**ROWS if rows else {}).to(device)


def batch(device, size=5):
    return torch.randn(size, 4, 6, device=device) * 3


def assert_opcheck(op, *args, **kwargs):
    assert set(opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("learned", [(0,), (1,), (0, 1, 2)], ids=str)
def test_opcheck(problem, learned):
    operands = [t.requires_grad_(i in learned) for i, t in enumerate(problem.operands)]
    assert_opcheck(OPS.fake_quantize.default, *operands, -8, 7, **problem.keywords, grad_factor=0.5)
    assert_opcheck(OPS.fake_quantize.default, operands[0], *(t[0, 0] for t in operands[1:]), -8, 7)


def test_opcheck_the_private_ops(problem, device):
    qparams = problem.qparams(problem.scale, problem.zero_point[0])
    arguments = (problem.grad, problem.input, [1, 6], [True, False, True], 0.5, *qparams)
    assert_opcheck(OPS._fake_quantize_learned_backward.default, *arguments)
    module = torch_ops.nn.FakeQuantize().to(device)
    state = module.observer_enabled, module.fake_quant_enabled, module.scale, module.zero_point
    step = observers.make_step(module.activation_post_process, 0, None, *state)
    assert_opcheck(OPS._observe.default, problem.input, *step, True)


def test_inductor_calls_the_kernels(problem):
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(problem.__call__, backend=backend, fullgraph=True)
    assert_equal(with_grads(compiled, problem.operands, problem.grad), problem.learned_step())
    (graph,) = backend.graphs
    assert "torch.ops.torch_ops._fake_quantize_learned" in graph.code


def assert_same_steps(converted, module, twin, inputs):
    for x in inputs:
        x.requires_grad_()
        results = []
        for function, owner in ((converted, module), (twin, twin)):
            output = function(x)
            results.append(
                [output, *torch.autograd.grad(output, [x, *owner.parameters()], x.cos())]
            )
        torch.testing.assert_close(*results, rtol=1e-6, atol=0)
        assert_equal(module.state_dict(), twin.state_dict())


def test_modules_compile_whole_from_their_first_call(module, device):
    twin = copy.deepcopy(module)
    if isinstance(module, torch_ops.nn.LearnableFakeQuantize) and module.is_per_channel:
        module, twin = (type(module)(**ROWS, channel_len=4).to(device) for _ in range(2))
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_same_steps(compiled, module, twin, [batch(device) for _ in range(2)])
    with torch.compiler.set_stance("fail_on_recompile"):
        for switch in (ao.disable_observer, ao.disable_fake_quant):
            switch(module)
            switch(twin)
            assert_same_steps(compiled, module, twin, [batch(device)])


def test_modules_under_inductor_with_dynamic_shapes(device):
    model = torch.nn.Sequential(*(getattr(torch_ops.nn, name)(**ROWS) for name in MODULES))
    model.to(device)(batch(device))
    twin, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, dynamic=True)
    assert_same_steps(compiled, model, twin, [batch(device)])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_steps(compiled, model, twin, [batch(device, 7), batch(device, 90)])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_export_holds_only_stock_ops(module, device, strict, frozen):
    module(batch(device))
    module.enable_observer(not frozen)
    program = torch.export.export(copy.deepcopy(module), (batch(device),), strict=strict)
    assert all("torch_ops" not in str(node.target) for node in program.graph.nodes)
    exported = program.module()
    for _ in range(2):
        x = batch(device) * 2
        assert_equal(exported(x), module(x))


@pytest.mark.parametrize("loaded", [False, True])
def test_a_frozen_histogram_observer_compiles_and_exports(device, loaded):
    source, fresh = (
        torch_ops.nn.FakeQuantize(ao.HistogramObserver, bins=32).to(device) for _ in range(2)
    )
    x = batch(device)
    source(x / 2)
    source.apply(ao.disable_observer)
    fresh.load_state_dict(source.state_dict())
    module = fresh if loaded else source
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    exported = torch.export.export(module, (x,)).module()
    assert_equal([compiled(x), exported(x)], [source(x)] * 2)


@pytest.mark.parametrize("name", ["FakeQuantize", "LearnableFakeQuantize"])
def test_a_frozen_module_exports_as_torchs_op(device, name):
    module, x = getattr(torch_ops.nn, name)(**ROWS).to(device).eval(), batch(device)
    module(x)
    module.disable_observer()
    targets = [str(node.target) for node in torch.export.export(module, (x,)).graph.nodes]
    assert "aten.fake_quantize_per_channel_affine.default" in targets
    assert not any("amin" in target or "copy_" in target for target in targets)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_frozen_module_traces(module, device):
    module(batch(device))
    module.disable_observer()
    x = batch(device) * 2
    assert_equal(torch.jit.trace(module, batch(device))(x), module(x))


@pytest.mark.parametrize("name", MODULES)
def test_a_module_without_its_channels_is_not_exported(name):
    with pytest.raises(RuntimeError, match="one batch"):
        torch.export.export(getattr(torch_ops.nn, name)(**ROWS), (batch("cpu"),))
    assert torch.is_grad_enabled()


def test_a_compiled_first_call_cannot_resize_parameters(device):
    module, x = torch_ops.nn.LearnableFakeQuantize(**ROWS).to(device), batch(device)
    twin = copy.deepcopy(module)
    with pytest.raises(RuntimeError, match="pass channel_len, or run one batch first"):
        torch.compile(module, backend="aot_eager", fullgraph=True)(x)
    assert_equal(torch.compile(module, backend="aot_eager")(x), twin(x))


def test_export_of_groups(problem):
    class Call(torch.nn.Module):
        def forward(self, x, scale, zero_point):
            return problem(x, scale, zero_point)

    exported = torch.export.export(
        Call(), tuple(t.clone().requires_grad_() for t in problem.operands)
    ).module()
    torch.testing.assert_close(
        with_grads(exported, problem.operands, problem.grad), problem.learned_step()
    )


def test_torch_func(problem):
    output, pull = torch.func.vjp(problem, *problem.operands)
    torch.testing.assert_close([output, *pull(problem.grad)], problem.learned_step())
    assert_equal(torch.func.vmap(problem)(*problem.operands), output)


def test_the_meta_device(module):
    x = torch.empty(5, 4, 6, device="meta", dtype=torch.bfloat16)
    output = module.to("meta")(x)
    assert (output.is_meta, output.shape, output.dtype) == (True, x.shape, x.dtype)
