"""Host time: what an eager layer norm costs when the tensor is too small to matter."""

import functools
from typing import Any

import torch
from torch import Tensor

import torch_ops
from benchmarks.cases import EPS, Case
from benchmarks.contenders import Function
from benchmarks.timing import Call, take_turns
from torch_ops._core import compat, native

CASE = Case("layer_norm", (8, 1024))
LAYERS = 24
ROUNDS = 40


class _Idle(torch.autograd.Function):
    """What any layer norm that is differentiated in Python pays, with no kernel and no output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, results: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.grads = results[1:]
        return results[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (grad, *ctx.grads, None) if ctx.saved_tensors else ()


def _parts(x: Tensor, weight: Tensor, bias: Tensor) -> dict[str, tuple[Call, Call]]:
    """What one layer is made of, without grad and in a step."""
    output, grads = torch.empty_like(x), [torch.empty_like(t) for t in (x, weight, bias)]
    moments = x.new_empty(2, len(x), dtype=torch.float32)
    options = -1, 1, EPS, 0.0, True

    def forward(moments: Tensor | None = None) -> None:
        native.norm_into(x, None, weight, bias, *options, output, None, moments, None)

    def both_passes() -> None:
        forward(moments)
        native.norm_backward_into(
            output, None, x, weight, moments, *options, grads[0], None, *grads[1:], None
        )

    def allocate_all() -> None:
        x.new_empty(2, 8, dtype=torch.float32)
        for like in (x, x, weight, bias):
            torch.empty_like(like)

    return {
        "native ops": (forward, both_passes),
        "allocations": (lambda: torch.empty_like(x), allocate_all),
    }


def measure_host_time(device: torch.device) -> dict[str, dict[str, float]]:
    """Microseconds a layer, without grad and for a step: ours, torch's, and the parts of ours."""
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

    def repeat(call: Call) -> None:
        for _ in layers:
            call()

    functions: dict[str, Function] = {
        "torch_ops": torch_ops.layer_norm,
        "torch": torch.nn.functional.layer_norm,
    }
    idle, results = compat.direct_apply(_Idle), [t.detach() for t in (x, *layers[0])]
    times: dict[str, dict[str, float]] = {}
    for index, phase in enumerate((no_grad, step)):
        runs = {name: functools.partial(phase, function) for name, function in functions.items()}
        for name, calls in _parts(*results).items():
            runs[name] = functools.partial(repeat, calls[index])
        if phase is step:
            runs["autograd"] = functools.partial(
                step, lambda x, _, w, b, eps: idle(x, w, b, results)
            )
        for name, time in take_turns(runs, ROUNDS, 5).items():
            times.setdefault(name, {})[phase.__name__] = round(time / LAYERS, 2)
    return times
