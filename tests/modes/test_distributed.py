"""Tests DDP, FSDP2 and DTensor in two local processes. distributed_worker.py has the checks."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT, run_python


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch was built without it")
def test_two_processes(tmp_path):
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests",
    }

    def run(rank):
        return run_python("tests/support/distributed_worker.py", rank, tmp_path, **environment)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(run, range(2)):
            assert done.returncode == 0, done.text
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [f"{name}: {failure}" for name, failure in outcomes.items() if failure]
        assert outcomes and not failures, "\n".join(failures)
