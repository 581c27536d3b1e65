"""The public gated norm, and the registered op of the same name."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager, scripting
from torch_ops._core.registration import define_public_op
from torch_ops._ops.norm.gated.op import normalize


@scripting.scripted_as(scripting.gated_rms_norm)
def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: str = "silu",
    gate_first: bool = False,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """Applies `rms_norm` and multiplies by an activated gate, in one pass over memory.

        output = rms_norm(input, normalized_shape, weight, eps) * activation(gate)

    With `gate_first`, the gate is applied before the norm:

        output = rms_norm(input * activation(gate), normalized_shape, weight, eps)

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        gate: A tensor of the input's shape and dtype, which may be a slice of a wider tensor. The
            dtypes may differ if one is float32 and the other has 16 bits.
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`, or one that broadcasts as in
            `layer_norm`. It may have any floating dtype.
        eps: A number that is added to the mean square. None means the epsilon of float32, or of
            float64 for a float64 input.
        activation: "silu" or "sigmoid".
        gate_first: Whether to multiply by the gate before the norm, as Mamba 2 does.
        out_dtype: The output's dtype. The default is the input's. Under CUDA autocast it is the
            dtype that torch's RMS norm returns.
        weight_offset: A number that is added to the weight, if there is one. With 1.0 the factor is
            `1 + weight`.

    Returns:
        A contiguous tensor of the input's shape.

    Example:
        >>> x, gate = torch.tensor([[1.0, -7.0]]), torch.zeros(1, 2)
        >>> torch_ops.gated_rms_norm(x, gate, 2, activation="sigmoid")
        tensor([[ 0.1000, -0.7000]])
    """
    call = (
        input,
        gate,
        normalized_shape,
        weight,
        eps,
        activation,
        gate_first,
        out_dtype,
        weight_offset,
    )
    output: Tensor | None = None if is_dynamo_compiling() else eager.layer.gated_norm(*call)
    return normalize(*call) if output is None else output


define_public_op(
    "gated_rms_norm(Tensor input, Tensor gate, SymInt[] normalized_shape, Tensor? weight=None, "
    'float? eps=None, *, str activation="silu", bool gate_first=False, ScalarType? out_dtype=None, '
    "float weight_offset=0.0) -> Tensor",
    normalize,
)
