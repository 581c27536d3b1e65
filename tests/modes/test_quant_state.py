"""Tests a quantizer's state in dry runs and captures, and when it changes before `backward`."""

import contextlib
import copy

import pytest
import subjects
import torch
from helpers import with_grads
from quant_helpers import assert_equal
from subjects import SHAPE, assert_close, assert_trains_like_its_twin, in_a_network
from test_recomputation import Recording
from torch._subclasses import FakeTensorMode
from torch.ao import quantization as ao
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize

import torch_ops
from torch_ops.nn import LearnableFakeQuantize

# The first batch resizes these quantizers' state or fixes it for good, so it cannot be captured.
NEED_WARMING_UP = [name for name in subjects.FRESH if "channels" in name or "static" in name]


def on_fake_tensors(model, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return model(mode.from_tensor(x))


def on_real_tensors(model, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return model[1](x)


@pytest.mark.parametrize("dry_run", [on_fake_tensors, on_real_tensors])
@pytest.mark.parametrize("name", subjects.EVERYTHING)
def test_a_dry_run_changes_nothing(device, name, dry_run):
    model, x = in_a_network(name, device), torch.randn(SHAPE, device=device)
    twin = copy.deepcopy(model)
    output = dry_run(model, x)
    assert type(output).__name__ == "FakeTensor" and output.device == x.device
    assert_equal(model.state_dict(), twin.state_dict())
    assert_trains_like_its_twin(model, model, twin, device, sizes=(4, 4))


def record_on_fake_tensors(module, x):
    make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(x)


def export(strict):
    return lambda module, x: torch.export.export(module, (x,), strict=strict)


def on_the_meta_device(module, x):
    state = {name: tensor.to("meta") for name, tensor in module.state_dict().items()}
    torch.func.functional_call(module, state, x.to("meta"))


@pytest.mark.parametrize(
    "dry_run",
    [record_on_fake_tensors, export(False), export(True), on_the_meta_device],
    ids=["make_fx", "export", "strict export", "meta"],
)
def test_a_learnable_quantizer_calibrates_on_its_first_real_batch(dry_run):
    module, x = LearnableFakeQuantize(), torch.tensor([0.0, 255 * 3])
    dry_run(module, x * 2)
    module(x)
    assert module.scale == 3


@pytest.mark.parametrize("name", NEED_WARMING_UP)
def test_make_fx_does_not_record_a_first_batch_that_sizes_state(name):
    with pytest.raises(RuntimeError, match=r"warm it up first|run one batch first"):
        make_fx(subjects.FRESH[name]())(torch.randn(SHAPE))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", [name for name in subjects.EVERYTHING if name != "histogram"])
def test_a_first_call_inside_a_capture(name):
    model, x = in_a_network(name, "cuda")[1], torch.randn(SHAPE, device="cuda")
    twin, graph = copy.deepcopy(model), torch.cuda.CUDAGraph()
    if name in NEED_WARMING_UP:
        refused = pytest.raises(RuntimeError, match=r"warm it up first|run one batch first")
        with torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
            model(x)
        assert_equal(model(x), twin(x))
    with torch.cuda.graph(graph), torch.no_grad():
        output = model(x)
    assert_equal(model(x), twin(x))  # the graph has been captured, but has not run yet
    for turn in range(3):
        x.normal_(std=2 + turn)
        graph.replay()
        assert_equal([output, model.state_dict()], [twin(x), twin.state_dict()])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["observing channels", "accelerated channels", "learning"])
def test_a_first_call_under_reduce_overhead(name):
    torch.compiler.reset()
    model = subjects.FRESH[name]().cuda()
    twin, compiled = copy.deepcopy(model), torch.compile(model, mode="reduce-overhead")
    for turn in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(SHAPE, device="cuda") * (1 + turn)
        assert_close(with_grads(compiled, [x], x.cos()), with_grads(twin, [x], x.cos()))
        assert_equal(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("name", ["Learnable", "FakeQuantize", "Fused"])
def test_gradients_follow_the_switch_as_the_forward_pass_saw_it(device, name, enabled, backend):
    torch.compiler.reset()
    model, x = in_a_network(name, device), torch.randn(SHAPE, device=device) * 3
    model.apply(ao.enable_fake_quant if enabled else ao.disable_fake_quant)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    loss = (torch.compile(model, backend=backend) if backend else model)(x).sum()
    model.apply(ao.disable_fake_quant if enabled else ao.enable_fake_quant)
    assert_close(torch.autograd.grad(loss, list(model.parameters())), expected)


def test_buffers_may_be_broadcast_between_the_passes(device):
    module = LearnableFakeQuantize(dtype=torch.qint8, qscheme=torch.per_tensor_symmetric).to(device)
    x = torch.randn(99, device=device)
    expected, loss = torch.autograd.grad(module(x).sum(), module.scale), module(x).sum()
    for buffer in module.buffers():
        buffer.copy_(buffer.clone())  # as DistributedDataParallel does in each call
    assert_equal(torch.autograd.grad(loss, module.scale), expected)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, Recording])
@pytest.mark.parametrize(
    "name", ["observing", "observing in float64", "fused", "accelerated observing"]
)
def test_a_saved_scale_outlasts_a_frozen_call_and_no_other(device, name, mode):
    module, x = subjects.FRESH[name]().to(device), torch.randn(99, device=device).requires_grad_()
    with mode():
        codes = module(x) / module.scale
        module(x * 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        codes.sum().backward()
    module.disable_observer()
    expected = torch.autograd.grad((module(x) / module.scale).sum(), x)
    with mode():
        codes = module(x) / module.scale
        module(x * 2)
    assert_equal(torch.autograd.grad(codes.sum(), x), expected)


class Exp(torch.nn.Module):
    def forward(self, x):
        return x.exp()


class InvertibleExp(Exp):
    def right_inverse(self, x):
        return x.log()


@pytest.mark.parametrize("size", [1e-3, 1, 1e5])
@pytest.mark.parametrize("kind", [InvertibleExp, Exp, torch.nn.Softplus, torch.nn.Identity])
def test_a_parametrized_scale_calibrates(device, kind, size):
    options = {"observer": ao.PerChannelMinMaxObserver, "channel_len": 5}
    module, plain = (LearnableFakeQuantize(**options).to(device) for _ in range(2))
    parametrize.register_parametrization(module, "scale", kind())
    original, x = module.parametrizations.scale.original, torch.randn(5, 99, device=device) * size
    address = original.data_ptr()
    for batch in (x, x * 2):
        module(batch).sum().backward()
        plain(batch)
        torch.testing.assert_close(module.scale, plain.scale, rtol=1e-5, atol=0)
    assert_equal(module.zero_point, plain.zero_point)
    assert original.data_ptr() == address and original.grad.any()


def test_a_parametrization_that_cannot_reach_the_scale_is_named():
    module = parametrize.register_parametrization(
        LearnableFakeQuantize(), "scale", torch.nn.Sigmoid()
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match="parametrization of scale does not reach"):
            module(torch.tensor([0.0, 255 * 3]))
    assert module.parametrizations.scale.original == 1


@pytest.mark.parametrize(("name", "bounds"), [("quant_max", (0, 0.5)), ("quant_min", (0.0, 15))])
def test_a_bound_that_is_no_integer_is_named_at_once(name, bounds):
    with pytest.raises(TypeError, match=f"{name} must be an integer or None, got float"):
        torch_ops.nn.LearnableFakeQuantize(ao.MinMaxObserver, *bounds)
