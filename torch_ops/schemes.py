"""The ways in which `dynamic_fake_quantize` derives a scale from a range, and rounds to it.

A scheme has one scale for each row (or token): each run of the call's `dim`. With `group_size`
it has one for each run of that many elements in a row, and with `per_tensor` one in all.
Pickles name the schemes by this path.
"""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NoReturn

import torch

from torch_ops._core import checks
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.scheme import Scheme
from torch_ops._ops.quant.dynamic.spec import Spec, number_of

__all__ = [
    "MX",
    "NVFP4",
    "Q4_0",
    "AsymmetricInt",
    "Float8",
    "Float8ThenInt4",
    "MinMaxInt",
    "Scheme",
    "SymmetricInt",
]

# Exponent bits, mantissa bits and the largest value.
_FLOATS = {"e2m1": (2, 1, 6), "e4m3": (4, 3, 448), "e5m2": (5, 2, 57344)}
_SCALE_ROUNDINGS = {
    "floor": rules.POWER_FLOOR,
    "ceil": rules.POWER_CEIL,
    "rceil": rules.POWER_OF_RATIO,
    "even": rules.POWER_EVEN,
}


def _float_spec(format: str, group_size: int | None, rule: int, scaling: int, **rest: Any) -> Spec:
    exponent_bits, mantissa_bits, top = _FLOATS[format]
    return Spec(group_size, exponent_bits, mantissa_bits, -top, top, rule, scaling, **rest)


def _is_size(value: Any) -> bool:
    return checks.is_integer(value) and 0 < value < 2**63


@dataclass(frozen=True)
class _Checked(Scheme):
    """Holds the argument checks that several schemes share."""

    def _reject(self, name: str, expected: str) -> NoReturn:
        raise ValueError(
            f"torch_ops.schemes.{type(self).__name__}: {name} must be {expected}, "
            f"got {getattr(self, name)!r}"
        )

    def _check_bits(self, bits: int) -> None:
        if not (checks.is_integer(bits) and 2 <= bits <= 8):
            self._reject("bits", "an integer from 2 to 8")

    def _check_groups(self, group_size: int | None, per_tensor: bool = False) -> None:
        if group_size is not None and not _is_size(group_size):
            self._reject("group_size", "a positive integer or None")
        if not isinstance(per_tensor, bool):
            self._reject("per_tensor", "True or False")
        if per_tensor and group_size is not None:
            self._reject("group_size", "None with per_tensor=True")

    def _check_choice(self, name: str, *choices: str) -> None:
        if not (isinstance(getattr(self, name), str) and getattr(self, name) in choices):
            quoted = [f'"{choice}"' for choice in choices]
            self._reject(name, f"{', '.join(quoted[:-1])} or {quoted[-1]}")

    def _check_bound(self, name: str) -> None:
        bound = getattr(self, name)
        if bound is not None and not (
            isinstance(bound, numbers.Real) and 0 < float(bound) < math.inf
        ):
            self._reject(name, "a positive, finite number or None")


@dataclass(frozen=True)
class _Int(_Checked):
    bits: int = 8
    _: KW_ONLY
    group_size: int | None = None
    per_tensor: bool = False
    scale_dtype: torch.dtype | None = torch.float32
    eps: float | None = None

    def __post_init__(self) -> None:
        self._check_bits(self.bits)
        self._check_groups(self.group_size, self.per_tensor)
        self._check_bound("eps")
        if self.scale_dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            self._reject("scale_dtype", "torch.float16, torch.bfloat16, torch.float32 or None")

    def _spec_with(self, scale_rule: int) -> Spec:
        half = 2 ** (int(self.bits) - 1)
        return Spec(
            self.group_size, 0, 0, -half, half - 1, scale_rule, rules.RECIPROCAL,
            number_of(self.scale_dtype), self.eps, per_tensor=self.per_tensor
        )  # fmt: skip


@dataclass(frozen=True)
class AsymmetricInt(_Int):
    """Integers with a zero point, over a range that is widened to hold 0.

    Args:
        bits: From 2 to 8.
        group_size: It must divide the size of `dim`.
        per_tensor: One scale for the whole input.
        scale_dtype: What the scale and its reciprocal are rounded to. None is the input's dtype.
        eps: The smallest scale. None is the smallest normal number of the input's dtype.
            The reciprocal of a float16 scale overflows below about 2e-5.
    """

    def _spec(self) -> Spec:
        return self._spec_with(rules.ASYMMETRIC)


@dataclass(frozen=True)
class SymmetricInt(_Int):
    """Signed integers around 0.

    Args:
        bits: From 2 to 8.
        group_size: It must divide the size of `dim`.
        per_tensor: One scale for the whole input.
        scale_dtype: What the scale and its reciprocal are rounded to. None is the input's dtype.
        eps: The smallest scale, as in `AsymmetricInt`.
        narrow_range: Leaves the lowest code out, so that the largest magnitude is a level: 7 for 4
            bits. Elements are divided by the scale, and the gradient passes unchanged.
    """

    _: KW_ONLY
    narrow_range: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.narrow_range, bool):
            self._reject("narrow_range", "True or False")

    def _spec(self) -> Spec:
        spec = self._spec_with(rules.SYMMETRIC)
        if self.narrow_range:
            return spec._replace(quant_min=-spec.quant_max, scaling=rules.DIVIDE)
        return spec


@dataclass(frozen=True)
class MinMaxInt(_Checked):
    """Even steps from a group's lowest value to its highest, which get a gradient for it.

    Args:
        bits: From 2 to 8.
        group_size: It must divide the size of `dim`. None is a whole row.
    """

    bits: int = 4
    _: KW_ONLY
    group_size: int | None = 128

    def __post_init__(self) -> None:
        self._check_bits(self.bits)
        self._check_groups(self.group_size)

    def _spec(self) -> Spec:
        top = 2 ** int(self.bits) - 1
        rule, wide = rules.MIN_MAX, number_of(torch.float32)
        return Spec(self.group_size, 0, 0, 0, top, rule, rules.DIVIDE, wide, min_range=1e-6)


@dataclass(frozen=True)
class Float8(_Checked):
    """An 8-bit float, scaled so that its largest value stands for the largest magnitude.

    Args:
        format: "e4m3" or "e5m2".
        group_size: It must divide the size of `dim`.
        per_tensor: One scale for the whole input.
        min_amax: A lower bound for the largest magnitude.
        max_amax: An upper bound for it. Values beyond it are clipped, and get no gradient.
        block: The rows and the columns of tiles that share a scale. The edges may be ragged.
    """

    format: Literal["e4m3", "e5m2"] = "e4m3"
    _: KW_ONLY
    group_size: int | None = None
    per_tensor: bool = False
    min_amax: float | None = None
    max_amax: float | None = None
    block: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self._check_choice("format", "e4m3", "e5m2")
        self._check_groups(self.group_size, self.per_tensor)
        self._check_bound("min_amax")
        self._check_bound("max_amax")
        if (self.min_amax or 0) > (self.max_amax or math.inf):
            self._reject("min_amax", f"at most max_amax ({self.max_amax})")
        if self.block is None:
            return
        if not (
            isinstance(self.block, tuple | list)
            and len(self.block) == 2
            and all(map(_is_size, self.block))
        ):
            self._reject("block", "two positive integers or None")
        if self.group_size is not None or self.per_tensor:
            self._reject("block", "None with a group_size or per_tensor=True")
        object.__setattr__(self, "block", tuple(map(int, self.block)))  # a list has no hash

    def _spec(self) -> Spec:
        rows, columns = (None, self.group_size) if self.block is None else self.block
        return _float_spec(
            self.format, columns, rules.ABS_MAX, rules.DIVIDE, min_range=self.min_amax or 0.0,
            max_range=self.max_amax or math.inf, tile_rows=rows, per_tensor=self.per_tensor
        )  # fmt: skip


@dataclass(frozen=True)
class Float8ThenInt4(_Checked):
    """Each row to e4m3, and then each group to a signed int4: weights beside fp8 activations.

    Args:
        group_size: It must divide the size of `dim`. None is a whole row.
    """

    _: KW_ONLY
    group_size: int | None = 128

    def __post_init__(self) -> None:
        self._check_groups(self.group_size)

    def _spec(self) -> Spec:
        rule, scaling = rules.ABS_MAX, rules.RECIPROCAL
        return Spec(self.group_size, 0, 0, -8, 7, rule, scaling, min_scale=1e-6, after_float8=True)


@dataclass(frozen=True)
class MX(_Checked):
    """OCP's microscaling formats: blocks of 32 small floats, each under a power of two.

    Args:
        format: "e2m1" for MXFP4; "e4m3" or "e5m2" for MXFP8.
        scale_rounding: "floor", "ceil", "rceil" or "even", as in torchao's `ScaleCalculationMode`.
    """

    format: Literal["e2m1", "e4m3", "e5m2"] = "e2m1"
    _: KW_ONLY
    scale_rounding: Literal["floor", "ceil", "rceil", "even"] = "even"

    def __post_init__(self) -> None:
        self._check_choice("format", *_FLOATS)
        self._check_choice("scale_rounding", *_SCALE_ROUNDINGS)

    def _spec(self) -> Spec:
        return _float_spec(self.format, 32, _SCALE_ROUNDINGS[self.scale_rounding], rules.RECIPROCAL)


@dataclass(frozen=True)
class NVFP4(_Checked):
    """Blocks of 16 e2m1 floats, each under an e4m3 scale, and all under one float32 scale.

    Args:
        convention: Whose roundings to follow: "compressed-tensors", with float32 statistics, or
            "torchao".
    """

    _: KW_ONLY
    convention: Literal["compressed-tensors", "torchao"] = "compressed-tensors"

    def __post_init__(self) -> None:
        self._check_choice("convention", "compressed-tensors", "torchao")

    def _spec(self) -> Spec:
        if self.convention == "torchao":
            return _float_spec("e2m1", 16, rules.GLOBAL_FACTOR, rules.RECIPROCAL, per_tensor=True)
        return _float_spec("e2m1", 16, rules.GLOBAL_DIVISOR, rules.DIVIDE, per_tensor=True)


@dataclass(frozen=True)
class Q4_0(Scheme):
    """GGUF's blocks of 32 integers of 4 bits, each under a float16 scale."""

    def _spec(self) -> Spec:
        return Spec(32, 0, 0, -8, 7, rules.SIGNED_MAX, rules.HALF_UP, number_of(torch.float16))
