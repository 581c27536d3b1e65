"""Sorts a model's weights into those that QAT rounds and those that it leaves, with the reason."""

import collections
import dis
import fnmatch
import functools
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from torch import Size, Tensor, nn
from torch.nn.utils import parametrize

from torch_ops.qat import experts, mixins, placement, wrappers
from torch_ops.qat.rounding import rounding_of
from torch_ops.qat.wrappers import is_pretrained, plain_name

_ROUTER = re.compile(r"(?<![^.])(router|shared_expert_gate)(\.|$)")
_TASK_HEAD = re.compile(r"(?<![^.])(classifier|score|qa_outputs)(\.|$)")


class Weight(NamedTuple):
    layer: str  # as `named_modules` has it
    module: nn.Module
    attribute: str
    tensor: Tensor
    reason: str | None  # why it is not to be rounded
    is_expected: bool = True  # whether a user would count on that reason

    @property
    def shape(self) -> Size:
        return placement.shape_of(self.tensor)

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.attribute}".lstrip(".")


def adapter_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Those of the names under which PEFT keeps its own weights."""
    return tuple(
        f"{name}.{child}."
        for name, module in model.named_modules()
        if wrappers.is_adapter(module)
        for child, _ in module.named_children()
        if child != "base_layer"
    )


def matches(pattern: str, name: str) -> bool:
    """A name or a glob stands for whole parts of a module's name, and takes its children along."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern[3:], name) or re.match(pattern[3:], plain_name(name)))
    return any(
        fnmatch.fnmatchcase(f".{form}.", f"*.{pattern}.*") for form in (name, plain_name(name))
    )


def _methods_of_a_call(kind: type) -> list[Any]:
    """Lists the forward methods of a class, and the methods that those name, at any depth."""
    methods = {n: inspect.unwrap(f) for n, f in inspect.getmembers(kind, inspect.isfunction)}
    found = [methods.pop(name) for name in [*methods] if "forward" in name]
    for method in found:
        names = getattr(getattr(method, "__code__", None), "co_names", ())
        found += [methods.pop(name) for name in names if name in methods]
    return found


@functools.cache
def _read_directly(kind: type) -> frozenset[str]:
    """Names the layers whose `weight` the class computes with itself, as fused paths do."""
    if issubclass(kind, nn.TransformerEncoderLayer):  # `prepare` closes that path
        return frozenset()
    found = {"out_proj"} if issubclass(kind, nn.MultiheadAttention) else set()
    for method in _methods_of_a_call(kind):
        steps = [
            s.argval if s.opname.startswith("LOAD_") else None for s in dis.get_instructions(method)
        ]
        for child, attribute, after in zip(steps, steps[1:], steps[2:], strict=False):
            if (
                attribute == "weight"
                and isinstance(child, str)
                and after not in ("dtype", "device", "shape", "size", "Tensor", "torch")
            ):
                found.add(child)
    return frozenset(found)


def parent_of(model: nn.Module, layer: str) -> tuple[nn.Module | None, str]:
    """The module that calls a layer or its adapter's wrapper, and its name for that."""
    path, _, child = re.sub(r"(\.base_layer)+$", "", layer).rpartition(".")
    return (model.get_submodule(path) if layer else None), child


def _left_by_default(model: nn.Module, layer: str, module: nn.Module) -> str | None:
    parent, child = parent_of(model, layer)
    siblings = [] if parent is None else [name for name, _ in parent.named_children()]
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "it is an embedding"
    find_head = getattr(parent, "get_output_embeddings", None)
    if "lm_head" in layer.split(".") or (find_head and find_head() is getattr(parent, child)):
        return "it is the output layer"
    head = _TASK_HEAD.search(layer)
    if head and is_pretrained(model.get_submodule(layer[: head.start()].rstrip("."))):
        return "it is the output layer"
    if _ROUTER.search(layer) or (child == "gate" and any("expert" in name for name in siblings)):
        return "it is a router"
    return None


def _obstacle(model: nn.Module, layer: str, module: nn.Module, attribute: str) -> str | None:
    parent, child = parent_of(model, layer)
    kind = getattr(module, "_mixed", (None, type(module)))[1]
    is_linear = isinstance(module, nn.Linear) and kind.forward is nn.Linear.forward
    if not (attribute == "weight" if is_linear else attribute in experts.weight_names(module)):
        return f"torch_ops does not know how a {kind.__name__} uses it"
    if mixins.has_own_forward(module):
        return "something has replaced the layer's forward"
    if is_linear and parent is not None and child in _read_directly(cast(type, type(parent))):
        return f"its {type(parent).__name__} may use it without calling the layer"
    return None


def weights(model: nn.Module, ignore: Sequence[str] = ()) -> Iterator[Weight]:
    """Every parameter of two dimensions or more, apart from adapters and biases."""
    uses = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    adapters = adapter_prefixes(model)
    for layer, module in model.named_modules():
        for attribute, tensor in module.named_parameters(recurse=False):
            is_vector = len(placement.shape_of(tensor)) < 2 or attribute.endswith("bias")
            if is_vector or f"{layer}.".startswith(adapters):
                continue
            found = functools.partial(Weight, layer, module, attribute, tensor)
            is_ignored = any(matches(pattern, layer) for pattern in ignore)
            if reason := "it is ignored" if is_ignored else _left_by_default(model, layer, module):
                yield found(reason)
            elif isinstance(module, parametrize.ParametrizationList):
                yield found("it is parametrized", False)
            elif uses[id(tensor)] > 1:
                yield found("another layer shares it", False)
            else:
                yield found(_obstacle(model, layer, module, attribute), False)


def count_parameters(model: nn.Module) -> int:
    return sum(placement.shape_of(parameter).numel() for parameter in model.parameters())


def is_prepared(model: nn.Module) -> bool:
    return any(map(rounding_of, model.modules()))


def state_of(weight: Weight) -> str | None:
    """Why a weight of a prepared model is not rounded as it is now."""
    rounding = rounding_of(weight.module)
    if weight.reason or rounding is None:
        return weight.reason or "it is ignored, or came after prepare"
    return None if rounding.enabled else "it is switched off"
