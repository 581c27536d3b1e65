"""The base class of the schemes. The schemes themselves are in `torch_ops/schemes.py`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

from torch_ops._core import checks
from torch_ops._ops.quant.dynamic.spec import OP, Spec


class Storage(NamedTuple):
    """How a checkpoint stores a tensor that a scheme has rounded. `Spec` has the groups."""

    element: str  # a float format such as "e4m3", or "int" followed by the number of bits
    # "float" scales have the weight's own dtype. "e4m3" scales come with one for the whole tensor.
    scales: Literal["float", "e4m3", "e8m0"]
    serves_activations: bool  # whether a server that rounds activations follows this very rule


@dataclass(frozen=True)
class Scheme:
    """The base class of the schemes, for use in annotations and with `isinstance`.

    A scheme is an immutable, hashable value. It says which elements share a scale, how that scale
    is derived from them, and which values they are rounded to. Only the subclasses can be used to
    quantize.

    Example:
        >>> from torch_ops import schemes
        >>> isinstance(schemes.SymmetricInt(4, group_size=32), schemes.Scheme)
        True
    """

    def _spec(self) -> Spec:
        """Returns the scheme in the form that the kernels and the reference take."""
        _reject(OP, self)

    def _weight_spec(self) -> Spec:
        """Returns the `Spec` by which QAT rounds a weight, with scales that a checkpoint keeps."""
        return self._spec()

    def _amax_headroom(self, wanted: int) -> int | None:
        """Returns the `headroom` for `magnitudes.amax_of`, or None if QAT need pass no amax."""
        return None

    def _storage(self) -> Storage | None:
        """Returns None if no checkpoint format could store the codes, which leaves `qat.bake`."""
        return None


def spec_of(scheme: object, op: str = OP) -> Spec:
    """Checks the `scheme` argument of the public function `op`, and returns its `Spec`."""
    return scheme._spec() if isinstance(scheme, Scheme) else _reject(op, scheme)


def _reject(op: str, scheme: object) -> NoReturn:
    checks.reject_type(op, "scheme", "an instance of a subclass in torch_ops.schemes", scheme)
