"""Has a causal language model write its own text, to calibrate, train or compare on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import checks
from torch_ops.qat import modes
from torch_ops.qat.modules import placement, wrappers

Batch = dict[str, Tensor]

_TOKENS_IN_A_BATCH = 2048
# Decoding is fast only for many rows at once, but the cache of all their tokens has to fit.
_TOKENS_SAMPLED_AT_ONCE = 16384


def language_model_in(model: Module) -> Any | None:
    """Returns the causal language model of transformers that `model` is or wraps, or None."""
    found: Any = next(filter(wrappers.is_pretrained, model.modules()), None)
    if found is None or not found.can_generate() or found.config.is_encoder_decoder:
        return None
    return found


def check_language_model(op: str, name: str, given: object) -> None:
    """Checks the argument `name` of the public function `op`."""
    if not isinstance(given, Module) or language_model_in(given) is None:
        checks.reject_type(f"qat.{op}", name, "a causal language model of transformers", given)


def checked_language_model_in(model: Module) -> Any:
    if (found := language_model_in(model)) is None:
        raise ValueError(
            f"torch_ops.qat: only a causal language model of transformers can sample its own "
            f"text, and the model is a {type(model).__name__}: pass batches"
        )
    return found


def fitting_length(model: Module, length: int) -> int:
    """Returns `length`, or the length of the model's context if that is shorter."""
    config = checked_language_model_in(model).config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or 0
    return min(length, context) if context > 0 else length


def input_device(model: Module) -> torch.device:
    """Returns the device on which a language model takes its token ids."""
    embedding = wrappers.innermost(checked_language_model_in(model).get_input_embeddings())
    return placement.device_of(embedding, next(embedding.parameters()))


def _continued(
    model: Module, first: Tensor, draws: Tensor, noise: float, on_progress: Callable[[int], object]
) -> Tensor:
    """Appends a token to the column `first` for each column of `draws`, which lie in [0, 1)."""
    tokens, cache, sums = first, None, []
    on_progress(len(tokens))
    for draw in draws.T:
        unseen = (
            {"input_ids": tokens[:, -1:], "cache": cache}
            if cache is not None
            else {"input_ids": tokens}
        )
        output = model(**unseen, use_cache=True, return_dict=True)
        cache = output.get("cache")  # A model that returns none reads the whole row each time.
        chances = output.logits[:, -1].to(tokens.device).softmax(-1, torch.float32)
        totals = chances.add_(noise / (1 - noise) / chances.shape[-1]).cumsum(-1)
        sums.append(totals[:, -1].sum())
        chosen = torch.searchsorted(totals, draw[:, None] * totals[:, -1:], right=True)
        tokens = torch.cat([tokens, chosen.clamp_(max=totals.shape[-1] - 1)], 1)
        on_progress(len(tokens))
    if sums and not torch.stack(sums).isfinite().all():  # Only this check waits for the GPU.
        raise ValueError("torch_ops.qat: the model cannot sample, for its logits hold NaN")
    return tokens


def sampled_rows(
    model: Module,
    rows: int,
    length: int,
    *,
    seed: int,
    noise: float = 0.0,
    at_once: int | None = None,
    on_progress: Callable[[int], object] = lambda tokens: None,
) -> Tensor:
    """Samples token ids of shape `(rows, length)` from the unrounded model, and returns them.

    Each row starts from a random token and follows the model's own distribution. This does not use
    `generate`, where a model's `generation_config` would narrow that distribution, and an
    end-of-text token would end the row. The result is on the CPU.

    Args:
        model: A causal language model of transformers, or a wrapper around one.
        rows: The number of rows.
        length: The number of tokens in a row. It is cut to the model's context.
        seed: Decides the text. The global random generators are neither read nor advanced.
        noise: The chance that a token is drawn from the whole vocabulary alike. The model then
            continues from it, which leads to more varied text.
        at_once: The number of rows that are decoded together.
        on_progress: Is called with the number of tokens that have been sampled since its last call.
    """
    length, device = fitting_length(model, length), input_device(model)
    vocabulary = checked_language_model_in(model).config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(rows, length, generator=generator, dtype=torch.float32, device="cpu")
    parts = []
    with torch.no_grad(), modes.evaluating(model), modes.rounding(model, False):
        for part in draws.to(device).split(at_once or max(1, _TOKENS_SAMPLED_AT_ONCE // length)):
            first = (part[:, :1].double() * vocabulary).long()
            parts.append(_continued(model, first, part[:, 1:], noise, on_progress).cpu())
    return torch.cat(parts)


def batches_of(model: Module, tokens: Tensor) -> list[Batch]:
    """Splits rows of token ids into batches that a language model takes as keyword arguments."""
    rows = max(1, _TOKENS_IN_A_BATCH // tokens.shape[1])
    return [{"input_ids": part} for part in tokens.to(input_device(model)).split(rows)]


def sampled_batches(model: Module, rows: int, length: int, *, seed: int) -> list[Batch]:
    """Returns `sampled_rows` as batches on the model's device, to be run as `model(**batch)`."""
    return batches_of(model, sampled_rows(model, rows, length, seed=seed))
