"""The demo's two training runs, and its report."""

import inspect
import statistics
import sys
import time
from dataclasses import dataclass

import torch
from torch import Tensor

import torch_ops
from torch_ops._cli.demo.model import Ops, Transformer
from torch_ops._core import native

STOCK = Ops("torch", torch.nn.LayerNorm, torch)
OURS = Ops("torch_ops", torch_ops.nn.LayerNorm, torch_ops)

STEPS = 100
WINDOW = 10  # steps whose losses are averaged
# A last-bit difference in a norm now and then flips a rounding, so the runs cannot stay identical.
TOLERANCE = 0.02


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    batch: int
    context: int


SIZES = {"cpu": Size(96, 2, 12, 64), "cuda": Size(256, 4, 64, 256)}


@dataclass(frozen=True)
class Run:
    losses: list[float]  # one for each window
    step_seconds: float


def _batches(size: Size, device: str) -> Tensor:
    """Random stretches of a text that every installation has: the source of torch's modules."""
    source = inspect.getsource(torch.nn.modules.module).encode()
    text = torch.frombuffer(bytearray(b" ".join(source.split())), dtype=torch.uint8).long()
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(text) - size.context, (STEPS, size.batch, 1), generator=generator)
    return text[starts + torch.arange(size.context + 1)].to(device)


def _train(ops: Ops, size: Size, batches: Tensor) -> Run:
    torch.manual_seed(0)
    model = Transformer(size.width, size.layers, size.context, ops).to(batches.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / size.width)
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # also waits for the GPU
        times.append(time.perf_counter() - start)
    windows = [statistics.fmean(losses[i : i + WINDOW]) for i in range(0, len(losses), WINDOW)]
    return Run(windows, statistics.median(times))


def _choose_device() -> str:
    if torch.cuda.is_available() and native.CUDA_TOOLKIT is None:
        print("There is a GPU, but torch_ops was built without nvcc: using the CPU.")
        return "cpu"
    return "cuda" if torch.cuda.is_available() else "cpu"


def compare(device: str | None) -> int:
    """Returns the exit status: 1 if the losses part."""
    device = device or _choose_device()
    size = SIZES[device]
    if device == "cuda":
        name, kernels = torch.cuda.get_device_name(), f"CUDA {native.CUDA_TOOLKIT}"
    else:
        name = f"CPU, {torch.get_num_threads()} threads"
        kernels = f"CPU {native.CPU_INSTRUCTION_SET}"
    print(f"device:  {name}")
    print(f"kernels: {kernels} (layer norm; fake quantization per tensor and per channel)")
    print(f"model:   {size.layers} layers of width {size.width}, int8 weights and activations")
    print(f"\nTraining for {STEPS} steps on each", flush=True)

    batches = _batches(size, device)
    runs = []
    for ops in (STOCK, OURS):
        run = _train(ops, size, batches)
        print(
            f"{ops.name:<10} loss {run.losses[0]:.4f} -> {run.losses[-1]:.4f}   "
            f"{1e3 * run.step_seconds:.1f} ms a step",
            flush=True,
        )
        runs.append(run)
    stock, ours = runs

    gaps = [abs(a - b) / a for a, b in zip(stock.losses, ours.losses, strict=True)]
    for window, gap in enumerate(gaps, 1):
        if not gap <= TOLERANCE:
            print(
                f"FAILED: the losses part by {gap:.2%} at step {window * WINDOW}.", file=sys.stderr
            )
            return 1
    print(f"\nOK: the losses stay within {max(gaps):.3%} of each other (limit {TOLERANCE:.0%}).")
    return 0
