import copy
import pickle

import pytest
import torch

import torch_ops


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"elementwise_affine": False}, {"eps": 0.1}], ids=str
)
@pytest.mark.parametrize("shape", [24, (3, 24)], ids=str)
def test_layer_norm_is_a_drop_in(device, shape, options):
    stock = torch.nn.LayerNorm(shape, device=device, **options)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours = torch_ops.nn.LayerNorm(shape, device=device, **options)
    assert isinstance(ours, torch.nn.LayerNorm)
    assert repr(ours) == repr(stock)
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours.load_state_dict(stock.state_dict())

    x = torch.randn(5, 3, 24, device=device, requires_grad=True)
    results = []
    for module in (ours, stock):
        output = module(x)
        results.append([output, *torch.autograd.grad(output, [x, *module.parameters()], x.cos())])
    torch.testing.assert_close(*results)
    assert "LayerNormFunction" in results[0][0].grad_fn.name()


def test_copies_and_pickles():
    module, x = torch_ops.nn.LayerNorm(8), torch.randn(2, 8)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert type(clone) is torch_ops.nn.LayerNorm
        assert torch.equal(clone(x), module(x))


def test_the_path_in_stored_pickles_resolves():
    assert pickle.loads(b"ctorch_ops.norm.modules\nLayerNorm\n.") is torch_ops.nn.LayerNorm


def test_trainer_exempts_norms_from_weight_decay():
    transformers = pytest.importorskip("transformers")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch_ops.nn.LayerNorm(4))
    assert transformers.Trainer.get_decay_parameter_names(None, model) == ["0.weight"]
