"""A new layer kind and a new format are each one small class, as CONTRIBUTING.md describes."""

import json

import pytest
import torch
from qat_helpers import assert_equal, export, rounded
from torch import nn

import torch_ops
from torch_ops import qat, schemes
from torch_ops.qat import formats, layers
from torch_ops.qat.recipes import NAMED

load_file = pytest.importorskip("safetensors.torch").load_file


class Transposed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, x):
        return x @ self.weight


class PreparedTransposed(layers.PreparedLayer):
    @staticmethod
    def weight_names(module):
        return ("weight",) if isinstance(module, Transposed) else ()

    @staticmethod
    def stores_transposed(module):
        return True

    def forward(self, x):
        if (preparation := self.active()) is None:
            return super().forward(x)
        return self.rounded_linear(preparation, x, self.weight.T, None, ())


class RawCodes(formats.Format):
    @staticmethod
    def holds(recipe):
        return recipe == NAMED["q4_0"]

    def write(self, name, matrix):
        return {f"{name}.{part}": tensor for part, tensor in matrix.parts.items()}

    def read(self, name, tensors, recipe):
        return {key.removeprefix(f"{name}."): tensor for key, tensor in tensors.items()}

    def config(self, options):
        return {"quant_method": "raw"}


def test_a_new_layer_kind_trains_exports_and_bakes(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "KINDS", [*layers.KINDS, PreparedTransposed])
    model, x = nn.Sequential(Transposed(64, 24)), torch.randn(3, 64)
    weight = rounded(model[0].weight, NAMED["w4a16"].weights, 16, dim=0).detach()
    output = qat.prepare(model, "w4a16")(x)
    assert torch_ops.report(model).quantized == ["0.weight"]
    torch.testing.assert_close(output, x @ weight)
    output.sum().backward()
    torch.testing.assert_close(model[0].weight.grad, x.sum(0)[:, None].expand(64, 24))
    assert "stored unpacked" in export(model, tmp_path)[0]
    assert_equal(load_file(tmp_path / "model.safetensors"), {"0.weight": weight})
    assert_equal(qat.bake(model)[0].weight.detach(), weight)
    assert type(model[0]) is Transposed


def test_a_new_format_is_written_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", [RawCodes, *formats.FORMATS])
    model = qat.prepare(nn.Sequential(nn.Linear(64, 8, bias=False)), "q4_0")
    qat.export(model, tmp_path)
    expected = torch_ops.quantize(model[0].weight, schemes.Q4_0())
    stored = load_file(tmp_path / "model.safetensors")
    assert_equal(stored, {"0.weight.codes": expected.codes, "0.weight.scales": expected.scales})
    config = json.loads((tmp_path / "config.json").read_text())
    assert config == {"quantization_config": {"quant_method": "raw"}}
