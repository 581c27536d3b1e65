"""Checks that `like`, whose metadata and tokenizer the new file gets, describes the model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from torch_ops.qat.gguf_export import architectures
from torch_ops.qat.gguf_export.architectures import OP, Architecture
from torch_ops.qat.gguf_export.layout import EMBEDDING, HEAD, Layout
from torch_ops.qat.gguf_export.reading import File
from torch_ops.qat.quantizers import Tensors

TOKENS = "tokenizer.ggml.tokens"

# The tensors that hold the factors by which RoPE's frequencies are divided. They are no weights.
_ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
# The embeddings of unrelated models have a cosine near 0, and fine-tuning leaves it near 1.
_LEAST_COSINE = 0.25
_SAMPLED_ROWS = 512
_YARN_OPTIONS = {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "mscale": None}


class _Setting(NamedTuple):
    key: str  # in the metadata, after the name of the architecture
    value: object  # what the model has
    default: object = None  # what llama.cpp takes if the file lacks the key


def refuse_like(path: object, reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat.{OP}: like {path} {reason}")


def _differs(like: File, finding: str) -> NoReturn:
    refuse_like(like.path, f"is a file of another model: {finding}")


def check_complete(like: File) -> None:
    """Refuses a file that is no whole language model, whatever the model is."""
    if like.get("split.count", 1) > 1:
        refuse_like(like.path, "is one part of a split file: join it with llama-gguf-split --merge")
    if like.get("general.type", "model") != "model" or not like.get(TOKENS):
        refuse_like(like.path, "is not a language model with a tokenizer")
    for key, field in like.fields.items():
        if len(field.types) > 2:
            refuse_like(like.path, f"has nested arrays in {key}, which llama.cpp does not read")


def _rope_of(config: Any, layers: str = "full_attention") -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return dict(rope.get(layers, rope))


def _scaled_rope(config: Any) -> tuple[Tensor, float]:
    """Returns the frequencies of a scaled RoPE, and the factor of its cosines and sines."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, factor = ROPE_INIT_FUNCTIONS[_rope_of(config)["rope_type"]](config)
    return frequencies, factor


def _rope_settings(config: Any) -> Iterator[_Setting]:
    if not (rope := _rope_of(config)):
        return
    kind, size = rope["rope_type"], architectures.head_size(config)
    yield _Setting("rope.freq_base", rope["rope_theta"], 10000)
    yield _Setting("rope.dimension_count", int(size * rope.get("partial_rotary_factor", 1)), size)
    if "sliding_attention" in config.rope_parameters:
        base = _rope_of(config, "sliding_attention")["rope_theta"]
        yield _Setting("rope.freq_base_swa", base, 10000)
    if kind in ("linear", "yarn"):
        yield _Setting("rope.scaling.type", kind, "linear")
        yield _Setting("rope.scaling.factor", rope["factor"], 1)
    elif kind in ("default", "dynamic", "llama3"):
        yield _Setting("rope.scaling.factor", 1, 1)
    elif kind != "longrope":
        architectures.refuse("", f"llama.cpp has no RoPE of the type {kind!r}")
    for option, usual in _YARN_OPTIONS.items() if kind == "yarn" else ():
        if rope.get(option) not in (None, usual):
            architectures.refuse("", f"YaRN's {option} is set, and only its default is supported")
    if kind == "longrope":
        yield _Setting("rope.scaling.attn_factor", _scaled_rope(config)[1], 1)
    if kind in ("yarn", "longrope"):
        length = rope["original_max_position_embeddings"]
        yield _Setting("rope.scaling.original_context_length", length)


def _settings(architecture: Architecture, config: Any) -> Iterator[_Setting]:
    """Yields the metadata that decides what llama.cpp computes from the tensors."""
    heads, size = config.num_attention_heads, architectures.head_size(config)
    yield _Setting("block_count", config.num_hidden_layers)
    yield _Setting("embedding_length", config.hidden_size)
    yield _Setting("attention.head_count", heads)
    yield _Setting("attention.head_count_kv", getattr(config, "num_key_value_heads", heads), heads)
    yield _Setting("attention.key_length", size, config.hidden_size // heads)
    if width := getattr(config, "intermediate_size", None):
        yield _Setting("feed_forward_length", width)
    experts = getattr(config, "num_local_experts", getattr(config, "num_experts", 0))
    yield _Setting("expert_count", experts, 0)
    yield _Setting("expert_used_count", getattr(config, "num_experts_per_tok", 0), 0)
    if hasattr(config, "rms_norm_eps"):
        yield _Setting("attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    else:
        yield _Setting("attention.layer_norm_epsilon", config.layer_norm_epsilon)
    for attribute, key in architecture.settings.items():
        yield _Setting(key, getattr(config, attribute))
    yield from _rope_settings(config)


def check_settings(like: File, architecture: Architecture, config: Any) -> None:
    if (name := like.get("general.architecture")) != architecture.name:
        _differs(like, f"its architecture is {name}, and the model's is {architecture.name}")
    for key, value, default in _settings(architecture, config):
        found = like.get(f"{name}.{key}", default)
        if isinstance(found, float) and isinstance(value, int | float):
            found = value if math.isclose(found, value, rel_tol=1e-6) else found  # It is float32.
        if found != value:
            _differs(like, f"its {name}.{key} is {found}, and the model's is {value}")
    count = len(like.get(TOKENS))
    if count > config.vocab_size or (
        count < config.vocab_size and not architecture.trims_vocabulary
    ):
        _differs(like, f"it has {count} tokens, and the model has {config.vocab_size}")


def _rope_factors(config: Any) -> Tensors:
    rope = _rope_of(config)
    if rope.get("rope_type") == "longrope":
        factors = torch.tensor([rope["long_factor"], rope["short_factor"]], dtype=torch.float32)
        return dict(zip(_ROPE_TENSORS[1:], factors, strict=True))
    if rope.get("rope_type") == "llama3":
        scaled = _scaled_rope(config)[0].cpu()
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        return {_ROPE_TENSORS[0]: plain / scaled}
    return {}


def rope_tensors(like: File, config: Any) -> Tensors:
    """Returns RoPE's factors, once `like` is known to have the model's, or no tensors at all."""
    found = {name: like.rows(name)[0] for name in _ROPE_TENSORS if name in like.infos}
    expected = _rope_factors(config)
    if not like.infos:
        return expected
    for name in sorted(found.keys() | expected.keys()):
        ours, theirs = expected.get(name, torch.empty(0)), found.get(name, torch.empty(0))
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-4):
            _differs(like, f"it scales RoPE's frequencies in another way ({name})")
    return found


def _embedding_cosine(like: File, layout: Layout) -> float:
    """Compares a sample of the embeddings, without what all tokens have in common.

    The result is NaN, which refuses nothing, if all the rows of either are equal.
    """
    source = next(source for source in layout.sources if source.entries[0].name == EMBEDDING)
    count = like.infos[EMBEDDING].shape[0]
    sample = slice(0, count, max(1, count // _SAMPLED_ROWS))
    pair = like.rows(EMBEDDING, sample), layout.floats(source)[sample].cpu().float()
    theirs, ours = ((rows - rows.mean(0)).flatten() for rows in pair)
    return float(theirs @ ours / (theirs.norm() * ours.norm()))


def check_tensors(like: File, layout: Layout) -> None:
    """Compares the names and shapes of the tensors, and the embeddings, if `like` has any."""
    if not like.infos:
        return
    ours = {entry.name: entry.shape for source in layout.sources for entry in source.entries}
    theirs = {
        name: info.shape
        for name, info in like.infos.items()
        if name not in _ROPE_TENSORS and not name.endswith((".scale", ".input_scale"))
    }
    # The head is left out, since training may have untied it from the embedding.
    for name in sorted((ours.keys() | theirs.keys()) - {HEAD}):
        if name not in ours or name not in theirs:
            _differs(like, f"only {'the model' if name in ours else 'it'} has the tensor {name}")
        if [n for n in ours[name] if n != 1] != [n for n in theirs[name] if n != 1]:
            _differs(like, f"its {name} has the shape {theirs[name]}, and not {ours[name]}")
    # Models with the same shapes can still have different tokenizers.
    if (cosine := _embedding_cosine(like, layout)) < _LEAST_COSINE:
        _differs(
            like,
            f"its embeddings are unrelated to the model's (their cosine is {cosine:.2f}), so its "
            "tokenizer may be another too. Convert a checkpoint of this model, and pass that",
        )


def differing_tokens(like: File, tokenizer: Any) -> str | None:
    """Describes the tokens of a trainer's tokenizer that `like` spells differently."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    if not hasattr(tokenizer, "get_vocab"):
        return None
    # The converter writes the spaces of some tokens plainly, where SentencePiece has a sign.
    stored = [token.replace("\u2581", " ") for token in like.get(TOKENS)]
    differing = sorted(
        (index, token)
        for token, index in tokenizer.get_vocab().items()
        if index < len(stored) and stored[index] != token.replace("\u2581", " ")
    )
    if not differing:
        return None
    index, token = differing[0]
    return (
        f"the file has the tokenizer of like, which differs from the trainer's in "
        f"{len(differing)} tokens. Token {index} is {stored[index]!r} there, and not {token!r}."
    )
