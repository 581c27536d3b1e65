"""Checks a contender's results on a case, then times it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import quantizers
from benchmarks.cases import SCHEMES, Case
from benchmarks.contenders import OURS, TORCH, Contender, Function
from benchmarks.timing import Clock

# Inputs rotate through this many bytes, so that none is still in the L2 cache when it is read.
ROTATION_BYTES = 400e6
# The most copies of the operands. Tiny tensors then stay in the cache, but their time is that of
# the kernel launches anyway.
MOST_SETS = 64
CPU_SETS = 1


class WrongResult(Exception):
    pass


class Workload:
    """The operands of one case, shared by every contender."""

    def __init__(self, case: Case, clock: Clock) -> None:
        self.case, self.clock = case, clock
        self.sets = CPU_SETS
        if clock.device.type == "cuda":
            needed = math.ceil(ROTATION_BYTES / (case.forward_bytes / 2))
            self.sets = min(max(2, needed), MOST_SETS)
        parameters = case.parameters(clock.device)
        self.operands = [(*case.inputs(clock.device), *parameters) for _ in range(self.sets)]
        self.grads = [case.grads(clock.device) for _ in range(self.sets)]

    def time(self, call: Callable[..., object], *arguments: Sequence[Any]) -> float:
        """Returns the time of one `call`, which takes each set of `arguments` in turn."""
        sets = zip(*arguments, strict=True)
        return self.clock.time([functools.partial(call, *one) for one in sets])

    def floor(self) -> dict[str, float]:
        """Times a copy that moves the forward pass's bytes, and an add for the backward pass's."""
        dtype, device = self.case.dtype, self.clock.device

        def noise(size: int) -> list[Tensor]:
            count = size // dtype.itemsize
            return [torch.randn(count, dtype=dtype, device=device) for _ in range(self.sets)]

        copied = noise(self.case.forward_bytes // 2)
        copy = min(self.time(torch.clone, copied), self.time(torch.neg, copied))
        if not self.case.has_step:
            return {"forward": copy}
        added = (noise(self.case.backward_bytes // 3) for _ in range(2))
        return {"forward": copy, "step": copy + self.time(torch.add, *added)}

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        """The correct outputs and gradients.

        They come from torch's op, in float32 for a static quantizer and otherwise in float64. A
        dynamic scheme rounds in the input's dtype, so its results come from our reference.
        """
        if self.case.op in SCHEMES:
            reference = quantizers.by_reference(self.case)
            return [t.detach() for t in step(reference, self.operands[0], self.grads[0])]
        case = self.case
        wide = torch.promote_types(case.dtype, torch.float32)
        if not case.is_exact:
            case, wide = (
                dataclasses.replace(case, dtype=torch.float64, out_dtype=None),
                torch.float64,
            )
        operands = [
            t.detach().to(wide).requires_grad_() if t.requires_grad else t for t in self.operands[0]
        ]
        grads = [grad.to(wide) for grad in self.grads[0]]
        results = [t.detach() for t in step(TORCH.build(case), operands, grads)]
        if self.case.is_exact:
            results[:2] = (t.to(self.case.dtype) for t in results[:2])
        return results

    def check(self, function: Function, contender: Contender) -> None:
        if self.case.has_step:
            results = step(function, self.operands[0], [grad.clone() for grad in self.grads[0]])
        else:
            output = function(*self.operands[0])
            results = [output.dequantize() if self.case.codes else output]
        outputs = len(self.case.output_dtypes)
        if contender is not OURS and self.case.op in SCHEMES:
            results = results[:outputs]  # torchao's gradients pass through fp8, and may be NaN
        for index, (result, expected) in enumerate(zip(results, self.expected, strict=False)):
            name = f"output {index}" if index < outputs else f"gradient {index - outputs}"
            error = float((result.detach().double() - expected).norm() / expected.double().norm())
            if not error <= self._limit(contender, index):
                raise WrongResult(
                    f"{contender.name}'s {name} is off by {error:.2g} on {self.case.name}"
                )

    def _limit(self, contender: Contender, index: int) -> float:
        """Returns the largest relative error that the result at `index` may have."""
        # A peer's limit only shows that it computes the same function. It is loose because torch's
        # bfloat16 sums on the CPU are off by 5%.
        if contender is not OURS:
            return 0.1
        if self.case.op == "dynamic_min_max" and index > 0:  # its gradient sums over each group
            return max(torch.finfo(self.case.dtype).eps, 1e-5)
        if not self.case.is_exact:
            dtypes = (self.case.dtype, self.case.output_dtypes[0])
            return max(*(torch.finfo(dtype).eps for dtype in dtypes), 1e-6)
        if self.case.dtype is torch.float64:  # torch rounds 1/scale to float32 even then
            return 1e-3
        return 0 if index < 2 else 1e-4  # torch sums the qparams' gradients in another order

    def measure(self, contender: Contender) -> dict[str, float]:
        function = contender.build(self.case)
        self.check(function, contender)
        forwards = [functools.partial(function, *operands) for operands in self.operands]
        times = {"forward": self.clock.time(forwards)}
        if self.case.has_step:
            sets = zip(self.operands, self.grads, strict=True)
            backwards = [functools.partial(_backward, *one) for one in sets]
            times["step"] = self.clock.time(forwards, backwards)
        return times


def _backward(operands: Sequence[Tensor], grads: Sequence[Tensor], outputs: Any) -> list[Tensor]:
    return list(torch.autograd.grad(outputs, [t for t in operands if t.requires_grad], grads))


def step(function: Function, operands: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """Runs a forward and a backward pass, and returns the outputs followed by the gradients."""
    outputs = function(*operands)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return [*outputs, *_backward(operands, grads, outputs)]


def measure_case(case: Case, peers: Sequence[Contender], clock: Clock) -> dict[str, Any]:
    """Returns the microseconds of the floor and each contender, or the error if a peer fails."""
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
            times[peer.name] = describe_failure(error)
    return times


def describe_failure(error: Exception) -> dict[str, str]:
    reason = str(error).strip().partition("\n")[0][:120]
    return {"failed": f"{type(error).__name__}: {reason}"}


def _rounded(times: dict[str, float]) -> dict[str, float]:
    return {phase: round(time, 2) for phase, time in times.items()}
