"""A scheme as the kernels take it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops import schemes
from torch_ops._core import checks

OP = "dynamic_fake_quantize"

# csrc/quant/dynamic/scheme.h has the same numbers.
ASYMMETRIC, SYMMETRIC, MIN_MAX, E4M3, E5M2, E4M3_THEN_INT, GIVEN = range(7)
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

INT4_EPS = 1e-6


class Recipe(NamedTuple):
    """The fields that the native ops take come first, in their order."""

    codec: int
    group_size: int | None
    quant_min: int
    quant_max: int
    scale_dtype: int | None  # an index of SCALE_DTYPES, or None for the input's dtype
    # Bounds of the scale. For MIN_MAX they bound the range, and for fp8 the largest magnitude.
    floor: float | None  # None for the smallest normal number of the input's dtype
    ceiling: float = math.inf
    per_tensor: bool = False

    def dtype_of_scales(self, input: Tensor) -> torch.dtype:
        is_own = self.scale_dtype is None or input.dtype is torch.float64
        return input.dtype if is_own else SCALE_DTYPES[self.scale_dtype or 0]

    def shape_of_scales(self, input: Tensor) -> tuple[int, ...]:
        groups = 1 if self.group_size is None else input.shape[-1] // self.group_size
        return (*input.shape[:-1], groups)

    def needs_whole_rows(self) -> bool:
        return self.group_size is None or self.codec == E4M3_THEN_INT

    def passes_every_gradient(self) -> bool:
        return E4M3 <= self.codec <= E5M2 and self.ceiling == math.inf


SCHEMA = (
    "int codec, int? group_size, int quant_min, int quant_max, int? scale_dtype, float? floor, "
    "float ceiling, bool per_tensor"
)


def number_of(scale_dtype: torch.dtype | None) -> int | None:
    """Not from a dict: in a nested compile region, Dynamo cannot guard on a dtype as a key."""
    return None if scale_dtype is None else SCALE_DTYPES.index(scale_dtype)


def float8(
    codec: int, group_size: int | None, per_tensor: bool, least: float | None, most: float | None
) -> Recipe:
    ceiling = math.inf if most is None else most
    return Recipe(codec, group_size, 0, 1, None, least or 0.0, ceiling, per_tensor)


def min_max(bits: int, group_size: int | None) -> Recipe:
    return Recipe(MIN_MAX, group_size, 0, 2 ** int(bits) - 1, None, INT4_EPS)


def float8_then_int4(group_size: int | None, scale_dtype: torch.dtype | None = None) -> Recipe:
    return Recipe(E4M3_THEN_INT, group_size, -8, 7, number_of(scale_dtype), INT4_EPS)


def of(scheme: schemes.Scheme) -> Recipe:
    if isinstance(scheme, (schemes.AsymmetricInt, schemes.SymmetricInt)):
        codec = SYMMETRIC if isinstance(scheme, schemes.SymmetricInt) else ASYMMETRIC
        half, dtype = 2 ** (int(scheme.bits) - 1), number_of(scheme.scale_dtype)
        size, per_tensor = scheme.group_size, scheme.per_tensor
        return Recipe(codec, size, -half, half - 1, dtype, scheme.eps, math.inf, per_tensor)
    if isinstance(scheme, schemes.Float8):
        codec = E4M3 if scheme.format == "e4m3" else E5M2
        return float8(codec, scheme.group_size, scheme.per_tensor, scheme.min_amax, scheme.max_amax)
    if isinstance(scheme, schemes.MinMaxInt):
        return min_max(scheme.bits, scheme.group_size)
    if isinstance(scheme, schemes.Float8ThenInt4):
        return float8_then_int4(scheme.group_size)
    checks.reject_type(OP, "scheme", "an instance of one of the five in torch_ops.schemes", scheme)


def check_input(input: Tensor, recipe: Recipe) -> None:
    """An eager call leaves this to the native op."""
    checks.check_strided(OP, input=input)
    checks.check_floating(OP, "input", input.dtype)
    if recipe.scale_dtype not in (None, *range(len(SCALE_DTYPES))):
        checks.reject(OP, f"scale_dtype {recipe.scale_dtype} is unknown")
    if recipe.group_size is not None and recipe.group_size < 1:
        checks.reject(OP, f"group_size must be positive, got {recipe.group_size}")
    if recipe.group_size is not None and (input.shape[-1] if input.ndim else 1) % recipe.group_size:
        checks.reject(
            OP,
            f"group_size {recipe.group_size} does not divide the last dimension of input, whose "
            f"shape is {list(input.shape)}",
        )
