"""Keeps a quantizer's gradients right where its forward pass is recomputed.

Activation checkpointing runs that pass again inside the backward pass, and torch.compile may copy
any of its ops there. By then the observer's state has moved, and must not move again.
"""

import traceback
import warnings
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.module_tracker import ModuleTracker

from torch_ops._core import compat, routing
from torch_ops._core.native import LIBRARY
from torch_ops._core.registration import define_copy

_TRACKER = ModuleTracker()
# For the storage of each scale, its calls from the first with gradients until a recomputation.
_passes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def _is_inside_a_checkpoint() -> bool:
    """Whether torch's checkpoint called this, with no backward pass begun in between."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    ends = ("torch.utils.checkpoint", "torch.autograd")
    return next((name for name in callers if name in ends), None) == ends[0]


def count_pass(scale: Tensor, records_grad: bool) -> None:
    key = scale.untyped_storage()
    if records_grad or key in _passes:
        _passes[key] = _passes.get(key, 0) + 1


def repeats(scale: Tensor, observing: Tensor, records_grad: bool) -> bool:
    """Whether this call recomputes an earlier one. An observer asks once for each call."""
    if is_compiling() or routing.is_transformed():
        return False
    if not _TRACKER.is_bw:
        count_pass(scale, records_grad)
        return False
    # A hook that quantizes gradients runs in the backward pass too, but records none.
    if not (records_grad or _is_inside_a_checkpoint()):
        return False
    if _passes.pop(scale.untyped_storage(), 0) > 1 and routing.unwatched(bool)(observing):
        warnings.warn(
            "torch_ops: a fake quantizer observed several batches before one was recomputed for "
            "its backward pass, which now uses the latest scale. For exact gradients, give each "
            "call its own quantizer, run each backward pass before the next forward pass, or "
            "call disable_observer.",
            stacklevel=2,
        )
    return True


_copy = define_copy("_copy")


def _pin(input: Tensor) -> Tensor:
    copy: Tensor = _copy(input)
    if (graph := compat.graph_being_recorded()) is not None:
        # As a policy of selective checkpointing would, but whatever the caller's says.
        for node in reversed(graph.nodes):
            if node.target is torch.ops.torch_ops._copy.default:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                break
    return copy


# It decomposes, so that its Python runs while the graph for the partitioner is recorded.
LIBRARY.define("_pin(Tensor input) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl("_pin", _pin, "CompositeImplicitAutograd")


def pinned(*state: Tensor) -> Sequence[Tensor]:
    """Under torch.compile, copies that the backward graph must take as the forward one saw them.

    It would otherwise read the buffers themselves. A plain clone is optimized away.
    """
    if not (is_compiling() and torch.is_grad_enabled()) or routing.is_exporting():
        return state
    if routing.is_transformed() or any(map(routing.is_sharded, state)):
        return state
    return [torch.ops.torch_ops._pin(tensor.detach()) for tensor in state]
