"""Turns a weight's trained codes and scales into GGUF's blocks, without rounding anything again.

A block is a run of neighbours in a row, stored as their scale and then their codes.
"""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from torch_ops._ops.quant.dynamic import codes
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops.qat.exporting.snapshot import Trained
from torch_ops.qat.gguf_export.architectures import refuse

_BLOCK = 32
# The types of integer blocks from the smallest on, each with the bound of its levels. A type holds
# the levels from minus that bound to one less than it.
_INTEGER_TYPES = {"Q4_0": 8, "Q5_0": 16, "Q8_0": 128}
_ADVICE = 'Train with a recipe such as "q4_0" or "w4a16", or qat.bake the model and convert that'


class Encoding(NamedTuple):
    """The type of a trained weight's blocks, and why this weight cannot use it, if it cannot."""

    type: str
    obstacle: str | None  # completes "These weights are stored as floats, because ..."


def refuse_recipe(key: str, reason: str, advice: str = _ADVICE) -> NoReturn:
    refuse(key, f"GGUF cannot hold its recipe, because {reason}. {advice}")


def _spec_of(weight: Trained) -> Spec:
    return weight.recipe.weights._weight_spec()


def _type_for(key: str, spec: Spec) -> str:
    """Returns the smallest type that has all of a scheme's levels, and a scale for each group."""
    if spec.exponent_bits:
        is_e2m1 = (spec.exponent_bits, spec.mantissa_bits) == (2, 1)
        if is_e2m1 and spec.scale_rule in rules.POWER_RULES and spec.group_size == _BLOCK:
            return "MXFP4"
        if is_e2m1 and spec.scale_rule == rules.GLOBAL_DIVISOR and spec.group_size == 16:
            return "NVFP4"
        reason = "of the float formats, GGUF has only MX() and NVFP4() with their 4 bits"
    elif spec.scale_rule == rules.MIN_MAX or spec.after_float8:
        reason = "its values are not whole multiples of a 16-bit scale"
    elif (spec.group_size or _BLOCK) % _BLOCK:
        reason = f"its groups of {spec.group_size} are no multiple of GGUF's blocks of {_BLOCK}"
    else:
        # A zero point is subtracted from the codes, which takes one more bit.
        top = spec.quant_max - spec.quant_min * spec.has_zero_points()
        for name, bound in _INTEGER_TYPES.items():
            if top < bound:
                return name
        reason = "its codes need 9 bits once their zero point is subtracted"
    refuse_recipe(key, reason)


def _by_block(groups: Tensor, shape: torch.Size) -> Tensor:
    """Repeats the scale or the zero point of each group for all of the group's blocks."""
    groups = groups.expand(*shape[:-1], groups.shape[-1] if groups.ndim else 1)
    return groups.repeat_interleave(shape[-1] // _BLOCK // groups.shape[-1], -1).unsqueeze(-1)


def _integers(weight: Trained, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the levels and the scale of each block. A block of zeros gets the scale 0."""
    parts = {name: tensor.to(device) for name, tensor in weight.parts.items()}
    levels = codes.levels_of(parts["codes"], _spec_of(weight), torch.int8)
    levels = levels.unflatten(-1, (-1, _BLOCK))
    if "zero_points" in parts:
        levels = levels - _by_block(parts["zero_points"], weight.shape).to(torch.int8)
    is_used = levels.view(torch.int64).any(-1, keepdim=True)
    return levels, _by_block(parts["scales"], weight.shape).double() * is_used


def _divisors(weight: Trained) -> Tensor:
    """Returns NVFP4's tensor scale for each matrix and row. Fixed scales are kept by the row."""
    return weight.parts["global_scale"].expand(*weight.shape[:-1], 1).reshape(-1, weight.shape[-2])


def _obstacle(key: str, weight: Trained, type: str, device: torch.device) -> str | None:
    if weight.shape[-1] % (size := 64 if type == "NVFP4" else _BLOCK):
        return f"their rows do not fill {type}'s blocks of {size}"
    if type == "NVFP4" and (weight.parts["global_scale"].frexp().mantissa != 0.5).any():
        reason = (
            "it stores the reciprocal of the tensor scale, which is exact only for powers of two"
        )
        refuse_recipe(key, reason, "Train it from floats and without exact_amax")
    if type == "NVFP4" and _divisors(weight).diff().any():
        return "their rows have different tensor scales"
    if type in _INTEGER_TYPES:
        _, scales = _integers(weight, device)
        if not scales.half().double().equal(scales):
            if (scales.frexp().mantissa * 2**11).frac().any():
                reason = "its scales have more digits than GGUF's, which are float16"
                advice = "Give the scheme scale_dtype=torch.bfloat16 or torch.float16"
                refuse_recipe(key, reason, advice)
            return "some of their scales are too small or too large for float16"
    return None


def encoding_of(key: str, weight: Trained, device: torch.device) -> Encoding:
    """Chooses the blocks for a weight, and refuses a recipe that no blocks can hold."""
    if weight.recipe.activations is not None:
        reason = "it rounds activations, and a GGUF file cannot ask llama.cpp to do the same"
        refuse_recipe(key, reason)
    type = _type_for(key, _spec_of(weight))
    return Encoding(type, _obstacle(key, weight, type, device))


def _in_nibbles(block: Tensor) -> Tensor:
    """Packs the first half of each block into the low nibbles, and the second into the high."""
    low, high = (block.view(torch.uint8) & 15).chunk(2, -1)
    return low | high << 4


def _integer_fields(weight: Trained, type: str, device: torch.device) -> list[Tensor]:
    levels, scales = _integers(weight, device)
    if type == "Q8_0":
        return [scales.half(), levels]
    offset = levels + _INTEGER_TYPES[type]
    if type == "Q4_0":
        return [scales.half(), _in_nibbles(offset)]
    fifth_bits = (offset >> 4).view(torch.uint8).unflatten(-1, (4, 8))
    places = torch.arange(8, dtype=torch.uint8, device=device)
    return [scales.half(), (fifth_bits << places).sum(-1, dtype=torch.uint8), _in_nibbles(offset)]


def _float_fields(weight: Trained, type: str, device: torch.device) -> list[Tensor]:
    """GGUF has our e2m1 codes and scale bytes. Its NVFP4 block joins four groups of 16."""
    nibbles = codes.nibbles_of(weight.parts["codes"].to(device))
    groups = (4, 16) if type == "NVFP4" else (1, _BLOCK)
    scales = weight.parts["scales"].view(torch.uint8).to(device).unflatten(-1, (-1, groups[0]))
    return [scales, _in_nibbles(nibbles.unflatten(-1, (-1, *groups))).flatten(-2)]


def pack(weight: Trained, type: str, device: torch.device) -> Tensor:
    """Returns the weight on the CPU, with each row as the bytes of its blocks."""
    fields = (_integer_fields if type in _INTEGER_TYPES else _float_fields)(weight, type, device)
    as_bytes = [field.contiguous().view(torch.uint8) for field in fields]
    return torch.cat(as_bytes, -1).flatten(-2).cpu()


def tensor_scales(weight: Trained) -> Tensor:
    """Returns what llama.cpp multiplies an NVFP4 product by: one number, or one for each expert."""
    return _divisors(weight)[:, 0].float().reciprocal()
