"""What the build and the loader do about missing and mismatched parts."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, run_python

from torch_ops._core import native

PACKAGE = Path(native.__file__).parents[1]


@pytest.fixture(scope="module")
def build():
    spec = importlib.util.spec_from_file_location("build_script", ROOT / "setup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_cuda_kernels_are_built_wherever_nvcc_is(build):
    if build.find_nvcc() is None or os.environ.get("TORCH_OPS_BUILD_CUDA") == "0":
        pytest.skip("no nvcc, or the CUDA build is switched off")
    assert "{}.{}".format(*build.inspect_toolkit(build.find_nvcc()).version) == native.CUDA_TOOLKIT


def test_without_nvcc_and_cudnn_the_cpu_library_is_built_alone(build, monkeypatch):
    monkeypatch.setattr(build, "find_nvcc", lambda: None)
    monkeypatch.setattr(build, "find_cudnn_headers", lambda: None)
    assert [extension.name for extension in build.libraries()] == ["torch_ops._cpu"]


def test_headers_of_another_cudnn_are_passed_over(build, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    (tmp_path / "include").mkdir()
    (tmp_path / "include/cudnn.h").write_text("#define CUDNN_MAJOR 8\n")
    monkeypatch.setenv("CUDNN_HOME", str(tmp_path))
    assert build.find_cudnn_headers() != tmp_path / "include"


def test_toolkit_behind_a_wrapper_script(build, tmp_path):
    replies = (
        f"echo 'release 12.8, V12.8.1'; echo '#$ TOP={tmp_path}/cuda/bin/..'; echo compute_120"
    )
    real = write_program(tmp_path / "cuda/bin/nvcc", replies)
    wrapper = write_program(tmp_path / "bin/nvcc", f'exec {real} "$@"')
    assert build.inspect_toolkit(wrapper) == build.Toolkit(tmp_path / "cuda", (12, 8), [(12, 0)])


def test_unsuitable_toolkits_get_a_remedy(build, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(SystemExit, match=r"is CUDA 11\.8.*Set CUDA_HOME to a CUDA 13\.0 toolkit"):
        build.check_toolkit(build.Toolkit(tmp_path, (11, 8), []))
    build.check_toolkit(build.Toolkit(tmp_path, (12, 6), []))
    assert "nvcc is CUDA 12.6, but torch uses 13.0. Set CUDA_HOME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("listing", "expected"),
    [("9.0\\n8.6\\n9.0", "8.6;9.0+PTX"), ("12.0", "9.0+PTX"), ("6.1", None), ("no driver", None)],
)
def test_default_architectures(build, monkeypatch, tmp_path, listing, expected):
    write_program(tmp_path / "nvidia-smi", f"printf '{listing}\\n'")
    monkeypatch.setenv("PATH", str(tmp_path))
    toolkit = build.Toolkit(tmp_path, (12, 4), [(7, 5), (8, 0), (8, 6), (9, 0)])
    assert build.default_architectures(toolkit) == (expected or build.DEFAULT_ARCHITECTURES)


@pytest.mark.parametrize(
    ("card", "expected"), [("10.3", "100"), ("11.0", "100"), ("10.1", "101"), ("12.1", "120")]
)
def test_a_card_that_is_newer_than_the_toolkit(build, monkeypatch, tmp_path, card, expected):
    write_program(tmp_path / "nvidia-smi", f"echo {card}")
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    for name in ("CUDA_HOME", "_check_cuda_version"):  # which building sets
        monkeypatch.setattr(build.cpp_extension, name, getattr(build.cpp_extension, name))
    toolkit = build.Toolkit(tmp_path, (12, 8), [(9, 0), (10, 0), (10, 1), (12, 0)])
    flags = build.cuda_library(toolkit).extra_compile_args["nvcc"]
    assert [flag for flag in flags if "gencode" in flag] == [
        f"-gencode=arch=compute_{expected},code={kind}_{expected}" for kind in ("sm", "compute")
    ]
    assert build.cpp_extension._get_cuda_arch_flags(flags) == []  # torch adds none of its own


def test_the_list_of_architectures(build):
    assert build.code_targets("Ampere;8.0 9.0a") == ["sm_80", "sm_86", "sm_90a", "compute_86"]
    with pytest.raises(SystemExit, match="'sm_90' in TORCH_CUDA_ARCH_LIST"):
        build.code_targets("sm_90")


def test_a_free_threaded_python_gets_a_wheel_of_its_own(build, monkeypatch):
    monkeypatch.setattr(build.sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get)
    assert build.wheel_options() == {}


def test_import_warns_of_a_toolkit_that_is_not_torchs(monkeypatch):
    if native.CUDA_TOOLKIT is None:
        pytest.skip("built without CUDA")
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    with pytest.warns(UserWarning, match=r"torch uses CUDA 99\.1.*set CUDA_HOME"):
        native._load_cuda(native.FOLDER / "_cuda.abi3.so")


def copy_package(folder, *left_out):
    ignored = shutil.ignore_patterns("__pycache__", *left_out)
    shutil.copytree(PACKAGE, folder / "torch_ops", ignore=ignored)


def test_a_cpu_build_says_so_when_handed_a_cuda_tensor(tmp_path):
    copy_package(tmp_path, "_cuda.abi3.so")
    # Without a GPU there is no CUDA tensor, so the call is sent to the CUDA kernel by hand.
    script = """
import torch, torch_ops
x = torch.ones(2, 4)
print("cpu works:", torch_ops.layer_norm(x, (4,)).tolist() == [[0] * 4] * 2)
if torch.cuda.is_available():
    assert not torch_ops.accelerate(torch.nn.LayerNorm(4).cuda())(x.cuda()).any()
    assert not torch_ops.layer_norm(x.cuda(), (4,)).any()
keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
torch.ops.torch_ops._layer_norm_forward_into.default.redispatch(keys, x, x, x, 0.1, x, x, x, x)
"""
    done = run_python("-c", script, cwd=tmp_path)
    assert "cpu works: True" in done.stdout, done.text
    assert "built without its CUDA kernels. Put nvcc on PATH" in done.stderr
    assert done.stderr.count("runs torch's slower ops there") == torch.cuda.is_available()


def test_a_build_without_the_cudnn_helper_says_so(tmp_path):
    copy_package(tmp_path, "_cudnn.abi3.so")
    script = """
import torch_ops
spec = torch_ops.rnn.RNNSpec("relu", 1, 1)
print(torch_ops.rnn.num_weights(spec), torch_ops.settings()["cudnn"])
torch_ops.cudnn.get_num_weights(spec)
"""
    done = run_python("-c", script, cwd=tmp_path)
    assert done.stdout == "4 None\n", done.text
    assert "without its cuDNN helper, for want of cuDNN 9's headers" in done.stderr


def test_sources_find_the_installed_libraries(tmp_path):
    copy_package(tmp_path, "*.so")
    done = run_python(
        "-c",
        "import torch_ops; print(torch_ops.__file__)",
        cwd=tmp_path,
        PYTHONPATH=str(PACKAGE.parent),
    )
    assert done.stdout.startswith(str(tmp_path)), done.text


def test_an_unbuilt_checkout_says_how_to_build(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "__file__", str(tmp_path / "_core/native.py"))
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(ImportError, match="make build"):
        native._find_folder()
