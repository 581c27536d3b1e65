"""Finds out how much more memory this process can have on a device."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch

_PROC, _GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups, by its controller's name: the files with a group's
# limit and its usage, and the line of its statistics for the cached files that it can drop.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _number_in(file: Path, label: str = "") -> int:
    return int(re.findall(rf"^{label}\s*(\d+)", file.read_text(), re.MULTILINE)[0])


def _left_in_groups() -> Iterator[int]:
    """Yields what each limit leaves that a container or a job scheduler has set."""
    lines = (_PROC / "self/cgroup").read_text()
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", lines, re.MULTILINE):
        limit, usage, cached = _GROUP_FILES[controller]
        for group in (_GROUPS / controller / each for each in (Path(path), *Path(path).parents)):
            with contextlib.suppress(OSError, IndexError):  # The group is hidden, or has no limit.
                left = _number_in(group / limit) - _number_in(group / usage)
                yield left + _number_in(group / "memory.stat", cached)


def _left_on_gpu(device: torch.device) -> int:
    """What torch's allocator has cached counts as available."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    most = min(free + torch.cuda.memory_reserved(device), allowed)
    return most - torch.cuda.memory_allocated(device)


def available(device: torch.device) -> int:
    """Returns the bytes that new tensors could take on the CPU or a GPU, or 0 if it is unknown."""
    try:
        if device.type == "cuda":
            return _left_on_gpu(device)
        return min([1024 * _number_in(_PROC / "meminfo", "MemAvailable:"), *_left_in_groups()])
    except (OSError, IndexError, RuntimeError):  # The last is from an allocator of the user's.
        return 0
