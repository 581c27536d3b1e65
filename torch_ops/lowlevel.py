"""Runs a single forward or backward pass on the kernels, without autograd or autocast.

`out=` takes buffers that the caller owns, in the order of the results. If `out` or one of its
entries is None, that result is allocated. A buffer with the wrong shape, dtype or device, or one
that overlaps another operand, raises an error before anything is written.

`stream=` names the CUDA stream to run on. As with `torch.cuda.stream`, the caller must synchronize
it with other streams.
"""

from torch_ops._ops.norm.lowlevel import (
    layer_norm_backward,
    layer_norm_forward,
    layer_norm_inference,
)
from torch_ops._ops.quant.static.lowlevel import fake_quantize_backward, fake_quantize_forward

__all__ = [
    "fake_quantize_backward",
    "fake_quantize_forward",
    "layer_norm_backward",
    "layer_norm_forward",
    "layer_norm_inference",
]
