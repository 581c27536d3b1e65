"""Step 1: finds the replacement for a module's `forward`, by that method's name or bytecode."""

import importlib
import re

from torch.nn import Module

from torch_ops._accelerate.candidates import is_candidate
from torch_ops._accelerate.fusion.block import find_block
from torch_ops._accelerate.replacement import (
    Replacement,
    Settings,
    SkipReason,
    VerificationCache,
    class_defining_forward,
    qualified_name,
)
from torch_ops._accelerate.verify import verify
from torch_ops._accelerate.wrappers import stock_class
from torch_ops._core import compat

# Maps the package that a `forward` was written in to a file of `libraries/`. Each file has a
# function `find`, and is imported only when a module of its library turns up.
_LIBRARIES = {
    "torch.nn": "torch_nn",
    "torch.ao": "ao_quantization",
    "torch_ops": "torch_nn",
    "torchao": "torchao",
    "liger_kernel": "liger",
    "timm": "timm",
    "torchvision": "torchvision",
    "diffusers": "diffusers",
    "diffusers_modules": "diffusers",  # code that came with a checkpoint
    "transformers": "transformers",
    "transformers_modules": "transformers",
}
_WITHOUT_KERNEL = re.compile(r"(Batch|Instance|Response)Norm")
_NOTHING_TO_FUSE = SkipReason("its forward has changed, and now has nothing to fuse")


def match_class(
    cls: type[Module], settings: Settings, cache: VerificationCache
) -> Replacement | SkipReason:
    """Returns a new replacement for the `forward` of `cls`. It has not been verified yet."""
    if issubclass(cls, compat.SCRIPT_MODULES):
        return SkipReason("it is compiled to TorchScript")
    cls = stock_class(cls)
    name = qualified_name(cls.forward)
    if _WITHOUT_KERNEL.search(name):
        return SkipReason("there is no kernel for this kind of norm")
    found: type[Replacement] | None = None
    for package, file in _LIBRARIES.items():
        if name.startswith(f"{package}."):
            try:
                found = importlib.import_module(f"{__package__}.libraries.{file}").find(cls)
            except ImportError as error:
                reason = f"this version of {package} is not known ({error})"
                return SkipReason(reason, Replacement.advice)
    if found is None:
        return SkipReason("its forward is not one that torch_ops knows")
    return found(cls.forward, settings, cache)


def match_and_verify(
    module: Module, settings: Settings, cache: VerificationCache
) -> Replacement | SkipReason:
    """Returns a replacement that is safe to install on `module`, or the reason there is none."""
    replacement = match_class(type(module), settings, cache)
    if isinstance(replacement, SkipReason):
        return replacement
    # The stock `forward` may call a helper method that this instance overrides.
    for name in replacement.stock.__code__.co_names:
        if name != "forward" and name in vars(module) and callable(getattr(type(module), name, 0)):
            return SkipReason(f"its {name} is not one that torch_ops knows")
    return replacement.skip_reason(module) or verify(replacement, module) or replacement


def match_norm_or_block(
    module: Module, settings: Settings, cache: VerificationCache
) -> Replacement | SkipReason:
    """Also finds the replacement for a module that is no norm itself, but has something to fuse."""
    found = match_and_verify(module, settings, cache) if is_candidate(module) else None
    if isinstance(found, Replacement):
        return found
    block = find_block(module, settings, cache)
    return block if isinstance(block, Replacement) else found or block or _NOTHING_TO_FUSE


def is_torch_ops_module(module: Module) -> bool:
    """Tells whether the module's `forward` is our own, and so on the kernels without a patch."""
    forward = vars(class_defining_forward(type(module)))["forward"]
    return qualified_name(forward).startswith("torch_ops.")
