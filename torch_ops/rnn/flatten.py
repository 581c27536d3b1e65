"""Whether a torch RNN's weights lie as cuDNN wants them, and how to make them."""

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter, RNNBase
from torch.nn.utils import parametrize

from torch_ops._core import checks
from torch_ops.rnn.layout import num_weights, weight_layout
from torch_ops.rnn.overlap import overlapping_pairs, overlaps_itself
from torch_ops.rnn.packing import find_misfit, unpack
from torch_ops.rnn.spec import RNNSpec

_Module = TypeVar("_Module", bound=Module)


def why_not_flat(module: Module) -> str | None:
    """Why torch has to copy an RNN's weights into one buffer for each cuDNN call, or None.

    For a whole model, it is the reason of the first such RNN, after its name.

    Args:
        module: An `nn.LSTM`, `nn.GRU` or `nn.RNN`, or a model that holds some.
    """
    for prefix, rnn in _rnns_in("why_not_flat", module).items():
        if reason := _why_not_flat(rnn):
            return prefix + reason
    return None


def flatten_(module: _Module) -> _Module:
    """Moves the weights of an RNN, or of each RNN in a model, into one buffer. Returns `module`.

    The Parameter objects stay, with their values and gradients. Call it after the last `.to()`.

    Args:
        module: An `nn.LSTM`, `nn.GRU` or `nn.RNN`, or a model that holds some.
    """
    rnns = _rnns_in("flatten_", module)
    scattered = {prefix: rnn for prefix, rnn in rnns.items() if _why_not_flat(rnn)}
    for prefix, rnn in scattered.items():
        if problem := (
            _find_obstacle(rnn)
            or find_misfit(_buffer_spec(rnn), _weights(rnn))
            or _find_partial_tie(rnn, rnns)
            or _find_alias(rnn, module)
        ):
            raise ValueError(f"torch_ops.rnn.flatten_: {prefix}{problem}")
    for rnn in scattered.values():
        _flatten(rnn)
    for rnn in rnns.values():
        if not vars(rnn).get("_separates_storages"):
            vars(rnn)["_separates_storages"] = True
            rnn.register_state_dict_post_hook(separate_storages)
    return module


def separate_storages(module: RNNBase, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    """Gives each weight in a state_dict a storage of its own, over the same memory.

    Safetensors and Accelerate take tensors with one storage for tied ones, and keep just one.
    Pickles of a flattened module name this function.
    """
    for name in _weights(module):
        weight = state_dict.get(prefix + name)
        if type(weight) is Tensor and (weight.is_cpu or weight.is_cuda):
            storage, start = weight.untyped_storage(), weight.storage_offset() * weight.itemsize
            if weight.is_contiguous() and storage.nbytes() > weight.nbytes:
                own = storage[start : start + weight.nbytes]
                layout = 0, weight.shape, weight.stride()
                state_dict[prefix + name] = weight.new_empty(0).set_(own, *layout)


def _rnns_in(op: str, model: Module) -> dict[str, RNNBase]:
    """By what the names of their weights start with."""
    modules = model.named_modules() if isinstance(model, Module) else ()
    rnns = {name and f"{name}.": rnn for name, rnn in modules if isinstance(rnn, RNNBase)}
    if not rnns:
        expected = "an nn.LSTM, nn.GRU or nn.RNN, or a model that has one"
        checks.reject_type(f"rnn.{op}", "module", expected, model)
    return rnns


def _tie(name: str, twin: str) -> str:
    return f"{name} is tied to {twin}, and one parameter cannot lie in two places"


def _find_partial_tie(module: RNNBase, rnns: dict[str, RNNBase]) -> str | None:
    """Two RNNs can share a buffer only if they share all of it."""
    own = {id(weight): name for name, weight in _weights(module).items()}
    for prefix, other in rnns.items():
        theirs = {id(weight): name for name, weight in _weights(other).items()}
        if theirs != own and (shared := [key for key in own if key in theirs]):
            return _tie(own[shared[0]], prefix + theirs[shared[0]])
    return None


def _find_alias(module: RNNBase, model: Module) -> str | None:
    """Another tensor of the model over a weight's memory, which the weight would leave behind."""
    own = {id(weight): name for name, weight in _weights(module).items()}
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    for pair in overlapping_pairs(tensors):
        for name, twin in (pair, pair[::-1]):
            if id(tensors[name]) in own and tensors[name] is not tensors[twin]:
                return _tie(own[id(tensors[name])], twin)
    return None


def _why_not_flat(module: RNNBase) -> str | None:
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


def _flatten(module: RNNBase) -> None:
    spec, weights = _buffer_spec(module), _weights(module)
    with torch.inference_mode(False), torch.no_grad():
        first = next(iter(weights.values()))
        flat = first.new_zeros(num_weights(spec))
        slots = unpack(spec, flat.share_memory_() if first.is_cpu and first.is_shared() else flat)
        for name, parameter in weights.items():
            parameter.data = slots[name].copy_(parameter)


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
    for name in weight_layout(RNNSpec.from_module(module)):
        if not isinstance(weights.get(name), Parameter):
            return (
                f"{name} is not a parameter but is computed for each call, as weight_norm and "
                "weight dropout do; pass all the weights through torch_ops.rnn.pack instead"
            )
        if overlaps_itself(weights[name]):
            return f"{name} has elements that are tied to each other, as an expanded tensor's are"
    for twin, name in overlapping_pairs(weights):
        return _tie(name, twin)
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
