"""Lets an op on a DTensor run on this process's shard."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torch_ops._core.routing import is_sharded


def unsharded(state: Any) -> Any:
    """A module's buffer, which parallelizing the module may have made a replicated DTensor."""
    return state.to_local() if is_sharded(state) else state


class Shards:
    """How an op's input is spread over a mesh, with the dimensions `whole` on each process.

    With `group_size`, the last dimension may be split only between groups.
    """

    def __init__(
        self, input: Any, whole: Collection[int] = (), group_size: int | None = None
    ) -> None:
        from torch.distributed.tensor import Replicate

        self.input, self.mesh = input, input.device_mesh
        last = input.ndim - 1
        pieces = [self.mesh.size(i) for i, p in enumerate(input.placements) if p.is_shard(last)]
        if group_size is not None and input.shape[-1] % (math.prod(pieces) * group_size):
            whole = [*whole, last]
        self.placements: list[Any] = [
            p if p.is_shard() and p.dim not in whole else Replicate() for p in input.placements
        ]

    def local(self, tensor: Tensor) -> Tensor:
        """The shard of a tensor that has the input's shape."""
        shard: Tensor = self._placed(tensor, self.placements).to_local()
        return shard

    def parameter(self, tensor: Tensor | None, first_dim: int | None = None) -> Tensor | None:
        """What the shard needs of a tensor whose dimensions are the input's from `first_dim` on.

        By default they are the trailing ones. Where processes share its values, its gradient is the
        sum of theirs.
        """
        from torch.distributed.tensor import Partial, Replicate, Shard

        if tensor is None:
            return None
        first_dim = self.input.ndim - tensor.ndim if first_dim is None else first_dim
        placements: list[Any] = []
        of_grad: list[Any] = []
        for placement in self.placements:
            dim = placement.dim - first_dim if placement.is_shard() else -1
            varies = 0 <= dim < tensor.ndim and (
                tensor.shape[dim] != 1 or self.input.shape[placement.dim] == 1
            )
            placements.append(Shard(dim) if varies else Replicate())
            of_grad.append(Partial() if placement.is_shard() and not varies else placements[-1])
        shard: Tensor = self._placed(tensor, placements).to_local(grad_placements=of_grad)
        return shard

    def join(self, shard: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """The DTensor of which `shard` is this process's part. By default it is like the input."""
        from torch.distributed.tensor import DTensor

        size = torch.Size(self.input.shape if shape is None else shape)
        strides = self.input.stride()
        if shard.is_contiguous():
            strides = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
        return DTensor.from_local(shard, self.mesh, self.placements, shape=size, stride=strides)

    def _placed(self, tensor: Any, placements: list[Any]) -> Any:
        from torch.distributed.tensor import DTensor, Replicate

        if not is_sharded(tensor):  # every process has the same values, then
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        if list(tensor.placements) == placements:
            return tensor
        return tensor.redistribute(self.mesh, placements)
