"""Runs the demo's training, checks the results and prints them."""

import inspect
import statistics
import sys
import time
from dataclasses import dataclass

import torch
from torch import Tensor

import torch_ops
from torch_ops import qat
from torch_ops._cli.demo.model import Ops, Transformer
from torch_ops._core import native
from torch_ops.qat.recipes import NAMED

STOCK = Ops("torch", torch.nn.LayerNorm, torch)
OURS = Ops("torch_ops", torch_ops.nn.LayerNorm, torch_ops)
PLAIN = Ops("nvfp4", torch_ops.nn.LayerNorm, None)  # `qat.prepare` adds the quantization

STEPS, QAT_STEPS = 100, 50
WINDOW = 10  # losses are averaged over this many steps
# How far the losses of the two int8 runs may differ. They cannot stay identical, because a
# difference in the last bit of a norm's output sometimes changes the code that it rounds to.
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
    losses: list[float]  # the mean of each window of steps
    step_seconds: float

    def show(self, name: str) -> None:
        losses = f"{self.losses[0]:.4f} -> {self.losses[-1]:.4f}"
        print(f"{name:<10} loss {losses}   {1e3 * self.step_seconds:.1f} ms a step", flush=True)


def _batches(size: Size, device: str) -> Tensor:
    """Returns random excerpts of a text that every installation has: torch's `Module` source."""
    source = inspect.getsource(torch.nn.modules.module).encode()
    text = torch.frombuffer(bytearray(b" ".join(source.split())), dtype=torch.uint8).long()
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(text) - size.context, (STEPS, size.batch, 1), generator=generator)
    return text[starts + torch.arange(size.context + 1)].to(device)


def _model(ops: Ops, size: Size, device: torch.device) -> Transformer:
    torch.manual_seed(0)
    return Transformer(size.width, size.layers, size.context, ops).to(device)


def _train(model: Transformer, size: Size, batches: Tensor) -> Run:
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


def _compare(size: Size, batches: Tensor) -> str | None:
    """Trains with int8 on torch's ops and on ours. Returns what went wrong, if anything."""
    print(f"\nInt8 weights and activations: {STEPS} steps on each library's ops", flush=True)
    runs = []
    for ops in (STOCK, OURS):
        runs.append(_train(_model(ops, size, batches.device), size, batches))
        runs[-1].show(ops.name)
    stock, ours = runs

    gaps = [abs(a - b) / a for a, b in zip(stock.losses, ours.losses, strict=True)]
    for window, gap in enumerate(gaps, 1):
        if not gap <= TOLERANCE:
            return f"the losses differ by {gap:.2%} at step {window * WINDOW}"
    print(f"OK: the losses stay within {max(gaps):.3%} of each other (limit {TOLERANCE:.0%}).")
    return None


def _train_for_4_bits(size: Size, batches: Tensor) -> str | None:
    """Trains with QAT, and checks that the 4-bit codes decode to the trained weights.

    Returns what went wrong, if anything.
    """
    print(f'\nNVFP4 weights: {QAT_STEPS} steps after qat.prepare(model, "nvfp4a16")', flush=True)
    model = qat.prepare(_model(PLAIN, size, batches.device), "nvfp4a16")
    _train(model, size, batches[:QAT_STEPS]).show(PLAIN.name)

    state = model.state_dict()
    names = torch_ops.report(model).quantized
    # A prepared layer takes a power of two for NVFP4's tensor scale, and its quantizer knows which.
    quantizer = NAMED["nvfp4a16"]._weight_quantizer()
    stored = {
        name: torch_ops.quantize(state[name], quantizer.scheme, amax=quantizer.amax_of(state[name]))
        for name in names
    }
    served = _model(PLAIN, size, batches.device)
    served.load_state_dict(state | {name: codes.dequantize() for name, codes in stored.items()})
    with torch.no_grad():
        trained_loss, served_loss = (one(batches[-1]).item() for one in (model, served))
    count = sum(state[name].numel() for name in names)
    bits = 8 * sum(codes.codes.nbytes + codes.scales.nbytes for codes in stored.values()) / count
    print(f"{count:,} weights in {bits:.1f} bits each")
    print(f"loss on a new batch: {trained_loss:.6f} as trained, {served_loss:.6f} from the codes")

    qat.bake(model)
    for name in names:
        if not torch.equal(served.get_parameter(name), model.get_parameter(name)):
            return f"the codes of {name} do not decode to the trained weights"
    if served_loss != trained_loss:
        return "the decoded model's loss differs from the trained model's"
    print("OK: the codes decode to the trained weights, bit for bit.")
    return None


def run(device: str | None) -> int:
    """Runs the demo, and returns the exit status, which is 1 if a check failed."""
    device = device or _choose_device()
    size = SIZES[device]
    if device == "cuda":
        name, kernels = torch.cuda.get_device_name(), f"CUDA {native.CUDA_TOOLKIT}"
    else:
        name = f"CPU, {torch.get_num_threads()} threads"
        kernels = f"CPU {native.CPU_INSTRUCTION_SET}"
    print(f"device:  {name}")
    print(f"kernels: {kernels} (layer norm and fake quantization)")
    print(f"model:   a transformer of {size.layers} layers and width {size.width}")

    batches = _batches(size, device)
    if problem := _compare(size, batches) or _train_for_4_bits(size, batches):
        print(f"FAILED: {problem}.", file=sys.stderr)
    return int(bool(problem))
