"""The layer kind for `nn.Embedding`, and for subclasses that change what it has looked up."""

from torch import Tensor, nn
from torch.nn.functional import embedding

from torch_ops.qat.layers.base import PreparedLayer
from torch_ops.qat.modules import direct_use, subclassing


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

    def forward(self, input: Tensor) -> Tensor:
        if (preparation := self.active()) is None:
            return super().forward(input)
        quantizer = preparation.weights["weight"]
        amax = quantizer.amax_of(self.weight)
        if quantizer.rounds_rows_alone():  # It is then enough to round those that are looked up.
            return quantizer.round(super().forward(input), amax)
        options = self.padding_idx, None, self.norm_type, self.scale_grad_by_freq
        return embedding(input, quantizer.round(self.weight, amax), *options)
