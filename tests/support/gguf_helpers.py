"""Tiny models of each architecture that `export_gguf` knows, and GGUF files to pass as `like`.

Llama.cpp's converter is not part of any package, so `convert` does its work for these models. It
shares no code and no table with torch_ops. The tests in tests/readers/ check it against llama.cpp.
"""

import copy
import re
import warnings

import numpy as np
import pytest
import torch

from torch_ops import qat

gguf = pytest.importorskip("gguf")
transformers = pytest.importorskip("transformers")

# The vocabulary is odd, and no two of the widths are equal.
SIZES = {"vocab_size": 301, "hidden_size": 192, "num_hidden_layers": 2, "num_attention_heads": 3}
SIZES |= {"max_position_embeddings": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"initializer_range": 0.06}
DENSE = {"intermediate_size": 320, "num_key_value_heads": 1, "rope_theta": 500.0}
WIDE = DENSE | {"head_dim": 128}  # The heads together are wider than the model.
MIXTURE = DENSE | {"num_experts_per_tok": 2}
GEMMA = WIDE | {"query_pre_attn_scalar": 128, "sliding_window": 16}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
GRANITE |= {"residual_multiplier": 0.5, "logits_scaling": 2.0}
SHORT = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"long_factor": [1 + n / 8 for n in range(32)], "short_factor": [1.0] * 32}
# For each case: transformers' model type, llama.cpp's architecture, and the config.
CASES = {
    "llama": ("llama", "llama", DENSE | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama", DENSE | {"rope_scaling": LLAMA3 | SHORT}),
    "mistral": ("mistral", "llama", WIDE | {"sliding_window": None}),
    "mixtral": ("mixtral", "llama", MIXTURE | {"num_local_experts": 3}),
    "smollm3": ("smollm3", "smollm3", DENSE | {"num_hidden_layers": 4}),
    "granite": ("granite", "granite", DENSE | GRANITE),
    "granitemoe": ("granitemoe", "granitemoe", MIXTURE | GRANITE | {"num_local_experts": 3}),
    "qwen2": ("qwen2", "qwen2", DENSE),
    "qwen3": ("qwen3", "qwen3", WIDE),
    "yarn": ("qwen3", "qwen3", WIDE | {"rope_scaling": {"type": "yarn", "factor": 4.0} | SHORT}),
    "qwen2_moe": (
        "qwen2_moe",
        "qwen2moe",
        MIXTURE
        | {"num_experts": 3, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        "qwen3moe",
        MIXTURE | {"num_experts": 3, "moe_intermediate_size": 64, "norm_topk_prob": True},
    ),
    "gemma": ("gemma", "gemma", WIDE),
    "gemma2": ("gemma2", "gemma2", GEMMA),
    "gemma3_text": (
        "gemma3_text",
        "gemma3",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", "phi3", DENSE),
    "longrope": ("phi3", "phi3", DENSE | SHORT | {"rope_scaling": {"type": "longrope"} | LONG}),
    "olmo2": ("olmo2", "olmo2", DENSE),
    "olmoe": ("olmoe", "olmoe", MIXTURE | {"num_experts": 3, "num_key_value_heads": 3}),
    "gpt2": ("gpt2", "gpt2", {}),
    "gpt_oss": ("gpt_oss", "gpt-oss", MIXTURE | {"num_local_experts": 3, "sliding_window": 16}),
}
ARCHITECTURES = {model_type: name for model_type, name, _ in CASES.values()}

_NAMES = {
    r"(embed_tokens|wte)": "token_embd",
    r"wpe": "position_embd",
    r"(norm|ln_f)": "output_norm",
    r"lm_head": "output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"(self_attn\.qkv_proj|attn\.c_attn)": "attn_qkv",
    r"(self_attn\.o_proj|attn\.c_proj)": "attn_output",
    r"self_attn\.sinks": "attn_sinks",
    r"(input_layernorm|ln_1)": "attn_norm",
    r"(pre_feedforward_layernorm|post_attention_layernorm|ln_2)": "ffn_norm",
    r"post_feedforward_layernorm": "post_ffw_norm",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.(gate_up_proj|c_fc)": "ffn_up",
    r"mlp\.c_proj": "ffn_down",
    r"\w+\.(gate|router)": "ffn_gate_inp",
    r"\w+\.experts\.(gate_up|down)_proj": r"ffn_\1_exps",
    r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
}


def config_of(case, **options):
    model_type, _, settings = CASES[case]
    return transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(SIZES | settings | options)
    )


def build(case="llama", dtype=torch.float32, **options):
    return varied(transformers.AutoModelForCausalLM.from_config(config_of(case, **options)), dtype)


@torch.no_grad()
def varied(model, dtype=torch.float32):
    """Gives the biases and the norms values that matter."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("bias"):
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.to(dtype).eval()


def tensors_of(model):
    """Returns the tensors of a stock model in float32, as llama.cpp wants them."""
    config, found = model.config.get_text_config(), {}
    name = ARCHITECTURES[config.model_type]
    is_tied = model.lm_head.weight.equal(model.get_input_embeddings().weight)
    for key, tensor in model.state_dict().items():
        if "vision" in key or "projector" in key:
            continue
        pattern = r"(?:(?:model|language_model|transformer)\.)*(?:\w+\.(\d+)\.)?(.*?)"
        layer, module, kind = re.fullmatch(pattern + r"(?:[._](weight|bias))?", key).groups()
        part = next(m.expand(to) for p, to in _NAMES.items() if (m := re.fullmatch(p, module)))
        if module == "post_attention_layernorm" and name in (
            "gemma2",
            "gemma3",
            "olmo2",
            "gpt-oss",
        ):
            part = "post_attention_norm"
        tensor, kind = tensor.float().cpu(), kind or "weight"
        if name.startswith("gemma") and part.endswith("norm"):
            tensor = tensor + 1
        if name in ("llama", "granite", "granitemoe", "smollm3") and part in ("attn_q", "attn_k"):
            heads = config.num_attention_heads if part == "attn_q" else config.num_key_value_heads
            tensor = torch.cat(
                [torch.stack(h.chunk(2), 1).flatten(0, 1) for h in tensor.chunk(heads)]
            )
        if tensor.ndim == {"gpt2": 2, "gpt-oss": 3}.get(name) and layer:
            tensor = tensor.mT
        parts = {part: tensor}
        if part == "ffn_gate_up_exps":
            halves = (tensor[:, ::2], tensor[:, 1::2]) if name == "gpt-oss" else tensor.chunk(2, 1)
            parts = dict(zip(("ffn_gate_exps", "ffn_up_exps"), halves, strict=True))
        if part == "output" and is_tied and name not in ("olmo2", "olmoe", "qwen2moe", "gpt-oss"):
            continue
        prefix = f"blk.{layer}." if layer else ""
        found |= {f"{prefix}{part}.{kind}": value for part, value in parts.items()}
    return found | _rope_tensors(config)


def _rope_of(config):
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def _rope_tensors(config):
    rope = _rope_of(config)
    if rope.get("rope_type") == "longrope":
        return {
            f"rope_factors_{n}.weight": torch.tensor(rope[f"{n}_factor"]) for n in ("long", "short")
        }
    if rope.get("rope_type") != "llama3":
        return {}
    periods = 2 * torch.pi * rope["rope_theta"] ** (torch.arange(0, 64, 2) / 64)
    turns = rope["original_max_position_embeddings"] / periods
    kept = ((turns - 1) / 3).clamp(0, 1)
    return {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope["factor"])}


def _describe(writer, config):
    heads, rope = config.num_attention_heads, _rope_of(config)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_head_count(heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    optional = {
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "layer_norm_epsilon": writer.add_layer_norm_eps,
        "num_experts_per_tok": writer.add_expert_used_count,
        "num_experts"
        if hasattr(config, "num_experts")
        else "num_local_experts": writer.add_expert_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    for attribute, add in optional.items():
        if value := getattr(config, attribute, None):
            add(value)
    if config.model_type == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if rope:
        writer.add_rope_freq_base(rope["rope_theta"])
    if rope.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope.get("rope_type") in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(length := rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "longrope":
        stretch = config.max_position_embeddings / length
        writer.add_rope_scaling_attn_factors(float(np.sqrt(1 + np.log(stretch) / np.log(length))))


def _add_bytes_as_tokens(writer, count):
    """Adds a tokenizer that has a token for each byte, and gives byte n the number n + 3."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [2, 3, 3] + [6] * 256 + [5] * (count - len(tokens))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[PAD{n}]" for n in range(len(tokens), count)])
    writer.add_token_types(types)
    writer.add_token_scores([0.0] * count)
    writer.add_add_space_prefix(False)


def convert(model, path, edit=None, tokens=None, add_tokenizer=_add_bytes_as_tokens):
    """Writes a stock model in float32. `edit` may change the writer and the tensors first."""
    config = model.config.get_text_config()
    writer, tensors = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type]), tensors_of(model)
    tensors["token_embd.weight"] = tensors["token_embd.weight"][:tokens]
    _describe(writer, config)
    add_tokenizer(writer, tokens or config.vocab_size)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    if edit:
        edit(writer, tensors)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """Returns the values of a file's tensors, with NVFP4's scales applied, and their types."""
    tensors = gguf.GGUFReader(path).tensors
    values = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}
    for name in [name for name in values if name.endswith(".scale")]:
        scale, weight = values.pop(name), values[name.replace(".scale", ".weight")]
        weight *= scale.view(-1, *[1] * (weight.ndim - 1))
    return values, {t.name: t.tensor_type.name for t in tensors if t.name in values}


def export(model, file, like):
    """Returns what the export warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qat.export_gguf(model, file, like=like)
    return [str(w.message) for w in caught if str(w.message).startswith("torch_ops")]


def assert_holds(file, model):
    """Compares every tensor of a file with a stock model, and returns the types of the tensors."""
    (values, types), expected = read(file), tensors_of(model)
    assert values.keys() == expected.keys()
    for name, tensor in values.items():
        if types[name] != "F32":  # A model of 16 bits rounds each product of a code and its scale.
            tensor = tensor.to(model.dtype).float()
        is_factor = name.startswith("rope_")  # Those are computed, and not trained.
        torch.testing.assert_close(tensor, expected[name], rtol=1e-5 * is_factor, atol=0, msg=name)
    return types


def multimodal():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3_text"), vision_config=vision, mm_tokens_per_image=4
    )
    return varied(transformers.Gemma3ForConditionalGeneration(config))
