"""Fake quantization's passes on the kernels: what they allocate, launch and save.

The mask holds one bit an element, in the memory order of the output. So the input's gradient is
given the output's strides, whatever those of the incoming gradient are. They are an argument: a
compiler may lay the input out anew, but the mask must keep the order that it was traced with.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_shape, compute_dtype, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.quant.static import reference
from torch_ops._ops.quant.static.options import QParams

_QPARAMS = (
    "Tensor? scale, Tensor? zero_point, float scale_number, float zero_point_number, int? axis, "
    "int quant_min, int quant_max, int? group_size, int rounding, Tensor? enabled"
)
INPUTS = "input", "scale", "zero_point"


def mask_for(input: Tensor) -> Callable[[], Tensor]:
    return lambda: input.new_empty((input.numel() + 7) // 8, dtype=torch.uint8)


def strided(like: Tensor, strides: Sequence[int]) -> Callable[[], Tensor]:
    return lambda: like.new_empty_strided(like.shape, strides)


def sums_for(like: Tensor, shape: Sequence[int]) -> Callable[[], Tensor]:
    """An empty input launches nothing, and its sums are zero."""
    allocate = like.new_zeros if like.numel() == 0 else like.new_empty
    return lambda: allocate(shape, dtype=compute_dtype(like.dtype))


def output_strides(input: Tensor) -> tuple[int, ...]:
    return torch.empty_like(input, device="meta").stride()


def _explain(op: str, strides: Sequence[int], **others: Any) -> None:
    """What fails for these is an allocation, or a tensor that the caller never saw."""
    if (axis := others.get("axis")) is not None and 0 <= axis < others["input"].ndim:
        for name in ("scale", "zero_point"):
            if others[name] is not None:
                check_shape(op, name, others[name], (others["input"].shape[axis],))
    check_dense(op, others["input" if "input" in others else "grad_output"].shape, strides)


def check_dense(op: str, shape: Sequence[int], strides: Sequence[int]) -> None:
    if not _is_dense(shape, strides):
        reject(op, f"strides {strides} are not those of a dense tensor of shape {list(shape)}")


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    if len(strides) != len(shape):
        return False
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != covered:
            return 0 in shape
        covered *= size
    return True


def _launch(to: Tensors, input: Tensor, *rest: Any) -> None:
    native.fake_quantize_into(input, *rest[-1], to["output"], to.get("mask"))


STRAIGHT_THROUGH = Pass(
    f"_fake_quantize(Tensor input, SymInt[] strides, {_QPARAMS})",
    QParams,
    lambda input, strides, _: {"output": strided(input, strides), "mask": mask_for(input)},
    _launch,
    _explain,
)
SELECT = Pass(
    "_fake_quantize_backward(Tensor grad_output, Tensor mask, SymInt[] strides)",
    None,
    lambda grad, mask, strides: {"output": strided(grad, strides)},
    lambda to, grad, mask, _: native.fake_quantize_backward_into(grad, mask, to["output"]),
    _explain,
    inlines=lambda *_: True,
)


def select_by_mask(grads: Grads, _: object, mask: Tensor, strides: Sequence[int]) -> Grads:
    """Selecting is its own derivative, so this serves both passes. It names the input of each."""
    grad: Any = grads["output"]
    mask = mask.contiguous()  # a saved-tensor hook may hand back any strides
    if routing.is_batched(grad):
        ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        selected = torch.where(SELECT(False, ones, mask, strides)["output"] != 0, grad, 0)
    else:
        selected = SELECT(routing.runs_eagerly(grad), grad, mask, strides)["output"]
    return {"input": selected, "grad_output": selected}


STRAIGHT_THROUGH.differentiate_by(
    Gradient(
        ("input",),
        {"output": ("input",)},
        lambda results, input, strides, _: ([results["mask"]], [strides]),
        select_by_mask,
    )
)
SELECT.differentiate_by(
    Gradient(
        ("grad_output",),
        {"output": ("grad_output",)},
        lambda results, grad, mask, strides: ([mask], [strides]),
        select_by_mask,
    )
)

# For a scale or a zero point that requires grad. It keeps the input, and no mask.
LEARNED = Pass(
    f"_fake_quantize_learned(Tensor input, SymInt[] strides, float grad_factor, {_QPARAMS})",
    QParams,
    lambda input, strides, *_: {"output": strided(input, strides)},
    _launch,
    _explain,
)


def _learned_gradients(
    grad: Tensor, input: Tensor, strides: Any, wanted: Sequence[bool], _: float, qparams: QParams
) -> Allocators:
    """A sum for each pair of a scale and a zero point. Autograd sums them to each one's shape."""
    op, shapes = "_fake_quantize_learned_backward", [t.shape for t in qparams[:2] if t is not None]
    check_wanted(op, wanted)
    if not shapes:
        reject(op, "scale and zero_point must not both be None")
    sums = sums_for(
        input, shapes[0] if shapes[0] == shapes[-1] else torch.broadcast_shapes(*shapes)
    )
    allocators = strided(input, strides), sums, sums
    return {name: w and make for name, w, make in zip(INPUTS, wanted, allocators, strict=True)}


def _launch_learned_backward(to: Tensors, grad: Tensor, input: Tensor, *rest: Any) -> None:
    *_, grad_factor, qparams = rest
    arguments = grad, input, *qparams, grad_factor, *map(to.get, INPUTS)
    scratch = workspace.for_reduction(input, 0)
    workspace.run(native.fake_quantize_grads_into, input, scratch, *arguments)


LEARNED_BACKWARD = Pass(
    "_fake_quantize_learned_backward(Tensor grad, Tensor input, SymInt[] strides, bool[] wanted, "
    f"float grad_factor, {_QPARAMS})",
    QParams,
    _learned_gradients,
    _launch_learned_backward,
    _explain,
)


def _save_learned(_: Tensors, input: Tensor, strides: Any, factor: float, qparams: QParams) -> Any:
    scale, zero_point, *numbers, enabled = qparams
    return (input, scale, zero_point, enabled), (strides, factor, numbers)


def _learned_backward(grads: Grads, needs: set[str], input: Tensor, *saved: Any) -> Grads:
    grad: Any = grads["output"]
    scale, zero_point, enabled, strides, grad_factor, numbers = saved
    qparams = QParams._make((scale, zero_point, *numbers, enabled))
    route = routing.route_backward(grad, input)
    if route is Route.REFERENCE:
        return dict(zip(INPUTS, reference.backward(grad, input, qparams, grad_factor), strict=True))
    wanted = [name in needs for name in INPUTS]
    return LEARNED_BACKWARD(
        route is Route.EAGER, grad, input, strides, wanted, grad_factor, qparams
    )


LEARNED.differentiate_by(Gradient(INPUTS, {"output": INPUTS}, _save_learned, _learned_backward))
