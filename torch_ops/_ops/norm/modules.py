"""The normalization modules. Pickles name them by this path, so they must stay importable here."""

from torch import Tensor

# Not from torch.nn, where Liger may have put its own classes.
from torch.nn.modules import normalization

from torch_ops._core import checks, fx
from torch_ops._core.scripting import scripted_as
from torch_ops._ops.norm.functional import layer_norm, rms_norm


def _leave_unchecked(input: Tensor) -> None:
    pass


@scripted_as(_leave_unchecked)
def check_images(input: Tensor) -> None:
    if not fx.has_proxy(input):
        checks.check_tensor("LayerNorm2d", "input", input)
        if input.ndim != 4:
            checks.reject("LayerNorm2d", f"input must be (N, C, H, W), got {list(input.shape)}")


class LayerNorm(normalization.LayerNorm):
    """`torch.nn.LayerNorm` on torch_ops's kernels, with the same arguments and state_dict.

    Args:
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        eps: Added to the variance.
        elementwise_affine: Whether there are parameters.
        bias: Whether those include a bias.
        device: Of the parameters.
        dtype: Of the parameters.
    """

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class LayerNorm2d(normalization.LayerNorm):
    """A layer norm over the channels of an (N, C, H, W) input, whose memory format it keeps.

    It has the arguments and state_dict of `torch.nn.LayerNorm`.

    Args:
        normalized_shape: The number of channels, C.
        eps: Added to the variance.
        elementwise_affine: Whether there are parameters.
        bias: Whether those include a bias.
        device: Of the parameters.
        dtype: Of the parameters.
    """

    def forward(self, input: Tensor) -> Tensor:
        check_images(input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, dim=1)


class RMSNorm(normalization.RMSNorm):
    """`torch.nn.RMSNorm` on torch_ops's kernels, with the same arguments and state_dict.

    Args:
        normalized_shape: The sizes of the trailing dimensions to normalize over.
        eps: Added to the mean square. None is the epsilon of float32, or of float64 for a float64
            input.
        elementwise_affine: Whether there is a weight.
        device: Of the weight.
        dtype: Of the weight.
    """

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
