"""Gives a stock model the values of a checkpoint, which may be packed."""

import copy
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_ops._core import checks
from torch_ops.qat import formats, layers
from torch_ops.qat.exporting import conversion
from torch_ops.qat.loading import experts, files, packed
from torch_ops.qat.loading.experts import Value
from torch_ops.qat.loading.packed import Packed
from torch_ops.qat.modules import wrappers

_WEIGHTS, _DIFFUSERS_WEIGHTS = "model.safetensors", "diffusion_pytorch_model.safetensors"


class Built(NamedTuple):
    model: nn.Module
    packed: dict[str, Packed]  # all that any reader gets packed, by the names in the files
    fill: Callable[[], None] = lambda: None  # gives a model that the user passed its values


def _class_in(folder: Path, library: object, name: object) -> Any:
    if not isinstance(kind := getattr(library, str(name), None), type):
        files.refuse(folder, "does not name a class of model that is installed: pass the `model`")
    return kind


def _empty_model(folder: Path, config: Mapping[str, Any], name: str | None) -> Any:
    """Builds the model of transformers that the folder describes, without values."""
    import transformers

    kind = _class_in(folder, transformers, name or (config.get("architectures") or [None])[0])
    own = kind.config_class.from_pretrained(folder)
    for part in (own, own.get_text_config()):
        vars(part).pop("quantization_config", None)
    vars(own).pop("transformers_weights", None)
    with torch.random.fork_rng([]), torch.device("meta"):
        return kind(own)


def _check_complete(folder: Path, missing: Collection[str], misshapen: Collection[str]) -> None:
    if missing:
        files.refuse(folder, f"lacks {min(missing)} and {len(missing) - 1} more of the tensors")
    if misshapen:
        files.refuse(folder, f"holds another model: its {min(misshapen)} has another shape")


def _from_values(
    folder: Path, like: Any, values: dict[str, Value], dtype: torch.dtype
) -> nn.Module:
    """Has transformers build a model like this one, and convert the tensors as it always does."""
    stacks, values = experts.stacks_in(like, values), dict(values)
    for key, stack in stacks.items():
        stack.parts = {name: values.pop(name) for name in stack.rows}
        values[key] = stack
    options = {"config": copy.deepcopy(like.config), "dtype": dtype}
    model, found = type(like).from_pretrained(
        None, state_dict=values, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    _check_complete(folder, found["missing_keys"], [key for key, *_ in found["mismatched_keys"]])
    if stacks:  # Transformers would revert only the conversions that it has used, which lack these.
        vars(model).pop("_weight_conversions", None)
    model.name_or_path = model.config.name_or_path = str(folder)
    if model.can_generate() and (file := folder / "generation_config.json").exists():
        with files.reading(file):
            model.generation_config = type(model.generation_config).from_pretrained(folder)
    built: nn.Module = model
    return built


def _built(folder: Path, like: Any, values: dict[str, Value], dtype: torch.dtype) -> nn.Module:
    """Decodes straight to the model's dtype, unless it turns out to keep such a weight wider."""
    matrices = {name: value for name, value in values.items() if isinstance(value, Packed)}
    for matrix in matrices.values():
        matrix.dtype = dtype if dtype.itemsize == 2 else torch.float32
    model = _from_values(folder, like, values, dtype)
    loader = conversion.Loader(model, state := model.state_dict())
    keys = (key for name in matrices for key in (name, loader.destination(name)[0]))
    if dtype.itemsize > 2 or all(state[key].dtype is dtype for key in keys if key in state):
        return model
    del model, loader, state
    for matrix in matrices.values():
        matrix.dtype = torch.float32
    return _from_values(folder, like, values, dtype)


def _filler(folder: Path, model: nn.Module, values: Mapping[str, Value]) -> Callable[[], None]:
    """Checks that the values fit the user's model, and returns a function that copies them in."""
    state = {k: t for k, t in model.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
    if any(tensor.is_meta for tensor in state.values()):
        raise ValueError("torch_ops.qat.load: model has tensors on the meta device")
    first: dict[Tensor, str] = {}  # Of the keys of a shared tensor, the files need only one.
    for key in filter(values.__contains__, state):
        other = first.setdefault(state[key], key)
        if other != key and not values[key][...].float().equal(values[other][...].float()):
            files.refuse(folder, f"has different values for {other} and {key}, which model ties")
    _check_complete(
        folder,
        [key for key, tensor in state.items() if tensor not in first],
        [key for tensor, key in first.items() if values[key][...].shape != tensor.shape],
    )

    def fill() -> None:
        for tensor, key in first.items():
            tensor.detach().copy_(values[key][...])

    return fill


def _layer_finder(model: nn.Module) -> Callable[[str], formats.Layer]:
    modules = dict(model.named_modules(remove_duplicate=False))
    loader = conversion.Loader(model, model.state_dict()) if wrappers.is_pretrained(model) else None

    def layer_of(name: str) -> formats.Layer:
        keys = name, loader.destination(name)[0] if loader else name
        names = [key.rpartition(".")[0] for key in keys]
        is_embedding = isinstance(modules.get(names[1]), nn.Embedding)
        return formats.Layer(names, "Embedding" if is_embedding else "Linear")

    return layer_of


def _values_of(contents: packed.Contents, model: nn.Module) -> dict[str, Value]:
    modules = dict(model.named_modules())
    for name, matrix in contents.packed.items():
        module = modules.get(name.rpartition(".")[0], nn.Identity())
        kind = layers.kind_of(module)
        matrix.is_transposed = kind is not None and kind.stores_transposed(module)
    # The record has the state of the quantizers too.
    plain = {k: t for k, t in contents.plain.items() if not layers.STATE_KEY.fullmatch(k)}
    return {**plain, **contents.packed}


def _dtype_of(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> torch.dtype:
    """Returns the dtype that the config names, or else that of the largest plain tensor."""
    named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    if isinstance(named, torch.dtype):
        return named
    plain = [t for t in tensors.values() if t.dtype in checks.FLOATING_DTYPES]
    return max(plain, key=Tensor.numel).dtype if plain else torch.float32


def build(
    folder: Path, model: nn.Module | None, name: str | None = None, dtype: torch.dtype | None = None
) -> Built:
    """Builds the folder's model, or checks `model` against it.

    `name` is that of the class to build, and `dtype` its dtype, if they are not the config's.
    """
    config, quantization = files.json_in(folder / files.CONFIG), files.quantization_in(folder)
    is_diffusers = "_class_name" in config
    # The model's own library may have other files in an export than servers have.
    own_entry = _DIFFUSERS_WEIGHTS if is_diffusers else config.get("transformers_weights", _WEIGHTS)
    tensors = files.tensors_in(folder, own_entry)
    dtype = dtype or _dtype_of(config, tensors)
    if model is not None:
        like = model
    elif is_diffusers:
        import diffusers

        like = _class_in(folder, diffusers, config["_class_name"]).from_pretrained(
            folder, torch_dtype=dtype
        )
    else:
        like = _empty_model(folder, config, name)
    layer_of = _layer_finder(like)
    contents = served = packed.contents_of(folder, tensors, quantization, layer_of)
    if quantization and own_entry != _WEIGHTS:
        for_servers = files.tensors_in(folder, _WEIGHTS)
        served = packed.contents_of(folder, for_servers, quantization, layer_of)
    matrices, values = contents.packed | served.packed, _values_of(contents, like)
    if model is None:
        return Built(like if is_diffusers else _built(folder, like, values, dtype), matrices)
    if wrappers.is_pretrained(model) and values.keys() - model.state_dict().keys():
        values = _from_values(folder, model, values, dtype).state_dict()
    return Built(model, matrices, _filler(folder, model, values))
