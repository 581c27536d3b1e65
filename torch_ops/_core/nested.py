"""Lets an op that works along the last dimensions run on a nested tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_one_block(input: Any) -> bool:
    """Tells whether a nested tensor's components are the consecutive rows of `input.values()`."""
    return bool(
        input.layout is torch.jagged
        and input.ndim > 2
        and input.lengths() is None
        # This holds only if the second dimension is the ragged one.
        and input.values().shape[1:] == input.shape[2:]
    )


def map_components(function: Callable[[Tensor], Tensor], input: Any) -> Tensor:
    """Applies `function` to each component, or if possible to all of them as one dense tensor.

    Either way, its argument has one dimension less than the nested tensor.
    """
    if is_one_block(input):
        return torch.nested.nested_tensor_from_jagged(function(input.values()), input.offsets())
    components = [function(component) for component in input.unbind()]
    return torch.nested.as_nested_tensor(components, layout=input.layout)
