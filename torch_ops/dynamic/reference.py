"""The dynamic schemes in torch primitives: their definition, and the path where no kernel serves.

Each step has the dtype that it has in torchao, and so the same rounding. Tensors here have one
group in their last dimension.
"""

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops.dynamic import recipe as recipes
from torch_ops.dynamic.recipe import Recipe
from torch_ops.quant.reference import movement

# The largest value, the smallest normal one, and the bits of the mantissa.
_FLOAT8_FORMATS = {recipes.E4M3: (448.0, 2.0**-6, 3), recipes.E5M2: (57344.0, 2.0**-14, 2)}


def _in_groups(input: Tensor, recipe: Recipe) -> Tensor:
    if recipe.per_tensor or input.ndim == 0:
        return input.reshape(1, -1)
    if recipe.group_size is None:
        return input.unsqueeze(-2)
    return torch.unflatten(input, -1, (-1, recipe.group_size))


def _passing(output: Tensor, x: Tensor, inside: Tensor | None) -> Tensor:
    """`output`, with the gradient of `x` where it is `inside`. A subtraction keeps -0."""
    return output - movement(-(x if inside is None else torch.where(inside, x, 0)))


def _int_qparams(x: Tensor, recipe: Recipe, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    low = x.detach().amin(-1, keepdim=True).clamp(max=0)
    high = x.detach().amax(-1, keepdim=True).clamp(min=0)
    floor = torch.finfo(x.dtype).tiny if recipe.floor is None else recipe.floor
    steps = float(recipe.quant_max - recipe.quant_min)
    if recipe.codec == recipes.ASYMMETRIC:
        scale = ((high - low) / steps).clamp(min=floor)
        zero_point = (recipe.quant_min - (low / scale).round()).nan_to_num(recipe.quant_min)
        return scale.to(scale_dtype), zero_point.clamp(recipe.quant_min, recipe.quant_max).int()
    steps = steps / 2 if recipe.codec == recipes.SYMMETRIC else -recipe.quant_min
    scale = (torch.maximum(-low, high) / steps).clamp(min=floor)
    return scale.to(scale_dtype), torch.zeros_like(scale, dtype=torch.int32)


def _to_int(x: Tensor, scale: Tensor, zero_point: Tensor, recipe: Recipe, learns: bool) -> Tensor:
    real, value, s, z = compute_dtype(x.dtype), x.detach(), scale.detach(), zero_point.detach()
    # Not `reciprocal`, which autocast would widen. It stays finite, so that zeros stay zeros.
    inverse = (torch.ones_like(s) / s).to(real).clamp(max=torch.finfo(real).max)
    free = (value * inverse).to(torch.promote_types(x.dtype, s.dtype)).round() + z
    code = free.clamp(recipe.quant_min, recipe.quant_max)
    steps = code.to(x.dtype) - z.to(x.dtype)
    inside, output = code == free, steps * s
    if learns:  # LSQ's gradients. A NaN is neither inside nor clipped.
        clipped, steps, s = (free < code) | (free > code), steps.to(real), s.to(real)
        by_scale = torch.where(inside, steps - value / s, torch.where(clipped, steps, 0))
        by_zero_point = torch.where(clipped, s * movement(zero_point.to(real)), 0)
        output = output + by_scale * movement(scale.to(real)) - by_zero_point
    return _passing(output.to(x.dtype), x, inside)


def _to_min_max(input: Tensor, recipe: Recipe) -> Tensor:
    x = input.to(compute_dtype(input.dtype))
    span = x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)
    x = torch.where(span.isfinite(), x, x.detach())  # a group that gives NaN gets no gradient
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    scale = (high - low).clamp(min=recipe.floor) / recipe.quant_max
    steps, middle = (x - low) / scale, (recipe.quant_max + 1) // 2
    code = steps.detach().round() + movement(steps)
    return ((code - middle) * scale + (low + scale * middle)).to(input.dtype)


def _to_float8(x: Tensor, recipe: Recipe) -> Tensor:
    real, (largest, smallest, bits) = compute_dtype(x.dtype), _FLOAT8_FORMATS[recipe.codec]
    amax = x.detach().abs().amax(-1, keepdim=True).clamp(min=recipe.floor)
    if not recipe.passes_every_gradient():
        amax = amax.to(real).clamp(max=recipe.ceiling).to(x.dtype)
    scale = (amax / largest).to(real)
    free = x.detach().to(real) / torch.where(scale == 0, 1, scale)
    clamped = free.clamp(-largest, largest)
    # Not a cast, which TorchScript and some devices lack. A logarithm that is rounded across a
    # power of two does no harm: both spacings take the value to that power.
    spacing = (clamped.abs().clamp(min=smallest).log2().floor() - bits).exp2()
    output = ((clamped / spacing).round() * spacing * scale).to(x.dtype)
    return _passing(output, x, None if recipe.passes_every_gradient() else clamped == free)


def find_qparams(input: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of each group, for an integer codec."""
    scale, zero_point = _int_qparams(
        _in_groups(input, recipe), recipe, recipe.dtype_of_scales(input)
    )
    return scale.squeeze(-1), zero_point.squeeze(-1)


def fake_quantize(
    input: Tensor, recipe: Recipe, scale: Tensor | None = None, zero_point: Tensor | None = None
) -> Tensor:
    """A `scale` and a `zero_point` that are given have the shape that `find_qparams` gives them."""
    if input.numel() == 0:
        return input.clone()
    if recipe.codec == recipes.E4M3_THEN_INT:
        input = fake_quantize(input, recipes.float8(recipes.E4M3, None, False, 1e-12, None))
    x = _in_groups(input, recipe)
    if recipe.codec == recipes.MIN_MAX:
        output = _to_min_max(x, recipe)
    elif recipe.codec in _FLOAT8_FORMATS:
        output = _to_float8(x, recipe)
    elif scale is None or zero_point is None:
        output = _to_int(x, *_int_qparams(x, recipe, recipe.dtype_of_scales(x)), recipe, False)
    else:
        output = _to_int(x, scale.unsqueeze(-1), zero_point.unsqueeze(-1), recipe, True)
    return output.reshape(input.shape)
