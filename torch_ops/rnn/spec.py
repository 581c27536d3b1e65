"""What decides the size and the layout of an RNN's weights."""

import dataclasses
from typing import NoReturn

import torch

from torch_ops._core import checks

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
BIASES = {
    "none": (),
    "input": ("bias_ih",),
    "recurrent": ("bias_hh",),
    "double": ("bias_ih", "bias_hh"),
}
# Far beyond any model, and low enough that a layout is listed at once.
MAX_LAYERS = 4096


@dataclasses.dataclass(frozen=True)
class RNNSpec:
    """What decides the layout of an RNN's weights. An impossible one raises ValueError.

    Attributes:
        cell: "lstm", "gru", "tanh" or "relu".
        input_size: The features of the first layer's input.
        hidden_size: The features of the hidden state.
        num_layers: At most 4,096.
        bidirectional: Whether each layer runs in both directions.
        proj_size: The size of an LSTM's projected state, below `hidden_size`; or 0 for none.
        bias_mode: Which bias vectors exist: "none", "input", "recurrent" or "double" (both).
        dtype: float16, bfloat16, float32 or float64.
    """

    __module__ = "torch_ops.rnn"  # the name that pickles store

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
            object.__setattr__(self, field, int(value))  # a NumPy integer would overflow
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
        """The spec whose tensors are the weights of `module`.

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
