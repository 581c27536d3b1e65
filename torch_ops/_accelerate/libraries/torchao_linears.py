"""Torchao's QAT layers for MX and NVFP4, which round their operands without inner quantizers."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_ops import schemes
from torch_ops._accelerate import compare
from torch_ops._accelerate.libraries.torchao_quantizers import ADVICE
from torch_ops._accelerate.replacement import Replacement, SkipReason
from torch_ops._accelerate.sample import Sample
from torch_ops._ops.quant.dynamic import op
from torch_ops._ops.quant.dynamic.spec import Spec

_FORMATS = {
    "torch.float4_e2m1fn_x2": "e2m1",
    "torch.float8_e4m3fn": "e4m3",
    "torch.float8_e5m2": "e5m2",
}
# By the names of a config's `dtype` and `scaling_mode`.
_MX = {
    (dtype, rounding.upper()): schemes.MX(format, scale_rounding=rounding)._spec()  # type: ignore[arg-type]
    for dtype, format in _FORMATS.items()
    for rounding in ("floor", "ceil", "rceil", "even")
}
_NVFP4 = schemes.NVFP4(convention="torchao")._spec()
# The largest e4m3 number times the largest e2m1 number. With this amax, the tensor scale is 1.
_AMAX_OF_UNIT_SCALE = 448.0 * 6


class BlockLinear(Replacement):
    """Rounds both operands and multiplies them. Each call reads the configs, which may change."""

    advice = ADVICE

    def spec_of(self, config: object) -> Spec | None:
        """Returns None for a config that the kernels cannot follow."""
        raise NotImplementedError

    def round(self, x: Tensor, config: object, spec: Spec) -> Tensor:
        output: Tensor = op.fake_quantize(x, spec)
        return output

    def stock_on_cpu(self, module: object, x: Tensor) -> Tensor:
        """Returns what the stock layer computes when it has no bias."""
        raise NotImplementedError

    def skip_reason(self, module: Any) -> SkipReason | None:
        try:
            for config in (module.activation_config, module.weight_config):
                if self.spec_of(config) is None:
                    return SkipReason(f"there is no kernel for {config.dtype}")
        except AttributeError as error:
            return SkipReason(f"its config is not known ({error!r})", self.advice)
        return None

    def run(self, module: Any, x: Tensor) -> Tensor:
        input_config, weight_config = module.activation_config, module.weight_config
        input_spec, weight_spec = self.spec_of(input_config), self.spec_of(weight_config)
        if input_spec is None or weight_spec is None or not isinstance(x, Tensor):
            return self.stock(module, x)
        weight = self.round(module.weight, weight_config, weight_spec)
        return linear(self.round(x, input_config, input_spec), weight, module.bias)

    def compare(self, sample: Sample) -> None:
        """The tolerance allows for another order of summation, but not for another rounding."""
        module = sample.build()
        configs = module.activation_config, module.weight_config
        width = 4 * max(getattr(config, "block_size", 16) for config in configs)
        rtol = compare.relative_tolerance(torch.float32)
        for sizes in ([1e-3, 0.02, 1.0, 30.0], [1e-8, 1e-7]):
            x, weight = (compare.random_rows(sizes * 4, [width], torch.float32, s) for s in (1, 3))
            results = []
            for forward in (self.run, self.stock_on_cpu):
                vars(module).update(weight=weight.clone(), bias=None)
                output, grad_input, grads = compare.step(forward, module, x, ["weight"])
                results.append((output, grad_input, grads["weight"]))
            names = "output", "gradient", "gradient of weight"
            for name, ours, stock in zip(names, *results, strict=True):
                compare.check(name, ours, stock, rtol * compare.row_amax(stock))


class MXLinear(BlockLinear):
    def spec_of(self, config: Any) -> Spec | None:
        spec = _MX.get((str(config.dtype), config.scaling_mode.name))
        if spec is None or config.block_size == spec.group_size:
            return spec
        return spec._replace(group_size=config.block_size)

    def stock_on_cpu(self, module: object, x: Tensor) -> Tensor:
        """Selects torchao's emulated matrix product, which is the only one that it has there."""
        for name in ("activation_config", "weight_config"):
            config = vars(module)[name] = copy.copy(getattr(module, name))
            config.kernel_preference = type(config.kernel_preference).EMULATED
        return self.stock(module, x)


class NVFP4Linear(BlockLinear):
    def spec_of(self, config: object) -> Spec:
        return _NVFP4

    def round(self, x: Tensor, config: Any, spec: Spec) -> Tensor:
        amax = None
        if not config.use_per_tensor_scale:
            amax = torch.full((), _AMAX_OF_UNIT_SCALE, dtype=x.dtype, device=x.device)
        output: Tensor = op.fake_quantize(x, spec, amax=amax)
        return output

    def stock_on_cpu(self, module: Any, x: Tensor) -> Tensor:
        """The stock layer needs a Blackwell GPU, so this rounds as torchao's `convert` does."""
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

        def rounded(tensor: Tensor, has_tensor_scale: bool) -> Tensor:
            value = tensor.detach()
            scale = per_tensor_amax_to_scale(value.abs().max()) if has_tensor_scale else None
            stored = NVFP4Tensor.to_nvfp4(value, per_tensor_scale=scale)
            dequantized: Tensor = stored.dequantize(value.dtype)
            return dequantized + (tensor - value)  # a straight-through gradient

        return linear(
            rounded(x, module.activation_config.use_per_tensor_scale),
            rounded(module.weight, module.weight_config.use_per_tensor_scale),
        )
