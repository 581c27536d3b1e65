"""Makes a grid of RNN specs, and the torch module for each spec."""

import functools
import itertools

import torch
from helpers import DTYPES

from torch_ops.rnn import RNNSpec

MODULES = {
    "lstm": torch.nn.LSTM,
    "gru": torch.nn.GRU,
    "tanh": functools.partial(torch.nn.RNN, nonlinearity="tanh"),
    "relu": functools.partial(torch.nn.RNN, nonlinearity="relu"),
}


def every_spec(bias_modes=("none", "input", "recurrent", "double")):
    cells = [*((cell, 0) for cell in MODULES), ("lstm", 1), ("lstm", 2)]
    sizes = [(1, 3), (7, 5), (32, 64)]
    grid = itertools.product(cells, sizes, (1, 2, 3), (False, True), bias_modes, DTYPES)
    return [
        RNNSpec(cell, *size, layers, bidirectional, projection, bias_mode, dtype)
        for (cell, projection), size, layers, bidirectional, bias_mode, dtype in grid
    ]


def module_of(spec, device):
    return MODULES[spec.cell](
        spec.input_size,
        spec.hidden_size,
        num_layers=spec.num_layers,
        bidirectional=spec.bidirectional,
        bias=spec.bias_mode != "none",
        device=device,
        dtype=spec.dtype,
        **{"proj_size": spec.proj_size} if spec.proj_size else {},
    )
