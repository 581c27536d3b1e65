"""The group norm's module. Pickles name it by this path, so it must stay importable here."""

from typing import Any

from torch import Tensor
from torch.nn.modules import normalization

from torch_ops._ops.norm.checks import check_activation
from torch_ops._ops.norm.group.functional import group_norm


class GroupNorm(normalization.GroupNorm):
    """`torch.nn.GroupNorm` on torch_ops's kernels, with the same arguments and state_dict.

    Args:
        num_groups: It divides `num_channels`.
        num_channels: The size of the input's dimension 1.
        args: Torch's further arguments, such as `eps` and `affine`.
        activation: None, or "silu" to apply that in the same kernel.
        kwargs: The same, by name.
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
