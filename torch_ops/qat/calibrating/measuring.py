"""Runs a prepared model unrounded, and has its layers show their inputs."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_ops._core import checks, routing
from torch_ops.qat import layers, modes
from torch_ops.qat.calibrating.padding import Padding
from torch_ops.qat.calibrating.statistics import Key, Measured, Statistics
from torch_ops.qat.modules import parallel, placement
from torch_ops.qat.quantizers import Fetch, WeightQuantizer


class _Unrounded(WeightQuantizer):
    """Leaves a weight as it is. A layer that is merely switched off would show no inputs."""

    derives_scales: ClassVar[bool] = False

    def amax_of(self, weight: Tensor, fetch: Fetch | None = None) -> None:
        return None

    def round(self, weight: Tensor, amax: Tensor | None) -> Tensor:
        return weight


@dataclasses.dataclass
class _Observer:
    """Adds the inputs of one layer to `found`."""

    name: str
    shapes: Mapping[str, tuple[int, ...]]  # those of the importances, where there are any
    first_expert: int
    padding: Padding
    found: dict[Key, Statistics]

    def observe(self, weight_name: str, x: Any, expert: int | None = None) -> None:
        x = x.full_tensor() if routing.is_sharded(x) else x
        if x.is_nested:
            x = torch.cat([part.reshape(-1, part.shape[-1]) for part in x.unbind()])
        tokens = self.padding.tokens_of(x) if expert is None else x
        if not tokens.numel():
            return
        key, shape = (self.name, weight_name), self.shapes.get(weight_name, tokens.shape[-1:])
        if key not in self.found:
            self.found[key] = Statistics.empty(shape, tokens.device)
        is_own_row = expert is not None and len(shape) == 2
        self.found[key].add(tokens, self.first_expert + (expert or 0) if is_own_row else None)


def needed(preparation: layers.Preparation) -> bool:
    """Tells whether a layer's rounding depends on anything that is measured here."""
    searches = any(quantizer.searches for quantizer in preparation.weights.values())
    return searches or preparation.recipe._needs_calibration()


def _observe(model: nn.Module, stack: contextlib.ExitStack) -> dict[Key, Statistics]:
    """Until `stack` is closed, the layers round nothing and add their inputs to the result."""
    found: dict[Key, Statistics] = {}
    padding = Padding(model, stack)
    for name, copies in layers.prepared_by_name(model).items():
        for layer, own in copies:
            first = parallel.first_expert(layer)
            observer = _Observer(name, own.importance_shapes, first, padding, found)
            weights = {w: _Unrounded(q.scheme, None) for w, q in own.weights.items()}
            stack.callback(setattr, layer, "_preparation", own)
            layer._preparation = dataclasses.replace(
                own, weights={**weights}, inputs={}, enabled=needed(own), observer=observer
            )
            if layer.has_experts:
                stack.enter_context(layer.register_forward_pre_hook(padding.zero))
    return found


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def _run(model: nn.Module, batch: object, number: int) -> None:
    if not isinstance(batch, Tensor | Mapping | tuple | list):
        expected = "a tensor, or a dict or a tuple of the model's arguments"
        checks.reject_type("qat.calibrate", "each of batches", expected, batch)
    owners = ((m, p) for m in model.modules() for p in m.parameters(recurse=False))
    device = placement.device_of(*next(owners))
    try:
        if isinstance(batch, Mapping):
            model(**{name: _moved(value, device) for name, value in batch.items()})
        else:
            model(
                *[_moved(value, device) for value in ([batch] if torch.is_tensor(batch) else batch)]
            )
    except torch.OutOfMemoryError:  # Callers catch this by its class, to try smaller batches.
        raise
    except Exception as error:
        raise RuntimeError(
            f"torch_ops.qat.calibrate: the model cannot run batch {number} of batches: {error!r}"
        ) from error


def measure(model: nn.Module, batches: Iterable[object]) -> Measured:
    """Runs the model on each batch, and leaves it as it was."""
    count = 0
    with contextlib.ExitStack() as stack, modes.evaluating(model):
        found = _observe(model, stack)
        for batch in batches:
            _run(model, batch, count)
            count += 1
    return Measured(count, found)
