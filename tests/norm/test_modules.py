"""Tests the norm modules of `torch_ops.nn`."""

import copy
import pickle

import pytest
import torch
from helpers import native_calls

import torch_ops


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {"bias": False}),
        *(
            (name, options)
            for name in ("LayerNorm", "RMSNorm")
            for options in ({}, {"elementwise_affine": False}, {"eps": 0.1})
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [24, (3, 24)], ids=str)
def test_drop_ins(device, name, shape, options):
    stock = getattr(torch.nn, name)(shape, device=device, **options)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(torch_ops.nn, name)(shape, device=device, **options)
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours.load_state_dict(stock.state_dict())

    x = torch.randn(5, 3, 24, device=device, requires_grad=True)
    results = []
    for module in (ours, stock):
        output = module(x)
        results.append([output, *torch.autograd.grad(output, [x, *module.parameters()], x.cos())])
    torch.testing.assert_close(*results)
    assert native_calls(lambda: ours(x))[0] == {"norm": 1}


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"eps": 0.1}], ids=str)
def test_layer_norm_2d_is_a_layer_norm_of_the_channels(device, options, format):
    stock = torch.nn.LayerNorm(24, device=device, **options)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours = torch_ops.nn.LayerNorm2d(24, device=device, **options)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(3, 24, 6, 4, device=device).contiguous(memory_format=format)
    assert ours(x).is_contiguous(memory_format=format)
    torch.testing.assert_close(ours(x), stock(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
    with pytest.raises(RuntimeError, match=r"input must be \(N, C, H, W\), got \[24, 24, 4\]"):
        ours(x.new_ones(24, 24, 4))


@pytest.mark.parametrize("name", ["LayerNorm", "LayerNorm2d", "RMSNorm"])
def test_copies_and_pickles(name):
    module, x = getattr(torch_ops.nn, name)(8), torch.randn(2, 8, 3, 8)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert type(clone) is type(module)
        assert torch.equal(clone(x), module(x))


@pytest.mark.parametrize("name", ["LayerNorm", "LayerNorm2d", "RMSNorm"])
def test_the_paths_in_stored_pickles_resolve(name):
    stored = f"ctorch_ops.norm.modules\n{name}\n.".encode()
    assert pickle.loads(stored) is getattr(torch_ops.nn, name)


def test_trainer_exempts_norms_from_weight_decay():
    transformers = pytest.importorskip("transformers")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch_ops.nn.LayerNorm(4))
    assert transformers.Trainer.get_decay_parameter_names(None, model) == ["0.weight"]
