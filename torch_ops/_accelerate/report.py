"""Step 4: tells for each module whether it runs on the kernels at present, and if not, why."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.nn import Module

from torch_ops._accelerate import match, patch
from torch_ops._accelerate.candidates import candidates, class_name, delegates, is_candidate
from torch_ops._accelerate.fusion.block import COMPILED_PATTERNS, Block, find_block, prospects_of
from torch_ops._accelerate.fusion.values import Pattern
from torch_ops._accelerate.replacement import Settings, SkipReason, VerificationCache
from torch_ops._core import compat, devices

_NOT_ACCELERATED = SkipReason("it has not been accelerated", "call accelerate")
_SHALLOW_COPY = SkipReason("it is a shallow copy, and runs its original", "call accelerate")
_COMPILED = SkipReason("it is compiled, so Inductor fuses its stock forward")
_LEFT_TO_INDUCTOR = "it is compiled, so Inductor fuses this"
_NOT_REACHED = "no call has reached its patterns with operands that the kernels take"


class ModuleState(NamedTuple):
    name: str
    class_name: str
    skip_reason: SkipReason | None  # None if the module is on the kernels


class BlockState(NamedTuple):
    name: str
    class_name: str
    fused: list[str]  # the names of the patterns
    reasons: list[str]  # why others are not fused


def _compiled_modules(model: Module) -> set[Module]:
    outermost = filter(compat.is_compiled, model.modules())
    return {inner for outer in outermost for inner in outer.modules()}


def module_states(model: Module) -> Iterator[ModuleState]:
    """Yields the state of each candidate, except those that leave their work to inner modules."""
    compiled, cache = _compiled_modules(model), VerificationCache()
    for name, module in candidates(model):
        with patch.LOCK:
            reason = _skip_reason(module, module in compiled, cache)
        if reason is None or not delegates(module):
            yield ModuleState(name, class_name(module), reason or _check_devices(module))


def _skip_reason(module: Module, is_compiled: bool, cache: VerificationCache) -> SkipReason | None:
    installed = patch.patch_of(module)
    if installed is None or isinstance(installed.replacement, Block):
        if match.is_torch_ops_module(module):
            return patch.check_patchable(module)
        found = match.match_and_verify(module, Settings(), cache)
        if isinstance(found, SkipReason):
            return found
        return patch.check_patchable(module) or _NOT_ACCELERATED
    if installed.module is not module:
        return _SHALLOW_COPY
    installed.refresh()  # as the module's next call would
    reason = installed.skip_reason() or installed.replacement.skip_reason(module)
    if reason is None and is_compiled and not installed.replacement.runs_when_compiled:
        return _COMPILED
    return reason


def block_states(model: Module) -> Iterator[BlockState]:
    """Yields the state of each module that has something to fuse."""
    compiled, cache = _compiled_modules(model), VerificationCache()
    for name, module in model.named_modules():
        with patch.LOCK:
            block = _block_of(module, cache)
            if isinstance(block, Block):
                fused, reasons = _fusions(module, block, module in compiled)
            else:
                fused, reasons = [], [str(block)] if block else []
        if fused or reasons:
            yield BlockState(name, class_name(module), fused, reasons)


def _block_of(module: Module, cache: VerificationCache) -> Block | SkipReason | None:
    """Returns the block that the module's calls reach, or why they reach none."""
    installed = patch.patch_of(module)
    if installed is None:
        found = find_block(module, Settings(), cache)
        if isinstance(found, Block):
            return patch.check_patchable(module) or _NOT_ACCELERATED
        return found
    if installed.module is module:
        installed.refresh()
    if not isinstance(installed.replacement, Block):
        return None if is_candidate(module) else installed.skip_reason()
    if installed.module is not module:
        return _SHALLOW_COPY
    return installed.skip_reason() or installed.replacement


def _fusions(module: Module, block: Block, is_compiled: bool) -> tuple[list[str], list[str]]:
    """Returns the names of the patterns that are fused, and why any others are not."""
    states = {(pattern, obstacle) for pattern, obstacle, _ in prospects_of(module, block)}
    if is_compiled:
        kept = () if block.compiled is block.stock else COMPILED_PATTERNS
        states = {(p, o if p in kept else _LEFT_TO_INDUCTOR) for p, o in states}
    elif block.has_run:
        # Calls have shown which branches of the code this module takes, and what its operands are.
        blocked = {p for p, _ in states if (p, None) not in states}
        seen = {state for state in block.fuser.outcomes.items() if state[0] not in blocked}
        states = seen | {(pattern, obstacle) for pattern, obstacle in states if obstacle}
    fused = [pattern.value for pattern in Pattern if (pattern, None) in states]
    reasons = sorted(f"{pattern.value}: {obstacle}" for pattern, obstacle in states if obstacle)
    return fused, reasons if states else [_NOT_REACHED]


def _check_devices(module: Module) -> SkipReason | None:
    """Checks for kernels on the module's devices. Offloaded weights may be on the meta device."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not tensor.is_meta and not devices.has_kernels(tensor.device):
            return SkipReason(f"this build has no kernels for {tensor.device}")
    return None
