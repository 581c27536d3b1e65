"""The hidden folder inside OUT in which a run keeps what it needs to resume after a kill."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from torch_ops._cli.quantize import card
from torch_ops._cli.quantize.options import Refusal
from torch_ops.qat.exporting import folder as folders

NAME = ".torch_ops-quantize"
_SETTINGS, _LOCK = "settings.json", "lock"


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _put_in_place(finished: Path, target: Path) -> None:
    """Renames a file or a folder once it is on the disk, so that `target` is never half written."""
    for path in (*finished.rglob("*"), finished):
        folders.flush(path)
    os.replace(finished, target)


class Workspace:
    def __init__(self, out: Path) -> None:
        self.out = out.resolve()
        self.folder = self.out / NAME

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuses an OUT that may not be written, and keeps other runs out of it.

        The hidden folder is removed in the end, unless a run that failed has left work in it.
        """
        try:
            was_there = self.out.exists()
            folders.check_replaceable(self.out)
            card.check_replaceable(self.out)
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.folder / _LOCK, timeout=0)
            lock.acquire()
        except filelock.Timeout as error:
            raise Refusal(f"OUT {self.out} is being written by another run") from error
        except OSError as error:
            raise Refusal(f"OUT {self.out} cannot be written: {error.strerror}") from error
        except ValueError as error:
            raise Refusal(str(error).replace("torch_ops.qat.export: folder", "OUT", 1)) from error
        is_finished = False
        try:
            yield
            is_finished = True
        finally:
            if is_finished or {*os.listdir(self.folder)} <= {_SETTINGS, _LOCK}:
                shutil.rmtree(self.folder, ignore_errors=True)
            lock.release()
            if not was_there and not any(self.out.iterdir()):
                self.out.rmdir()

    def start(self, settings: dict[str, Any]) -> None:
        """Keeps the work of an earlier run with these settings. It never discards any training."""
        file = self.folder / _SETTINGS
        earlier = json.loads(file.read_text()) if file.exists() else {}
        if earlier == settings:
            return
        if self.last_checkpoint() is not None:
            changed = next(name for name in settings if settings[name] != earlier.get(name))
            raise Refusal(
                f"OUT holds an unfinished run with another {changed} ({earlier.get(changed)}, and "
                f"now {settings[changed]}): repeat that run's command, or delete {self.folder}"
            )
        for path in self.folder.iterdir():
            if path.name != _LOCK:
                _remove(path)
        (new := file.with_suffix(".new")).write_text(json.dumps(settings))
        _put_in_place(new, file)

    def rows_file(self, name: str) -> Path:
        return self.folder / f"{name}.pt"

    def keep_rows(self, name: str, rows: Tensor) -> None:
        torch.save(rows, new := self.folder / f"{name}.new")
        _put_in_place(new, self.rows_file(name))

    def _checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"), key=lambda path: int(path.name[len("step-") :]))

    def last_checkpoint(self) -> Path | None:
        return next(reversed(self._checkpoints()), None)

    def keep_checkpoint(self, step: int) -> None:
        """Marks the trainer's checkpoint as whole, and only then deletes those before it."""
        _put_in_place(self.folder / f"checkpoint-{step}", self.folder / f"step-{step}")
        for path in (*self._checkpoints()[:-1], *self.folder.glob("checkpoint-*")):
            _remove(path)
