"""The base class of the replacements for norms: when to use the kernels, and how to verify."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torch_ops._accelerate import compare
from torch_ops._accelerate.replacement import Replacement, SkipReason
from torch_ops._accelerate.sample import Sample
from torch_ops._core import eager, routing
from torch_ops._core.checks import FLOATING_DTYPES, compute_dtype
from torch_ops._core.routing import Route
from torch_ops._ops.norm import dtypes
from torch_ops._ops.norm.functional import layer_norm, rms_norm

_FLOAT32 = torch.float32, torch.float32


class NormModule(Protocol):
    """The attributes that norms have in common. A replacement reads only those that it needs."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    normalized_shape: Sequence[int]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Returns the dtype that autocast would cast `x` to for a matrix product, or None."""
    device = "cuda" if x.is_cuda else x.device.type
    if x.dtype is torch.float64 or device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def cast_parameters(
    dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The kernels take both parameters in the input's `dtype`, or both in its compute dtype."""
    if (weight is None or weight.dtype is dtype) and (bias is None or bias.dtype is dtype):
        return weight, bias
    return dtypes.cast(weight, compute_dtype(dtype)), dtypes.cast(bias, compute_dtype(dtype))


class Formula(NamedTuple):
    """The arguments of the layer norm or the RMS norm that a module computes for some input."""

    centered: bool
    shape: Sequence[int]
    weight: Tensor | None
    bias: Tensor | None
    eps: Any  # a number, or for an RMS norm None
    out_dtype: torch.dtype | None
    weight_offset: float = 0.0
    dim: int | None = None

    def apply(self, x: Tensor, save_output: bool = False) -> Tensor:
        centered, shape, weight, bias, eps, out_dtype, weight_offset, dim = self
        norm: Any = layer_norm if centered else rms_norm
        output: Tensor = norm(
            *((x, shape, weight, bias, eps) if centered else (x, shape, weight, eps)),
            out_dtype=out_dtype,
            dim=dim,
            weight_offset=weight_offset,
            save_output=save_output,
        )
        return output


class Norm(Replacement):
    """A subclass overrides `describe`, or `normalize` if its module does more than one norm.

    It also overrides `sample_shape`, unless the module's `normalized_shape` gives that.
    """

    depends_on_shapes = True
    # Inductor does better with the stock primitives, which it fuses with their neighbours.
    runs_when_compiled = False
    # What the stock code adds to the weight before it multiplies by it.
    weight_offset = 0.0
    centered = False  # True for a layer norm

    def describe(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Formula | None:
        """Returns the norm that `normalize` computes. It reads no values of `x`."""
        raise NotImplementedError

    def is_described(self, module: Any) -> bool:
        """Tells whether `describe` covers all that the module does, so that it can be fused."""
        return type(self).normalize is Norm.normalize

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        """Returns the output in `out_dtype`, or in the stock dtype if that is None.

        Returns None for an input on which the kernels would compute something else than the stock
        code does, such as one that the weight would be broadcast against.
        """
        formula = self.describe(module, x, out_dtype)
        return None if formula is None else formula.apply(x, self.saves_output(x))

    def out_dtype(self, x: Tensor) -> torch.dtype | None:
        """Returns the dtype that `low_precision_norms` asks for, or None for the stock dtype."""
        return autocast_dtype(x) if self.settings.low_precision else None

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        """Returns the shape of an input to verify with, without its batch dimension."""
        return tuple(module.normalized_shape)

    def sample_other_inputs(self, x: Tensor) -> dict[str, Tensor]:
        """Returns any further inputs to verify with. `normalize` gets them after `out_dtype`."""
        return {}

    def weight(self, module: NormModule) -> Tensor | None:
        return module.weight

    def saves_output(self, x: Tensor) -> bool:
        """Tells whether to save the output for the backward pass instead of the input.

        Under autocast, the next layer keeps a cast of a float32 output, so nothing would be shared.
        """
        settings = self.settings
        return settings.save_memory and (settings.low_precision or autocast_dtype(x) is None)

    def skip_reason(self, module: NormModule) -> SkipReason | None:
        names = "eps", "variance_epsilon"
        if any(isinstance(getattr(module, name, None), Tensor) for name in names):
            return SkipReason("its eps is a tensor", "make that a float")
        return None

    def _reaches_kernels(self, module: NormModule, x: Tensor) -> bool:
        if not isinstance(x, Tensor) or x.dtype not in FLOATING_DTYPES:
            return False
        if self.runs_when_compiled or routing.runs_eagerly(x):
            return True
        routes = Route.REGISTERED, Route.SHARDED
        return not is_compiling() and routing.route(x, self.weight(module)) in routes

    def run(self, module: NormModule, x: Tensor, *others: object) -> Tensor:
        if (not is_dynamo_compiling() and eager.layer.takes(x)) or self._reaches_kernels(module, x):
            output = self.normalize(module, x, self.out_dtype(x), *others)
            if output is not None:
                return output
        output = self.stock(module, x, *others)
        casts = self.settings.low_precision and isinstance(x, Tensor)
        return self.to_low_precision(output) if casts else output

    def to_low_precision(self, output: Tensor) -> Tensor:
        return output.to(autocast_dtype(output) or output.dtype)

    def compare(self, sample: Sample) -> SkipReason | None:
        """Compares in the module's dtype, and in those that a later cast or autocast may bring."""
        own = [dtype for _, dtype in sample.tensors.values() if dtype in FLOATING_DTYPES]
        pairs = [_FLOAT32, *((dtype, dtype) for dtype in (*own, torch.bfloat16))]
        pairs += [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
        cases = [(_FLOAT32, False), *((pair, True) for pair in dict.fromkeys(pairs))]
        # With an eps of 0, a row of zeros has NaN gradients, on which anomaly detection raises.
        zeros = [] if torch.is_anomaly_enabled() else [0.0]
        parameters = list(sample.tensors)
        for (input_dtype, weight_dtype), training in cases:
            is_float32 = (input_dtype, weight_dtype) == _FLOAT32
            module = sample.build(weight_dtype).train(training)
            sizes = zeros + compare.magnitudes(input_dtype)
            x = compare.random_rows(sizes, self.sample_shape(module), input_dtype)
            others = self.sample_other_inputs(x)
            try:
                stock = compare.step(self.stock, module, x, parameters, **others)
            except RuntimeError:
                if is_float32:
                    raise
                continue  # torch's layer norm refuses most mixes of dtypes
            if is_float32 and self.normalize(module, x, None, *others.values()) is None:
                return SkipReason("there is no kernel for a weight of its shape")
            ours = compare.step(self.run, module, x, parameters, **others)
            _check_results(x, ours, stock, compare.relative_tolerance(input_dtype, weight_dtype))
        return None


def _check_results(x: Tensor, ours: compare.Results, stock: compare.Results, rtol: float) -> None:
    output_size = compare.row_amax(stock.output)
    compare.check("output", ours.output, stock.output, rtol * output_size)
    # In a narrow row the terms of the gradient almost cancel, so their own size counts too.
    term_size = (output_size / compare.row_amax(x)).nan_to_num(0)
    tolerance = rtol * (compare.row_amax(stock.grad_input) + term_size)
    compare.check("gradient", ours.grad_input, stock.grad_input, tolerance)
    compare.check_parameter_grads(ours, stock, rtol)
