"""The gradient of `eager.layer.rounded_linear`, a linear layer whose weight is fake-quantized.

Only the C++ eager layer has the forward pass, in csrc/eager/linear.h. Its autograd node runs this
backward pass where it cannot run its own, as in a double backward or under a dispatch mode.
"""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from torch_ops._core.passes import Gradient, Grads, Tensors
from torch_ops._ops.quant.dynamic import op
from torch_ops._ops.quant.dynamic.spec import Spec

INPUTS = "input", "weight", "bias"


class Saved(NamedTuple):
    input: Tensor | None  # None if the weight is frozen
    weight: Tensor  # before rounding; the backward pass rounds it again, which saves a copy
    amax: Tensor | None
    importance: Tensor | None
    spec: Spec


def weight_gradient(rows: Tensor, inputs: Tensor, weight: Tensor | None) -> Tensor:
    """Returns `rows.T @ inputs` in the layout of `weight`, which saves autograd a copy."""
    is_transposed = weight is not None and weight.stride(0) < weight.stride(1)
    return inputs.t().mm(rows).t() if is_transposed else rows.t().mm(inputs)


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    grad = grads["output"]
    rows, computed = grad.reshape(-1, grad.shape[-1]), {}
    if "input" in needs:
        rounded = op.fake_quantize(
            saved.weight, saved.spec, None, None, saved.amax, saved.importance
        )
        computed["input"] = rows.mm(rounded).view(*grad.shape[:-1], rounded.shape[1])
    if "weight" in needs and saved.input is not None:
        inputs = saved.input.reshape(-1, saved.input.shape[-1])
        computed["weight"] = weight_gradient(rows, inputs, saved.weight)
    if "bias" in needs:
        computed["bias"] = rows.sum(0)
    return computed


GRADIENT = Gradient(INPUTS, {"output": INPUTS}, Saved, _backward)
