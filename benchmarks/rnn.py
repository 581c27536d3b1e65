"""Times a bfloat16 LSTM before and after `flatten_`, which ends torch's copy of its weights."""

import copy
import functools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

import torch_ops
from benchmarks.timing import take_turns

# Each has the size of the input and of the hidden state, the layers, the length and the batch size.
SHAPES = [(256, 2, 64, 32), (1024, 4, 64, 32), (2048, 4, 8, 32)]
ROUNDS = 9


def _step(module: torch.nn.LSTM, x: Tensor) -> None:
    output, _ = module(x)
    torch.autograd.grad(output, [x, *module.parameters()], output.detach())
    torch.cuda.synchronize()


def measure_flatten(device: torch.device) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each shape's name, and the wall times of an eager step in microseconds."""
    for size, layers, steps, batch in SHAPES:
        stock = torch.nn.LSTM(size, size, layers, device=device, dtype=torch.bfloat16)
        modules = {"before": stock, "after": torch_ops.rnn.flatten_(copy.deepcopy(stock))}
        x = torch.randn(steps, batch, size, device=device, dtype=torch.bfloat16, requires_grad=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part")
            runs = {name: functools.partial(_step, module, x) for name, module in modules.items()}
            times = take_turns(runs, ROUNDS, 5)
        name = f"{layers} layers of {size}, {steps} steps, batch {batch}"
        yield name, times
