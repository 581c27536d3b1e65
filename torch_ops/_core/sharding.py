"""Lets an op on a DTensor run on this process's shard."""

import math
from collections.abc import Collection, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from torch_ops._core.routing import is_sharded


def unsharded(state: Any) -> Any:
    """Returns the local tensor of a buffer that parallelizing has made a replicated DTensor.

    Any other value is returned as it is.
    """
    return state.to_local() if is_sharded(state) else state


def on_mesh_of(tensor: Tensor, other: Any) -> Tensor:
    """Returns `tensor` as a DTensor. A plain one has the same values on every process."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = other.device_mesh
    return (
        tensor
        if is_sharded(tensor)
        else DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    )


def placed_like(tensor: Any, other: Any) -> Tensor:
    """Shards a DTensor as `other` is sharded."""
    is_alike = tensor.placements == other.placements
    placed: Tensor = tensor if is_alike else tensor.redistribute(placements=other.placements)
    return placed


class Shards:
    """Maps the operands of a call on a DTensor to this process's shards, and the results back.

    Args:
        input: The DTensor. Its sharding is kept as far as the op allows.
        whole: The dimensions that each process needs in full. They are gathered.
        group_size: If given, the last dimension is gathered unless it is split between groups.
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
        """Returns this process's shard of a tensor that has the input's shape."""
        shard: Tensor = self._placed(tensor, self.placements).to_local()
        return shard

    @overload
    def parameter(self, tensor: Tensor, first_dim: int | None = None) -> Tensor: ...

    @overload
    def parameter(self, tensor: None, first_dim: int | None = None) -> None: ...

    def parameter(self, tensor: Tensor | None, first_dim: int | None = None) -> Tensor | None:
        """Returns the part of a weight or a scale that goes with this process's shard.

        The tensor's dimensions line up with the input's from `first_dim` on, and by default with
        the trailing ones. Where several processes use the same values, their gradients are summed.
        """
        from torch.distributed.tensor import Partial, Placement, Replicate, Shard

        if tensor is None:
            return None
        first_dim = self.input.ndim - tensor.ndim if first_dim is None else first_dim
        placements: list[Placement] = []
        grad_placements: list[Placement] = []
        for placement in self.placements:
            dim = placement.dim - first_dim if placement.is_shard() else -1
            varies = 0 <= dim < tensor.ndim and (
                tensor.shape[dim] != 1 or self.input.shape[placement.dim] == 1
            )
            placements.append(Shard(dim) if varies else Replicate())
            is_shared = placement.is_shard() and not varies
            grad_placements.append(Partial() if is_shared else placements[-1])
        shard: Tensor = self._placed(tensor, placements).to_local(grad_placements=grad_placements)
        return shard

    def join(self, shard: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """Returns the DTensor that `shard` is a part of. `shape` is the input's by default."""
        from torch.distributed.tensor import DTensor

        size = torch.Size(self.input.shape if shape is None else shape)
        strides = self.input.stride()
        if shard.is_contiguous():
            strides = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
        return DTensor.from_local(shard, self.mesh, self.placements, shape=size, stride=strides)

    def _placed(self, tensor: Any, placements: Sequence[object]) -> Any:
        tensor = on_mesh_of(tensor, self.input)
        if list(tensor.placements) == placements:
            return tensor
        return tensor.redistribute(self.mesh, placements)
