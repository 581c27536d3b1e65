"""Small models of transformers, and what rounding their weights should give."""

import copy
import math
import warnings

import pytest
import torch

from torch_ops import dynamic_fake_quantize, qat, schemes
from torch_ops.qat import keeping
from torch_ops.qat.recipes import NAMED

transformers = pytest.importorskip("transformers")

WEIGHT_ONLY = ["w2a16", "w3a16", "w4a16", "w8a16", "nvfp4a16", "mxfp4a16"]
WITH_ACTIVATIONS = ["w4a8", "w4afp8", "w8a8", "fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4"]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "use_cache": False}
MIXTURE = {"num_experts_per_tok": 2}
TOKENS = 5  # that `generate` appends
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


def gpt2_or_falcon(name, dtype=torch.float32):
    sizes = {"hidden_size": 96, "num_attention_heads": 3, "num_hidden_layers": 2, "vocab_size": 96}
    options = {"bias": True} if name == "falcon" else {}
    config = transformers.AutoConfig.for_model(
        name, bos_token_id=1, eos_token_id=1, **sizes | options
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter) * 0.02)
    return model


def tokens(device="cpu", seed=1):
    return torch.randint(96, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)


def logits(model):
    with torch.no_grad():
        model.eval()  # which a DeepSpeed engine does not return itself from
        return model(tokens(next(model.parameters()).device)).logits


def generate(model, **options):
    """Returns the logits of each step."""
    prompt = tokens(next(model.parameters()).device)
    prompt = prompt.cpu() if prompt.is_meta else prompt
    torch.manual_seed(0)
    settings = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    settings |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(
        prompt, attention_mask=torch.ones_like(prompt), **settings | options
    ).logits


def without_copies(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keeping, "tensors_of", lambda holder, x: None)
        return generate(model, **options)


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


def power_amax(tensor, headroom):
    """The least amax that covers the tensor and makes NVFP4's tensor scale a power of two."""
    exponent = math.ceil(math.log2(tensor.abs().max().item() / 2688))
    return torch.tensor(2688 * 2.0**exponent * headroom, device=tensor.device)


def rounded(tensor, scheme, headroom, dim=-1):
    """As a prepared layer rounds it, by the public function. A weight has a headroom of 16."""
    amax = None
    if scheme in (schemes.NVFP4(), schemes.NVFP4(search=True)):
        is_stack = headroom > 1 and tensor.ndim == 3
        amax = torch.stack([power_amax(t, headroom) for t in (tensor if is_stack else [tensor])])
    return dynamic_fake_quantize(tensor, scheme, dim=dim, amax=amax)


@torch.no_grad()
def rounded_copy(model, recipe):
    """A stock model whose weights the public function has rounded."""
    result = copy.deepcopy(model)
    for name, weight in result.named_parameters():
        if "proj" in name and not name.endswith("bias"):
            dim = -2 if weight.ndim == 3 and model.config.model_type == "gpt_oss" else -1
            weight.copy_(rounded(weight, NAMED[recipe].weights, 16, dim))
    return result


def export(model, folder):
    """Returns what the export warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qat.export(model, folder)
    return [str(w.message) for w in caught if str(w.message).startswith("torch_ops")]


def load(folder, kind=None, **options):
    kind = kind or transformers.AutoModelForCausalLM
    model, found = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not found["missing_keys"] and not found["mismatched_keys"]
    return model


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def sd3():
    """Returns a tiny diffusion transformer, and a function that gives such a model's output."""
    widths = ("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim")
    sizes = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 8}
    kind = pytest.importorskip("diffusers").SD3Transformer2DModel
    model = kind(**sizes, **dict.fromkeys(widths, 32), pos_embed_max_size=8)
    inputs = torch.randn(2, 16, 8, 8), torch.randn(2, 5, 32), torch.randn(2, 32), torch.ones(2)
    return model.eval(), torch.no_grad()(lambda model: model(*inputs).sample)


def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "few", "words"]
    return transformers.BertTokenizer({word: index for index, word in enumerate(words)})


def sentence_transformer(folder):
    """A tiny BERT, its pooling and a dense layer."""
    library = pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    model = library.SentenceTransformer(str(folder), device="cpu")
    return model.append(library.sentence_transformer.modules.Dense(32, 8))
