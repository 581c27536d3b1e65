"""The public function of the dynamic schemes."""

from torch import Tensor

from torch_ops._core import checks, fx
from torch_ops.dynamic import op
from torch_ops.dynamic.spec import OP
from torch_ops.schemes import Scheme, _spec_of


def dynamic_fake_quantize(input: Tensor, scheme: Scheme) -> Tensor:
    """Rounds each row or group of `input` to a scale that comes from its own range.

    The results are those of torchao's eager fake quantizers on the same device, bit for bit.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides. It is not copied.
        scheme: One of `torch_ops.schemes`. It says what a group is, and how it is rounded.

    Returns:
        A tensor of the input's shape and dtype, and of its strides if it is dense.
    """
    if fx.has_proxy(input):
        recorded: Tensor = fx.record_call(OP, input, scheme)
        return recorded
    checks.check_tensor(OP, "input", input)
    output: Tensor = op.fake_quantize(input, _spec_of(scheme))
    return output
