"""Tiny models of transformers that vLLM can build, and their files as they would be published."""

import re
import zlib

import torch
from architectures import tiny
from qat_helpers import load
from safetensors.torch import load_file, save_file

from torch_ops import qat

WIDTH = 256  # vLLM pads narrower experts for some kernels, and has no kernel for them under others.
_SIZES = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2}
_TOWER = _SIZES | {"num_attention_heads": 2, "image_size": 64, "patch_size": 16}
_TEXT = _SIZES | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": WIDTH // 2}
_TEXT |= {"vocab_size": 160, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA4 = {"interleave_moe_layer_step": 2, "moe_layers": [1], "num_local_experts": 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [32, 16, 16]}
_GLM = _TEXT | {"rope_parameters": _ROPE | {"mrope_section": [16, 8, 8]}}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
_CLIP = {"vision_config": _TOWER, "vision_feature_layer": -1}  # vLLM drops any later layers.
# vLLM needs these settings, which published configs have, although transformers does without them.
_SETTINGS = {
    "cohere2_vision": {"alignment_intermediate_size": 2 * WIDTH},
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "falcon": {"new_decoder_architecture": True, "ffn_hidden_size": 4 * WIDTH},
    "glm4_moe": {"head_dim": WIDTH // 2},
    "glm4v": {"text_config": _GLM},
    "glm4v_moe": {"text_config": _GLM | _EXPERTS | {"n_routed_experts": 4, "use_qk_norm": False}},
    "glm_ocr": {"text_config": _GLM},
    "llama4_text": _LLAMA4,
    "llama4": {
        "text_config": _TEXT | _LLAMA4 | {"intermediate_size_mlp": WIDTH},
        "vision_config": _TOWER
        | dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], WIDTH)
        | {"intermediate_size": 4 * WIDTH},
    },
    "llava": _CLIP,
    "llava_next_video": _CLIP,
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "minicpm_ocr": {"tie_word_embeddings": False},
    "qwen3_vl_moe": {
        "text_config": _TEXT
        | _EXPERTS
        | {"rope_parameters": _ROPE, "norm_topk_prob": True, "num_experts": 4}
    },
}
# A new model of these lacks a prefix that the published tensors of its vision tower have.
_PREFIXED_TOWERS = "cohere2_vision", "gemma3", "llava", "llava_next_video", "llava_onevision"
_PREFIXED_TOWERS += ("paligemma",)


def save(model, folder):
    """Writes an unquantized checkpoint, with the names and the layout of the published ones."""
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(file := folder / "model.safetensors").items():
        if model.config.model_type in _PREFIXED_TOWERS:
            name = re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
        if model.config.model_type == "qwen3_vl_moe" and ".experts." in name:
            tensor = tensor.mT
        tensors[name] = tensor.contiguous().clone()
    save_file(tensors, file, {"format": "pt"})


def pretrained(model_type, folder, dtype=torch.bfloat16, **options):
    """Returns a model that has been loaded from `folder`, and so keeps its published names."""
    model = tiny(model_type, dtype, WIDTH, **_SETTINGS.get(model_type, {}) | options)
    if model_type == "xlm-roberta":  # vLLM takes it for an embedding model, which has a pooler.
        model = type(model.base_model)._from_config(model.config, dtype=dtype)
    save(model, folder)
    return load(folder, type(model))


def calibrate(model):
    """Sets NVFP4's running maxima as training would, and returns the tensor scales that they give.

    Layers with one parent get one maximum, since those that a server fuses have one input.
    """
    scales = set()
    for name, layer in model.named_modules():
        for running in layer.running_maxima() if qat.layers.preparation_of(layer) else ():
            running.fill_(21 * 2 ** (zlib.crc32(name.rpartition(".")[0].encode()) % 4))
            scales.add(2688 / running.item())
    return scales
