"""`layer_norm`: settles the dtypes, and picks what serves the call."""

from collections.abc import Sequence

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from torch_ops import _checks, _routing
from torch_ops._routing import Route, runs_eagerly
from torch_ops.norm import checks, ops, reference
from torch_ops.norm.autograd import LayerNormFunction


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Normalizes `input` over its trailing dimensions, as `torch.nn.functional.layer_norm` does.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`. It has the input's dtype, or is
            float32 beside a 16-bit input.
        bias: An optional offset, with the weight's shape and dtype.
        eps: Added to the variance.
        out_dtype: The result's dtype. By default the input's, or float32 under CUDA autocast.

    Returns:
        A contiguous tensor of the input's shape.
    """
    if not runs_eagerly(input, weight, bias):
        return _routed(input, normalized_shape, weight, bias, eps, out_dtype)

    # The usual form, one size in a tuple, needs no further look.
    dims = 1
    if not (input.ndim and normalized_shape == (input.shape[-1],)):
        dims = checks.count_dims(input, normalized_shape)
    if type(eps) is not float:
        checks.check_eps(eps)
    if out_dtype is None and not _is_any_autocast_enabled():
        kernel_dtype = out_dtype = input.dtype
    else:
        input, weight, bias, kernel_dtype, out_dtype = _settle_dtypes(
            input, weight, bias, out_dtype
        )

    if is_grad_enabled() and (
        input.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    ):
        output: Tensor = LayerNormFunction.apply(input, dims, weight, bias, eps, kernel_dtype)
    else:
        output = ops.forward(input, dims, weight, bias, eps, kernel_dtype, False)[0]
    return output if kernel_dtype is out_dtype else output.to(out_dtype)


def _cast(parameter: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Leaves a parameter that is not floating as it is, for the checks to refuse."""
    if parameter is None or parameter.dtype is dtype or not parameter.is_floating_point():
        return parameter
    return parameter.to(dtype)


def _settle_dtypes(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None, Tensor | None, torch.dtype, torch.dtype]:
    """Returns operands that a kernel takes, the dtype that it writes, and that of the result."""
    dtype = input.dtype
    _checks.check_floating(checks.OP, "input", dtype)
    if input.is_cuda and dtype is not torch.float64 and torch.is_autocast_enabled("cuda"):
        # Torch casts every operand to float32. The kernels widen what they can as they read it.
        out_dtype = torch.float32 if out_dtype is None else out_dtype
        dtypes = [p.dtype for p in (weight, bias) if p is not None]
        if any(other is not dtype for other in dtypes) and torch.float64 not in dtypes:
            weight, bias = _cast(weight, torch.float32), _cast(bias, torch.float32)
    if out_dtype is None or out_dtype is dtype:
        return input, weight, bias, dtype, dtype

    _checks.check_floating(checks.OP, "out_dtype", out_dtype)
    if out_dtype is torch.float64:
        weight, bias = _cast(weight, out_dtype), _cast(bias, out_dtype)
        return input.to(out_dtype), weight, bias, out_dtype, out_dtype
    # Kernels convert between float32 and the 16-bit types. Other pairs end in a cast.
    kernel_dtype = out_dtype if dtype is torch.float32 else _checks.compute_dtype(dtype)
    return input, weight, bias, kernel_dtype, out_dtype


def _stock(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """ATen's op, which wants one dtype throughout."""
    if any(t is not None and t.dtype is not dtype for t in (input, weight, bias)):
        dtype = _checks.compute_dtype(input.dtype)
        input, weight, bias = input.to(dtype), _cast(weight, dtype), _cast(bias, dtype)
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    return torch.nn.functional.layer_norm(input, shape, weight, bias, eps)


def _routed(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
    route: Route | None = None,
) -> Tensor:
    _checks.check_tensor(checks.OP, "input", input)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            _checks.check_tensor(checks.OP, name, parameter)
    checks.check_eps(eps)
    if route is None:
        route = _routing.route(input, weight, bias)
    input, weight, bias, kernel_dtype, out_dtype = _settle_dtypes(input, weight, bias, out_dtype)

    if route is Route.STOCK:
        output = _stock(input, normalized_shape, weight, bias, eps, kernel_dtype)
    else:
        dims = checks.count_dims(input, normalized_shape)
        checks.check_operands(input, dims, weight, bias)
        if route is Route.REGISTERED:
            output = ops.registered_forward(input, dims, weight, bias, eps, kernel_dtype)[0]
        else:
            output = reference.layer_norm(input, dims, weight, bias, eps, kernel_dtype)
    return output if output.dtype is out_dtype else output.to(out_dtype)


_routing.define_public_op(
    "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-05, *, ScalarType? out_dtype=None) -> Tensor",
    _routed,
)
