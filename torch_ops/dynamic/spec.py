"""A scheme as the kernels take it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import checks

OP = "dynamic_fake_quantize"
# The native ops take a scale's dtype as its index here.
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Spec(NamedTuple):
    """The native ops take all but the last field, in order. See csrc/quant/dynamic/scheme.h."""

    group_size: int | None  # None for a whole row
    # The element format. Integers have neither kind of bits.
    exponent_bits: int
    mantissa_bits: int
    quant_min: int
    quant_max: int
    # reference.py lists the values of these two.
    scale_rule: int
    scaling: int
    scale_dtype: int | None = None  # None for the input's dtype
    min_scale: float | None = 0.0  # None for the smallest normal number of the input's dtype
    # Bounds of the range, or of the largest magnitude, that the scale is derived from.
    min_range: float = 0.0
    max_range: float = math.inf
    after_float8: bool = False  # whether each row is rounded to e4m3 first
    per_tensor: bool = False

    def dtype_of_scales(self, input: Tensor) -> torch.dtype:
        is_own = self.scale_dtype is None or input.dtype is torch.float64
        return input.dtype if is_own else SCALE_DTYPES[self.scale_dtype or 0]

    def shape_of_scales(self, input: Tensor) -> tuple[int, ...]:
        groups = 1 if self.group_size is None else input.shape[-1] // self.group_size
        return (*input.shape[:-1], groups)

    def needs_whole_rows(self) -> bool:
        return self.group_size is None or self.after_float8

    def passes_every_gradient(self) -> bool:
        return self.exponent_bits > 0 and self.max_range == math.inf


SCHEMA = (
    "int? group_size, int exponent_bits, int mantissa_bits, int quant_min, int quant_max, "
    "int scale_rule, int scaling, int? scale_dtype, float? min_scale, float min_range, "
    "float max_range, bool after_float8, bool per_tensor"
)


def number_of(scale_dtype: torch.dtype | None) -> int | None:
    """Not from a dict: in a nested compile region, Dynamo cannot guard on a dtype as a key."""
    return None if scale_dtype is None else SCALE_DTYPES.index(scale_dtype)


def check_input(input: Tensor, spec: Spec) -> None:
    checks.check_strided(OP, input=input)
    checks.check_floating(OP, "input", input.dtype)
    if spec.scale_dtype not in (None, *range(len(SCALE_DTYPES))):
        checks.reject(OP, f"scale_dtype {spec.scale_dtype} is unknown")
    if spec.group_size is not None and spec.group_size < 1:
        checks.reject(OP, f"group_size must be positive, got {spec.group_size}")
    if spec.group_size is not None and (input.shape[-1] if input.ndim else 1) % spec.group_size:
        checks.reject(
            OP,
            f"group_size {spec.group_size} does not divide the last dimension of input, whose "
            f"shape is {list(input.shape)}",
        )
