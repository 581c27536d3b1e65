"""Picks what serves a call of a dynamic scheme."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._core import checks, nested, routing
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops.dynamic import autograd, ops, reference
from torch_ops.dynamic.spec import OP, Spec, check_input


def runs_eagerly(
    input: Tensor, scale: Tensor | None = None, zero_point: Tensor | None = None
) -> bool:
    return routing.runs_eagerly(input, scale, zero_point) and input.layout is torch.strided


def fake_quantize(
    input: Tensor,
    spec: Spec,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    with_found: bool = False,
) -> tuple[Tensor, Any]:
    """The output and, `with_found`, the scales and the zero points that an integer scheme found.

    Those have the shape that the spec says, as do a `scale` and a `zero_point` that are given.
    """
    if runs_eagerly(input, scale, zero_point):
        found = ops.allocate_found(input, spec) if with_found else ops.NOT_WANTED
        return autograd.on_kernels(input, spec, found, scale, zero_point), found

    if input.is_nested:
        if spec.per_tensor and not nested.is_one_block(input):
            checks.reject(OP, "per_tensor needs a nested input to be jagged, with no holes")
        return nested.map_components(lambda x: fake_quantize(x, spec)[0], input), ops.NOT_WANTED
    check_input(input, spec)
    route = routing.route(input, scale, zero_point)
    if route is Route.SHARDED:
        return _on_shards(input, spec, scale, zero_point, with_found)
    if route is not Route.REGISTERED:  # torch has no op of its own for these
        found = reference.find_qparams(input, spec) if with_found else ops.NOT_WANTED
        return reference.fake_quantize(input, spec, scale, zero_point), found
    strides = torch.empty_like(input, device="meta").stride()
    learns = any(t is not None and t.requires_grad for t in (scale, zero_point))
    has_grad = input.requires_grad and torch.is_grad_enabled()
    with_mask = bool(has_grad and autograd.uses_mask(input, strides, spec, learns))
    results = ops.registered_forward(
        input, scale, zero_point, strides, with_mask, with_found, *spec
    )
    return results[0], results[-2:] if with_found else ops.NOT_WANTED


def _on_shards(
    input: Tensor, spec: Spec, scale: Tensor | None, zero_point: Tensor | None, with_found: bool
) -> tuple[Tensor, Any]:
    if spec.per_tensor:
        shards = Shards(input, range(input.ndim))
    elif spec.needs_whole_rows():
        shards = Shards(input, [input.ndim - 1])
    else:
        shards = Shards(input, group_size=spec.group_size)
    given = [t if t is None else t.contiguous() for t in map(shards.parameter, (scale, zero_point))]
    output, found = fake_quantize(shards.local(input), spec, given[0], given[1], with_found)
    if with_found:
        found = [shards.join(tensor, spec.shape_of_scales(input)) for tensor in found]
    return shards.join(output), found
