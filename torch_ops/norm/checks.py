"""Layer norm's argument checks. An eager call leaves its tensors to the native op's own."""

from collections.abc import Sequence

from torch import Tensor

from torch_ops import _checks

OP = "layer_norm"


def count_dims(input: Tensor, normalized_shape: Sequence[int] | int) -> int:
    """The number of trailing dimensions of `input` that `normalized_shape` names."""
    if isinstance(normalized_shape, _checks.INTEGERS):
        shape: tuple[object, ...] = (normalized_shape,)
    elif isinstance(normalized_shape, Sequence):
        shape = tuple(normalized_shape)
    else:
        _checks.reject_type(OP, "normalized_shape", "a sequence of sizes", normalized_shape)
    if not shape:
        _checks.reject(OP, "normalized_shape must name at least one dimension")
    if tuple(input.shape[-len(shape) :]) != shape:
        _checks.reject(
            OP,
            f"normalized_shape {list(shape)} does not match the trailing dimensions of input, "
            f"whose shape is {list(input.shape)}",
        )
    return len(shape)


def check_operands(input: Tensor, dims: int, weight: Tensor | None, bias: Tensor | None) -> None:
    _checks.check_strided(OP, input=input, weight=weight, bias=bias)
    _checks.check_floating(OP, "input", input.dtype)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is None:
            continue
        _checks.check_beside(OP, name, parameter, input)
        _checks.check_shape(OP, name, parameter, tuple(input.shape[-dims:]))
        if parameter.dtype not in (input.dtype, _checks.compute_dtype(input.dtype)):
            also = ", or torch.float32" if input.dtype.itemsize == 2 else ""
            _checks.reject(
                OP,
                f"{name} must have the input's dtype, {input.dtype}{also}, got {parameter.dtype}",
            )
    if weight is not None and bias is not None and bias.dtype != weight.dtype:
        _checks.reject(OP, f"bias must have dtype {weight.dtype}, got {bias.dtype}")


def check_eps(eps: float) -> None:
    if not isinstance(eps, _checks.NUMBERS):
        _checks.reject_type(OP, "eps", "a number", eps)
    if not eps >= 0:
        _checks.reject(OP, f"eps must be zero or positive, got {eps}")
