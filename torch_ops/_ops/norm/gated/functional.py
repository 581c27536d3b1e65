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
    """Computes `rms_norm(input) * activation(gate)` in one pass, as a contiguous tensor.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        gate: It has the input's shape and dtype, or one of the two is float32 and the other has 16
            bits. It may be a slice of a wider tensor.
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        weight: An optional factor of shape `normalized_shape`, or one that broadcasts as in
            `layer_norm`. It may have any floating dtype.
        eps: Added to the mean square. None is the epsilon of float32, or of float64 for a float64
            input.
        activation: "silu" or "sigmoid".
        gate_first: Computes `rms_norm(input * activation(gate))` instead.
        out_dtype: The result's dtype. By default the input's, or under CUDA autocast that of
            torch's RMS norm.
        weight_offset: Added to the weight, if there is one: 1.0 multiplies by `1 + weight`.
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
    served: Tensor | None = None if is_dynamo_compiling() else eager.layer.gated_norm(*call)
    return normalize(*call) if served is None else served


define_public_op(
    "gated_rms_norm(Tensor input, Tensor gate, SymInt[] normalized_shape, Tensor? weight=None, "
    'float? eps=None, *, str activation="silu", bool gate_first=False, ScalarType? out_dtype=None, '
    "float weight_offset=0.0) -> Tensor",
    normalize,
)
