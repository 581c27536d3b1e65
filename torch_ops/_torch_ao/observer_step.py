"""Picks what serves an observer's step, and registers it as an op."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._core import compat, native, routing, workspace
from torch_ops._core.buffers import mark_written
from torch_ops._core.registration import define_private_op
from torch_ops._core.routing import Route
from torch_ops._core.sharding import unsharded
from torch_ops._ops.quant.static import checks, observer_reference
from torch_ops._ops.quant.static.options import Observation
from torch_ops._torch_ao import recomputation

_observe_by_primitives = routing.unwatched(observer_reference.observe)


def _advance(input: Tensor, step: Observation) -> None:
    if (
        step.min_val.dtype is step.scale.dtype is step.eps.dtype is torch.float32
        and step.zero_point.dtype in (torch.int32, torch.float32)
        and routing.runs_eagerly(input, step.min_val, step.scale)
    ):
        scratch = workspace.for_reduction(input, step.scale.numel())
        workspace.run(native.observe_into, input, scratch, input, *step)
        mark_written(step.state)
    else:
        checks.check_observation(input, step)
        _observe_by_primitives(input, step)


def _advance_in_graph(input: Tensor, *rest: Any) -> None:
    """Only as it runs can a compiled graph tell that it is being recomputed."""
    step, records_grad = Observation(*rest[:-1]), rest[-1]
    if not recomputation.graph_repeats(step.observing, records_grad):
        _advance(input, step)


_registered = define_private_op(
    "_observe(Tensor input, Tensor observing, Tensor deriving, Tensor eps, Tensor(a!) min_val, "
    "Tensor(b!) max_val, Tensor(c!) scale, Tensor(d!) zero_point, int? axis, "
    "float? averaging_constant, int rule, int quant_min, int quant_max, int symmetric_zero_point, "
    "bool records_grad) -> ()",
    _advance_in_graph,
    lambda *_: None,
)


def _sparing_saved_state(input: Tensor, step: Observation) -> Observation:
    """A frozen observer writes back what it read, which autograd must not take for a change.

    Reading the switch waits for the GPU, so that is left until something has saved the state.
    """
    if torch.compiler.is_compiling() or max(map(compat.count_owners, step.state)) == 1:
        return step
    if routing.is_replayed(input) or routing.unwatched(bool)(step.observing):
        return step
    return Observation._make((*step[:3], *(tensor.data for tensor in step.state), *step[7:]))


def _observe_shards(input: Any, step: Observation) -> None:
    """Processes exchange their extremes alone, and so all arrive at the same state."""
    others = [dim for dim in range(input.ndim) if dim != step.axis]
    x = input.detach()
    ends = [end.full_tensor() for end in ((x.amin(others), x.amax(others)) if others else (x, x))]
    local = Observation._make(map(unsharded, step))
    observe(torch.stack(ends), local._replace(axis=None if step.axis is None else 1))


def observe(input: Tensor, step: Observation) -> None:
    """Updates the step's state from an input that is not empty."""
    if routing.runs_eagerly(input, step.min_val, step.scale):
        _advance(input, _sparing_saved_state(input, step))
        return
    checks.check_observation(input, step)
    route = routing.route(input, step.min_val, step.scale)
    if route is Route.SHARDED:
        _observe_shards(input, step)
    elif route is Route.REGISTERED:
        _registered(input.detach(), *_sparing_saved_state(input, step), torch.is_grad_enabled())
    elif not routing.is_transformed():
        _advance(input, _sparing_saved_state(input, step))
    elif step.observing or step.deriving:  # torch.func refuses the write, so only if it is needed
        observer_reference.observe(input, step)
