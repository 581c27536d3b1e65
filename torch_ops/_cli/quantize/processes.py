"""The processes that torchrun has started, or the only one."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed
from tqdm import tqdm

Value = TypeVar("Value")

# The others wait while the first process writes a checkpoint or the export.
_PATIENCE = datetime.timedelta(hours=2)


class Process(NamedTuple):
    rank: int
    total: int  # the number of processes
    device: torch.device

    @classmethod
    def current(cls) -> "Process":
        rank, total = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if not torch.cuda.is_available():
            return cls(rank, total, torch.device("cpu"))
        return cls(rank, total, torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def shards(self) -> int:
        """The number of parts that FSDP splits a model into. Accelerate offers it only on GPUs."""
        return self.total if self.device.type == "cuda" else 1

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.total > 1:
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=_PATIENCE)
        yield
        if self.total > 1:
            distributed.barrier()
            distributed.destroy_process_group()

    def wait(self) -> None:
        if self.total > 1:
            distributed.barrier()

    def agreed(self, value: Value) -> Value:
        """Returns the first process's value in all of them."""
        values = [value]
        if self.total > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]

    def say(self, message: str) -> None:
        if self.is_first:
            tqdm.write(message, file=sys.stderr)

    def progress(self, title: str, iterable: Any = None, **options: Any) -> Any:
        """Returns a progress bar with the time left, which only the first process shows."""
        interval = 0.1 if sys.stderr.isatty() else 10  # A log should stay short.
        return tqdm(iterable, title, disable=not self.is_first, mininterval=interval, **options)
