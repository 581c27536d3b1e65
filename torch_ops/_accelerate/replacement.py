"""The base class of the code that runs in the place of a stock `forward`, and its records."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torch_ops._accelerate.sample import Sample


class SkipReason(NamedTuple):
    """Says why a module is not on the kernels. `accelerate` warns only if there is `advice`."""

    reason: str
    advice: str | None = None

    def __str__(self) -> str:
        return self.reason if self.advice is None else f"{self.reason}; {self.advice}"


class Settings(NamedTuple):
    """The options of `accelerate`, and what it found out about the model as a whole."""

    low_precision: bool = False
    save_memory: bool = False
    has_channels_last_convolutions: bool = False


class VerificationCache(dict[object, SkipReason | None]):
    """The result for each class and configuration that has been verified. None means a pass.

    The modules of one `accelerate` call share a cache, which is freed with them.
    """

    def __init__(self) -> None:
        super().__init__()
        # What each activation or RoPE function that a fusion has met turned out to compute.
        self.functions: dict[object, Any] = {}
        # The same for the latest calls of RoPE functions, by their exact shapes.
        self.signatures: dict[object, Any] = {}

    def __reduce__(self) -> tuple[type["VerificationCache"], tuple[()]]:
        """A pickle holds no results, because it may be loaded under other library versions."""
        return VerificationCache, ()


class PlainNorm(NamedTuple):
    """Describes a module that only normalizes and applies its `weight`, so that C++ can run it.

    Its fields go into the `Shortcut` of `_core/eager_interface.py` by name.
    """

    centered: bool  # True for a layer norm, which also adds the module's `bias`
    disabling_flag: str | None = None  # an attribute of the module that must be False
    eps_name: str = "eps"
    weight_offset: float = 0.0
    # A handwritten norm runs over the last dimension and returns the input's dtype. The others go
    # by the module's `normalized_shape` and by torch's rules for dtypes.
    is_handwritten: bool = False


class Replacement:
    """Computes what a stock `forward` computes, on the kernels. Each module has its own instance.

    A subclass overrides `run` and `compare`, and narrows the type of `module` to the class that it
    is written for. This base class just calls the stock `forward`.
    """

    # What the user is told to do if verification fails.
    advice = "update torch_ops, or install a version of that library that it was tested with"
    # Whether verification needs the real shapes of the module's tensors.
    depends_on_shapes = False
    # Whether a compiled graph calls the kernels too, rather than the stock `forward`.
    runs_when_compiled = True
    plain_norm: PlainNorm | None = None
    # The most arguments that `run` takes. A call with more goes to `general_forward`.
    max_inputs = 1

    def __init__(
        self, stock: Callable[..., Tensor], settings: Settings, cache: VerificationCache
    ) -> None:
        self.stock, self.settings, self.cache = stock, settings, cache
        # Each function of the model that it has copied, with that function's code at the time.
        self.originals: dict[Any, types.CodeType] = {}

    def skip_reason(self, module: Any) -> SkipReason | None:
        """Returns what rules out this module before verification, if anything does."""
        return None

    def as_plain_norm(self, module: Any) -> PlainNorm | None:
        """Returns a description that lets the C++ eager layer run the module without `run`."""
        return self.plain_norm

    def compare(self, sample: Sample) -> SkipReason | None:
        """Runs `stock` and `run` on modules built from `sample`, or raises `compare.Mismatch`."""
        raise NotImplementedError

    def run(self, module: Any, x: Tensor) -> Tensor:
        """Returns the module's output. An input that the kernels cannot take goes to `stock`."""
        return self.stock(module, x)

    def is_outdated(self) -> bool:
        """Tells whether code that it has copied was changed in place, as autoreload does."""
        for function, code in self.originals.items():  # noqa: SIM110 (a generator is slower)
            if function.__code__ is not code:
                return True
        return False

    def general_forward(self) -> Callable[..., Any]:
        """Returns the function for the calls whose arguments `run` does not take."""
        return self.stock

    def to_low_precision(self, output: Tensor) -> Tensor:
        """Applies `low_precision_norms` to an output of the stock `forward`."""
        return output


def qualified_name(function: object) -> str:
    """Returns the module in which a function was written, followed by the function's name.

    `functools.wraps` copies `__module__` to a wrapper, so this reads the function's globals.
    """
    if not isinstance(function, types.FunctionType):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__qualname__}"


def class_defining_forward(cls: type) -> type:
    """Returns the class that `cls` inherits its `forward` from, which may be `cls` itself."""
    return next(base for base in cls.__mro__ if "forward" in vars(base))
