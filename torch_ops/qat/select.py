"""Sorts a model's weights into those that QAT rounds and those that it leaves, with the reason."""

import collections
import fnmatch
import functools
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from torch import Size, Tensor, nn
from torch.nn.utils import parametrize

from torch_ops.qat import layers
from torch_ops.qat.modules import direct_use, placement, subclassing, wrappers
from torch_ops.qat.modules.wrappers import is_pretrained, plain_name

_ROUTER = re.compile(r"(?<![^.])(router|shared_expert_gate)(\.|$)")
_INSIDE_PEFT = re.compile(
    r"(\.(base_layer|token_adapter|original_module|modules_to_save\.[^.]+))+$"
)
_TASK_HEAD = re.compile(r"(?<![^.])(classifier|score|qa_outputs)(\.|$)")


class Weight(NamedTuple):
    layer: str  # the module's name, as `named_modules` gives it
    module: nn.Module
    attribute: str
    tensor: Tensor
    reason: str | None  # why the weight is left out, or None if it is to be rounded
    is_expected: bool = True  # whether a user would expect it to be left out

    @property
    def shape(self) -> Size:
        return placement.shape_of(self.tensor)

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.attribute}".lstrip(".")


class Summary(NamedTuple):
    """What `torch_ops.report` says about the weights of a prepared model."""

    quantized: list[str]
    unquantized: dict[str, str]  # the reason for each
    share: float  # the fraction of all parameters that is rounded


def matches(pattern: str, name: str) -> bool:
    """Tells whether a pattern matches a module's name.

    A plain name or a glob must match whole parts of the name, and then covers the children too.
    """
    if pattern.startswith("re:"):
        return bool(re.match(pattern[3:], name) or re.match(pattern[3:], plain_name(name)))
    return any(
        fnmatch.fnmatchcase(f".{form}.", f"*.{pattern}.*") for form in (name, plain_name(name))
    )


def names(pattern: str, layer: str) -> bool:
    """Tells whether a pattern matches this very layer, and not a whole module that contains it."""
    return matches(pattern, layer) and not matches(pattern, plain_name(layer).rpartition(".")[0])


def parent_of(model: nn.Module, layer: str) -> tuple[nn.Module | None, str]:
    """Returns the module that calls a layer, or PEFT's wrapper of it, and its name for that."""
    path, _, child = _INSIDE_PEFT.sub("", layer).rpartition(".")
    return (model.get_submodule(path) if layer else None), child


def _adapter_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Returns how the names of the modules begin in which PEFT keeps its own weights."""
    return tuple(
        f"{name}.{child}."
        for name, module in model.named_modules()
        if wrappers.is_adapter(module)
        for child, _ in module.named_children()
        if child != "base_layer"
    )


def output_layer_of(model: nn.Module) -> nn.Module | None:
    """Returns what a model calls its output layer. It may lie at any depth, and may be wrapped."""
    try:
        found = getattr(model, "get_output_embeddings", lambda: None)()
    except (AttributeError, NotImplementedError):  # Some models ask a part that they do not have.
        return None
    return found if isinstance(found, nn.Module) else None


def _why_optional(
    model: nn.Module, layer: str, module: nn.Module, outputs: Container[nn.Module]
) -> str | None:
    """Says why a layer is rounded only where a pattern names it, or returns None."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "it is an embedding"
    if "lm_head" in layer.split(".") or module in outputs:
        return "it is the output layer"
    head = _TASK_HEAD.search(layer)
    if head and is_pretrained(model.get_submodule(layer[: head.start()].rstrip("."))):
        return "it is the output layer"
    return None


def _is_router(model: nn.Module, layer: str) -> bool:
    parent, child = parent_of(model, layer)
    beside = parent.named_children() if parent is not None and child == "gate" else ()
    return any("expert" in name for name, _ in beside) or bool(_ROUTER.search(layer))


def _why_unsupported(
    model: nn.Module, weight: Weight, used_directly: Callable[[type], set[str]]
) -> str | None:
    module, (parent, child) = weight.module, parent_of(model, weight.layer)
    kind = layers.kind_of(module)
    if kind is None or weight.attribute not in kind.weight_names(module):
        return f"torch_ops does not know how a {subclassing.own_class(module).__name__} uses it"
    if subclassing.has_own_forward(module):
        return "something has replaced the layer's forward"
    if weight.attribute == "weight" and parent is not None and child in used_directly(type(parent)):
        return f"its {type(parent).__name__} may use it without calling the layer"
    return None


def weights(
    model: nn.Module, ignore: Sequence[str] = (), named: Container[nn.Module] = ()
) -> Iterator[Weight]:
    """Yields every parameter of two or more dimensions, apart from adapters and biases.

    Embeddings and output layers are left out unless they are in `named`.
    """
    uses = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    tables = {id(p) for m in model.modules() if isinstance(m, nn.Embedding) for p in m.parameters()}
    heads = (head for head in map(output_layer_of, model.modules()) if head is not None)
    outputs = {part for head in heads for part in head.modules()}
    adapters = _adapter_prefixes(model)
    used_directly = functools.cache(direct_use.children_used_directly)
    for layer, module in model.named_modules():
        for attribute, tensor in module.named_parameters(recurse=False):
            is_vector = len(placement.shape_of(tensor)) < 2 or attribute.endswith("bias")
            if is_vector or f"{layer}.".startswith(adapters):
                continue
            found = functools.partial(Weight, layer, module, attribute, tensor)
            if any(matches(pattern, layer) for pattern in ignore):
                yield found("it is ignored")
            elif module not in named and (reason := _why_optional(model, layer, module, outputs)):
                yield found(reason)
            elif _is_router(model, layer):
                yield found("it is a router")
            elif isinstance(module, parametrize.ParametrizationList):
                yield found("it is parametrized", False)
            elif uses[id(tensor)] > 1 and not (module in named and id(tensor) in tables):
                yield found("another layer shares it", False)
            else:
                yield found(_why_unsupported(model, found(None), used_directly), False)


def count_parameters(model: nn.Module) -> int:
    return sum(placement.shape_of(parameter).numel() for parameter in model.parameters())


def summarize(model: nn.Module) -> Summary:
    """Describes which weights `model` rounds at present. It is empty if none is prepared."""
    if not layers.is_prepared(model):
        return Summary([], {}, 0.0)
    rounded, left = {}, {}
    for weight in weights(model, named={layer for layer, _ in layers.prepared_in(model)}):
        preparation = layers.preparation_of(weight.module)
        if weight.reason or preparation is None:
            left[weight.name] = weight.reason or "it is ignored, or came after prepare"
        elif not preparation.enabled:
            left[weight.name] = "it is switched off"
        else:
            rounded[weight.name] = weight.shape.numel()
    return Summary([*rounded], left, sum(rounded.values()) / count_parameters(model))
