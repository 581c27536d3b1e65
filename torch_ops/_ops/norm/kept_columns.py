"""Frees the unused part of the `kept` tensor of a norm that saves its output.

The forward kernel copies some columns into `kept`, and writes the index that each has there into
`slots`. Their number depends on the values of the weights, so `kept` is allocated with room for
every column. The gradients are the same whether or not the unused part is ever freed.

csrc/eager/kept_columns.h does the same for the calls that the eager layer serves.
"""

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import compat, routing

# The host does not wait for this many of the latest calls on a stream, so that the GPU still has
# work in its queue. The `kept` of each of these calls still has its full size.
CALLS_IN_FLIGHT = 3


class _Untrimmed(NamedTuple):
    kept: "weakref.ref[Tensor]"  # is freed with the autograd graph
    slots_on_host: Tensor
    copied: torch.cuda.Event
    stream: torch.cuda.Stream


# The calls whose `kept` has not been shrunk yet, by the id of that tensor, oldest first.
_untrimmed: dict[int, _Untrimmed] = {}
_lock = threading.Lock()


def _used_part(kept: Tensor, slots: Tensor) -> Tensor:
    """Returns the columns in use, and at least one, because the kernels take no empty tensor."""
    count = int(slots.max()) + 1
    if count == 0:
        return kept.new_empty(len(kept), 1)
    return kept[:, :count].contiguous()


@routing.unwatched
def trim(kept: Tensor, slots: Tensor) -> Tensor:
    """Returns the tensor to save for the backward pass.

    On a GPU that is `kept` itself, which a later call shrinks once the slots have reached the host.
    """
    if type(kept) is not Tensor or routing.is_replayed(kept):
        return kept  # It has no values, or a graph will repeat the call with other weights.
    if kept.is_cpu:
        return _used_part(kept, slots)
    # A saved-tensor hook takes the tensor as it is, and a checkpoint expects the same shape again.
    if not compat.has_saved_tensor_hooks():
        _trim_later(kept, slots)
    return kept


def _trim_later(kept: Tensor, slots: Tensor) -> None:
    """Starts to copy this call's slots to the host, and shrinks the `kept` of earlier calls."""
    stream, on_host = torch.cuda.current_stream(kept.device), slots.to("cpu", non_blocking=True)
    latest = _Untrimmed(weakref.ref(kept), on_host, stream.record_event(), stream)
    with _lock:
        for key in [key for key, call in _untrimmed.items() if call.kept() is None]:
            del _untrimmed[key]
        _untrimmed[id(kept)] = latest
        calls = [call for call in _untrimmed.values() if call.stream == stream]
    for call in calls[:-CALLS_IN_FLIGHT]:
        if (earlier := call.kept()) is not None:
            call.copied.synchronize()
            used = _used_part(earlier, call.slots_on_host)
            with _lock:
                if _untrimmed.pop(id(earlier), None) is not None:
                    earlier.data = used


def hold(kept: Tensor) -> None:
    """Keeps other threads from shrinking `kept`, which a backward pass is about to read."""
    with _lock:
        _untrimmed.pop(id(kept), None)
