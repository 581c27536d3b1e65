import dataclasses
import re

import pytest
import torch
from helpers import run_python

import torch_ops
from torch_ops._cli.demo import training


def test_demo_trains_and_reports(device):
    done = run_python("-m", "torch_ops", "demo", "--device", device, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.text
    runs = re.findall(r"^(\w+) +loss (\S+) -> (\S+) +\S+ ms a step", done.stdout, re.M)
    assert [name for name, _, _ in runs] == ["torch", "torch_ops", "nvfp4"]
    assert all(float(last) < 0.75 * float(first) for _, first, last in runs)
    assert f"kernels: {device.upper()}" in done.stdout
    assert "in 4.5 bits each" in done.stdout
    assert done.stdout.endswith("OK: the codes decode to the trained weights, bit for bit.\n")


def test_only_our_run_uses_our_kernels():
    size = training.SIZES["cpu"]
    batch = training._batches(size, "cpu")[0]
    for ops, expected in [(training.STOCK, 0), (training.OURS, 4)]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            training.Transformer(size.width, size.layers, size.context, ops)(batch).backward()
        names = {event.name for event in profiler.events()}
        assert sum(name.startswith("torch_ops::") for name in names) == expected


@pytest.mark.parametrize("factor", [0.0, float("nan")])
def test_demo_fails_if_the_losses_differ(factor, monkeypatch, capsys):
    class Broken(torch.nn.LayerNorm):
        def forward(self, input):
            return super().forward(input) * factor

    monkeypatch.setattr(training, "STEPS", 10)
    monkeypatch.setattr(training, "OURS", dataclasses.replace(training.OURS, layer_norm=Broken))
    assert training.run("cpu") == 1
    assert "the losses differ" in capsys.readouterr().err


def test_demo_fails_if_one_code_is_wrong(monkeypatch, capsys):
    def spoiled(*arguments, quantize=torch_ops.quantize, **options):
        stored = quantize(*arguments, **options)
        stored.codes[0, 0] ^= 1
        return stored

    monkeypatch.setattr(training, "STEPS", 10)
    monkeypatch.setattr(torch_ops, "quantize", spoiled)
    assert training.run("cpu") == 1
    assert "do not decode to the trained weights" in capsys.readouterr().err
