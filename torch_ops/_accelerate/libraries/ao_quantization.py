"""The fake quantizers of torch.ao. Torchao's pt2e flow has copies of them."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate import verify as trial
from torch_ops._accelerate.formula import Formula, Objection, qualified
from torch_ops._accelerate.sample import Specimen
from torch_ops._core import compat, routing
from torch_ops._core.checks import FLOATING_DTYPES
from torch_ops._ops.quant.static import checks, op
from torch_ops._ops.quant.static.options import QParams
from torch_ops._ops.quant.static.reference import movement
from torch_ops._torch_ao import observers, observing, recomputation


def is_floating(x: Tensor) -> bool:
    """False for a torch.fx proxy too. What this refuses goes to the stock `forward`."""
    return isinstance(x, Tensor) and x.dtype in FLOATING_DTYPES


_CHANNELS = 5


def _batch(module: Any, size: float, dtype: torch.dtype) -> Tensor:
    """It has `_CHANNELS` along every dimension that `ch_axis` may name."""
    sizes = [size / 3**index for index in range(_CHANNELS)]
    return trial.noise(sizes, [_CHANNELS] * max(module.ch_axis, 2), dtype)


def _is_per_channel(module: Any) -> bool:
    return module.qscheme not in (torch.per_tensor_affine, torch.per_tensor_symmetric)


def _set_qparams(module: Any, quant_min: int, quant_max: int) -> None:
    """For a batch of size 1, some of which they clip."""
    count = _CHANNELS if _is_per_channel(module) else 1
    module.scale = torch.linspace(1.1, 0.3, count, dtype=torch.float32) / (quant_max - quant_min)
    module.zero_point = module.zero_point.new_full((count,), (quant_min + quant_max) // 2)


class _Observing(Formula):
    def objection(self, module: Any) -> Objection | None:
        observer = module.activation_post_process
        if observer.quant_max - observer.quant_min > 2**24:
            return Objection("its codes are too wide for float32, in which the kernels compute")
        return None

    def trial_axis(self, module: Any) -> int:
        """Torch's op takes no negative one."""
        return abs(int(module.ch_axis))

    def build(self, specimen: Specimen) -> Any:
        """One that has seen nothing. An observer that is not known runs in neither `forward`."""
        module = specimen.build()
        observer = module.activation_post_process
        module.ch_axis = observer.ch_axis = self.trial_axis(module)
        if observers.is_known(observer):
            shape = (0,) if _is_per_channel(module) else ()
            observer.min_val = torch.full(shape, torch.inf, dtype=torch.float32)
            observer.max_val = -observer.min_val
            observer.eps.fill_(torch.finfo(torch.float32).eps)
        else:
            module.observer_enabled.zero_()
            _set_qparams(module, observer.quant_min, observer.quant_max)
        return module

    def compare(self, specimen: Specimen) -> None:
        for dtype in (torch.float32, torch.bfloat16):
            modules = self.build(specimen), self.build(specimen)
            for size in (1e-8, 1e-4, 1.0, 1e6):
                x = _batch(modules[0], size, dtype)
                try:
                    stock = trial.step(self.stock, modules[0], x)
                except RuntimeError:
                    if dtype is torch.float32:
                        raise
                    break  # not every op of torch's takes 16 bits on the CPU
                ours = trial.step(self.run, modules[1], x)
                trial.check("output", ours[0], stock[0])
                trial.check("gradient", ours[1], stock[1])


class FakeQuantize(_Observing):
    def objection(self, module: Any) -> Objection | None:
        """With an observer that the kernels do not know, the module's own method is called."""
        stock_name = qualified(self.stock).replace(".forward", ".calculate_qparams")
        is_stock = qualified(type(module).calculate_qparams) == stock_name
        if observers.is_known(module.activation_post_process) and not is_stock:
            return Objection("its calculate_qparams is not one that torch_ops knows")
        return super().objection(module)

    def run(self, module: Any, x: Tensor) -> Tensor:
        if not is_floating(x) or compat.is_jit_tracing():
            return self.stock(module, x)
        return observing.forward(module, x)


class FusedFakeQuantize(_Observing):
    def trial_axis(self, module: Any) -> int:
        """Torch's fused op takes no other."""
        return 0

    def run(self, module: Any, x: Tensor) -> Tensor:
        return observing.fused_forward(module, x) if is_floating(x) else self.stock(module, x)


class LearnableFakeQuantize(Formula):
    """The stock `forward` calibrates, and ours computes the result."""

    def observer_switch(self, module: Any) -> Any:
        return module.static_enabled

    def calibrates(self, module: Any) -> bool:
        return bool(self.observer_switch(module))

    @routing.unwatched
    def _calibrate(self, module: Any, x: Tensor) -> None:
        place = recomputation.locate(module, x)
        if place is None or not place.repeats:
            with torch.no_grad():
                self.stock(module, x)

    def end_calibration(self, module: Any) -> None:
        module.static_enabled.zero_()
        module.eps.fill_(torch.finfo(torch.float32).tiny)

    def compare(self, specimen: Specimen) -> None:
        learned = ["scale", "zero_point"]
        for size in (1e-4, 1.0, 1e6):
            module = specimen.build()
            self.end_calibration(module)
            module.ch_axis = abs(module.ch_axis)
            module.zero_point = torch.zeros(1, dtype=torch.float32)
            _set_qparams(module, module.quant_min, module.quant_max)
            module.scale *= size
            x = _batch(module, size, torch.float32)
            stock, ours = (trial.step(run, module, x, learned) for run in (self.stock, self.run))
            trial.check("output", ours[0], stock[0])
            trial.check("gradient", ours[1], stock[1])
            # A term is the difference between a code and the value that was rounded to it.
            share = trial.rounding() * (module.quant_max - module.quant_min)
            for name, *grads in zip(learned, ours[2:], stock[2:], strict=True):
                trial.check_sums(name, grads[0], grads[1], share)

    def keep_positive(self, module: Any) -> None:
        module.scale.data.clamp_(min=module.eps)

    def run(self, module: Any, x: Tensor) -> Tensor:
        if not is_floating(x) or routing.is_exporting() or x.numel() == 0:
            return self.stock(module, x)
        calibrates = self.calibrates(module)
        if calibrates:
            if torch.compiler.is_compiling():  # whose graph the switch has broken anyway
                torch.compiler.disable(self._calibrate)(module, x)
            elif routing.is_transformed() or routing.is_dry_run(x):
                return self.stock(module, x)
            else:
                self._calibrate(module, x)
        self.keep_positive(module)
        scale, zero_point = module.scale, module.zero_point
        place = recomputation.locate(module, x)
        *values, enabled = recomputation.pinned(module, place, scale, zero_point)
        if not enabled:
            return x
        if module.qscheme in observers.SYMMETRIC_SCHEMES:
            zero_point.data.zero_()
            values[1] = zero_point
        if calibrates or values[0] is not scale:  # a later batch may overwrite the parameter
            scale = values[0].detach() + movement(scale)
        bounds = module.quant_min, module.quant_max
        whole = values[1].detach().round().clamp(*bounds) + movement(zero_point)
        axis = None
        if module.qscheme in (torch.per_channel_symmetric, torch.per_channel_affine):
            axis = checks.resolve_axis(x, module.ch_axis, "ch_axis")
        rounding = checks.torch_rounding(whole, axis)
        factor = (x.numel() * module.quant_max) ** -0.5 if module.use_grad_scaling else 1.0
        qparams = QParams(scale, whole, 0.0, 0.0, axis, *bounds, None, rounding)
        return op.fake_quantize(x, qparams, factor)


OBSERVING: dict[str, type[Formula]] = {
    "fake_quantize.FakeQuantize.forward": FakeQuantize,
    "fake_quantize.FusedMovingAvgObsFakeQuantize.forward": FusedFakeQuantize,
}
_KNOWN = {
    **OBSERVING,
    "_learnable_fake_quantize._LearnableFakeQuantize.forward": LearnableFakeQuantize,
}


def find(kind: type[torch.nn.Module]) -> type[Formula] | None:
    return _KNOWN.get(qualified(kind.forward).removeprefix("torch.ao.quantization."))
