"""Tests the fused RoPE and the gated add on so many rows that each block loops over several."""

import pytest
import torch
from elementwise_helpers import (
    assert_fused,
    attention_operands,
    check_gated_add_norm,
    check_norm_rope,
    heads_first,
)
from fusion_helpers import noise
from helpers import runs_code_older_than

pytestmark = pytest.mark.cuda
CUDA = "cuda"


@pytest.mark.parametrize("model", ["Flux", "Wan", "Qwen3"])
@pytest.mark.parametrize(("tokens", "head"), [(3001, 128), (2505, 72), (12000, 128)])
def test_rope(model, tokens, head):
    (x, cos, sin, grad), options = attention_operands(model, CUDA, tokens, head)
    dims = 2 if model == "Wan" else 1
    weight = noise(x.shape[-dims:], x.dtype, CUDA)
    for incoming in (grad.contiguous(), heads_first(grad)):
        _, calls = check_norm_rope(x, cos, sin, weight, incoming, dims, **options)
        assert_fused(calls, "rms_norm_rope", CUDA)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shared", ["neither", "gate", "weight"])
@pytest.mark.parametrize(
    "shape",
    [(1, 12001, 3072), (130, 67, 1152), (3, 999, 1536), (2, 301, 12288), (7, 3000, 64)],
    ids=str,
)
def test_a_gated_add(shape, shared, dtype):
    gate, weight = (
        shape[2:] if shared == name else (shape[0], 1, shape[2]) for name in ("gate", "weight")
    )
    shapes = shape, gate, shape, weight, weight, shape, shape
    _, calls = check_gated_add_norm("add_layer_norm", *(noise(own, dtype, CUDA) for own in shapes))
    # A gradient that the samples share may need a second call, with a larger workspace.
    fused = {"gated_add_norm", "gated_add_norm_backward"}
    assert set(calls) == fused or runs_code_older_than(CUDA, 90)
