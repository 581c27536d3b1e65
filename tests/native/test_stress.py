"""Many threads at once, long runs, and life after running out of memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT, run_python
from kernel_steps import STEPS

THREADS = 6


def test_threads_on_streams_of_their_own(device):
    def with_results(names):
        steps = [STEPS[name][0](device)[0] for name in names]
        return [(step, step()) for step in steps]

    # Observers have state, so each thread takes its own.
    observers = [name for name in STEPS if "observing" in name]
    shared = with_results(name for name in STEPS if name not in observers)
    start = threading.Barrier(THREADS)

    def work(thread):
        chosen = shared + with_results(observers)
        if device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream())
        start.wait(timeout=300)
        differences = 0
        for _ in range(10 if device == "cuda" else 1):
            for step, results in chosen[thread:] + chosen[:thread]:
                differences += sum((a != b).sum() for a, b in zip(step(), results, strict=True))
        return int(differences)

    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(work, range(THREADS))) == [0] * THREADS


def run_scenario(*arguments):
    """This runs in a process of its own, whose memory no other test has touched."""
    done = run_python(ROOT / "tests/support/memory_scenarios.py", *arguments, PYTHONPATH=str(ROOT))
    assert done.returncode == 0 and done.stdout.endswith("passed\n"), done.text


def test_ten_thousand_steps_take_no_more_memory(device):
    run_scenario("train_long", device)


@pytest.mark.cuda
def test_work_goes_on_after_each_allocation_has_failed():
    run_scenario("run_out_of_memory")
