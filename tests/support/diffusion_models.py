"""Tiny forms of the models of diffusers, each with a function that runs it."""

import torch

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_AXES = 4, 4, 8
_UNET = {
    "block_out_channels": (32, 64),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 16,
    "layers_per_block": 1,
}
_XL = {
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 32,
}
_WAN_VAE = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
_IMAGES, _VIDEOS, _TOKENS = (2, 4, 8, 8), (2, 4, 2, 8, 8), (2, 16, 4)
# For each model: its class, its settings, the shape of its input, and its other arguments.
MODELS = {
    "sd1": ("UNet2DConditionModel", _UNET, _IMAGES, "timestep encoder_hidden_states"),
    "sdxl": (
        "UNet2DConditionModel",
        _UNET | _XL,
        _IMAGES,
        "timestep encoder_hidden_states added_cond_kwargs",
    ),
    "sd3": (
        "SD3Transformer2DModel",
        {"in_channels": 4, "num_layers": 2, "joint_attention_dim": 16, "qk_norm": "rms_norm"}
        | {"caption_projection_dim": 32, "pooled_projection_dim": 8, "dual_attention_layers": (0,)}
        | _HEADS,
        _IMAGES,
        "timestep encoder_hidden_states pooled_projections",
    ),
    "dit": (
        "DiTTransformer2DModel",
        {"num_layers": 2, "sample_size": 8, **_HEADS},
        _IMAGES,
        "timestep class_labels",
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        {"num_layers": 2, "sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16}
        | _HEADS,
        _IMAGES,
        "timestep encoder_hidden_states",
    ),
    "flux": (
        "FluxTransformer2DModel",
        {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 16}
        | {"pooled_projection_dim": 8, "axes_dims_rope": _AXES, **_HEADS},
        _TOKENS,
        "timestep encoder_hidden_states pooled_projections img_ids txt_ids",
    ),
    "wan": (
        "WanTransformer3DModel",
        {"in_channels": 4, "text_dim": 16, "ffn_dim": 32, "num_layers": 2, **_HEADS},
        _VIDEOS,
        "timestep encoder_hidden_states",
    ),
    "qwen-image": (
        "QwenImageTransformer2DModel",
        {"in_channels": 4, "num_layers": 2, "joint_attention_dim": 16, "axes_dims_rope": _AXES}
        | _HEADS,
        _TOKENS,
        "timestep encoder_hidden_states img_shapes",
    ),
    "hunyuan-video": (
        "HunyuanVideoTransformer3DModel",
        {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
        | {"text_embed_dim": 16, "pooled_projection_dim": 8, "rope_axes_dim": _AXES, **_HEADS},
        _VIDEOS,
        "timestep encoder_hidden_states encoder_attention_mask pooled_projections guidance",
    ),
    "vae": ("AutoencoderKL", {"block_out_channels": (32,)}, (2, 3, 8, 8), ""),
    "wan-vae": ("AutoencoderKLWan", _WAN_VAE, (1, 3, 5, 16, 16), ""),
    "qwen-image-vae": ("AutoencoderKLQwenImage", _WAN_VAE, (1, 3, 1, 16, 16), ""),
    "hunyuan-video-vae": (
        "AutoencoderKLHunyuanVideo",
        {"block_out_channels": (8,) * 4, "norm_num_groups": 2, "layers_per_block": 1},
        (1, 3, 5, 16, 16),
        "",
    ),
}


def build(name, device="cpu"):
    """Returns the model in float32, and a function that takes such a model and runs it."""
    import diffusers

    kind, settings, shape, names = MODELS[name]
    torch.manual_seed(0)
    model = getattr(diffusers, kind)(**settings).to(device).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    with torch.device(device):
        x, pooled = torch.randn(shape), torch.randn(2, 8)
        arguments = {
            "timestep": torch.tensor([0.3, 0.7]),
            "guidance": torch.tensor([3.0, 4.0]),
            "class_labels": torch.tensor([1, 2]),
            "encoder_hidden_states": torch.randn(2, 7, 16),
            "encoder_attention_mask": torch.ones(2, 7),
            "pooled_projections": pooled,
            "added_cond_kwargs": {"text_embeds": pooled, "time_ids": torch.rand(2, 6)},
            "img_ids": torch.rand(16, 3),
            "txt_ids": torch.rand(7, 3),
            "img_shapes": [(1, 4, 4)] * 2,
        }
    return model, lambda model: model(x, **{key: arguments[key] for key in names.split()})[0]
