"""Arranges the scales of a checkpoint's matrices as the model arranges their rows."""

import collections
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_ops.qat import layers, records
from torch_ops.qat.exporting import conversion
from torch_ops.qat.exporting.conversion import Rows
from torch_ops.qat.loading import experts
from torch_ops.qat.loading.packed import Packed
from torch_ops.qat.quantizers import Tensors


class _Piece(NamedTuple):
    """Some rows of a weight."""

    matrix: Packed
    in_matrix: slice
    in_weight: Tensor


def turned(model: nn.Module, key: str) -> Tensor:
    """Returns a weight of the model with its inputs along the last dimension."""
    module, weight = model.get_submodule(key.rpartition(".")[0]), model.get_parameter(key)
    kind = layers.kind_of(module)
    return weight.mT if kind and kind.stores_transposed(module) else weight


def _rows_in_files(model: nn.Module, names: Collection[str]) -> dict[str, list[Rows]]:
    state = conversion.stand_ins(dict(model.named_parameters(remove_duplicate=False)))
    groups = conversion.groups_of(model, state)
    rows = conversion.rows_of(model, state, groups)
    for stack in experts.stacks_in(model, names).values():
        rows |= {name: [own] for name, own in stack.rows.items()}
    # A matrix may also be a whole weight, under the model's name for it or under the files'.
    renamed = {min(g.shapes): g.keys[0] for g in groups if g.shapes and not g.is_converted}
    for name, key in ({key: key for key in state} | renamed).items():
        if state[key].ndim > 1 and (name not in rows or name in renamed):
            rows[name] = [Rows(key, torch.arange(turned(model, key).shape[:-1].numel()))]
    return rows


def _of_each_row(matrix: Packed) -> Tensors:
    """Returns the matrix's parts other than the codes, with one row for each of its rows."""
    parts = matrix.parts()
    shape, tile_rows = parts.pop("codes").shape, matrix.recipe.weights._spec().tile_rows
    if tile_rows is not None:
        parts["scales"] = parts["scales"].repeat_interleave(tile_rows, -2)[..., : shape[-2], :]
    if "global_scale" in parts:
        parts["global_scale"] = parts["global_scale"].float().expand(*shape[:-1], 1)
    return {name: tensor.flatten(0, -2) for name, tensor in parts.items()}


def _entry(shape: torch.Size, pieces: list[_Piece]) -> records.Entry | None:
    recipe, *others = {piece.matrix.recipe for piece in pieces}
    order = torch.cat([piece.in_weight for piece in pieces]).argsort()
    if others or len(order) != shape[:-1].numel():
        return None
    parts = [{n: t[p.in_matrix] for n, t in _of_each_row(p.matrix).items()} for p in pieces]
    given = {}
    for name, first in parts[0].items():  # Torch cannot index every 8-bit float.
        joined = torch.cat([each[name].float() for each in parts])[order]
        given[name] = joined.to(first.dtype).view(*shape[:-1], -1)
    given["scales"] = given["scales"][..., :: recipe.weights._spec().tile_rows, :].contiguous()
    return records.Entry(recipe, max(piece.matrix.input_amax for piece in pieces), fixed=given)


def entries_for(model: nn.Module, packed: dict[str, Packed]) -> dict[str, records.Entry]:
    """Describes each weight whose rows are all packed by one recipe, with its scales."""
    if not packed:
        return {}
    rows, pieces = _rows_in_files(model, packed), collections.defaultdict(list)
    if packed.keys() - rows.keys() and "_weight_conversions" in vars(model):
        # Transformers reverts only the conversions that it has used, which were too few if it had
        # tensors of its own. Without that list it reverts all, and so will a later export.
        used = vars(model).pop("_weight_conversions")
        published = _rows_in_files(model, packed)
        if len(packed.keys() & published.keys()) > len(packed.keys() & rows.keys()):
            rows = published
        else:
            vars(model)["_weight_conversions"] = used
    for name, matrix in packed.items():
        start = 0
        for key, indices in rows.get(name, ()):
            place = slice(start, start := start + len(indices))
            # An export may hold a weight twice: whole for transformers, and cut up for servers.
            if name == key or key not in packed:
                pieces[key].append(_Piece(matrix, place, indices))
    found = {key: _entry(turned(model, key).shape, own) for key, own in pieces.items()}
    return {key: entry for key, entry in found.items() if entry is not None}
