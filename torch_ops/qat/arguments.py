"""Checks the model that a function of `qat` is handed."""

import warnings
from typing import NoReturn

from torch.nn import Module

from torch_ops._core import checks
from torch_ops.qat import lora, placement, survey, wrappers
from torch_ops.qat.rounding import rounding_of


def refuse(op: str, name: str, reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat.{op}: {wrappers.plain_name(name) or 'the model'}: {reason}")


def warn(op: str, message: str) -> None:
    """Must be called by the public function itself, so that the warning names the user's line."""
    warnings.warn(f"torch_ops.qat.{op}: {message}", stacklevel=3)


def model_in(op: str, holder: object) -> Module:
    """Returns `holder` if it is a module, or else the model of a `Trainer` or a pipeline."""
    model = holder if isinstance(holder, Module) else getattr(holder, "model", None)
    if not isinstance(model, Module):
        expected = "a torch.nn.Module or a Trainer. Of a diffusion pipeline, pass the `transformer`"
        checks.reject_type(f"qat.{op}", "model", f"{expected} or the `unet`", holder)
    return model


def prepared_model_in(op: str, holder: object) -> Module:
    model = model_in(op, holder)
    if not survey.is_prepared(model):
        raise ValueError(f"torch_ops.qat.{op}: model is not prepared: call qat.prepare first")
    return model


def check_readable(op: str, model: Module) -> None:
    """Refuses a model whose parameters do not say all that it computes."""
    check_mergeable(op, model)
    if placement.lacks_its_root(model):
        refuse(op, "", "FSDP has sharded it: pass the FSDP module around it, or the Trainer")


def check_mergeable(op: str, model: Module) -> None:
    """Refuses a model whose adapters do something that no weight can express."""
    for name, module in model.named_modules():
        is_prompt = name.endswith("prompt_encoder") and wrappers.is_pefts(
            model.get_submodule(name.rpartition(".")[0])
        )
        if is_prompt or wrappers.is_a(module, "AdaptionPromptModel"):
            refuse(op, "", lora.PROMPT_OBJECTION)
        if wrappers.is_adapter(module) and (objection := lora.merging_objection(module)):
            refuse(op, name, objection)


def switched_off(model: Module) -> str | None:
    """Describes the layers that `export` and `bake` round although they are switched off."""
    roundings = filter(None, map(rounding_of, model.modules()))
    if count := sum(not rounding.enabled for rounding in roundings):
        return (
            f"{count} layers are switched off, and get rounded all the same. If they trained so, "
            "they have not adapted to that: call qat.set_enabled(model, True) before training."
        )
    return None
