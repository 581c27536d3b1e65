"""The norms that transformers and diffusers write out in elementwise ops and reductions.

Nearly all compute in float32. They differ in where they round, and so in the dtype of the result.
"""

import torch
from torch import Tensor

from torch_ops._accelerate.norms import Formula, Norm, NormModule, autocast_dtype, cast_parameters
from torch_ops._accelerate.replacement import PlainNorm, class_defining_forward
from torch_ops._accelerate.sample import DEFAULT_WIDTH


def in_groups(x: Tensor, weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Makes each group of `size` features a row of its own, and reshapes the weight to match."""
    return x.unflatten(-1, (-1, size)), weight.reshape(*[1] * (x.ndim - 1), -1, size)


class RMSNorm(Norm):
    """Normalizes the last dimension, and returns the input's dtype.

    The stock result keeps the input's strides, as the kernels' does when they are given `dim`.
    """

    has_bias = False
    _eps_name: str | None = None

    def eps_name(self, module: NormModule) -> str:
        """Returns the name of the attribute for eps, which varies between models and versions."""
        if self._eps_name is None:
            helper = getattr(class_defining_forward(type(module)), "_norm", self.stock)
            names = self.stock.__code__.co_names + helper.__code__.co_names
            self._eps_name = "eps" if "eps" in names else "variance_epsilon"
        return self._eps_name

    def eps(self, module: NormModule) -> float:
        eps: float = getattr(module, self.eps_name(module))
        return eps

    def as_plain_norm(self, module: NormModule) -> PlainNorm | None:
        """These four differ only for a weight in another dtype, which the eager layer declines."""
        if type(self) not in (RMSNorm, Gemma, Llama, T5):
            return None
        return PlainNorm(False, None, self.eps_name(module), self.weight_offset, True)

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        """Returns the dtype of the stock result."""
        return x.dtype

    def sample_shape(self, module: NormModule) -> tuple[int, ...]:
        weight = self.weight(module)
        return (2, DEFAULT_WIDTH) if weight is None else (2, *weight.shape)

    def describe(
        self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None
    ) -> Formula | None:
        weight = self.weight(module)
        if x.is_nested or x.ndim == 0:
            return None
        shape, bias = x.shape[-1:], module.bias if self.has_bias else None
        if weight is not None and weight.shape != shape:  # the stock code would broadcast it
            return None
        dtype = out_dtype or (x.dtype if weight is None else self.stock_dtype(x, weight))
        if self.centered:
            weight, bias = cast_parameters(x.dtype, weight, bias)
        eps = self.eps(module)
        return Formula(self.centered, shape, weight, bias, eps, dtype, self.weight_offset, -1)


class Weightless(RMSNorm):
    def weight(self, module: NormModule) -> None:
        return None


class Gemma(RMSNorm):
    """Multiplies by `1 + weight`."""

    weight_offset = 1.0


class Llama(RMSNorm):
    """Rounds to the input's dtype before it multiplies by the weight, which may widen it again."""

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, weight.dtype)


class T5(Llama):
    """Returns the weight's dtype if that has 16 bits."""

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return weight.dtype if weight.dtype.itemsize == 2 else super().stock_dtype(x, weight)


class WithoutCasts(RMSNorm):
    """Casts nothing itself, so it computes in float32 only where CUDA autocast widens its ops."""

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        is_widened = x.is_cuda and autocast_dtype(x) is not None
        return torch.promote_types(torch.float32 if is_widened else x.dtype, weight.dtype)


class Centered(RMSNorm):
    """Subtracts the mean first, which makes it a layer norm."""

    centered = True


class Float32LayerNorm(Norm):
    """Calls torch's layer norm in float32, and casts the result back to the input's dtype."""

    centered = True

    def describe(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Formula:
        parameters = cast_parameters(x.dtype, module.weight, module.bias)
        return Formula(True, module.normalized_shape, *parameters, module.eps, out_dtype or x.dtype)
