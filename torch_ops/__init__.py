"""Layer norm, RMS norm and fake quantization for PyTorch, at the speed of a memory copy.

The public interface is what `__all__` lists here, in `torch_ops.nn` and in `torch_ops.lowlevel`.
"""

from torch_ops import lowlevel, nn
from torch_ops.norm.functional import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from torch_ops.quant.functional import (
    fake_quantize,
    fake_quantize_per_channel_affine,
    fake_quantize_per_tensor_affine,
)

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "fake_quantize",
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
    "layer_norm",
    "lowlevel",
    "nn",
    "rms_norm",
]
