"""Walks a model as if nothing wrapped or sharded it, and finds the weights that it uses."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_ops.qat import computed, lora, mixins, wrappers
from torch_ops.qat.placement import Placement
from torch_ops.qat.rounding import Rounding, rounding_of

WITHOUT_VALUES = "it is on the meta device: load its values"


class Site(NamedTuple):
    """A module of the stock model, and what surrounds it while its parameters can be read."""

    name: str  # as it would be without wrappers
    module: Any
    chain: list[Any]  # the wrappers around it from the outside in, and then the module itself
    parent: Module | None  # which holds the first of the chain
    placement: Placement

    @property
    def rounding(self) -> Rounding | None:
        return rounding_of(self.module)

    @property
    def adapters(self) -> list[Any]:
        return [*filter(wrappers.is_adapter, self.chain)]

    def key(self, attribute: str) -> str:
        return f"{self.name}.{attribute}".lstrip(".")


def walk(model: Module, visit: Callable[[Site], None], writes: bool = False) -> None:
    """Visits each module before its children. `writes` says that `visit` changes parameters."""
    placement = Placement(model)

    def descend(name: str, outermost: Module, parent: Module | None) -> None:
        chain = [outermost]
        while (inner := wrappers.wrapped_by(chain[-1])) is not None:
            chain.append(inner)
        with contextlib.ExitStack() as stack:
            for link in chain:
                stack.enter_context(placement.entered(link, writes))
            # FSDP may wrap each layer of an adapter by itself.
            for adapter in filter(wrappers.is_adapter, chain):
                for unit in filter(wrappers.is_fsdp, adapter.modules()):
                    stack.enter_context(placement.entered(unit, writes))
            module = chain[-1]
            visit(site := Site(name, module, chain, parent, placement))
            for child_name, child in [*module._modules.items()]:
                is_resolved = child_name == "parametrizations" and (site.rounding or site.adapters)
                if child is not None and not is_resolved:
                    descend(f"{name}.{child_name}".lstrip("."), child, module)

    descend("", model, None)


def stock_class(module: Module) -> type[Module]:
    """Returns the class that the module had before `prepare`, FSDP2 or `parametrize` changed it."""
    return next(
        kind
        for kind in type(module).__mro__
        if issubclass(kind, Module)
        and not issubclass(kind, mixins.Mixin)
        and not computed.is_made_by_parametrize(kind)
        and "FSDPModule" not in (base.__name__ for base in kind.__mro__)
    )


def local_copy(module: Module, read: Callable[[Tensor], Tensor], placement: Placement) -> Any:
    """Returns a stock module with the attributes of `module`, plain tensors, and no children."""
    twin = object.__new__(stock_class(module))
    vars(twin).update(
        {name: copy.copy(v) if type(v) in (list, set) else v for name, v in vars(module).items()},
        _modules={},
        _parameters={n: None if p is None else read(p) for n, p in module._parameters.items()},
        _buffers={
            n: None if b is None else placement.stored(b) for n, b in module._buffers.items()
        },
    )
    return twin


def _deep_copy(module: Module, placement: Placement) -> Any:
    """Returns a copy of a module and its children, in which adapters can be merged."""
    while wrappers.is_a(module, "FullyShardedDataParallel"):
        module = module.module  # type: ignore[assignment]

    def read(parameter: Tensor) -> Parameter:
        return Parameter(placement.read(parameter), requires_grad=False)

    twin = local_copy(module, read, placement)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _deep_copy(child, placement)
    return twin


def _merge(adapter: Any, is_rounded: bool) -> None:
    """Leaves a copy's base layer with the weights that the adapter's next call would use."""
    must_unmerge = adapter.merged and adapter.disable_adapters
    if must_unmerge or not (is_rounded or adapter.merged or adapter.disable_adapters):
        for parameter in wrappers.innermost(adapter).parameters(recurse=False):
            parameter.data = parameter.data.clone()
        adapter.unmerge() if must_unmerge else adapter.merge()


def effective_tensors(site: Site) -> dict[str, Tensor]:
    """Returns the parameters that a prepared or adapted module computes with, unrounded.

    Adapters are merged, and parametrizations and pruning are applied. The model is unchanged.
    """
    outer = _deep_copy(site.adapters[0] if site.adapters else site.module, site.placement)
    adapters: list[Any] = []
    module: Any = outer
    while (inner := wrappers.wrapped_by(module)) is not None:
        adapters += [module] * wrappers.is_adapter(module)
        module = inner
    computed.replace(module, computed.values_in(module))
    names = [*module._parameters]
    with contextlib.ExitStack() as stack:
        for adapter in adapters:
            # The `merge` of a parameter's wrapper does not round as its `forward` does.
            _merge(adapter, site.rounding is not None or lora.wraps_parameter(adapter))
            if lora.wraps_parameter(adapter):
                stack.enter_context(adapter._activate_lora(lora.active_names(adapter)))
        module = wrappers.innermost(outer)  # which some adapters merge by replacing
        found = {name: getattr(module, name, None) for name in names}
    if site.rounding and adapters and lora.wraps_linear(adapters[0]):
        found["weight"] = lora.merged(module.weight, *lora.adapters_of(adapters[0]))
    return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}


def turned(module: Module, weight: Tensor) -> Tensor:
    """Turns a weight that is stored transposed so that its inputs come last, or turns it back."""
    return weight.mT if getattr(module, "is_transposed", False) else weight


def objection(weight: Tensor) -> str | None:
    """Says why the values of a weight cannot be rounded for good, if they cannot."""
    if weight.is_meta:
        return WITHOUT_VALUES
    if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        return "it has a NaN or an infinity, so the training has diverged"
    return None
