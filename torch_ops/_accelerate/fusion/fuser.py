"""The object that rewritten code calls. It adds the calls of other functions to the runtime."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_ops._accelerate.fusion import source
from torch_ops._accelerate.fusion.analysis import Analysis, Rewrite, is_nested, unbind
from torch_ops._accelerate.fusion.deferred import value
from torch_ops._accelerate.fusion.rope_runtime import RopeRuntime
from torch_ops._accelerate.fusion.values import Pattern
from torch_ops._accelerate.replacement import VerificationCache


class Fuser(RopeRuntime):
    def __init__(self, cache: VerificationCache, patterns: frozenset[Pattern]) -> None:
        super().__init__(cache)
        self.patterns = patterns
        self.originals: dict[Any, CodeType] = {}  # each rewritten function, with its code
        # The fused form of each function that has been called, and of each that takes a norm.
        self.functions: dict[FunctionType, Callable[..., Any]] = {}
        self.modulators: dict[FunctionType, Callable[..., Any]] = {}

    def adopt(self, rewrite: Rewrite) -> Callable[..., Any]:
        """Returns the function of `rewrite`, tied to this fuser."""

        def fused(function: Any) -> FunctionType:
            if function is rewrite.target:
                return source.with_fuser(function, rewrite.code, self)
            return source.around(function, fused(source.decorated(function)))

        self.originals.setdefault(rewrite.target, rewrite.original)
        for callee in rewrite.callees:
            table = self.modulators if callee.takes_norm else self.functions
            table[callee.function] = self.adopt(callee)
        return fused(rewrite.function)

    def follow(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A callee is analysed at its first call, because a model may have been given a new one."""
        function, receivers = unbind(callee)
        if function is None:
            return callee(*args, **kwargs)
        if function not in self.functions:
            if is_dynamo_compiling() or is_nested(function):
                return callee(*args, **kwargs)
            modules = [argument if isinstance(argument, Module) else None for argument in args]
            rewrite = Analysis(self.patterns, self.cache).rewrite(callee, modules)
            self.functions[function] = function if rewrite is None else self.adopt(rewrite)
        return self.functions[function](*receivers, *args, **kwargs)

    def modulate(self, callee: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for the call of a function that modulates `x`, which may be a deferred norm."""
        function, receivers = unbind(callee)
        rest = [value(argument) for argument in args]
        if function is None or function not in self.modulators:
            return callee(value(x), *rest, **kwargs)
        return self.modulators[function](*receivers, x, *rest, **kwargs)
