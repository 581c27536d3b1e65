"""The public group norm, and the registered op of the same name."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager, scripting
from torch_ops._core.registration import define_public_op
from torch_ops._ops.norm.group.op import normalize


@scripting.scripted_as(scripting.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Normalizes groups of channels, as `torch.nn.functional.group_norm` does.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor of shape (N, C, ...). A channels-last
            one gives a channels-last result, and any other a contiguous one.
        num_groups: It divides C.
        weight: An optional factor of shape (C,). It has the input's dtype, or is float32 beside a
            16-bit input.
        bias: An optional offset, with the weight's shape and dtype.
        eps: Added to the variance.
        activation: None, or "silu" to apply that before the result is rounded.
        out_dtype: The result's dtype. By default the input's, or float32 under CUDA autocast.
    """
    call = input, num_groups, weight, bias, eps, activation, out_dtype
    served: Tensor | None = None if is_dynamo_compiling() else eager.layer.group_norm(*call)
    return normalize(*call) if served is None else served


define_public_op(
    "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-05, *, str? activation=None, ScalarType? out_dtype=None) -> Tensor",
    normalize,
)
