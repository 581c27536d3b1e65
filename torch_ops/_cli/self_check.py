"""Runs each op once on a device, and compares it with torch on the CPU or with known values."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ops

_WIDTH = 40
_SHAPE, _RANGE = (_WIDTH,), (-8, 7)


class _Pair(NamedTuple):
    """Two ways to compute one op. Each takes an input and a positive weight or scale vector."""

    ours: Callable[..., Tensor]
    stock: Callable[..., Tensor]


def _with_add(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, weight: norm(x + x, _SHAPE, weight)


def _gated_add_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch_ops.add_layer_norm(x, x.cos(), _SHAPE, weight, gate=weight)[0]


def _tables(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.detach().cos(), x.detach().sin()


def _stock_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _per_channel(library: ModuleType) -> Callable[..., Tensor]:
    return lambda x, scale: library.fake_quantize_per_channel_affine(
        x, scale.detach(), torch.zeros_like(scale, dtype=torch.int32), 1, *_RANGE
    )


def _per_tensor(library: ModuleType) -> Callable[..., Tensor]:
    return lambda x, _: library.fake_quantize_per_tensor_affine(x, 0.25, 1, *_RANGE)


def _stock_learned(x: Tensor, scale: Tensor) -> Tensor:
    """Computes LSQ in torch's ops: the gradient passes through rounding, but not clipping."""
    steps = x * scale.reciprocal()
    code = steps.detach().round()
    clipped = code.clamp(*_RANGE)
    return torch.where(code == clipped, code + (steps - steps.detach()), clipped) * scale


_PAIRS = {
    "layer_norm": _Pair(
        lambda x, weight: torch_ops.layer_norm(x, _SHAPE, weight),
        lambda x, weight: F.layer_norm(x, _SHAPE, weight),
    ),
    "rms_norm": _Pair(
        lambda x, weight: torch_ops.rms_norm(x, _SHAPE, weight),
        lambda x, weight: F.rms_norm(x, _SHAPE, weight),
    ),
    "add_layer_norm": _Pair(
        lambda x, weight: torch_ops.add_layer_norm(x, x, _SHAPE, weight)[0],
        _with_add(F.layer_norm),
    ),
    "add_rms_norm": _Pair(
        lambda x, weight: torch_ops.add_rms_norm(x, x, _SHAPE, weight)[0],
        _with_add(F.rms_norm),
    ),
    "add_layer_norm(gate)": _Pair(
        _gated_add_norm,
        lambda x, weight: F.layer_norm(x.cos() + x * weight, _SHAPE, weight),
    ),
    "gated_rms_norm": _Pair(
        lambda x, weight: torch_ops.gated_rms_norm(x, x.cos(), _SHAPE, weight),
        lambda x, weight: F.rms_norm(x, _SHAPE, weight) * F.silu(x.cos()),
    ),
    "group_norm": _Pair(
        lambda x, weight: torch_ops.group_norm(x, 4, weight, activation="silu"),
        lambda x, weight: F.silu(F.group_norm(x, 4, weight, weight.new_zeros(_WIDTH))),
    ),
    "rms_norm_rope": _Pair(
        lambda x, weight: torch_ops.rms_norm_rope(x, *_tables(x), _SHAPE, weight),
        lambda x, weight: _stock_rope(F.rms_norm(x, _SHAPE, weight), *_tables(x)),
    ),
    "rope": _Pair(
        lambda x, _: torch_ops.rope(x, *_tables(x)), lambda x, _: _stock_rope(x, *_tables(x))
    ),
    "act_and_mul": _Pair(
        lambda x, weight: torch_ops.act_and_mul(x, x * weight),
        lambda x, weight: F.silu(x) * (x * weight),
    ),
    "fake_quantize": _Pair(
        lambda x, scale: torch_ops.fake_quantize(x, scale, 0, *_RANGE),
        _stock_learned,
    ),
    "fake_quantize_per_tensor_affine": _Pair(_per_tensor(torch_ops), _per_tensor(torch)),
    "fake_quantize_per_channel_affine": _Pair(_per_channel(torch_ops), _per_channel(torch)),
}


def _step(function: Callable[..., Tensor], device: str) -> list[Tensor | None]:
    """Runs a forward and a backward pass, and returns the output and the gradients on the CPU."""
    x = torch.arange(7 * _WIDTH).view(7, _WIDTH).sin() * 3
    leaves = [t.to(device).requires_grad_() for t in (x.clone(), torch.linspace(0.1, 0.5, _WIDTH))]
    output = function(*leaves)
    output.backward(x.cos().to(device))
    return [t if t is None else t.cpu() for t in (output, *(leaf.grad for leaf in leaves))]


def _compare(name: str, device: str) -> None:
    ours, stock = _PAIRS[name]
    torch.testing.assert_close(_step(ours, device), _step(stock, "cpu"), rtol=1e-4, atol=1e-4)


def _check_observer(device: str) -> None:
    module = torch_ops.nn.FakeQuantize(quant_min=0, quant_max=8).to(device)
    output = module(torch.tensor([-1, 0.3, 3], device=device))
    torch.testing.assert_close(output.tolist(), [-1.0, 0.5, 3.0])


def _check_dynamic_scheme(device: str) -> None:
    x = torch.tensor([-1, 0.3, 2.6, 6], device=device, requires_grad=True)
    output = torch_ops.dynamic_fake_quantize(x, torch_ops.schemes.AsymmetricInt(3))
    output.sum().backward()
    torch.testing.assert_close(output.detach().cpu(), torch.tensor([-1.0, 0, 3, 6]))
    torch.testing.assert_close(x.grad, torch.ones_like(x))


def _check_codes(device: str) -> None:
    stored = torch_ops.quantize(torch.tensor([0.5, -6] * 16, device=device), torch_ops.schemes.MX())
    torch.testing.assert_close(stored.codes.tolist(), [0xF1] * 16)


def _check_descriptor(device: str) -> None:
    with torch_ops.cudnn.create_tensor_descriptor(torch.empty(2, 3, 4, 5, device=device)) as made:
        torch.testing.assert_close(made.strides, (60, 20, 5, 1))


def _check_weight_count(device: str) -> None:
    spec = torch_ops.rnn.RNNSpec("lstm", 5, 7, num_layers=2)
    with torch.cuda.device(device):
        count = torch_ops.cudnn.get_num_weights(spec)
    torch.testing.assert_close(count, torch_ops.rnn.num_weights(spec))


def run(device: str, has_cudnn: bool) -> dict[str, str]:
    """Returns "ok" or an error message for each op, by the op's name."""
    checks: dict[str, Callable[[str], None]] = {
        name: functools.partial(_compare, name) for name in _PAIRS
    }
    checks["dynamic_fake_quantize"] = _check_dynamic_scheme
    checks["quantize"] = _check_codes
    if hasattr(torch.ao, "quantization"):
        checks["nn.FakeQuantize"] = _check_observer
    if has_cudnn:
        checks["cudnn.create_tensor_descriptor"] = _check_descriptor
    if has_cudnn and device != "cpu":
        checks["cudnn.get_num_weights"] = _check_weight_count
    results = {}
    for name, check in checks.items():
        try:
            check(device)
            results[name] = "ok"
        except Exception as error:  # a broken install may raise anything, and it must be reported
            results[name] = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return results
