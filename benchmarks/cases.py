"""The shapes that are timed, and their random operands."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ops import schemes

EPS = 1e-5
QUANT_MIN, QUANT_MAX = -128, 127
SCALE = 0.02  # clips about 1% of unit noise
GROUP_SIZE = 32
INT4: torch.dtype = vars(torch)["int4"]  # which torch's annotations leave out

NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
STATIC_QUANTIZERS = ("per_tensor", "per_channel", "groups")
OBSERVERS = {"observing": "FakeQuantize", "fused_observing": "FusedMovingAvgObsFakeQuantize"}
# As torchao's ready-made recipes have them, with scales in the input's dtype.
SCHEMES = {
    "dynamic_int8": schemes.AsymmetricInt(8, scale_dtype=None),
    "dynamic_int4": schemes.SymmetricInt(4, group_size=GROUP_SIZE, scale_dtype=None),
    "dynamic_min_max": schemes.MinMaxInt(4, group_size=128),
    "dynamic_fp8": schemes.Float8(),
    "dynamic_fp8_int4": schemes.Float8ThenInt4(group_size=128),
}
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Case:
    op: str  # "learned", or one of NORMS, STATIC_QUANTIZERS, OBSERVERS and SCHEMES
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    # "nchw" normalizes dim 1, and "channels_last" quantizes along it. "transposed", "qkv"
    # (`qkv[:, 0]`) and "sliced" (a third of each row) are layouts of the input alone.
    layout: str = ""
    residual_dtype: torch.dtype | None = None  # where it is not the input's

    @property
    def name(self) -> str:
        dtypes = [DTYPE_NAMES[dtype] for dtype in (self.dtype, self.residual_dtype) if dtype]
        shape = "x".join(map(str, self.shape))
        return f"{self.op} {shape} {'+'.join(dtypes)} {self.layout}".rstrip()

    @property
    def dim(self) -> int | None:
        return 1 if self.layout == "nchw" else None

    @property
    def axis(self) -> int:
        return 1 if self.layout == "channels_last" else 0

    @property
    def width(self) -> int:
        return self.shape[self.dim or -1]

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Of the inputs, and likewise of the outputs: one, or two with an add."""
        residual = [self.residual_dtype or self.dtype] if self.op.startswith("add") else []
        return [self.dtype, *residual]

    @property
    def forward_bytes(self) -> int:
        return 2 * math.prod(self.shape) * sum(dtype.itemsize for dtype in self.dtypes)

    @property
    def backward_bytes(self) -> int:
        """The incoming gradients, what was normalized, and a gradient for each dtype of input."""
        dtypes = [*self.dtypes, self.dtypes[-1], *set(self.dtypes)]
        return math.prod(self.shape) * sum(dtype.itemsize for dtype in dtypes)

    def noise(self, device: torch.device) -> tuple[Tensor, ...]:
        """Dense tensors, one for each output."""
        format = torch.channels_last if self.layout == "channels_last" else torch.contiguous_format
        return tuple(
            torch.empty(self.shape, dtype=dtype, device=device, memory_format=format).normal_()
            for dtype in self.dtypes
        )

    def inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        x, *residual = self.noise(device)
        if self.layout == "transposed":
            x = x.mT.contiguous().mT
        elif self.layout == "qkv":
            x = torch.stack([x, x, x], 1)[:, 0]
        elif self.layout == "sliced":
            x = x.repeat(1, 3)[:, self.width : 2 * self.width]
        return tuple(tensor.requires_grad_() for tensor in (x, *residual))

    def parameters(self, device: torch.device) -> tuple[Tensor, ...]:
        """The operands after the inputs."""
        if self.op in NORMS:
            return tuple(
                torch.randn(self.width, dtype=self.dtype, device=device, requires_grad=True)
                for _ in range(2 if self.op.endswith("layer_norm") else 1)
            )
        shapes = {
            "per_channel": (self.shape[self.axis],),
            "groups": (self.shape[0], math.ceil(self.width / GROUP_SIZE)),
            "learned": (self.shape[0], 1),
        }
        if self.op not in shapes:
            return ()
        scale = SCALE * (0.5 + torch.rand(shapes[self.op], device=device))
        if self.op == "learned":
            return scale.requires_grad_(), torch.zeros_like(scale, requires_grad=True)
        return scale, torch.zeros_like(scale, dtype=torch.int32)


GPU_CASES = [
    Case("layer_norm", (401408, 96)),
    Case("layer_norm", (262144, 128)),
    Case("layer_norm", (4096, 768)),
    Case("layer_norm", (32768, 768)),
    Case("layer_norm", (32768, 1000)),
    Case("layer_norm", (32768, 1024), torch.float32),
    Case("layer_norm", (16384, 4096)),
    Case("layer_norm", (16384, 4097)),
    Case("layer_norm", (8192, 8192)),
    Case("layer_norm", (4096, 16384)),
    Case("layer_norm", (1024, 65536)),
    Case("layer_norm", (32, 1048576)),
    Case("layer_norm", (128, 96, 56, 56), layout="nchw"),
    Case("layer_norm", (16384, 1024), layout="transposed"),
    Case("rms_norm", (8192, 32, 128), layout="qkv"),
    Case("rms_norm", (262144, 128)),
    Case("rms_norm", (16384, 4096)),
    Case("rms_norm", (8192, 8192)),
    Case("rms_norm", (1024, 65536)),
    Case("add_layer_norm", (32768, 768)),
    Case("add_rms_norm", (16384, 4096)),
    Case("add_rms_norm", (16384, 4096), residual_dtype=torch.float32),
    Case("per_tensor", (8192, 8192), torch.float32),
    Case("per_tensor", (8192, 8192)),
    Case("per_tensor", (8192, 4096), layout="sliced"),
    Case("per_channel", (14336, 4096), torch.float32),
    Case("per_channel", (14336, 4096)),
    Case("per_channel", (4096, 14336), layout="transposed"),
    Case("per_channel", (128, 256, 56, 56), layout="channels_last"),
    Case("groups", (14336, 4096)),
    Case("learned", (14336, 4096), torch.float32),
    *(Case(op, (64, 256, 56, 56), torch.float32) for op in OBSERVERS),
    Case("dynamic_int8", (16384, 4096)),
    Case("dynamic_int4", (14336, 4096)),
    Case("dynamic_min_max", (14336, 4096)),
    Case("dynamic_fp8", (16384, 4096)),
    Case("dynamic_fp8_int4", (14336, 4096)),
]

CPU_CASES = [
    Case(op, (4096, 1024), dtype)
    for op in ("layer_norm", "rms_norm", *STATIC_QUANTIZERS, "learned", "observing", *SCHEMES)
    for dtype in (torch.bfloat16, torch.float32)
]


def _spread(first: int, last: int, multiple: int, remainder: int) -> list[int]:
    """Three widths an octave, each leaving `remainder` when divided by `multiple`."""
    steps = round(3 * math.log2(last / first))
    points = (first * (last / first) ** (step / steps) for step in range(steps + 1))
    return sorted(
        {round((point - remainder) / multiple) * multiple + remainder for point in points}
    )


DENSE_WIDTHS = range(128, 16384 + 1, 128)
# The ops of a sweep, with a name and the widths of each of their groups.
SWEPT = [
    *((op, "multiples of 128", DENSE_WIDTHS) for op in NORMS),
    ("layer_norm", "multiples of 8 to 16K", [32, *_spread(40, 16376, 16, 8)]),
    ("layer_norm", "multiples of 8 to 128K", [*_spread(20488, 110008, 16, 8), 131072]),
    ("layer_norm", "odd to 16K", _spread(33, 16383, 2, 1)),
    ("layer_norm", "odd to 128K", _spread(20481, 131071, 2, 1)),
    ("layer_norm", "to 1M", _spread(165000, 1048576, 8, 0)),
    ("per_tensor", "", [4096]),
    ("per_channel", "", [128, 1001, 4096, 16384]),
    ("groups", "", [128, 4096]),
    ("learned", "", [128, 1001, 4096, 16384]),
    ("observing", "", [4096]),
    *((op, "", [128, 768, 2048, 11008, 28672]) for op in SCHEMES),
    ("dynamic_int8", "odd", [1001, 4097]),
]


def sweep(megabytes: int) -> dict[str, list[Case]]:
    """Named groups of cases whose inputs are all of one size."""
    return {
        f"{op} {DTYPE_NAMES[dtype]}{', ' * bool(name)}{name}": [
            Case(op, (math.ceil(megabytes * 1e6 / (width * dtype.itemsize)), width), dtype)
            for width in widths
        ]
        for op, name, widths in SWEPT
        for dtype in (torch.bfloat16, torch.float32)
    }
