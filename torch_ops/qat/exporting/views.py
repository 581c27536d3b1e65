"""Collects the tensors that each reader of a checkpoint is to load.

Servers read the tensors under their published names. Transformers converts those as it loads, and
gets some quantized ones wrong. For these it has tensors of its own, and an index of its own.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from torch_ops.qat.exporting import conversion, packing, servers, split_experts
from torch_ops.qat.exporting.conversion import Group, Loader
from torch_ops.qat.exporting.packing import Packed, PackedGroup
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.formats import Format
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import Recipe


class Stored(NamedTuple):
    """A packed matrix, and the names of the tensors that hold it."""

    packed: Packed
    names: list[str]


@dataclasses.dataclass
class View:
    """All that one reader loads."""

    tensors: Tensors = dataclasses.field(default_factory=dict)
    matrices: dict[str, Stored] = dataclasses.field(default_factory=dict)

    def add(self, packed: dict[str, Packed], written: dict[str, Tensors]) -> None:
        for name, tensors in written.items():
            self.tensors |= tensors
            self.matrices[name] = Stored(packed[name], [*tensors])


def _is_decoded(group: Group) -> bool:
    """Tells whether transformers hands a group to the format's decoder, even if it is unpacked."""
    return group.is_converted and all(name.endswith(".weight") for name in group.shapes)


def _by_use(groups: Iterable[PackedGroup]) -> list[Recipe]:
    """Lists the recipes of these groups, starting with the one that has the most weights."""
    sizes: collections.Counter[Recipe] = collections.Counter()
    for matrix, _ in (each for group in groups for each in group.packed.values()):
        sizes[matrix.recipe] += matrix.shape.numel()
    return [recipe for recipe, _ in sizes.most_common()]


class Views:
    """Builds the view of the servers and that of transformers, which share what they can.

    `plain` lists the groups that are not packed, and `split` the weights that are cut into linear
    layers. `loader` is None unless the model is from transformers.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        format: Format,
        loader: Loader | None,
        plain: list[Group],
        split: split_experts.Split,
    ) -> None:
        self._snapshot, self._format, self._loader = snapshot, format, loader
        self._plain, self._split, self._split_for_servers = plain, *split
        self.servers, self.transformers = View(), View()
        self.doubled: list[str] = []  # the packed weights that transformers gets unpacked
        self.first: Recipe | None = None  # the recipe of most packed linear layers
        self.experts: Recipe | None = None  # as in `formats.Options`
        self.stacked_recipes: set[Recipe] = set()  # as in `formats.Options`
        self.has_plain_experts = False  # as in `formats.Options`

    def _write(self, packed: dict[str, Packed]) -> dict[str, Tensors]:
        return {name: self._format.write(name, each.matrix) for name, each in packed.items()}

    def _is_stacked(self, group: Group) -> bool:
        key = group.keys[0]
        return self._snapshot.tensors[key].ndim == 3 and key not in self._split

    def add_packed(self, groups: list[PackedGroup], dequantize: bool) -> None:
        """Adds all the packed groups. `dequantize` is as in `formats.Options`.

        What transformers unpacks as it loads, it decodes by one recipe for all experts, and by one
        for all other layers.
        """
        linear = _by_use(each for each in groups if not self._is_stacked(each.group))
        stacked = _by_use(each for each in groups if self._is_stacked(each.group))
        self.first, self.stacked_recipes = next(iter(linear), None), {*stacked} - {*linear}
        for group, packed in groups:
            written, matrices = self._write(packed), [each.matrix for each in packed.values()]
            recipes = {matrix.recipe for matrix in matrices}
            self.servers.add(packed, written)
            if self._loader is None or self._format.stacks_experts:
                self.transformers.add(packed, written)
            elif group.keys[0] in self._split_for_servers:
                self._add_doubled(group)
            elif self._is_stacked(group):
                if not (recipes == {stacked[0]} and self._add_experts(packed, written)):
                    self._add_doubled(group)
            elif (dequantize and recipes != {self.first}) or not all(
                map(self._format.is_exact_in_transformers, matrices)
            ):
                self._add_doubled(group)
            elif group.keys[0] in self._split or packing.is_read_as_published(group, self._loader):
                self.transformers.add(packed, written)
            else:
                # Transformers cannot split or join packed layers, but takes them by its own names.
                own = {key: packing.whole(self._snapshot, key) for key in group.keys}
                self.transformers.add(own, self._write(own))

    def _add_experts(self, packed: dict[str, Packed], written: dict[str, Tensors]) -> bool:
        """Gives transformers packed experts if it can decode them, and tells whether it can."""
        assert self._loader is not None
        recipe = next(iter(packed.values())).matrix.recipe
        adapted = {
            name: tensors
            for name, (matrix, _) in packed.items()
            if (tensors := self._format.expert_for_transformers(name, matrix, written[name]))
        }
        # Beside experts of 4 bits, a converted weight that is not packed must have its own name.
        passes = self._format.passes_plain_tensors(recipe)
        decoded = (key for group in filter(_is_decoded, self._plain) for key in group.keys)
        if len(adapted) < len(packed) or not (
            passes or self.experts or all(map(self._loader.takes_as_it_is, decoded))
        ):
            return False
        self.transformers.add(packed, adapted)
        self.experts, self.has_plain_experts = recipe, passes
        return True

    def _as_in_transformers(self, key: str, values: Tensor) -> Tensors:
        return split_experts.tensors_for(key, values) if key in self._split else {key: values}

    def _add_doubled(self, group: Group) -> None:
        """Gives transformers the rounded values of a group that servers get packed."""
        for key in group.keys:
            self.transformers.tensors |= self._as_in_transformers(key, self._snapshot.values(key))
        self.doubled += group.keys

    def add_plain(self) -> None:
        """Adds the groups that are not packed.

        Call it last, because the packed groups decide what transformers can convert.
        """
        snapshot = self._snapshot
        values = {key: snapshot.values(key) for group in self._plain for key in group.keys}
        state = conversion.stand_ins(snapshot.tensors) | values
        converted = conversion.as_in_files(snapshot.model, state)
        passes = self._format.passes_plain_tensors(self.experts)
        for group in self._plain:
            own = {key: values[key] for key in group.keys}
            if (key := group.keys[0]) in self._split:
                own = published = self._as_in_transformers(key, values[key])
            else:
                published = {name: converted[name] for name in group.shapes}
            self.has_plain_experts |= _is_decoded(group) and passes
            takes_own = _is_decoded(group) and not passes
            if servers.takes_transposed(snapshot.layer_of(key)):
                published = dict.fromkeys(published, own[key].mT)
                # Transformers can tell the two layouts apart only by their shapes.
                takes_own = own[key].shape == own[key].mT.shape
            self.servers.tensors |= published
            self.transformers.tensors |= own if takes_own else published

    def add_carried(self, tensors: Tensors) -> None:
        for view in (self.servers, self.transformers):
            view.tensors |= {name: t for name, t in tensors.items() if name not in view.tensors}
