"""Compares the observing modules with torch.ao's after every step."""

import copy
import pickle

import pytest
import torch
from helpers import LAYOUTS, run_python, with_grads
from quant_helpers import NAN, assert_equal
from torch.ao import quantization as ao

import torch_ops
from torch_ops._core import routing

pytestmark = pytest.mark.filterwarnings("ignore:Please use quant_min", "ignore::DeprecationWarning")

PLAIN, FUSED = "FakeQuantize", "FusedMovingAvgObsFakeQuantize"
INT8 = {"dtype": torch.qint8, "quant_min": -128, "quant_max": 127}
ROWS = {"observer": ao.MovingAveragePerChannelMinMaxObserver}
AVERAGING = {
    "default": {},
    "fast average": {"averaging_constant": 0.3, "quant_min": 0, "quant_max": 15},
    "reduced": {"quant_min": 0, "quant_max": 255, "reduce_range": True},
    "symmetric": INT8 | {"qscheme": torch.per_tensor_symmetric},
    "narrow symmetric": INT8 | {"qscheme": torch.per_tensor_symmetric, "quant_min": -127},
    "unsigned symmetric": {"qscheme": torch.per_tensor_symmetric},
    "custom symmetric": {"qscheme": torch.per_tensor_symmetric, "quant_min": 0, "quant_max": 15},
    "int16": {"dtype": torch.int16, "quant_min": -32768, "quant_max": 32767, "eps": 2**-12},
    "rows": ROWS | INT8,
    "symmetric rows": ROWS | INT8 | {"qscheme": torch.per_channel_symmetric},
}
OTHERS = {
    "extremes": {"observer": ao.MinMaxObserver},
    "uint16": {"dtype": torch.uint16, "qscheme": torch.per_tensor_symmetric},
    "extremes of columns": {"observer": ao.PerChannelMinMaxObserver, "ch_axis": 2},
    "channels": ROWS | {"ch_axis": 1},
    "float zero points": ROWS | {"qscheme": torch.per_channel_affine_float_qparams},
    "histogram": {"observer": ao.HistogramObserver, "bins": 64},
    "fixed": {"observer": ao.FixedQParamsObserver.with_args(scale=0.02, zero_point=100)},
}
CONFIGURATIONS = {
    f"{name}, {title}": (name, options)
    for name, table in ((PLAIN, AVERAGING | OTHERS), (FUSED, AVERAGING))
    for title, options in table.items()
}
# Inputs whose ranges lie on either side of zero, and one so narrow that its scale is clamped.
DATA = {
    "noise": lambda x: x * 3 + 1,
    "positive": lambda x: x.abs() + 0.5,
    "negative": lambda x: -x.abs(),
    "tiny": lambda x: x * 1e-6,
    "tiny and positive": lambda x: x.abs() * 1e-4,
    "zeros": lambda x: x * 0,
}


@pytest.fixture(params=[PLAIN, FUSED])
def name(request):
    return request.param


def pair(name, device, **options):
    return [getattr(library, name)(**options).to(device) for library in (torch_ops.nn, ao)]


def assert_same_step(ours, stock, x, stock_input=None):
    grad = torch.randn_like(x)
    expected = with_grads(stock, [x if stock_input is None else stock_input], grad)
    assert_equal(with_grads(ours, [x], grad), [result.to(x.dtype) for result in expected])
    assert_equal(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
@pytest.mark.parametrize("path", ["kernels", "primitives"])
def test_every_step_is_torchs(device, configuration, path, monkeypatch, request):
    if path == "primitives":
        request.getfixturevalue("without_layer")
        monkeypatch.setattr(routing, "runs_eagerly", lambda *_: False)
        monkeypatch.setattr(routing, "route", lambda *_: routing.Route.REFERENCE)
    name, options = CONFIGURATIONS[configuration]
    for data in DATA.values():
        ours, stock = pair(name, device, **options)
        for step in range(4):
            assert_same_step(ours, stock, data(torch.randn(31, 5, 9, device=device) * (step + 1)))
        assert_equal(ours.calculate_qparams(), stock.calculate_qparams())


@pytest.mark.parametrize("options", [{}, ROWS], ids=["tensor", "rows"])
def test_the_switches(device, name, options):
    modules = pair(name, device, **options)
    switches = [ao.disable_fake_quant, ao.enable_fake_quant, ao.disable_observer]
    switches += [ao.disable_fake_quant, ao.enable_observer, lambda m: m.fake_quant_enabled.fill_(1)]
    for step, switch in enumerate(switches):
        for module in modules:
            switch(module)
        x = torch.randn(6, 41, device=device) * 5
        if (name, options, step) == (FUSED, ROWS, 0):
            # Torch leaves its resized scales uninitialized here, so only the outputs are compared.
            assert all(torch.equal(module(x), x) for module in modules)
        else:
            assert_same_step(*modules, x)


def test_switched_off_before_the_first_batch(device):
    modules = pair(PLAIN, device, **ROWS)
    for module in modules:
        module.apply(ao.disable_observer).apply(ao.disable_fake_quant)
    assert_same_step(*modules, torch.randn(6, 9, device=device))
    for module in modules:
        module.observer_enabled.fill_(1)
    assert_same_step(*modules, torch.randn(6, 9, device=device))


def test_a_reset_observer_takes_another_channel_count():
    modules = pair(PLAIN, "cpu", **ROWS)
    for channels in (6, 4):
        assert_same_step(*modules, torch.randn(channels, 9))
        for module in modules:
            module.activation_post_process.reset_min_max_vals()


def test_a_zero_point_of_another_dtype(device):
    ours, stock = pair(PLAIN, device)
    ours.zero_point = ours.zero_point.long()
    x = torch.randn(99, device=device)
    assert_equal(ours(x), stock(x))


def test_an_observer_of_another_kind_obeys_them_too(device):
    modules = pair(PLAIN, device, observer=ao.HistogramObserver, bins=32)
    for switch in (ao.enable_observer, ao.disable_observer, lambda m: m.observer_enabled.fill_(1)):
        for module in modules:
            switch(module)
        assert_same_step(*modules, torch.randn(500, device=device))


def test_a_subclass_of_an_observer_runs_its_own_code(device):
    class Halving(ao.MinMaxObserver):
        def forward(self, x):
            return super().forward(x / 2)

    assert_same_step(*pair(PLAIN, device, observer=Halving), torch.randn(500, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, ROWS], ids=["tensor", "rows"])
def test_16_bit_input_under_autocast(device, dtype, name, options):
    ours, stock = pair(name, device, **options)
    for _ in range(3):
        x = torch.randn(6, 41, device=device, dtype=dtype)
        with torch.autocast(device, dtype):
            assert_same_step(ours, stock, x, x.float())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("shape", [(2, 3, 4), (40, 16, 64), (1201, 3, 67)], ids=str)
def test_ranges_on_any_axis_and_layout(device, dtype, shape, axis, layout):
    options = {} if axis is None else ROWS | {"ch_axis": axis}
    x = LAYOUTS[layout](torch.randn(shape, dtype=dtype, device=device) + 5)
    rows = x.float().reshape(-1) if axis is None else x.float().movedim(axis, 0).flatten(1)
    for name in (PLAIN, FUSED):
        module = getattr(torch_ops.nn, name)(**options).to(device)
        assert module(x).stride() == torch.empty_like(x).stride()
        observer = module.activation_post_process
        assert_equal((observer.min_val, observer.max_val), tuple(rows.aminmax(dim=-1)))
        assert module.scale.shape == (1 if axis is None else shape[axis],)


def test_the_fused_module_on_another_axis_is_torchs_on_the_first(device):
    ours, stock = pair(FUSED, device, **ROWS, ch_axis=1)[0], pair(FUSED, device, **ROWS)[1]
    for _ in range(3):
        x = torch.randn(2, 3, 4, device=device)
        assert_equal(ours(x), stock(x.transpose(0, 1)).transpose(0, 1))


def test_a_nan_spoils_its_own_channel(device, name):
    module, x = pair(name, device, **ROWS)[0], torch.randn(3, 999, device=device)
    x[1, 500] = NAN
    assert module(x).isnan().sum(1).tolist() == [0, 999, 0]
    assert module.activation_post_process.min_val.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("options", [{}, ROWS], ids=["tensor", "rows"])
def test_an_empty_batch_is_not_observed(device, name, options):
    ours, stock = pair(name, device, **options)
    for _ in range(2):
        assert ours(torch.empty(6, 0, device=device)).shape == (6, 0)
        assert_same_step(ours, stock, torch.randn(6, 9, device=device))


@pytest.mark.parametrize("options", [{}, ROWS], ids=["tensor", "rows"])
def test_state_dicts_go_both_ways(device, name, options):
    used = pair(name, device, **options)
    for module in used:
        module(torch.arange(54.0, device=device).view(6, 9))
    fresh = pair(name, device, **options)
    for module, source in zip(fresh, reversed(used), strict=True):
        module.load_state_dict(source.state_dict())
    assert_same_step(*fresh, torch.randn(6, 9, device=device))


def test_a_first_call_in_inference_mode_does_not_stop_training(device, name):
    ours, stock = pair(name, device, **ROWS)
    x = torch.randn(6, 9, device=device)
    with torch.inference_mode():
        assert_equal(ours(x), stock(x))
    assert_same_step(ours, stock, x * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_state_in_another_dtype(device, name, dtype):
    module, x = pair(name, device)[0].to(dtype), torch.randn(99, device=device).to(dtype)
    assert (module(x) - x).abs().max() < 0.06
    assert module.activation_post_process.max_val == x.max()


@pytest.mark.parametrize("axis", [3, -4, 2**40])
def test_an_axis_out_of_range(device, name, axis):
    with pytest.raises(IndexError, match=f"ch_axis {axis} is out of range"):
        pair(name, device, **ROWS, ch_axis=axis)[0](torch.ones(2, 3, 4, device=device))


@pytest.mark.parametrize("buffer", ["scale", "zero_point"])
@pytest.mark.parametrize("size", [0, 5])
@pytest.mark.parametrize("options", [{}, ROWS], ids=["tensor", "rows"])
def test_a_buffer_of_the_wrong_size(device, name, options, buffer, size):
    module, x = pair(name, device, **options)[0], torch.randn(3, 4, device=device)
    module(x)
    getattr(module, buffer).resize_(size)
    with pytest.raises(RuntimeError, match=f"{buffer} must have"):
        module(x)


@pytest.mark.parametrize("bad", [torch.ones(4, 4), torch.ones(3, 4).long()], ids=["shape", "dtype"])
def test_a_bad_input_changes_nothing(device, name, bad):
    module = pair(name, device, **ROWS)[0]
    module(torch.randn(3, 4, device=device))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=r"scale must have shape \[4\]|input must be float16"):
        module(bad.to(device))
    assert_equal(module.state_dict(), before)


@pytest.mark.parametrize("name", [PLAIN, FUSED, "LearnableFakeQuantize"])
def test_copies_and_pickles(name):
    module, x = getattr(torch_ops.nn, name)(**ROWS), torch.randn(3, 8)
    module(x)
    clones = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    expected = module(x * 2)
    assert all(torch.equal(clone(x * 2), expected) for clone in clones)


def test_the_package_works_without_torch_ao_quantization():
    script = """
import sys, torch
for name in [name for name in sys.modules if name.startswith("torch.ao.quantization")]:
    sys.modules[name] = None
del torch.ao.quantization
import torch_ops
x = torch_ops.nn.LayerNorm(2)(torch.tensor([0.0, 9]))
print(torch_ops.fake_quantize(x, 1, 0, -8, 7).tolist())
torch_ops.nn.FakeQuantize
"""
    done = run_python("-c", script)
    assert done.stdout == "[-1.0, 1.0]\n", done.text
    assert "ImportError: torch_ops.nn.FakeQuantize needs torch.ao.quantization" in done.stderr
