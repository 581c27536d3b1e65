"""Builds the contenders for fake quantization: ours, torch's, and a form for Inductor to fuse."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import torch_ops
from benchmarks import formats
from benchmarks.cases import (
    FORMATS,
    GROUP_SIZE,
    INT4,
    OBSERVERS,
    QUANT_MAX,
    QUANT_MIN,
    SCALE,
    SCHEMES,
    Case,
)
from torch_ops._ops.quant.dynamic import reference

Function = Callable[..., Any]

BOUNDS = QUANT_MIN, QUANT_MAX


def _shared(functions: ModuleType, modules: ModuleType, case: Case) -> Function:
    """Builds a case whose function or module has the same name in torch and in torch_ops."""
    if case.op in OBSERVERS:
        module = getattr(modules, OBSERVERS[case.op])()
        return lambda x: (module if module.scale.device == x.device else module.to(x.device))(x)
    if case.op == "per_tensor":
        return lambda x: functions.fake_quantize_per_tensor_affine(x, SCALE, 0, *BOUNDS)
    return lambda x, scale, zero_point: functions.fake_quantize_per_channel_affine(
        x, scale, zero_point, case.axis, *BOUNDS
    )


def _torchao(case: Case) -> Function:
    from torchao.quantization.qat import FakeQuantizerBase
    from torchao.quantization.qat import fake_quantize_config as configs

    int_config = functools.partial(configs.IntxFakeQuantizeConfig, scale_precision=None)
    config = {
        "dynamic_int8": int_config(torch.int8, "per_token", is_symmetric=False),
        "dynamic_int4": int_config(INT4, group_size=GROUP_SIZE),
        "dynamic_min_max": configs.Int4WeightFakeQuantizeConfig(128, torch.bfloat16),
        "dynamic_fp8": configs.Float8FakeQuantizeConfig(),
        "dynamic_fp8_int4": configs.Int4WeightFakeQuantizeConfig(128),
    }[case.op]
    module: Function = FakeQuantizerBase.from_config(config)
    return module


def _with_keywords(function: Function, scheme: object, case: Case) -> Function:
    names = case.keywords
    return lambda x, *tensors: function(x, scheme, **dict(zip(names, tensors, strict=True)))


def by_reference(case: Case) -> Function:
    """Returns our reference for a dynamic case. Torchao cannot serve: it rounds fp8 gradients."""
    return _with_keywords(reference.fake_quantize, SCHEMES[case.op]._spec(), case)


def ours(case: Case) -> Function:
    if case.op in SCHEMES:
        function = torch_ops.quantize if case.codes else torch_ops.dynamic_fake_quantize
        return _with_keywords(function, SCHEMES[case.op], case)
    if case.op not in ("groups", "learned"):
        return _shared(torch_ops, torch_ops.nn, case)
    if case.layout == "views":
        return lambda x, scale, zero_point: torch_ops.fake_quantize(
            x, scale[:, None], zero_point[:, None], *BOUNDS
        )
    group_size = GROUP_SIZE if case.op == "groups" else None
    return lambda x, scale, zero_point: torch_ops.fake_quantize(
        x, scale, zero_point, *BOUNDS, group_size=group_size
    )


def stock(case: Case) -> Function:
    """Returns torch's version of a static case, or torchao's version of a dynamic one."""
    if case.op in FORMATS:
        return formats.by_torchao(case)
    if case.op in SCHEMES:
        return _torchao(case)
    if case.op == "groups":  # torch has no groups, so each group is treated as a channel
        return lambda x, scale, zero_point: torch.fake_quantize_per_channel_affine(
            x.reshape(scale.numel(), -1), scale.flatten(), zero_point.flatten(), 0, *BOUNDS
        ).view(x.shape)
    if case.op == "learned":
        return lambda x, scale, zero_point: torch._fake_quantize_learnable_per_channel_affine(
            x, scale.flatten(), zero_point.flatten(), 0, *BOUNDS, 1.0
        )
    return _shared(torch, torch.ao.quantization, case)


class _Fusable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        q = (x.float() * scale.reciprocal()).round() + zero_point
        ctx.save_for_backward((q >= QUANT_MIN) & (q <= QUANT_MAX))
        y = (q.clamp(*BOUNDS) - zero_point) * scale
        # In torch 2.11, a compiled Function that ends in a no-op cast gets a gradient of zero.
        return y if y.dtype is x.dtype else y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch.where(ctx.saved_tensors[0], grad, 0), None, None


def _per_tensor(x: Tensor) -> Any:
    scale = torch.full((), SCALE, device=x.device)
    return _Fusable.apply(x, scale, torch.zeros_like(scale))


def _groups(x: Tensor, scale: Tensor, zero_point: Tensor) -> Any:
    grouped = x.unflatten(-1, (scale.shape[-1], -1))
    return _Fusable.apply(grouped, scale[..., None], zero_point[..., None]).flatten(-2)


def in_primitives(case: Case) -> Function:
    """Returns a static case in elementwise ops, because Inductor cannot fuse torch's own op."""
    shape = (-1,) + (1,) * (len(case.shape) - case.axis - 1)

    def per_channel(x: Tensor, scale: Tensor, zero_point: Tensor) -> Any:
        return _Fusable.apply(x, scale.view(shape), zero_point.view(shape))

    functions: dict[str, Function] = {
        "per_tensor": _per_tensor,
        "per_channel": per_channel,
        "groups": _groups,
    }
    return functions[case.op]
