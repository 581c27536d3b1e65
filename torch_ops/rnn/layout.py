"""Computes where each weight lies in the buffer.

cuDNN does not document this layout, so a GPU test compares it with cuDNN's own answers.
"""

import math
from typing import NamedTuple

from torch_ops.rnn.spec import BIASES, GATES, RNNSpec, check_spec


class WeightSlot(NamedTuple):
    """The place of one row-major weight or bias in the buffer.

    Attributes:
        offset: The number of elements before it in the buffer.
        shape: The shape of torch's parameter.

    Example:
        >>> spec = torch_ops.rnn.RNNSpec("gru", input_size=10, hidden_size=20)
        >>> torch_ops.rnn.weight_layout(spec)["weight_hh_l0"]
        WeightSlot(offset=600, shape=(60, 20))
    """

    offset: int
    shape: tuple[int, ...]


WeightSlot.__module__ = "torch_ops.rnn"  # Pickles then name the class by its public path.


def num_weights(spec: RNNSpec) -> int:
    """Returns the number of elements in the weight buffer.

    Each direction of each layer has this many, where `state` is `proj_size or hidden_size`:

        hidden_size * (gates * (layer_input_size + state + bias_vectors) + proj_size)

    Args:
        spec: An `RNNSpec`.

    Example:
        >>> torch_ops.rnn.num_weights(torch_ops.rnn.RNNSpec("gru", input_size=10, hidden_size=20))
        1920
    """
    check_spec("rnn.num_weights", spec)
    directions, layers = 1 + spec.bidirectional, spec.num_layers
    state = spec.proj_size or spec.hidden_size
    inputs = spec.input_size + (layers - 1) * directions * state
    columns = inputs + layers * (state + len(BIASES[spec.bias_mode]))
    return directions * spec.hidden_size * (GATES[spec.cell] * columns + layers * spec.proj_size)


def weight_layout(spec: RNNSpec) -> dict[str, WeightSlot]:
    """Returns a dict from torch's parameter names to their slots, in the buffer's order.

    The matrices of every layer and direction come first, and then all the biases.

    Args:
        spec: An `RNNSpec`.

    Example:
        >>> layout = torch_ops.rnn.weight_layout(torch_ops.rnn.RNNSpec("tanh", 2, 3))
        >>> {name: slot.offset for name, slot in layout.items()}
        {'weight_ih_l0': 0, 'weight_hh_l0': 6, 'bias_ih_l0': 15, 'bias_hh_l0': 18}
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
