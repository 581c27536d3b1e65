"""The public layer and RMS norms, and the registered ops of the same names.

Each function first offers the call to the C++ eager layer, which returns None if it does not handle
the call. Dynamo cannot trace that layer, so compiled code skips it.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import checks, eager, fx, routing, scripting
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

        output = (input - mean) / sqrt(var + eps) * (weight + weight_offset) + bias

    The mean and the biased variance are taken over the normalized dimensions. The arithmetic is
    done in float32, or in float64 for a float64 input.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides. It is not copied.
        normalized_shape: The sizes of the dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`. It may instead have as many
            dimensions as the input, and broadcast against it. It has the input's dtype, or is
            float32 if the input has 16 bits.
        bias: An optional offset. It follows the same rules as the weight, and has the same dtype.
        eps: A number that is added to the variance.
        dim: The first of the normalized dimensions. If it is given, the output keeps the input's
            memory format. By default the trailing dimensions are normalized, and the output has the
            strides that torch would give it.
        out_dtype: The output's dtype. The default is the input's, or float32 under CUDA autocast.
        weight_offset: A number that is added to the weight, if there is one. With 1.0 the factor is
            `1 + weight`.
        save_output: Whether to save the output for the backward pass instead of the input, which
            can then be freed. The output must not be changed in place.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> torch_ops.layer_norm(torch.tensor([[1.0, 2.0, 3.0]]), 3)
        tensor([[-1.2247,  0.0000,  1.2247]])
        >>> images = torch.randn(2, 64, 8, 8)
        >>> torch_ops.layer_norm(images, 64, dim=1).shape  # over the channels
        torch.Size([2, 64, 8, 8])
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
        None,
    )
    output: Tensor | None = None if is_dynamo_compiling() else eager.layer.norm(*call, True)
    return normalize("layer_norm", *call) if output is None else output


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

        output = input / sqrt(mean(input ** 2) + eps) * (weight + weight_offset)

    The mean is taken over the normalized dimensions. The arithmetic is done in float32, or in
    float64 for a float64 input.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        normalized_shape: The sizes of the dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`, or one that broadcasts as in
            `layer_norm`. It may have any floating dtype.
        eps: A number that is added to the mean square. None means the epsilon of float32, or of
            float64 for a float64 input.
        dim: The first of the normalized dimensions. By default they are the trailing ones.
        out_dtype: The output's dtype. The default is the input's. Under CUDA autocast it is the
            dtype that torch's RMS norm returns.
        weight_offset: A number that is added to the weight, if there is one. With 1.0 the factor is
            `1 + weight`.
        save_output: Whether to save the output for the backward pass instead of the input, which
            can then be freed. The output must not be changed in place.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> torch_ops.rms_norm(torch.tensor([[1.0, -7.0]]), 2)
        tensor([[ 0.2000, -1.4000]])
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
        None,
    )
    output: Tensor | None = None if is_dynamo_compiling() else eager.layer.norm(*call, False)
    return normalize("rms_norm", *call) if output is None else output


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
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds a residual to `input` and applies `layer_norm` to the sum, in one pass over memory.

        summed = input + residual  # or with a gate, input * gate + residual
        output = layer_norm(summed, normalized_shape, weight, bias, eps)

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        residual: A tensor of the input's shape and dtype. The dtypes may differ if one is float32
            and the other has 16 bits.
        normalized_shape: The sizes of the dimensions to normalize over.
        weight: An optional factor, as in `layer_norm`. Its dtype must go with that of `input`.
        bias: An optional offset, as in `layer_norm`.
        eps: A number that is added to the variance.
        dim: The first of the normalized dimensions. By default they are the trailing ones.
        out_dtype: The dtype of `output`. The default is the input's, or float32 under CUDA
            autocast.
        weight_offset: A number that is added to the weight, if there is one. With 1.0 the factor is
            `1 + weight`.
        gate: An optional factor for `input`, of shape `normalized_shape`. It may instead have as
            many dimensions as the input, and broadcast against it. It has the input's dtype or is
            float32, and does not change the dtype of `summed`.

    Returns:
        The pair `(output, summed)`. Both have the input's shape, and gradients flow through both.
        `summed` has the wider of the dtypes of `input` and `residual`.

    Example:
        >>> x, residual = torch.tensor([[1.0, 1.0, 1.0]]), torch.tensor([[0.0, 1.0, 2.0]])
        >>> torch_ops.add_layer_norm(x, residual, 3)
        (tensor([[-1.2247,  0.0000,  1.2247]]), tensor([[1., 2., 3.]]))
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
        gate,
    )
    output: _Pair | None = None if is_dynamo_compiling() else eager.layer.norm(*call, True)
    return normalize("add_layer_norm", *call) if output is None else output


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
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds a residual to `input` and applies `rms_norm` to the sum, in one pass over memory.

        summed = input + residual  # or with a gate, input * gate + residual
        output = rms_norm(summed, normalized_shape, weight, eps)

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        residual: A tensor of the input's shape and dtype. The dtypes may differ if one is float32
            and the other has 16 bits.
        normalized_shape: The sizes of the dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`, or one that broadcasts as in
            `layer_norm`. It may have any floating dtype.
        eps: A number that is added to the mean square. None means the epsilon of float32, or of
            float64 for a float64 input.
        dim: The first of the normalized dimensions. By default they are the trailing ones.
        out_dtype: The dtype of `output`. The default is the dtype that `rms_norm(input)` has.
        weight_offset: A number that is added to the weight, if there is one. With 1.0 the factor is
            `1 + weight`.
        gate: An optional factor for `input`, of shape `normalized_shape`. It may instead have as
            many dimensions as the input, and broadcast against it. It has the input's dtype or is
            float32, and does not change the dtype of `summed`.

    Returns:
        The pair `(output, summed)`. Both have the input's shape, and gradients flow through both.
        `summed` has the wider of the dtypes of `input` and `residual`.

    Example:
        >>> x, residual = torch.randn(4, 64, dtype=torch.bfloat16), torch.randn(4, 64)
        >>> output, summed = torch_ops.add_rms_norm(x, residual, 64)
        >>> output.dtype, summed.dtype
        (torch.bfloat16, torch.float32)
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
        gate,
    )
    output: _Pair | None = None if is_dynamo_compiling() else eager.layer.norm(*call, False)
    return normalize("add_rms_norm", *call) if output is None else output


def norm(
    input: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    weight_offset: float,
    centered: bool,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    """Computes any of the four norms above with `dim=-1`, for `accelerate`.

    It returns the output, and the sum if there is a residual. An RMS norm may have a bias here.
    """
    operands = input, residual, input.size(-1), weight, bias
    call = *operands, eps, -1, out_dtype, weight_offset, False, gate
    result = None if is_dynamo_compiling() else eager.layer.norm(*call, centered)
    if result is None:
        tensors = input, residual, gate, weight, bias
        if fx.has_proxy(*tensors):
            recorded = fx.record(norm, (*tensors, eps, weight_offset, centered, out_dtype), {})
            return recorded[0], None if residual is None else recorded[1]
        name = "layer_norm" if centered else "rms_norm"
        if gate is not None:
            checks.check_tensor(f"add_{name}", "residual", residual)
        result = normalize(name if residual is None else f"add_{name}", *call)
    return (result, None) if residual is None else result


def _define_op(function: Callable[..., object]) -> None:
    """Registers `torch.ops.torch_ops.<name>` for one of the four functions above."""
    op = function.__name__
    adds, centered = op.startswith("add_"), op.endswith("layer_norm")

    def routed(*arguments: object, route: routing.Route, **keywords: object) -> object:
        bound = inspect.signature(function).bind(*arguments, **keywords)
        bound.apply_defaults()
        named: dict[str, Any] = {"residual": None, "bias": None, **bound.arguments}
        if adds:  # The dispatcher accepts None even for an argument that is not optional.
            checks.check_tensor(op, "residual", named["residual"])
        return normalize(op, **named, route=route)

    residual = "Tensor residual, " if adds else ""
    rest = "Tensor? bias=None, float eps=1e-05" if centered else "float? eps=None"
    last = "Tensor? gate=None) -> (Tensor, Tensor)" if adds else "bool save_output=False) -> Tensor"
    define_public_op(
        f"{op}(Tensor input, {residual}SymInt[] normalized_shape, Tensor? weight=None, {rest}, *, "
        f"ScalarType? out_dtype=None, int? dim=None, float weight_offset=0.0, {last}",
        routed,
    )


for _function in (layer_norm, rms_norm, add_layer_norm, add_rms_norm):
    _define_op(_function)
