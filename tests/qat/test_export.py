"""What `export` writes and `bake` leaves is what was trained, by the libraries that read it."""

import copy
import json
import pickle
import re

import pytest
import torch
from qat_helpers import (
    WEIGHT_ONLY,
    WITH_ACTIVATIONS,
    build,
    export,
    load,
    logits,
    loss_of,
    rounded_copy,
    tokens,
    transformers,
    with_lora,
)

import torch_ops
from torch_ops import qat, schemes
from torch_ops.qat.recipes import NAMED

ct = pytest.importorskip("compressed_tensors")
safetensors = pytest.importorskip("safetensors.torch")


def served_tensors(folder):
    """What a server reads. Transformers may have files of its own."""
    files = sorted(folder.glob("model*.safetensors"))
    return {key: t for file in files for key, t in safetensors.load_file(file).items()}


def decompressed(folder):
    """Each quantized weight in the files, by compressed-tensors itself."""
    from compressed_tensors.compressors import BaseCompressor

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config.pop("dequantize", None)  # which only transformers reads
    groups = ct.quantization.QuantizationConfig.model_validate(config).config_groups
    first, *others = groups.values()
    stored = served_tensors(folder)
    for prefix in (
        key.removesuffix("weight_scale") for key in stored if key.endswith("weight_scale")
    ):
        layer = {key.removeprefix(prefix): t for key, t in stored.items() if key.startswith(prefix)}
        first_expert = re.sub(r"experts\.\d+", "experts.0", prefix[:-1])
        scheme = next((group for group in others if first_expert in group.targets), first)
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        yield prefix + "weight", compressor.decompress(layer, scheme)["weight"]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("recipe", WEIGHT_ONLY)
@pytest.mark.parametrize("kind", ["dense", "tied", "biased", "mixture", "renamed mixture"])
def test_transformers_gives_the_trained_logits(tmp_path, device, kind, recipe, lora):
    model = qat.prepare(build(kind, torch.bfloat16, device), recipe)
    model = with_lora(model) if lora else model
    state, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    assert not export(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.config.to_dict() == config
    assert torch.equal(logits(load(tmp_path).to(device)), logits(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("recipe", WEIGHT_ONLY)
@pytest.mark.parametrize("kind", ["tied", "mixture"])
def test_other_dtypes(tmp_path, kind, recipe, dtype):
    model = qat.prepare(build(kind, dtype), recipe)
    notes = export(model, tmp_path)
    is_doubled = kind == "mixture" and "fp4" in recipe
    assert ["both packed and unpacked" in note for note in notes] == [True] * is_doubled
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == str(dtype)[6:]
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("recipe", WITH_ACTIVATIONS)
@pytest.mark.parametrize("kind", ["mixture", "renamed mixture"])
def test_transformers_gives_the_trained_experts(tmp_path, kind, recipe, dtype):
    model = build(kind, dtype, num_key_value_heads=4)
    weights_alone = qat.Recipe(NAMED[recipe].weights)
    expected = qat.bake(qat.prepare(copy.deepcopy(model), weights_alone)).state_dict()
    loss_of(qat.prepare(model, recipe).train())
    assert not any("stored unpacked" in note for note in export(model, tmp_path))
    logits(served := load(tmp_path))  # which unpacks the linear layers
    assert all(torch.equal(served.state_dict()[key], t) for key, t in expected.items())


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (kind, recipe)
        for kind in ("biased", "mixture", "renamed mixture")
        for recipe in WEIGHT_ONLY + WITH_ACTIVATIONS
        if kind == "biased" or recipe != "fp8-block"  # whose experts take another format
    ],
)
def test_compressed_tensors_gives_the_trained_weights(tmp_path, device, kind, recipe):
    model = build(kind, torch.bfloat16, device, num_key_value_heads=4)  # so that k fills a tile
    rounded_copy(model, recipe).save_pretrained(tmp_path / "expected")
    expected = safetensors.load_file(tmp_path / "expected/model.safetensors")
    loss_of(qat.prepare(model, recipe).train())
    export(model, tmp_path / "out")
    found = dict(decompressed(tmp_path / "out"))
    assert found.keys() == {
        key for key in expected if ("proj" in key or "experts" in key) and "bias" not in key
    }
    assert all(torch.equal(weight, expected[key]) for key, weight in found.items())


@pytest.mark.parametrize("recipe", WITH_ACTIVATIONS)
def test_with_activations_the_logits_agree_within_rounding(tmp_path, recipe):
    """The loader's int8 has another scale, and it unpacks blocks to bfloat16 and rounds in that."""
    model = build(
        "biased",
        torch.bfloat16 if recipe[:2] in ("nv", "mx") else torch.float32,
        num_hidden_layers=1,
        num_key_value_heads=4 if recipe == "fp8-block" else 2,  # so that k fills a tile
    )
    unrounded = logits(qat.prepare(copy.deepcopy(model), qat.Recipe(NAMED[recipe].weights))).float()
    # These two recipes round their inputs' scales up, as vLLM does and the loader does not.
    loaders = {"fp8-block": schemes.Float8(group_size=128), "mxfp4": schemes.MX()}
    inputs = loaders.get(recipe, NAMED[recipe].activations)
    loss_of(qat.prepare(model, qat.Recipe(NAMED[recipe].weights, inputs)).train())
    qat.export(model, tmp_path)
    served, trained = logits(load(tmp_path)).float(), logits(model).float()
    share = {"w4a8": 1.5, "w8a8": 1.5, "nvfp4": 0.9, "mxfp4": 0.1}.get(recipe, 0.01)
    assert (served - trained).norm() < share * (unrounded - trained).norm()


def test_fused_layers_share_their_tensor_scales(tmp_path):
    model = qat.prepare(build("mixture", torch.bfloat16), "nvfp4")
    model.model.layers[1].self_attn.k_proj.weight.detach().mul_(5)
    model.model.layers[1].mlp.experts.down_proj.detach()[0].mul_(5)
    loss_of(model.train())
    qat.export(model, tmp_path)
    stored = served_tensors(tmp_path)

    def distinct(kind, *names):
        return len(
            {stored[f"model.layers.1.{name}_proj.{kind}_global_scale"].item() for name in names}
        )

    attention = [f"self_attn.{name}" for name in "qkv"]
    assert distinct("weight", *attention) == distinct("input", *attention) == 1
    assert distinct("weight", "mlp.experts.2.gate", "mlp.experts.2.up") == 1
    assert distinct("weight", *(f"mlp.experts.{e}.down" for e in range(4))) > 1
    amax = model.model.layers[1].self_attn.q_proj.input_amax
    assert stored["model.layers.1.self_attn.q_proj.input_global_scale"].tolist() == [
        1 / amax * 2688
    ]
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert ignored == ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]


@pytest.mark.parametrize(
    "recipe",
    [
        qat.Recipe(schemes.SymmetricInt(8)),
        qat.Recipe(schemes.SymmetricInt(4, group_size=64)),
        qat.Recipe(schemes.Float8(block=(48, 96))),
        qat.Recipe(schemes.MX(scale_rounding="rceil")),
    ],
    ids=["int8", "int4", "ragged tiles", "rceil"],
)
def test_recipes_of_ones_own(tmp_path, recipe):
    model = qat.prepare(build(dtype=torch.bfloat16), recipe)
    qat.export(model, tmp_path)
    baked = qat.bake(model).state_dict()
    assert all(torch.equal(weight, baked[key]) for key, weight in decompressed(tmp_path))


@pytest.mark.parametrize(
    ("kind", "ignore"),
    [
        ("dense", ["layers.0.mlp", "o_proj"]),
        ("mixture", ["experts"]),
        ("transposed mixture", ["experts"]),
    ],
)
def test_ignored_layers(tmp_path, kind, ignore):
    model = qat.prepare(build(kind, torch.bfloat16), "w4a16", ignore=ignore)
    qat.export(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_gpt_oss_in_its_own_format(tmp_path, lora):
    model = build("transposed mixture", torch.bfloat16, intermediate_size=96)
    experts = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    model = with_lora(model, **experts) if lora else model
    qat.export(qat.prepare(model, "mxfp4a16", ignore=["self_attn"]), tmp_path)
    stored = safetensors.load_file(tmp_path / "model.safetensors")
    assert stored["model.layers.1.mlp.experts.gate_up_proj_blocks"].shape == (3, 192, 4, 16)
    assert stored["model.layers.1.mlp.experts.down_proj_scales"].shape == (3, 128, 3)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def unevenly_scaled(model):
    """No tensor scale holds the largest blocks of q and the smallest of v."""
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.detach().mul_(1000)
    attention.v_proj.weight.detach()[:8].mul_(1e-3)
    return model


def with_a_faint_row(model):
    model.model.layers[0].self_attn.q_proj.weight.detach()[0].mul_(2.0**-20)
    return model


@pytest.mark.parametrize(
    ("make", "recipe", "ignore", "count", "cause"),
    [
        (build, "w4a16", ["k_proj"], 4, "servers fuse them with a layer that is not packed"),
        (lambda: unevenly_scaled(build()), "nvfp4a16", [], 3, "servers need one tensor scale"),
        (lambda: build("transposed mixture"), "mxfp4a16", [], 4, "do not hold them as linear"),
        (
            lambda: build("mixture", moe_intermediate_size=64, num_key_value_heads=4),
            qat.Recipe(schemes.Float8(block=(128, 128))),
            [],
            4,
            "tiles of 128 rows lie across|takes fp8 experts only if",
        ),
        (build, qat.Recipe(NAMED["fp8-block"].weights), [], 6, "parts do not fill whole tiles"),
        (lambda: with_a_faint_row(build()), "mxfp4a16", [], 3, "too far apart|fuse them with"),
        (
            lambda: build(intermediate_size=36),
            qat.Recipe(schemes.SymmetricInt(4)),
            [],
            2,
            "do not fill words",
        ),
        (
            lambda: build(intermediate_size=35),
            qat.Recipe(schemes.SymmetricInt(4)),
            [],
            2,
            "do not fill whole bytes",
        ),
    ],
    ids=["half fused", "uneven", "transposed", "tiles", "fused tiles", "faint", "words", "bytes"],
)
def test_what_cannot_be_packed_is_stored_as_values(tmp_path, make, recipe, ignore, count, cause):
    model = qat.prepare(make(), recipe, ignore=ignore)
    notes = export(model, tmp_path)
    assert notes and all(re.search(cause, note) for note in notes)
    assert len(notes) + sum(map(int, re.findall(r"and (\d+) more", " ".join(notes)))) == count
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("factor", [0, 1 / 16, 16, 300])
def test_siblings_of_other_sizes_keep_their_values(tmp_path, factor):
    """Up to a factor of 16 even the smallest blocks survive the shift to a shared tensor scale."""
    model = build(dtype=torch.bfloat16)
    attention = model.model.layers[0].self_attn
    first = attention.q_proj.weight.detach()
    if factor <= 16:
        first.mul_(torch.logspace(0, -6, 128, dtype=first.dtype)[:, None])
    for layer, scale in ((attention.k_proj, factor), (attention.v_proj, 1)):
        layer.weight.detach().copy_(first[::2] * scale)
    assert not export(qat.prepare(model, "nvfp4a16"), tmp_path)
    scales = [t for k, t in served_tensors(tmp_path).items() if re.search(r"0.*[qkv]_.*global", k)]
    assert len(scales) == 3 and len(set(map(float, scales))) == 1
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("kind", ["dense", "mixture"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16], ids=str)
def test_the_exact_amax_is_shared_and_served(tmp_path, kind, dtype):
    model = build(kind, dtype)
    attention = model.model.layers[0].self_attn
    amax = max(getattr(attention, f"{name}_proj").weight.abs().max().float() for name in "qkv")
    export(qat.prepare(model, qat.Recipe(schemes.NVFP4(), exact_amax=True)), tmp_path)
    stored = served_tensors(tmp_path)
    assert stored["model.layers.0.self_attn.v_proj.weight_global_scale"] == 1 / amax * 2688
    assert torch.equal(logits(load(tmp_path)), trained := logits(model))
    assert torch.equal(logits(qat.bake(model)), trained)


@pytest.mark.parametrize("fault", ["codes", "tensor", "file"])
def test_an_export_that_is_wrong_is_not_put_in_place(tmp_path, monkeypatch, fault):
    from torch_ops.qat.exporting import conversion
    from torch_ops.qat.formats.compressed_tensors import CompressedTensors

    write, convert, save = CompressedTensors.write, conversion.as_in_files, safetensors.save_file

    def with_rows_swapped(self, name, matrix):
        return {
            key: t.flip(0) if "packed" in key else t for key, t in write(self, name, matrix).items()
        }

    def without_a_norm(model, tensors):
        return {key: t for key, t in convert(model, tensors).items() if key != "model.norm.weight"}

    def with_another_head(tensors, *rest):
        save(tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1}, *rest)

    target, name, replacement, message = {
        "codes": (CompressedTensors, "write", with_rows_swapped, "does not decode to the trained"),
        "tensor": (conversion, "as_in_files", without_a_norm, "model.norm.weight has no place"),
        "file": (safetensors, "save_file", with_another_head, "lm_head.weight was not written"),
    }[fault]
    monkeypatch.setattr(target, name, replacement)
    with pytest.raises(RuntimeError, match=message):
        qat.export(qat.prepare(build(), "w4a16"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_all_that_peft_trains_is_exported(tmp_path):
    targets = {
        "target_modules": ["q_proj", "o_proj", "embed_tokens"],
        "modules_to_save": ["lm_head", "down_proj"],
    }
    model = with_lora(qat.prepare(build(), "w4a16", ignore=["o_proj"]), **targets)
    qat.export(torch.compile(model), tmp_path)
    torch.testing.assert_close(
        logits(load(tmp_path)), trained := logits(model), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(logits(qat.bake(model)), trained, rtol=1e-4, atol=1e-4)


def test_an_adapter_that_transformers_added(tmp_path):
    peft = pytest.importorskip("peft")
    model = qat.prepare(build(dtype=torch.bfloat16), "nvfp4a16")
    model.add_adapter(peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    qat.export(model, tmp_path / "exported")
    assert torch.equal(logits(load(tmp_path / "exported")), trained := logits(model))
    qat.bake(model).save_pretrained(tmp_path / "baked")
    assert torch.equal(logits(load(tmp_path / "baked")), trained)


def test_a_plain_model(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 3)
    ).bfloat16()
    qat.export(qat.prepare(model, "nvfp4a16"), str(tmp_path / "a/b"))
    found, baked = dict(decompressed(tmp_path / "a/b")), qat.bake(model).state_dict()
    assert list(found) == ["0.weight", "2.weight"] and all(
        torch.equal(found[k], baked[k]) for k in found
    )


def diverged():
    model = qat.prepare(build(), "w4a16")
    model.model.layers[1].mlp.up_proj.weight.detach()[3, 3] = torch.nan
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: qat.prepare(build(), "q4_0"), r"cannot hold Q4_0\(\): use qat.export_gguf"),
        (
            lambda: qat.prepare(build(), qat.Recipe(schemes.NVFP4(convention="torchao"))),
            "cannot hold NVFP4",
        ),
        (
            lambda: qat.prepare(build(), qat.Recipe(schemes.MX(), schemes.Float8())),
            "cannot hold Float8.* beside MX",
        ),
        (
            lambda: qat.prepare(build(), "nvfp4"),
            "q_proj.weight: its input's scale is not calibrated",
        ),
        (diverged, "layers.1.mlp.up_proj.weight: it has a NaN"),
    ],
)
def test_what_cannot_be_exported(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        qat.export(make(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_layers_that_are_switched_off_are_worth_a_warning(tmp_path):
    model = qat.prepare(build(), "w4a16")
    trained = logits(model)
    qat.set_enabled(model.model.layers[0], False)
    for leave in (lambda: qat.export(model, tmp_path), lambda: qat.bake(model)):
        with pytest.warns(UserWarning, match="7 layers are switched off"):
            leave()
    assert torch.equal(logits(load(tmp_path)), trained) and torch.equal(logits(model), trained)


def test_bake_warns_that_activations_are_no_longer_rounded():
    with pytest.warns(UserWarning, match="no longer rounds its activations") as caught:
        qat.bake(qat.prepare(build(), "mxfp4"))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("task", "head"),
    [("SequenceClassification", "score"), ("QuestionAnswering", "qa_outputs")],
)
def test_the_head_of_a_task_stays_as_it_is(tmp_path, task, head, lora):
    kind = getattr(transformers, f"AutoModelFor{task}")
    model = kind.from_config(build(pad_token_id=0).config)
    model = qat.prepare(with_lora(model, modules_to_save=[head]) if lora else model, "w4a16")
    found = torch_ops.report(model)
    reasons = {reason for name, reason in found.unquantized.items() if head in name}
    assert len(found.quantized) == 14 and reasons == {"it is the output layer"}
    qat.export(model, tmp_path)
    served = kind.from_pretrained(tmp_path)
    assert torch.equal(served(tokens())[0], model.eval()(tokens())[0])


def test_only_a_classifier_of_transformers_counts_as_a_head():
    model = torch.nn.ModuleDict({"classifier": torch.nn.Linear(32, 32)})
    assert torch_ops.report(qat.prepare(model, "w4a16")).quantized == ["classifier.weight"]


def test_a_saved_model_resumes_with_its_running_maxima(tmp_path):
    model = qat.prepare(build(), "nvfp4")
    loss_of(model.train())
    model.save_pretrained(tmp_path)
    resumed = qat.prepare(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "nvfp4")
    with pytest.raises(ValueError, match="not calibrated: load the state_dict"):
        qat.export(resumed, tmp_path / "out")
    safetensors.load_model(resumed, tmp_path / "model.safetensors")
    assert torch.equal(logits(resumed), logits(model))


@pytest.mark.parametrize("recipe", ["nvfp4a16", "q4_0"])
@pytest.mark.parametrize("kind", ["tied", "transposed mixture"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_bake_leaves_a_stock_model(device, kind, recipe, lora):
    model = build(kind, torch.bfloat16, device)
    keys = list(model.state_dict())
    model = qat.prepare(with_lora(model) if lora else model, recipe)
    trained, baked = logits(model), qat.bake(model)
    assert torch.equal(logits(baked), trained) and list(baked.state_dict()) == keys
    assert b"torch_ops" not in pickle.dumps(baked)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_ggufs_q4_0_of_a_baked_weight_is_the_trained_one(dtype):
    gguf = pytest.importorskip("gguf")
    layer, kind = torch.nn.Linear(1024, 256, dtype=dtype), gguf.GGMLQuantizationType.Q4_0
    trained = gguf.quantize(layer.weight.detach().float().numpy(), kind)
    qat.bake(qat.prepare(layer, "q4_0"))
    assert (gguf.quantize(layer.weight.detach().float().numpy(), kind) == trained).all()
