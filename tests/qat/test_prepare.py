"""What a prepared model computes and keeps, and what `prepare` refuses."""

import copy
import pickle

import pytest
import torch
from helpers import native_calls
from qat_helpers import (
    KINDS,
    WEIGHT_ONLY,
    WITH_ACTIVATIONS,
    assert_equal,
    build,
    contents,
    gradients,
    load,
    logits,
    loss_of,
    power_amax,
    rounded,
    rounded_copy,
    tokens,
    transformers,
    with_lora,
)
from torch import nn
from torch.nn.functional import linear

import torch_ops
from torch_ops import dynamic_fake_quantize, qat, schemes
from torch_ops._core import eager
from torch_ops._ops.quant.dynamic import magnitudes
from torch_ops.qat.recipes import NAMED


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("recipe", [*WEIGHT_ONLY, "q4_0"])
@pytest.mark.parametrize("kind", ["biased", "mixture", "transposed mixture"])
def test_it_trains_as_the_model_with_rounded_weights(device, kind, recipe):
    model = build(kind, device=device)
    expected = rounded_copy(model, recipe)
    qat.prepare(model, recipe)
    assert_equal(logits(model), logits(expected))
    assert_close(gradients(model), gradients(expected))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("kind", ["mixture", "transposed mixture"])
def test_each_implementation_of_the_experts_rounds_once_a_pass(device, kind, implementation):
    model = build(kind, device=device, num_hidden_layers=1)
    model.set_experts_implementation(implementation)
    expected, twin = rounded_copy(model, "nvfp4a16"), copy.deepcopy(model)
    qat.prepare(model, "nvfp4a16", ignore=["self_attn"])
    calls, loss = native_calls(lambda: loss_of(model))
    assert calls["scheme"] == 2 and native_calls(loss.backward)[0]["scheme"] <= 2
    assert_close(gradients(qat.prepare(copy.deepcopy(twin), "nvfp4a16")), gradients(expected))
    qat.prepare(twin, "fp8", ignore=["self_attn"])
    assert native_calls(lambda: loss_of(twin))[0]["scheme"] == 4


@pytest.mark.parametrize("recipe", WITH_ACTIVATIONS)
def test_a_layer_rounds_both_operands(device, recipe):
    layer = nn.Linear(256, 40, device=device, dtype=torch.bfloat16)
    x = torch.randn(3, 5, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight = rounded(layer.weight, NAMED[recipe].weights, 16)
    expected = linear(rounded(x, NAMED[recipe].activations, 1), weight, layer.bias)
    output, leaves = qat.prepare(layer, recipe)(x), [x, layer.weight, layer.bias]
    assert_equal(output, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, leaves, y.detach()) for y in (output, expected))
    )


def test_a_scheme_that_clips_keeps_its_gradient(device):
    scheme, layer = schemes.MinMaxInt(2, group_size=8), nn.Linear(16, 4, device=device)
    x = torch.randn(3, 16, device=device)
    expected = linear(x, dynamic_fake_quantize(layer.weight, scheme), layer.bias)
    output = qat.prepare(layer, qat.Recipe(scheme))(x)
    assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (output, expected)))


def test_nvfp4_activations_go_by_a_running_maximum(device):
    layer = qat.prepare(nn.Linear(32, 16, device=device), "nvfp4")
    x = torch.randn(4, 32, device=device)
    assert_equal(layer.eval()(x), layer.train()(x))  # uncalibrated, it goes by the batch
    for factor in (3, 1, torch.inf):
        layer(x * factor)
    layer.eval()(x * 10)
    assert layer.state_dict()["input_amax"] == power_amax(x * 3, 1)
    clipped = dynamic_fake_quantize(x * 10, schemes.NVFP4(), amax=layer.input_amax)
    weight = rounded(layer.weight, schemes.NVFP4(search=True), 16)
    assert_equal(layer(x * 10), linear(clipped, weight, layer.bias))


@pytest.mark.parametrize("kind", ["tied", "mixture"])
def test_parameters_keys_and_optimizers_stay(tmp_path, kind):
    model = build(kind)
    parameters, keys = dict(model.named_parameters()), list(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    qat.prepare(model, "mxfp4")
    assert list(model.state_dict()) == keys
    assert all(parameters[name] is p for name, p in model.named_parameters())
    before = loss_of(model)
    before.backward()
    optimizer.step()
    assert loss_of(model) < before
    model.save_pretrained(tmp_path)
    assert_equal(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_no_rounded_weight_is_kept(device, kind, lora, monkeypatch):
    from torch.multiprocessing.reductions import StorageWeakRef

    from torch_ops._ops.quant.dynamic import op

    model, made, real = build(kind, device=device), [], op.fake_quantize
    model = qat.prepare(with_lora(model) if lora else model, "w4a16")

    def watched(*args, **kwargs):
        output = real(*args, **kwargs)
        made.append(StorageWeakRef(output.untyped_storage()))
        return output

    saved, layer = [], qat.prepare(nn.Linear(32, 8, device=device), "w4a16")
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(torch.ones(1, 32, device=device))
    weight = layer.weight
    assert [t.data_ptr() for t in saved if t.shape == weight.shape] == [weight.data_ptr()]

    monkeypatch.setattr(eager, "layer", eager.ABSENT)  # whose tensors Python never sees
    monkeypatch.setattr(op, "fake_quantize", watched)
    loss = loss_of(model)
    assert made and all(storage.expired() for storage in made)
    loss.backward()
    assert all(storage.expired() for storage in made)


@pytest.mark.parametrize(
    ("kind", "name"), [("dense", "up_proj.weight"), ("mixture", "experts.down_proj")]
)
def test_a_weight_that_changes_before_the_backward_pass_is_noticed(kind, name):
    model = qat.prepare(build(kind), "w4a16")
    loss = loss_of(model)
    model.get_parameter(f"model.layers.1.mlp.{name}").detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_gradient_checkpointing(device, kind, reentrant):
    model = qat.prepare(build(kind, device=device), "nvfp4")
    twin = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model), gradients(twin))


@pytest.mark.parametrize("kind", ["biased", "mixture"])
def test_autocast_and_accelerate(device, kind):
    model = build(kind, device=device)
    expected = torch_ops.accelerate(rounded_copy(model, "w4a16"))
    for name, module in expected.named_modules():
        if name.endswith("experts"):  # Prepared experts keep their stock activation.
            torch_ops.restore(module)
    torch_ops.accelerate(qat.prepare(model, "w4a16"))
    with torch.autocast(device, torch.bfloat16):
        assert_equal(logits(model), logits(expected))
        losses = [loss_of(m.train()) for m in (model, expected)]
    grads = [
        torch.autograd.grad(loss, [*m.parameters()])
        for loss, m in zip(losses, (model, expected), strict=True)
    ]
    torch.testing.assert_close(*grads, rtol=0.02, atol=2e-3)


@pytest.mark.versioned
@pytest.mark.parametrize(
    ("kind", "recipe", "lora"),
    [
        ("biased", "nvfp4", False),
        ("dense", "nvfp4a16", True),
        ("dense", qat.Recipe(schemes.NVFP4(), exact_amax=True), True),
        ("transposed mixture", "nvfp4", False),
    ],
)
def test_it_compiles_to_one_graph(device, kind, recipe, lora):
    torch.compiler.reset()
    model = build(kind, device=device, num_hidden_layers=1)
    model.set_experts_implementation("batched_mm") if "mixture" in kind else None
    model = qat.prepare(with_lora(model) if lora else model, recipe)
    twin = copy.deepcopy(model)
    model.compile(
        backend="aot_eager_decomp_partition" if kind == "biased" else "aot_eager", fullgraph=True
    )
    assert_close(gradients(model), gradients(twin))
    assert_equal(model.state_dict(), twin.state_dict())


def test_a_compiled_layer_keeps_no_rounded_weight(device):
    torch.compiler.reset()
    layer, saved = qat.prepare(nn.Linear(64, 48, device=device), "w4a16"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.compile(layer, fullgraph=True)(torch.randn(3, 64, device=device, requires_grad=True))
    assert {t.data_ptr() for t in saved if t.numel() == 64 * 48} == {layer.weight.data_ptr()}


@pytest.mark.parametrize(("recipe", "lora"), [("nvfp4", False), ("nvfp4", True)])
def test_a_trainer_resumes_exactly(tmp_path, recipe, lora):
    def run(folder, checkpoint=None):
        torch.manual_seed(0)
        model = qat.prepare(
            build("dense" if lora else "transposed mixture", num_hidden_layers=1), recipe
        )
        model = with_lora(model) if lora else model
        rows = [{"input_ids": row, "labels": row} for seed in range(4) for row in tokens(seed=seed)]
        settings = {
            "max_steps": 4,
            "save_steps": 2,
            "per_device_train_batch_size": 2,
            "learning_rate": 0.01,
        }
        arguments = transformers.TrainingArguments(
            str(tmp_path / folder), **settings, use_cpu=True, report_to=[], disable_tqdm=True
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return model.state_dict()

    assert_equal(run("whole"), run("resumed", str(tmp_path / "whole/checkpoint-2")))


@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_copies_pickles_and_the_switch(kind):
    model = build(kind)
    stock = logits(model)
    rounded = logits(qat.prepare(model, "nvfp4a16"))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        qat.set_enabled(model, False)
        assert_equal(logits(model), stock)
        assert not torch_ops.report(model).quantized
        model.model.layers[0].self_attn.k_proj.weight.detach().mul_(8)
        assert_equal(logits(other), rounded)
        model.model.layers[0].self_attn.k_proj.weight.detach().div_(8)
        qat.set_enabled(model, True)
    assert_equal(logits(model), rounded)


def test_an_adapters_files_have_the_running_maxima(tmp_path):
    peft = pytest.importorskip("peft")
    stock = build()
    model = qat.prepare(with_lora(copy.deepcopy(stock), target_modules=["q_proj"]), "nvfp4")
    loss_of(model.train(), seed=5)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(qat.prepare(copy.deepcopy(stock), "nvfp4"), tmp_path)
    assert_equal(logits(loaded), logits(model))
    with pytest.raises(ValueError, match="14 running maxima, and the model 12"):
        other = qat.prepare(copy.deepcopy(stock), "nvfp4", ignore=["o_proj"])
        peft.PeftModel.from_pretrained(other, tmp_path)
    assert logits(peft.PeftModel.from_pretrained(stock, tmp_path)).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("extreme", [-77.0, 0.0, -torch.inf, torch.nan])
def test_the_search_for_magnitudes(device, dtype, extreme):
    tensor = torch.randn(700, 1001, dtype=dtype, device=device)
    tensor[699, 1000] = extreme
    largest = tensor.abs().max().to(torch.promote_types(dtype, torch.float32))
    power = power_amax(tensor, 16).to(largest) if largest.isfinite() else largest
    calls, found = native_calls(lambda: [magnitudes.amax_of(tensor.t(), n) for n in (0, 16)])
    assert calls == {"amax": 2}
    torch.testing.assert_close(found, [largest, power], rtol=0, atol=0, equal_nan=True)
    running, outliers = torch.ones_like(largest), torch.zeros(2, dtype=torch.int32, device=device)
    magnitudes.amax_of(tensor, 0, running, outliers)
    assert running == (largest if largest <= 16 else 1)


def test_fused_layers_notice_a_change_between_their_calls():
    recipe = qat.Recipe(schemes.NVFP4(), schemes.NVFP4(), exact_amax=True)
    mlp = qat.prepare(build(), recipe).model.layers[0].mlp
    x = torch.randn(3, 128)
    for changed in (mlp.gate_proj.weight.detach(), x):
        mlp.gate_proj(x)
        changed.mul_(3.3)
        assert_equal(copy.deepcopy(mlp).up_proj(x), mlp.up_proj(x))


@pytest.mark.parametrize("recipe", NAMED)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_the_eager_layer_gives_pythons_bits(device, monkeypatch, recipe, autocast):
    layer = qat.prepare(nn.Linear(128, 24, device=device), recipe)
    x = torch.randn(2, 5, 128, device=device, requires_grad=True)
    layer(x)  # which loads it
    if eager.problem is not None:
        pytest.skip(f"there is no eager layer, because {eager.problem}")

    def step(**options):
        with torch.autocast(device, torch.bfloat16, autocast):
            output = layer(x)
        name = output.grad_fn.name()
        return name, [
            output,
            *torch.autograd.grad(output.mul_(2).sum(), [x, *layer.parameters()], **options),
        ]

    (name, results), (_, through_python) = step(), step(create_graph=True)
    monkeypatch.setattr(eager, "layer", eager.ABSENT)
    # Under autocast the layer keeps its cast weight, which takes no node of its own.
    assert (name == "TorchOpsRoundedLinearBackward" != step()[0]) is not autocast
    assert_equal(results, step()[1])
    assert_equal(results, through_python)


def test_a_checkpoint_may_be_recomputed_on_the_other_path(monkeypatch):
    layer, x = qat.prepare(nn.Linear(32, 8), "nvfp4"), torch.randn(3, 32, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sum(), [x, layer.weight])
    with monkeypatch.context() as before_it_is_loaded:
        before_it_is_loaded.setattr(eager, "layer", eager.ABSENT)
        output = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
    assert_equal(torch.autograd.grad(output.sum(), [x, layer.weight]), expected)


def test_an_asymmetric_scheme_for_the_whole_weight_goes_by_its_range():
    scheme, layer, x = (
        schemes.AsymmetricInt(4, per_tensor=True),
        nn.Linear(32, 8),
        torch.randn(3, 32),
    )
    layer.weight.data += 1
    expected = linear(x, dynamic_fake_quantize(layer.weight, scheme), layer.bias)
    assert_equal(qat.prepare(layer, qat.Recipe(scheme))(x), expected)


def test_plain_torch_models(device, caplog):
    encoder = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model = nn.Sequential(encoder, nn.Linear(32, 8), nn.ReLU(inplace=True)).to(device)
    qat.prepare(model, "w4a16")
    assert "left 2 large weights unquantized" in caplog.text
    report, x = torch_ops.report(model), torch.randn(2, 5, 32, device=device)
    assert report.quantized == ["0.linear1.weight", "0.linear2.weight", "1.weight"]
    assert "without calling the layer" in report.unquantized["0.self_attn.out_proj.weight"]
    model(x).sum().backward()
    with torch.no_grad():
        calls, output = native_calls(lambda: model.eval()(x))
    assert calls["scheme"] == 3
    assert_close(torch.export.export(model, (x,)).module()(x), output)


def test_a_weight_that_its_parent_reads_is_left_out():
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.first(x.to(self.first.weight.dtype)) @ self.second.weight

    assert torch_ops.report(qat.prepare(Fused(), "w4a16")).quantized == ["first.weight"]


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4a16"])
def test_a_model_under_accelerates_hooks(tmp_path, recipe):
    model = build()
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"), "cpu"
    )
    hooked = type(model).from_pretrained(
        tmp_path, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk"
    )
    expected, files = logits(rounded_copy(model, recipe)), contents(tmp_path)
    assert_equal(logits(qat.prepare(hooked, recipe)), expected)
    qat.export(hooked, tmp_path / "out")
    assert_equal(logits(load(tmp_path / "out")), expected)
    assert_equal(logits(qat.bake(hooked)), expected)
    assert files.items() <= contents(tmp_path).items()


def test_a_layer_whose_hooks_accelerate_has_removed():
    hooks = pytest.importorskip("accelerate.hooks")
    layer, x = nn.Linear(32, 8), torch.randn(3, 32)
    hooks.remove_hook_from_module(hooks.add_hook_to_module(layer, hooks.ModelHook()))
    expected = linear(x, rounded(layer.weight, NAMED["w4a16"].weights, 16), layer.bias)
    assert_equal(qat.prepare(layer, "w4a16")(x), expected)
    hooks.remove_hook_from_module(hooks.add_hook_to_module(layer, hooks.ModelHook()))
    assert_equal(qat.bake(layer)(x), expected)


@pytest.mark.parametrize("order", ["accelerate first", "prepare first"])
def test_accelerated_experts_are_rounded(order):
    model = build("mixture")
    expected = qat.prepare(copy.deepcopy(model), "w4a16")
    steps = [torch_ops.accelerate, lambda model: qat.prepare(model, "w4a16")]
    for step in steps if order == "accelerate first" else steps[::-1]:
        logits(step(model))
    assert torch_ops.report(model).quantized == torch_ops.report(expected).quantized
    torch.testing.assert_close(logits(model), logits(expected))
    torch.testing.assert_close(logits(qat.bake(model)), logits(expected))


@pytest.mark.parametrize("kind", KINDS)
def test_the_report(kind, caplog):
    model = qat.prepare(build(kind), "w4a16")
    report, sizes = torch_ops.report(model), {n: p.numel() for n, p in model.named_parameters()}
    assert report.quantized == [name for name in sizes if "proj" in name and "bias" not in name]
    assert report.quantized_share == sum(map(sizes.get, report.quantized)) / sum(sizes.values())
    reasons = {"it is an embedding", "it is the output layer", "it is a router"}
    assert set(report.unquantized.values()) <= reasons and "torch_ops" not in caplog.text
    assert f"{report.quantized_share:.1%} of the parameters" in repr(report)


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("down_proj", 2),
        (["model.layers.0"], 7),
        (["layers.*.self_attn.[qk]_proj", "lm_head"], 4),
        ([r"re:.*\.1\.mlp"], 3),
    ],
)
def test_ignore(ignore, left):
    assert (
        len(torch_ops.report(qat.prepare(build(), "nvfp4", ignore=ignore)).quantized) == 14 - left
    )


def with_torchao():
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(model := build(), ao.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize(
    ("make", "arguments", "error", "message"),
    [
        (
            lambda: build(intermediate_size=48),
            {},
            ValueError,
            "layers.0.mlp.down_proj.weight: it has 48 inputs, which blocks of 32 do not divide: "
            "add",
        ),
        (
            lambda: build("transposed mixture", intermediate_size=48),
            {},
            ValueError,
            "experts.down_proj: it has 48",
        ),
        (lambda: qat.prepare(build(), "fp8"), {}, ValueError, "q_proj: it is prepared already"),
        (with_torchao, {}, ValueError, "q_proj: it is quantized already"),
        (build, {"recipe": "int3"}, ValueError, "recipe 'int3' is unknown: .* one of w2a16"),
        (build, {"recipe": schemes.MX()}, TypeError, "recipe must be a name or a qat.Recipe"),
        (build, {"ignore": ["q_proj", "proj"]}, ValueError, "'proj', which matches no module"),
        (build, {"ignore": ["re:("]}, ValueError, "ignore has a bad pattern"),
        (build, {"ignore": [3]}, TypeError, "each of ignore must be a string"),
        (lambda: nn.Conv2d(4, 4, 3), {}, ValueError, "no nn.Linear and no experts .* a Conv2d"),
        (
            lambda: with_lora(build(), init_lora_weights="mica"),
            {},
            ValueError,
            "q_proj: .* use LoRA or DoRA",
        ),
        (
            lambda: with_lora(build("biased"), lora_bias=True),
            {},
            ValueError,
            "q_proj: .* set lora_bias=False",
        ),
    ],
)
def test_bad_input_changes_nothing(make, arguments, error, message):
    model = make()
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(error, match=message):
        qat.prepare(model, **{"recipe": "w4a16"} | arguments)
    assert kinds == [type(module) for module in model.modules()]


def test_other_bad_input():
    with pytest.raises(TypeError, match="weights must be an instance of a subclass"):
        qat.Recipe("int4")
    for function, more in ((qat.bake, ()), (qat.set_enabled, (True,)), (qat.export, ("out",))):
        with pytest.raises(ValueError, match="model is not prepared"):
            function(nn.Linear(4, 4), *more)
    with pytest.raises(TypeError, match="enabled must be a bool"):
        qat.set_enabled(qat.prepare(nn.Linear(4, 4), "fp8"), 0)
