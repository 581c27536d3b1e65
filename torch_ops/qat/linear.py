"""A linear layer that trains against its rounding. Pickles name its class by this path."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_ops.qat import lora, matmul
from torch_ops.qat.rounding import Prepared


class PreparedLinear(Prepared):
    weight: Tensor
    bias: Tensor | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        from torch_ops.qat import additions  # which prepares layers, and so imports this module

        additions.watch()

    def weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def amax_names(self) -> tuple[str, ...]:
        return ("input_amax",)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        for name, running in self.running_maxima().items():
            self.set_running_maximum(name, torch.zeros_like(running))

    def forward(self, input: Tensor, *, adapters: lora.Adapters = ((), ())) -> Any:
        rounding, weight, bias = self._rounding, self.weight, self.bias
        if rounding is None or not rounding.enabled:
            return linear(input, weight, bias)
        is_per_sample = any(map(matmul.is_expanded, (weight, bias, *adapters[1])))
        x, device = input, input.device.type
        may_cast = weight.dtype is not torch.float64 and device != "meta"
        if may_cast and torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
            bias = bias if bias is None or is_per_sample else bias.to(x.dtype)
        x = self.rounded_input(x, rounding.recipe, "input_amax")
        multiply = matmul.per_sample_product if is_per_sample else matmul.product
        return multiply(x, weight, bias, rounding, adapters)
