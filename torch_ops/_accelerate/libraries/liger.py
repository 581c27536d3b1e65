"""Liger's RMS norm, which a model has if Liger patched transformers before the model was built."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate.libraries.handwritten_norms import RMSNorm
from torch_ops._accelerate.norms import Formula
from torch_ops._accelerate.replacement import Replacement, SkipReason, qualified_name
from torch_ops._accelerate.sample import Sample
from torch_ops._core import compat


class LigerRMSNorm(RMSNorm):
    """Adds its `offset` to the weight, and returns the input's dtype."""

    def describe(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Formula | None:
        formula = super().describe(module, x, out_dtype)
        return formula and formula._replace(weight_offset=module.offset)

    def skip_reason(self, module: Any) -> SkipReason | None:
        if not torch.cuda.is_available():
            return SkipReason("Liger's own code needs a GPU, so it cannot be verified")
        return super().skip_reason(module)

    def compare(self, sample: Sample) -> SkipReason | None:
        """Verification works on the CPU, so this takes each call of Liger's to the GPU and back."""
        stock = self.stock

        def on_gpu(module: Any, x: Tensor) -> Tensor:
            moved = compat.shallow_copy(module, type(module), compat.tables_of(module))
            weight = module.weight
            vars(moved)["weight"] = None if weight is None else weight.to(sample.gpu)
            with torch.cuda.device(sample.gpu):
                return stock(moved, x.to(sample.gpu)).cpu()

        self.stock = on_gpu
        return super().compare(sample)

    def eps_name(self, module: Any) -> str:
        return "variance_epsilon"


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    name = "liger_kernel.transformers.rms_norm.LigerRMSNorm.forward"
    return LigerRMSNorm if qualified_name(cls.forward) == name else None
