"""Finds the models inside a pipeline or a trainer, which users may pass in place of a model."""

from torch.nn import Module

from torch_ops._core import checks


def models_of(caller: str, holder: object) -> dict[str, Module]:
    """Returns each model under the prefix for its modules' names. Only diffusers needs prefixes."""
    if isinstance(holder, Module):
        return {"": holder}
    # A pipeline of diffusers has `components`. A Trainer or pipeline of transformers has `model`.
    components = getattr(holder, "components", None)
    parts = components if isinstance(components, dict) else {"": getattr(holder, "model", None)}
    found = {name: part for name, part in parts.items() if isinstance(part, Module)}
    if not found:
        checks.reject_type(caller, "model", "a torch.nn.Module, a pipeline or a Trainer", holder)
    return found


def as_one_model(caller: str, holder: object) -> Module:
    """Returns the one model in `holder`, or a new module that has its models as children."""
    models, whole = models_of(caller, holder), Module()
    if "" in models:
        return models[""]
    for name, model in models.items():
        whole.add_module(name, model)
    return whole
