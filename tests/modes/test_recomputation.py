"""Tests every op under activation checkpointing, and under hooks that repack saved tensors."""

import contextlib
import copy
import functools

import pytest
import subjects
import torch
from helpers import native_calls
from subjects import SHAPE, assert_close, assert_trains_like_its_twin, in_a_network
from torch.autograd import graph
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_ops
from torch_ops import lowlevel

pytestmark = pytest.mark.usefixtures("fresh_compiler")

POLICIES = {
    "everything": lambda op: True,
    "nothing": lambda op: False,
    "all but aten": lambda op: op.namespace != "aten",
    "aten": lambda op: op.namespace == "aten",
    "products": lambda op: op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default),
}


def checkpointed(model, **options):
    return functools.partial(checkpoint, model, **{"use_reentrant": False} | options)


def saving(policy):
    def decide(context, op, *args, **kwargs):
        return POLICIES[policy](op)

    contexts = functools.partial(create_selective_checkpoint_contexts, decide)
    return functools.partial(checkpointed, context_fn=contexts)


def with_gaps(tensor):
    """Returns the same values, with every stride doubled and the dimensions in reverse order."""
    order = list(reversed(range(tensor.ndim)))
    return torch.stack([tensor.permute(order)] * 2, -1)[..., 0].permute(order)


def within(context):
    return lambda model: lambda x: context()(model)(x)


@contextlib.contextmanager
def hooks_that_change_strides():
    with graph.saved_tensors_hooks(torch.Tensor.detach, with_gaps):
        yield


@contextlib.contextmanager
def saved_on_the_cpu():
    with graph.save_on_cpu():
        yield


EAGER_MODES = {
    "checkpoint": checkpointed,
    "reentrant checkpoint": functools.partial(checkpointed, use_reentrant=True),
    "nested checkpoints": lambda model: checkpointed(checkpointed(model)),
    **{f"saving {policy}": saving(policy) for policy in POLICIES},
    "hooks that change strides": within(hooks_that_change_strides),
    "save_on_cpu": within(saved_on_the_cpu),
}


def pair(name, device):
    model = in_a_network(name, device)
    return model, copy.deepcopy(model)


@pytest.mark.filterwarnings("error:torch_ops")
@pytest.mark.parametrize("mode", EAGER_MODES)
@pytest.mark.parametrize("name", subjects.EVERYTHING)
def test_eager(device, name, mode):
    model, twin = pair(name, device)
    run = EAGER_MODES[mode](model)
    assert_trains_like_its_twin(run, model, twin, device, sizes=(4, 4, 4))
    assert native_calls(lambda: run(torch.randn(SHAPE, device=device, requires_grad=True)))[0]


@pytest.mark.parametrize("name", subjects.EVERYTHING)
def test_mutation_of_saved_tensors(device, name):
    (model, twin), x = pair(name, device), torch.randn(SHAPE, device=device)
    with graph.allow_mutation_on_saved_tensors():
        hidden = model[0](x)
        output = model[1:](hidden)
        hidden.detach().zero_()
        output.sum().backward()
    twin(x).sum().backward()
    assert_close(*([p.grad for p in owner.parameters()] for owner in (model, twin)))


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", subjects.EVERYTHING)
def test_a_dispatch_mode_sees_no_write_but_to_an_observers_state(device, name):
    model = in_a_network(name, device)
    with Recording() as mode:
        model(torch.randn(SHAPE, device=device)).sum().backward()
    assert any(op.namespace == "torch_ops" for op in mode.ops)
    assert {op for op in mode.ops if op._schema.is_mutable} <= {
        torch.ops.torch_ops._observe.default
    }


class FromSinglePasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        normalized, mean, var = lowlevel.layer_norm_forward(x, None, None, 1e-5)
        again = lowlevel.layer_norm_inference(
            x, None, None, mean, var, 1e-5, out=torch.empty_like(x)
        )
        ctx.save_for_backward(x, again, mean, var)
        return lowlevel.fake_quantize_forward(normalized, 0.1, 0, -8, 7)

    @staticmethod
    def backward(ctx, grad):
        x, normalized, mean, var = ctx.saved_tensors
        grad = lowlevel.fake_quantize_backward(grad, normalized, 0.1, 0, -8, 7)
        return lowlevel.layer_norm_backward(grad, x, None, mean, var, 1e-5)[0]


@pytest.mark.parametrize("policy", ["nothing", "all but aten", "products"])
def test_single_passes(device, policy):
    model = torch.nn.Sequential(subjects.Call(FromSinglePasses.apply), torch.nn.Linear(16, 3))
    twin = copy.deepcopy(model.to(device))
    assert_trains_like_its_twin(saving(policy)(model), model, twin, device)


def test_a_mode_is_told_of_the_write_to_a_callers_buffer():
    x = torch.randn(9, requires_grad=True)
    with graph.allow_mutation_on_saved_tensors():
        factor = torch.full((9,), 3.0)
        product = x * factor
        lowlevel.fake_quantize_forward(x.detach(), 0.1, 0, -8, 7, out=factor)
        product.sum().backward()
    assert x.grad.tolist() == [3] * 9 and factor.max() < 1


# On their first batch these quantizers resize state or call an observer, which breaks a graph.
WARMED_UP = ("learning channels", "accelerated static torchao")
OBSERVING = [name for name in subjects.FRESH if name != "histogram"]
FAMILIES = {
    "norms": [*subjects.NORMS, *subjects.ELEMENTWISE],
    "static": [*subjects.STATIC_QUANTIZERS, *subjects.QUANTIZER_MODULES],
    # Torchao's module assigns `scale` in each call, which no higher-order op allows.
    "dynamic": [name for name in subjects.DYNAMIC_QUANTIZERS if "torchao" not in name],
    "observing": OBSERVING,
}


def family_pair(names, device, warmed_up):
    model = subjects.Together([in_a_network(name, device) for name in names])
    for name, member in zip(names, model.members, strict=True):
        if name in warmed_up:
            with torch.no_grad():
                member(torch.randn(SHAPE, device=device))
    return model, copy.deepcopy(model)


def compiled(function, backend="aot_eager_decomp_partition"):
    return torch.compile(function, backend=backend, fullgraph=True)


def in_a_region(model):
    region = torch.compiler.nested_compile_region(lambda x: model(x))
    return compiled(lambda x: region(x))


def in_a_branch(model):
    return compiled(lambda x: torch.cond(x.abs().sum() > 0, model, lambda x: model(-x), (x,)))


def without_observers(names):
    return [name for name in names if "FakeQuantize" not in name and name != "Fused"]


GRAPH_MODES = {
    "checkpoint": lambda model: compiled(checkpointed(model), "aot_eager"),
    "checkpoint, partitioned": lambda model: compiled(checkpointed(model)),
    "saving products": lambda model: compiled(saving("products")(model)),
    "saving all but aten": lambda model: compiled(saving("all but aten")(model)),
    "inside a checkpoint": lambda model: checkpointed(compiled(model)),
    "nested_compile_region": in_a_region,
}


@pytest.mark.filterwarnings("error:torch_ops")
@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_compiled(device, family, mode):
    names = FAMILIES[family]
    if mode == "nested_compile_region" and torch.__version__ < "2.13":
        if family == "observing":
            pytest.skip("a region of this torch may write no buffer")
        names = without_observers(names)
    model, twin = family_pair(names, device, subjects.FRESH)
    assert_trains_like_its_twin(GRAPH_MODES[mode](model), model, twin, device, sizes=(4, 4))


@pytest.mark.filterwarnings("error:torch_ops")
@pytest.mark.parametrize("family", FAMILIES)
def test_activation_memory_budget(device, family):
    model, twin = family_pair(FAMILIES[family], device, WARMED_UP)
    with torch._functorch.config.patch(activation_memory_budget=0.2):
        assert_trains_like_its_twin(compiled(model), model, twin, device, sizes=(4, 4))


@pytest.mark.filterwarnings("error:torch_ops")
@pytest.mark.parametrize("budget", [0, 0.2])
def test_activation_memory_budget_under_inductor(device, budget):
    """With a budget of 0, only the inputs are saved, and the backward graph has the observer."""
    model, twin = pair("accelerated observing", device)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_trains_like_its_twin(compiled(model, "inductor"), model, twin, device, sizes=(4, 7))


@pytest.mark.parametrize("family", ["norms", "static", "dynamic"])
def test_cond(device, family):
    """Leaves out observing modules: even frozen ones write buffers, which `torch.cond` forbids."""
    model, twin = family_pair(without_observers(FAMILIES[family]), device, ())
    assert_trains_like_its_twin(in_a_branch(model), model, twin, device, sizes=(4,))


@pytest.mark.parametrize("mode", ["checkpoint, partitioned", "saving products"])
def test_a_graph_recomputes_each_of_several_calls_with_its_own_scale(device, mode):
    model, twin = pair("observing", device)
    run = GRAPH_MODES[mode](model)
    grads = []
    for function in (run, twin):
        x = torch.linspace(-2, 2, 64, device=device).view(4, 16).requires_grad_()
        grads.append(torch.autograd.grad((function(x) * function(x * 3)).sum(), x))
    assert_close(*grads)


def test_a_quantizer_of_gradients_observes_in_the_backward_pass(device):
    quantizer = torch_ops.nn.FakeQuantize().to(device)
    x = torch.zeros(2, device=device, requires_grad=True)
    x.register_hook(quantizer)
    x.backward(torch.tensor([0.0, 255 * 3], device=device))
    assert quantizer.scale.item() == pytest.approx(3)


def without_grad_inside(model):
    def forward(x):
        hidden = model[0](x)
        with torch.no_grad():
            rounded = model[1](hidden)
        return (hidden + (rounded - hidden).detach()).square()

    return forward


def reentrantly(function):
    return lambda x: checkpoint(function, x, use_reentrant=True)


def gradients_of_steps(function, model):
    for turn in range(3):
        x = torch.linspace(-1 - turn, 2, 64, device=model[0].weight.device).view(4, 16)
        function(x.requires_grad_()).square().sum().backward()
        yield x.grad, model[0].weight.grad.clone(), model[1].scale.clone()


@pytest.mark.filterwarnings("error:torch_ops")
@pytest.mark.parametrize("outer", [checkpointed, reentrantly])
@pytest.mark.parametrize("inner", [without_grad_inside, reentrantly])
def test_a_recomputation_without_gradients(device, inner, outer):
    model, twin = pair("observing", device)
    runs = (outer(inner(model)), model), (inner(twin), twin)
    assert_close(*(list(gradients_of_steps(*run)) for run in runs))


def test_a_quantizer_of_gradients_observes_inside_a_reentrant_checkpoint(device):
    quantizer = torch_ops.nn.FakeQuantize().to(device)

    def hooked(x):
        if (output := x.clone()).requires_grad:
            output.register_hook(quantizer)
        return output

    x = torch.zeros(2, device=device, requires_grad=True)
    reentrantly(hooked)(x).backward(torch.tensor([0.0, 255 * 3], device=device))
    assert quantizer.scale.item() == pytest.approx(3)


@pytest.mark.filterwarnings("error:torch_ops")
@pytest.mark.parametrize(
    "mode",
    [checkpointed, reentrantly, lambda m: checkpointed(torch.compile(m, backend="aot_eager"))],
    ids=["checkpoint", "reentrant", "compiled"],
)
@pytest.mark.parametrize(
    "path",
    [
        "torch.ao.quantization._learnable_fake_quantize._LearnableFakeQuantize",
        "torchao.quantization.pt2e.learnable_fake_quantize.LearnableFakeQuantize",
    ],
    ids=["torch.ao", "pt2e"],
)
def test_an_accelerated_learnable_quantizer_that_calibrates(device, path, mode):
    library, _, name = path.rpartition(".")
    observer = torch.ao.quantization.MovingAverageMinMaxObserver.with_args(averaging_constant=0.5)
    quantizer = getattr(pytest.importorskip(library), name)(observer, quant_min=0, quant_max=15)
    stock = torch.nn.Sequential(torch.nn.Linear(16, 16), quantizer, torch.nn.GELU()).to(device)
    model = torch_ops.accelerate(copy.deepcopy(stock))
    assert torch_ops.report(model).accelerated == ["1"]
    runs = (mode(model), model), (stock, stock)
    assert_close(*(list(gradients_of_steps(*run)) for run in runs))
