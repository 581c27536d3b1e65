"""Checks a contender's results on a case, then times it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.contenders import OURS, TORCH, Contender, Function
from benchmarks.timing import Clock

# Inputs rotate through this many bytes, so that none is still in the L2 cache when it is read.
ROTATION_BYTES = 400e6


class WrongResult(Exception):
    pass


class Workload:
    """The operands of one case, shared by every contender."""

    def __init__(self, case: Case, clock: Clock) -> None:
        self.case, self.clock = case, clock
        device = clock.device
        sets = max(2, math.ceil(ROTATION_BYTES / case.tensor_bytes)) if device.type == "cuda" else 1
        self.inputs = [case.noise(device).requires_grad_() for _ in range(sets)]
        self.grads = [case.noise(device) for _ in range(sets)]
        self.parameters = case.parameters(device)

    def time(self, call: Callable[[Tensor, Tensor], object], capturable: bool = True) -> float:
        pairs = zip(self.inputs, self.grads, strict=True)
        return self.clock.time([functools.partial(call, *pair) for pair in pairs], capturable)

    def floor(self) -> dict[str, float]:
        with torch.no_grad():
            copy = min(self.time(lambda x, _: x.clone()), self.time(lambda x, _: x.neg()))
            return {"forward": copy, "step": copy + self.time(torch.add)}

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        """From torch's op: in float64 for a norm, and as it is for fake quantization."""
        operands = (self.inputs[0], *self.parameters)
        grad = self.grads[0]
        if self.case.op == "layer_norm":
            operands = tuple(t.detach().double().requires_grad_() for t in operands)
            grad = grad.double()
        return [t.detach() for t in step(TORCH.build(self.case), operands, grad)]

    def check(self, function: Function, contender: Contender) -> None:
        operands = (self.inputs[0], *self.parameters)
        if contender.has_backward:
            results = step(function, operands, self.grads[0].clone())
        else:
            results = [function(*operands)]
        # A peer only has to compute the same function: torch's bf16 sums on the CPU are off by 5%.
        limit = 0.1
        if contender is OURS:
            limit = (
                max(torch.finfo(self.case.dtype).eps, 1e-6) if self.case.op == "layer_norm" else 0
            )
        names = ("output", "input gradient", "weight gradient", "bias gradient")
        for name, result, expected in zip(names, results, self.expected, strict=False):
            error = float((result.detach().double() - expected).norm() / expected.double().norm())
            if not error <= limit:
                raise WrongResult(
                    f"{contender.name}'s {name} is off by {error:.2g} on {self.case.name}"
                )

    def measure(self, contender: Contender) -> dict[str, float]:
        function = contender.build(self.case)
        self.check(function, contender)
        capturable = self.case.op not in contender.synchronizing_ops
        times = {"forward": self.time(lambda x, _: function(x, *self.parameters), capturable)}
        if contender.has_backward:
            times["step"] = self.time(
                lambda x, grad: step(function, (x, *self.parameters), grad), capturable
            )
        return times


def step(function: Function, operands: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """The output, and every gradient."""
    output = function(*operands)
    return [output, *torch.autograd.grad(output, [t for t in operands if t.requires_grad], grad)]


def measure_case(case: Case, peers: Sequence[Contender], clock: Clock) -> dict[str, Any]:
    """Microseconds for the floor and each contender. A peer that fails gets its reason instead."""
    workload = Workload(case, clock)
    times: dict[str, dict[str, Any]] = {
        "floor": workload.floor(),
        OURS.name: workload.measure(OURS),
    }
    times = {name: _rounded(entry) for name, entry in times.items()}
    for peer in peers:
        if not peer.serves(case, clock.device):
            continue
        try:
            times[peer.name] = _rounded(workload.measure(peer))
        except Exception as error:  # peers refuse shapes with exceptions of every type
            reason = str(error).strip().partition("\n")[0][:120]
            times[peer.name] = {"failed": f"{type(error).__name__}: {reason}"}
    return times


def _rounded(times: dict[str, float]) -> dict[str, float]:
    return {phase: round(time, 2) for phase, time in times.items()}
