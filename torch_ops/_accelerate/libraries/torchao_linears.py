"""Torchao's QAT layers for MX and NVFP4, which round their operands themselves."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_ops import schemes
from torch_ops._accelerate import verify as trial
from torch_ops._accelerate.formula import Formula, Objection
from torch_ops._accelerate.sample import Specimen
from torch_ops._ops.quant.dynamic import op
from torch_ops._ops.quant.dynamic.spec import Spec

_FORMATS = {
    "torch.float4_e2m1fn_x2": "e2m1",
    "torch.float8_e4m3fn": "e4m3",
    "torch.float8_e5m2": "e5m2",
}
_MX = {
    (dtype, rounding.upper()): schemes.MX(format, scale_rounding=rounding)._spec()  # type: ignore[arg-type]
    for dtype, format in _FORMATS.items()
    for rounding in ("floor", "ceil", "rceil", "even")
}
_NVFP4 = schemes.NVFP4(convention="torchao")._spec()
_AMAX_OF_UNIT_SCALE = 448.0 * 6


class BlockLinear(Formula):
    """A config may be changed at any time, so each call looks at it anew."""

    advice = "install torchao 0.18, or update torch_ops"

    @staticmethod
    def spec_of(config: Any) -> Spec | None:
        raise NotImplementedError

    def round(self, x: Tensor, config: Any, spec: Spec) -> Any:
        return op.fake_quantize(x, spec)

    def expected(self, module: Any, x: Tensor) -> Tensor:
        """What the stock layer computes, without its bias."""
        raise NotImplementedError

    def objection(self, module: Any) -> Objection | None:
        try:
            for config in (module.activation_config, module.weight_config):
                if self.spec_of(config) is None:
                    return Objection(f"there is no kernel for {config.dtype}")
        except AttributeError as error:
            return Objection(f"its config is not known ({error!r})", self.advice)
        return None

    def run(self, module: Any, x: Tensor) -> Tensor:
        of_input, of_weight = module.activation_config, module.weight_config
        input_spec, weight_spec = self.spec_of(of_input), self.spec_of(of_weight)
        if input_spec is None or weight_spec is None or not isinstance(x, Tensor):
            return self.stock(module, x)
        weight = self.round(module.weight, of_weight, weight_spec)
        return linear(self.round(x, of_input, input_spec), weight, module.bias)

    def compare(self, specimen: Specimen) -> None:
        """A rounding that differs moves a product by far more than the order of its sum does."""
        module = specimen.build()
        configs = module.activation_config, module.weight_config
        width = 4 * max(getattr(config, "block_size", 16) for config in configs)
        for sizes in ([1e-3, 0.02, 1.0, 30.0], [1e-8, 1e-7]):
            x, weight = (trial.noise(sizes * 4, [width], torch.float32, seed) for seed in (1, 3))
            results = []
            for forward in (self.run, self.expected):
                vars(module).update(weight=weight.clone(), bias=None)
                results.append(trial.step(forward, module, x, ["weight"]))
            for name, ours, stock in zip(
                ("output", "gradient", "gradient of weight"), *results, strict=True
            ):
                trial.check(
                    name, ours, stock, trial.rounding(x.dtype) * trial.largest_in_rows(stock)
                )


class MXLinear(BlockLinear):
    @staticmethod
    def spec_of(config: Any) -> Spec | None:
        spec = _MX.get((str(config.dtype), config.scaling_mode.name))
        return (
            spec
            if spec is None or config.block_size == spec.group_size
            else spec._replace(group_size=config.block_size)
        )

    def expected(self, module: Any, x: Tensor) -> Tensor:
        """The CPU has only the emulated product."""
        for name in ("activation_config", "weight_config"):
            config = vars(module)[name] = copy.copy(getattr(module, name))
            config.kernel_preference = type(config.kernel_preference).EMULATED
        return self.stock(module, x)


class NVFP4Linear(BlockLinear):
    @staticmethod
    def spec_of(config: Any) -> Spec:
        return _NVFP4

    def round(self, x: Tensor, config: Any, spec: Spec) -> Any:
        if config.use_per_tensor_scale:
            return op.fake_quantize(x, spec)
        amax = torch.full((), _AMAX_OF_UNIT_SCALE, dtype=x.dtype, device=x.device)
        return op.fake_quantize(x, spec, amax=amax)

    def expected(self, module: Any, x: Tensor) -> Tensor:
        """The stock layer needs a Blackwell GPU, so this is the tensor that `convert` makes."""
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

        def rounded(tensor: Tensor, config: Any) -> Tensor:
            value = tensor.detach()
            scale = (
                per_tensor_amax_to_scale(value.abs().max()) if config.use_per_tensor_scale else None
            )
            stored: Tensor = NVFP4Tensor.to_nvfp4(value, per_tensor_scale=scale).dequantize(
                value.dtype
            )
            return stored + (tensor - value)

        return linear(
            rounded(x, module.activation_config), rounded(module.weight, module.weight_config)
        )
