"""Knows which tokens of a running model are padding, from the masks that its parts are called with.

The encoder, the decoder and the vision tower of a model each have tokens of their own, so a mask
holds only within the model of transformers that got it.
"""

import contextlib
import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_ops.qat.modules import wrappers


class _Masks(NamedTuple):
    """Each mask has the shape (rows, length), and is 0 for padding."""

    own: Tensor | None = None
    encoded: Tensor | None = None  # the states of an encoder, which cross-attention reads
    of_encoded: Tensor | None = None


def _is_mask(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


class Padding:
    """Follows the calls of `model` until `stack` is closed."""

    def __init__(self, model: nn.Module, stack: contextlib.ExitStack) -> None:
        self._scopes = [_Masks()]
        for part in {model, *filter(wrappers.is_pretrained, model.modules())}:
            stack.enter_context(part.register_forward_pre_hook(self._enter, with_kwargs=True))
            stack.enter_context(part.register_forward_hook(self._leave))

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = inspect.signature(wrappers.innermost(module).forward).parameters
        given = dict(zip(names, args, strict=False)) | kwargs
        has_decoder = "decoder_attention_mask" in names  # Only its output layer is in this scope.
        own = given.get("decoder_attention_mask" if has_decoder else "attention_mask")
        if own is not None and not _is_mask(own):  # The caller has expanded its own mask.
            own = self._scopes[-1].own
        encoded, theirs = given.get("encoder_hidden_states"), given.get("encoder_attention_mask")
        self._scopes.append(_Masks(own, encoded, theirs if _is_mask(theirs) else None))

    def _leave(self, *_: object) -> None:
        self._scopes.pop()

    def _mask_for(self, x: Tensor) -> Tensor | None:
        scope = self._scopes[-1]
        is_encoded = isinstance(scope.encoded, Tensor) and x.is_set_to(scope.encoded)
        mask = scope.of_encoded if is_encoded else scope.own
        return None if mask is None else mask.to(x.device) != 0

    def tokens_of(self, x: Tensor) -> Tensor:
        """Returns a layer's input as a matrix, without the rows of padding."""
        mask = self._mask_for(x)
        if mask is not None and x.ndim > 2 and x.shape[:2] == mask.shape:
            x = x[mask]
        elif mask is not None and x.shape[:-1] == (mask.numel(),):
            x = x[mask.flatten()]
        return x.reshape(-1, x.shape[-1])

    def zero(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """A hook for experts, which do not count a token of zeros.

        Expert parallelism shuffles the tokens before the layer sees them, so that no mask would fit
        there. Llama 4 repeats all tokens for each expert.
        """
        mask = self._mask_for(args[0]) if args else None
        if mask is None or not mask.numel() or args[0].shape[:-1].numel() % mask.numel():
            return None
        repeated = args[0].reshape(-1, mask.numel(), args[0].shape[-1])
        return repeated.where(mask.view(-1, 1), 0).view(args[0].shape), *args[1:]
