"""A scheme as the kernels take it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

OP = "dynamic_fake_quantize"
# The native ops take a scale's dtype as its index here.
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# The scale rules and the scalings, which csrc/quant/dynamic/scheme.h explains under these numbers.
ASYMMETRIC, SYMMETRIC, ABS_MAX, MIN_MAX, GIVEN, SIGNED_MAX = range(6)
POWER_FLOOR, POWER_CEIL, POWER_EVEN, POWER_OF_RATIO = POWER_RULES = (6, 7, 8, 9)
GLOBAL_DIVISOR, GLOBAL_FACTOR = GLOBAL_RULES = (10, 11)
RECIPROCAL, DIVIDE, HALF_UP = range(3)


class Spec(NamedTuple):
    """The native ops take all but the last field, in order. See csrc/quant/dynamic/scheme.h."""

    group_size: int | None  # None for a whole row
    # The element format. Integers have neither kind of bits.
    exponent_bits: int
    mantissa_bits: int
    quant_min: int
    quant_max: int
    scale_rule: int
    scaling: int
    scale_dtype: int | None = None  # None for the input's dtype
    min_scale: float | None = 0.0  # None for the smallest normal number of the input's dtype
    # Bounds of the range, or of the largest magnitude, that the scale is derived from.
    min_range: float = 0.0
    max_range: float = math.inf
    after_float8: bool = False  # whether each row is rounded to e4m3 first
    tile_rows: int | None = None  # with it, a group spans that many rows, and may be cut short
    per_tensor: bool = (
        False  # whether it has a scale for the whole tensor, alone or as a global one
    )

    def dtype_of_scales(self, input: Tensor) -> torch.dtype:
        is_own = self.scale_dtype is None or input.dtype is torch.float64
        return input.dtype if is_own else SCALE_DTYPES[self.scale_dtype or 0]

    def shape_of_scales(self, input: Tensor) -> tuple[int, ...]:
        """With one for each group."""
        if input.ndim == 0:
            return ()
        size, rows, outer = self.group_size, self.tile_rows, input.shape[:-1]
        across = 1 if size is None else (input.shape[-1] + size - 1) // size
        return (
            (*outer, across)
            if rows is None
            else (*outer[:-1], (outer[-1] + rows - 1) // rows, across)
        )

    def needs_whole_rows(self) -> bool:
        return self.group_size is None or self.after_float8

    def has_one_scale(self) -> bool:
        """Or one for each `amax`."""
        return self.per_tensor and self.scale_rule not in GLOBAL_RULES

    def has_zero_points(self) -> bool:
        return self.scale_rule in (ASYMMETRIC, MIN_MAX)

    def packs_codes(self) -> bool:
        """Whether they have 4 bits, and so two share a byte."""
        if self.exponent_bits > 0:
            return self.exponent_bits + self.mantissa_bits == 3
        return (
            self.quant_max == 15
            if self.quant_min == 0
            else self.quant_max == 7 and self.quant_min >= -8
        )

    def passes_every_gradient(self) -> bool:
        if self.exponent_bits > 0:
            return self.max_range == math.inf
        return self.scaling != RECIPROCAL and self.scale_rule != MIN_MAX


SCHEMA = (
    "int? group_size, int exponent_bits, int mantissa_bits, int quant_min, int quant_max, "
    "int scale_rule, int scaling, int? scale_dtype, float? min_scale, float min_range, "
    "float max_range, bool after_float8, int? tile_rows, bool per_tensor"
)


def number_of(scale_dtype: torch.dtype | None) -> int | None:
    """Not from a dict: in a nested compile region, Dynamo cannot guard on a dtype as a key."""
    return None if scale_dtype is None else SCALE_DTYPES.index(scale_dtype)
