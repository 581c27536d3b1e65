"""Times diffusion models, a gated norm and a ViT with `save_memory`, against the stock models."""

import functools
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_ops
from benchmarks.models import IMAGES, Figures, Step, measure_steps, step_of

# A model, and the function that runs one step of it.
Job = tuple[Any, Step]


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def vae(format: torch.memory_format) -> Job:
    """Builds Stable Diffusion's VAE decoder, to decode one image of 1024 by 1024 pixels."""
    import diffusers

    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    whole: Any = diffusers.AutoencoderKL
    model = whole(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2).decoder
    model.eval().to(torch.bfloat16, memory_format=format)
    latent = _noise(1, 4, 128, 128).contiguous(memory_format=format)
    return model, torch.no_grad()(lambda: model(latent))


def unet() -> Job:
    """Builds the UNet of Stable Diffusion 1, to train on 16 latents of 64 by 64."""
    import diffusers

    kind: Any = diffusers.UNet2DConditionModel
    model = kind(cross_attention_dim=768).to(torch.bfloat16, memory_format=torch.channels_last)
    latent = _noise(16, 4, 64, 64).contiguous(memory_format=torch.channels_last)
    others = torch.arange(16), _noise(16, 77, 768)
    return model, step_of(model, lambda: model(latent, *others).sample)


def wan() -> Job:
    """Builds six blocks of the video model Wan 1.3B, to train on 7,800 tokens."""
    import diffusers

    kind: Any = diffusers.WanTransformer3DModel
    model = kind(num_attention_heads=12, ffn_dim=8960, num_layers=6).to(torch.bfloat16)
    operands = _noise(1, 16, 5, 60, 104), torch.ones(1), _noise(1, 512, 4096)
    return model, step_of(
        model, sdpa_kernel(SDPBackend.FLASH_ATTENTION)(lambda: model(*operands).sample)
    )


def gated_block() -> Job:
    """Builds Qwen3-Next's gated norm with the projections around it, to train on 8,192 tokens."""
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.values, self.gates = (torch.nn.Linear(2048, 4096, False) for _ in range(2))
            self.norm, self.out = Qwen3NextRMSNormGated(128), torch.nn.Linear(4096, 2048, False)

        def forward(self, x: torch.Tensor) -> Any:
            heads = self.norm(self.values(x).view(-1, 128), self.gates(x).view(-1, 128))
            return self.out(heads.view(-1, 4096))

    model, x = Block().to(torch.bfloat16), _noise(8192, 2048)
    return model, step_of(model, lambda: model(x))


def vit() -> Job:
    import timm

    model, images = timm.create_model("vit_base_patch16_224"), torch.randn(IMAGES)
    return model, step_of(model, torch.autocast("cuda", torch.bfloat16)(lambda: model(images)))


def _step(
    job: Callable[[], Job], device: torch.device, options: Any, compiled: bool = False
) -> Step:
    with device:
        model, step = job()
    if options is not None:
        torch_ops.accelerate(model, **options)
    if compiled:
        model.compile()
    return step


_PAIR: dict[str, Any] = {"stock": None, "torch_ops": {}}
_NARROW = {"low_precision_norms": True}
# For each job: the package that it needs, its builder, and each contender's options for
# `accelerate`. A contender with None is not accelerated.
JOBS: dict[str, tuple[str, Callable[[], Job], dict[str, Any]]] = {
    "vae, channels-last": ("diffusers", functools.partial(vae, torch.channels_last), _PAIR),
    "vae, nchw": ("diffusers", functools.partial(vae, torch.contiguous_format), _PAIR),
    "gated block": ("transformers", gated_block, _PAIR),
    "unet": ("diffusers", unet, _PAIR),
    "wan": ("diffusers", wan, _PAIR),
    "vit, save_memory": (
        "timm",
        vit,
        {"stock": None, "without": _NARROW, "torch_ops": _NARROW | {"save_memory": True}},
    ),
}
COMPILED = list(JOBS)[:3]


def measure_diffusion(
    device: torch.device, wanted: re.Pattern[str], compiled: bool
) -> Iterator[tuple[str, Figures]]:
    for name, (package, job, contenders) in JOBS.items():
        if not wanted.search(name):
            continue
        if not importlib.util.find_spec(package):
            print(f"{name}: skipped, because it needs {package}", file=sys.stderr)
            continue
        print(name, file=sys.stderr, flush=True)
        builders = {
            f"{who}{', compiled' * compiles}": functools.partial(
                _step, job, device, options, compiles
            )
            for compiles in ((False, True) if compiled and name in COMPILED else (False,))
            for who, options in contenders.items()
        }
        yield name, measure_steps(builders)
