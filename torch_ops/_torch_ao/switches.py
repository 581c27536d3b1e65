"""Caches on the host the value of a switch that lives on the device.

Reading a switch waits for the GPU, and is impossible while a graph is compiled. Yet a few decisions
must be made on the host, such as whether to call an observer at all. Our own modules therefore keep
a Python copy of one switch. The stock modules that `accelerate` has patched have no such copy.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from torch_ops._core import compat, routing

if TYPE_CHECKING:
    from torch.ao.quantization import FakeQuantize


class CachesSwitch(torch.nn.Module):
    """A module that keeps track of which tensor its cached value describes.

    `torch.func.functional_call` puts the caller's tensors in place of the buffers during a call.
    The cached value says nothing about those tensors, and their values must not be cached.
    """

    _switch_name: ClassVar[str]
    # `tensor` is the module's own buffer. `version` is the version counter that the buffer had when
    # its value was cached, or None. As a direct attribute, the tensor would be exported as a
    # constant.
    _own_switch: SimpleNamespace
    _was_observing: bool  # the cached value, if the switch is `observer_enabled`

    def _adopt_switch(self) -> None:
        """Records the current buffer as the module's own."""
        self._own_switch = SimpleNamespace(tensor=getattr(self, self._switch_name), version=None)

    def _has_own_switch(self) -> bool:
        """Returns whether the buffer is the module's own, or export's placeholder for it."""
        return compat.is_exporting() or getattr(self, self._switch_name) is self._own_switch.tensor

    # The three methods below replace a buffer for good: by assignment, by unpickling or copying the
    # module, and by `to`, `cuda` and the like.

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        if name == self._switch_name:
            self._adopt_switch()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._adopt_switch()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: object, **kwargs: object) -> Any:
        converted = getattr(super(), compat.CONVERT)(fn, *args, **kwargs)
        self._adopt_switch()
        return converted


def cached_observer_switch(module: FakeQuantize) -> bool | None:
    """Returns the cached value of `observer_enabled`, or None if this buffer has none."""
    if isinstance(module, CachesSwitch) and module._has_own_switch():
        return module._was_observing
    return None


@routing.unwatched
def read_observer_switch(module: FakeQuantize) -> bool:
    """Reads `observer_enabled` and refreshes its cached value, which waits for the GPU.

    On the meta device and while a graph is compiled, this returns the cached value if there is one.
    """
    cached = cached_observer_switch(module)
    if module.observer_enabled.is_meta or (cached is not None and torch.compiler.is_compiling()):
        return cached is not False
    is_on = bool(module.observer_enabled)
    if isinstance(module, CachesSwitch) and cached is not None:
        module._was_observing = is_on
    return is_on
