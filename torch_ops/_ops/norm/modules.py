"""The layer and RMS norm modules."""

from torch import Tensor

# Liger replaces classes in torch.nn with its own, so the base classes come from their own module.
from torch.nn.modules import normalization

from torch_ops._core import checks, fx
from torch_ops._core.scripting import scripted_as
from torch_ops._ops.norm.functional import layer_norm, rms_norm


def _leave_unchecked(input: Tensor) -> None:
    pass  # TorchScript cannot compile `check_images`, and compiles this function instead.


@scripted_as(_leave_unchecked)
def check_images(input: Tensor) -> None:
    """Checks that the input of a `LayerNorm2d` has four dimensions."""
    if not fx.has_proxy(input):
        checks.check_tensor("LayerNorm2d", "input", input)
        if input.ndim != 4:
            checks.reject("LayerNorm2d", f"input must be (N, C, H, W), got {list(input.shape)}")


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
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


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
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, dim=1)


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
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
