"""The format of compressed-tensors, which transformers and vLLM read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ops.qat.formats import config_groups, words
from torch_ops.qat.formats.base import Format, Layer, Matrix, Options
from torch_ops.qat.formats.config_groups import weight_encoding
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import Float8

# Transformers decodes every weight that it converts by the group whose pattern mentions experts.
_EXPERTS_IN_TRANSFORMERS = "re:^no layer has this name, but it mentions experts$"
# If that group has this recipe, it multiplies 8-bit codes by their scales, and lets weights without
# scales through. Under any other it would drop both kinds.
_PLAIN_EXPERTS = Recipe(Float8())


def _to_words(codes: Tensor, bits: int) -> Tensor:
    """Packs signed integers, which are stored with an offset that makes the lowest one 0."""
    return words.pack(codes.to(torch.int8).view(torch.uint8) + 2 ** (bits - 1), bits)


def _from_words(stored: Tensor, bits: int, count: int) -> Tensor:
    return words.unpack(stored, bits, count).sub(2 ** (bits - 1)).view(torch.int8)


class CompressedTensors(Format):
    method = "compressed-tensors"
    suffixes = "_scale", "", "_packed", "_shape", "_zero_point", "_global_scale", "_g_idx"
    splits_experts = True

    @staticmethod
    def holds(recipe: Recipe) -> bool:
        return config_groups.can_describe(recipe)

    def objection(self, matrix: Matrix) -> str | None:
        encoding = weight_encoding(matrix.recipe)
        if encoding.has_words and matrix.shape[-1] * encoding.num_bits % 32:
            return "their rows do not fill words of 32 bits"
        scales = matrix.parts["scales"]
        if scales.itemsize > 1 and not scales.to(matrix.dtype).to(scales.dtype).equal(scales):
            return f"their scales do not fit {matrix.dtype}"
        return None

    def holds_embedding(self, recipe: Recipe) -> bool:
        encoding, spec = weight_encoding(recipe), recipe.weights._spec()
        return encoding.has_words and 32 % encoding.num_bits == 0 and not spec.has_zero_points()

    def renames_codes(self, recipe: Recipe) -> bool:
        encoding = weight_encoding(recipe)
        return encoding.has_words or encoding.has_floats_of_4_bits

    def write(self, name: str, matrix: Matrix) -> Tensors:
        encoding, parts = weight_encoding(matrix.recipe), matrix.parts
        codes, scales, bits = parts["codes"], parts["scales"], encoding.num_bits
        if scales.dtype is torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        found = {f"{name}_scale": scales.to(matrix.dtype) if scales.itemsize > 1 else scales}
        if encoding.has_words:  # Codes of 4 bits have their offset and share bytes already.
            found[f"{name}_packed"] = words.pack(codes, 8) if bits == 4 else _to_words(codes, bits)
            found[f"{name}_shape"] = torch.tensor(matrix.shape, device="cpu")
        else:
            found[f"{name}_packed" if self.renames_codes(matrix.recipe) else name] = codes
        if "zero_points" in parts:  # These are packed along the outputs.
            found[f"{name}_zero_point"] = _to_words(parts["zero_points"].T, bits).T
        if "global_scale" in parts:
            found[f"{name}_global_scale"] = parts["global_scale"].float().view(1)
        if matrix.recipe._needs_calibration():
            # An input's tensor scale is derived from its amax just as a weight's is.
            amax = torch.tensor(matrix.input_amax, dtype=torch.float32, device="cpu")
            zeros = matrix.recipe._weight_quantizer().encode(amax.new_zeros(16), amax)
            assert zeros is not None
            found[f"{name.removesuffix('weight')}input_global_scale"] = zeros["global_scale"][None]
        return found

    def read(self, name: str, tensors: Tensors, recipe: Recipe) -> Tensors:
        encoding, scales = weight_encoding(recipe), tensors[f"{name}_scale"]
        codes, bits = tensors[name if name in tensors else f"{name}_packed"], encoding.num_bits
        if f"{name}_g_idx" in tensors:
            raise ValueError("groups whose columns are reordered")
        if scales.dtype is torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        parts = {"codes": codes, "scales": scales}
        if recipe.weights._spec().has_zero_points():
            parts["zero_points"] = tensors[f"{name}_zero_point"].int()
        if codes.dtype is torch.int32:
            height, width = tensors[f"{name}_shape"].tolist()
            parts["codes"] = (
                words.unpack(codes, 8, width // 2) if bits == 4 else _from_words(codes, bits, width)
            )
            if "zero_points" in parts:
                parts["zero_points"] = _from_words(parts["zero_points"].T, bits, height).T.int()
        elif codes.dtype is torch.int8 and bits == 4:  # Other tools may give each code a byte.
            parts["codes"] = words.unpack(_to_words(codes, 4), 8, codes.shape[-1] // 2)
        if f"{name}_global_scale" in tensors:
            parts["global_scale"] = tensors[f"{name}_global_scale"]
        return parts

    def recipe_in(self, config: Mapping[str, Any], layer: Layer) -> Recipe:
        return config_groups.recipe_in(config, layer)

    def why_layers_cannot_stay_packed(self, recipe: Recipe, dtype: torch.dtype) -> str | None:
        if weight_encoding(recipe).scale_dtype is not None and dtype is not torch.bfloat16:
            return "it can do so for NVFP4 and the MX formats only in bfloat16"
        return None

    def is_exact_in_transformers(self, matrix: Matrix) -> bool:
        # It unpacks 4-bit floats through bfloat16, which is exact if the tensor scale is a power
        # of two.
        scale = matrix.parts.get("global_scale")
        return (
            scale is None
            or matrix.dtype is torch.bfloat16
            or bool((scale.frexp().mantissa == 0.5).all())
        )

    def expert_for_transformers(
        self, name: str, matrix: Matrix, written: Tensors
    ) -> Tensors | None:
        encoding, spec = weight_encoding(matrix.recipe), matrix.recipe.weights._spec()
        if encoding.has_words:  # Transformers drops the zero points of experts.
            return None if spec.has_zero_points() else written
        if not encoding.has_floats_of_4_bits:  # It multiplies each row of codes by one scale.
            return written if spec.group_size is None else None
        # It unpacks 4-bit floats only to bfloat16, and drops their tensor scale.
        if matrix.dtype is not torch.bfloat16:
            return None
        if "global_scale" not in matrix.parts:
            return written
        scales = matrix.parts["scales"].float() / matrix.parts["global_scale"]
        if not scales.bfloat16().float().equal(scales):
            return None
        return {f"{name}_packed": matrix.parts["codes"], f"{name}_scale": scales.bfloat16()}

    def passes_plain_tensors(self, experts: Recipe | None) -> bool:
        encoding = weight_encoding(experts or _PLAIN_EXPERTS)
        return not (encoding.has_words or encoding.has_floats_of_4_bits)

    def config(self, options: Options) -> dict[str, object]:
        first, *others = options.layers
        targets = dict(options.layers)
        # Beside a second group of linear layers, "Linear" could claim some that a server has fused.
        if options.stacked_recipes.issuperset(others):
            targets[first] = ["Linear", *options.not_linear]
        groups = [config_groups.group_for(recipe, names) for recipe, names in targets.items()]
        is_mixed = len({group["format"] for group in groups}) > 1
        experts = _PLAIN_EXPERTS if options.has_plain_experts else options.experts
        if experts is not None and experts != first:
            groups.append(config_groups.group_for(experts, [_EXPERTS_IN_TRANSFORMERS]))
        return {
            "quant_method": self.method,
            "format": "mixed-precision" if is_mixed else groups[0]["format"],
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": options.unpacked,
            **({"dequantize": True} if options.dequantize else {}),
        }
