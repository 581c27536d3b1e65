"""The gated add with no norm after it. It is not public, and `accelerate` calls it."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager, fx
from torch_ops._ops.gated_add.op import add


def gated_add(input: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
    """Returns `residual + input * gate`, as a contiguous tensor.

    The gate broadcasts against the input, and has its dtype or is float32. The result has the wider
    of the dtypes of `input` and `residual`.
    """
    call = input, gate, residual
    output = None if is_dynamo_compiling() else eager.layer.gated_add(*call)
    return fx.record_or_serve(gated_add, add, call) if output is None else output
