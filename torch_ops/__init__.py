"""Layer normalization and fake quantization for PyTorch, at the speed of a memory copy.

The public interface is what `__all__` lists here and in `torch_ops.nn`.
"""

from torch_ops import nn
from torch_ops.norm.functional import layer_norm
from torch_ops.quant.functional import (
    fake_quantize_per_channel_affine,
    fake_quantize_per_tensor_affine,
)

__all__ = [
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
    "layer_norm",
    "nn",
]
