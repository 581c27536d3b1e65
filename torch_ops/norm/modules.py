"""The normalization modules. Pickles name them by this path, so they must stay importable here."""

import torch
from torch import Tensor

from torch_ops.norm.functional import layer_norm


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on torch_ops's kernels, with the same arguments and state_dict."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
