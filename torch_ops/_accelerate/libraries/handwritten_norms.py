"""The norms that transformers and diffusers write out in elementwise ops and reductions.

Nearly all compute in float32. They differ in where they round, and so in the dtype of the result.
"""

import torch
from torch import Tensor

from torch_ops._accelerate.norms import Norm, NormModule, autocast_dtype
from torch_ops._accelerate.replacement import PlainNorm, class_defining_forward
from torch_ops._accelerate.sample import DEFAULT_WIDTH
from torch_ops._core import checks
from torch_ops._ops.norm import dtypes
from torch_ops._ops.norm.functional import layer_norm, rms_norm


def _cast_parameters(
    x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The layer norm takes both parameters in the input's dtype, or both in its compute dtype."""
    if (weight is None or weight.dtype is x.dtype) and (bias is None or bias.dtype is x.dtype):
        return weight, bias
    dtype = checks.compute_dtype(x.dtype)
    return dtypes.cast(weight, dtype), dtypes.cast(bias, dtype)


def in_groups(x: Tensor, weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Makes each group of `size` features a row of its own, and reshapes the weight to match."""
    return x.unflatten(-1, (-1, size)), weight.reshape(*[1] * (x.ndim - 1), -1, size)


class RMSNorm(Norm):
    """Normalizes the last dimension, and returns the input's dtype.

    The stock result keeps the input's strides, as the kernels' does when they are given `dim`.
    """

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

    def normalize(
        self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor | None:
        weight = self.weight(module)
        if x.is_nested or x.ndim == 0:
            return None
        if weight is None:
            return self.call_kernel(module, x, None, out_dtype or x.dtype)
        if weight.shape != x.shape[-1:]:  # the stock code would broadcast it
            return None
        return self.call_kernel(module, x, weight, out_dtype or self.stock_dtype(x, weight))

    def call_kernel(
        self, module: NormModule, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Normalizes an input whose shape `normalize` has checked, and returns it in `dtype`."""
        return rms_norm(
            x,
            x.shape[-1:],
            weight,
            self.eps(module),
            dim=-1,
            out_dtype=dtype,
            weight_offset=self.weight_offset,
            save_output=self.saves_output(x),
        )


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

    has_bias = False

    def call_kernel(
        self, module: NormModule, x: Tensor, weight: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return layer_norm(
            x,
            x.shape[-1:],
            *_cast_parameters(x, weight, module.bias if self.has_bias else None),
            self.eps(module),
            dim=-1,
            out_dtype=dtype,
            save_output=self.saves_output(x),
        )


class Float32LayerNorm(Norm):
    """Calls torch's layer norm in float32, and casts the result back to the input's dtype."""

    def normalize(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return layer_norm(
            x,
            module.normalized_shape,
            *_cast_parameters(x, module.weight, module.bias),
            module.eps,
            out_dtype=out_dtype or x.dtype,
            save_output=self.saves_output(x),
        )
