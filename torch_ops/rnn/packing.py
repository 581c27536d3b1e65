"""Converts between an RNN's named weights and the single buffer that holds them all."""

import math
from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor

from torch_ops._core import checks
from torch_ops.rnn.layout import num_weights, weight_layout
from torch_ops.rnn.spec import RNNSpec, check_spec

_NAMES_SHOWN = 8


def _reject(op: str, message: str) -> NoReturn:
    raise ValueError(f"torch_ops.{op}: {message}")


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(str, names[:_NAMES_SHOWN])) + rest


def misfit(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> str | None:
    """Returns why `tensor` does not fit a slot of this shape and dtype, or None if it fits."""
    if tensor.layout != torch.strided:
        return f"{name} must be a strided tensor, got a {tensor.layout} one"
    if tensor.shape != shape:
        return f"{name} must have shape {list(shape)}, got {list(tensor.shape)}"
    if tensor.dtype != dtype:
        return f"{name} must have dtype {dtype}, got {tensor.dtype}"
    return None


def find_misfit(spec: RNNSpec, tensors: Mapping[str, Tensor]) -> str | None:
    """Returns why the tensors cannot share one buffer, or None if they can.

    Every name in `tensors` must be in the layout of `spec`.
    """
    layout, (first_name, first) = weight_layout(spec), next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if problem := misfit(name, tensor, layout[name].shape, spec.dtype):
            return problem
        if tensor.device != first.device:
            return f"{name} is on {tensor.device}, but {first_name} is on {first.device}"
    return None


def pack(spec: RNNSpec, tensors: Mapping[str, Tensor]) -> Tensor:
    """Copies an RNN's weights into a new buffer, in cuDNN's layout. Gradients flow back to them.

    Args:
        spec: An `RNNSpec`.
        tensors: A dict with the names and the shapes of `weight_layout(spec)`.

    Returns:
        A tensor of shape `(num_weights(spec),)`.

    Example:
        >>> gru = torch.nn.GRU(10, 20)
        >>> spec = torch_ops.rnn.RNNSpec.from_module(gru)
        >>> torch_ops.rnn.pack(spec, dict(gru.named_parameters())).shape
        torch.Size([1920])
    """
    op = "rnn.pack"
    check_spec(op, spec)
    if not isinstance(tensors, Mapping | torch.nn.ParameterDict):
        checks.reject_type(op, "tensors", "a mapping from names to tensors", tensors)
    layout = weight_layout(spec)
    missing = [name for name in layout if name not in tensors]
    extra = [name for name in tensors if name not in layout]
    problems = [f"lacks {_listed(missing)}"] * bool(missing)
    problems += [f"has {_listed(extra)}, which the spec does not"] * bool(extra)
    if problems:
        _reject(op, "tensors " + ", and ".join(problems))
    for name in layout:
        checks.check_tensor(op, name, tensors[name])
    if problem := find_misfit(spec, tensors):
        _reject(op, problem)
    pieces = [tensors[name].reshape(-1) for name in layout]
    # Under CPU autocast, `cat` rejects tensors of the 16-bit dtype that autocast is not set to.
    with torch.autocast("cpu", enabled=False):
        return torch.cat(pieces)


def unpack(spec: RNNSpec, flat: Tensor, copy: bool = False) -> dict[str, Tensor]:
    """Splits a weight buffer into its tensors, and returns them by torch's parameter names.

    Args:
        spec: An `RNNSpec`.
        flat: A tensor of shape `(num_weights(spec),)`.
        copy: Whether the tensors get memory of their own. By default they are views of `flat`.

    Example:
        >>> spec = torch_ops.rnn.RNNSpec("gru", input_size=10, hidden_size=20)
        >>> torch_ops.rnn.unpack(spec, torch.zeros(1920))["weight_ih_l0"].shape
        torch.Size([60, 10])
    """
    op = "rnn.unpack"
    check_spec(op, spec)
    checks.check_tensor(op, "flat", flat)
    if problem := misfit("flat", flat, (num_weights(spec),), spec.dtype):
        _reject(op, problem)
    # Torch's RNN modules change their weights in place when they flatten them. Autograd forbids
    # that for the views that `split` returns, so this uses `narrow`.
    views = {
        name: flat.narrow(0, offset, math.prod(shape)).view(shape)
        for name, (offset, shape) in weight_layout(spec).items()
    }
    return {name: view.clone() for name, view in views.items()} if copy else views
