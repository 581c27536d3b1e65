"""Accelerated models of transformers, diffusers, timm and torchvision give the stock results."""

import copy
import pickle

import pytest
import torch
from helpers import downloaded, native_calls

import torch_ops

transformers = pytest.importorskip("transformers")

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 99,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "use_cache": False,
}
RANDOM_MODELS = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"], SMALL
    ),
    **dict.fromkeys(["nanochat", "olmo"], SMALL),
    "cohere": SMALL | {"use_qk_norm": False},
    "llama4_text": SMALL | {"intermediate_size_mlp": 48, "num_local_experts": 2},
    "gemma4_text": SMALL | {"vocab_size_per_layer_input": 99, "global_head_dim": 8},
    "mamba2": {
        "hidden_size": 32,
        "num_heads": 4,
        "head_dim": 16,
        "n_groups": 2,
        "state_size": 8,
        "num_hidden_layers": 2,
        "vocab_size": 99,
        "chunk_size": 4,
    },
    "nemotron_h": SMALL
    | {
        "hybrid_override_pattern": "M*",
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 4,
    },
    "qwen3_5_text": SMALL | LINEAR_ATTENTION,
    "qwen3_next": SMALL | LINEAR_ATTENTION | {"mlp_only_layers": [0, 1]},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "vocab_size": 99},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
}
PRETRAINED = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google/vit-base-patch16-224",
]


def is_norm(module):
    return type(module).__name__.lower().endswith(("norm", "norm2d", "normgated"))


def randomize_norms(model):
    for module in filter(is_norm, model.modules()):
        for parameter in module.parameters():
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def compare(model, run):
    """Checks that each norm runs on a kernel, and that outputs and gradients stay the same."""

    def model_step():
        model.zero_grad()
        output = run()
        output.backward(torch.arange(output.numel(), device=output.device).cos().view_as(output))
        return [output, *(p.grad for p in model.parameters() if p.grad is not None)]

    called = []
    for module in filter(is_norm, model.modules()):
        module.register_forward_hook(lambda *_: called.append(1))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, norms = model_step(), len(called)
        torch_ops.accelerate(model)
        calls, actual = native_calls(model_step)
    forward, backward = (
        sum(calls[f"{kind}norm{phase}"] for kind in ("", "group_", "gated_"))
        for phase in ("", "_backward")
    )
    # On CUDA, a group norm may make an extra call that only asks for the size of a workspace.
    asks = calls["group_norm"] // 2 * actual[0].is_cuda
    assert forward - asks <= norms <= forward and backward >= norms - 1 > 0
    # A key's bias has a gradient of zero, and so of nothing but rounding errors.
    noise = 1e-7 * max(tensor.norm() for tensor in expected)
    for result, stock in zip(actual, expected, strict=True):
        assert result.dtype is stock.dtype
        assert (result - stock).norm() <= 2e-4 * stock.norm() + noise


def compare_transformers(model, device):
    model = model.to(device).eval()
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224, device=device)}
    else:
        inputs = {"input_ids": torch.randint(3, 99, (2, 9), device=device)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    compare(model, lambda: model(**inputs).last_hidden_state)


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_small_random_models(device, name, caplog):
    config = transformers.AutoConfig.for_model(name, **RANDOM_MODELS[name])
    compare_transformers(randomize_norms(transformers.AutoModel.from_config(config)), device)
    assert "torch_ops" not in caplog.text


@pytest.mark.download
@pytest.mark.parametrize("checkpoint", PRETRAINED)
def test_pretrained_models(device, checkpoint):
    model = downloaded(transformers.AutoModel.from_pretrained, checkpoint, dtype=torch.float32)
    compare_transformers(model, device)


@pytest.mark.parametrize(
    ("library", "name"),
    [("timm", "convnext_atto"), ("timm", "test_vit"), ("torchvision", "convnext_tiny")],
)
def test_vision_models(device, library, name):
    module = pytest.importorskip(library)
    model = module.create_model(name) if library == "timm" else module.models.get_model(name)
    model = randomize_norms(model).to(device).eval()
    images = torch.randn(1, 3, *[160 if name == "test_vit" else 64] * 2, device=device)
    compare(model, lambda: model(images))


SMALL_DIFFUSERS = {
    "QwenImageTransformer2DModel": {
        "num_layers": 1,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 16,
        "axes_dims_rope": (8, 4, 4),
    },
    "WanTransformer3DModel": {
        "num_layers": 1,
        "attention_head_dim": 12,
        "num_attention_heads": 2,
        "text_dim": 16,
        "ffn_dim": 32,
    },
}


@pytest.mark.parametrize("name", SMALL_DIFFUSERS)
def test_small_diffusion_models(device, name):
    kind = getattr(pytest.importorskip("diffusers"), name)
    model = randomize_norms(kind(**SMALL_DIFFUSERS[name])).to(device).eval()
    is_video = "Wan" in name
    shape, more = ((1, 16, 2, 4, 4), {}) if is_video else ((1, 16, 64), {"img_shapes": [(1, 4, 4)]})
    inputs = {
        "hidden_states": torch.randn(shape, device=device),
        "encoder_hidden_states": torch.randn(1, 5, 16, device=device),
        "timestep": torch.ones(1, device=device),
    }
    compare(model, lambda: model(**inputs, **more).sample)


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", ["AutoencoderKL", "UNet2DModel"])
def test_small_convolutional_diffusion_models(device, name, format):
    kind = getattr(pytest.importorskip("diffusers"), name)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = kind(block_out_channels=[16], norm_num_groups=4, **blocks if "UNet" in name else {})
    model = randomize_norms(model).to(device, memory_format=format).eval()
    images = torch.randn(2, 3, 12, 12, device=device).contiguous(memory_format=format)
    compare(model, lambda: model(images, *[3] * ("UNet" in name)).sample)


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_group_norm_keeps_channels_last_where_the_model_expects_it(device, format):
    model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.Conv2d(8, 8, 3))
    norm = torch_ops.accelerate(model.to(device, memory_format=format))[0]
    x = torch.randn(2, 8, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    stock = torch.nn.functional.group_norm(x, 2)
    for module in (norm, pickle.loads(pickle.dumps(norm))):
        assert module(x).stride() == (x if format is torch.channels_last else stock).stride()


@pytest.mark.parametrize("name", ["llama", "vit"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_training_with_save_memory_follows_the_stock_losses(device, name, autocast):
    config = transformers.AutoConfig.for_model(name, **SMALL, image_size=16, patch_size=4)
    stock = transformers.AutoModel.from_config(config).to(device)
    next(filter(is_norm, stock.modules())).weight.data[:2] = 0
    ours = torch_ops.accelerate(
        copy.deepcopy(stock), save_memory=True, low_precision_norms=autocast
    )
    x = (torch.randn(8, 3, 16, 16) if name == "vit" else torch.randint(3, 99, (8, 17))).to(device)
    target = torch.randn(8, 17, 32, device=device)

    def train(model):
        optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
        for _ in range(25):
            with torch.autocast(device, torch.bfloat16, autocast):
                losses.append((model(x).last_hidden_state.float() - target).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    (calls, losses), expected = native_calls(lambda: train(ours)), train(stock)
    assert calls["norm_backward_from_output"] == 5 * 25 and not calls["norm_backward"]
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(losses, expected, rtol=0.02 if autocast else 1e-3, atol=0)


def test_save_memory_is_copied_with_a_model_and_acts_only_where_it_saves():
    model = torch.nn.Sequential(
        torch.nn.LayerNorm(64), torch.nn.LayerNorm(64), torch_ops.nn.RMSNorm(64)
    )
    model[1].weight.data[:5] = 0
    x = torch.randn(3, 64, requires_grad=True)
    for copied in (
        torch_ops.accelerate(model, save_memory=True),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert native_calls(lambda: copied(x))[0]["keep_columns"] == 3  # noqa: B023
    with torch.autocast("cpu", torch.bfloat16):
        assert not native_calls(lambda: model(x))[0]["keep_columns"]
    assert not native_calls(lambda: torch_ops.accelerate(model)(x))[0]["keep_columns"]
    with pytest.raises(TypeError, match="save_memory must be a bool"):
        torch_ops.accelerate(model, save_memory=1)


@pytest.mark.parametrize(
    ("name", "norm", "count"),
    [
        ("QwenImageTransformer2DModel", "RMSNorm", 241),
        ("ZImageTransformer2DModel", "RMSNorm", 205),
        ("WanTransformer3DModel", "FP32LayerNorm", 121),
        ("AutoencoderKLWan", "WanRMS_norm", 52),
        ("FluxTransformer2DModel", "LayerNorm", 115),
    ],
)
def test_whole_diffusion_models_on_the_meta_device(name, norm, count, caplog):
    with torch.device("meta"):
        model = getattr(pytest.importorskip("diffusers"), name)()
    found = torch_ops.report(torch_ops.accelerate(model))
    classes = [type(model.get_submodule(name)).__name__ for name in found.accelerated]
    assert classes.count(norm) == count
    assert not found.skipped and "torch_ops" not in caplog.text


@pytest.mark.parametrize("name", ["gemma4_text", "deepseek_v4", "nanochat", "llama4_text"])
def test_whole_language_models_with_weightless_norms(name):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))
    found = torch_ops.report(torch_ops.accelerate(model))
    norms = [name for name, module in model.named_modules() if is_norm(module)]
    assert (found.accelerated, found.skipped) == (norms, {})
    assert not all(list(model.get_submodule(name).parameters()) for name in norms)


def test_trainer_exempts_the_same_parameters_from_weight_decay():
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=9))
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    assert (
        transformers.Trainer.get_decay_parameter_names(None, torch_ops.accelerate(model)) == decayed
    )
    assert not any("ln_" in name for name in decayed)


def test_a_compiled_convnext_is_one_graph(device):
    timm = pytest.importorskip("timm")
    model = timm.create_model("convnext_atto", depths=(1, 1, 1, 1)).to(device)
    model.stem[1] = torch_ops.nn.LayerNorm2d(40, device=device)
    torch.compiler.reset()
    compiled = torch.compile(torch_ops.accelerate(model), backend="aot_eager", fullgraph=True)
    x = torch.randn(2, 3, 64, 64, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
