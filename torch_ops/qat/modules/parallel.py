"""Gets between a layer and the wrapper that transformers' tensor or expert parallelism gives it.

That wrapper is a closure, which takes the place of the layer's `forward` and holds the former one.
Where no gradient is needed, it hands a linear layer the local shards as plain tensors. The layer
could not tell those from whole tensors, so `_OnDTensors` makes them DTensors again.
"""

import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import compat, routing


class Holder(NamedTuple):
    """An attribute in which a wrapper keeps the `forward` that it calls."""

    owner: object
    name: str


def _is_from_transformers(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("transformers.distributed.")


def _cells_of(module: Module) -> dict[str, types.CellType]:
    """Returns the variables of the module's wrapper, or none if it has no such wrapper."""
    wrapper = vars(module).get("_old_forward", vars(module).get("forward"))
    if not (isinstance(wrapper, types.FunctionType) and _is_from_transformers(wrapper)):
        return {}
    return dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))


def _dispatchers(dispatcher: object) -> Iterator[object]:
    """Yields an object that sends tokens to experts, and those among which it chooses."""
    yield dispatcher
    for value in vars(dispatcher).values():
        if hasattr(value, "experts_forward"):
            yield from _dispatchers(value)


def _keeps_its_layout_simple(module: Module) -> bool:
    """Tells whether each matrix is cut into plain blocks, and each stack into whole matrices."""
    parameter: Any
    for parameter in filter(routing.is_sharded, module.parameters(recurse=False)):
        for placement in parameter.placements:
            if parameter.ndim == 3 and getattr(placement, "dim", 0) != 0:
                return False
        if type(parameter.placements[-1]).__name__ == "_StridedShard":
            return False
    return True


def holders_of(module: Module) -> list[Holder]:
    """Lists where the module's wrapper holds its `forward`. It is empty if that is not known."""
    cells = _cells_of(module)
    if not cells or not _keeps_its_layout_simple(module):
        return []
    if "implementation" in cells:
        found = _dispatchers(cells["implementation"].cell_contents)
        return [Holder(dispatcher, "experts_forward") for dispatcher in found]
    return (
        [Holder(cells["original_forward"], "cell_contents")] if "original_forward" in cells else []
    )


def first_expert(module: Module) -> int:
    """Returns the number of the first expert that this process computes for `module`."""
    cell = _cells_of(module).get("implementation")
    if cell is None:
        return 0
    dispatcher = cell.cell_contents
    return int(dispatcher.ep_mesh.get_local_rank() * dispatcher.num_local_experts)


class _OnDTensors:
    """Calls a linear layer's `forward` on DTensors, and returns the kind of tensor that it got."""

    def __init__(self, module: Any, forward: Callable[..., Tensor], mesh: Any) -> None:
        self.module, self.forward, self.mesh = module, forward, mesh
        self.shape = module.weight.shape
        self.placements = module.weight.placements[-mesh.ndim :]  # FSDP's come before these.
        self.__func__ = getattr(forward, "__func__", None)  # as a bound method has

    def _joined(self, local: Tensor, weight_dim: int) -> Any:
        """Makes a DTensor of a shard whose last dimension is cut like this one of the weight."""
        from torch.distributed.tensor import Replicate, Shard

        cut = Shard(local.ndim - 1)
        placements = [cut if p.is_shard(weight_dim) else Replicate() for p in self.placements]
        return self._from_local(local, placements, (*local.shape[:-1], self.shape[weight_dim]))

    def _from_local(self, local: Tensor, placements: Any, shape: tuple[int, ...]) -> Any:
        from torch.distributed.tensor import DTensor

        layout = torch.empty(shape, device="meta")
        return DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=layout.shape, stride=layout.stride()
        )

    def _local_output(self, output: Any) -> Tensor:
        """Returns this process's columns of the output, or its term of their sum."""
        from torch.distributed.tensor import Replicate, Shard

        placements: list[object] = []
        counts = True  # whether this process's output is a term of the result
        for dim, (cut, now) in enumerate(zip(self.placements, output.placements, strict=True)):
            if cut.is_shard(0):
                placements.append(Shard(output.ndim - 1))
            elif cut.is_shard(1) and now.is_partial():
                placements.append(now)
            else:  # If the wrapper is going to sum this whole output, one process supplies it.
                placements.append(Replicate())
                counts = counts and not (cut.is_shard(1) and self.mesh.get_local_rank(dim))
        local: Tensor = output.redistribute(placements=placements).to_local()
        return local if counts else torch.zeros_like(local)

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        parameters: dict[str, Any] = compat.tables_of(self.module).parameters
        if routing.is_sharded(parameters["weight"]):
            return self.forward(x, *args, **kwargs)
        local = parameters.copy()
        parameters["weight"] = self._from_local(local["weight"], self.placements, self.shape)
        if local.get("bias") is not None:
            parameters["bias"] = self._joined(local["bias"], 0)
        try:
            return self._local_output(self.forward(self._joined(x, 1), *args, **kwargs))
        finally:
            parameters.update(local)


def on_whole_tensors(module: Module, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns what the wrapper must call, so that `forward` never takes a shard for a matrix."""
    weight = compat.tables_of(module).parameters.get("weight")
    if not (isinstance(module, torch.nn.Linear) and routing.is_sharded(weight)):
        return forward
    mesh = vars(module).get("_unit_mesh", _cells_of(module)["mesh"].cell_contents)
    return _OnDTensors(module, forward, mesh)
