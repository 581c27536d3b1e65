"""Measures how long `qat.export` and `qat.load` take, and how much memory they need."""

import contextlib
import itertools
import multiprocessing
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

from benchmarks.jobs import Job
from benchmarks.targets import COPIES
from benchmarks.treatments import build_stock
from torch_ops import qat

Figures = dict[str, float]


def _host_bytes() -> int:
    """Returns the process's own memory. Mapped files do not count, since Linux can drop them."""
    (kilobytes,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


@contextlib.contextmanager
def _watched(device: torch.device) -> Iterator[Figures]:
    """Gives the seconds that the block took, and the most bytes that it added, on host and GPU."""
    found: Figures = {}
    at_rest = peak = _host_bytes()
    done = threading.Event()

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, _host_bytes())

    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    on_gpu = torch.cuda.memory_allocated()
    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    yield found
    found["s"] = time.perf_counter() - start
    done.set()
    found["bytes"] = peak - at_rest + torch.cuda.max_memory_allocated() - on_gpu


def _figures(found: Figures, model: nn.Module, models_made: int) -> Figures:
    size = sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))
    return {"s": round(found["s"], 2), COPIES: round(found["bytes"] / size - models_made, 2)}


def _export(job: Job, device: torch.device, folder: str) -> Figures:
    model = qat.prepare(build_stock(job, device)[0], job.recipe)
    with _watched(device) as found:
        qat.export(model, folder)
    return _figures(found, model, 0)


def _load(job: Job, _: torch.device, folder: str) -> Figures:
    build_stock(job, torch.device("meta"))  # This imports the model's code.
    with _watched(torch.device("cpu")) as found:
        model = qat.load(folder)
    return _figures(found, model, 1)


def measure_checkpoint(job: Job, device: torch.device) -> dict[str, Figures]:
    """Exports the job's model from the device, and loads that export, which is done on the CPU.

    Returns:
        For each of the two, its time in "s", and the peak of the memory that it needs beside the
        model, as a multiple of the model's size in floats.
    """
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, step in {"export": _export, "load": _load}.items():
            # Each gets a new process, in which no freed memory is waiting to be used again.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures[name] = pool.submit(step, job, device, folder).result()
    return figures
