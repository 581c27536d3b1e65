"""Builds the native libraries: for the CPU, and for CUDA and cuDNN where their tools are found."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

SOURCES = Path("csrc")
OLDEST_TOOLKIT = (12, 1)
OLDEST_GPU = (7, 5)
# These are built on a machine without a GPU. Newer cards compile the PTX when they first need it.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
# Code for these embedded GPUs serves no other card.
TEGRA_GPUS = {(8, 7), (10, 1), (11, 0)}
# The names that torch accepts in TORCH_CUDA_ARCH_LIST.
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}

# The stable ABI of torch 2.10, which every later torch keeps.
COMMON_FLAGS = ["-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
# Fake quantization specifies every rounding, so the compiler must not fuse a multiply and an add.
CXX_FLAGS = [*COMMON_FLAGS, "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
CXX_FLAGS += ["-Werror=switch"]  # every switch over an enum must handle a new enumerator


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
    # This only warns, because an isolated build has a torch of its own. Importing the package
    # checks the user's torch.
    if wanted and int(wanted.split(".")[0]) != toolkit.version[0]:
        print(
            f"torch_ops: warning: nvcc is CUDA {found}, but torch uses {wanted}. {remedy}",
            file=sys.stderr,
        )


def default_architectures(toolkit: Toolkit) -> str:
    """Lists, for each GPU of this machine, the newest architecture of nvcc's that it can run."""
    if not shutil.which("nvidia-smi"):
        return DEFAULT_ARCHITECTURES
    listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    gpus = {(int(a), int(b)) for a, b in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)}
    general = set(toolkit.capabilities) - TEGRA_GPUS
    targets = {
        gpu
        if gpu in toolkit.capabilities
        else max((known for known in general if known < gpu), default=OLDEST_GPU)
        for gpu in gpus
        if gpu >= OLDEST_GPU
    }
    if not targets:
        return DEFAULT_ARCHITECTURES
    return ";".join("{}.{}".format(*target) for target in sorted(targets)) + "+PTX"


def code_targets(architectures: str) -> list[str]:
    """Turns a TORCH_CUDA_ARCH_LIST into nvcc's targets, with machine code before PTX.

    Torch can do this too, but it refuses an architecture that is newer than itself.
    """
    words = architectures.replace(";", " ").split()
    machine_code, ptx = [], []
    for entry in " ".join(NAMED_ARCHITECTURES.get(word, word) for word in words).split():
        if not (parts := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            sys.exit(f"torch_ops: {entry!r} in TORCH_CUDA_ARCH_LIST is not like 8.6 or 9.0+PTX")
        machine_code.append(f"sm_{parts[1]}{parts[2]}")
        ptx += [f"compute_{parts[1]}{parts[2]}"] * bool(parts[3])
    return list(dict.fromkeys(machine_code + ptx))


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCES.glob(pattern))


def library(
    name: str, sources: list[str], cxx: list[str], link: list[str], nvcc: Sequence[str] = ()
) -> Extension:
    headers = files("**/*.h", "**/*.cuh", "**/*.inl")
    # With a CPU-only torch, ninja does not track the headers of CUDA files. It does rebuild when a
    # flag changes, so one flag carries a digest of those headers.
    host_only = {"cpu", "bindings", "cudnn", "eager"}
    for_nvcc = [header for header in headers if not host_only & {*Path(header).parts}]
    digest = hashlib.sha256(b"".join(Path(header).read_bytes() for header in for_nvcc)).hexdigest()
    nvcc = [
        *nvcc,
        "-std=c++17",  # torch's choice, C++20, costs each file two seconds in the standard headers
        "--threads=0",
        "-MD",  # lists the headers for ccache, which torch asks for only if it is a CUDA build
        "-Xcompiler=-fvisibility=hidden",
        f"-DTORCH_OPS_HEADERS={digest[:16]}",
    ]
    extension: Extension = cpp_extension.CppExtension(
        f"torch_ops.{name}",
        sources,
        depends=headers,
        include_dirs=[str(SOURCES.resolve())],
        extra_compile_args={"cxx": CXX_FLAGS + cxx, "nvcc": [*COMMON_FLAGS, *nvcc]},
        extra_link_args=[*link, "-s"],
        py_limited_api=True,
    )
    return extension


def cuda_library(toolkit: Toolkit) -> Extension:
    check_toolkit(toolkit)
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "native")
    targets = code_targets(default_architectures(toolkit) if wanted in ("", "native") else wanted)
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
    nvcc = [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in targets]
    cxx = ["-DUSE_CUDA", f"-DTORCH_OPS_CUDA_TARGETS={':'.join(targets)}"]
    return library("_cuda", files("bindings/cuda.cpp", "**/*.cu"), cxx, link, nvcc)


def cudnn_flags(headers: Path) -> list[str]:
    return [f"-I{(SOURCES / 'cudnn/cuda_types').resolve()}", f"-I{headers}"]


def find_cudnn_headers() -> Path | None:
    """Returns the first folder with headers that the helper compiles with, namely cuDNN 9's."""
    homes = [Path(home) for name in ("CUDNN_HOME", "CUDA_HOME") if (home := os.environ.get(name))]
    in_wheels = [Path(entry, "nvidia/cudnn") for entry in sys.path]
    folders = [root / "include" for root in (*homes, *in_wheels, Path("/usr/local/cuda"))]
    folders += [Path("/usr/include"), *Path("/usr/include").glob("*-linux-gnu")]
    compiler = [*shlex.split(cpp_extension.get_cxx_compiler()), "-std=c++17", "-fsyntax-only"]
    for folder in (folder.resolve() for folder in folders if (folder / "cudnn.h").is_file()):
        trial = [*compiler, f"-I{SOURCES}", *cudnn_flags(folder), *files("bindings/cudnn.cpp")]
        if subprocess.run(trial, capture_output=True, check=False).returncode == 0:
            return folder
    return None


def libraries() -> list[Extension]:
    built = [library("_cpu", files("bindings/cpu.cpp", "**/cpu/*.cpp"), [], [])]
    nvcc = None if os.environ.get("TORCH_OPS_BUILD_CUDA") == "0" else find_nvcc()
    if nvcc is None:
        print("torch_ops: building no CUDA kernels, without nvcc", file=sys.stderr)
    else:
        built.append(cuda_library(inspect_toolkit(nvcc)))
    headers = None if os.environ.get("TORCH_OPS_BUILD_CUDNN") == "0" else find_cudnn_headers()
    if headers is None:
        print("torch_ops: building no cuDNN helper, without cuDNN 9's headers", file=sys.stderr)
    else:
        built.append(library("_cudnn", files("bindings/cudnn.cpp"), cudnn_flags(headers), ["-ldl"]))
    return built


def wheel_options() -> dict[str, str]:
    """Tags the wheel for every Python, except under a free-threaded one, which refuses that tag."""
    return {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp310"}


@contextmanager
def compiler_cache() -> Iterator[None]:
    """Runs the compilers through ccache, if it is installed.

    An object is then reused whenever its source, its headers and its flags are unchanged, even if
    the sources or the Python environment are in another folder.
    """
    ccache = shutil.which("ccache")
    if ccache is None:
        yield
        return
    torch_headers = Path(torch.__file__).parent / "include"
    settings = {
        # By default ccache compares the preprocessor's output, which nvcc gives for one
        # architecture only. The depend mode compares the files themselves.
        "CCACHE_DEPEND": "1",
        "CCACHE_BASEDIR": str(SOURCES.resolve()),
        "CCACHE_NOHASHDIR": "1",
        # Torch's version stands in for the place of its headers. ccache tracks our headers one by
        # one, so it has no use for the digest of them all.
        "CCACHE_NAMESPACE": f"torch_ops-torch-{torch.__version__}",
        "CCACHE_IGNOREOPTIONS": f"-I{torch_headers}* -I{sys.prefix}/include -DTORCH_OPS_HEADERS=*",
    }
    if cpp_extension.CUDA_HOME:
        settings["PYTORCH_NVCC"] = shlex.join([ccache, f"{cpp_extension.CUDA_HOME}/bin/nvcc"])
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    # An older torch takes no launcher for the C++ compiler, so ccache also goes by that name.
    path = os.environ.get("PATH", os.defpath)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "c++").symlink_to(ccache)
        os.environ["PATH"] = folder + os.pathsep + path
        try:
            yield
        finally:
            os.environ["PATH"] = path


class BuildLibraries(cpp_extension.BuildExtension):
    def get_ext_filename(self, ext_name: str) -> str:
        """Returns the same file name under every Python, since the package loads it by path."""
        return os.path.join(*ext_name.split(".")) + ".abi3.so"

    def run(self) -> None:
        """Builds the libraries, and copies in the eager layer's source, which compiles on use."""
        with compiler_cache():
            super().run()
        folder = Path(self.get_ext_fullpath("torch_ops._cpu")).with_name("_eager")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(SOURCES / "eager", folder)


if __name__ == "__main__":
    setup(
        ext_modules=libraries(),
        cmdclass={"build_ext": BuildLibraries},
        options={"bdist_wheel": wheel_options()},
    )
