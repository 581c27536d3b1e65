"""Puts an export into a folder without losing anything that is there.

The new files are written to a hidden directory inside the folder, and then moved one by one. For
as long as that takes, `config.json` is a note that no reader accepts.
"""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from torch_ops.qat import records

# Each file of weights that `export` writes has this in its header.
MARK = {"written_by": "torch_ops.qat.export"}
CONFIG = "config.json"

_FOREIGN = "holds a model that this function did not write"
_STAGING = ".torch_ops-export-"
_UNFINISHED = b"torch_ops.qat.export did not finish this folder. Export to it again.\n"
_INDEX = re.compile(r".*\.safetensors\.index\.json")
_OTHER_MODEL = re.compile(
    r".*model.*\.(bin(\.index\.json)?|h5|msgpack)|model_index\.json|.*\.distcp"
)
# These count as another model only where there is no earlier export, which they may be made from.
_CONVERTED_MODEL = re.compile(r".*\.(onnx|gguf)|.*(model|consolidated|checkpoint).*\.(pth?|ckpt)")
# These files of an earlier export are deleted, because they might misdescribe the new weights.
_DESCRIPTIONS = "generation_config.json", "quantization_config.json", "modules.json", records.FILE


def _refuse(folder: Path, obstacle: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat.export: folder {folder} {obstacle}: choose another")


def _is_ours(file: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt") as weights:
            return bool(MARK.items() <= (weights.metadata() or {}).items())
    except (SafetensorError, OSError):  # such as a pointer of git-lfs, or a broken link
        return False


def _is_unfinished(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes() == _UNFINISHED


def _earlier_export(folder: Path) -> list[Path]:
    """Lists the files that an export replaces, and refuses a folder with any other model."""
    names = sorted(os.listdir(folder))
    if "adapter_config.json" in names:
        _refuse(folder, "holds an adapter, which would be loaded on top")
    weights = [name for name in names if name.endswith(".safetensors")]
    foreign = [name for name in weights if not _is_ours(folder / name)]
    foreign += filter(_OTHER_MODEL.fullmatch, names)
    indices = [*filter(_INDEX.fullmatch, names)]
    is_unfinished = _is_unfinished(folder)
    if not (weights or is_unfinished):
        foreign += [name for name in names if name == CONFIG or name in indices]
        foreign += filter(_CONVERTED_MODEL.fullmatch, names)
    if foreign:
        _refuse(folder, f"{_FOREIGN} ({foreign[0]})")
    descriptions = [name for name in names if name in _DESCRIPTIONS and (weights or is_unfinished)]
    return [folder / name for name in (*indices, *weights, *descriptions)]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Waits until a file or a directory is on the disk. A bucket may refuse that for the latter."""
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError:
            if path.is_file():
                raise


def _move_in(staging: Path, folder: Path) -> None:
    """Moves the new files in, in an order that never leaves a mixture that loads."""
    old = _earlier_export(folder)  # Another program may have written since the first check.
    files = sorted(path for path in staging.rglob("*") if path.is_file())
    # A reader that needs no config starts from an index, so those come after the weights.
    files.sort(key=lambda file: (file == staging / CONFIG, bool(_INDEX.fullmatch(file.name))))
    for file in () if old or _is_unfinished(folder) else files:
        if file.suffix == ".safetensors" and (folder / file.relative_to(staging)).exists():
            _refuse(folder, f"{_FOREIGN} ({file.relative_to(staging)})")
    # A tokenizer that is replaced must not leave its template to the new one.
    if old and (staging / "tokenizer_config.json").exists():
        old += folder.glob("chat_template.jinja")
    has_config = (staging / CONFIG).exists()
    (note := staging / ".note").write_bytes(_UNFINISHED)
    for file in (*files, note):
        flush(file)
    os.replace(note, folder / CONFIG)
    flush(folder)
    for file in old:
        file.unlink()
    for file in files:
        if file == staging / CONFIG:
            flush(folder)
        target = folder / file.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(file, target)
    if not has_config:
        (folder / CONFIG).unlink()
    flush(folder)


@contextlib.contextmanager
def _created(folder: Path, refuse: Callable[[Path, str], NoReturn]) -> Iterator[None]:
    """Makes the folder and its parents, and removes them again if they stay empty."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    if not (folder.parents[len(missing) - 1] if missing else folder).is_dir():
        refuse(folder, "lies inside a file" if missing else "is a file")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in missing:
                path.rmdir()


@contextlib.contextmanager
def staging_in(
    folder: Path, check: Callable[[], object], refuse: Callable[[Path, str], NoReturn]
) -> Iterator[Path]:
    """Waits for other exports to `folder`, and yields an empty, hidden directory inside it.

    `check` may raise before anything in the folder changes. `refuse` raises if it is no folder.
    """
    with _created(folder, refuse), _opened(folder) as descriptor:
        is_alone = False
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_alone = True
        check()
        for abandoned in folder.glob(f"{_STAGING}*") if is_alone else ():
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
            yield Path(staging)


def check_replaceable(folder: Path) -> None:
    """Raises what an export to `folder` would raise before it writes anything."""
    with staging_in(folder, lambda: _earlier_export(folder), _refuse):
        pass


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty directory, whose files then take the place of the export in `folder`.

    Entering refuses a folder that holds another model, and waits for other exports to it.
    """
    with staging_in(folder, lambda: _earlier_export(folder), _refuse) as staging:
        yield staging
        _move_in(staging, folder)
