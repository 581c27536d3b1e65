"""Verification leaves a module alone if its library has changed what it computes."""

import contextlib
import copy
import os
import pickle
import types

import pytest
import torch
from accelerate_helpers import build, norms_on_kernels
from helpers import native_calls, run_python
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.ao import quantization as ao
from torch.nn.utils import parametrizations

from torch_ops import accelerate, report
from torch_ops._accelerate import verify


def rewrite_forward(monkeypatch, kind, forward):
    """Imitates a release of the library in which the class's own file has this `forward`."""
    function = types.FunctionType(forward.__code__, kind.forward.__globals__)
    function.__qualname__ = kind.forward.__qualname__
    monkeypatch.setattr(kind, "forward", function)


def in_another_order(self, x):
    mean_square = x.float().square().mean(-1, keepdim=True)
    return self.weight * (x / (mean_square + self.variance_epsilon).sqrt()).to(x.dtype)


def eps_outside_the_root(self, x):
    root = x.float().square().mean(-1, keepdim=True).sqrt()
    return self.weight * (x / (root + self.variance_epsilon)).to(x.dtype)


def with_an_offset(self, x):
    mean_square = x.float().square().mean(-1, keepdim=True)
    return (1 + self.weight) * (x * (mean_square + self.variance_epsilon).rsqrt()).to(x.dtype)


def centered(self, x):
    offsets = x.float() - x.float().mean(-1, keepdim=True)
    variance = offsets.square().mean(-1, keepdim=True)
    return self.weight * (offsets * (variance + self.variance_epsilon).rsqrt()).to(x.dtype)


def clipping_large_values(self, x):
    wide = x.float().clamp(-65504, 65504)
    mean_square = wide.square().mean(-1, keepdim=True)
    return self.weight * (wide * (mean_square + self.variance_epsilon).rsqrt()).to(x.dtype)


def rounding_last(self, x):
    mean_square = x.float().square().mean(-1, keepdim=True)
    return (self.weight * x * (mean_square + self.variance_epsilon).rsqrt()).to(x.dtype)


def with_detached_statistics(self, x):
    mean_square = x.detach().float().square().mean(-1, keepdim=True)
    return self.weight * (x * (mean_square + self.variance_epsilon).rsqrt()).to(x.dtype)


def with_a_detached_weight(self, x):
    mean_square = x.float().square().mean(-1, keepdim=True)
    return self.weight.detach() * (x * (mean_square + self.variance_epsilon).rsqrt()).to(x.dtype)


def otherwise_in_evaluation(self, x):
    mean_square = x.float().square().mean(-1, keepdim=True)
    eps = self.variance_epsilon * (1 if self.training else 2)
    return self.weight * (x * (mean_square + eps).rsqrt()).to(x.dtype)


@pytest.fixture
def llama_norm():
    return pytest.importorskip("transformers.models.llama.modeling_llama").LlamaRMSNorm


@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.parametrize(
    ("forward", "result"),
    [
        (eps_outside_the_root, "output"),
        (with_an_offset, "output"),
        (centered, "output"),
        (clipping_large_values, "output"),
        (otherwise_in_evaluation, "output"),
        (rounding_last, "output's dtype or shape"),
        (with_detached_statistics, "gradient"),
        (with_a_detached_weight, "gradient of weight"),
    ],
)
def test_a_changed_norm_is_left_alone(monkeypatch, llama_norm, forward, result, on_meta, caplog):
    rewrite_forward(monkeypatch, llama_norm, forward)
    with torch.device("meta" if on_meta else "cpu"):
        norm = accelerate(llama_norm(8))
    assert "forward" not in vars(norm)
    assert f"in verification, its {result} differed" in report(norm).skipped[""]
    assert "install a version of that library" in caplog.text


def test_a_rewritten_norm_that_means_the_same_is_accelerated(monkeypatch, llama_norm):
    rewrite_forward(monkeypatch, llama_norm, in_another_order)
    assert norms_on_kernels(accelerate(llama_norm(8))) == 1


def test_a_changed_helper_of_timm(monkeypatch):
    timm = pytest.importorskip("timm.layers.norm")
    norm = accelerate(timm.RmsNorm(8))
    assert norms_on_kernels(norm) == 1
    monkeypatch.setattr(timm, "rms_norm", lambda x, *_: x / x.std(-1, keepdim=True))
    assert norms_on_kernels(accelerate(norm)) == 0


def test_a_pickle_is_verified_again_under_the_library_that_loads_it(monkeypatch, llama_norm):
    stored, x = pickle.dumps(accelerate(llama_norm(8))), torch.randn(3, 8)
    rewrite_forward(monkeypatch, llama_norm, with_an_offset)
    assert torch.equal(pickle.loads(stored)(x), llama_norm(8)(x))


def test_a_helper_that_is_patched_on_the_instance():
    norm = pytest.importorskip("transformers.models.gemma.modeling_gemma").GemmaRMSNorm(8)
    norm._norm = lambda x: x
    assert report(accelerate(norm)).skipped == {"": "its _norm is not one that torch_ops knows"}


def test_once_for_each_class_and_configuration(monkeypatch):
    runs, compare = [], verify._compare
    monkeypatch.setattr(verify, "_compare", lambda *args: runs.append(1) or compare(*args))
    kinds = [
        lambda: nn.LayerNorm(8),
        lambda: nn.LayerNorm(8, eps=0.1),
        lambda: nn.LayerNorm(8, dtype=torch.float16),
        lambda: nn.RMSNorm(8),
        ao.FakeQuantize,
    ]
    model = nn.Sequential(*(kind() for kind in kinds * 3))
    for index, module in enumerate(model):
        module.layer_index = index
    assert len(report(accelerate(model)).accelerated) == 15 and len(runs) == 5
    assert len(report(pickle.loads(pickle.dumps(model[:4] + model[5:9]))).accelerated) == 8
    assert len(runs) == 5 + 4


def test_it_leaves_no_trace():
    model, seen = nn.Sequential(*build(), ao.FakeQuantize()), []
    parametrizations.spectral_norm(model[2])
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: seen.append(1))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1)):
        calls, _ = native_calls(lambda: accelerate(model))
    assert not seen and not calls and len(report(model).accelerated) == 4
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        FakeTensorMode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        lambda: default_dtype(torch.bfloat16),
        lambda: default_dtype(torch.float64),
    ],
)
def test_the_callers_mode_does_not_affect_it(monkeypatch, llama_norm, mode):
    rewrite_forward(monkeypatch, llama_norm, with_detached_statistics)
    model = nn.Sequential(llama_norm(8), *build(), ao.FakeQuantize())
    model.append(ao.FusedMovingAvgObsFakeQuantize())
    with mode():
        accelerate(model)
    assert list(report(model).skipped) == ["0"]


@pytest.mark.parametrize("width", [2, 3, 1001, (4, 5), (16, 28, 28)], ids=str)
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_rounding_does_not_fail_it(kind, width, dtype):
    assert report(accelerate(kind(width, dtype=dtype))).accelerated == [""]


@pytest.mark.parametrize(
    "name", [name for name in dir(ao) if "fake_quant" in name and name.startswith("default")]
)
@pytest.mark.filterwarnings("ignore:Please use quant_min")
def test_each_default_quantizer_of_torch_ao_passes(name):
    assert report(accelerate(getattr(ao, name)())).accelerated == [""]


def test_a_quantizer_must_agree_to_the_last_bit(monkeypatch):
    stock = torch.fake_quantize_per_tensor_affine

    def one_bit_off(*args):
        output = stock(*args)
        output.data.mul_(1 + 2**-23)
        return output

    monkeypatch.setattr(torch, stock.__name__, one_bit_off)
    assert "its output differed" in report(accelerate(ao.FakeQuantize())).skipped[""]


@pytest.fixture
def qat():
    return pytest.importorskip("torchao.quantization.qat")


@pytest.mark.parametrize("scale_precision", [torch.float32, torch.float16, None], ids=str)
@pytest.mark.parametrize("bits", [2, 8])
def test_torchaos_integer_configs_pass(qat, bits, scale_precision):
    groupings = [{"group_size": 2}, {"granularity": "per_token", "is_symmetric": False}]
    learned = {"is_dynamic": False, "range_learning": True, "zero_point_precision": torch.float32}
    model = nn.ModuleList(
        qat.IntxFakeQuantizer(
            qat.IntxFakeQuantizeConfig(
                getattr(torch, f"int{bits}"), scale_precision=scale_precision, **grouping, **kind
            )
        )
        for grouping in groupings
        for kind in ({}, {"is_dynamic": False}, learned)
    )
    assert not report(accelerate(model)).skipped


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda output, x: output.round(), "its output differed"),
        (lambda output, x: output.detach() + (x - x.detach()) * 2, "its gradient differed"),
        (lambda output, x: output.missing, "its verification failed with AttributeError"),
    ],
)
def test_a_changed_torchao(monkeypatch, qat, change, reason, caplog):
    stock = qat.fake_quantizer._fake_quantize_per_token
    monkeypatch.setattr(qat.fake_quantizer, stock.__name__, lambda x, *a: change(stock(x, *a), x))
    config = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    assert "forward" not in vars(accelerate(qat.IntxFakeQuantizer(config)))
    assert reason in caplog.text and "install torchao 0.18" in caplog.text


def test_a_config_that_is_changed_later_is_verified_again(monkeypatch, qat):
    monkeypatch.setattr(qat.fake_quantizer, "_fake_quantize_per_token", lambda x, *_: x.round())
    module = accelerate(qat.IntxFakeQuantizer(qat.IntxFakeQuantizeConfig(torch.int4, group_size=8)))
    x, old = torch.randn(4, 8), module.config
    module.config = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    assert torch.equal(module(x), x.round()) and report(module).skipped
    module.config = old
    assert native_calls(lambda: module(x))[0] == {"scheme": 1} and report(module).accelerated


def test_torchao_0_17_serves_what_it_trained():
    """Its smallest scale is the dtype's epsilon, which small bfloat16 weights fall below."""
    if not (folder := os.environ.get("TORCH_OPS_TEST_OLD_TORCHAO")):
        pytest.skip("TORCH_OPS_TEST_OLD_TORCHAO names no folder with torchao 0.17")
    script = """
import copy, torch, torchao, torch_ops
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, qat, quantize_
stock = torch.nn.Sequential(torch.nn.Linear(256, 64, dtype=torch.bfloat16))
torch.nn.init.normal_(stock[0].weight, std=0.02)
quantize_(stock, qat.QATConfig(IntxWeightOnlyConfig(torch.int4, PerGroup(32)), step="prepare"))
ours = torch_ops.accelerate(copy.deepcopy(stock))
rounded = [model[0].weight_fake_quantizer(model[0].weight) for model in (ours, stock)]
print(torchao.__version__[:4], torch.equal(*rounded))
"""
    done = run_python("-c", script, PYTHONPATH=folder)
    assert done.stdout == "0.17 True\n", done.text
    assert "its output differed from that of torch_ops; install torchao 0.18" in done.stderr


def test_a_later_class_with_another_helper_is_verified_again():
    gemma = pytest.importorskip("transformers.models.gemma.modeling_gemma").GemmaRMSNorm
    norm, x = accelerate(gemma(8)), torch.randn(3, 8)
    norm.__class__ = type("Unscaled", (gemma,), {"_norm": lambda self, x: x})
    assert torch.equal(norm(x), x) and report(norm).skipped


def test_modes_that_hold_for_all_threads_do_not_affect_it(qat):
    learned = {"is_dynamic": False, "range_learning": True, "zero_point_precision": torch.float32}
    config = qat.IntxFakeQuantizeConfig(torch.int4, group_size=8, **learned)
    with pytest.importorskip("accelerate").init_empty_weights():
        model = nn.Sequential(qat.IntxFakeQuantizer(config), nn.RMSNorm(8, eps=0))
        with torch.autograd.set_detect_anomaly(True):
            assert report(accelerate(model)).accelerated == ["0", "1"]
