"""Checks the arguments of the norms. `op` is the name of the public function, for messages."""

import math
from collections.abc import Sequence

from torch import Tensor

from torch_ops._core import checks, routing
from torch_ops._ops.norm import reference
from torch_ops._ops.norm.options import Options

Shape = Sequence[int] | int

# Each message about a shape ends with the first words of torch's own message, so that code which
# matches on torch's text keeps working.
_EMPTY_SHAPE = "Expected normalized_shape to be at least 1-dimensional"


def as_shape(op: str, normalized_shape: Shape) -> tuple[int, ...]:
    """Checks `normalized_shape`, and returns it as a tuple."""
    if isinstance(normalized_shape, checks.INTEGERS):
        return (normalized_shape,)
    if not isinstance(normalized_shape, Sequence):
        checks.reject_type(op, "normalized_shape", "a sequence of sizes", normalized_shape)
    if not normalized_shape:
        checks.reject(op, f"normalized_shape must name at least one dimension. {_EMPTY_SHAPE}")
    return tuple(normalized_shape)


def locate(op: str, input: Tensor, shape: tuple[int, ...], dim: int | None) -> int:
    """Checks that `input` has the sizes `shape` from `dim` on, and returns where they start.

    If `dim` is None, the sizes must be the trailing ones, and the result is negative.
    """
    first = -len(shape) if dim is None else check_dim(op, input, dim)
    if tuple(input.shape[first:][: len(shape)]) != shape:
        place = "trailing dimensions" if dim is None else f"dimensions from {dim} on"
        checks.reject(
            op,
            f"normalized_shape {list(shape)} does not match the {place} of input, "
            f"whose shape is {list(input.shape)}. Given normalized_shape={list(shape)}",
        )
    return first


def check_dim(op: str, input: Tensor, dim: int) -> int:
    """Checks that `dim` is a dimension of `input`, and returns its non-negative form."""
    if not isinstance(dim, checks.INTEGERS):
        checks.reject_type(op, "dim", "an integer or None", dim)
    if not -input.ndim <= dim < input.ndim:
        raise IndexError(
            f"torch_ops.{op}: dim {dim} is out of range for an input of shape {list(input.shape)}"
        )
    return int(dim) % input.ndim


def check_numbers(op: str, eps: float | None, weight_offset: float = 0.0) -> float:
    """Checks that `eps` and `weight_offset` are finite numbers, and returns `eps`."""
    if eps is None or not isinstance(eps, checks.NUMBERS):
        checks.reject_type(op, "eps", "a number", eps)
    if not isinstance(weight_offset, checks.NUMBERS):
        checks.reject_type(op, "weight_offset", "a number", weight_offset)
    if not -math.inf < eps < math.inf:
        checks.reject(op, f"eps must be finite, got {eps}")
    if not -math.inf < weight_offset < math.inf:
        checks.reject(op, f"weight_offset must be finite, got {weight_offset}")
    return eps


def check_tensors(op: str, input: Tensor, **optional: Tensor | None) -> None:
    checks.check_tensor(op, "input", input)
    for name, tensor in optional.items():
        if tensor is not None:
            checks.check_tensor(op, name, tensor)


def broadcast_parameters(
    op: str, input: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options
) -> tuple[Tensor | None, Tensor | None]:
    """If the weight or the bias broadcasts against the input, expands both to one shape.

    The kernels need the two to have the same shape, with every normalized dimension in full.
    """
    if input.is_nested or not (options.broadcasts(weight) or options.broadcasts(bias)):
        return weight, bias
    checks.check_strided(op, input=input, weight=weight, bias=bias)
    check_parameter_shapes(op, input, options, weight=weight, bias=bias)
    axes, given = options.axes(input), [p for p in (weight, bias) if p is not None]
    varies = [p.shape for p in given if options.broadcasts(p)]
    shape = tuple(
        size if axis in axes or any(own[axis] != 1 for own in varies) else 1
        for axis, size in enumerate(input.shape)
    )
    if all(tuple(p.shape) == shape for p in given):
        return weight, bias
    check_parameters(op, input, weight, bias)
    if routing.runs_eagerly(input, weight, bias):
        checks.check_allocated(op, weight=weight, bias=bias)
    # The backward pass of `expand` is a sum. The parameters are cast to the compute dtype first, so
    # that their gradients are rounded to 16 bits after that sum and not before it.
    like = input.new_empty([1] * input.ndim, dtype=checks.compute_dtype(input.dtype))
    weight, bias = (
        p if p is None else reference.spread(p, like, options).expand(shape) for p in (weight, bias)
    )
    return weight, bias


def check_parameter_shapes(
    op: str, input: Tensor, options: Options, **parameters: Tensor | None
) -> None:
    """Checks that each parameter has the normalized shape, or broadcasts against the input."""
    shape = list(options.shape(input))
    for name, parameter in parameters.items():
        if parameter is None or list(parameter.shape) == shape:
            continue
        if not (
            options.broadcasts(parameter)
            and parameter.ndim == input.ndim
            and checks.broadcasts_to(parameter.shape, input.shape)
        ):
            checks.reject(
                op,
                f"{name} must have shape {shape}, got {list(parameter.shape)}. It may also have "
                "the input's number of dimensions, and broadcast against it. "
                f"Expected {name} to be of same shape as normalized_shape",
            )


def check_operands(
    op: str, input: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options
) -> None:
    """Checks the layouts, shapes, devices and dtypes of a norm's input and parameters."""
    checks.check_strided(op, input=input, weight=weight, bias=bias)
    checks.check_floating(op, "input", input.dtype)
    check_parameter_shapes(op, input, options, weight=weight, bias=bias)
    check_parameters(op, input, weight, bias)


def check_parameters(op: str, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    """Checks that the weight and the bias are on the input's device, in a dtype that fits it."""
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is None:
            continue
        checks.check_beside(op, name, parameter, input)
        if parameter.dtype not in (input.dtype, checks.compute_dtype(input.dtype)):
            also = ", or torch.float32" if input.dtype.itemsize == 2 else ""
            checks.reject(
                op,
                f"{name} must have the input's dtype, {input.dtype}{also}, got {parameter.dtype}",
            )
    if weight is not None and bias is not None:
        checks.check_dtype(op, "bias", bias, weight.dtype)
