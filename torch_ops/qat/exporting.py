"""Writes a prepared model as a compressed-tensors checkpoint."""

import contextlib
import copy
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import Module

from torch_ops._core import checks, routing
from torch_ops._core.passes import Tensors
from torch_ops.dynamic import quantize_op
from torch_ops.qat import checkpoint_format, survey, trained
from torch_ops.qat.fused import SIBLINGS
from torch_ops.qat.recipes import Recipe
from torch_ops.qat.trained import Layer, refuse
from torch_ops.schemes import NVFP4

# What an earlier model in the folder consists of. Anything else there stays.
_MODEL_FILES = re.compile(
    r"(generation_)?config\.json|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_SCALARS = "weight_global_scale", "input_global_scale"


def _inner(model: Any) -> Any:
    """Without the wrappers of DDP, torch.compile and PEFT."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _inner(model.module)
    if type(model).__name__ == "OptimizedModule":
        return _inner(next(model.children()))
    is_peft = any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)
    return _inner(model.get_base_model()) if is_peft else model


def _is_pretrained(model: Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def _as_in_files(model: Any, tensors: Tensors) -> Tensors:
    """Under the names that servers know, and with a matrix for each expert."""
    if not _is_pretrained(model):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    found: Tensors = revert_weight_conversion(model, tensors)
    return found


def _key(layer: Layer, name: str) -> str:
    return survey.plain_name(f"{layer.name}.{name}".lstrip("."))


def _check(model: Module, layer: Layer, recipe: Recipe) -> None:
    for name, amax_name in zip(layer.weight_names(), layer.module.amax_names(), strict=True):
        weight, key = getattr(layer.module, name), _key(layer, name)
        shape = weight.mT.shape if getattr(layer.module, "is_transposed", False) else weight.shape
        parts = _as_in_files(model, {key: torch.empty(weight.shape, device="meta")})
        if (
            not all(
                k.split(".")[-1] == "weight" and t.ndim == 2 and t.shape[1] == weight.shape[-1]
                for k, t in parts.items()
            )
            or shape != weight.shape
        ):
            refuse(
                "export",
                key,
                "this model's files do not hold it as linear layers, which is all that "
                "compressed-tensors can: qat.bake the model, or ignore the layer in prepare",
            )
        rows = recipe._weight_spec().tile_rows or 1
        if len(parts) > weight.shape[:-2].numel() and any(
            len(part) % rows for part in parts.values()
        ):
            refuse(
                "export",
                key,
                f"tiles of {rows} rows lie across the layers that it is stored as: choose a "
                "recipe without tiles",
            )
        if shape[-1] % (unit := checkpoint_format.width_unit(recipe)):
            refuse(
                "export",
                key,
                f"its {shape[-1]} inputs do not fill words of {unit} codes: ignore it in prepare",
            )
        if isinstance(recipe.activations, NVFP4) and not getattr(layer.module, amax_name) > 0:
            refuse(
                "export",
                key,
                "its input's scale is not calibrated: run a batch through it in training mode",
            )


def _input_scale(amax: Tensor, is_sharded: bool) -> Tensor:
    amax = amax.float().clone()
    if is_sharded:  # each process has seen batches of its own
        distributed.all_reduce(amax, distributed.ReduceOp.MAX)
    return quantize_op.quantize(amax.new_zeros(16), NVFP4()._spec(), amax)["global_scale"]


def _quantized(model: Module, layer: Layer, recipe: Recipe) -> Iterator[tuple[str, Tensor]]:
    for name, amax_name in zip(layer.weight_names(), layer.module.amax_names(), strict=True):
        key, stored = _key(layer, name), getattr(layer.module, name)
        weight, amax = layer.operands(name, layer.shared_amax())
        if not weight.isfinite().all():
            refuse("export", key, "it has a NaN or an infinity, so the training has diverged")
        found = quantize_op.quantize(weight, recipe._weight_spec(), amax)
        tensors = checkpoint_format.tensors_of(found, recipe, stored.dtype)
        if isinstance(recipe.activations, NVFP4):
            tensors["input_global_scale"] = _input_scale(
                getattr(layer.module, amax_name), routing.is_sharded(stored)
            )
        for kind, tensor in tensors.items():
            tensor = tensor.cpu()
            if kind in _SCALARS:  # one for each row, so that it is split as the weight is
                tensor = tensor.expand(*weight.shape[:-1], 1)
            for part_key, part in _as_in_files(model, {key: tensor}).items():
                # Some releases of transformers squeeze a last dimension of 1 away.
                prefix, part = part_key.removesuffix("weight"), part.reshape(-1, tensor.shape[-1])
                yield (
                    prefix + kind,
                    (part[0] if kind in _SCALARS else part).clone(
                        memory_format=torch.contiguous_format
                    ),
                )
                if kind == "weight_packed":
                    yield from (
                        (prefix + k, t)
                        for k, t in checkpoint_format.shape_for(part, recipe).items()
                    )


def _unquantized(model: Module, layers: list[Layer]) -> Tensors:
    """All the rest of the state, under plain names. Tensors that were tied stay so."""
    replaced = {_key(layer, name) for layer in layers for name in layer.weight_names()}
    replaced |= {
        _key(layer, name) for layer in layers if layer.recipe for name in layer.module.amax_names()
    }
    unused = trained.unused_copies(model)
    found, whole = {}, {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if survey.is_adapter(key) or key.startswith(unused) or survey.plain_name(key) in replaced:
            continue
        if id(tensor) not in whole:
            whole[id(tensor)] = (
                trained.gathered(tensor).cpu() if routing.is_sharded(tensor) else tensor.detach()
            )
        found[survey.plain_name(key)] = whole[id(tensor)]
    for layer in layers:
        if layer.recipe is None:
            found |= {
                _key(layer, name): layer.merged(name).to(getattr(layer.module, name).dtype)
                for name in layer.weight_names()
            }
    return found


def _ignored(model: Module, rest: Tensors) -> list[str]:
    """A server may have a linear layer where the model has none, as for a router."""
    embeddings = {
        survey.plain_name(name)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding)
    }
    matrices = {
        key: t.to("meta")
        for key, t in rest.items()
        if t.ndim > 1 and not key.endswith("bias") and key.removesuffix(".weight") not in embeddings
    }
    both = matrices | _as_in_files(model, matrices)
    ignored = {
        key.removesuffix(".weight")
        for key, t in both.items()
        if key.endswith(".weight") and t.ndim == 2
    }
    # The server asks for experts under these names, whatever the files call them.
    experts = {found.group() for key in both if (found := re.match(r".*\.experts(?=\.)", key))}
    names = (f"{path}.0.{part}_proj" for path in experts for part in ("gate", "up", "down"))
    return sorted({*ignored, *names})


def _warn(layers: list[Layer], recipe: Recipe, ignored: list[str]) -> None:
    has_experts = any(len(layer.weight_names()) > 1 for layer in layers if layer.recipe)
    if has_experts and (isinstance(recipe.weights, NVFP4) or recipe._weight_spec().tile_rows):
        warnings.warn(
            "torch_ops.qat.export: transformers 5.27 does not load these experts correctly: it "
            "drops NVFP4's global scale without a word, and fails on fp8 tiles. Serve the folder "
            "with vLLM, or read it with compressed-tensors.",
            stacklevel=3,
        )
    quantized = {survey.plain_name(layer.name) for layer in layers if layer.recipe}
    for name in ignored:
        path, _, child = name.rpartition(".")
        if any(
            f"{path}.{other}" in quantized
            for names in SIBLINGS
            if child in names
            for other in names
        ):
            warnings.warn(
                f"torch_ops.qat.export: {name} is not quantized, but a layer that vLLM fuses with "
                "it is, and vLLM will refuse that: ignore both or neither.",
                stacklevel=3,
            )
            return


def _save(
    model: Any, rest: Tensors, quantized: Tensors, config: dict[str, Any], folder: Path
) -> None:
    if not _is_pretrained(model):
        from safetensors.torch import save_file

        copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in rest.items()}
        save_file(copies | quantized, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}, indent=2))
        return
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    # Saving writes to the config, and would keep only the adapters of a model that has loaded some.
    stand_in = object.__new__(type(model))
    vars(stand_in).update(
        vars(model), config=copy.deepcopy(model.config), _hf_peft_config_loaded=False
    )
    stand_in.config.quantization_config = config
    rest = remove_tied_weights_from_state_dict(rest, model)
    # Beside quantized layers, transformers cannot join experts that are stored one by one.
    experts = {
        key: rest.pop(key) for key, t in [*rest.items()] if t.ndim == 3 and ".experts." in key
    }
    rest = _as_in_files(model, rest) | experts
    stand_in.save_pretrained(
        folder, state_dict=rest | quantized, save_original_format=False, max_shard_size="5GB"
    )
    if config["format"].endswith(
        "fp4-pack-quantized"
    ):  # which transformers unpacks to nothing else
        stand_in.config.dtype = "bfloat16"
        stand_in.config.save_pretrained(folder)


@contextlib.contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """A new folder, which takes the place of `folder` once it is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        if not folder.exists():
            new.rename(folder)
            return
        written = {path.name for path in new.iterdir()}

        def replaced(where: str, names: list[str]) -> list[str]:
            return [
                n
                for n in names
                if Path(where) == folder and (n in written or _MODEL_FILES.fullmatch(n))
            ]

        shutil.copytree(
            folder, new, symlinks=True, ignore=replaced, copy_function=os.link, dirs_exist_ok=True
        )
        try:
            folder.rename(old)
            new.rename(folder)
        finally:
            if not folder.exists():
                old.rename(folder)


def _checked_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        checks.reject_type("qat.export", "folder", "a path", folder)
    path = Path(folder).resolve()
    if path.is_file() or Path.cwd().is_relative_to(path) or (path / "adapter_config.json").exists():
        raise ValueError(
            f"torch_ops.qat.export: folder {path} is a file, holds the working directory, or "
            "holds an adapter that would be loaded on top: choose another"
        )
    return path


@torch.no_grad()
def export(model: Module, folder: str | os.PathLike[str]) -> None:
    """Writes the codes that `model` has trained with, as a compressed-tensors checkpoint.

    The model is unchanged. Under FSDP2 every process must call this; the first one writes.

    Args:
        model: One that is prepared. Its active adapters are merged.
        folder: A model that is there is replaced once the new one is whole. Other files stay.
    """
    from tqdm.auto import tqdm

    trained.check_prepared("export", model)
    path = _checked_folder(folder)
    trained.check_no_prompt("export", model)
    model = _inner(model)
    layers = trained.layers("export", model)
    recipe, *others = {layer.recipe: None for layer in layers if layer.recipe}
    if others:
        raise ValueError(
            "torch_ops.qat.export: the parts of model have different recipes: prepare it with one"
        )
    config = checkpoint_format.config_for(recipe)
    for layer in layers:
        if layer.recipe:
            _check(model, layer, recipe)
    is_sharded = any(map(routing.is_sharded, model.parameters()))
    writes = (
        not (distributed.is_available() and distributed.is_initialized())
        or distributed.get_rank() == 0
    )
    if not (writes or is_sharded):
        return
    rest = _unquantized(model, layers)
    quantized: Tensors = {}
    config["ignore"] = _ignored(model, rest)
    for layer in tqdm(
        [layer for layer in layers if layer.recipe], "Quantizing", unit="layer", disable=not writes
    ):
        tensors = dict(_quantized(model, layer, recipe))
        quantized |= tensors if writes else {}
    try:
        if writes:
            _warn(layers, recipe, config["ignore"])
            with _replacing(path) as new:
                _save(model, rest, quantized, config, new)
    finally:
        if is_sharded:
            distributed.barrier()
