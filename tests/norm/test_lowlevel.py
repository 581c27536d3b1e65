"""Tests the layer norm in `torch_ops.lowlevel`, with its `out` and `stream` arguments."""

import pytest
import torch
from helpers import LAYOUTS
from norm_helpers import Norm

from torch_ops import lowlevel

EPS = 1e-5
SHAPES = [(7,), (3, 5, 64), (131, 1001), (16, 96), (2, 400_008)]


class Passes:
    """Holds arguments for the forward, backward and inference functions on the same input."""

    def __init__(self, shape, dtype, device, **keywords):
        self.norm = norm = Norm("layer_norm", shape, dtype, device, **keywords)
        _, mean, var = lowlevel.layer_norm_forward(norm.input, norm.weight, norm.bias, EPS)
        shared = {"input": norm.input, "weight": norm.weight, "eps": EPS}
        self.arguments = {
            "forward": shared | {"bias": norm.bias},
            "backward": shared | {"grad": norm.grad, "mean": mean, "var": var},
            "inference": shared | {"bias": norm.bias, "mean": mean, "var": var},
        }

    def __call__(self, name, out=None, **changes):
        """Calls one function. `out` and the result are sequences, even for inference."""
        function = getattr(lowlevel, f"layer_norm_{name}")
        if name == "inference":
            return (function(**self.arguments[name] | changes, out=out and out[0]),)
        return function(**self.arguments[name] | changes, out=out)


@pytest.fixture(params=["forward", "backward", "inference"])
def name(request):
    return request.param


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_passes_are_those_of_layer_norm(device, dtype, shape):
    passes = Passes(shape, dtype, device)
    expected = passes.norm.check()
    output, mean, var = passes("forward")
    assert all(map(torch.equal, [output, *passes("backward")], expected))

    real = torch.promote_types(dtype, torch.float32)
    exact = torch.var_mean(passes.norm.input.double(), -1, correction=0, keepdim=True)
    torch.testing.assert_close((var, mean), tuple(moment.to(real) for moment in exact))
    torch.testing.assert_close(passes("inference")[0], output)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inference_uses_the_statistics_that_it_is_given(device, layout):
    norm = Norm("layer_norm", (8, 16, 40), torch.float32, device).lay_out(LAYOUTS[layout])
    mean, var = (LAYOUTS[layout](torch.rand(8, 16, 1, device=device) + 1) for _ in range(2))
    before = mean.clone(), var.clone()
    output = lowlevel.layer_norm_inference(norm.input, norm.weight, norm.bias, mean, var, 0.5)
    torch.testing.assert_close(
        output, (norm.input - mean) / (var + 0.5).sqrt() * norm.weight + norm.bias
    )
    assert all(map(torch.equal, (mean, var), before))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_statistics_keep_the_order_of_the_rows(device, layout):
    x = LAYOUTS[layout](torch.randn(8, 16, 40, device=device))
    _, mean, var = lowlevel.layer_norm_forward(x, None, None, EPS)
    torch.testing.assert_close((var, mean), torch.var_mean(x, -1, correction=0, keepdim=True))


def test_backward_without_a_weight(device):
    passes = Passes((9, 24), torch.float32, device)
    ones = torch.ones(24, device=device)
    torch.testing.assert_close(passes("backward", weight=None), passes("backward", weight=ones))


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "expanded" not in name])
@pytest.mark.parametrize("shape", [(8, 16, 40), (9, 333)], ids=str)
def test_the_callers_buffers_are_filled_and_returned(device, name, shape, layout):
    passes = Passes(shape, torch.float32, device)
    expected = passes(name)
    out = [torch.full_like(result, torch.nan) for result in expected]
    out[0] = LAYOUTS[layout](out[0])
    assert all(result is buffer for result, buffer in zip(passes(name, out), out, strict=True))
    torch.testing.assert_close(out, expected)
    if "gaps" in layout:
        assert out[0]._base.isnan().sum() == out[0]._base.numel() - out[0].numel()


def test_some_buffers_may_be_left_out(device):
    passes = Passes((9, 24), torch.float32, device)
    mean = torch.empty(9, 1, device=device)
    results = passes("forward", (None, mean, None))
    assert results[1] is mean and all(map(torch.equal, results, passes("forward")))


def test_the_output_buffer_sets_the_dtype(device):
    passes = Passes((9, 24), torch.bfloat16, device, out_dtype=torch.float32)
    output = passes("forward", (torch.empty(9, 24, device=device), None, None))[0]
    assert torch.equal(output, passes.norm.check()[0])


@pytest.mark.parametrize("layout", ["contiguous", "misaligned", "transposed", "element gaps"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_in_place(device, name, shape, layout):
    passes = Passes(shape, torch.float32, device)
    expected = passes(name)
    replaced = "grad" if name == "backward" else "input"
    buffer = LAYOUTS[layout](passes.arguments[name][replaced].clone())
    results = passes(name, [buffer, None, None], **{replaced: buffer})
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


def shifted_input(arguments, _):
    both = arguments["input"].new_ones(9 * 24 + 1)
    arguments["input"] = both[1:].view(9, 24)
    return both[:-1].view(9, 24)


BAD_BUFFERS = {
    "shape": (lambda _, good: good[1:], "must have shape"),
    "dtype": (lambda _, good: good.double(), "cannot be torch.float64|must have .*dtype"),
    "device": (lambda _, good: good.to("meta"), "is on .*meta"),
    "sparse": (lambda _, good: good.to_sparse(), "must be an ordinary strided"),
    "itself": (lambda _, good: good[:1].expand(good.shape), "overlaps itself|must be contiguous"),
    "overlap": (
        lambda a, good: (
            a["input"].view(-1)[1 : 1 + good.numel()].view(good.shape)
            if good.numel() < 216
            else shifted_input(a, good)
        ),
        "overlaps input",
    ),
    "leaf": (lambda _, good: good.requires_grad_(), "requires grad"),
    "negated": (lambda _, good: torch._neg_view(good), "is a lazily negated view"),
}
RESULTS = {
    "forward": ["output", "mean", "var"],
    "backward": ["grad_input", "grad_weight", "grad_bias"],
    "inference": ["output"],
}


@pytest.mark.parametrize("fault", BAD_BUFFERS)
@pytest.mark.parametrize(("name", "result"), [(n, r) for n in RESULTS for r in RESULTS[n]])
def test_a_bad_buffer_is_refused_before_anything_is_written(device, name, result, fault):
    passes = Passes((9, 24), torch.float32, device)
    out = [torch.full_like(good, 7) for good in passes(name)]
    watched, index = list(out), RESULTS[name].index(result)
    spoil, message = BAD_BUFFERS[fault]
    out[index] = spoil(passes.arguments[name], out[index])
    before = passes.arguments[name]["input"].clone()
    with pytest.raises(RuntimeError, match=f"{result} .*({message})"):
        passes(name, out)
    assert all((buffer == 7).all() for buffer in watched)
    assert torch.equal(passes.arguments[name]["input"], before)


def test_buffers_may_not_overlap_each_other_or_a_transposed_input(device):
    passes = Passes((24, 24), torch.float32, device)
    mean = torch.empty(24, 1, device=device)
    with pytest.raises(RuntimeError, match="mean overlaps var"):
        passes("forward", (None, mean, mean))
    with pytest.raises(RuntimeError, match="output overlaps input"):
        passes("forward", (passes.norm.input.t(), None, None))
    with pytest.raises(RuntimeError, match="grad_input overlaps input"):
        passes("backward", (passes.norm.input, None, None))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mean": torch.ones(9)}, RuntimeError, r"mean must have shape \[9, 1\]"),
        ({"var": torch.ones(9, 1).half()}, RuntimeError, "var must have dtype torch.float32"),
        ({"grad": torch.ones(9, 23)}, RuntimeError, "grad must have shape"),
        ({"input": torch.ones(())}, RuntimeError, "input must have at least one dimension"),
        ({"eps": -1}, RuntimeError, "eps must be zero or positive"),
        ({"mean": None}, TypeError, "mean must be a tensor"),
        ({"out": torch.ones(9, 24)}, TypeError, r"out must be a tuple \(grad_input, "),
        ({"out": (1, None, None)}, TypeError, "grad_input must be a tensor"),
        ({"stream": 0}, TypeError, "stream must be a torch.cuda.Stream"),
        ({"stream": torch.Stream(device="cpu")}, RuntimeError, "stream must be a CUDA stream"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        Passes((9, 24), torch.float32, "cpu")("backward", **changes)


def test_no_graph_is_recorded_and_a_saved_buffer_is_noticed(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    output = lowlevel.layer_norm_forward(x, None, None, EPS)[0]
    assert not output.requires_grad
    loss = (x * output).sum()
    lowlevel.layer_norm_forward(x, None, None, EPS, out=(output, None, None))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)], ids=str)
def test_empty(device, shape):
    passes = Passes(shape, torch.float32, device)
    output, mean, var = passes("forward")
    assert output.shape == passes("inference")[0].shape == shape
    assert mean.shape == var.shape == (shape[0], 1) and mean.isnan().all()
    assert all((grad == 0).all() for grad in passes("backward"))


@pytest.mark.cuda
def test_the_callers_stream(name):
    passes = Passes((131, 1001), torch.float32, "cuda")
    expected, x = passes(name), torch.zeros_like(passes.norm.input)
    stream, current = torch.cuda.Stream(), torch.cuda.current_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would still read zeros.
        x.copy_(passes.norm.input)
    results = passes(name, input=x, stream=stream)
    assert torch.cuda.current_stream() == current
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))
    with pytest.raises(RuntimeError, match="stream must be a CUDA stream on the input's device"):
        Passes((3, 8), torch.float32, "cpu")(name, stream=stream)
