"""The KL divergence between rows of logits, and its gradient. Distillation is its only caller."""

import torch
from torch import Tensor

from torch_ops._core import native, routing
from torch_ops._core.checks import compute_dtype


def reference(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns KL(softmax(target) ‖ softmax(input)) for each row, and the gradient of their sum."""
    found, expected = (x.log_softmax(-1, dtype=compute_dtype(x.dtype)) for x in (input, target))
    chances = expected.exp()
    terms = torch.where(chances == 0, 0, chances * (expected - found))
    return terms.sum(-1), (found.exp() - chances).to(input.dtype)


def divergences(input: Tensor, target: Tensor, grad: Tensor | None = None) -> Tensor:
    """Returns the divergence of each row, which autograd does not follow.

    Args:
        input: The logits that are measured, as a contiguous matrix.
        target: The logits that they should equal, in the same form and dtype.
        grad: Where to write the gradient with respect to `input`. It may be `input` itself.
    """
    if routing.runs_eagerly(input, target, grad):
        output = input.new_empty(len(input), dtype=compute_dtype(input.dtype))
        native.divergence_into(input, target, output, grad)
        return output
    output, found = reference(input, target)
    if grad is not None:
        grad.copy_(found)
    return output
