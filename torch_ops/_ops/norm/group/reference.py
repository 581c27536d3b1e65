"""The group norm in torch primitives: the definition, and the path for modes without a kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._ops.norm import options as rows
from torch_ops._ops.norm import reference


class Options(NamedTuple):
    """In the order of the native ops."""

    num_groups: int
    eps: float
    silu: bool

    def of_rows(self, input: Tensor) -> rows.Options:
        """The layer norm that this is of `in_groups(input)`."""
        return rows.Options(2, input.ndim - 1, self.eps, 0.0, True, False)

    def in_groups(self, tensor: Tensor) -> Tensor:
        batch, channels, *pixels = tensor.shape
        return tensor.reshape(batch, self.num_groups, channels // self.num_groups, *pixels)


SCHEMA = "int num_groups, float eps, bool silu"


def is_channels_last(input: Tensor) -> bool:
    """Whether the results are. As in torch, any other input gives contiguous ones."""
    return (
        input.ndim in (4, 5) and not input.is_contiguous() and input.movedim(1, -1).is_contiguous()
    )


def in_format_of(input: Tensor, result: Tensor) -> Tensor:
    if not is_channels_last(input):
        return result.contiguous()
    return result.movedim(1, input.ndim - 1).contiguous().movedim(input.ndim - 1, 1)


def _per_channel(parameter: Tensor, like: Tensor) -> Tensor:
    return parameter.to(like.dtype).reshape(*parameter.shape, *[1] * (like.ndim - 2))


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    output = normal if weight is None else normal * _per_channel(weight, normal)
    return output if bias is None else output + _per_channel(bias, normal)


def _normalize(input: Tensor, options: Options) -> Tensor:
    return reference.normalize(options.in_groups(input), options.of_rows(input))[0].reshape(
        input.shape
    )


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
    """The `wanted` gradients of input, weight and bias: unrounded, and differentiable."""
    normal = _normalize(input, options)
    grad, others = grad_output.to(normal.dtype), [0, *range(2, input.ndim)]
    if options.silu:
        grad = grad * reference.activate(_affine(normal, weight, bias), rows.SILU)[1]
    grouped = options.in_groups(_affine(grad, weight, None)), options.in_groups(input)
    of_input = reference.norm_backward(
        *grouped, None, options.of_rows(input), (wanted[0], False, False)
    )[0]
    return [
        None if of_input is None else of_input.reshape(input.shape),
        (grad * normal).sum(others) if wanted[1] else None,
        grad.sum(others) if wanted[2] else None,
    ]
