"""What all kinds of prepared layer have in common."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import Self

from torch_ops._core import compat
from torch_ops.qat import matmul
from torch_ops.qat.merging import Adapter
from torch_ops.qat.modules import placement, subclassing
from torch_ops.qat.quantizers import InputQuantizer, WeightQuantizer
from torch_ops.qat.recipes import Recipe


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


def keep_parent_off_fast_path(*_: object) -> None:
    """Does nothing. A `TransformerEncoderLayer` calls its layers if any of them has a hook."""


class PreparedLayer(subclassing.Mixin):
    """The base of the layer kinds. A prepared module's class derives from its kind and its own.

    A kind says where the weights are, and has a `forward` that goes through `rounded_linear` or
    `substitution.run_with_rounded_weights`. While `active()` is None, that is the stock `forward`.
    """

    # For each weight in turn, the name of the buffer that may hold its input's running maximum.
    # It is empty for a kind whose inputs are not numbers to round.
    input_buffers: ClassVar[tuple[str, ...]] = ("input_amax",)
    # Whether `forward` takes the `adapters` of PEFT's linear wrapper. The weights of other kinds
    # can be adapted with PEFT's `target_parameters`.
    takes_adapters: ClassVar[bool] = False

    _preparation: Preparation | None = None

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
        quantizer = preparation.inputs.get(weight_name)
        return x if quantizer is None else quantizer.round(self, x)

    def rounded_linear(
        self,
        preparation: Preparation,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        adapters: Sequence[Adapter],
    ) -> Tensor:
        """Computes `linear` with the quantizers of the weight that is named "weight"."""

        def round_input(x: Tensor) -> Tensor:
            return self.rounded_input(preparation, "weight", x)

        quantizer = preparation.weights["weight"]
        return matmul.rounded_linear(input, weight, bias, adapters, quantizer, round_input)

    def use_recipe(self, recipe: Recipe, name: str) -> Preparation:
        """Gives the layer new quantizers. It keeps its running maxima, its switch and its hook."""
        names = self.weight_names(self)
        if not self.input_buffers:
            recipe = dataclasses.replace(recipe, activations=None)
        weights = {weight: recipe._weight_quantizer() for weight in names}
        pairs = zip(names, map(recipe._input_quantizer, self.input_buffers), strict=False)
        inputs = {weight: quantizer for weight, quantizer in pairs if quantizer is not None}
        before = self._preparation or Preparation(name, recipe, weights, inputs)
        self._preparation = dataclasses.replace(
            before, recipe=recipe, weights=weights, inputs=inputs
        )
        return self._preparation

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
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        for quantizer in self._input_quantizers():  # `assign=True` may have changed the device.
            quantizer.repair_state(self, quantizer.running_maximum(self))

    def extra_repr(self) -> str:
        recipe = "" if self._preparation is None else repr(self._preparation.recipe)
        return ", ".join(filter(None, (super().extra_repr(), recipe)))
