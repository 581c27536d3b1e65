"""Float64 formulas for RoPE, the gated activations and the gated adds, and checks against them.

The formulas share no code with the package's references.
"""

import math

import torch
from fusion_helpers import check_step, exact_norm, noise
from helpers import runs_code_older_than

import torch_ops
from torch_ops._core import native
from torch_ops._ops.activation.functional import act_and_mul_halves
from torch_ops._ops.gated_add.functional import gated_add
from torch_ops._ops.norm.rope.functional import normalize_and_rotate
from torch_ops._ops.rope.functional import rotate

# A test spells a mix of dtypes with one of these letters for each tensor.
LETTERS = {"b": torch.bfloat16, "h": torch.float16, "f": torch.float32, "d": torch.float64}


def _sigmoid(x):
    """Autograd's derivative of this is accurate near 1, where that of `torch.sigmoid` cancels."""
    return torch.nn.functional.logsigmoid(x).exp()


# These are in the order of the numbers by which the native ops know them.
ACTIVATIONS = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (torch.erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def exact_rope(x, cos, sin, interleaved=False, per_pair=False):
    """Multiplies each element by its cosine, and adds its partner times its signed sine."""
    width = cos.shape[-1] * (2 if per_pair else 1)
    index, half = torch.arange(width, device=x.device), width // 2
    if interleaved:
        pair, is_second, partner = index // 2, index % 2, index ^ 1
    else:
        pair, is_second, partner = index % half, index // half, (index + half) % width
    if per_pair:
        cos, sin = cos[..., pair], sin[..., pair]
    rotated = x[..., :width] * cos + x[..., partner] * (2 * is_second - 1) * sin
    return torch.cat([rotated, x[..., width:]], -1)


def tables(shape, dtype, device):
    """Returns a `cos` and a `sin` whose entries are all unrelated, so that a mix-up shows."""
    return [(torch.rand(tuple(shape), device=device) * 2 - 1).to(dtype) for _ in range(2)]


def _check_with_tables(ours, exact, x, cos, sin, others, grad, learns_tables):
    if learns_tables:
        return check_step(ours, exact, [x, cos, sin, *others], grad)
    return check_step(
        lambda x, *rest: ours(x, cos, sin, *rest),
        lambda x, *rest: exact(x, cos.double(), sin.double(), *rest),
        [x, *others],
        grad,
    )


def _assert_like_empty(output, x, dtype):
    assert output.dtype is dtype
    strides = zip(x.shape, output.stride(), torch.empty_like(x).stride(), strict=True)
    assert all(size == 1 or actual == expected for size, actual, expected in strides)


def check_rope(
    x, cos, sin, grad, interleaved=False, per_pair=False, out_dtype=None, learns_tables=False
):
    """Checks a step of RoPE, and that it ran the kernel once in each pass."""

    def ours(x, cos, sin):
        if per_pair:
            return rotate(x, cos, sin, interleaved, True, out_dtype)
        return torch_ops.rope(x, cos, sin, interleaved=interleaved, out_dtype=out_dtype)

    def exact(x, cos, sin):
        return exact_rope(x, cos, sin, interleaved, per_pair)

    results, calls = _check_with_tables(ours, exact, x, cos, sin, [], grad, learns_tables)
    _assert_like_empty(results[0], x, out_dtype or x.dtype)
    assert calls == {"rope": 2} or (learns_tables and calls["rope"])
    return results


def check_norm_rope(
    x,
    cos,
    sin,
    weight,
    grad,
    dims=1,
    eps=1e-5,
    weight_offset=0.0,
    interleaved=False,
    per_pair=False,
    out_dtype=None,
    learns_tables=False,
):
    """Checks a step of the RMS norm with RoPE. Returns the results and the native calls."""

    def ours(x, cos, sin, weight):
        if per_pair:
            options = eps, weight_offset, interleaved, True, out_dtype
            return normalize_and_rotate(x, cos, sin, dims, weight, *options)
        options = {"interleaved": interleaved, "weight_offset": weight_offset}
        return torch_ops.rms_norm_rope(
            x, cos, sin, x.shape[-dims:], weight, eps, out_dtype=out_dtype, **options
        )

    def exact(x, cos, sin, weight):
        normalized = exact_norm(x, list(range(-dims, 0)), weight, None, eps, weight_offset, False)
        return exact_rope(normalized, cos, sin, interleaved, per_pair)

    results, calls = _check_with_tables(ours, exact, x, cos, sin, [weight], grad, learns_tables)
    _assert_like_empty(results[0], x, out_dtype or x.dtype)
    return results, calls


def check_act_and_mul(gate, up, grad, activation="silu"):
    results, calls = check_step(
        lambda gate, up: torch_ops.act_and_mul(gate, up, activation=activation),
        lambda gate, up: ACTIVATIONS[activation](gate) * up,
        [gate, up],
        grad,
    )
    assert results[0].dtype is gate.dtype
    assert calls == {"act_and_mul": 1, "act_and_mul_backward": 1}
    return results


def check_halves(x, grad, activation="silu", gate_first=True):
    def exact(x):
        gate, up = x.chunk(2, -1)[:: 1 if gate_first else -1]
        return ACTIVATIONS[activation](gate) * up

    results, calls = check_step(
        lambda x: act_and_mul_halves(x, activation, gate_first), exact, [x], grad
    )
    assert calls == {"act_and_mul": 1, "act_and_mul_backward": 1}
    return results


def check_gated_add(x, gate, residual, grad):
    results, calls = check_step(
        gated_add, lambda x, gate, residual: residual + x * gate, [x, gate, residual], grad
    )
    assert results[0].dtype is torch.promote_types(x.dtype, residual.dtype)
    assert set(calls) == {"gated_add", "gated_add_backward"}
    return results


def check_gated_add_norm(
    op, x, gate, residual, weight, bias, grad, grad_summed, dims=1, eps=1e-5, **keywords
):
    """Checks a step of a fused add with a gate. Returns the results and the native calls.

    The norm must start from the sum as it was rounded. Without `grad_summed`, the sum is unused.
    """
    centered, count = op == "add_layer_norm", 1 if grad_summed is None else 2

    def both(x, gate, residual, weight, bias):
        parameters = [weight, bias] if centered else [weight]
        return getattr(torch_ops, op)(
            x, residual, x.shape[-dims:], *parameters, eps, gate=gate, **keywords
        )

    operands = [x, gate, residual, weight, bias if centered else None]
    rounded = both(*operands)[1]
    assert rounded.dtype is torch.promote_types(x.dtype, residual.dtype)

    def exact(x, gate, residual, weight, bias):
        summed, offset = residual + x * gate, keywords.get("weight_offset", 0.0)
        start = summed + (rounded.double() - summed).detach()
        output = exact_norm(start, list(range(-dims, 0)), weight, bias, eps, offset, centered)
        return (output, summed)[:count]

    grads = [grad, grad_summed][:count]
    results, calls = check_step(lambda *t: both(*t)[:count], exact, operands, *grads)
    assert results[0].dtype is (keywords.get("out_dtype") or x.dtype)
    return results, calls


def in_a_projection(x):
    """Returns a copy of x, of shape [B, S, H, D], as the middle part of a fused qkv projection."""
    whole = x.new_full((*x.shape[:2], 3, *x.shape[2:]), math.nan)
    return whole[:, :, 1].copy_(x)


def heads_first(x):
    """Returns a copy of x whose dimensions 1 and 2 have changed places in memory."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def attention_operands(model, device, tokens=37, head=None, rotated=None):
    """Returns a query, its tables and a gradient as a model lays them out, and RoPE's options."""
    heads, width = {"Flux": (24, 128), "Wan": (12, 128), "Llama": (8, 64), "Qwen3": (16, 128)}[
        model
    ]
    width = head or width
    x, grad = (noise((2, tokens, heads, width), torch.bfloat16, device) for _ in range(2))
    if model in ("Llama", "Qwen3"):
        shape = (1 if model == "Llama" else 2, 1, tokens, rotated or width)
        return [x.transpose(1, 2), *tables(shape, x.dtype, device), grad.transpose(1, 2)], {}
    cos, sin = tables((1, tokens, 1, rotated or width), torch.float32, device)
    if model == "Flux":
        return [x, cos, sin, grad], {"interleaved": True}
    return [x, cos[..., 0::2], sin[..., 1::2], grad], {"interleaved": True, "per_pair": True}


def saved_by(run):
    """Calls `run`, and returns the tensors that it saved for the backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run()
    return saved


def bytes_saved_beside(run, *operands):
    """Returns the bytes that `run` saved apart from `operands`, each of which it must save."""
    saved = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved_by(run)}
    for address in {operand.untyped_storage().data_ptr() for operand in operands}:
        del saved[address]
    return sum(saved.values())


def refuse_to_fuse(monkeypatch, *names):
    """Makes these native ops answer as they do when they have no fused kernel for a call."""
    for name in names:
        monkeypatch.setattr(native, f"{name}_into", lambda *_: -1)


def assert_fused(calls, op, device):
    """Asserts that a step ran the two fused ops alone. An older GPU may have to compose it."""
    if not runs_code_older_than(device, 90):
        assert set(calls) == {op, f"{op}_backward"} and calls[op] == 1, calls
