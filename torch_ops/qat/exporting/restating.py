"""Restates weights under another recipe, where vLLM would refuse or change the trained one.

The codes stay as they are, and so do the values that they stand for.
"""

import collections
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import torch

from torch_ops.qat import siblings
from torch_ops.qat.exporting import packing
from torch_ops.qat.exporting.snapshot import Snapshot, Trained
from torch_ops.qat.formats import config_groups
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import NAMED, Recipe


class Restated(NamedTuple):
    snapshot: Snapshot
    unpackable: dict[str, str]  # why a weight must stay unpacked, by its key
    weight_only: list[str]  # the keys of the weights whose inputs no reader will round


def _kind(recipe: Recipe) -> tuple[str, int]:
    encoding = config_groups.weight_encoding(recipe)
    return encoding.type, encoding.num_bits


def _has_kernel_for_inputs(weight: Trained, fused_height: int) -> bool:
    """Tells whether vLLM can load this weight together with its recipe's activations."""
    recipe, width = weight.recipe, weight.shape[-1]
    if recipe.activations is None or _kind(recipe) != ("int", 4):
        return True
    is_stack = len(weight.shape) == 3
    if _kind(Recipe(recipe.activations))[0] == "int":
        return not is_stack
    if recipe.weights._spec().group_size != 128:
        return False
    return (width | weight.shape[1]) % 256 == 0 if is_stack else fused_height % 128 == 0


def _without_kernels(weights: dict[str, Trained]) -> list[str]:
    """Lists the weights that vLLM can load only without their recipe's activations."""
    fused = collections.defaultdict(list)
    for key in weights:
        fused[siblings.group_of(key.rpartition(".")[0])].append(key)
    found = []
    for keys in fused.values():
        height = sum(weights[key].shape[-2] for key in keys)
        if not all(_has_kernel_for_inputs(weights[key], height) for key in keys):
            found += keys
    return found


def _in_groups(weights: dict[str, Trained]) -> dict[str, Trained]:
    """Repeats the scale of each row for groups of its integers, if the model has such experts.

    On Hopper, vLLM takes experts only in groups. The other layers of their recipe follow them, so
    that the checkpoint still has one recipe.
    """
    found = {}
    for recipe in {weight.recipe for weight in weights.values() if len(weight.shape) == 3}:
        if recipe.activations or _kind(recipe)[0] != "int" or recipe.weights._spec().group_size:
            continue
        alike = {key: weight for key, weight in weights.items() if weight.recipe == recipe}
        widths = [weight.shape[-1] for weight in alike.values()]
        size = next((n for n in (128, 64) if not any(width % n for width in widths)), 32)
        scheme = dataclasses.replace(recipe.weights, group_size=size)  # type: ignore[call-arg]
        for key, weight in alike.items():
            if "codes" in weight.parts and weight.shape[-1] % size == 0:
                count, names = weight.shape[-1] // size, weight.parts.keys() - {"codes"}
                parts = {name: weight.parts[name].repeat_interleave(count, -1) for name in names}
                found[key] = weight._replace(recipe=Recipe(scheme), parts=weight.parts | parts)
    return found


def _as_nvfp4(weight: Trained) -> Trained:
    """Writes MXFP4 as NVFP4, which has the same codes, in blocks of half the size.

    vLLM rounds the inputs of an MXFP4 linear layer on Hopper and Blackwell, whatever the config
    says. It leaves those of an NVFP4 layer alone if the config asks for that.
    """
    codes, scales = weight.parts["codes"], weight.parts["scales"].float().repeat_interleave(2, -1)
    one = torch.ones((), device="cpu").expand(weight.shape[-2], 1)
    pairs = zip(codes, scales, strict=True) if codes.ndim == 3 else [(codes, scales)]
    matrices = [{"codes": pair[0], "scales": pair[1], "global_scale": one} for pair in pairs]
    for matrix in matrices:  # Each expert gets a tensor scale of its own.
        packing.share_global_scale([matrix])
    block_scales = torch.stack([matrix["scales"] for matrix in matrices])
    divisors = torch.cat([matrix["global_scale"] for matrix in matrices])
    parts = {"codes": codes, "scales": block_scales.view(scales.shape)}
    parts["global_scale"] = divisors.view((-1, 1, 1) if codes.ndim == 3 else ())
    return weight._replace(recipe=NAMED["nvfp4a16"], parts=parts)


def for_servers(snapshot: Snapshot, split: Collection[str]) -> Restated:
    """`split` has the keys of the experts that transformers loads as linear layers."""
    weights, unpackable = dict(snapshot.weights), {}
    weight_only = _without_kernels(weights)
    for key in weight_only:
        weights[key] = weights[key]._replace(recipe=Recipe(weights[key].recipe.weights))
    weights |= _in_groups(weights)
    for key, weight in weights.items():
        if weight.recipe.activations is not None:
            continue
        encoding, is_stack = config_groups.weight_encoding(weight.recipe), len(weight.shape) == 3
        if encoding.format == "float-quantized" and is_stack:
            unpackable[key] = "vLLM takes fp8 experts only if their inputs are rounded too"
        elif encoding.format == "mxfp4-pack-quantized" and (not is_stack or key in split):
            try:
                weights[key] = _as_nvfp4(weight)
            except packing.Unpackable:
                unpackable[key] = (
                    "vLLM would round their inputs as MXFP4, and their scales lie too far apart "
                    "for NVFP4"
                )
    return Restated(dataclasses.replace(snapshot, weights=weights), unpackable, weight_only)


def as_trained(recipe: Recipe, stored: Tensors | None) -> Tensors | None:
    """Returns the scales of a weight that trained with `recipe`, given those of an export.

    For MXFP4 that was written as NVFP4 it returns None. The recipe's own rule keeps those values.
    """
    spec = recipe.weights._spec()
    if stored is None or ("global_scale" in stored and not spec.per_tensor):
        return None
    if spec.group_size is None:
        return {name: tensor[..., :1].contiguous() for name, tensor in stored.items()}
    return stored
