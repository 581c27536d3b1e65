"""The modules of torchao: those of `QATConfig`, and those of its pt2e flow."""

from typing import Any

import torch

from torch_ops._accelerate.formula import Formula, qualified
from torch_ops._accelerate.libraries import ao_quantization
from torch_ops._accelerate.libraries.torchao_linears import MXLinear, NVFP4Linear
from torch_ops._accelerate.libraries.torchao_quantizers import Float8, Int4Weight, Intx


class Pt2eLearnable(ao_quantization.LearnableFakeQuantize):
    def observer_switch(self, module: Any) -> Any:
        return module.observer_enabled

    def calibrates(self, module: Any) -> bool:
        return not module._initialized or super().calibrates(module)

    def keep_positive(self, module: Any) -> None:
        """Torchao leaves that to `calculate_qparams`."""

    def end_calibration(self, module: Any) -> None:
        module._initialized = True
        module.observer_enabled.zero_()


_KNOWN: dict[str, type[Formula]] = {
    "qat.fake_quantizer.IntxFakeQuantizer.forward": Intx,
    "qat.fake_quantizer.Int4WeightFakeQuantizer.forward": Int4Weight,
    "qat.fake_quantizer.Float8FakeQuantizer.forward": Float8,
    "torchao.prototype.qat.mx.MXFakeQuantizedLinear.forward": MXLinear,
    "torchao.prototype.qat.nvfp4.NVFP4FakeQuantizedLinear.forward": NVFP4Linear,
    "pt2e.learnable_fake_quantize.LearnableFakeQuantize.forward": Pt2eLearnable,
    **{f"pt2e.{name}": formula for name, formula in ao_quantization.OBSERVING.items()},
}


def find(kind: type[torch.nn.Module]) -> type[Formula] | None:
    return _KNOWN.get(qualified(kind.forward).removeprefix("torchao.quantization."))
