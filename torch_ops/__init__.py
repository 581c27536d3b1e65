"""Normalization and fake quantization for PyTorch, at the speed of a memory copy.

The public interface is what `__all__` lists here and in the six modules that it names.
"""

from torch_ops import cudnn, lowlevel, nn, qat, rnn, schemes
from torch_ops._core.tensor_shape import TensorShape
from torch_ops._introspection import list_devices, list_targets, settings
from torch_ops.dynamic.functional import dynamic_fake_quantize, quantize
from torch_ops.dynamic.quantized import Quantized
from torch_ops.group.functional import group_norm
from torch_ops.integrations.models import accelerate, restore
from torch_ops.integrations.reporting import report
from torch_ops.norm.functional import (
    add_layer_norm,
    add_rms_norm,
    gated_rms_norm,
    layer_norm,
    rms_norm,
)
from torch_ops.quant.functional import (
    fake_quantize,
    fake_quantize_per_channel_affine,
    fake_quantize_per_tensor_affine,
)

__all__ = [
    "Quantized",
    "TensorShape",
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "cudnn",
    "dynamic_fake_quantize",
    "fake_quantize",
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
    "gated_rms_norm",
    "group_norm",
    "layer_norm",
    "list_devices",
    "list_targets",
    "lowlevel",
    "nn",
    "qat",
    "quantize",
    "report",
    "restore",
    "rms_norm",
    "rnn",
    "schemes",
    "settings",
]
