"""The gated RMS norms of transformers' hybrid models, whose `forward` also takes a gate."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_ops._accelerate import compare
from torch_ops._accelerate.libraries.handwritten_norms import Llama, RMSNorm, in_groups
from torch_ops._accelerate.norms import NormModule
from torch_ops._accelerate.replacement import SkipReason
from torch_ops._ops.norm.gated.functional import gated_rms_norm

Value = TypeVar("Value")

# Maps transformers' names of activations to ours.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}
_MIXED_DTYPES = ({torch.float32, torch.bfloat16}, {torch.float32, torch.float16})


class Gated(RMSNorm):
    """Multiplies by the activated gate after it normalizes, as in Qwen3-Next and GLM."""

    max_inputs = 2

    def attribute(self, module: NormModule, name: str, default: Value) -> Value:
        """Reads an attribute only if the stock code does, which varies between versions."""
        return getattr(module, name) if name in self.stock.__code__.co_names else default

    def gate_first(self, module: NormModule) -> bool:
        return False

    def group_size(self, module: NormModule, width: int) -> int:
        return self.attribute(module, "group_size", width)

    def skip_reason(self, module: NormModule) -> SkipReason | None:
        if self.attribute(module, "activation", "silu") not in _ACTIVATIONS:
            return SkipReason("there is no kernel for its activation")
        return super().skip_reason(module)

    def sample_other_inputs(self, x: Tensor) -> dict[str, Tensor]:
        return {"gate": compare.random_rows([2.0] * len(x), x.shape[1:], x.dtype, seed=3).flip(-1)}

    def normalize(
        self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None, gate: object = None
    ) -> Tensor | None:
        weight = module.weight
        activation = _ACTIVATIONS.get(self.attribute(module, "activation", "silu"))
        if not isinstance(gate, Tensor) or x.is_nested or activation is None or weight is None:
            return None
        if gate.dtype is not x.dtype and {x.dtype, gate.dtype} not in _MIXED_DTYPES:
            return None
        if gate.shape != x.shape or x.ndim == 0 or weight.shape != x.shape[-1:]:
            return None
        dtype, size = out_dtype or self.stock_dtype(x, weight), self.group_size(module, x.shape[-1])
        is_grouped = size != x.shape[-1]
        if is_grouped:
            x, weight = in_groups(x, weight, size)
        output = gated_rms_norm(
            x,
            gate.unflatten(-1, (-1, size)) if is_grouped else gate,
            x.shape[-1:],
            weight,
            self.eps(module),
            activation=activation,
            gate_first=self.gate_first(module),
            out_dtype=dtype,
        )
        return output.flatten(-2) if is_grouped else output


class Mamba(Gated, Llama):
    """Applies the gate before it normalizes, and rounds as Llama's norm does."""

    def gate_first(self, module: NormModule) -> bool:
        return True


class FalconH1(Gated):
    """Has attributes that say whether the gate comes first, and how many groups there are."""

    def gate_first(self, module: Any) -> bool:
        return not module.norm_before_gate

    def group_size(self, module: Any, width: int) -> int:
        groups: int = module.n_groups
        return width // groups
