"""Keeps a quantizer's gradients right where its forward pass is recomputed.

Activation checkpointing runs that pass again inside the backward pass, and torch.compile may copy
any of its ops there. By then the observer may have seen other batches. So a call inside a
checkpoint leaves a copy of its scale, zero point and switch with that checkpoint, and the
recomputation takes those copies in the same order and observes nothing. The copies stay on the
device, and are freed with the autograd graph.

A quantizer is known here by the memory of its `observer_enabled` buffer, since a compiled graph
has tensors and no modules.
"""

import dataclasses
import itertools
import weakref
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.module_tracker import ModuleTracker

from torch_ops._core import checks, compat, routing
from torch_ops._core.native import LIBRARY
from torch_ops._core.registration import define_private_op
from torch_ops._core.sharding import unsharded

# The scale, the zero point, and whether fake quantization is enabled.
State = tuple[Tensor, Tensor, Tensor]

_TRACKER = ModuleTracker()
_SITES = itertools.count(1)
# The names under which a checkpoint holds its calls, and a recomputation those still to come.
_CALLS, _REMAINING = "_torch_ops_calls", "_torch_ops_remaining"


class _Call(NamedTuple):
    key: int
    site: int  # the number of its node in a compiled graph
    state: State
    memory: object  # while this is held, no other quantizer can get the same key


@dataclasses.dataclass
class _LatestCall:
    """All that can be kept for a checkpoint that does not show where it begins and ends."""

    state: State
    follows_another: bool  # one that had not been recomputed yet
    is_recomputed: bool = False


_latest_calls: weakref.WeakKeyDictionary[object, _LatestCall] = weakref.WeakKeyDictionary()


def _refuse(problem: str) -> NoReturn:
    raise RuntimeError(f"torch_ops: a fake quantizer cannot be recomputed exactly: {problem}")


class Place:
    """Where one call of a quantizer stands among the checkpoints around it."""

    def __init__(self, observing: Tensor, records_grad: bool, site: int = 0) -> None:
        observing = unsharded(observing)
        is_plain = type(observing) is Tensor
        self.key = observing.data_ptr() if is_plain else id(observing)
        self.memory: object = observing.untyped_storage() if is_plain else observing
        self.site = site
        self.recorders: list[compat.Scope] = []  # the forward passes that the call is part of
        self.source: compat.Scope | None = None  # the recomputation that it is part of
        self.is_in_cuda_graph = False
        self._read_stack(records_grad)

        has_unknown_hooks, owner = compat.owner_of_saved_tensor_hooks()
        if owner is not None and all(scope.owner is not owner for scope in self.recorders):
            self.recorders.append(compat.Scope("checkpoint", owner))
        # Another library's checkpoint may be made of saved-tensor hooks, or of a Function whose
        # forward pass takes no context. Unlike a gradient hook, it recomputes with gradients.
        self.latest = None
        if self.source is None and records_grad and _TRACKER.is_bw:
            self.latest = _latest_calls.get(self.memory)
        is_in_function = not (compat.is_forward_grad_enabled() or torch.is_inference_mode_enabled())
        is_hidden = has_unknown_hooks or (is_in_function and not self.recorders)
        self.keeps_latest = is_hidden and not _TRACKER.is_bw
        self.repeats = self.source is not None or self.latest is not None

    def _read_stack(self, records_grad: bool) -> None:
        is_outside_this_backward = False
        for scope in compat.scopes():
            if scope.kind == "cuda graph":
                self.is_in_cuda_graph = True
            elif scope.kind == "engine":
                is_outside_this_backward = True
            elif scope.rerun is None:
                self.recorders.append(scope)
            elif is_outside_this_backward and isinstance(scope.owner, torch.autograd.graph.Node):
                return  # a gradient hook, in the backward pass that follows a recomputation
            elif self._is_repeated_by(scope, records_grad):
                self.source = scope
                return

    def _is_repeated_by(self, scope: compat.Scope, records_grad: bool) -> bool:
        """A Function's backward pass may also quantize gradients, with a quantizer of their own."""
        if scope.kind == "checkpoint" or (scope.kind == "compiled" and records_grad):
            return True
        calls = vars(scope.owner).get(_CALLS, ())
        return any(call.key == self.key for call in calls)

    def _take_by_site(self, source: compat.Scope, current: State) -> State:
        """A compiled backward graph has an order of its own."""
        found = [call for call in vars(source.owner).get(_CALLS, ()) if call.site == self.site]
        if not found:  # `torch.cond` traces its branches anew, but no observer can run in those
            return current
        found = [call for call in found if len(found) == 1 or call.key == self.key]
        if len(found) != 1:
            _refuse("a graph repeats its nested regions. Raise activation_memory_budget above 0")
        state: State = found[0].state
        return state

    def _take_in_order(self, source: compat.Scope) -> State:
        calls: list[_Call] = vars(source.owner).get(_CALLS, [])
        if _REMAINING not in source.rerun:
            source.rerun[_REMAINING] = list(calls)
        remaining: list[_Call] = source.rerun[_REMAINING]
        for index, call in enumerate(remaining):
            if call.key == self.key:
                return remaining.pop(index).state
        # Buffers that have been moved or made anew have another key, so then the order decides.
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
    def settle(self, *current: Tensor) -> State:
        """The state that this call quantizes with. It must be asked once, after any observing."""
        state: Any = current
        if self.source is not None and self.source.kind == "compiled":
            state = self._take_by_site(self.source, state)
        elif self.source is not None:
            state = self._take_in_order(self.source)
        elif self.latest is not None:
            state = self._take_latest(self.latest)
        elif self.recorders or self.keeps_latest:
            state = tuple([tensor.detach().clone() for tensor in current])
        call = _Call(self.key, self.site, state, self.memory)
        for scope in self.recorders:
            vars(scope.owner).setdefault(_CALLS, []).append(call)
        if self.keeps_latest and not self.repeats:
            before = _latest_calls.get(self.memory)
            follows_another = before is not None and not before.is_recomputed
            _latest_calls[self.memory] = _LatestCall(state, follows_another)
        return call.state


def _is_ordinary() -> bool:
    """Whether no checkpoint can be around this call. Most calls ask nothing more."""
    return compat.is_forward_grad_enabled() and not (
        compat.has_saved_tensor_hooks() or _TRACKER.is_bw
    )


def locate(module: Any, input: Tensor) -> Place | None:
    """None outside checkpoints, and in a graph, whose ops find their place as they run."""
    if is_compiling() or _is_ordinary() or routing.is_exporting() or routing.is_dry_run(input):
        return None
    if compat.is_functorch_active():  # no observer can move state that torch.func has wrapped
        buffers = module.observer_enabled, module.scale
        if any(t is not None and torch.func.debug_unwrap(t) is not t for t in buffers):
            return None
    place = Place(module.observer_enabled, torch.is_grad_enabled())
    return place if place.repeats or place.recorders or place.keeps_latest else None


def graph_repeats(observing: Tensor, records_grad: bool) -> bool:
    """Whether the observer's step that a graph is about to take repeats an earlier one."""
    if _is_ordinary():
        return False
    place = Place(observing, records_grad)
    is_checkpointed = any(scope.kind == "checkpoint" for scope in place.recorders)
    if place.is_in_cuda_graph and (place.repeats or is_checkpointed):
        _refuse(
            "a CUDA graph would replay its observer. Put the checkpoint inside the compiled "
            "function and keep activation_memory_budget above 0, or compile without CUDA graphs"
        )
    return place.repeats


def _copy_state(
    observing: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, grad: bool, site: int
) -> State:
    named = {"observing": observing, "scale": scale, "zero_point": zero_point, "enabled": enabled}
    checks.check_tensor("_copy_state", "observing", observing)
    checks.check_strided("_copy_state", **named)
    checks.check_allocated("_copy_state", **named)
    if not _is_ordinary():
        place = Place(observing, grad, site)
        if not place.is_in_cuda_graph:  # which lets no tensor outlive its step
            scale, zero_point, enabled = place.settle(scale, zero_point, enabled)
    # The graph may reuse the memory of its results, so they are not the ones that are kept.
    return scale.clone(), zero_point.clone(), enabled.clone()


_STATE = "Tensor observing, Tensor scale, Tensor zero_point, Tensor enabled, bool records_grad"
_registered = define_private_op(
    f"_copy_state({_STATE}, int site) -> (Tensor, Tensor, Tensor)",
    _copy_state,
    lambda _, *rest: tuple(map(torch.empty_like, rest[:3])),
)


def _pin(*arguments: Any) -> State:
    graph = compat.graph_being_recorded()
    site = 0 if graph is None else next(_SITES)
    copies: State = _registered(*arguments, site)
    if graph is not None:
        # As a policy of selective checkpointing would, but whatever the caller's says.
        for node in reversed(graph.nodes):
            if node.target is torch.ops.torch_ops._copy_state.default:
                for saved in (node, *node.users):
                    saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                break
    return copies


# It decomposes, so that its Python runs while the graph for the partitioner is recorded.
LIBRARY.define(f"_pin({_STATE}) -> (Tensor, Tensor, Tensor)", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl("_pin", _pin, "CompositeImplicitAutograd")


def pinned(module: Any, place: Place | None, scale: Tensor, zero_point: Tensor) -> State:
    """The state to quantize with, which a recomputation of this call will be given too.

    A graph always gets copies, since it may run inside a checkpoint later, and since its backward
    pass would otherwise read the buffers themselves. A plain clone is optimized away.
    """
    state = scale, zero_point, module.fake_quant_enabled
    if place is not None:
        return place.settle(*state)
    if not is_compiling() and compat.graph_being_recorded() is None:
        return state
    if (
        routing.is_exporting()
        or routing.is_transformed()
        or any(map(routing.is_sharded, state[:2]))
    ):
        return state
    observing, enabled = unsharded(module.observer_enabled), unsharded(state[2])
    copies: State = torch.ops.torch_ops._pin(
        observing, scale.detach(), zero_point.detach(), enabled, torch.is_grad_enabled()
    )
    return copies
