"""The public functions of dynamic quantization.

The ops below them always form groups along the last dimension, so `dim` is moved there and back.
"""

from torch import Tensor

from torch_ops._core import checks, fx
from torch_ops._ops.quant.dynamic import op, quantize_op
from torch_ops._ops.quant.dynamic.checks import (
    check_importance,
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
    op: str, input: Tensor, spec: Spec, dim: int, amax: Tensor | None, importance: Tensor | None
) -> tuple[int, Tensor | None]:
    """Checks the arguments, and returns `dim` as a negative number and `amax` for the kernels.

    The returned `amax` goes with an input whose `dim` has been moved to the end.
    """
    dim = checked_dim(op, input, dim)
    if not input.is_nested:
        check_input(op, input, spec, dim)
    if importance is not None:
        check_importance(op, input, importance, spec, dim)
    if amax is None:
        return dim, None
    amax = moved(checked_amax(op, input, amax, spec, dim), dim, -1)
    return dim, spread_over_leading(amax, moved(input, dim, -1))


def dynamic_fake_quantize(
    input: Tensor,
    scheme: Scheme,
    *,
    dim: int = -1,
    amax: Tensor | None = None,
    importance: Tensor | None = None,
) -> Tensor:
    """Rounds each row or group of `input` with a scale that is derived from its own values.

    For a symmetric scheme this is, in outline:

        scale = max(abs(group)) / largest_code
        output = round_to_nearest_code(group / scale) * scale

    Each class in `torch_ops.schemes` gives its exact formula and its gradient. The output equals,
    bit for bit, that of the library that defines the scheme, on the same device.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides. It is not copied.
        scheme: An instance of a class in `torch_ops.schemes`. It says which elements form a group,
            and how they are rounded.
        dim: The dimension that rows and groups run along.
        amax: A value to use instead of the tensor's largest magnitude, for `NVFP4` and for schemes
            with `per_tensor=True`. It is a tensor on the input's device, with one element or with
            one for each index of the leading dimensions. It gets no gradient.
        importance: For a scheme with `search=True`, how much the squared error of each position
            along `dim` counts. It is a vector of finite numbers that are not negative, on the
            input's device. None means that all count alike. It gets no gradient.

    Returns:
        A tensor of the input's shape and dtype. If the input is dense, it has its strides too.

    Example:
        >>> scheme = torch_ops.schemes.SymmetricInt(4, group_size=2, narrow_range=True)
        >>> torch_ops.dynamic_fake_quantize(torch.tensor([1.2, 7.0, 12.0, 70.0]), scheme)
        tensor([ 1.,  7., 10., 70.])
    """
    is_plain = type(dim) is int and dim == -1 and amax is None and importance is None
    if fx.has_proxy(input):
        options = {} if is_plain else {"dim": dim, "amax": amax, "importance": importance}
        recorded: Tensor = fx.record_call(OP, input, scheme, **options)
        return recorded
    checks.check_tensor(OP, "input", input)
    spec = spec_of(scheme)
    if not is_plain:
        dim, amax = _checked(OP, input, spec, dim, amax, importance)
    output = op.fake_quantize(moved(input, dim, -1), spec, None, None, amax, importance)
    return moved(output, -1, dim)


def quantize(
    input: Tensor,
    scheme: Scheme,
    *,
    dim: int = -1,
    amax: Tensor | None = None,
    importance: Tensor | None = None,
) -> Quantized:
    """Returns the codes and scales behind `dynamic_fake_quantize`, as a checkpoint stores them.

        quantize(input, scheme).dequantize() == dynamic_fake_quantize(input, scheme)

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scheme: An instance of a class in `torch_ops.schemes`.
        dim: The dimension that rows and groups run along.
        amax: A value to use instead of the tensor's largest magnitude, as in
            `dynamic_fake_quantize`.
        importance: The weights of a search's errors, as in `dynamic_fake_quantize`.

    Returns:
        A `Quantized`, which describes the shapes of its tensors. They have no gradient, and are
        contiguous once `dim` is moved to the end.

    Example:
        >>> scheme = torch_ops.schemes.SymmetricInt(8, narrow_range=True)
        >>> stored = torch_ops.quantize(torch.tensor([[-20.4, 254.0]]), scheme)
        >>> stored.codes, stored.scales
        (tensor([[-10, 127]], dtype=torch.int8), tensor([[2.]]))
    """
    name = quantize_op.OP
    if fx.has_proxy(input):
        recorded: Quantized = fx.record_call(
            name, input, scheme, dim=dim, amax=amax, importance=importance
        )
        return recorded
    checks.check_tensor(name, "input", input)
    if input.is_nested:
        checks.reject(name, "input must not be nested: quantize its components")
    spec = spec_of(scheme, name)
    dim, amax = _checked(name, input, spec, dim, amax, importance)
    check_packable(name, input, spec, dim)
    found = quantize_op.quantize(moved(input, dim, -1), spec, amax, importance)
    parts = {key: moved(tensor, -1, dim) for key, tensor in found.items()}
    optional = parts.get("zero_points"), parts.get("global_scale")
    return Quantized(parts["codes"], parts["scales"], *optional, scheme, dim, input.dtype)
