"""Hands a checkpoint to transformers or safetensors, and puts the folder in place as a whole."""

import contextlib
import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.nn import Module

from torch_ops._core import checks
from torch_ops._core.passes import Tensors
from torch_ops.qat.survey import is_pretrained

# What an earlier model in the folder consists of. Anything else there stays.
_MODEL_FILES = re.compile(
    r"(generation_)?config\.json|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


def loads_as_bfloat16(model: Module, config: dict[str, Any]) -> bool:
    """Transformers unpacks 4-bit floats to no other dtype."""
    return is_pretrained(model) and "fp4" in config.get("format", config["quant_method"])


def as_in_files(model: Any, tensors: Tensors) -> Tensors:
    """Under the names that servers know, and with a matrix for each expert."""
    if not is_pretrained(model):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    found: Tensors = revert_weight_conversion(model, tensors)
    return found


def save(
    model: Any, rest: Tensors, quantized: Tensors, config: dict[str, Any], folder: Path
) -> None:
    if not is_pretrained(model):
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
    rest = as_in_files(model, rest) | experts
    stand_in.save_pretrained(
        folder, state_dict=rest | quantized, save_original_format=False, max_shard_size="5GB"
    )
    if loads_as_bfloat16(model, config):
        stand_in.config.dtype = "bfloat16"
        stand_in.config.save_pretrained(folder)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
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


def checked_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        checks.reject_type("qat.export", "folder", "a path", folder)
    path = Path(folder).resolve()
    obstacles = {
        "is a file": path.is_file(),
        "holds the working directory, which would be replaced": Path.cwd().is_relative_to(path),
        "holds an adapter, which would be loaded on top": (path / "adapter_config.json").exists(),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"torch_ops.qat.export: folder {path} {obstacle}: choose another")
    return path
