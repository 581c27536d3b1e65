"""The lists of what is installed, and the commands that print them."""

import json

import pytest
import torch
from helpers import run_python

import torch_ops
from torch_ops.__main__ import _main
from torch_ops._core import devices, native

LSTM = ["rnn", "--cell", "lstm", "--input-size", "128", "--hidden-size", "256", "--num-layers", "2"]


def test_devices(device):
    cpu, *gpus = torch_ops.list_devices()
    assert (cpu.device, cpu.capability, cpu.supported) == ("cpu", None, True) and cpu.memory > 2**20
    assert len(gpus) == torch.cuda.device_count()
    if device == "cuda":
        assert gpus[0].name == torch.cuda.get_device_name(0) and gpus[0].supported
        assert gpus[0].capability == torch.cuda.get_device_capability(0)
        assert gpus[0].memory == torch.cuda.mem_get_info(0)[1]


def test_targets_and_settings():
    targets, settings = torch_ops.list_targets(), torch_ops.settings()
    assert settings["cpu_instruction_set"] in targets["cpu"] and "portable" in targets["cpu"]
    assert bool(targets["cuda"]) == (settings["cuda_toolkit"] is not None)
    assert all(name.startswith(("sm_", "compute_")) for name in targets["cuda"])
    assert settings["torch"] == torch.__version__ and settings["version"][0].isdigit()
    assert (settings["cudnn"] is None) != (settings["cudnn_problem"] is None)


@pytest.mark.parametrize(
    ("target", "served"),
    [
        ("sm_80", [(8, 0), (8, 6)]),
        ("sm_86", [(8, 6)]),
        ("compute_90", [(9, 0), (10, 0), (10, 3), (12, 0)]),
        ("compute_100a", [(10, 0)]),
        ("compute_100f", [(10, 0), (10, 3)]),
    ],
)
def test_which_gpus_a_target_serves(target, served, monkeypatch):
    monkeypatch.setattr(devices, "_TARGETS", devices._parse([target]))
    gpus = [(7, 5), (8, 0), (8, 6), (9, 0), (10, 0), (10, 3), (12, 0)]
    assert [gpu for gpu in gpus if devices.serves(gpu)] == served


def test_info(device):
    done = run_python("-m", "torch_ops", "info", "--json")
    assert done.returncode == 0, done.text
    facts = json.loads(done.stdout)
    assert facts["targets"] == torch_ops.list_targets()
    results = facts["self_check"]["cuda:0" if device == "cuda" else "cpu"]
    assert set(results.values()) == {"ok"}
    ops = {name for name in torch_ops.__all__ if "norm" in name or "quantize" in name}
    assert ops < set(results)


def test_info_reports_a_kernel_that_is_wrong(monkeypatch, capsys, without_layer):
    monkeypatch.setattr(native, "fake_quantize_backward_into", lambda *args: args[-1].fill_(9))
    assert _main(["info"]) == 1
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["layer_norm", "ok"] in lines and ["torch", torch.__version__] in lines
    assert ["fake_quantize_per_tensor_affine", "AssertionError:"] in [line[:2] for line in lines]


def test_rnn_as_text(capsys):
    assert _main(LSTM) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "921,600 weights, 3,686,400 bytes in float32"
    assert lines[4].split() == ["weight_hh_l0", "131,072", "1024", "x", "256"]


def test_rnn_as_json(capsys):
    assert (
        _main([*LSTM, "--bidirectional", "--proj-size", "9", "--dtype", "bfloat16", "--json"]) == 0
    )
    facts = json.loads(capsys.readouterr().out)
    module = torch.nn.LSTM(128, 256, 2, bidirectional=True, proj_size=9, device="meta")
    assert (
        facts["bytes"]
        == 2 * facts["num_weights"]
        == sum(2 * p.numel() for p in module.parameters())
    )
    assert facts["layout"]["weight_hr_l0"] == {"offset": 1024 * 137, "shape": [9, 256]}


def test_rnn_refuses_an_impossible_spec(capsys):
    with pytest.raises(SystemExit, match="2"):
        _main([*LSTM, "--proj-size", "256"])
    assert "proj_size must be less than hidden_size" in capsys.readouterr().err
