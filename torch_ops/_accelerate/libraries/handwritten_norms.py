"""The norms that transformers and diffusers write out in primitives.

They compute in float32, and differ in where they round and so in the dtype of their result.
"""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate.formula import PlainNorm, defining_forward
from torch_ops._accelerate.norms import Norm, autocast_dtype
from torch_ops._accelerate.sample import ANY_WIDTH
from torch_ops._core import checks
from torch_ops._ops.norm import dtypes
from torch_ops._ops.norm.functional import layer_norm, rms_norm


def _for_layer_norm(x: Tensor, weight: Any, bias: Any) -> tuple[Tensor | None, Tensor | None]:
    """The kernels take both in the input's dtype, or in the one that they compute in."""
    if (weight is None or weight.dtype is x.dtype) and (bias is None or bias.dtype is x.dtype):
        return weight, bias
    dtype = checks.compute_dtype(x.dtype)
    return dtypes.cast(weight, dtype), dtypes.cast(bias, dtype)


def in_groups(x: Tensor, weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """With each group a row, and a weight that broadcasts."""
    return x.unflatten(-1, (-1, size)), weight.reshape(*[1] * (x.ndim - 1), -1, size)


class RMSNorm(Norm):
    """Over the last dimension. Made of elementwise ops, so the result keeps the input's strides."""

    _eps_name: str | None = None

    def eps_name(self, module: Any) -> str:
        """It varies between models, and between versions of one."""
        if self._eps_name is None:
            helper = getattr(defining_forward(type(module)), "_norm", self.stock)
            names = self.stock.__code__.co_names + helper.__code__.co_names
            self._eps_name = "eps" if "eps" in names else "variance_epsilon"
        return self._eps_name

    def eps(self, module: Any) -> Any:
        return getattr(module, self.eps_name(module))

    def as_plain(self, module: Any) -> PlainNorm | None:
        """These four differ only where the weight's dtype is not the input's."""
        plain = PlainNorm(False, None, self.eps_name(module), self.weight_offset, True)
        return plain if type(self) in (RMSNorm, Gemma, Llama, T5) else None

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return x.dtype

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        weight = self.weight(module)
        return (2, ANY_WIDTH) if weight is None else (2, *weight.shape)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        weight = self.weight(module)
        if x.is_nested or x.ndim == 0:
            return None
        if weight is None:
            return self.apply(module, x, None, out_dtype or x.dtype)
        if weight.shape != x.shape[-1:]:  # it would be broadcast
            return None
        return self.apply(module, x, weight, out_dtype or self.stock_dtype(x, weight))

    def apply(self, module: Any, x: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        eps, offset = self.eps(module), self.weight_offset
        return rms_norm(
            x,
            x.shape[-1:],
            weight,
            eps,
            dim=-1,
            out_dtype=dtype,
            weight_offset=offset,
            save_output=self.saves_output(x),
        )


class Weightless(RMSNorm):
    def weight(self, module: Any) -> None:
        return None


class Gemma(RMSNorm):
    weight_offset = 1.0


class Llama(RMSNorm):
    """It rounds before the weight."""

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, weight.dtype)


class T5(Llama):
    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return weight.dtype if weight.dtype.itemsize == 2 else super().stock_dtype(x, weight)


class InOwnDtype(Llama):
    """It casts nothing, so only CUDA autocast has it compute in float32."""

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        is_widened = x.is_cuda and autocast_dtype(x) is not None
        return torch.promote_types(torch.float32 if is_widened else x.dtype, weight.dtype)


class Centered(RMSNorm):
    """The layer norm among them."""

    def bias(self, module: Any) -> Any:
        return None

    def apply(self, module: Any, x: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        parameters = _for_layer_norm(x, weight, self.bias(module))
        return layer_norm(
            x,
            x.shape[-1:],
            *parameters,
            self.eps(module),
            dim=-1,
            out_dtype=dtype,
            save_output=self.saves_output(x),
        )


class Float32LayerNorm(Norm):
    """Torch's op between two casts."""

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return tuple(module.normalized_shape)

    def bias(self, module: Any) -> Any:
        return module.bias

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        parameters = _for_layer_norm(x, self.weight(module), self.bias(module))
        shape, dtype = module.normalized_shape, out_dtype or x.dtype
        return layer_norm(
            x,
            shape,
            *parameters,
            self.eps(module),
            out_dtype=dtype,
            save_output=self.saves_output(x),
        )
