"""Builds a tiny model of any architecture of transformers, and takes it through QAT and back.

Run this file to sweep all architectures and print the counts: `make sweep`.
"""

import argparse
import collections
import copy
import inspect
import re
import tempfile
import traceback
import warnings

import torch
import transformers
from qat_helpers import export, load
from transformers.models.auto import modeling_auto

from torch_ops import qat

# The first of these that knows an architecture gives its class.
TASKS = {
    "vision-language": "MODEL_FOR_IMAGE_TEXT_TO_TEXT",
    "speech": "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "speech (CTC)": "MODEL_FOR_CTC",
    "text (encoder-decoder)": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "encoder (masked)": "MODEL_FOR_MASKED_LM",
    "text": "MODEL_FOR_CAUSAL_LM",
    "encoder and other": "MODEL",
}
MOST_PARAMETERS, TOKENS = 40_000_000, 160
WITHOUT_DEFAULT = {"vocab_size", "head_dim", "num_key_value_heads", "moe_intermediate_size"}
WITHOUT_DEFAULT |= {"num_experts", "n_routed_experts", "num_experts_per_tok", "n_shared_experts"}
# Settings that must fit the others, or that have no usable default.
FITTED = {
    "chameleon": {"vocabulary_map": lambda _: {"<image>": 99}},
    "dbrx": {"attn_config": lambda _: {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "lfm2_moe": {"layer_types": lambda _: ["conv", "full_attention"]},
    "llama4_text": {"moe_layers": lambda _: [0, 1]},
    "luke": {"entity_vocab_size": lambda _: 16},
    "mamba2": {"num_heads": lambda _: 4, "n_groups": lambda _: 1},
    "mimi": {"upsample_groups": lambda width: width},
    "reformer": {"axial_pos_embds_dim": lambda width: (width // 2, width // 2)},
    "swinv2": {"num_heads": lambda _: (2, 2, 2, 2)},
    "zamba": {"num_hidden_layers": lambda _: 3, "layers_block_type": lambda _: ["hybrid"] * 3},
}
# Where the small form is refused, the next try leaves the settings with these in their names alone.
TRIES = (
    (),
    ("head", "rope"),
    ("layer",),
    ("vision", "visual"),
    ("vocab", "token"),
    ("output_dim", "projection", "out_hidden"),
)


def sizes(width):
    """By the names that configs give them."""
    groups = {
        width: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size embedding_dim "
        "hidden_dim projection_dim out_hidden_size output_hidden_size word_embed_proj_dim "
        "q_lora_rank kv_lora_rank o_lora_rank lru_width encoder_hidden_size pooler_hidden_size "
        "cross_attention_hidden_size projector_hidden_size hidden_size_per_layer_input "
        "mm_hidden_size attention_hidden_size output_dim text_hidden_size decoder_hidden_size "
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "moe_shared_expert_intermediate_size expert_ffn_hidden_size moe_latent_size",
        2 * width: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim "
        "ffn_hidden_size intermediate_size_mlp mlp_dim dense_intermediate_size d_inner ff_dim "
        "encoder_intermediate_size decoder_intermediate_size mamba_d_ssm",
        width // 2: "head_dim d_kv attention_head_dim kv_channels v_head_dim d_head swa_head_dim "
        "global_head_dim linear_key_head_dim linear_value_head_dim index_head_dim qk_head_dim",
        width // 4: "qk_nope_head_dim qk_rope_head_dim rotary_dim",
        2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
        "encoder_attention_heads decoder_attention_heads num_kv_heads swa_num_attention_heads "
        "swa_num_key_value_heads linear_num_key_heads linear_num_value_heads index_n_heads "
        "encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads "
        "decoder_num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts "
        "num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers "
        "num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers",
        4: "num_experts num_local_experts n_routed_experts moe_num_experts",
        1: "n_shared_experts n_group topk_group first_k_dense_replace num_dense_layers o_groups",
        0: "num_kv_shared_layers",
        TOKENS: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size "
        "tgt_vocab_size unpadded_vocab_size",
    }
    return {name: size for size, names in groups.items() for name in names.split()}


def shrunk(config, width, layers, kept=()):
    """Returns the arguments for a small form of a default config, without those in `kept`."""
    table = sizes(width) | {"num_hidden_layers": layers}
    found, depth = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if any(part in name for part in kept):
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            found[name] = type(value)(**shrunk(value, width, layers, kept))
        elif name in table and (type(value) is int or (value is None and name in WITHOUT_DEFAULT)):
            found[name] = table[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= 100:
            found[name] = 100 + sum(name.encode()) % (TOKENS - 100)
        elif name == "image_size" and type(value) is int:
            patch = getattr(config, "patch_size", None)
            found[name] = 4 * patch if type(patch) is int else min(value, 64)
        elif name == "rope_parameters" and value and value.get("rope_type") == "default":
            pairs = int(width // 4 * value.get("partial_rotary_factor", 1))
            sections = {"mrope_section": [pairs - 2 * (pairs // 4), pairs // 4, pairs // 4]}
            is_multimodal = "mrope_section" in value or re.search(
                r"vl|4v|ocr|omni", config.model_type
            )
            found[name] = value | (sections if is_multimodal else {})
        elif isinstance(value, list | tuple) and len(value) == depth and "layer" in name:
            kinds = [*{repr(kind): kind for kind in value}.values()]
            found[name] = (kinds[:1] * layers + kinds)[-layers:]
    if "qk_rope_head_dim" in found and "head_dim" in found:
        found["head_dim"] = found["qk_rope_head_dim"]
    return found | {name: value(width) for name, value in FITTED.get(config.model_type, {}).items()}


def batch_for(model, dtype):
    """Random inputs for those arguments of `forward` that have a usual shape."""
    generator, config = torch.Generator().manual_seed(0), model.config
    names, main = inspect.signature(model.forward).parameters, model.main_input_name

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    batch = {}
    if "input_ids" in names:
        batch["input_ids"] = torch.randint(3, 90, (2, 8), generator=generator)
    if "decoder_input_ids" in names:
        batch["decoder_input_ids"] = torch.randint(3, 90, (2, 8), generator=generator)
    if "pixel_values" in names and (main == "pixel_values" or not model.can_generate()):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 64)
        size = (size, size) if type(size) is int else size
        if max(size) <= 256:  # or a convolution in bfloat16 takes minutes
            batch["pixel_values"] = noise(2, getattr(vision, "num_channels", 3), *size)
    if main == "input_values":
        batch[main] = noise(2, 1600)
    if main == "input_features" and hasattr(config, "max_source_positions"):
        batch[main] = noise(2, config.num_mel_bins, 2 * config.max_source_positions)
    elif main == "input_features":
        encoder = getattr(config, "encoder_config", config)
        bins = getattr(encoder, "num_mel_bins", getattr(config, "feature_projection_input_dim", 80))
        batch[main] = noise(2, 64, bins)
    return batch


def output_of(model, batch):
    torch.manual_seed(0)  # some models draw masks or noise
    values = model(**batch).values()
    return next(t for t in values if torch.is_tensor(t) and t.is_floating_point() and t.ndim)


def architectures():
    """Maps each model type to its task and the name of its class."""
    found = {}
    for task, table in TASKS.items():
        for model_type, name in getattr(modeling_auto, f"{table}_MAPPING_NAMES").items():
            found.setdefault(model_type, (task, name if isinstance(name, str) else name[0]))
    # These download a part of the model as they are built.
    return {t: entry for t, entry in found.items() if not t.startswith(("timm", "edgetam"))}


def tiny(model_type, dtype=torch.bfloat16, width=64, kept=(), **options):
    """Returns a stock model as `from_pretrained` would give it, without a source checkpoint."""
    kind = getattr(transformers, architectures()[model_type][1])
    default = kind.config_class()
    config = kind.config_class(**shrunk(default, width, 2, kept) | options)
    with torch.device("meta"):
        count = sum(p.numel() for p in kind(copy.deepcopy(config)).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=dtype)
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.is_floating_point()):
            parameter.nan_to_num_(0, 0, 0).add_(torch.randn_like(parameter) * 0.02)
    return model.eval()


def usable(model_type, folder, dtype, width):
    """Returns a model that transformers itself saves and loads right, and a batch if it runs."""
    for kept in TRIES:
        try:
            tiny(model_type, dtype, width, kept).save_pretrained(folder / "first")
            break
        except Exception:
            if kept is TRIES[-1]:
                raise
    kind = getattr(transformers, architectures()[model_type][1])
    model = load(folder / "first", kind)
    model.save_pretrained(folder / "second")
    state = load(folder / "second", kind).state_dict()
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
    try:
        batch = batch_for(model, dtype)
        (output := output_of(model, batch)).sum().backward()
        assert output.isfinite().all() and torch.equal(output, output_of(model, batch))
    except Exception:  # it needs inputs of its own
        batch = None
    return model, batch


def round_trip(model, batch, recipe, folder):
    """Returns "refused", "equal outputs" or "equal weights", and the export's warnings."""
    linears = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    odd = [f"re:{re.escape(name)}$" for name, layer in linears if layer.in_features % 32]
    try:
        qat.prepare(model, recipe, ignore=odd)  # as its message would advise
    except ValueError:
        return "refused", []
    if batch is None:
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
    else:
        output_of(model, batch).float().square().mean().backward()
    torch.nn.utils.clip_grad_value_(model.parameters(), 1)
    torch.optim.SGD(model.parameters(), 1e-3).step()
    for module in model.modules():  # as a batch would that reached every layer
        for running in module.running_maxima() if qat.layers.preparation_of(module) else ():
            running.fill_(21)
    notes = export(model, folder)
    loaded = load(folder, type(model))
    has_activations = qat.recipes.NAMED[recipe].activations is not None
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if batch is not None:
            trained, served = output_of(model, batch), output_of(loaded, batch)
            assert has_activations or torch.equal(served, trained), "the outputs differ"
        elif hasattr(loaded, "ct_decompress_hook"):
            loaded.hf_quantizer.compressor.decompress_model(loaded)
        expected, found = qat.bake(model).state_dict(), loaded.state_dict()
    for key, tensor in expected.items():
        is_split = key not in found and ".experts." in key  # into layers, as Llama 4's are
        assert is_split or found[key].dtype is tensor.dtype, f"{key} has another dtype"
        assert is_split or torch.equal(found[key], tensor), f"{key} differs"
    return "equal weights" if batch is None or has_activations else "equal outputs", notes


def sweep():
    from pathlib import Path

    from conftest import let_torchvision_import

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="by default, all")
    parser.add_argument("--recipes", nargs="+", default=["w4a16", "nvfp4a16", "w8a8"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    let_torchvision_import()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for model_type in options.model_types or architectures():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            try:
                model, batch = usable(
                    model_type, folder, getattr(torch, options.dtype), options.width
                )
            except Exception as error:
                counts["all", "not built"] += 1
                print(model_type, "is not built:", repr(error)[:120], flush=True)
                continue
            for recipe in options.recipes:
                try:
                    fresh = load(folder / "first", type(model))
                    outcome, notes = round_trip(fresh, batch, recipe, folder / recipe)
                except Exception as error:
                    outcome, notes = "WRONG", [repr(error)[:300]]
                    traceback.print_exc()
                counts[recipe, outcome] += 1
                print(model_type, recipe, outcome, *notes, flush=True)
    for (recipe, outcome), count in sorted(counts.items()):
        print(f"{recipe}: {count} {outcome}")
    return any(outcome == "WRONG" for _, outcome in counts)


if __name__ == "__main__":
    raise SystemExit(sweep())
