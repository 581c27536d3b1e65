"""Markers, fixtures, and the choice of tests for the older torch and for `--quick`."""

import os
import subprocess
import sys
import zlib
from collections import defaultdict

# Threads that spin while they wait take the cores from pytest-xdist's other workers. OpenMP reads
# this variable when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

# These sets name test files, without "test_". CI runs the first set under the older torch too.
VERSIONED = {
    *("modes", "quant_modes", "graphs", "recomputation", "compile", "compatibility"),
    *("accelerate", "accelerate_patch", "accelerate_verify", "report", "torchao"),
    *("eager_layer", "eager_records", "several_passes", "stand_in_state", "fused_rounding"),
    *("prepare", "gradients", "lora", "lifetime", "accelerate_isolation", "onnx"),
}
# --quick leaves these out, because most of their tests train, export or start other processes.
SLOW = {
    *("accelerate_trainers", "gpt2", "export_models", "qat_processes", "distributed"),
    *("fused_rounding", "private_apis", "eager_build", "instruction_sets", "plans", "stress"),
    *("benchmarks", "demo", "distill", "quantize", "trl", "vllm"),
}
# The number of cases of each test function that --quick runs, by folder. Other folders get one.
QUICK_CASES = {"norm": 2, "elementwise": 2, "quant": 2, "dynamic": 2, "native": 2, "rnn": 2}


def let_torchvision_import():
    """Makes PyPI's torchvision importable with a CPU-only torch, where its ops fail to load.

    Its models need none of those ops, so it is enough to declare the two that its import expects.
    """
    if torch.version.cuda is not None:
        return
    try:
        import torchvision  # noqa: F401
    except ImportError:
        pass
    except RuntimeError:
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor a, Tensor b, float c) -> Tensor")
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a fixed sample of the CPU tests")


def pytest_configure(config):
    let_torchvision_import()
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "download: loads a pretrained model from huggingface.co")
    config.addinivalue_line("markers", "versioned: depends on torch's version, so CI runs it twice")
    # Each of pytest-xdist's workers would otherwise start a thread for every core.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)


def file_of(item):
    return item.path.stem.removeprefix("test_")


def quick_sample(items):
    """Picks a few cases of each test function. A hash of their names makes the choice stable."""
    functions = defaultdict(list)
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if file_of(item) not in SLOW and not markers & {"cuda", "download"}:
            functions[item.path, item.originalname].append(item)
    sample = set()
    for (path, _), cases in functions.items():
        cases.sort(key=lambda case: zlib.crc32(case.name.encode()))
        sample.update(cases[: QUICK_CASES.get(path.parent.name, 1)])
    return sample


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if file_of(item) in VERSIONED:
            item.add_marker("versioned")
    if config.getoption("quick"):
        sample = quick_sample(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in sample])
        items[:] = [item for item in items if item in sample]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(
    params=[torch.float32, torch.bfloat16, torch.float16, torch.float64],
    ids=["fp32", "bf16", "fp16", "fp64"],
)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_slow_steps(request):
    """Under --quick, skips a test once it reaches Inductor or starts another Python."""
    if not request.config.getoption("quick"):
        return
    monkeypatch, compile, run = (
        request.getfixturevalue("monkeypatch"),
        torch.compile,
        subprocess.run,
    )

    def compile_without_inductor(*args, backend="inductor", **kwargs):
        if getattr(backend, "backend", backend) == "inductor":  # a counter may wrap it
            pytest.skip("--quick does not run Inductor")
        return compile(*args, backend=backend, **kwargs)

    def run_without_python(args, **kwargs):
        if args[0] == sys.executable:
            pytest.skip("--quick starts no other Python")
        return run(args, **kwargs)

    monkeypatch.setattr(torch, "compile", compile_without_inductor)
    monkeypatch.setattr(subprocess, "run", run_without_python)


@pytest.fixture(autouse=True)
def without_leftover_hooks():
    """Removes the hook that a failed export leaves in torch 2.11, which Dynamo cannot trace."""
    torch.nn.modules.module._global_buffer_registration_hooks.clear()


@pytest.fixture(autouse=True, scope="session")
def eager_layer():
    """Loads the eager layer before the first test, unless TORCH_OPS_EAGER_LAYER=0 turns it off."""
    from torch_ops._core import eager

    eager.load()
    assert eager.problem in (None, f"{eager.SWITCH} is 0")


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def compiled_norms_of_any_size(monkeypatch, fresh_compiler):
    """Keeps fused norms on the kernels in a compiled graph, however small they are."""
    from torch_ops._accelerate.fusion.operands import SMALLEST_COMPILED

    for pattern in SMALLEST_COMPILED:
        monkeypatch.setitem(SMALLEST_COMPILED, pattern, 0)


@pytest.fixture
def without_layer(monkeypatch):
    """Turns the eager layer off, for a test that watches or replaces parts of the Python path."""
    from torch_ops._core import eager

    monkeypatch.setattr(eager, "layer", eager.ABSENT)
