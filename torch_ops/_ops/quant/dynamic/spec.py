"""The form in which the kernels and the reference take a scheme."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

OP = "dynamic_fake_quantize"
# The native ops take a scale's dtype as its index here.
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# A scale rule says how a group's scale is derived from its values. `ScaleRule` in
# csrc/quant/dynamic/scheme.h has the same numbers, and explains each rule.
ASYMMETRIC, SYMMETRIC, ABS_MAX, MIN_MAX, GIVEN, SIGNED_MAX = range(6)
POWER_FLOOR, POWER_CEIL, POWER_EVEN, POWER_OF_RATIO = POWER_RULES = (6, 7, 8, 9)
GLOBAL_DIVISOR, GLOBAL_FACTOR = GLOBAL_RULES = (10, 11)
WIDE_ABS_MAX, WIDE_POWER = WIDE_RULES = (12, 13)
# A scaling says how an element is divided by its scale and rounded. RECIPROCAL multiplies by
# 1 / scale and DIVIDE divides, both with ties to even. HALF_UP multiplies, and rounds ties up.
RECIPROCAL, DIVIDE, HALF_UP = range(3)


class Spec(NamedTuple):
    """A scheme as plain numbers.

    The native ops take every field but the last, in this order. `Scheme` in
    csrc/quant/dynamic/scheme.h is the C++ counterpart.
    """

    group_size: int | None  # None for a whole row
    # The format of an element. Both numbers of bits are 0 for integers.
    exponent_bits: int
    mantissa_bits: int
    quant_min: int
    quant_max: int
    scale_rule: int
    scaling: int
    scale_dtype: int | None = None  # an index into SCALE_DTYPES, or None for the input's dtype
    min_scale: float | None = 0.0  # None for the smallest normal number of the input's dtype
    # The range, or the largest magnitude, is clamped to these before the scale is derived from it.
    min_range: float = 0.0
    max_range: float = math.inf
    after_float8: bool = False  # whether each row is rounded to e4m3 first
    # If set, a group is a tile of this many rows by `group_size` columns. Edge tiles are cropped.
    tile_rows: int | None = None
    search: bool = False  # whether the rule's scale is only the first candidate of a search
    # Whether there is a scale for the whole tensor: the only scale, or NVFP4's global scale.
    per_tensor: bool = False

    def dtype_of_scales(self, input: Tensor) -> torch.dtype:
        is_own = self.scale_dtype is None or input.dtype is torch.float64
        return input.dtype if is_own else SCALE_DTYPES[self.scale_dtype or 0]

    def shape_of_scales(self, input: Tensor) -> tuple[int, ...]:
        """Returns the shape of a tensor that has one element for each group of `input`."""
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
        """Returns whether an element's result depends on its whole row, and not only its group."""
        return self.group_size is None or self.after_float8

    def has_one_scale(self) -> bool:
        """Returns whether the only scale is the tensor's, or one for each element of `amax`."""
        return self.per_tensor and self.scale_rule not in GLOBAL_RULES

    def has_zero_points(self) -> bool:
        return self.scale_rule in (ASYMMETRIC, MIN_MAX)

    def packs_codes(self) -> bool:
        """Returns whether the codes have 4 bits, and so are stored two to a byte."""
        if self.exponent_bits > 0:
            return self.exponent_bits + self.mantissa_bits == 3
        return (
            self.quant_max == 15
            if self.quant_min == 0
            else self.quant_max == 7 and self.quant_min >= -8
        )

    def passes_every_gradient(self) -> bool:
        """Returns whether the backward pass returns the incoming gradient unchanged."""
        if self.exponent_bits > 0:
            return self.max_range == math.inf
        return self.scaling != RECIPROCAL and self.scale_rule != MIN_MAX


def number_of(scale_dtype: torch.dtype | None) -> int | None:
    """Returns the value of `Spec.scale_dtype` for a dtype.

    This searches a tuple, because in a nested compile region Dynamo cannot guard on a dict whose
    keys are dtypes.
    """
    return None if scale_dtype is None else SCALE_DTYPES.index(scale_dtype)
