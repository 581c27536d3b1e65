"""Writes the rounded weights into a model's parameters, and leaves a stock model."""

import collections
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torch_ops.qat import arguments, computed, installing, ties, trained, wrappers
from torch_ops.qat.rounding import rounded_weight, rounding_of
from torch_ops.qat.trained import Site


def _remove_adapters(site: Site) -> None:
    """Puts the module in the place of PEFT's wrappers. Those of other libraries stay."""
    is_around_a_model = any(map(wrappers.is_tuner, site.chain))
    places = [index for index, link in enumerate(site.chain) if wrappers.is_pefts(link)]
    if is_around_a_model or not places:
        return
    holder: Any = site.chain[places[0] - 1] if places[0] else site.parent
    for name, child in holder._modules.items():
        if child is site.chain[places[0]]:
            holder._modules[name] = site.chain[places[-1] + 1]


class _Baker:
    """Takes two walks, so that a weight that is refused leaves the whole model as it was."""

    def __init__(self, model: nn.Module) -> None:
        parameters = model.named_parameters(remove_duplicate=False)
        self.uses = collections.Counter(parameter for _, parameter in parameters)
        self.amaxes: dict[str, Tensor | None] = {}

    def check(self, site: Site) -> None:
        values = trained.effective_tensors(site) if site.rounding or site.adapters else {}
        if rounding := site.rounding:
            for name in site.module.weight_names():
                if objection := trained.objection(values[name]):
                    arguments.refuse("bake", site.key(name), objection)
                self.amaxes[site.key(name)] = rounding.amax_of(values[name], site.placement.read)

    def write(self, site: Site) -> None:
        module, rounding = site.module, site.rounding
        if rounding or site.adapters:
            values = trained.effective_tensors(site)
            computed.replace(module, values)
            if rounding:
                spec = rounding.recipe._weight_spec()
                for name in module.weight_names():
                    weight, amax = trained.turned(module, values[name]), self.amaxes[site.key(name)]
                    values[name] = trained.turned(module, rounded_weight(weight, spec, amax))
                installing.uninstall(module)
            for name, value in values.items():
                self._overwrite(site, name, value)
        _remove_adapters(site)

    def _overwrite(self, site: Site, name: str, value: Tensor) -> None:
        """A parameter that another module shares is left to that one."""
        parameter = site.module._parameters[name]
        if name.endswith("bias") and torch.equal(site.placement.read(parameter), value):
            return
        if self.uses[parameter] > 1:
            self.uses[parameter] -= 1
            parameter = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
            site.module._parameters[name] = parameter
        site.placement.write(parameter, value)


def _settle_ties(model: nn.Module) -> None:
    tensors = {
        wrappers.plain_name(name): tensor
        for named in (model.named_parameters, model.named_buffers)
        for name, tensor in named(remove_duplicate=False)
    }

    def is_tied(target: str, source: str) -> bool:
        """Offloading and FSDP hide a tie, so only plain tensors can show that one is broken."""
        pair = [tensors.get(target), tensors.get(source)]
        return pair[0] is pair[1] or any(t is None or t.is_meta or t.ndim < 2 for t in pair)

    ties.settle(model, is_tied)


def _nothing_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "torch_ops.qat.bake has merged the adapters: save the model that it returned"
    )


def _shed_peft(model: nn.Module) -> nn.Module:
    """Returns the model inside a `PeftModel`. Whoever still holds that must not save it empty."""
    link: Any = model
    while link is not None:
        if wrappers.is_pefts(link):
            inner: nn.Module = link.unload()
            vars(link)["save_pretrained"] = getattr(inner, "save_pretrained", _nothing_to_save)
            # Only the module that FSDP has sharded can gather the weights, so that stays on top.
            return inner if link is model and not wrappers.is_fsdp(model) else model
        link = wrappers.wrapped_by(link)
    return model


@torch.no_grad()
def _bake(model: nn.Module) -> nn.Module:
    baker = _Baker(model)
    trained.walk(model, baker.check)
    trained.walk(model, baker.write, writes=True)
    for module in model.modules():
        if vars(module).get("_hf_peft_config_loaded"):  # or transformers would save only adapters
            vars(module)["_hf_peft_config_loaded"] = False
    _settle_ties(wrappers.innermost(model))
    return _shed_peft(model)


def bake(model: object) -> nn.Module:
    """Merges the adapters, writes the rounded weights into the parameters, and ends the rounding.

    The result rounds no activations. If the model is sharded, every process must call this.

    Args:
        model: One that is prepared, or a `Trainer` that holds one. It is changed in place.

    Returns:
        The model, or for a `PeftModel` the model inside it.
    """
    root = arguments.prepared_model_in("bake", model)
    arguments.check_readable("bake", root)
    if switched_off := arguments.switched_off(root):
        arguments.warn("bake", switched_off)
    if any(r.recipe.activations for r in filter(None, map(rounding_of, root.modules()))):
        arguments.warn(
            "bake",
            "the baked model has the rounded weights, but no longer rounds its activations, so "
            "its outputs differ from the trained ones. qat.export keeps both.",
        )
    stock = _bake(root)
    for name in ("model", "model_wrapped"):  # of a Trainer
        if model is not root and getattr(model, name, None) is root:
            setattr(model, name, stock)
    return stock
