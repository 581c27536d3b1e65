"""Translates recipes into the config groups of compressed-tensors, and back."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch_ops.qat.formats.base import Layer
from torch_ops.qat.recipes import NAMED, Recipe
from torch_ops.schemes import MX, NVFP4, AsymmetricInt, Float8, Scheme, SymmetricInt


class Encoding(NamedTuple):
    """What the config says about a kind of codes and scales."""

    format: str
    type: str
    num_bits: int
    scale_dtype: str | None = None

    @property
    def has_floats_of_4_bits(self) -> bool:
        return (self.type, self.num_bits) == ("float", 4)

    @property
    def has_words(self) -> bool:
        """Whether the codes are integers that are packed into words of 32 bits."""
        return self.format == "pack-quantized"


# The keys are the `element` and the `scales` of a scheme's `Storage`.
_ENCODINGS = {
    **{(f"int{bits}", "float"): Encoding("pack-quantized", "int", bits) for bits in range(2, 9)},
    ("e4m3", "float"): Encoding("float-quantized", "float", 8),
    ("e4m3", "e8m0"): Encoding("mxfp8-quantized", "float", 8, "torch.uint8"),
    ("e2m1", "e4m3"): Encoding("nvfp4-pack-quantized", "float", 4, "torch.float8_e4m3fn"),
    ("e2m1", "e8m0"): Encoding("mxfp4-pack-quantized", "float", 4, "torch.uint8"),
}
_ACTIVATION_KEYS = "type", "num_bits", "strategy", "group_size", "symmetric", "dynamic"


def _encoding_of(scheme: Scheme) -> Encoding | None:
    storage = scheme._storage()
    return None if storage is None else _ENCODINGS.get((storage.element, storage.scales))


def can_describe(recipe: Recipe) -> bool:
    weights, inputs = _encoding_of(recipe.weights), recipe.activations
    if weights is None or inputs is None:
        return weights is not None
    storage, encoding = inputs._storage(), _encoding_of(inputs)
    if not (storage and storage.serves_activations) or recipe.weights._spec().has_zero_points():
        return False
    # Servers also multiply 4-bit integers by 8-bit activations that have one scale for each token.
    is_per_token = encoding is not None and inputs._spec().group_size is None
    return encoding == weights or (weights == _ENCODINGS["int4", "float"] and is_per_token)


def weight_encoding(recipe: Recipe) -> Encoding:
    encoding = _encoding_of(recipe.weights)
    assert encoding is not None
    if encoding == _ENCODINGS["int8", "float"] and recipe.activations is not None:
        return encoding._replace(format="int-quantized")  # A server multiplies these as they are.
    return encoding


def _arguments(scheme: Scheme, is_input: bool) -> dict[str, object]:
    """Describes the scheme of the weights or of the inputs as the config does."""
    spec, encoding = scheme._spec(), _encoding_of(scheme)
    assert encoding is not None
    found: dict[str, object] = {"symmetric": not spec.has_zero_points(), "dynamic": is_input}
    if spec.tile_rows is not None:
        found |= {"strategy": "block", "block_structure": [spec.tile_rows, spec.group_size]}
    elif spec.group_size is None:
        found["strategy"] = "token" if is_input else "channel"
    elif spec.per_tensor:  # Only the scales of an input's blocks are found as the model runs.
        found |= {"strategy": "tensor_group", "group_size": spec.group_size}
        found["dynamic"] = "local" if is_input else False
    else:
        found |= {"strategy": "group", "group_size": int(spec.group_size)}
    found |= {"num_bits": encoding.num_bits, "type": encoding.type}
    return found | ({"scale_dtype": encoding.scale_dtype} if encoding.scale_dtype else {})


def group_for(recipe: Recipe, targets: list[str]) -> dict[str, object]:
    return {
        "targets": targets,
        "format": weight_encoding(recipe).format,
        "weights": _arguments(recipe.weights, is_input=False),
        "input_activations": recipe.activations and _arguments(recipe.activations, is_input=True),
    }


def _weights_for(arguments: Mapping[str, Any]) -> Scheme:
    """Returns a scheme with such codes and groups. A scale for the tensor becomes one per row."""
    bits, kind, strategy = (arguments[key] for key in ("num_bits", "type", "strategy"))
    size = arguments["group_size"] if strategy in ("group", "tensor_group") else None
    is_symmetric = arguments.get("symmetric", True)
    if kind == "int" and bits in range(2, 9) and strategy in ("tensor", "channel", "group"):
        if is_symmetric:
            return SymmetricInt(bits, group_size=size, convention="compressed-tensors")
        return AsymmetricInt(bits, group_size=size)
    if kind == "float" and is_symmetric:
        if (bits, strategy, size) == (4, "tensor_group", 16):
            return NVFP4()
        if bits in (4, 8) and size == 32 and arguments.get("scale_dtype") == "torch.uint8":
            return MX("e2m1" if bits == 4 else "e4m3")
        if bits == 8 and strategy == "block":
            return Float8(block=arguments["block_structure"])
        if bits == 8 and strategy in ("tensor", "channel", "group"):
            return Float8(group_size=size)
    raise ValueError(f"weights of type {kind} with {bits} bits and the strategy {strategy}")


def _activations_for(arguments: Mapping[str, Any]) -> Scheme:
    """Returns the scheme that follows the servers' rule for such activations.

    No scheme has a static scale for the tensor, so that becomes a dynamic one for each token.
    """
    if arguments.get("strategy") == "tensor" and arguments.get("dynamic") is False:
        arguments = {**arguments, "strategy": "token", "dynamic": True}
    named = filter(None, (recipe.activations for recipe in NAMED.values()))
    for scheme in (*named, Float8(group_size=arguments.get("group_size"), convention="vllm")):
        own = _arguments(scheme, is_input=True)
        if all(own.get(key) == arguments.get(key) for key in _ACTIVATION_KEYS):
            return scheme
    described = (f"{key}={arguments.get(key)}" for key in _ACTIVATION_KEYS)
    raise ValueError(f"activations with {', '.join(described)}")


def _group_of(config: Mapping[str, Any], layer: Layer) -> Mapping[str, Any]:
    """Finds a layer's group. Its name counts before a pattern, and that before its class."""
    groups = {t: group for group in config["config_groups"].values() for t in group["targets"]}
    patterns = sorted(target for target in groups if target.startswith("re:"))
    matching = (p for p in patterns if any(re.match(p[3:], name) for name in layer.names))
    for target in (*layer.names, *matching, layer.kind):
        if target in groups:
            found: Mapping[str, Any] = groups[target]
            return found
    raise ValueError("a packed layer that none of its config groups names")


def recipe_in(config: Mapping[str, Any], layer: Layer) -> Recipe:
    if (status := config.get("quantization_status")) != "compressed":
        raise ValueError(f"the quantization_status {status}")
    for key in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        if config.get(key):
            raise ValueError(f"a {key}")
    group = _group_of(config, layer)
    if group.get("output_activations"):
        raise ValueError("quantized outputs")
    inputs = group.get("input_activations")
    return Recipe(_weights_for(group["weights"]), _activations_for(inputs) if inputs else None)
