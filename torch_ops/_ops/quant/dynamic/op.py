"""Describes the dynamic schemes to the router."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import checks, eager, nested
from torch_ops._core.router import Op, serve
from torch_ops._core.sharding import Shards
from torch_ops._ops.quant.dynamic import passes, reference
from torch_ops._ops.quant.dynamic.checks import check_input
from torch_ops._ops.quant.dynamic.spec import MIN_MAX, OP, Spec
from torch_ops._ops.quant.precision import rounded
from torch_ops._ops.quant.static.passes import output_strides


class Call(NamedTuple):
    """Its result is the output, or `with_found` also each group's scale and zero point.

    Those have the shape that the spec says, as do a `scale` and a `zero_point` that are given.
    An `amax` is as `spread_over_leading` returns it.
    """

    input: Tensor
    spec: Spec
    scale: Tensor | None
    zero_point: Tensor | None
    amax: Tensor | None
    with_found: bool


def fake_quantize(
    input: Tensor,
    spec: Spec,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    with_found: bool = False,
    amax: Tensor | None = None,
) -> Any:
    if not is_dynamo_compiling():
        results = eager.layer.dynamic(input, spec, scale, zero_point, with_found or None, amax)
        if results is not None:
            return results
    return serve(DYNAMIC, Call(input, spec, scale, zero_point, amax, with_found))


def _on_kernels(call: Call, is_eager: bool) -> Any:
    input, spec, scale, zero_point, amax, with_found = call
    strides = output_strides(input)
    with_mask = bool(
        input.requires_grad
        and torch.is_grad_enabled()
        and not (passes.learns(scale, zero_point) or spec.passes_every_gradient())
        and spec.scale_rule != MIN_MAX
        and spec.tile_rows is None
        and strides[-1:] == (1,)
        and (spec.group_size or input.shape[-1]) % 8 == 0  # a group must fill whole bytes
    )
    found = passes.FORWARD(
        is_eager, input, scale, zero_point, amax, strides, with_mask, with_found, spec
    )
    return (found["output"], found["scale"], found["zero_point"]) if with_found else found["output"]


def _reference(call: Call) -> Any:
    output = reference.fake_quantize(*call[:5])
    if not call.with_found:
        return output
    x = reference.in_groups(rounded(call.input), call.spec)
    found: Any = reference.find_qparams(x, call.spec)
    return output, found.scale.squeeze(-1), found.zero_point.squeeze(-1)


def shards_of(input: Tensor, spec: Spec, amax: Tensor | None) -> Shards:
    """In which each process has all that its scales depend on."""
    if spec.per_tensor and amax is None:
        return Shards(input, range(input.ndim))
    if spec.tile_rows is not None:
        return Shards(input, [input.ndim - 2, input.ndim - 1])
    if spec.needs_whole_rows():
        return Shards(input, [input.ndim - 1])
    return Shards(input, group_size=spec.group_size)


def local_amax(shards: Shards, amax: Tensor | None) -> Tensor | None:
    local = shards.parameter(amax)
    return None if local is None else local.contiguous()


def _on_shards(call: Call) -> Any:
    input, spec, scale, zero_point, amax, with_found = call
    shards = shards_of(input, spec, amax)
    given = [t if t is None else t.contiguous() for t in map(shards.parameter, (scale, zero_point))]
    results = fake_quantize(
        shards.local(input), spec, given[0], given[1], with_found, local_amax(shards, amax)
    )
    if not with_found:
        return shards.join(results)
    shape = spec.shape_of_scales(input)
    return shards.join(results[0]), *(shards.join(tensor, shape) for tensor in results[1:])


def _on_components(call: Call) -> Tensor:
    input, spec, amax = call.input, call.spec, call.amax
    if spec.per_tensor and amax is None and not nested.is_one_block(input):
        checks.reject(
            OP, "a scale for the whole tensor needs a nested input to be jagged, with no holes"
        )
    if spec.tile_rows is not None and input.ndim < 4:
        checks.reject(
            OP, "a block must lie within the last two dimensions of a nested input of four or more"
        )
    return nested.map_components(lambda x: fake_quantize(x, spec, amax=amax), input)


DYNAMIC = Op(
    lambda call: (call.scale, call.zero_point, call.amax),
    lambda call, _: check_input(OP, call.input, call.spec),
    _on_kernels,
    _reference,
    _reference,  # torch has no op of its own for these
    _on_shards,
    _on_components,
)
