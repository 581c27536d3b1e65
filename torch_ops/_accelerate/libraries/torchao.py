"""The modules of torchao: those that `QATConfig` installs, and those of its pt2e flow."""

from typing import Any

import torch

from torch_ops._accelerate.libraries import ao_quantization
from torch_ops._accelerate.libraries.torchao_linears import MXLinear, NVFP4Linear
from torch_ops._accelerate.libraries.torchao_quantizers import Float8, Int4Weight, Intx
from torch_ops._accelerate.replacement import Replacement, qualified_name


class Pt2eLearnable(ao_quantization.LearnableFakeQuantize):
    """Differs from torch.ao's in its switches, and always calibrates on its first batch."""

    def is_calibrating(self, module: Any) -> bool:
        return not module._initialized or bool(module.observer_enabled)

    def end_calibration(self, module: Any) -> None:
        module._initialized = True
        module.observer_enabled.zero_()

    def keep_scale_positive(self, module: object) -> None:
        """Does nothing, because torchao clamps the scale only in `calculate_qparams`."""


_BY_NAME: dict[str, type[Replacement]] = {
    "qat.fake_quantizer.IntxFakeQuantizer.forward": Intx,
    "qat.fake_quantizer.Int4WeightFakeQuantizer.forward": Int4Weight,
    "qat.fake_quantizer.Float8FakeQuantizer.forward": Float8,
    "torchao.prototype.qat.mx.MXFakeQuantizedLinear.forward": MXLinear,
    "torchao.prototype.qat.nvfp4.NVFP4FakeQuantizedLinear.forward": NVFP4Linear,
    "pt2e.learnable_fake_quantize.LearnableFakeQuantize.forward": Pt2eLearnable,
    **{f"pt2e.{name}": replacement for name, replacement in ao_quantization.OBSERVING.items()},
}


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    return _BY_NAME.get(qualified_name(cls.forward).removeprefix("torchao.quantization."))
