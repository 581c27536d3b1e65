import os
import sys

# Threads that spin while they wait take the cores from pytest-xdist's other workers. OpenMP reads
# this as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

VERSIONED = {
    *("modes", "quant_modes", "graphs", "recomputation", "compile", "compatibility"),
    *("accelerate", "accelerate_holds", "accelerate_trial", "report", "torchao"),
    *("eager_layer", "several_passes", "stand_in_state", "fused_rounding"),
}


def let_torchvision_import():
    """PyPI's torchvision cannot load its ops beside a CPU-only torch. Its models need none."""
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


def pytest_configure(config):
    let_torchvision_import()
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "download: loads a pretrained model from huggingface.co")
    config.addinivalue_line("markers", "versioned: depends on torch's version, so CI runs it twice")
    # Each of pytest-xdist's workers would otherwise start a thread for every core.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in VERSIONED:
            item.add_marker("versioned")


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
def without_leftover_hooks():
    """An export that fails under torch 2.11 leaves one, which Dynamo cannot trace."""
    torch.nn.modules.module._global_buffer_registration_hooks.clear()


@pytest.fixture(autouse=True, scope="session")
def eager_layer():
    """In use from the first call, unless TORCH_OPS_EAGER_LAYER=0 asks for a run without it."""
    from torch_ops._core import eager

    eager.load()
    assert eager.problem in (None, f"{eager.SWITCH} is 0")


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def without_layer(monkeypatch):
    """For a test that watches or replaces parts of the Python path."""
    from torch_ops._core import eager

    monkeypatch.setattr(eager, "layer", eager.ABSENT)
