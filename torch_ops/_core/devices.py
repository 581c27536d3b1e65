"""Tells which devices this build has kernels for. On the others, the references run instead."""

import functools
import re
import warnings

import torch

from torch_ops._core import native

_OLDEST_GPU = (7, 5)


def _parse(targets: list[str]) -> list[tuple[tuple[int, int], bool, str]]:
    """Splits targets such as "sm_90a" into the capability, whether it is PTX, and the suffix."""
    matches = (re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target) for target in targets)
    return [((int(m[2]), int(m[3])), m[1] == "compute", m[4]) for m in matches if m]


_TARGETS = _parse(native.CUDA_TARGETS)


def serves(capability: tuple[int, int]) -> bool:
    """Returns whether any compiled target runs on a GPU of this compute capability.

    Machine code also runs on the later GPUs of its generation, and PTX on every later GPU.
    """
    for built, is_ptx, suffix in _TARGETS:
        # The suffix "a" limits a target to its own capability, and "f" to its own generation.
        crosses_generations = is_ptx and not suffix
        if built == capability or (
            built < capability
            and suffix != "a"
            and (crosses_generations or built[0] == capability[0])
        ):
            return True
    return False


def has_kernels(device: torch.device) -> bool:
    """Returns whether this build has kernels for `device`."""
    # ROCm also calls its GPUs "cuda", and there are no kernels for those.
    if device.type != "cuda" or torch.version.hip is not None:
        return device.type == "cpu"
    return serves(torch.cuda.get_device_capability(device))


@functools.cache
def gpu_has_kernels(index: int) -> bool:
    """Caches `has_kernels` for eager calls, and warns once if a rebuild would add the kernels."""
    if has_kernels(torch.device("cuda", index)):
        return True
    capability = torch.cuda.get_device_capability(index)
    if torch.version.hip is None and capability >= _OLDEST_GPU:
        remedy = "Set TORCH_CUDA_ARCH_LIST={}.{}".format(*capability)
        warnings.warn(
            f"torch_ops was built without kernels for cuda:{index}, and runs torch's slower ops "
            f"there. {remedy if _TARGETS else native.FIND_NVCC}, and {native.REINSTALL}.",
            stacklevel=2,
        )
    return False
