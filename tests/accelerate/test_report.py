"""What `report` says of a model, and what `accelerate` warns of."""

import logging

import pytest
import torch
from accelerate_helpers import build, norms_on_kernels
from torch import nn
from torch.ao import quantization as ao

import torch_ops
from torch_ops import accelerate, report, restore


def warnings_in(caplog):
    ours = (record for record in caplog.records if record.name == "torch_ops")
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


def test_it_follows_the_model():
    model = build()
    not_accelerated = dict.fromkeys("123", "it has not been accelerated; call accelerate")
    assert (report(model).accelerated, report(model).skipped) == ([], not_accelerated)
    assert norms_on_kernels(model) == 0
    accelerate(model).append(nn.LayerNorm(8))
    assert (report(model).accelerated, list(report(model).skipped)) == (["1", "2", "3"], ["4"])
    del model[4]
    assert report(restore(model)).skipped == not_accelerated


def test_the_table(caplog):
    layers = nn.LayerNorm(8), nn.BatchNorm1d(8), nn.LayerNorm(4), torch_ops.nn.RMSNorm(8)
    assert str(report(accelerate(nn.Sequential(*layers)))).splitlines() == [
        "Class        Modules  State",
        "LayerNorm          2  accelerated",
        "RMSNorm            1  accelerated",
        "BatchNorm1d        1  skipped: there is no kernel for this kind of norm",
    ]
    assert str(report(nn.Linear(2, 2))) == "The model has no norm and no fake quantizer."
    assert not warnings_in(caplog)


def test_every_norm_and_fake_quantizer_of_torch_is_listed():
    names = [name for name in dir(nn) if "Norm" in name]
    arguments = {"GroupNorm": (2, 8)}
    model = nn.ModuleDict(
        {n: getattr(nn, n)(*arguments.get(n, () if "Lazy" in n else (8,))) for n in names}
    )
    model["quantizer"] = ao.FakeQuantize()
    model["linear"] = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    found = report(accelerate(model))
    assert found.accelerated == ["GroupNorm", "LayerNorm", "RMSNorm", "quantizer"]
    assert sorted(found.skipped) == [name for name in names if name not in found.accelerated]


def test_torchaos_block_formats_are_listed_and_its_plain_layers_are_not():
    qat, mx = map(pytest.importorskip, ["torchao.quantization.qat", "torchao.prototype.qat.mx"])
    config, int4 = mx.MXFakeQuantizeConfig(), qat.IntxFakeQuantizeConfig(torch.int4, group_size=8)
    model = nn.Sequential(
        mx.MXFakeQuantizedLinear(32, 32, activation_config=config, weight_config=config),
        qat.FakeQuantizedLinear(32, 32, weight_config=int4),
    )
    found = report(accelerate(model))
    assert (found.accelerated, list(found.skipped)) == (["0", "1.weight_fake_quantizer"], [])


def test_a_call_that_skips_every_module_warns_once(caplog):
    accelerate(nn.Sequential(nn.BatchNorm1d(8), nn.InstanceNorm1d(8)))
    accelerate(nn.Linear(2, 2))
    assert warnings_in(caplog) == [
        "torch_ops.accelerate skipped every module; print(torch_ops.report(model)) says why"
    ]


def test_the_advice_of_each_warning_can_be_followed(caplog):
    model = nn.Sequential(nn.LayerNorm(8, eps=torch.tensor(0.5)), nn.LayerNorm(8))
    model[1].forward = lambda x: x
    accelerate(model)
    first, second = warnings_in(caplog)
    assert first.endswith("its eps is a tensor; make that a float") and "undo that" in second
    model[0].eps = 0.5
    del model[1].forward
    assert norms_on_kernels(accelerate(model)) == 2 and len(warnings_in(caplog)) == 2


def test_compiled_norms_are_not_on_the_kernels():
    model = accelerate(nn.Sequential(nn.LayerNorm(8), torch_ops.nn.LayerNorm(8), ao.FakeQuantize()))
    found = report(torch.compile(model))
    assert found.accelerated == ["_orig_mod.1", "_orig_mod.2"]
    assert "it is compiled" in found.skipped["_orig_mod.0"]
    model[0].compile()
    assert list(report(model).skipped) == ["0"]


def test_a_device_without_kernels(device, monkeypatch):
    model = accelerate(build(device))
    monkeypatch.setattr("torch_ops._core.devices.has_kernels", lambda _: False)
    assert report(model).skipped["1"].startswith(f"this build has no kernels for {device}")


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"report: model must be a torch\.nn\.Module.* got str"):
        report("gpt2")
