"""Lists the jobs: the whole models that are timed, each with its input and its contenders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from benchmarks import networks
from benchmarks.networks import Network, Shape

# A contender's name lists what is done to the stock model, in order. See `treatments.py`. The peers
# come first, so that they are compiled before torch_ops has touched any copy of the model.
EAGER = ("stock", "accelerate")
WITH_COMPILER = ("stock", "compile", "accelerate", "accelerate+compile")
WITH_LIGER = ("stock", "liger", "compile", "accelerate", "liger+accelerate", "accelerate+compile")
_WITH_TORCHAO = ("stock", "qat", "qat+compile", "qat+accelerate", "qat+accelerate+compile")
_WITH_OUR_MODULES = ("compile", "accelerate+compile", "nn+compile", "nn+accelerate+compile")


@dataclass(frozen=True)
class Job:
    build: Callable[..., Network]
    shape: Shape  # the shape of the main input
    settings: Mapping[str, Any] = field(default_factory=dict)  # the keywords for `build`
    contenders: tuple[str, ...] = EAGER  # the first is the one that the others are compared with
    # The names of the model's lists of blocks. Each block is compiled by itself. If there are none,
    # the model is compiled as a whole.
    blocks: tuple[str, ...] = ()
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False  # whether it runs under bfloat16 autocast, with `low_precision_norms`
    channels_last: bool = False
    cudnn_attention: bool = True
    trains: bool = True  # a job that does not train runs a forward pass alone, without gradients
    waits: bool = False  # whether the host waits for the GPU after every step
    recipe: str = ""  # for QAT, the name of a recipe of `torch_ops.qat`, or "torchao " and a name
    also_rounded: tuple[str, ...] = ()  # layers that get the recipe only if a pattern names them
    new_tokens: int = 0  # if set, a step is a call of `generate` that appends so many tokens

    def with_settings(self, **settings: Any) -> "Job":
        return replace(self, settings={**self.settings, **settings})


def _language(kind: str, shape: Shape = (4, 2048), **settings: Any) -> Job:
    settings = {"kind": kind, "use_cache": False, **settings}
    return Job(networks.language_model, shape, settings, WITH_LIGER, blocks=("layers",))


def _sizes(layers: int, width: int, mlp: int, heads: int, key_heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


def _diffusion(build: Callable[..., Network], shape: Shape, *blocks: str, **settings: Any) -> Job:
    return Job(build, shape, settings, WITH_COMPILER, blocks, cudnn_attention=False)


def _vision(kind: str, **options: Any) -> Job:
    options = {"dtype": torch.float32, "autocast": True, "channels_last": True, **options}
    return Job(networks.vision_model, (128, 3, 224, 224), {"kind": kind}, **options)


def _small(kind: str, shape: Shape, trains: bool = False, **settings: Any) -> Job:
    """Returns a job whose tensors are so small that the GPU waits for the host."""
    build = networks.language_model if len(shape) == 2 else networks.vision_model
    return Job(build, shape, {"kind": kind, **settings}, trains=trains, waits=True)


def _blocks(kind: type, norm: str, shape: Shape, autocast: bool) -> tuple[str, Job]:
    name = (
        f"{kind.__name__} {norm} {'x'.join(map(str, shape))} {'autocast' if autocast else 'bf16'}"
    )
    settings, dtype = {"kind": kind, "norm": norm}, torch.float32 if autocast else torch.bfloat16
    return name, Job(
        networks.two_blocks, shape, settings, _WITH_OUR_MODULES, dtype=dtype, autocast=autocast
    )


_VIT, _SWIN = "vit_base_patch16_224", "swin_tiny_patch4_window7_224"
_LLAMA = _language("Llama", **_sizes(16, 2048, 8192, 32, 8), vocab_size=32000)
_SHORT_LLAMA = replace(_LLAMA, shape=(2, 2048), contenders=WITH_COMPILER)
_MIXTURE = _SHORT_LLAMA.with_settings(
    kind="Qwen3Moe",
    **_sizes(4, 2048, 8192, 32, 4),
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
)
# Stable Diffusion's VAE decodes one image of 1024 by 1024 pixels.
_VAE = replace(
    _diffusion(networks.vae_decoder, (1, 4, 128, 128), block_out_channels=(128, 256, 512, 512)),
    trains=False,
)

MODELS = {
    "llama": _LLAMA,
    "qwen3": _language("Qwen3", **_sizes(28, 2048, 6144, 16, 8), head_dim=128),
    "wan": _diffusion(
        networks.wan,
        (1, 16, 5, 60, 104),
        "blocks",
        num_attention_heads=12,
        ffn_dim=8960,
        num_layers=6,
    ),
    "flux": _diffusion(
        networks.flux,
        (1, 64, 64),
        "transformer_blocks",
        "single_transformer_blocks",
        num_layers=2,
        num_single_layers=4,
    ),
    "dit": _diffusion(networks.dit, (128, 4, 32, 32), "transformer_blocks", num_layers=8),
    "vae, channels-last": replace(_VAE, channels_last=True),
    "vae, nchw": _VAE,
    "unet": Job(networks.unet, (16, 4, 64, 64), channels_last=True, cudnn_attention=False),
    "gated block": Job(networks.gated_block, (8192, 2048), contenders=WITH_COMPILER),
    **{kind: _vision(kind) for kind in ("convnext_tiny", _SWIN, _VIT)},
    "vit, save_memory": _vision(
        _VIT, channels_last=False, contenders=(*EAGER, "accelerate+save_memory"), blocks=("blocks",)
    ),
}
# Nothing in torch_ops is tuned to these three, so they show whether its gains carry over.
UNTUNED = {
    "gemma3": _language("Gemma3Text", **_sizes(12, 2560, 10240, 8, 4), sliding_window=1024),
    "sd3": _diffusion(
        networks.sd3, (2, 16, 128, 128), "transformer_blocks", num_attention_heads=24, num_layers=6
    ),
    "eva02": _vision("eva02_base_patch14_224", contenders=WITH_COMPILER, blocks=("blocks",)),
}
SMALL = {
    "BERT-base, training, 16x128 tokens": _small("Bert", (16, 128), trains=True),
    "BERT-base, inference, 1x64 tokens": _small("Bert", (1, 64)),
    "GPT-2, one token": _small("GPT2", (1, 1)),
    "ViT-B, inference, one image": _small(_VIT, (1, 3, 224, 224)),
    "Swin-T, training, 16 images": _small(_SWIN, (16, 3, 224, 224), trains=True),
    "Qwen3, one token": _small("Qwen3", (1, 1), **_sizes(28, 1024, 3072, 16, 8), head_dim=128),
}
BLOCKS = dict(
    [
        _blocks(networks.TransformerBlock, "LayerNorm", (4, 256, 768), True),
        _blocks(networks.TransformerBlock, "LayerNorm", (32, 1024, 768), True),
        _blocks(networks.TransformerBlock, "LayerNorm", (32, 1024, 768), False),
        _blocks(networks.TransformerBlock, "RMSNorm", (4, 2048, 2048), False),
        _blocks(networks.TransformerBlock, "RMSNorm", (1, 2048, 8192), False),
        _blocks(networks.ConvNeXtBlock, "LayerNorm", (128, 56, 56, 96), True),
    ]
)
TORCHAO = {
    "llama, no QAT": _SHORT_LLAMA,
    **{
        f"llama, {name}": replace(_SHORT_LLAMA, recipe=f"torchao {name}", contenders=_WITH_TORCHAO)
        for name in ("int8 x int4", "int4", "fp8", "mxfp4")
    },
    # Without `accelerate`, torchao's NVFP4 needs a Blackwell GPU.
    "llama, nvfp4": replace(
        _SHORT_LLAMA, recipe="torchao nvfp4", contenders=("stock", *_WITH_TORCHAO[3:])
    ),
}
_WEIGHT_ONLY = ("w4a16", "nvfp4a16", "mxfp4a16")
# Each of these recipes should train about as fast as the one beside it.
NEAREST_RECIPES = dict.fromkeys(("w2a16", "w3a16", "w8a16"), "w4a16")
NEAREST_RECIPES |= {"w4a8": "w8a8", "w4afp8": "fp8", "mxfp8": "mxfp4"}
_WITH_ACTIVATIONS = ("nvfp4", "mxfp4", "w8a8", "fp8", "fp8-block")
QAT_RECIPES = (*_WEIGHT_ONLY, "q4_0", *_WITH_ACTIVATIONS, *NEAREST_RECIPES)
QAT = {
    f"qat {name}, {recipe}": replace(job, recipe=recipe, contenders=("stock", "qat+accelerate"))
    for name, job, recipes in [
        ("llama", _SHORT_LLAMA, QAT_RECIPES),
        ("mixture", _MIXTURE, (*_WEIGHT_ONLY, "nvfp4", "mxfp4")),
        ("llama with lora", _SHORT_LLAMA.with_settings(lora_rank=16), _WEIGHT_ONLY),
    ]
    for recipe in recipes
}
# Each kind of layer is timed in a model with the sizes of the Llama or of the mixture above.
_PLAIN_SIZES = {"num_hidden_layers": 16, "hidden_size": 2048, "num_attention_heads": 32}
_KINDS = {
    "linear": _SHORT_LLAMA,
    "Conv1D": _language("GPT2", (2, 2048), **_PLAIN_SIZES, n_positions=2048),
    "Falcon's linear": _language("Falcon", (2, 2048), **_PLAIN_SIZES),
    "embedding": replace(_SHORT_LLAMA, also_rounded=("embed_tokens",)),
    "head": replace(_SHORT_LLAMA.with_settings(has_head=True), also_rounded=("lm_head",)),
    "experts": _MIXTURE,
    "Qwen3-VL-MoE's experts": _MIXTURE.with_settings(kind="Qwen3VLMoeText"),
    "GraniteMoE's experts": _SHORT_LLAMA.with_settings(
        kind="GraniteMoe",
        **_sizes(4, 2048, 768, 32, 4),
        num_local_experts=128,
        num_experts_per_tok=8,
    ),
    # Each of these experts is handed every token, so there are only as many as are active above.
    "Llama 4's experts": _SHORT_LLAMA.with_settings(
        kind="Llama4Text", **_sizes(4, 2048, 768, 32, 4), num_local_experts=8
    ),
}
KINDS = {
    f"qat of {kind}": replace(job, recipe="w4a16", contenders=("accelerate", "qat+accelerate"))
    for kind, job in _KINDS.items()
}
# QAT should slow each of these kinds down about as much as the one beside it.
NEAREST_KINDS = dict.fromkeys(("Conv1D", "Falcon's linear", "embedding", "head"), "linear")
NEAREST_KINDS |= {kind: "experts" for kind in _KINDS if kind.endswith("'s experts")}

SEARCH = {
    f"search, {recipe}": replace(
        _SHORT_LLAMA, recipe=recipe, contenders=("unsearched+accelerate", "qat+accelerate")
    )
    for recipe in ("w4a16", "nvfp4a16")
}
DISTILLATION = {
    "distillation": replace(
        _SHORT_LLAMA.with_settings(has_head=True, vocab_size=128256, tie_word_embeddings=True),
        recipe="w4a16",
        contenders=("qat+accelerate+labels", "qat+accelerate+distil"),
    )
}

# A prepared model should decode as fast as the stock one does without adapters.
_DECODER = replace(
    _language("Llama", (8, 16), **_sizes(8, 4096, 14336, 32, 8), vocab_size=32000, has_head=True),
    trains=False,
    new_tokens=64,
    contenders=("stock", "qat", "lora+qat", "qat+accelerate", "lora+qat+accelerate"),
)
DECODING = {f"decoding, {r}": replace(_DECODER, recipe=r) for r in ("w4a16", "nvfp4a16", "fp8")}
CPU_DECODING = {
    "small decoding, w4a16": replace(
        _DECODER.with_settings(**_sizes(4, 576, 1536, 9, 3), vocab_size=8192),  # SmolLM2's layers
        shape=(1, 16),
        dtype=torch.float32,
        new_tokens=128,
        recipe="w4a16",
        contenders=("stock", "qat", "lora+qat"),
    )
}

# The models that `checkpoints.py` exports and loads, on each kind of device.
_LLAMA_8B = _language("Llama", **_sizes(32, 4096, 14336, 32, 8), vocab_size=128256, has_head=True)
_LLAMA_250M = _LLAMA_8B.with_settings(**_sizes(16, 1024, 3584, 8, 2), vocab_size=16032)
CHECKPOINTS = {
    device: {f"{name}, {r}": replace(job, recipe=r) for r in ("w4a16", "fp8", "nvfp4a16")}
    for device, name, job in [("cuda", "llama 8B", _LLAMA_8B), ("cpu", "llama 250M", _LLAMA_250M)]
}


def _on_cpu(job: Job, shape: Shape, **settings: Any) -> Job:
    small = job.with_settings(**settings)
    return replace(small, shape=shape, dtype=torch.float32, autocast=False, contenders=EAGER)


_TEXT = _sizes(4, 256, 1024, 4, 2) | {"vocab_size": 1000, "head_dim": 64}
_TWO_HEADS = {"num_attention_heads": 2, "num_layers": 2}
_THIN_VAE = {"block_out_channels": (32, 64, 64)}
CPU = {
    "small llama": _on_cpu(_LLAMA, (2, 256), **_TEXT),
    "small qwen3": _on_cpu(MODELS["qwen3"], (2, 256), **_TEXT),
    "small qwen3, one token": _on_cpu(SMALL["Qwen3, one token"], (1, 1), **_TEXT),
    "small gemma3": _on_cpu(UNTUNED["gemma3"], (2, 256), **_TEXT),
    "small bert": _on_cpu(SMALL["BERT-base, training, 16x128 tokens"], (4, 128), **_TEXT),
    "small gpt-2, one token": _on_cpu(SMALL["GPT-2, one token"], (1, 1), n_embd=192, n_layer=4),
    "small wan": _on_cpu(
        MODELS["wan"], (1, 16, 2, 32, 32), **_TWO_HEADS, ffn_dim=1024, text_dim=64
    ),
    "small flux": _on_cpu(
        MODELS["flux"], (1, 8, 8), **_TWO_HEADS, num_single_layers=2, joint_attention_dim=64
    ),
    "small dit": _on_cpu(MODELS["dit"], (4, 4, 32, 32), **_TWO_HEADS),
    "small sd3": _on_cpu(UNTUNED["sd3"], (2, 16, 32, 32), **_TWO_HEADS, joint_attention_dim=64),
    "small vae, channels-last": _on_cpu(MODELS["vae, channels-last"], (1, 4, 16, 16), **_THIN_VAE),
    "small vae, nchw": _on_cpu(_VAE, (1, 4, 16, 16), **_THIN_VAE),
    "small unet": _on_cpu(MODELS["unet"], (2, 4, 16, 16), block_out_channels=(32, 64, 64, 64)),
    "small eva02": _on_cpu(
        UNTUNED["eva02"], (2, 3, 224, 224), kind="eva02_tiny_patch14_224", depth=4
    ),
}

# The jobs of each kind of device, by the title of their section in the results.
SECTIONS = {
    "cuda": {
        "models": MODELS,
        "untuned": UNTUNED,
        "everyday": SMALL,
        "blocks": BLOCKS,
        "torchao": TORCHAO,
        "qat": QAT,
        "kinds": KINDS,
        "search": SEARCH,
        "distillation": DISTILLATION,
        "decoding": DECODING,
    },
    "cpu": {"models": CPU, "decoding": CPU_DECODING},
}
