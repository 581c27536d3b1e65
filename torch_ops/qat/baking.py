"""Writes the rounded weights into a model's parameters, and leaves a stock model."""

import collections
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torch_ops._core import compat
from torch_ops.qat import arguments, heads, layers, recording, references, trained
from torch_ops.qat.modules import computed, ties, wrappers
from torch_ops.qat.trained import Site


def _remove_adapters(site: Site) -> None:
    """Puts the module in the place of PEFT's wrappers. Those of other libraries stay."""
    is_around_a_model = any(map(wrappers.is_tuner, site.chain))
    places = [index for index, link in enumerate(site.chain) if wrappers.is_from_peft(link)]
    if is_around_a_model or not places:
        return
    holder = site.chain[places[0] - 1] if places[0] else site.parent
    assert holder is not None
    for name, child in compat.tables_of(holder).children.items():
        if child is site.chain[places[0]]:
            compat.tables_of(holder).children[name] = site.chain[places[-1] + 1]


class _Baker:
    """Checks all weights in one walk and writes them in a second, so a refusal changes nothing."""

    def __init__(self, model: nn.Module) -> None:
        parameters = model.named_parameters(remove_duplicate=False)
        self.uses = collections.Counter(parameter for _, parameter in parameters)
        # For each parameter that is rounded as it is, the rules of the layers that share it.
        self.rules: dict[Tensor, list[object]] = collections.defaultdict(list)
        self.written: set[Tensor] = set()
        self.amaxes: dict[str, Tensor | None] = {}

    def check(self, site: Site) -> None:
        """Also finds each amax, which may depend on the siblings as they are before baking."""
        values = {} if site.is_stock else trained.effective_tensors(site)
        for name, quantizer in site.preparation.weights.items() if site.preparation else ():
            if objection := trained.objection(values[name]):
                arguments.refuse("bake", site.key(name), objection)
            self.amaxes[site.key(name)] = quantizer.amax_of(values[name], site.placement.read)
            parameter = compat.tables_of(site.module).parameters.get(name)
            if parameter is not None and not site.adapters:
                self.rules[parameter].append((quantizer.rule, site.is_transposed))

    def write(self, site: Site) -> None:
        module = site.module
        if not site.is_stock:
            values = trained.effective_tensors(site)
            computed.replace(module, values)
            if isinstance(module, layers.PreparedLayer) and site.preparation:
                for name, quantizer in site.preparation.weights.items():
                    amax = self.amaxes[site.key(name)]
                    values[name] = site.turned(quantizer.round(site.turned(values[name]), amax))
                module.uninstall()
            for name, value in values.items():
                self._overwrite(site, name, value)
        _remove_adapters(site)

    def _overwrite(self, site: Site, name: str, value: Tensor) -> None:
        """Writes a parameter. If another module shares it, this one gets a parameter of its own."""
        parameter = compat.tables_of(site.module).parameters[name]
        assert parameter is not None
        if name.endswith("bias") and torch.equal(site.placement.read(parameter), value):
            return
        rules = self.rules[parameter]
        if len(rules) == self.uses[parameter] and all(rule == rules[0] for rule in rules):
            if parameter in self.written:  # Layers that round it alike stay tied.
                return
            self.written.add(parameter)
        elif self.uses[parameter] > 1:
            self.rules[parameter].clear()
            self.uses[parameter] -= 1
            parameter = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
            compat.tables_of(site.module).parameters[name] = parameter
        site.placement.write(parameter, value)


def _settle_ties(model: nn.Module) -> None:
    tensors = {
        wrappers.plain_name(name): tensor
        for named in (model.named_parameters, model.named_buffers)
        for name, tensor in named(remove_duplicate=False)
    }

    def is_tied(target: str, source: str) -> bool:
        # Offloading and FSDP hide a tie, so only plain tensors can show that one is broken.
        pair = [tensors.get(target), tensors.get(source)]
        return pair[0] is pair[1] or any(t is None or t.is_meta or t.ndim < 2 for t in pair)

    ties.settle(model, is_tied)


def _nothing_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "torch_ops.qat.bake has merged the adapters: save the model that it returned"
    )


def _shed_peft(model: nn.Module) -> nn.Module:
    """Returns the model inside a `PeftModel`.

    A trainer may still hold the `PeftModel`, whose `save_pretrained` would write an empty adapter.
    So that method saves the whole model from here on.
    """
    wrapper: Any = next(filter(wrappers.is_from_peft, wrappers.chain_of(model)), None)
    if wrapper is None:
        return model
    inner: nn.Module = wrapper.unload()
    vars(wrapper)["save_pretrained"] = getattr(inner, "save_pretrained", _nothing_to_save)
    # Only the module that FSDP has sharded can gather the weights, so that stays on top.
    return inner if wrapper is model and not wrappers.is_fsdp(model) else model


@torch.no_grad()
def _bake(model: nn.Module) -> nn.Module:
    baker = _Baker(model)
    trained.walk(model, baker.check)
    trained.walk(model, baker.write, writes=True)
    for module in model.modules():
        if vars(module).get("_hf_peft_config_loaded"):  # Transformers would save only adapters.
            vars(module)["_hf_peft_config_loaded"] = False
    heads.unwatch(model)
    recording.stop(model)
    references.unwatch(model)
    _settle_ties(wrappers.innermost(model))
    return _shed_peft(model)


def bake(model: object) -> nn.Module:
    """Merges the adapters, writes the rounded weights into the parameters, and ends the rounding.

    Each weight becomes `Q(weight + adapters)`, in its own shape and dtype. The result is a stock
    model, and so rounds no activations. If the model is sharded, every process must call this.

    Args:
        model: A prepared model, or a `Trainer` that holds one. It is changed in place.

    Returns:
        The model, or for a `PeftModel` the model inside it.

    Example:
        >>> import torch
        >>> from torch_ops import qat
        >>> layer, x = qat.prepare(torch.nn.Linear(64, 8), "w4a16"), torch.randn(2, 64)
        >>> trained = layer(x)
        >>> torch.equal(qat.bake(layer)(x), trained)
        True
    """
    root = arguments.prepared_model_in("bake", model)
    arguments.check_readable("bake", root)
    if switched_off := arguments.switched_off(root):
        arguments.warn("bake", switched_off)
    if any(preparation.inputs for _, preparation in layers.prepared_in(root)):
        arguments.warn(
            "bake",
            "the baked model has the rounded weights, but no longer rounds its activations, so "
            "its outputs differ from the trained ones. qat.export keeps both.",
        )
    stock = _bake(root)
    for name in ("model", "model_wrapped"):  # A Trainer has both.
        if model is not root and getattr(model, name, None) is root:
            setattr(model, name, stock)
    return stock
