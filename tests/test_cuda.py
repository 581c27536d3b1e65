"""What only a GPU can show: launches, streams, graphs, memory and huge tensors."""

import pytest
import torch
from helpers import LAYOUTS, run_python, with_grads
from norm_helpers import Norm, check_layer_norm, norm_operands
from quant_helpers import fake_quantize, problem_of, quant_parameters
from torch.ao.quantization import MovingAveragePerChannelMinMaxObserver
from torch.profiler import ProfilerActivity, profile

import torch_ops
from torch_ops import schemes

pytestmark = pytest.mark.cuda


def kernels_launched(run):
    run()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return [e.name for e in sorted(events, key=lambda e: e.time_range.start)]


def norm_step(shape, op="layer_norm", layout="contiguous", **keywords):
    """A function that runs a step, and the incoming gradient that it reads."""
    norm = Norm(op, shape, torch.bfloat16, "cuda", **keywords).lay_out(LAYOUTS[layout], "input")
    return norm.step, norm.grad


def quant_step(granularity, step="step", layout="contiguous"):
    problem = problem_of(granularity, torch.float32, "cuda")
    problem.input = LAYOUTS[layout](problem.input)
    return getattr(problem, step), problem.grad


def module_step(name, **options):
    """Every step sees the same input, so the statistics stay those of the first."""
    module = getattr(torch_ops.nn, name)(**options).cuda()
    x, grad = (torch.randn(64, 512, device="cuda") for _ in range(2))
    module(x)

    def step():
        output = module(leaf := x.detach().requires_grad_())
        return [output.detach(), *torch.autograd.grad(output, [leaf, *module.parameters()], grad)]

    return step, grad


DIRECT = ["DirectRow", "DirectWalk", "norm_add_partials"]
CROSSWISE = ["norm_forward_crosswise", "norm_backward_crosswise", "norm_add_partials"]
STAGED = ["StagedRow", "StagedWalk", "norm_add_partials"]
QUANT = ["fake_quantize_forward_packs", "fake_quantize_backward<"]
OBSERVING = ["Range", "fake_quantize_finish", *QUANT]
ROWS = {"observer": MovingAveragePerChannelMinMaxObserver}
# Each step, and the kernels that it launches.
STEPS = {
    "small norm": (lambda: norm_step((8, 1024)), DIRECT[:2]),
    "norm": (lambda: norm_step((1000, 768)), DIRECT),
    "wide norm": (lambda: norm_step((300, 131072), "rms_norm"), DIRECT),
    "add": (lambda: norm_step((1000, 768), "add_rms_norm", residual_dtype=torch.float32), DIRECT),
    "row gaps": (lambda: norm_step((1000, 768), layout="row gaps"), DIRECT),
    "odd norm": (lambda: norm_step((1000, 769)), ["PeeledRow", *DIRECT[1:]]),
    "misaligned": (lambda: norm_step((1000, 768), layout="misaligned"), STAGED),
    "transposed": (lambda: norm_step((1000, 768), layout="transposed"), CROSSWISE),
    "nchw": (lambda: norm_step((16, 96, 14, 14), dim=1), CROSSWISE),
    "odd nchw": (lambda: norm_step((16, 96, 7, 7), dim=1), STAGED),
    "huge rows": (
        lambda: norm_step((3, 1 << 20)),
        [
            "norm_measure_parts",
            "norm_merge_moments",
            "norm_apply_moments",
            "norm_sum_gradient_parts",
            "norm_merge_gradient_sums",
            "norm_apply_gradient",
        ],
    ),
    "per tensor": (lambda: quant_step("tensor"), QUANT),
    "groups": (lambda: quant_step("groups"), QUANT),
    "sliced": (lambda: quant_step("rows", layout="row gaps"), QUANT),
    "columns": (lambda: quant_step("columns"), ["forward_repeats", QUANT[1]]),
    "odd rows": (lambda: quant_step("odd rows"), ["forward_runs", QUANT[1]]),
    "transposed groups": (
        lambda: quant_step("groups", layout="transposed"),
        ["forward_repeats", "backward_crosswise"],
    ),
    "learned rows": (lambda: quant_step("rows", "learned_step"), [QUANT[0], "GradientSums"]),
    "learned tensor": (
        lambda: quant_step("tensor", "learned_step"),
        [QUANT[0], "GradientSums", "fake_quantize_finish"],
    ),
    "observing": (lambda: module_step("FakeQuantize"), OBSERVING),
    "observing rows": (lambda: module_step("FusedMovingAvgObsFakeQuantize", **ROWS), OBSERVING),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_launches_only_our_kernels(name):
    build, expected = STEPS[name]
    names = kernels_launched(build()[0])
    assert len(names) == len(expected), names
    assert all(
        "torch_ops" in name and part in name for name, part in zip(names, expected, strict=True)
    ), names


@pytest.mark.parametrize("name", STEPS)
def test_no_host_synchronization(name):
    step, _ = STEPS[name][0]()
    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("name", STEPS)
def test_graph_replay_on_a_new_gradient(name):
    step, grad = STEPS[name][0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    grad.normal_()
    graph.replay()
    assert all(map(torch.equal, results, step()))


def test_the_first_call_of_a_process_may_be_captured():
    script = """
import torch, torch_ops
x = torch.randn(9, 65536, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output = torch_ops.rms_norm(x, 65536)
graph.replay()
torch.testing.assert_close(output, torch.nn.functional.rms_norm(x, (65536,)))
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
    step, grad = STEPS[name][0]()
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
    [((4001, 1024), 1), ((4001, 1025), 1), ((1024, 4000), 0), ((9, 400_008), 1)],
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


def test_more_than_2_to_the_32_elements():
    """One test, so that parallel workers never hold several such tensors at once."""
    rows, chunk = 2**20 + 1, 2**17
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 45e9:
        pytest.skip("needs 45 GB of free GPU memory")
    scale, zero_point = quant_parameters(torch.empty(rows, device="cuda"), 0)

    def assert_equal_in_chunks(function, x, grad):
        whole = with_grads(lambda x: function(x, slice(None)), [x], grad)
        for start in range(0, rows, chunk):
            part = slice(start, start + chunk)
            pieces = with_grads(lambda x, part=part: function(x, part), [x[part]], grad[part])
            assert all(torch.equal(a[part], b) for a, b in zip(whole, pieces, strict=True))

    def check(width):
        x, grad = (torch.randn(rows, width, dtype=torch.float16, device="cuda") for _ in range(2))
        assert_equal_in_chunks(lambda x, _: torch_ops.layer_norm(x, (width,)), x, grad)
        assert_equal_in_chunks(
            lambda x, part: fake_quantize(torch_ops, x, scale[part], zero_point[part], 0), x, grad
        )
        columns = 0.005 + 0.02 * torch.rand(width, device="cuda")
        assert_equal_in_chunks(lambda x, _: torch_ops.fake_quantize(x, columns, 0, -8, 7), x, grad)
        learned = scale[:, None].clone().requires_grad_()
        assert_equal_in_chunks(
            lambda x, part: torch_ops.fake_quantize(x, learned[part], 0, -128, 127), x, grad
        )
        groups = None if width % 128 else 128
        for scheme in (schemes.AsymmetricInt(), schemes.MinMaxInt(group_size=groups)):
            dynamic = torch_ops.nn.DynamicFakeQuantize(scheme)
            assert_equal_in_chunks(lambda x, _, dynamic=dynamic: dynamic(x), x, grad)
        observing = torch_ops.nn.FakeQuantize().cuda()
        x[-1, -1] = 77
        observing(x)
        assert observing.activation_post_process.max_val == 77
        bias = torch.zeros(width, device="cuda", requires_grad=True)
        torch_ops.layer_norm(x, (width,), None, bias).backward(grad)
        expected = sum(part.sum(0, dtype=torch.float64) for part in grad.split(chunk))
        torch.testing.assert_close(bias.grad.double(), expected, rtol=0, atol=0.05)

    def check_strided(view, dim):
        """Stride 0 stands in for most of the memory. Far rows and columns must equal near ones."""
        x = view(torch.randn(1, 4096, 1024, dtype=torch.float16, device="cuda"))
        for result in with_grads(lambda x: torch_ops.layer_norm(x, x.shape[dim], dim=dim), [x], x):
            assert result.numel() > 2**32 and result[-1].isfinite().all()
            assert torch.equal(result[0], result[-1])

    for width in (4096, 4097):
        check(width)
        torch.cuda.empty_cache()
    for view, dim in [
        (lambda x: x[:1].expand(1025, -1, -1), 1),  # crosswise
        (lambda x: x[:1, :, 1:].expand(1027, -1, -1), 2),  # staged
        (lambda x: x[0].view(1, -1).expand(1025, -1), 1),  # streaming
    ]:
        check_strided(view, dim)
        torch.cuda.empty_cache()
