"""Frees the unused room of a norm that saves its output.

The forward kernel copies some columns into `kept`, and gives each a place in `slots`. How many
there are depends on the values of the weights, so `kept` starts with room for all of them. The
gradients are the same whether or not the rest of that room is ever freed.

csrc/eager/kept_columns.h does the same for the calls that the eager layer serves.
"""

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import compat, routing

# The host does not wait for this many of the latest calls on a stream, so the GPU keeps the work
# that lies between them in its queue. Each of these calls still has its full room.
CALLS_IN_FLIGHT = 3


class _Untrimmed(NamedTuple):
    kept: "weakref.ref[Tensor]"  # it dies with the autograd graph
    slots_on_host: Tensor
    copied: torch.cuda.Event
    stream: torch.cuda.Stream


# By the id of `kept`, oldest first.
_untrimmed: dict[int, _Untrimmed] = {}
_lock = threading.Lock()


def _used_part(kept: Tensor, slots: Tensor) -> Tensor:
    """The slots in use are the first ones. The kernels take no tensor without any."""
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
        return kept  # it has no values, or a graph will run it again with other weights
    if kept.is_cpu:
        return _used_part(kept, slots)
    # A hook takes the tensor as it is now, and a checkpoint expects to see the same shape again.
    if not compat.has_saved_tensor_hooks():
        _trim_later(kept, slots)
    return kept


def _trim_later(kept: Tensor, slots: Tensor) -> None:
    """Starts the copy of this call's slots, and shrinks what earlier calls on its stream keep."""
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
    """A backward pass is about to read `kept`, so no call on another thread may shrink it now."""
    with _lock:
        _untrimmed.pop(id(kept), None)
