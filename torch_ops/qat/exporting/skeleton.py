"""Builds a model as its library's loader would, without values, to learn what that expects."""

import copy
from typing import Any

import torch
from torch import Size

from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.modules import computed, wrappers


def build(model: Any) -> Any:
    """Builds a model of transformers or diffusers again from its config, or returns None."""
    usual_dtype = torch.get_default_dtype()
    try:
        torch.set_default_dtype(model.dtype)
        with torch.random.fork_rng([]), torch.device("meta"):
            if wrappers.is_pretrained(model):
                # Under ZeRO-3, `from_config` would wait for the other processes.
                return type(model)(copy.deepcopy(model.config))
            return type(model).from_config(model.config)
    except Exception:  # The model's own code may raise anything.
        return None
    finally:
        torch.set_default_dtype(usual_dtype)


def _resolve_computed(snapshot: Snapshot, expected: dict[str, Size]) -> None:
    """Applies the pruning and the parametrizations that the architecture itself does not have."""
    for path, module in [*snapshot.model.named_modules()]:
        if any(f"{path}.{name}" in expected for name in computed.names_in(module)):
            for key in module.state_dict(prefix=f"{path}."):
                del snapshot.tensors[key]
            computed.replace(module, computed.values_in(module))
            snapshot.tensors |= module.state_dict(prefix=f"{path}.", keep_vars=True)


def differences(snapshot: Snapshot) -> list[str]:
    """Brings the state into the form that the loader expects, and lists the keys that differ."""
    if (empty := build(snapshot.model)) is None:
        return []
    expected = {key: t.shape for key, t in empty.state_dict().items() if torch.is_tensor(t)}
    _resolve_computed(snapshot, expected)
    shapes = {key: tensor.shape for key, tensor in snapshot.tensors.items()}
    return [key for key, shape in expected.items() if shapes.get(key) != shape]


def fit(snapshot: Snapshot) -> list[str]:
    """Does what `differences` does, and words a warning about them."""
    if differing := differences(snapshot):
        return [
            f"the model differs from what its config describes, in {differing[0]} and "
            f"{len(differing) - 1} more. `from_pretrained` cannot load it right until the config "
            "matches, or the class that loads it is changed in the same way."
        ]
    return []
