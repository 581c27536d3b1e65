"""Compares RoPE and the gated activations with the real code of transformers and diffusers."""

import pytest
import torch
from elementwise_helpers import tables
from helpers import with_grads

import torch_ops
from torch_ops._ops.activation.functional import act_and_mul_halves
from torch_ops._ops.rope.functional import rotate


def modeling(model):
    return pytest.importorskip(f"transformers.models.{model}.modeling_{model}")


def assert_same_step(ours, theirs, *operands):
    grad = torch.randn_like(theirs(*operands))
    torch.testing.assert_close(
        with_grads(ours, operands, grad), with_grads(theirs, operands, grad), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("model", "width", "interleaved", "per_pair"),
    [
        ("llama", 32, False, False),
        ("gpt_neox", 8, False, False),
        ("cohere", 32, True, False),
        ("gpt_oss", 16, False, True),
    ],
)
def test_rope_of_transformers(device, model, width, interleaved, per_pair):
    stock = modeling(model).apply_rotary_pos_emb
    assert_same_step(
        lambda x, cos, sin: rotate(x, cos[:, None], sin[:, None], interleaved, per_pair, None),
        lambda x, cos, sin: stock(x, x, cos, sin)[0],
        torch.randn(2, 7, 3, 32, device=device).transpose(1, 2),
        *tables((2, 7, width), torch.float32, device),
    )


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
def test_rope_of_diffusers(device, interleaved):
    stock = pytest.importorskip("diffusers.models.embeddings").apply_rotary_emb
    assert_same_step(
        lambda x, cos, sin: torch_ops.rope(x, cos, sin, interleaved=interleaved),
        lambda x, *both: stock(x, both, use_real_unbind_dim=-1 if interleaved else -2),
        torch.randn(2, 3, 7, 32, device=device),
        *tables((7, 32), torch.float32, device),
    )


def test_complex_rope_of_diffusers(device):
    stock = pytest.importorskip("diffusers.models.embeddings").apply_rotary_emb
    assert_same_step(
        lambda x, t: rotate(x, t.real[:, :, None], t.imag[:, :, None], True, True, None),
        lambda x, table: stock(x, table, use_real=False),
        torch.randn(2, 7, 3, 32, device=device),
        torch.randn(2, 7, 16, dtype=torch.complex64, device=device),
    )


@pytest.mark.parametrize(
    ("model", "name", "shape", "offset"),
    [
        ("qwen3", "Qwen3RMSNorm", (32,), 0.0),
        ("gemma3", "Gemma3RMSNorm", (32,), 1.0),
        ("olmo2", "Olmo2RMSNorm", (3, 32), 0.0),
    ],
)
def test_query_norms_of_transformers(device, model, name, shape, offset):
    library = modeling(model)
    norm = getattr(library, name)(torch.Size(shape).numel(), 1e-3)
    cos, sin = tables((2, 7, 32), torch.float32, device)

    def theirs(x, weight):
        rows = x.flatten(-len(shape))
        normalized = torch.func.functional_call(norm, {"weight": weight.flatten()}, rows)
        query = normalized.view(x.shape).transpose(1, 2)
        return library.apply_rotary_pos_emb(query, query, cos, sin)[0]

    def ours(x, weight):
        both = cos[:, :, None], sin[:, :, None]
        query = torch_ops.rms_norm_rope(x, *both, shape, weight, 1e-3, weight_offset=offset)
        return query.transpose(1, 2)

    x, weight = torch.randn(2, 7, 3, 32, device=device), torch.randn(shape, device=device)
    assert_same_step(ours, theirs, x, weight)


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("silu", "silu"),
        ("gelu", "gelu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
    ],
)
def test_activations_of_transformers(device, name, activation):
    stock = pytest.importorskip("transformers.activations").ACT2FN[name]
    assert_same_step(
        lambda gate, up: torch_ops.act_and_mul(gate, up, activation=activation),
        lambda gate, up: stock(gate) * up,
        *torch.randn(2, 7, 40, device=device) * 2,
    )


@pytest.mark.parametrize(("name", "activation"), [("GEGLU", "gelu"), ("SwiGLU", "silu")])
def test_activations_of_diffusers(device, name, activation):
    stock = getattr(pytest.importorskip("diffusers.models.activations"), name)(8, 20).to(device)
    assert_same_step(
        lambda x: act_and_mul_halves(stock.proj(x), activation, False),
        stock,
        torch.randn(2, 7, 8, device=device),
    )
