"""Checks whether a torch RNN's weights are laid out as cuDNN needs them, and moves them there."""

import dataclasses
from typing import TypeVar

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
    """Returns why torch must copy an RNN's weights for each cuDNN call, or None if it need not.

    For a whole model, the result is the reason of the first such RNN, prefixed with its name.

    Args:
        module: An `nn.LSTM`, `nn.GRU` or `nn.RNN`, or a model that contains some.

    Example:
        >>> torch_ops.rnn.why_not_flat(torch.nn.LSTM(8, 16))  # doctest: +ELLIPSIS
        'weight_hh_l0 is not in the same buffer as weight_ih_l0 ...'
    """
    for prefix, rnn in _rnns_in("why_not_flat", module).items():
        if reason := _why_not_flat(rnn):
            return prefix + reason
    return None


def flatten_(module: _Module) -> _Module:
    """Moves the weights of an RNN, or of each RNN in a model, into one buffer. Returns `module`.

    The Parameter objects stay the same and keep their values and gradients, so an optimizer keeps
    working. Call this after the last `.to()`. If a weight is tied or is computed for each call, a
    ValueError is raised and nothing is changed.

    Args:
        module: An `nn.LSTM`, `nn.GRU` or `nn.RNN`, or a model that contains some.

    Example:
        >>> lstm = torch_ops.rnn.flatten_(torch.nn.LSTM(8, 16, dtype=torch.bfloat16))
        >>> print(torch_ops.rnn.why_not_flat(lstm))
        None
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


def separate_storages(
    module: RNNBase, state_dict: dict[str, object], prefix: str, _: object
) -> None:
    """Gives each weight in a state_dict a storage of its own, over the same memory.

    Safetensors and Accelerate treat tensors that share a storage as tied, and save only one of
    them. This is a state_dict hook, so pickles of a flattened module refer to it by its path.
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
    """Returns the RNNs in `model`, each under the prefix of its parameters' names."""
    modules = model.named_modules() if isinstance(model, Module) else ()
    rnns = {name and f"{name}.": rnn for name, rnn in modules if isinstance(rnn, RNNBase)}
    if not rnns:
        expected = "an nn.LSTM, nn.GRU or nn.RNN, or a model that has one"
        checks.reject_type(f"rnn.{op}", "module", expected, model)
    return rnns


def _tie(name: str, twin: str) -> str:
    return f"{name} is tied to {twin}, and one parameter cannot lie in two places"


def _find_partial_tie(module: RNNBase, rnns: dict[str, RNNBase]) -> str | None:
    """Reports a weight that `module` shares with another RNN, unless the two share all weights."""
    own = {id(weight): name for name, weight in _weights(module).items()}
    for prefix, other in rnns.items():
        theirs = {id(weight): name for name, weight in _weights(other).items()}
        if theirs != own and (shared := [key for key in own if key in theirs]):
            return _tie(own[shared[0]], prefix + theirs[shared[0]])
    return None


def _find_alias(module: RNNBase, model: Module) -> str | None:
    """Reports another tensor of the model that shares memory with one of the RNN's weights.

    Moving the weight would leave that tensor behind.
    """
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
    """Returns the spec of the buffer that torch passes to cuDNN.

    That buffer always has room for both biases, and holds zeros there if the module has none.
    """
    return dataclasses.replace(RNNSpec.from_module(module), bias_mode="double")


def _weights(module: RNNBase) -> dict[str, Tensor]:
    """Returns the weights that are stored. Parametrized ones are skipped, as reading runs code."""
    return {
        name: weight
        for name in weight_layout(RNNSpec.from_module(module))
        if not parametrize.is_parametrized(module, name)
        and isinstance(weight := getattr(module, name, None), Tensor)
    }


def _find_obstacle(module: RNNBase) -> str | None:
    """Reports a problem that moving the weights cannot fix, or returns None."""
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
    """Reports the first weight that is not in its slot of the buffer, or returns None.

    Torch uses the first weight's whole storage as the buffer, if every weight lies where cuDNN
    expects it in that storage.
    """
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
