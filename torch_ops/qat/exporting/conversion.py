"""Finds out how a model's files name and arrange its tensors.

Transformers converts many published checkpoints as it loads them: it renames tensors, joins or
splits projections, and stacks experts. Servers read the published form, so an export has that.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from torch_ops.qat.modules import wrappers
from torch_ops.qat.quantizers import Tensors

_PROBE_WIDTH = 8  # the number of columns that stand in for a weight's in `rows_of`


class Rows(NamedTuple):
    """Some rows of a weight, counted through all its leading dimensions."""

    key: str
    indices: Tensor


class Group(NamedTuple):
    """Tensors of a model that are converted together, and what the files have in their place."""

    keys: tuple[str, ...]
    shapes: dict[str, torch.Size]  # by the names in the files
    is_converted: bool  # whether loading does more than rename one tensor


class Loader:
    """Tells what transformers makes of the names in a checkpoint of `model`."""

    def __init__(self, model: Module, state: Tensors) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        transforms = get_model_conversion_mapping(model)
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, state

    def destination(self, name: str) -> tuple[str, bool]:
        """Returns the first key that the tensor `name` goes to, and whether it is converted."""
        from transformers.core_model_loading import rename_source_key

        rules = self.renamings, self.converters, self._prefix, self._state
        key, pattern = rename_source_key(name, *rules)
        return key, pattern is not None

    def loads(self, name: str) -> bool:
        return name in self._state or self.destination(name)[0] in self._state

    def takes_as_it_is(self, key: str) -> bool:
        """Tells whether a tensor that is stored under the model's own name arrives unchanged."""
        found, is_converted = self.destination(key)
        return found not in self._state or (found == key and not is_converted)

    def takes_packed(self, name: str, key: str) -> bool:
        """Tells whether the codes and the scales of `name` all arrive at the layer of `key`."""
        # Any part of a name that ends in "weight" would be taken for the tensor's.
        return "weight." not in name and all(
            self.destination(name + suffix) == (key + suffix, False) for suffix in ("", "_scale")
        )


def _tensors_in(nested: Any) -> list[Tensor]:
    leaves: list[object] = []
    map_aggregate(nested, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class _Provenance(TorchFunctionMode):
    """Notes for each tensor the keys of the tensors that it was computed from."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.keys = {id(tensor): {key} for key, tensor in tensors.items()}
        self._alive = [*tensors.values()]  # A freed tensor's `id` could be used again.

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        sources = [self.keys.get(id(leaf), set()) for leaf in _tensors_in((args, kwargs))]
        for tensor in _tensors_in(result):
            self.keys[id(tensor)] = set[str]().union(*sources)
            self._alive.append(tensor)
        return result


def stand_ins(tensors: Tensors) -> Tensors:
    """Returns tensors of the same shapes and dtypes, without values."""
    return {key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in tensors.items()}


def as_in_files(model: Module, tensors: Tensors) -> Tensors:
    """Converts a whole state_dict. A part would not do, since some names depend on other keys."""
    if not wrappers.is_pretrained(model):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    found: Tensors = revert_weight_conversion(model, tensors)
    return found


def groups_of(model: Module, tensors: Tensors) -> list[Group]:
    """Sorts the state into groups, in one pass that touches no values."""
    tensors = stand_ins(tensors)
    with _Provenance(tensors) as provenance:
        converted = as_in_files(model, tensors)
    members = {key: [key] for key in tensors}  # The keys of a group all lead to one list.
    sources = {name: provenance.keys.get(id(t), set()) for name, t in converted.items()}
    for first, *others in filter(None, sources.values()):
        for other in others:
            if members[other] is not members[first]:
                members[first] += members[other]
                members |= dict.fromkeys(members[other], members[first])
    shapes: dict[str, dict[str, torch.Size]] = {keys[0]: {} for keys in members.values()}
    for name, keys in sources.items():
        if keys:
            shapes[members[min(keys)][0]][name] = converted[name].shape
    # Some rules of renaming hold only once they have seen an earlier name.
    loader = Loader(model, tensors) if wrappers.is_pretrained(model) else None
    by_rule = {name for name in sorted(converted) if loader and loader.destination(name)[1]}
    return [
        Group(
            tuple(sorted(members[key])),
            found,
            any(name in by_rule or converted[name] is not tensors[key] for name in found),
        )
        for key, found in shapes.items()
    ]


def _keeps_rows(group: Group, tensors: Tensors) -> bool:
    """Tells whether the files hold a group as linear layers' weights of the same width."""
    widths = {tensors[key].shape[-1:] for key in group.keys}
    return bool(group.shapes) and all(
        name.rpartition(".")[2] == "weight" and {shape[1:]} == widths and shape.numel()
        for name, shape in group.shapes.items()
    )


def rows_of(model: Module, tensors: Tensors, groups: Iterable[Group]) -> dict[str, list[Rows]]:
    """Says which rows of the model's weights each matrix of `groups` has in the files.

    Narrow probes, whose elements are numbered, take the place of the weights in the conversion. A
    group is left out unless its files hold linear layers' weights that have each row exactly once.
    """
    groups = [group for group in groups if _keeps_rows(group, tensors)]
    probes, spans, count = stand_ins(tensors), dict[str, range](), 0
    for key in (key for group in groups for key in group.keys):
        leading = tensors[key].shape[:-1]
        spans[key] = range(count, count := count + leading.numel())
        numbers = torch.arange(spans[key].start * _PROBE_WIDTH, count * _PROBE_WIDTH, device="cpu")
        probes[key] = numbers.view(*leading, _PROBE_WIDTH)
    converted = as_in_files(model, probes)
    found: dict[str, list[Rows]] = {}
    for group in groups:
        first, last = spans[group.keys[0]].start, spans[group.keys[-1]].stop
        matrices = [converted[name] for name in group.shapes]
        if any(m.shape != (len(m), _PROBE_WIDTH) for m in matrices):
            continue
        together = torch.cat(matrices)
        in_order = together[together[:, 0].argsort()].flatten()
        if in_order.equal(torch.arange(first * _PROBE_WIDTH, last * _PROBE_WIDTH, device="cpu")):
            for name, matrix in zip(group.shapes, matrices, strict=True):
                found[name] = _runs(matrix[:, 0] // _PROBE_WIDTH, group.keys, spans)
    return found


def _runs(rows: Tensor, keys: Collection[str], spans: dict[str, range]) -> list[Rows]:
    """Cuts a list of row numbers wherever it passes from one weight to another."""
    names, stops = [*keys], rows.new_tensor([spans[key].stop for key in keys])
    owners, counts = torch.bucketize(rows, stops, right=True).unique_consecutive(return_counts=True)
    return [
        Rows(names[owner], run - spans[names[owner]].start)
        for owner, run in zip(owners.tolist(), rows.split(counts.tolist()), strict=True)
    ]
