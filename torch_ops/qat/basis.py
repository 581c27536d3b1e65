"""Notes what a rounded weight was made from, and tells quickly whether all of that is unchanged."""

import copy
from collections.abc import Mapping
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_ops._core import compat


class Basis:
    """Some parameters and settings.

    `residents` maps the `id` of each parameter that stays in memory to its address. If any other
    tensor is added, the basis is not `is_stable`: sharding or offloading may have lent that one.
    """

    def __init__(self, residents: Mapping[int, int]) -> None:
        self._residents, self.is_stable = residents, True
        self.parameters: list[Tensor] = []
        self._addresses: list[int] = []
        self._counted: list[Tensor] = []  # the parameters that have a version counter
        self._versions: list[int] = []
        self._tables: list[Any] = []
        self._keys: list[str] = []
        self._entries: list[object] = []
        self._containers: list[object] = []
        self._contents: list[object] = []

    def add_entry(self, table: Mapping[str, object], key: str) -> Any:
        """Notes which object a dict has under `key`, or that it has none. Returns that object."""
        self._tables.append(table)
        self._keys.append(key)
        self._entries.append(value := table.get(key))
        return value

    def add_contents(self, table: Mapping[str, object], key: str) -> None:
        """Does the same for a list or a dict of plain values, which may be changed in place."""
        self._containers.append(container := self.add_entry(table, key))
        self._contents.append(copy.copy(container))

    def add_child(self, module: Module, *path: str) -> Any:
        for name in path:
            module = self.add_entry(compat.children_of(module), name)
        return module

    def add_parameter(self, module: Module, name: str) -> None:
        parameter = self.add_entry(compat.tables_of(module).parameters, name)
        address = self._residents.get(id(parameter))
        if address is None or address != parameter.data_ptr() or name in vars(module):
            self.is_stable = False
            return
        self.parameters.append(parameter)
        self._addresses.append(address)
        if not parameter.is_inference():
            self._counted.append(parameter)

    def read_versions(self) -> None:
        self._versions = [*map(compat.version_of, self._counted)]

    def holds(self) -> bool:
        """This runs for each layer and token, so its loops are all in C."""
        return (
            all(map(is_, map(dict.get, self._tables, self._keys), self._entries))
            and self._containers == self._contents
            and [*map(Tensor.data_ptr, self.parameters)] == self._addresses
            and [*map(compat.version_of, self._counted)] == self._versions
        )
