"""The ways in which `dynamic_fake_quantize` derives a scale from a range, and rounds to it.

A scheme has one scale for each row (or token): each run of the last dimension. With `group_size`
it has one for each run of that many elements in a row, and with `per_tensor` one in all.
Pickles name the schemes by this path.
"""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NoReturn

import torch

from torch_ops._core import checks
from torch_ops.dynamic import reference as rules
from torch_ops.dynamic.spec import OP, Spec, number_of

__all__ = ["AsymmetricInt", "Float8", "Float8ThenInt4", "MinMaxInt", "Scheme", "SymmetricInt"]


def _reject_scheme(scheme: object) -> NoReturn:
    checks.reject_type(OP, "scheme", "an instance of a subclass in torch_ops.schemes", scheme)


def _spec_of(scheme: object) -> Spec:
    return scheme._spec() if isinstance(scheme, Scheme) else _reject_scheme(scheme)


@dataclass(frozen=True)
class Scheme:
    """The base class of the schemes, for annotations and `isinstance`."""

    def _spec(self) -> Spec:
        """What the kernels and the reference are handed."""
        _reject_scheme(self)

    def _reject(self, name: str, expected: str) -> NoReturn:
        raise ValueError(
            f"torch_ops.schemes.{type(self).__name__}: {name} must be {expected}, "
            f"got {getattr(self, name)!r}"
        )

    def _check_bits(self, bits: int) -> None:
        if not (checks.is_integer(bits) and 2 <= bits <= 8):
            self._reject("bits", "an integer from 2 to 8")

    def _check_groups(self, group_size: int | None, per_tensor: bool = False) -> None:
        if group_size is not None and not (
            checks.is_integer(group_size) and 0 < group_size < 2**63
        ):
            self._reject("group_size", "a positive integer or None")
        if not isinstance(per_tensor, bool):
            self._reject("per_tensor", "True or False")
        if per_tensor and group_size is not None:
            self._reject("group_size", "None with per_tensor=True")

    def _check_bound(self, name: str) -> None:
        bound = getattr(self, name)
        if bound is not None and not (
            isinstance(bound, numbers.Real) and 0 < float(bound) < math.inf
        ):
            self._reject(name, "a positive, finite number or None")


@dataclass(frozen=True)
class _Int(Scheme):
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
        group_size: It must divide the input's last dimension.
        per_tensor: One scale for the whole input.
        scale_dtype: What the scale and its reciprocal are rounded to. None is the input's dtype.
        eps: The smallest scale. None is the smallest normal number of the input's dtype.
            The reciprocal of a float16 scale overflows below about 2e-5.
    """

    def _spec(self) -> Spec:
        return self._spec_with(rules.ASYMMETRIC)


@dataclass(frozen=True)
class SymmetricInt(_Int):
    """Signed integers around 0. The arguments are those of `AsymmetricInt`."""

    def _spec(self) -> Spec:
        return self._spec_with(rules.SYMMETRIC)


@dataclass(frozen=True)
class MinMaxInt(Scheme):
    """Even steps from a group's lowest value to its highest, which get a gradient for it.

    Args:
        bits: From 2 to 8.
        group_size: It must divide the input's last dimension. None is a whole row.
    """

    bits: int = 4
    _: KW_ONLY
    group_size: int | None = 128

    def __post_init__(self) -> None:
        self._check_bits(self.bits)
        self._check_groups(self.group_size)

    def _spec(self) -> Spec:
        top = 2 ** int(self.bits) - 1
        return Spec(self.group_size, 0, 0, 0, top, rules.MIN_MAX, rules.DIVIDE, min_range=1e-6)


@dataclass(frozen=True)
class Float8(Scheme):
    """An 8-bit float, scaled so that its largest value stands for the largest magnitude.

    Args:
        format: "e4m3" or "e5m2".
        group_size: It must divide the input's last dimension.
        per_tensor: One scale for the whole input.
        min_amax: A lower bound for the largest magnitude.
        max_amax: An upper bound for it. Values beyond it are clipped, and get no gradient.
    """

    format: Literal["e4m3", "e5m2"] = "e4m3"
    _: KW_ONLY
    group_size: int | None = None
    per_tensor: bool = False
    min_amax: float | None = None
    max_amax: float | None = None

    def __post_init__(self) -> None:
        if self.format not in ("e4m3", "e5m2"):
            self._reject("format", '"e4m3" or "e5m2"')
        self._check_groups(self.group_size, self.per_tensor)
        self._check_bound("min_amax")
        self._check_bound("max_amax")
        if (self.min_amax or 0) > (self.max_amax or math.inf):
            self._reject("min_amax", f"at most max_amax ({self.max_amax})")

    def _spec(self) -> Spec:
        exponent_bits, top = (4, 448) if self.format == "e4m3" else (5, 57344)
        return Spec(
            self.group_size, exponent_bits, 7 - exponent_bits, -top, top, rules.ABS_MAX,
            rules.DIVIDE, min_range=self.min_amax or 0.0, max_range=self.max_amax or math.inf,
            per_tensor=self.per_tensor
        )  # fmt: skip


@dataclass(frozen=True)
class Float8ThenInt4(Scheme):
    """Each row to e4m3, and then each group to a signed int4: weights beside fp8 activations.

    Args:
        group_size: It must divide the input's last dimension. None is a whole row.
    """

    _: KW_ONLY
    group_size: int | None = 128

    def __post_init__(self) -> None:
        self._check_groups(self.group_size)

    def _spec(self) -> Spec:
        rule, scaling = rules.ABS_MAX, rules.RECIPROCAL
        return Spec(self.group_size, 0, 0, -8, 7, rule, scaling, min_scale=1e-6, after_float8=True)
