"""Describes the dynamic schemes to the router."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import checks, eager, nested
from torch_ops._core.router import Op, serve
from torch_ops._core.sharding import Shards
from torch_ops.dynamic import passes, reference
from torch_ops.dynamic.spec import OP, Spec, check_input
from torch_ops.quant.passes import output_strides


class Call(NamedTuple):
    """Its result is the output, or `with_found` also each group's scale and zero point.

    Those have the shape that the spec says, as do a `scale` and a `zero_point` that are given.
    """

    input: Tensor
    spec: Spec
    scale: Tensor | None
    zero_point: Tensor | None
    with_found: bool


def fake_quantize(
    input: Tensor,
    spec: Spec,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    with_found: bool = False,
) -> Any:
    if not is_dynamo_compiling():
        results = eager.layer.dynamic(input, spec, scale, zero_point, with_found or None)
        if results is not None:
            return results
    return serve(DYNAMIC, Call(input, spec, scale, zero_point, with_found))


def _on_kernels(call: Call, is_eager: bool) -> Any:
    input, spec, scale, zero_point, with_found = call
    strides = output_strides(input)
    with_mask = bool(
        input.requires_grad
        and torch.is_grad_enabled()
        and not (passes.learns(scale, zero_point) or spec.passes_every_gradient())
        and spec.scale_rule != reference.MIN_MAX
        and strides[-1:] == (1,)
        and (spec.group_size or input.shape[-1]) % 8 == 0  # a group must fill whole bytes
    )
    found = passes.FORWARD(is_eager, input, scale, zero_point, strides, with_mask, with_found, spec)
    return (found["output"], found["scale"], found["zero_point"]) if with_found else found["output"]


def _reference(call: Call) -> Any:
    output = reference.fake_quantize(*call[:4])
    return (output, *reference.find_qparams(call.input, call.spec)) if call.with_found else output


def _on_shards(call: Call) -> Any:
    input, spec, scale, zero_point, with_found = call
    if spec.per_tensor:
        shards = Shards(input, range(input.ndim))
    elif spec.needs_whole_rows():
        shards = Shards(input, [input.ndim - 1])
    else:
        shards = Shards(input, group_size=spec.group_size)
    given = [t if t is None else t.contiguous() for t in map(shards.parameter, (scale, zero_point))]
    results = fake_quantize(shards.local(input), spec, given[0], given[1], with_found)
    if not with_found:
        return shards.join(results)
    shape = spec.shape_of_scales(input)
    return shards.join(results[0]), *(shards.join(tensor, shape) for tensor in results[1:])


def _on_components(call: Call) -> Tensor:
    if call.spec.per_tensor and not nested.is_one_block(call.input):
        checks.reject(OP, "per_tensor needs a nested input to be jagged, with no holes")
    return nested.map_components(lambda x: fake_quantize(x, call.spec), call.input)


DYNAMIC = Op(
    lambda call: (call.scale, call.zero_point),
    lambda call, _: check_input(call.input, call.spec),
    _on_kernels,
    _reference,
    _reference,  # torch has no op of its own for these
    _on_shards,
    _on_components,
)
