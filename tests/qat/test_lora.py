"""LoRA on a prepared model computes with Q(W + s·BA)."""

import copy
import pickle

import pytest
import torch
from qat_helpers import build, gradients, logits, loss_of, rounded_copy, tokens, with_lora
from torch.utils.flop_counter import FlopCounterMode

from torch_ops import qat

peft = pytest.importorskip("peft")


def prepared(model, recipe, order, **options):
    torch.manual_seed(1)
    if order == "lora first":
        return qat.prepare(with_lora(model, **options), recipe)
    return with_lora(qat.prepare(model, recipe), **options)


each_order = pytest.mark.parametrize("order", ["lora first", "prepare first"])


@each_order
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4a16"])
def test_merging_loses_nothing(device, recipe, dtype, order):
    model = build("biased", dtype, device)
    torch.manual_seed(1)
    expected = logits(rounded_copy(with_lora(copy.deepcopy(model)).merge_and_unload(), recipe))
    model = prepared(model, recipe, order)
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), expected)
    assert torch.equal(logits(model.merge_and_unload()), expected)


@each_order
def test_the_adapters_get_the_gradient_of_the_merged_weight(device, order):
    model = prepared(build(device=device), "nvfp4a16", order)
    merged = copy.deepcopy(model).merge_and_unload().requires_grad_()
    found, of_weights = gradients(model), gradients(merged)
    assert found and all("lora_" in name for name in found)
    for name, wrapper in model.get_base_model().named_modules():
        if isinstance(wrapper, peft.tuners.lora.Linear):
            a, b = wrapper.lora_A.default.weight, wrapper.lora_B.default.weight
            grad = 1.5 * of_weights[f"{name}.weight"]
            torch.testing.assert_close(
                (a.grad, b.grad), (b.T @ grad, grad @ a.T), rtol=1e-3, atol=1e-5
            )


@pytest.mark.parametrize("alpha", [4, 8])
def test_a_scaling_that_is_a_power_of_two_merges_alike(device, alpha):
    model = prepared(
        build(dtype=torch.bfloat16, device=device), "nvfp4a16", "lora first", lora_alpha=alpha
    )
    trained = model(tokens(device)).logits
    assert torch.equal(logits(model.merge_and_unload()), trained)


@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inductor_merges_to_the_same_codes(device, adapter_dtype):
    torch.compiler.reset()
    layers = torch.nn.Sequential(torch.nn.Linear(128, 128, bias=False, dtype=torch.bfloat16))
    config = peft.LoraConfig(r=4, lora_alpha=5, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(layers, config, autocast_adapter_dtype=adapter_dtype.itemsize == 4)
    x = torch.eye(128, dtype=torch.bfloat16, device=device)
    qat.prepare(model.to(device), "nvfp4a16")
    assert torch.equal(torch.compile(model, fullgraph=True)(x), model(x))


def test_no_gradient_is_formed_for_a_frozen_weight():
    model = peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(256, 256)), peft.LoraConfig(r=2, target_modules=["0"])
    )
    output = qat.prepare(model, "w4a16")(torch.randn(512, 256))
    with FlopCounterMode(display=False) as counter:
        output.sum().backward()
    assert counter.get_total_flops() < 2 * 512 * 256 * 256 / 10


def test_adapters_are_switched_as_ever():
    stock = build()
    model = prepared(copy.deepcopy(stock), "nvfp4a16", "prepare first")
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(rounded_copy(stock, "nvfp4a16")))
    first = logits(model)
    model.add_adapter(
        "other", peft.LoraConfig(target_modules=["k_proj", "q_proj"], init_lora_weights=False)
    )
    model.set_adapter("other")
    assert not torch.equal(logits(model), first)
    with pytest.raises(ValueError, match="a batch cannot mix adapters"):
        model(tokens(), adapter_names=["default", "other"])
    assert torch.equal(logits(model.unload()), logits(rounded_copy(stock, "nvfp4a16")))


@each_order
def test_adapters_on_experts(order):
    targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = prepared(build("mixture"), "mxfp4a16", order, **targets)
    loss_of(model).backward()
    assert all(
        p.grad.any()
        for name, p in model.named_parameters()
        if "experts" in name and "lora_" in name
    )
    expected = logits(model)
    assert torch.equal(logits(qat.bake(model)), expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: peft.LoraConfig(target_modules=["v_proj"], use_dora=True), "DoRA"),
        (
            lambda: peft.LoraConfig(target_modules=["v_proj"], lora_dropout=0.1),
            "set lora_dropout=0",
        ),
        (lambda: peft.LoHaConfig(target_modules=["v_proj"]), "cannot be merged into it: use LoRA"),
    ],
)
def test_a_later_adapter_that_cannot_be_merged(config, message):
    model = qat.prepare(build(), "w4a16")
    names = [name for name, _ in model.named_modules()]
    with pytest.raises(ValueError, match=f"layers.0.self_attn.v_proj is prepared, but .*{message}"):
        peft.get_peft_model(model, config())
    assert names == [name for name, _ in model.named_modules()]


def test_a_pattern_for_peft_matches_what_it_did_before_prepare():
    """It would also match a quantizer, if that were a child of the layer."""
    stock = with_lora(build(), target_modules=".*[qv]_proj.*")
    model = with_lora(qat.prepare(build(), "nvfp4"), target_modules=".*[qv]_proj.*")
    assert model.targeted_module_names == stock.targeted_module_names
