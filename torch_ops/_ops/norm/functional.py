"""The public norm functions, and the registered ops of the same names."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import checks, eager, routing, scripting
from torch_ops._core.registration import define_public_op
from torch_ops._ops.norm.op import normalize

_Pair = tuple[Tensor, Tensor]


@scripting.scripted_as(scripting.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    save_output: bool = False,
) -> Tensor:
    """Normalizes `input` to zero mean and unit variance, as `torch.nn.functional.layer_norm` does.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides. It is not copied.
        normalized_shape: The sizes of the dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`. It has the input's dtype, or is
            float32 beside a 16-bit input. It may also have the input's number of dimensions, and
            broadcast against it.
        bias: An optional offset, likewise, and in the weight's dtype.
        eps: Added to the variance.
        dim: The first of the normalized dimensions. The result then keeps the input's memory
            format. By default they are the trailing ones, and the result has torch's strides.
        out_dtype: The result's dtype. By default the input's, or float32 under CUDA autocast.
        weight_offset: Added to the weight, if there is one: 1.0 multiplies by `1 + weight`.
        save_output: The backward pass works from the output, so that the input can be freed.
    """
    call = (
        input,
        None,
        normalized_shape,
        weight,
        bias,
        eps,
        dim,
        out_dtype,
        weight_offset,
        save_output,
    )
    served: Tensor | None = None if is_dynamo_compiling() else eager.layer.norm(*call, True)
    return normalize("layer_norm", *call) if served is None else served


@scripting.scripted_as(scripting.rms_norm)
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    save_output: bool = False,
) -> Tensor:
    """Divides `input` by its root mean square, as `torch.nn.functional.rms_norm` does.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        normalized_shape: The sizes of the dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`, or one that broadcasts as in
            `layer_norm`. It may have any floating dtype.
        eps: Added to the mean square. None is the epsilon of float32, or of float64 for a float64
            input.
        dim: The first of the normalized dimensions. By default they are the trailing ones.
        out_dtype: The result's dtype. By default the input's, or under CUDA autocast that of
            torch's RMS norm.
        weight_offset: Added to the weight, if there is one: 1.0 multiplies by `1 + weight`.
        save_output: The backward pass works from the output, so that the input can be freed.
    """
    call = (
        input,
        None,
        normalized_shape,
        weight,
        None,
        eps,
        dim,
        out_dtype,
        weight_offset,
        save_output,
    )
    served: Tensor | None = None if is_dynamo_compiling() else eager.layer.norm(*call, False)
    return normalize("rms_norm", *call) if served is None else served


@scripting.scripted_as(scripting.add_layer_norm)
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Computes `summed = input + residual` and its `layer_norm` in one pass.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        residual: It has the input's shape and dtype, or one of the two is float32 and the other has
            16 bits.
        normalized_shape: The sizes of the dimensions to normalize over.
        weight: An optional factor, as in `layer_norm`. Its dtype goes by that of `input`.
        bias: An optional offset, likewise.
        eps: Added to the variance.
        dim: The first of the normalized dimensions. By default they are the trailing ones.
        out_dtype: The normalized tensor's dtype. By default the input's, or float32 under CUDA
            autocast.
        weight_offset: Added to the weight, if there is one: 1.0 multiplies by `1 + weight`.

    Returns:
        The normalized tensor, and `summed` in the wider of the two dtypes. Gradients flow through
        both.
    """
    if residual is None:
        checks.reject_type("add_layer_norm", "residual", "a tensor", residual)
    call = (
        input,
        residual,
        normalized_shape,
        weight,
        bias,
        eps,
        dim,
        out_dtype,
        weight_offset,
        False,
    )
    served: _Pair | None = None if is_dynamo_compiling() else eager.layer.norm(*call, True)
    return normalize("add_layer_norm", *call) if served is None else served


@scripting.scripted_as(scripting.add_rms_norm)
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Computes `summed = input + residual` and its `rms_norm` in one pass.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        residual: It has the input's shape and dtype, or one of the two is float32 and the other has
            16 bits.
        normalized_shape: The sizes of the dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`, or one that broadcasts as in
            `layer_norm`. It may have any floating dtype.
        eps: Added to the mean square. None is the epsilon of float32, or of float64 for a float64
            input.
        dim: The first of the normalized dimensions. By default they are the trailing ones.
        out_dtype: The normalized tensor's dtype. By default that of `rms_norm(input)`.
        weight_offset: Added to the weight, if there is one: 1.0 multiplies by `1 + weight`.

    Returns:
        The normalized tensor, and `summed` in the wider of the two dtypes. Gradients flow through
        both.
    """
    if residual is None:
        checks.reject_type("add_rms_norm", "residual", "a tensor", residual)
    call = (
        input,
        residual,
        normalized_shape,
        weight,
        None,
        eps,
        dim,
        out_dtype,
        weight_offset,
        False,
    )
    served: _Pair | None = None if is_dynamo_compiling() else eager.layer.norm(*call, False)
    return normalize("add_rms_norm", *call) if served is None else served


def _define_op(function: Callable[..., Any]) -> None:
    op = function.__name__
    adds, centered = op.startswith("add_"), op.endswith("layer_norm")

    def routed(*arguments: Any, route: routing.Route, **keywords: Any) -> Any:
        bound = inspect.signature(function).bind(*arguments, **keywords)
        bound.apply_defaults()
        named: dict[str, Any] = {"residual": None, "bias": None, **bound.arguments}
        if adds:  # the dispatcher lets None pass for a tensor
            checks.check_tensor(op, "residual", named["residual"])
        return normalize(op, **named, route=route)

    residual = "Tensor residual, " if adds else ""
    rest = "Tensor? bias=None, float eps=1e-05" if centered else "float? eps=None"
    define_public_op(
        f"{op}(Tensor input, {residual}SymInt[] normalized_shape, Tensor? weight=None, {rest}, *, "
        "ScalarType? out_dtype=None, int? dim=None, float weight_offset=0.0"
        + (") -> (Tensor, Tensor)" if adds else ", bool save_output=False) -> Tensor"),
        routed,
    )


for _function in (layer_norm, rms_norm, add_layer_norm, add_rms_norm):
    _define_op(_function)
