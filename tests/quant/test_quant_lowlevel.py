"""Tests the `out` and `stream` arguments of the fake-quantization functions in `lowlevel`."""

import pytest
import torch
from helpers import LAYOUTS, allocated_bytes
from quant_helpers import NAN, Problem, assert_equal, problem_of

from torch_ops import lowlevel

WRITABLE = [name for name in LAYOUTS if "expanded" not in name]
SOME = ["tensor", "odd rows", "columns", "groups", "odd short last group"]


@pytest.fixture(params=["forward", "backward"])
def name(request):
    return request.param


def run(name, problem, **keywords):
    operands = problem.operands if name == "forward" else (problem.grad, *problem.operands)
    function = getattr(lowlevel, f"fake_quantize_{name}")
    return function(*operands, *problem.bounds, **problem.keywords, **keywords)


@pytest.mark.parametrize("granularity", SOME)
def test_the_callers_buffer_is_filled_and_returned(device, dtype, name, granularity):
    problem = problem_of(granularity, dtype, device)
    expected = problem.step()[name == "backward"]
    for layout in WRITABLE:
        out = LAYOUTS[layout](torch.full_like(expected, NAN))
        assert run(name, problem, out=out) is out
        assert_equal(out, expected)
        if "gaps" in layout:
            assert out._base.isnan().sum() == out._base.numel() - out.numel()


@pytest.mark.parametrize("granularity", SOME)
@pytest.mark.parametrize("layout", WRITABLE)
def test_in_place(device, name, granularity, layout):
    problem = problem_of(granularity, torch.float16, device)
    expected = run(name, problem)
    replaced = "input" if name == "forward" else "grad"
    setattr(problem, replaced, LAYOUTS[layout](getattr(problem, replaced)))
    assert_equal(run(name, problem, out=getattr(problem, replaced)), expected)


@pytest.mark.parametrize("dims", [(), (0,), (1,)], ids=str)
def test_nothing_is_allocated(device, name, dims):
    problem = Problem.random((2000, 1000), dims, torch.float32, device)
    out = torch.empty_like(problem.input)
    assert allocated_bytes(lambda: run(name, problem, out=out), device)[0] == 0


def test_no_gradient_is_recorded(device, name):
    problem = problem_of("rows", torch.float32, device)
    problem.input.requires_grad_()
    problem.scale.requires_grad_()
    assert not run(name, problem).requires_grad


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (lambda p: p.input[1:].clone(), "must have shape"),
        (lambda p: p.input.double(), "must have dtype torch.float32"),
        (lambda p: p.input.to("meta"), "meta"),
        (lambda p: p.input.clone()[:1].expand_as(p.input), "overlaps itself"),
        (lambda p: p.input.t(), "overlaps input"),
        (lambda p: p.scale.expand_as(p.input), "overlaps scale"),
        (lambda p: p.input.clone().requires_grad_(), "requires grad"),
    ],
)
def test_a_bad_buffer_is_refused_with_nothing_written(device, name, buffer, message):
    problem = Problem.random((8, 8), (0,), torch.float32, device)
    out = buffer(problem)
    before = out.detach().clone()
    with pytest.raises(RuntimeError, match=f"(output|grad_input) .*{message}"):
        run(name, problem, out=out)
    assert out.is_meta or torch.equal(out, before)


@pytest.mark.parametrize(
    ("grad", "message"), [(torch.ones(8), "must have shape"), (torch.ones(8, 8).half(), "dtype")]
)
def test_a_gradient_unlike_the_input_is_refused(device, grad, message):
    problem = Problem.random((8, 8), (0,), torch.float32, device)
    problem.grad = grad.to(device)
    with pytest.raises(RuntimeError, match=f"grad .*{message}"):
        run("backward", problem)


@pytest.mark.cuda
def test_the_callers_stream(name):
    problem, stream = problem_of("rows", torch.float32, "cuda"), torch.cuda.Stream()
    expected, values = run(name, problem), problem.input.clone()
    problem.input.fill_(NAN)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the NaNs
        problem.input.copy_(values)
    result = run(name, problem, stream=stream)
    torch.cuda.synchronize()
    assert_equal(result, expected)
