"""Lets a module remember on the host what one of its switches holds on the device."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_ops._core import compat


class RemembersSwitch(torch.nn.Module):
    """Tells a module's own switch from one that stands in for it during a call.

    `torch.func.functional_call` puts the caller's tensors in place of the buffers for a while. What
    the module remembers says nothing about those, and what it learns from them must not be kept.
    """

    _switch_name: ClassVar[str]
    # It holds the buffer as `tensor`, in a form that export does not take for a constant, and as
    # `version` the one that the buffer had when the module last knew its value.
    _own_switch: Any

    def _adopt_switch(self) -> None:
        self._own_switch = SimpleNamespace(tensor=getattr(self, self._switch_name), version=None)

    def _has_own_switch(self) -> bool:
        """Export stands in for the buffers too, but with placeholders for the module's own."""
        return compat.is_exporting() or getattr(self, self._switch_name) is self._own_switch.tensor

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """An assignment comes here as well."""
        super().register_buffer(name, tensor, persistent)
        if name == self._switch_name:
            self._adopt_switch()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_switch()

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        converted = getattr(super(), compat.CONVERT)(fn, *args, **kwargs)
        self._adopt_switch()
        return converted
