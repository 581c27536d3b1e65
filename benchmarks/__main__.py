"""Times torch_ops against a memory copy and other libraries. See docs/performance.md."""

import argparse
import contextlib
import datetime
import importlib.metadata
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import cases, report, sweeps
from benchmarks.blocks import measure_blocks
from benchmarks.contenders import PEERS, TORCH, Contender
from benchmarks.diffusion import measure_diffusion
from benchmarks.everyday import measure_everyday
from benchmarks.host import measure_host_time
from benchmarks.measure import measure_case
from benchmarks.models import measure_models
from benchmarks.qat import measure_qat
from benchmarks.rnn import measure_flatten
from benchmarks.timing import Clock
from torch_ops import list_devices
from torch_ops._core import eager, native

PEER_DISTRIBUTIONS = (
    "diffusers",
    "fla-core",
    "liger-kernel",
    "nvidia-cudnn-frontend",
    "nvidia-modelopt",
    "peft",
    "quack-kernels",
    "timm",
    "torchao",
    "transformers",
)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default_device)
    parser.add_argument(
        "--filter",
        default="",
        metavar="REGEX",
        help='time only what matches by name; "host" names the host time, "flatten" the LSTMs',
    )
    parser.add_argument(
        "--skip",
        nargs="+",
        default=[],
        choices=["all", *(peer.name for peer in PEERS)],
        help="the other implementations (peers) to leave out",
    )
    parser.add_argument(
        "--sweep",
        nargs="+",
        type=int,
        default=[],
        metavar="MB",
        help="also time our kernels alone over many row widths, on tensors of each of these sizes",
    )
    parser.add_argument(
        "--rows", action="store_true", help="also time ours and torch's on 1 to a million rows"
    )
    parser.add_argument(
        "--models", action="store_true", help="also time whole models and compiled blocks, on a GPU"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PATH",
        help="the JSON file to write, or a folder in which to write one that is named after the "
        "device (default: build/benchmarks)",
        default=Path("build/benchmarks"),
    )
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    if arguments.models and arguments.device != "cuda":
        parser.error("--models: needs a GPU")
    if any(size <= 0 for size in arguments.sweep):
        parser.error("--sweep: sizes must be positive")
    try:
        arguments.filter = re.compile(arguments.filter)
    except re.error as error:
        parser.error(f"--filter: {error}")
    return arguments


def describe_setup(device: torch.device) -> dict[str, Any]:
    setup: dict[str, Any] = {"date": datetime.date.today().isoformat(), "torch": torch.__version__}
    if device.type == "cuda":
        setup |= {"device": torch.cuda.get_device_name(device), "nvcc": native.CUDA_TOOLKIT}
    else:
        setup |= {
            "device": list_devices()[0].name,
            "threads": torch.get_num_threads(),
            "instruction_set": native.CPU_INSTRUCTION_SET,
        }
    eager.load()
    setup["eager_layer"] = eager.problem is None
    for name in PEER_DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            setup[name] = importlib.metadata.version(name)
    return setup


def measure_cases(
    listed: list[cases.Case], wanted: re.Pattern[str], peers: list[Contender], clock: Clock
) -> Iterator[tuple[str, dict[str, Any]]]:
    chosen = [case for case in listed if wanted.search(case.name)]
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {case.name}", file=sys.stderr, flush=True)
        yield case.name, measure_case(case, peers, clock)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    device = torch.device(arguments.device)
    torch.manual_seed(0)
    results: dict[str, Any] = {"setup": describe_setup(device)}
    path = arguments.output
    if path.suffix != ".json":
        path /= report.file_name(results["setup"]["device"])

    def record(title: str, entries: Iterable[tuple[str, dict[str, Any]]]) -> None:
        """Writes the file after each entry, so that an interrupted run keeps what it measured."""
        for name, times in entries:
            results.setdefault(title, {})[name] = times
            report.write(results, path)

    wanted, compiles = arguments.filter, not {"all", "compile"} & set(arguments.skip)
    if wanted.search("host"):
        record("host", measure_host_time(device).items())
    if wanted.search("flatten") and device.type == "cuda":
        record("flatten", measure_flatten(device))
    if arguments.models:
        record("everyday", measure_everyday(device, wanted))
        record("models", measure_models(device, wanted, compiles))
        record("diffusion", measure_diffusion(device, wanted, compiles))
        record("qat", measure_qat(device, wanted))
        if compiles:
            record("blocks", measure_blocks(device, wanted))
    clock = Clock(device)
    peers = [peer for peer in PEERS if not {"all", peer.name} & set(arguments.skip)]

    def sweep(title: str, groups: dict[str, list[cases.Case]], peers: list[Contender]) -> None:
        # A case that belongs to several groups is timed once.
        swept = list(dict.fromkeys(case for group in groups.values() for case in group))
        record(title, measure_cases(swept, wanted, peers, clock))

    for size in arguments.sweep:
        sweep(f"sweep {size} MB", sweeps.over_widths(size), [])
    if arguments.rows:
        sweep("rows", sweeps.over_rows(), [peer for peer in peers if peer is TORCH])
    listed = cases.GPU_CASES if device.type == "cuda" else cases.CPU_CASES
    record("cases", measure_cases(listed, wanted, peers, clock))
    if not (tables := list(report.tables(results))):
        sys.exit(f"No case matches {wanted.pattern!r}. Names look like {listed[0].name!r}.")
    print(results["setup"]["device"], *tables, f"Wrote {path}", sep="\n\n")


if __name__ == "__main__":
    main()
