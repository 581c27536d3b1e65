"""The eager layer: C++ that serves a usual eager call, autograd included, and declines the rest.

Its functions return None to decline. They are in csrc/eager/, and Dynamo must not see them.
"""

import ctypes
import importlib.util
import os
import warnings
from typing import Any

import torch

from torch_ops._core import compat, devices, eager_build, native, passes, workspace
from torch_ops._core.eager_build import SWITCH, Unavailable


class _Absent:
    def _decline(self, *_: object) -> None:
        return None

    takes = norm = module_norm = dynamic = amax = _decline
    gated_norm = group_norm = rounded_linear = _decline
    fake_quantize = per_tensor = per_channel = observed = _decline


ABSENT = _Absent()
layer: Any = ABSENT
# Why the layer is not in use, or None if it is.
problem: str | None = "no eager call has been made"
_is_tried = False


def _count_sms(index: int) -> int:
    if not devices.gpu_has_kernels(index):
        return 0
    return int(torch.cuda.get_device_properties(index).multi_processor_count)


def import_layer(retries: bool = False) -> Any:
    """Compiles it if need be. `retries` does so even if an earlier process has failed to."""
    path = eager_build.ensure_built(retries)
    try:
        spec: Any = importlib.util.spec_from_file_location("torch_ops_eager", path)
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        remedy = f"Delete {path.parent}, and run `{eager_build.COMMAND}` on this machine"
        raise Unavailable(f"it does not load ({error})", remedy) from error
    cpu, cuda = native.CPU_LIBRARY, native.CUDA_LIBRARY
    planner = cuda and cuda.torch_ops_norm_backward_workspace
    functions = cpu.torch_ops_find_op, cuda and cuda.torch_ops_find_op, planner
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    constants = workspace.SPARE, compat.AUTOCASTS_RMS_NORM
    module.set_up(_count_sms, passes.differentiate, *addresses, *constants)
    return module


def load() -> None:
    """Tries once. Other threads go on through Python meanwhile."""
    global layer, problem, _is_tried
    if _is_tried:
        return
    _is_tried = True
    if os.environ.get(SWITCH) == "0":
        problem = f"{SWITCH} is 0"
        return
    try:
        layer, problem = import_layer(), None
    except Unavailable as error:
        problem = str(error)
        warnings.warn(
            f"torch_ops runs without its eager layer, because {problem}. Results are the same, but "
            f"small tensors take longer than in torch. {SWITCH}=0 silences this.",
            stacklevel=2,
        )
