"""The gated RMS norms of transformers' hybrid models."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate import verify as trial
from torch_ops._accelerate.formula import Objection
from torch_ops._accelerate.libraries.handwritten_norms import RMSNorm, in_groups
from torch_ops._ops.norm.gated.functional import gated_rms_norm

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


class Gated(RMSNorm):
    """Qwen3-Next's and GLM's: the gate comes last."""

    inputs = 2

    def setting(self, module: Any, name: str, default: Any) -> Any:
        """Only one that the stock code reads counts, and that varies between versions."""
        return getattr(module, name) if name in self.stock.__code__.co_names else default

    def gate_first(self, module: Any) -> bool:
        return False

    def group_size(self, module: Any, width: int) -> Any:
        return self.setting(module, "group_size", width)

    def objection(self, module: Any) -> Objection | None:
        if self.setting(module, "activation", "silu") not in _ACTIVATIONS:
            return Objection("there is no kernel for its activation")
        return super().objection(module)

    def sample_others(self, x: Tensor) -> tuple[Tensor, ...]:
        return (trial.noise([2.0] * len(x), x.shape[1:], x.dtype, seed=3).flip(-1),)

    def normalize(
        self, module: Any, x: Tensor, out_dtype: torch.dtype | None, gate: Any = None
    ) -> Tensor | None:
        weight, activation = (
            module.weight,
            _ACTIVATIONS.get(self.setting(module, "activation", "silu")),
        )
        if not isinstance(gate, Tensor) or x.is_nested or activation is None:
            return None
        dtypes = {x.dtype, gate.dtype}
        goes_with_x = len(dtypes) == 1 or dtypes in (
            {torch.float32, torch.bfloat16},
            {torch.float32, torch.float16},
        )
        if not goes_with_x or gate.shape != x.shape or x.ndim == 0 or weight.shape != x.shape[-1:]:
            return None
        dtype, size = out_dtype or self.stock_dtype(x, weight), self.group_size(module, x.shape[-1])
        if is_grouped := size != x.shape[-1]:
            x, weight = in_groups(x, weight, size)
            gate = gate.unflatten(-1, (-1, size))
        output = gated_rms_norm(
            x,
            gate,
            x.shape[-1:],
            weight,
            self.eps(module),
            activation=activation,
            gate_first=self.gate_first(module),
            out_dtype=dtype,
        )
        return output.flatten(-2) if is_grouped else output


class Mamba(Gated):
    """The gate comes first, and the result is rounded before the weight."""

    def gate_first(self, module: Any) -> bool:
        return True

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, weight.dtype)


class FalconH1(Gated):
    def gate_first(self, module: Any) -> bool:
        return not module.norm_before_gate

    def group_size(self, module: Any, width: int) -> Any:
        return width // module.n_groups
