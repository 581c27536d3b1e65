"""Finds and loads the native libraries, and gives each of their ops a name in Python.

A native op writes into tensors that its caller allocates. csrc/bindings/cpu.cpp has the schemas.
"""

import ctypes
import sys
import warnings
from collections.abc import Callable
from ctypes import c_int, c_int64
from pathlib import Path
from typing import NoReturn

import torch

from torch_ops._core import compat
from torch_ops._core.checks import check_strided

LIBRARY = torch.library.Library("torch_ops", "FRAGMENT")

REINSTALL = "reinstall torch_ops with `pip install --force-reinstall --no-deps --no-cache-dir`"
FIND_NVCC = "Put nvcc on PATH or set CUDA_HOME, leave TORCH_OPS_BUILD_CUDA unset"
# Without a kernel for these dispatch keys, torch's error would not name the sparse argument.
_NOT_STRIDED = ("SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA")


def _find_folder() -> Path:
    # In a checkout, the source folder shadows the installed package, which has the libraries.
    for folder in (Path(__file__).parents[1], *(Path(entry, "torch_ops") for entry in sys.path)):
        if (folder / "_cpu.abi3.so").is_file():
            return folder
    raise ImportError(
        "torch_ops's native library is not built: run `pip install .` or `make build`."
    )


def _load(path: Path) -> ctypes.CDLL:
    torch.ops.load_library(str(path))
    return ctypes.CDLL(str(path.resolve()))


def _text(library: ctypes.CDLL, name: str) -> str:
    """Calls a function of a library that returns a C string."""
    function = library[name]
    function.restype = ctypes.c_char_p
    return str(function().decode())


def _load_cuda(path: Path) -> tuple[ctypes.CDLL | None, str | None, list[str]]:
    """Returns the library, the version of the toolkit that built it, and its architectures."""
    if not path.is_file():
        return None, None, []
    library = _load(path)
    planner = library.torch_ops_norm_backward_workspace
    planner.argtypes, planner.restype = (c_int64, c_int64, c_int), c_int64
    major, minor = divmod(library.torch_ops_toolkit_version() // 10, 100)
    wanted = torch.version.cuda
    if wanted is not None and int(wanted.split(".")[0]) != major:
        warnings.warn(
            f"torch_ops was built with CUDA {major}.{minor}, but torch uses CUDA {wanted}. Its "
            f"kernels need a driver for CUDA {major}. To match torch, set CUDA_HOME to a CUDA "
            f"{wanted} toolkit and {REINSTALL}.",
            stacklevel=2,
        )
    return library, f"{major}.{minor}", _text(library, "torch_ops_targets").split(":")


FOLDER = _find_folder()
CPU_LIBRARY = _load(FOLDER / "_cpu.abi3.so")
# The instruction set that the CPU kernels use on this machine, and all that they were built for.
CPU_INSTRUCTION_SET = _text(CPU_LIBRARY, "torch_ops_instruction_set")
CPU_TARGETS = _text(CPU_LIBRARY, "torch_ops_targets").split()
CUDA_LIBRARY, CUDA_TOOLKIT, CUDA_TARGETS = _load_cuda(FOLDER / "_cuda.abi3.so")
CUDNN_HELPER = FOLDER / "_cudnn.abi3.so"


def _refuse_cuda(*_: object) -> NoReturn:
    if torch.version.hip is not None:
        raise RuntimeError("torch_ops has no kernels for ROCm, and `lowlevel` runs nothing else")
    raise RuntimeError(
        "torch_ops was handed a CUDA tensor, but it was built without its CUDA kernels. "
        f"{FIND_NVCC}, and {REINSTALL}."
    )


def _bind(name: str, *, takes_workspace: bool = True) -> Callable[..., int]:
    """Returns a native op, after it has registered the op's kernels for unusual tensors.

    An op that takes no workspace returns nothing, and so a compiler can trace a call of it.
    """
    overload: Callable[..., int] = getattr(torch.ops.torch_ops, name).default

    def tensors_in(values: tuple[object, ...]) -> dict[str, torch.Tensor]:
        named = zip(compat.argument_names(overload), values, strict=False)
        return {key: value for key, value in named if isinstance(value, torch.Tensor)}

    def refuse_meta(*values: object) -> None:
        if not takes_workspace and type(values[0]).__name__ == "FakeTensor":
            return  # A compiler is tracing the call, and needs nothing but the schema.
        culprit = next(key for key, tensor in tensors_in(values).items() if tensor.is_meta)
        raise RuntimeError(f"torch_ops: {culprit} is on the meta device, where it has no data")

    def refuse_layout(*values: object) -> None:
        check_strided(name, **tensors_in(values))

    LIBRARY.impl(name, refuse_meta, "Meta")
    if fill_in_zeros := compat.zero_tensor_kernel(overload):
        LIBRARY.impl(name, fill_in_zeros, "ZeroTensor")
    for key in _NOT_STRIDED:
        LIBRARY.impl(name, refuse_layout, key)
    if CUDA_TOOLKIT is None:
        LIBRARY.impl(name, _refuse_cuda, "CUDA")
    # The callers record gradients themselves; the default autograd kernel would only cost time.
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return overload


norm_into = _bind("_norm_into")
norm_backward_into = _bind("_norm_backward_into")
gated_norm_into = _bind("_gated_norm_into")
gated_norm_backward_into = _bind("_gated_norm_backward_into")
gated_add_norm_into = _bind("_gated_add_norm_into")
gated_add_norm_backward_into = _bind("_gated_add_norm_backward_into")
rms_norm_rope_into = _bind("_rms_norm_rope_into")
rms_norm_rope_backward_into = _bind("_rms_norm_rope_backward_into")
keep_columns_into = _bind("_keep_columns_into")
norm_backward_from_output_into = _bind("_norm_backward_from_output_into")
group_norm_into = _bind("_group_norm_into")
group_norm_backward_into = _bind("_group_norm_backward_into")
layer_norm_forward_into = _bind("_layer_norm_forward_into")
layer_norm_inference_into = _bind("_layer_norm_inference_into")
layer_norm_backward_into = _bind("_layer_norm_backward_into")
rope_into = _bind("_rope_into", takes_workspace=False)
act_and_mul_into = _bind("_act_and_mul_into", takes_workspace=False)
act_and_mul_backward_into = _bind("_act_and_mul_backward_into", takes_workspace=False)
gated_add_into = _bind("_gated_add_into", takes_workspace=False)
gated_add_backward_into = _bind("_gated_add_backward_into")
fake_quantize_into = _bind("_fake_quantize_into", takes_workspace=False)
fake_quantize_backward_into = _bind("_fake_quantize_backward_into", takes_workspace=False)
fake_quantize_grads_into = _bind("_fake_quantize_grads_into")
observe_into = _bind("_observe_into")
range_into = _bind("_range_into")
amax_into = _bind("_amax_into")
divergence_into = _bind("_divergence_into", takes_workspace=False)
scheme_into = _bind("_scheme_into", takes_workspace=False)
codes_into = _bind("_codes_into", takes_workspace=False)
scheme_backward_into = _bind("_scheme_backward_into", takes_workspace=False)
