"""Chooses the way in which transformers is to load a quantized checkpoint.

It can unpack the weights as it loads them, or keep the layers packed until the first call of the
whole model. Only the second way rounds activations, or decodes linear layers by several recipes.
Each way fails for some models.
"""

import re
from typing import Any, NamedTuple

import torch

from torch_ops.qat.exporting import skeleton, split_experts
from torch_ops.qat.exporting.conversion import Loader
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.formats import Format
from torch_ops.qat.modules import wrappers

# The forward pass of these architectures assigns to a buffer, which compressed-tensors forbids.
# Only running a model shows that, as `make sweep` does.
_CASTS_ITS_BUFFERS = {"ctrl"}


class Loading(NamedTuple):
    dequantize: bool  # whether it unpacks the weights as it loads them
    note: str | None = None  # what the user must be told


def _is_kept_in_float32(model: Any, name: str) -> bool:
    patterns = model._get_dtype_plan(model.dtype)
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _can_dequantize(snapshot: Snapshot) -> bool:
    """Tells whether transformers can unpack the weights of this model as it loads them.

    Unpacking handles every tensor that is called `weight`, packed or not. It fails on a buffer,
    such as that of a frozen batch norm. It also casts each parameter to the dtype that the model is
    built with, even one that is meant to be loaded in float32.
    """
    model = snapshot.model
    buffers = {key for key, _ in model.named_buffers(remove_duplicate=False)}
    if any(key.rpartition(".")[2] == "weight" for key in buffers & snapshot.tensors.keys()):
        return False
    weights = [key for key in snapshot.tensors if key.endswith("weight")]
    if not (wide := [key for key in weights if _is_kept_in_float32(model, key)]):
        return True
    built = {} if (empty := skeleton.build(model)) is None else empty.state_dict()
    return all(key in built and built[key].dtype is torch.float32 for key in wide)


def _initializes_without_weights(snapshot: Snapshot) -> bool:
    """Tries the model's initializers, which loading runs, on layers that have no `weight`."""
    empty = skeleton.build(snapshot.model)
    try:
        for path, _, name in (key.rpartition(".") for key in snapshot.weights):
            if name == "weight":
                del empty.get_submodule(path).weight
        for module in empty.modules():
            module._is_hf_initialized = False
        with torch.random.fork_rng([]), torch.device("meta"):
            empty.initialize_weights()
    except Exception:  # Whatever stops the model's own code here could stop its loading too.
        return False
    return True


def _obstacle_to_packed_layers(snapshot: Snapshot, format: Format) -> str | None:
    """Says why transformers could not keep the layers packed, or returns None if it could."""
    model = snapshot.model
    for weight in snapshot.weights.values():
        if obstacle := format.why_layers_cannot_stay_packed(weight.recipe, weight.dtype):
            return obstacle
    towers = [m for m in model.modules() if wrappers.is_pretrained(m) and m is not model]
    has_parts = model.config.is_encoder_decoder or any(
        type(tower.config) is not type(model.config) for tower in towers
    )
    if snapshot.is_part or has_parts or model.config.get_text_config() is not model.config:
        return "parts of this model are called on their own"
    if any(_is_kept_in_float32(model, f"{key}_scale") for key in snapshot.weights):
        return "it would unpack the layers of this model to the wrong dtype"
    if model.config.model_type in _CASTS_ITS_BUFFERS:
        return "compressed-tensors would keep this model from casting its buffers"
    if not _initializes_without_weights(snapshot):
        return "this model reads its layers' weights as it loads"
    return None


def choose(snapshot: Snapshot, format: Format, loader: Loader) -> Loading | None:
    """Returns None if transformers could load this model right in neither way."""
    if format.stacks_experts:  # The reader of such a format touches nothing but the experts.
        return Loading(dequantize=True)
    # Both ways fail for an architecture that would split one weight into several, packed or not.
    if any(
        len(each.target_patterns) > 1 and all(s.endswith(".weight") for s in each.source_patterns)
        for each in loader.converters
    ):
        return None
    can_dequantize = _can_dequantize(snapshot)
    has_activations = any(recipe.activations for recipe in snapshot.recipes)
    split, weights = split_experts.keys_in(snapshot.model), snapshot.weights.items()
    is_mixed = len({w.recipe for key, w in weights if len(w.shape) == 2 or key in split}) > 1
    if can_dequantize and not (has_activations or is_mixed):
        return Loading(dequantize=True)
    obstacle = _obstacle_to_packed_layers(snapshot, format)
    if obstacle is None:
        return Loading(dequantize=False)
    note = (
        "transformers will load the trained weights, but will not round the activations, because "
        f"{obstacle}. The config tells other readers to round them."
    )
    return (
        Loading(dequantize=True, note=note if has_activations else None) if can_dequantize else None
    )
