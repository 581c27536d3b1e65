"""The replacement for a *block*, which is any module whose `forward` has something to fuse."""

import inspect
import itertools
import re
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_ops._accelerate.fusion import activations, members
from torch_ops._accelerate.fusion.analysis import Analysis, Found, Rewrite
from torch_ops._accelerate.fusion.fuser import Fuser
from torch_ops._accelerate.fusion.values import Pattern
from torch_ops._accelerate.libraries.torch_nn import GroupNorm
from torch_ops._accelerate.replacement import Replacement, Settings, SkipReason, VerificationCache
from torch_ops._accelerate.wrappers import stock_class
from torch_ops._core import compat

# Inductor is as fast as the kernels on the other patterns, and can fuse them with more.
COMPILED_PATTERNS = frozenset({Pattern.MODULATED_NORM, Pattern.NORM_ROPE, Pattern.GROUP_NORM_SILU})
# Reading a source takes time, so a module without a norm must name one of these in its code.
_HINT = re.compile(r"rot|rope|act|nonlin|[gs][ei]lu|swi|processor|experts", re.IGNORECASE)
_WATCHED = "a hook or a wrapper expects its {} to be called"


class Block(Replacement):
    """Runs a rewritten `forward`, and under torch.compile one with fewer fusions."""

    max_inputs = 0

    def __init__(
        self,
        stock: Callable[..., Any],
        settings: Settings,
        cache: VerificationCache,
        patterns: frozenset[Pattern],
        rewrites: tuple[Rewrite, Rewrite | None],
    ) -> None:
        super().__init__(stock, settings, cache)
        self.rewrites, self.fuser, self.has_run = rewrites, Fuser(cache, patterns), False
        eager, compiled = rewrites
        self.eager, self.originals = self.fuser.adopt(eager), self.fuser.originals
        self.compiled = Fuser(cache, COMPILED_PATTERNS).adopt(compiled) if compiled else stock

    def __copy__(self) -> "Block":
        return Block(self.stock, self.settings, self.cache, self.fuser.patterns, self.rewrites)

    def general_forward(self) -> Callable[..., Any]:
        if is_dynamo_compiling():
            return self.stock if compat.is_exporting() else self.compiled
        self.has_run = True
        return self.eager


class Prospect(NamedTuple):
    """A pattern in a module's code, and what stands in the way of fusing it."""

    pattern: Pattern
    obstacle: str | None = None
    can_change: bool = False  # The obstacle may be gone at a later call.


def find_block(
    module: Module, settings: Settings, cache: VerificationCache
) -> Block | SkipReason | None:
    """Returns the module's replacement, or why it has none. None means it has no pattern."""
    analysis = _analysis_for(module, cache)
    if analysis is None:
        return None
    stock = stock_class(type(module)).forward
    forward = MethodType(stock, module)
    eager = analysis.rewrite(forward, ())
    if eager is None:
        return SkipReason(analysis.failure) if analysis.failure and _has_norm(module) else None
    prospects = [_prospect(found, cache) for found in analysis.found]
    if not any(prospect.obstacle is None or prospect.can_change for prospect in prospects):
        return SkipReason(str(prospects[0].obstacle)) if prospects else None
    # After a graph break in a loop, Dynamo would compile each call of the fuser by itself.
    outside_loops = [found.pattern for found in analysis.found if len(found.callees) == 1]
    is_needed = not COMPILED_PATTERNS.isdisjoint(outside_loops)
    compiled = Analysis(COMPILED_PATTERNS, cache).rewrite(forward, ()) if is_needed else None
    return Block(stock, settings, cache, analysis.patterns, (eager, compiled))


def prospects_of(module: Module, block: Block) -> list[Prospect]:
    """Returns the patterns in the module's code, with what stands in their way at present."""
    analysis = Analysis(block.fuser.patterns, block.cache)
    analysis.rewrite(MethodType(block.stock, module), ())
    return [_prospect(found, block.cache) for found in analysis.found]


def _has_norm(module: Module) -> bool:
    """Looks among the module's children, and in those that are lists."""
    lists = [child for child in module.children() if hasattr(type(child), "__len__")]
    inner = (child for owner in (module, *lists) for child in owner.children())
    return any(members.replacement_of(child) is not None for child in inner)


def _analysis_for(module: Module, cache: VerificationCache) -> Analysis | None:
    if isinstance(module, compat.SCRIPT_MODULES):
        return None
    forward = stock_class(type(module)).forward
    if not isinstance(forward, FunctionType) or forward is Module.forward:
        return None
    if _has_norm(module) or any(map(_has_norm, module.children())):
        return Analysis(frozenset(Pattern), cache)
    code = getattr(inspect.unwrap(forward), "__code__", forward.__code__)
    names = (*code.co_names, *code.co_varnames, *vars(module))
    names += tuple(type(child).__name__ for child in module.children())
    own = (name for name in names if name not in members.MODULE_STATE)
    if not any(map(_HINT.search, own)):
        return None
    # Away from norms, a product that is added to something is rarely a gated residual.
    return Analysis(frozenset(Pattern) - {Pattern.GATED_ADD}, cache)


def _prospect(found: Found, cache: VerificationCache) -> Prospect:
    """Returns the best prospect among the modules that a callee may be."""
    callees = found.callees
    if found.pattern is Pattern.GROUP_NORM_SILU and len(callees) > 1:  # a loop over a list
        pairs = itertools.pairwise(callees)
        callees = [b for a, b in pairs if isinstance(members.replacement_of(a), GroupNorm)]
    if not callees:
        return Prospect(found.pattern, "no activation follows its group norm")
    prospects = [_prospect_with(found.pattern, callee, cache) for callee in callees]
    return min(prospects, key=lambda prospect: (bool(prospect.obstacle), not prospect.can_change))


def _prospect_with(pattern: Pattern, callee: Any, cache: VerificationCache) -> Prospect:
    if callee is None:
        return Prospect(pattern)
    if pattern in (Pattern.ACTIVATION, Pattern.GATED_ACTIVATION, Pattern.GROUP_NORM_SILU):
        is_module = isinstance(callee, Module)
        if is_module and "forward" in vars(callee):
            return Prospect(pattern, _WATCHED.format("activation"), can_change=True)
        activation = activations.identify(callee, None, cache)
        if activation is None or (pattern is Pattern.GROUP_NORM_SILU and activation.name != "silu"):
            return Prospect(pattern, "there is no kernel for its activation")
        if activation.is_in_place and pattern is Pattern.GATED_ACTIVATION:
            return Prospect(pattern, "its activation works in place")
        if is_module and not compat.is_plain_call(callee):
            return Prospect(pattern, _WATCHED.format("activation"), can_change=True)
        return Prospect(pattern)
    norm = members.replacement_of(callee)
    if norm is None or isinstance(norm, GroupNorm) or not norm.is_described(callee):
        return Prospect(pattern, "its norm does more than normalize the last dimension")
    if pattern is Pattern.NORM_ROPE and norm.centered:
        return Prospect(pattern, "only an RMS norm is fused with RoPE")
    if norm.settings.save_memory:
        return Prospect(pattern, "its norm saves its output, for save_memory", can_change=True)
    if members.norm_of(callee) is None or not compat.is_plain_call(callee):
        return Prospect(pattern, _WATCHED.format("norm"), can_change=True)
    return Prospect(pattern)
