"""Which RoPE functions `accelerate` replaces with the kernel, and which it must leave alone."""

import functools
import itertools

import pytest
import torch
from helpers import native_calls
from torch import nn

import torch_ops

SHAPE = 2, 3, 21, 16
STRENGTH = 1.0


def halves(x):
    return torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], dim=-1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def llama(x, cos, sin):
    return x * cos + halves(x) * sin


def gpt_j(x, cos, sin):
    cos, sin = (table[..., :8].repeat_interleave(2, -1) for table in (cos, sin))
    return x * cos + neighbours(x) * sin


def partial(x, cos, sin):
    turned, kept = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([llama(turned, cos, sin), kept], dim=-1)


def backwards(x, cos, sin):
    return x * cos - halves(x) * sin


def in_float64(x, cos, sin):
    return (x.double() * cos + neighbours(x).double() * sin).to(x.dtype)


def scaled(x, cos, sin):
    return llama(x, cos, sin) * 1.001


def detached(x, cos, sin):
    return x * cos + halves(x).detach() * sin


def for_short_inputs(x, cos, sin):
    return llama(x, cos, sin) if x.shape[-2] < 20 else x * cos


def with_a_global(x, cos, sin):
    return x * cos + halves(x) * sin * STRENGTH


def in_place(x, cos, sin):
    return x.copy_(llama(x.clone(), cos, sin))


def as_complex(x, table):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * table).flatten(-2)


class Attention(nn.Module):
    def forward(self, apply_rope, x, *tables):
        return apply_rope(x.clone(), *tables)


def run(function, device, width=16, learns=False):
    """Checks the results against the stock ones, and returns the number of kernel calls."""
    x = torch.randn(SHAPE, device=device).transpose(0, 1).requires_grad_()
    tables = [torch.randn(21, width, device=device, requires_grad=learns) for _ in range(2)]
    tables = [torch.complex(*tables)] if function is as_complex else tables
    module, results = torch_ops.accelerate(Attention()), []
    for model in (Attention(), module):
        y = model(function, x, *tables)
        leaves = [x, *tables] if learns else [x]
        results.append((y, y.stride(), *torch.autograd.grad(y.sin().sum(), leaves)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    return native_calls(lambda: module(function, x, *tables))[0]["rope"], torch_ops.report(module)


@pytest.mark.parametrize(
    ("function", "width"),
    [(llama, 16), (gpt_j, 16), (partial, 6), (backwards, 16), (in_float64, 16), (as_complex, 8)],
)
def test_each_usual_form_runs_on_the_kernel(device, function, width):
    calls, report = run(function, device, width)
    assert calls == 1 and report.fused == {"": ["rope"]}


@pytest.mark.parametrize("function", [scaled, detached, for_short_inputs, with_a_global, in_place])
def test_any_other_function_runs_as_it_is(function):
    calls, report = run(function, "cpu")
    assert calls == 0 and "computes something that the kernel does not" in report.unfused[""]


def test_tables_that_learn_keep_their_gradients():
    calls, report = run(llama, "cpu", learns=True)
    assert calls == 0 and "require a gradient" in report.unfused[""]


def test_new_lengths_are_not_verified_again(monkeypatch):
    from torch_ops._accelerate.fusion import rotations

    probe, probes = rotations._probe, []
    monkeypatch.setattr(rotations, "_probe", lambda *args: probes.append(1) or probe(*args))
    module, state = torch_ops.accelerate(Attention()), None
    for length in range(20, 30):
        x, cos, sin = torch.randn(2, length, 16), torch.randn(length, 16), torch.randn(length, 16)
        state = torch.get_rng_state()
        with torch.inference_mode():
            torch.testing.assert_close(module(llama, x, cos, sin), llama(x, cos, sin))
        assert torch.equal(state, torch.get_rng_state())
    assert len(probes) == 1


class NormedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(16)

    def forward(self, apply_rope, x, *tables):
        return apply_rope(self.norm(x), *tables)


class WithClosure(NormedAttention):
    def forward(self, function, x, cos, sin):
        def apply_rope(x, cos):
            return function(x, cos, sin)

        return apply_rope(self.norm(x), cos)


def compiled_calls(module, functions, lengths=(21,), **options):
    """Checks one compiled module with each function, and returns the numbers of kernel calls."""
    stock, counts = type(module)(), []
    torch_ops.accelerate(module).compile(fullgraph=True, backend="aot_eager", **options)
    for function, length in itertools.product(functions, lengths):
        x = torch.randn(2, length, 16, requires_grad=True)
        operands = function, x, *torch.randn(2, length, 16)
        ours, expected = (
            (y, *torch.autograd.grad(y.sin().sum(), x))
            for y in (module(*operands), stock(*operands))
        )
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
        counts.append(native_calls(functools.partial(module, *operands))[0]["rms_norm_rope"])
    return counts


@pytest.mark.versioned
def test_a_compiled_graph_verifies_each_function(compiled_norms_of_any_size):
    assert compiled_calls(NormedAttention(), [llama, scaled, gpt_j, with_a_global]) == [1, 0, 1, 0]


@pytest.mark.versioned
def test_the_compiler_gets_what_cannot_be_verified_in_a_trace(compiled_norms_of_any_size):
    assert compiled_calls(NormedAttention(), [llama], (21, 33), dynamic=True) == [0, 0]
    assert compiled_calls(WithClosure(), [llama]) == [0]
