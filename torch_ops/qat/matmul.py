"""Multiplies an input by a rounded weight, and differentiates that product.

The backward pass rounds the weight again, so that no second copy of it is kept meanwhile.
csrc/eager/linear.h does the same in C++ for a weight without adapters.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from torch_ops._core import eager, routing, sharding
from torch_ops._core.routing import is_expanded
from torch_ops._ops.quant.dynamic.linear import weight_gradient
from torch_ops.qat.merging import Adapter, merged, with_gains
from torch_ops.qat.modules import placement
from torch_ops.qat.quantizers import WeightQuantizer


class _Saved(NamedTuple):
    """What the backward pass needs."""

    input: Tensor | None  # None if neither the weight nor an adapter is trained
    rounded: Tensor | None  # None if it is to be made again from the following
    weight: Tensor | None  # None if neither that nor DoRA needs it
    amax: Tensor | None
    quantizer: WeightQuantizer | None
    adapters: Sequence[Adapter]


class _Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    factors: list[Tensor | None]  # for the `a`, the `b` and the `gain` of each adapter in turn


def _rounded_in_checkpoint(
    quantizer: WeightQuantizer, weight: Tensor, adapters: Sequence[Adapter]
) -> Tensor:
    """Rounds in a compiled graph, which would keep whatever is computed outside a checkpoint."""

    def remake(weight: Tensor, amax: Tensor | None, *adapters: Adapter) -> Tensor:
        whole = merged(weight, adapters)
        return quantizer.round(whole, quantizer.amax_of(whole) if adapters else amax)

    amax = None if adapters else quantizer.amax_of(weight)
    rounded: Tensor = checkpoint(remake, weight, amax, *adapters, use_reentrant=False)
    return rounded


def _rounded_again(saved: _Saved) -> Tensor:
    """Returns the weight that the forward pass multiplied by."""
    rounded = saved.rounded
    if rounded is None:
        assert saved.weight is not None and saved.quantizer is not None
        constants = saved.adapters
        if torch.is_grad_enabled():
            constants = [adapter.detached() for adapter in constants]
        rounded = saved.quantizer.round(merged(saved.weight, constants), saved.amax)
    if saved.adapters and torch.is_grad_enabled() and not is_compiling():
        # For a second derivative, add zeros that carry the adapters' straight-through gradient.
        weight = rounded if saved.weight is None else saved.weight  # Only DoRA needs its values.
        whole = merged(weight.detach(), saved.adapters).to(rounded.dtype)
        rounded = rounded + (whole - whole.detach())
    return rounded


def _outputs_before_gain(inputs: Tensor, weight: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """Multiplies by the adapted weight, unrounded and without the gain of the last adapter."""
    outputs, gain = linear(inputs, weight.to(inputs.dtype)), None
    for adapter in adapters:
        outputs = outputs if gain is None else (outputs * gain).to(inputs.dtype)
        a, b, gain = adapter.a.to(inputs.dtype), adapter.b.to(inputs.dtype), adapter.gain
        outputs = torch.addmm(outputs, linear(inputs, a), b.t(), alpha=adapter.scaling)
    return outputs


def _adapter_gradients(rows: Tensor, inputs: Tensor, saved: _Saved) -> list[Tensor | None]:
    """Goes back through the adapters, given the gradient of the output as a matrix of `rows`."""
    grads: list[Tensor | None] = []
    for index in reversed(range(len(saved.adapters))):
        adapter, grad_gain = saved.adapters[index], None
        if adapter.gain is not None:
            assert saved.weight is not None
            outputs = _outputs_before_gain(inputs, saved.weight, saved.adapters[: index + 1])
            grad_gain = (rows * outputs.to(adapter.gain.dtype)).sum(0)
            rows = (rows * adapter.gain).to(rows.dtype)
        a, b, scaling = adapter.a.to(rows.dtype), adapter.b.to(rows.dtype), adapter.scaling
        # With a beta of 0, the first argument only gives the shape.
        grad_a = torch.addmm(a, rows.mm(b).t(), inputs, beta=0, alpha=scaling)
        grad_b = torch.addmm(b, rows.t(), linear(inputs, a), beta=0, alpha=scaling)
        grads = [grad_a, grad_b, grad_gain, *grads]
    return grads


def _gradients(grad: Tensor, needs: Sequence[bool], saved: _Saved) -> _Gradients:
    """Runs the backward pass. Every step is differentiable, which gives the higher derivatives."""
    needs_input, needs_weight, needs_bias = needs
    grad_input, grad_weight, grad_factors = None, None, []
    rows = grad.reshape(-1, grad.shape[-1])
    if needs_input:
        rounded = _rounded_again(saved)
        grad_input = rows.mm(rounded).view(*grad.shape[:-1], rounded.shape[1])
    if saved.input is not None:
        inputs = saved.input.reshape(-1, saved.input.shape[-1])
        grad_weight = weight_gradient(rows, inputs, saved.weight) if needs_weight else None
        grad_factors = _adapter_gradients(rows, inputs, saved)
    return _Gradients(grad_input, grad_weight, rows.sum(0) if needs_bias else None, grad_factors)


class _Product(torch.autograd.Function):
    """Computes `linear(input, rounded, bias)`. Given a `quantizer`, it does not save `rounded`.

    The adapters get their straight-through gradient from products of their own small rank, so no
    gradient is formed for a frozen weight. Autograd sees only tensors that are passed one by one,
    which is why the adapters arrive as `scalings` and `factors`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        rounded: Tensor,
        bias: Tensor | None,
        quantizer: WeightQuantizer | None,
        weight: Tensor | None,
        amax: Tensor | None,
        scalings: Sequence[float],
        *factors: Tensor | None,
    ) -> Tensor:
        ctx.quantizer, ctx.scalings = quantizer, scalings
        needs_input = rounded.requires_grad or len(factors) > 0
        kept = rounded if quantizer is None else None
        ctx.save_for_backward(input if needs_input else None, kept, weight, amax, *factors)
        output = linear(input, rounded, bias)
        # The output may be a view, which autograd would not let anyone change in place.
        return output if is_compiling() else output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, rounded, weight, amax, *factors = ctx.saved_tensors
        adapters = [Adapter(s, *factors[3 * n : 3 * n + 3]) for n, s in enumerate(ctx.scalings)]
        saved = _Saved(input, rounded, weight, amax, ctx.quantizer, adapters)
        found = _gradients(grad, ctx.needs_input_grad[:3], saved)
        return found.input, found.weight, found.bias, None, None, None, None, *found.factors


def _product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantizer: WeightQuantizer,
    adapters: Sequence[Adapter],
) -> Tensor:
    # In these cases there is no backward pass, or torch must see the plain operations.
    uses_stock_autograd = (
        not torch.is_grad_enabled()
        or routing.is_transformed()
        or routing.is_exporting()
        or x.is_nested
    )
    constants = adapters if uses_stock_autograd else [each.detached() for each in adapters]
    amax = None
    if is_compiling() and not uses_stock_autograd:
        rounded = _rounded_in_checkpoint(quantizer, weight, constants)
    else:
        whole = merged(weight, constants)
        amax = quantizer.amax_of(whole)
        if not adapters and not is_compiling() and quantizer.derives_scales:
            rule = quantizer.spec, amax, quantizer.importance_for(weight)
            served: Tensor | None = eager.layer.rounded_linear(x, weight, bias, *rule)
            if served is not None:
                return served
        rounded = quantizer.round(whole, amax)
    if routing.is_sharded(rounded):  # A scale that spans several shards has gathered the weight.
        rounded = sharding.placed_like(rounded, weight)
    if uses_stock_autograd:
        return linear(x, rounded, bias)
    # Under autocast, torch's own layer keeps the cast copy of its weight, so the weight may change
    # before the backward pass. This one does the same.
    keeps_rounded = is_compiling() or rounded.dtype is not x.dtype
    if keeps_rounded and not adapters:
        return linear(x, rounded, bias)
    needs_weight = not keeps_rounded or any(adapter.gain is not None for adapter in adapters)
    sources = None if keeps_rounded else quantizer, weight if needs_weight else None, amax
    scalings = tuple([adapter.scaling for adapter in adapters])
    factors = [factor for adapter in adapters for factor in (adapter.a, adapter.b, adapter.gain)]
    rounded = rounded.to(x.dtype) if keeps_rounded else rounded
    output: Tensor = _Product.apply(x, rounded, bias, *sources, scalings, *factors)
    return output


def _adapter_output(x: Tensor, weight: Tensor, adapter: Adapter) -> Tensor:
    """Returns what an adapter adds to the output of an unrounded layer, without merging it."""
    output = linear(linear(x.to(adapter.a.dtype), adapter.a), adapter.b) * adapter.scaling
    if adapter.gain is None:
        return output
    with placement.saving_no_view_of(weight):
        unadapted = linear(x.to(weight.dtype), weight)
    return output * adapter.gain + unadapted * (adapter.gain - 1)


def _with_dropout(output: Tensor, x: Tensor, weight: Tensor, adapter: Adapter) -> Tensor:
    """Turns the output of the merged weight into one whose adapter has seen `dropout(x)`.

    The adapter is linear, and the merged weight has already applied it to `x`. What is missing is
    its output for `dropout(x) - x`, whose mean is zero.
    """
    if adapter.dropout is None:
        return output
    x = x.to(adapter.a.dtype)
    return (output + _adapter_output(adapter.dropout(x) - x, weight, adapter)).to(output.dtype)


def _per_sample_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantizer: WeightQuantizer,
    adapters: Sequence[Adapter],
) -> Tensor:
    """Serves `call_for_per_sample_grads`, whose weights work only with torch's own `linear`.

    So `linear` runs beside the rounded product. It adds zeros to the output, and gives the
    parameters their gradients, which do not depend on the weight's value.
    """
    if is_expanded(weight) and not quantizer.spec.passes_every_gradient():
        raise NotImplementedError(
            f"torch_ops.qat: call_for_per_sample_grads cannot follow {quantizer.scheme}, which "
            "changes the gradient: use torch.func.vmap"
        )
    values = [Adapter(each.scaling, each.a.data, each.b.data) for each in adapters]
    output = _product(x, weight.data, None if bias is None else bias.data, quantizer, values)
    x = x.detach()
    stock = linear(x, weight, bias)
    for adapter in adapters:
        stock = stock + _adapter_output(x, weight, adapter).to(stock.dtype)
    return output + (stock - stock.detach())


def weight_to_keep(
    weight: Tensor, adapters: Sequence[Adapter], quantizer: WeightQuantizer
) -> Tensor:
    """Returns the very tensor that `rounded_linear` would multiply by now, without a gradient."""
    whole = merged(weight, with_gains(weight, adapters))
    rounded = quantizer.round(whole, quantizer.amax_of(whole))
    return rounded.to(_autocast_dtype(weight, weight.device.type) or weight.dtype)


def _autocast_dtype(weight: Tensor, device: str) -> torch.dtype | None:
    may_cast = weight.dtype is not torch.float64 and device != "meta"
    is_cast = may_cast and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else None


def rounded_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapters: Sequence[Adapter],
    quantizer: WeightQuantizer,
    round_input: Callable[[Tensor], Tensor],
    kept: Tensor | None = None,
) -> Tensor:
    """Computes `linear(round_input(input), Q(weight + adapters), bias)`.

    Under autocast the input is cast before it is rounded, and the weight after it is rounded.
    `kept` is a result of `weight_to_keep`, which takes the place of `Q(weight + adapters)`.
    """
    is_per_sample, is_plain = is_expanded(weight) or is_expanded(bias), True
    for adapter in adapters:
        is_per_sample = is_per_sample or is_expanded(adapter.a) or is_expanded(adapter.b)
        is_plain = is_plain and adapter.magnitude is None and adapter.dropout is None
    if adapters and routing.is_sharded(weight):  # PEFT shards only one of A and B.
        adapters = [adapter.on_mesh_of(weight) for adapter in adapters]
    if (dtype := _autocast_dtype(weight, input.device.type)) is not None:
        input = input.to(dtype)
        bias = bias if bias is None or is_per_sample else bias.to(input.dtype)
    multiply = _per_sample_product if is_per_sample else _product
    x = round_input(input)
    adapters = adapters if is_plain else with_gains(weight, adapters)
    output = (
        multiply(x, weight, bias, quantizer, adapters) if kept is None else linear(x, kept, bias)
    )
    for adapter in () if is_plain else adapters:
        output = _with_dropout(output, x, weight, adapter)
    return output
