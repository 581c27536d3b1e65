"""Writes the tensors of a checkpoint as safetensors files, and reads them back to check them."""

import contextlib
import json
from pathlib import Path

import torch

from torch_ops.qat.exporting import folder, proof
from torch_ops.qat.exporting.checkpoint import Checkpoint
from torch_ops.qat.exporting.views import View
from torch_ops.qat.quantizers import Tensors

_SHARD_BYTES = 5 * 10**9


def _split(tensors: Tensors) -> list[Tensors]:
    shards: list[Tensors] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _apart(shard: Tensors) -> Tensors:
    """Puts the tensors on the CPU, and copies those that overlap, which safetensors refuses."""
    found = {name: tensor.detach().cpu().contiguous() for name, tensor in shard.items()}
    end = 0
    for name, tensor in sorted(found.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end:
            found[name] = tensor.clone()
        else:
            end = tensor.data_ptr() + tensor.nbytes
    return found


def _save(shards: list[Tensors], stem: str, directory: Path, is_indexed: bool) -> list[str]:
    """Writes a file for each shard, and returns their names."""
    from safetensors.torch import save_file

    files = [f"{stem}-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    files = files if is_indexed else [f"{stem}.safetensors"]
    for file, shard in zip(files, shards, strict=True):
        save_file(_apart(shard), directory / file, {"format": "pt"} | folder.MARK)
        # The library leaves the file readable by its owner alone, whatever the umask.
        (directory / file).chmod((directory / folder.CONFIG).stat().st_mode)
    return files


def _write_index(path: Path, shards: dict[str, Tensors]) -> None:
    size = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    files = {name: file for file, shard in shards.items() for name in shard}
    index = {"metadata": {"total_size": size}, "weight_map": files}
    path.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_plain(tensors: Tensors, stem: str, directory: Path) -> Path:
    """Writes one set of tensors, and returns the file that a reader starts from."""
    shards = _split(tensors)
    files = _save(shards, stem, directory, len(shards) > 1)
    if len(shards) == 1:
        return directory / files[0]
    index = directory / f"{stem}.safetensors.index.json"
    _write_index(index, dict(zip(files, shards, strict=True)))
    return index


def write(checkpoint: Checkpoint, directory: Path) -> tuple[Path, Path]:
    """Writes the weights. Returns the file that servers start from, and transformers' own."""
    servers, own = checkpoint.for_servers.tensors, checkpoint.for_transformers.tensors
    common = {name: tensor for name, tensor in servers.items() if own.get(name) is tensor}
    if len(common) == len(servers) == len(own):
        entry = write_plain(common, "model", directory)
        return entry, entry
    # Readers load whole files, so what only one of them may see has files of its own.
    shared, for_servers, for_transformers = (
        _split({name: t for name, t in tensors.items() if tensors is common or name not in common})
        for tensors in (common, servers, own)
    )
    standard = shared + for_servers
    files = _save(standard, "model", directory, True)
    own_files = files[: len(shared)] + _save(for_transformers, "transformers", directory, True)
    indices = (directory / f"{stem}.safetensors.index.json" for stem in ("model", "transformers"))
    _write_index(first := next(indices), dict(zip(files, standard, strict=True)))
    _write_index(
        second := next(indices), dict(zip(own_files, shared + for_transformers, strict=True))
    )
    return first, second


def verify(entry: Path, view: View, checkpoint: Checkpoint | None, device: torch.device) -> None:
    """Reads the files as a reader would, from `entry` on, and compares them with the model."""
    from safetensors import safe_open

    files = [entry.name]
    if entry.suffix == ".json":
        files = sorted({*json.loads(entry.read_bytes())["weight_map"].values()})
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(safe_open(entry.with_name(f), "pt")) for f in files]
        holders = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        for name in holders.keys() ^ view.tensors.keys():
            proof.fail(name, "is in only one of the model and the files")
        for name, tensor in view.tensors.items():
            proof.check_bytes(name, holders[name].get_tensor(name), tensor.detach())
        for name, ((matrix, checksums), names) in view.matrices.items():
            assert checkpoint is not None
            stored = {n: holders[n].get_tensor(n) for n in names}
            parts = checkpoint.format.read(name, stored, matrix.recipe)
            values = matrix.recipe._weight_quantizer().decode(parts, matrix.dtype, device)
            proof.check_rows(name, values, checksums)
