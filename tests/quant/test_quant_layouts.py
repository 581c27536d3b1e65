"""Tests `fake_quantize` at every granularity and on every layout."""

import random

import pytest
import torch
from helpers import DTYPES, LAYOUTS, allocated_bytes
from quant_helpers import CONVENTIONS, GRANULARITIES, INF, NAN, Problem, assert_equal, problem_of

import torch_ops


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_granularities(device, dtype, granularity, convention):
    problem = problem_of(granularity, dtype, device, convention)
    problem.check()
    problem.check_learned()


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("operands", [["input"], ["grad"], ["input", "grad"]], ids=str)
def test_layouts(device, dtype, granularity, operands):
    for lay_out in LAYOUTS.values():
        problem = problem_of(granularity, dtype, device)
        for name in operands:
            setattr(problem, name, lay_out(getattr(problem, name)))
        for result in (*problem.check(), *problem.check_learned()[:2]):
            assert result.stride() == torch.empty_like(problem.input).stride()


@pytest.mark.parametrize("seed", range(150))
def test_random_problems(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank = rng.randint(1, 4)
    sizes = [1, 2, 3, 8, 9, 16, 32, 33] + [96, 257, 1024] * (rank < 3)
    shape = [rng.choice(sizes) for _ in range(rank)]
    dims = [dim for dim in range(rank) if rng.random() < 0.5]
    group_size = rng.choice([None, None, 1, 2, 5, 8, 32])
    problem = Problem.random(
        shape, dims, rng.choice(DTYPES), device, group_size, rng.choice(CONVENTIONS)
    )
    problem.bounds = rng.choice([(-8, 7), (-2, 1), (-3, 12), (-128, 127)])
    problem.input[torch.rand(shape, device=device) < 0.02] = rng.choice([INF, -INF, NAN])
    problem.scale = problem.scale.to(rng.choice(DTYPES))
    if rng.random() < 0.3:  # the scale and the zero point may differ in shape
        name = rng.choice(["scale", "zero_point"])
        setattr(problem, name, getattr(problem, name)[0])
    for name in ("input", "grad", "scale", "zero_point"):
        if getattr(problem, name).ndim:
            setattr(problem, name, rng.choice(list(LAYOUTS.values()))(getattr(problem, name)))
    problem.check_learned()
    problem.zero_point = problem.zero_point.to(rng.choice([torch.int8, torch.int32, *DTYPES]))
    problem.check()


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((3_000_001,), ()), ((3, 700_001), (0,)), ((70_001, 40), (1,)), ((600, 7, 520), (1,))],
    ids=str,
)
def test_segments_that_many_blocks_share(device, dtype, shape, dims):
    problem = Problem.random(shape, dims, dtype, device)
    problem.check()
    problem.check_learned()


def test_each_group_has_its_own_scale(device):
    x = torch.full((5,), 2.6, device=device)
    scale = torch.tensor([1, 2, 0.5], device=device)
    assert torch_ops.fake_quantize(x, scale, 0, -8, 7, group_size=2).tolist() == [3, 3, 2, 2, 2.5]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 5)], ids=str)
def test_scalar_and_empty(device, shape):
    problem = Problem.random(shape, (0,), torch.float32, device)
    problem.check()
    problem.check_learned()


def test_parameters_may_have_more_leading_ones(device):
    problem = Problem.random((6,), (0,), torch.float32, device)
    expected = problem.learned_step()
    problem.scale = problem.scale[None, None]
    assert_equal([result.flatten() for result in problem.learned_step()], expected)
    problem.check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("step", ["step", "learned_step"])
def test_no_operand_is_copied(device, layout, step):
    problem = Problem.random((64, 128, 256), (1,), torch.float32, device)
    problem.input, problem.grad = map(LAYOUTS[layout], (problem.input, problem.grad))
    allocated, results = allocated_bytes(getattr(problem, step), device)
    assert 2 * results[0].nbytes <= allocated < 2.25 * results[0].nbytes


def test_too_many_dimensions_are_refused(device):
    x = torch.ones(30, device=device, dtype=torch.float16).as_strided([2] * 26, [1] * 26)
    with pytest.raises(RuntimeError, match="input has more than 25 dimensions"):
        torch_ops.fake_quantize(x, 1.0, 0, -8, 7)


@pytest.mark.parametrize("dims", [(), (1,), (2,), (0, 2)], ids=str)
def test_slices_of_several_dimensions(device, dtype, dims):
    problem = Problem.random((6, 70, 24), dims, dtype, device)
    problem.input, problem.grad = (
        t.new_full((6, 73, 40), NAN)[:, 2:72, 8:32].copy_(t) for t in (problem.input, problem.grad)
    )
    problem.check()
    problem.check_learned()
