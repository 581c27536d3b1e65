"""`compare`, which measures how far a rounded model has moved from the original."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import checks
from torch_ops.qat import arguments, divergence, layers, modes, sampling
from torch_ops.qat.divergence import Prediction
from torch_ops.qat.modules import placement, wrappers
from torch_ops.qat.predicting import IGNORED, Inputs, Predictor, targets_of

# The text that the original samples. Its seed is one that nothing calibrates or trains with.
ROWS, LENGTH, SEED = 32, 256, 2**31 - 1
_TOKENS_TO_RANK_BY = 4096
_LAYERS_SHOWN = 10

Reference = Callable[[Inputs], Prediction]


class Perplexity(NamedTuple):
    model: float
    original: float


@dataclass(frozen=True)
class Comparison:
    """What `compare` has measured. It prints as a table.

    Args:
        kl: The mean KL divergence from the original's next token to the model's, in nats.
        top1: The share of the tokens at which both models find the same next token the likeliest.
        perplexity: The perplexities on the text, as a pair with the fields `model` and `original`.
        layers: For each rounded layer, an estimate of the divergence that its rounding causes. The
            most harmful layer comes first.
        tokens: The number of tokens that were measured.

    Example:
        >>> from torch_ops import qat
        >>> print(qat.Comparison(0.08, 0.85, (15.2, 14.1), {}, 8160))
        Compared on 8,160 tokens
          KL divergence                0.08
          Same top token              85.0%
          Perplexity                  15.20
          Perplexity of the original  14.10
    """

    kl: float
    top1: float
    perplexity: Perplexity
    layers: dict[str, float]
    tokens: int

    def __str__(self) -> str:
        figures = {
            "KL divergence": f"{self.kl:.3g}",
            "Same top token": f"{self.top1:.1%}",
            "Perplexity": f"{self.perplexity[0]:.2f}",
            "Perplexity of the original": f"{self.perplexity[1]:.2f}",
        }
        worst = {name: f"{harm:.3g}" for name, harm in [*self.layers.items()][:_LAYERS_SHOWN]}
        left, right = (max(map(len, side)) for side in zip(*(figures | worst).items(), strict=True))
        sections = {
            f"Compared on {self.tokens:,} tokens": figures,
            f"Divergence caused by the {len(worst)} worst of {len(self.layers)} layers": worst,
        }
        return "\n".join(
            "\n".join(
                [title, *(f"  {name:<{left}}  {cell:>{right}}" for name, cell in rows.items())]
            )
            for title, rows in sections.items()
            if rows
        )


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat.compare: {reason}")


def _on_device_of(model: Module, batch: Inputs) -> Inputs:
    device = sampling.input_device(model)
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()}


def reference_of(model: Module, original: Module | None) -> Reference:
    """Returns a function that predicts as `original` does, or else as `model` does unrounded."""
    predictor = Predictor()

    def predict(batch: Inputs) -> Prediction:
        if original is not None:
            return predictor.predict(original, _on_device_of(original, batch))
        with modes.rounding(model, False):
            return predictor.predict(model, _on_device_of(model, batch))

    return predict


@torch.no_grad()
def measure(model: Module, reference: Reference, batches: Iterable[Inputs]) -> Comparison:
    """Compares the predictions, and leaves the layers unranked."""
    totals, tokens, predictor = torch.zeros(4, dtype=torch.float64, device="cpu"), 0, Predictor()
    with modes.evaluating(model):
        for batch in batches:
            targets = targets_of(batch)
            targets = targets[targets != IGNORED]
            use = functools.partial(
                divergence.statistics, teacher=reference(batch), targets=targets
            )
            totals += predictor.apply(model, _on_device_of(model, batch), use).cpu()
            tokens += len(targets)
    if not tokens:
        _refuse("batches hold no token to predict: a row needs two tokens that are not padding")
    means = totals / tokens
    kl, top1 = means[:2].tolist()
    return Comparison(kl, top1, Perplexity(*means[2:].exp().tolist()), {}, tokens)


def _rounded_layers(model: Module) -> dict[str, Module]:
    """Names the layers that round. A layer with adapters is stood for by its outermost wrapper."""
    found: dict[str, Module] = {}
    for name, module in sampling.checked_language_model_in(model).named_modules():
        preparation = layers.preparation_of(wrappers.innermost(module))
        if preparation is not None and preparation.enabled:
            found.setdefault(wrappers.plain_name(name), module)
    return found


def _add_error(share: Tensor, layer: Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    """Adds `share`, which is 0, times the layer's rounding error to its output."""
    with torch.no_grad(), modes.rounding(layer, False):
        error: Tensor = output - layer.forward(*args, **kwargs)
    return output + (share.to(error.device) * error).to(output.dtype)


def _harms(model: Module, batches: Iterable[Inputs]) -> dict[str, float]:
    """Splits the divergence between the rounded and the unrounded model among the layers.

    Let each layer's rounding error be multiplied by a factor. The divergence is nearly quadratic in
    those factors, so it equals half the sum of its derivatives by them, and each layer is charged
    with its own term. One backward pass gives them all, where rounding one layer at a time would
    take a forward pass for each.
    """
    rounded = _rounded_layers(model)
    if not rounded or placement.is_spread(model) or any(p.is_meta for p in model.parameters()):
        return {}
    # The hook on a rounded output layer needs that layer's real output.
    inner = sampling.checked_language_model_in(model)
    reference, predictor = reference_of(inner, None), Predictor(whole=True)
    totals, tokens = torch.zeros(len(rounded), device=sampling.input_device(model)), 0
    for given in batches:
        batch = {
            k: v.clone() if isinstance(v, Tensor) else v
            for k, v in _on_device_of(model, given).items()
        }
        use = functools.partial(divergence.summed, teacher=reference(batch))
        shares = torch.zeros_like(totals, requires_grad=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(modes.evaluating(model))
            for share, layer in zip(shares, rounded.values(), strict=True):
                hook = functools.partial(_add_error, share)
                stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            totals += torch.autograd.grad(predictor.apply(inner, batch, use), shares)[0]
        tokens += int((targets_of(batch) != IGNORED).sum())
        if tokens >= _TOKENS_TO_RANK_BY:
            break
    harms = zip(rounded, (totals / (2 * tokens)).tolist(), strict=True)
    return dict(sorted(harms, key=lambda item: -item[1]))


def _checked_batches(batches: object) -> Iterator[Inputs]:
    expected = "an iterable of dicts whose input_ids are a tensor of shape (rows, tokens)"
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        checks.reject_type("qat.compare", "batches", expected, batches)
    for batch in batches:
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(tokens, Tensor) or tokens.ndim != 2:
            checks.reject_type("qat.compare", "batches", expected, batch)
        yield batch


def compare(
    model: object, original: Module | None = None, batches: Iterable[Inputs] | None = None
) -> Comparison:
    """Measures how far a causal language model's predictions are from those of the original.

    Both models run in evaluation mode, and are left as they were.

    Args:
        model: A prepared model, a `Trainer` that holds one, or a loaded export.
        original: The model before rounding and training. By default it is `model` with its
            rounding off, which is the original only until it has trained.
        batches: Dicts of keyword arguments for the models, such as a tokenizer or a data loader
            gives. Padding and `labels` of -100 do not count. By default, the original samples
            32 rows of 256 tokens.

    Returns:
        A `Comparison`. It ranks no layers if `model` is unprepared, sharded or offloaded.

    Example:
        >>> import torch, transformers
        >>> from torch_ops import qat
        >>> config = transformers.LlamaConfig(
        ...     vocab_size=99, hidden_size=64, intermediate_size=64, num_hidden_layers=1
        ... )
        >>> model = qat.prepare(transformers.LlamaForCausalLM(config), "w4a16")
        >>> result = qat.compare(model, batches=[{"input_ids": torch.randint(99, (4, 16))}])
        >>> result.kl < 0.01, len(result.layers)
        (True, 7)
    """
    root = arguments.model_in("compare", model)
    sampling.check_language_model("compare", "model", root)
    if original is not None:
        sampling.check_language_model("compare", "original", original)
    if original is None and not layers.is_prepared(root):
        _refuse("model is not prepared: pass the original to compare it with")
    if batches is None:
        source = root if original is None else original
        batches = sampling.sampled_batches(source, ROWS, LENGTH, seed=SEED)
    listed = [*_checked_batches(batches)]
    result = measure(root, reference_of(root, original), listed)
    with torch.inference_mode(False), torch.enable_grad():
        result.layers.update(_harms(root, listed))
    return result
