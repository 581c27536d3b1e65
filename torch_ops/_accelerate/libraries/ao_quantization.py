"""The fake quantizers of torch.ao. Torchao's pt2e flow has copies of them, which share these."""

from typing import Any

import torch
from torch import Tensor
from torch.ao import quantization as ao

from torch_ops._accelerate import compare
from torch_ops._accelerate.replacement import Replacement, SkipReason, qualified_name
from torch_ops._accelerate.sample import Sample
from torch_ops._core import compat, routing
from torch_ops._core.checks import FLOATING_DTYPES
from torch_ops._ops.quant.static import checks, op
from torch_ops._ops.quant.static.options import QParams
from torch_ops._ops.quant.static.reference import movement
from torch_ops._torch_ao import frozen, observers, observing, recomputation

_CHANNELS = 5


def _is_floating(x: object) -> bool:
    """Tells whether the kernels take this input. They do not take a proxy of torch.fx."""
    return isinstance(x, Tensor) and x.dtype in FLOATING_DTYPES


def _is_per_channel(module: ao.FakeQuantize) -> bool:
    return module.qscheme not in (torch.per_tensor_affine, torch.per_tensor_symmetric)


def _sample_batch(module: ao.FakeQuantize, size: float, dtype: torch.dtype) -> Tensor:
    """Returns a batch with `_CHANNELS` entries along every dimension that `ch_axis` may name."""
    sizes = [size / 3**index for index in range(_CHANNELS)]
    return compare.random_rows(sizes, [_CHANNELS] * max(module.ch_axis, 2), dtype)


def _set_sample_qparams(module: ao.FakeQuantize, quant_min: int, quant_max: int) -> None:
    """Sets scales and zero points that clip part of a batch whose values are about 1."""
    count = _CHANNELS if _is_per_channel(module) else 1
    module.scale = torch.linspace(1.1, 0.3, count, dtype=torch.float32) / (quant_max - quant_min)
    module.zero_point = module.zero_point.new_full((count,), (quant_min + quant_max) // 2)


class _Observing(Replacement):
    """The base for quantizers whose observer sets their scale and zero point."""

    def skip_reason(self, module: ao.FakeQuantize) -> SkipReason | None:
        observer = module.activation_post_process
        if observer.quant_max - observer.quant_min > 2**24:
            return SkipReason("its codes are too wide for float32, in which the kernels compute")
        return None

    def sample_axis(self, module: ao.FakeQuantize) -> int:
        """Returns the channel axis to verify with. Torch's op refuses a negative one."""
        return abs(int(module.ch_axis))

    def build(self, sample: Sample) -> ao.FakeQuantize:
        """Returns a quantizer that has seen no batch.

        An observer that the kernels do not know is switched off, since both sides would run the
        same code for it.
        """
        module: ao.FakeQuantize = sample.build()
        observer = module.activation_post_process
        module.ch_axis = observer.ch_axis = self.sample_axis(module)
        if observers.is_known(observer):
            shape = (0,) if _is_per_channel(module) else ()
            observer.min_val = torch.full(shape, torch.inf, dtype=torch.float32)
            observer.max_val = -observer.min_val
            observer.eps.fill_(torch.finfo(torch.float32).eps)
        else:
            module.observer_enabled.zero_()
            _set_sample_qparams(module, observer.quant_min, observer.quant_max)
        return module

    def compare(self, sample: Sample) -> None:
        for dtype in (torch.float32, torch.bfloat16):
            stock_module, our_module = self.build(sample), self.build(sample)
            for size in (1e-8, 1e-4, 1.0, 1e6):
                x = _sample_batch(stock_module, size, dtype)
                try:
                    stock = compare.step(self.stock, stock_module, x)
                except RuntimeError:
                    if dtype is torch.float32:
                        raise
                    break  # some of torch's ops take no 16-bit input on the CPU
                ours = compare.step(self.run, our_module, x)
                compare.check("output", ours.output, stock.output)
                compare.check("gradient", ours.grad_input, stock.grad_input)


class FakeQuantize(_Observing):
    def skip_reason(self, module: ao.FakeQuantize) -> SkipReason | None:
        """The kernels bypass `calculate_qparams` if they know the observer, so it must be stock."""
        stock_name = qualified_name(self.stock).replace(".forward", ".calculate_qparams")
        is_stock = qualified_name(type(module).calculate_qparams) == stock_name
        if observers.is_known(module.activation_post_process) and not is_stock:
            return SkipReason("its calculate_qparams is not one that torch_ops knows")
        return super().skip_reason(module)

    def run(self, module: ao.FakeQuantize, x: Tensor) -> Tensor:
        if not _is_floating(x) or compat.is_jit_tracing():
            return self.stock(module, x)
        return observing.forward(module, x)


class FusedFakeQuantize(_Observing):
    def sample_axis(self, module: ao.FakeQuantize) -> int:
        """Torch's fused op takes no axis but 0."""
        return 0

    def run(self, module: ao.FusedMovingAvgObsFakeQuantize, x: Tensor) -> Tensor:
        return observing.fused_forward(module, x) if _is_floating(x) else self.stock(module, x)


class LearnableFakeQuantize(Replacement):
    """Lets the stock `forward` calibrate the scale and zero point, and then quantizes with them."""

    def is_calibrating(self, module: Any) -> bool:
        return bool(module.static_enabled)

    def end_calibration(self, module: Any) -> None:
        """Puts a module that was built from a sample into the state in which it learns."""
        module.static_enabled.zero_()
        module.eps.fill_(torch.finfo(torch.float32).tiny)

    def keep_scale_positive(self, module: Any) -> None:
        module.scale.data.clamp_(min=module.eps)

    @routing.unwatched
    def _calibrate(self, module: ao.FakeQuantize, x: Tensor) -> None:
        """Observes the batch, unless a checkpoint is recomputing a call that has observed it."""
        place = recomputation.locate(module, x)
        if place is None or not place.repeats:
            with torch.no_grad():
                self.stock(module, x)

    def _axis(self, module: Any, x: Tensor) -> int | None:
        if module.qscheme in (torch.per_channel_symmetric, torch.per_channel_affine):
            return checks.resolve_axis(x, module.ch_axis, "ch_axis")
        return None

    def _final_qparams(self, module: Any, x: Tensor) -> QParams | None:
        """Returns the qparams of the next call, or None if that call would calibrate them."""
        if self.is_calibrating(module):
            return None
        self.keep_scale_positive(module)
        bounds, enabled = (module.quant_min, module.quant_max), module.fake_quant_enabled
        is_affine = module.qscheme not in observers.SYMMETRIC_SCHEMES
        zero_point = (module.zero_point * is_affine).round().clamp(*bounds)
        axis = self._axis(module, x)
        return QParams(module.scale, zero_point, 0.0, 0.0, axis, *bounds, enabled=enabled)

    def run(self, module: Any, x: Tensor) -> Tensor:
        if _is_floating(x) and routing.is_exporting_to_onnx():
            output = frozen.quantize(module, x, lambda real: self._final_qparams(real, x))
            if output is not None:
                return output
        if not _is_floating(x) or routing.is_exporting() or x.numel() == 0:
            return self.stock(module, x)
        is_calibrating = self.is_calibrating(module)
        if is_calibrating:
            if torch.compiler.is_compiling():  # reading the switch has broken the graph already
                torch.compiler.disable(self._calibrate)(module, x)
            elif routing.is_transformed() or routing.is_dry_run(x):
                return self.stock(module, x)
            else:
                self._calibrate(module, x)
        self.keep_scale_positive(module)
        scale, zero_point = module.scale, module.zero_point
        # A recomputation gets the values of its forward pass. Gradients go to the parameters.
        place = recomputation.locate(module, x)
        scale_value, zero_value, enabled = recomputation.pinned(module, place, scale, zero_point)
        if not enabled:
            return x
        if module.qscheme in observers.SYMMETRIC_SCHEMES:
            zero_point.data.zero_()
            zero_value = zero_point
        if is_calibrating or scale_value is not scale:  # a later batch may overwrite the parameter
            scale = scale_value.detach() + movement(scale)
        bounds = module.quant_min, module.quant_max
        zero_point = zero_value.detach().round().clamp(*bounds) + movement(zero_point)
        axis = self._axis(module, x)
        rounding = checks.torch_rounding(zero_point, axis)
        grad_factor = (x.numel() * module.quant_max) ** -0.5 if module.use_grad_scaling else 1.0
        qparams = QParams(scale, zero_point, 0.0, 0.0, axis, *bounds, None, rounding)
        return op.fake_quantize(x, qparams, grad_factor)

    def compare(self, sample: Sample) -> None:
        parameters = ["scale", "zero_point"]
        for size in (1e-4, 1.0, 1e6):
            module = sample.build()
            self.end_calibration(module)
            module.ch_axis = abs(module.ch_axis)
            module.zero_point = torch.zeros(1, dtype=torch.float32)
            _set_sample_qparams(module, module.quant_min, module.quant_max)
            module.scale *= size
            x = _sample_batch(module, size, torch.float32)
            stock = compare.step(self.stock, module, x, parameters)
            ours = compare.step(self.run, module, x, parameters)
            compare.check("output", ours.output, stock.output)
            compare.check("gradient", ours.grad_input, stock.grad_input)
            # Each term of the scale's gradient is a code minus the value that was rounded to it,
            # so its error grows with the number of codes.
            rtol = compare.relative_tolerance() * (module.quant_max - module.quant_min)
            compare.check_parameter_grads(ours, stock, rtol)


# These have the same paths below torch.ao.quantization and below torchao.quantization.pt2e.
OBSERVING: dict[str, type[Replacement]] = {
    "fake_quantize.FakeQuantize.forward": FakeQuantize,
    "fake_quantize.FusedMovingAvgObsFakeQuantize.forward": FusedFakeQuantize,
}
_BY_NAME = {
    **OBSERVING,
    "_learnable_fake_quantize._LearnableFakeQuantize.forward": LearnableFakeQuantize,
}


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    return _BY_NAME.get(qualified_name(cls.forward).removeprefix("torch.ao.quantization."))
