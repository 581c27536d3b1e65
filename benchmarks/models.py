"""Measures the time and the peak memory of the contenders of a job."""

import gc
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.jobs import Job
from benchmarks.measure import describe_failure
from benchmarks.timing import time_in_turns
from benchmarks.treatments import Step, build_stock

# For each contender, the figures that `measure_steps` describes.
Figures = dict[str, dict[str, Any]]

SECONDS = 3.0  # about how long each contender is timed for


def _distance(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    def norm(tensor: Tensor) -> Tensor:
        return torch.as_tensor(torch.linalg.vector_norm(tensor, dtype=torch.float32))

    pairs = zip(results, expected, strict=True)
    return float(torch.stack([norm(a - b) / norm(b) for a, b in pairs]).max())


def _run_and_weigh(step: Step) -> tuple[list[Tensor], dict[str, float]]:
    """Runs one step from a fixed seed, and returns its results and its peak memory."""
    torch.manual_seed(0)
    if not step.inputs[0].is_cuda:
        return step(), {}
    torch.cuda.reset_peak_memory_stats()
    at_rest = torch.cuda.memory_allocated()
    results = step()
    above = (torch.cuda.max_memory_allocated() - at_rest) / 2**30
    held = itertools.chain(step.model.parameters(), step.model.buffers(), step.inputs)
    whole = above + sum(tensor.nbytes for tensor in held) / 2**30
    return results, {"GiB": round(whole, 2), "GiB above weights": round(above, 2)}


def measure_steps(steps: Mapping[str, Step], seconds: float = SECONDS) -> Figures:
    """Measures contenders that have already run once.

    Returns:
        For each contender, its time in "ms", and on a GPU its peak memory in "GiB" and in "GiB
        above weights". Its "error" is the relative distance of its output, or of the first
        parameter's gradient if that is larger, from that of the first contender. A job with QAT
        has no error, because rounding is meant to change the results.
    """
    gc.collect()
    figures: Figures = {}
    expected = None
    for who, step in steps.items():
        results, figures[who] = _run_and_weigh(step)
        if expected is None:
            expected = results
        elif not step.job.recipe:
            figures[who]["error"] = float(f"{_distance(results, expected):.2g}")
    times = time_in_turns(steps, step.inputs[0].device, seconds, step.job.new_tokens > 0)
    return {who: {"ms": round(times[who] / 1e3, 3), **figures[who]} for who in steps}


def measure_job(
    job: Job, contenders: Sequence[str], device: torch.device, seconds: float = SECONDS
) -> Figures:
    """Returns the figures of each contender, or the error if a peer fails.

    A job or a contender that needs a missing package is left out.
    """
    torch.compiler.reset()
    steps: dict[str, Step] = {}
    failures: Figures = {}
    try:
        stock = build_stock(job, device)
    except ModuleNotFoundError as error:
        print(f"The job is skipped, because it needs {error.name}.", file=sys.stderr)
        return {}
    for who in contenders:
        try:
            step = Step(job, stock, who)
            step()
            steps[who] = step
        except ModuleNotFoundError as error:
            print(f"{who} is skipped, because it needs {error.name}.", file=sys.stderr)
        except Exception as error:
            if {"accelerate", "nn"} & set(who.split("+")):
                raise
            failures[who] = describe_failure(error)
    return (measure_steps(steps, seconds) if steps else {}) | failures
