"""Finds the packed matrices among the tensors of a checkpoint, in any format of `formats`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops._ops.quant.dynamic import codes
from torch_ops.qat import formats
from torch_ops.qat.loading import files
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import Recipe

_LARGEST_NVFP4 = 448 * 6  # An input's tensor scale is this number over its largest magnitude.


class Packed:
    """A matrix of the files. Like a slice of safetensors, it is decoded once it is indexed."""

    def __init__(self, name: str, tensors: Tensors, format: formats.Format, recipe: Recipe) -> None:
        self.name, self.tensors, self.format, self.recipe = name, tensors, format, recipe
        self.input_amax = 0.0
        self.had_static_inputs = False  # whether the files have one fixed scale for its inputs
        self.is_transposed = False  # whether the model stores it with its outputs last
        self.dtype = torch.float32  # what it is decoded to

    def parts(self) -> Tensors:
        """Returns the codes and scales, with a scale for each row where the tensor has only one."""
        parts = self.format.read(self.name, self.tensors, self.recipe)
        if self.recipe.weights._spec().group_size is None:
            for name in parts.keys() - {"codes"}:
                parts[name] = parts[name].reshape(-1, 1).expand(len(parts["codes"]), 1)
        return parts

    def check(self) -> None:
        """Raises an error unless the codes and the scales belong together."""
        parts, spec = self.parts(), self.recipe.weights._spec()
        *leading, width = parts["codes"].shape
        weight = torch.empty((*leading, width * (1 + spec.packs_codes())), device="meta")
        if parts["codes"].dtype is not codes.dtype_of_codes(spec):
            raise ValueError(f"codes of the dtype {parts['codes'].dtype}")
        if parts["scales"].shape != spec.shape_of_scales(weight):
            raise ValueError(f"scales of the shape {[*parts['scales'].shape]}")

    def __getitem__(self, _: EllipsisType) -> Tensor:
        quantizer = self.recipe._weight_quantizer()
        values = quantizer.decode(self.parts(), self.dtype, torch.device("cpu"))
        return values.mT.contiguous() if self.is_transposed else values


class Contents(NamedTuple):
    plain: Tensors
    packed: dict[str, Packed]  # by the names that the weights would have if they were not packed


def contents_of(
    folder: Path,
    tensors: Tensors,
    config: Mapping[str, Any] | None,
    layer_of: Callable[[str], formats.Layer],
) -> Contents:
    """Sorts the tensors, given the `quantization_config` and a way to describe a weight's layer."""
    if not config:
        return Contents(tensors, {})
    method = config.get("quant_method")
    format = next((kind() for kind in formats.FORMATS if kind.method == method), None)
    if format is None:
        files.refuse(folder, f"is quantized by {method}, which torch_ops cannot train")
    plain, packed = dict(tensors), {}
    pattern = re.compile(f"(.*{'' if format.stacks_experts else 'weight'}){format.suffixes[0]}")
    for name in [match[1] for match in map(pattern.fullmatch, tensors) if match]:
        own = {name + end: plain.pop(name + end) for end in format.suffixes if name + end in plain}
        try:
            packed[name] = Packed(name, own, format, format.recipe_in(config, layer_of(name)))
            packed[name].check()
        except KeyError as error:
            files.refuse(folder, f"lacks {error}, which {name} needs")
        except (ValueError, RuntimeError, re.error) as error:
            files.refuse(folder, f"cannot be trained, because {name} has {error}")
        input = f"{name.removesuffix('weight')}input"
        packed[name].had_static_inputs = plain.pop(f"{input}_scale", None) is not None
        scale = plain.pop(f"{input}_global_scale", None)
        packed[name].input_amax = 0.0 if scale is None else _LARGEST_NVFP4 / float(scale)
    # Codes without scales would be cast to floats, and pass for values.
    for name in (n for n, t in plain.items() if n.endswith("weight") and t.itemsize == 1):
        files.refuse(folder, f"lacks the scales of {name}")
    return Contents(plain, packed)
