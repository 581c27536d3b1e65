"""Lists the cases that are timed, and makes their random operands."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ops import quantize, schemes

EPS = 1e-5
QUANT_MIN, QUANT_MAX = -128, 127
SCALE = 0.02  # clips about 1% of standard normal noise
GROUP_SIZE = 32
GROUPS = 32  # the number of groups in a group norm
AMAX = 6.5  # a little above the largest magnitude in a tensor of standard normal noise
INT4: torch.dtype = vars(torch)["int4"]  # torch's type stubs lack `torch.int4`

NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
FUSIONS = (
    "gated_rms_norm",
    "gate_first_rms_norm",
    "adaptive_layer_norm",
    "group_norm_silu",
    "layer_norm_saving_output",
)
STATIC_QUANTIZERS = ("per_tensor", "per_channel", "groups")
OBSERVERS = {"observing": "FakeQuantize", "fused_observing": "FusedMovingAvgObsFakeQuantize"}
# These schemes match torchao's ready-made recipes, which keep scales in the input's dtype.
SCHEMES: dict[str, schemes.Scheme] = {
    "dynamic_int8": schemes.AsymmetricInt(8, scale_dtype=None),
    "dynamic_int4": schemes.SymmetricInt(4, group_size=GROUP_SIZE, scale_dtype=None),
    "dynamic_min_max": schemes.MinMaxInt(4, group_size=128),
    "dynamic_fp8": schemes.Float8(),
    "dynamic_fp8_int4": schemes.Float8ThenInt4(group_size=128),
}
# The block formats, set up to match torchao's. Their backward pass returns the incoming gradient
# and launches no kernel, so it is not timed. The cases that end in "_amax" are given the tensor's
# largest magnitude.
FORMATS = {
    "nvfp4": schemes.NVFP4(),
    "nvfp4_amax": schemes.NVFP4(),
    "nvfp4_torchao_amax": schemes.NVFP4(convention="torchao"),
    "mxfp4": schemes.MX("e2m1", scale_rounding="rceil"),
    "mxfp8": schemes.MX("e4m3", scale_rounding="rceil"),
    "q4_0": schemes.Q4_0(),
    "fp8_tiles": schemes.Float8(block=(128, 128)),
    "narrow_int4": schemes.SymmetricInt(
        4, group_size=GROUP_SIZE, scale_dtype=None, narrow_range=True
    ),
}
# These search for their scales, and are given an importance.
SEARCHES = {
    "searched_int4": schemes.SymmetricInt(
        4, group_size=GROUP_SIZE, scale_dtype=torch.bfloat16, search=True
    ),
    "searched_nvfp4_amax": schemes.NVFP4(search=True),
}
WITHOUT_PEERS = ("q4_0", *SEARCHES)
FORMATS |= SEARCHES
SCHEMES |= FORMATS
DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class Case:
    """One op, with the shape, the dtypes and the layout to time it on."""

    op: str  # "learned", or one of NORMS, FUSIONS, STATIC_QUANTIZERS, OBSERVERS and SCHEMES
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    # "" is contiguous. The other layouts are:
    #   "nchw": contiguous, but normalized over dimension 1.
    #   "channels_last": channels-last images, whose channels are dimension 1.
    #   "transposed": the input is a transposed matrix.
    #   "qkv": the input is the slice `qkv[:, 0]` of a tensor that holds three.
    #   "sliced": the input is the middle third of each row of a wider matrix.
    #   "views": the learned scale and zero point are vectors, passed as `vector[:, None]`.
    layout: str = ""
    # A norm's other dtypes. None stands for the input's dtype.
    residual_dtype: torch.dtype | None = None
    parameter_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    codes: bool = False  # whether to time `quantize`, which writes a scheme's codes and scales

    @property
    def name(self) -> str:
        shape = "x".join(map(str, self.shape))
        return (
            f"{'quantize ' * self.codes}{self.op} {shape} {self.precision} {self.layout}".rstrip()
        )

    @property
    def precision(self) -> str:
        forms = (
            ("{}", self.dtype),
            ("+{}", self.residual_dtype),
            (" to {}", self.out_dtype),
            (" with {} parameters", self.parameter_dtype),
        )
        return "".join(form.format(DTYPE_NAMES[dtype]) for form, dtype in forms if dtype)

    @property
    def dim(self) -> int | None:
        return 1 if self.layout == "nchw" else None

    @property
    def axis(self) -> int:
        return 1 if self.layout == "channels_last" else 0

    @property
    def width(self) -> int:
        return self.shape[1 if self.op == "group_norm_silu" else self.dim or -1]

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The dtype of the input, followed by that of the residual or the gate if there is one."""
        residual = (
            [self.residual_dtype or self.dtype] if self.op.startswith(("add", "gate")) else []
        )
        return [self.dtype, *residual]

    @property
    def output_dtypes(self) -> list[torch.dtype]:
        return [self.out_dtype or self.dtype, *self.dtypes[1:] * self.op.startswith("add")]

    @property
    def is_exact(self) -> bool:
        """Whether there is one right result to the last bit, as there is for a quantizer."""
        return self.op not in NORMS + FUSIONS

    @property
    def has_step(self) -> bool:
        return not self.codes and self.op not in FORMATS

    @property
    def keywords(self) -> list[str]:
        """The names of the tensors that a dynamic scheme takes beside its input."""
        return ["amax"] * self.op.endswith("_amax") + ["importance"] * (self.op in SEARCHES)

    @property
    def forward_bytes(self) -> int:
        if self.codes:
            found = quantize(
                torch.empty(self.shape, dtype=self.dtype, device="meta"), SCHEMES[self.op]
            )
            parts = found.codes, found.scales, found.zero_points
            return self._bytes(self.dtypes) + sum(t.nbytes for t in parts if t is not None)
        return self._bytes([*self.dtypes, *self.output_dtypes])

    @property
    def backward_bytes(self) -> int:
        """The bytes that a backward pass moves.

        It reads the incoming gradients and the saved input, and writes the input's gradient. A
        fused add writes a second gradient only if its two inputs differ in dtype.
        """
        if self.op.startswith("gate"):
            return self._bytes([*self.output_dtypes, *self.dtypes * 2])
        if self.op == "layer_norm_saving_output":
            return self._bytes([*self.output_dtypes * 2, self.dtype])
        return self._bytes([*self.output_dtypes, self.dtypes[-1], *set(self.dtypes)])

    def _bytes(self, dtypes: list[torch.dtype]) -> int:
        return math.prod(self.shape) * sum(dtype.itemsize for dtype in dtypes)

    def _noise(self, dtypes: list[torch.dtype], device: torch.device) -> tuple[Tensor, ...]:
        format = torch.channels_last if self.layout == "channels_last" else torch.contiguous_format
        return tuple(
            torch.empty(self.shape, dtype=dtype, device=device, memory_format=format).normal_()
            for dtype in dtypes
        )

    def grads(self, device: torch.device) -> tuple[Tensor, ...]:
        """Returns a dense incoming gradient for each output."""
        return self._noise(self.output_dtypes, device)

    def inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        x, *residual = self._noise(self.dtypes, device)
        if self.layout == "transposed":
            x = x.mT.contiguous().mT
        elif self.layout == "qkv":
            x = torch.stack([x, x, x], 1)[:, 0]
        elif self.layout == "sliced":
            x = x.repeat(1, 3)[:, self.width : 2 * self.width]
        return tuple(tensor.requires_grad_() for tensor in (x, *residual))

    def parameters(self, device: torch.device) -> tuple[Tensor, ...]:
        """Returns the operands that follow the inputs: weight and bias, qparams, or `keywords`."""
        if self.op in NORMS + FUSIONS:
            dtype = self.parameter_dtype or self.dtype
            shape = [self.shape[0], 1] * (self.op == "adaptive_layer_norm") + [self.width]
            found = [
                torch.randn(shape, dtype=dtype, device=device)
                for _ in range(1 if "rms" in self.op else 2)
            ]
            if self.op == "layer_norm_saving_output":
                # As in pretrained models, a few weights are too small to recover the input from the
                # output, so that the forward pass has to save those columns.
                found[0].abs_().add_(1)[::256] = 0
            return tuple(parameter.requires_grad_() for parameter in found)
        if self.keywords:
            importance = torch.rand(self.width, device=device) ** 4
            given = {"amax": torch.tensor(AMAX, device=device), "importance": importance}
            return tuple(given[name] for name in self.keywords)
        shapes = {
            "per_channel": (self.shape[self.axis],),
            "groups": (self.shape[0], math.ceil(self.width / GROUP_SIZE)),
            "learned": (self.shape[0],) if self.layout == "views" else (self.shape[0], 1),
        }
        if self.op not in shapes:
            return ()
        scale = SCALE * (0.5 + torch.rand(shapes[self.op], device=device))
        if self.op == "learned":
            return scale.requires_grad_(), torch.zeros_like(scale, requires_grad=True)
        return scale, torch.zeros_like(scale, dtype=torch.int32)


_BOTH = torch.bfloat16, torch.float32
_ONE_PASS = [op for op in FORMATS if op != "nvfp4"]
_GROUPED = [*_ONE_PASS, "dynamic_int4", "dynamic_min_max", "dynamic_fp8_int4"]
_STORED = [*_ONE_PASS, "dynamic_int8", "dynamic_int4", "dynamic_min_max", "dynamic_fp8"]
_IMAGES = (
    (64, 1280, 16, 16),
    (48, 640, 32, 32),
    (32, 320, 64, 64),
    (8, 256, 128, 128),
    (2, 256, 256, 256),
    (1, 128, 1024, 1024),
)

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
    Case("layer_norm", (256, 384, 14, 14), layout="nchw"),
    Case("layer_norm", (512, 768, 7, 7), layout="nchw"),
    Case("layer_norm", (16384, 1024), layout="transposed"),
    Case("rms_norm", (8192, 32, 128), layout="qkv"),
    Case("rms_norm", (262144, 128)),
    Case("rms_norm", (16384, 4096)),
    Case("rms_norm", (8192, 8192)),
    Case("rms_norm", (1024, 65536)),
    Case("add_layer_norm", (32768, 768)),
    Case("add_rms_norm", (16384, 4096)),
    Case("add_rms_norm", (16384, 4096), residual_dtype=torch.float32),
    *(
        Case(op, shape)
        for op in FUSIONS[:2]
        for shape in ((262144, 128), (65536, 1024), (16384, 4096))
    ),
    *(
        Case("adaptive_layer_norm", shape)
        for shape in ((4, 4608, 3072), (24, 1024, 1536), (128, 256, 1152))
    ),
    *(
        Case("group_norm_silu", shape, layout=layout)
        for layout in ("", "channels_last")
        for shape in _IMAGES
    ),
    Case("layer_norm_saving_output", (32768, 768)),
    Case("layer_norm_saving_output", (32768, 768), torch.float32, out_dtype=torch.bfloat16),
    Case("per_tensor", (8192, 8192), torch.float32),
    Case("per_tensor", (8192, 8192)),
    Case("per_tensor", (8192, 4096), layout="sliced"),
    Case("per_channel", (14336, 4096), torch.float32),
    Case("per_channel", (14336, 4096)),
    Case("per_channel", (4096, 14336), layout="transposed"),
    Case("per_channel", (128, 256, 56, 56), layout="channels_last"),
    Case("groups", (14336, 4096)),
    *(Case("learned", (14336, 4096), dtype, form) for dtype in _BOTH for form in ("", "views")),
    *(Case(op, (64, 256, 56, 56), torch.float32) for op in OBSERVERS),
    Case("dynamic_int8", (16384, 4096)),
    Case("dynamic_int4", (14336, 4096)),
    Case("dynamic_min_max", (14336, 4096)),
    Case("dynamic_fp8", (16384, 4096)),
    Case("dynamic_fp8_int4", (14336, 4096)),
    *(Case(op, (14336, 4096), dtype) for op in FORMATS for dtype in _BOTH),
    *(Case(op, (14336, 4096), dtype, "transposed") for op in _GROUPED for dtype in _BOTH),
    *(Case(op, (14336, 4096), dtype, codes=True) for op in _STORED for dtype in _BOTH),
]

CPU_CASES = [
    Case(op, (4096, 1024), dtype)
    for op in ("layer_norm", "rms_norm", *STATIC_QUANTIZERS, "learned", "observing", *SCHEMES)
    for dtype in _BOTH
] + [Case(op, (4096, 1024), dtype, codes=True) for op in FORMATS for dtype in _BOTH]
