"""The dynamic fake quantizer. Pickles name it by this path, so it must stay importable here."""

import torch
from torch import Tensor

from torch_ops.dynamic.functional import dynamic_fake_quantize
from torch_ops.schemes import Scheme, _spec_of


class DynamicFakeQuantize(torch.nn.Module):
    """Calls `dynamic_fake_quantize`, or with `enabled` off returns its input. It has no state.

    Args:
        scheme: One of `torch_ops.schemes`.
    """

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        _spec_of(scheme)  # refuses anything else now, and not in the first batch
        self.scheme, self.enabled = scheme, True

    def forward(self, input: Tensor) -> Tensor:
        return dynamic_fake_quantize(input, self.scheme) if self.enabled else input

    def extra_repr(self) -> str:
        return repr(self.scheme)
