"""The public RoPE, the registered op of the same name, and the form that `accelerate` calls."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager, fx, scripting
from torch_ops._core.registration import define_public_op
from torch_ops._ops.rope import op


@scripting.scripted_as(scripting.rope)
def rope(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Applies a rotary position embedding to the last dimension of `input`, in one pass.

        x = input[..., :R]
        output[..., :R] = x * cos + rotate(x) * sin
        output[..., R:] = input[..., R:]

    R is the last dimension of `cos`, and `rotate` maps each pair (a, b) of elements to (-b, a). The
    arithmetic is done in float32, or in float64 for a float64 input. The backward pass saves only
    `cos` and `sin`, unless they require a gradient themselves.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides. Its last dimension
            is an attention head.
        cos: The cosines, in any floating dtype and with any strides. The last dimension is even,
            and at most that of the input. The others broadcast against the input's.
        sin: The sines, with the shape and the dtype of `cos`.
        interleaved: Whether the pairs are the elements (2i, 2i + 1), as in GPT-J and Flux. By
            default they are (i, i + R / 2), as in Llama.
        out_dtype: The output's dtype. The default is the input's, also under autocast.

    Returns:
        A tensor with the shape and the strides of `torch.empty_like(input)`.

    Example:
        >>> x = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
        >>> cos, sin = torch.zeros(1, 4), torch.ones(1, 4)  # a quarter turn
        >>> torch_ops.rope(x, cos, sin)
        tensor([[-3., -4.,  1.,  2.]])
        >>> torch_ops.rope(x, cos[:, :2], sin[:, :2], interleaved=True)
        tensor([[-2.,  1.,  3.,  4.]])
    """
    call = input, cos, sin, interleaved, False, out_dtype
    output = None if is_dynamo_compiling() else eager.layer.rope(*call)
    return op.rotate(*call) if output is None else output


def rotate(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    per_pair: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Computes `rope`. With `per_pair`, the tables have one entry for each pair of elements."""
    call = input, cos, sin, interleaved, per_pair, out_dtype
    output = None if is_dynamo_compiling() else eager.layer.rope(*call)
    return fx.record_or_serve(rotate, op.rotate, call) if output is None else output


define_public_op(
    "rope(Tensor input, Tensor cos, Tensor sin, *, bool interleaved=False, "
    "ScalarType? out_dtype=None) -> Tensor",
    op.rotate,
)
