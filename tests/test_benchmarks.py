import json

import pytest
import torch
from helpers import run_python

from benchmarks import __main__ as command
from benchmarks import contenders, measure
from benchmarks.cases import Case
from benchmarks.timing import Clock


def test_command_prints_a_table_and_writes_json(device, tmp_path):
    arguments = ["--device", device, "--filter", "per_tensor.*bf16", "--skip", "compile"]
    done = run_python("-m", "benchmarks", *arguments, "--output", tmp_path)
    assert done.returncode == 0, done.text
    assert "[1/1] per_tensor" in done.stderr and "% of the floor" in done.stdout
    (path,) = tmp_path.iterdir()
    (times,) = json.loads(path.read_text())["cases"].values()
    assert list(times) == ["floor", "torch_ops", "torch"]
    assert all(entry["forward"] > 0 and entry["step"] > 0 for entry in times.values())


def test_wrong_results_are_not_timed(monkeypatch):
    wrong = contenders.Contender("wrong", lambda case: lambda x, weight, bias: x * weight - bias)
    case, clock = Case("layer_norm", 8, 64), Clock(torch.device("cpu"))
    assert "output is off" in measure.measure_case(case, [wrong], clock)["wrong"]["failed"]
    monkeypatch.setattr(measure, "OURS", wrong)
    with pytest.raises(measure.WrongResult):
        measure.measure_case(case, [], clock)


def test_an_interrupted_run_keeps_what_it_measured(monkeypatch, tmp_path):
    def measure_until_interrupted(case, peers, clock):
        if case.op != "per_tensor":
            raise KeyboardInterrupt
        return {"floor": {"forward": 1, "step": 2}}

    monkeypatch.setattr(command, "measure_case", measure_until_interrupted)
    path = tmp_path / "results.json"
    with pytest.raises(KeyboardInterrupt):
        command.main(["--device", "cpu", "--filter", "per_.*bf16", "--output", str(path)])
    assert list(json.loads(path.read_text())["cases"]) == ["per_tensor 4096x1024 bf16"]
