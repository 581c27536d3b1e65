"""What a fake-quantization call rounds to, in the order in which the native ops take it."""

from typing import NamedTuple

from torch import Tensor

# How a value becomes a code. csrc/quant/static/qparams.h has the formulas, under the same numbers.
TORCH, ONNX, MEGENGINE, FRACTIONAL = range(4)
CONVENTIONS = {"torch": TORCH, "onnx": ONNX, "megengine": MEGENGINE}

# How an observed range becomes qparams, as in csrc/quant/static/observer.h.
AFFINE, SYMMETRIC, FLOAT_QPARAMS, FUSED_AFFINE, FUSED_SYMMETRIC = range(5)


class QParams(NamedTuple):
    """With `axis`, the tensors have a value for each index of it. Without, they broadcast."""

    scale: Tensor | None
    zero_point: Tensor | None
    # Each stands in for a tensor that is None.
    scale_number: float
    zero_point_number: float
    axis: int | None
    quant_min: int
    quant_max: int
    group_size: int | None = None
    rounding: int = TORCH
    enabled: Tensor | None = None  # a flag on the device; off, values and gradients pass unchanged


class Observation(NamedTuple):
    """One step of a min/max observer. The flags stay on the device: nothing waits for them."""

    observing: Tensor  # whether the statistics move
    deriving: Tensor  # whether the scale and the zero point are set from them
    eps: Tensor
    # These four are updated in place.
    min_val: Tensor
    max_val: Tensor
    scale: Tensor
    zero_point: Tensor
    axis: int | None
    averaging_constant: float | None  # None keeps the extremes
    rule: int
    quant_min: int
    quant_max: int
    symmetric_zero_point: int

    @property
    def state(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.min_val, self.max_val, self.scale, self.zero_point
