"""A causal language model samples its own text."""

import copy

import pytest
import torch
from qat_helpers import assert_equal, build, gpt2_or_falcon, transformers, with_lora

from torch_ops import qat
from torch_ops.qat import layers
from torch_ops.qat.sampling import sampled_batches, sampled_rows


def mamba():
    config = transformers.MambaConfig(vocab_size=96, hidden_size=32, num_hidden_layers=2)
    return transformers.MambaForCausalLM(config)


MODELS = {
    "llama": build,
    "mixture": lambda: build("mixture"),
    "gpt2": lambda: gpt2_or_falcon("gpt2"),
    "lora": lambda: with_lora(build()),
    "mamba": mamba,
}


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.parametrize("name", MODELS)
def test_each_token_is_the_one_that_its_draw_picks_from_the_whole_row_before_it(name, noise):
    model = MODELS[name]()
    tokens = sampled_rows(model, 5, 11, seed=3, noise=noise, at_once=2)
    draws = torch.rand(5, 11, generator=torch.Generator().manual_seed(3))[:, 1:]
    chances = model.eval()(tokens).logits[:, :-1].double().softmax(-1)
    chances = (1 - noise) * chances + noise / chances.shape[-1]
    upper = chances.cumsum(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    lower = upper - chances.gather(-1, tokens[:, 1:, None])[..., 0]
    assert ((lower - 1e-5 <= draws) & (draws <= upper + 1e-5)).all()


def test_it_samples_unrounded_and_leaves_everything_as_it_was():
    stock = build(attention_dropout=0.5)
    model = qat.prepare(copy.deepcopy(stock), "w2a16").train()
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=list(range(96)))
    model.model.layers[0].eval()
    qat.set_enabled(model.model.layers[1].mlp, False)

    def state():
        switches = [preparation.enabled for _, preparation in layers.prepared_in(model)]
        return switches, [m.training for m in model.modules()], torch.get_rng_state().tolist()

    before = state()
    tokens = sampled_rows(model, 6, 9, seed=0)
    assert state() == before
    assert_equal(tokens, sampled_rows(stock, 6, 9, seed=0))
    assert not torch.equal(tokens, sampled_rows(stock, 6, 9, seed=1))


def test_the_batches_fit_the_model(device):
    model = build(max_position_embeddings=16, device=device)
    batches = sampled_batches(model, 130, 40, seed=0)
    assert [model(**batch).logits.shape for batch in batches] == [(128, 16, 96), (2, 16, 96)]


def test_a_model_that_cannot_sample_is_refused():
    for model in (torch.nn.Linear(4, 4), build().model):
        with pytest.raises(ValueError, match=r"only a causal language model.*pass batches"):
            sampled_batches(model, 1, 4, seed=0)
    model = build()
    model.lm_head.weight.detach().fill_(torch.nan)
    with pytest.raises(ValueError, match="logits hold NaN"):
        sampled_batches(model, 1, 4, seed=0)
