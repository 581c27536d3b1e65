"""Loads a LoRA adapter of PEFT, and the base model that it names."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from torch_ops.qat.loading import building, files
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.records import Record

_FILES_OF_A_BASE = ["*.json", "model*.safetensors", "transformers*.safetensors"]


class Adapter(NamedTuple):
    folder: Path
    base: str | None  # the folder of the base model, or its name on the hub
    tensors: Tensors


def read(folder: Path) -> Adapter:
    base = files.json_in(folder / files.ADAPTER_CONFIG).get("base_model_name_or_path")
    return Adapter(folder, base, files.tensors_in(folder, "adapter_model.safetensors"))


def base_of(adapter: Adapter, record: Record) -> nn.Module:
    """Builds the base model, unprepared. The adapter's record says how it is to be rounded."""
    from huggingface_hub import snapshot_download

    if not (name := adapter.base):
        files.refuse(adapter.folder, "does not name its base model: pass that as the `model`")
    try:
        is_local = Path(name).is_dir()
        source = name if is_local else snapshot_download(name, allow_patterns=_FILES_OF_A_BASE)
    except (OSError, ValueError) as error:
        files.refuse(adapter.folder, f"needs the base model {name}, which is missing ({error})")
    base: Any = building.build(Path(source), None, record.model_class, record.dtype).model
    base.name_or_path = base.config.name_or_path = name
    model: nn.Module = base
    return model


def check(adapter: Adapter, model: nn.Module) -> None:
    """Refuses an adapter whose factors do not fit the model, before PEFT changes that."""
    modules = dict(model.named_modules())
    for key, a in adapter.tensors.items():
        name, found, _ = key.removeprefix("base_model.model.").partition(".lora_A.weight")
        if not found:
            continue
        layer, b = modules.get(name.replace(".base_layer", "")), key.replace("lora_A", "lora_B")
        sizes = sorted([a.shape[1], adapter.tensors[b].shape[0]] if b in adapter.tensors else [])
        weight = getattr(layer, "weight", None)  # It may be transposed, and experts have none.
        if layer is None or (weight is not None and sorted(weight.shape[:2]) != sizes):
            files.refuse(adapter.folder, f"is the adapter of another model: {key} does not fit")


def attach(adapter: Adapter, model: nn.Module) -> nn.Module:
    import peft

    # PEFT would widen factors of 16 bits, which then round differently.
    is_narrow = any("lora_" in key and t.itemsize == 2 for key, t in adapter.tensors.items())
    is_training = model.training
    loaded: nn.Module = peft.PeftModel.from_pretrained(
        model, adapter.folder, is_trainable=True, autocast_adapter_dtype=not is_narrow
    )
    return loaded.train(is_training)
