"""The layer and RMS norm modules.

Under `torch.compile` they give the compiler torch's own op. Inductor fuses that with the ops around
it, which is faster than calling a kernel that it cannot see into.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

# Liger replaces classes in torch.nn with its own, so the base classes come from their own module.
from torch.nn.modules import normalization

from torch_ops._core import checks, fx, routing, scripting
from torch_ops._core.routing import Route
from torch_ops._core.scripting import scripted_as
from torch_ops._ops.norm.functional import layer_norm, rms_norm
from torch_ops._ops.norm.op import normalize


def _leave_unchecked(input: Tensor) -> None:
    pass  # TorchScript cannot compile `check_images`, and compiles this function instead.


@scripted_as(_leave_unchecked)
def check_images(input: Tensor) -> None:
    """Checks that the input of a `LayerNorm2d` has four dimensions."""
    if not fx.has_proxy(input):
        checks.check_tensor("LayerNorm2d", "input", input)
        if input.ndim != 4:
            checks.reject("LayerNorm2d", f"input must be (N, C, H, W), got {list(input.shape)}")


def _suits_compiler(input: Tensor, dim: int | None, *parameters: Tensor | None) -> bool:
    """Tells whether torch's op can take the kernel's place in the graph that is being compiled."""
    if not isinstance(input, Tensor) or routing.route(input, *parameters) is not Route.REGISTERED:
        return False
    # Over the channels, torch's op would give the documented strides only in these two formats.
    return (
        dim is None
        or input.is_contiguous()
        or input.is_contiguous(memory_format=torch.channels_last)
    )


def _is_like_torchs(input: Tensor, eps: float | None, *parameters: Tensor | None) -> bool:
    """Tells whether torch's function takes the operands as they are.

    Each line that Dynamo traces adds guards to every call of the graph, so the usual call skips the
    checks and the casts of `normalize`.
    """
    if type(input) is not Tensor or input.is_nested or eps is None:
        return False
    for parameter in parameters:
        is_plain = type(parameter) is torch.nn.Parameter and parameter.dtype is input.dtype
        if parameter is not None and not is_plain:
            return False
    return input.is_floating_point()


@scripted_as(scripting.layer_norm)
def _layer_norm(
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dim: int | None = None,
) -> Tensor:
    if is_dynamo_compiling() and dim is None and _is_like_torchs(input, eps, weight, bias):
        return functional.layer_norm(input, shape, weight, bias, eps)
    if is_dynamo_compiling() and _suits_compiler(input, dim, weight, bias):
        call = input, None, shape, weight, bias, eps, dim, None, 0.0
        # On a permuted tensor, torch's traced and real backward passes give different strides.
        route = Route.STOCK if dim is None else Route.REFERENCE
        output: Tensor = normalize("layer_norm", *call, route=route)
        return output
    return layer_norm(input, shape, weight, bias, eps, dim=dim)


@scripted_as(scripting.rms_norm)
def _rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Tensor:
    if is_dynamo_compiling() and _is_like_torchs(input, eps, weight):
        return functional.rms_norm(input, shape, weight, eps)
    if is_dynamo_compiling() and _suits_compiler(input, None, weight):
        call = input, None, shape, weight, None, eps, None, None, 0.0
        output: Tensor = normalize("rms_norm", *call, route=Route.STOCK)
        return output
    return rms_norm(input, shape, weight, eps)


class LayerNorm(normalization.LayerNorm):
    """A drop-in replacement for `torch.nn.LayerNorm`, with the same arguments and state_dict.

        output = (input - mean) / sqrt(var + eps) * weight + bias

    The input's shape ends in `normalized_shape`, and the mean and the variance are taken over those
    dimensions. The output has the input's shape.

    Args:
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        eps: A number that is added to the variance.
        elementwise_affine: Whether the module has a learnable weight and bias.
        bias: If False, the module has a weight but no bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> norm = torch_ops.nn.LayerNorm(64)
        >>> norm(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    def forward(self, input: Tensor) -> Tensor:
        return _layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class LayerNorm2d(normalization.LayerNorm):
    """A layer norm over the channels of images, as ConvNeXt uses it.

        output = (input - mean) / sqrt(var + eps) * weight + bias

    The input has the shape (N, C, H, W), and the mean and the variance are taken over C for each
    pixel. The output keeps the input's shape and memory format. The arguments and the state_dict
    are those of `torch.nn.LayerNorm`.

    Args:
        normalized_shape: The number of channels, C.
        eps: A number that is added to the variance.
        elementwise_affine: Whether the module has a learnable weight and bias.
        bias: If False, the module has a weight but no bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> norm = torch_ops.nn.LayerNorm2d(64)
        >>> norm(torch.randn(2, 64, 7, 7)).shape
        torch.Size([2, 64, 7, 7])
    """

    def forward(self, input: Tensor) -> Tensor:
        check_images(input)
        return _layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, dim=1)


class RMSNorm(normalization.RMSNorm):
    """A drop-in replacement for `torch.nn.RMSNorm`, with the same arguments and state_dict.

        output = input / sqrt(mean(input ** 2) + eps) * weight

    The input's shape ends in `normalized_shape`, and the mean is taken over those dimensions. The
    output has the input's shape.

    Args:
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        eps: A number that is added to the mean square. None means the epsilon of float32, or of
            float64 for a float64 input.
        elementwise_affine: Whether the module has a learnable weight.
        device: The device of the weight.
        dtype: The dtype of the weight.

    Example:
        >>> norm = torch_ops.nn.RMSNorm(64, eps=1e-6)
        >>> norm(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    def forward(self, x: Tensor) -> Tensor:
        return _rms_norm(x, self.normalized_shape, self.weight, self.eps)
