"""The layer kind for the experts of Llama 4, each of which is handed every token."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_ops.qat import substitution
from torch_ops.qat.layers.base import PreparedLayer
from torch_ops.qat.modules import subclassing


class PreparedLlama4Experts(PreparedLayer):
    input_buffers = "input_amax", "inner_amax"

    act_fn: Callable[[Tensor], Tensor]
    num_experts: int

    @staticmethod
    def weight_names(module: nn.Module) -> tuple[str, ...]:
        name = getattr(subclassing.own_class(module).forward, "__qualname__", None)
        return ("gate_up_proj", "down_proj") if name == "Llama4TextExperts.forward" else ()

    @staticmethod
    def stores_transposed(module: nn.Module) -> bool:
        return True

    def forward(self, hidden_states: Tensor) -> Tensor:
        if (preparation := self.active()) is None:
            output: Tensor = super().forward(hidden_states)
            return output
        x = self.rounded_input(preparation, "gate_up_proj", hidden_states)

        # The stock `forward` offers no place at which the inner activations could be rounded.
        def multiply(rounded: Any) -> Tensor:
            by_expert = x.view(self.num_experts, -1, x.shape[-1])
            gate, up = by_expert.bmm(rounded.gate_up_proj).chunk(2, -1)
            inner = self.rounded_input(preparation, "down_proj", up * self.act_fn(gate))
            return inner.bmm(rounded.down_proj).flatten(0, 1)

        return substitution.run_with_rounded_weights(self, x, preparation.weights, True, multiply)
