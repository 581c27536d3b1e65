"""Lists the contenders. For a case, each builds a function `(*inputs, *parameters) -> outputs`."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import torch_ops
from benchmarks import formats, fusions, quantizers
from benchmarks.cases import (
    EPS,
    FORMATS,
    FUSIONS,
    NORMS,
    OBSERVERS,
    SCHEMES,
    STATIC_QUANTIZERS,
    WITHOUT_PEERS,
    Case,
)
from benchmarks.patterns import PatternCase

Function = Callable[..., Any]


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[Case], Function]
    module: str | None = None  # the third-party package it needs; such peers run only on CUDA
    takes: Callable[[Case], bool] = lambda case: True

    def serves(self, case: Case, device: torch.device) -> bool:
        if self.module is None:
            return self.takes(case)
        installed = importlib.util.find_spec(self.module) is not None
        return installed and self.takes(case) and device.type == "cuda"


def _is_dense_layer_norm(case: Case) -> bool:
    return case.op == "layer_norm" and not case.layout


def _is_in_torch(case: Case) -> bool:
    if case.op not in SCHEMES:
        return True
    has_it = case.op not in WITHOUT_PEERS and (case.op in FORMATS or not case.codes)
    return has_it and importlib.util.find_spec("torchao") is not None


def _is_in_liger(case: Case) -> bool:
    return case.is_in_liger if isinstance(case, PatternCase) else case.op in NORMS[:2]


def _is_gated_norm(case: Case) -> bool:
    return case.op in FUSIONS[:2]


def _compiles(case: Case) -> bool:
    return case.op not in ("learned", *OBSERVERS) and _is_in_torch(case)


def _over_last_dim(norm: Function, case: Case) -> Function:
    """Adapts a plain norm over the last dimension to a case that has a `dim` or a residual."""

    def added(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        summed = x + residual
        return norm(summed, *(p.to(summed.dtype) for p in parameters)).to(x.dtype), summed

    if case.op.startswith("add"):
        return added
    if case.dim is None:
        return norm
    return lambda x, *parameters: norm(x.movedim(1, -1), *parameters).movedim(-1, 1)


def _ours(case: Case) -> Function:
    if isinstance(case, PatternCase):
        return case.ours()
    if case.op in FUSIONS:
        return fusions.ours(case)
    if case.op not in NORMS:
        return quantizers.ours(case)
    norm, inputs = getattr(torch_ops, case.op), len(case.dtypes)
    return lambda *operands: norm(
        *operands[:inputs],
        (case.width,),
        *operands[inputs:],
        EPS,
        dim=case.dim,
        out_dtype=case.out_dtype,
    )


def _torch(case: Case) -> Function:
    if isinstance(case, PatternCase):
        return case.stock()
    if case.op in FUSIONS:
        return fusions.stock(case)
    if case.op not in NORMS:
        return quantizers.stock(case)
    norm = getattr(torch.nn.functional, case.op.removeprefix("add_"))
    return _over_last_dim(lambda x, *parameters: norm(x, (case.width,), *parameters, EPS), case)


def _compiled(case: Case) -> Function:
    function = quantizers.in_primitives(case) if case.op in STATIC_QUANTIZERS else _torch(case)
    torch.compiler.reset()
    # Torchao's per-token quantizer breaks the graph, so the schemes cannot ask for `fullgraph`.
    return torch.compile(function, dynamic=False, fullgraph=case.op not in SCHEMES)


def _liger(case: Case) -> Function:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    if isinstance(case, PatternCase):
        return case.liger()
    if case.op == "rms_norm":  # the last argument keeps it from overwriting the incoming gradient
        return lambda x, weight: LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "llama", False)
    return _over_last_dim(lambda *operands: LigerLayerNormFunction.apply(*operands, EPS), case)


def _cudnn(case: Case) -> Function:
    from benchmarks.cudnn_peer import build_layer_norm

    return build_layer_norm(case)


def _quack(case: Case) -> Function:
    from quack import rmsnorm

    return lambda x, weight: rmsnorm(x, weight, eps=EPS)


OURS = Contender("torch_ops", _ours)
TORCH = Contender("torch", _torch, takes=_is_in_torch)
PEERS = [
    TORCH,
    Contender("compile", _compiled, takes=_compiles),
    # Liger's RoPE and gated activations overwrite their inputs, so no later peer may take those.
    Contender("liger", _liger, "liger_kernel", _is_in_liger),
    Contender("cudnn", _cudnn, "cudnn", _is_dense_layer_norm),
    Contender("quack", _quack, "quack", lambda case: case.op == "rms_norm"),
    Contender("fla", fusions.by_fla, "fla", _is_gated_norm),
    Contender("modelopt", formats.by_modelopt, "modelopt", formats.is_in_modelopt),
]
