"""Runs one update of an observer: on the kernel, as a registered op or in torch primitives."""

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


def _update(input: Tensor, step: Observation) -> None:
    """Runs the kernel, or the reference if the kernel cannot take these tensors."""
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


def _update_in_graph(input: Tensor, *rest: Any) -> None:
    """Implements the registered op, which does nothing when its graph is being recomputed.

    That is decided here, because a graph cannot know it until it runs.
    """
    step, records_grad = Observation(*rest[:-1]), rest[-1]
    if not recomputation.graph_repeats(step.observing, records_grad):
        _update(input, step)


_registered = define_private_op(
    "_observe(Tensor input, Tensor observing, Tensor deriving, Tensor eps, Tensor(a!) min_val, "
    "Tensor(b!) max_val, Tensor(c!) scale, Tensor(d!) zero_point, int? axis, "
    "float? averaging_constant, int rule, int quant_min, int quant_max, int symmetric_zero_point, "
    "bool records_grad) -> ()",
    _update_in_graph,
    lambda *_: None,
)


def _hide_writes_if_frozen(input: Tensor, step: Observation) -> Observation:
    """Returns the step, with its state replaced by `.data` aliases if the observer is frozen.

    A frozen observer writes back the values that it read. If autograd has saved one of those
    tensors, it would take the write for a change and refuse the backward pass. Reading the switch
    waits for the GPU, so it is read only if one of the tensors has a second owner.
    """
    if torch.compiler.is_compiling() or max(map(compat.count_owners, step.state)) == 1:
        return step
    if routing.is_replayed(input) or routing.unwatched(bool)(step.observing):
        return step
    min_val, max_val, scale, zero_point = (tensor.data for tensor in step.state)
    return step._replace(min_val=min_val, max_val=max_val, scale=scale, zero_point=zero_point)


def _observe_shards(input: Any, step: Observation) -> None:
    """Observes a DTensor. The processes exchange only minima and maxima, and get the same state."""
    others = [dim for dim in range(input.ndim) if dim != step.axis]
    x = input.detach()
    ends = [end.full_tensor() for end in ((x.amin(others), x.amax(others)) if others else (x, x))]
    local = Observation._make(map(unsharded, step))
    observe(torch.stack(ends), local._replace(axis=None if step.axis is None else 1))


def observe(input: Tensor, step: Observation) -> None:
    """Updates the step's range and qparams in place. The input must not be empty."""
    if routing.runs_eagerly(input, step.min_val, step.scale):
        _update(input, _hide_writes_if_frozen(input, step))
        return
    checks.check_observation(input, step)
    route = routing.route(input, step.min_val, step.scale)
    if route is Route.SHARDED:
        _observe_shards(input, step)
    elif route is Route.REGISTERED:
        _registered(input.detach(), *_hide_writes_if_frozen(input, step), torch.is_grad_enabled())
    elif not routing.is_transformed():
        _update(input, _hide_writes_if_frozen(input, step))
    elif step.observing or step.deriving:
        # Torch.func refuses any write to a captured buffer, so a frozen observer attempts none.
        observer_reference.observe(input, step)
