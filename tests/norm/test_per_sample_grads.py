"""Tests the norms under `call_for_per_sample_grads`.

That function wraps parameters in a tensor subclass which only a few of torch's ops accept.
"""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import torch_ops


class Calling(nn.Module):
    """Calls a function with a weight and a bias."""

    def __init__(self, function, width):
        super().__init__()
        self.function = function
        self.weight, self.bias = (nn.Parameter(torch.empty(width)) for _ in range(2))

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


def accelerated(make, **options):
    return lambda: torch_ops.accelerate(make(), **options)


def over_channels(x, weight, bias):
    return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)


def layer_norm():
    return nn.LayerNorm(4)


def group_norm():
    return nn.GroupNorm(2, 32)


def with_rms_norm(kind):
    """Torch has no per-sample gradients for an RMS norm's weight, so that weight is frozen."""
    return lambda: nn.Sequential(layer_norm(), kind(4, eps=1e-5).requires_grad_(False))


# Each pair builds our module and a torch module with the same parameters. The inputs have the shape
# [3, 32, 5, 4].
PAIRS = {
    "accelerated LayerNorm": (accelerated(layer_norm), layer_norm),
    "accelerated GroupNorm": (accelerated(group_norm), group_norm),
    "with options": (
        accelerated(layer_norm, save_memory=True, low_precision_norms=True),
        layer_norm,
    ),
    "unpickled": (lambda: pickle.loads(pickle.dumps(accelerated(group_norm)())), group_norm),
    "LayerNorm": (lambda: torch_ops.nn.LayerNorm([5, 4]), lambda: nn.LayerNorm([5, 4])),
    "LayerNorm without a bias": (
        lambda: torch_ops.nn.LayerNorm(4, bias=False),
        lambda: nn.LayerNorm(4, bias=False),
    ),
    "LayerNorm2d": (lambda: torch_ops.nn.LayerNorm2d(32), lambda: Calling(over_channels, 32)),
    "frozen RMSNorm": (with_rms_norm(torch_ops.nn.RMSNorm), with_rms_norm(nn.RMSNorm)),
    "GroupNorm": (lambda: torch_ops.nn.GroupNorm(2, 32), group_norm),
    "GroupNorm with SiLU": (
        lambda: torch_ops.nn.GroupNorm(2, 32, activation="silu"),
        lambda: nn.Sequential(group_norm(), nn.SiLU()),
    ),
    "layer_norm to float64": (
        lambda: Calling(lambda x, *p: torch_ops.layer_norm(x, 4, *p, out_dtype=torch.float64), 4),
        layer_norm,
    ),
    "add_layer_norm": (
        lambda: Calling(lambda x, *p: sum(torch_ops.add_layer_norm(x, x, 4, *p)), 4),
        lambda: Calling(lambda x, *p: F.layer_norm(2 * x, [4], *p) + 2 * x, 4),
    ),
    "group_norm to float32": (
        lambda: Calling(lambda x, *p: torch_ops.group_norm(x, 2, *p, out_dtype=torch.float32), 32),
        group_norm,
    ),
}


def per_sample_step(module, x, grad):
    x = x.detach().requires_grad_()
    output = call_for_per_sample_grads(module)(x)
    output.backward(grad.to(output.dtype))
    learned = [parameter for parameter in module.parameters() if parameter.requires_grad]
    assert all(parameter.grad is None for parameter in learned)
    return [output, x.grad, *(parameter.grad_sample for parameter in learned)]


def one_sample_at_a_time(module, x, grad):
    x = x.detach().requires_grad_()
    output, learned = module(x), [p for p in module.parameters() if p.requires_grad]
    each = [
        torch.autograd.grad(output[sample], learned, grad[sample], retain_graph=True)
        for sample in range(len(x))
    ]
    return [
        output,
        *torch.autograd.grad(output, x, grad),
        *map(torch.stack, zip(*each, strict=True)),
    ]


def check(ours, exact, dtype, device):
    ours, exact = ours.to(device, dtype), exact.to(device, torch.float64)
    for own, other in zip(ours.parameters(), exact.parameters(), strict=True):
        other.data.copy_(own.data.uniform_(0.5, 1.5))
    x, grad = torch.randn(2, 3, 32, 5, 4, device=device).to(dtype)
    expected = one_sample_at_a_time(exact, x.double(), grad.double())
    for found, wanted in zip(per_sample_step(ours, x, grad), expected, strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).abs().max() <= 16 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_each_sample_gets_its_gradient(device, dtype, name):
    check(*(make() for make in PAIRS[name]), dtype, device)


@pytest.mark.parametrize("make", [layer_norm, group_norm])
def test_without_the_eager_layer(device, without_layer, make):
    check(accelerated(make)(), make(), torch.float32, device)


@pytest.mark.parametrize("make", [layer_norm, group_norm])
@pytest.mark.parametrize("autocasts", [False, True])
def test_a_model_that_has_run_on_the_kernels_gives_the_bits_of_stock(device, make, autocasts):
    stock = make().to(device)
    ours = torch_ops.accelerate(copy.deepcopy(stock))
    x, grad = torch.randn(2, 3, 32, 5, 4, device=device)
    ours(x)
    with torch.autocast(device, enabled=autocasts):
        results, expected = (per_sample_step(module, x, grad) for module in (ours, stock))
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("name", ["LayerNorm", "LayerNorm2d"])
def test_the_norms_of_timm(device, name):
    kind = getattr(pytest.importorskip("timm.layers"), name)
    width = 4 if name == "LayerNorm" else 32
    check(torch_ops.accelerate(kind(width)), kind(width), torch.float32, device)
