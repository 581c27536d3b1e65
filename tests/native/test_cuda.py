"""What only a GPU can show: launches, streams, graphs and memory."""

import pytest
import torch
from helpers import allocated_bytes, run_python, with_grads
from kernel_steps import ROWS, STEPS, kernels_launched
from norm_helpers import Norm, check_layer_norm, norm_operands

import torch_ops
from torch_ops import schemes

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", STEPS)
def test_a_step_launches_only_our_kernels(name):
    build, expected = STEPS[name]
    names = kernels_launched(build("cuda")[0])
    if name == "saving output":
        # It copies its weight and its bias, and sends the slots of its kept columns to the host.
        copies = [name.split()[1] for name in names if name.startswith("Memcpy")]
        assert copies == ["DtoD", "DtoD", "DtoH"], names
        names = [name for name in names if not name.startswith("Memcpy")]
    assert len(names) == len(expected), names
    assert all(
        "torch_ops" in name and part in name for name, part in zip(names, expected, strict=True)
    ), names


@pytest.mark.parametrize("name", STEPS)
def test_no_host_synchronization(name):
    step, _ = STEPS[name][0]("cuda")
    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("name", STEPS)
def test_graph_replay_on_a_new_gradient(name):
    step, grad = STEPS[name][0]("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    grad.normal_()
    graph.replay()
    assert all(map(torch.equal, results, step()))


def test_the_first_call_of_a_process_may_be_captured():
    script = """
import torch, torch_ops
x, wide = (torch.randn(9, width, device="cuda") for width in (65536, 1 << 20))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outputs = [torch_ops.rms_norm(t, t.shape[1:]) for t in (x, wide)]
graph.replay()
expected = [torch.nn.functional.rms_norm(t, t.shape[1:]) for t in (x, wide)]
torch.testing.assert_close(outputs, expected)
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.text


@pytest.mark.parametrize(
    "name", ["FakeQuantize", "FusedMovingAvgObsFakeQuantize", "LearnableFakeQuantize"]
)
def test_a_quantizer_never_waits_and_its_graph_follows_the_switches(name):
    captured, eager = (getattr(torch_ops.nn, name)(**ROWS, ch_axis=1).cuda() for _ in range(2))
    x = torch.randn(64, 40, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for module in (captured, eager):
            module(x.detach().requires_grad_()).backward(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.no_grad():
        output = captured(x)
    for switch in ("enable_observer", "disable_observer", "disable_fake_quant"):
        for module in (captured, eager):
            getattr(module, switch)()
        x.normal_(std=3)
        graph.replay()
        assert torch.equal(output, eager(x)) and torch.equal(captured.scale, eager.scale)


@pytest.mark.parametrize("name", STEPS)
def test_side_stream(name):
    step, grad = STEPS[name][0]("cuda")
    expected, values = step(), grad.clone()
    grad.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
        grad.copy_(values)
        results = step()
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((4001, 1024), 1), ((4001, 1025), 1), ((1024, 4000), 0), ((9, 400_008), 1), ((9, 400_009), 1)],
    ids=str,
)
def test_back_to_back_norms_see_each_others_results(shape, dim):
    """Kernels may start before the one ahead of them has ended."""

    def chain(x, weight, bias, between):
        for _ in range(12):
            x = between(torch_ops.layer_norm(x, weight.shape, weight, bias, dim=dim))
        return x

    operands = [
        t
        for t in Norm("layer_norm", shape, torch.float32, "cuda", dim=dim).operands
        if t is not None
    ]
    grad = torch.randn_like(operands[0])
    expected = with_grads(lambda *t: chain(*t, lambda x: x * 1), operands, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_grads(lambda *t: chain(*t, lambda x: x), operands, grad)
    for _ in range(10):
        graph.replay()
        assert all(map(torch.equal, results, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_that_is_not_the_current_one():
    x, weight, bias = norm_operands((700, 768), 1, torch.float32, "cuda:1")
    check_layer_norm(x, 1, weight, bias)
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="weight is on cuda:0, but input is on cuda:1"):
        torch_ops.layer_norm(x, (768,), weight.to("cuda:0"))


def test_autocast_makes_no_wide_copy():
    x, weight, bias = norm_operands((4096, 1024), 1, torch.float16, "cuda", torch.float32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda"):
        output = torch_ops.layer_norm(x, (1024,), weight.requires_grad_(), bias)
    assert output.dtype == torch.float32
    assert torch.cuda.max_memory_allocated() - before < 1.1 * output.nbytes


def test_out_of_memory_has_torchs_type():
    x = torch.randn(1, 1024, device="cuda").expand(2**30, 1024)
    with pytest.raises(torch.OutOfMemoryError):
        torch_ops.layer_norm(x, (1024,))
    with pytest.raises(torch.OutOfMemoryError):
        torch_ops.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127)
    with pytest.raises(torch.OutOfMemoryError):
        torch_ops.dynamic_fake_quantize(x, schemes.Float8())
    check_layer_norm(x[:3], 1, None, None)


@pytest.mark.parametrize("width", [96, 768, 769, 100_000])
def test_the_workspace_does_not_grow_with_the_rows(width):
    def workspace_bytes(elements):
        norm = Norm("layer_norm", (elements // width, width), torch.bfloat16, "cuda")
        allocated, results = allocated_bytes(norm.step, "cuda")
        statistics = 8 * len(norm.input)
        return allocated - sum(result.nbytes for result in results) - statistics

    assert workspace_bytes(5 * 10**7) == workspace_bytes(2 * 10**8) < 20e6
