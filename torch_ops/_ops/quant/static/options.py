"""The arguments of static fake quantization, in the order in which the native ops take them."""

from typing import NamedTuple

from torch import Tensor

# The ways to round a value to a code. csrc/quant/static/qparams.h has the formula for each number.
TORCH, ONNX, MEGENGINE, FRACTIONAL = range(4)
CONVENTIONS = {"torch": TORCH, "onnx": ONNX, "megengine": MEGENGINE}

# The ways to derive a scale and a zero point from an observed range. csrc/quant/static/observer.h
# has the same numbers.
AFFINE, SYMMETRIC, FLOAT_QPARAMS, FUSED_AFFINE, FUSED_SYMMETRIC = range(5)


class QParams(NamedTuple):
    """The grid that a call rounds to.

    With an `axis`, the scale and the zero point have one value for each index of that dimension.
    Without one, they broadcast against the input.
    """

    scale: Tensor | None
    zero_point: Tensor | None
    scale_number: float  # is used if `scale` is None
    zero_point_number: float  # is used if `zero_point` is None
    axis: int | None
    quant_min: int
    quant_max: int
    group_size: int | None = None
    rounding: int = TORCH
    # A flag on the input's device. While it is 0, values and gradients pass through unchanged.
    enabled: Tensor | None = None

    def with_tensors(
        self, scale: Tensor | None, zero_point: Tensor | None, enabled: Tensor | None
    ) -> "QParams":
        """Replaces the three tensors, in less time than `_replace` takes."""
        return QParams(scale, zero_point, *self[2:-1], enabled)


class Observation(NamedTuple):
    """One step of a min/max observer. The kernel reads its two flags, so the host never waits."""

    observing: Tensor  # whether to update the range
    deriving: Tensor  # whether to set the scale and the zero point from the range
    eps: Tensor
    # These four are updated in place.
    min_val: Tensor
    max_val: Tensor
    scale: Tensor
    zero_point: Tensor
    axis: int | None
    averaging_constant: float | None  # None keeps the extremes, and not a moving average
    rule: int
    quant_min: int
    quant_max: int
    symmetric_zero_point: int

    @property
    def state(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.min_val, self.max_val, self.scale, self.zero_point
