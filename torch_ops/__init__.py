"""Fast norms, fake quantization and quantization-aware training for PyTorch.

The public interface is what `__all__` lists, here and in the modules `cudnn`, `lowlevel`, `nn`,
`qat`, `rnn` and `schemes`. Everything else is private.
"""

from torch_ops import _stored, cudnn, lowlevel, nn, qat, rnn, schemes
from torch_ops._accelerate.models import accelerate, restore
from torch_ops._core.tensor_shape import TensorShape
from torch_ops._introspection import list_devices, list_targets, settings
from torch_ops._ops.activation.functional import act_and_mul
from torch_ops._ops.norm.functional import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    rms_norm,
)
from torch_ops._ops.norm.gated.functional import gated_rms_norm
from torch_ops._ops.norm.group.functional import group_norm
from torch_ops._ops.norm.rope.functional import rms_norm_rope
from torch_ops._ops.quant.dynamic.functional import dynamic_fake_quantize, quantize
from torch_ops._ops.quant.dynamic.quantized import Quantized
from torch_ops._ops.quant.static.functional import (
    fake_quantize,
    fake_quantize_per_channel_affine,
    fake_quantize_per_tensor_affine,
)
from torch_ops._ops.rope.functional import rope
from torch_ops._report import report

__all__ = [
    "Quantized",
    "TensorShape",
    "accelerate",
    "act_and_mul",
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
    "rms_norm_rope",
    "rnn",
    "rope",
    "schemes",
    "settings",
]

_stored.install_stand_ins()
