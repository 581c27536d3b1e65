"""The normalization modules. Pickles name them by this path, so they must stay importable here."""

from torch import Tensor

# Not from torch.nn, where Liger may have put its own classes.
from torch.nn.modules import normalization

from torch_ops._core import checks, fx
from torch_ops._core.scripting import scripted_as
from torch_ops.norm.functional import layer_norm, rms_norm


def _leave_unchecked(input: Tensor) -> None:
    pass


@scripted_as(_leave_unchecked)
def check_images(input: Tensor) -> None:
    if not fx.has_proxy(input):
        checks.check_tensor("LayerNorm2d", "input", input)
        if input.ndim != 4:
            checks.reject("LayerNorm2d", f"input must be (N, C, H, W), got {list(input.shape)}")


class LayerNorm(normalization.LayerNorm):
    """`torch.nn.LayerNorm` on torch_ops's kernels, with the same arguments and state_dict."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class LayerNorm2d(normalization.LayerNorm):
    """A layer norm over the channels of an (N, C, H, W) input, whose memory format it keeps.

    It has the arguments and state_dict of `torch.nn.LayerNorm`, with C as `normalized_shape`.
    """

    def forward(self, input: Tensor) -> Tensor:
        check_images(input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, dim=1)


class RMSNorm(normalization.RMSNorm):
    """`torch.nn.RMSNorm` on torch_ops's kernels, with the same arguments and state_dict."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
