"""Reads and writes a parameter wherever sharding or offloading keeps its values.

That covers FSDP1, FSDP2, ZeRO-3, and the offloading of Accelerate and of diffusers. Under sharding,
every process must make the same calls in the same order.
"""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import compat, routing
from torch_ops.qat.modules import wrappers

_Layout = tuple[torch.Size, tuple[int, ...]]  # the sizes and the strides of a view


def shape_of(tensor: Tensor) -> torch.Size:
    """Returns the whole shape of a parameter, which ZeRO-3 keeps empty between its uses."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def device_of(module: Module, parameter: Tensor) -> torch.device:
    """Returns the device on which `module` computes with `parameter`."""
    hook = vars(module).get("_hf_hook")
    is_offloaded = parameter.is_meta and getattr(hook, "execution_device", None) is not None
    return torch.device(hook.execution_device) if hook and is_offloaded else parameter.device


def _is_partitioned(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id") and tensor.ds_status.name != "AVAILABLE"


def saving_no_view_of(parameter: Tensor) -> contextlib.AbstractContextManager[object]:
    """Keeps autograd from saving a view of a parameter that ZeRO-3 has gathered.

    The view would keep the gathered values alive. It is made again from those that ZeRO-3 gathers
    for the backward pass. Hooks that are there already, such as a checkpoint's, stay in charge.
    """
    if not hasattr(parameter, "ds_id") or compat.has_saved_tensor_hooks():
        return contextlib.nullcontext()
    address = parameter.data_ptr()

    def pack(tensor: Tensor) -> Tensor | _Layout:
        return (tensor.shape, tensor.stride()) if tensor.data_ptr() == address else tensor.detach()

    def unpack(saved: Tensor | _Layout) -> Tensor:
        return saved if isinstance(saved, Tensor) else parameter.detach().as_strided(*saved)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _is_flattened(module: Any) -> bool:
    """Tells whether `module` is a unit of FSDP1, outside `summon_full_params`."""
    return (
        wrappers.is_a(module, "FullyShardedDataParallel")
        and module.training_state.name != "SUMMON_FULL_PARAMS"
    )


def is_spread(model: Module) -> bool:
    """Tells whether reading all the weights of `model` takes every process."""
    return any(
        _is_flattened(module) or wrappers.is_a(module, "FSDPModule") or "_pp_stage" in vars(module)
        for module in model.modules()
    ) or any(routing.is_sharded(p) or _is_partitioned(p) for p in model.parameters())


def lacks_its_root(model: Module) -> bool:
    """Tells whether `model` is the inside of an FSDP1 unit, which alone can gather its weights."""
    units = (m for m in model.modules() if wrappers.is_a(m, "FullyShardedDataParallel"))
    covered = {parameter for unit in units for parameter in unit.parameters()}
    flat = [p for p in model.parameters() if p not in covered and hasattr(p, "_fsdp_flattened")]
    return bool(flat) and all(parameter.ndim == 1 for parameter in flat)


class Placement:
    """Knows where the parameters of a model are kept, and which dtype FSDP casts them to."""

    def __init__(self, model: Module) -> None:
        """Finds the offloaded tensors, and has FSDP2 drop what a forward pass left gathered."""
        self.dtype: torch.dtype | None = None  # what FSDP casts the parameters to
        # For each offloaded tensor, Accelerate's hook and the name by which that knows it.
        self._offloaded: dict[int, tuple[Any, str]] = {}
        self._on_disk: dict[int, Any] = {}  # for each tensor, its group in diffusers
        for module in model.modules():
            if wrappers.is_a(module, "FSDPModule"):
                module.reshard()  # type: ignore[operator]
            hook = vars(module).get("_hf_hook")
            for each in getattr(hook, "hooks", [hook]):
                if getattr(each, "offload", False):
                    named = module.named_parameters(recurse=each.place_submodules)
                    buffers = module.named_buffers(recurse=each.place_submodules)
                    for name, tensor in (*named, *buffers):
                        if tensor.is_meta:
                            self._offloaded[id(tensor)] = each, name
            for each in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
                group: Any = getattr(each, "group", None)
                if getattr(group, "offload_to_disk_path", None) is not None:
                    self._on_disk |= dict.fromkeys(map(id, group.tensor_to_key), group)

    @contextlib.contextmanager
    def entered(self, module: Any, writes: bool) -> Iterator[None]:
        """Gathers the parameters that `module` holds if it is a unit of FSDP1, and notes a cast."""
        outer, self.dtype = self.dtype, compat.fsdp_param_dtype(module, self.dtype)
        summoned = (
            type(module).summon_full_params(module, recurse=False, writeback=writes)
            if _is_flattened(module)
            else contextlib.nullcontext()
        )
        try:
            with summoned:
                yield
        finally:
            self.dtype = outer

    def stored(self, tensor: Any) -> Tensor:
        """Returns the whole values of a parameter or a buffer. They may share its memory."""
        whole: Tensor = tensor
        if routing.is_sharded(tensor):
            whole = tensor.to(tensor.device_mesh.device_type).full_tensor()
        elif _is_partitioned(tensor):
            with _gathered_by_deepspeed(tensor, None):
                whole = tensor.data.clone()
        elif found := self._offloaded.get(id(tensor)):
            hook, name = found
            whole = hook.weights_map[name].to(hook.execution_device, tensor.dtype)
        elif (group := self._on_disk.get(id(tensor))) and isinstance(tensor, torch.nn.Parameter):
            from safetensors import safe_open

            with safe_open(group.safetensors_file_path, "pt") as file:
                whole = file.get_tensor(group.tensor_to_key[tensor]).to(group.onload_device)
        return whole.detach()

    def read(self, parameter: Tensor) -> Tensor:
        """Returns the values of a parameter as a forward pass sees them."""
        whole = self.stored(parameter)
        return whole.to(self.dtype) if self.dtype and whole.is_floating_point() else whole

    def write(self, parameter: Any, values: Tensor) -> None:
        """Overwrites a parameter, given its whole values."""
        if routing.is_sharded(parameter):
            from torch.distributed.tensor import distribute_tensor

            layout = parameter.device_mesh, parameter.placements
            shard = distribute_tensor(values.contiguous(), *layout, src_data_rank=None)
            parameter.to_local().copy_(shard.to_local())
        elif hasattr(parameter, "ds_id"):
            with _gathered_by_deepspeed(parameter, 0):
                parameter.data.copy_(values)
        elif found := self._offloaded.get(id(parameter)):
            hook, name = found
            weights = hook.weights_map
            while hasattr(weights, "prefix"):
                weights, name = weights.dataset, weights.prefix + name
            # What is in memory takes precedence, so the user's files stay as they are.
            getattr(weights, "state_dict", weights)[name] = values.to("cpu", parameter.dtype)
        elif group := self._on_disk.get(id(parameter)):
            _rewrite_group(group, parameter, values)
        else:
            parameter.copy_(values)


@contextlib.contextmanager
def _gathered_by_deepspeed(parameter: Tensor, modifier_rank: int | None) -> Iterator[None]:
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter], modifier_rank=modifier_rank):
        yield


def _rewrite_group(group: Any, parameter: Tensor, values: Tensor) -> None:
    """Moves a group to a file of its own, since diffusers reuses the first one in later runs."""
    from safetensors.torch import load_file, save_file

    old = Path(group.safetensors_file_path)
    tensors = load_file(old) | {group.tensor_to_key[parameter]: values.cpu().contiguous()}
    new = old.with_name(f"baked_{uuid.uuid4().hex}.safetensors")
    save_file(tensors, new)
    group.safetensors_file_path = str(new)
    if old.name.startswith("baked_"):
        old.unlink()
