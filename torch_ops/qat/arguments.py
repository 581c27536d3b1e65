"""Checks what a public function of `qat` is handed. `op` is that function's name."""

import os
import warnings
from pathlib import Path
from typing import NoReturn

from torch.nn import Module

from torch_ops._core import checks
from torch_ops.qat import layers, lora
from torch_ops.qat.modules import placement, wrappers


def refuse(op: str, name: str, reason: str) -> NoReturn:
    """Raises an error about the module or the weight `name`."""
    raise ValueError(f"torch_ops.qat.{op}: {wrappers.plain_name(name) or 'the model'}: {reason}")


def warn(op: str, message: str) -> None:
    """Warns at the user's line, provided that the public function itself calls this."""
    warnings.warn(f"torch_ops.qat.{op}: {message}", stacklevel=3)


def path_in(op: str, name: str, path: object) -> Path:
    """Checks the argument `name`, and returns it as an absolute path without links."""
    if not isinstance(path, str | os.PathLike):
        checks.reject_type(f"qat.{op}", name, "a path", path)
    return Path(path).resolve()


def model_in(op: str, holder: object) -> Module:
    """Returns `holder` if it is a module, or else the model of a `Trainer` or a pipeline."""
    model = holder if isinstance(holder, Module) else getattr(holder, "model", None)
    if not isinstance(model, Module):
        expected = "a torch.nn.Module or a Trainer. Of a diffusion pipeline, pass the `transformer`"
        checks.reject_type(f"qat.{op}", "model", f"{expected} or the `unet`", holder)
    return model


def prepared_model_in(op: str, holder: object) -> Module:
    model = model_in(op, holder)
    if not layers.is_prepared(model):
        raise ValueError(f"torch_ops.qat.{op}: model is not prepared: call qat.prepare first")
    return model


def check_readable(op: str, model: Module) -> None:
    """Refuses a model whose weights cannot be gathered, or do not say all that it computes."""
    check_mergeable(op, model)
    if placement.lacks_its_root(model):
        refuse(op, "", "FSDP has sharded it: pass the FSDP module around it, or the Trainer")


def check_mergeable(op: str, model: Module) -> None:
    """Refuses a model whose adapters do something that no weight can express."""
    for name, module in model.named_modules():
        is_prompt = name.endswith("prompt_encoder") and wrappers.is_from_peft(
            model.get_submodule(name.rpartition(".")[0])
        )
        if is_prompt or wrappers.is_a(module, "AdaptionPromptModel"):
            refuse(op, "", lora.PROMPT_OBJECTION)
        if wrappers.is_adapter(module) and (objection := lora.merging_objection(module)):
            refuse(op, name, objection)


def switched_off(model: Module) -> str | None:
    """Describes the layers that `export` and `bake` round although they are switched off."""
    if count := sum(not preparation.enabled for _, preparation in layers.prepared_in(model)):
        return (
            f"{count} layers are switched off, and get rounded all the same. If they trained "
            "without rounding, they have not adapted to it: call qat.set_enabled(model, True) "
            "before training."
        )
    return None
