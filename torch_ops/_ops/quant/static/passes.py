"""The passes of fake quantization with a given scale and zero point, on the kernels.

The straight-through gradient needs only a mask, with one bit for each element that says whether it
was within the range. The bits are in the memory order of the output, so the input's gradient gets
the output's strides, whatever those of the incoming gradient are. These strides are an operand: a
compiler may change the input's layout, but the mask must keep the order that it was traced with.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_shape, compute_dtype, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._core.strides import check_dense
from torch_ops._ops.quant.static import reference
from torch_ops._ops.quant.static.options import QParams

INPUTS = "input", "scale", "zero_point"


def mask_for(input: Tensor) -> Callable[[], Tensor]:
    """Returns the allocator of a mask with one bit for each element."""
    return lambda: input.new_empty((input.numel() + 7) // 8, dtype=torch.uint8)


def strided(like: Tensor, strides: Sequence[int]) -> Callable[[], Tensor]:
    """Returns the allocator of a tensor with the shape and the dtype of `like`."""
    return lambda: like.new_empty_strided(like.shape, strides)


def sums_for(like: Tensor, shape: Sequence[int]) -> Callable[[], Tensor]:
    """Returns the allocator of sums over `like`. No kernel writes those of an empty tensor."""
    allocate = like.new_zeros if like.numel() == 0 else like.new_empty
    return lambda: allocate(shape, dtype=compute_dtype(like.dtype))


def _explain(op: str, args: "Forward | LearnedForward | LearnedBackward") -> None:
    """Names the operand at fault where the error came from a result that was sized by it."""
    input, qparams = args.input, args.qparams
    if qparams.axis is not None and 0 <= qparams.axis < input.ndim:
        for name, tensor in (("scale", qparams.scale), ("zero_point", qparams.zero_point)):
            if tensor is not None:
                check_shape(op, name, tensor, (input.shape[qparams.axis],))
    check_dense(op, input.shape, args.strides)


def _launch_forward(args: "Forward | LearnedForward", results: Tensors) -> None:
    native.fake_quantize_into(args.input, *args.qparams, results["output"], results.get("mask"))


# The straight-through passes give a gradient to the input alone, and save only the mask.


class Forward(NamedTuple):
    input: Tensor
    strides: Sequence[int]
    qparams: QParams


class SavedMask(NamedTuple):
    mask: Tensor
    strides: Sequence[int]


class Select(NamedTuple):
    """The operands of the backward pass, which zeroes the gradient where the mask is not set."""

    grad_output: Tensor
    mask: Tensor
    strides: Sequence[int]


def _forward_results(args: Forward) -> Allocators:
    return {"output": strided(args.input, args.strides), "mask": mask_for(args.input)}


def _launch_select(args: Select, results: Tensors) -> None:
    native.fake_quantize_backward_into(args.grad_output, args.mask, results["output"])


STRAIGHT_THROUGH = Pass(
    "_fake_quantize", Forward, _forward_results, _launch_forward, explain=_explain
)
SELECT = Pass(
    "_fake_quantize_backward",
    Select,
    lambda args: {"output": strided(args.grad_output, args.strides)},
    _launch_select,
    explain=lambda op, args: check_dense(op, args.grad_output.shape, args.strides),
    inlines=lambda args: True,
)


def select_by_mask(grad: Tensor, mask: Tensor, strides: Sequence[int]) -> Tensor:
    """Returns `grad` where the mask is set, and zero elsewhere."""
    mask = mask.contiguous()  # A saved-tensor hook may hand back any strides.
    if routing.is_batched(grad):
        ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        return torch.where(SELECT(Select(ones, mask, strides), False)["output"] != 0, grad, 0)
    return SELECT(Select(grad, mask, strides), routing.runs_eagerly(grad))["output"]


def _mask_gradient(input: str) -> Gradient[SavedMask]:
    def backward(saved: SavedMask, grads: Tensors, needs: Collection[str]) -> Grads:
        return {input: select_by_mask(grads["output"], saved.mask, saved.strides)}

    return Gradient((input,), {"output": (input,)}, SavedMask, backward)


MASK_GRADIENT = _mask_gradient("input")
STRAIGHT_THROUGH.differentiate_by(
    MASK_GRADIENT, lambda args, results: SavedMask(results["mask"], args.strides)
)
# Selecting by a mask is its own derivative.
SELECT.differentiate_by(
    _mask_gradient("grad_output"), lambda args, results: SavedMask(args.mask, args.strides)
)


# The learned passes give LSQ's gradients to the scale and the zero point too, and save the input.


class LearnedForward(NamedTuple):
    input: Tensor
    strides: Sequence[int]
    grad_factor: float
    qparams: QParams


class LearnedSaved(NamedTuple):
    input: Tensor
    scale: Tensor | None
    zero_point: Tensor | None
    enabled: Tensor | None
    strides: Sequence[int]
    grad_factor: float
    qparams: QParams  # with None for its three tensors, which autograd has to save itself


class LearnedBackward(NamedTuple):
    grad: Tensor
    input: Tensor
    strides: Sequence[int]
    wanted: Sequence[bool]  # whether to compute the gradient of each of `INPUTS`
    grad_factor: float
    qparams: QParams


LEARNED = Pass(
    "_fake_quantize_learned",
    LearnedForward,
    lambda args: {"output": strided(args.input, args.strides)},
    _launch_forward,
    explain=_explain,
)


def _learned_backward_results(args: LearnedBackward) -> Allocators:
    op, wanted = "_fake_quantize_learned_backward", args.wanted
    check_wanted(op, wanted)
    shapes = [t.shape for t in (args.qparams.scale, args.qparams.zero_point) if t is not None]
    if not shapes:
        reject(op, "scale and zero_point must not both be None")
    # The kernel writes a sum for each pair of a scale and a zero point. Where one of the two
    # broadcasts, autograd adds the sums up to its shape.
    shape = shapes[0] if shapes[0] == shapes[-1] else torch.broadcast_shapes(*shapes)
    sums = sums_for(args.input, shape)
    return {
        "input": wanted[0] and strided(args.input, args.strides),
        "scale": wanted[1] and sums,
        "zero_point": wanted[2] and sums,
    }


def _launch_learned_backward(args: LearnedBackward, results: Tensors) -> None:
    arguments = args.grad, args.input, *args.qparams, args.grad_factor, *map(results.get, INPUTS)
    scratch = workspace.for_reduction(args.input, 0)
    workspace.run(native.fake_quantize_grads_into, args.input, scratch, *arguments)


LEARNED_BACKWARD = Pass(
    "_fake_quantize_learned_backward",
    LearnedBackward,
    _learned_backward_results,
    _launch_learned_backward,
    explain=_explain,
)


def _save_learned(args: LearnedForward, results: Tensors) -> LearnedSaved:
    qparams = args.qparams
    tensors = args.input, qparams.scale, qparams.zero_point, qparams.enabled
    numbers = qparams.with_tensors(None, None, None)
    return LearnedSaved(*tensors, args.strides, args.grad_factor, numbers)


def _learned_backward(saved: LearnedSaved, grads: Tensors, needs: Collection[str]) -> Grads:
    grad, input = grads["output"], saved.input
    qparams = saved.qparams.with_tensors(saved.scale, saved.zero_point, saved.enabled)
    route = routing.route_backward(grad, input)
    if route is Route.REFERENCE:
        in_order = reference.backward(grad, input, qparams, saved.grad_factor)
        return dict(zip(INPUTS, in_order, strict=True))
    wanted = [name in needs for name in INPUTS]
    args = LearnedBackward(grad, input, saved.strides, wanted, saved.grad_factor, qparams)
    return LEARNED_BACKWARD(args, route is Route.EAGER)


LEARNED_GRADIENT = Gradient(INPUTS, {"output": INPUTS}, LearnedSaved, _learned_backward)
LEARNED.differentiate_by(LEARNED_GRADIENT, _save_learned)
