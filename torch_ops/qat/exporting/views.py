"""Collects the tensors that each reader of a checkpoint is to load.

Servers read the tensors under their published names. Transformers converts those as it loads, and
gets some quantized ones wrong. For these it has tensors of its own, and an index of its own.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from torch_ops.qat.exporting import conversion, packing, split_experts
from torch_ops.qat.exporting.conversion import Group, Loader
from torch_ops.qat.exporting.packing import Packed
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.formats import Format
from torch_ops.qat.quantizers import Tensors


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


class Views:
    """Builds the view of the servers and that of transformers, which share what they can.

    `plain` lists the groups that are not packed. `loader` is None unless the model is from
    transformers.
    """

    def __init__(
        self, snapshot: Snapshot, format: Format, loader: Loader | None, plain: list[Group]
    ) -> None:
        self._snapshot, self._format, self._loader, self._plain = snapshot, format, loader, plain
        self.servers, self.transformers = View(), View()
        self.doubled: list[str] = []  # the packed weights that transformers gets unpacked
        self.has_plain_experts = False  # as in `formats.Options`
        self._packs_experts = False  # whether transformers gets any experts packed
        # Beside experts of 4 bits, a converted weight that is not packed must have its own name.
        decoded = (key for group in filter(_is_decoded, plain) for key in group.keys)
        self._may_pack_experts = (
            loader is None
            or format.passes_plain_tensors(packs_experts=True)
            or all(map(loader.takes_as_it_is, decoded))
        )

    def _write(self, packed: dict[str, Packed]) -> dict[str, Tensors]:
        return {name: self._format.write(name, each.matrix) for name, each in packed.items()}

    def add_packed(self, group: Group, packed: dict[str, Packed]) -> None:
        written = self._write(packed)
        self.servers.add(packed, written)
        if self._loader is None or self._format.stacks_experts:
            self.transformers.add(packed, written)
        elif self._snapshot.tensors[group.keys[0]].ndim == 3:
            self._add_experts(group, packed, written)
        elif not all(
            self._format.is_exact_in_transformers(each.matrix) for each in packed.values()
        ):
            self._add_doubled(group)
        elif packing.is_read_as_published(group, self._loader):
            self.transformers.add(packed, written)
        else:
            # Transformers cannot split or join packed layers, but takes them under its own names.
            own = {key: packing.whole(self._snapshot, key) for key in group.keys}
            self.transformers.add(own, self._write(own))

    def _add_experts(
        self, group: Group, packed: dict[str, Packed], written: dict[str, Tensors]
    ) -> None:
        adapted = {
            name: tensors
            for name, (matrix, _) in packed.items()
            if (tensors := self._format.expert_for_transformers(name, matrix, written[name]))
        }
        if self._may_pack_experts and len(adapted) == len(packed):
            self.transformers.add(packed, adapted)
            self._packs_experts = True
            self.has_plain_experts = self._format.passes_plain_tensors(packs_experts=True)
        else:
            self._add_doubled(group)

    def _add_doubled(self, group: Group) -> None:
        """Gives transformers the rounded values of a group that servers get packed."""
        self.transformers.tensors |= {key: self._snapshot.values(key) for key in group.keys}
        self.doubled += group.keys

    def add_plain(self, split: Collection[str]) -> None:
        """Adds the groups that are not packed.

        Call it last, because the packed groups decide what transformers can convert. `split` names
        the experts that are stored as linear layers.
        """
        snapshot = self._snapshot
        values = {key: snapshot.values(key) for group in self._plain for key in group.keys}
        state = conversion.stand_ins(snapshot.tensors) | values
        converted = conversion.as_in_files(snapshot.model, state)
        passes = self._format.passes_plain_tensors(self._packs_experts)
        for group in self._plain:
            own = {key: values[key] for key in group.keys}
            published = {name: converted[name] for name in group.shapes}
            if (key := group.keys[0]).rpartition(".")[0] in split:
                own = published = split_experts.tensors_for(key, values[key])
            self.has_plain_experts |= _is_decoded(group) and passes
            self.servers.tensors |= published
            self.transformers.tensors |= own if _is_decoded(group) and not passes else published

    def add_carried(self, tensors: Tensors) -> None:
        for view in (self.servers, self.transformers):
            view.tensors |= {name: t for name, t in tensors.items() if name not in view.tensors}
