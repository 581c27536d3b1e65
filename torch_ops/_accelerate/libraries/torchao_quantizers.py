"""The fake quantizers that torchao's `QATConfig` puts in a model.

Each one has a `config`, which is translated to a `Spec` for the kernels. Users may change a config
at any time, so every call checks it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchao.quantization import granularity
from torchao.quantization.quant_primitives import ZeroPointDomain

from torch_ops import schemes
from torch_ops._accelerate.libraries.torchao_compare import compare_quantizer
from torch_ops._accelerate.replacement import Replacement, SkipReason, class_defining_forward
from torch_ops._accelerate.sample import Sample
from torch_ops._accelerate.verify import verify
from torch_ops._core import checks, eager, routing
from torch_ops._ops.quant.dynamic import op
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.spec import OP, SCALE_DTYPES, Spec, number_of

ADVICE = "install torchao 0.18, or update torch_ops"

_E4M3, _E5M2 = schemes.Float8("e4m3")._spec(), schemes.Float8("e5m2")._spec()
_MIN_MAX, _AFTER_FLOAT8 = schemes.MinMaxInt(4)._spec(), schemes.Float8ThenInt4()._spec()
# Each of these can hold any zero point exactly.
_ZERO_POINT_DTYPES = (torch.int32, None, *SCALE_DTYPES, torch.int16, torch.int64)

# The output, the scales and the zero points.
_WithQParams = tuple[Tensor, Tensor, Tensor]


def _quantize_with(x: Tensor, spec: Spec, scale: Tensor, zero_point: Tensor) -> Tensor:
    output: Tensor = op.fake_quantize(x, spec._replace(scale_rule=rules.GIVEN), scale, zero_point)
    return output


def _widens_reciprocals(x: Tensor) -> bool:
    """Tells whether CUDA autocast makes torchao's `1 / scale` float32, and so `x` times that."""
    return x.is_cuda and torch.is_autocast_enabled("cuda")


def _bounds_of(dtype: object) -> tuple[int, int]:
    """Derives the bounds from a name like uint4 or INT4. Dynamo cannot read torchao's own table."""
    prefix, _, bits = str(dtype).lower().rpartition("int")
    lowest = 0 if prefix.endswith("u") else -(2 ** (int(bits) - 1))
    return lowest, lowest + 2 ** int(bits) - 1


class Quantizer(Replacement):
    """Caches the spec of a quantizer, since a model makes hundreds of these calls in a step."""

    advice = ADVICE
    # The config's fields when it was last read, and the result of that reading.
    _fields: dict[str, object] | None = None
    _spec: Spec | SkipReason

    def spec_of(self, config: object) -> Spec | str:
        """Returns the spec for a config, or the reason that the kernels cannot follow it."""
        raise NotImplementedError

    def corrects_torchao(self, config: object) -> bool:
        """Tells whether torchao's result for this config is wrong, so that ours must differ."""
        return False

    def quantize(self, module: object, x: Tensor, spec: Spec) -> Tensor:
        output: Tensor = op.fake_quantize(x, spec)
        return output

    def _read_config(self, module: Any) -> Spec | SkipReason:
        """Returns the cached spec. A config that has changed is translated and verified anew."""
        fields = module.config.__dict__
        if fields != self._fields:
            found: Spec | SkipReason
            try:
                spec = self.spec_of(module.config)
            except (AttributeError, ValueError) as error:
                found = SkipReason(f"its config is not known ({error!r})", self.advice)
            else:
                found = SkipReason(spec) if isinstance(spec, str) else spec
            if self._fields is not None and isinstance(found, Spec):
                found = verify(self, module) or found
            self._spec, self._fields = found, dict(fields)
        return self._spec

    def skip_reason(self, module: torch.nn.Module) -> SkipReason | None:
        """The replacement calls none of the stock helper methods, so none may be overridden."""
        cls = type(module)
        for name, method in vars(class_defining_forward(cls)).items():
            if callable(method) and name != "__init__" and getattr(cls, name) is not method:
                return SkipReason(f"its {name} is not one that torch_ops knows")
        spec = self._read_config(module)
        return spec if isinstance(spec, SkipReason) else None

    def compare(self, sample: Sample) -> None:
        module = sample.build()
        spec = self._read_config(module)
        if isinstance(spec, Spec) and not self.corrects_torchao(module.config):
            compare_quantizer(self, sample, spec)

    def run(self, module: Any, x: Tensor) -> Tensor:
        if not getattr(module, "enabled", True):  # before torchao 0.18, only `Intx` has the switch
            return x
        is_eager = not is_dynamo_compiling() and (eager.layer.takes(x) or routing.runs_eagerly(x))
        spec = self._read_config(module) if is_eager else self.spec_of(module.config)
        if isinstance(spec, Spec) and isinstance(x, Tensor) and x.dtype in SCALE_DTYPES:
            return self.quantize(module, x, spec)
        return self.stock(module, x)


class Float8(Quantizer):
    def spec_of(self, config: Any) -> Spec | str:
        grouping = config.granularity
        per_tensor = isinstance(grouping, granularity.PerTensor)
        if config.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            return f"there is no kernel for {config.dtype}"
        if not per_tensor and not (isinstance(grouping, granularity.PerRow) and grouping.dim == -1):
            return f"there is no kernel for {grouping}"
        least = config.hp_value_lb or 0.0
        most = math.inf if config.hp_value_ub is None else config.hp_value_ub
        if not 0 <= least <= most:
            return "hp_value_lb must lie between 0 and hp_value_ub"
        spec = _E4M3 if config.dtype is torch.float8_e4m3fn else _E5M2
        return spec._replace(min_range=least, max_range=most, per_tensor=per_tensor)


class Int4Weight(Quantizer):
    def spec_of(self, config: Any) -> Spec | str:
        if config.activation_dtype is torch.bfloat16:
            return _MIN_MAX._replace(group_size=config.group_size)
        if config.activation_dtype is torch.float8_e4m3fn:
            return _AFTER_FLOAT8._replace(group_size=config.group_size)
        return f"there is no kernel for activations of {config.activation_dtype}"

    def quantize(self, module: object, x: Tensor, spec: Spec) -> Tensor:
        if spec.after_float8 and _widens_reciprocals(x):
            spec = spec._replace(scale_dtype=number_of(torch.float32))
        return super().quantize(module, x, spec)


class Intx(Quantizer):
    """Also keeps the module's `scale` and `zero_point` as torchao does, since users read them."""

    def spec_of(self, config: Any) -> Spec | str:
        grouping, is_symmetric = config.granularity, config.is_symmetric
        quant_min, quant_max = _bounds_of(config.dtype)
        per_token = isinstance(grouping, granularity.PerToken)
        if is_symmetric and (per_token or quant_min == 0):
            return "torchao has no symmetric quantization per token, or to unsigned integers"
        if not per_token and config.zero_point_domain is not ZeroPointDomain.INT:
            return f"there is no kernel for {config.zero_point_domain}"
        if config.scale_precision not in (None, *SCALE_DTYPES):
            return f"there is no kernel for scales of {config.scale_precision}"
        if not is_symmetric and config.zero_point_precision not in _ZERO_POINT_DTYPES:
            return f"there is no kernel for zero points of {config.zero_point_precision}"
        size = grouping.group_size if isinstance(grouping, granularity.PerGroup) else None
        rule, dtype = rules.SYMMETRIC if is_symmetric else rules.ASYMMETRIC, config.scale_precision
        return Spec(
            size, 0, 0, quant_min, quant_max, rule, rules.RECIPROCAL, number_of(dtype), config.eps
        )

    def corrects_torchao(self, config: Any) -> bool:
        return not config.is_symmetric and not isinstance(config.granularity, granularity.PerToken)

    def quantize(self, module: Any, x: Tensor, spec: Spec) -> Tensor:
        config = module.config
        # In the usual case, the eager layer returns the qparams in the form that the module keeps.
        is_usual = config.is_dynamic and config.zero_point_precision is torch.int32
        if is_usual and not is_dynamo_compiling() and not _widens_reciprocals(x):
            has_groups = type(config.granularity) is not granularity.PerToken
            results: _WithQParams | None = eager.layer.dynamic(
                x, spec, None, None, has_groups, None, None
            )
            if results:
                state = module.__dict__  # Module.__setattr__ takes as long as a kernel's launch
                output, state["scale"], state["zero_point"] = results
                return output
        if x.is_nested and config.is_dynamic:  # no one tensor could hold its scales
            return super().quantize(module, x, spec)
        if config.is_dynamic:
            return self._quantize_and_set_qparams(module, x, spec)
        if module.scale is None or module.zero_point is None:
            if config.range_learning and not module._initialized:
                return self.stock(module, x)  # which raises an error that says what to call first
            if routing.is_dry_run(x):
                return super().quantize(module, x, spec)
            self._calibrate(module, x, spec)
        scale, zero_point = module.scale, module.zero_point
        shape = spec.shape_of_scales(x)
        if torch.float64 in (scale.dtype, zero_point.dtype) or scale.numel() != math.prod(shape):
            return self.stock(module, x)
        scale = scale.float() if _widens_reciprocals(x) else scale
        scale, zero_point = scale.contiguous().view(shape), zero_point.contiguous().view(shape)
        return _quantize_with(x, spec, scale, zero_point)

    @routing.unwatched
    def _calibrate(self, module: Any, x: Tensor, spec: Spec) -> None:
        """Sets the qparams of a static quantizer from its first batch."""
        if routing.is_replayed(x) and not routing.is_exporting():
            checks.reject(
                OP,
                "a static quantizer must see a batch before a graph is captured: warm it up first",
            )
        self._quantize_and_set_qparams(module, x.detach(), spec)
        module._maybe_update_qparams_for_range_learning()

    def _quantize_and_set_qparams(self, module: Any, x: Tensor, spec: Spec) -> Tensor:
        config, scale_dtype = module.config, spec.dtype_of_scales(x)
        # Under CUDA autocast, torchao rounds a 16-bit scale as usual but applies it in float32.
        widens = scale_dtype is not torch.float32 and _widens_reciprocals(x)
        if widens and scale_dtype is x.dtype:  # the scale has been rounded to x's dtype already
            spec = spec._replace(scale_dtype=number_of(torch.float32))
        output, scale, zero_point = op.fake_quantize_with_qparams(x, spec)
        if widens and scale_dtype is not x.dtype:
            output = _quantize_with(x, spec, scale.float(), zero_point)
        if config.is_dynamic and (routing.is_exporting() or routing.is_transformed()):
            return output  # the tensors of a trace or of torch.func must not stay on the module
        if widens:
            scale = scale.to(scale_dtype)
        if isinstance(config.granularity, granularity.PerToken):
            scale, zero_point = scale.squeeze(-1), zero_point.squeeze(-1)
        if config.zero_point_precision is not torch.int32:
            zero_point = zero_point.to(config.zero_point_precision or torch.int32)
        module.scale, module.zero_point = scale, zero_point
        return output
