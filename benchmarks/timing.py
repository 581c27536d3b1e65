"""Times calls on the CPU and on a GPU. Every result is a median, in microseconds."""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], object]
Backward = Callable[[Any], object]  # takes what its forward pass returned

REPEATS = 15
BURST = 2  # the timed steps of a model in one turn
LEAST_ROUNDS, MOST_ROUNDS = 3, 100


class Clock:
    """Times calls as a deep model makes them: every forward pass first, then every backward pass.

    In that order a backward pass does not find its input in the L2 cache. The results of a round
    stay alive, so that no call reuses the memory of another's output. On a GPU, a tiny torch kernel
    follows each pass. It keeps our kernels, which may start before the previous one has ended, from
    overlapping with each other.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._separate: Call = lambda: None
        if device.type == "cuda":
            # A capture needs a side stream, and autograd ties a leaf to the stream of first use.
            torch.cuda.set_stream(torch.cuda.Stream(device))
            self._pool = torch.cuda.graph_pool_handle()
            self._last_graph: torch.cuda.CUDAGraph | None = None
            self._separate = torch.zeros(1, device=device).neg_

    def time(self, forwards: Sequence[Call], backwards: Sequence[Backward] = ()) -> float:
        """Returns the time of one forward pass, plus its backward pass if those are given."""
        once = functools.partial(self._round, forwards[:1], backwards[:1])
        once()  # loads and compiles whatever the calls need
        run = functools.partial(self._round, forwards, backwards)
        if self.device.type == "cpu":
            return wall_time(run) / len(forwards)
        return (_device_time(run) if _waits(once) else self._replay_time(run)) / len(forwards)

    def _round(self, forwards: Sequence[Call], backwards: Sequence[Backward]) -> list[object]:
        results = []
        for forward in forwards:
            results.append(forward())
            self._separate()
        # In reverse order, the first backward pass would find part of its input in the cache.
        for index, backward in enumerate(backwards):
            results.append(backward(results[index]))
            self._separate()
        return results

    def _replay_time(self, run: Call) -> float:
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an earlier peer's CUDA objects would break the capture
        graph.capture_begin(self._pool)
        try:
            results = run()
        finally:
            gc.enable()
            graph.capture_end()
        self._last_graph = graph  # keeps the pool, whose memory the next capture reuses
        elapsed = _device_time(graph.replay)
        del results
        return elapsed


def _waits(run: Call) -> bool:
    """Returns whether `run` waits for the GPU. Capturing it would fail, and break later ones."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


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
    """Returns each call's wall time. They alternate, so that a slow spell affects all alike."""
    samples = [[wall_time(run, repeats) for run in runs.values()] for _ in range(rounds)]
    medians = (round(statistics.median(times), 1) for times in zip(*samples, strict=True))
    return dict(zip(runs, medians, strict=True))


def _time_burst(step: Call, device: torch.device) -> float:
    """Returns the time of one of several steps that follow each other, as they do in training.

    The first step is not timed. It fills the caches, and lets the host get ahead of the GPU.
    """
    if device.type == "cpu":
        return wall_time(step, BURST)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(BURST):
        step()
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end)) / BURST


def _time_alone(step: Call, device: torch.device) -> float:
    """Returns the time of a long step, such as a call of `generate`, which needs no run-up."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return 1e6 * (time.perf_counter() - start)


def time_in_turns(
    steps: Mapping[str, Call], device: torch.device, seconds: float, are_long: bool = False
) -> dict[str, float]:
    """Returns the time of each step of a model. They take turns, for about `seconds` each."""
    deadline = time.perf_counter() + seconds * len(steps)
    samples: dict[str, list[float]] = {who: [] for who in steps}
    for done in range(MOST_ROUNDS):
        if done >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for who, step in steps.items():
            samples[who].append((_time_alone if are_long else _time_burst)(step, device))
    return {who: statistics.median(times) for who, times in samples.items()}
