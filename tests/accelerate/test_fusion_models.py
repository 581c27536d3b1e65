"""The fusions in the unmodified models of transformers, diffusers and timm."""

import copy

import diffusion_models
import pytest
import torch
from helpers import native_calls
from pattern_census import census, error, step
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_ops

transformers = pytest.importorskip("transformers")
from architectures import batch_for, output_of, tiny  # noqa: E402

DECODER = {"add and norm", "gated activation"}
# One architecture for each way in which transformers writes a pattern.
TRANSFORMERS = {
    "llama": {"rope", *DECODER},
    "qwen3": {"norm and rope", *DECODER},
    "gemma3_text": {"norm and rope", *DECODER},
    "olmo2": {"norm and rope", "gated activation"},
    "phi3": {"rope", *DECODER},
    "glm4": {"rope", *DECODER},
    "cohere": {"rope", "gated activation"},
    "deepseek_v3": {"rope", *DECODER},
    "llama4_text": {"rope", *DECODER},
    "mixtral": {"rope", *DECODER},
    "gpt_neox": {"rope"},
    "gptj": {"rope"},
    "bert": {"add and norm"},
    "gpt2": {"add and norm", "written-out activation"},
    "dinov2": {"add and norm"},
}
ADAPTIVE = {"modulated norm", "add and norm", "gated add"}
DIFFUSERS = {
    **{name: {"group norm and SiLU", *DECODER} for name in ["sd1", "sdxl"]},
    **{name: {*ADAPTIVE} for name in ["sd3", "dit", "pixart"]},
    **{name: {"rope", *ADAPTIVE} for name in ["flux", "hunyuan-video"]},
    **{name: {"norm and rope", *ADAPTIVE} for name in ["wan", "qwen-image"]},
    **{name: {"group norm and SiLU"} for name in ["vae", "hunyuan-video-vae"]},
    **{name: set() for name in ["wan-vae", "qwen-image-vae"]},
}


@pytest.fixture(autouse=True)
def exact_libraries():
    """Turns off TF32, and cuDNN's attention, which gives NaN gradients in the stock tiny Flux."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), sdpa_kernel(SDPBackend.MATH):
        yield


def fusions_of(model, run):
    run(torch_ops.accelerate(model))
    return {pattern for patterns in torch_ops.report(model).fused.values() for pattern in patterns}


def language_model(name, device, dtype=torch.float32, **options):
    model = tiny(name, dtype, **options).to(device)
    batch = {key: tensor.to(device) for key, tensor in batch_for(model, dtype).items()}
    return model, lambda model: output_of(model, batch)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(device, name):
    model, run = language_model(name, device)
    assert all(census(model, run).values())
    assert fusions_of(model, run) >= TRANSFORMERS[name]


@pytest.mark.parametrize("name", DIFFUSERS)
def test_diffusers(device, name):
    pytest.importorskip("diffusers")
    model, run = diffusion_models.build(name, device)
    assert [key for key, is_fused in census(model, run).items() if not is_fused] == []
    assert fusions_of(model, run) >= DIFFUSERS[name]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("vit_tiny_patch16_224", {"add and norm"}), ("eva02_tiny_patch14_224", {"rope", *DECODER})],
)
def test_timm(device, name, expected):
    model = pytest.importorskip("timm").create_model(name, img_size=112, depth=2).to(device).eval()
    images = torch.randn(2, 3, 112, 112, device=device)
    assert all(census(model, lambda model: model(images)).values())
    assert fusions_of(model, lambda model: model(images)) >= expected


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_each_implementation_of_experts(implementation):
    model, run = language_model("qwen3_moe", "cpu")
    torch_ops.accelerate(model).set_experts_implementation(implementation)
    assert census(torch_ops.restore(copy.deepcopy(model)), run)[
        "Qwen3MoeExperts", "gated activation"
    ]
    run(model)
    assert torch_ops.report(model).fused["model.layers.0.mlp.experts"] == ["gated activation"]


@pytest.mark.parametrize("autocasts", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "bert", "wan", "flux", "dit", "sd1"])
def test_16_bit_results_are_as_close_to_float32_as_the_stock_ones(device, name, autocasts):
    pytest.importorskip("diffusers")
    build = language_model if name in TRANSFORMERS else diffusion_models.build
    model, run = build(name, device)
    exact = step(model, run)

    def in_16_bits(model):
        with torch.autocast(device, torch.bfloat16):
            return run(model)

    # The inputs stay in float32, so the first layers of a 16-bit model need autocast too.
    model = model if autocasts else model.bfloat16()
    stock, ours = step(model, in_16_bits), step(torch_ops.accelerate(model), in_16_bits)
    assert ours[0].dtype is stock[0].dtype
    for found, rounded, expected in zip(ours, stock, exact, strict=True):
        assert error(found, expected) <= 1.5 * error(rounded, expected)


def test_a_new_attention_processor_is_followed():
    diffusers = pytest.importorskip("diffusers")
    model, run = diffusion_models.build("flux")
    expected = run(model)
    torch_ops.accelerate(model)
    calls, stock = [], diffusers.models.transformers.transformer_flux.FluxAttnProcessor

    class Counting(stock):
        def __call__(self, attn, x, context=None, mask=None, image_rotary_emb=None):
            calls.append(1)
            return super().__call__(attn, x, context, mask, image_rotary_emb)

    model.set_attn_processor(Counting())
    torch.testing.assert_close(run(model), expected)
    assert len(calls) == 2


@pytest.mark.versioned
@pytest.mark.parametrize("name", ["wan", "flux", "dit", "qwen-image", "vae"])
def test_a_diffusion_model_compiles_to_one_graph(device, name, compiled_norms_of_any_size):
    pytest.importorskip("diffusers")
    model, run = diffusion_models.build(name, device)
    expected = step(model, run)
    compiled = torch.compile(torch_ops.accelerate(model), fullgraph=True, backend="aot_eager")
    for found, stock in zip(step(compiled, run), expected, strict=True):
        assert error(found, stock) < 1e-4
    calls = native_calls(lambda: run(compiled))[0]
    op, count = {"vae": ("group_norm", 1), "wan": ("norm", 5)}.get(name, ("gated_add_norm", 2))
    assert calls[op] >= count
    assert "rope" not in calls
    assert ("rms_norm_rope" in calls) == (name in ("wan", "flux", "qwen-image"))


@pytest.mark.versioned
def test_a_compiled_layer_keeps_its_norms_and_rope_on_the_kernel(
    device, compiled_norms_of_any_size
):
    model, run = language_model("qwen3", device)
    expected = step(model, run)
    layers = torch_ops.accelerate(model).model.layers
    for layer in layers:
        layer.self_attn.compile(fullgraph=True, backend="aot_eager")
    for found, stock in zip(step(model, run), expected, strict=True):
        assert error(found, stock) < 1e-4
    assert native_calls(lambda: run(model))[0]["rms_norm_rope"] == 2 * len(layers)
