"""Defines the gated activation in plain torch operations, which also run wherever no kernel can."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from torch_ops._core.checks import compute_dtype

# These are the numbers by which the native ops know the activations.
SILU, GELU, GELU_TANH = 0, 1, 2
ACTIVATIONS = {"silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH}

# The approximation of GELU is x / 2 * (1 + tanh(_TANH_SCALE * (x + _TANH_CUBIC * x ** 3))).
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


class Options(NamedTuple):
    """The options of a gated activation."""

    activation: int
    gate_first: bool  # whether the gate is the first half, if one tensor holds both factors

    def factors(self, input: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the gate and the other factor. Without `up`, they are the halves of `input`."""
        if up is not None:
            return input, up
        width = input.size(-1) // 2
        first, second = input.narrow(-1, 0, width), input.narrow(-1, width, width)
        return (first, second) if self.gate_first else (second, first)


def _activate(x: Tensor, activation: int) -> Tensor:
    if activation == SILU:
        return silu(x)
    return gelu(x, approximate="none" if activation == GELU else "tanh")


def _slope(x: Tensor, activation: int) -> Tensor:
    """Returns the derivative of the activation at `x`."""
    if activation == SILU:
        sigmoid = x.sigmoid()
        return sigmoid * (1 + x * (1 - sigmoid))
    if activation == GELU:
        density = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 * (1 + torch.erf(x * math.sqrt(0.5))) + x * density
    tanh = torch.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x))
    inner_slope = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
    return 0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * inner_slope


def act_and_mul(input: Tensor, up: Tensor | None, options: Options) -> Tensor:
    """Returns `activation(gate) * up`, for the factors that `Options.factors` finds."""
    gate, up = options.factors(input, up)
    real = compute_dtype(gate.dtype)
    return (_activate(gate.to(real), options.activation) * up.to(real)).to(gate.dtype)


def backward(
    grad_output: Tensor, input: Tensor, up: Tensor | None, options: Options
) -> dict[str, Tensor]:
    """Returns the gradients of "input" and, if it is given, of "up", in the compute dtype."""
    real = compute_dtype(input.dtype)
    gate, other = options.factors(input, up)
    grad, gate = grad_output.to(real), gate.to(real)
    grad_gate = grad * other.to(real) * _slope(gate, options.activation)
    grad_up = grad * _activate(gate, options.activation)
    if up is not None:
        return {"input": grad_gate, "up": grad_up}
    halves = (grad_gate, grad_up) if options.gate_first else (grad_up, grad_gate)
    return {"input": torch.cat(halves, -1)}
