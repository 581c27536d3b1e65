"""The demo's model: a byte-level transformer, plain or with int8 weights and activations."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor, nn

VOCABULARY = 256
_ACTIVATION_SCALE = 4 / 127  # layer norm keeps nearly all activations within ±4
_HEAD_WIDTH = 32


@dataclass(frozen=True)
class Ops:
    """The layer norm and the fake-quantization functions that a model is built with."""

    name: str
    layer_norm: type[nn.LayerNorm]
    quantizers: ModuleType | None  # `torch` or `torch_ops`, or None for plain linear layers

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        if self.quantizers is None:
            return nn.Linear(inputs, outputs)
        return _QuantizedLinear(inputs, outputs, self.quantizers)


class _QuantizedLinear(nn.Linear):
    zero_point: Tensor

    def __init__(self, inputs: int, outputs: int, quantizers: ModuleType) -> None:
        super().__init__(inputs, outputs)
        self.quantizers = quantizers
        self.register_buffer("zero_point", torch.zeros(outputs, dtype=torch.int32))

    def forward(self, input: Tensor) -> Tensor:
        input = self.quantizers.fake_quantize_per_tensor_affine(
            input, _ACTIVATION_SCALE, 0, -128, 127
        )
        scale = self.weight.detach().abs().amax(1) / 127
        weight = self.quantizers.fake_quantize_per_channel_affine(
            self.weight, scale, self.zero_point, 0, -128, 127
        )
        return nn.functional.linear(input, weight, self.bias)


class _Block(nn.Module):
    def __init__(self, width: int, ops: Ops) -> None:
        super().__init__()
        self.qkv = nn.Sequential(ops.layer_norm(width), ops.linear(width, 3 * width))
        self.mix = ops.linear(width, width)
        self.mlp = nn.Sequential(
            ops.layer_norm(width),
            ops.linear(width, 4 * width),
            nn.ReLU(),
            ops.linear(4 * width, width),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(hidden).unflatten(-1, (3, -1, _HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.mlp(hidden)
        return output


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, context: int, ops: Ops) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding.from_pretrained(
            0.1 * torch.randn(context, width), freeze=False
        )
        self.body = nn.Sequential(
            *(_Block(width, ops) for _ in range(layers)),
            ops.layer_norm(width),
            ops.linear(width, VOCABULARY),
        )

    def forward(self, text: Tensor) -> Tensor:
        """Returns the loss of predicting each byte of `text` from those before it."""
        logits = self.body(self.tokens(text[:, :-1]) + self.positions.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
