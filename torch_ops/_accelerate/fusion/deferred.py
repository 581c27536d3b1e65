"""Values that only note their operands, until their result is needed or a fusion takes them over.

The `Fuser` makes these, and has checked that the kernels take their operands.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._accelerate.fusion.values import Pattern
from torch_ops._accelerate.norms import Formula, cast_parameters
from torch_ops._core.checks import compute_dtype
from torch_ops._ops.gated_add.functional import gated_add
from torch_ops._ops.norm.functional import norm

# For each pattern that a module has come to: None if it was fused, and else the reason.
Outcomes = dict[Pattern, str | None]


def note(outcomes: Outcomes, pattern: Pattern, reason: str | None = None) -> None:
    if not is_dynamo_compiling():
        outcomes[pattern] = reason


class Deferred:
    """Has the shape and the device of `like`, and answers questions about them as a tensor does."""

    like: Any
    dtype: torch.dtype
    result: Any = None
    is_nested = False

    def compute(self) -> Tensor:
        raise NotImplementedError

    def value(self) -> Tensor:
        if self.result is None:
            self.settle(self.compute())
        result: Tensor = self.result
        return result

    def settle(self, result: Tensor) -> None:
        """Takes the result, and lets go of the operands so that their memory can be freed."""
        if not is_dynamo_compiling():
            self.__dict__.clear()
        self.result = self.like = result
        self.dtype = result.dtype

    @property
    def shape(self) -> Any:
        return self.like.shape

    @property
    def ndim(self) -> Any:
        return self.like.ndim

    @property
    def device(self) -> Any:
        return self.like.device

    @property
    def is_cuda(self) -> Any:
        return self.like.is_cuda

    def size(self, *args: Any, **kwargs: Any) -> Any:
        return self.like.size(*args, **kwargs)

    def dim(self) -> Any:
        return self.like.ndim


def value(x: Any) -> Any:
    return x.value() if isinstance(x, Deferred) else x


def current(x: Any) -> Any:
    """Returns the tensor of a value that has been computed already, and anything else as it is."""
    return x.result if isinstance(x, Deferred) and x.result is not None else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


class Widened(Deferred):
    """A cast from 16 bits to float32, which the kernels do as they read."""

    def __init__(self, source: "Tensor | Sum") -> None:
        self.source = self.like = source
        self.dtype = torch.float32

    def compute(self) -> Tensor:
        return cast(value(self.source), torch.float32)


class Product(Deferred):
    """`like * gate`, where the gate is the same for all the tokens of a sample."""

    def __init__(self, x: Tensor, gate: Tensor, dtype: torch.dtype) -> None:
        self.like, self.gate, self.dtype = x, gate, dtype

    def compute(self) -> Tensor:
        x: Tensor = self.like
        return (x if self.gate.dtype is self.dtype else cast(x, self.dtype)) * self.gate


class Sum(Deferred):
    """`like * gate + residual` in `dtype`, where the gate may be None."""

    def __init__(
        self,
        x: Tensor,
        gate: Tensor | None,
        residual: Tensor,
        dtype: torch.dtype,
        log: Outcomes,
        are_alike: bool = False,
    ) -> None:
        self.like, self.gate, self.residual, self.dtype, self.log = x, gate, residual, dtype, log
        self.are_alike = are_alike  # It has no gate, and the eager layer has checked its terms.

    def operands(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns operands whose sum has the right dtype in a kernel."""
        x, residual = self.like, self.residual
        return x, self.gate, residual if x.dtype is self.dtype else cast(residual, self.dtype)

    def compute(self) -> Tensor:
        x, gate, residual = self.operands()
        if gate is None:
            return x + residual
        if is_dynamo_compiling():  # Inductor can fuse this with more than a norm.
            return cast(x * gate + residual, self.dtype)
        self.log[Pattern.GATED_ADD] = None
        return gated_add(x, gate, residual)


class Normed(Deferred):
    """`norm(source) * (scale + offset) + shift`, where the scale and the shift may be None."""

    scale: Tensor | None = None
    shift: Tensor | None = None
    offset = 0.0
    heads_dim = None  # as in `Viewed`
    # Under torch.compile, this computes a norm that turns out to have no modulation.
    stock: Callable[[], Tensor] | None = None

    def __init__(
        self, source: Tensor | Sum, formula: Formula, dtype: torch.dtype, log: Outcomes
    ) -> None:
        self.source = self.like = source
        self.formula, self.dtype, self.log = formula, dtype, log

    def changed(self, dtype: torch.dtype) -> "Normed":
        other = Normed(self.source, self.formula, dtype, self.log)
        other.scale, other.shift, other.offset = self.scale, self.shift, self.offset
        other.stock = self.stock
        return other

    def parameters(self) -> tuple[Tensor | None, Tensor | None, float]:
        """Returns one weight, bias and offset that stand for the norm's own and the modulation."""
        formula, scale, shift = self.formula, self.scale, self.shift
        if scale is None:
            return formula.weight, formula.bias, formula.weight_offset
        if formula.weight is None and formula.bias is None:
            return scale, shift, self.offset
        real = compute_dtype(self.source.dtype)
        scale = cast(scale, real) + self.offset if self.offset else cast(scale, real)
        if formula.bias is not None:
            shift = formula.bias * scale if shift is None else formula.bias * scale + shift
        if formula.weight is None:
            return scale, shift, 0.0
        if formula.weight_offset:
            return (cast(formula.weight, real) + formula.weight_offset) * scale, shift, 0.0
        return formula.weight * scale, shift, 0.0

    def compute(self) -> Tensor:
        if self.stock is not None and self.scale is None:
            return cast(self.stock(), self.dtype)
        source, formula = current(self.source), self.formula
        weight, bias, offset = self.parameters()
        x, gate, residual = source.operands() if type(source) is Sum else (source, None, None)
        weight, bias = cast_parameters(x.dtype, weight, bias)
        output, summed = norm(
            x, residual, gate, weight, bias, formula.eps, offset, formula.centered, self.dtype
        )
        if summed is not None:
            source.settle(summed)
            note(self.log, Pattern.ADD_NORM)
        if self.scale is not None:
            note(self.log, Pattern.MODULATED_NORM)
        return output


class Viewed(Deferred):
    """A reshape or a transpose of an RMS norm's output. `like` is that view of its input.

    If the reshape has split the normalized dimension, `heads_dim` tells where its first part is.
    """

    def __init__(
        self, base: "Normed | Viewed", method: str, args: Any, x: Tensor, heads_dim: int | None
    ) -> None:
        self.base, self.method, self.args = base, method, args
        self.like, self.heads_dim, self.dtype = x, heads_dim, base.dtype
        self.formula: Formula = base.formula

    def compute(self) -> Tensor:
        result: Tensor = getattr(self.base.value(), self.method)(*self.args)
        return result


class Called(Deferred):
    """The call of a group norm or an activation on `like`, which `kernel` can take further."""

    def __init__(
        self, callee: Any, x: Any, keywords: dict[str, str], kernel: Any, dtype: torch.dtype
    ) -> None:
        self.callee, self.like, self.keywords = callee, x, keywords
        self.kernel, self.dtype = kernel, dtype

    def compute(self) -> Tensor:
        result: Tensor = self.callee(value(self.like), **self.keywords)
        return result


class GroupNormed(Called):
    """Its `kernel` is the norm's replacement."""


class Activated(Called):
    """Its `kernel` is the name of the activation."""


class OnePlus(Deferred):
    def __init__(self, x: Tensor) -> None:
        self.like, self.dtype = x, x.dtype

    def compute(self) -> Tensor:
        result: Tensor = 1 + self.like
        return result


class Half(Deferred):
    """One half of the last dimension of `whole`. A question about its shape computes it."""

    def __init__(self, whole: Tensor, index: int, halves: list[Tensor]) -> None:
        self.whole, self.index, self.halves, self.dtype = whole, index, halves, whole.dtype

    @functools.cached_property
    def like(self) -> Tensor:
        return self.value()

    def compute(self) -> Tensor:
        if not self.halves:  # The two halves share this list, and so one autograd node.
            self.halves.extend(self.whole.chunk(2, dim=-1))
        return self.halves[self.index]
