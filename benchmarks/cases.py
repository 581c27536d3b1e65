"""The shapes that are timed, and their random operands."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

EPS = 1e-5
QUANT_MIN, QUANT_MAX = -128, 127
SCALE = 0.02  # clips about 1% of unit noise

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Case:
    op: str  # "layer_norm", "per_tensor" or "per_channel"
    rows: int
    width: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        return f"{self.op} {self.rows}x{self.width} {DTYPE_NAMES[self.dtype]}"

    @property
    def tensor_bytes(self) -> int:
        return self.rows * self.width * self.dtype.itemsize

    def noise(self, device: torch.device) -> Tensor:
        return torch.randn(self.rows, self.width, dtype=self.dtype, device=device)

    def parameters(self, device: torch.device) -> tuple[Tensor, ...]:
        """The operands after the input."""
        if self.op == "layer_norm":
            weight, bias = torch.randn(2, self.width, dtype=self.dtype, device=device)
            return weight.clone().requires_grad_(), bias.clone().requires_grad_()
        if self.op == "per_channel":
            scale = SCALE * (0.5 + torch.rand(self.rows, device=device))
            return scale, torch.zeros(self.rows, dtype=torch.int32, device=device)
        return ()


GPU_CASES = [
    Case("layer_norm", 401408, 96),
    Case("layer_norm", 262144, 128),
    Case("layer_norm", 4096, 768),
    Case("layer_norm", 32768, 768),
    Case("layer_norm", 32768, 1024, torch.float32),
    Case("layer_norm", 16384, 4096),
    Case("layer_norm", 16384, 4097),
    Case("layer_norm", 8192, 8192),
    Case("layer_norm", 4096, 16384),
    Case("layer_norm", 1024, 65536),
    Case("layer_norm", 32, 1048576),
    Case("per_tensor", 8192, 8192, torch.float32),
    Case("per_tensor", 8192, 8192),
    Case("per_channel", 14336, 4096, torch.float32),
    Case("per_channel", 14336, 4096),
]

CPU_CASES = [
    Case(op, 4096, 1024, dtype)
    for op in ("layer_norm", "per_tensor", "per_channel")
    for dtype in (torch.bfloat16, torch.float32)
]


def sweep(megabytes: int) -> list[Case]:
    """Layer norm at each multiple of 128 up to 16,384, and fake quantization, at one size."""
    shapes = [("layer_norm", width) for width in range(128, 16384 + 1, 128)]
    shapes += [
        ("per_tensor", 4096),
        *(("per_channel", width) for width in (128, 1024, 4096, 16384)),
    ]
    return [
        Case(op, math.ceil(megabytes * 1e6 / (width * dtype.itemsize)), width, dtype)
        for dtype in (torch.bfloat16, torch.float32)
        for op, width in shapes
    ]
