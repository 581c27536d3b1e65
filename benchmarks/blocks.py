"""Times transformer and ConvNeXt blocks under torch.compile, with three kinds of norms.

"stock" has torch's norms, and "accelerate" is the same model after `accelerate`. "opaque" has the
modules of `torch_ops.nn`, whose ops Inductor cannot fuse with their neighbours.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ops
from benchmarks.models import Step, step_of, time_steps

CONTENDERS = ("stock", "accelerate", "opaque")
DEPTH = 2  # blocks in a model, so that a norm can fuse with the end of the block before it
ROUNDS = 11


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.first_norm, self.second_norm = norm(width), norm(width)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = _mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(self.second_norm(x))
        return output


class ConvNeXtBlock(nn.Module):
    """A ConvNeXt block. Its input has shape (N, H, W, C), which is a channels-last image."""

    def __init__(self, width: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm, self.mlp = norm(width), _mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.mix(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        output: Tensor = x + self.mlp(self.norm(mixed))
        return output


@dataclass(frozen=True)
class Block:
    kind: type[TransformerBlock | ConvNeXtBlock]
    norm: str
    shape: tuple[int, ...]
    autocast: bool  # float32 weights under bfloat16 autocast if true, and else all in bfloat16

    @property
    def name(self) -> str:
        shape, precision = "x".join(map(str, self.shape)), "autocast" if self.autocast else "bf16"
        return f"{self.kind.__name__} {self.norm} {shape} {precision}"

    def step(self, contender: str, device: torch.device) -> Step:
        norm = getattr(torch_ops.nn if contender == "opaque" else nn, self.norm)
        dtype = torch.float32 if self.autocast else torch.bfloat16
        blocks = (self.kind(self.shape[-1], norm) for _ in range(DEPTH))
        model = nn.Sequential(*blocks).to(device, dtype)
        if contender != "stock":
            torch_ops.accelerate(model, low_precision_norms=self.autocast)
        compiled: Any = torch.compile(model, fullgraph=True, dynamic=False)
        x = torch.randn(self.shape, dtype=dtype, device=device, requires_grad=True)
        in_context = torch.autocast(device.type, torch.bfloat16, enabled=self.autocast)
        return step_of(model, in_context(lambda: compiled(x.detach().requires_grad_())))


BLOCKS = [
    Block(TransformerBlock, "LayerNorm", (4, 256, 768), True),
    Block(TransformerBlock, "LayerNorm", (32, 1024, 768), True),
    Block(TransformerBlock, "LayerNorm", (32, 1024, 768), False),
    Block(TransformerBlock, "RMSNorm", (4, 2048, 2048), False),
    Block(TransformerBlock, "RMSNorm", (1, 2048, 8192), False),
    Block(ConvNeXtBlock, "LayerNorm", (128, 56, 56, 96), True),
]


def measure_blocks(
    device: torch.device, wanted: re.Pattern[str]
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each block's name, and each contender's wall time for a step in microseconds."""
    for block in BLOCKS:
        if not wanted.search(block.name):
            continue
        print(block.name, file=sys.stderr, flush=True)
        torch.compiler.reset()
        steps = map(functools.partial(block.step, device=device), CONTENDERS)
        yield block.name, time_steps(dict(zip(CONTENDERS, steps, strict=True)), ROUNDS)
