"""The public functions of the dynamic schemes."""

from torch import Tensor

from torch_ops._core import checks, fx
from torch_ops._ops.quant.dynamic import op, quantize_op
from torch_ops._ops.quant.dynamic.checks import (
    check_input,
    check_packable,
    checked_amax,
    checked_dim,
    spread_over_leading,
)
from torch_ops._ops.quant.dynamic.quantized import Quantized, moved
from torch_ops._ops.quant.dynamic.scheme import Scheme, spec_of
from torch_ops._ops.quant.dynamic.spec import OP, Spec


def _checked(
    op: str, input: Tensor, spec: Spec, dim: int, amax: Tensor | None
) -> tuple[int, Tensor | None]:
    """`dim` from the end, and `amax` as it goes with an input that has `dim` last."""
    dim = checked_dim(op, input, dim)
    if not input.is_nested:
        check_input(op, input, spec, dim)
    if amax is None:
        return dim, None
    amax = moved(checked_amax(op, input, amax, spec, dim), dim, -1)
    return dim, spread_over_leading(amax, moved(input, dim, -1))


def dynamic_fake_quantize(
    input: Tensor, scheme: Scheme, *, dim: int = -1, amax: Tensor | None = None
) -> Tensor:
    """Rounds each row or group of `input` to a scale that comes from its own range.

    The results are those of the library that defines the scheme, on the same device, bit for bit.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides. It is not copied.
        scheme: One of `torch_ops.schemes`. It says what a group is, and how it is rounded.
        dim: The dimension that rows and groups run along.
        amax: Stands for the tensor's largest magnitude, in a scheme with a scale for the whole
            tensor. It is on the input's device, and may have an element for each index of the
            leading dimensions. It gets no gradient.

    Returns:
        A tensor of the input's shape and dtype, and of its strides if it is dense.
    """
    is_plain = type(dim) is int and dim == -1 and amax is None
    if fx.has_proxy(input):
        options = {} if is_plain else {"dim": dim, "amax": amax}
        recorded: Tensor = fx.record_call(OP, input, scheme, **options)
        return recorded
    checks.check_tensor(OP, "input", input)
    spec = spec_of(scheme)
    if not is_plain:
        dim, amax = _checked(OP, input, spec, dim, amax)
    return moved(op.fake_quantize(moved(input, dim, -1), spec, amax=amax), -1, dim)


def quantize(
    input: Tensor, scheme: Scheme, *, dim: int = -1, amax: Tensor | None = None
) -> Quantized:
    """The codes and scales behind `dynamic_fake_quantize`, as a checkpoint holds them.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scheme: One of `torch_ops.schemes`.
        dim: The dimension that rows and groups run along.
        amax: Stands for the tensor's largest magnitude, as in `dynamic_fake_quantize`.

    Returns:
        Tensors without a gradient, which are contiguous once `dim` is moved to the end.
    """
    name = quantize_op.OP
    if fx.has_proxy(input):
        recorded: Quantized = fx.record_call(name, input, scheme, dim=dim, amax=amax)
        return recorded
    checks.check_tensor(name, "input", input)
    if input.is_nested:
        checks.reject(name, "input must not be nested: quantize its components")
    spec = spec_of(scheme, name)
    dim, amax = _checked(name, input, spec, dim, amax)
    check_packable(name, input, spec, dim)
    found = quantize_op.quantize(moved(input, dim, -1), spec, amax)
    parts = {key: moved(tensor, -1, dim) for key, tensor in found.items()}
    optional = parts.get("zero_points"), parts.get("global_scale")
    return Quantized(parts["codes"], parts["scales"], *optional, scheme, dim, input.dtype)
