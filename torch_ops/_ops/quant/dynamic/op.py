"""Implements fake quantization by a dynamic scheme for each route."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import checks, eager, nested
from torch_ops._core.passes import Tensors
from torch_ops._core.router import Op, serve
from torch_ops._core.sharding import Shards
from torch_ops._core.strides import output_strides
from torch_ops._ops.quant.dynamic import passes, reference
from torch_ops._ops.quant.dynamic.checks import check_input, spread_importance
from torch_ops._ops.quant.dynamic.spec import MIN_MAX, OP, Spec
from torch_ops._ops.quant.precision import rounded


class Call(NamedTuple):
    input: Tensor
    spec: Spec
    scale: Tensor | None
    zero_point: Tensor | None
    amax: Tensor | None
    importance: Tensor | None
    with_qparams: bool  # whether the results include "scale" and "zero_point" beside "output"

    def operands(self) -> tuple[Tensor | None, ...]:
        return self.scale, self.zero_point, self.amax, self.importance


def fake_quantize(
    input: Tensor,
    spec: Spec,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    amax: Tensor | None = None,
    importance: Tensor | None = None,
) -> Tensor:
    """Rounds `input` by a scheme, in groups along its last dimension.

    A `scale` and a `zero_point` are for the rule `GIVEN`, and have the shape
    `spec.shape_of_scales(input)`. An `amax` has the shape that `spread_over_leading` gives it. An
    `importance` is as `spread_importance` takes it.
    """
    if importance is not None:
        importance = spread_importance(importance, input)
    if not is_dynamo_compiling():
        output: Tensor | None = eager.layer.dynamic(
            input, spec, scale, zero_point, None, amax, importance
        )
        if output is not None:
            return output
    return serve(DYNAMIC, Call(input, spec, scale, zero_point, amax, importance, False))["output"]


def fake_quantize_with_qparams(input: Tensor, spec: Spec) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds a tensor that is not nested, and also returns each group's scale and zero point."""
    if not is_dynamo_compiling():
        served = eager.layer.dynamic(input, spec, None, None, True, None, None)
        if served is not None:
            output, scale, zero_point = served
            return output, scale, zero_point
    results = serve(DYNAMIC, Call(input, spec, None, None, None, None, True))
    return results["output"], results["scale"], results["zero_point"]


def _on_kernels(call: Call, is_eager: bool) -> Tensors:
    input, spec, scale, zero_point = call.input, call.spec, call.scale, call.zero_point
    strides = output_strides(input)
    with_mask = bool(
        input.requires_grad
        and torch.is_grad_enabled()
        and not (passes.requires_grad(scale, zero_point) or spec.passes_every_gradient())
        and spec.scale_rule != MIN_MAX
        and spec.tile_rows is None
        and strides[-1:] == (1,)
        and (spec.group_size or input.shape[-1]) % 8 == 0  # A group must fill whole bytes.
    )
    args = passes.Forward(
        input,
        scale,
        zero_point,
        call.amax,
        call.importance,
        strides,
        with_mask,
        call.with_qparams,
        spec,
    )
    return passes.FORWARD(args, is_eager)


def _reference(call: Call) -> Tensors:
    input, spec = call.input, call.spec
    results = {"output": reference.fake_quantize(input, spec, *call.operands())}
    if call.with_qparams:
        qparams = reference.find_qparams(reference.in_groups(rounded(input), spec), spec)
        assert qparams.zero_point is not None
        results["scale"] = qparams.scale.squeeze(-1)
        results["zero_point"] = qparams.zero_point.squeeze(-1)
    return results


def shards_of(input: Tensor, spec: Spec, amax: Tensor | None) -> Shards:
    """Returns a sharding in which each process has all the elements that its scales depend on."""
    if passes.needs_range(amax, spec):
        return Shards(input, range(input.ndim))
    if spec.tile_rows is not None:
        return Shards(input, [input.ndim - 2, input.ndim - 1])
    if spec.needs_whole_rows():
        return Shards(input, [input.ndim - 1])
    return Shards(input, group_size=spec.group_size)


def local_operand(shards: Shards, tensor: Tensor | None) -> Tensor | None:
    """Returns this process's part of one of a call's `operands`, as a contiguous tensor."""
    local = shards.parameter(tensor)
    return None if local is None else local.contiguous()


def _on_shards(call: Call) -> Tensors:
    spec, shards = call.spec, shards_of(call.input, call.spec, call.amax)
    if call.with_qparams:
        output, scale, zero_point = fake_quantize_with_qparams(shards.local(call.input), spec)
        shape = spec.shape_of_scales(call.input)
        return {
            "output": shards.join(output),
            "scale": shards.join(scale, shape),
            "zero_point": shards.join(zero_point, shape),
        }
    operands = [local_operand(shards, t) for t in call.operands()]
    return {"output": shards.join(fake_quantize(shards.local(call.input), spec, *operands))}


def _on_components(call: Call) -> Tensors:
    input, spec, amax = call.input, call.spec, call.amax
    if passes.needs_range(amax, spec) and not nested.is_one_block(input):
        checks.reject(
            OP, "a scale for the whole tensor needs a nested input to be jagged, with no holes"
        )
    if spec.tile_rows is not None and input.ndim < 4:
        checks.reject(
            OP, "a block must lie within the last two dimensions of a nested input of four or more"
        )
    operands = call.operands()
    return {"output": nested.map_components(lambda x: fake_quantize(x, spec, *operands), input)}


DYNAMIC: Op[Call, Tensors] = Op(
    other_tensors=Call.operands,
    check=lambda call, route: check_input(OP, call.input, call.spec),
    on_kernels=_on_kernels,
    reference=_reference,
    stock=_reference,  # Torch has no op of its own for these schemes.
    on_shards=_on_shards,
    on_components=_on_components,
)
