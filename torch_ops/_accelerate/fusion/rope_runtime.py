"""The calls that stand for RoPE, and for the views between it and a norm, in rewritten code."""

import functools
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_ops._accelerate.fusion import members, rotations
from torch_ops._accelerate.fusion.deferred import Deferred, Normed, Sum, Viewed, value
from torch_ops._accelerate.fusion.operands import is_plain, is_worth_a_compiled_call
from torch_ops._accelerate.fusion.rotations import Rotation
from torch_ops._accelerate.fusion.runtime import Runtime
from torch_ops._accelerate.fusion.values import Pattern
from torch_ops._ops.norm.rope.functional import normalize_and_rotate

# The number of exact shapes for which the result of a verification is kept at hand.
_RECENT_SIGNATURES = 256
_NOT_VERIFIED = "its RoPE function computes something that the kernel does not"
_LEARNED = "its RoPE tables require a gradient"


def _inline(x: Any, cos: Any, rotate: Any, sin: Any) -> Any:
    return x * cos + rotate(x) * sin


def _is_rms_normed(x: Any) -> bool:
    """Tells whether `x` is the output of an RMS norm alone, or a view of that, and still waits."""
    if type(x) is Viewed:
        return x.result is None
    if type(x) is not Normed or x.result is not None or x.scale is not None:
        return False
    has_sum = type(x.source) is Sum and x.source.result is None
    return not (has_sum or x.formula.centered) and x.formula.bias is None


def _order(method: str, args: tuple[Any, ...], rank: int) -> list[int] | None:
    """Returns the new order of the dimensions, if the last one stays in its place."""
    order = list(range(rank))
    dims = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
    if not all(type(dim) is int and -rank <= dim < rank for dim in dims):
        return None
    if method == "permute":
        order = [order[dim] for dim in dims]
    elif len(dims) == 2:
        order[dims[0]], order[dims[1]] = order[dims[1]], order[dims[0]]
    return order if order[-1:] == [rank - 1] else None


_known_order = functools.lru_cache(maxsize=256)(_order)  # Dynamo warns of a cache.


def _view(x: Any, method: str, args: Any) -> Viewed | None:
    """Applies a view to the norm's input instead, if that keeps its rows in the last dimensions."""
    raw, heads_dim = value(x.like), x.heads_dim
    if method == "transpose" or method == "permute":
        is_hashable = not is_dynamo_compiling() and list not in map(type, args)
        order = (_known_order if is_hashable else _order)(method, args, raw.dim())
        if order is None:
            return None
        heads_dim = None if heads_dim is None else order.index(heads_dim)
        return Viewed(x, method, args, getattr(raw, method)(*args), heads_dim)
    if heads_dim is not None or not all(isinstance(a, (int, tuple, list)) for a in args):
        return None
    viewed, width = getattr(raw, "reshape" if method == "view" else method)(*args), raw.shape[-1]
    if viewed.shape[-1:] == (width,):
        return Viewed(x, method, args, viewed, None)
    is_split = viewed.ndim > 1 and viewed.shape[-2] * viewed.shape[-1] == width
    return Viewed(x, method, args, viewed, viewed.ndim - 2) if is_split else None


def _with_norm(x: Any, cos: Tensor, sin: Tensor, rotation: Rotation, dtype: Any) -> Tensor:
    raw, formula, heads_dim = value(x.like), x.formula, x.heads_dim
    rest = formula.eps, formula.weight_offset, rotation.interleaved, rotation.per_pair, dtype
    if heads_dim is None:
        return normalize_and_rotate(raw, cos, sin, 1, formula.weight, *rest)
    is_moved = heads_dim != raw.ndim - 2
    if is_moved:
        missing = (None,) * (raw.ndim - cos.ndim)
        raw, cos, sin = (t.transpose(heads_dim, -2) for t in (raw, cos[missing], sin[missing]))
    weight = None if formula.weight is None else formula.weight.view(raw.shape[-2:])
    output = normalize_and_rotate(raw, cos, sin, 2, weight, *rest)
    return output.transpose(heads_dim, -2) if is_moved else output


def _is_worth_compiling(args: tuple[Any, ...]) -> bool:
    """Inductor is as fast as the kernel on RoPE alone, but not with a norm before it."""
    return any(_is_rms_normed(x) and is_worth_a_compiled_call(x, Pattern.NORM_ROPE) for x in args)


class RopeRuntime(Runtime):
    def follow(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function, with the fusions that it has inside."""
        raise NotImplementedError

    def view(self, x: Any, method: str, *args: Any) -> Any:
        if _is_rms_normed(x):
            result = _view(x, method, args)
            if result is not None:
                return result
        return getattr(value(x), method)(*[value(argument) for argument in args])

    def rotate(self, *operands: Any) -> Any:
        """Stands for `x * cos + rotate(x) * sin`."""
        result = self._rope(_inline, operands, {})
        return _inline(*[value(operand) for operand in operands]) if result is None else result

    def rope(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for the call of a function whose name says that it applies RoPE."""
        # Dynamo cannot look inside a module that wraps the function, so a trace keeps that module.
        function = callee if is_dynamo_compiling() else members.function_of(callee)
        is_module = isinstance(callee, Module)
        if is_module and members.is_watched(callee):
            return callee(*[value(argument) for argument in args], **kwargs)
        is_known = type(function) is FunctionType or (is_module and is_dynamo_compiling())
        result = self._rope(function, args, kwargs) if is_known else None
        if result is None:
            return self.follow(function, *[value(argument) for argument in args], **kwargs)
        return result

    def _identify_rotation(
        self, function: FunctionType, values: tuple[Any, ...], keywords: tuple[str, ...]
    ) -> Rotation | None:
        key = id(function.__code__), id(function.__globals__), values, keywords
        known = self.cache.signatures
        if (entry := known.get(key)) is None:
            if len(known) >= _RECENT_SIGNATURES:
                known.clear()
            found = rotations.identify(function, values, keywords, self.cache)
            entry = known[key] = found, function.__code__  # No other code can then get its id.
        rotation: Rotation | None = entry[0]
        return rotation

    def _rope(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_traced = is_dynamo_compiling()
        if is_traced and not _is_worth_compiling(args):
            return None
        tensors: list[Any] = []
        values = rotations.describe((*args, *kwargs.values()), tensors)
        if len(tensors) < 2 or not (isinstance(tensors[0], Deferred) or is_plain(tensors[0])):
            return None
        identify = rotations.identify_in_trace if is_traced else self._identify_rotation
        outcomes = {} if is_traced else self.outcomes  # A trace must not change the fuser.
        if (rotation := identify(function, values, tuple(kwargs))) is None:
            outcomes[Pattern.ROPE] = _NOT_VERIFIED
            return None
        tables = [*map(value, tensors[len(rotation.out_dtypes) :])]
        if tables[0].requires_grad or tables[-1].requires_grad:
            outcomes[Pattern.ROPE] = _LEARNED
            return None
        cos, sin = rotation.tables(tables)
        outputs = []
        for x, dtype in zip(tensors, rotation.out_dtypes, strict=False):
            if _is_rms_normed(x) and not rotation.unzips:
                outcomes[Pattern.NORM_ROPE] = None
                output = _with_norm(x, cos, sin, rotation, dtype)
            else:
                outcomes[Pattern.ROPE] = None
                output = rotation.apply(value(x), cos, sin, dtype)
            outputs.append(output.contiguous() if rotation.is_contiguous else output)
        return outputs[0] if rotation.is_single else tuple(outputs)
