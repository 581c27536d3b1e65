"""Keeps a transformers config true to which weights are still tied."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from torch_ops.qat.modules import wrappers


def settle(model: Module, is_tied: Callable[[str, str], bool]) -> dict[str, str]:
    """Switches `tie_word_embeddings` off in each config that ties two keys which have come apart.

    Returns the keys that stay tied, each with the key that a reader takes its values from.
    """
    kept: dict[str, str] = {}
    part: Any
    for name, part in model.named_modules():
        if not wrappers.is_pretrained(part):
            continue
        prefix = f"{wrappers.plain_name(name)}.".lstrip(".")
        declared = part.get_expanded_tied_weights_keys().items()
        pairs = {prefix + target: prefix + source for target, source in declared}
        if all(is_tied(*pair) for pair in pairs.items()):
            kept |= pairs
            continue
        part.all_tied_weights_keys = {}
        for config in (part.config, part.config.get_text_config()):
            if hasattr(config, "tie_word_embeddings"):
                config.tie_word_embeddings = False
    return kept
