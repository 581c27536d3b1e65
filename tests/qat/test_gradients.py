"""A prepared layer's gradients are those of its rounded weight, however they are asked for."""

import copy

import pytest
import torch
from qat_helpers import assert_equal, build, power_amax
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint

from torch_ops import qat, schemes
from torch_ops._core import eager
from torch_ops._ops.quant.dynamic import magnitudes
from torch_ops.qat.recipes import NAMED

CLIPPING = qat.Recipe(schemes.SymmetricInt(4, group_size=8))


@pytest.fixture(params=["eager layer", "python"])
def path(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(eager, "layer", eager.ABSENT)


def adapted(layer):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["0"], init_lora_weights=False)
    return peft.get_peft_model(nn.Sequential(layer), config)


def with_penalty(model, x, leaves):
    y = model(x).square().sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    return torch.autograd.grad(y + slope.square().sum(), [x, *leaves])


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4a16", "q4_0"])
def test_second_derivatives_are_the_baked_layers(device, path, recipe):
    layer = qat.prepare(nn.Linear(32, 3, device=device, dtype=torch.float64), recipe)
    baked = qat.bake(copy.deepcopy(layer))
    x = torch.randn(5, 32, device=device, dtype=torch.float64, requires_grad=True)
    results = [
        (
            torch.autograd.functional.hessian(lambda x, m=m: m(x).square().sum(), x),
            with_penalty(m, x, m.parameters()),
        )
        for m in (layer, baked)
    ]
    assert results[0][0].any()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("recipe", [NAMED["fp8"], NAMED["w8a8"], CLIPPING], ids=str)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_second_derivatives_through_both_roundings(device, path, recipe, autocast):
    from torch_ops import dynamic_fake_quantize

    layer = qat.prepare(nn.Linear(32, 3, device=device), recipe)
    x = torch.randn(5, 32, device=device, requires_grad=True)

    def composed(x):
        x = x.bfloat16() if autocast else x
        x = dynamic_fake_quantize(x, recipe.activations) if recipe.activations else x
        weight = dynamic_fake_quantize(layer.weight, recipe.weights)
        if isinstance(recipe.weights, schemes.Float8):  # whose scales are rounded to bfloat16
            weight = weight + (qat.bake(copy.deepcopy(layer)).weight - weight).detach()
        return nn.functional.linear(x, weight, layer.bias)

    with pytest.warns(UserWarning) if recipe == NAMED["fp8"] else torch.enable_grad():
        functions = [torch.autocast(device, torch.bfloat16, autocast)(f) for f in (layer, composed)]
        torch.testing.assert_close(*(with_penalty(f, x, layer.parameters()) for f in functions))


def test_a_transposed_weight_gets_its_gradient_without_a_copy(device, path):
    kind = pytest.importorskip("transformers.pytorch_utils").Conv1D
    layer = qat.prepare(kind(48, 64).to(device), "w4a16")
    x = torch.randn(5, 64, device=device)
    (found,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    assert found.is_contiguous()
    torch.testing.assert_close(found, x.sum(0)[:, None].expand(64, 48))


def test_second_derivatives_reach_the_adapters(device):
    model = qat.prepare(adapted(nn.Linear(32, 6)).to(device, torch.float64), "nvfp4a16")
    a, b = (p for p in model.parameters() if p.requires_grad)
    baked = qat.bake(copy.deepcopy(model)).requires_grad_()
    x = torch.randn(5, 32, device=device, dtype=torch.float64, requires_grad=True)
    grad_input, grad_weight = with_penalty(baked, x, [baked[0].weight])
    expected = grad_input, b.T @ grad_weight * 5 / 3, grad_weight @ a.T * 5 / 3
    torch.testing.assert_close(with_penalty(model, x, [a, b]), expected)


def test_second_derivatives_of_experts(device):
    model = build("mixture", torch.float64, device, num_hidden_layers=1)
    model.set_experts_implementation("batched_mm")
    block = qat.prepare(model, "nvfp4a16").model.layers[0].mlp
    baked = qat.bake(copy.deepcopy(model)).model.layers[0].mlp
    x = torch.randn(1, 5, 128, device=device, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(*(with_penalty(m, x, m.parameters()) for m in (block, baked)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_several_checkpointed_passes_before_one_backward_pass(device, path, kind, reentrant):
    layer = nn.Linear(128, 8) if kind == "linear" else build("mixture").model.layers[0].mlp
    layer, x = qat.prepare(layer.to(device), "nvfp4").train(), torch.randn(1, 5, 128, device=device)

    def gradients(call):
        model, inputs = copy.deepcopy(layer), [(x * n).requires_grad_() for n in (1, 10, 3000)]
        sum(call(model, each).square().mean() for each in inputs).backward()
        return [tensor.grad for tensor in inputs], [p.grad for p in model.parameters()]

    plain = gradients(lambda model, x: model(x))
    checkpointed = gradients(lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, plain)


def test_training_does_not_depend_on_earlier_batches(device):
    layer, x = qat.prepare(nn.Linear(32, 16, device=device), "nvfp4"), torch.randn(4, 32).to(device)
    first = layer(x)
    for factor in (3, 1e7, torch.inf, 0, 1e-7):
        layer(x * factor)
        assert torch.equal(layer(x), first)


@pytest.mark.parametrize("way", ["eager layer", "python", "primitives"])
@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([1, 1e7], 1),
        ([1, 1e7, *[1] * 100], 1),
        ([1, *[1e7] * 4], 1),  # two passes, each recomputed
        ([1, 1e-7, 0, torch.inf, torch.nan], 1),
        ([0, 0, 1], 1),
        ([1, 8, 1], 8),
        ([1e7, *[1] * 64], 1),  # the wild batch came first
        ([1, *[1000, 1] * 5], 1000),  # large batches are usual
        ([1000, *[1] * 200, 1000], 1000),  # as when a model generates between its steps
    ],
)
def test_the_running_maximum_outlasts_a_wild_batch(device, monkeypatch, way, factors, expected):
    if way != "eager layer":
        monkeypatch.setattr(eager, "layer", eager.ABSENT)
    if way == "primitives":
        monkeypatch.setattr(magnitudes.routing, "runs_eagerly", lambda *_: False)
    layer, x = qat.prepare(nn.Linear(32, 16, device=device), "nvfp4"), torch.randn(4, 32).to(device)
    for factor in factors:
        layer(x * factor)
    assert layer.input_amax == power_amax(x * expected, 1)
    assert torch.equal(layer.eval()(x * expected), layer.train()(x * expected))


def test_a_step_that_the_scaler_skips(device):
    layer, x = qat.prepare(nn.Linear(32, 8, device=device), "nvfp4"), torch.randn(4, 32).to(device)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.01), torch.GradScaler(device, 16)
    states = []
    for factor in (1, 1e4):
        with torch.autocast(device, torch.float16):
            loss = layer(x * factor).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        states.append(copy.deepcopy(layer.state_dict()))
    assert scaler.get_scale() == 8
    assert_equal(*states)


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_a_model_from_the_meta_device_is_uncalibrated(device, kind):
    make = (lambda: nn.Linear(32, 8)) if kind == "linear" else (lambda: build("mixture"))
    model = qat.prepare(make().to("meta"), "nvfp4")
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        model.to_empty(device=device)
    finally:
        torch.use_deterministic_algorithms(False)
    state = [buffer for name, buffer in model.named_buffers() if "amax" in name]
    assert state and not any(buffer.any() for buffer in state)


def test_the_running_maximum_through_resets_casts_and_assignments(device):
    layer, x = qat.prepare(nn.Linear(32, 8, device=device), "nvfp4"), torch.randn(4, 32).to(device)
    layer(x * 1e6)
    empty = qat.prepare(nn.Linear(32, 8, device="meta"), "nvfp4")
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(empty(x), layer(x))
    assert layer.half().input_amax == power_amax(x * 1e6, 1)
    layer.reset_parameters()
    assert layer.input_amax == 0


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_under_autocast_the_backward_pass_has_the_forward_passs_weight(device, path, lora):
    layer, x = nn.Linear(32, 8), torch.randn(4, 32, device=device, requires_grad=True)
    model = qat.prepare((adapted(layer) if lora else layer).to(device), "w4a16")
    with torch.autocast(device, torch.bfloat16):
        outputs = model(x), model(x)
    expected = torch.autograd.grad(outputs[0].sum(), x)
    layer.weight.data.zero_()
    layer.weight.detach().zero_()  # which autograd sees, and a stock layer allows too
    assert expected[0].any()
    assert_equal(torch.autograd.grad(outputs[1].sum(), x), expected)


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4a16", "fp8"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_per_sample_gradients(device, recipe, lora):
    layer = nn.Linear(32, 8)
    model = qat.prepare((adapted(layer) if lora else layer).to(device), recipe)
    x = torch.randn(3, 5, 32, device=device, requires_grad=True)
    leaves = [p for p in model.parameters() if p.requires_grad]
    each = [torch.autograd.grad(model(x[i]).square().sum(), [x, *leaves]) for i in range(3)]
    output = call_for_per_sample_grads(model)(x)
    output.square().sum().backward()
    assert torch.equal(output, model(x))
    expected = [torch.stack(grads) for grads in zip(*each, strict=True)]
    found = [x.grad, *(p.grad_sample for p in leaves)]
    torch.testing.assert_close(found, [expected[0].sum(0), *expected[1:]], rtol=1e-4, atol=1e-4)


def test_per_sample_gradients_of_a_scheme_that_clips_are_refused():
    with pytest.raises(NotImplementedError, match=r"use torch\.func\.vmap"):
        call_for_per_sample_grads(qat.prepare(nn.Linear(32, 8), CLIPPING))(torch.randn(3, 32))
