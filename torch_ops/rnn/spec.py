"""The settings of an RNN that decide the size and the layout of its weights."""

import dataclasses
from typing import NoReturn

import torch

from torch_ops._core import checks

# The number of gates of each cell, and the bias vectors of each bias mode.
GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
BIASES = {
    "none": (),
    "input": ("bias_ih",),
    "recurrent": ("bias_hh",),
    "double": ("bias_ih", "bias_hh"),
}
# This is far more than any model has, but few enough that `weight_layout` returns quickly.
MAX_LAYERS = 4096


@dataclasses.dataclass(frozen=True)
class RNNSpec:
    """The settings of an RNN that decide the layout of its weights.

    An impossible setting raises a ValueError that names the field.

    Attributes:
        cell: "lstm", "gru", "tanh" or "relu".
        input_size: The number of features in the first layer's input.
        hidden_size: The number of features in the hidden state.
        num_layers: The number of layers, at most 4,096.
        bidirectional: Whether each layer runs in both directions.
        proj_size: The size of an LSTM's projected state, which must be less than `hidden_size`. 0
            means no projection.
        bias_mode: Which bias vectors exist: "none", "input", "recurrent" or "double" (both).
        dtype: The dtype of the weights: float16, bfloat16, float32 or float64.

    Example:
        >>> from torch_ops.rnn import RNNSpec
        >>> RNNSpec("lstm", 10, 20, num_layers=2) == RNNSpec.from_module(torch.nn.LSTM(10, 20, 2))
        True
    """

    __module__ = "torch_ops.rnn"  # Pickles then name the class by its public path.

    cell: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    proj_size: int = 0
    bias_mode: str = "double"
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        for field, choices in (
            ("cell", tuple(GATES)),
            ("bias_mode", tuple(BIASES)),
            ("dtype", checks.FLOATING_DTYPES),
        ):
            if getattr(self, field) not in choices:
                self._reject(field, f"one of {', '.join(map(repr, choices))}")
        lowest = {"input_size": 1, "hidden_size": 1, "num_layers": 1, "proj_size": 0}
        for field, low in lowest.items():
            if not checks.is_integer(value := getattr(self, field)) or value < low:
                self._reject(field, f"an integer of at least {low}")
            object.__setattr__(self, field, int(value))  # A NumPy integer could overflow.
        if self.num_layers > MAX_LAYERS:
            self._reject("num_layers", f"at most {MAX_LAYERS}")
        if not isinstance(self.bidirectional, bool):
            self._reject("bidirectional", "a bool")
        if self.proj_size and self.cell != "lstm":
            self._reject("proj_size", "0 unless the cell is an LSTM")
        if self.proj_size >= self.hidden_size:
            self._reject("proj_size", f"less than hidden_size ({self.hidden_size})")

    def _reject(self, field: str, wanted: str) -> NoReturn:
        value = getattr(self, field)
        raise ValueError(f"torch_ops.rnn.RNNSpec: {field} must be {wanted}, got {value!r}")

    @classmethod
    def from_module(cls, module: torch.nn.RNNBase) -> "RNNSpec":
        """Returns the spec that describes the weights of `module`.

        Args:
            module: An `nn.LSTM`, `nn.GRU` or `nn.RNN`.
        """
        if not isinstance(module, torch.nn.RNNBase):
            expected = "an nn.LSTM, nn.GRU or nn.RNN"
            checks.reject_type("rnn.RNNSpec.from_module", "module", expected, module)
        return cls(
            module.mode.removeprefix("RNN_").lower(),
            module.input_size,
            module.hidden_size,
            module.num_layers,
            bool(module.bidirectional),
            module.proj_size,
            "double" if module.bias else "none",
            next((parameter.dtype for parameter in module.parameters()), torch.float32),
        )


def check_spec(op: str, spec: object) -> None:
    if not isinstance(spec, RNNSpec):
        checks.reject_type(op, "spec", "an RNNSpec", spec)
