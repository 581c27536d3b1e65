"""Lets an op that works along the last dimensions run on a nested tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_one_block(input: Any) -> bool:
    """Whether its components lie one after another, as the rows of `input.values()`."""
    return bool(
        input.layout is torch.jagged
        and input.ndim > 2
        and input.lengths() is None
        and input.values().shape[1:] == input.shape[2:]  # so the second dimension is the ragged one
    )


def map_components(function: Callable[[Tensor], Tensor], input: Any) -> Tensor:
    """`function` is handed tensors with one dimension less: a component, or all at once."""
    if is_one_block(input):
        return torch.nested.nested_tensor_from_jagged(function(input.values()), input.offsets())
    components = [function(component) for component in input.unbind()]
    return torch.nested.as_nested_tensor(components, layout=input.layout)
