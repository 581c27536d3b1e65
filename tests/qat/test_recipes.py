"""Mixed precision, asymmetric integers, and the layers that only a pattern brings in."""

import copy
import json
import pickle

import pytest
import torch
import torch._dynamo.testing
from architectures import tiny
from qat_helpers import (
    assert_equal,
    build,
    export,
    gradients,
    load,
    logits,
    loss_of,
    rounded,
    tokens,
    with_lora,
)
from torch import nn

import torch_ops
from torch_ops import qat, schemes
from torch_ops.qat.formats import words
from torch_ops.qat.recipes import NAMED

pytest.importorskip("compressed_tensors")
safetensors = pytest.importorskip("safetensors.torch")


def recipes_in(model):
    found = {name: qat.layers.preparation_of(module) for name, module in model.named_modules()}
    return {name: each.recipe for name, each in found.items() if each}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def for_servers(folder):
    files = folder.glob("model*.safetensors")
    return {key: t for file in files for key, t in safetensors.load_file(file).items()}


def test_the_first_pattern_that_matches_decides():
    rules = {"layers.0.mlp.down_proj": None, "down_proj": "w8a16", "re:.*o_proj": NAMED["fp8"]}
    found = recipes_in(qat.prepare(build(), rules | {"*": "w4a16"}, ignore=["layers.1.self_attn"]))
    expected = {f"model.layers.0.self_attn.{name}_proj": "w4a16" for name in "qkv"}
    expected |= {f"model.layers.{n}.mlp.{s}_proj": "w4a16" for n in (0, 1) for s in ("gate", "up")}
    expected |= {"model.layers.0.self_attn.o_proj": "fp8", "model.layers.1.mlp.down_proj": "w8a16"}
    assert found == {name: NAMED[recipe] for name, recipe in expected.items()}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"*": "w4a16"}, []),
        ({"re:.*": "w4a16"}, []),
        ({"model": "w4a16"}, []),
        ({"*": "w4a16", "lm_head": "w8a16"}, ["lm_head"]),
        ({"*": "w4a16", "lm_head": None}, []),
        ({"embed_*": "w8a16", "re:.*head": "fp8"}, ["model.embed_tokens", "lm_head"]),
    ],
)
def test_embeddings_and_heads_are_rounded_only_by_name(rules, expected):
    model = qat.prepare(build("mixture", tie_word_embeddings=True), rules)
    found = [name.removesuffix(".weight") for name in torch_ops.report(model).quantized]
    assert [name for name in found if "proj" not in name] == expected


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({}, ValueError, "nothing to round"),
        ({"*": None}, ValueError, "nothing to round"),
        ({"*": "w4a16", "dwn_proj": "fp8"}, ValueError, "'dwn_proj', which matches no module"),
        ({"re:(": "w4a16"}, ValueError, "recipe has a bad pattern"),
        ({3: "w4a16"}, TypeError, "each key of recipe must be a string"),
        ({"mlp": 4}, TypeError, r"recipe\['mlp'\] must be a name or a qat.Recipe"),
        ({"mlp": "w5"}, ValueError, "'w5' is unknown"),
        ({"*": "w4a16", "o_proj": "fp8"}, ValueError, r"'o_proj', whose .* put it before '\*'"),
        ({"*": "w4a16", "o_proj": None}, ValueError, r"put it before '\*'"),
        ({"gate": "fp8", "*": "w4a16"}, ValueError, "no weight that can be .* it is a router"),
        (
            {"v_proj": "fp8", "*": "w4a16"},
            ValueError,
            r"fuse .*0.self_attn.q_proj, .* and .*v_proj",
        ),
        ({"k_proj": None, "*": "w4a16"}, ValueError, "must treat them alike"),
    ],
)
def test_a_bad_dict_changes_nothing(rules, error, message):
    model = build("mixture")
    with pytest.raises(error, match=message):
        qat.prepare(model, rules)
    assert not recipes_in(model)


MIXED = {
    "dense": {"down_proj": "w8a16", "self_attn": "w3a16", "*": "w4a16"},
    "tied": {"layers.0": "nvfp4a16", "*": "mxfp4a16"},
    "mixture": {"experts": "w4a16", "*": "w8a16"},
    "renamed mixture": {"o_proj": "w2a16", "experts": "nvfp4a16", "*": "w4a16"},
}


@pytest.mark.parametrize("kind", MIXED)
def test_mixed_precision_loads_with_the_trained_logits(tmp_path, device, kind):
    model = qat.prepare(build(kind, torch.bfloat16, device), MIXED[kind])
    assert not export(model, tmp_path)
    assert torch.equal(logits(load(tmp_path).to(device)), logits(model))
    assert not [key for key in for_servers(tmp_path) if key.endswith("proj.weight")]


@pytest.mark.parametrize(
    ("kind", "dtype", "rules", "doubled"),
    [
        ("dense", torch.float32, {"o_proj": "nvfp4a16", "*": "w4a16"}, "0.self_attn.o_proj"),
        ("mixture", torch.bfloat16, {"1.mlp": "w8a16", "*": "w4a16"}, "1.mlp.experts"),
    ],
)
def test_what_transformers_cannot_mix_is_doubled(tmp_path, kind, dtype, rules, doubled):
    model = qat.prepare(build(kind, dtype), rules)
    (note,) = export(model, tmp_path)
    assert doubled in note and "both packed and unpacked" in note
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_each_group_has_its_own_activations(tmp_path):
    model = qat.prepare(build(dtype=torch.bfloat16), {"mlp": "nvfp4", "o_proj": "w4a8", "*": "fp8"})
    loss_of(model.train())
    assert not export(model, tmp_path)
    assert config_in(tmp_path)["format"] == "mixed-precision"
    logits(served := load(tmp_path))
    for name, recipe in recipes_in(model).items():
        arguments = served.get_submodule(name).quantization_scheme.input_activations
        assert (
            f"{arguments.type}{arguments.num_bits}".replace("QuantizationType.", "")
            == {
                NAMED["nvfp4"]: "float4",
                NAMED["w4a8"]: "int8",
                NAMED["fp8"]: "float8",
            }[recipe]
        )
    with pytest.warns(UserWarning):
        baked = qat.bake(model).state_dict()
    assert_equal({key: served.state_dict()[key] for key in baked}, dict(baked))


def test_siblings_that_were_prepared_apart_are_stored_as_values(tmp_path):
    model = build()
    qat.prepare(model.model.layers[0].mlp.gate_proj, "w4a16")
    qat.prepare(model.model.layers[0].mlp.up_proj, "w8a16")
    assert "has another recipe" in export(model, tmp_path)[0]
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("count", [1, 7, 32, 45, 96])
def test_words_are_those_of_compressed_tensors(bits, count):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    codes = torch.randint(2**bits, (5, count))
    expected = pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)
    assert_equal(words.pack(codes.byte(), bits), expected)
    assert_equal(words.unpack(expected, bits, count), codes.byte())


@pytest.mark.parametrize(
    ("kind", "dtype", "bits", "group_size"),
    [
        ("dense", torch.bfloat16, 4, 32),
        ("dense", torch.float16, 3, 64),
        ("dense", torch.float32, 8, None),
        ("dense", torch.bfloat16, 8, 32),
        ("mixture", torch.bfloat16, 4, 128),
    ],
)
def test_asymmetric_integers(tmp_path, device, kind, dtype, bits, group_size):
    recipe = qat.Recipe(schemes.AsymmetricInt(bits, group_size=group_size))
    model = qat.prepare(
        build(kind, dtype, device, head_dim=48, num_key_value_heads=1), recipe, ignore=["o_proj"]
    )
    notes = export(model, tmp_path)
    assert ["both packed" in note for note in notes] == [True] * (kind == "mixture")
    assert "model.layers.0.self_attn.k_proj.weight_zero_point" in for_servers(tmp_path)
    assert torch.equal(logits(load(tmp_path).to(device)), logits(model))


@pytest.mark.parametrize(
    "recipe", ["w3a16", "w8a8", "nvfp4", "fp8-block", qat.Recipe(schemes.Float8(per_tensor=True))]
)
def test_an_embedding_gives_rows_of_the_rounded_table(device, recipe):
    layer = nn.Embedding(150, 128, padding_idx=3, device=device)
    ids = torch.tensor([[3, 7, 149], [7, 0, 130]], device=device)
    model = qat.prepare(nn.Sequential(layer), {"0": recipe})
    reference = qat.prepare(nn.Linear(128, 150, bias=False, device=device), recipe)
    reference.weight.detach().copy_(layer.weight)
    quantizer = qat.layers.preparation_of(reference).weights["weight"]
    table = quantizer.round(reference.weight, quantizer.amax_of(reference.weight))
    output, expected = model(ids), nn.functional.embedding(ids, table, 3)
    assert_equal(output, expected)
    grad = torch.randn_like(output)
    torch.autograd.backward([output, expected], [grad, grad])
    assert_equal(layer.weight.grad, reference.weight.grad)
    assert_equal(qat.bake(model)[0].weight, table)


def test_an_embedding_that_scales_its_rows(fresh_compiler):
    model = tiny("gemma2", torch.float32)
    layer, ids = model.model.embed_tokens, tokens()
    expected = rounded(layer.weight, NAMED["w4a16"].weights, 16)[ids] * layer.embed_scale
    qat.prepare(model, {"embed_tokens": "w4a16"})
    for form in (layer, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert_equal(form(ids), expected)
    assert_equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(ids), expected)
    assert type(qat.bake(model).model.embed_tokens).__module__.startswith("transformers")


def test_an_embedding_that_slices_its_weight_is_refused():
    with pytest.raises(ValueError, match="does not know how a WhisperPositionalEmbedding uses it"):
        qat.prepare(tiny("whisper"), {"decoder.embed_positions": "w4a16"})


@pytest.mark.parametrize(
    ("kind", "rules", "packed", "stays_tied"),
    [
        ("dense", {"lm_head": "w4a16"}, ["lm_head"], False),
        ("dense", {"embed_tokens": "w8a16", "lm_head": "nvfp4a16"}, ["lm_head", "embed"], False),
        ("tied", {"embed_tokens": "w4a16", "lm_head": "w4a16"}, ["lm_head", "embed"], True),
        ("tied", {"embed_tokens": "w3a16", "lm_head": "w3a16"}, ["lm_head"], True),
        ("tied", {"embed_tokens": "mxfp4a16", "lm_head": "w8a16"}, ["lm_head"], False),
        ("tied", {"lm_head": "w8a16"}, ["lm_head"], False),
        ("tied", {"embed_tokens": "w4a16"}, ["embed"], False),
        ("renamed mixture", {"embed_tokens": "w4a16"}, [], False),
    ],
)
def test_rounded_embeddings_and_heads(tmp_path, kind, rules, packed, stays_tied):
    model = qat.prepare(build(kind, torch.bfloat16), rules | {"*": "w4a16"})
    assert all(grad.any() for grad in gradients(model).values())
    export(model, tmp_path)
    stored = [key for key in for_servers(tmp_path) if key.endswith("packed")]
    assert [part for part in ("lm_head", "embed") if any(part in key for key in stored)] == packed
    assert torch.equal(logits(load(tmp_path)), trained := logits(model))
    assert torch.equal(logits(qat.bake(model)), trained)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) is stays_tied
    assert model.config.tie_word_embeddings is stays_tied
    assert b"torch_ops" not in pickle.dumps(model)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}]
)
def test_a_rounded_head_that_peft_trains(tmp_path, options):
    model = with_lora(qat.prepare(build(), {"*": "w4a16", "lm_head": "w4a16"}), **options)
    for _ in range(4):
        gradients(model)
    export(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), trained := logits(model))
    assert torch.equal(logits(baked := qat.bake(model)), trained)
    assert b"torch_ops" not in pickle.dumps(baked)


@pytest.mark.parametrize("recipe", ["w3a16", "nvfp4a16", "fp8"])
def test_the_experts_of_llama_4(device, recipe):
    experts = tiny("llama4_text", torch.float64).model.layers[0].feed_forward.experts.to(device)
    stock, schemes_of = copy.deepcopy(experts), NAMED[recipe]
    qat.prepare(experts, recipe)
    x = torch.randn(4 * 5, 64, dtype=torch.float64, device=device)

    def round_input(x):
        return x if schemes_of.activations is None else rounded(x, schemes_of.activations, 1)

    quantizer = qat.layers.preparation_of(experts).weights["down_proj"]
    first, second = (
        quantizer.round(w.mT, quantizer.amax_of(w)).mT
        for w in (stock.gate_up_proj, stock.down_proj)
    )
    if schemes_of.activations is None:
        weights = {"gate_up_proj": first, "down_proj": second}
        expected = torch.func.functional_call(stock, weights, x)
    else:
        gate, up = (round_input(x).view(4, 5, 64) @ first).chunk(2, -1)
        expected = (round_input(up * stock.act_fn(gate)) @ second).view(20, 64)
    torch.testing.assert_close(output := experts(x), expected)
    (output.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (experts, stock)))


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4a16", {"experts": "w4a16", "*": "w8a16"}])
def test_llama_4_is_exported_with_packed_experts(tmp_path, recipe):
    model = qat.prepare(tiny("llama4_text"), recipe)
    assert not export(model, tmp_path)
    assert "model.layers.1.feed_forward.experts.3.up_proj.weight_packed" in for_servers(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_a_rounded_embedding_and_head_compile_once(fresh_compiler):
    rules = {"embed_tokens": "w4a16", "lm_head": "w4a16", "*": "w4a16"}
    model, batch = qat.prepare(build("tied", num_hidden_layers=1), rules).train(), tokens()
    counter = torch._dynamo.testing.CompileCounter()
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(4):
        assert_equal(compiled(batch).logits, model(batch).logits)
    assert counter.frame_count == 1
