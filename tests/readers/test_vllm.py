"""vLLM's own loader picks the scheme that a model trained for, and holds the trained weights.

`make vllm` installs vLLM and runs these tests. They need no GPU, and run none of its kernels.
"""

import os
import re
import shutil
import warnings
from typing import NamedTuple

import pytest
import torch
from qat_helpers import export
from serving_table import CARDS, TABLE, WEIGHTS, WITH_INPUTS
from vllm_models import calibrate, pretrained, save
from vllm_reader import VARIABLE, Reader, Refusal

from torch_ops import qat, quantize, schemes
from torch_ops._ops.quant.dynamic import quantize_op
from torch_ops.qat.exporting import servers
from torch_ops.qat.recipes import NAMED

pytestmark = pytest.mark.skipif(
    not os.environ.get(VARIABLE), reason=f"{VARIABLE} does not name a folder with vLLM: `make vllm`"
)


# The names of vLLM's classes for linear layers and for experts.
_INTEGERS = "WNA16", "WNA16MoEMethod"
_NVFP4A16 = "W4A4Fp4, weight-only", "W4A4Nvfp4MoEMethod, weight-only"
SCHEMES = {
    **dict.fromkeys(["w2a16", "w3a16", "w4a16", "w8a16"], _INTEGERS),
    "w4a8": ("WNA8Int", _INTEGERS[1]),
    "w4afp8": ("W4A8Fp8", "W4A8Fp8MoEMethod"),
    "w8a8": ("W8A8Int8", "W8A8Int8MoEMethod"),
    "fp8": ("W8A8Fp8", "W8A8Fp8MoEMethod"),
    "fp8-block": ("W8A8Fp8|Fp8LinearMethod", "Fp8MoEMethod"),
    "mxfp8": ("W8A8Mxfp8", "W8A8Mxfp8MoEMethod"),
    "nvfp4a16": _NVFP4A16,
    "nvfp4": ("W4A4Fp4", "W4A4Nvfp4MoEMethod"),
    "mxfp4a16": (_NVFP4A16[0], "PackedMxfp4MoEMethod"),
    "mxfp4": ("W4A4Mxfp4", "W4A4Mxfp4MoEMethod"),
}
# What the recipes round their inputs to, in the words of `vllm_worker.py`.
INPUTS = {
    **dict.fromkeys(["w4a8", "w8a8"], "int8 per token"),
    **dict.fromkeys(["w4afp8", "fp8"], "e4m3 per token"),
    "fp8-block": "e4m3 in groups of 128",
    **{recipe: recipe for recipe in ("mxfp8", "nvfp4", "mxfp4")},
}
DENSE = "llama", "qwen3", "gemma2", "phi3", "gpt_bigcode", "gpt2", "falcon"
MIXTURES = "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "granitemoe", "llama4_text"
MULTIMODAL = "llava", "gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl_moe", "whisper"
HYBRID = "qwen3_next", "qwen3_5", "mamba2", "nemotron_h", "falcon_h1"
# These patterns find the layers that vLLM gets as values, under any recipe or under one.
UNPACKED = {
    "gpt_oss": "experts",
    "mistral3": "patch_merger",
    ("deepseek_v3", "fp8-block"): "fused_qkv_a_proj",
    ("qwen3_next", "fp8-block"): "in_proj_ba",
    ("qwen3_5", "fp8-block"): "in_proj_ba",
    ("falcon", "fp8-block"): "query_key_value",
    ("llama4_text", "fp8-block"): "qkv_proj|experts",
    **{("gpt2", recipe): "" for recipe in ("w8a8", "fp8", "fp8-block", "mxfp8")},
}
# These find the layers that are packed as for a weight-only recipe, with other classes than above.
RESTATED = {
    ("llama4_text", "mxfp4a16"): ("experts", "nvfp4a16"),
    ("deepseek_v3", "w4afp8"): ("fused_qkv_a_proj", "w4a16"),
    ("mamba2", "w4afp8"): ("in_proj", "w4a16"),
    ("qwen3_next", "w4afp8"): ("in_proj_ba", "w4a16"),
    ("qwen3_5", "w4afp8"): ("in_proj_ba", "w4a16"),
}


class Served(NamedTuple):
    """What became of the rounded weights of an export in vLLM."""

    layers: dict  # the `Layer`s that vLLM holds as codes
    unpacked: set  # the names of those that it holds as rounded values
    notes: list  # the warnings of `export`


@pytest.fixture(scope="module")
def reader_for(tmp_path_factory):
    """Starts one process for each card, because importing vLLM takes longer than many loads."""
    readers = {}

    def reader_for(card):
        if card not in readers:
            readers[card] = Reader(CARDS[card], tmp_path_factory.mktemp("vllm"))
        return readers[card]

    yield reader_for
    for reader in readers.values():
        reader.close()


@pytest.fixture
def serve(reader_for, tmp_path):
    """Gives a function that exports a model, and checks that vLLM holds just what was trained.

    vLLM renames and fuses tensors. So the expected ones are those that it holds for the baked
    model, which transformers saves.
    """

    def serve(model_type, recipe, card="H100", *, ignore=None, **options):
        reader = reader_for(card)
        save(model := pretrained(model_type, tmp_path / "source", **options), tmp_path / "stock")
        input_scales = calibrate(qat.prepare(model, recipe, ignore=ignore))
        notes = export(model, tmp_path / "export")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a baked model rounds no activations
            save(qat.bake(model), tmp_path / "baked")
        stock, baked, found = (reader.load(tmp_path / n) for n in ("stock", "baked", "export"))
        assert found.tensors.keys() == baked.tensors.keys()
        assert not [key for key, t in baked.tensors.items() if not t.equal(found.tensors[key])]
        assert {s for layer in found.layers.values() for s in layer.input_scales} <= input_scales
        changed = (key for key, t in baked.tensors.items() if not t.equal(stock.tensors[key]))
        rounded = {key.rpartition(".")[0] for key in changed}
        assert rounded >= found.layers.keys()
        assert rounded == found.layers.keys() or any("stored unpacked" in note for note in notes)
        return Served(found.layers, rounded - found.layers.keys(), notes)

    yield serve
    shutil.rmtree(tmp_path)


def assert_scheme(name, layer, recipe):
    assert layer.scheme in SCHEMES[recipe][name.endswith("routed_experts")].split("|"), name


def assert_unpacked(served, pattern):
    """Checks that just the rounded layers which match `pattern` are unpacked. It may be None."""
    rounded = served.unpacked | served.layers.keys()
    expected = set() if pattern is None else {name for name in rounded if re.search(pattern, name)}
    assert served.unpacked == expected and (expected or pattern is None)


@pytest.mark.parametrize("recipe", TABLE)
@pytest.mark.parametrize("card", CARDS)
def test_the_manuals_table(serve, card, recipe):
    row = TABLE[recipe]
    if row[f"vLLM on {card}"] == "Refused":
        with pytest.raises(Refusal, match=r"(?s)/export\n.*No compressed-tensors compatible"):
            serve("qwen3_moe", recipe, card)
        return
    served = serve("qwen3_moe", recipe, card)
    assert_unpacked(served, None)
    experts = {layer.scheme for name, layer in served.layers.items() if "experts" in name}
    (inputs,) = {layer.inputs for name, layer in served.layers.items() if "experts" not in name}
    cells = {INPUTS.get(recipe): WITH_INPUTS, None: WEIGHTS}
    assert row[f"vLLM on {card}"] == cells.get(inputs, f"Weights; inputs as {inputs}")
    assert experts == {SCHEMES[recipe][1]}
    weight_only = {SCHEMES[name][1] for name in SCHEMES if name not in INPUTS}
    assert row["vLLM, experts"] == (WEIGHTS if experts <= weight_only else WITH_INPUTS)


@pytest.mark.parametrize("recipe", SCHEMES)
@pytest.mark.parametrize("model_type", DENSE + MIXTURES + MULTIMODAL + HYBRID)
def test_each_architecture_under_each_recipe(serve, model_type, recipe):
    served = serve(model_type, recipe)
    assert_unpacked(served, UNPACKED.get((model_type, recipe), UNPACKED.get(model_type)))
    part, other = RESTATED.get((model_type, recipe), ("", recipe))
    for name, layer in served.layers.items():
        assert_scheme(name, layer, other if re.search(part, name) else recipe)


@pytest.mark.parametrize(
    ("model_type", "unpacked"),
    {
        "audioflamingo3": "audio_tower|projector",
        "bert": "mlm_head",
        "blip-2": "qformer|language_projection",
        "bloom": "query_key_value",
        "clip": "projection",
        "cohere2_vision": "projector",
        "glmasr": "audio_tower.*qkv_proj",
        "granite_speech": "^encoder|projector",
        "granite_speech_plus": "^encoder|projector",
        "internvl": "vision_tower|projector",
        "llama4": "vision_model|projector",
        "llava_next_video": "projector",
        "llava_onevision": "projector",
        "minicpm_ocr": r"merger\.(mlp|linear)",
        "minicpmv4_6": r"merger\.(mlp|linear)",
        "minicpmv4_7": r"merger\.(mlp|linear)",
        "paddleocr_vl": "mlp_AR",
        "paligemma": "projector",
        "qwen2_audio": "audio_tower|projector",
        "siglip": r"text_model\.head",
        "siglip2": r"text_model\.head|patch_embedding",
    }.items(),
)
def test_layers_that_vllm_cannot_take_packed(serve, model_type, unpacked):
    assert_unpacked(serve(model_type, "w4a16"), unpacked)


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama", "mixtral", "granitemoe", "llama4_text", "qwen3_vl_moe", "gemma3", "qwen3_next"),
        # vLLM knows some layers of these under names of its own.
        *("blip-2", "falcon_h1", "glm4v", "gpt_oss", "llava_onevision", "paddleocr_vl"),
        *("paligemma", "whisper", "glm4v_moe", "glm_ocr", "bert", "roberta", "xlm-roberta"),
    ],
)
@pytest.mark.parametrize("recipe", [None, "w8a8"], ids=["ignored", "another recipe"])
def test_a_block_that_is_treated_differently(serve, model_type, recipe):
    first = r"re:.*(layers?|blocks)\.0\."
    served = serve(model_type, {first: recipe, "*": "w4a16"})
    assert served.layers
    for name, layer in served.layers.items():
        assert_scheme(name, layer, recipe if re.match(first[3:], name) else "w4a16")


@pytest.mark.parametrize("recipe", ["w4a16", "fp8-block"])
@pytest.mark.parametrize("ignore", ["experts", "self_attn"])
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_mixture_with_ignored_parts(serve, model_type, ignore, recipe):
    served = serve(model_type, recipe, ignore=[ignore])
    assert len(served.layers) == (4 if ignore == "experts" else 2) and not served.unpacked


@pytest.mark.parametrize(
    ("recipe", "ignore", "packed"),
    [
        ("w4a16", None, 2),
        ("w4a16", ["q_a_proj"], 0),
        ("w4a16", ["layers.0"], 0),
        ({"mlp": "w8a16", "*": "w4a16"}, None, 0),
    ],
)
def test_layers_that_vllm_has_no_name_for(serve, recipe, ignore, packed):
    layers = serve("minicpm3", recipe, ignore=ignore).layers
    assert layers and sum(name.endswith("q_a_proj") for name in layers) == packed


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_with_a_recipe_of_their_own(serve, model_type):
    served = serve(model_type, {"experts": "nvfp4a16", "*": "fp8"})
    assert_unpacked(served, None)
    for name, layer in served.layers.items():
        assert_scheme(name, layer, "nvfp4a16" if "experts" in name else "fp8")


def test_gpt_oss_in_its_own_format(serve):
    served = serve("gpt_oss", "mxfp4a16", ignore=["self_attn"])
    assert len(served.layers) == 2 and not served.unpacked


@pytest.mark.parametrize("model_type", sorted(servers._PACKED_EMBEDDINGS))
def test_the_architectures_with_packed_embeddings(serve, model_type):
    served = serve(model_type, dict.fromkeys(["embed_tokens", "lm_head"], "w4a16"))
    assert len(served.layers) == 2 and not served.unpacked


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl", "qwen3_5"])
@pytest.mark.parametrize("recipe", ["w4a16", "fp8"])
def test_the_head_of_a_model_with_several_parts(serve, model_type, recipe):
    layers = serve(model_type, {"lm_head": recipe, "*": "w4a16"}).layers
    assert_scheme("lm_head", layers["language_model.lm_head"], recipe)


@pytest.mark.parametrize("model_type", ["falcon_h1", "gpt_oss", "mamba2", "opt", "qwen3_next"])
def test_heads_that_vllm_cannot_take_packed(serve, model_type):
    assert "lm_head" in serve(model_type, dict.fromkeys(["lm_head", "*"], "w4a16")).unpacked


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    ("model_type", "recipe", "unpacked"),
    [
        ("llama", "w4a16", None),
        ("qwen3", "w8a16", None),
        ("llama", "w3a16", "embed_tokens"),
        ("llama", "fp8", "embed_tokens"),
        ("mixtral", "w4a16", "embed_tokens"),
    ],
)
def test_embeddings_and_heads(serve, model_type, recipe, unpacked, is_tied):
    recipes = dict.fromkeys(["embed_tokens", "lm_head", "*"], recipe)
    served = serve(model_type, recipes, tie_word_embeddings=is_tied)
    assert_unpacked(served, unpacked)
    assert_scheme("lm_head", served.layers["lm_head"], recipe)


@pytest.mark.parametrize(
    ("weights", "unpacked"),
    [
        (schemes.AsymmetricInt(4, group_size=32, scale_dtype=torch.bfloat16), None),
        (schemes.AsymmetricInt(3, group_size=64, scale_dtype=torch.bfloat16), None),
        (schemes.AsymmetricInt(4, scale_dtype=torch.bfloat16), None),
        (schemes.Float8(), "experts"),
    ],
    ids=["asymmetric int4", "asymmetric int3", "asymmetric rows", "fp8"],
)
def test_recipes_without_a_name(serve, weights, unpacked):
    assert_unpacked(serve("qwen3_moe", qat.Recipe(weights)), unpacked)


@pytest.mark.parametrize("model_type", ["falcon", "llama4_text"])
def test_zero_points_of_rows_that_vllm_reorders(serve, model_type):
    weights = schemes.AsymmetricInt(4, group_size=32, scale_dtype=torch.bfloat16)
    assert_unpacked(serve(model_type, qat.Recipe(weights)), "query_key_value|qkv_proj")


@pytest.mark.parametrize("recipe", ["w4a16", "fp8", "nvfp4", "mxfp4a16"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
def test_a_model_that_is_not_in_bfloat16(serve, dtype, recipe):
    assert_unpacked(serve("qwen3_moe", recipe, dtype=dtype), None)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}),
        ("phi3", {"num_attention_heads": 4, "num_key_value_heads": 1}),
        ("gpt_bigcode", {"n_head": 4}),
    ],
)
def test_fused_layers_whose_parts_do_not_fill_tiles(serve, model_type, options):
    assert_unpacked(serve(model_type, "fp8-block", **options), "qkv_proj|c_attn")


def test_experts_that_are_too_narrow_for_w4afp8(serve):
    served = serve("qwen3_moe", "w4afp8", moe_intermediate_size=128)
    assert any("for inputs that are not rounded" in note for note in served.notes)
    for name, layer in served.layers.items():
        assert_scheme(name, layer, "w4a16" if "experts" in name else "w4afp8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("card", ["H100"])
def test_the_recipes_of_the_table_round_by_vllms_rules(reader_for, card, dtype):
    x = (torch.randn(384, 512) * torch.logspace(-2, 3, 384)[:, None]).to(dtype)
    tiles = quantize_op.quantize(x / 1e4, NAMED["fp8-block"].weights._weight_spec(), None)
    tiles = tiles["codes"], tiles["scales"].float()
    theirs = reader_for(card).round(x, *tiles)

    def values(codes, scales):
        return codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)

    assert values(*theirs.pop("tiles")).equal(values(*tiles))
    for recipe, (codes, scales) in theirs.items():
        ours = quantize(x, NAMED[recipe].activations)
        assert ours.scales.view(scales.dtype).equal(scales), recipe
        # Here vLLM multiplies by a token's reciprocal scale. Its CUDA kernel divides, as we do.
        differing = (ours.codes.float() != codes.float()).float().mean()
        assert differing <= (1e-3 if recipe == "fp8" else 0), recipe
