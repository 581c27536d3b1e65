"""`accelerate` leaves the process as it was, works in several threads, and keeps no model alive."""

import concurrent.futures
import copy
import gc
import pickle
import sys
import threading
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from accelerate_helpers import TINY_LLAMA, build, norms_on_kernels, randomized
from helpers import run_python
from subjects import assert_close
from torch import nn
from torch.ao import quantization as ao

from torch_ops import accelerate, report, restore
from torch_ops._accelerate import patch
from torch_ops._accelerate.libraries import torch_nn

pytestmark = pytest.mark.versioned


def torch_model():
    layers = nn.GroupNorm(2, 8), nn.BatchNorm1d(8), ao.FakeQuantize()
    return nn.Sequential(*build(), *layers), torch.randn(3, 8)


def transformers_model():
    library = pytest.importorskip("transformers")
    config = library.MistralConfig(**TINY_LLAMA, num_key_value_heads=2)
    return library.MistralModel(config), torch.arange(6)[None]


def diffusers_model():
    norms = pytest.importorskip("diffusers.models.normalization")
    layers = norms.RMSNorm(8, 1e-6, bias=True), norms.FP32LayerNorm(8), norms.LpNorm()
    return nn.Sequential(*layers), torch.randn(3, 8)


def timm_model():
    norms = pytest.importorskip("timm.layers")
    layers = norms.LayerNorm(8), norms.LayerNorm2d(8), norms.RmsNorm(8)
    return nn.Sequential(*layers), torch.randn(2, 8, 3, 8)


def torchao_model():
    qat, mx = map(pytest.importorskip, ["torchao.quantization.qat", "torchao.prototype.qat.mx"])
    int4, mxfp4 = qat.IntxFakeQuantizeConfig(torch.int4, group_size=8), mx.MXFakeQuantizeConfig()
    layers = (
        qat.FakeQuantizedLinear(32, 32, weight_config=int4),
        mx.MXFakeQuantizedLinear(32, 32, activation_config=mxfp4, weight_config=mxfp4),
    )
    return nn.Sequential(*layers), torch.randn(3, 32)


MODELS = [torch_model, transformers_model, diffusers_model, timm_model, torchao_model]
LATER_STEPS = {
    "nothing": lambda model: model,
    "options": lambda model: accelerate(model, low_precision_norms=True, save_memory=True),
    "modes": lambda model: model.eval().train(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "restore": restore,
}


def survivors(make, later_step=LATER_STEPS["nothing"]):
    """Trains and deletes a model without the cycle collector. Returns what is left of it."""
    gc.disable()
    try:
        model, x = make()
        references = [weakref.ref(thing) for thing in (*model.modules(), *model.parameters())]
        assert report(accelerate(model)).accelerated
        model = later_step(model)
        references += [weakref.ref(thing) for thing in (*model.modules(), *model.parameters())]
        for _ in range(2):  # the second call takes the guard's fast path
            model(x)[0].sum().backward()
        del model
        return [type(reference()).__name__ for reference in references if reference() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize("later_step", LATER_STEPS)
@pytest.mark.parametrize("make", MODELS)
def test_a_deleted_model_is_freed_at_once(make, later_step):
    make()  # a first import may leave cycles of frames, which hold the variables of its callers
    assert not survivors(make, LATER_STEPS[later_step])


def test_the_first_model_of_a_process_is_freed_at_once():
    """Only the first call imports parts of the other libraries."""
    for library in ("transformers", "diffusers", "timm", "torchao"):
        pytest.importorskip(library)
    folders = [str(Path(__file__).parents[1] / name) for name in (".", "support", "accelerate")]
    script = f"""
import sys
sys.path[:0] = {folders}
import conftest, test_accelerate_isolation as tests
conftest.let_torchvision_import()
for make in tests.MODELS:
    make()
    print(tests.survivors(make))
"""
    done = run_python("-c", script)
    assert done.stdout.split() == ["[]"] * len(MODELS), done.text


def test_nothing_that_a_call_made_outlives_the_models():
    def count_objects():
        gc.collect()
        return len(gc.get_objects())

    def use_models(widths):
        for width in widths:
            subclass = type("Norm", (nn.LayerNorm,), {})
            model = nn.Sequential(subclass(width), nn.RMSNorm(width))
            report(model)
            accelerate(model)(torch.randn(2, width))
            report(nn.LayerNorm(width, eps=0.5))

    use_models([2, 3])
    before = count_objects()
    use_models(range(4, 34))
    assert count_objects() - before < 30


def process_state():
    hooks = {n: len(v) for n, v in vars(nn.modules.module).items() if n.endswith("_hooks")}
    return (
        hooks,
        torch.get_rng_state().tolist(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.is_anomaly_enabled(),
        torch.is_anomaly_check_nan_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        [kind.forward for kind in (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)],
    )


@pytest.mark.parametrize("make", MODELS)
def test_the_process_is_as_before(make):
    accelerate(make()[0])  # which imports what it needs
    model = make()[0]
    before = process_state(), list(warnings.filters), threading.enumerate()
    assert report(accelerate(model)).accelerated
    assert (process_state(), warnings.filters, threading.enumerate()) == before


@pytest.mark.parametrize("make", MODELS)
def test_anomaly_detection_and_warnings_as_errors_skip_no_module(make):
    expected, model = report(accelerate(make()[0])).accelerated, make()[0]
    with torch.autograd.set_detect_anomaly(True), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert report(accelerate(model)).accelerated == expected


def test_other_threads_notice_nothing_during_verification(monkeypatch):
    seen, compare, model = [], torch_nn.LayerNorm.compare, nn.LayerNorm(8)

    def look():
        with pytest.raises(UserWarning):
            warnings.warn("from another thread", stacklevel=1)
        return process_state()

    def compare_and_look(self, sample):
        warnings.warn("from verification", stacklevel=1)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(look).result())
        return compare(self, sample)

    monkeypatch.setattr(torch_nn.LayerNorm, "compare", compare_and_look)
    with torch.autograd.set_detect_anomaly(True), warnings.catch_warnings():
        warnings.simplefilter("error")
        before = process_state()
        assert report(accelerate(model)).accelerated == [""]
    assert seen == [before]


def in_threads(work, count=8):
    """Starts `work(index)` in all threads at once, and makes them take turns often."""
    barrier, interval = threading.Barrier(count), sys.getswitchinterval()

    def run(index):
        barrier.wait()
        return work(index)

    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))
    finally:
        sys.setswitchinterval(interval)


def test_threads_accelerate_and_run_their_own_models():
    x, filters = torch.randn(3, 24), list(warnings.filters)
    expected = nn.functional.layer_norm(x, (24,))

    def work(_):
        for _ in range(30):
            norm = accelerate(nn.LayerNorm(24))
            assert_close(norm(x), expected)
            assert report(norm).accelerated == [""]

    in_threads(work)
    assert warnings.filters == filters


@pytest.mark.parametrize("make", MODELS[1:])
def test_one_thread_trains_while_another_accelerates(make):
    model, x = make()
    models = [copy.deepcopy(model) for _ in range(2)]
    expected = accelerate(model)(x)[0]

    def work(index):
        for _ in range(2):
            output = accelerate(models[index])(x)[0]
            output.sum().backward()
            assert torch.equal(output, expected)
        return report(models[index]).accelerated

    assert in_threads(work, 2) == [report(model).accelerated] * 2


def test_threads_share_one_model(caplog):
    """The first calls of an unpickled model all find that it has to be verified."""
    hooks = pytest.importorskip("accelerate.hooks")
    stock, x = randomized(build()), torch.randn(3, 8)
    stored = pickle.dumps(accelerate(copy.deepcopy(stock)))
    patch._warn_once.cache_clear()
    for _ in range(5):
        model = pickle.loads(stored)
        hooks.add_hook_to_module(model[2], hooks.ModelHook())
        for output in in_threads(lambda i, m=model: (m if i % 4 else accelerate(m))(x)):
            assert_close(output, stock(x))
        assert norms_on_kernels(model) == 3
    assert "torch_ops" not in caplog.text


@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="this Python starts no thread at that point"
)
def test_a_thread_may_accelerate_after_the_main_thread_has_ended():
    script = """
import threading, torch, torch_ops
def work():
    threading.main_thread().join()
    print(torch_ops.report(torch_ops.accelerate(torch.nn.LayerNorm(8))).accelerated)
torch_ops.accelerate(torch.nn.LayerNorm(8))
threading.Thread(target=work).start()
"""
    done = run_python("-c", script)
    assert done.stdout == "['']\n", done.text
