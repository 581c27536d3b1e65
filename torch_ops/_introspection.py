"""Reports the machine's devices, the targets that were built, and the settings in use."""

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
    """Describes one device in the result of `list_devices`."""

    device: str  # as torch names it: "cpu", "cuda:0"
    name: str
    capability: tuple[int, int] | None  # a GPU's compute capability, or None for the CPU
    memory: int  # in bytes
    supported: bool  # whether this build has kernels for it


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    return model[1] if model else platform.machine()


def list_devices() -> list[DeviceInfo]:
    """Returns a record for the CPU, followed by one for each GPU that torch sees.

    A record has the fields `device`, `name`, `capability`, `memory` (in bytes) and `supported`,
    which says whether this build has kernels for the device.

    Example:
        >>> cpu = torch_ops.list_devices()[0]
        >>> cpu.device, cpu.supported
        ('cpu', True)
    """
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    found = [DeviceInfo("cpu", _cpu_name(), None, memory, True)]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        capability = gpu.major, gpu.minor
        supported = devices.has_kernels(torch.device("cuda", index))
        found.append(DeviceInfo(f"cuda:{index}", gpu.name, capability, gpu.total_memory, supported))
    return found


def list_targets() -> dict[str, list[str]]:
    """Returns the targets that the kernels were compiled for.

    The key "cuda" lists GPU architectures, where "sm_90" is machine code and "compute_90" is PTX.
    The key "cpu" lists instruction sets.

    Example:
        >>> sorted(torch_ops.list_targets())
        ['cpu', 'cuda']
    """
    return {"cuda": list(native.CUDA_TARGETS), "cpu": list(native.CPU_TARGETS)}


def _own_version() -> str | None:
    try:
        return importlib.metadata.version("torch_ops")
    except importlib.metadata.PackageNotFoundError:
        project = Path(__file__).parents[1] / "pyproject.toml"  # a checkout that is not installed
        found = project.is_file() and re.search(r'^version = "(.+)"', project.read_text(), re.M)
        return found[1] if found else None


def settings() -> dict[str, str | int | None]:
    """Returns the versions in use and the choices made at run time, as a bug report needs them.

    A value is None if that part is absent. "cudnn_problem" and "eager_layer_problem" say why cuDNN
    or the C++ eager layer cannot be used.

    Example:
        >>> torch_ops.settings()["cpu_threads"] == torch.get_num_threads()
        True
    """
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
