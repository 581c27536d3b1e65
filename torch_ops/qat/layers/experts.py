"""The layer kind for the experts of transformers' mixtures, whose weights are stacked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from torch_ops.qat import keeping, substitution
from torch_ops.qat.layers.base import Observer, PreparedLayer
from torch_ops.qat.modules import placement, subclassing
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.substitution import StandIn

# These implementations pass the inner activations through `_apply_gate` or `act_fn`, where we can
# round them. Any other is replaced by "grouped_mm" if the recipe rounds activations.
_OPEN_IMPLEMENTATIONS = "auto", "grouped_mm", "batched_mm"


class PreparedExperts(PreparedLayer):
    input_buffers = "input_amax", "inner_amax"
    has_experts = True

    config: Any
    has_gate: bool
    has_bias: bool

    @staticmethod
    def weight_names(module: nn.Module) -> tuple[str, ...]:
        # Transformers' `use_experts_implementation` sets these attributes.
        if not {"has_gate", "is_transposed", "config"} <= vars(module).keys():
            return ()
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        weights = [getattr(module, name, None) for name in names]
        is_stacked = all(torch.is_tensor(w) and len(placement.shape_of(w)) == 3 for w in weights)
        return names if is_stacked else ()

    @staticmethod
    def stores_transposed(module: nn.Module) -> bool:
        return bool(module.is_transposed)

    @property
    def _activation_name(self) -> str:
        return "_apply_gate" if self.has_gate else "act_fn"

    def _show_inputs(
        self, observer: Observer, x: Tensor, top_k_index: Tensor, *_: object, **__: object
    ) -> None:
        """Computes the inner activations once more, expert by expert.

        Each implementation of the experts has its own order for them, and some hide them.
        """
        first, second = self.weight_names(self)
        weights = getattr(self, first).mT if self.stores_transposed(self) else getattr(self, first)
        for expert, weight in enumerate(weights):
            tokens = x[(top_k_index == expert).any(-1) & x.any(-1)]  # Padding arrives as zeros.
            bias = getattr(self, f"{first}_bias")[expert] if self.has_bias else None
            inner = getattr(self, self._activation_name)(
                linear(tokens.to(weight.dtype), weight, bias)
            )
            observer.observe(first, tokens, expert)
            observer.observe(second, inner, expert)

    def forward(
        self, hidden_states: Tensor, *args: Any, kept: Tensors | None = None, **kwargs: Any
    ) -> Tensor:
        stock: Callable[..., Tensor] = subclassing.own_class(self).forward
        if (preparation := self.active()) is None:
            return stock(self, hidden_states, *args, **kwargs)
        if preparation.observer is not None:
            self._show_inputs(preparation.observer, hidden_states, *args, **kwargs)
            return stock(self, hidden_states, *args, **kwargs)
        first, second = preparation.weights
        activation: dict[str, object] = {}
        if preparation.inputs:
            hidden_states = self.rounded_input(preparation, first, hidden_states)
            name = self._activation_name
            activate = getattr(self, name)
            activation[name] = lambda x: self.rounded_input(preparation, second, activate(x))
            if self.config._experts_implementation not in _OPEN_IMPLEMENTATIONS:
                from transformers.integrations.moe import grouped_mm_experts_forward

                stock = grouped_mm_experts_forward
        return substitution.run_with_rounded_weights(
            StandIn(self, activation),
            hidden_states,
            preparation.weights,
            self.stores_transposed(self),
            lambda stand_in: stock(stand_in, hidden_states, *args, **kwargs),
            kept or keeping.tensors_of(self, hidden_states),
        )
