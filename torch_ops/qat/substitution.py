"""Runs a layer's stock `forward` with rounded weights in the place of its own.

This serves layers that multiply in their own way, such as experts. As in `matmul.py`, the backward
pass rounds each weight again, so that no second copy of it is kept meanwhile.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from torch_ops._core import compat, routing
from torch_ops.qat.quantizers import Tensors, WeightQuantizer

Rounder = Callable[[Tensor, Tensor | None], Tensor]  # takes a weight and its amax


class StandIn:
    """Takes the place of `self` in a stock `forward`, with some attributes replaced."""

    def __init__(self, module: object, replaced: Mapping[str, object]) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> object:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)


class _Remade:
    """A rounded weight that is made again when the backward pass first asks for it."""

    def __init__(self, round: Rounder, weight: Tensor, amax: Tensor | None) -> None:
        self.round, self.weight, self.amax = round, weight, amax
        self.version = compat.version_of(weight)
        self.tensor: Tensor | None = None  # It is freed with the last node that needs it.

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
        if compat.version_of(self.weight) != self.version:
            raise RuntimeError(
                "torch_ops.qat: a prepared layer's weight was modified by an inplace operation "
                "before its backward pass"
            )
        if self.tensor is None:
            self.tensor = self.round(self.weight.detach(), self.amax)
        return self.tensor.as_strided(shape, strides, offset)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _run_without_saving(remade: dict[int, _Remade], run: Callable[[], Tensor]) -> Tensor:
    """Has autograd save a way to make each view of the storages at these addresses."""

    def pack(tensor: Tensor) -> Tensor | Callable[[], Tensor]:
        if (source := remade.get(_address(tensor))) is None:
            return tensor.detach()
        layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return functools.partial(source.view, *layout)

    hooks = torch.autograd.graph.saved_tensors_hooks
    with hooks(pack, lambda saved: saved() if callable(saved) else saved):
        output = run()
    remade.clear()  # Autograd keeps `pack`, and so this dict, as long as any tensor that it saved.
    return output


def _rounded(
    quantizer: WeightQuantizer, is_transposed: bool, weight: Tensor, amax: Tensor | None
) -> Tensor:
    return quantizer.round(weight.mT, amax).mT if is_transposed else quantizer.round(weight, amax)


def weights_to_keep(
    module: Module, quantizers: Mapping[str, WeightQuantizer], is_transposed: bool
) -> Tensors:
    kept = {}
    for name, quantizer in quantizers.items():
        weight = getattr(module, name)
        kept[name] = _rounded(quantizer, is_transposed, weight, quantizer.amax_of(weight))
    return kept


def run_with_rounded_weights(
    module: Module | StandIn,
    input: Tensor,
    quantizers: Mapping[str, WeightQuantizer],
    is_transposed: bool,
    forward: Callable[[StandIn], Tensor],
    kept: Tensors | None = None,
) -> Tensor:
    """Calls `forward` on a stand-in for `module`. `quantizers` has the names of the weights.

    `kept` is a result of `weights_to_keep`, which saves rounding them.
    """
    if kept is not None:
        return forward(StandIn(module, kept))
    learns = torch.is_grad_enabled() and not routing.is_exporting()
    # Hooks that are there already, such as a checkpoint's, decide for themselves what to keep.
    remakes = learns and routing.runs_eagerly(input) and not compat.has_saved_tensor_hooks()
    rounded, remade = {}, {}
    for name, quantizer in quantizers.items():
        weight = getattr(module, name)
        round = functools.partial(_rounded, quantizer, is_transposed)
        amax = quantizer.amax_of(weight)
        if learns and is_compiling():
            rounded[name] = checkpoint(round, weight, amax, use_reentrant=False)
        else:
            rounded[name] = round(weight, amax)
        if remakes:
            remade[_address(rounded[name])] = _Remade(round, weight, amax)
    stand_in = StandIn(module, rounded)
    if remakes:
        return _run_without_saving(remade, lambda: forward(stand_in))
    return forward(stand_in)
