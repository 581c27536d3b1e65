"""`qat.load` picks a run up again from a checkpoint, an adapter, or a packed model."""

import copy
import inspect
import json
import pickle
import warnings

import pytest
import torch
from architectures import batch_for, output_of, tiny
from qat_helpers import (
    assert_equal,
    build,
    export,
    gradients,
    load,
    logits,
    loss_of,
    sd3,
    sentence_transformer,
    tokens,
    transformers,
    with_lora,
)
from torch import nn

import torch_ops
from torch_ops import qat, schemes
from torch_ops._ops.quant.dynamic import codes
from torch_ops.qat import pieces, recipes, records

ct = pytest.importorskip("compressed_tensors")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.filterwarnings("error:torch_ops.qat.load")
MIXED = {"o_proj": qat.Recipe(schemes.Float8(block=(32, 64))), "mlp": "nvfp4", "*": "w3a16"}
PLAIN_INT2 = qat.Recipe(schemes.SymmetricInt(2, group_size=32, scale_dtype=torch.bfloat16))
ASYMMETRIC = qat.Recipe(schemes.AsymmetricInt(4, group_size=32))


def step(model, rate=0.05):
    gradients(model)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate).step()
    return model


def fixed_in(model):
    return [
        quantizer
        for _, preparation in qat.layers.prepared_in(model)
        for quantizer in preparation.weights.values()
        if not quantizer.derives_scales
    ]


@pytest.mark.parametrize("kind", ["tied", "renamed mixture"])
def test_a_saved_model_comes_back_prepared(tmp_path, kind):
    model = build(kind)
    stock = copy.deepcopy(model)
    step(qat.prepare(model, MIXED, ignore=["layers.1.self_attn"]), 0)
    qat.set_enabled(model.model.layers[0].self_attn.o_proj, False)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(stock))
    loaded = qat.load(tmp_path)
    assert torch_ops.report(loaded) == torch_ops.report(model)
    assert torch.equal(logits(loaded), logits(model))
    assert_equal(gradients(loaded), gradients(model))


def test_a_model_that_nothing_holds_and_its_copies(tmp_path):
    qat.prepare(build(), "w4a16").save_pretrained(save_directory=tmp_path / "first")
    model = qat.load(str(tmp_path / "first"))
    for name, other in (
        ("copy", copy.deepcopy(model)),
        ("pickle", pickle.loads(pickle.dumps(model))),
    ):
        step(other).save_pretrained(tmp_path / name, max_shard_size="100KB")
        assert torch.equal(logits(qat.load(tmp_path / name)), logits(other))
    assert len(model(tokens(), output_hidden_states=True).hidden_states) == 3
    assert inspect.signature(model.save_pretrained) == inspect.signature(build().save_pretrained)
    assert type(qat.bake(model)) is transformers.LlamaForCausalLM
    model.save_pretrained(tmp_path / "baked")
    assert not (tmp_path / "baked" / records.FILE).exists()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_checkpoint_of_a_trainer(tmp_path, lora):
    build().save_pretrained(tmp_path / "base")
    model = qat.prepare(load(tmp_path / "base"), "nvfp4")
    rows = [{"input_ids": row, "labels": row} for row in tokens()]
    options = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "learning_rate": 1e-2}

    def train(model, folder, **resume):
        arguments = transformers.TrainingArguments(tmp_path / folder, report_to=[], **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train(**resume)
        return logits(model)

    trained = train(with_lora(model) if lora else model, "run")
    assert torch.equal(logits(qat.load(tmp_path / "run/checkpoint-2")), trained)
    first = str(tmp_path / "run/checkpoint-1")
    assert torch.equal(train(qat.load(first), "again", resume_from_checkpoint=first), trained)


@pytest.mark.parametrize("way", ["before", "after", "add_adapter", "second adapter"])
def test_an_adapter_comes_back_with_its_base_model(tmp_path, way):
    peft = pytest.importorskip("peft")
    build().save_pretrained(tmp_path / "base")
    model, folder = load(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "adapter"
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    if way == "before":
        model = qat.prepare(with_lora(model, modules_to_save=["down_proj"]), "nvfp4")
    elif way == "add_adapter":
        qat.prepare(model, "nvfp4").add_adapter(config)
    else:
        model = with_lora(qat.prepare(model, "nvfp4"))
    if way == "second adapter":
        model.add_adapter("second", config)
        model.set_adapter("second")
    step(model).save_pretrained(folder)
    folder = folder / "second" if way == "second adapter" else folder
    assert torch.equal(logits(loaded := qat.load(folder)), trained := logits(model))
    assert len(gradients(loaded)) == len(gradients(model))
    base = load(tmp_path / "base", dtype=torch.bfloat16)
    assert torch.equal(logits(qat.load(folder, base)), trained)
    peft.PeftModel.from_pretrained(load(tmp_path / "base"), folder)


@pytest.mark.parametrize(
    ("kind", "recipe", "keeps_scales"),
    [
        *(("biased", name, False) for name in ("w4a16", "w4afp8", "nvfp4", "mxfp4a16")),
        *(("mixture", name, False) for name in ("w4a16", "nvfp4", "fp8-block", "mxfp8")),
        ("biased", "w8a8", None),
        *(("mixture", name, None) for name in ("w8a16", "w4a8", "mxfp4a16")),
        ("renamed mixture", "w2a16", False),
        ("renamed mixture", PLAIN_INT2, True),
        ("renamed mixture", ASYMMETRIC, None),
        ("tied", MIXED | {"embed_tokens": "w4a16", "lm_head": "w2a16"}, False),
        ("tied", MIXED | {"embed_tokens": "w4a16", "lm_head": PLAIN_INT2}, True),
        ("transposed mixture", {"experts": "mxfp4a16"}, False),
        ("transposed mixture", "w4a16", False),
    ],
    ids=lambda value: str(value)[:16],
)
def test_an_export_trains_on_from_its_weights(tmp_path, kind, recipe, keeps_scales):
    model = step(qat.prepare(build(kind, torch.bfloat16, num_key_value_heads=4), recipe))
    notes = export(model, tmp_path / "first")
    loaded = qat.load(tmp_path / "first")
    assert torch.equal(logits(loaded), logits(model))
    assert keeps_scales in (None, bool(fixed_in(loaded)))
    trained = logits(step(loaded, 0.5))
    assert not torch.equal(trained, logits(model))
    assert export(loaded, tmp_path / "second") == notes
    assert torch.equal(logits(qat.load(tmp_path / "second")), trained)


@pytest.mark.parametrize(
    "model_type",
    [
        "llama4_text",
        "nomic_bert",
        "llava",
        "t5",
        "granite",
        "granitemoe",
        "qwen3_vl_moe",
        "gpt2",
    ],
)
def test_the_exports_of_other_architectures(tmp_path, model_type):
    model = qat.prepare(tiny(model_type), "w3a16")
    export(model, tmp_path)
    batch = batch_for(model, torch.bfloat16)
    assert torch.equal(output_of(qat.load(tmp_path), batch), output_of(model, batch))


@pytest.mark.parametrize("shape", [(300, 256), (3, 130, 128)])
@pytest.mark.parametrize(
    "recipe", [*recipes.NAMED.values(), ASYMMETRIC], ids=[*recipes.NAMED, "zp"]
)
def test_a_weight_decodes_alike_in_pieces(monkeypatch, device, recipe, shape):
    monkeypatch.setattr(pieces, "_ELEMENTS", 5000)
    quantizer, weight = recipe._weight_quantizer(), torch.randn(shape, device=device)
    parts = quantizer.encode(weight, quantizer.amax_of(weight))
    scales = parts["scales"], parts.get("zero_points"), parts.get("global_scale")
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        whole = codes.decode(parts["codes"], *scales, quantizer.spec, dtype)
        found = quantizer.decode(parts, dtype, weight.device)
        assert torch.equal(found.view(torch.uint8), whole.view(torch.uint8))


def test_a_change_in_the_last_piece_keeps_the_scales(monkeypatch, tmp_path):
    monkeypatch.setattr(pieces, "_ELEMENTS", 256)
    model = qat.prepare(nn.Sequential(nn.Linear(64, 30)), "fp8")
    qat.export(model, tmp_path)
    assert not fixed_in(qat.load(tmp_path, nn.Sequential(nn.Linear(64, 30))))
    stored = safetensors.load_file(file := tmp_path / "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    stored["0.weight"][-1] = stored["0.weight"][-1].float().clamp(-96, 96)
    safetensors.save_file(stored, file)
    assert fixed_in(qat.load(tmp_path, nn.Sequential(nn.Linear(64, 30))))


def test_a_weight_that_a_half_model_keeps_in_float32(monkeypatch, tmp_path):
    model = qat.prepare(build().bfloat16(), "w8a16")
    export(model, tmp_path)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["o_proj"])
    key = "model.layers.0.self_attn.o_proj.weight"
    stored = safetensors.load_file(tmp_path / "model.safetensors")
    levels = stored[f"{key}_packed"].view(torch.uint8).float() - 128
    assert torch.equal(qat.load(tmp_path).get_parameter(key), levels * stored[f"{key}_scale"])


def test_a_model_of_diffusers(tmp_path):
    model, output = sd3()
    qat.prepare(model, "w3a16").save_pretrained(tmp_path / "saved")
    export(model, tmp_path / "exported")
    for name in ("saved", "exported"):
        assert torch.equal(output(qat.load(tmp_path / name)), output(model))


@pytest.mark.parametrize("kind", ["tied", "renamed mixture"])
def test_a_model_that_the_caller_builds(tmp_path, device, kind):
    export(trained := qat.prepare(build(kind), "w3a16"), tmp_path)
    model = build(kind, device=device)
    assert qat.load(tmp_path, model) is model
    assert torch.equal(logits(model), logits(trained.to(device)))


def compressed(folder, scheme, kind="biased", **changes):
    """Writes a checkpoint as llm-compressor does, with scales that follow no rule of ours."""
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors import ModelCompressor

    model = build(kind, torch.bfloat16, num_key_value_heads=4)  # so that k fills a tile
    group = library.preset_name_to_scheme(scheme, ["Linear"])
    group.weights = group.weights.model_copy(update=changes)
    config = library.QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for layer in (m for m in model.modules() if hasattr(m, "quantization_scheme")):
        weight, shape, whole = layer.weight.detach(), layer.weight_scale.shape, None
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.02)
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data.fill_(3001.7)
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(300.3)
        low, high = weight.view(*shape, -1).aminmax(dim=-1)
        shrink = 0.7 + 0.3 * torch.rand(shape).bfloat16()
        scale, zero_point = library.utils.calculate_qparams(
            low * shrink, high * shrink, group.weights, global_scale=whole
        )
        layer.weight_scale.data.copy_(scale)
        layer.weight_zero_point.data.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return load(folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))


@pytest.mark.parametrize(
    ("scheme", "changes"),
    [
        *((name, {}) for name in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8_DYNAMIC")),
        *((name, {}) for name in ("FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4A16", "MXFP8")),
        ("W4A16", {"num_bits": 3, "group_size": 32}),
        ("FP8_DYNAMIC", {"strategy": "tensor"}),
    ],
    ids=str,
)
def test_another_tools_checkpoint_keeps_its_scales(tmp_path, device, scheme, changes):
    published = compressed(tmp_path / "published", scheme, **changes)
    model = qat.load(tmp_path / "published").to(device)
    assert len(fixed_in(model)) == 14
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        start = qat.bake(copy.deepcopy(model)).cpu()
        assert_equal(start.state_dict(), published.state_dict())
        trained = logits(step(model, 0.5))
        baked = qat.bake(copy.deepcopy(model)).cpu()
    key = "model.layers.0.mlp.down_proj.weight"
    assert not torch.equal(baked.state_dict()[key], start.state_dict()[key])
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(qat.load(tmp_path / "saved").to(device)), trained)
    assert not export(model, tmp_path / "exported")
    logits(served := load(tmp_path / "exported"))
    assert_equal(
        {key: served.state_dict()[key] for key in baked.state_dict()}, {**baked.state_dict()}
    )
    before, after = (
        safetensors.load_file(tmp_path / name / "model.safetensors")
        for name in ("published", "exported")
    )
    scales = [t[f"{key}_scale"].float() / t.get(f"{key}_global_scale", 1) for t in (before, after)]
    if scheme == "MXFP4A16":  # An export has it as NVFP4, whose blocks are half as long.
        scales[0] = torch.exp2(scales[0] - 127).repeat_interleave(2, -1)
    assert scales[0].eq(scales[1]).all()


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "NVFP4A16"])
def test_fixed_scales_train_as_the_rounded_weights_do(tmp_path, device, scheme, fresh_compiler):
    published = compressed(tmp_path, scheme).to(device)
    model = qat.load(tmp_path).to(device)
    assert_equal(expected := gradients(model), gradients(published))
    compiled = torch.compile(model.model.layers[0].mlp, fullgraph=True, backend="aot_eager")
    x = torch.randn(3, 128, device=device).bfloat16()
    assert_equal(compiled(x), published.model.layers[0].mlp(x))
    model.gradient_checkpointing_enable()
    assert_equal(gradients(model), expected)


def test_experts_under_the_names_that_llm_compressor_gives_them(tmp_path):
    export(model := qat.prepare(build("renamed mixture"), "w2a16"), tmp_path / "first")
    (tmp_path / "first" / records.FILE).unlink()
    tensors = safetensors.load_file(file := tmp_path / "first/model.safetensors")
    for old, new in {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}.items():
        tensors = {key.replace(old, new): tensor.clone() for key, tensor in tensors.items()}
    safetensors.save_file(tensors, file)
    assert torch.equal(logits(loaded := qat.load(tmp_path / "first")), logits(model))
    assert torch_ops.report(loaded).quantized == torch_ops.report(model).quantized
    assert not export(step(loaded), tmp_path / "second")
    assert torch.equal(logits(load(tmp_path / "second")), logits(loaded))


def test_static_scales_for_activations_become_dynamic(tmp_path):
    published = compressed(tmp_path / "published", "FP8")
    with pytest.warns(UserWarning, match="and 13 more have a static scale for their inputs"):
        model = qat.load(tmp_path / "published")
    assert_equal(qat.bake(copy.deepcopy(model)).state_dict(), published.state_dict())
    found = {each.recipe.activations for _, each in qat.layers.prepared_in(model)}
    assert found == {recipes.NAMED["fp8"].activations}
    export(step(model, 0.5), tmp_path / "exported")
    assert torch.equal(logits(qat.load(tmp_path / "exported")), logits(model))


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4"])
def test_a_calibrated_sentence_transformer_loads_as_a_stock_one(tmp_path, recipe):
    model = sentence_transformer(tmp_path / "bert")
    expected = model.encode(["a few words"], convert_to_tensor=True)
    qat.calibrate(qat.prepare(model, recipe), [(model.preprocess(["a few words"]),)])
    assert model[2].linear.input_importance is not None
    model = pickle.loads(pickle.dumps(model))
    model.save(str(tmp_path / "saved"), create_model_card=False)
    stock = type(model)(str(tmp_path / "saved"), device="cpu")
    assert torch.equal(stock.encode(["a few words"], convert_to_tensor=True), expected)
    dense = qat.load(tmp_path / "saved" / "2_Dense", stock[2])
    assert_equal(dense.state_dict(), model[2].state_dict())


def test_lora_on_a_model_that_is_published_in_4_bits(tmp_path):
    compressed(tmp_path / "published", "W4A16")
    model = step(with_lora(qat.load(tmp_path / "published")))
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(qat.load(tmp_path / "adapter")), logits(model))
    export(model, tmp_path / "exported")
    assert torch.equal(logits(load(tmp_path / "exported")), logits(model))


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def truncate(file):
    file.write_bytes(file.read_bytes()[:-40])


def without(folder, ending):
    tensors = safetensors.load_file(folder / "model.safetensors")
    kept = {key: t.clone() for key, t in tensors.items() if not key.endswith(ending)}
    safetensors.save_file(kept, folder / "model.safetensors")


def configure(**changes):
    return lambda f: edit(f / "config.json", lambda c: c["quantization_config"].update(changes))


def group_with(**changes):
    def change(config):
        config["quantization_config"]["config_groups"]["group_0"].update(changes)

    return lambda folder: edit(folder / "config.json", change)


STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
FAULTS = {
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "has no model.safetensors": lambda f: (f / "model.safetensors").unlink(),
    "model.safetensors cannot be read": lambda f: truncate(f / "model.safetensors"),
    "config.json cannot be read": lambda f: truncate(f / "config.json"),
    "torch_ops_qat.json cannot be read": lambda f: truncate(f / records.FILE),
    "upgrade torch_ops": lambda f: edit(f / records.FILE, lambda r: r.update(version=2)),
    "lacks model.norm.weight": lambda f: without(f, "model.norm.weight"),
    "lacks .*weight_shape": lambda f: without(f, "0.mlp.up_proj.weight_shape"),
    "quantized by gptq": configure(quant_method="gptq"),
    "has a kv_cache_scheme": configure(kv_cache_scheme=STATIC),
    "activations with .*symmetric=False": group_with(
        input_activations=STATIC | {"symmetric": False}
    ),
    "scales of the shape": group_with(
        weights={"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
    ),
    "records no recipe": lambda f: [(f / records.FILE).unlink(), build().save_pretrained(f)],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_folder_changes_nothing(tmp_path, message):
    export(qat.prepare(build(), "w4a16"), tmp_path)
    FAULTS[message](tmp_path)
    model = build()
    before = copy.deepcopy(model.state_dict())
    for given in (None, model):
        with pytest.raises(ValueError, match=f"qat.load: .*{message}"):
            qat.load(tmp_path, given)
    assert_equal(model.state_dict(), before)
    assert not qat.layers.is_prepared(model)


def test_bad_arguments(tmp_path):
    export(qat.prepare(nn.Sequential(nn.Linear(64, 8)), "w4a16"), tmp_path / "plain")
    build().save_pretrained(tmp_path / "base")
    with_lora(qat.prepare(load(tmp_path / "base"), "w4a16")).save_pretrained(tmp_path / "adapter")
    export(qat.prepare(build("tied"), {"lm_head": "w4a16"}), tmp_path / "untied")
    for arguments, error, message in [
        ([3], TypeError, "folder must be a path"),
        ([tmp_path / "none"], ValueError, "is no folder"),
        ([tmp_path / "plain"], ValueError, "pass the `model`"),
        ([tmp_path / "plain", "model"], TypeError, "model must be a torch.nn.Module"),
        ([tmp_path / "plain", nn.Sequential(nn.Linear(64, 9))], ValueError, "another model"),
        (
            [tmp_path / "plain", qat.prepare(nn.Linear(64, 8), "fp8")],
            ValueError,
            "prepared already",
        ),
        ([tmp_path / "untied", build("tied")], ValueError, "which model ties"),
        ([tmp_path / "adapter", build(num_hidden_layers=1)], ValueError, "which the model lacks"),
        ([tmp_path / "adapter", build(intermediate_size=64)], ValueError, "of another model"),
    ]:
        with pytest.raises(error, match=message):
            qat.load(*arguments)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="needs the base model"):
        qat.load(tmp_path / "adapter")


def test_a_run_of_nvfp4_exports_after_it_is_loaded(tmp_path):
    loss_of((model := qat.prepare(build(dtype=torch.bfloat16), "nvfp4")).train())
    model.save_pretrained(tmp_path / "saved")
    export(model, tmp_path / "first")
    export(qat.load(tmp_path / "saved"), tmp_path / "second")
    first, second = (tmp_path / name / "model.safetensors" for name in ("first", "second"))
    assert_equal(safetensors.load_file(first), safetensors.load_file(second))
