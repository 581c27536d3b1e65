"""What `export` writes and `bake` leaves is what was trained, by the libraries that read it."""

import copy
import json
import pickle
import signal
import warnings

import pytest
import torch
from helpers import ROOT, run_python
from qat_helpers import (
    WEIGHT_ONLY,
    WITH_ACTIVATIONS,
    build,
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
pytestmark = pytest.mark.filterwarnings("ignore:.*does not load these experts")


def load(folder, device="cpu", **options):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not found["missing_keys"] and not found["mismatched_keys"]
    return model.to(device)


def decompressed(folder):
    """Each quantized weight in the files, by compressed-tensors itself."""
    from compressed_tensors.compressors import BaseCompressor

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = ct.quantization.QuantizationConfig.model_validate(config).config_groups["group_0"]
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    stored = safetensors.load_file(folder / "model.safetensors")
    for prefix in (
        key.removesuffix("weight_scale") for key in stored if key.endswith("weight_scale")
    ):
        layer = {key.removeprefix(prefix): t for key, t in stored.items() if key.startswith(prefix)}
        yield prefix + "weight", compressor.decompress(layer, scheme)["weight"]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("recipe", WEIGHT_ONLY)
@pytest.mark.parametrize("kind", ["dense", "tied", "biased", "mixture", "renamed mixture"])
def test_transformers_gives_the_trained_logits(tmp_path, device, kind, recipe, lora):
    model = qat.prepare(build(kind, torch.bfloat16, device), recipe)
    model = with_lora(model) if lora else model
    state, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qat.export(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.config.to_dict() == config
    is_misread = "mixture" in kind and recipe == "nvfp4a16"
    ours = [str(w.message) for w in caught if "torch_ops" in str(w.message)]
    assert ["does not load these experts" in message for message in ours] == [True] * is_misread
    if not is_misread:
        assert torch.equal(logits(load(tmp_path).to(device)), logits(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("recipe", WEIGHT_ONLY)
def test_other_dtypes(tmp_path, recipe, dtype):
    model = qat.prepare(build("tied", dtype), recipe)
    if recipe == "w4a16":
        qat.export(model, tmp_path)
        assert torch.equal(logits(load(tmp_path)), logits(model))
        return
    with pytest.warns(UserWarning, match=f"only as bfloat16, .* of {dtype} once more") as caught:
        qat.export(model, tmp_path)
    assert caught[0].filename == __file__
    served = load(tmp_path)
    assert logits(served).dtype is torch.bfloat16
    found = served.state_dict()
    assert all(
        torch.equal(found[key], t.bfloat16())
        for key, t in qat.bake(model.float()).state_dict().items()
    )


@pytest.mark.parametrize("recipe", WEIGHT_ONLY + WITH_ACTIVATIONS)
@pytest.mark.parametrize("kind", ["biased", "mixture", "renamed mixture"])
def test_compressed_tensors_gives_the_trained_weights(tmp_path, device, kind, recipe):
    model = build(kind, torch.bfloat16, device)
    rounded_copy(model, recipe).save_pretrained(tmp_path / "expected")
    expected = safetensors.load_file(tmp_path / "expected/model.safetensors")
    loss_of(qat.prepare(model, recipe).train())
    qat.export(model, tmp_path / "out")
    found = dict(decompressed(tmp_path / "out"))
    assert found.keys() == {
        key for key in expected if ("proj" in key or "experts" in key) and "bias" not in key
    }
    assert all(torch.equal(weight, expected[key]) for key, weight in found.items())


@pytest.mark.parametrize("recipe", WITH_ACTIVATIONS)
def test_with_activations_the_logits_agree_within_rounding(tmp_path, recipe):
    """The loader's int8 has another scale, and it unpacks 4 bits to bfloat16 and rounds in that."""
    model = build(
        "biased", torch.bfloat16 if "fp4" in recipe else torch.float32, num_hidden_layers=1
    )
    unrounded = logits(qat.prepare(copy.deepcopy(model), qat.Recipe(NAMED[recipe].weights))).float()
    loss_of(qat.prepare(model, recipe).train())
    qat.export(model, tmp_path)
    served, trained = logits(load(tmp_path)).float(), logits(model).float()
    share = {"w8a8": 1.5, "nvfp4": 0.9, "mxfp4": 0.1}.get(recipe, 0.01)
    assert (served - trained).norm() < share * (unrounded - trained).norm()


def test_fused_layers_share_their_tensor_scales(tmp_path):
    model = qat.prepare(build("mixture", torch.bfloat16), "nvfp4")
    loss_of(model.train())
    qat.export(model, tmp_path)
    stored = safetensors.load_file(tmp_path / "model.safetensors")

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
    loaded = load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert torch.equal(logits(loaded), logits(model))


def test_half_of_a_fused_layer_is_worth_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="k_proj is not quantized, but a layer that vLLM fuses"):
        qat.export(qat.prepare(build(), "w4a16", ignore=["k_proj"]), tmp_path)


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


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_model_in_the_folder_is_replaced_and_other_files_stay(tmp_path):
    model = build(dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/config.json").write_text("mine")
    qat.export(qat.prepare(model, "w4a16"), tmp_path)
    assert contents(tmp_path).keys() == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes/config.json",
    }
    assert torch.equal(logits(load(tmp_path)), logits(model))


KILLED = """
import os, signal, sys, torch, transformers
from conftest import let_torchvision_import
let_torchvision_import()
from qat_helpers import build
from torch_ops import qat
real = transformers.modeling_utils.safe_save_file
def save(tensors, path, **options):
    real(tensors, path, **options)
    os.truncate(path, 5000)
    os.kill(os.getpid(), signal.SIGKILL)
transformers.modeling_utils.safe_save_file = save
qat.export(qat.prepare(build(), "w4a16"), sys.argv[1])
"""


def test_an_export_that_fails_or_is_killed_spoils_nothing(tmp_path, monkeypatch):
    model, folder = qat.prepare(build(), "mxfp4a16"), tmp_path / "out"
    qat.export(model, folder)
    before = contents(folder)

    def fail(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fail)
    for target in (folder, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            qat.export(model, target)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    paths = f"{torch_ops.__path__[0]}/..:{ROOT / 'tests'}:{ROOT / 'tests/support'}"
    done = run_python("-c", KILLED, folder, cwd=tmp_path, PYTHONPATH=paths)
    assert done.returncode == -signal.SIGKILL, done.text
    assert contents(folder) == before


def diverged():
    model = qat.prepare(build(), "w4a16")
    model.model.layers[1].mlp.up_proj.weight.detach()[3, 3] = torch.nan
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: qat.prepare(build(), "q4_0"), r"cannot hold Q4_0\(\): qat.bake .* GGUF"),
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
        (
            lambda: qat.prepare(build("transposed mixture"), "mxfp4a16"),
            "gate_up_proj: .* qat.bake the model, or ignore",
        ),
        (
            lambda: qat.prepare(
                build("mixture", moe_intermediate_size=64),
                qat.Recipe(schemes.Float8(block=(128, 128))),
            ),
            "tiles of 128 rows lie across",
        ),
        (
            lambda: with_lora(qat.prepare(build("tied"), "w4a16"), target_modules=["lm_head"]),
            "lm_head: merging its adapter would change",
        ),
        (diverged, "layers.1.mlp.up_proj.weight: it has a NaN"),
    ],
)
def test_what_cannot_be_exported(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        qat.export(make(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_bad_folders(tmp_path):
    model = qat.prepare(build(), "w4a16")
    (tmp_path / "adapter_config.json").touch()
    folders = {
        tmp_path: "holds an adapter",
        tmp_path / "adapter_config.json": "is a file",
        ".": "holds the working directory",
    }
    for folder, cause in folders.items():
        with pytest.raises(ValueError, match=rf"folder \S+ {cause}.* choose another"):
            qat.export(model, folder)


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


def test_a_model_of_diffusers_is_told_to_bake(tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    model = qat.prepare(kind(num_attention_heads=1, attention_head_dim=32, num_layers=1), "w4a16")
    with pytest.warns(UserWarning, match="diffusers cannot load this format"):
        qat.export(model, tmp_path)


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


@pytest.mark.skipif(
    not hasattr(transformers.CompressedTensorsConfig, "get_loading_attributes"),
    reason="this transformers cannot dequantize as it loads",
)
def test_t5_loads_dequantized(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=32, num_layers=1)
    model = qat.prepare(transformers.T5ForConditionalGeneration(config).eval(), "w4a16")
    qat.export(model, tmp_path)
    options = transformers.CompressedTensorsConfig(dequantize=True)
    served = type(model).from_pretrained(tmp_path, quantization_config=options)
    batch = {"input_ids": tokens(), "decoder_input_ids": tokens(seed=2)}
    assert torch.equal(served(**batch).logits, model(**batch).logits)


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
