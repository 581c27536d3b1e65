"""`export_gguf` writes the trained weights, refuses what it cannot write, and destroys nothing."""

import os
import stat
import sys
import types

import pytest
import torch
from gguf_helpers import CASES, assert_holds, build, convert, export, gguf, multimodal, transformers
from qat_helpers import contents, tokenizer, with_lora
from qat_helpers import export as export_folder
from torch.nn.utils import prune

from torch_ops import qat
from torch_ops.qat.gguf_export import architectures, blocks, writing
from torch_ops.schemes import MX, NVFP4, AsymmetricInt, Float8, MinMaxInt, SymmetricInt

Q, UP = "blk.0.attn_q.weight", "blk.0.ffn_up.weight"
SHORT_SCALES = {"scale_dtype": torch.bfloat16}


def written(model, recipe, folder, edit=None):
    """Exports a model, compares the file with it, and returns the types and the warnings."""
    like = convert(model, folder / "like.gguf", edit)
    notes = export(qat.prepare(model, recipe), folder / "new.gguf", like)
    return assert_holds(folder / "new.gguf", qat.bake(model)), notes


def fields_of(file):
    fields = gguf.GGUFReader(file).fields.items()
    return {key: (field.contents(), field.types) for key, field in fields if key[:5] != "GGUF."}


def assert_refused(model, like, cause, file=None, error=ValueError):
    folder = like.parent
    before = contents(folder), sorted(folder.iterdir())
    with pytest.raises(error, match=f"torch_ops.qat.export_gguf.*{cause}"):
        qat.export_gguf(model, file or folder / "missing" / "new.gguf", like=like)
    assert (contents(folder), sorted(folder.iterdir())) == before


@pytest.fixture
def model():
    return build("llama", num_hidden_layers=1)


@pytest.fixture
def like(model, tmp_path):
    """The model's own file, after which the model is prepared."""
    file = convert(model, tmp_path / "like.gguf")
    qat.prepare(model, "w4a16")
    return file


def test_the_cases_cover_every_architecture():
    assert {kind for kind, _, _ in CASES.values()} | {
        "gemma3"
    } == architectures.ARCHITECTURES.keys()


@pytest.mark.parametrize("case", CASES)
def test_each_architecture(case, tmp_path):
    found, notes = written(build(case), "w4a16", tmp_path)
    assert found["blk.1.attn_output.weight"] == "Q4_0" and not notes
    assert all(kind == "Q4_0" for name, kind in found.items() if name.endswith("_exps.weight"))


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4a16"])
def test_a_calibrated_model(recipe, tmp_path):
    like = convert(model := build("qwen3_moe"), tmp_path / "like.gguf")
    qat.calibrate(qat.prepare(model, recipe), [torch.arange(8)[None]])
    assert not export(model, tmp_path / "new.gguf", like)
    assert_holds(tmp_path / "new.gguf", qat.bake(model))


@pytest.mark.parametrize("case", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("scheme", [NVFP4(search=True), MX(search=True)], ids=["nvfp4", "mxfp4"])
def test_weights_that_keep_the_scales_of_their_checkpoint(case, scheme, tmp_path):
    like = convert(model := build(case).bfloat16(), tmp_path / "like.gguf")
    export_folder(qat.prepare(model, qat.Recipe(scheme)), tmp_path / "packed")
    (tmp_path / "packed/torch_ops_qat.json").unlink()  # It now passes for another tool's.
    loaded = qat.load(tmp_path / "packed")
    assert not export(loaded, tmp_path / "new.gguf", like)
    assert assert_holds(tmp_path / "new.gguf", qat.bake(loaded))[Q] == "NVFP4"
    for tensor in gguf.GGUFReader(tmp_path / "new.gguf").tensors:
        count = model.config.num_experts if "_exps" in tensor.name else 1
        assert not tensor.name.endswith(".scale") or tensor.n_elements == count


RECIPES = {
    "q4_0": ("q4_0", "Q4_0"),
    "w4a16": ("w4a16", "Q4_0"),
    "w2a16": ("w2a16", "Q4_0"),
    "w3a16": ("w3a16", "Q4_0"),
    "w8a16": ("w8a16", "Q8_0"),
    "mxfp4a16": ("mxfp4a16", "MXFP4"),
    "nvfp4a16": ("nvfp4a16", "NVFP4"),
    "5 bits": (qat.Recipe(SymmetricInt(5, group_size=64, scale_dtype=torch.float16)), "Q5_0"),
    "one scale": (qat.Recipe(SymmetricInt(6, per_tensor=True, **SHORT_SCALES)), "Q8_0"),
    "zero points": (qat.Recipe(AsymmetricInt(4, group_size=32, **SHORT_SCALES)), "Q5_0"),
    "7 bits with zero points": (qat.Recipe(AsymmetricInt(7, **SHORT_SCALES)), "Q8_0"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_on_linear_layers_and_experts(name, dtype, device, tmp_path):
    (recipe, expected), model = RECIPES[name], build("mixtral", dtype, num_hidden_layers=1)
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight[3] = 0
        model.model.layers[0].mlp.experts.gate_up_proj[1] *= 8
    found, notes = written(model.to(device), recipe, tmp_path)
    assert found[Q] == found["blk.0.ffn_up_exps.weight"] == expected and not notes
    plain = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}[dtype]
    assert found["token_embd.weight"] == found["output.weight"] == plain
    assert found["output_norm.weight"] == found["blk.0.ffn_gate_inp.weight"] == "F32"


@pytest.mark.parametrize("is_tied", [False, True])
def test_mixed_precision_with_a_rounded_embedding(is_tied, tmp_path):
    recipe = {"embed_tokens": "w8a16", "lm_head": "w8a16", "o_proj": None, "self_attn": "mxfp4a16"}
    found, _ = written(build(tie_word_embeddings=is_tied), recipe | {"*": "q4_0"}, tmp_path)
    names = "token_embd.weight", Q, "blk.0.attn_output.weight", UP
    assert [found[name] for name in names] == ["Q8_0", "MXFP4", "F32", "Q4_0"]
    assert found.get("output.weight") == (None if is_tied else "Q8_0")
    assert (
        fields_of(tmp_path / "new.gguf")["general.file_type"][0] == gguf.LlamaFileType.MOSTLY_Q4_0
    )


def test_weights_that_blocks_cannot_hold_are_stored_as_floats(tmp_path):
    model = build("mistral", torch.bfloat16, intermediate_size=72)
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight[5] *= 1e-5
    found, notes = written(model, "w8a16", tmp_path)
    assert found[Q] == found["blk.1.ffn_down.weight"] == "BF16" and found[UP] == "Q8_0"
    assert "q_proj.weight are stored as floats, because some of their scales" in notes[0]
    assert "down_proj.weight and 1 more" in notes[1] and "do not fill Q8_0's blocks" in notes[1]


def test_where_llama_cpp_would_misapply_a_tensor_scale(tmp_path):
    recipe = dict.fromkeys(["embed_tokens", "*"], "nvfp4a16")
    found, notes = written(build(mlp_bias=False), recipe, tmp_path)
    assert (found["token_embd.weight"], found[Q], found[UP]) == ("F32", "F32", "NVFP4")
    assert "only inside the layers" in notes[0] and "to their biases too" in notes[1]
    like = convert(model := build("qwen2"), tmp_path / "qwen2.gguf")
    assert_refused(qat.prepare(model, "nvfp4a16"), like, "ignores some of NVFP4's tensor scales")


def test_adapters_are_merged_and_a_trained_head_is_untied(tmp_path):
    like = convert(model := build("qwen2", tie_word_embeddings=True), tmp_path / "like.gguf")
    model = with_lora(qat.prepare(model, "w4a16"), modules_to_save=["lm_head"])
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    export(model, tmp_path / "new.gguf", like)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "output.weight" in assert_holds(tmp_path / "new.gguf", qat.bake(model))


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4a16"])
def test_a_model_that_was_loaded_from_a_packed_checkpoint(recipe, tmp_path):
    like = convert(model := build("qwen3", torch.bfloat16), tmp_path / "like.gguf")
    qat.export(qat.prepare(model, recipe), tmp_path / "packed")
    assert not export(qat.load(tmp_path / "packed"), tmp_path / "new.gguf", like)
    assert_holds(tmp_path / "new.gguf", qat.bake(model))


def test_a_pruned_norm(model, like):
    prune.l1_unstructured(model.model.norm, "weight", 0.5)
    export(model, like.with_name("new.gguf"), like)
    prune.remove(model.model.norm, "weight")
    assert_holds(like.with_name("new.gguf"), qat.bake(model))


def test_a_trainer_whose_tokenizer_differs(model, like):
    trainer = types.SimpleNamespace(model=model, processing_class=tokenizer())
    (note,) = export(trainer, like.with_name("new.gguf"), like)
    assert "in 8 tokens. Token 0 is '<unk>' there, and not '[PAD]'" in note


def test_the_language_model_of_a_multimodal_one(tmp_path):
    like = convert(model := multimodal(), tmp_path / "like.gguf")
    qat.prepare(model, {"language_model": "q4_0"})
    (note,) = export(model, tmp_path / "new.gguf", like)
    assert "only the language model is written" in note
    assert_holds(tmp_path / "new.gguf", qat.bake(model))


def test_a_window_that_llama_cpp_ignores(tmp_path):
    _, (note,) = written(build("mistral", sliding_window=16), "q4_0", tmp_path)
    assert "only for the first 16 tokens" in note


def test_the_metadata_is_that_of_like(model, tmp_path):
    def edit(writer, _):
        writer.add_chat_template("{{ messages }} \N{SNOWMAN}")
        writer.add_key_value("a", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        writer.add_string("quantize.imatrix.file", "imatrix.dat")
        writer.add_custom_alignment(256)

    written(model, "w8a16", tmp_path, edit)
    old, new = (fields_of(tmp_path / name) for name in ("like.gguf", "new.gguf"))
    changed = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
    assert changed == {
        *("general.alignment", "general.file_type", "general.quantization_version"),
        *("quantize.imatrix.file", "torch_ops.fingerprint"),
    }


def test_like_may_have_no_tensors(tmp_path):
    written(build("llama3"), "q4_0", tmp_path, lambda _, tensors: tensors.clear())


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("w8a8", "it rounds activations"),
        (qat.Recipe(Float8()), "of the float formats"),
        (qat.Recipe(NVFP4(convention="torchao")), "of the float formats"),
        (qat.Recipe(NVFP4(), exact_amax=True), "without exact_amax"),
        (qat.Recipe(SymmetricInt(4, group_size=16, **SHORT_SCALES)), "groups of 16"),
        (qat.Recipe(SymmetricInt(4, group_size=32)), "more digits than GGUF's"),
        (qat.Recipe(AsymmetricInt(8, **SHORT_SCALES)), "9 bits"),
        (qat.Recipe(MinMaxInt(group_size=32)), "not whole multiples"),
    ],
)
def test_recipes_that_gguf_cannot_hold(model, recipe, cause, tmp_path):
    like = convert(model, tmp_path / "like.gguf")
    assert_refused(qat.prepare(model, recipe), like, f"q_proj.weight: GGUF cannot hold.*{cause}")


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("case", "options", "cause"),
    [
        ("qwen2", {}, "its architecture is qwen2"),
        ("llama", {"num_hidden_layers": 3}, "block_count is 3, and the model's is 2"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 2}, "head_count is 6"),
        ("llama", {"intermediate_size": 64}, "feed_forward_length is 64"),
        ("llama", {"rope_theta": 1e4}, "freq_base is 10000"),
        ("llama", {"rope_scaling": YARN}, "scaling.factor is 2"),
        ("llama", {"rms_norm_eps": 1e-5}, "rms_epsilon"),
        ("llama", {"vocab_size": 300}, "it has 300 tokens"),
        ("llama", {"mlp_bias": False}, "only the model has the tensor blk.0.ffn_down.bias"),
        ("llama", {}, "its embeddings are unrelated"),
        ("mixtral", {}, "expert_count is 3"),
    ],
)
def test_a_like_of_another_model(case, options, cause, tmp_path):
    like = convert(build(case, **options), tmp_path / "like.gguf")
    assert_refused(qat.prepare(build(), "w4a16"), like, f"is a file of another model: .*{cause}")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda _, t: t.update({UP: t[UP][:64]}), r"has the shape \(64, 192\)"),
        (lambda _, t: t.update({"rope_freqs.weight": torch.ones(32)}), "scales RoPE's frequencies"),
        (lambda w, _: w.add_uint16("split.count", 3), "one part of a split file"),
        (lambda w, _: w.add_type("adapter"), "is not a language model"),
    ],
)
def test_a_like_that_was_changed(model, edit, cause, tmp_path):
    like = convert(model, tmp_path / "like.gguf", edit)
    assert_refused(qat.prepare(model, "w4a16"), like, cause)


@pytest.mark.parametrize("size", [0, 3, 6, 24, 30, 700, 5000, 9000, 100_000, -1])
def test_a_truncated_like(model, like, size):
    like.write_bytes(like.read_bytes()[:size])
    assert_refused(model, like, "is not a GGUF file" if 0 <= size < 4 else "is truncated")


def test_bad_arguments(model, like, monkeypatch):
    assert_refused(model, like.with_name("other.gguf"), "like .* does not exist")
    assert_refused(build(), like, "is not prepared")
    assert_refused(model, like, "file must be a path", file=3, error=TypeError)
    with pytest.raises(TypeError, match="like must be a path"):
        qat.export_gguf(model, like.with_name("new.gguf"), like=None)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.nan
    assert_refused(model, like, "up_proj.weight: it has a NaN")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_refused(model, like, "pip install gguf", error=ImportError)


def untied_gemma():
    return build("gemma2", tie_word_embeddings=False)


def with_another_tensor():
    (model := build()).model.layers[0].extra = torch.nn.Linear(32, 8)
    return model


def without_a_layer():
    del (model := build()).model.layers[1]
    return model


def cohere():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    return transformers.CohereForCausalLM(transformers.CohereConfig(num_hidden_layers=1, **sizes))


@pytest.mark.parametrize(
    ("make", "like_case", "cause"),
    [
        (cohere, "llama", "the model type 'cohere' is not known"),
        (lambda: torch.nn.Linear(32, 8), "llama", "not from transformers"),
        (lambda: build().model, "llama", "LlamaModel has no language-model head"),
        (lambda: build(hidden_act="relu"), "llama", "hidden_act='relu'"),
        (lambda: build("qwen3_moe", norm_topk_prob=False), "qwen3_moe", "norm_topk_prob=False"),
        (lambda: build("gemma2", query_pre_attn_scalar=64), "gemma2", "query_pre_attn_scalar=64"),
        (lambda: build("gemma2", layer_types=["full_attention"] * 2), "gemma2", "layer_types"),
        (lambda: build(rope_scaling=YARN | {"beta_fast": 8.0}), "llama", "beta_fast"),
        (untied_gemma, "gemma2", "lm_head.weight: it differs from the embedding"),
        (with_another_tensor, "llama", "extra.weight: llama.cpp's llama has no place"),
        (without_a_layer, "llama", "layers.1.* is not as the model's config describes"),
    ],
)
def test_models_that_llama_cpp_would_compute_differently(make, like_case, cause, tmp_path):
    options = {"rope_scaling": YARN} if cause == "beta_fast" else {}
    like = convert(build(like_case, **options), tmp_path / "like.gguf")
    assert_refused(qat.prepare(make(), "w4a16"), like, cause)


def test_only_an_earlier_export_is_replaced(model, like):
    file, other = like.with_name("new.gguf"), like.with_name("other.gguf")
    export(model, file, like)
    assert stat.S_IMODE(file.stat().st_mode) == stat.S_IMODE(like.stat().st_mode)
    assert_refused(model, file, "is the same file as like", file)
    for link in (os.link, os.symlink):
        link(like, other)
        assert_refused(model, like, "is the same file as like", other)
        other.unlink()
    edited = file.read_bytes().replace(b"[PAD300]", b"[MINE00]")
    for content in (b"", b"notes", like.read_bytes(), edited):
        other.write_bytes(content)
        assert_refused(model, like, "is not as this function wrote it", other)
    assert_refused(model, like, "is a folder", like.parent)
    assert_refused(model, like, "lies inside a file", like / "new.gguf")

    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.neg_()
    export(model, file, like)
    export(model, second := like.parent / "a" / "b" / "second.gguf", like=file)
    assert second.read_bytes() == file.read_bytes()
    assert_holds(file, qat.bake(model))


def test_a_file_that_appears_meanwhile_is_kept(model, like, monkeypatch):
    file, save = like.with_name("new.gguf"), writing.save
    monkeypatch.setattr(writing, "save", lambda *args: (save(*args), file.write_text("theirs")))
    with pytest.raises(ValueError, match="is not as this function wrote it"):
        export(model, file, like)
    assert file.read_text() == "theirs" and sorted(like.parent.iterdir()) == [like, file]


def test_a_wrong_block_is_noticed_and_the_earlier_export_stays(model, like, monkeypatch):
    file, pack = like.with_name("new.gguf"), blocks.pack
    export(model, file, like)

    def with_one_wrong_code(*arguments):
        packed = pack(*arguments)
        packed[-1, -1] ^= 1
        return packed

    monkeypatch.setattr(blocks, "pack", with_one_wrong_code)
    assert_refused(model, like, "attn_q.weight does not decode", file, RuntimeError)
