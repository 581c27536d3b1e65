"""Compressed-tensors' format: how its config describes a recipe, and the tensors of a layer."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._core.passes import Tensors
from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import MX, NVFP4, Q4_0, Float8, Scheme, SymmetricInt

Arguments = dict[str, Any]


def _arguments(scheme: Scheme) -> Arguments | None:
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
    """A server derives their scales by a rule of its own, which must be the trained one."""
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


def config_for(recipe: Recipe) -> Arguments:
    """A `quantization_config`, short of its `ignore`."""
    weights = _arguments(recipe.weights)
    activations = weights and _of_activations(recipe, weights)
    if weights is None or (recipe.activations is not None and activations is None):
        what = (
            recipe.weights if weights is None else f"{recipe.activations} beside {recipe.weights}"
        )
        then = (
            "save it, and convert it to GGUF"
            if recipe.weights == Q4_0()
            else "save it, or train with a named recipe"
        )
        raise ValueError(
            f"torch_ops.qat.export: compressed-tensors cannot hold {what}: qat.bake the model and "
            f"{then}"
        )
    format = _format_of(recipe)
    group = {
        "targets": ["Linear"],
        "format": format,
        "weights": weights,
        "input_activations": activations,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


def width_unit(recipe: Recipe) -> int:
    """What a layer's inputs must be a multiple of, to fill whole words."""
    is_packed = _format_of(recipe) == "pack-quantized"
    return 32 // getattr(recipe.weights, "bits", 8) if is_packed else 1


def tensors_of(found: Tensors, recipe: Recipe, dtype: torch.dtype) -> Tensors:
    """From the results of `quantize`, by their names in a layer."""
    codes, scales, format = found["codes"], found["scales"], _format_of(recipe)
    if format == "nvfp4-pack-quantized":
        return {
            "weight_packed": codes,
            "weight_scale": scales,
            "weight_global_scale": found["global_scale"].float(),
        }
    if format == "mxfp4-pack-quantized":
        return {"weight_packed": codes, "weight_scale": scales.view(torch.uint8)}
    if format != "pack-quantized":
        return {"weight": codes, "weight_scale": scales.to(dtype)}
    offset_codes = codes if codes.dtype is torch.uint8 else codes.view(torch.uint8) ^ 128
    return {"weight_packed": offset_codes.view(torch.int32), "weight_scale": scales.to(dtype)}


def shape_for(packed: Tensor, recipe: Recipe) -> Tensors:
    if _format_of(recipe) != "pack-quantized":
        return {}
    return {
        "weight_shape": torch.tensor(
            [packed.shape[0], packed.shape[1] * width_unit(recipe)], device="cpu"
        )
    }
