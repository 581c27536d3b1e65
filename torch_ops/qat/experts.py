"""Transformers' experts, trained against their rounding. Pickles name the class by this path."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from torch_ops._core import compat, routing
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops.qat import placement
from torch_ops.qat.rounding import Prepared, rounded_weight

# The implementations that pass the inner activations through `_apply_gate` or `act_fn`.
_OPEN_IMPLEMENTATIONS = ("auto", "grouped_mm", "batched_mm")


def weight_names(module: Any) -> tuple[str, ...]:
    """None at all unless `use_experts_implementation` has described the module."""
    if not all(name in vars(module) for name in ("has_gate", "is_transposed", "config")):
        return ()
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    weights = [getattr(module, name, None) for name in names]
    is_stacked = all(torch.is_tensor(w) and len(placement.shape_of(w)) == 3 for w in weights)
    return names if is_stacked else ()


def _rounded(spec: Spec, is_transposed: bool, weight: Tensor, amax: Tensor | None) -> Tensor:
    return (
        rounded_weight(weight.mT, spec, amax).mT
        if is_transposed
        else rounded_weight(weight, spec, amax)
    )


class _Remade:
    """A rounded weight that is made when the backward pass first asks, and freed with its nodes."""

    def __init__(self, make: Callable[..., Tensor], weight: Tensor, amax: Tensor | None) -> None:
        self.make, self.weight, self.amax = make, weight, amax
        self.version = compat.version_of(weight)
        self.tensor: Tensor | None = None

    def view(self, *geometry: Any) -> Tensor:
        if compat.version_of(self.weight) != self.version:
            raise RuntimeError(
                "torch_ops.qat: the experts' weight was modified by an inplace operation before "
                "its backward pass"
            )
        if self.tensor is None:
            self.tensor = self.make(self.weight.detach(), self.amax)
        return self.tensor.as_strided(*geometry)


@contextlib.contextmanager
def _without_keeping(remade: dict[int, _Remade]) -> Iterator[None]:
    """Has autograd save a way to make each view of the storages at these addresses."""

    def pack(tensor: Tensor) -> Any:
        source = remade.get(tensor.untyped_storage().data_ptr())
        if source is None:
            return tensor.detach()
        return functools.partial(
            source.view, tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    with torch.autograd.graph.saved_tensors_hooks(
        pack, lambda kept: kept() if callable(kept) else kept
    ):
        yield
    remade.clear()  # autograd keeps `pack` for as long as any tensor that it saved


class _StandIn:
    """The module as its own `forward` is to see it."""

    def __init__(self, module: Module, replaced: dict[str, Any]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)


class PreparedExperts(Prepared):
    """Every implementation gets weights that were rounded once for the call."""

    config: Any
    has_gate: bool
    is_transposed: bool

    def weight_names(self) -> tuple[str, ...]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    def amax_names(self) -> tuple[str, ...]:
        return "input_amax", "inner_amax"

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        rounding, stock = self._rounding, self._mixed[1].forward
        if rounding is None or not rounding.enabled:
            return stock(self, hidden_states, *args, **kwargs)
        recipe, spec = rounding.recipe, rounding.recipe._weight_spec()
        make, remade = functools.partial(_rounded, spec, self.is_transposed), {}
        replaced: dict[str, Any] = {}
        learns = torch.is_grad_enabled() and not routing.is_exporting()
        # Hooks that are there already, such as a checkpoint's, decide for themselves what to keep.
        remakes = (
            learns and routing.runs_eagerly(hidden_states) and not compat.has_saved_tensor_hooks()
        )
        for name in self.weight_names():
            weight = getattr(self, name)
            amax = rounding.amax_of(weight)
            if learns and is_compiling():
                replaced[name] = checkpoint(make, weight, amax, use_reentrant=False)
            else:
                replaced[name] = make(weight, amax)
            if remakes:
                remade[replaced[name].untyped_storage().data_ptr()] = _Remade(make, weight, amax)
        if recipe.activations is not None:
            hidden_states = self.rounded_input(hidden_states, recipe, "input_amax")
            name = "_apply_gate" if self.has_gate else "act_fn"
            activate = getattr(self, name)
            replaced[name] = lambda x: self.rounded_input(activate(x), recipe, "inner_amax")
            if self.config._experts_implementation not in _OPEN_IMPLEMENTATIONS:
                from transformers.integrations.moe import grouped_mm_experts_forward

                stock = grouped_mm_experts_forward
        with _without_keeping(remade) if remakes else contextlib.nullcontext():
            return stock(_StandIn(self, replaced), hidden_states, *args, **kwargs)
