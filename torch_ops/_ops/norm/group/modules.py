"""The group norm module."""

from typing import Any

from torch import Tensor
from torch.nn.modules import normalization

from torch_ops._core.checks import check_activation
from torch_ops._ops.norm.group.functional import group_norm


class GroupNorm(normalization.GroupNorm):
    """A drop-in replacement for `torch.nn.GroupNorm` that can also apply SiLU.

        output = activation((input - mean) / sqrt(var + eps) * weight + bias)

    The input and the output have the shape (N, C, ...). The mean and the variance are taken over
    each group of channels in each image. The state_dict is that of torch's module.

    Args:
        num_groups: The number of groups, which must divide `num_channels`.
        num_channels: The number of channels, C.
        args: Further arguments of `torch.nn.GroupNorm`, such as `eps` and `affine`.
        activation: None, or "silu" to apply SiLU in the same kernel.
        kwargs: Further keyword arguments of `torch.nn.GroupNorm`.

    Example:
        >>> norm = torch_ops.nn.GroupNorm(8, 64, activation="silu")
        >>> norm(torch.randn(2, 64, 16, 16)).shape
        torch.Size([2, 64, 16, 16])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        *args: Any,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        check_activation("GroupNorm", activation, (None, "silu"))
        super().__init__(num_groups, num_channels, *args, **kwargs)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (
            f", activation={self.activation!r}" if self.activation else ""
        )
