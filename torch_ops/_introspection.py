"""What is installed: devices, built targets and settings."""

import dataclasses
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import torch

from torch_ops._core import cudnn_library, devices, eager, native


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    device: str  # as torch names it: "cpu", "cuda:0"
    name: str
    capability: tuple[int, int] | None  # a GPU's
    memory: int  # in bytes
    supported: bool  # whether this build has kernels for it


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    return model[1] if model else platform.machine()


def list_devices() -> list[DeviceInfo]:
    """The CPU, and then each GPU that torch sees."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    found = [DeviceInfo("cpu", _cpu_name(), None, memory, True)]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        capability = gpu.major, gpu.minor
        supported = devices.has_kernels(torch.device("cuda", index))
        found.append(DeviceInfo(f"cuda:{index}", gpu.name, capability, gpu.total_memory, supported))
    return found


def list_targets() -> dict[str, list[str]]:
    """What was built: "cuda" has architectures ("compute_90" is PTX), "cpu" instruction sets."""
    return {"cuda": list(native.CUDA_TARGETS), "cpu": list(native.CPU_TARGETS)}


def _own_version() -> str | None:
    try:
        return importlib.metadata.version("torch_ops")
    except importlib.metadata.PackageNotFoundError:
        project = Path(__file__).parents[1] / "pyproject.toml"  # a checkout that is not installed
        found = project.is_file() and re.search(r'^version = "(.+)"', project.read_text(), re.M)
        return found[1] if found else None


def settings() -> dict[str, str | int | None]:
    """Versions, and the choices made at run time. None stands for what is absent."""
    cudnn, cudnn_problem = None, None
    try:
        cudnn = cudnn_library.version()
    except RuntimeError as error:
        cudnn_problem = str(error)
    return {
        "version": _own_version(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "cuda_toolkit": native.CUDA_TOOLKIT,
        "cudnn": cudnn,
        "cudnn_problem": cudnn_problem,
        "cpu_instruction_set": native.CPU_INSTRUCTION_SET,
        "cpu_threads": torch.get_num_threads(),
        "eager_layer": getattr(eager.layer, "__file__", None),
        "eager_layer_problem": eager.problem,
        "library_folder": str(native.FOLDER.resolve()),
    }
