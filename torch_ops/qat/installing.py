"""Gives one layer its rounding, and takes it away again."""

from typing import Any

import torch
from torch import nn

from torch_ops.qat import mixins, placement
from torch_ops.qat.experts import PreparedExperts
from torch_ops.qat.linear import PreparedLinear
from torch_ops.qat.rounding import Rounding


def _keep_calling(*_: object) -> None:
    """A hook on one of its layers keeps a TransformerEncoderLayer off its fused path."""


def install(module: Any, rounding: Rounding, parent: nn.Module | None) -> None:
    mixins.add(module, PreparedLinear if isinstance(module, nn.Linear) else PreparedExperts)
    module._rounding = rounding
    if rounding.recipe._input_headroom() is not None:
        device = placement.device_of(module, getattr(module, module.weight_names()[0]))
        for name in module.amax_names():
            module.set_running_maximum(name, torch.zeros((), dtype=torch.float32, device=device))
    if isinstance(parent, nn.TransformerEncoderLayer):
        rounding.hook = module.register_forward_pre_hook(_keep_calling)


def uninstall(module: Any) -> None:
    module.drop_running_maxima()
    if hook := vars(module).pop("_rounding").hook:
        hook.remove()
    mixins.remove(module)
