"""The layer kind for the experts of Llama 4, each of which is handed every token."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torch_ops.qat import keeping, substitution
from torch_ops.qat.layers.base import Observer, PreparedLayer
from torch_ops.qat.modules import subclassing
from torch_ops.qat.quantizers import Tensors


class PreparedLlama4Experts(PreparedLayer):
    input_buffers = "input_amax", "inner_amax"
    has_experts = True

    act_fn: Callable[[Tensor], Tensor]
    gate_up_proj: Tensor
    num_experts: int

    @staticmethod
    def weight_names(module: nn.Module) -> tuple[str, ...]:
        name = getattr(subclassing.own_class(module).forward, "__qualname__", None)
        return ("gate_up_proj", "down_proj") if name == "Llama4TextExperts.forward" else ()

    @staticmethod
    def stores_transposed(module: nn.Module) -> bool:
        return True

    def _activations(self, x: Tensor, weight: Tensor) -> Tensor:
        gate, up = x.matmul(weight).chunk(2, -1)
        return up * self.act_fn(gate)

    def _show_inputs(self, observer: Observer, x: Tensor) -> None:
        for expert, tokens in enumerate(x.view(self.num_experts, -1, x.shape[-1])):
            tokens = tokens[tokens.any(-1)]  # The router has zeroed those of other experts.
            observer.observe("gate_up_proj", tokens, expert)
            inner = self._activations(tokens, self.gate_up_proj[expert])
            observer.observe("down_proj", inner, expert)

    def forward(self, hidden_states: Tensor, *, kept: Tensors | None = None) -> Tensor:
        preparation = self.active()
        if preparation is not None and preparation.observer is not None:
            self._show_inputs(preparation.observer, hidden_states)
        if preparation is None or preparation.observer is not None:
            output: Tensor = super().forward(hidden_states)
            return output
        x = self.rounded_input(preparation, "gate_up_proj", hidden_states)

        # The stock `forward` offers no place at which the inner activations could be rounded.
        def multiply(rounded: Any) -> Tensor:
            by_expert = x.view(self.num_experts, -1, x.shape[-1])
            inner = self._activations(by_expert, rounded.gate_up_proj)
            inner = self.rounded_input(preparation, "down_proj", inner)
            return inner.bmm(rounded.down_proj).flatten(0, 1)

        kept, quantizers = kept or keeping.tensors_of(self, x), preparation.weights
        return substitution.run_with_rounded_weights(self, x, quantizers, True, multiply, kept)
