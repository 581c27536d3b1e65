"""Finds the `amax` that NVFP4's tensor scale is derived from, and keeps a running maximum of it.

The tensor scale is 2688 / amax. If that is a power of two, it only shifts the exponents of the
block scales, so any other power of two gives the same values unless a block scale leaves the range
of e4m3. That lets each call round by its own tensor scale, while a checkpoint holds a shared one.

csrc/quant/static/magnitude.h has the same rules, and gives the same numbers.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager, native, routing, workspace
from torch_ops._core.checks import compute_dtype

_LEAST = 2.0**-126  # the amax of a tensor of zeros is derived from this
_OUTLIER_RATIO, _LARGE_TO_ADOPT, _SMALL_TO_ADOPT = 16, 5, 64


def reference(tensor: Tensor, headroom: int, dims: tuple[int, ...] | None = None) -> Tensor:
    """Computes `amax_of` in torch primitives, for the whole tensor or over `dims`."""
    found: Tensor = torch.linalg.vector_norm(tensor.detach(), torch.inf, dims, dims is not None)
    found = found.to(compute_dtype(tensor.dtype)).clamp(min=_LEAST)
    if not headroom:
        return found
    # 2688 is 1.3125 * 2^11. A logarithm that is rounded across a power of two does no harm.
    anchor = found.log2().floor().exp2() * 1.3125
    return torch.where(anchor < found, 2 * anchor, anchor) * headroom


@routing.unwatched
def track(found: Tensor, running: Tensor, outliers: Tensor) -> None:
    """Updates a running maximum with one batch's `amax`, in place. It never waits for the GPU.

    The maximum grows with every ordinary batch. A batch that is not finite changes nothing. Neither
    does one that is more than 16 times larger, until that has happened five times. After 64 batches
    in a row that are more than 16 times smaller, the maximum starts again from the last of them.
    Clipping does more harm than a scale that is too large, so the next large batch then counts
    at once. `outliers` holds the counts of the much larger and of the much smaller batches.
    """
    found = found.to(running.dtype)
    large, small = outliers.unbind()
    is_finite, is_set = found < torch.inf, running >= 2 * _LEAST
    is_first = is_finite & ~is_set
    is_large = is_finite & is_set & (found > running * _OUTLIER_RATIO)
    is_near = is_finite & is_set & (found * _OUTLIER_RATIO >= running)
    is_small = is_finite & is_set & ~is_near & (found >= 2 * _LEAST)
    rises = is_large & (large >= _LARGE_TO_ADOPT - 1)
    falls = is_small & (small >= _SMALL_TO_ADOPT - 1)
    grows = is_near & ~is_large & (found > running)
    large = torch.where(falls, _LARGE_TO_ADOPT - 1, large + is_large) * ~(is_first | rises)
    small = (small + is_small) * ~(is_first | is_near | falls)
    running.copy_(torch.where(is_first | rises | falls | grows, found, running))
    outliers.copy_(torch.stack([large, small]))


def amax_of(
    tensor: Tensor, headroom: int, running: Tensor | None = None, outliers: Tensor | None = None
) -> Tensor:
    """Returns the least amax that covers `tensor` and makes the tensor scale a power of two.

    Args:
        tensor: A tensor with at least one element.
        headroom: A power of two that the result is multiplied by. With 0, the result is the largest
            magnitude itself.
        running: A running maximum, which is updated with the result as `track` describes.
        outliers: The counts that go with `running`.
    """
    if not is_dynamo_compiling():
        served = eager.layer.amax(tensor, headroom, running, outliers)
        if served is not None:
            return served
    real = compute_dtype(tensor.dtype)
    if routing.runs_eagerly(tensor, running, outliers) and (
        running is None or (running.dtype is real and running.device == tensor.device)
    ):
        found = tensor.new_empty((), dtype=real)
        operands = tensor.detach(), headroom, found, running, outliers
        workspace.run(native.amax_into, tensor, workspace.for_reduction(tensor, 1), *operands)
        return found
    found = reference(tensor, headroom)
    if routing.is_sharded(found):
        found = found.full_tensor()  # type: ignore[attr-defined]
    # Under torch.func, nothing may be written to a tensor that the function did not receive.
    if running is not None and outliers is not None and not routing.is_transformed():
        track(found.to(running.device), running, outliers)
    return found
