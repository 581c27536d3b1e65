"""Keeps a quantizer's gradients correct when its forward pass is recomputed.

Activation checkpointing runs the forward pass again inside the backward pass, and torch.compile may
copy any forward op into the backward graph. By then the observer may have seen other batches, and
the scale may have changed. So a call inside a checkpoint leaves a copy of its `State` with that
checkpoint. The recomputation takes those copies in the same order, and observes nothing. The copies
stay on the device, and are freed with the autograd graph.

A quantizer's forward pass uses this module in two steps:

1. `locate` finds the checkpoints around the call. If it reports a repeat, the caller must not run
   its observer.
2. `pinned` returns the state to quantize with, and records it for a later recomputation.

In a compiled graph the ops `_observe` and `_copy_state` take these steps each time that it runs. A
graph has tensors and no modules, so a quantizer is identified by the address of its
`observer_enabled` buffer.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.module_tracker import ModuleTracker

from torch_ops._core import checks, compat, routing
from torch_ops._core.native import LIBRARY
from torch_ops._core.registration import define_private_op
from torch_ops._core.sharding import unsharded

if TYPE_CHECKING:
    from torch.ao.quantization import FakeQuantizeBase

_TRACKER = ModuleTracker()  # its `is_bw` is torch's public way to detect a backward pass
_SITES = itertools.count(1)
# The attribute in which a checkpoint lists the quantizer calls of its forward pass.
_CALLS = "_torch_ops_calls"
# The key under which one recomputation lists the calls that it has yet to repeat.
_REMAINING = "_torch_ops_remaining"


class State(NamedTuple):
    """Everything that can change between a quantizer's call and the recomputation of that call."""

    scale: Tensor
    zero_point: Tensor
    enabled: Tensor  # the `fake_quant_enabled` switch


class _Call(NamedTuple):
    """One call of a quantizer, as a checkpoint records it."""

    key: int  # identifies the quantizer
    site: int  # identifies the call's node in a compiled graph, and is 0 for an eager call
    state: State
    memory: object  # keeps the address in `key` from being reused by another quantizer


@dataclasses.dataclass
class _LatestCall:
    """A quantizer's most recent call inside a hidden checkpoint.

    A checkpoint is hidden if neither the call stack nor the saved-tensor hooks lead to an object
    that represents it. There is then nowhere to list its calls, so only the latest one is kept.
    """

    state: State
    follows_another: bool  # whether it replaced a call that had not been recomputed yet
    is_recomputed: bool = False


_latest_calls: weakref.WeakKeyDictionary[object, _LatestCall] = weakref.WeakKeyDictionary()


def _refuse(problem: str) -> NoReturn:
    raise RuntimeError(f"torch_ops: a fake quantizer cannot be recomputed exactly: {problem}")


class CallContext:
    """Describes the checkpoints around one call of a quantizer.

    Attributes:
        recorders: The forward passes that contain the call, and may be recomputed later.
        source: The recomputation that contains the call, if there is one.
        latest: The call that this one repeats, if a hidden checkpoint is being recomputed.
        keeps_latest: Whether the call may be in the forward pass of a hidden checkpoint.
        repeats: Whether the call repeats an earlier one, so that it must not observe.
    """

    def __init__(self, observing: Tensor, records_grad: bool, site: int = 0) -> None:
        observing = unsharded(observing)
        is_plain = type(observing) is Tensor
        self.key = observing.data_ptr() if is_plain else id(observing)
        self.memory: object = observing.untyped_storage() if is_plain else observing
        self.site = site
        self.recorders: list[compat.Scope] = []
        self.source: compat.Scope | None = None
        self.is_in_cuda_graph = False
        self._read_stack(records_grad)

        has_unknown_hooks, owner = compat.owner_of_saved_tensor_hooks()
        if owner is not None and all(scope.owner is not owner for scope in self.recorders):
            self.recorders.append(compat.Scope("checkpoint", owner))
        # Another library's checkpoint is hidden if it is built from saved-tensor hooks, or from a
        # Function whose `forward` takes no `ctx`. Its recomputation runs with gradients enabled,
        # which tells it apart from a gradient hook.
        self.latest = None
        if self.source is None and records_grad and _TRACKER.is_bw:
            self.latest = _latest_calls.get(self.memory)
        is_in_function = not (compat.is_forward_grad_enabled() or torch.is_inference_mode_enabled())
        is_hidden = has_unknown_hooks or (is_in_function and not self.recorders)
        self.keeps_latest = is_hidden and not _TRACKER.is_bw
        self.repeats = self.source is not None or self.latest is not None

    def _read_stack(self, records_grad: bool) -> None:
        """Walks outwards through the call stack, until it reaches a recomputation or the end."""
        is_outside_this_backward = False
        for scope in compat.scopes():
            if scope.kind == "cuda graph":
                self.is_in_cuda_graph = True
            elif scope.kind == "engine":
                is_outside_this_backward = True
            elif scope.rerun is None:
                self.recorders.append(scope)
            elif is_outside_this_backward and isinstance(scope.owner, torch.autograd.graph.Node):
                # A reentrant checkpoint has finished recomputing and has started a backward pass of
                # its own. This call comes from a gradient hook in that pass, and repeats nothing.
                return
            elif self._is_repeated_by(scope, records_grad):
                self.source = scope
                return

    def _is_repeated_by(self, scope: compat.Scope, records_grad: bool) -> bool:
        """Returns whether this call is a recomputation by `scope`, which is in its backward pass.

        An arbitrary Function may quantize gradients in its backward pass. So its call counts as a
        recomputation only if its forward pass called the same quantizer.
        """
        if scope.kind == "checkpoint" or (scope.kind == "compiled" and records_grad):
            return True
        calls = vars(scope.owner).get(_CALLS, ())
        return any(call.key == self.key for call in calls)

    def _take_by_site(self, source: compat.Scope, current: State) -> State:
        """Finds the original call by its node, since a compiled backward graph reorders calls."""
        found = [call for call in vars(source.owner).get(_CALLS, ()) if call.site == self.site]
        if not found:
            # `torch.cond` traces its branches again for the backward pass, which gives new sites.
            # No observer can run inside a branch, so the current state is the right one.
            return current
        found = [call for call in found if len(found) == 1 or call.key == self.key]
        if len(found) != 1:
            _refuse(
                "the compiled graph recomputes a nested region that it calls several times. "
                "Raise activation_memory_budget above 0"
            )
        state: State = found[0].state
        return state

    def _take_in_order(self, source: compat.Scope) -> State:
        """Takes the state of this quantizer's first call that has not been repeated yet."""
        calls: list[_Call] = vars(source.owner).get(_CALLS, [])
        if _REMAINING not in source.rerun:
            source.rerun[_REMAINING] = list(calls)
        remaining: list[_Call] = source.rerun[_REMAINING]
        for index, call in enumerate(remaining):
            if call.key == self.key:
                return remaining.pop(index).state
        # If the checkpoint has never seen this key, the quantizer's buffers were moved or replaced
        # after the forward pass. The next call in order is then taken to be the original.
        if not remaining or any(call.key == self.key for call in calls):
            _refuse(
                "the checkpointed function calls it more often than it did in the forward pass. "
                "Make the function do the same in both passes, and in the thread that calls it"
            )
        return remaining.pop(0).state

    def _take_latest(self, latest: _LatestCall) -> State:
        latest.is_recomputed = True
        if latest.follows_another:
            _refuse(
                "it was called several times, and this kind of checkpoint does not show which call "
                "it repeats. Use torch.utils.checkpoint, or give each call its own quantizer"
            )
        return latest.state

    @routing.unwatched
    def resolve_state(self, current: State) -> State:
        """Returns the state to quantize with, and records it with the checkpoints around the call.

        Call this exactly once for each call of the quantizer, after the observer has run.
        """
        state = current
        if self.source is not None and self.source.kind == "compiled":
            state = self._take_by_site(self.source, state)
        elif self.source is not None:
            state = self._take_in_order(self.source)
        elif self.latest is not None:
            state = self._take_latest(self.latest)
        elif self.recorders or self.keeps_latest:
            state = State(*[tensor.detach().clone() for tensor in current])
        call = _Call(self.key, self.site, state, self.memory)
        for scope in self.recorders:
            vars(scope.owner).setdefault(_CALLS, []).append(call)
        if self.keeps_latest and not self.repeats:
            before = _latest_calls.get(self.memory)
            follows_another = before is not None and not before.is_recomputed
            _latest_calls[self.memory] = _LatestCall(state, follows_another)
        return state


def _is_outside_checkpoints() -> bool:
    """Returns True if a quick test rules out any checkpoint, which saves walking the stack."""
    return compat.is_forward_grad_enabled() and not (
        compat.has_saved_tensor_hooks() or _TRACKER.is_bw
    )


def locate(module: FakeQuantizeBase, input: Tensor) -> CallContext | None:
    """Returns the checkpoints around this call of `module`, or None if there are none.

    It also returns None while a graph is traced, because the graph's ops look for themselves.
    """
    if (
        is_compiling()
        or _is_outside_checkpoints()
        or routing.is_exporting()
        or routing.is_dry_run(input)
    ):
        return None
    if compat.is_functorch_active():  # no observer can change state that torch.func has wrapped
        buffers = module.observer_enabled, module.scale
        if any(isinstance(t, Tensor) and torch.func.debug_unwrap(t) is not t for t in buffers):
            return None
    context = CallContext(module.observer_enabled, torch.is_grad_enabled())
    return context if context.repeats or context.recorders or context.keeps_latest else None


def graph_repeats(observing: Tensor, records_grad: bool) -> bool:
    """Returns whether the observer update that a running graph has reached is a recomputation."""
    if _is_outside_checkpoints():
        return False
    context = CallContext(observing, records_grad)
    is_checkpointed = any(scope.kind == "checkpoint" for scope in context.recorders)
    if context.is_in_cuda_graph and (context.repeats or is_checkpointed):
        _refuse(
            "a CUDA graph would replay its observer. Put the checkpoint inside the compiled "
            "function and keep activation_memory_budget above 0, or compile without CUDA graphs"
        )
    return context.repeats


def _copy_state(
    observing: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, grad: bool, site: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Implements the op that does the work of `pinned` while a compiled graph runs."""
    named = {"observing": observing, "scale": scale, "zero_point": zero_point, "enabled": enabled}
    checks.check_tensor("_copy_state", "observing", observing)
    checks.check_strided("_copy_state", **named)
    checks.check_allocated("_copy_state", **named)
    if not _is_outside_checkpoints():
        context = CallContext(observing, grad, site)
        if not context.is_in_cuda_graph:  # a CUDA graph's tensors do not outlive its step
            scale, zero_point, enabled = context.resolve_state(State(scale, zero_point, enabled))
    # The graph may overwrite an op's results, so it must not get the tensors that were recorded.
    return scale.clone(), zero_point.clone(), enabled.clone()


_STATE = "Tensor observing, Tensor scale, Tensor zero_point, Tensor enabled, bool records_grad"
_registered_copy = define_private_op(
    f"_copy_state({_STATE}, int site) -> (Tensor, Tensor, Tensor)",
    _copy_state,
    lambda _, *rest: tuple(map(torch.empty_like, rest[:3])),
)


def _pin(*arguments: Tensor | bool) -> tuple[Tensor, Tensor, Tensor]:
    """Calls `_copy_state` with a new site, and tells the partitioner to save its results."""
    graph = compat.graph_being_recorded()
    site = 0 if graph is None else next(_SITES)
    copies: tuple[Tensor, Tensor, Tensor] = _registered_copy(*arguments, site)
    if graph is not None:
        # Selective checkpointing marks nodes in the same way. This overrides the user's policy.
        for node in reversed(graph.nodes):
            if node.target is torch.ops.torch_ops._copy_state.default:
                for saved in (node, *node.users):
                    saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                break
    return copies


# `_pin` is a composite op, so its Python runs while AOTAutograd records the graph to partition.
LIBRARY.define(f"_pin({_STATE}) -> (Tensor, Tensor, Tensor)", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl("_pin", _pin, "CompositeImplicitAutograd")


def pinned(
    module: FakeQuantizeBase, context: CallContext | None, scale: Tensor, zero_point: Tensor
) -> State:
    """Returns the state to quantize with. A recomputation of this call gets the same values.

    `context` is the result of `locate`. A compiled graph always works on copies, for two reasons:
    it may later run inside a checkpoint, and its backward pass would otherwise read the buffers
    after they have changed. The copies come from an op of ours, because Inductor removes a `clone`.
    """
    state = State(scale, zero_point, module.fake_quant_enabled)
    if context is not None:
        return context.resolve_state(state)
    if not is_compiling() and compat.graph_being_recorded() is None:
        return state
    if (
        routing.is_exporting()
        or routing.is_transformed()
        or routing.is_sharded(scale)
        or routing.is_sharded(zero_point)
    ):
        return state
    observing, enabled = unsharded(module.observer_enabled), unsharded(state.enabled)
    copies = torch.ops.torch_ops._pin(
        observing, scale.detach(), zero_point.detach(), enabled, torch.is_grad_enabled()
    )
    return State(*copies)
