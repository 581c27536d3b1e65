"""Accelerated models and norms of transformers, timm and torchvision give the stock results."""

import copy
import importlib
import itertools

import pytest
import torch
from helpers import DTYPES, LAYOUTS, downloaded, native_calls
from subjects import assert_close, step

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
RANDOM_MODELS = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"], SMALL
    ),
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "vocab_size": 99},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
}
PRETRAINED = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google/vit-base-patch16-224",
]


def is_norm(module):
    return type(module).__name__.lower().endswith(("norm", "norm2d"))


def randomize_norms(model):
    for module in filter(is_norm, model.modules()):
        for parameter in module.parameters():
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def compare(model, run):
    """Outputs and every gradient, with each norm on a kernel."""

    def model_step():
        model.zero_grad()
        output = run()
        output.backward(torch.arange(output.numel(), device=output.device).cos().view_as(output))
        return [output, *(p.grad for p in model.parameters() if p.grad is not None)]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = model_step()
        torch_ops.accelerate(model)
        calls, actual = native_calls(model_step)
    norms = sum(map(is_norm, model.modules()))
    assert calls["norm"] == norms and calls["norm_backward"] >= norms - 1 > 0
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


def of_transformers(model, name, **keywords):
    def build():
        module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
        return getattr(module, name)(8, **keywords)

    return build


def of_timm(name, fast=False):
    def build():
        norm = getattr(pytest.importorskip("timm.layers"), name)(8)
        norm._fast_norm = fast
        return norm

    return build


ELEMENTWISE_NORMS = {
    "llama": of_transformers("llama", "LlamaRMSNorm", eps=0.1),
    "gemma": of_transformers("gemma", "GemmaRMSNorm", eps=0.1),
    "gemma3n": of_transformers("gemma3n", "Gemma3nRMSNorm", eps=0.1),
    "llama4": of_transformers("llama4", "Llama4TextRMSNorm", eps=0.1),
    "olmo2": of_transformers("olmo2", "Olmo2RMSNorm", eps=0.1),
    "t5": of_transformers("t5", "T5LayerNorm", eps=0.1),
}
NORMS = ELEMENTWISE_NORMS | {
    "convnext": of_transformers("convnext", "ConvNextLayerNorm"),
    "convnext 2d": of_transformers("convnext", "ConvNextLayerNorm", data_format="channels_first"),
    "torchvision": lambda: pytest.importorskip("torchvision.models.convnext").LayerNorm2d(8),
    **{
        f"timm {name}{' fast' * fast}": of_timm(name, fast)
        for name in ("LayerNorm", "LayerNorm2d", "RmsNorm")
        for fast in (False, True)
    },
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("name", NORMS)
def test_each_norm_keeps_its_dtypes_and_strides(device, name):
    pairs = itertools.product(DTYPES[:3], repeat=2)
    if name not in ELEMENTWISE_NORMS:  # torch's layer norm mixes dtypes under autocast alone
        pairs = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16)]
    cases = [(*dtypes, False) for dtypes in pairs]
    cases += [(dtype, torch.float32, True) for dtype in DTYPES[:2]]
    for (of_input, of_weight, autocast), layout in itertools.product(
        cases, ["contiguous", "last two swapped"]
    ):
        stock = randomize_norms(NORMS[name]()).to(device, of_weight)
        ours = torch_ops.accelerate(copy.deepcopy(stock))
        x = LAYOUTS[layout](torch.randn(2, 8, 3, 8, device=device, dtype=of_input))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            (calls, output), expected = native_calls(lambda m=ours, x=x: m(x)), stock(x)
        assert calls == {"norm": 1}
        torch.testing.assert_close(output, expected, rtol=0.02, atol=0.02, check_stride=True)
        if of_input is of_weight is torch.float32 and not autocast:
            assert_close(step(ours, x, ours.parameters()), step(stock, x, stock.parameters()))


def test_code_decides_and_not_the_name(monkeypatch):
    llama = importlib.import_module("transformers.models.llama.modeling_llama")
    gemma = importlib.import_module("transformers.models.gemma.modeling_gemma")

    class Unscaled(gemma.GemmaRMSNorm):
        def _norm(self, x):
            return x

    others = [Unscaled(8), of_transformers("imagegpt", "ImageGPTLayerNorm")()]
    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", lambda self, x: x)
    model = torch_ops.accelerate(torch.nn.Sequential(*others, llama.LlamaRMSNorm(8)))
    assert not native_calls(lambda: model(torch.randn(2, 8)))[0]
    reason = "its forward is not one that torch_ops knows"
    assert torch_ops.report(model).skipped == dict.fromkeys("012", reason)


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
