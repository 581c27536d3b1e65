"""The quantizer of a weight that came packed, with scales that our rules would not give it."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_ops._core import routing
from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant import precision
from torch_ops._ops.quant.dynamic import codes, op, reference
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.scales import QParams
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops._ops.quant.static.reference import movement
from torch_ops.qat.quantizers import Fetch, Tensors, WeightQuantizer


@dataclass(eq=False)
class FixedQuantizer(WeightQuantizer):
    """Rounds each element to the nearest value that its given scale allows.

    The gradient passes everywhere, so that an element beyond the last code can still come back.
    """

    # What `encode` returns beside the codes. "global_scale" has one element for each row. These
    # are no buffers, so neither a cast of the model nor DDP's broadcasts touch them.
    given: Tensors = field(default_factory=dict)

    derives_scales: ClassVar[bool] = False

    @property
    def spec(self) -> Spec:
        # With this scaling the spec says that every gradient passes.
        return self.scheme._weight_spec()._replace(scaling=rules.DIVIDE, search=False)

    @property
    def rule(self) -> object:
        return self

    def amax_of(self, weight: Tensor, fetch: Fetch | None = None) -> None:
        return None

    def rounds_rows_alone(self) -> bool:
        return False

    def _given_on(self, device: torch.device) -> Tensors:
        given = {name: tensor.to(device) for name, tensor in self.given.items()}
        if not is_compiling() and device.type != "meta" and not torch.is_inference_mode_enabled():
            self.given = given
        return given

    def _qparams(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scale and the zero point of each group."""
        if routing.is_sharded(weight):
            raise NotImplementedError(
                "torch_ops.qat: a weight that keeps the scales of its checkpoint cannot be split "
                "by tensor or expert parallelism: use FSDP, or bake the model and prepare it again"
            )
        given = self._given_on(weight.device)
        scale = given["scales"].to(compute_dtype(weight.dtype))
        if "global_scale" in given:
            scale = precision.quotient(scale, given["global_scale"])
        if "zero_points" in given:
            return scale, given["zero_points"]
        return scale, torch.zeros_like(scale, dtype=torch.int32)

    def _levels(self, weight: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        spec, scale = self.spec, scale.unsqueeze(-1)
        x = reference.in_groups(precision.rounded(weight.detach()), spec)
        if spec.exponent_bits:
            return reference.levels_of(reference.unclamped_levels(x, QParams(scale), spec), spec)
        return reference.levels_of(reference.unclamped_codes(x, scale, zero_point[..., None]), spec)

    def round(self, weight: Tensor, amax: Tensor | None) -> Tensor:
        spec, (scale, zero_point) = self.spec, self._qparams(weight)
        wide = rules.number_of(torch.float32)
        spec = spec._replace(scale_rule=rules.GIVEN, scale_dtype=wide, per_tensor=False)
        if spec.exponent_bits:
            return op.fake_quantize(weight, spec, scale)
        spec = spec._replace(scaling=rules.RECIPROCAL)
        values = op.fake_quantize(weight.detach(), spec, scale, zero_point)
        return values + movement(weight) if weight.requires_grad else values

    def encode(self, weight: Tensor, amax: Tensor | None) -> Tensors | None:
        spec = self.spec
        levels = reference.out_of_groups(self._levels(weight, *self._qparams(weight)), weight, spec)
        stored = codes.pack(levels, spec) if spec.packs_codes() else levels
        found = stored.to(codes.dtype_of_codes(spec)).contiguous()
        return {"codes": found} | self._given_on(weight.device)
