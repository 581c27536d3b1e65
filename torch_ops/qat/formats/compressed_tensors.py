"""The format of compressed-tensors, which transformers and vLLM read."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from torch_ops.qat.formats.base import Format, Matrix, Options
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import Scheme


class _Encoding(NamedTuple):
    """What the config says about a kind of codes and scales."""

    format: str
    type: str
    num_bits: int
    scale_dtype: str | None = None


# The keys are the `element` and the `scales` of a scheme's `Storage`.
_ENCODINGS = {
    ("int4", "float"): _Encoding("int-quantized", "int", 4),
    ("int8", "float"): _Encoding("int-quantized", "int", 8),
    ("e4m3", "float"): _Encoding("float-quantized", "float", 8),
    ("e2m1", "e4m3"): _Encoding("nvfp4-pack-quantized", "float", 4, "torch.float8_e4m3fn"),
    ("e2m1", "e8m0"): _Encoding("mxfp4-pack-quantized", "float", 4, "torch.uint8"),
}

# Transformers decodes every weight that it converts by the group whose pattern mentions experts.
# Under this one, which matches no layer, it multiplies 8-bit codes by their scales, and lets
# weights without scales through. Under any other it would drop both kinds.
_PLAIN_EXPERTS = {
    "targets": ["re:^no layer has this name, but it mentions experts$"],
    "format": "float-quantized",
    "weights": {
        "num_bits": 8,
        "type": "float",
        "strategy": "channel",
        "symmetric": True,
        "dynamic": False,
    },
}


def _encoding_of(scheme: Scheme) -> _Encoding | None:
    storage = scheme._storage()
    return None if storage is None else _ENCODINGS.get((storage.element, storage.scales))


def _arguments(scheme: Scheme, encoding: _Encoding, is_input: bool) -> dict[str, object]:
    """Describes the scheme of the weights or of the inputs as the config does."""
    spec = scheme._spec()
    found: dict[str, object] = {"symmetric": True, "dynamic": is_input}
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


class CompressedTensors(Format):
    splits_experts = True

    @staticmethod
    def holds(recipe: Recipe) -> bool:
        encoding, inputs = _encoding_of(recipe.weights), recipe.activations
        if encoding is None or inputs is None:
            return encoding is not None
        storage = inputs._storage()
        return _encoding_of(inputs) == encoding and bool(storage and storage.serves_activations)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        encoding = _encoding_of(recipe.weights)
        assert encoding is not None
        self.encoding = encoding
        # Beside unrounded activations, integers are packed into words of 32 bits.
        self.has_words = encoding.type == "int" and recipe.activations is None
        self.has_floats_of_4_bits = (encoding.type, encoding.num_bits) == ("float", 4)
        self.name = "pack-quantized" if self.has_words else encoding.format

    def objection(self, matrix: Matrix) -> str | None:
        if self.has_words and matrix.parts["codes"].shape[-1] % 4:
            return "their rows do not fill words of 32 bits"
        scales = matrix.parts["scales"]
        if scales.itemsize > 1 and not scales.to(matrix.dtype).to(scales.dtype).equal(scales):
            return f"their scales do not fit {matrix.dtype}"
        return None

    def write(self, name: str, matrix: Matrix) -> Tensors:
        codes, scales = matrix.parts["codes"], matrix.parts["scales"]
        if self.has_words:
            offset_codes = codes if codes.dtype is torch.uint8 else codes.view(torch.uint8) ^ 128
            return {
                f"{name}_packed": offset_codes.view(torch.int32),
                f"{name}_scale": scales.to(matrix.dtype),
                f"{name}_shape": torch.tensor(matrix.shape, device="cpu"),
            }
        if not self.has_floats_of_4_bits:
            return {name: codes, f"{name}_scale": scales.to(matrix.dtype)}
        if "global_scale" not in matrix.parts:
            return {f"{name}_packed": codes, f"{name}_scale": scales.view(torch.uint8)}
        found = {
            f"{name}_packed": codes,
            f"{name}_scale": scales,
            f"{name}_global_scale": matrix.parts["global_scale"].float().view(1),
        }
        if self.recipe.activations is not None:
            # An input's tensor scale is derived from its amax just as a weight's is.
            amax = torch.tensor(matrix.input_amax, dtype=torch.float32, device="cpu")
            parts = self.recipe._weight_quantizer().encode(amax.new_zeros(16), amax)
            assert parts is not None
            found[f"{name.removesuffix('weight')}input_global_scale"] = parts["global_scale"][None]
        return found

    def read(self, name: str, tensors: Tensors) -> Tensors:
        codes = tensors[name if name in tensors else f"{name}_packed"]
        parts = {"codes": codes, "scales": tensors[f"{name}_scale"]}
        if self.has_words:
            parts["codes"] = codes.view(torch.uint8)
            if self.encoding.num_bits == 8:
                parts["codes"] = (parts["codes"] ^ 128).view(torch.int8)
        if parts["scales"].dtype is torch.uint8:
            parts["scales"] = parts["scales"].view(torch.float8_e8m0fnu)
        if f"{name}_global_scale" in tensors:
            parts["global_scale"] = tensors[f"{name}_global_scale"]
        return parts

    def why_activations_stay(self, dtypes: Collection[torch.dtype]) -> str | None:
        if self.has_floats_of_4_bits and {*dtypes} != {torch.bfloat16}:
            return "it can do so for 4-bit floats only in bfloat16"
        return None

    def is_exact_in_transformers(self, matrix: Matrix) -> bool:
        # It unpacks 4-bit floats through bfloat16, which is exact if the tensor scale is a power
        # of two.
        scale = matrix.parts.get("global_scale")
        return (
            scale is None or matrix.dtype is torch.bfloat16 or bool(scale.frexp().mantissa == 0.5)
        )

    def expert_for_transformers(
        self, name: str, matrix: Matrix, written: Tensors
    ) -> Tensors | None:
        # Transformers unpacks 4-bit experts only to bfloat16, and drops their tensor scale.
        if self.has_floats_of_4_bits and matrix.dtype is not torch.bfloat16:
            return None
        if self.recipe.weights._spec().tile_rows is not None:
            return None
        if "global_scale" not in matrix.parts:
            return written
        scales = matrix.parts["scales"].float() / matrix.parts["global_scale"]
        if not scales.bfloat16().float().equal(scales):
            return None
        return {f"{name}_packed": matrix.parts["codes"], f"{name}_scale": scales.bfloat16()}

    def passes_plain_tensors(self, packs_experts: bool) -> bool:
        return not (packs_experts and (self.has_words or self.has_floats_of_4_bits))

    def config(self, options: Options) -> dict[str, object]:
        weights, inputs = self.recipe.weights, self.recipe.activations
        group = {
            "targets": ["Linear"],
            "format": self.name,
            "weights": _arguments(weights, self.encoding, is_input=False),
            "input_activations": inputs and _arguments(inputs, self.encoding, is_input=True),
        }
        return {
            "quant_method": "compressed-tensors",
            "format": self.name,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group}
            | ({"group_1": _PLAIN_EXPERTS} if options.has_plain_experts else {}),
            "ignore": options.unpacked,
            **({"dequantize": True} if options.dequantize else {}),
        }
