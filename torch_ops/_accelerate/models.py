"""The public functions `accelerate` and `restore`."""

import collections
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torch_ops._accelerate import match, patch, pipelines
from torch_ops._accelerate.candidates import candidates, class_name, delegates, is_candidate
from torch_ops._accelerate.fusion.block import Block, find_block
from torch_ops._accelerate.patch import LOGGER
from torch_ops._accelerate.replacement import Settings, SkipReason, VerificationCache
from torch_ops._core import checks

Model = TypeVar("Model")
# The names of the modules, for each name of a class and reason to skip. None means accelerated.
Outcomes = dict[tuple[str, SkipReason | None], list[str]]


def accelerate(
    model: Model, *, low_precision_norms: bool = False, save_memory: bool = False
) -> Model:
    """Moves the norms and the fake quantizers of `model` to torch_ops's kernels, in place.

    It also fuses RoPE, gated activations, residual adds, modulations and the SiLU after a group
    norm, wherever a module's `forward` has them.

    Modules keep their class, parameters, buffers and hooks. A module is left alone if torch_ops
    does not know its `forward`, or if the two give different results on test inputs. `report`
    lists such modules with the reason.

    A second call updates the options, and accelerates the modules that were added since.

    Args:
        model: Any module, which may be on the meta device. It may also be a pipeline of diffusers
            or transformers, or a `Trainer`.
        low_precision_norms: Under autocast, norms return the autocast dtype instead of float32.
        save_memory: Layer and RMS norms save their output for the backward pass instead of their
            input. Under autocast, this has an effect only together with `low_precision_norms`.

    Returns:
        `model`.

    Example:
        >>> import torch, torch_ops
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
        >>> x = torch.randn(4, 8)
        >>> expected = model(x)
        >>> model = torch_ops.accelerate(model)
        >>> torch.allclose(model(x), expected, atol=1e-5)
        True
        >>> torch_ops.report(model).accelerated
        ['1']
    """
    parts = pipelines.models_of("accelerate", model)
    for name, flag in (("low_precision_norms", low_precision_norms), ("save_memory", save_memory)):
        if not isinstance(flag, bool):
            checks.reject_type("accelerate", name, "a bool", flag)
    # Each call verifies anew, because a library may have been patched since the last one.
    cache = VerificationCache()
    outcomes: Outcomes = collections.defaultdict(list)
    is_fused = False
    for prefix, part in parts.items():
        is_channels_last = any(map(_is_channels_last, part.parameters()))
        settings = Settings(low_precision_norms, save_memory, is_channels_last)
        for name, module in candidates(part, prefix):
            with patch.LOCK:
                reason = _accelerate_module(module, settings, cache)
            if reason is None or not delegates(module):
                outcomes[class_name(module), reason].append(name or "the model itself")
        for module in part.modules():  # after the norms, which the fusions build on
            with patch.LOCK:
                is_fused |= _fuse_module(module, settings, cache)
    _log(outcomes, is_fused)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, so that every module runs its own `forward` again.

    Args:
        model: Anything that `accelerate` takes. Modules that are not accelerated stay as they are.

    Returns:
        `model`.

    Example:
        >>> import torch, torch_ops
        >>> norm = torch_ops.accelerate(torch.nn.LayerNorm(8))
        >>> torch_ops.report(torch_ops.restore(norm)).accelerated
        []
    """
    for module in pipelines.as_one_model("restore", model).modules():
        with patch.LOCK:
            patch.remove(module)
    return model


def _accelerate_module(
    module: Module, settings: Settings, cache: VerificationCache
) -> SkipReason | None:
    """Matches, verifies and patches one module. Returns None if it ends up on the kernels."""
    # Our own modules need a patch only to apply an option.
    is_own = match.is_torch_ops_module(module)
    has_options = settings.low_precision or settings.save_memory
    if is_own and not has_options and patch.patch_of(module) is None:
        return None
    replacement = match.match_and_verify(module, settings, cache)
    if isinstance(replacement, SkipReason):
        patch.remove(module)
        return None if is_own else replacement
    return patch.install(module, replacement)


def _fuse_module(module: Module, settings: Settings, cache: VerificationCache) -> bool:
    """Patches a module if it has something to fuse, and tells whether it has done so."""
    if is_candidate(module) and (patch.patch_of(module) or match.is_torch_ops_module(module)):
        return False
    block = find_block(module, settings, cache)
    if not isinstance(block, Block):
        patch.remove(module)
        return False
    return patch.install(module, block) is None


def _is_channels_last(weight: Tensor) -> bool:
    """Tells whether this is a convolution's weight after `to(memory_format=channels_last)`."""
    if is_lazy(weight) or weight.ndim not in (4, 5) or weight.layout is not torch.strided:
        return False
    return weight.stride(1) == 1 and not weight.is_contiguous()


def _log(outcomes: Outcomes, is_fused: bool) -> None:
    """Logs each outcome. It warns if the user can remove a reason, or if nothing was gained."""
    for (kind, reason), names in outcomes.items():
        listed = f"{len(names)} {kind} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        if reason is None:
            LOGGER.info("torch_ops.accelerate has %s on the kernels", listed)
        else:
            log = LOGGER.info if reason.advice is None else LOGGER.warning
            log("torch_ops.accelerate skipped %s: %s", listed, reason)
    if not outcomes:
        LOGGER.info("torch_ops.accelerate found no norm and no fake quantizer")
    elif not is_fused and all(
        reason is not None and reason.advice is None for _, reason in outcomes
    ):
        LOGGER.warning(
            "torch_ops.accelerate skipped every module; print(torch_ops.report(model)) says why"
        )
