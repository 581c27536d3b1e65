"""Clocks. Each returns the median time of one call, in microseconds."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

REPEATS = 15


class Clock:
    """Times rounds of calls. A round's results stay alive, so no call reuses another's output."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            # A capture needs a side stream, and autograd ties a leaf to the stream of first use.
            torch.cuda.set_stream(torch.cuda.Stream(device))
            self._pool = torch.cuda.graph_pool_handle()
            self._last_graph: torch.cuda.CUDAGraph | None = None

    def time(self, calls: Sequence[Call], capturable: bool = True) -> float:
        calls[0]()  # loads and compiles whatever the call needs
        if self.device.type == "cpu":
            return wall_time(lambda: [call() for call in calls]) / len(calls)
        if not capturable:
            return _device_time(lambda: [call() for call in calls]) / len(calls)
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an earlier peer's CUDA objects would break the capture
        graph.capture_begin(self._pool)
        try:
            results = [call() for call in calls]
        finally:
            gc.enable()
            graph.capture_end()
        self._last_graph = graph  # keeps the pool, whose memory the next capture reuses
        elapsed = _device_time(graph.replay)
        del results
        return elapsed / len(calls)


def _device_time(run: Call) -> float:
    run()
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    times: list[float] = [a.elapsed_time(b) for a, b in itertools.pairwise(events)]
    return 1e3 * statistics.median(times)


def wall_time(run: Call, repeats: int = REPEATS) -> float:
    run()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def take_turns(runs: Mapping[str, Call], rounds: int, repeats: int) -> dict[str, float]:
    """Wall times of calls that alternate, so that a change in the machine's speed touches all."""
    samples = [[wall_time(run, repeats) for run in runs.values()] for _ in range(rounds)]
    medians = (round(statistics.median(times), 1) for times in zip(*samples, strict=True))
    return dict(zip(runs, medians, strict=True))
