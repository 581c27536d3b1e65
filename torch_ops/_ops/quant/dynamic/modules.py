"""The module for dynamic fake quantization."""

import torch
from torch import Tensor

from torch_ops._ops.quant.dynamic.checks import check_dim_type
from torch_ops._ops.quant.dynamic.functional import dynamic_fake_quantize
from torch_ops._ops.quant.dynamic.scheme import Scheme, spec_of
from torch_ops._ops.quant.dynamic.spec import OP


class DynamicFakeQuantize(torch.nn.Module):
    """Applies `torch_ops.dynamic_fake_quantize` to its input.

        output = dynamic_fake_quantize(input, scheme, dim=dim)

    The output has the input's shape and dtype. The module has no parameters or buffers. If you set
    its attribute `enabled` to False, it returns its input unchanged.

    Args:
        scheme: An instance of a class in `torch_ops.schemes`.
        dim: The dimension that rows and groups run along.

    Example:
        >>> from torch.nn.utils import parametrize
        >>> int4 = torch_ops.nn.DynamicFakeQuantize(torch_ops.schemes.SymmetricInt(4))
        >>> layer = parametrize.register_parametrization(torch.nn.Linear(256, 8), "weight", int4)
        >>> len(layer.weight[0].unique()) <= 16
        True
    """

    dim = -1  # Pickles of release 0.1 have no `dim` of their own.

    def __init__(self, scheme: Scheme, *, dim: int = -1) -> None:
        super().__init__()
        spec_of(scheme)  # Rejects a bad scheme here, and not only at the first batch.
        check_dim_type(OP, dim)
        self.scheme, self.dim, self.enabled = scheme, dim, True

    def forward(self, input: Tensor) -> Tensor:
        return dynamic_fake_quantize(input, self.scheme, dim=self.dim) if self.enabled else input

    def extra_repr(self) -> str:
        return repr(self.scheme) + ("" if self.dim == -1 else f", dim={self.dim}")
