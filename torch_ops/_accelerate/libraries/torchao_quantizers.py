"""The fake quantizers that torchao's `QATConfig` puts in a model.

A config may be changed at any time, so each call looks at it anew.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchao.quantization import granularity
from torchao.quantization.quant_primitives import ZeroPointDomain

from torch_ops import schemes
from torch_ops._accelerate import verify as trial
from torch_ops._accelerate.formula import Formula, Objection, defining_forward
from torch_ops._accelerate.libraries import torchao_trial
from torch_ops._accelerate.sample import Specimen
from torch_ops._core import checks, eager, routing
from torch_ops._ops.quant.dynamic import op
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.spec import OP, SCALE_DTYPES, Spec, number_of

_E4M3, _E5M2 = schemes.Float8("e4m3")._spec(), schemes.Float8("e5m2")._spec()
_MIN_MAX, _AFTER_FLOAT8 = schemes.MinMaxInt(4)._spec(), schemes.Float8ThenInt4()._spec()
# Each holds every zero point.
_ZERO_POINT_DTYPES = (torch.int32, None, *SCALE_DTYPES, torch.int16, torch.int64)


def _widens_reciprocals(x: Tensor) -> bool:
    """CUDA autocast makes torchao's `1 / scale` float32, and so the product with it."""
    return x.is_cuda and torch.is_autocast_enabled("cuda")


def _bounds_of(dtype: object) -> tuple[int, int]:
    """From its name, as in uint4 or INT4. Dynamo cannot read torchao's own table."""
    prefix, _, bits = str(dtype).lower().rpartition("int")
    lowest = 0 if prefix.endswith("u") else -(2 ** (int(bits) - 1))
    return lowest, lowest + 2 ** int(bits) - 1


class Quantizer(Formula):
    """A model makes hundreds of these calls a step, so that their host time shows."""

    advice = "install torchao 0.18, or update torch_ops"
    # The config's fields when it was last read, and what they came to.
    _fields: dict[str, Any] | None = None
    _spec: Spec | Objection

    @classmethod
    def spec_of(cls, config: Any) -> Spec | str:
        """Or why there is none."""
        raise NotImplementedError

    def _read_config(self, module: Any) -> Spec | Objection:
        """A change after the first reading needs a trial of its own."""
        fields = module.config.__dict__
        if fields != self._fields:
            try:
                spec = self.spec_of(module.config)
            except (AttributeError, ValueError) as error:
                self._spec = Objection(f"its config is not known ({error!r})", self.advice)
            else:
                self._spec = Objection(spec) if isinstance(spec, str) else spec
            if self._fields is not None and isinstance(self._spec, Spec):
                self._spec = trial.verdict(self, module) or self._spec
            self._fields = dict(fields)
        return self._spec

    def objection(self, module: Any) -> Objection | None:
        kind = type(module)
        for name, method in vars(defining_forward(kind)).items():
            if callable(method) and name != "__init__" and getattr(kind, name) is not method:
                return Objection(f"its {name} is not one that torch_ops knows")
        spec = self._read_config(module)
        return spec if isinstance(spec, Objection) else None

    def compare(self, specimen: Specimen) -> None:
        module = specimen.build()
        spec = self._read_config(module)
        if isinstance(spec, Spec) and not self.corrects(module.config):
            torchao_trial.compare(self, specimen, spec)

    @classmethod
    def corrects(cls, config: Any) -> bool:
        """Whether torchao's own result is wrong."""
        return False

    def quantize(self, module: Any, x: Tensor, spec: Spec) -> Any:
        return op.fake_quantize(x, spec)

    def run(self, module: Any, x: Tensor) -> Any:
        if not getattr(module, "enabled", True):  # before torchao 0.18, only `Intx` has the switch
            return x
        is_eager = not is_dynamo_compiling() and (eager.layer.takes(x) or routing.runs_eagerly(x))
        spec = self._read_config(module) if is_eager else self.spec_of(module.config)
        if isinstance(spec, Spec) and isinstance(x, Tensor) and x.dtype in SCALE_DTYPES:
            return self.quantize(module, x, spec)
        return self.stock(module, x)


class Float8(Quantizer):
    @classmethod
    def spec_of(cls, config: Any) -> Spec | str:
        spread = config.granularity
        per_tensor = isinstance(spread, granularity.PerTensor)
        if config.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            return f"there is no kernel for {config.dtype}"
        if not per_tensor and not (isinstance(spread, granularity.PerRow) and spread.dim == -1):
            return f"there is no kernel for {spread}"
        least, most = config.hp_value_lb, config.hp_value_ub
        if not 0 <= (least or 0) <= (math.inf if most is None else most):
            return "hp_value_lb must lie between 0 and hp_value_ub"
        spec = _E4M3 if config.dtype is torch.float8_e4m3fn else _E5M2
        most = math.inf if most is None else most
        return spec._replace(min_range=least or 0.0, max_range=most, per_tensor=per_tensor)


class Int4Weight(Quantizer):
    @classmethod
    def spec_of(cls, config: Any) -> Spec | str:
        if config.activation_dtype is torch.bfloat16:
            return _MIN_MAX._replace(group_size=config.group_size)
        if config.activation_dtype is torch.float8_e4m3fn:
            return _AFTER_FLOAT8._replace(group_size=config.group_size)
        return f"there is no kernel for activations of {config.activation_dtype}"

    def quantize(self, module: Any, x: Tensor, spec: Spec) -> Any:
        if spec.after_float8 and _widens_reciprocals(x):
            spec = spec._replace(scale_dtype=number_of(torch.float32))
        return super().quantize(module, x, spec)


class Intx(Quantizer):
    @classmethod
    def spec_of(cls, config: Any) -> Spec | str:
        spread, is_symmetric = config.granularity, config.is_symmetric
        quant_min, quant_max = _bounds_of(config.dtype)
        per_token = isinstance(spread, granularity.PerToken)
        if is_symmetric and (per_token or quant_min == 0):
            return "torchao has no symmetric quantization per token, or to unsigned integers"
        if not per_token and config.zero_point_domain is not ZeroPointDomain.INT:
            return f"there is no kernel for {config.zero_point_domain}"
        if config.scale_precision not in (None, *SCALE_DTYPES):
            return f"there is no kernel for scales of {config.scale_precision}"
        if not is_symmetric and config.zero_point_precision not in _ZERO_POINT_DTYPES:
            return f"there is no kernel for zero points of {config.zero_point_precision}"
        size = spread.group_size if isinstance(spread, granularity.PerGroup) else None
        rule, dtype = rules.SYMMETRIC if is_symmetric else rules.ASYMMETRIC, config.scale_precision
        return Spec(
            size, 0, 0, quant_min, quant_max, rule, rules.RECIPROCAL, number_of(dtype), config.eps
        )

    @classmethod
    def corrects(cls, config: Any) -> bool:
        return not config.is_symmetric and not isinstance(config.granularity, granularity.PerToken)

    def quantize(self, module: Any, x: Tensor, spec: Spec) -> Any:
        config = module.config
        # The usual call takes one step: the layer gives the qparams as the module shows them.
        is_usual = config.is_dynamic and config.zero_point_precision is torch.int32
        if is_usual and not is_dynamo_compiling() and not _widens_reciprocals(x):
            has_groups = type(config.granularity) is not granularity.PerToken
            if results := eager.layer.dynamic(x, spec, None, None, has_groups, None):
                state = module.__dict__  # Module.__setattr__ takes as long as a kernel's launch
                output, state["scale"], state["zero_point"] = results
                return output
        if x.is_nested and config.is_dynamic:  # whose scales no tensor could hold
            return op.fake_quantize(x, spec)
        if config.is_dynamic:
            return self._find_qparams(module, x, spec)
        if module.scale is None or module.zero_point is None:
            if config.range_learning and not module._initialized:
                return self.stock(module, x)  # which says what to call first
            if routing.is_dry_run(x):
                return op.fake_quantize(x, spec)
            self._calibrate(module, x, spec)
        scale, zero_point = module.scale, module.zero_point
        shape = spec.shape_of_scales(x)
        if torch.float64 in (scale.dtype, zero_point.dtype) or scale.numel() != math.prod(shape):
            return self.stock(module, x)
        scale = scale.float() if _widens_reciprocals(x) else scale
        given = [tensor.contiguous().view(shape) for tensor in (scale, zero_point)]
        return op.fake_quantize(x, spec._replace(scale_rule=rules.GIVEN), *given)

    @routing.unwatched
    def _calibrate(self, module: Any, x: Tensor, spec: Spec) -> None:
        if routing.is_replayed(x) and not routing.is_exporting():
            checks.reject(
                OP,
                "a static quantizer must see a batch before a graph is captured: warm it up first",
            )
        self._find_qparams(module, x.detach(), spec)
        module._maybe_update_qparams_for_range_learning()

    def _find_qparams(self, module: Any, x: Tensor, spec: Spec) -> Any:
        """Sets `scale` and `zero_point` as torchao does, and returns the output."""
        config, scale_dtype = module.config, spec.dtype_of_scales(x)
        widens = scale_dtype is not torch.float32 and _widens_reciprocals(x)
        if widens and scale_dtype is x.dtype:  # a scale that float32 holds unchanged
            spec = spec._replace(scale_dtype=number_of(torch.float32))
        output, scale, zero_point = op.fake_quantize(x, spec, with_found=True)
        if widens and scale_dtype is not x.dtype:
            given = spec._replace(scale_rule=rules.GIVEN)
            output = op.fake_quantize(x, given, scale.float(), zero_point)
        if config.is_dynamic and (routing.is_exporting() or routing.is_transformed()):
            return output  # their tensors must not outlive them
        if widens:
            scale = scale.to(scale_dtype)
        if isinstance(config.granularity, granularity.PerToken):
            scale, zero_point = scale.squeeze(-1), zero_point.squeeze(-1)
        if config.zero_point_precision is not torch.int32:
            zero_point = zero_point.to(config.zero_point_precision or torch.int32)
        module.scale, module.zero_point = scale, zero_point
        return output
