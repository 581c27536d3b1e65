"""Builds the contenders for the group, gated and adaptive norms, and for `save_output`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ops
from benchmarks.cases import EPS, GROUPS, Case


def ours(case: Case) -> Callable[..., Tensor]:
    shape = (case.width,)
    if case.op.startswith("gate"):
        first = case.op == "gate_first_rms_norm"
        return lambda x, gate, w: torch_ops.gated_rms_norm(x, gate, shape, w, EPS, gate_first=first)
    if case.op == "group_norm_silu":
        return lambda x, w, b: torch_ops.group_norm(x, GROUPS, w, b, EPS, activation="silu")
    keywords: dict[str, Any] = {"save_output": True}
    if case.op == "adaptive_layer_norm":
        keywords = {"weight_offset": 1.0}
    return lambda x, w, b: torch_ops.layer_norm(
        x, shape, w, b, EPS, out_dtype=case.out_dtype, **keywords
    )


def stock(case: Case) -> Callable[..., Tensor]:
    """Returns the case in torch's ops, as the models of transformers and diffusers write it."""

    def gated(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        wide, activated = x.to(real), F.silu(gate.to(real))
        wide = wide * activated if case.op == "gate_first_rms_norm" else wide
        output = weight * (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype)
        return output if case.op == "gate_first_rms_norm" else (output * activated).to(x.dtype)

    shape, real = (case.width,), torch.promote_types(case.dtype, torch.float32)
    if case.op.startswith("gate"):
        return gated
    if case.op == "group_norm_silu":
        return lambda x, w, b: F.silu(F.group_norm(x, GROUPS, w, b, EPS))
    if case.op == "adaptive_layer_norm":
        return lambda x, w, b: F.layer_norm(x, shape, eps=EPS) * (1 + w) + b
    return lambda x, w, b: F.layer_norm(x, shape, w, b, EPS).to(case.out_dtype or x.dtype)


def by_fla(case: Case) -> Callable[..., Any]:
    if case.op == "gate_first_rms_norm":
        from fla.modules.norm.layernorm_gated import rmsnorm_fn

        return lambda x, gate, w: rmsnorm_fn(x, w, None, gate, EPS, norm_before_gate=False)
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return lambda x, gate, w: rms_norm_gated(x, gate, w, None, eps=EPS)
