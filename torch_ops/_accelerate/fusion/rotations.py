"""Finds out which call of the RoPE kernel a function amounts to, by running it on test inputs.

Such a function takes one or two tensors to rotate, then its tables, and perhaps some options. Its
source does not matter, so one verification serves every way to write it. The result holds for one
*signature*: the function with its options, and the dtypes and the pattern of sizes of its tensors.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._accelerate import compare
from torch_ops._accelerate.fusion import members, purity
from torch_ops._accelerate.fusion.deferred import Deferred
from torch_ops._accelerate.fusion.operands import TENSOR_TYPES
from torch_ops._accelerate.replacement import VerificationCache
from torch_ops._accelerate.verify import in_isolation
from torch_ops._accelerate.wrappers import is_liger
from torch_ops._core import compat
from torch_ops._ops.rope.functional import rotate

# Test inputs keep the sizes up to this one, and the last. Each larger size becomes a small one, so
# a function that might compare a size with a larger number is not verified.
_LARGEST_KEPT = 8
_Tables = tuple[Tensor, Tensor]

# The ways to get the cosines and the sines from a function's tables, and whether those then have
# one entry for each pair of elements.
_TWO_TABLES: list[tuple[Callable[[Tensor, Tensor], _Tables], bool]] = [
    (lambda a, b: (a, b), False),
    (lambda a, b: (a, b), True),
    (lambda a, b: (a[..., : a.shape[-1] // 2], b[..., : b.shape[-1] // 2]), True),
    (lambda a, b: (a[..., 0::2], b[..., 1::2]), True),
    (lambda a, b: (a[..., 0::2], b[..., 0::2]), True),
    (lambda a, b: (b, a), False),
    (lambda a, b: (b, a), True),
]
_ONE_TABLE: list[tuple[Callable[[Tensor], _Tables], bool]] = [
    (lambda a: (a.real, a.imag), True),
    (lambda a: (a[..., a.shape[-1] // 2 :], a[..., : a.shape[-1] // 2]), False),
    (lambda a: (a[..., 0], a[..., 1]), True),
]
_SELECTIONS: dict[int, Sequence[tuple[Callable[..., _Tables], bool]]] = {
    1: _ONE_TABLE,
    2: _TWO_TABLES,
}
# The dimensions that a function may add to its tables.
_NEW_DIMS = (), (-2,), (-3,), (-2, -2)


class Rotation(NamedTuple):
    """Describes a function in terms of the kernel."""

    selection: int  # a position in `_SELECTIONS`, since Dynamo takes no function as a constant
    per_pair: bool
    new_dims: tuple[int, ...]
    interleaved: bool
    turns_back: bool  # The sines have the opposite sign.
    unzips: bool  # The even elements of a head are first moved to its first half.
    out_dtypes: tuple[torch.dtype, ...] = ()  # one for each tensor that is rotated
    is_contiguous: bool = False  # The results are contiguous, whatever the inputs are.
    is_single: bool = False  # The result is a tensor, and not a tuple.

    def tables(self, tensors: Sequence[Tensor]) -> _Tables:
        cos, sin = _SELECTIONS[len(tensors)][self.selection][0](*tensors)
        for dim in self.new_dims:
            cos, sin = cos.unsqueeze(dim), sin.unsqueeze(dim)
        return cos, -sin if self.turns_back else sin

    def apply(self, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        if self.unzips:
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return rotate(x, cos, sin, self.interleaved, self.per_pair, dtype)


class _Described(NamedTuple):
    """Stands for a tensor in a signature."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def describe(values: Sequence[Any], tensors: list[Any]) -> tuple[Any, ...]:
    """Returns `values` without their tensors, deferred or not, which go into `tensors`.

    In a tensor's place are the fields of `_Described`. They form a plain tuple, which is quick to
    make, and which Dynamo takes as a constant.
    """
    described: list[object] = []
    for value in values:
        kind = type(value)
        if kind in TENSOR_TYPES or isinstance(value, Deferred):
            tensors.append(value)
            like = value if kind in TENSOR_TYPES else value.like
            described.append((like.shape, value.dtype, like.device))
        elif kind is tuple or kind is list:
            described.append(describe(value, tensors))
        else:
            described.append(value if kind in _OPTION_TYPES else _UNKNOWN)
    return tuple(described)


_OPTION_TYPES = frozenset({type(None), bool, int, str, FunctionType})
_UNKNOWN = math.inf  # This stands for any other option, and is not harmless.


def _with_records(value: Any) -> Any:
    if type(value) is not tuple:
        return value
    is_tensor = len(value) == 3 and type(value[1]) is torch.dtype
    return _Described(*value) if is_tensor else tuple(map(_with_records, value))


def _is_constant(value: Any) -> bool:
    """Tells whether a value that Dynamo is tracing has no symbolic size and no closure in it."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It imports SymPy.

    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if type(value) is FunctionType:
        return not value.__code__.co_freevars
    return not isinstance(value, int) or has_static_value(value)


def identify(
    function: FunctionType,
    values: tuple[Any, ...],
    keywords: tuple[str, ...],
    cache: VerificationCache,
) -> Rotation | None:
    """Returns what `function` does with the described `values`. The last go by `keywords`."""
    values = _with_records(values)
    tensors = [value for value in _flattened(values) if type(value) is _Described]
    if len({tensor.device for tensor in tensors}) > 1:
        return None
    sizes = {size for tensor in tensors for size in tensor.shape[:-1]}
    large = sorted(size for size in sizes if size > _LARGEST_KEPT)
    smaller = {size: _LARGEST_KEPT + 1 + rank for rank, size in enumerate(large)}

    def shrink(tensor: _Described) -> _Described:
        shape = (*(smaller.get(size, size) for size in tensor.shape[:-1]), *tensor.shape[-1:])
        return tensor._replace(shape=shape)

    small = _replaced(values, shrink)
    # A nested `def` makes a new function each time, but with the same code.
    key: Hashable = id(function.__globals__), function.__code__, small, keywords
    if key not in cache.functions:
        is_pure = all(map(_is_harmless, (function, *_flattened(values))))
        where = tensors[0].device if is_liger(function) else torch.device("cpu")
        probe = functools.partial(_probe, function, small, keywords, where)
        cache.functions[key] = in_isolation(probe) if is_pure else None
    rotation: Rotation | None = cache.functions[key]
    return rotation


def identify_in_trace(
    callee: Any, values: tuple[Any, ...], keywords: tuple[str, ...]
) -> Rotation | None:
    """Does the same while Dynamo traces the call. It needs constants, and so static shapes.

    `callee` may also be a module in which the `kernels` library has wrapped the function.
    """
    if not _is_constant((callee, values)):
        return None
    is_module = isinstance(callee, Module)
    function = type(callee).forward if is_module else callee
    return _identify_constants(function, is_module, values, keywords)


@compat.run_while_tracing
def _identify_constants(
    function: Any, is_forward: bool, values: tuple[Any, ...], keywords: tuple[str, ...]
) -> Rotation | None:
    function = members.wrapped_by(function) if is_forward else function
    return None if function is None else identify(function, values, keywords, VerificationCache())


def _flattened(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        yield from _flattened(value) if type(value) is tuple else [value]


def _replaced(value: Any, replace: Callable[[_Described], object]) -> Any:
    if type(value) is tuple:
        return tuple(_replaced(part, replace) for part in value)
    return replace(value) if type(value) is _Described else value


def _is_harmless(value: object) -> bool:
    """Tells whether a function or an option has to do the same with large tensors as with small."""
    if type(value) is _Described:
        is_number = value.dtype.is_floating_point or value.dtype.is_complex
        return is_number and len(value.shape) > 0 and 0 not in value.shape
    if isinstance(value, FunctionType):
        numbers = [c for part in purity.with_helpers(value) for c in purity.constants(part)]
        is_pure = not (purity.has_state(value) or purity.may_be_random(value))
        return is_pure and all(map(_is_harmless, numbers))
    if isinstance(value, int | float):
        return abs(value) <= _LARGEST_KEPT
    return value is None or isinstance(value, str | tuple | slice | type(...))


class _Trial:
    """Runs a function on random tensors, whose strides are not contiguous."""

    def __init__(
        self, call: Callable[[Any], Any], values: tuple[Any, ...], is_widened: bool
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        self.tensors: list[Tensor] = []

        def make(described: _Described) -> Tensor:
            shape, dtype, _ = described
            order = [*reversed(range(len(shape) - 1)), len(shape) - 1]
            wide = torch.complex64 if dtype.is_complex else torch.float32
            made = torch.randn([shape[dim] for dim in order], generator=generator, dtype=wide)
            made = made.permute(order).to(wide if is_widened else dtype)
            self.tensors.append(made.requires_grad_())
            copies.append(made.clone())
            return copies[-1]

        copies: list[Tensor] = []
        result = call(_replaced(values, make))
        self.is_single = isinstance(result, Tensor)
        self.outputs: Sequence[Tensor] = [result] if self.is_single else result
        self.is_usual = type(self.outputs) is tuple or self.is_single
        self.is_usual &= all(map(torch.equal, self.tensors, copies))
        self.grads = [compare.random_grad(output) for output in self.outputs]
        inputs = self.tensors[: len(self.outputs)]
        self.stock_grads = torch.autograd.grad(
            self.outputs, inputs, [g.clone() for g in self.grads]
        )

    def agrees_with(self, rotation: Rotation) -> bool:
        tables = [table.detach() for table in self.tensors[len(self.outputs) :]]
        tolerance = 8 * compare.relative_tolerance(*(tensor.dtype for tensor in self.tensors))
        results = zip(self.tensors, self.outputs, self.grads, self.stock_grads, strict=False)
        try:
            cos, sin = rotation.tables(tables)
            for x, stock, grad, stock_grad in results:
                ours = rotation.apply(x, cos, sin, stock.dtype)
                compare.check("output", ours, stock, tolerance)
                (our_grad,) = torch.autograd.grad(ours, x, grad)
                compare.check("gradient", our_grad, stock_grad, tolerance)
        except (compare.Mismatch, RuntimeError, ValueError, TypeError, IndexError):
            return False
        return True


def _probe(
    function: FunctionType, values: tuple[Any, ...], keywords: tuple[str, ...], device: torch.device
) -> Rotation | None:
    def call(arguments: tuple[Any, ...]) -> Any:
        count = len(arguments) - len(keywords)
        named = dict(zip(keywords, arguments[count:], strict=True))
        if device.type == "cpu":
            return function(*arguments[:count], **named)
        moved = [a.to(device) if isinstance(a, Tensor) else a for a in arguments[:count]]
        with torch.cuda.device(device):
            return tuple(output.cpu() for output in function(*moved, **named))

    try:
        wide, real = _Trial(call, values, is_widened=True), _Trial(call, values, is_widened=False)
    except Exception:  # The function may be anything.
        return None
    selections = _SELECTIONS.get(len(real.tensors) - len(real.outputs), [])
    flags = False, True
    for unzips, turns_back, (selection, (_, per_pair)), new_dims, interleaved in itertools.product(
        flags, flags, enumerate(selections if real.is_usual else []), _NEW_DIMS, flags
    ):
        rotation = Rotation(selection, per_pair, new_dims, interleaved, turns_back, unzips)
        if wide.agrees_with(rotation) and real.agrees_with(rotation):
            pairs = zip(real.tensors, real.outputs, strict=False)
            return rotation._replace(
                out_dtypes=tuple(output.dtype for output in real.outputs),
                is_contiguous=any(y.is_contiguous() > x.is_contiguous() for x, y in pairs),
                is_single=real.is_single,
            )
    return None
