"""Finds the models in what users hold in their place: a pipeline, or a trainer."""

from torch.nn import Module

from torch_ops._core import checks


def models_of(op: str, holder: object) -> dict[str, Module]:
    """Each under the prefix of its modules' names, which only those of diffusers need."""
    if isinstance(holder, Module):
        return {"": holder}
    # Diffusers has `components`, and transformers `model`.
    components = getattr(holder, "components", None)
    parts = components if isinstance(components, dict) else {"": getattr(holder, "model", None)}
    found = {name: part for name, part in parts.items() if isinstance(part, Module)}
    if not found:
        checks.reject_type(op, "model", "a torch.nn.Module, a pipeline or a Trainer", holder)
    return found


def as_one_model(op: str, holder: object) -> Module:
    models, whole = models_of(op, holder), Module()
    if "" in models:
        return models[""]
    for name, model in models.items():
        whole.add_module(name, model)
    return whole
