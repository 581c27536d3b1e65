"""Checks the arguments of RoPE. `op` is the name of the public function, for messages."""

import torch
from torch import Tensor

from torch_ops._core import checks
from torch_ops._ops.rope.reference import Options


def check_types(op: str, input: Tensor, cos: Tensor, sin: Tensor, options: Options) -> None:
    for name, tensor in (("input", input), ("cos", cos), ("sin", sin)):
        checks.check_tensor(op, name, tensor)
        checks.check_floating(op, name, tensor.dtype)
    checks.check_flag(op, "interleaved", options.interleaved)
    checks.check_flag(op, "per_pair", options.per_pair)


def check_tables(op: str, input: Tensor, cos: Tensor, sin: Tensor, options: Options) -> None:
    """Checks that the tables go with each other, and with the input."""
    if not input.is_nested:  # Torch's ops check a nested tensor's other dimensions themselves.
        checks.check_strided(op, input=input, cos=cos, sin=sin)
        if input.ndim == 0 or cos.ndim == 0:
            name = "cos" if input.ndim else "input"
            checks.reject(op, f"{name} must have at least one dimension")
        checks.check_shape(op, "sin", sin, tuple(cos.shape))
        if not checks.broadcasts_to(cos.shape[:-1], input.shape[:-1]):
            checks.reject(
                op,
                f"cos of shape {list(cos.shape)} does not broadcast against the leading dimensions "
                f"of input, whose shape is {list(input.shape)}",
            )
    checks.check_beside(op, "cos", cos, input)
    checks.check_beside(op, "sin", sin, input)
    checks.check_dtype(op, "sin", sin, cos.dtype)
    width = options.rotated_width(cos)
    if width % 2 or width > input.size(-1):
        checks.reject(
            op,
            f"the last dimension of cos must cover an even number of elements, and at most "
            f"the {input.size(-1)} of a head of input, but it covers {width}",
        )


def for_kernels(table: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a table, unless the kernels can read it beside an input of this dtype."""
    return table if table.dtype is dtype else table.to(checks.compute_dtype(dtype))
