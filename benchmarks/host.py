"""Measures the host time of an eager layer norm, on a tensor so small that its kernel is free."""

import functools

import torch
from torch import Tensor

import torch_ops
from benchmarks.cases import EPS, Case
from benchmarks.contenders import Function
from benchmarks.timing import take_turns

CASE = Case("layer_norm", (8, 1024))
LAYERS = 24
ROUNDS = 40


def measure_host_time(device: torch.device) -> dict[str, dict[str, float]]:
    """Returns our and torch's microseconds for one norm, under `no_grad` and for a step."""
    (x,), (grad,) = CASE.inputs(device), CASE.grads(device)
    layers = [CASE.parameters(device) for _ in range(LAYERS)]
    leaves = [x, *(parameter for layer in layers for parameter in layer)]
    shape = (CASE.width,)

    def chain(layer_norm: Function) -> Tensor:
        hidden = x
        for weight, bias in layers:
            hidden = layer_norm(hidden, shape, weight, bias, EPS)
        return hidden

    def no_grad(layer_norm: Function) -> None:
        with torch.no_grad():
            chain(layer_norm)

    def step(layer_norm: Function) -> None:
        torch.autograd.grad(chain(layer_norm), leaves, grad)

    functions: dict[str, Function] = {
        "torch_ops": torch_ops.layer_norm,
        "torch": torch.nn.functional.layer_norm,
    }
    times: dict[str, dict[str, float]] = {}
    for phase in (no_grad, step):
        runs = {name: functools.partial(phase, function) for name, function in functions.items()}
        for name, time in take_turns(runs, ROUNDS, 5).items():
            times.setdefault(name, {})[phase.__name__] = round(time / LAYERS, 2)
    return times
