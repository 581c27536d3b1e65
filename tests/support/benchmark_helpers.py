"""Shrinks the benchmark's jobs and cases, so that the CPU can run each of them in a moment."""

import dataclasses

from benchmarks import cases, networks

_TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 9}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_ONE_HEAD = {"num_attention_heads": 1, "num_layers": 2}
# For each builder, a small shape and the settings to replace.
_SMALL = {
    networks.language_model: ((1, 4), _TEXT),
    networks.vae_decoder: ((1, 4, 2, 2), {"block_out_channels": (32,)}),
    networks.unet: ((2, 4, 8, 8), {"block_out_channels": (32,) * 4, "layers_per_block": 1}),
    networks.wan: ((1, 16, 1, 4, 4), _ONE_HEAD | {"ffn_dim": 8, "text_dim": 8}),
    networks.flux: ((1, 2, 2), _ONE_HEAD | {"num_single_layers": 1, "joint_attention_dim": 8}),
    networks.dit: ((2, 4, 4, 4), _ONE_HEAD),
    networks.sd3: ((1, 16, 4, 4), _ONE_HEAD | {"joint_attention_dim": 8}),
    networks.gated_block: ((4, 64), {}),
}
_SMALL_VISION = {
    "convnext": {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)},
    "swin": {"depths": (1, 1, 1, 1), "embed_dim": 6, "img_size": 32},
    "vit": {"depth": 1, "embed_dim": 48, "img_size": 32},
    "eva02": {"depth": 1, "embed_dim": 96, "img_size": 32},
}


def small_job(job):
    if job.build is networks.two_blocks:
        shape, settings = (2,) * (len(job.shape) - 1) + (64,), {}
    elif job.build is networks.vision_model:
        shape, settings = (1, 3, 32, 32), _SMALL_VISION[job.settings["kind"].partition("_")[0]]
    else:
        shape, settings = _SMALL[job.build]
    if "num_experts" in job.settings:
        settings = settings | {"num_experts": 8, "moe_intermediate_size": 32}
    if "num_local_experts" in job.settings:
        settings = settings | {"num_local_experts": 8}
    return dataclasses.replace(job.with_settings(**settings), shape=shape)


def small_case(case):
    largest = 128 if case.op in cases.SCHEMES else 32 if "group_norm" in case.op else 8
    return dataclasses.replace(case, shape=tuple(min(size, largest) for size in case.shape))
