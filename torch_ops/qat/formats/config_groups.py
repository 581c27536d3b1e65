"""Translates recipes into the config groups of compressed-tensors."""

from typing import NamedTuple

from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import Scheme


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
