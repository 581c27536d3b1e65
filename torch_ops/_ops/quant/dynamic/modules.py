"""The dynamic fake quantizer. Pickles name it by this path, so it must stay importable here."""

import torch
from torch import Tensor

from torch_ops._ops.quant.dynamic.checks import check_dim_type
from torch_ops._ops.quant.dynamic.functional import dynamic_fake_quantize
from torch_ops._ops.quant.dynamic.scheme import Scheme, spec_of
from torch_ops._ops.quant.dynamic.spec import OP


class DynamicFakeQuantize(torch.nn.Module):
    """Calls `dynamic_fake_quantize`, or with `enabled` off returns its input. It has no state.

    Args:
        scheme: One of `torch_ops.schemes`.
        dim: The dimension that rows and groups run along.
    """

    dim = -1  # for the first release's pickles

    def __init__(self, scheme: Scheme, *, dim: int = -1) -> None:
        super().__init__()
        spec_of(scheme)  # refuses anything else now, and not in the first batch
        check_dim_type(OP, dim)
        self.scheme, self.dim, self.enabled = scheme, dim, True

    def forward(self, input: Tensor) -> Tensor:
        return dynamic_fake_quantize(input, self.scheme, dim=self.dim) if self.enabled else input

    def extra_repr(self) -> str:
        return repr(self.scheme) + ("" if self.dim == -1 else f", dim={self.dim}")
