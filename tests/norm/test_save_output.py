"""Tests `save_output=True`, with which the backward pass works from the output."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import check_rows, noise
from helpers import LAYOUTS, assert_same_bits, with_grads
from torch._dynamo import compiled_autograd
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ops
from torch_ops._core import eager
from torch_ops._ops.norm import kept_columns

OPS = pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
FUSED = {"norm": 1, "keep_columns": 1, "norm_backward_from_output": 1}


def operands(shape, dtype, device, dim=-1):
    """Returns operands whose weight has a few entries too small to divide the output by."""
    x, grad = noise(shape, dtype, device, 2, 0.5), noise(shape, dtype, device)
    weight, bias = (noise([shape[dim]], dtype, device, 0.2, mean).clamp(-1, 2) for mean in (1, 0))
    weight[[0, 3, -1]] = torch.tensor([0, -1e-7, 1e-3], dtype=dtype, device=device)
    bias[-1] = 2
    return x, weight, bias, grad


def check(op, *tensors, out_dtype=None, **keywords):
    """Allows the manual's error: two ulps of the output, relative to a gradient's largest value."""
    slack = 2 * torch.finfo(out_dtype or tensors[0].dtype).eps
    return check_rows(op, *tensors, slack=slack, save_output=True, out_dtype=out_dtype, **keywords)


@OPS
@pytest.mark.parametrize("shape", [(3, 8), (700, 128), (3, 99, 768), (40, 5000), (33, 77)], ids=str)
def test_gradients(device, dtype, op, shape):
    tensors = operands(shape, dtype, device)
    (output, *_), calls = check(op, *tensors)
    assert torch.equal(output, check_rows(op, *tensors)[0][0])
    is_direct = shape[-1] % 8 == 0 and dtype is not torch.float64
    assert calls == FUSED if device == "cpu" or is_direct else calls["keep_columns"] == 1


@OPS
@pytest.mark.parametrize(
    ("dtype", "of_parameters", "out_dtype"),
    [
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float32, torch.float32, torch.float16),
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, torch.float32),
    ],
)
@pytest.mark.parametrize("width", [264, 45])
def test_mixed_dtypes(device, op, width, dtype, of_parameters, out_dtype):
    x, weight, bias, grad = operands((130, width), of_parameters, device)
    _, calls = check(op, x.to(dtype), weight, bias, grad, out_dtype=out_dtype)
    assert calls == FUSED if width == 264 else calls["keep_columns"] == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [None, 1])
def test_layouts_offsets_and_missing_parameters(device, layout, dim):
    x, weight, bias, grad = operands((3, 16, 5, 16), torch.float32, device)
    x = x if "last dim" in layout else LAYOUTS[layout](x)
    for parameters in ((weight - 1, bias), (None, bias * 5), (weight - 1, None), (None, None)):
        check("layer_norm", x, *parameters, LAYOUTS[layout](grad), dim=dim, weight_offset=1.0)


@OPS
def test_the_input_is_freed(device, op):
    leaf, weight, _, grad = operands((64, 256), torch.float32, device)
    for save_output in (False, True, True):  # The eager layer has loaded by the last call.
        x = leaf.requires_grad_() * 2
        storage = weakref.ref(x.untyped_storage())
        output = getattr(torch_ops, op)(x, 256, weight, save_output=save_output)
        del x
        assert (storage() is None) is save_output
        output.backward(grad)


@pytest.fixture(params=["eager layer", "python"])
def either_path(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(eager, "layer", eager.ABSENT)
    elif eager.layer is eager.ABSENT:
        pytest.skip("the eager layer is turned off")


@OPS
@pytest.mark.parametrize(("width", "zeros"), [(48, 9), (48, 12), (48, 48), (77, 40), (1032, 1031)])
def test_any_number_of_weights_may_be_zero(device, either_path, dtype, op, width, zeros):
    x, weight, bias, grad = operands((37, width), dtype, device)
    weight[torch.randperm(width)[:zeros]] = 0
    assert check(op, x, weight, bias, grad)[1]["norm_backward_from_output"]


def deep(x, weight, bias):
    """Runs so many norms that, on a GPU, the first ones free their unused kept columns."""
    for _ in range(3):
        x = x + torch_ops.rms_norm(x, 48, weight, 1e-5, save_output=True)
        x = x + torch_ops.layer_norm(x, 48, weight, bias, save_output=True)
    return x


def deep_in_torch(x, weight, bias):
    for _ in range(3):
        x = x + F.rms_norm(x, [48], weight, 1e-5)
        x = x + F.layer_norm(x, [48], weight, bias)
    return x


def check_as_weights_become_zero(prepare, device):
    """Repeats a step while more and more weights become zero, and checks its results each time.

    `prepare(tensors, grad)` is called while the weights are still ordinary, and returns the step.
    """
    x, grad = (noise((37, 48), torch.float32, device) for _ in range(2))
    tensors = [x, torch.rand(48, device=device) + 0.5, noise([48], torch.float32, device, 0.1)]
    step = prepare(tensors, grad)
    for zeros in (0, 9, 48):
        tensors[1].data[:zeros] = 0  # A write through `.data` bumps no version counter.
        expected = with_grads(deep_in_torch, [t.double() for t in tensors], grad.double())
        for ours, exact in zip(step(), expected, strict=True):
            assert (ours - exact).abs().max() <= 1e-5 * exact.abs().max(), zeros


def within(context):
    def run(*tensors):
        with context():
            return deep(*tensors)

    return run


def checkpointed(reentrant):
    return lambda *tensors: checkpoint(deep, *tensors, use_reentrant=reentrant)


def backward_step(function, context=contextlib.nullcontext):
    """Uses `backward`, because a reentrant checkpoint does not support `torch.autograd.grad`."""

    def step(tensors, grad):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*leaves)
        with context():
            output.backward(grad)
        return [output, *(leaf.grad for leaf in leaves)]

    return lambda tensors, grad: lambda: step(tensors, grad)


def counting_flops():
    return FlopCounterMode(display=False)


def recorded(tensors, grad):
    graph = make_fx(lambda *tensors: with_grads(deep, tensors, grad))(*tensors)
    return lambda: graph(*tensors)


MODES = {
    "eager": backward_step(deep),
    "checkpoint": backward_step(checkpointed(False)),
    "reentrant checkpoint": backward_step(checkpointed(True)),
    "checkpoint, recomputed in a dispatch mode": backward_step(checkpointed(False), counting_flops),
    "save_on_cpu": backward_step(within(torch.autograd.graph.save_on_cpu)),
    "dispatch mode": backward_step(within(counting_flops)),
    "make_fx": recorded,
    "compiled autograd": backward_step(
        deep, lambda: compiled_autograd._enable(torch.compile(backend="eager"))
    ),
}


@pytest.mark.parametrize("mode", MODES)
def test_weights_that_become_zero(device, either_path, fresh_compiler, mode):
    check_as_weights_become_zero(MODES[mode], device)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_weights_that_become_zero_after_compiling(device, fresh_compiler, backend):
    compiled = torch.compile(deep, backend=backend, fullgraph=True)
    check_as_weights_become_zero(backward_step(compiled), device)


@pytest.mark.cuda
def test_weights_that_become_zero_after_a_graph_is_captured(either_path):
    def capture(tensors, grad):
        with_grads(deep, tensors, grad)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = with_grads(deep, tensors, grad)
        return lambda: graph.replay() or results

    check_as_weights_become_zero(capture, "cuda")


def test_weights_that_become_zero_after_accelerate(device, either_path):
    kinds = [torch.nn.LayerNorm, torch.nn.RMSNorm, torch_ops.nn.LayerNorm, torch_ops.nn.RMSNorm]
    model = torch.nn.Sequential(*(kind(48, eps=1e-5) for kind in kinds)).to(device)
    exact = copy.deepcopy(model).double()
    torch_ops.accelerate(model, save_memory=True)
    x, grad = (noise((37, 48), torch.float32, device) for _ in range(2))
    for zeros in (0, 9, 30):
        results = []
        for each, dtype in ((model, torch.float32), (exact, torch.float64)):
            for index, norm in enumerate(each):
                norm.weight.data[index : index + zeros] = 0
            leaves = [x.to(dtype).requires_grad_(), *each.parameters()]
            results.append(torch.autograd.grad(each(leaves[0]), leaves, grad.to(dtype)))
        for ours, expected in zip(*results, strict=True):
            assert (ours - expected).abs().max() <= 1e-5 * expected.abs().max(), zeros


@pytest.mark.parametrize("view", [lambda t: t.data, torch.Tensor.detach], ids=["data", "detach"])
def test_the_parameters_may_change_before_the_backward_pass(device, either_path, view):
    *tensors, grad = operands((37, 48), torch.float32, device)

    def norm(x, weight, bias):
        return torch_ops.layer_norm(x, 48, weight, bias, save_output=True)

    def norm_then_change(x, *parameters):
        output = norm(x, *parameters)
        for parameter in parameters:
            view(parameter).zero_()
        return output

    expected = with_grads(norm, tensors, grad)
    assert all(map(torch.equal, with_grads(norm_then_change, tensors, grad), expected))


def test_the_input_may_be_changed_in_place_whatever_the_weights(device, either_path):
    x, weight, _, grad = operands((37, 48), torch.float32, device)
    weight[:20] = 0

    def block(x, weight, add):
        hidden = x * 1
        return add(hidden, torch_ops.rms_norm(hidden, 48, weight, save_output=True))

    results, expected = (
        with_grads(lambda *tensors, add=add: block(*tensors, add), [x, weight], grad)
        for add in (torch.Tensor.add_, torch.Tensor.add)
    )
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("zeros", [0, 5, 100])
def test_the_cpu_saves_only_the_columns_near_zero(either_path, zeros):
    x, weight, saved = torch.randn(33, 256, requires_grad=True), torch.ones(256), []
    weight[:zeros] = 0
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        torch_ops.rms_norm(x, 256, weight, save_output=True)
    *_, kept, _ = saved
    assert kept.untyped_storage().nbytes() == 33 * max(zeros, 1) * x.itemsize


@pytest.mark.cuda
@pytest.mark.parametrize("zeros", [0, 32, 256])
def test_a_gpu_frees_the_unused_room_of_all_but_the_latest_calls(either_path, zeros):
    x, weight = torch.randn(512, 256, device="cuda"), torch.ones(256, device="cuda")
    weight[:zeros] = 0
    gc.collect()
    before = torch.cuda.memory_allocated()

    def norm():
        return torch_ops.rms_norm(x.requires_grad_(), 256, weight, save_output=True)

    def held():
        return (torch.cuda.memory_allocated() - before) / x.nbytes

    outputs, latest = [norm() for _ in range(10)], kept_columns.CALLS_IN_FLIGHT
    assert 0 < held() - (10 + latest + (10 - latest) * zeros / 256) < 0.2
    assert_same_bits(*(torch.autograd.grad(outputs[index], x, x)[0] for index in (0, -1)))
    del outputs
    assert held() == 0


@pytest.mark.cuda
def test_room_that_a_backward_pass_has_begun_to_read_is_not_resized(either_path):
    """Otherwise a later call on another thread could free memory that the pass is reading."""
    x, held = torch.randn(512, 256, device="cuda", requires_grad=True), []
    for is_read in (False, True):
        gc.collect()
        before, outputs = torch.cuda.memory_allocated(), []
        for index in range(6):
            outputs.append(torch_ops.rms_norm(x, 256, save_output=True))
            if is_read and index == 0:
                torch.autograd.grad(outputs[0], x, x, retain_graph=True)
        held.append((torch.cuda.memory_allocated() - before) / x.nbytes)
        del outputs
    assert held[1] - held[0] == pytest.approx(1, abs=0.01)


@pytest.mark.cuda
def test_a_step_leaves_work_in_the_queue_of_the_gpu(either_path):
    x, weight, bias, grad = operands((64, 48), torch.bfloat16, "cuda")
    slept = torch.cuda.Event()

    def step(x, weight, bias):
        x = deep(x, weight, bias)
        torch.cuda._sleep(1_000_000_000)
        slept.record()
        for _ in range(kept_columns.CALLS_IN_FLIGHT):
            x = torch_ops.layer_norm(x, 48, weight, bias, save_output=True)
        return x

    with_grads(step, [x, weight, bias], grad)  # The first allocations may wait for the GPU.
    torch.cuda.synchronize()
    results = with_grads(step, [x, weight, bias], grad)
    assert not slept.query()
    assert all(result.isfinite().all() for result in results)


def test_parameters_that_broadcast_keep_the_input(device):
    x, weight, bias, grad = operands((3, 5, 16), torch.float32, device)
    parameters = (p.repeat(3, 1, 1) for p in (weight, bias))
    assert check("layer_norm", x, *parameters, grad)[1] == {"norm": 1, "norm_backward": 1}


@pytest.mark.parametrize("dim", [None, 0])
@pytest.mark.parametrize("zeros", [0, 6])
def test_gradcheck(device, dim, zeros):
    leaves = [t.requires_grad_() for t in operands((6, 6), torch.float64, device)[:3]]
    leaves[1].data[:zeros] = 0

    def norms(x, weight, bias):
        keywords = {"dim": dim, "save_output": True}
        return torch_ops.layer_norm(x, 6, weight, bias, **keywords), torch_ops.rms_norm(
            x, 6, weight, **keywords
        )

    assert gradcheck(norms, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(norms, leaves, check_fwd_over_rev=True)


def test_a_changed_output_and_a_bad_flag_are_refused():
    x = torch.randn(2, 8, requires_grad=True)
    output = torch_ops.layer_norm(x, 8, save_output=True).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    with pytest.raises(TypeError, match="save_output must be a bool"):
        torch_ops.rms_norm(x, 8, save_output="yes")
