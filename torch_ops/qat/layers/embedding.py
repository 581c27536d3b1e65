"""The layer kind for `nn.Embedding`, and for subclasses that change what it has looked up."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import embedding

from torch_ops.qat import keeping
from torch_ops.qat.layers.base import PreparedLayer
from torch_ops.qat.merging import Adapter
from torch_ops.qat.modules import direct_use, subclassing
from torch_ops.qat.quantizers import Tensors


class PreparedEmbedding(PreparedLayer, nn.Embedding):
    input_buffers = ()
    stands_in_for = nn.Embedding

    @staticmethod
    def weight_names(module: nn.Module) -> tuple[str, ...]:
        # With a `max_norm`, each lookup changes the weight.
        if not isinstance(module, nn.Embedding) or module.max_norm is not None:
            return ()
        own = subclassing.own_class(module)
        is_stock = own.forward is nn.Embedding.forward
        return ("weight",) if is_stock or not direct_use.uses_its_own_weight(own) else ()

    def tensors_to_keep(self, adapters: Sequence[Adapter] = ()) -> Tensors:
        """Returns the whole rounded weight, or else the amax of its rows if they need one."""
        assert self._preparation is not None
        quantizer = self._preparation.weights["weight"]
        amax = quantizer.amax_of(self.weight)
        if not quantizer.rounds_rows_alone():
            return {"weight": quantizer.round(self.weight, amax)}
        return {} if amax is None else {"amax": amax}

    def forward(self, input: Tensor) -> Tensor:
        if (preparation := self.active()) is None:
            return super().forward(input)
        found = keeping.tensors_of(self, input) or self.tensors_to_keep()
        if "weight" not in found:  # It is enough to round the rows that are looked up.
            return preparation.weights["weight"].round(super().forward(input), found.get("amax"))
        options = self.padding_idx, None, self.norm_type, self.scale_grad_by_freq
        return embedding(input, found["weight"], *options)
