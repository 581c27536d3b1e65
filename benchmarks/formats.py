"""Builds the peers for the block formats, from torchao and ModelOpt."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.cases import AMAX, FORMATS, GROUP_SIZE, WITHOUT_PEERS, Case

Function = Callable[..., Any]


class Stored(NamedTuple):
    """A peer's codes and scales, and the function that decodes them."""

    parts: tuple[Any, ...]
    decode: Function

    def dequantize(self) -> Any:
        return self.decode(*self.parts)


def by_torchao(case: Case) -> Function:
    """Returns torchao's version of a case. Torchao needs contiguous tensors, and has no Q4_0."""
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.quantization import quant_primitives as ao

    def nvfp4(x: Tensor, amax: Tensor | None = None) -> Stored:
        scale = per_tensor_amax_to_scale(x.abs().max() if amax is None else amax)
        return Stored(
            (NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale), x.dtype), NVFP4Tensor.dequantize
        )

    def mx(element: torch.dtype, x: Tensor) -> Stored:
        scales, codes = to_mx(x, element, 32, ScaleCalculationMode.RCEIL)
        return Stored((codes, scales, element, 32, x.dtype), to_dtype)

    def tiles(x: Tensor) -> Stored:
        scales = ao._choose_scale_float8(x, [128, 128])
        return Stored(
            (ao._quantize_affine_float8(x, scales), scales, x.dtype), ao._dequantize_affine_float8
        )

    def narrow(x: Tensor) -> Stored:
        group, bounds = (1, GROUP_SIZE), (torch.int8, -7, 7)
        qparams = ao.choose_qparams_affine(x, ao.MappingType.SYMMETRIC, group, *bounds)
        codes = ao.quantize_affine(x, group, *qparams, *bounds)
        return Stored(
            (codes, group, *qparams, *bounds),
            functools.partial(ao.dequantize_affine, output_dtype=x.dtype),
        )

    encoders: dict[str, Function] = {
        "mxfp4": functools.partial(mx, torch.float4_e2m1fn_x2),
        "mxfp8": functools.partial(mx, torch.float8_e4m3fn),
        "fp8_tiles": tiles,
        "narrow_int4": narrow,
    }
    encode = encoders.get(case.op, nvfp4)

    def function(x: Tensor, *amax: Tensor) -> Any:
        stored = encode(x.detach().contiguous(), *amax)
        return stored if case.codes else stored.dequantize()

    return function


def is_in_modelopt(case: Case) -> bool:
    return case.op in FORMATS and case.op not in WITHOUT_PEERS and not case.codes


def by_modelopt(case: Case) -> Function:
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import TensorQuantizer

    def dynamic(bits: tuple[int, int], size: int, scale_bits: tuple[int, int]) -> dict[str, Any]:
        return {
            "num_bits": bits,
            "block_sizes": {-1: size, "type": "dynamic", "scale_bits": scale_bits},
        }

    config = {
        "mxfp4": dynamic((2, 1), 32, (8, 0)),
        "mxfp8": dynamic((4, 3), 32, (8, 0)),
        "fp8_tiles": {"num_bits": (4, 3), "block_sizes": {-1: 128, -2: 128}},
        "narrow_int4": {"num_bits": 4, "block_sizes": {-1: GROUP_SIZE}, "narrow_range": True},
    }.get(case.op, dynamic((2, 1), 16, (4, 3)))
    quantizer = TensorQuantizer(QuantizerAttributeConfig(**config))
    if case.op.endswith("_amax"):
        quantizer.amax = torch.tensor(AMAX, device="cuda")
    return lambda x, *_: quantizer(x)
