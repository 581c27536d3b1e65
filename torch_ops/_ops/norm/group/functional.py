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

        output = activation((input - mean) / sqrt(var + eps) * weight + bias)

    The channels of each image are split into `num_groups` groups. The mean and the biased variance
    are taken over all the channels and pixels of a group.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor of shape (N, C, ...).
        num_groups: The number of groups, which must divide C.
        weight: An optional factor of shape (C,). It has the input's dtype, or is float32 if the
            input has 16 bits.
        bias: An optional offset, with the weight's shape and dtype.
        eps: A number that is added to the variance.
        activation: None, or "silu" to apply SiLU before the result is rounded to `out_dtype`.
        out_dtype: The output's dtype. The default is the input's, or float32 under CUDA autocast.

    Returns:
        A tensor of the input's shape. It is channels-last if the input is, and otherwise
        contiguous.

    Example:
        >>> torch_ops.group_norm(torch.tensor([[1.0, 3.0, 10.0, 30.0]]), 2)
        tensor([[-1.0000,  1.0000, -1.0000,  1.0000]])
    """
    call = input, num_groups, weight, bias, eps, activation, out_dtype
    output: Tensor | None = None if is_dynamo_compiling() else eager.layer.group_norm(*call)
    return normalize(*call) if output is None else output


define_public_op(
    "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-05, *, str? activation=None, ScalarType? out_dtype=None) -> Tensor",
    normalize,
)
