"""Tests the gradients of learned step size quantization (LSQ), and `LearnableFakeQuantize`."""

import copy

import pytest
import torch
from helpers import with_grads
from quant_helpers import CONVENTIONS, INF, NAN, Problem, assert_equal
from torch.ao import quantization as ao
from torch.autograd import gradcheck, gradgradcheck

import torch_ops
from torch_ops.nn import LearnableFakeQuantize

SMALL = {
    "tensor": ((3, 7), (), None),
    "rows": ((3, 7), (0,), None),
    "columns": ((7, 3), (1,), None),
    "groups": ((2, 10), (0, 1), 4),
}
HISTOGRAM = ao.HistogramObserver.with_args(bins=32)
PER_CHANNEL = {
    "observer": ao.PerChannelMinMaxObserver,
    "dtype": torch.qint8,
    "qscheme": torch.per_channel_symmetric,
}


def smooth_form(problem):
    """Returns a function for gradcheck: its values are smooth, and its gradients are our kernels'.

    The values come from a surrogate that holds two things fixed at the problem's operands: each
    element's rounding error in steps, and which elements are clipped. LSQ's gradients are the exact
    derivatives of that surrogate.
    """
    x, scale, zero_point = problem.input, *map(problem.spread, problem.operands[1:])
    output, passed = with_grads(lambda x: problem(x, *problem.operands[1:]), [x], x * 0 + 1)
    inside = passed == 1
    assert inside.any() and not inside.all()
    added, bound = (output - x) / scale, output / scale + zero_point

    def function(x, scale, zero_point):
        ours = problem(x, scale, zero_point)
        scale, zero_point = problem.spread(scale), problem.spread(zero_point)
        surrogate = torch.where(inside, x + added * scale, (bound - zero_point) * scale)
        return surrogate.detach() + (ours - ours.detach())

    return function


def small_problem(granularity, device, convention="torch"):
    shape, dims, group_size = SMALL[granularity]
    problem = Problem.random(shape, dims, torch.float64, device, group_size, convention)
    problem.input *= 2
    return problem


@pytest.mark.parametrize("granularity", SMALL)
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_gradcheck_against_the_surrogate(device, granularity, convention):
    problem = small_problem(granularity, device, convention)
    leaves = [t.clone().requires_grad_() for t in problem.operands]
    assert gradcheck(smooth_form(problem), leaves, check_batched_grad=True, check_forward_ad=True)


@pytest.mark.parametrize("granularity", SMALL)
def test_second_derivatives(device, granularity):
    """Differentiates the backward pass by the incoming gradient, and by the parameters.

    The second check uses clipped inputs, for which the output is smooth in the parameters.
    """
    problem = small_problem(granularity, device, "megengine")
    leaves = [t.clone().requires_grad_() for t in problem.operands]
    recorded = torch.autograd.grad(problem(*leaves), leaves, problem.grad, create_graph=True)
    torch.testing.assert_close(list(recorded), problem.learned_step()[1:])
    x = problem.input.sign() * 100
    assert gradgradcheck(lambda *parameters: problem(x, *parameters), leaves[1:])
    grad = problem.grad.requires_grad_()
    assert gradcheck(
        lambda grad: torch.autograd.grad(problem(*leaves), leaves, grad, create_graph=True), grad
    )


def learned_grads(x, grad, scale, zero_point, device, **keywords):
    operands = [torch.tensor(t, dtype=torch.float32, device=device) for t in (x, scale, zero_point)]
    results = with_grads(
        lambda *t: torch_ops.fake_quantize(*t, -128, 127, **keywords),
        operands,
        torch.tensor(grad, device=device),
    )
    return [result.tolist() for result in results[1:]]


def test_known_values(device):
    assert learned_grads([1000], [1], 1, -3, device) == [[0], 130, -1]
    assert learned_grads([0.75, -1000], [2, 1], 2, 0, device) == [[2, 0], -128.75, -2]
    assert learned_grads([1000], [1], 1, -3, device, grad_factor=0.5) == [[0], 65, -0.5]


def test_special_values(device):
    assert learned_grads([NAN, INF, -INF], [INF, 1, 2], 1, 0, device) == [[0, 0, 0], -129, -3]
    assert learned_grads([0.25], [INF], 1, 0, device) == [[INF], -INF, 0]


def test_the_ends_of_the_range_are_inside(device):
    assert learned_grads([127.25, -128.5], [1, 2], 1, 0, device) == [[1, 2], 0.75, 0]


def test_as_torchs_learnable_op(device):
    problem = Problem.random((16, 300), (0,), torch.float32, device)
    problem.zero_point = problem.zero_point.round()

    def stock(x, scale, zero_point):
        return torch._fake_quantize_learnable_per_channel_affine(
            x, scale[:, 0], zero_point[:, 0], 0, *problem.bounds, 1.0
        )

    expected = with_grads(stock, problem.operands, problem.grad)
    torch.testing.assert_close(problem.learned_step(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wanted", [(1,), (2,), (0, 1), (0, 2), (1, 2)], ids=str)
def test_only_what_is_wanted(device, wanted):
    problem = Problem.random((9, 40), (0,), torch.bfloat16, device)
    expected = problem.learned_step()[1:]
    leaves = [t.clone().requires_grad_(i in wanted) for i, t in enumerate(problem.operands)]
    problem(*leaves).backward(problem.grad)
    for index, leaf in enumerate(leaves):
        assert torch.equal(leaf.grad, expected[index]) if index in wanted else leaf.grad is None


def test_a_learned_scale_beside_a_number(device):
    problem = Problem.random((9, 40), (0,), torch.float32, device)
    problem.zero_point = torch.ones((), device=device)
    actual = with_grads(lambda x, s: problem(x, s, 1), problem.operands[:2], problem.grad)
    assert_equal(actual, problem.learned_step()[:3])


def test_the_sums_do_not_depend_on_the_thread_count():
    problem, threads = Problem.random((700, 999), (), torch.float32, "cpu"), torch.get_num_threads()
    expected = problem.learned_step()
    torch.set_num_threads(threads + 1)
    try:
        assert_equal(problem.learned_step(), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "options", [{}, PER_CHANNEL, {"observer": HISTOGRAM}], ids=["tensor", "rows", "own"]
)
def test_the_module_starts_from_the_first_batch_alone(device, dtype, options):
    module, twin = (LearnableFakeQuantize(**options).to(device) for _ in range(2))
    parameters = list(module.parameters())
    x = torch.randn(6, 50, device=device).to(dtype)
    module(x[:0, :0])
    output = module(x)
    twin.activation_post_process(x.float())
    scale, zero_point = twin.activation_post_process.calculate_qparams()
    module(x * 10)
    assert_equal(module.calculate_qparams(), (scale, zero_point.long()))
    assert all(a is b for a, b in zip(parameters, module.parameters(), strict=True))
    bounds = module.quant_min, module.quant_max
    assert_equal(output, torch_ops.fake_quantize(x, scale[:, None], zero_point[:, None], *bounds))


@pytest.mark.parametrize("scaling", [False, True])
def test_the_modules_gradients(device, scaling):
    module = LearnableFakeQuantize(
        ao.PerChannelMinMaxObserver, 0, 15, ch_axis=1, use_grad_scaling=scaling
    ).to(device)
    x = torch.randn(5, 3, 4, device=device)
    module(x / 2)
    (module(x) + module(x)).backward(x.cos() / 2)
    factor = (20 * 15) ** -0.5 if scaling else 1.0
    expected = with_grads(
        lambda s, z: torch_ops.fake_quantize(x, s[:, None], z[:, None], 0, 15, grad_factor=factor),
        [module.scale, module.zero_point],
        x.cos(),
    )
    torch.testing.assert_close([module.scale.grad, module.zero_point.grad], expected[1:])


def test_learning_lowers_the_error(device):
    module = LearnableFakeQuantize(quant_min=0, quant_max=7).to(device)
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    x, errors = torch.randn(4000, device=device), []
    for _ in range(100):
        optimizer.zero_grad()
        errors.append((module(x) - x).square().mean())
        errors[-1].backward()
        optimizer.step()
    assert errors[-1] < 0.6 * errors[0]


def test_a_symmetric_zero_point_is_not_trained():
    assert [name for name, _ in LearnableFakeQuantize(**PER_CHANNEL).named_parameters()] == [
        "scale"
    ]


def test_parameters_are_brought_back_into_range(device):
    module, x = LearnableFakeQuantize().to(device), torch.randn(9, device=device)
    module(x)
    module.scale.data.fill_(-1)
    module.zero_point.data.fill_(300)
    scale, zero_point = module.calculate_qparams()
    assert scale > 0 and zero_point == 255
    assert_equal(module(x), torch_ops.fake_quantize(x, scale, zero_point, 0, 255))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_disabled_module_passes_everything(device, create_graph):
    module, x = LearnableFakeQuantize().to(device), torch.randn(99, device=device)
    module(x / 9)
    module.apply(ao.disable_fake_quant)
    leaves = [x.requires_grad_(), *module.parameters()]
    grad, *sums = torch.autograd.grad(module(x), leaves, x.cos(), create_graph=create_graph)
    assert torch.equal(module(x), x) and torch.equal(grad, x.cos()) and not any(sums)


def test_given_values_are_not_initialized_again(device):
    x, calibrated = torch.randn(6, 9, device=device), ao.FakeQuantize(**PER_CHANNEL).to(device)
    calibrated(x)
    loaded = LearnableFakeQuantize(**PER_CHANNEL).to(device)
    loaded.load_state_dict(calibrated.state_dict(), strict=False)
    loaded(x * 10)
    assert_equal(loaded.scale.detach(), calibrated.scale)

    set_by_hand = LearnableFakeQuantize().to(device).apply(ao.disable_observer)
    set_by_hand.scale.data.fill_(0.5)
    set_by_hand(x)
    assert set_by_hand.scale == 0.5


@pytest.mark.parametrize("options", [{}, PER_CHANNEL], ids=["tensor", "rows"])
def test_the_state_of_an_uncalibrated_quantizer_is_no_warm_start(device, options):
    loaded, fresh = (LearnableFakeQuantize(**options).to(device) for _ in range(2))
    loaded.load_state_dict(ao.FakeQuantize(**options).state_dict(), strict=False)
    x = torch.randn(6, 9, device=device)
    assert_equal(loaded(x), fresh(x))


def test_a_loaded_module_keeps_what_was_learned(device):
    trained, x = LearnableFakeQuantize(**PER_CHANNEL).to(device), torch.randn(6, 9, device=device)
    untouched = copy.deepcopy(trained.state_dict())
    trained(x)
    trained.scale.data *= 3
    loaded = LearnableFakeQuantize(**PER_CHANNEL).to(device)
    loaded.load_state_dict(trained.state_dict())
    assert_equal(loaded(x * 2), trained(x * 2))
    loaded.load_state_dict(untouched)
    loaded(x)
    torch.testing.assert_close(loaded.scale * 3, trained.scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_min": 0}, "quant_min and quant_max must be given together"),
        ({"quant_min": -8, "quant_max": 7}, r"range \[-8, 7\] does not fit dtype torch.quint8"),
        ({"quant_min": 7, "quant_max": 0}, r"quant_min \(7\) must be below quant_max \(0\)"),
        ({"channel_len": 3}, "channel_len needs a per-channel qscheme"),
        (PER_CHANNEL | {"channel_len": 0}, "channel_len must be a positive integer"),
        (PER_CHANNEL | {"qscheme": torch.per_channel_affine_float_qparams}, "qscheme"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        LearnableFakeQuantize(**options)


def test_a_wrong_channel_count_changes_nothing(device):
    module = LearnableFakeQuantize(**PER_CHANNEL, channel_len=3).to(device)
    with pytest.raises(RuntimeError, match=r"scale must have shape \[4\], got \[3\]"):
        module(torch.randn(4, 5, device=device))
    assert module(torch.randn(3, 5, device=device)).shape == (3, 5)
