"""The calls that stand for a model's arithmetic, norms and activations in rewritten code.

Each takes the operands of one expression, any of which may be deferred. It evaluates the stock
expression unless the operands fit a fusion.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, functional

from torch_ops._accelerate.fusion import activations, members
from torch_ops._accelerate.fusion.activations import Activation
from torch_ops._accelerate.fusion.deferred import (
    Activated,
    Deferred,
    GroupNormed,
    Half,
    Normed,
    OnePlus,
    Outcomes,
    Product,
    Sum,
    Widened,
    current,
    note,
    value,
)
from torch_ops._accelerate.fusion.operands import (
    HALF_DTYPES,
    TENSOR_TYPES,
    go_together,
    is_dense,
    is_in_row_order,
    is_per_sample,
    is_plain,
    is_worth_a_compiled_call,
)
from torch_ops._accelerate.fusion.values import Pattern
from torch_ops._accelerate.libraries.torch_nn import GroupNorm
from torch_ops._accelerate.norms import Formula, Norm, autocast_dtype
from torch_ops._accelerate.replacement import VerificationCache
from torch_ops._core import eager
from torch_ops._ops.activation.functional import act_and_mul, act_and_mul_halves
from torch_ops._ops.norm import dtypes

_OPTIONAL_TENSORS = (*TENSOR_TYPES, type(None))
_AROUND_NORMS = Pattern.MODULATED_NORM, Pattern.NORM_ROPE


def _narrow(x: Any) -> Any:
    """Returns the tensor of `x`, without a cast to float32 that is still pending."""
    return value(x.source if type(x) is Widened else x)


def _promote(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """Returns the dtype of a result, for operands that `go_together`."""
    return a if a is b else torch.float32


class Runtime:
    """Serves the rewritten functions of one module, and notes in `outcomes` what it has fused."""

    def __init__(self, cache: VerificationCache) -> None:
        self.cache = cache
        self.outcomes: Outcomes = {}
        # The class, `forward` and attributes of the last activation module, and what it computes.
        self._known: tuple[object, Activation | None] = None, None

    def value(self, x: Any) -> Any:
        if not isinstance(x, Deferred):
            return x
        return x.value() if x.result is None else x.result

    def compute_and_call(self, waiting: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for a call that might change the operands of the `waiting` values."""
        for x in waiting:
            value(x)
        return callee(*args, **kwargs)

    def cast(self, x: Any, method: str, *args: Any) -> Any:
        """Stands for `x.float()`, `x.to(dtype)` and `x.type_as(other)`."""
        x = current(x)
        target: Any = args[0] if args else torch.float32
        if type(x) in (Tensor, Widened, Sum, Normed):
            is_like = method == "type_as" and isinstance(target, (Tensor, Deferred))
            dtype = target.dtype if is_like and target.device == x.device else target
            if dtype is x.dtype:
                return x
            if type(dtype) is torch.dtype and (result := self._cast(x, dtype)) is not None:
                return result
        return getattr(value(x), method)(*[value(argument) for argument in args])

    def _cast(self, x: Any, dtype: torch.dtype) -> Deferred | None:
        if dtype is torch.float32 and x.dtype in HALF_DTYPES:
            if type(x) is Normed:
                return x.changed(dtype)
            return Widened(x) if type(x) is Sum or is_plain(x) else None
        if x.dtype is torch.float32 and type(x) is Normed and dtype in HALF_DTYPES:
            return x.changed(dtype) if x.source.dtype in (dtype, torch.float32) else None
        if type(x) is Sum and x.like.dtype is dtype and x.residual.dtype is dtype:
            return Sum(x.like, x.gate, x.residual, dtype, self.outcomes)
        return None

    def one_plus(self, x: Any, one: float) -> Any:
        x = value(x)
        return OnePlus(x) if is_plain(x) else x + one

    def divide(self, x: Any, number: Any) -> Any:
        """Stands for the division of a new tensor, which the blocks of diffusers do by 1."""
        return x if type(number) in (int, float) and number == 1 and is_plain(x) else x / number

    def add_now(self, a: Any, b: Any) -> Any:
        if isinstance(a, Deferred):
            a = a.value() if a.result is None else a.result
        return a + (b.value() if isinstance(b, Deferred) else b)

    def add(self, a: Any, b: Any) -> Any:
        if not is_dynamo_compiling() and eager.layer.are_alike(a, b):
            return Sum(a, None, b, a.dtype, self.outcomes, are_alike=True)
        a, b = current(a), current(b)
        result: Deferred | None
        if type(a) is Normed and a.scale is not None:
            result = self._shift(a, value(b))
        elif type(b) is Normed and b.scale is not None:
            result = self._shift(b, value(a))
        else:
            result = self._sum(a, b)
        return value(a) + value(b) if result is None else result

    def _shift(self, normed: Normed, shift: Any) -> Normed | None:
        scale: Any = normed.scale
        if normed.shift is not None or not is_plain(shift) or shift.shape != scale.shape:
            return None
        if not (go_together(shift, normed.like) and go_together(shift, scale)):
            return None
        result = normed.changed(_promote(normed.dtype, shift.dtype))
        result.shift = shift
        return result

    def _sum(self, a: Any, b: Any) -> Sum | None:
        term, other = (b, a) if type(b) is Product else (a, b)
        x, gate = (term.like, term.gate) if type(term) is Product else (_narrow(term), None)
        residual = _narrow(other)
        if not (is_plain(x) and is_plain(residual)) or x.shape != residual.shape:
            return None
        # Torch gives a sum the layout of its first term, and the kernels that of `x`.
        keeps_layout = is_in_row_order(x) and (term is a or is_in_row_order(residual))
        if not (keeps_layout and go_together(x, residual)):
            return None
        return Sum(x, gate, residual, _promote(term.dtype, other.dtype), self.outcomes)

    def multiply(self, a: Any, b: Any) -> Any:
        is_activated = type(a) is Activated and a.result is None and not is_dynamo_compiling()
        if is_activated and eager.layer.are_alike(a.like, b):
            self.outcomes[Pattern.GATED_ACTIVATION] = None
            return act_and_mul(a.like, b, activation=a.kernel)
        a, b = current(a), current(b)
        first, second = (b, a) if type(b) in (Activated, Normed) else (a, b)
        result: Tensor | Deferred | None
        if type(first) is Activated:
            result = self._gate(first, second)
        elif type(first) is Normed:
            result = self._scale(first, second)
        else:
            result = self._product(a, b)
            result = self._product(b, a) if result is None else result
        return value(a) * value(b) if result is None else result

    def _product(self, a: Any, b: Any) -> Product | None:
        x, gate = _narrow(a), _narrow(b)
        if not (is_plain(x) and is_plain(gate) and is_per_sample(gate, x)):
            return None
        is_wide_enough = gate.dtype is x.dtype or gate.dtype is torch.float32
        if not (go_together(x, gate) and is_in_row_order(x)):
            return None
        gate = gate if is_wide_enough else gate.float()
        return Product(x, gate, _promote(a.dtype, b.dtype))

    def _scale(self, normed: Normed, factor: Any) -> Normed | None:
        if is_dynamo_compiling() and not is_worth_a_compiled_call(normed, Pattern.MODULATED_NORM):
            return None
        is_one_plus = type(factor) is OnePlus
        scale = factor.like if is_one_plus else value(factor)
        if normed.scale is not None or not (is_plain(scale) and is_per_sample(scale, normed)):
            return None
        narrowest = normed.like if normed.like.dtype in HALF_DTYPES else normed
        if not (go_together(scale, normed.like) and go_together(scale, narrowest)):
            return None
        result = normed.changed(_promote(normed.dtype, scale.dtype))
        result.scale, result.offset = scale, 1.0 if is_one_plus else 0.0
        return result

    def _gate(self, activated: Activated, up: Any) -> Tensor | None:
        gate, name = current(activated.like), activated.kernel
        if type(gate) is Half and type(up) is Half and gate.halves is up.halves and gate is not up:
            self.outcomes[Pattern.GATED_ACTIVATION] = None
            return act_and_mul_halves(gate.whole, name, gate.index == 0)
        gate, up = value(gate), value(up)
        if not (is_plain(up) and go_together(gate, up)):
            return None
        if up.shape != gate.shape or up.dtype is not gate.dtype:
            return None
        keeps_layout = is_in_row_order(gate) and is_in_row_order(up)
        if not (keeps_layout or (gate.stride() == up.stride() and is_dense(gate))):
            return None
        self.outcomes[Pattern.GATED_ACTIVATION] = None
        return act_and_mul(gate, up, activation=name)

    def halves(self, x: Any) -> Any:
        if is_dynamo_compiling() or not (is_plain(x) and is_in_row_order(x)) or x.shape[-1] % 2:
            return x.chunk(2, dim=-1)
        halves: list[Tensor] = []
        return Half(x, 0, halves), Half(x, 1, halves)

    def gated_activation(self, function: Any, gate: Any, up: Any) -> Any:
        """Stands for the call of another library's kernel for `activation(gate) * up`."""
        if not is_dynamo_compiling() and is_plain(gate):
            name = activations.identify_gated(function, gate.device, self.cache)
            result = name and self._gate(Activated(function, gate, {}, name, gate.dtype), up)
            if isinstance(result, Tensor):
                return result
        return function(gate, up)

    def layer(self, callee: Any, x: Any) -> Any:
        """Stands for the call of something that may be a norm, an activation or neither."""
        if type(x) is GroupNormed:
            return self.activate(callee, x)
        return self._any_norm(callee, x)

    def norm_now(self, module: Any, x: Any) -> Any:
        """Stands for the call of a norm whose result is needed at once."""
        if type(x) is Sum and x.result is None and x.are_alike:
            shortcut = members.shortcut_of(module)
            if shortcut and (results := eager.layer.module_norm(x.like, x.residual, shortcut)):
                self.outcomes[Pattern.ADD_NORM] = None
                x.settle(results[1])
                return results[0]
        x = current(x)
        return value(self.norm(module, x)) if isinstance(x, Deferred) else module(x)

    def norm(self, module: Any, x: Any) -> Any:
        if is_dynamo_compiling() and not is_worth_a_compiled_call(x, *_AROUND_NORMS):
            return module(value(x))
        shortcut = members.shortcut_of(module)
        if shortcut and not shortcut.centered and (found := eager.layer.rms_operands(x, shortcut)):
            formula = Formula(False, (), found[0], None, found[1], None, shortcut.weight_offset)
            return Normed(x, formula, x.dtype, self.outcomes)
        return self._any_norm(module, x)

    def _any_norm(self, module: Any, x: Any) -> Any:
        x, replacement = current(x), members.norm_of(module)
        result: Deferred | None = None
        if replacement is not None and not members.is_watched(module):
            if isinstance(replacement, GroupNorm):
                result = self._group_norm(replacement, module, value(x))
            else:
                result = self._norm(replacement, module, x)
        return module(value(x)) if result is None else result

    def _norm(self, replacement: Norm, module: Module, x: Any) -> Normed | None:
        source = current(x.source) if type(x) is Widened else x
        if type(source) is not Sum:
            source = value(source)
            if not is_plain(source):
                return None
        x = x if type(x) is Widened else source
        formula = replacement.describe(module, x, replacement.out_dtype(x))
        if formula is None or replacement.saves_output(x) or tuple(formula.shape) != x.shape[-1:]:
            return None
        if (
            type(formula.weight) not in _OPTIONAL_TENSORS
            or type(formula.bias) not in _OPTIONAL_TENSORS
        ):
            return None
        if formula.dim is None and type(source) is not Sum and not is_in_row_order(source):
            source = source.contiguous()  # as torch's norms do
        dtype = formula.out_dtype or dtypes.result_dtype("accelerate", x, None, formula.centered)
        result = Normed(source, formula, dtype, self.outcomes)
        if is_dynamo_compiling():
            result.stock = lambda: module(value(x))
        return result

    def _group_norm(self, replacement: GroupNorm, module: Module, x: Any) -> GroupNormed | None:
        if not is_plain(x) or type(module.weight) not in _OPTIONAL_TENSORS:
            return None
        dtype = replacement.out_dtype(x) or dtypes.result_dtype("accelerate", x, None, True)
        return GroupNormed(module, x, {}, replacement, dtype)

    def activate(self, callee: Any, x: Any, **keywords: Any) -> Any:
        activation = self._identify(callee, keywords)
        if activation is None:
            return callee(value(x), **keywords)
        if type(x) is GroupNormed and x.result is None and activation.name == "silu":
            note(self.outcomes, Pattern.GROUP_NORM_SILU)
            output = x.kernel.then_activate(x.callee, x.like, x.dtype, "silu")
            if activation.is_in_place:
                x.settle(output)
            return output
        is_half = type(x) is Half and x.result is None
        like = x.whole if is_half else value(x)
        can_wait = not (activation.is_in_place or is_dynamo_compiling()) and is_plain(like)
        if can_wait and (activation.is_one_op or autocast_dtype(like) is None):
            return Activated(callee, x if is_half else like, keywords, activation.name, like.dtype)
        return callee(value(x), **keywords)

    def activate_in_one_op(self, callee: Any, x: Any, **keywords: Any) -> Any:
        """Stands for the call of an activation that is written out, as GPT-2's GELU is."""
        result = self.activate(callee, x, **keywords)
        if type(result) is not Activated:
            return result
        self.outcomes[Pattern.ACTIVATION] = None
        return activations.DEFINITIONS[result.kernel](value(result.like))

    def _identify(self, callee: Any, keywords: dict[str, Any]) -> Activation | None:
        if not isinstance(callee, Module):
            if is_dynamo_compiling():  # Nothing can be verified during a trace.
                return Activation("silu") if callee is functional.silu else None
            return activations.identify(callee, keywords.get("approximate"), self.cache)
        if keywords or members.is_watched(callee):
            return None
        if is_dynamo_compiling():
            is_silu = type(callee) is torch.nn.SiLU and "forward" not in callee.__dict__
            return Activation("silu", bool(callee.inplace)) if is_silu else None
        cls, (state, activation) = type(callee), self._known
        if (cls, cls.forward, callee.__dict__) != state:
            activation = activations.identify(callee, None, self.cache)
            if activation is not None:
                self._known = (cls, cls.forward, dict(callee.__dict__)), activation
        return activation
