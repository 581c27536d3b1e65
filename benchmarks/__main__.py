"""Times torch_ops against a memory copy and other libraries. See docs/performance.md."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import cases, jobs, models, patterns, report, sweeps
from benchmarks.checkpoints import measure_checkpoint
from benchmarks.contenders import PEERS, TORCH, Contender
from benchmarks.environment import describe_setup
from benchmarks.host import measure_host_time
from benchmarks.measure import measure_case
from benchmarks.rnn import measure_flatten
from benchmarks.timing import Clock

CASES = {"cuda": cases.GPU_CASES + patterns.GPU_CASES, "cpu": cases.CPU_CASES + patterns.CPU_CASES}
CONTENDERS = sorted(
    {peer.name for peer in PEERS}
    | {
        who
        for group in jobs.SECTIONS["cuda"].values()
        for j in group.values()
        for who in j.contenders
    }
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
        "--contenders",
        nargs="+",
        default=CONTENDERS,
        choices=CONTENDERS,
        metavar="NAME",
        help="time only these contenders, where a row has them (a kernel's row always has ours and "
        "the floor): %(choices)s",
    )
    parser.add_argument(
        "--skip",
        nargs="+",
        default=[],
        choices=["all", *(peer.name for peer in PEERS)],
        help="leave out the contenders that use these other implementations (peers)",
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
        "--models", action="store_true", help="also time whole models and compiled blocks"
    )
    parser.add_argument(
        "--checkpoints", action="store_true", help="also time qat.export and qat.load, on Linux"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=models.SECONDS,
        help="about how long to time each contender of a model for (default: %(default)s)",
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
    if any(size <= 0 for size in arguments.sweep):
        parser.error("--sweep: sizes must be positive")
    try:
        arguments.filter = re.compile(arguments.filter)
    except re.error as error:
        parser.error(f"--filter: {error}")
    skipped = {peer.name for peer in PEERS} if "all" in arguments.skip else set(arguments.skip)
    arguments.contenders = [c for c in arguments.contenders if skipped.isdisjoint(c.split("+"))]
    return arguments


def measure_cases(
    listed: list[cases.Case], wanted: re.Pattern[str], peers: list[Contender], clock: Clock
) -> Iterator[tuple[str, dict[str, Any]]]:
    chosen = [case for case in listed if wanted.search(case.name)]
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {case.name}", file=sys.stderr, flush=True)
        yield case.name, measure_case(case, peers, clock)


def measure_jobs(title: str, arguments: argparse.Namespace) -> Iterator[tuple[str, models.Figures]]:
    """Yields the figures of the chosen jobs of a section. A filter may also match its title."""
    device = torch.device(arguments.device)
    for name, job in jobs.SECTIONS[device.type][title].items():
        contenders = [who for who in job.contenders if who in arguments.contenders]
        if contenders and (arguments.filter.search(name) or arguments.filter.fullmatch(title)):
            print(name, file=sys.stderr, flush=True)
            if figures := models.measure_job(job, contenders, device, arguments.seconds):
                yield name, figures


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

    wanted = arguments.filter
    if wanted.search("host"):
        record("host", measure_host_time(device).items())
    if wanted.search("flatten") and device.type == "cuda":
        record("flatten", measure_flatten(device))
    if arguments.models:
        for title in jobs.SECTIONS[device.type]:
            record(title, measure_jobs(title, arguments))
    for name, job in jobs.CHECKPOINTS[device.type].items() if arguments.checkpoints else ():
        if wanted.search(name) or wanted.fullmatch("checkpoints"):
            print(name, file=sys.stderr, flush=True)
            record("checkpoints", [(name, measure_checkpoint(job, device))])
    clock = Clock(device)
    peers = [peer for peer in PEERS if peer.name in arguments.contenders]

    def sweep(title: str, groups: dict[str, list[cases.Case]], peers: list[Contender]) -> None:
        # A case that belongs to several groups is timed once.
        swept = list(dict.fromkeys(case for group in groups.values() for case in group))
        record(title, measure_cases(swept, wanted, peers, clock))

    for size in arguments.sweep:
        sweep(f"sweep {size} MB", sweeps.over_widths(size), [])
    if arguments.rows:
        sweep("rows", sweeps.over_rows(), [peer for peer in peers if peer is TORCH])
    listed = CASES[device.type]
    record("cases", measure_cases(listed, wanted, peers, clock))
    if not (tables := list(report.tables(results))):
        sys.exit(f"No case matches {wanted.pattern!r}. Names look like {listed[0].name!r}.")
    print(results["setup"]["device"], *tables, f"Wrote {path}", sep="\n\n")


if __name__ == "__main__":
    main()
