"""What all kinds of prepared layer have in common."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import Self

from torch_ops._core import compat
from torch_ops.qat import keeping, matmul, substitution
from torch_ops.qat.basis import Basis
from torch_ops.qat.merging import Adapter
from torch_ops.qat.modules import parallel, placement, subclassing
from torch_ops.qat.quantizers import InputQuantizer, Tensors, WeightQuantizer
from torch_ops.qat.recipes import Recipe

# The keys of a layer's importances in its state_dict, for each of its weights in turn.
IMPORTANCE_KEYS = "input_importance", "inner_importance"


class Observer(Protocol):
    """Is shown what a layer multiplies its weights by, while `calibrate` runs the model."""

    def observe(self, weight_name: str, x: Tensor, expert: int | None = None) -> None:
        """Takes a weight's input, or the tokens that were sent to one of this process's experts."""


@dataclasses.dataclass(eq=False)
class Preparation:
    """Everything that `prepare` gives a layer, apart from the buffers of its quantizers."""

    name: str  # the layer's name in the model, for messages
    recipe: Recipe
    # The quantizers, both under the name of the weight. `inputs` is empty for weight-only recipes.
    weights: dict[str, WeightQuantizer]
    inputs: dict[str, InputQuantizer]
    enabled: bool = True
    hook: RemovableHandle | None = None  # which keeps the parent from bypassing the layer
    watch: object = None  # see `additions.watch`
    # The shape of an importance, for each weight that can have one. FSDP1 hides a weight's shape.
    importance_shapes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    observer: Observer | None = None


def keep_parent_off_fast_path(*_: object) -> None:
    """Does nothing. A `TransformerEncoderLayer` calls its layers if any of them has a hook."""


def _importance_attribute(key: str) -> property:
    """Torch's checkpoints and `functional_call` expect an attribute for each key of a state."""

    def get(layer: "PreparedLayer") -> Tensor | None:
        name = layer._names_by_key().get(key)
        return None if name is None else layer.importances().get(name)

    def set(layer: "PreparedLayer", importance: Tensor | None) -> None:
        layer._use_importance(layer._names_by_key()[key], importance)

    return property(get, set)


class PreparedLayer(subclassing.Mixin):
    """The base of the layer kinds. A prepared module's class derives from its kind and its own.

    A kind says where the weights are, and has a `forward` that goes through `rounded_linear` or
    `substitution.run_with_rounded_weights`. While `active()` is None, that is the stock `forward`.
    During `generate`, it uses the result of `tensors_to_keep` instead of rounding.
    """

    # For each weight in turn, the name of the buffer that may hold its input's running maximum.
    # It is empty for a kind whose inputs are not numbers to round.
    input_buffers: ClassVar[tuple[str, ...]] = ("input_amax",)
    # Whether `forward` takes the `adapters` of PEFT's linear wrapper. The weights of other kinds
    # can be adapted with PEFT's `target_parameters`.
    takes_adapters: ClassVar[bool] = False
    # Whether the weights are stacks. The kind then shows an `Observer` each expert's tokens itself.
    has_experts: ClassVar[bool] = False

    _preparation: Preparation | None = None

    input_importance, inner_importance = map(_importance_attribute, IMPORTANCE_KEYS)

    @staticmethod
    def weight_names(module: nn.Module) -> tuple[str, ...]:
        """Names the weights to round, or none if `module` is not of this kind."""
        raise NotImplementedError

    @staticmethod
    def stores_transposed(module: nn.Module) -> bool:
        """Tells whether the last dimension of the weights runs over the outputs."""
        return False

    def active(self) -> Preparation | None:
        """Returns the layer's preparation, unless it is switched off or baked."""
        preparation = self._preparation
        return preparation if preparation is not None and preparation.enabled else None

    def rounded_input(self, preparation: Preparation, weight_name: str, x: Tensor) -> Tensor:
        if preparation.observer is not None:
            preparation.observer.observe(weight_name, x)
        quantizer = preparation.inputs.get(weight_name)
        return x if quantizer is None else quantizer.round(self, x)

    def rounded_linear(
        self,
        preparation: Preparation,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        adapters: Sequence[Adapter],
        kept: Tensors | None = None,
    ) -> Tensor:
        """Computes `linear` with the quantizers of the weight that is named "weight".

        A wrapper that passes `kept` has merged its adapters into that already. It passes them too
        only if they have dropout. An empty `kept` says that nothing is kept.
        """
        if kept is None and not adapters:
            kept = keeping.tensors_of(self, input)
        rounded = kept["weight"] if kept else None

        def round_input(x: Tensor) -> Tensor:
            return self.rounded_input(preparation, "weight", x)

        quantizer = preparation.weights["weight"]
        return matmul.rounded_linear(input, weight, bias, adapters, quantizer, round_input, rounded)

    def add_to(self, basis: Basis) -> None:
        preparation = basis.add_entry(vars(self), "_preparation")
        for name in preparation.weights:
            basis.add_parameter(self, name)
            if (shared := basis.add_entry(preparation.weights, name).shared) is not None:
                shared.add_to(basis)

    def tensors_to_keep(self, adapters: Sequence[Adapter] = ()) -> Tensors:
        """Returns what `forward` takes as `kept`, if the kind has linear layers or experts."""
        assert self._preparation is not None
        quantizers, is_transposed = self._preparation.weights, self.stores_transposed(self)
        if self.has_experts:
            return substitution.weights_to_keep(self, quantizers, is_transposed)
        weight: Any = compat.tables_of(self).parameters["weight"]
        weight = weight.T if is_transposed else weight
        return {"weight": matmul.weight_to_keep(weight, adapters, quantizers["weight"])}

    def use_recipe(self, recipe: Recipe, name: str) -> Preparation:
        """Gives the layer new quantizers. It keeps its running maxima, its switch and its hook."""
        names = self.weight_names(self)
        if not self.input_buffers:
            recipe = dataclasses.replace(recipe, activations=None)
        weights = {weight: recipe._weight_quantizer() for weight in names}
        pairs = zip(names, map(recipe._input_quantizer, self.input_buffers), strict=False)
        inputs = {weight: quantizer for weight, quantizer in pairs if quantizer is not None}
        before = self._preparation or Preparation(name, recipe, weights, inputs)
        shapes = {name: self._importance_shape(name) for name in names if weights[name].searches}
        self._preparation = dataclasses.replace(
            before, recipe=recipe, weights=weights, inputs=inputs, importance_shapes=shapes
        )
        return self._preparation

    def _importance_shape(self, weight_name: str) -> tuple[int, ...]:
        *experts, height, width = placement.shape_of(getattr(self, weight_name))
        return (*experts, height if self.stores_transposed(self) else width)

    def importances(self) -> dict[str, Tensor]:
        """Returns the importances that are not uniform, under the names of their weights."""
        quantizers = {} if self._preparation is None else self._preparation.weights
        return {name: q.importance for name, q in quantizers.items() if q.importance is not None}

    def set_importance(self, weight_name: str, importance: Tensor | None) -> None:
        """Gives a weight a copy of `importance`, if the weight's scales are searched."""
        if weight_name not in self._names_by_key().values():
            return
        if importance is not None:
            with torch.inference_mode(False):
                importance = importance.detach().to(torch.float32, copy=True).contiguous()
        self._use_importance(weight_name, importance)
        self._move_importances()

    def _use_importance(self, weight_name: str, importance: Tensor | None) -> None:
        """Replaces the quantizer, so that a backward pass that is still to come keeps its own."""
        assert self._preparation is not None
        weights, first = self._preparation.weights, parallel.first_expert(self)
        weights[weight_name] = dataclasses.replace(
            weights[weight_name], importance=importance, first_expert=first
        )

    def _move_importances(self) -> None:
        for name, quantizer in self._preparation.weights.items() if self._preparation else ():
            if quantizer.importance is not None:
                quantizer.move_to(placement.device_of(self, getattr(self, name)))

    def _names_by_key(self) -> dict[str, str]:
        """Names the weights whose scales are searched, under the keys of their importances."""
        quantizers = {} if self._preparation is None else self._preparation.weights
        pairs = zip(IMPORTANCE_KEYS, quantizers, strict=False)
        return {key: name for key, name in pairs if quantizers[name].searches}

    def importance_objection(self, weight_name: str, importance: object) -> str | None:
        """Says why a stored value is no importance for a searched weight, or returns None."""
        assert self._preparation is not None
        shape = self._preparation.importance_shapes[weight_name]
        if not isinstance(importance, Tensor) or importance.shape != shape:
            return f"is not a tensor of the shape {[*shape]}"
        if importance.is_meta or not (importance.isfinite() & (importance >= 0)).all():
            return "has values that are missing, negative or not finite"
        return None

    @classmethod
    def install(
        cls, module: nn.Module, recipe: Recipe, name: str, parent: nn.Module | None
    ) -> Preparation:
        """Makes `module` a prepared layer of this kind."""
        subclassing.add(module, cls)
        assert isinstance(module, PreparedLayer)
        preparation = module.use_recipe(recipe, name)
        for weight_name, quantizer in preparation.inputs.items():
            quantizer.reset_state(module, placement.device_of(module, getattr(module, weight_name)))
        if isinstance(parent, nn.TransformerEncoderLayer):
            preparation.hook = module.register_forward_pre_hook(keep_parent_off_fast_path)
        return preparation

    def uninstall(self) -> None:
        for quantizer in self._input_quantizers():
            quantizer.remove_state(self)
        if hook := vars(self).pop("_preparation").hook:
            hook.remove()
        subclassing.remove(self)

    def _input_quantizers(self) -> list[InputQuantizer]:
        return [] if self._preparation is None else [*self._preparation.inputs.values()]

    def running_maxima(self) -> list[Tensor]:
        found = (quantizer.running_maximum(self) for quantizer in self._input_quantizers())
        return [maximum for maximum in found if maximum is not None]

    def reset_running_maxima(self) -> None:
        for quantizer in self._input_quantizers():
            if (maximum := quantizer.running_maximum(self)) is not None:
                quantizer.reset_state(self, maximum.device)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Is called by `to`, `half`, `to_empty` and the like."""
        before = {each: each.running_maximum(self) for each in self._input_quantizers()}
        getattr(super(), compat.CONVERT)(function, recurse)
        for quantizer, maximum in before.items():
            quantizer.repair_state(self, maximum)
        self._move_importances()
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        found = {key: getattr(self, key) for key in IMPORTANCE_KEYS}
        state |= {prefix + key: value for key, value in found.items() if value is not None}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """A missing importance is no error. The weight then keeps the one that it has."""
        names = {prefix + key: name for key, name in self._names_by_key().items()}
        others = {key: value for key, value in state.items() if key not in names}
        super()._load_from_state_dict(others, prefix, *args)
        errors = args[-1]
        for key in filter(state.__contains__, names):
            if objection := self.importance_objection(names[key], state[key]):
                errors.append(f"torch_ops.qat: {key} {objection}")
            else:
                self.set_importance(names[key], state[key])
        for quantizer in self._input_quantizers():  # `assign=True` may have changed the device.
            quantizer.repair_state(self, quantizer.running_maximum(self))

    def extra_repr(self) -> str:
        recipe = "" if self._preparation is None else repr(self._preparation.recipe)
        return ", ".join(filter(None, (super().extra_repr(), recipe)))
