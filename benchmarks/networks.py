"""Builds the models of the jobs, with random weights and random inputs.

A builder takes the shape of the main input, and the model's settings as keywords. It returns the
model and the arguments of its `forward`, on torch's default device and in torch's default dtype.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Shape = tuple[int, ...]
Network = tuple[nn.Module, tuple[Tensor, ...]]

TEXT_TOKENS = 512  # the length of the prompt in Flux and Wan


def language_model(
    shape: Shape, kind: str, lora_rank: int = 0, has_head: bool = False, **settings: Any
) -> Network:
    """Builds a model of transformers. `kind` is a name such as "Llama"."""
    import transformers

    config = getattr(transformers, f"{kind}Config")(**settings)
    auto = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    model = auto.from_config(config, dtype=torch.get_default_dtype())
    model = with_lora(model, lora_rank) if lora_rank else model
    return model, (torch.randint(config.vocab_size, shape),)


def with_lora(model: Any, rank: int) -> nn.Module:
    import peft

    adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    adapted: nn.Module = peft.get_peft_model(model, adapters)
    return adapted


def vision_model(shape: Shape, kind: str, **settings: Any) -> Network:
    import timm

    return timm.create_model(kind, **settings), (torch.randn(shape),)


def _from_diffusers(kind: str, **settings: Any) -> Any:
    import diffusers

    return getattr(diffusers, kind)(**settings)


def vae_decoder(shape: Shape, block_out_channels: Shape) -> Network:
    whole = _from_diffusers(
        "AutoencoderKL",
        down_block_types=["DownEncoderBlock2D"] * len(block_out_channels),
        up_block_types=["UpDecoderBlock2D"] * len(block_out_channels),
        block_out_channels=block_out_channels,
        layers_per_block=2,
    )
    return whole.decoder, (torch.randn(shape),)


def unet(shape: Shape, **settings: Any) -> Network:
    model = _from_diffusers("UNet2DConditionModel", cross_attention_dim=768, **settings)
    return model, (torch.randn(shape), torch.arange(shape[0]), torch.randn(shape[0], 77, 768))


def wan(shape: Shape, **settings: Any) -> Network:
    model = _from_diffusers("WanTransformer3DModel", **settings)
    text = torch.randn(shape[0], TEXT_TOKENS, model.config.text_dim)
    return model, (torch.randn(shape), torch.ones(shape[0]), text)


def flux(shape: Shape, **settings: Any) -> Network:
    """Builds Flux. `shape` has the batch size, and the height and the width in tokens."""
    model = _from_diffusers("FluxTransformer2DModel", **settings)
    config, (batch, height, width) = model.config, shape
    image_positions = torch.cartesian_prod(*map(torch.arange, (1, height, width))).float()
    return model, (
        torch.randn(batch, height * width, config.in_channels),
        torch.randn(batch, TEXT_TOKENS, config.joint_attention_dim),
        torch.randn(batch, config.pooled_projection_dim),
        torch.rand(batch),
        image_positions,
        image_positions.new_zeros(TEXT_TOKENS, 3),
    )


def dit(shape: Shape, **settings: Any) -> Network:
    model = _from_diffusers("DiTTransformer2DModel", sample_size=shape[-1], **settings)
    timesteps, labels = torch.randint(1000, (2, shape[0]))
    return model, (torch.randn(shape), timesteps, labels)


def sd3(shape: Shape, num_attention_heads: int, **settings: Any) -> Network:
    model = _from_diffusers(
        "SD3Transformer2DModel",
        num_attention_heads=num_attention_heads,
        caption_projection_dim=64 * num_attention_heads,
        **settings,
    )
    text = torch.randn(shape[0], 333, model.config.joint_attention_dim)
    pooled = torch.randn(shape[0], model.config.pooled_projection_dim)
    return model, (torch.randn(shape), text, pooled, torch.rand(shape[0]))


class GatedBlock(nn.Module):
    """Qwen3-Next's gated norm, with the projections around it."""

    def __init__(self, width: int) -> None:
        from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

        super().__init__()
        self.values, self.gates = (nn.Linear(width, 2 * width, False) for _ in range(2))
        self.norm, self.out = Qwen3NextRMSNormGated(128), nn.Linear(2 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.norm(self.values(x).view(-1, 128), self.gates(x).view(-1, 128))
        output: Tensor = self.out(heads.view(len(x), -1))
        return output


def gated_block(shape: Shape) -> Network:
    return GatedBlock(shape[-1]), (torch.randn(shape),)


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


class _InSeries(nn.Module):
    """Two blocks in a row, so that a norm can fuse with the end of the block before it."""

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.second(self.first(x))
        return output


def two_blocks(shape: Shape, kind: type[TransformerBlock | ConvNeXtBlock], norm: str) -> Network:
    blocks = (kind(shape[-1], getattr(nn, norm)) for _ in range(2))
    return _InSeries(*blocks), (torch.randn(shape, requires_grad=True),)
