"""Describes and builds the single buffer in which cuDNN expects all of an RNN's weights.

Nothing here needs a GPU or cuDNN. The public interface is what `__all__` lists, and the submodules
are private.
"""

from torch_ops.rnn.flatten import flatten_, why_not_flat
from torch_ops.rnn.layout import WeightSlot, num_weights, weight_layout
from torch_ops.rnn.packing import pack, unpack
from torch_ops.rnn.spec import RNNSpec

__all__ = [
    "RNNSpec",
    "WeightSlot",
    "flatten_",
    "num_weights",
    "pack",
    "unpack",
    "weight_layout",
    "why_not_flat",
]
