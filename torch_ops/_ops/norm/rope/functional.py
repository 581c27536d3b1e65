"""The public RMS norm with RoPE, its registered op, and the form that `accelerate` calls."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager, fx, scripting
from torch_ops._core.registration import define_public_op
from torch_ops._ops.norm.rope.op import over_dims, over_shape


@scripting.scripted_as(scripting.rms_norm_rope)
def rms_norm_rope(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Applies `rms_norm` and then `rope` to queries or keys, in one pass over memory.

        output = rope(rms_norm(input, normalized_shape, weight, eps), cos, sin)

    The arithmetic is done in float32, or in float64 for a float64 input, and nothing is rounded
    between the two steps.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides. Its last dimension
            is an attention head.
        cos: The cosines, as in `rope`.
        sin: The sines, with the shape and the dtype of `cos`.
        normalized_shape: The sizes of the last one or two dimensions. With `(D,)` each head is
            normalized by itself, as in Qwen3 and Flux. With `(heads, D)` the heads of a token are
            normalized together, as in Wan and OLMo 2.
        weight: An optional factor of shape `normalized_shape`. It may have any floating dtype.
        eps: A number that is added to the mean square. None means the epsilon of float32, or of
            float64 for a float64 input.
        interleaved: Whether the pairs that are rotated are neighbouring elements, as in `rope`.
        weight_offset: A number that is added to the weight, if there is one. With 1.0 the factor is
            `1 + weight`.
        out_dtype: The output's dtype. The default is the input's, also under autocast.

    Returns:
        A tensor with the shape and the strides of `torch.empty_like(input)`.

    Example:
        >>> cos, sin = torch.zeros(1, 2), torch.ones(1, 2)  # a quarter turn
        >>> torch_ops.rms_norm_rope(torch.tensor([[1.0, -7.0]]), cos, sin, 2)
        tensor([[1.4000, 0.2000]])
    """
    shared = weight, eps, weight_offset, interleaved
    if not is_dynamo_compiling():
        output = eager.layer.rms_norm_rope(
            input, cos, sin, None, *shared, False, out_dtype, normalized_shape
        )
        if output is not None:
            return output
    return over_shape(input, cos, sin, normalized_shape, *shared, out_dtype)


def normalize_and_rotate(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    dims: int,
    weight: Tensor | None,
    eps: float | None,
    weight_offset: float,
    interleaved: bool,
    per_pair: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Computes `rms_norm_rope` over the last `dims` dimensions, which are one or two.

    With `per_pair`, the tables have one entry for each pair of elements.
    """
    call = input, cos, sin, dims, weight, eps, weight_offset, interleaved, per_pair, out_dtype
    output = None if is_dynamo_compiling() else eager.layer.rms_norm_rope(*call, None)
    return fx.record_or_serve(normalize_and_rotate, over_dims, call) if output is None else output


define_public_op(
    "rms_norm_rope(Tensor input, Tensor cos, Tensor sin, SymInt[] normalized_shape, "
    "Tensor? weight=None, float? eps=None, *, bool interleaved=False, float weight_offset=0.0, "
    "ScalarType? out_dtype=None) -> Tensor",
    over_shape,
)
