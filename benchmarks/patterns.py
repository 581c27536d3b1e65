"""Lists the cases of the ops that `accelerate` puts in place of patterns of several torch ops.

These are RoPE, the gated activations and the gated adds, in the layouts that real models have. Each
case builds its own contenders.
"""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ops
from benchmarks.cases import EPS, Case

Function = Callable[..., Any]


class PatternCase(Case, abc.ABC):
    """A case whose `layout` names the model, or the variant, that it stands for."""

    @property
    def is_exact(self) -> bool:
        return False

    @property
    def is_in_liger(self) -> bool:
        return False

    @abc.abstractmethod
    def ours(self) -> Function: ...

    @abc.abstractmethod
    def stock(self) -> Function:
        """Returns the case in torch's ops, as the models of transformers and diffusers write it."""

    def liger(self) -> Function:
        raise NotImplementedError(f"Liger has no kernel for {self.name}")

    def _random(self, device: torch.device, *shape: int) -> Tensor:
        return torch.randn(shape or self.shape, dtype=self.dtype, device=device)

    def _bytes_of(self, tensors: int) -> int:
        return self._bytes([self.dtype] * tensors)


class _RopeLayout(NamedTuple):
    # In transformers, the input is the view `.transpose(1, 2)` of a contiguous [B, S, H, D], and
    # the tables have its dtype. In diffusers, it is that tensor itself, the pairs are interleaved,
    # and the tables are float32.
    library: str
    per_pair: bool = False  # whether the tables are passed as `table[..., ::2]`
    rotated: float = 1.0  # the share of each head that is rotated
    from_qkv: bool = False  # whether the input is a third of the output of a fused projection
    norm_dims: int = 1  # the norm covers one head, or with 2 all heads
    contiguous_grad: bool = False  # whether the incoming gradient is contiguous, unlike the input


_ROPE_LAYOUTS = {
    "llama": _RopeLayout("transformers"),
    "llama, contiguous gradient": _RopeLayout("transformers", contiguous_grad=True),
    "qwen3": _RopeLayout("transformers"),
    "qkv": _RopeLayout("transformers", from_qkv=True),
    "partial": _RopeLayout("transformers", rotated=0.25),
    "flux": _RopeLayout("diffusers"),
    "wan": _RopeLayout("diffusers", per_pair=True, norm_dims=2),
}


@dataclass(frozen=True)
class RopeCase(PatternCase):
    """`rope` or `rms_norm_rope`, on the shape (batch, tokens, heads, width of a head)."""

    key_heads: int = 0  # if not 0, keys are rotated too, as Liger's kernel always does

    @property
    def name(self) -> str:
        return super().name + f", with {self.key_heads} key heads" * bool(self.key_heads)

    @property
    def _form(self) -> _RopeLayout:
        return _ROPE_LAYOUTS[self.layout]

    @property
    def _heads(self) -> list[int]:
        return [self.shape[2], self.key_heads] if self.key_heads else [self.shape[2]]

    @property
    def _is_interleaved(self) -> bool:
        return self._form.library == "diffusers"

    @property
    def _table_dtype(self) -> torch.dtype:
        return torch.float32 if self._is_interleaved else self.dtype

    @property
    def _table_shape(self) -> tuple[int, int]:
        return self.shape[1], round(self.width * self._form.rotated)

    @property
    def output_dtypes(self) -> list[torch.dtype]:
        return [self.dtype] * len(self._heads)

    def _bytes_with_tables(self, tensors: int) -> int:
        # A table with a stride of 2 counts in full, because memory is read in whole sectors.
        tables = 2 * math.prod(self._table_shape) * self._table_dtype.itemsize
        return self._bytes_of(tensors) * sum(self._heads) // self.shape[2] + tables

    @property
    def forward_bytes(self) -> int:
        return self._bytes_with_tables(2)

    @property
    def backward_bytes(self) -> int:
        return self._bytes_with_tables(2 if self.op == "rope" else 3)

    def _tensors(self, device: torch.device, parts: int) -> list[Tensor]:
        batch, tokens, _, width = self.shape
        found = [self._random(device, batch, tokens, parts, h, width)[:, :, 0] for h in self._heads]
        return found if self._is_interleaved else [x.transpose(1, 2) for x in found]

    def grads(self, device: torch.device) -> tuple[Tensor, ...]:
        grads = self._tensors(device, 1)
        return tuple(grad.contiguous() if self._form.contiguous_grad else grad for grad in grads)

    def inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        tokens, rotated = self._table_shape
        angles = 7 * torch.rand(1, tokens, rotated // 2, device=device)
        if self._is_interleaved:
            angles = angles.repeat_interleave(2, -1).unsqueeze(2)
        else:
            angles = angles.repeat(1, 1, 2).unsqueeze(1)
        tables = [table.to(self._table_dtype) for table in (angles.cos(), angles.sin())]
        if self._form.per_pair:
            tables = [tables[0][..., 0::2], tables[1][..., 1::2]]
        tensors = self._tensors(device, 3 if self._form.from_qkv else 1)
        return *(x.requires_grad_() for x in tensors), *tables

    def parameters(self, device: torch.device) -> tuple[Tensor, ...]:
        if self.op == "rope":
            return ()
        return (self._random(device, *self.shape[-self._form.norm_dims :]).requires_grad_(),)

    def _for_queries_and_keys(self, rotate: Function) -> Function:
        if not self.key_heads:
            return rotate
        return lambda q, k, cos, sin: (rotate(q, cos, sin), rotate(k, cos, sin))

    def ours(self) -> Function:
        # Only the functions that `accelerate` calls take tables with one entry for each pair.
        from torch_ops._ops.norm.rope.functional import normalize_and_rotate
        from torch_ops._ops.rope.functional import rotate

        options, dims = (self._is_interleaved, self._form.per_pair, None), self._form.norm_dims
        if self.op == "rope":
            return self._for_queries_and_keys(lambda x, cos, sin: rotate(x, cos, sin, *options))
        return lambda x, cos, sin, w: normalize_and_rotate(x, cos, sin, dims, w, EPS, 0.0, *options)

    def stock(self) -> Function:
        rotate = _rotate_halves
        if self._is_interleaved:
            rotate = _rotate_each_pair if self._form.per_pair else _rotate_interleaved
        if self.op == "rope":
            return self._for_queries_and_keys(rotate)
        return lambda x, cos, sin, w: rotate(F.rms_norm(x, w.shape, w, EPS), cos, sin)

    @property
    def is_in_liger(self) -> bool:
        return bool(self.key_heads)

    def liger(self) -> Function:
        from liger_kernel.transformers.rope import liger_rotary_pos_emb

        return lambda q, k, cos, sin: liger_rotary_pos_emb(q, k, cos[0], sin[0])


def _rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated = cos.shape[-1]
    if rotated < x.shape[-1]:
        return torch.cat([_rotate_halves(x[..., :rotated], cos, sin), x[..., rotated:]], -1)
    return x * cos + torch.cat([-x[..., rotated // 2 :], x[..., : rotated // 2]], -1) * sin


def _rotate_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x * cos + torch.stack([-odd, even], -1).flatten(-2) * sin).to(x.dtype)


def _rotate_each_pair(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return pairs.flatten(-2).to(x.dtype)


_ACTIVATIONS: dict[str, Function] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class ActivationCase(PatternCase):
    """`act_and_mul`. The layout names the activation, and may add that its inputs are halves."""

    @property
    def _activation(self) -> str:
        return self.layout.removesuffix(", halves")

    @property
    def _takes_halves(self) -> bool:
        return self.layout.endswith(", halves")

    @property
    def forward_bytes(self) -> int:
        return self._bytes_of(3)

    @property
    def backward_bytes(self) -> int:
        return self._bytes_of(5)

    def inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        halves = [self._random(device), self._random(device)]
        tensors = [torch.cat(halves, -1)] if self._takes_halves else halves
        return tuple(tensor.requires_grad_() for tensor in tensors)

    def ours(self) -> Function:
        from torch_ops._ops.activation.functional import act_and_mul_halves

        activation: Any = self._activation
        if self._takes_halves:
            return lambda x: act_and_mul_halves(x, activation, True)
        return lambda gate, up: torch_ops.act_and_mul(gate, up, activation=activation)

    def stock(self) -> Function:
        activate = _ACTIVATIONS[self._activation]

        def gated(gate: Tensor, up: Tensor) -> Any:
            return activate(gate) * up

        return (lambda x: gated(*x.chunk(2, -1))) if self._takes_halves else gated

    @property
    def is_in_liger(self) -> bool:
        return self._activation != "gelu"

    def liger(self) -> Function:
        from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction
        from liger_kernel.transformers.functional import liger_geglu, liger_swiglu

        function: Function = liger_swiglu if self._activation == "silu" else liger_geglu
        return LigerFusedGateUpSiLUMulFunction.apply if self._takes_halves else function


class AddCase(PatternCase):
    """A residual add of a diffusion transformer, with or without a layer norm after it.

    The layout says whether the add is "gated", and whether the norm is "modulated" by a scale and a
    shift for each sample. Those and the gate are slices of one tensor in `parameter_dtype`. A norm
    that is not modulated has a shared weight and bias, in the input's dtype.
    """

    @property
    def _has_norm(self) -> bool:
        return self.op == "add_layer_norm"

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [self.dtype] * 2

    @property
    def backward_bytes(self) -> int:
        if not self._has_norm:  # the residual's gradient is the incoming one
            return self._bytes_of(3)
        # For a gate, the pass also reads the input, and writes a second gradient.
        return self._bytes_of(6 if "gated" in self.layout else 4)

    def parameters(self, device: torch.device) -> tuple[Tensor, ...]:
        table = self._random(device, self.shape[0], 6, self.width)
        gate, weight, bias = table.to(self.parameter_dtype or self.dtype).split(1, 1)[:3]
        if "modulated" not in self.layout:
            weight, bias = self._random(device, self.width), self._random(device, self.width)
        chosen = [gate] * ("gated" in self.layout) + [weight, bias] * self._has_norm
        return tuple(parameter.detach().requires_grad_() for parameter in chosen)

    def ours(self) -> Function:
        from torch_ops._ops.gated_add.functional import gated_add

        shape, offset = (self.width,), float("modulated" in self.layout)

        def add_and_normalize(x: Tensor, residual: Tensor, *parameters: Tensor) -> Any:
            *gates, weight, bias = parameters
            gate = gates[0] if gates else None
            return torch_ops.add_layer_norm(
                x, residual, shape, weight, bias, EPS, weight_offset=offset, gate=gate
            )

        if self._has_norm:
            return add_and_normalize
        return lambda x, residual, gate: gated_add(x, gate, residual)

    def stock(self) -> Function:
        shape, is_modulated = (self.width,), "modulated" in self.layout

        def add(x: Tensor, residual: Tensor, gate: Tensor | None = None) -> Tensor:
            return (residual + (x if gate is None else x * gate)).to(x.dtype)

        def add_and_normalize(x: Tensor, residual: Tensor, *parameters: Tensor) -> Any:
            *gates, weight, bias = parameters
            summed = add(x, residual, *gates)
            if not is_modulated:
                return F.layer_norm(summed, shape, weight, bias, EPS), summed
            normalized = F.layer_norm(summed.to(weight.dtype), shape, eps=EPS)
            return (normalized * (1 + weight) + bias).to(x.dtype), summed

        return add_and_normalize if self._has_norm else add


_DIT, _FLUX, _WAN = (128, 256, 1152), (1, 4096, 3072), (1, 7800, 1536)
_WIDE: dict[str, Any] = {"parameter_dtype": torch.float32}

GPU_CASES: list[Case] = [
    RopeCase("rope", (4, 2048, 32, 64), layout="llama"),
    RopeCase("rope", (4, 2048, 32, 64), layout="llama", key_heads=8),
    RopeCase("rope", (4, 2048, 32, 64), layout="llama, contiguous gradient"),
    RopeCase("rope", (4, 2048, 16, 128), layout="qwen3", key_heads=8),
    RopeCase("rope", (4, 2048, 32, 96), layout="qkv"),
    RopeCase("rope", (4, 2048, 16, 256), layout="partial"),
    RopeCase("rope", (1, 4608, 24, 128), layout="flux"),
    RopeCase("rope", (1, 7800, 12, 128), layout="wan"),
    RopeCase("rms_norm_rope", (4, 2048, 16, 128), layout="qwen3"),
    RopeCase("rms_norm_rope", (4, 2048, 8, 128), layout="qwen3"),
    RopeCase("rms_norm_rope", (1, 4608, 24, 128), layout="flux"),
    RopeCase("rms_norm_rope", (1, 7800, 12, 128), layout="wan"),
    *(
        ActivationCase("act_and_mul", (8192, 8192), layout=layout)
        for layout in ("silu", "silu, halves", "gelu", "gelu_tanh")
    ),
    AddCase("add_layer_norm", _DIT, layout="gated, modulated"),
    AddCase("add_layer_norm", _FLUX, layout="gated, modulated"),
    AddCase("add_layer_norm", _WAN, layout="gated, modulated", **_WIDE),
    AddCase("add_layer_norm", _WAN, layout="gated", **_WIDE),
    AddCase("add_layer_norm", _WAN, layout="modulated", **_WIDE),
    AddCase("gated_add", _DIT, layout="gated"),
    AddCase("gated_add", _WAN, layout="gated", **_WIDE),
]

CPU_CASES: list[Case] = [
    case
    for dtype in (torch.bfloat16, torch.float32)
    for case in (
        RopeCase("rope", (2, 2048, 16, 64), dtype, "llama"),
        RopeCase("rms_norm_rope", (2, 2048, 8, 128), dtype, "flux"),
        ActivationCase("act_and_mul", (4096, 1024), dtype, "silu"),
        AddCase("add_layer_norm", (16, 256, 1024), dtype, "gated, modulated"),
    )
]
