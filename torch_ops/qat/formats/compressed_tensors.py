"""The format of compressed-tensors, which transformers and vLLM read."""

from typing import Any

import torch

from torch_ops._core.passes import Tensors
from torch_ops._ops.quant.dynamic import quantize_op
from torch_ops.qat.formats.base import Format, Matrix, Options
from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import MX, NVFP4, Float8, Scheme, SymmetricInt

Arguments = dict[str, Any]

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


def _arguments(scheme: Scheme) -> Arguments | None:
    """Describes a scheme as the config does, or returns None if the format lacks it."""
    spec = scheme._spec()
    if isinstance(scheme, NVFP4) and scheme.convention == "compressed-tensors":
        kind = {
            "num_bits": 4,
            "type": "float",
            "strategy": "tensor_group",
            "scale_dtype": "torch.float8_e4m3fn",
        }
    elif isinstance(scheme, MX) and scheme.format == "e2m1":
        kind = {"num_bits": 4, "type": "float", "scale_dtype": "torch.uint8"}
    elif (
        isinstance(scheme, SymmetricInt)
        and scheme.bits in (4, 8)
        and not scheme.per_tensor
        and scheme.scale_dtype is not torch.float16
    ):
        kind = {"num_bits": int(scheme.bits), "type": "int"}
    elif isinstance(scheme, Float8) and scheme.format == "e4m3" and not scheme.per_tensor:
        kind = {"num_bits": 8, "type": "float"}
    else:
        return None
    if spec.tile_rows is not None:
        spread: Arguments = {
            "strategy": "block",
            "block_structure": [spec.tile_rows, spec.group_size],
        }
    elif spec.group_size is not None:
        spread = {"strategy": "group", "group_size": int(spec.group_size)}
    else:
        spread = {"strategy": "channel"}
    return {"symmetric": True, "dynamic": False, **spread, **kind}


def _of_activations(recipe: Recipe, weights: Arguments) -> Arguments | None:
    """Describes the activations, unless a server would derive their scales by another rule."""
    scheme = recipe.activations
    found = None if scheme is None else _arguments(scheme)
    if found is None or any(
        found.get(key) != weights.get(key) for key in ("num_bits", "type", "scale_dtype")
    ):
        return None
    is_served = (
        isinstance(scheme, NVFP4)
        or scheme == MX()
        or (isinstance(scheme, SymmetricInt) and scheme.bits == 8 and scheme.group_size is None)
        or (isinstance(scheme, Float8) and scheme == Float8(group_size=scheme.group_size))
    )
    strategy = "token" if found["strategy"] == "channel" else found["strategy"]
    dynamic = "local" if isinstance(scheme, NVFP4) else True
    return {**found, "strategy": strategy, "dynamic": dynamic} if is_served else None


def _format_of(recipe: Recipe) -> str:
    if isinstance(recipe.weights, SymmetricInt):
        return "pack-quantized" if recipe.activations is None else "int-quantized"
    if isinstance(recipe.weights, Float8):
        return "float-quantized"
    return "nvfp4-pack-quantized" if isinstance(recipe.weights, NVFP4) else "mxfp4-pack-quantized"


def missing_for(recipe: Recipe) -> str | None:
    """Names the part of `recipe` that the format cannot describe, if there is one."""
    weights = _arguments(recipe.weights)
    if weights is None:
        return str(recipe.weights)
    if recipe.activations is not None and _of_activations(recipe, weights) is None:
        return f"{recipe.activations} beside {recipe.weights}"
    return None


class CompressedTensors(Format):
    rounds_activations = splits_experts = True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.name = _format_of(recipe)
        self.has_words = self.name == "pack-quantized"  # whether integers fill words of 32 bits
        self.has_floats_of_4_bits = "fp4" in self.name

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
            amax = torch.tensor(matrix.input_amax, dtype=torch.float32, device="cpu")
            of_input = quantize_op.quantize(amax.new_zeros(16), NVFP4()._spec(), amax)
            found[f"{name.removesuffix('weight')}input_global_scale"] = of_input["global_scale"][
                None
            ]
        return found

    def read(self, name: str, tensors: Tensors) -> Tensors:
        codes = tensors[name if name in tensors else f"{name}_packed"]
        parts = {"codes": codes, "scales": tensors[f"{name}_scale"]}
        if self.has_words:
            parts["codes"] = codes.view(torch.uint8)
            if not self.recipe._weight_spec().packs_codes():
                parts["codes"] = (parts["codes"] ^ 128).view(torch.int8)
        if parts["scales"].dtype is torch.uint8:
            parts["scales"] = parts["scales"].view(torch.float8_e8m0fnu)
        if f"{name}_global_scale" in tensors:
            parts["global_scale"] = tensors[f"{name}_global_scale"]
        return parts

    def is_exact_in_transformers(self, matrix: Matrix) -> bool:
        """It unpacks 4-bit floats through bfloat16, which holds them under a power of two."""
        scale = matrix.parts.get("global_scale")
        return (
            scale is None or matrix.dtype is torch.bfloat16 or bool(scale.frexp().mantissa == 0.5)
        )

    def expert_for_transformers(
        self, name: str, matrix: Matrix, written: Tensors
    ) -> Tensors | None:
        """Transformers unpacks 4-bit experts to bfloat16 alone, and drops their global scale."""
        if self.has_floats_of_4_bits and matrix.dtype is not torch.bfloat16:
            return None
        if self.recipe._weight_spec().tile_rows is not None:
            return None
        if "global_scale" not in matrix.parts:
            return written
        scales = matrix.parts["scales"].float() / matrix.parts["global_scale"]
        if not scales.bfloat16().float().equal(scales):
            return None
        return {f"{name}_packed": matrix.parts["codes"], f"{name}_scale": scales.bfloat16()}

    def passes_plain_tensors(self, packs_experts: bool) -> bool:
        return not (packs_experts and (self.has_words or self.has_floats_of_4_bits))

    def config(self, options: Options) -> dict[str, Any]:
        weights = _arguments(self.recipe.weights)
        assert weights is not None
        group = {
            "targets": ["Linear"],
            "format": self.name,
            "weights": weights,
            "input_activations": _of_activations(self.recipe, weights),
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
