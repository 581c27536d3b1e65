"""The modules of torchao: those of `QATConfig`, and those of its pt2e flow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _has_any_global_hook

from torch_ops.dynamic.autograd import pair_on_kernels
from torch_ops.dynamic.dispatch import runs_eagerly
from torch_ops.integrations import torch_ao
from torch_ops.integrations.takeover import Takeover, WeakTakeover, qualified
from torch_ops.integrations.torchao_quantizers import Float8, Int4Weight, Intx, Quantizer


def _without_hooks(module: Any) -> Quantizer | None:
    """The takeover of a quantizer whose call nothing else would notice."""
    state = {} if module is None else module.__dict__
    takeover = getattr(state.get("forward"), "__self__", None)
    if not isinstance(takeover, Quantizer):
        return None
    has_hooks = (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )
    return None if has_hooks else takeover


class Linear(WeakTakeover):
    """Runs the layer's two quantizers in one step, since a language model waits for the host."""

    def run(self, module: Any, x: Tensor) -> Tensor:
        weight, children = module._parameters.get("weight"), module._modules
        if (
            runs_eagerly(x, weight)
            and weight is not None
            and x.requires_grad
            and weight.requires_grad
            and torch.is_grad_enabled()
            and not _has_any_global_hook()
            and (of_input := _without_hooks(children.get("activation_fake_quantizer")))
            and (of_weight := _without_hooks(children.get("weight_fake_quantizer")))
            and (for_input := of_input.plan(x))
            and (for_weight := of_weight.plan(weight))
        ):
            x, weight = pair_on_kernels(x, weight, (for_input, for_weight))
            return torch.nn.functional.linear(x, weight, module.bias)
        return self.stock(x)


class Pt2eLearnable(torch_ao.LearnableFakeQuantize):
    def calibrates(self, module: Any) -> bool:
        return not module._initialized or bool(module.observer_enabled)

    def keep_positive(self, module: Any) -> None:
        """Torchao leaves that to `calculate_qparams`."""


_KNOWN: dict[str, type[Takeover]] = {
    "qat.fake_quantizer.IntxFakeQuantizer.forward": Intx,
    "qat.fake_quantizer.Int4WeightFakeQuantizer.forward": Int4Weight,
    "qat.fake_quantizer.Float8FakeQuantizer.forward": Float8,
    "qat.linear.FakeQuantizedLinear.forward": Linear,
    "pt2e.learnable_fake_quantize.LearnableFakeQuantize.forward": Pt2eLearnable,
    **{f"pt2e.{name}": takeover for name, takeover in torch_ao.OBSERVING.items()},
}


def find(kind: type[torch.nn.Module]) -> type[Takeover] | None:
    return _KNOWN.get(qualified(kind.forward).removeprefix("torchao.quantization."))
