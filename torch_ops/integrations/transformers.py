"""The norms of transformers.

Each of its models has a copy of one of a few norms under a name of its own. A class is known if its
code is that of one of the originals below, in the installed version.
"""

import functools
import importlib
import types
from typing import Any

import torch
from torch import Tensor

from torch_ops.integrations import torch_nn
from torch_ops.integrations.norms import NormTakeover
from torch_ops.integrations.takeover import Takeover, qualified
from torch_ops.norm.functional import rms_norm


class _RMSNorm(NormTakeover):
    """Made of elementwise ops, so the result keeps the input's strides."""

    weight_offset = 0.0

    @classmethod
    def objection(cls, module: Any) -> str | None:
        weight = getattr(module, "weight", None)
        return super().objection(module) if isinstance(weight, Tensor) else "it has no weight"

    def takes(self, module: Any, x: Tensor) -> bool:
        """Any other weight would be broadcast."""
        return not x.is_nested and x.ndim > 0 and module.weight.shape == x.shape[-1:]

    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return x.dtype

    @staticmethod
    def eps(module: Any) -> Any:
        return module.variance_epsilon

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        weight = module.weight
        return rms_norm(
            x,
            weight.shape,
            weight,
            self.eps(module),
            dim=-1,
            out_dtype=out_dtype or self.stock_dtype(x, weight),
            weight_offset=self.weight_offset,
        )


class Llama(_RMSNorm):
    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, weight.dtype)


class T5(Llama):
    def stock_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return weight.dtype if weight.dtype.itemsize == 2 else super().stock_dtype(x, weight)


class _WithEitherEps(_RMSNorm):
    """For norms whose `_norm` reads one name or the other, as the version has it."""

    @staticmethod
    def eps(module: Any) -> Any:
        reads_eps = "eps" in type(module)._norm.__code__.co_names
        return module.eps if reads_eps else module.variance_epsilon


class Gemma(_WithEitherEps):
    weight_offset = 1.0


class Gemma3n(_WithEitherEps):
    @classmethod
    def objection(cls, module: Any) -> str | None:
        return super().objection(module) if module.with_scale else "it has no weight"


class Llama4(_WithEitherEps, Llama):
    pass


class ConvNext(torch_nn.PermutedLayerNorm):
    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        if module.data_format == "channels_first":
            return super().normalize(module, x, out_dtype)
        return torch_nn.LayerNorm.normalize(self, module, x, out_dtype)


_ORIGINALS: dict[tuple[str, str], type[Takeover]] = {
    ("llama", "LlamaRMSNorm"): Llama,
    ("gemma", "GemmaRMSNorm"): Gemma,
    ("t5", "T5LayerNorm"): T5,
    ("convnext", "ConvNextLayerNorm"): ConvNext,
    ("olmo2", "Olmo2RMSNorm"): _RMSNorm,
    ("gemma3n", "Gemma3nRMSNorm"): Gemma3n,
    ("llama4", "Llama4TextRMSNorm"): Llama4,
}


@functools.cache
def _module_of(model: str) -> types.ModuleType | None:
    try:
        return importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    except ImportError:
        return None


def _meaning(function: Any) -> object:
    """What a function does, apart from its docstring and the names of its variables."""
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__
    globals_used = [function.__globals__.get(name) for name in code.co_names]
    constants = [None if value == function.__doc__ else value for value in code.co_consts]
    return code.co_code, code.co_names, code.co_argcount, constants, globals_used


def _is_copy(kind: type, model: str, name: str) -> bool:
    module = _module_of(model)
    original: Any = getattr(module, name, None)
    # Another library may have put its own code in the original's place.
    if module is None or original is None:
        return False
    if qualified(original.forward) != f"{module.__name__}.{name}.forward":
        return False
    return all(
        _meaning(getattr(kind, method, None)) == _meaning(getattr(original, method, None))
        for method in ("forward", "_norm")
    )


def _extends_layer_norm(kind: type) -> bool:
    forwards = [vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)]
    return qualified(forwards[1]) == torch_nn.STOCK_LAYER_NORM


def find(kind: type[torch.nn.Module]) -> type[Takeover] | None:
    for (model, name), takeover in _ORIGINALS.items():
        if _is_copy(kind, model, name) and (takeover is not ConvNext or _extends_layer_norm(kind)):
            return takeover
    return None
