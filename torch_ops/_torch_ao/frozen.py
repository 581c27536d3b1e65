"""Writes a quantizer whose observer is off into an ONNX graph, with its qparams as constants.

A runtime turns QuantizeLinear and DequantizeLinear into integer kernels only if nothing else stands
around them. So the module's switches and qparams are read as it is exported, and not in the graph.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import compat
from torch_ops._ops.quant.static import op
from torch_ops._ops.quant.static.options import TORCH, QParams

Part = TypeVar("Part")
Quantizer = TypeVar("Quantizer", bound=Module)


def _replaced(
    table: dict[str, Part | None], find: Callable[[Part], object]
) -> dict[str, Part | None] | None:
    """Applies `find` to the parts in one of a module's tables, or returns None if it ever does."""
    found = {name: find(part) for name, part in table.items() if part is not None}
    if any(part is None for part in found.values()):
        return None
    return table | cast(dict[str, Part], found)


def _with_values(module: Module) -> Module | None:
    """Returns a copy of a module that has its own tensors, where export has put placeholders."""
    own = compat.tables_of(module)
    parameters = _replaced(own.parameters, compat.original_of)
    buffers = _replaced(own.buffers, compat.original_of)
    children = _replaced(own.children, _with_values)
    if parameters is None or buffers is None or children is None:
        return None
    tables = compat.ModuleTables(parameters, buffers, children, own.pre_hooks)
    return compat.shallow_copy(module, type(module), tables)


def quantize(
    module: Quantizer, input: Tensor, qparams_of: Callable[[Quantizer], QParams | None]
) -> Tensor | None:
    """Quantizes with constants, or returns None if the call needs the module's usual graph.

    `qparams_of` gets the module with real values, and returns None if those may still change.
    """

    def read() -> tuple[QParams, bool, list[float], list[float]] | None:
        real = _with_values(module)
        qparams = None if real is None else qparams_of(cast(Quantizer, real))
        if qparams is None or qparams.rounding != TORCH:
            return None
        scale, zero_point, enabled = qparams.scale, qparams.zero_point, qparams.enabled
        assert scale is not None and zero_point is not None and enabled is not None
        return qparams, bool(enabled), scale.flatten().tolist(), zero_point.flatten().tolist()

    if (found := compat.without_dispatch_modes(read)) is None:
        return None
    qparams, is_enabled, scales, zero_points = found
    if not is_enabled:
        return input
    if len(scales) == 1:
        bounds = qparams.quant_min, qparams.quant_max
        constants = QParams(None, None, scales[0], round(zero_points[0]), None, *bounds)
    else:
        scale = torch.tensor(scales, dtype=torch.float32, device=input.device)
        zero_point = torch.tensor(
            [*map(round, zero_points)], dtype=torch.int32, device=input.device
        )
        constants = qparams.with_tensors(scale, zero_point, None)
    return op.fake_quantize(input, constants)
