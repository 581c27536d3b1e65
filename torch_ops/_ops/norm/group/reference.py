"""Defines the group norm in plain torch operations, which also run wherever no kernel can."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._ops.norm import options as rows
from torch_ops._ops.norm import reference


class Options(NamedTuple):
    """A group norm's arguments other than tensors, in the order that the native ops take them."""

    num_groups: int
    eps: float
    silu: bool

    def as_layer_norm(self, input: Tensor) -> rows.Options:
        """Returns the options of the layer norm that normalizes `in_groups(input)`."""
        return rows.Options(2, input.ndim - 1, self.eps, 0.0, True, False)

    def in_groups(self, tensor: Tensor) -> Tensor:
        """Reshapes (N, C, ...) to (N, num_groups, C / num_groups, ...)."""
        batch, channels, *pixels = tensor.shape
        return tensor.reshape(batch, self.num_groups, channels // self.num_groups, *pixels)


def is_channels_last(input: Tensor) -> bool:
    """Returns whether the results for `input` are channels-last, and not contiguous."""
    return (
        input.ndim in (4, 5) and not input.is_contiguous() and input.movedim(1, -1).is_contiguous()
    )


def in_format_of(input: Tensor, result: Tensor) -> Tensor:
    """Returns `result` in the memory format that a group norm of `input` has."""
    if not is_channels_last(input):
        return result.contiguous()
    return result.movedim(1, input.ndim - 1).contiguous().movedim(input.ndim - 1, 1)


def _per_channel(parameter: Tensor, like: Tensor) -> Tensor:
    return parameter.to(like.dtype).reshape(*parameter.shape, *[1] * (like.ndim - 2))


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    output = normal if weight is None else normal * _per_channel(weight, normal)
    return output if bias is None else output + _per_channel(bias, normal)


def _normalize(input: Tensor, options: Options) -> Tensor:
    normal, _ = reference.normalize(options.in_groups(input), options.as_layer_norm(input))
    return normal.reshape(input.shape)


def group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    out_dtype: torch.dtype,
) -> Tensor:
    output = _affine(_normalize(input, options), weight, bias)
    output = reference.activate(output, rows.SILU)[0] if options.silu else output
    return in_format_of(input, output.to(out_dtype))


def group_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Returns the gradients of the input, the weight and the bias, or None where not `wanted`.

    The gradients are in the compute dtype, and can be differentiated again.
    """
    normal = _normalize(input, options)
    grad, others = grad_output.to(normal.dtype), [0, *range(2, input.ndim)]
    if options.silu:
        grad = grad * reference.activate(_affine(normal, weight, bias), rows.SILU)[1]
    grouped = options.in_groups(_affine(grad, weight, None)), options.in_groups(input)
    grad_input = reference.norm_backward(
        *grouped, None, options.as_layer_norm(input), (wanted[0], False, False)
    )[0]
    return [
        None if grad_input is None else grad_input.reshape(input.shape),
        (grad * normal).sum(others) if wanted[1] else None,
        grad.sum(others) if wanted[2] else None,
    ]
