"""Every kernel family on a stream that has only a few of the GPU's SMs."""

import pytest
import torch
from kernel_steps import STEPS
from norm_helpers import Norm

pytestmark = pytest.mark.cuda


@pytest.fixture(params=[8, 16, 64])
def stream(request):
    green = pytest.importorskip("torch.cuda.green_contexts")
    if request.param > torch.cuda.get_device_properties(0).multi_processor_count:
        pytest.skip("the GPU has too few SMs")
    torch.ones(1, device="cuda")  # a green context divides the primary one
    context = green.GreenContext.create(num_sms=request.param, device_id=0)
    yield context.Stream()
    torch.cuda.synchronize()


@pytest.mark.parametrize("width", [4096, 32768, 32769, 65536, 131072, 1 << 20])
@pytest.mark.parametrize("op", ["layer_norm", "add_rms_norm"])
def test_rows_that_want_clusters_or_the_whole_gpu(stream, op, width):
    with torch.cuda.stream(stream):
        for dtype in (torch.float32, torch.bfloat16):
            Norm(op, (64 if width < 10**6 else 5, width), dtype, "cuda").check()


def test_every_kind_of_step(stream):
    for build, _ in STEPS.values():
        step, _ = build("cuda")
        expected = step()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            results = step()
        stream.synchronize()
        torch.testing.assert_close(results, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("width", [32768, 131072, 1 << 20])
def test_a_graph_that_is_captured_there(stream, width):
    norm, graph = Norm("layer_norm", (9, width), torch.float32, "cuda"), torch.cuda.CUDAGraph()
    expected = norm.step()
    with torch.cuda.graph(graph, stream=stream):
        results = norm.step()
    with torch.cuda.stream(stream):
        graph.replay()
    stream.synchronize()
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
