"""Trains and converts a small CNN with torch.ao's `prepare_qat` and `convert`."""

import pytest
import torch
from quant_helpers import assert_equal
from torch import nn
from torch.ao import quantization as ao

import torch_ops

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
    pytest.mark.skipif(
        torch.backends.quantized.engine == "none", reason="this torch has no int8 engine"
    ),
]


def prepared(quantizer, device):
    """Returns a CNN that is prepared for QAT, with 8-bit activations and 7-bit weights.

    Torch's int8 kernels clip activations at 255, whatever range was trained. On a CPU without VNNI
    instructions, they overflow if the weights use all 8 bits.
    """
    torch.manual_seed(0)
    model = nn.Sequential(
        ao.QuantStub(),
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 4 * 4, 4)),
        ao.DeQuantStub(),
    )
    model = ao.fuse_modules_qat(model, [["1", "2", "3"], ["4", "5"]])
    model.qconfig = ao.QConfig(
        activation=quantizer.with_args(
            observer=ao.MovingAverageMinMaxObserver, averaging_constant=0.2
        ),
        weight=quantizer.with_args(
            observer=ao.MovingAveragePerChannelMinMaxObserver,
            quant_min=-64,
            quant_max=63,
            dtype=torch.qint8,
            qscheme=torch.per_channel_symmetric,
        ),
    )
    return ao.prepare_qat(model).to(device)


def batch(size):
    """Returns noisy images with one brighter quadrant, and that quadrant's index as the label."""
    labels = torch.randint(4, (size,))
    quadrants = nn.functional.one_hot(labels, 4).view(size, 1, 2, 2).float()
    return torch.randn(size, 1, 8, 8) + nn.functional.interpolate(quadrants, 8), labels


def train(model, device):
    torch.manual_seed(1)
    groups = [
        {"params": [parameter], "lr": 1e-4 if name.endswith(".scale") else 0.02}
        for name, parameter in model.named_parameters()
    ]
    optimizer, losses = torch.optim.SGD(groups, momentum=0.9), []
    for step in range(40):
        if step == 30:
            model.apply(ao.disable_observer)
        images, labels = (t.to(device) for t in batch(32))
        optimizer.zero_grad()
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-10:]) < 0.5 * sum(losses[:10])
    return losses


def int8_state(model):
    return [
        (
            layer.weight().int_repr(),
            layer.weight().q_per_channel_scales(),
            layer.bias(),
            layer.scale,
        )
        for layer in (model[1], model[4], model[7])
    ]


@pytest.mark.parametrize("name", ["FakeQuantize", "FusedMovingAvgObsFakeQuantize"])
def test_it_trains_and_converts_as_with_torchs_modules(device, name):
    ours, stock = (prepared(getattr(library, name), device) for library in (torch_ops.nn, ao))
    assert sum(type(module) is getattr(torch_ops.nn, name) for module in ours.modules()) == 7
    assert train(ours, device) == train(stock, device)
    assert_equal(ours.state_dict(), stock.state_dict())

    ours, stock = (ao.convert(model.cpu().eval()) for model in (ours, stock))
    assert_equal(int8_state(ours), int8_state(stock))
    images, _ = batch(64)
    assert_equal(ours(images), stock(images))


def test_learned_scales_reach_the_int8_model(device):
    model = prepared(torch_ops.nn.LearnableFakeQuantize, device)
    images, labels = batch(256)
    model(images.to(device))
    scale = model[7].weight_fake_quant.scale
    initial = scale.detach().clone()
    train(model, device)
    assert not torch.equal(scale, initial)

    simulated = model.cpu().eval()(images)
    converted = ao.convert(model)
    assert_equal(converted[7].weight().q_per_channel_scales().float(), scale.detach())
    steps_apart = (converted(images) - simulated).abs() / converted[7].scale
    assert steps_apart.max() < 3.5 and steps_apart.mean() < 0.5
    assert (converted(images).argmax(1) == labels).float().mean() > 0.85
