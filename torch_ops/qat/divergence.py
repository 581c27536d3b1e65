"""The KL divergence between two models' next tokens, from a few rows of their logits at a time.

All the logits of a batch can take more memory than the model. So a model's prediction is kept as
the operands of its output layer, and is multiplied out in chunks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.divergence import divergences

LOGITS_IN_A_CHUNK = 2**27


@dataclass(frozen=True)
class Prediction:
    """Stands for the logits `cap * tanh(scale * linear(hidden, weight, bias) / cap)`.

    `hidden` has a row for each token. Without a `weight` it holds the logits themselves.
    """

    hidden: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else self.weight.shape[0]

    def logits(self, rows: slice) -> Tensor:
        if self.weight is None:  # A token that is ruled out by -inf would make the sums NaN.
            return self.hidden[rows].clamp(min=torch.finfo(self.hidden.dtype).min)
        logits = linear(self.hidden[rows], self.weight, self.bias)
        if self.scale == 1 and self.cap is None:
            return logits
        logits = logits.to(compute_dtype(logits.dtype))
        if self.cap is None:
            return logits.mul_(self.scale)
        return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)


def _chunks(
    student: Prediction, teacher: Prediction, most: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields some rows, and both models' logits for them, which are new tensors of one dtype."""
    if student.vocabulary != teacher.vocabulary:
        raise ValueError(
            f"torch_ops.qat: the model predicts {student.vocabulary} tokens, but the one that it "
            f"is compared with predicts {teacher.vocabulary}: they need the same vocabulary"
        )
    size = max(1, most // student.vocabulary)
    for start in range(0, len(student.hidden), size):
        rows = slice(start, start + size)
        yield rows, *_alike(student.logits(rows), teacher.logits(rows))


def _alike(logits: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(logits.dtype, expected.dtype)
    return logits.to(dtype).contiguous(), expected.to(logits.device, dtype).contiguous()


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=compute_dtype(logits.dtype))


class _Divergence(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        student: Prediction,
        teacher: Prediction,
        learns: bool,
    ) -> Tensor:
        wide = compute_dtype(hidden.dtype)
        grads = [
            torch.zeros_like(operand, dtype=wide)
            if operand is not None and learns and needs
            else None
            for operand, needs in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        grad_hidden, grad_weight, grad_bias = grads
        total = hidden.new_zeros((), dtype=wide)
        for rows, logits, expected in _chunks(student, teacher, LOGITS_IN_A_CHUNK):
            if not learns:
                total += divergences(logits, expected).sum()
                continue
            grad = logits if student.cap is None else torch.empty_like(logits)
            total += divergences(logits, expected, grad).sum()
            if student.cap is not None:  # The derivative of tanh is 1 - tanh².
                grad *= logits.div_(student.cap).square_().neg_().add_(1)
            grad = grad.to(hidden.dtype)
            if grad_hidden is not None:
                grad_hidden[rows] = grad if weight is None else grad @ weight
            if grad_weight is not None:
                grad_weight += grad.T @ hidden[rows]
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=wide)
            del logits, expected, grad  # before the next chunk is made
        ctx.save_for_backward(*grads)
        ctx.scale = student.scale
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_total * ctx.scale
        return *(None if g is None else g * factor for g in ctx.saved_tensors), None, None, None


def summed(student: Prediction, teacher: Prediction) -> Tensor:
    """Returns KL(teacher ‖ student), summed over the tokens. Only the student gets gradients."""
    operands = student.hidden, student.weight, student.bias
    with torch.autocast(student.hidden.device.type, enabled=False):
        total: Tensor = _Divergence.apply(*operands, student, teacher, torch.is_grad_enabled())
    return total


@torch.no_grad()
def statistics(student: Prediction, teacher: Prediction, targets: Tensor) -> Tensor:
    """Returns four sums over the tokens.

    They are the divergence, the number of tokens on which both models' first choices agree, and the
    negative log-likelihood of `targets` under the student and under the teacher.
    """
    totals = torch.zeros(4, dtype=torch.float64, device=student.hidden.device)
    with torch.autocast(totals.device.type, enabled=False):
        # The chunks are smaller than in training, because their logarithms need room too.
        for rows, *logits in _chunks(student, teacher, LOGITS_IN_A_CHUNK // 2):
            totals[0] += divergences(*logits).sum()
            found, expected = map(_log_softmax, logits)
            chosen = targets[rows, None].to(totals.device)
            totals[1] += (found.argmax(-1) == expected.argmax(-1)).sum()
            totals[2] -= found.gather(-1, chosen).sum()
            totals[3] -= expected.gather(-1, chosen).sum()
    return totals
