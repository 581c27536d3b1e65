"""Tests checkpoints that are recomputed after their quantizers have observed other batches."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import subjects
import torch
from quant_helpers import assert_equal
from subjects import SHAPE, assert_close, in_a_network
from test_recomputation import checkpointed, reentrantly, saving, without_grad_inside
from torch.ao import quantization as ao
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.autograd import graph
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ops
from torch_ops._torch_ao import recomputation
from torch_ops.nn import FakeQuantize

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("error:torch_ops", "ignore:None of the inputs have requires_grad"),
]


class OwnCheckpoint(torch.autograd.Function):
    """A reentrant checkpoint, as training frameworks write them."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(grad)
        return None, x.grad


class CheckpointWithoutContext(OwnCheckpoint):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function = inputs[0]
        ctx.save_for_backward(inputs[1])


def by_own_function(function):
    return functools.partial(OwnCheckpoint.apply, function)


def by_function_without_context(function):
    return functools.partial(CheckpointWithoutContext.apply, function)


def by_own_hooks(function):
    """Wraps the function in a non-reentrant checkpoint that is built from saved-tensor hooks."""

    def run(x):
        places, saved = [], []

        def pack(_):
            places.append(len(places))
            return places[-1]

        def unpack(place):
            if not saved:
                keeping = graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), id)
                with torch.enable_grad(), keeping:
                    function(x)
            return saved[place]

        with graph.saved_tensors_hooks(pack, unpack):
            return function(x)

    return run


def offloading(function):
    def run(x):
        with graph.save_on_cpu():
            return function(x)

    return run


CHECKPOINTS = {"plain": checkpointed, "reentrant": reentrantly, "own": by_own_function}
each_checkpoint = pytest.mark.parametrize("wrap", CHECKPOINTS.values(), ids=CHECKPOINTS)


def unchanged(function):
    return function


def thrice(model):
    """Returns a function that calls the quantizer on three ranges, and then the whole model."""
    return lambda x: model(model[1](x) * model[1](3 * x).sin() + model[1](x / 2))


def one_backward(losses, model):
    sum(losses).backward()


def oldest_first(losses, model):
    for loss in losses:
        loss.backward()


def repeatedly(losses, model):
    for index in (1, 0, 2, 0, 1):
        losses[index].backward(retain_graph=True)


def after_an_evaluation(losses, model):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(torch.full(SHAPE, 50.0, device=losses[0].device))
    sum(losses).backward()


def after_switching_off(losses, model):
    model.apply(ao.disable_observer).apply(ao.disable_fake_quant)
    sum(losses).backward()
    model.apply(ao.enable_observer).apply(ao.enable_fake_quant)


def train(run, model, device, finish=one_backward):
    """Runs two steps of three forward passes each, and returns the losses, gradients and state."""
    generator, results = torch.Generator().manual_seed(1), []
    for step in range(2):
        model.zero_grad()
        batches = [torch.randn(SHAPE, generator=generator) * (size + step) for size in (1, 4, 2)]
        leaves = [batch.to(device).requires_grad_() for batch in batches]
        losses = [run(leaf).square().mean() for leaf in leaves]
        finish(losses, model)
        grads = [tensor.grad for tensor in (*leaves, *model.parameters())]
        results.append([losses, grads, copy.deepcopy(model.state_dict())])
    return results


def check(model, wrap, device, inner=unchanged, **options):
    twin = copy.deepcopy(model)
    actual = train(wrap(inner(model)), model, device, **options)
    assert_close(actual, train(inner(twin), twin, device, **options))


@each_checkpoint
@pytest.mark.parametrize("quant_max", [15, 255])
def test_two_passes_of_a_min_max_observer(device, wrap, quant_max):
    grads = []
    for mode in (wrap, unchanged):
        run = mode(FakeQuantize(ao.MinMaxObserver, 0, quant_max).to(device))
        x = torch.linspace(-1, 2, 99, device=device).requires_grad_()
        (run(x).square().mean() + run(4 * x).square().mean()).backward()
        grads.append(x.grad)
    assert_equal(*grads)


@each_checkpoint
@pytest.mark.parametrize("inner", [unchanged, thrice, without_grad_inside])
@pytest.mark.parametrize("name", [name for name in subjects.FRESH if "torchao" not in name])
def test_every_quantizer(device, name, inner, wrap):
    check(in_a_network(name, device), wrap, device, inner)


@each_checkpoint
def test_without_the_eager_layer(device, wrap, without_layer):
    check(in_a_network("observing channels", device), wrap, device, thrice)


@each_checkpoint
@pytest.mark.parametrize(
    "finish", [oldest_first, repeatedly, after_an_evaluation, after_switching_off]
)
@pytest.mark.parametrize("name", ["observing channels", "fused", "histogram", "learning"])
def test_any_order_of_backward_passes(device, name, finish, wrap):
    check(in_a_network(name, device), wrap, device, thrice, finish=finish)


@pytest.mark.parametrize("outer", [*CHECKPOINTS.values(), offloading])
@pytest.mark.parametrize("middle", [*CHECKPOINTS.values(), offloading])
@each_checkpoint
def test_nested_checkpoints(device, outer, middle, wrap):
    def layered(model, outer, middle, innermost):
        within = middle(lambda x: model[1](innermost(model[:2])(2 * x).sin() + model[1](x)))
        return outer(lambda x: model(within(model[1](x) * 3).cos() * within(x)))

    model = in_a_network("observing", device)
    twin = copy.deepcopy(model)
    actual = train(layered(model, outer, middle, wrap), model, device, repeatedly)
    assert_close(actual, train(layered(twin, *[unchanged] * 3), twin, device, repeatedly))


@pytest.mark.parametrize("policy", ["everything", "nothing", "all but aten", "aten"])
@pytest.mark.parametrize("name", ["observing channels", "fused", "histogram"])
def test_selective_checkpoints(device, name, policy):
    check(in_a_network(name, device), saving(policy), device, thrice)


def test_a_checkpoint_that_module_hooks_begin(device):
    from torch.distributed._composable import checkpoint

    check(in_a_network("observing", device), checkpoint, device)


def test_a_gradient_penalty_inside_a_checkpoint(device):
    def penalized(model):
        def run(x):
            (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
            return model(x + slope)

        return run

    check(in_a_network("observing", device), checkpointed, device, penalized)


@each_checkpoint
def test_a_transform_inside_a_checkpoint(device, wrap):
    def mapped(model):
        return lambda x: torch.func.vmap(lambda row: row * model[1](rows).sum(0))(model(x).sum(-1))

    def frozen_for_the_forward_passes(losses, model):
        model[1].scale.mul_(3)
        sum(losses).backward()

    rows, model = torch.randn(2, 1, device=device), in_a_network("observing", device)
    model(torch.randn(SHAPE, device=device))
    model[1].disable_observer()
    check(model, wrap, device, mapped, finish=frozen_for_the_forward_passes)


@each_checkpoint
def test_channels_that_are_sized_after_the_forward_pass(device, wrap):
    def calibrate(losses, model):
        model[1].enable_observer()
        model(torch.randn(SHAPE, generator=torch.Generator().manual_seed(2)).to(device))
        sum(losses).backward()

    model = in_a_network("observing channels", device).apply(ao.disable_observer)
    check(model, wrap, device, finish=calibrate)


@pytest.mark.parametrize("wrap", [checkpointed, reentrantly])
def test_quantizers_that_the_function_makes_itself(device, wrap):
    def with_new_quantizers(model):
        def new(bits):
            return FakeQuantize(quant_min=0, quant_max=2**bits - 1).to(device)

        return lambda x: model(new(3)(x) * new(4)(5 * x).sin())

    check(in_a_network("observing", device), wrap, device, with_new_quantizers)


def accelerated_learnable(path, device):
    library, _, name = path.rpartition(".")
    observer = ao.MovingAverageMinMaxObserver.with_args(averaging_constant=0.5)
    quantizer = getattr(pytest.importorskip(library), name)(observer, quant_min=0, quant_max=15)
    model = in_a_network("observing", device)
    model[1] = torch_ops.accelerate(quantizer.to(device))
    return model


@each_checkpoint
@pytest.mark.parametrize(
    "path",
    [
        f"{_LearnableFakeQuantize.__module__}._LearnableFakeQuantize",
        "torchao.quantization.pt2e.learnable_fake_quantize.LearnableFakeQuantize",
    ],
    ids=["torch.ao", "pt2e"],
)
def test_an_accelerated_learnable_quantizer_that_calibrates(device, path, wrap):
    model = accelerated_learnable(path, device)
    twin = copy.deepcopy(model)
    check(model, wrap, device, thrice)
    # Each call must get the gradient that it would get if no other call followed it.
    x = torch.linspace(-1, 2, 99, device=device).requires_grad_()
    alone = torch.autograd.grad(copy.deepcopy(twin[1])(x / 9).sum(), x)
    first, _ = twin[1](x / 9), twin[1](x.detach() + 99)
    assert_equal(torch.autograd.grad(first.sum(), x), alone)


def compiled(function, backend="aot_eager_decomp_partition"):
    return torch.compile(function, backend=backend)


def warmed_up(name, device):
    model = in_a_network(name, device)
    model(torch.randn(SHAPE, device=device))
    return model


@each_checkpoint
@pytest.mark.parametrize("name", ["observing channels", "accelerated fused", "histogram"])
def test_a_compiled_function_inside_a_checkpoint(device, name, wrap):
    model = warmed_up(name, device)
    check(model, lambda f: wrap(compiled(f)), device, thrice, finish=after_switching_off)


@pytest.mark.parametrize("wrap", [checkpointed, reentrantly])
@pytest.mark.parametrize("inner", [thrice, without_grad_inside])
@pytest.mark.parametrize("name", ["observing channels", "histogram"])
def test_a_checkpoint_inside_a_compiled_function(device, name, inner, wrap):
    check(warmed_up(name, device), lambda f: compiled(wrap(f)), device, inner, finish=oldest_first)


@pytest.mark.parametrize("outer", [unchanged, checkpointed, reentrantly])
def test_a_graph_with_a_small_memory_budget(device, outer):
    with torch._functorch.config.patch(activation_memory_budget=0.2):
        check(warmed_up("observing", device), lambda f: outer(compiled(f)), device, thrice)


def test_a_graph_that_recomputes_everything(device):
    model = warmed_up("observing", device)
    with torch._functorch.config.patch(activation_memory_budget=0):
        check(model, lambda f: reentrantly(compiled(f, "inductor")), device, thrice)


@each_checkpoint
def test_a_recorded_graph_inside_a_checkpoint(device, wrap):
    model = warmed_up("observing", device)
    twin, x = copy.deepcopy(model), torch.randn(SHAPE, device=device)
    recorded = make_fx(model[1], decomposition_table={})(x)
    twin[1](x)
    actual = train(wrap(lambda x: recorded(x).sin()), model[1], device)
    assert_close(actual, train(lambda x: twin[1](x).sin(), twin[1], device))


@pytest.mark.cuda
def test_a_cuda_graph_of_inductors_inside_a_checkpoint_is_refused():
    run = checkpointed(torch.compile(warmed_up("observing", "cuda"), mode="reduce-overhead"))
    with pytest.raises(RuntimeError, match="a CUDA graph would replay its observer"):
        run(torch.randn(SHAPE, device="cuda", requires_grad=True))


@pytest.mark.cuda
@each_checkpoint
def test_nothing_waits_for_the_gpu(wrap):
    model = warmed_up("observing channels", "cuda")
    run, x = wrap(thrice(model)), torch.randn(SHAPE, device="cuda", requires_grad=True)
    run(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        (run(x) * run(4 * x)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("wrap", [by_own_hooks, by_function_without_context])
def test_a_checkpoint_that_hides_its_extent_is_right_or_refused(device, wrap):
    model = in_a_network("observing", device)
    twin, run = copy.deepcopy(model), wrap(model)
    subjects.assert_trains_like_its_twin(run, model, twin, device)
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="does not show which call it repeats"):
        (run(x) * run(4 * x)).sum().backward()


def test_a_recomputation_with_more_calls_is_refused():
    quantizer = FakeQuantize()

    def run(x):
        return quantizer(quantizer(x)) if torch.is_grad_enabled() else quantizer(x)

    with pytest.raises(RuntimeError, match="more often than it did in the forward pass"):
        reentrantly(run)(torch.randn(9, requires_grad=True)).sum().backward()


class QuantizesBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, of_input, of_gradient):
        ctx.quantizer = of_gradient
        return of_input(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.quantizer(grad), None, None


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("wrap", [unchanged, checkpointed, offloading])
def test_quantizers_of_gradients_observe(device, wrap, create_graph):
    of_input, in_function, in_hook = (FakeQuantize().to(device) for _ in range(3))
    x = torch.zeros(2, device=device, requires_grad=True)
    x.register_hook(in_hook)
    output = wrap(lambda x: QuantizesBothWays.apply(x, of_input, in_function).exp())(x)
    grad = torch.tensor([0.0, 255 * 3], device=device)
    torch.autograd.grad(output, x, grad, create_graph=create_graph)
    assert [in_function.scale.item(), in_hook.scale.item()] == pytest.approx([3, 3])


@pytest.mark.parametrize("runs_backward", [False, True])
@each_checkpoint
def test_the_copies_are_freed_with_the_graph(wrap, runs_backward, monkeypatch):
    copies, resolve_state = [], recomputation.CallContext.resolve_state

    def watched(*arguments):
        state = resolve_state(*arguments)
        copies.extend(map(weakref.ref, state))
        return state

    monkeypatch.setattr(recomputation.CallContext, "resolve_state", watched)
    model, x = in_a_network("observing", "cpu"), torch.randn(SHAPE, requires_grad=True)
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        model(x).sum().backward()
        assert not copies
        loss = wrap(model)(x).sum()
        assert copies and all(alive() is not None for alive in copies)
        if runs_backward:
            loss.backward()
        del loss
        assert all(alive() is None for alive in copies)
