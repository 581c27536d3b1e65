"""`export` and `bake` give the trained outputs, whatever has been done to the model."""

import copy
import json
import shutil
import sys

import pytest
import torch
from architectures import batch_for, round_trip, tiny, usable
from helpers import downloaded
from qat_helpers import (
    assert_equal,
    build,
    contents,
    export,
    load,
    logits,
    loss_of,
    sd3,
    sentence_transformer,
    tokenizer,
    tokens,
    transformers,
    with_lora,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import torch_ops
from torch_ops import qat

pytest.importorskip("compressed_tensors")
safetensors = pytest.importorskip("safetensors.torch")

# Each stands for a way of loading. `make sweep` takes all that transformers has.
ARCHITECTURES = """
    llama granite gemma2 phi3 gpt_bigcode mamba2 qwen3_next
    mixtral qwen3_moe glm4_moe deepseek_v3 granitemoe gpt_oss llama4_text
    llava gemma3 qwen2_5_vl qwen3_5 qwen3_vl_moe qwen4
    whisper wavlm t5 bart bert modernbert nomic_bert siglip dinov2 vit
""".split()  # noqa: SIM905


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_transformers_reads_each_architecture(tmp_path, model_type):
    model, batch = usable(model_type, tmp_path, torch.bfloat16, 64)
    for recipe, expected in (("nvfp4a16", "equal outputs"), ("w8a8", "equal weights")):
        fresh = load(tmp_path / "first", type(model))
        assert round_trip(fresh, batch, recipe, tmp_path / recipe)[0] == expected


@pytest.mark.parametrize("recipe", ["w4a16", "mxfp4a16"])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("nomic_bert", {}),
        ("dinov2", {"hidden_size": 96, "use_swiglu_ffn": True}),
        ("granitemoe", {}),
        ("llama4_text", {}),
    ],
)
def test_weights_that_the_files_arrange_differently(tmp_path, model_type, options, recipe):
    model = tiny(model_type, **options)
    batch = batch_for(model, torch.bfloat16)
    assert round_trip(model, batch, recipe, tmp_path)[0] == "equal outputs"


@pytest.mark.parametrize("model_type", ["t5", "gpt_oss"])
def test_weights_that_transformers_keeps_in_float32(tmp_path, model_type):
    model, batch = usable(model_type, tmp_path, torch.float16, 64)
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}
    assert round_trip(model, batch, "w4a16", tmp_path / "out")[0] == "equal outputs"


@pytest.mark.parametrize("rounds_head", [False, True])
def test_a_warning_if_vllm_would_tie_what_is_apart(tmp_path, rounds_head):
    model = qat.prepare(tiny("gemma2"), {"lm_head": "w4a16" if rounds_head else None, "*": "w4a16"})
    assert ["always ties" in note for note in export(model, tmp_path)] == [True] * rounds_head


def test_a_server_gets_the_layer_that_transformers_splits(tmp_path):
    model = tiny("nomic_bert")
    export(qat.prepare(model, "w4a16"), tmp_path / "out")
    qat.bake(model).save_pretrained(tmp_path / "baked")
    (file,) = (tmp_path / "baked").glob("*.safetensors")
    name, expected = next((k, t) for k, t in safetensors.load_file(file).items() if "Wqkv.w" in k)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    stored = safetensors.load_file(tmp_path / "out" / index[f"{name}_packed"])
    words = stored[f"{name}_packed"][..., None] >> torch.arange(0, 32, 4) & 15
    values = (words - 8).view(192, -1, 32) * stored[f"{name}_scale"][..., None]
    assert torch.equal(values.flatten(1), expected)


@pytest.mark.parametrize("recipe", ["w4a16", "w8a8", "fp8"])
def test_parts_that_are_called_before_the_whole_model(tmp_path, recipe):
    model = qat.prepare(tiny("whisper"), recipe)
    export(model, tmp_path)
    features = batch_for(model, torch.bfloat16)["input_features"]
    served = load(tmp_path, type(model)).get_encoder()(features)[0]
    with pytest.warns(UserWarning) if recipe != "w4a16" else torch.no_grad():
        assert torch.equal(served, qat.bake(model).get_encoder()(features)[0])


@pytest.mark.parametrize("recipe", ["w4a16", "fp8"])
def test_the_language_model_of_a_vision_language_model(tmp_path, recipe):
    model = qat.prepare(tiny("qwen3_5"), recipe, ignore=["visual", "down_proj"])
    export(model, tmp_path)
    served = load(tmp_path, transformers.AutoModelForCausalLM)
    with pytest.warns(UserWarning) if recipe != "w4a16" else torch.no_grad():
        assert_equal(served.model.state_dict(), qat.bake(model).model.language_model.state_dict())


def test_the_base_model_of_a_checkpoint_with_packed_layers(tmp_path):
    model = qat.prepare(build(), "fp8", ignore=["down_proj"])
    assert not export(model, tmp_path)
    base, whole = load(tmp_path, transformers.AutoModel), load(tmp_path)
    assert torch.equal(whole.lm_head(base(tokens())[0]), logits(whole))


@pytest.mark.parametrize(
    ("kind", "options", "stays_tied"),
    [
        ("tied", {"modules_to_save": ["lm_head"]}, False),
        ("tied", {"target_modules": ["embed_tokens", "q_proj"]}, False),
        ("tied", {"target_modules": ["lm_head"]}, False),
        ("tied", {"trainable_token_indices": [4, 5]}, True),
        ("dense", {"trainable_token_indices": [4, 5]}, False),
        ("dense", {"target_modules": ["o_proj"], "use_dora": True}, False),
    ],
    ids=["saved head", "embedding", "head", "tied tokens", "tokens", "dora on an ignored layer"],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_what_peft_trains_beside_the_rounded_layers(tmp_path, kind, options, stays_tied):
    model = with_lora(qat.prepare(build(kind), "w4a16", ignore=["o_proj"]), **options)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), tokens()
    batch[:, :2] = torch.tensor([4, 5])
    for _ in range(2):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    trained, state = model(batch).logits, copy.deepcopy(model.state_dict())
    export(model, tmp_path)
    assert_equal(model.state_dict(), state)
    assert model.config.tie_word_embeddings is (kind == "tied")
    served = load(tmp_path)
    assert served.config.tie_word_embeddings is stays_tied
    for result in (served, qat.bake(model)):
        result.tie_weights()
        torch.testing.assert_close(result(batch).logits, trained, rtol=1e-4, atol=1e-4)
        assert not [m for m in result.modules() if type(m).__module__.startswith("peft")]


@pytest.mark.parametrize("order", ["prompt first", "prepare first"])
def test_a_learned_prompt_is_refused_before_training(order):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    steps = [lambda m: peft.get_peft_model(m, config), lambda m: qat.prepare(m, "w4a16")]
    first, second = steps if order == "prompt first" else steps[::-1]
    model = first(build())
    with pytest.raises(ValueError, match=r"a learned prompt cannot be merged.*use LoRA"):
        second(model)


def test_an_adapter_that_replaces_its_layer(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LNTuningConfig(target_modules=["input_layernorm"])
    model = peft.get_peft_model(qat.prepare(build(), "w4a16"), config)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        nn.init.normal_(parameter)
    export(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), trained := logits(model))
    assert torch.equal(logits(qat.bake(model)), trained)


def test_an_adapter_that_is_merged_and_then_disabled(tmp_path):
    model = with_lora(qat.prepare(build(), "w4a16", ignore=["o_proj"]))
    model.merge_adapter()
    model.disable_adapter_layers()
    export(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))  # whose call unmerges them


@pytest.mark.parametrize("order", ["adapter first", "prepare first"])
@pytest.mark.parametrize("cause", ["set lora_bias=False", "PEFT cannot merge"])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_that_peft_cannot_merge_is_refused_before_training(order, cause):
    peft, targets = pytest.importorskip("peft"), {"target_modules": ["o_proj"]}
    config = (
        peft.LoraConfig(lora_bias=True, **targets)
        if "bias" in cause
        else peft.PolyConfig(**targets)
    )
    steps = [
        lambda m: peft.get_peft_model(m, config),
        lambda m: qat.prepare(m, "w4a16", ignore="o_proj"),
    ]
    first, second = steps if order == "adapter first" else steps[::-1]
    model = first(build())
    with pytest.raises(ValueError, match=f"o_proj: .*{cause}"):
        second(model)


@pytest.mark.parametrize("holder", ["peft", "compiled", "trainer"])
def test_whoever_holds_a_baked_peft_model_saves_its_weights(tmp_path, holder):
    model = with_lora(qat.prepare(build(), "w4a16"))
    trained = logits(model)
    if holder == "trainer":
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, use_cpu=True)
        )
        qat.bake(trainer)
        trainer.save_model()
    else:
        qat.bake(model := torch.compile(model) if holder == "compiled" else model)
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), trained)


def test_a_baked_adapter_of_a_sentence_transformer(tmp_path):
    peft, model = pytest.importorskip("peft"), sentence_transformer(tmp_path / "bert")
    model.add_adapter(peft.LoraConfig(target_modules=["query"], init_lora_weights=False))
    trained = qat.prepare(model, "w4a16").encode(["a few words"])
    qat.bake(model).save(str(tmp_path / "out"))
    assert (
        type(model)(str(tmp_path / "out"), device="cpu").encode(["a few words"]) == trained
    ).all()


def test_settings_that_generate_ignores(tmp_path):
    model = qat.prepare(build(), "w4a16")
    model.generation_config.temperature = 0.5
    export(model, tmp_path)
    assert load(tmp_path).generation_config.temperature == 0.5


def test_a_model_that_its_config_no_longer_describes(tmp_path):
    model = qat.prepare(build(), "w4a16")
    del model.model.layers[1]
    assert ["differs from what its config" in note for note in export(model, tmp_path)] == [True]


def with_a_draft_head(folder):
    tiny("glm4_moe", num_nextn_predict_layers=1).save_pretrained(folder)
    tensors = safetensors.load_file(folder / "model.safetensors")
    extra = {"model.layers.2.eh_proj.weight": torch.randn(64, 128).bfloat16()}
    safetensors.save_file(tensors | extra, folder / "model.safetensors", {"format": "pt"})
    return extra


def stored_in(folder):
    return {
        k: t for f in folder.glob("model*.safetensors") for k, t in safetensors.load_file(f).items()
    }


def test_tensors_that_transformers_did_not_load_are_carried_over(tmp_path):
    extra = with_a_draft_head(tmp_path / "source")
    model = qat.prepare(load(tmp_path / "source"), "w4a16")
    assert not export(model, tmp_path / "out")
    shutil.rmtree(tmp_path / "source")
    assert ["is not at hand" in note for note in export(model, tmp_path / "without")] == [True]
    stored, without = stored_in(tmp_path / "out"), stored_in(tmp_path / "without")
    assert_equal({key: stored[key] for key in stored.keys() - without.keys()}, extra)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert "model.layers.2.eh_proj" in config["quantization_config"]["ignore"]
    assert torch.equal(logits(load(tmp_path / "out")), logits(model))


def test_an_export_trains_on_and_replaces_itself(tmp_path):
    extra = with_a_draft_head(tmp_path / "source")
    export(qat.prepare(load(tmp_path / "source"), "nvfp4a16"), tmp_path / "out")
    model = qat.prepare(load(tmp_path / "out"), "w4a16")
    assert not export(model, tmp_path / "out")
    assert torch.equal(logits(load(tmp_path / "out")), logits(model))
    stored = stored_in(tmp_path / "out")
    assert extra.keys() <= stored.keys() and not [key for key in stored if "global" in key]


def test_a_quantized_draft_head_is_not_passed_off_as_values(tmp_path):
    with_a_draft_head(tmp_path / "source")
    model, file = load(tmp_path / "source"), tmp_path / "source/model.safetensors"
    scale = {"model.layers.2.eh_proj.weight_scale_inv": torch.ones(1, 1)}
    safetensors.save_file(safetensors.load_file(file) | scale, tmp_path / "new")
    (tmp_path / "new").replace(file)
    notes = export(qat.prepare(model, "w4a16"), tmp_path / "out")
    assert ["model.layers.2.eh_proj and 0 more" in note for note in notes] == [True]
    assert not [key for key in stored_in(tmp_path / "out") if "layers.2" in key]


def test_layers_that_were_cut_off_are_not_carried_over(tmp_path):
    build().save_pretrained(tmp_path / "source")
    export(qat.prepare(load(tmp_path / "source", num_hidden_layers=1), "w4a16"), tmp_path / "out")
    assert not [key for key in stored_in(tmp_path / "out") if "layers.1" in key]


def served_weight(folder, name="weight"):
    """Decodes a plain model's int4 weight."""
    stored = stored_in(folder)
    words = stored[f"{name}_packed"][..., None] >> torch.arange(0, 32, 4) & 15
    return ((words - 8).view(len(words), -1, 32) * stored[f"{name}_scale"][..., None]).flatten(1)


REPARAMETRIZATIONS = {
    "weight norm": parametrizations.weight_norm,
    "older weight norm": nn.utils.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "older spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "pruned bias": lambda layer: prune.l1_unstructured(layer, "bias", 0.3),
}


@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_is_computed_from_others(tmp_path, device, name):
    layer, x = qat.prepare(nn.Linear(32, 8, device=device), "w4a16"), torch.randn(5, 32)
    REPARAMETRIZATIONS[name](layer)
    layer(x.to(device)).square().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.01).step()
    export(layer, tmp_path)  # before any call has brought `weight` up to date
    trained = layer.eval()(x.to(device))
    assert type(qat.bake(layer)) is nn.Linear and layer.state_dict().keys() == {"weight", "bias"}
    assert torch.equal(layer(x.to(device)), trained)
    assert torch.equal(served_weight(tmp_path), layer.weight.cpu())
    assert stored_in(tmp_path).keys() == {"weight_packed", "weight_scale", "weight_shape", "bias"}
    assert torch.equal(stored_in(tmp_path)["bias"], layer.bias.cpu())


@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_same_for_a_layer_that_is_not_rounded(tmp_path, name):
    model = build("biased")
    REPARAMETRIZATIONS[name](model.model.layers[0].mlp.down_proj)
    trained = logits(qat.prepare(model, "w4a16", ignore=["down_proj"]))
    assert not export(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), trained) and torch.equal(logits(model), trained)


def test_a_tie_that_comes_after_prepare(tmp_path):
    model = qat.prepare(nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 16)), "w4a16")
    model[1].weight = model[0].weight
    trained = model(torch.arange(16))
    export(model, tmp_path)
    assert torch.equal(qat.bake(model)(torch.arange(16)), trained)
    assert torch.equal(stored_in(tmp_path)["0.weight"], model[0].weight)
    assert torch.equal(served_weight(tmp_path, "1.weight"), model[1].weight)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_bake_refuses_a_weight_that_is_not_finite(device, value):
    layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)).to(device)
    qat.prepare(layers, "nvfp4a16")[1].weight.detach()[3, 3] = value
    before = copy.deepcopy(layers.state_dict())
    with pytest.raises(ValueError, match=r"bake: 1\.weight: it has a NaN or an infinity"):
        qat.bake(layers)
    torch.testing.assert_close(layers.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert len(torch_ops.report(layers).quantized) == 2


def test_a_layer_that_has_seen_only_zeros(tmp_path, device):
    layer = qat.prepare(nn.Linear(32, 8, device=device), "nvfp4")
    layer(torch.zeros(3, 32, device=device))
    assert not export(layer, tmp_path)
    assert stored_in(tmp_path)["input_global_scale"] == 1


def test_a_tower_that_no_batch_has_reached(tmp_path):
    model = qat.prepare(tiny("llava"), "nvfp4")
    loss_of(model.train())
    assert "no batch has reached them" in export(model, tmp_path)[0]
    with pytest.warns(UserWarning):
        assert_equal(load(tmp_path, type(model)).state_dict(), qat.bake(model).state_dict())


def test_diffusers_loads_the_trained_model(tmp_path):
    model, output = sd3()
    model.transformer_blocks[0].attn.to_k.weight.detach().mul_(3)
    model.transformer_blocks[0].attn.add_v_proj.weight.detach().mul_(3)
    notes = export(qat.prepare(model, "nvfp4a16"), tmp_path)
    assert ["diffusers cannot read packed weights" in note for note in notes] == [True]
    assert torch.equal(output(type(model).from_pretrained(tmp_path)), output(model))
    stored = stored_in(tmp_path)
    for pattern in ("to_{}", "add_{}_proj"):
        names = (
            f"transformer_blocks.0.attn.{pattern.format(n)}.weight_global_scale" for n in "qkv"
        )
        assert len({float(stored[name]) for name in names}) == 1


@pytest.mark.parametrize("order", ["offload first", "prepare first"])
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_weights_that_diffusers_keeps_on_disk(tmp_path, level, order):
    model, output = sd3()
    expected = output(qat.prepare(copy.deepcopy(model), "w4a16"))
    options = {"offload_type": level, "offload_to_disk_path": str(tmp_path / "disk")}
    options["num_blocks_per_group"] = 1 if level == "block_level" else None
    steps = [
        lambda: model.enable_group_offload(torch.device("cpu"), **options),
        lambda: qat.prepare(model, "w4a16"),
    ]
    for step in steps if order == "offload first" else steps[::-1]:
        step()
    assert torch.equal(output(model), expected) and torch_ops.report(model).quantized
    offloaded = contents(tmp_path / "disk")
    export(model, tmp_path / "out")
    assert torch.equal(output(type(model).from_pretrained(tmp_path / "out")), expected)
    assert torch.equal(output(qat.bake(model)), expected)
    assert offloaded.items() <= contents(tmp_path / "disk").items()  # which a later run reuses


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4", "fp8"])
def test_projections_that_diffusers_fuses_later(recipe):
    model, output = sd3()
    output(qat.prepare(model, recipe).train())
    expected = output(model.eval())
    model.fuse_qkv_projections()
    torch.testing.assert_close(output(model), expected)
    assert "transformer_blocks.0.attn.to_qkv.weight" in torch_ops.report(model).quantized


def test_projections_that_could_not_be_rounded_once_fused():
    model = qat.prepare(sd3()[0], "w4a16", ignore=["to_k"])
    with pytest.raises(ValueError, match="fuse the projections before prepare, or after bake"):
        model.fuse_qkv_projections()


def test_a_sentence_transformer(tmp_path):
    model = qat.prepare(sentence_transformer(tmp_path / "bert"), "w4a16")
    assert ["2.linear.weight" in note for note in export(model, tmp_path / "out")] == [True]
    served = type(model)(str(tmp_path / "out"), device="cpu")
    assert (served.encode(["a few words"]) == model.encode(["a few words"])).all()
    assert "encoder.layer.0.output.dense.weight_packed" in stored_in(tmp_path / "out")
    export(model, tmp_path / "out")


def test_a_trainer_stands_for_its_model(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in tokens()]
    options = transformers.TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True)
    trainer = transformers.Trainer(
        build(), options, train_dataset=rows, processing_class=tokenizer()
    )
    assert qat.prepare(trainer, "w4a16") is trainer
    trainer.train()
    trained = logits(trainer.model)
    qat.export(trainer, tmp_path / "out")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert saved("few words").input_ids == tokenizer()("few words").input_ids
    assert torch.equal(logits(load(tmp_path / "out")), trained)
    assert qat.bake(trainer) is trainer.model and torch.equal(logits(trainer.model), trained)


@pytest.mark.download
def test_a_pretrained_model_from_a_trainer_to_its_logits(tmp_path, device):
    """It is the README's example."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = downloaded(transformers.AutoModelForCausalLM.from_pretrained, name)
    words = transformers.AutoTokenizer.from_pretrained(name)
    qat.prepare(torch_ops.accelerate(model), "nvfp4a16")
    row = words("A model that trains against its rounding loses less by it.").input_ids
    options = {"max_steps": 3, "save_strategy": "no", "use_cpu": device == "cpu", "report_to": []}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path / "run", learning_rate=3e-4, **options),
        train_dataset=[{"input_ids": row, "labels": row}],
        processing_class=words,
    )
    first_loss = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    trainer.train()
    assert not export(trainer, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").stat().st_size < 120e6  # of 269e6
    served, batch = torch_ops.accelerate(load(tmp_path / "out")), torch.tensor([row]).to(device)
    trained = model.eval()(batch, labels=batch)
    assert trained.loss < first_loss
    assert torch.equal(served.to(device)(batch).logits, trained.logits)


def test_state_that_is_no_tensor(tmp_path):
    class Tagged(nn.Sequential):
        def get_extra_state(self):
            return {"tag": 1}

    notes = export(qat.prepare(Tagged(nn.Linear(32, 8)), "w4a16"), tmp_path)
    assert ["_extra_state is left out" in note for note in notes] == [True]


def test_the_work_is_linear_in_the_number_of_layers(tmp_path):
    def calls_for(layers):
        model, count = qat.prepare(tiny("granite", num_hidden_layers=layers), "fp8"), [0]

        def tally(*_):
            count[0] += 1

        sys.setprofile(tally)
        try:
            qat.export(model, tmp_path / str(layers))
        finally:
            sys.setprofile(None)
        return count[0]

    _, few, more, most = map(calls_for, (1, 4, 8, 24))
    assert most - more < 1.1 * 4 * (more - few)
