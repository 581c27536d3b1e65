"""Brings a model that has trained in float32 back to the dtypes of the original.

A plain cast would move some weights to other codes and some groups to other scales, and so undo a
part of the training. So each weight is first replaced by its rounded values, and keeps its scales.
"""

from typing import Any

import torch
from torch.nn import Parameter

from torch_ops.qat import layers
from torch_ops.qat.fixed import FixedQuantizer
from torch_ops.qat.modules import wrappers


def _settle(layer: layers.PreparedLayer, preparation: layers.Preparation, name: str) -> None:
    parameter, quantizer = getattr(layer, name), preparation.weights[name]
    weight = parameter.mT if layer.stores_transposed(layer) else parameter
    amax = quantizer.amax_of(weight)
    if (parts := quantizer.encode(weight, amax)) is None:
        return  # The export stores such a weight unpacked.
    del parts["codes"]
    if "global_scale" in parts:
        parts["global_scale"] = parts["global_scale"].expand(*weight.shape[:-1], 1).contiguous()
    weight.copy_(quantizer.round(weight, amax))
    preparation.weights[name] = FixedQuantizer(quantizer.scheme, None, given=parts)


def cast(dtypes: dict[Parameter, torch.dtype]) -> None:
    for parameter, dtype in dtypes.items():
        parameter.data = parameter.data.to(dtype)


@torch.no_grad()
def narrowed(model: Any, dtypes: dict[Parameter, torch.dtype]) -> Any:
    """Returns the model with these dtypes and with the codes that it has trained."""
    if all(parameter.dtype == dtype for parameter, dtype in dtypes.items()):
        return model
    if wrappers.is_from_peft(model):
        model = model.merge_and_unload()
    for layer, preparation in layers.prepared_in(model):
        for name in preparation.weights:
            _settle(layer, preparation, name)
    cast(dtypes)
    return model
