"""Step 4: tells for each norm and fake quantizer whether it runs on the kernels at present."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.nn import Module

from torch_ops._accelerate import match, patch
from torch_ops._accelerate.candidates import candidates, class_name, delegates
from torch_ops._accelerate.replacement import Settings, SkipReason, VerificationCache
from torch_ops._core import compat, devices

_NOT_ACCELERATED = SkipReason("it has not been accelerated", "call accelerate")
_SHALLOW_COPY = SkipReason("it is a shallow copy, and runs its original", "call accelerate")
_COMPILED = SkipReason("it is compiled, so Inductor fuses its stock forward")


class ModuleState(NamedTuple):
    name: str
    class_name: str
    skip_reason: SkipReason | None  # None if the module is on the kernels


def module_states(model: Module) -> Iterator[ModuleState]:
    """Yields the state of each candidate, except those that leave their work to inner modules."""
    compiled = {
        inner for outer in model.modules() if compat.is_compiled(outer) for inner in outer.modules()
    }
    cache = VerificationCache()
    for name, module in candidates(model):
        with patch.LOCK:
            reason = _skip_reason(module, module in compiled, cache)
        if reason is None or not delegates(module):
            yield ModuleState(name, class_name(module), reason or _check_devices(module))


def _skip_reason(module: Module, is_compiled: bool, cache: VerificationCache) -> SkipReason | None:
    installed = patch.patch_of(module)
    if installed is None:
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


def _check_devices(module: Module) -> SkipReason | None:
    """Checks for kernels on the module's devices. Offloaded weights may be on the meta device."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not tensor.is_meta and not devices.has_kernels(tensor.device):
            return SkipReason(f"this build has no kernels for {tensor.device}")
    return None
