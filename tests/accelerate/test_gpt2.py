"""GPT-2 with our layer norm and fake-quantized weights, against the same model on torch's ops."""

import copy
import os

import pytest
import torch
from helpers import downloaded
from torch.nn.utils import parametrize

import torch_ops

transformers = pytest.importorskip("transformers")

# A name on huggingface.co, or a folder.
CHECKPOINT = os.environ.get("TORCH_OPS_TEST_GPT2", "openai-community/gpt2")
# The opening of Jane Austen's Pride and Prejudice (1813), which is in the public domain.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be on "
    "his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding families, that he is considered the rightful property of some one or other of "
    "their daughters."
)


class Int8Weight(torch.nn.Module):
    """Quantizes each output channel, which is a column in GPT-2's Conv1D."""

    def __init__(self, library):
        super().__init__()
        self.quantize = library.fake_quantize_per_channel_affine

    def forward(self, weight):
        # A little under the largest value, so that some gradients are cut off.
        scale = weight.detach().abs().amax(0) / 130
        return self.quantize(
            weight, scale, torch.zeros_like(scale, dtype=torch.int32), 1, -128, 127
        )


def run_on(library, model, tokens):
    model = copy.deepcopy(model).eval()
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.LayerNorm):
            norm = library.nn.LayerNorm(module.normalized_shape, module.eps, device=tokens.device)
            norm.load_state_dict(module.state_dict())
            model.set_submodule(name, norm)
        elif isinstance(module, transformers.pytorch_utils.Conv1D):
            parametrize.register_parametrization(module, "weight", Int8Weight(library))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        output = model(tokens, labels=tokens)
        output.loss.backward()
    calls = {e.key: e.count for e in profiler.key_averages() if e.key.startswith("torch_ops::")}
    return output, {name: p.grad for name, p in model.named_parameters()}, calls


def compare(model, tokens):
    """Returns the loss."""
    ours, our_grads, calls = run_on(torch_ops, model, tokens)
    stock, stock_grads, _ = run_on(torch, model, tokens)
    norms, weights = 2 * model.config.n_layer + 1, 4 * model.config.n_layer
    assert calls == {
        "torch_ops::_norm_into": norms,
        "torch_ops::_norm_backward_into": norms,
        "torch_ops::_fake_quantize_into": weights,
        "torch_ops::_fake_quantize_backward_into": weights,
    }
    torch.testing.assert_close(ours.logits, stock.logits, rtol=1e-5, atol=1e-3)
    torch.testing.assert_close(ours.loss, stock.loss, rtol=1e-5, atol=0)
    assert our_grads.keys() == stock_grads.keys()
    for name, expected in stock_grads.items():
        assert (our_grads[name] - expected).norm() <= 2e-4 * expected.norm(), name
    return ours.loss.item()


@pytest.fixture(scope="module")
def pretrained():
    model = downloaded(
        transformers.GPT2LMHeadModel.from_pretrained, CHECKPOINT, dtype=torch.float32
    )
    tokenizer = downloaded(transformers.AutoTokenizer.from_pretrained, CHECKPOINT)
    return model, tokenizer(TEXT, return_tensors="pt").input_ids


@pytest.mark.download
def test_pretrained(device, pretrained):
    model, tokens = pretrained
    loss = compare(model.to(device), tokens.to(device))
    assert loss < 4.5, "the quantized model should still read English"


def test_random_weights(device):
    """The same comparison for machines that cannot download the model."""
    config = transformers.GPT2Config(vocab_size=256, n_layer=2, bos_token_id=0, eos_token_id=0)
    tokens = torch.tensor([list(TEXT.encode())], device=device)
    assert compare(transformers.GPT2LMHeadModel(config).to(device), tokens) > 0
