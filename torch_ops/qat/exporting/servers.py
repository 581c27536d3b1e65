"""What vLLM's code for each architecture asks of a checkpoint, beyond the format itself.

Nothing in transformers tells these things. They hold for vLLM 0.36, and `make vllm` checks them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.formats import Matrix
from torch_ops.qat.modules import wrappers

# These architectures can look up the rows of a packed embedding.
_PACKED_EMBEDDINGS = {
    *("deepseek_v3", "gemma", "gemma3_text", "llama", "olmo2", "olmo3", "phi3", "smollm3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_vl"),
}

# vLLM always uses the embedding of these architectures as their output layer.
_ALWAYS_TIED = {"bloom", "gemma2", "lfm2_moe", "whisper"}

# vLLM cannot load these layers packed. Nearly all of them it builds without any quantization.
_PLAIN_LAYERS = {
    "audioflamingo3": "audio_tower|multi_modal_projector",
    "bert": r"cls\.predictions",
    "blip-2": "qformer|language_projection",
    "bloom": "query_key_value",
    "clip": "(text|visual)_projection",
    "cohere2_vision": "multi_modal_projector",
    "glmasr": r"audio_tower\..*k_proj",
    "internvl": "vision_tower|multi_modal_projector",
    "llama4": "vision_model|multi_modal_projector",
    "mistral3": "patch_merger",
    "paddleocr_vl": "mlp_AR",
    "paligemma": "multi_modal_projector",
    "qwen2_audio": "audio_tower|multi_modal_projector",
    **dict.fromkeys(["falcon_h1", "gpt_oss", "mamba2", "opt", "qwen3_next"], "lm_head"),
    **dict.fromkeys(["granite_speech", "granite_speech_plus"], "^(encoder|projector)"),
    **dict.fromkeys(["llava_next_video", "llava_onevision"], "multi_modal_projector"),
    **dict.fromkeys(["minicpm_ocr", "minicpmv4_6", "minicpmv4_7"], r"merger\.(mlp|linear)"),
    **dict.fromkeys(["siglip", "siglip2"], r"text_model\.head|patch_embedding"),
}

# vLLM reorders the rows of these layers as it loads them, but not their tiles or zero points.
_REORDERED_LAYERS = {"falcon": "query_key_value", "llama4_text": "[qk]_proj"}

# vLLM looks these layers up in a config under the empty name. It thus treats them all alike, and
# finds their recipe only if that is the one of all linear layers.
_NAMELESS_LAYERS = {"minicpm3": "q_a_proj"}

# vLLM looks these layers up in a config under other names than the files give them. Each pattern
# is matched against the whole name.
_GLM_VISION = {
    r"(.*visual\..*\.qkv)": r"\1_proj",
    r"(.*visual\..*)\.(gate|up)_proj": r"\1.gate_up_proj",
}
_BERT = {r"(.*\.attention)\.self\.(query|key|value)": r"\1.output.qkv_proj"}
_ALIASES = {
    "blip-2": {r"vision_model(\..*)": r"\1"},
    "falcon_h1": {r"(.*)\.self_attn(\..*)": r"\1\2"},
    # As plain names, these would be renamed along with the tensors.
    "gpt_oss": {r"(.*)\.experts\.0\.down_proj": r"re:\1.experts.0.(down_proj)"},
    "paddleocr_vl": {r"model\.layers\..*": r"re:(\g<0>)$"},
    "llava_onevision": {r"(vision_tower\..*)\.[qkv]_proj": r"\1.qkv_proj"},
    "paligemma": {r"language_model\.(model\..*)": r"\1"},
    "whisper": {
        r"model(\.\w+\.layers\.\d+)(\.\w+_attn\..*)": r"\1.layers\2",
        r"model(\.\w+\.layers\.\d+)(\.fc\d)": r"\1.layers.mlp\2",
    },
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], _BERT),
    **dict.fromkeys(["glm4v", "glm4v_moe", "glm_ocr"], _GLM_VISION),
}


def _is_listed(table: Mapping[str, str], config: Any, name: str) -> bool:
    return config.model_type in table and bool(re.search(table[config.model_type], name))


def looks_up_codes(model: Any) -> bool:
    """Tells whether a server can take the embeddings of this model packed."""
    return not wrappers.is_pretrained(model) or model.config.model_type in _PACKED_EMBEDDINGS


def notes_on(model: Any) -> list[str]:
    """Returns what the user must be told because no checkpoint could make vLLM serve the model."""
    if model.config.model_type not in _ALWAYS_TIED or model.config.tie_word_embeddings:
        return []
    return [
        "vLLM cannot serve this export, because it always ties the output layer of this "
        "architecture to the embedding, and this model has them apart."
    ]


def _heights_of_parts(name: str, matrix: Matrix) -> list[int]:
    """Splits a matrix that holds several projections, such as q, k and v, as vLLM does."""
    layer, (height, width) = name.removesuffix(".weight").rpartition(".")[2], matrix.shape
    if layer in ("qkv_proj", "c_attn", "query_key_value", "qkv") and height > width:
        return [width, (height - width) // 2, (height - width) // 2]
    return [height // 2] * 2 if layer in ("gate_up_proj", "in_proj_ba") else [height]


def objection(model: Any, fused: Mapping[str, Matrix]) -> str | None:
    """Says why vLLM could not load a layer packed, given the matrices that it joins, in order."""
    matrix = next(iter(fused.values()))
    if any(_is_listed(_PLAIN_LAYERS, model.config, each) for each in fused):
        return "vLLM cannot load these layers of this model packed"
    tile_rows = matrix.recipe.weights._spec().tile_rows or 1
    heights = [height for each in fused.items() for height in _heights_of_parts(*each)]
    if any(height % tile_rows for height in heights[:-1]):
        return "vLLM fuses them, and their parts do not fill whole tiles"
    if tile_rows > 1 or "zero_points" in matrix.parts:
        text_config = model.config.get_text_config()
        if any(_is_listed(_REORDERED_LAYERS, text_config, name) for name in fused):
            return "vLLM would move their rows away from their scales or zero points"
    return None


def nameless_weights(snapshot: Snapshot) -> dict[str, str]:
    """Returns the weights that must stay unpacked since vLLM has no name for them, and says so."""
    config = snapshot.model.config
    keys = {key for key in snapshot.tensors if _is_listed(_NAMELESS_LAYERS, config, key)}
    rounded = keys & snapshot.weights.keys()
    if rounded == {key for key in keys if key.endswith("weight")} and len(snapshot.recipes) == 1:
        return {}
    return dict.fromkeys(rounded, "vLLM cannot tell these layers apart, or give them a recipe")


def aliases(model: Any, layer: str, is_packed: bool) -> Iterator[str]:
    """Yields the other names under which vLLM looks for a layer of the files in a config."""
    model_type = model.config.model_type if wrappers.is_pretrained(model) else ""
    for pattern, template in _ALIASES.get(model_type, {}).items():
        if match := re.fullmatch(pattern, layer):
            yield match.expand(template)
    if model_type in _NAMELESS_LAYERS and not is_packed and _NAMELESS_LAYERS[model_type] in layer:
        yield "re:^$"
    if model_type == "falcon_h1" and (match := re.fullmatch(r".*\.(\d+)\.mamba\.(.*)", layer)):
        # It numbers the state-space layers on from the attention layers beside them.
        yield f"model.{int(match[1]) + model.config.num_hidden_layers}.mixer.{match[2]}"


def takes_transposed(owner: Module | None) -> bool:
    """Tells whether vLLM expects a module's unpacked weights the other way round than it has them.

    Qwen3-VL-MoE is published with transposed experts, but transformers does not save them so.
    """
    return type(owner).__name__ == "Qwen3VLMoeTextExperts"
