"""The layer kind for transformers' `Conv1D`, the linear layer of GPT-2 with a transposed weight."""

from collections.abc import Sequence

from torch import Tensor, nn

from torch_ops.qat.layers.base import PreparedLayer
from torch_ops.qat.merging import Adapter
from torch_ops.qat.modules import placement, subclassing
from torch_ops.qat.quantizers import Tensors


class PreparedConv1D(PreparedLayer):
    takes_adapters = True

    weight: Tensor
    bias: Tensor

    @staticmethod
    def weight_names(module: nn.Module) -> tuple[str, ...]:
        is_stock = subclassing.has_forward_of(module, "transformers.pytorch_utils.Conv1D")
        return ("weight",) if is_stock else ()

    @staticmethod
    def stores_transposed(module: nn.Module) -> bool:
        return True

    def forward(
        self, x: Tensor, *, adapters: Sequence[Adapter] = (), kept: Tensors | None = None
    ) -> Tensor:
        if (preparation := self.active()) is None:
            output: Tensor = super().forward(x)
            return output
        # Only for a matrix does `linear` always add the bias before it rounds, as `Conv1D` does.
        rows = x.reshape(-1, x.shape[-1])
        with placement.saving_no_view_of(weight := self.weight):
            output = self.rounded_linear(preparation, rows, weight.T, self.bias, adapters, kept)
        return output.view(*x.shape[:-1], output.shape[-1])
