"""Checks that a quantizer's cached switch stays right when its buffers are replaced or written.

`torch.func.functional_call`, for one, puts the caller's tensors in place of the buffers.
"""

import copy
import functools
import io

import pytest
import torch
from helpers import native_calls
from quant_helpers import assert_equal
from torch.ao import quantization as ao
from torch.func import functional_call

from torch_ops.nn import FakeQuantize, LearnableFakeQuantize

pytestmark = pytest.mark.usefixtures("fresh_compiler")

LEARNABLE = {
    "tensor": LearnableFakeQuantize,
    "channels": lambda: LearnableFakeQuantize(ao.PerChannelMinMaxObserver),
    "histogram": lambda: LearnableFakeQuantize(ao.HistogramObserver, bins=16),
}


def cloned_state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def batch(device):
    return torch.rand(4, 16, device=device) / 10


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", LEARNABLE)
def test_a_functional_call_leaves_the_module_to_calibrate(device, kind):
    module, fresh, x = LEARNABLE[kind]().to(device), LEARNABLE[kind]().to(device), batch(device)
    functional_call(module, cloned_state(module), x * 100)
    assert_equal(module(x), fresh(x))
    assert_equal(module.state_dict(), fresh.state_dict())
    assert (module(x) - x).abs().max() < 0.02


@pytest.mark.parametrize("kind", LEARNABLE)
def test_a_calibrated_module_calibrates_the_state_that_it_is_given(device, kind):
    module, fresh, x = LEARNABLE[kind]().to(device), LEARNABLE[kind]().to(device), batch(device)
    state = cloned_state(module)
    module(x * 100)
    own = cloned_state(module)
    for size in (1, 3):
        assert_equal(functional_call(module, state, x * size), fresh(x * size))
    assert_equal([state, module.state_dict()], [fresh.state_dict(), own])


def test_compiled_calls_with_either_state(device):
    module, x = LearnableFakeQuantize().to(device), batch(device)
    expected, states = copy.deepcopy(module)(x), [cloned_state(module) for _ in range(2)]
    run, run_with = compiled(module), compiled(lambda state, x: functional_call(module, state, x))
    run_with(states[0], x * 100)
    assert_equal([run(x), run(x), run_with(states[1], x)], [expected] * 3)
    assert_equal([run(x), module(x)], [expected] * 2)


def test_an_export_after_a_functional_call_still_calibrates():
    module, x = LearnableFakeQuantize(), batch("cpu")
    functional_call(module, cloned_state(module), x * 100)
    program = torch.export.export(module, (x,))
    assert_equal(program.module()(x), LearnableFakeQuantize()(x))


def write_in_place(module, state):
    for name, tensor in module.state_dict().items():
        tensor.copy_(state[name])


def assign(module, state):
    module.needs_initializing = state["needs_initializing"]
    module.activation_post_process.reset_min_max_vals()


@pytest.mark.parametrize("reset", [write_in_place, assign, torch.nn.Module.load_state_dict])
def test_a_module_that_is_reset_calibrates_again(device, reset):
    module, x = LearnableFakeQuantize().to(device), batch(device)
    fresh = copy.deepcopy(module)
    module(x * 100)
    reset(module, cloned_state(fresh))
    assert_equal(module(x), fresh(x))


@pytest.mark.parametrize("move", [copy.deepcopy, pickled, lambda m: m.to("cpu", torch.float32)])
def test_a_calibrated_module_stops_observing(device, move):
    module, x = LearnableFakeQuantize().to(device), batch(device)
    module(x)
    module = move(module)
    x = x.to(module.scale.device)
    module(x)
    assert "observe" not in str(native_calls(lambda: module(x)))


def test_calibrated_states_under_transforms(device):
    modules, x = [LearnableFakeQuantize().to(device) for _ in range(2)], batch(device)
    expected = [module(x * size) for size, module in enumerate(modules, 1)]
    outputs = torch.func.vmap(functools.partial(functional_call, modules[0]))(
        torch.func.stack_module_state(modules), torch.stack([x, x * 2])
    )
    assert_equal(outputs, torch.stack(expected))
    buffers = {name: tensor.clone() for name, tensor in modules[0].named_buffers()}
    grad = torch.func.grad(lambda x: functional_call(modules[0], buffers, x).sum())(x)
    assert_equal(grad, torch.func.grad(lambda x: modules[0](x).sum())(x))


def test_two_passes_with_one_given_state_have_gradients(device):
    module, x = LearnableFakeQuantize().to(device), batch(device)
    module(x)
    state = cloned_state(module)
    scale = state["scale"].requires_grad_()
    loss = (functional_call(module, state, x) * functional_call(module, state, x * 2)).sum()
    expected = torch.autograd.grad((module(x) * module(x * 2)).sum(), module.scale)
    assert_equal(torch.autograd.grad(loss, scale), expected)


def histogram(device):
    return FakeQuantize(ao.HistogramObserver, bins=16).to(device)


def test_a_frozen_state_does_not_freeze_the_module(device):
    module, x = histogram(device), batch(device)
    functional_call(module, cloned_state(histogram(device).apply(ao.disable_observer)), x)
    assert_equal(torch.compile(module, backend="aot_eager")(x), histogram(device)(x))


def test_a_frozen_module_observes_into_a_state_that_is_not(device):
    module, x = histogram(device).apply(ao.disable_observer), batch(device)
    run = torch.compile(lambda x: module(x), backend="aot_eager")
    state = cloned_state(histogram(device))
    outer = torch.nn.Module()
    outer.quantizer, outer.forward = module, run
    state = {f"quantizer.{name}": tensor for name, tensor in state.items()}
    assert_equal(functional_call(outer, state, x), histogram(device)(x))
    assert_equal(compiled(module)(x), torch.zeros_like(x))


def test_a_compiled_module_stops_observing_when_its_buffer_is_cleared(device):
    module, x = histogram(device), batch(device)
    run = torch.compile(module, backend="aot_eager")
    expected = run(x)
    module.observer_enabled.zero_()
    run(x * 100)
    assert_equal(run(x), expected)
