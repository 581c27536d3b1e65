"""The quantizers of a prepared layer. Each weight has one, and so has each rounded input.

A quantizer owns a scheme and the state that goes with it. It is not a child module, because a
pattern such as PEFT's `target_modules=".*proj.*"` would then match it. An input's running maximum
is a buffer of the layer. A weight's importance is none, because FSDP would cast it, and DDP would
broadcast it at every step. The layer adds it to its state_dict.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant.dynamic import magnitudes, op, quantize_op
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops.qat import pieces
from torch_ops.qat.basis import Basis
from torch_ops.schemes import Scheme

Tensors = dict[str, Tensor]
# Turns a parameter, which may be sharded or offloaded, into a plain tensor.
Fetch = Callable[[Tensor], Tensor]


class SharedAmax(Protocol):
    """Several weights that are rounded with one tensor scale."""

    def amax(self, fetch: Fetch | None) -> Tensor: ...

    def add_to(self, basis: Basis) -> None:
        """Adds all that the amax depends on."""


def fake_quantize(
    tensor: Tensor, spec: Spec, amax: Tensor | None, importance: Tensor | None = None
) -> Tensor:
    rounded: Tensor = op.fake_quantize(tensor, spec, amax=amax, importance=importance)
    return rounded


@dataclass(eq=False)
class WeightQuantizer:
    """Rounds a weight whose inputs run along its last dimension."""

    scheme: Scheme
    headroom: int | None  # as in `magnitudes.amax_of`, or None if the scheme needs no amax
    shared: SharedAmax | None = None
    # What a search weights the errors by, in float32: a value for each input, or a row of those for
    # each expert. None means uniform. Its values never change: a layer gets a new quantizer.
    importance: Tensor | None = None
    first_expert: int = 0  # the first that this process computes, under expert parallelism

    # Whether `round` is `fake_quantize` with `spec`, which the eager layer can then do itself.
    derives_scales: ClassVar[bool] = True

    @property
    def spec(self) -> Spec:
        return self.scheme._weight_spec()

    @property
    def rule(self) -> object:
        """A value that is equal for two quantizers only if they round any weight alike."""
        values = () if self.importance is None else tuple(self.importance.flatten().tolist())
        return self.scheme, self.headroom, self.shared, hash(values)

    @property
    def searches(self) -> bool:
        """Whether the scales are searched, so that the result depends on the importance."""
        return self.derives_scales and self.spec.search

    def move_to(self, device: torch.device) -> None:
        """Keeps the importance on `device` from now on, unless it would lose its values there."""
        is_usable = device.type != "meta" and not torch.is_inference_mode_enabled()
        if self.importance is not None and is_usable:
            self.importance = self.importance.to(device)

    def importance_for(self, weight: Tensor) -> Tensor | None:
        """Returns the importance on the weight's device, for those experts that the weight has."""
        if self.importance is None:
            return None
        if self.importance.device != weight.device and not is_compiling():
            self.move_to(weight.device)  # FSDP and offloading move a weight without its layer.
        importance = self.importance.to(weight.device)
        if importance.ndim == 2 and weight.shape[0] != importance.shape[0]:
            return importance.narrow(0, self.first_expert, weight.shape[0])
        return importance

    def amax_of(self, weight: Tensor, fetch: Fetch | None = None) -> Tensor | None:
        """Returns the `amax` to round `weight` with, or None if the scheme finds what it needs.

        Each matrix in a stack of experts gets its own. `fetch` reads the weights of other layers.
        """
        if self.shared is not None:
            return self.shared.amax(fetch)
        if weight.ndim == 3 and self.spec.per_tensor:
            return magnitudes.reference(weight, self.headroom or 0, (1, 2))
        if self.headroom is None or not weight.numel():
            return None
        return magnitudes.amax_of(weight, self.headroom)

    def rounds_rows_alone(self) -> bool:
        """Tells whether `round` can take any rows of the weight, given the whole weight's amax."""
        spec = self.spec
        return spec.tile_rows is None and (self.headroom is not None or not spec.per_tensor)

    def round(self, weight: Tensor, amax: Tensor | None) -> Tensor:
        return fake_quantize(weight, self.spec, amax, self.importance_for(weight))

    def encode(self, weight: Tensor, amax: Tensor | None) -> Tensors | None:
        """Returns the codes and scales of `round`, or None if they would not fill whole bytes."""
        spec = self.spec
        if spec.packs_codes() and (spec.group_size or weight.shape[-1]) % 2:
            return None
        return quantize_op.quantize(weight, spec, amax, self.importance_for(weight))

    def decode(self, parts: Tensors, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns the values that the result of `encode` stands for."""
        return pieces.decode({name: t.to(device) for name, t in parts.items()}, self.spec, dtype)


@dataclass(eq=False)
class InputQuantizer:
    """Rounds an input of a layer.

    In training, the result depends on that input alone. A server has one fixed tensor scale for
    NVFP4's inputs, so for that scheme the quantizer also keeps a running maximum, which evaluation
    and `export` read. It is 0 until the first batch.
    """

    scheme: Scheme
    headroom: int | None  # as in `magnitudes.amax_of`, or None if the scheme needs no amax
    buffer: str  # the layer's name for the running maximum

    @property
    def _counts(self) -> str:
        """The layer's name for the counts of outliers that `magnitudes.track` keeps."""
        return f"{self.buffer}_outliers"

    def round(self, layer: Module, x: Tensor) -> Tensor:
        amax, running = None, self.running_maximum(layer)
        if running is not None and self.headroom is not None and x.numel():
            if layer.training:
                amax = magnitudes.amax_of(x, self.headroom, running, getattr(layer, self._counts))
            else:
                amax = torch.where(running > 0, running, magnitudes.amax_of(x, self.headroom))
                amax = amax.to(compute_dtype(x.dtype))
        return fake_quantize(x, self.scheme._spec(), amax)

    def running_maximum(self, layer: Module) -> Tensor | None:
        running: Tensor | None = None if self.headroom is None else getattr(layer, self.buffer)
        return running

    def reset_state(self, layer: Module, device: torch.device) -> None:
        if self.headroom is not None:
            self.set_state(layer, torch.zeros((), dtype=torch.float32, device=device))

    def set_state(self, layer: Module, running: Tensor) -> None:
        """Sets the running maximum, and restarts the counts, which no checkpoint holds."""
        counts = torch.zeros(2, dtype=torch.int32, device=running.device)
        layer.register_buffer(self.buffer, running)
        layer.register_buffer(self._counts, counts, persistent=False)

    def set_range(self, layer: Module, largest: Tensor) -> None:
        """Sets the running maximum as one batch with this largest magnitude would."""
        running = self.running_maximum(layer)
        if running is not None and self.headroom is not None and largest > 0:
            self.set_state(layer, magnitudes.reference(largest, self.headroom).to(running.device))

    def repair_state(self, layer: Module, before: Tensor | None) -> None:
        """Corrects what a conversion or a load has done to the state, given its earlier maximum.

        The maximum stays in float32, and starts from 0 when it leaves the meta device.
        """
        now = self.running_maximum(layer)
        if now is None or before is None:
            return
        if before.is_meta:
            self.reset_state(layer, now.device)
        elif now.dtype is not before.dtype or now.device != before.device:
            self.set_state(layer, before.to(now.device))
        elif not hasattr(layer, self._counts) or getattr(layer, self._counts).device != now.device:
            self.set_state(layer, now)

    def remove_state(self, layer: Module) -> None:
        if self.headroom is not None:
            delattr(layer, self.buffer)
            delattr(layer, self._counts)
