"""Builds the native libraries: for the CPU, and for CUDA and cuDNN where their tools are found."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

SOURCES = Path("csrc")
OLDEST_TOOLKIT = (12, 1)
OLDEST_GPU = (7, 5)
# For a machine with no GPU to ask. Newer cards compile the PTX when they first need it.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"

# The stable ABI of torch 2.10, which every later torch keeps.
COMMON_FLAGS = ["-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
# No contraction: fake quantization is specified rounding by rounding.
CXX_FLAGS = [*COMMON_FLAGS, "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]


@dataclass(frozen=True)
class Toolkit:
    root: Path
    version: tuple[int, int]
    capabilities: list[tuple[int, int]]


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    chosen = shutil.which("nvcc", path=f"{home}/bin") if home else None
    return chosen or shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def inspect_toolkit(nvcc: str) -> Toolkit:
    release = re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))
    if release is None:
        sys.exit(
            f"torch_ops: `{nvcc} --version` names no CUDA release. Set CUDA_HOME to a working "
            "toolkit, or TORCH_OPS_BUILD_CUDA=0 to build the CPU kernels alone."
        )
    # nvcc may be a wrapper script, so its own path says little about the toolkit's.
    top = re.search(r"^#\$ TOP=(.+)$", output_of(nvcc, "--dryrun", "-E", "probe.cu"), re.MULTILINE)
    root = Path(top[1]) if top and Path(top[1], "bin/nvcc").exists() else Path(nvcc).parents[1]
    targets = re.findall(r"compute_(\d+)(\d)\b", output_of(nvcc, "--list-gpu-arch"))
    return Toolkit(
        root.resolve(),
        (int(release[1]), int(release[2])),
        [(int(major), int(minor)) for major, minor in targets],
    )


def check_toolkit(toolkit: Toolkit) -> None:
    found = "{}.{}".format(*toolkit.version)
    wanted = torch.version.cuda
    remedy = (
        f"Set CUDA_HOME to a CUDA {wanted or '12 or 13'} toolkit, or TORCH_OPS_BUILD_CUDA=0 to "
        "build the CPU kernels alone."
    )
    if toolkit.version < OLDEST_TOOLKIT:
        oldest = "{}.{}".format(*OLDEST_TOOLKIT)
        sys.exit(f"torch_ops: nvcc is CUDA {found}, but {oldest} or newer is needed. {remedy}")
    # Not an error: under build isolation this torch is not the user's. The import checks theirs.
    if wanted and int(wanted.split(".")[0]) != toolkit.version[0]:
        print(
            f"torch_ops: warning: nvcc is CUDA {found}, but torch uses {wanted}. {remedy}",
            file=sys.stderr,
        )


def default_architectures(toolkit: Toolkit) -> str:
    """The GPUs of this machine, each as the newest architecture that nvcc has for it."""
    if not shutil.which("nvidia-smi"):
        return DEFAULT_ARCHITECTURES
    listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    gpus = {(int(a), int(b)) for a, b in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)}
    targets = {
        max((known for known in toolkit.capabilities if known <= gpu), default=OLDEST_GPU)
        for gpu in gpus
        if gpu >= OLDEST_GPU
    }
    if not targets:
        return DEFAULT_ARCHITECTURES
    return ";".join("{}.{}".format(*target) for target in sorted(targets)) + "+PTX"


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCES.glob(pattern))


def library(name: str, sources: list[str], cxx: list[str], link: list[str]) -> Extension:
    headers = files("**/*.h", "**/*.cuh", "**/*.inl")
    # Beside a CPU-only torch, ninja tracks no header for nvcc. A changed flag makes it rebuild.
    for_nvcc = files("common/*.h", "cuda/*.h", "cuda/*.cuh")
    digest = hashlib.sha256(b"".join(Path(header).read_bytes() for header in for_nvcc)).hexdigest()
    nvcc = ["--threads=0", "-Xcompiler=-fvisibility=hidden", f"-DTORCH_OPS_HEADERS={digest[:16]}"]
    extension: Extension = cpp_extension.CppExtension(
        f"torch_ops.{name}",
        sources,
        depends=headers,
        include_dirs=[str(SOURCES.resolve())],
        extra_compile_args={"cxx": CXX_FLAGS + cxx, "nvcc": COMMON_FLAGS + nvcc},
        extra_link_args=link,
        py_limited_api=True,
    )
    return extension


def cuda_library(toolkit: Toolkit) -> Extension:
    check_toolkit(toolkit)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        os.environ["TORCH_CUDA_ARCH_LIST"] = default_architectures(toolkit)
    # The library carries its own CUDA runtime and links to no CUDA part of torch. So the torch
    # that builds it may be CPU-only or for another CUDA, both of which cpp_extension would refuse.
    vars(cpp_extension).update(CUDA_HOME=str(toolkit.root), _check_cuda_version=lambda *_: None)
    link = [f"-L{toolkit.root / folder}" for folder in ("lib64", "lib")]
    link += [
        "-lcudart_static",
        "-ldl",
        "-lrt",
        "-lpthread",
        "-Wl,--exclude-libs,libcudart_static.a",
    ]
    targets = re.findall(r",code=(\w+)", " ".join(cpp_extension._get_cuda_arch_flags()))
    targets.sort(key=lambda target: target.startswith("compute"))
    cxx = ["-DUSE_CUDA", f"-DTORCH_OPS_CUDA_TARGETS={':'.join(targets)}"]
    return library("_cuda", files("bindings/cuda.cpp", "cuda/*.cu"), cxx, link)


def cudnn_flags(headers: Path) -> list[str]:
    return [f"-I{(SOURCES / 'cudnn/cuda_types').resolve()}", f"-I{headers}"]


def find_cudnn_headers() -> Path | None:
    """The first folder whose headers the helper compiles with, which takes cuDNN 9's."""
    homes = [Path(home) for name in ("CUDNN_HOME", "CUDA_HOME") if (home := os.environ.get(name))]
    in_wheels = [Path(entry, "nvidia/cudnn") for entry in sys.path]
    folders = [root / "include" for root in (*homes, *in_wheels, Path("/usr/local/cuda"))]
    folders += [Path("/usr/include"), *Path("/usr/include").glob("*-linux-gnu")]
    compiler = [*shlex.split(cpp_extension.get_cxx_compiler()), "-std=c++17", "-fsyntax-only"]
    for folder in (folder.resolve() for folder in folders if (folder / "cudnn.h").is_file()):
        trial = [*compiler, f"-I{SOURCES}", *cudnn_flags(folder), *files("cudnn/*.cpp")]
        if subprocess.run(trial, capture_output=True, check=False).returncode == 0:
            return folder
    return None


def libraries() -> list[Extension]:
    built = [library("_cpu", files("bindings/cpu.cpp", "cpu/*.cpp"), [], [])]
    nvcc = None if os.environ.get("TORCH_OPS_BUILD_CUDA") == "0" else find_nvcc()
    if nvcc is None:
        print("torch_ops: building no CUDA kernels, without nvcc", file=sys.stderr)
    else:
        built.append(cuda_library(inspect_toolkit(nvcc)))
    headers = None if os.environ.get("TORCH_OPS_BUILD_CUDNN") == "0" else find_cudnn_headers()
    if headers is None:
        print("torch_ops: building no cuDNN helper, without cuDNN 9's headers", file=sys.stderr)
    else:
        sources = files("bindings/cudnn.cpp", "cudnn/*.cpp")
        built.append(library("_cudnn", sources, cudnn_flags(headers), ["-ldl"]))
    return built


if __name__ == "__main__":
    setup(
        ext_modules=libraries(),
        cmdclass={"build_ext": cpp_extension.BuildExtension.with_options(use_ninja=True)},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
