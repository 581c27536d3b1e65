"""Runs a causal language model up to its output layer, and hands on that layer's operands.

The model is called as usual, through all its wrappers, while a stand-in takes the place of the
output layer's `forward`. Whatever needs the layer's weight happens inside that call, because FSDP
and ZeRO-3 have gathered the weight only then.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import Module
from torch.nn.functional import pad

from torch_ops.qat import heads, layers, modes, sampling
from torch_ops.qat.divergence import Prediction
from torch_ops.qat.layers.linear import PreparedLinear
from torch_ops.qat.modules import wrappers

IGNORED = -100
Inputs = Mapping[str, Any]

_NOT_FOR_THE_MODEL = "labels", "shift_labels", "logits_to_keep"


def targets_of(batch: Inputs) -> Tensor:
    """Returns the next token at each position, or `IGNORED` where the prediction does not count.

    The tokens are the batch's labels, or without those its inputs. Padding never counts.
    """
    if batch.get("shift_labels") is not None:
        shifted: Tensor = batch["shift_labels"]
        return shifted
    tokens = batch["input_ids"] if batch.get("labels") is None else batch["labels"]
    targets = tokens[:, 1:].long()
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        targets = targets.masked_fill((mask[:, 1:] == 0) | (mask[:, :-1] == 0), IGNORED)
    return pad(targets, (0, 1), value=IGNORED)


class Counted(NamedTuple):
    """The tokens of a batch whose predictions count."""

    length: int  # of a row of the batch
    positions: Tensor  # among all rows' tokens

    @classmethod
    def in_batch(cls, batch: Inputs) -> "Counted":
        """Waits for the GPU, so it is best called before any model has been started."""
        targets = targets_of(batch)
        return cls(targets.shape[1], (targets.flatten() != IGNORED).nonzero()[:, 0])

    def rows_of(self, tensor: Tensor) -> Tensor:
        # A learned prompt or an image may come before the positions of the tokens.
        rows = tensor[:, -self.length :].flatten(0, 1)
        return rows.index_select(0, self.positions.to(rows.device))


def _plain_output_layer(model: Module) -> Any | None:
    """Returns the output layer, unless it computes more than a product with its own weight."""
    head = sampling.checked_language_model_in(model).get_output_embeddings()
    if head is None:
        return None
    chain: list[Any] = wrappers.chain_of(head)
    is_adapted = any(wrappers.is_adapter(link) and not link.disable_adapters for link in chain)
    # Offloading and tensor parallelism put a `forward` of their own on the instance.
    is_plain = PreparedLinear.weight_names(chain[-1]) and "forward" not in vars(chain[-1])
    return chain[-1] if is_plain and not is_adapted else None


@contextlib.contextmanager
def _replacing_forward(layer: Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    vars(layer)["forward"] = torch.compiler.disable(forward)
    try:
        yield
    finally:
        del vars(layer)["forward"]


def _operands(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the input, the weight and the bias as the layer would multiply them."""
    heads.stop_lending()
    device, weight = hidden.device.type, layer.weight
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    hidden = hidden.to(dtype)
    if isinstance(layer, layers.PreparedLayer) and (preparation := layer.active()):
        quantizer = preparation.weights["weight"]
        hidden = layer.rounded_input(preparation, "weight", hidden)
        weight = quantizer.round(weight, quantizer.amax_of(weight))
    return hidden, weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)


class _Ending(NamedTuple):
    """What a model does to the result of its output layer, as in `Prediction`."""

    scale: float
    cap: float | None


@torch.no_grad()
def _logits_of_three_tokens(model: Module) -> Tensor:
    with modes.evaluating(model):
        tokens = torch.arange(3, device=sampling.input_device(model))[None]
        logits: Tensor = model(input_ids=tokens, use_cache=False, return_dict=True).logits
    return logits


def _ending_of(model: Module, layer: Any) -> _Ending | None:
    """Finds the ending by having the layer return known values. It is None for any other form.

    Each architecture has its own names for these settings, and some keep them only in their code.
    """
    device, tiny, huge = sampling.input_device(model), 2.0**-7, 2.0**13
    known = torch.linspace(-60, 60, 3 * layer.out_features, dtype=torch.float32, device=device)
    known[:2] = torch.tensor([tiny, huge])
    known, shapes = known.view(1, 3, -1), []

    def forward(hidden: Tensor) -> Tensor:
        shapes.append(hidden.shape[:-1])
        return known[:, [i % 3 for i in range(hidden.shape[1])]].to(hidden.device)

    with _replacing_forward(layer, forward):
        logits = _logits_of_three_tokens(model)
    if shapes != [(1, 3)] or logits.shape != known.shape:
        return None
    logits = logits.to(known)
    slope, limit = logits[0, 0, :2].tolist()
    scale = slope / tiny
    cap = limit if 0 < limit < scale * huge / 2 else None
    expected = known * scale if cap is None else torch.tanh(known * scale / cap) * cap
    # FSDP may cast the layer's result to 16 bits, so the match cannot be closer.
    matches = torch.allclose(logits.flatten()[2:], expected.flatten()[2:], rtol=0.02, atol=1e-3)
    return _Ending(scale, cap) if matches else None


class Predictor:
    """Runs a model, and remembers what it has learned about the ending of its `forward`.

    If the model's logits do not have the form of a `Prediction`, it computes them all at once.
    """

    def __init__(self, *, whole: bool = False) -> None:
        self._whole, self._has_run = whole, False
        self._endings: dict[Module, _Ending | None] = {}  # by output layer

    def apply(
        self,
        model: Module,
        batch: Inputs,
        use: Callable[[Prediction], Tensor],
        counted: Counted | None = None,
    ) -> Tensor:
        """Returns what `use` makes of the prediction for those tokens of `batch` that count."""
        rows_of = (counted or Counted.in_batch(batch)).rows_of
        inputs = {name: value for name, value in batch.items() if name not in _NOT_FOR_THE_MODEL}
        run = functools.partial(model, **inputs | {"use_cache": False, "return_dict": True})
        if not self._has_run:  # A packed model replaces its layers' `forward` in its first call.
            _logits_of_three_tokens(model)
            self._has_run = True
        layer = None if self._whole else _plain_output_layer(model)
        if layer is not None and layer not in self._endings:
            self._endings[layer] = _ending_of(model, layer)
        if layer is None or (ending := self._endings[layer]) is None:
            return use(Prediction(rows_of(run().logits)))
        results = []

        def forward(hidden: Tensor) -> Tensor:
            operands = _operands(layer, rows_of(hidden))
            results.append(use(Prediction(*operands, *ending)))
            return (0 * results[0].sum()).repeat(*hidden.shape[:-1], 1)

        with _replacing_forward(layer, forward):
            output = run().logits
        # DDP and FSDP start their part of the backward pass from hooks on the model's output.
        return results[0] + 0 * output.mean() if output.requires_grad else results[0]

    @torch.no_grad()
    def predict(self, model: Module, batch: Inputs, counted: Counted | None = None) -> Prediction:
        """Returns the prediction in evaluation mode, in a form that outlasts the model's call."""
        kept = []

        def keep(prediction: Prediction) -> Tensor:
            may_be_freed = distributed.is_available() and distributed.is_initialized()
            operands = {"weight": prediction.weight, "bias": prediction.bias}
            copies: dict[str, Any] = {
                name: operand.clone() if may_be_freed else operand.detach()
                for name, operand in operands.items()
                if operand is not None
            }
            kept.append(dataclasses.replace(prediction, **copies))
            return prediction.hidden.new_zeros(())

        with modes.evaluating(model):
            self.apply(model, batch, keep, counted)
        return kept[0]
