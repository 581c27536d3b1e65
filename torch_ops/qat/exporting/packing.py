"""Assembles the matrices of the files from the codes of the model's weights.

A weight that cannot be packed exactly is set aside with the reason, and stored as its values.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops.qat import siblings
from torch_ops.qat.exporting import conversion, servers, split_experts
from torch_ops.qat.exporting.conversion import Group, Loader, Rows
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.formats import Format, Matrix
from torch_ops.qat.quantizers import Tensors

_TOP_BLOCK_SCALE = 448  # the largest e4m3 number
_SCALE_OF_ZEROS = 0.125  # what is stored for a block of zeros, where any scale would do


class Packed(NamedTuple):
    matrix: Matrix
    checksums: Tensor  # one for each of the trained rows that the matrix holds


class PackedGroup(NamedTuple):
    group: Group
    packed: dict[str, Packed]  # by the names in the files


class Packing(NamedTuple):
    packed: dict[str, Packed]  # by the names in the files
    reasons: dict[str, str]  # why a prepared weight stays unpacked, by its key


class Unpackable(Exception):
    """The message completes the sentence "These weights are stored unpacked, because ..."."""


def _select(tensor: Tensor, indices: Tensor) -> Tensor:
    """Returns some rows of a tensor. If they are neighbours, nothing is copied."""
    rows = tensor.flatten(0, -2)
    if bool((indices.diff() == 1).all()):
        return rows[int(indices[0]) : int(indices[-1]) + 1]
    return rows.view(torch.uint8)[indices].view(rows.dtype)


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _gather(snapshot: Snapshot, runs: list[Rows]) -> Packed:
    """Builds a matrix from rows. Each row keeps the tensor scale of its weight, if there is one."""
    recipe, *others = {snapshot.weights[key].recipe for key, _ in runs}
    if others:
        raise Unpackable("the files join them with a weight that has another recipe")
    tile_rows = recipe.weights._spec().tile_rows or 1
    columns: dict[str, list[Tensor]] = collections.defaultdict(list)
    for key, indices in runs:
        weight = snapshot.weights[key]
        if "codes" not in weight.parts:
            raise Unpackable("their rows do not fill whole bytes")
        height, scales = weight.shape[-2], weight.parts["scales"]
        stack, row = indices // height, indices % height
        columns["codes"].append(_select(weight.parts["codes"], indices))
        columns["scales"].append(_select(scales, stack * scales.shape[-2] + row // tile_rows))
        if "zero_points" in weight.parts:
            columns["zero_points"].append(_select(weight.parts["zero_points"], indices))
        columns["checksums"].append(weight.checksums[indices])
        if "global_scale" in weight.parts:
            of_rows = weight.parts["global_scale"].expand(*weight.shape[:-1], 1)
            columns["global_scale"].append(of_rows.reshape(-1, 1)[indices])
    parts = {name: _join(tensors) for name, tensors in columns.items()}
    checksums = parts.pop("checksums")
    if tile_rows > 1:
        each_row, parts["scales"] = parts["scales"], parts["scales"][::tile_rows]
        if not parts["scales"].repeat_interleave(tile_rows, 0)[: len(each_row)].equal(each_row):
            raise Unpackable(f"tiles of {tile_rows} rows lie across the layers of the files")
    input_amax = max(snapshot.weights[key].input_amax for key, _ in runs)
    shape = torch.Size([len(checksums), weight.shape[-1]])
    return Packed(Matrix(recipe, parts, shape, weight.dtype, input_amax), checksums)


def share_global_scale(matrices: list[Tensors]) -> None:
    """Gives the matrices one global scale, and shifts their block scales so that no value changes.

    The largest block scale ends up as close to its limit as a power of two allows.
    """
    # The scale of a block of zeros is free, and must not decide anything. A block has 8 bytes.
    used = [(m["codes"] & 0x77).contiguous().view(torch.int64) != 0 for m in matrices]
    scales = [m["scales"].double() * mask for m, mask in zip(matrices, used, strict=True)]
    divisors = [m["global_scale"].double() for m in matrices]
    used_divisors = torch.cat([d[mask.any(-1)] for d, mask in zip(divisors, used, strict=True)])
    shared = used_divisors.min() if len(used_divisors) else divisors[0].new_ones(())
    scales = [scale * (shared / divisor) for scale, divisor in zip(scales, divisors, strict=True)]
    if top := max(float(scale.max()) for scale in scales):
        shift = 2.0 ** int(shared.new_tensor(_TOP_BLOCK_SCALE / top).log2().floor())
        shared, scales = shared * shift, [scale * shift for scale in scales]
    for parts, scale, mask in zip(matrices, scales, used, strict=True):
        stored = torch.where(mask, scale, _SCALE_OF_ZEROS).float().to(torch.float8_e4m3fn)
        if not (stored.double() * mask).equal(scale) or shared.float() != shared:
            raise Unpackable("servers need one tensor scale for them, and none holds them all")
        parts.update(scales=stored, global_scale=shared.float().view(1))


def whole(snapshot: Snapshot, key: str) -> Packed:
    """Returns a weight with the rows that it has in the model."""
    weight = snapshot.weights[key]
    matrix = Matrix(weight.recipe, weight.parts, weight.shape, weight.dtype, weight.input_amax)
    return Packed(matrix, weight.checksums)


def is_read_as_published(group: Group, loader: Loader) -> bool:
    """Tells whether transformers can load a linear layer packed, under its name in the files."""
    return not group.is_converted and loader.takes_packed(min(group.shapes), group.keys[0])


def _objection(
    snapshot: Snapshot,
    group: Group,
    rows: dict[str, list[Rows]],
    format: Format,
    loader: Loader | None,
) -> str | None:
    """Says why a group cannot be packed, whatever its values are, or returns None."""
    weights = [snapshot.weights[key] for key in group.keys if key in snapshot.weights]
    if len(weights) < len(group.keys):
        return "the files join them with a weight that is not rounded"
    if not group.shapes or group.shapes.keys() - rows.keys():
        return "this model's files do not hold them as linear layers"
    if snapshot.is_embedding(group.keys[0]) and not (
        servers.looks_up_codes(snapshot.model) and format.holds_embedding(weights[0].recipe)
    ):
        return "servers cannot look up such codes in this model's embeddings"
    is_dense = snapshot.tensors[group.keys[0]].ndim == 2
    # vLLM transposes a tensor that is called `weight` there, even if it holds codes.
    if is_dense and weights[0].is_transposed and not format.renames_codes(weights[0].recipe):
        return "servers cannot load such codes for a layer that is stored transposed"
    if (
        loader
        and is_dense
        and not is_read_as_published(group, loader)
        and not all(loader.takes_packed(key, key) for key in group.keys)
    ):
        return "transformers would not find their codes under any name"
    if any(weight.recipe._needs_calibration() and not weight.input_amax > 0 for weight in weights):
        return "no batch has reached them in training mode, so their inputs have no scale"
    return None


def _fused_in(names: Iterable[str]) -> list[list[str]]:
    """Sorts the matrices of the files into those that a server joins, in its order."""
    found: dict[object, dict[int, str]] = collections.defaultdict(dict)
    for name in names:
        layer, _, kind = name.rpartition(".")
        if kind == "weight":
            _, order = group = siblings.group_of(layer)
            found[group][order.index(layer.rpartition(".")[2])] = name
    return [[name for _, name in sorted(parts.items())] for parts in found.values()]


def pack(
    snapshot: Snapshot,
    groups: list[Group],
    split: set[str],
    unpackable: dict[str, str],
    format: Format,
    loader: Loader | None,
) -> Packing:
    """Packs every weight that can be.

    `split` has the keys of the weights that `split_experts` cuts, and `unpackable` the reasons
    that are known already. `loader` is None unless the model is from transformers.
    """
    if format.stacks_experts:
        return Packing({key: whole(snapshot, key) for key in snapshot.weights}, {})
    group_of = {name: group for group in groups for name in group.shapes}
    groups = [group for group in groups if not snapshot.weights.keys().isdisjoint(group.keys)]
    apart = split | {key for key, weight in snapshot.weights.items() if weight.is_transposed}
    converted = [group for group in groups if apart.isdisjoint(group.keys)]
    rows = conversion.rows_of(snapshot.model, snapshot.tensors, converted)
    for key in snapshot.weights.keys() & split:
        rows |= split_experts.rows_for(key, snapshot.weights[key].shape)
    packing = Packing({}, {})

    def set_aside(group: Group, reason: str) -> None:
        for name in group.shapes:
            packing.packed.pop(name, None)
        for key in snapshot.weights.keys() & group.keys:
            packing.reasons.setdefault(key, reason)

    for group in groups:
        try:
            if objection := _objection(snapshot, group, rows, format, loader):
                raise Unpackable(objection)
            for name in group.shapes:
                packing.packed[name] = _gather(snapshot, rows[name])
                if objection := format.objection(packing.packed[name].matrix):
                    raise Unpackable(objection)
            if group.keys[0] in unpackable:
                raise Unpackable(unpackable[group.keys[0]])
        except Unpackable as reason:
            set_aside(group, str(reason))

    fused = _fused_in(group_of)
    for names in fused:
        matrices = {name: packing.packed[name].matrix for name in names if name in packing.packed}
        try:
            if len({matrix.recipe for matrix in matrices.values()}) > 1:
                raise Unpackable("servers fuse them with a layer that has another recipe")
            if loader and matrices and (objection := servers.objection(snapshot.model, matrices)):
                raise Unpackable(objection)
            if any("global_scale" in matrix.parts for matrix in matrices.values()):
                share_global_scale([matrix.parts for matrix in matrices.values()])
        except Unpackable as reason:
            for name in names:
                set_aside(group_of[name], str(reason))

    # Setting one group aside can split another set of siblings.
    while loader and (
        halves := [
            name
            for names in fused
            if not all(name in packing.packed for name in names)
            for name in names
            if name in packing.packed
        ]
    ):
        for name in halves:
            set_aside(group_of[name], "servers fuse them with a layer that is not packed")
    return packing
