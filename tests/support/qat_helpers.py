"""Small models of transformers, and what rounding their weights should give."""

import copy

import pytest
import torch

from torch_ops import dynamic_fake_quantize
from torch_ops.qat.recipes import NAMED

transformers = pytest.importorskip("transformers")

WEIGHT_ONLY = ["w4a16", "nvfp4a16", "mxfp4a16"]
WITH_ACTIVATIONS = ["w8a8", "fp8", "fp8-block", "nvfp4", "mxfp4"]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "use_cache": False}
MIXTURE = {"num_experts_per_tok": 2}
KINDS = {
    "dense": ("LlamaConfig", {}),
    "tied": ("LlamaConfig", {"tie_word_embeddings": True}),
    "biased": ("LlamaConfig", {"attention_bias": True, "mlp_bias": True}),
    "mixture": ("Qwen3MoeConfig", MIXTURE | {"num_experts": 4, "moe_intermediate_size": 128}),
    "renamed mixture": ("MixtralConfig", MIXTURE | {"num_local_experts": 3}),
    "transposed mixture": ("GptOssConfig", MIXTURE | {"num_local_experts": 3}),
}


def build(kind="dense", dtype=torch.float32, device="cpu", **options):
    name, settings = KINDS[kind]
    config = getattr(transformers, name)(**SIZES | settings | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():  # so that no bias is 0, and no two tensors share a largest magnitude
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05 * torch.rand(()))
    return model.to(device)


def tokens(device="cpu", seed=1):
    return torch.randint(96, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)


def logits(model):
    with torch.no_grad():
        return model.eval()(tokens(next(model.parameters()).device)).logits


def loss_of(model, seed=1):
    batch = tokens(next(model.parameters()).device, seed)
    return model(batch, labels=batch).loss


def gradients(model):
    model.zero_grad()
    loss_of(model.train()).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def with_lora(model, **options):
    """Its adapters change something from the start."""
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "v_proj", "o_proj"] + ["up_proj"] * (
        not hasattr(model.config, "num_experts_per_tok")
    )
    settings = {"r": 4, "lora_alpha": 6, "target_modules": targets} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name or "modules_to_save" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@torch.no_grad()
def rounded_copy(model, recipe):
    """A stock model whose weights the public function has rounded."""
    result, scheme, before = copy.deepcopy(model), NAMED[recipe].weights, model.state_dict()
    for name, weight in result.named_parameters():
        if "proj" not in name or name.endswith("bias"):
            continue
        amax, dim = None, -2 if weight.ndim == 3 and model.config.model_type == "gpt_oss" else -1
        if recipe.startswith("nvfp4") and weight.ndim == 3:
            amax = weight.abs().amax((1, 2))
        elif recipe.startswith("nvfp4"):
            path, own, _ = name.rsplit(".", 2)
            fused = next(
                (g for g in (["q", "k", "v"], ["gate", "up"]) if own[:-5] in g), [own[:-5]]
            )
            amax = max(before[f"{path}.{other}_proj.weight"].abs().max() for other in fused)
        weight.copy_(dynamic_fake_quantize(weight, scheme, dim=dim, amax=amax))
    return result
