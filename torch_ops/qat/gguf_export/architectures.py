"""Lists the architectures that can be written, and what llama.cpp expects of each.

A wrong entry gives a file that loads and computes something else. So tests/readers/ compares
llama.cpp's logits with the model's for every entry.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NoReturn

from torch_ops.qat import arguments

OP = "export_gguf"


class Architecture(NamedTuple):
    """How llama.cpp's form of a model differs from that of transformers."""

    name: str  # the file's `general.architecture`
    # The attributes of a config that llama.cpp does not read, with the values that it implements.
    assumes: Mapping[str, tuple[object, ...]]
    # The keys of the metadata that only this architecture has, by the attribute that each records.
    settings: Mapping[str, str] = {}
    # Transformers rotates element i of a head with element i + size / 2. With this set, llama.cpp
    # rotates neighbours, so the rows of q and k are reordered.
    pairs_neighbours: bool = False
    # Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight.
    offsets_norms: bool = False
    # Whether llama.cpp reads an output layer, or multiplies by the embedding again.
    head: Literal["optional", "required", "never"] = "optional"
    transposed: tuple[str, ...] = ()  # how the keys of weights end that have their outputs last
    interleaves_gate: bool = False  # whether the rows of the experts' gate and up alternate
    trims_vocabulary: bool = False  # whether embedding rows that have no token are dropped
    # Of each run of this many layers, all but the last have a sliding window. 1 means none has.
    window_period: int = 1


_SILU = {"hidden_act": ("silu", "swish")}
_TANH_GELU = "gelu_pytorch_tanh", "gelu_new", "gelu_fast"
_CAUSAL = {"use_bidirectional_attention": (None, False)}
_WINDOW = {"sliding_window": "attention.sliding_window"}
_LOGIT_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_LLAMA = Architecture("llama", _SILU, pairs_neighbours=True)
# The configs of the first Gemmas say "gelu", although they were trained with its approximation.
_GEMMA = Architecture(
    "gemma", _CAUSAL | {"hidden_act": (*_TANH_GELU, "gelu")}, offsets_norms=True, head="never"
)
_GEMMA2 = _GEMMA._replace(
    name="gemma2",
    assumes=_CAUSAL | {"hidden_activation": _TANH_GELU},
    settings=_WINDOW | _LOGIT_CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
    window_period=2,
)
_GEMMA3 = _GEMMA2._replace(
    name="gemma3",
    settings=_WINDOW | _LOGIT_CAP,
    head="optional",
    trims_vocabulary=True,
    window_period=6,
)

# By the `model_type` of a config.
ARCHITECTURES = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt2": Architecture(
        "gpt2",
        {
            "activation_function": _TANH_GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        transposed=("c_attn.weight", "c_proj.weight", "c_fc.weight"),
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)},
        _WINDOW,
        head="required",
        transposed=("gate_up_proj", "down_proj"),
        interleaves_gate=True,
        window_period=2,
    ),
    "granite": _LLAMA._replace(name="granite", settings=_MULTIPLIERS),
    "granitemoe": _LLAMA._replace(name="granitemoe", settings=_MULTIPLIERS),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "olmo2": Architecture("olmo2", _SILU, head="required"),
    "olmoe": Architecture(
        "olmoe", _SILU | {"norm_topk_prob": (False,), "clip_qkv": (None,)}, head="required"
    ),
    "phi3": Architecture("phi3", _SILU),
    "qwen2": Architecture("qwen2", _SILU),
    "qwen2_moe": Architecture("qwen2moe", _SILU | {"norm_topk_prob": (False,)}, head="required"),
    "qwen3": Architecture("qwen3", _SILU),
    "qwen3_moe": Architecture("qwen3moe", _SILU | {"norm_topk_prob": (True,)}),
    "smollm3": _LLAMA._replace(name="smollm3"),
}
# Llama.cpp loads NVFP4's tensor scales for any architecture, but only these apply them all.
WITH_TENSOR_SCALES = "llama", "qwen3", "qwen3moe"


def refuse(name: str, reason: str) -> NoReturn:
    arguments.refuse(OP, name, reason)


def head_size(config: Any) -> int:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(size)


def _assumptions(architecture: Architecture, config: Any) -> Mapping[str, tuple[object, ...]]:
    """Adds the values that llama.cpp derives from the model's sizes."""
    found, numbers = dict(architecture.assumes), range(1, config.num_hidden_layers + 1)
    if (period := architecture.window_period) > 1:
        kinds = ["sliding_attention" if n % period else "full_attention" for n in numbers]
        found["layer_types"] = (kinds,)
    if architecture.name == "smollm3":
        found["no_rope_layers"] = ([int(n % 4 > 0) for n in numbers],)
    # Llama.cpp knows the Gemmas of 27B, whose attention has another scale, by their depth.
    if depth := {"gemma2": 46, "gemma3": 62}.get(architecture.name):
        share = config.hidden_size // config.num_attention_heads
        found["query_pre_attn_scalar"] = (share if len(numbers) == depth else head_size(config),)
    return found


def of(model: Any) -> Architecture:
    """Looks up a stock model, and refuses one that llama.cpp would compute in another way."""
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if kind not in ARCHITECTURES:
        what = f"the model type {kind!r}" if kind else "a model that is not from transformers"
        refuse(
            "",
            f"the GGUF form of {what} is not known. The known types are "
            f"{', '.join(ARCHITECTURES)}. For another, qat.bake the model and convert that",
        )
    architecture, config = ARCHITECTURES[kind], model.config.get_text_config()
    if model.get_output_embeddings() is None:
        refuse("", f"{type(model).__name__} has no language-model head, which llama.cpp needs")
    for attribute, values in _assumptions(architecture, config).items():
        if (value := getattr(config, attribute, values[0])) not in values:
            refuse(
                "",
                f"its config has {attribute}={value!r}, but llama.cpp always computes "
                f"{architecture.name} with {values[0]!r}",
            )
    return architecture


def ignored_window(architecture: Architecture, config: Any) -> str | None:
    """Describes a sliding window that the model has and llama.cpp does not apply."""
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    is_reached = window and window < config.max_position_embeddings
    if architecture.window_period == 1 and slides and is_reached:
        return (
            f"llama.cpp ignores the sliding window of {architecture.name} models, so it computes "
            f"what the model does only for the first {window} tokens."
        )
    return None
