"""The tensors of a prepared model's checkpoint, under the names that its files give them."""

import re

import torch
from torch import Tensor, distributed
from torch.nn import Module

from torch_ops._core import routing
from torch_ops._core.passes import Tensors
from torch_ops.dynamic import quantize_op
from torch_ops.qat import checkpoint_format, checkpoint_gpt_oss, survey, trained
from torch_ops.qat.recipes import Recipe
from torch_ops.qat.saving import as_in_files
from torch_ops.qat.trained import Layer, refuse
from torch_ops.schemes import NVFP4

_SCALARS = "weight_global_scale", "input_global_scale"


def _key(layer: Layer, name: str) -> str:
    return survey.plain_name(f"{layer.name}.{name}".lstrip("."))


def _objection(model: Module, layer: Layer, name: str, recipe: Recipe) -> str | None:
    shape = getattr(layer.module, name).shape
    parts = as_in_files(model, {_key(layer, name): torch.empty(shape, device="meta")})
    are_linear = all(
        key.split(".")[-1] == "weight" and part.shape[1:] == shape[-1:]
        for key, part in parts.items()
    )
    if not are_linear or getattr(layer.module, "is_transposed", False):
        return (
            "this model's files do not hold it as linear layers, which is all that "
            "compressed-tensors can: qat.bake the model, or ignore the layer in prepare"
            + checkpoint_gpt_oss.advice(layer)
        )
    rows, is_split = recipe._weight_spec().tile_rows or 1, len(parts) > shape[:-2].numel()
    if is_split and any(len(part) % rows for part in parts.values()):
        return (
            f"tiles of {rows} rows lie across the layers that it is stored as: use another recipe"
        )
    if shape[-1] % (unit := checkpoint_format.width_unit(recipe)):
        return f"its {shape[-1]} inputs do not fill words of {unit} codes: ignore it in prepare"
    return None


def check(model: Module, layer: Layer, recipe: Recipe) -> None:
    for name, amax_name in zip(layer.weight_names(), layer.module.amax_names(), strict=True):
        if objection := _objection(model, layer, name, recipe):
            refuse("export", _key(layer, name), objection)
        if isinstance(recipe.activations, NVFP4) and not getattr(layer.module, amax_name) > 0:
            advice = "load the state_dict that training saved, or run a batch in training mode"
            refuse("export", _key(layer, name), f"its input's scale is not calibrated: {advice}")


def _input_scale(amax: Tensor, is_sharded: bool) -> Tensor:
    amax = amax.float().clone()
    if is_sharded:  # each process has seen batches of its own
        distributed.all_reduce(amax, distributed.ReduceOp.MAX)
    return quantize_op.quantize(amax.new_zeros(16), NVFP4()._spec(), amax)["global_scale"]


def _split(model: Module, key: str, tensors: Tensors, rows: torch.Size, recipe: Recipe) -> Tensors:
    """Each tensor goes the way that the weight would. A scalar does so once for each row."""
    found = {}
    for kind, tensor in tensors.items():
        tensor = tensor.cpu().expand(*rows, 1) if kind in _SCALARS else tensor.cpu()
        for part_key, part in as_in_files(model, {key: tensor}).items():
            # Some releases of transformers squeeze a last dimension of 1 away.
            prefix, part = part_key.removesuffix("weight"), part.reshape(-1, tensor.shape[-1])
            part = part[0] if kind in _SCALARS else part
            found[prefix + kind] = part.clone(memory_format=torch.contiguous_format)
            if kind == "weight_packed":
                shapes = checkpoint_format.shape_for(part, recipe)
                found |= {prefix + name: shape for name, shape in shapes.items()}
    return found


def _codes(layer: Layer, name: str, recipe: Recipe) -> Tensors:
    weight, amax = layer.operands(name, layer.shared_amax())
    if not weight.isfinite().all():
        reason = "it has a NaN or an infinity, so the training has diverged"
        refuse("export", _key(layer, name), reason)
    return quantize_op.quantize(weight, recipe._weight_spec(), amax)


def as_gpt_oss(model: Module, layer: Layer, recipe: Recipe) -> Tensors:
    """The same as `quantized`, in that format."""
    found: Tensors = {}
    for name in layer.weight_names():
        found |= checkpoint_gpt_oss.tensors_of(_key(layer, name), _codes(layer, name, recipe))
    return found


def quantized(model: Module, layer: Layer, recipe: Recipe) -> Tensors:
    """Those of one prepared layer, on the CPU."""
    found: Tensors = {}
    for name, amax_name in zip(layer.weight_names(), layer.module.amax_names(), strict=True):
        key, stored = _key(layer, name), getattr(layer.module, name)
        codes = _codes(layer, name, recipe)
        tensors = checkpoint_format.tensors_of(codes, recipe, stored.dtype)
        if isinstance(recipe.activations, NVFP4):
            running = getattr(layer.module, amax_name)
            tensors["input_global_scale"] = _input_scale(running, routing.is_sharded(stored))
        found |= _split(model, key, tensors, stored.shape[:-1], recipe)
    return found


def unquantized(model: Module, layers: list[Layer]) -> Tensors:
    """All the rest of the state, under the model's own names. Tensors that were tied stay so."""
    found, replaced = {}, set()
    for layer in layers:
        for name in layer.weight_names():
            replaced.add(_key(layer, name))
            if layer.recipe is None:
                found[_key(layer, name)] = layer.merged(name).to(getattr(layer.module, name).dtype)
        if layer.recipe is not None:
            replaced.update(_key(layer, name) for name in layer.module.amax_names())
    # A state_dict has no trace of activation checkpointing's wrapper.
    prefixes = (*trained.unused_copies(model), *survey.adapter_prefixes(model))
    left_out = tuple(prefix.replace("_checkpoint_wrapped_module.", "") for prefix in prefixes)
    whole: dict[int, Tensor] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key.startswith(left_out) or survey.plain_name(key) in replaced:
            continue
        if id(tensor) not in whole:
            gathered = trained.gathered(tensor)
            whole[id(tensor)] = gathered.cpu() if routing.is_sharded(tensor) else gathered
        found[survey.plain_name(key)] = whole[id(tensor)]
    return found


def ignored(model: Module, rest: Tensors) -> list[str]:
    """What a reader could take for a linear layer, as a server does a router, under either name."""
    embeddings = {
        f"{survey.plain_name(name)}.weight"
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding)
    }
    names = set()
    for key, tensor in rest.items():
        if tensor.ndim < 2 or key in embeddings or key.endswith("bias"):
            continue
        stand_in = {key: torch.empty(tensor.shape, device="meta")}
        for name, part in (stand_in | as_in_files(model, stand_in)).items():
            if name.endswith(".weight") and part.ndim == 2:
                names.add(name.removesuffix(".weight"))
            # vLLM asks for experts under these names, whatever the files call them.
            if tensor.ndim == 3 and (path := re.match(r".*\.experts\.", name)):
                names.update(f"{path.group()}0.{side}_proj" for side in ("gate", "up", "down"))
    return sorted(names)
