"""Single passes of the kernels, with no autograd and no autocast.

`out=` takes the caller's buffers, in the order of the results; where it or an entry is None, the
result is allocated. A buffer of the wrong shape, dtype or device, or one that overlaps another
operand, is refused before anything is written.

As with `torch.cuda.stream`, ordering a `stream=` against other streams is up to the caller.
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
