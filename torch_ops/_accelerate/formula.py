"""What `accelerate` runs in the place of a `forward` that it knows."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torch_ops._accelerate.sample import Specimen


class Objection(NamedTuple):
    """Why a module is not on the kernels. Only one with advice is worth a warning."""

    reason: str
    advice: str | None = None

    def __str__(self) -> str:
        return self.reason if self.advice is None else f"{self.reason}; {self.advice}"


class PlainNorm(NamedTuple):
    """A formula that is the norm of a module's `weight`, its `bias` if centered, and no more."""

    centered: bool
    unless: str | None = None  # a flag of the module that makes it something else
    eps: str = "eps"
    weight_offset: float = 0.0
    # Over the last dimension and in the input's dtype, where torch's goes by `normalized_shape`.
    is_handwritten: bool = False


class Settings(NamedTuple):
    """What `accelerate` has been told, or has found in the whole model."""

    low_precision: bool = False
    save_memory: bool = False
    has_channels_last_convolutions: bool = False


class Formula:
    """Each module has its own. Subclasses leave to `stock` what they cannot do or gain by."""

    # For a module that fails its trial.
    advice = "update torch_ops, or install a version of that library that it was tested with"
    # Whether a trial needs the shapes of the module's own tensors.
    depends_on_shapes = False
    gains_when_compiled = True
    plain: PlainNorm | None = None
    inputs = 1  # how many arguments of `forward` it may be given

    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self.stock, self.settings = stock, Settings()

    def objection(self, module: Any) -> Objection | None:
        """What rules this module out before any trial."""
        return None

    def as_plain(self, module: Any) -> PlainNorm | None:
        """With this, the eager layer serves the module's call by itself."""
        return self.plain

    def compare(self, specimen: Specimen) -> Objection | None:
        """Runs `stock` and ours. It raises `trial.Mismatch` where they part."""
        raise NotImplementedError

    def run(self, module: Any, x: Tensor) -> Tensor:
        return self.stock(module, x)

    def cast(self, output: Tensor) -> Tensor:
        """What `low_precision` makes of the stock output."""
        return output


def qualified(function: Any) -> str:
    """Where a function was written, which a wrapper cannot claim as it can `__module__`."""
    if not isinstance(function, types.FunctionType):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__qualname__}"


def defining_forward(kind: type) -> type:
    """The class that `kind` inherits its `forward` from."""
    return next(base for base in kind.__mro__ if "forward" in vars(base))
