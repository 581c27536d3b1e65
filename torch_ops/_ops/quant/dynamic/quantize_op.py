"""Describes `quantize` to the router, and its pass on the kernels. It has no gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native
from torch_ops._core.passes import Allocators, Pass, Tensors
from torch_ops._core.router import Op, serve
from torch_ops._ops.quant.dynamic import codes, op, passes, reference
from torch_ops._ops.quant.dynamic.checks import check_input, check_packable
from torch_ops._ops.quant.dynamic.spec import SCHEMA, Spec

OP = "quantize"
_RESULTS = "codes", "scales", "zero_points", "global_scale"


class Call(NamedTuple):
    input: Tensor
    spec: Spec
    amax: Tensor | None


def quantize(input: Tensor, spec: Spec, amax: Tensor | None) -> Tensors:
    """The results are contiguous, and as `codes.layouts` lists them."""
    input = input.detach()
    if spec.after_float8:
        input, spec = (
            op.fake_quantize(input, reference.FLOAT8_STAGE),
            spec._replace(after_float8=False),
        )
    found: Tensors = serve(QUANTIZE, Call(input, spec, amax))
    return found


def _results(input: Tensor, amax: Tensor | None, spec: Spec) -> Allocators:
    """The native op takes every dtype of one byte as uint8."""
    check_input(OP, input, spec)
    check_packable(OP, input, spec)
    return {
        name: lambda shape=shape, dtype=dtype: input.new_empty(
            shape, dtype=torch.uint8 if dtype.itemsize == 1 else dtype
        )
        for name, (shape, dtype) in codes.layouts(input, spec, amax).items()
    }


def _launch(to: Tensors, input: Tensor, amax: Tensor | None, spec: Spec) -> None:
    whole = passes.range_for(input, amax, spec), amax
    native.codes_into(input, *whole, *spec[:-1], *map(to.get, _RESULTS))


PASS = Pass(
    f"_quantize(Tensor input, Tensor? amax, {SCHEMA})",
    Spec,
    _results,
    _launch,
    lambda *_, **__: None,
    inlines=lambda _, amax, spec: passes.needs_no_range(amax, spec),
)


def _on_kernels(call: Call, is_eager: bool) -> Tensors:
    if call.input.numel() == 0:
        return _of_nothing(call)
    found = PASS(is_eager, call.input, call.amax, call.spec)
    return {name: found[name].view(dtype) for name, (_, dtype) in codes.layouts(*call).items()}


def _reference(call: Call) -> Tensors:
    return _of_nothing(call) if call.input.numel() == 0 else codes.encode(*call)


def _of_nothing(call: Call) -> Tensors:
    """A range without elements has a scale of 0, or the least that its dtype holds."""
    layouts = codes.layouts(*call).items()
    return {name: call.input.new_zeros(shape, dtype=dtype) for name, (shape, dtype) in layouts}


def _on_shards(call: Call) -> Any:
    input, spec, amax = call
    # Scales that go by `amax` are sharded only where it varies, so the input is gathered.
    shards = op.shards_of(input, spec, None)
    found = quantize(shards.local(input), spec, op.local_amax(shards, amax))
    return {
        name: shards.join(found[name], shape) for name, (shape, _) in codes.layouts(*call).items()
    }


QUANTIZE = Op(
    lambda call: (call.amax,),
    lambda *_: None,  # the public function has checked, with the caller's `dim`
    _on_kernels,
    _reference,
    _reference,
    _on_shards,
)
