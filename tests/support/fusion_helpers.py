"""Compares the group, gated and broadcasting norms with torch's own ops in float64."""

import torch
import torch.nn.functional as F
from helpers import native_calls, with_grads

import torch_ops


def noise(shape, dtype, device, scale=1.0, mean=0.0):
    return (torch.randn(tuple(shape), device=device, dtype=torch.float64) * scale + mean).to(dtype)


def check_step(ours, exact, operands, *grads, ulps=16, slack=0.0):
    """Checks the outputs and the gradients of `ours` against those of `exact` in float64.

    An element may be off by one rounding to its dtype, plus `ulps` ulps of the tensor's largest
    element. Returns the results, and how often each native op ran.
    """
    tensors = [t for t in (*operands, *grads) if t is not None]
    before = [t.clone() for t in tensors]
    calls, results = native_calls(lambda: with_grads(ours, operands, *grads))
    assert all(map(torch.equal, before, tensors)), "an operand was changed"
    plain = ours(*operands)
    assert torch.equal(plain[0] if isinstance(plain, tuple) else plain, results[0])
    wide = [t if t is None else t.double() for t in operands]
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=False)]
    eps = torch.finfo(torch.promote_types(operands[0].dtype, torch.float32)).eps
    for index, pair in enumerate(zip(results, with_grads(exact, wide, *grads), strict=True)):
        actual, expected = pair
        assert actual.shape == expected.shape
        terms = operands[0].numel() / actual.numel()  # terms in each sum of a parameter's gradient
        info, largest = torch.finfo(actual.dtype), expected.abs().max().clamp_min(terms**0.5)
        allowed = (
            info.eps / 2 * expected.abs().clamp_min(info.tiny) + (ulps * eps + slack) * largest
        )
        share = ((actual.double() - expected).abs() / allowed).max()
        assert share <= 1, f"result {index} is off by {share:.3g} times what is allowed"
    return results, calls


def exact_norm(x, axes, weight, bias, eps, offset=0.0, centered=True):
    for _ in range(2 * centered):  # the second pass removes the first mean's rounding error
        x = x - x.mean(axes, keepdim=True)
    x = x * (x.square().mean(axes, keepdim=True) + eps).rsqrt()
    x = x if weight is None else x * (weight + offset)
    return x if bias is None else x + bias


def check_group(x, groups, weight, bias, grad, eps=1e-5, ulps=16, **keywords):
    def exact(x, weight, bias):
        normal = exact_norm(x.reshape(len(x), groups, -1), -1, None, None, eps).view(x.shape)
        output = normal.movedim(1, -1) * (1 if weight is None else weight)
        output = (output + (0 if bias is None else bias)).movedim(-1, 1)
        return F.silu(output) if keywords.get("activation") else output

    def ours(x, weight, bias):
        return torch_ops.group_norm(x, groups, weight, bias, eps, **keywords)

    results, calls = check_step(ours, exact, [x, weight, bias], grad, ulps=ulps)
    assert set(calls) == {"group_norm", "group_norm_backward"}
    return results


def check_gated(x, gate, weight, grad, dims=1, eps=1e-5, ulps=16, **keywords):
    def exact(x, gate, weight):
        gate = gate.sigmoid() if keywords.get("activation") == "sigmoid" else F.silu(gate)
        first, offset = keywords.get("gate_first"), keywords.get("weight_offset", 0.0)
        axes = list(range(-dims, 0))
        output = exact_norm(x * gate if first else x, axes, weight, None, eps, offset, False)
        return output if first else output * gate

    def ours(x, gate, weight):
        return torch_ops.gated_rms_norm(x, gate, x.shape[-dims:], weight, eps, **keywords)

    return check_step(ours, exact, [x, gate, weight], grad, ulps=ulps)


def check_rows(
    op, x, weight, bias, grad, residual=None, dim=None, eps=1e-5, ulps=16, slack=0.0, **keywords
):
    """Checks a layer or RMS norm over one dimension. With `residual`, both outputs get `grad`."""
    centered, axis = op == "layer_norm", -1 if dim is None else dim

    def spread(parameter):
        is_flat = parameter is not None and parameter.ndim == 1
        return parameter.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if is_flat else parameter

    def exact(input, addend, weight, bias):
        if addend is not None:
            input = input + addend
            input = input + ((x + residual).double() - input).detach()
        offset = keywords.get("weight_offset", 0.0)
        output = exact_norm(input, axis, spread(weight), spread(bias), eps, offset, centered)
        return output if addend is None else (output, input)

    def ours(input, addend, weight, bias):
        terms, name = ([input], op) if addend is None else ([input, addend], f"add_{op}")
        parameters = [weight, bias] if centered else [weight]
        return getattr(torch_ops, name)(
            *terms, [x.shape[axis]], *parameters, eps, dim=dim, **keywords
        )

    operands, grads = (
        [x, residual, weight, bias if centered else None],
        [grad] * (1 + (residual is not None)),
    )
    return check_step(ours, exact, operands, *grads, ulps=ulps, slack=slack)
