"""The layer kinds for `nn.Linear` and for Falcon's subclass of it."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import linear

from torch_ops._core import compat
from torch_ops.qat import keeping
from torch_ops.qat.layers.base import PreparedLayer
from torch_ops.qat.merging import Adapter
from torch_ops.qat.modules import subclassing
from torch_ops.qat.quantizers import Tensors


class PreparedLinear(PreparedLayer):
    takes_adapters = True

    weight: Tensor
    bias: Tensor | None

    @staticmethod
    def weight_names(module: nn.Module) -> tuple[str, ...]:
        # A subclass with another `forward` may use its weight in any way.
        is_stock = subclassing.own_class(module).forward is nn.Linear.forward
        return ("weight",) if isinstance(module, nn.Linear) and is_stock else ()

    def forward(
        self, input: Tensor, *, adapters: Sequence[Adapter] = (), kept: Tensors | None = None
    ) -> Tensor:
        if (preparation := self.active()) is None:
            return linear(input, self.weight, self.bias)
        if kept is None and not adapters:
            kept = keeping.tensors_of(self, input) or {}
        # Decoding on a GPU waits for Python, so the usual case takes a short cut.
        if kept and not adapters and (rounded := kept["weight"]).dtype is input.dtype:
            x = self.rounded_input(preparation, "weight", input)
            return linear(x, rounded, compat.attribute_of(self, "bias"))
        return self.rounded_linear(preparation, input, self.weight, self.bias, adapters, kept)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        self.reset_running_maxima()


class PreparedFalconLinear(PreparedLinear):
    """Falcon's layer rounds the product to its dtype before it adds the bias."""

    @staticmethod
    def weight_names(module: nn.Module) -> tuple[str, ...]:
        name = "transformers.models.falcon.modeling_falcon.FalconLinear"
        return ("weight",) if subclassing.has_forward_of(module, name) else ()

    def forward(
        self, input: Tensor, *, adapters: Sequence[Adapter] = (), kept: Tensors | None = None
    ) -> Tensor:
        if (preparation := self.active()) is None:
            product = linear(input, self.weight)
        else:
            product = self.rounded_linear(preparation, input, self.weight, None, adapters, kept)
        return product if self.bias is None else product + self.bias
