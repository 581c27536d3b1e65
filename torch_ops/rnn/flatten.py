"""Whether a torch RNN's weights lie as cuDNN wants them, and how to make them."""

import dataclasses
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter, RNNBase
from torch.nn.utils import parametrize

from torch_ops.rnn.layout import num_weights, weight_layout
from torch_ops.rnn.packing import find_misfit, unpack
from torch_ops.rnn.spec import RNNSpec, check_module

_Module = TypeVar("_Module", bound=RNNBase)


def why_not_flat(module: RNNBase) -> str | None:
    """Why torch has to copy the module's weights into one buffer for each cuDNN call, or None."""
    check_module("why_not_flat", module)
    weights = _weights(module)
    if len(weights) < len(weight_layout(RNNSpec.from_module(module))):
        return _find_obstacle(module)
    if problem := find_misfit(RNNSpec.from_module(module), weights):
        return problem
    if not (problem := _find_displacement(_buffer_spec(module), weights)):
        return None
    if obstacle := _find_obstacle(module):
        return obstacle
    first = next(iter(weights.values()))
    if first.dtype is torch.bfloat16 or not first.is_cuda:
        kind = "bfloat16" if first.is_cuda else first.device.type
        problem += f" (torch does not flatten {kind} weights)"
    return f"{problem}; torch_ops.rnn.flatten_ mends that"


def flatten_(module: _Module) -> _Module:
    """Moves the module's weights into one buffer, and returns the module.

    The Parameter objects stay, with their values and gradients. Call it after the last `.to()`.
    """
    check_module("flatten_", module)
    if why_not_flat(module) is None:
        return module
    spec, weights = _buffer_spec(module), _weights(module)
    if problem := _find_obstacle(module) or find_misfit(spec, weights):
        raise ValueError(f"torch_ops.rnn.flatten_: {problem}")
    with torch.inference_mode(False), torch.no_grad():
        first = next(iter(weights.values()))
        flat = first.new_zeros(num_weights(spec))
        slots = unpack(spec, flat.share_memory_() if first.is_cpu and first.is_shared() else flat)
        for name, parameter in weights.items():
            parameter.data = slots[name].copy_(parameter)
    return module


def _buffer_spec(module: RNNBase) -> RNNSpec:
    """Torch always asks cuDNN for both biases, and leaves zeros where a module has none."""
    return dataclasses.replace(RNNSpec.from_module(module), bias_mode="double")


def _weights(module: RNNBase) -> dict[str, Tensor]:
    """Those that exist now. Reading a parametrized one would run its code."""
    return {
        name: weight
        for name in weight_layout(RNNSpec.from_module(module))
        if not parametrize.is_parametrized(module, name)
        and isinstance(weight := getattr(module, name, None), Tensor)
    }


def _find_obstacle(module: RNNBase) -> str | None:
    """What no moving of memory can mend."""
    weights = _weights(module)
    names: dict[int, str] = {}
    for name in weight_layout(RNNSpec.from_module(module)):
        if not isinstance(weights.get(name), Parameter):
            return (
                f"{name} is not a parameter but is computed for each call, as weight_norm and "
                "weight dropout do; pass all the weights through torch_ops.rnn.pack instead"
            )
        if (twin := names.setdefault(id(weights[name]), name)) != name:
            return f"{name} is tied to {twin}, and one parameter cannot lie in two places"
    return None


def _find_displacement(spec: RNNSpec, weights: dict[str, Tensor]) -> str | None:
    """Torch takes the whole storage of the first weight as the buffer, if the rest agree."""
    layout, (first_name, first) = weight_layout(spec), next(iter(weights.items()))
    storage = first.untyped_storage()
    for name, weight in weights.items():
        if weight.untyped_storage() is not storage:
            return f"{name} is not in the same buffer as {first_name}"
        if not weight.is_contiguous():
            return f"{name} is not contiguous"
        if (offset := weight.storage_offset()) != layout[name].offset:
            return f"{name} starts at element {offset} of the buffer, not at {layout[name].offset}"
    if (size := storage.nbytes() // spec.dtype.itemsize) < num_weights(spec):
        return (
            f"the buffer has {size} elements, and torch wants {num_weights(spec)} with both biases"
        )
    return None
