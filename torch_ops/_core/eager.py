"""Loads the eager layer: C++ that serves a usual eager call, autograd included, in one step.

An op first offers its call to a function of `layer`, and serves the call in Python if that returns
None. Dynamo cannot trace these functions, so they must not be called while it is compiling.
`eager_interface.py` has their signatures, and csrc/eager/ their source.
"""

import ctypes
import importlib.util
import os
import pkgutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import compat, devices, eager_build, native, records, workspace
from torch_ops._core.eager_build import SWITCH, Unavailable
from torch_ops._core.eager_interface import Layer
from torch_ops._core.passes import Gradient

ABSENT = Layer()
layer = ABSENT
# Why the layer is not in use, or None if it is.
problem: str | None = "no eager call has been made"
_is_tried = False
# The gradients of the layer's autograd nodes, by the path under which the C++ code names them.
_gradients: dict[str, Gradient[Any]] = {}


def _count_sms(index: int) -> int:
    """Returns how many multiprocessors a GPU has, or 0 if this build has no kernels for it."""
    if not devices.gpu_has_kernels(index):
        return 0
    return int(torch.cuda.get_device_properties(index).multi_processor_count)


def _mismatch(cause: str) -> Unavailable:
    remedy = "Reinstall torch_ops, or in a checkout update csrc/eager/ and run `make build`"
    return Unavailable(f"its C++ source does not match the Python source ({cause})", remedy)


def _resolve(path: str) -> Any:
    """Returns the object that the C++ code names as "module:attribute"."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _mismatch(f"Python has no {path}") from error


def _locate_fields(
    path: str, names: Sequence[str], names_all: bool
) -> tuple[list[int], list[str], int]:
    """Looks up the fields that the C++ code uses in a record. See csrc/eager/records.h.

    Args:
        path: It names a NamedTuple, a function or a tuple of names.
        names: The fields to look up.
        names_all: Whether it is a mismatch if the record has any other field.

    Returns:
        The position of each name, the schema type of each of the record's fields ("" if it has
        none), and the number of tensors that the record starts with.
    """
    record = _resolve(path)
    fields = records.fields_of(record) if callable(record) else dict.fromkeys(record)
    if unknown := [name for name in names if name not in fields]:
        raise _mismatch(f"{path} has no field {unknown[0]}")
    if names_all and (unused := [name for name in fields if name not in names]):
        raise _mismatch(f"C++ does not handle the field {unused[0]} of {path}")
    positions = [[*fields].index(name) for name in names]
    types = [records.SCHEMA_TYPES.get(annotation, "") for annotation in fields.values()]
    return positions, types, records.count_leading_tensors(fields)


def _find_gradient(path: str, most_inputs: int) -> None:
    """Looks a gradient up in advance, because compiled autograd could not trace an import."""
    gradient = _resolve(path)
    if len(gradient.inputs) > most_inputs:
        raise _mismatch(f"{path} has more inputs than kSlots in node.h")
    _gradients[path] = gradient


def _differentiate(
    grads: Sequence[Tensor | None],
    path: str,
    needs: Sequence[bool],
    values: Sequence[object],
    *tensors: Tensor | None,
) -> list[Tensor | None]:
    """Runs a backward pass that a node of the layer cannot, such as a double or a batched one.

    `grads` are in the order of the gradient's outputs. `needs` and the result follow its inputs.
    """
    gradient = _gradients[path]
    names = {name for name, need in zip(gradient.inputs, needs, strict=False) if need}
    named_grads = zip(gradient.outputs, grads, strict=False)
    computed = gradient.compute(gradient.restore(tensors, values), named_grads, names)
    return [computed.get(name) for name in gradient.inputs]


def _address_in(library: ctypes.CDLL | None, function: str) -> int:
    return 0 if library is None else ctypes.cast(library[function], ctypes.c_void_p).value or 0


def import_layer(retries: bool = False) -> Any:
    """Returns the layer's module, and first compiles it if it is not in the cache.

    A build that has failed before, in any process, is repeated only with `retries`.
    """
    return import_library(eager_build.ensure_built(retries))


def import_library(path: Path) -> Any:
    """Imports a compiled layer, and tells it where the kernels and the Python gradients are."""
    try:
        spec = importlib.util.spec_from_file_location("torch_ops_eager", path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        remedy = f"Delete {path.parent}, and run `{eager_build.COMMAND}` on this machine"
        raise Unavailable(f"it does not load ({error})", remedy) from error
    functions = (name for name in vars(Layer) if not name.startswith("_"))
    if missing := [name for name in functions if not hasattr(module, name)]:
        raise _mismatch(f"C++ has no function {missing[0]}")
    cpu, cuda = native.CPU_LIBRARY, native.CUDA_LIBRARY
    module.set_up(
        resolve=_resolve,
        locate_fields=_locate_fields,
        find_gradient=_find_gradient,
        differentiate=_differentiate,
        count_sms=_count_sms,
        find_cpu_op=_address_in(cpu, "torch_ops_find_op"),
        find_cuda_op=_address_in(cuda, "torch_ops_find_op"),
        norm_backward_workspace=_address_in(cuda, "torch_ops_norm_backward_workspace"),
        spare_workspace=workspace.SPARE,
        autocasts_rms_norm=compat.AUTOCASTS_RMS_NORM,
    )
    return module


def load() -> None:
    """Tries to load the layer, once in a process. Meanwhile, other threads' calls run in Python."""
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
