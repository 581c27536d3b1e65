"""Walks a model as if nothing wrapped or sharded it, and finds the weights that it computes with.

`bake` and `export` both start from here.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_ops._core import compat
from torch_ops.qat import layers, lora
from torch_ops.qat.modules import computed, subclassing, wrappers
from torch_ops.qat.modules.placement import Placement

WITHOUT_VALUES = "it is on the meta device: load its values"


class Site(NamedTuple):
    """A module of the stock model, and what surrounds it while its parameters can be read."""

    name: str  # the name that it would have without wrappers
    chain: list[Module]  # the wrappers around it from the outside in, and then the module itself
    parent: Module | None  # the module that holds the first of the chain
    placement: Placement

    @property
    def module(self) -> Module:
        return self.chain[-1]

    @property
    def preparation(self) -> layers.Preparation | None:
        return layers.preparation_of(self.module)

    @property
    def adapters(self) -> list[Module]:
        return [*filter(wrappers.is_adapter, self.chain)]

    @property
    def is_stock(self) -> bool:
        """Whether the module computes with its parameters as they are."""
        return not (self.preparation or self.adapters)

    @property
    def is_transposed(self) -> bool:
        module = self.module
        return isinstance(module, layers.PreparedLayer) and module.stores_transposed(module)

    def turned(self, weight: Tensor) -> Tensor:
        """Transposes a weight whose inputs are not its last dimension, or transposes it back."""
        return weight.mT if self.is_transposed else weight

    def key(self, attribute: str) -> str:
        return f"{self.name}.{attribute}".lstrip(".")


def walk(model: Module, visit: Callable[[Site], None], writes: bool = False) -> None:
    """Visits each module before its children. `writes` says that `visit` changes parameters."""
    _descend(Site("", wrappers.chain_of(model), None, Placement(model)), visit, writes)


def _descend(site: Site, visit: Callable[[Site], None], writes: bool) -> None:
    # FSDP may wrap each layer of an adapter by itself.
    units = [unit for each in site.adapters for unit in filter(wrappers.is_fsdp, each.modules())]
    with contextlib.ExitStack() as stack:
        for link in (*site.chain, *units):
            stack.enter_context(site.placement.entered(link, writes))
        visit(site)
        for name, child in [*compat.tables_of(site.module).children.items()]:
            # `effective_tensors` has already applied the parametrizations of such a module.
            is_applied = name == "parametrizations" and not site.is_stock
            if child is not None and not is_applied:
                inner = Site(site.key(name), wrappers.chain_of(child), site.module, site.placement)
                _descend(inner, visit, writes)


def stock_class(module: Module) -> type[Module]:
    """Returns the class that the module had before `prepare`, FSDP2 or `parametrize` changed it."""
    return next(
        kind
        for kind in type(module).__mro__
        if issubclass(kind, Module)
        and not issubclass(kind, subclassing.Mixin)
        and not computed.is_made_by_parametrize(kind)
        and "FSDPModule" not in (base.__name__ for base in kind.__mro__)
    )


def local_copy(
    module: Module, read: Callable[[Parameter], Parameter], placement: Placement
) -> Module:
    """Returns a stock module with the attributes of `module`, plain tensors, and no children."""
    own = compat.tables_of(module)
    parameters = {name: p if p is None else read(p) for name, p in own.parameters.items()}
    buffers = {name: b if b is None else placement.stored(b) for name, b in own.buffers.items()}
    tables = compat.ModuleTables(parameters, buffers, {}, own.pre_hooks.copy())
    return compat.shallow_copy(module, stock_class(module), tables)


def _deep_copy(module: Module, placement: Placement) -> Module:
    """Returns a copy of a module and its children, in which adapters can be merged."""
    while wrappers.is_a(module, "FullyShardedDataParallel"):
        module = module.get_submodule("_fsdp_wrapped_module")

    def read(parameter: Tensor) -> Parameter:
        return Parameter(placement.read(parameter), requires_grad=False)

    copied = local_copy(module, read, placement)
    for name, child in compat.tables_of(module).children.items():
        compat.tables_of(copied).children[name] = (
            None if child is None else _deep_copy(child, placement)
        )
    return copied


def _merge(adapter: Any, is_merged_later: bool) -> None:
    """Gives the base layer of a copied wrapper the weights that its next call would use.

    With `is_merged_later` the caller adds the adapters, in a way that rounds as training did.
    """
    must_unmerge = adapter.merged and adapter.disable_adapters
    if must_unmerge or not (is_merged_later or adapter.merged or adapter.disable_adapters):
        for parameter in wrappers.innermost(adapter).parameters(recurse=False):
            parameter.data = parameter.data.clone()
        adapter.unmerge() if must_unmerge else adapter.merge()


def effective_tensors(site: Site) -> dict[str, Tensor]:
    """Returns the parameters that a prepared or adapted module computes with, unrounded.

    Adapters are merged, and parametrizations and pruning are applied. The model is unchanged.
    """
    outer = _deep_copy(site.adapters[0] if site.adapters else site.module, site.placement)
    chain = wrappers.chain_of(outer)
    adapters: list[Any] = [*filter(wrappers.is_adapter, chain)]
    computed.replace(chain[-1], computed.values_in(chain[-1]))
    names = [*compat.tables_of(chain[-1]).parameters]
    with contextlib.ExitStack() as stack:
        for adapter in adapters:
            # The `merge` of a parameter's wrapper does not round as its `forward` does.
            is_rounded_lora = site.preparation is not None and lora.wraps_linear(adapter)
            _merge(adapter, is_rounded_lora or lora.wraps_parameter(adapter))
            if lora.wraps_parameter(adapter):
                stack.enter_context(adapter._activate_lora(lora.active_names(adapter)))
        module = wrappers.innermost(outer)  # Some adapters merge by replacing the module.
        tensors = {name: getattr(module, name, None) for name in names}
    found = {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}
    if site.preparation and adapters and lora.wraps_linear(adapters[0]):
        found["weight"] = lora.merged_weight(adapters[0], Tensor.detach)
    return found


def objection(weight: Tensor) -> str | None:
    """Says why a weight cannot be baked or exported, or returns None if it can."""
    if weight.is_meta:
        return WITHOUT_VALUES
    if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        return "it has a NaN or an infinity, so the training has diverged"
    return None
