"""The fake quantizers of torch.ao. Torchao's pt2e flow has copies of them."""

from typing import Any

import torch
from torch import Tensor

from torch_ops import _compat, _routing
from torch_ops._checks import FLOATING_DTYPES
from torch_ops.integrations.takeover import Takeover, qualified
from torch_ops.quant import checks, dispatch, observers, observing
from torch_ops.quant.options import Grids


def is_floating(x: Tensor) -> bool:
    """False for a torch.fx proxy too. What this refuses goes to the stock `forward`."""
    return isinstance(x, Tensor) and x.dtype in FLOATING_DTYPES


class FakeQuantize(Takeover):
    @classmethod
    def objection(cls, module: Any) -> str | None:
        """With an observer that the kernels do not know, the module's own method is called."""
        stock_name = qualified(type(module).forward).replace(".forward", ".calculate_qparams")
        is_stock = qualified(type(module).calculate_qparams) == stock_name
        if observers.is_known(module.activation_post_process) and not is_stock:
            return "its calculate_qparams is not one that torch_ops knows"
        return None

    def run(self, module: Any, x: Tensor) -> Tensor:
        if not is_floating(x) or _compat.is_jit_tracing():
            return self.stock(x)
        return observing.forward(module, x)


class FusedFakeQuantize(Takeover):
    def run(self, module: Any, x: Tensor) -> Tensor:
        if not is_floating(x) or _routing.is_exporting():
            return self.stock(x)
        return observing.fused_forward(module, x)


class LearnableFakeQuantize(Takeover):
    """The stock `forward` calibrates, and ours takes over once the parameters are learned."""

    def calibrates(self, module: Any) -> bool:
        return bool(module.static_enabled)

    def keep_positive(self, module: Any) -> None:
        module.scale.data.clamp_(min=module.eps)

    def run(self, module: Any, x: Tensor) -> Tensor:
        if not is_floating(x) or _routing.is_exporting() or self.calibrates(module):
            return self.stock(x)
        if x.numel() == 0 or not module.fake_quant_enabled:
            return self.stock(x)
        self.keep_positive(module)
        scale, zero_point = module.scale, module.zero_point
        if module.qscheme in observers.SYMMETRIC_SCHEMES:
            zero_point.data.zero_()
        bounds = module.quant_min, module.quant_max
        whole = zero_point.detach().round().clamp(*bounds) + (zero_point - zero_point.detach())
        axis = None
        if module.qscheme in (torch.per_channel_symmetric, torch.per_channel_affine):
            axis = checks.resolve_axis(x, module.ch_axis, "ch_axis")
        rounding = checks.torch_rounding(whole, axis)
        factor = (x.numel() * module.quant_max) ** -0.5 if module.use_grad_scaling else 1.0
        grids = Grids(scale, whole, 0.0, 0.0, axis, *bounds, None, rounding)
        return dispatch.fake_quantize(x, grids, factor)


OBSERVING: dict[str, type[Takeover]] = {
    "fake_quantize.FakeQuantize.forward": FakeQuantize,
    "fake_quantize.FusedMovingAvgObsFakeQuantize.forward": FusedFakeQuantize,
}
_KNOWN = {
    **OBSERVING,
    "_learnable_fake_quantize._LearnableFakeQuantize.forward": LearnableFakeQuantize,
}


def find(kind: type[torch.nn.Module]) -> type[Takeover] | None:
    return _KNOWN.get(qualified(kind.forward).removeprefix("torch.ao.quantization."))
