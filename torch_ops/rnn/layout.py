"""Where each weight lies in the buffer. cuDNN does not promise this, so a GPU test checks it."""

import math
from typing import NamedTuple

from torch_ops.rnn.spec import BIASES, GATES, RNNSpec, check_spec


class WeightSlot(NamedTuple):
    """The place of a row-major tensor in the buffer.

    Attributes:
        offset: The elements before it.
        shape: That of torch's parameter.
    """

    offset: int
    shape: tuple[int, ...]


WeightSlot.__module__ = "torch_ops.rnn"  # the name that pickles store


def num_weights(spec: RNNSpec) -> int:
    """The number of elements in the buffer.

    Args:
        spec: An `RNNSpec`.
    """
    check_spec("rnn.num_weights", spec)
    directions, layers = 1 + spec.bidirectional, spec.num_layers
    state = spec.proj_size or spec.hidden_size
    inputs = spec.input_size + (layers - 1) * directions * state
    columns = inputs + layers * (state + len(BIASES[spec.bias_mode]))
    return directions * spec.hidden_size * (GATES[spec.cell] * columns + layers * spec.proj_size)


def weight_layout(spec: RNNSpec) -> dict[str, WeightSlot]:
    """Each of torch's parameter names with its slot, in the buffer's order.

    The matrices of every layer and direction come first, and then all the biases.

    Args:
        spec: An `RNNSpec`.
    """
    check_spec("rnn.weight_layout", spec)
    directions = ("", "_reverse") if spec.bidirectional else ("",)
    rows, state = GATES[spec.cell] * spec.hidden_size, spec.proj_size or spec.hidden_size
    matrices: dict[str, tuple[int, ...]] = {}
    biases: dict[str, tuple[int, ...]] = {}
    for layer in range(spec.num_layers):
        inputs = len(directions) * state if layer else spec.input_size
        for suffix in (f"_l{layer}{direction}" for direction in directions):
            matrices["weight_ih" + suffix] = (rows, inputs)
            matrices["weight_hh" + suffix] = (rows, state)
            if spec.proj_size:
                matrices["weight_hr" + suffix] = (state, spec.hidden_size)
            biases |= {bias + suffix: (rows,) for bias in BIASES[spec.bias_mode]}
    layout, offset = {}, 0
    for name, shape in (matrices | biases).items():
        layout[name] = WeightSlot(offset, shape)
        offset += math.prod(shape)
    return layout
