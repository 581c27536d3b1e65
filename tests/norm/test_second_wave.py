"""Tests tensors so large that the backward pass gives its last rows to a second wave of blocks."""

import json

import pytest
import torch
from fusion_helpers import check_gated, check_rows, noise
from helpers import LAYOUTS
from norm_helpers import Norm
from torch.profiler import ProfilerActivity, profile

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def memory_given_back():
    yield
    torch.cuda.empty_cache()


def least_shape(width):
    """Returns the smallest shape that gets a second wave. See `wants_tail` in backward_plan.h."""
    elements = 250_000 * torch.cuda.get_device_properties(0).multi_processor_count
    return -(-elements // width), width


def test_it_starts_at_its_size_and_repeats_bit_for_bit(tmp_path):
    def blocks(rows, width):
        norm = Norm("layer_norm", (rows, width), torch.bfloat16, "cuda")
        first = norm.step()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            assert all(all(map(torch.equal, first, norm.step())) for _ in range(5))
        path = tmp_path / f"{rows}.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
        return next(e["args"]["grid"][0] for e in events if "norm_backward_resident" in e["name"])

    rows, width = least_shape(768)
    assert blocks(rows, width) == 2 * blocks(rows - 1, width)


@pytest.mark.parametrize(
    ("op", "width", "dtype", "layout"),
    [
        ("layer_norm", 8, torch.float16, "contiguous"),
        ("layer_norm", 768, torch.bfloat16, "contiguous"),
        ("layer_norm", 1000, torch.float64, "contiguous"),
        ("layer_norm", 8192, torch.float64, "contiguous"),
        ("layer_norm", 1000, torch.bfloat16, "misaligned"),
        ("rms_norm", 4096, torch.float32, "contiguous"),
        ("rms_norm", 8184, torch.bfloat16, "contiguous"),
        ("add_layer_norm", 200, torch.float32, "transposed"),
        ("add_rms_norm", 5120, torch.bfloat16, "contiguous"),
    ],
    ids=str,
)
def test_values_and_gradients(op, width, dtype, layout):
    Norm(op, least_shape(width), dtype, "cuda").lay_out(LAYOUTS[layout], "input").check()


def test_a_gated_norm():
    x, gate, grad = (noise(least_shape(128), torch.bfloat16, "cuda") for _ in range(3))
    _, calls = check_gated(x, gate, noise([128], x.dtype, "cuda"), grad)
    assert calls["gated_norm_backward"] == 1


def test_a_norm_that_saves_its_output():
    x, grad = (noise(least_shape(768), torch.bfloat16, "cuda") for _ in range(2))
    weight, bias = (noise([768], x.dtype, "cuda", 0.1, mean) for mean in (1, 0))
    slack = 2 * torch.finfo(x.dtype).eps  # This is the error that the manual allows.
    _, calls = check_rows("layer_norm", x, weight, bias, grad, slack=slack, save_output=True)
    assert calls["norm_backward_from_output"] == 1
