"""LoRA on a prepared model computes with Q(W + s·BA)."""

import copy
import pickle

import pytest
import torch
from qat_helpers import (
    assert_equal,
    build,
    export,
    gpt2_or_falcon,
    gradients,
    load,
    logits,
    loss_of,
    rounded,
    rounded_copy,
    tokens,
    transformers,
    with_lora,
)
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ops
from torch_ops import qat, schemes
from torch_ops.qat.recipes import NAMED

peft = pytest.importorskip("peft")

DROPOUT, DORA = {"lora_dropout": 0.3}, {"use_dora": True}
SETTINGS = {"plain": {}, "dropout": DROPOUT, "dora": DORA, "dora with dropout": DORA | DROPOUT}
each_setting = pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)
each_layer = pytest.mark.parametrize("kind", ["Linear", "Conv1D", "FalconLinear"])


def adapted_layer(kind, options, dtype=torch.float32, device="cpu", sizes=(96, 37), **casting):
    """One layer with a bias, and an adapter that changes it from the start."""
    if kind == "Conv1D":
        layer = transformers.pytorch_utils.Conv1D(*reversed(sizes))
    else:
        falcon = transformers.models.falcon.modeling_falcon
        layer = (nn.Linear if kind == "Linear" else falcon.FalconLinear)(*sizes)
    nn.init.normal_(layer.bias)
    model = peft.get_peft_model(
        nn.Sequential(layer).to(dtype), config_for(kind, options), **casting
    )
    return with_trained_magnitudes(model).to(device)


def config_for(kind, options):
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["0"], "init_lora_weights": False}
    return peft.LoraConfig(**settings | options, fan_in_fan_out=kind == "Conv1D")


@torch.no_grad()
def with_trained_magnitudes(model):
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    return model


def merged_by_peft(model):
    """The merged weight of an `adapted_layer`, with its inputs along the last dimension."""
    layer = copy.deepcopy(model).merge_and_unload()[0]
    return layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().T


def reference_of(model, recipe):
    """Runs PEFT's own layer, and adds what rounding the merged weight changes, as a constant."""
    stock, recipe = copy.deepcopy(model), NAMED[recipe]
    error = rounded(weight := merged_by_peft(stock), recipe.weights, 16) - weight

    def call(x):
        x = rounded(x, recipe.activations, 1) if recipe.activations else x
        return stock(x) + x @ error.T

    return call, stock


def results(call, model, x, penalty=False):
    """The output and all gradients, for the same draw of the dropout each time."""
    torch.manual_seed(5)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    output = call(x)
    loss = output.sin().sum()
    if penalty:
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return output, *torch.autograd.grad(loss, leaves)


def assert_near(actual, expected, tolerance):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found - wanted).norm() <= tolerance * wanted.norm()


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


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_no_gradient_is_formed_for_a_frozen_weight(dropout):
    config = peft.LoraConfig(r=2, target_modules=["0"], lora_dropout=dropout)
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(256, 256)), config)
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
        (lambda: peft.LoraConfig(target_modules=["v_proj"], lora_bias=True), "set lora_bias=False"),
        (
            lambda: peft.LoraConfig(target_modules=["v_proj"], init_lora_weights="mica"),
            "MiCALinearVariant: use LoRA or DoRA",
        ),
        (lambda: peft.LoHaConfig(target_modules=["v_proj"]), "cannot be merged into it: use LoRA"),
    ],
)
def test_a_later_adapter_that_cannot_be_merged(config, message):
    model = qat.prepare(build("biased"), "w4a16")
    names = [name for name, _ in model.named_modules()]
    with pytest.raises(ValueError, match=f"layers.0.self_attn.v_proj is prepared, but .*{message}"):
        peft.get_peft_model(model, config())
    assert names == [name for name, _ in model.named_modules()]


def test_a_pattern_for_peft_matches_what_it_did_before_prepare():
    """It would also match a quantizer, if that were a child of the layer."""
    stock = with_lora(build(), target_modules=".*[qv]_proj.*")
    model = with_lora(qat.prepare(build(), "nvfp4"), target_modules=".*[qv]_proj.*")
    assert model.targeted_module_names == stock.targeted_module_names


@each_setting
@each_layer
@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4"])
@pytest.mark.parametrize("penalty", [False, True], ids=["first derivatives", "second derivatives"])
def test_values_and_gradients_are_pefts_around_the_rounded_weight(
    device, kind, options, recipe, penalty
):
    model = adapted_layer(kind, options, torch.float64, device)
    x = torch.randn(2, 7, 96, dtype=torch.float64, device=device, requires_grad=True)
    call, stock = reference_of(model, recipe)
    qat.prepare(model, recipe)
    torch.testing.assert_close(results(model, model, x, penalty), results(call, stock, x, penalty))


@pytest.mark.parametrize(
    ("first", "second"), [(DROPOUT, DROPOUT), (DORA, {}), ({}, DORA), (DORA, DORA)], ids=str
)
def test_two_active_adapters_and_a_weight_that_trains_too(device, first, second):
    model = adapted_layer("Linear", first, torch.float64)
    model.add_adapter("other", config_for("Linear", second | {"r": 2}))
    model.base_model.set_adapter(["default", "other"])
    with_trained_magnitudes(model.train().to(device).requires_grad_())
    x = torch.randn(5, 96, dtype=torch.float64, device=device, requires_grad=True)
    call, stock = reference_of(model, "nvfp4a16")
    qat.prepare(model, "nvfp4a16")
    torch.testing.assert_close(results(model, model, x), results(call, stock, x))


@each_setting
@each_layer
@pytest.mark.parametrize(
    ("dtype", "widens"),
    [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False), (torch.half, False)],
    ids=str,
)
def test_evaluation_has_the_rounded_weight_of_pefts_merge(device, kind, options, dtype, widens):
    model = adapted_layer(kind, options, dtype, device, autocast_adapter_dtype=widens).eval()
    expected = copy.deepcopy(model).merge_and_unload()
    weight = rounded(merged_by_peft(model), NAMED["w4a16"].weights, 16)
    expected[0].weight.detach().copy_(weight.T if kind == "Conv1D" else weight)
    x = torch.randn(2, 7, 192, dtype=dtype, device=device)[..., :96]
    assert_equal(qat.prepare(model, "w4a16")(x), expected(x))
    assert_equal(qat.bake(model).state_dict(), expected.state_dict())


@each_setting
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adapters_under_autocast(device, options, dtype):
    model = adapted_layer("Conv1D", options, dtype, device)
    x = torch.randn(33, 96, dtype=dtype, device=device, requires_grad=True)
    call, stock = reference_of(model, "w4a16")
    qat.prepare(model, "w4a16")
    found, expected = (
        results(torch.autocast(device, torch.bfloat16)(function), owner, x)
        for function, owner in ((model, model), (call, stock))
    )
    assert found[0].dtype is torch.bfloat16
    assert_near(found, expected, 0.03)
    baked = qat.bake(copy.deepcopy(model))
    with torch.autocast(device, torch.bfloat16):
        assert_equal(model.eval()(x), baked(x))


@pytest.mark.parametrize("options", [DROPOUT, DORA | DROPOUT], ids=["lora", "dora"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_exact_under_checkpointing(device, options, reentrant):
    model, x = adapted_layer("Linear", options, device=device), torch.randn(5, 96, device=device)

    def grads(call):
        torch.manual_seed(2)
        twin, leaf = qat.prepare(copy.deepcopy(model), "nvfp4"), x.clone().requires_grad_()
        call(twin, leaf).sin().sum().backward()
        return leaf.grad, [p.grad for p in twin.parameters()]

    plain = grads(lambda model, x: model(x))
    assert_equal(grads(lambda model, x: checkpoint(model, x, use_reentrant=reentrant)), plain)


@each_setting
@pytest.mark.parametrize(("kind", "compiles"), [("Linear", True), ("Conv1D", False)])
def test_no_copy_of_the_weight_is_saved(device, kind, compiles, options):
    model, saved = qat.prepare(adapted_layer(kind, options, device=device), "nvfp4a16"), []
    if compiles:
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager_decomp_partition")
    x = torch.randn(5, 96, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        model(x)
    weight = model.get_base_model()[0].base_layer.weight
    assert {t.data_ptr() for t in saved if t.numel() >= weight.numel()} == {weight.data_ptr()}


def test_inductor_gives_dora_the_same_weight(device):
    torch.compiler.reset()
    model = qat.prepare(adapted_layer("Conv1D", DORA, device=device), "nvfp4a16")
    x = torch.eye(96, device=device)
    with torch.no_grad():
        assert_equal(torch.compile(model, fullgraph=True)(x), model(x))


@each_layer
def test_dropout_compiles_to_one_graph(device, kind):
    torch.compiler.reset()
    model = qat.prepare(adapted_layer(kind, DORA | DROPOUT, device=device), "w8a8")
    x = torch.randn(2, 7, 96, device=device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for mode in (model.train, model.eval):
        torch.testing.assert_close(results(compiled, mode(), x), results(model, model, x))


def test_per_sample_gradients_with_dropout(device):
    model = qat.prepare(adapted_layer("Linear", DROPOUT, device=device), "w4a16")
    x = torch.randn(3, 5, 96, device=device, requires_grad=True)
    expected = results(model, model, x)[2:]
    torch.manual_seed(5)
    call_for_per_sample_grads(model)(x).sin().sum().backward()
    assert_near(
        [p.grad_sample.sum(0) for p in model.parameters() if p.requires_grad], expected, 1e-5
    )


@each_order
@pytest.mark.parametrize(
    "recipe", ["w4a16", qat.Recipe(schemes.NVFP4(), exact_amax=True)], ids=["w4a16", "exact amax"]
)
def test_dora_dropout_and_copies_of_rounded_layers_are_exported(tmp_path, recipe, order):
    saved = {"modules_to_save": ["k_proj", "layers.1.mlp", "lm_head"]}
    options = DORA | DROPOUT | saved | {"trainable_token_indices": [4, 5]}
    model = build()
    model.model.layers[0].self_attn.q_proj.weight.detach().mul_(4)  # It sets the scale of k_proj.
    model = prepared(model, recipe, order, **options)
    before = logits(model)
    assert all(grad.any() for name, grad in gradients(model).items() if "tokens" not in name)
    torch.optim.SGD(model.parameters(), 0.1).step()
    trained = logits(model)
    assert not torch.equal(trained, before)
    assert all("both packed and unpacked" in note for note in export(model, tmp_path))
    assert_equal(logits(load(tmp_path)), trained)
    assert_equal(logits(qat.bake(model)), trained)


@each_order
def test_the_saved_copy_of_an_output_layer_stays_unrounded(order):
    class Model(nn.Sequential):
        def get_output_embeddings(self):
            return self[1]

    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["1"])
    steps = [lambda m: peft.get_peft_model(m, config), lambda m: qat.prepare(m, "w4a16")]
    first, second = steps if order == "lora first" else reversed(steps)
    model = second(first(Model(nn.Linear(32, 32), nn.Linear(32, 8))))
    assert torch_ops.report(model).quantized == ["base_model.model.0.base_layer.weight"]


@pytest.mark.parametrize("name", ["gpt2", "falcon"])
@pytest.mark.parametrize(
    ("recipe", "dtype", "options"),
    [
        ("w4a16", torch.bfloat16, None),
        ("nvfp4a16", torch.float32, DROPOUT),
        ("w4a16", torch.bfloat16, DORA),
    ],
    ids=["full", "lora", "dora"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_gpt2_and_falcon_train_bake_and_load_equal(tmp_path, device, name, recipe, dtype, options):
    model = qat.prepare(gpt2_or_falcon(name, dtype).to(device), recipe)
    assert len(torch_ops.report(model).quantized) == 8
    if options is not None:
        model = with_lora(model, target_modules="all-linear", **options)
    before = logits(model)
    assert all(grad.any() for grad in gradients(model).values())
    torch.optim.SGD(model.parameters(), 0.1).step()
    trained = logits(model)
    assert not torch.equal(trained, before)
    export(model, tmp_path)
    assert_equal(logits(load(tmp_path).to(device)), trained)
    assert_equal(logits(qat.bake(model)), trained)


@pytest.mark.parametrize("kind", ["Conv1D", "FalconLinear"])
@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4a16"])
def test_those_layers_train_as_their_baked_selves(device, kind, recipe):
    layer = adapted_layer(kind, {}, device=device).unload().requires_grad_()
    x = torch.randn(2, 7, 96, device=device, requires_grad=True)
    unrounded = layer(x)
    baked = qat.bake(copy.deepcopy(qat.prepare(layer, recipe)))
    torch.testing.assert_close(results(layer, layer, x), results(baked, baked, x))
    qat.set_enabled(layer, False)
    assert_equal(layer(x), unrounded)


@pytest.mark.parametrize(
    "recipe", ["nvfp4", qat.Recipe(schemes.NVFP4(), exact_amax=True)], ids=["nvfp4", "exact amax"]
)
def test_a_model_whose_first_layer_and_its_adapters_are_on_disk(tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)  # PEFT writes a copy of the weights below the working directory.
    (base := build()).save_pretrained(tmp_path / "base")
    (model := with_lora(base, **DROPOUT)).save_pretrained(tmp_path / "adapter")
    rest = "lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.1"
    places = dict.fromkeys(rest, "cpu") | {"model.layers.0": "disk"}
    hooked = peft.PeftModel.from_pretrained(
        load(tmp_path / "base", device_map=places, offload_folder=tmp_path / "disk"),
        tmp_path / "adapter",
        is_trainable=True,
        device_map={f"base_model.model.{name}": place for name, place in places.items()},
        offload_folder=tmp_path / "adapted disk",
    )
    assert any(p.is_meta for name, p in hooked.named_parameters() if "lora_A" in name)
    found = []
    for name, each in (("hooked", hooked), ("whole", model)):
        torch.manual_seed(1)
        grads = {k: g for k, g in gradients(qat.prepare(each, recipe)).items() if "layers.1" in k}
        export(each, tmp_path / name)
        found.append((grads, logits(each), logits(load(tmp_path / name))))
    assert_equal(*found)


@each_order
@pytest.mark.parametrize("kind", ["dense", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {"trainable_token_indices": [4, 5]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    ],
    ids=["tokens", "copies", "tied copies"],
)
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|ensure_weight_tying)")
def test_what_peft_trains_in_a_rounded_embedding_and_head(tmp_path, kind, options, order):
    recipes = {"embed_tokens": "w4a16", "lm_head": "w4a16", "*": "w4a16"}
    model, batch = prepared(build(kind), recipes, order, **options), tokens()
    batch[:, :2] = torch.tensor([4, 5])
    before, optimizer = model(batch).logits, torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(batch, labels=batch).loss.backward()
        optimizer.step()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    trained = model.eval()(batch).logits
    assert not torch.equal(trained, before)
    export(model, tmp_path)
    for served in (load(tmp_path), qat.bake(model)):
        served.tie_weights()
        assert_equal(served(batch).logits, trained)
        for table in (served.model.embed_tokens.weight, served.lm_head.weight):
            assert max(len(group.unique()) for group in table.view(-1, 32)) <= 16
