"""Implements `quantize`, which returns codes and scales, for each route. It has no gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native
from torch_ops._core.passes import Allocator, Allocators, Pass, Tensors
from torch_ops._core.router import Op, serve
from torch_ops._ops.quant.dynamic import codes, op, passes, reference
from torch_ops._ops.quant.dynamic.checks import check_input, check_packable, spread_importance
from torch_ops._ops.quant.dynamic.spec import Spec

OP = "quantize"


class Call(NamedTuple):
    """The operands of both the op and its pass."""

    input: Tensor
    amax: Tensor | None
    importance: Tensor | None
    spec: Spec

    def layouts(self) -> codes.Layouts:
        return codes.layouts(self.input, self.spec, self.amax)


def quantize(
    input: Tensor, spec: Spec, amax: Tensor | None, importance: Tensor | None = None
) -> Tensors:
    """Returns contiguous tensors with the names, shapes and dtypes that `codes.layouts` gives."""
    input = input.detach()
    if spec.after_float8:
        input = op.fake_quantize(input, reference.FLOAT8_STAGE)
        spec = spec._replace(after_float8=False)
    if importance is not None:
        importance = spread_importance(importance, input)
    return serve(QUANTIZE, Call(input, amax, importance, spec))


def _results(call: Call) -> Allocators:
    check_input(OP, call.input, call.spec)
    check_packable(OP, call.input, call.spec)

    def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Allocator:
        # The native op takes every dtype of one byte as uint8.
        stored = torch.uint8 if dtype.itemsize == 1 else dtype
        return lambda: call.input.new_empty(shape, dtype=stored)

    return {name: allocator(shape, dtype) for name, (shape, dtype) in call.layouts().items()}


def _launch(call: Call, results: Tensors) -> None:
    tensors = call.input, passes.find_range(call.input, call.amax, call.spec), call.amax
    written = map(results.get, ("codes", "scales", "zero_points", "global_scale"))
    native.codes_into(*tensors, call.importance, *passes.native_fields(call.spec), *written)


PASS = Pass(
    "_quantize",
    Call,
    _results,
    _launch,
    inlines=lambda call: not passes.needs_range(call.amax, call.spec),
)


def _zeros(call: Call) -> Tensors:
    """Serves an empty input. Its scales are 0, or the least value that their dtype holds."""
    layouts = call.layouts().items()
    return {name: call.input.new_zeros(shape, dtype=dtype) for name, (shape, dtype) in layouts}


def _on_kernels(call: Call, is_eager: bool) -> Tensors:
    if call.input.numel() == 0:
        return _zeros(call)
    results = PASS(call, is_eager)
    return {name: results[name].view(dtype) for name, (_, dtype) in call.layouts().items()}


def _reference(call: Call) -> Tensors:
    if call.input.numel() == 0:
        return _zeros(call)
    return codes.encode(call.input, call.spec, call.amax, call.importance)


def _on_shards(call: Call) -> Tensors:
    # All results are joined with the input's sharding, which a scale for the whole tensor does not
    # have. So a scheme with such a scale gathers its input, even if an `amax` is given.
    shards = op.shards_of(call.input, call.spec, None)
    amax, importance = (op.local_operand(shards, t) for t in (call.amax, call.importance))
    results = quantize(shards.local(call.input), call.spec, amax, importance)
    return {name: shards.join(results[name], shape) for name, (shape, _) in call.layouts().items()}


QUANTIZE: Op[Call, Tensors] = Op(
    other_tensors=lambda call: (call.amax, call.importance),
    check=lambda call, route: None,  # The public function checks, and names the caller's `dim`.
    on_kernels=_on_kernels,
    reference=_reference,
    stock=_reference,
    on_shards=_on_shards,
)
