"""Loads cuDNN and the helper library that wraps it on first use, and calls the helper.

The helper is compiled from csrc/cudnn/ and csrc/bindings/cudnn.cpp, and has a C interface.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_ops._core import native

_CUDNN = "libcudnn.so.9"
MAX_RANK = 8
_BAD_ARGUMENT = 1


class Geometry(ctypes.Structure):
    """Mirrors the struct in which csrc/cudnn/ takes a tensor's sizes and strides."""

    _fields_ = (
        ("rank", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * MAX_RANK),
        ("strides", ctypes.c_int64 * MAX_RANK),
    )


def saturated(number: int) -> int:
    """Clamps `number` to int64. Ctypes would wrap it around, perhaps to a valid value."""
    return max(-(2**63), min(number, 2**63 - 1))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _find_cudnn() -> str:
    """Returns the cuDNN to load: torch's if it has one, else a wheel's, else the system's."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_CUDNN, os.RTLD_NOLOAD)
        return _CUDNN
    in_wheels = (Path(entry, "nvidia/cudnn/lib", _CUDNN) for entry in sys.path)
    return str(next((path for path in in_wheels if path.is_file()), _CUDNN))


@functools.cache
def _load() -> tuple[ctypes.CDLL, int]:
    """Returns the helper library and cuDNN's version number."""
    if not native.CUDNN_HELPER.is_file():
        raise RuntimeError(
            "torch_ops was built without its cuDNN helper, for want of cuDNN 9's headers. Install "
            "a CUDA build of torch or set CUDNN_HOME, leave TORCH_OPS_BUILD_CUDNN unset, and "
            f"{native.REINSTALL}."
        )
    helper, version = ctypes.CDLL(str(native.CUDNN_HELPER)), ctypes.c_size_t()
    helper.torch_ops_last_error.restype = ctypes.c_char_p
    if helper.torch_ops_open_cudnn(os.fsencode(_find_cudnn()), ctypes.byref(version)):
        raise RuntimeError(
            f"torch_ops.cudnn: {os.fsdecode(helper.torch_ops_last_error())}. A CUDA build of torch "
            "brings it."
        )
    return helper, version.value


def version() -> str:
    """Returns cuDNN's version. If cuDNN cannot be used, raises a RuntimeError that says why."""
    major, rest = divmod(_load()[1], 10000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _converted(argument: object) -> object:
    if isinstance(argument, str):
        return argument.encode()
    return ctypes.c_int64(saturated(argument)) if isinstance(argument, int) else argument


def call(op: str, function: str, *arguments: object) -> None:
    """Calls a function of csrc/bindings/cudnn.cpp on behalf of the public function `op`."""
    helper, _ = _load()
    if outcome := getattr(helper, f"torch_ops_{function}")(*map(_converted, arguments)):
        error = ValueError if outcome == _BAD_ARGUMENT else RuntimeError
        raise error(f"torch_ops.cudnn.{op}: {helper.torch_ops_last_error().decode()}")


# Each GPU has one cuDNN handle. It is never destroyed, because that would wait for the device.
_handles: dict[int, ctypes.c_void_p] = {}
_handle_lock = threading.Lock()


@contextlib.contextmanager
def handle(op: str) -> Iterator[ctypes.c_void_p]:
    """Yields the cuDNN handle of the current GPU, which only one thread may use at a time."""
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"torch_ops.cudnn.{op}: cuDNN needs a GPU for this, and torch sees none. "
            "torch_ops.rnn.num_weights and weight_layout need no GPU."
        )
    device = torch.cuda.current_device()
    with _handle_lock:
        if device not in _handles:
            torch.cuda.mem_get_info(device)  # This gives the thread the device's CUDA context.
            created = ctypes.c_void_p()
            call(op, "create_handle", ctypes.byref(created))
            _handles[device] = created
        yield _handles[device]
