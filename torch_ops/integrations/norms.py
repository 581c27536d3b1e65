"""What the takeovers of all norms share."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_ops import _routing
from torch_ops._checks import FLOATING_DTYPES
from torch_ops._routing import Route
from torch_ops.integrations.takeover import Takeover


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would make of `x` for a matrix product, if it is on."""
    device = "cuda" if x.is_cuda else x.device.type
    if x.dtype is torch.float64 or device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


class NormTakeover(Takeover):
    @classmethod
    def objection(cls, module: Any) -> str | None:
        return "its eps is a tensor" if isinstance(cls.eps(module), Tensor) else None

    @staticmethod
    def eps(module: Any) -> Any:
        return module.eps

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        """Without `out_dtype`, the result has the dtype that the stock `forward` gives."""
        raise NotImplementedError

    def takes(self, module: Any, x: Tensor) -> bool:
        """Whether `normalize` means what the stock `forward` does, for a floating input."""
        return True

    def gains_outside_eager(self, module: Any, x: Tensor) -> bool:
        """Inductor does better with the stock primitives, which it fuses with their neighbours."""
        if is_compiling():
            return False
        return _routing.route(x, module.weight) in (Route.REGISTERED, Route.SHARDED)

    def run(self, module: Any, x: Tensor) -> Tensor:
        if _routing.runs_eagerly(x):
            gains = True
        elif isinstance(x, Tensor):
            gains = self.gains_outside_eager(module, x)
        else:
            return self.stock(x)
        out_dtype = autocast_dtype(x) if self.low_precision else None
        if gains and x.dtype in FLOATING_DTYPES and self.takes(module, x):
            return self.normalize(module, x, out_dtype)
        return self.stock(x) if out_dtype is None else self.stock(x).to(out_dtype)
