"""The schemes of `dynamic_fake_quantize` and `quantize`.

A scheme says which elements share a scale, how the scale is derived from them, and which values
they are rounded to. By default each row (or token) has a scale, where a row runs along the `dim` of
the call. With `group_size`, each group of that many neighbours in a row has one. With `per_tensor`,
the whole tensor has one.

In the formulas, `x` is an element, and `min`, `max` and `amax` are the lowest value, the highest
value and the largest magnitude of its group. `round` rounds ties to even. docs/numerics.md says in
which precision each step is computed.

With `search=True`, the formula's scale is only the first candidate. Each group gets the candidate
with the least squared error, which the `importance` of the call can weight by position.
"""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NoReturn

import torch

from torch_ops._core import checks
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.scheme import Scheme, Storage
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

# For each float format: its exponent bits, its mantissa bits and its largest value.
_FLOATS = {"e2m1": (2, 1, 6), "e4m3": (4, 3, 448), "e5m2": (5, 2, 57344)}
_SCALE_ROUNDINGS = {
    "floor": rules.POWER_FLOOR,
    "ceil": rules.POWER_CEIL,
    "rceil": rules.POWER_OF_RATIO,
    "even": rules.POWER_EVEN,
}


def _float_spec(
    format: str,
    group_size: int | None,
    rule: int,
    scaling: int,
    per_tensor: bool = False,
    min_range: float = 0.0,
    max_range: float = math.inf,
    tile_rows: int | None = None,
    search: bool = False,
) -> Spec:
    exponent_bits, mantissa_bits, top = _FLOATS[format]
    return Spec(
        group_size, exponent_bits, mantissa_bits, -top, top, rule, scaling,
        min_range=min_range, max_range=max_range, tile_rows=tile_rows, search=search,
        per_tensor=per_tensor
    )  # fmt: skip


def _is_size(value: int) -> bool:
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

    def _check_flag(self, name: str) -> None:
        if not isinstance(getattr(self, name), bool):
            self._reject(name, "True or False")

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
    """Holds the fields that `AsymmetricInt` and `SymmetricInt` share."""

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

    def _storage(self) -> Storage | None:
        if self.per_tensor or self.scale_dtype is torch.float16:
            return None
        spec = self._spec()
        is_per_token = self.bits == 8 and self.group_size is None
        is_plain = is_per_token and not (spec.has_zero_points() or spec.search)
        return Storage(f"int{int(self.bits)}", "float", is_plain)


@dataclass(frozen=True)
class AsymmetricInt(_Int):
    """Signed integers with a zero point. The group's range is first widened to include 0.

        qmin, qmax = -2 ** (bits - 1), 2 ** (bits - 1) - 1
        scale = (max - min) / (qmax - qmin)
        zero_point = qmin - round(min / scale)
        output = (clamp(round(x / scale) + zero_point, qmin, qmax) - zero_point) * scale

    The gradient passes straight through where the code was not clamped, and is zero elsewhere.

    Args:
        bits: The number of bits of a code, from 2 to 8.
        group_size: The number of neighbours that share a scale. It must divide the size of `dim`.
            None means a whole row.
        per_tensor: Whether the whole input shares one scale.
        scale_dtype: The dtype that the scale and its reciprocal are rounded to. None means the
            input's dtype.
        eps: The smallest scale. None means the smallest normal number of the input's dtype. Note
            that the reciprocal of a float16 scale overflows below about 2e-5.

    Example:
        >>> x = torch.tensor([-1.0, 0.2, 0.8, 2.0])
        >>> torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.AsymmetricInt(2))
        tensor([-1.,  0.,  1.,  2.])
    """

    def _spec(self) -> Spec:
        return self._spec_with(rules.ASYMMETRIC)


@dataclass(frozen=True)
class SymmetricInt(_Int):
    """Signed integers without a zero point.

        qmin, qmax = -2 ** (bits - 1), 2 ** (bits - 1) - 1
        scale = amax / ((qmax - qmin) / 2)
        output = clamp(round(x / scale), qmin, qmax) * scale

    The gradient passes straight through where the code was not clamped, and is zero elsewhere.

    Args:
        bits: The number of bits of a code, from 2 to 8.
        group_size: The number of neighbours that share a scale. It must divide the size of `dim`.
            None means a whole row.
        per_tensor: Whether the whole input shares one scale.
        scale_dtype: The dtype that the scale and its reciprocal are rounded to. None means the
            input's dtype.
        eps: The smallest scale, as in `AsymmetricInt`.
        narrow_range: Whether to leave out the lowest code, so that `qmin = -qmax` and the largest
            magnitude maps exactly to a code (7 for 4 bits). Elements are then divided by the scale
            instead of multiplied by its reciprocal, and the gradient passes everywhere.
        convention: The library whose roundings are reproduced. "torchao" multiplies by the scale's
            reciprocal. "compressed-tensors" divides by the scale, and the gradient then passes
            everywhere. With `narrow_range` the two are the same. "vllm" needs `narrow_range`, and
            derives the scale in float32, where the others round it to the input's dtype.
        search: Whether to search for each group's scale. Elements are then divided by the scale,
            and the gradient passes everywhere. Without `narrow_range` a scale may be negative, so
            that the largest magnitude can take the lowest code.

    Example:
        >>> x = torch.tensor([-7.5, 0.4, 2.6, 7.5])
        >>> torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.SymmetricInt(4))
        tensor([-8.,  0.,  3.,  7.])
    """

    _: KW_ONLY
    narrow_range: bool = False
    convention: Literal["torchao", "compressed-tensors", "vllm"] = "torchao"
    search: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flag("narrow_range")
        self._check_flag("search")
        self._check_choice("convention", "torchao", "compressed-tensors", "vllm")
        if self.convention == "vllm" and not self.narrow_range:
            self._reject("narrow_range", 'True with convention="vllm"')
        if self.search and self.per_tensor:
            self._reject("search", "False with per_tensor=True")

    def _spec(self) -> Spec:
        spec = self._spec_with(rules.WIDE_ABS_MAX if self.convention == "vllm" else rules.SYMMETRIC)
        if self.convention == "torchao" and not (self.narrow_range or self.search):
            return spec
        lowest = -spec.quant_max if self.narrow_range else spec.quant_min
        return spec._replace(quant_min=lowest, scaling=rules.DIVIDE, search=self.search)


@dataclass(frozen=True)
class MinMaxInt(_Checked):
    """Unsigned integers that span a group from its lowest value to its highest in even steps.

        scale = maximum(max - min, 1e-6) / (2 ** bits - 1)
        output = round((x - min) / scale) * scale + min

    The gradient passes straight through the rounding, and also flows through `min` and `max`.

    Args:
        bits: The number of bits of a code, from 2 to 8.
        group_size: The number of neighbours that share a scale. It must divide the size of `dim`.
            None means a whole row.

    Example:
        >>> x = torch.tensor([10.0, 10.8, 12.3, 13.0])
        >>> torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.MinMaxInt(2, group_size=4))
        tensor([10., 11., 12., 13.])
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
    """8-bit floats, scaled so that the largest magnitude maps to the format's largest value.

        scale = clamp(amax, min_amax, max_amax) / (448 if format == "e4m3" else 57344)
        output = round_to_format(x / scale) * scale

    The gradient passes straight through, except where `max_amax` clips an element.

    Args:
        format: "e4m3" or "e5m2".
        group_size: The number of neighbours that share a scale. It must divide the size of `dim`.
            None means a whole row.
        per_tensor: Whether the whole input shares one scale.
        min_amax: A lower bound for the largest magnitude.
        max_amax: An upper bound for the largest magnitude. Elements beyond it are clipped.
        block: The numbers of rows and columns of tiles that share a scale, such as (128, 128).
            Tiles cover the last two dimensions, and those at the edges may be smaller.
        convention: The library whose roundings are reproduced. "torchao" rounds the scale to the
            input's dtype. "vllm" derives it in float32, and `min_amax` is then 1/512 by default.
            "deepgemm" also rounds it up to a power of two, and `min_amax` is by default 1e-4 for
            tiles and 1e-10 otherwise.

    Example:
        >>> x = torch.tensor([1.1, 101.0, 448.0])
        >>> torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.Float8("e4m3"))
        tensor([  1.1250, 104.0000, 448.0000])
    """

    format: Literal["e4m3", "e5m2"] = "e4m3"
    _: KW_ONLY
    group_size: int | None = None
    per_tensor: bool = False
    min_amax: float | None = None
    max_amax: float | None = None
    block: tuple[int, int] | None = None
    convention: Literal["torchao", "vllm", "deepgemm"] = "torchao"

    def __post_init__(self) -> None:
        self._check_choice("format", "e4m3", "e5m2")
        self._check_choice("convention", "torchao", "vllm", "deepgemm")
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
        object.__setattr__(self, "block", tuple(map(int, self.block)))  # A list is not hashable.

    def _spec(self) -> Spec:
        rows, columns = (None, self.group_size) if self.block is None else self.block
        rule, least = {
            "torchao": (rules.ABS_MAX, 0.0),
            "vllm": (rules.WIDE_ABS_MAX, 1 / 512),
            "deepgemm": (rules.WIDE_POWER, 1e-10 if rows is None else 1e-4),
        }[self.convention]
        most = self.max_amax or math.inf
        spec = _float_spec(
            self.format, columns, rule, rules.DIVIDE, min_range=self.min_amax or min(least, most),
            max_range=most, tile_rows=rows, per_tensor=self.per_tensor
        )  # fmt: skip
        is_wide = rule in rules.WIDE_RULES
        return spec._replace(scale_dtype=number_of(torch.float32)) if is_wide else spec

    def _weight_spec(self) -> Spec:
        return self._spec()._replace(scale_dtype=number_of(torch.bfloat16))

    def _storage(self) -> Storage | None:
        is_plain = self == Float8(group_size=self.group_size, convention=self.convention)
        return None if self.per_tensor else Storage(self.format, "float", is_plain)


@dataclass(frozen=True)
class Float8ThenInt4(_Checked):
    """Rounds each row to e4m3 and then each group to int4, for weights used with fp8 activations.

    The first stage is `Float8("e4m3")`. The second is applied to its result:

        scale = maximum(amax / 8, 1e-6)
        output = clamp(round(x / scale), -8, 7) * scale

    The gradient passes straight through where the int4 code was not clamped, and is zero elsewhere.

    Args:
        group_size: The number of neighbours that share an int4 scale. It must divide the size of
            `dim`. None means a whole row.

    Example:
        >>> x = torch.tensor([-448.0, 50.0, 120.0, 448.0])
        >>> torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.Float8ThenInt4(group_size=4))
        tensor([-448.,   56.,  112.,  392.])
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
    """The OCP microscaling formats: blocks of 32 small floats that share a power-of-two scale.

        scale = 2 ** (floor(log2(amax)) - floor(log2(largest_value_of_format)))
        output = round_to_format(x / scale) * scale

    That is the scale for `scale_rounding="floor"`. The size of `dim` must be a multiple of 32. The
    gradient passes straight through everywhere.

    Args:
        format: "e2m1" for MXFP4, or "e4m3" or "e5m2" for MXFP8.
        scale_rounding: How the scale becomes a power of two, as in torchao's
            `ScaleCalculationMode`. "floor" rounds `log2(amax)` down, and "ceil" rounds it up.
            "even" rounds `amax` to the format's mantissa and then does as "floor" does. "rceil"
            rounds `amax / largest_value_of_format` up to a power of two.
        search: Whether a neighbouring power of two replaces that scale if it leaves less error.

    Example:
        >>> x = torch.linspace(0, 12, 32)
        >>> torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.MX("e2m1")).unique()
        tensor([ 0.,  1.,  2.,  3.,  4.,  6.,  8., 12.])
    """

    format: Literal["e2m1", "e4m3", "e5m2"] = "e2m1"
    _: KW_ONLY
    scale_rounding: Literal["floor", "ceil", "rceil", "even"] = "even"
    search: bool = False

    def __post_init__(self) -> None:
        self._check_choice("format", *_FLOATS)
        self._check_choice("scale_rounding", *_SCALE_ROUNDINGS)
        self._check_flag("search")

    def _spec(self) -> Spec:
        rule = _SCALE_ROUNDINGS[self.scale_rounding]
        return _float_spec(self.format, 32, rule, rules.RECIPROCAL, search=self.search)

    def _storage(self) -> Storage:
        served = ("rceil", "even") if self.format == "e2m1" else ("rceil",)
        return Storage(self.format, "e8m0", self.scale_rounding in served and not self.search)


@dataclass(frozen=True)
class NVFP4(_Checked):
    """NVIDIA's 4-bit floats: e2m1 in blocks of 16, with a scale for each block and for the tensor.

        global_scale = 448 * 6 / amax_of_tensor
        scale = round_to_e4m3(global_scale * amax / 6) / global_scale
        output = round_to_e2m1(x / scale) * scale

    The size of `dim` must be a multiple of 16. The gradient passes straight through everywhere.

    Args:
        convention: The library whose roundings are reproduced. "compressed-tensors" is the formula
            above, with float32 statistics. "torchao" stores the reciprocal of that global scale,
            and multiplies by reciprocals where the formula divides.
        search: Whether to search for each block's scale, which may then be up to twice the usual
            one. No block scale exceeds 448, so a larger `amax` for the tensor leaves the blocks
            near its largest magnitude more choice.

    Example:
        >>> x = torch.linspace(0, 6, 16)
        >>> torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.NVFP4()).unique()
        tensor([0.0000, 0.5000, 1.0000, 1.5000, 2.0000, 3.0000, 4.0000, 6.0000])
    """

    _: KW_ONLY
    convention: Literal["compressed-tensors", "torchao"] = "compressed-tensors"
    search: bool = False

    def __post_init__(self) -> None:
        self._check_choice("convention", "compressed-tensors", "torchao")
        self._check_flag("search")

    def _spec(self) -> Spec:
        rule, scaling = rules.GLOBAL_DIVISOR, rules.DIVIDE
        if self.convention == "torchao":
            rule, scaling = rules.GLOBAL_FACTOR, rules.RECIPROCAL
        return _float_spec("e2m1", 16, rule, scaling, per_tensor=True, search=self.search)

    def _amax_headroom(self, wanted: int) -> int:
        # Torchao's own conversion goes by the exact magnitude.
        return 0 if self.convention == "torchao" else wanted

    def _storage(self) -> Storage | None:
        return None if self.convention == "torchao" else Storage("e2m1", "e4m3", not self.search)


@dataclass(frozen=True)
class Q4_0(Scheme):
    """GGUF's Q4_0 format: blocks of 32 integers of 4 bits that share a float16 scale.

        scale = element_of_largest_magnitude / -8
        output = clamp(floor(x / scale + 0.5), -8, 7) * round_to_float16(scale)

    The size of `dim` must be a multiple of 32. The gradient passes straight through everywhere.

    Example:
        >>> x = torch.linspace(-8, 0, 32)
        >>> torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.Q4_0()).unique()
        tensor([-8., -7., -6., -5., -4., -3., -2., -1.,  0.])
    """

    def _spec(self) -> Spec:
        return Spec(32, 0, 0, -8, 7, rules.SIGNED_MAX, rules.HALF_UP, number_of(torch.float16))
