"""`qat.compare`, against the definitions in float64."""

import copy

import pytest
import torch
from distillation_helpers import ENDINGS, divergences, padded_batch, peaked
from qat_helpers import build, load, tokens, transformers, with_lora

import torch_ops
from torch_ops import qat
from torch_ops.qat import divergence, layers


@pytest.mark.parametrize("name", ENDINGS)
def test_the_figures_follow_their_definitions(name, device, monkeypatch):
    monkeypatch.setattr(divergence, "LOGITS_IN_A_CHUNK", 5 * 96)
    original = ENDINGS[name]().to(device).eval()
    model = qat.prepare(copy.deepcopy(original), "w3a16")
    (batch, counts), plain = padded_batch(device), {"input_ids": tokens(device)}
    result = qat.compare(model, original, iter([batch, {"input_ids": tokens()}]))

    def both(function):
        values = torch.cat([function(batch)[counts], function(plain).flatten()])
        return values.cpu().double().mean()

    def logits(each, batch):
        return each(batch["input_ids"], attention_mask=batch.get("attention_mask")).logits[:, :-1]

    def perplexity(each):
        def surprise(batch):
            chances = logits(each, batch).double().log_softmax(-1)
            return -chances.gather(-1, batch["input_ids"][:, 1:, None])[..., 0]

        return both(surprise).exp().item()

    agreement = both(lambda b: logits(model, b).argmax(-1) == logits(original, b).argmax(-1))
    assert result.kl == pytest.approx(both(lambda b: divergences(model, original, b)).item(), 1e-3)
    assert result.top1 == agreement.item() < 1
    assert result.perplexity == pytest.approx((perplexity(model), perplexity(original)), 1e-5)
    assert result.tokens == counts.sum() + 16
    assert qat.compare(model, batches=[batch, plain]) == result


@pytest.mark.parametrize("kind", ["dense", "mixture", "lora", "accelerated"])
def test_each_layer_is_charged_with_about_what_it_causes_alone(kind):
    model = peaked(build("mixture" if kind == "mixture" else "dense", num_hidden_layers=1))
    recipes = {"lm_head": "w4a16", "embed_tokens": "w8a16", "o_proj": "w3a16", "*": "w8a16"}
    model = qat.prepare(with_lora(model) if kind == "lora" else model, recipes)
    model = torch_ops.accelerate(model) if kind == "accelerated" else model
    batches = [{"input_ids": torch.randint(96, (16, 32))}]
    with torch.inference_mode():
        result = qat.compare(model, batches=batches)
    alone = {}
    for layer, preparation in layers.prepared_in(model):
        qat.set_enabled(model, False)
        qat.set_enabled(layer, True)
        alone[preparation.name] = qat.compare(model, batches=batches).kl
    assert [*result.layers][:2] == sorted(alone, key=alone.get, reverse=True)[:2]
    assert result.layers == pytest.approx(alone, rel=0.25, abs=0.02 * result.kl)
    assert sum(result.layers.values()) == pytest.approx(result.kl, rel=0.15)
    assert f"  {next(iter(result.layers))}  " in str(result).splitlines()[6]


def test_it_samples_its_own_text_and_changes_nothing():
    model = qat.prepare(build(attention_dropout=0.5, max_position_embeddings=8), "nvfp4").train()
    model(tokens())
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = qat.compare(model)
    assert result.tokens == 32 * 7 and result.kl > 0 and result == qat.compare(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and all(m.training for m in model.modules())
    assert all(p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks or "forward" in vars(m) for m in model.modules())


def test_a_loaded_export_compares_like_the_model_that_it_came_from(tmp_path):
    pytest.importorskip("compressed_tensors")
    original, batches = build(dtype=torch.bfloat16), [{"input_ids": tokens()}]
    original.save_pretrained(tmp_path / "original")
    model = qat.prepare(load(tmp_path / "original"), "w4a16")
    qat.export(model, tmp_path / "out")
    served = qat.compare(load(tmp_path / "out"), load(tmp_path / "original"), batches)
    assert served.kl == qat.compare(model, batches=batches).kl > 0
    assert not served.layers and "layers" not in str(served)


def test_an_offloaded_model_is_measured(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, batches = qat.prepare(build(), "w4a16"), [{"input_ids": tokens()}]
    expected = qat.compare(model, batches=batches).kl
    offloaded = accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert qat.compare(offloaded, batches=batches).kl == pytest.approx(expected, 1e-4)


def test_bad_input_is_explained():
    model, batch = qat.prepare(build(), "w4a16"), {"input_ids": tokens()}
    encoder = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, vocab_size=96)
    for arguments, kind, message in (
        ((build(),), ValueError, "model is not prepared: pass the original"),
        ((transformers.BertForMaskedLM(encoder),), TypeError, "model must be a causal language"),
        ((model, [batch]), TypeError, "original must be a causal language"),
        ((model, None, batch), TypeError, "batches must be an iterable of dicts"),
        ((model, None, [tokens()]), TypeError, "batches must be an iterable of dicts"),
        ((model, None, []), ValueError, "no token to predict"),
        ((model, None, [{"input_ids": tokens()[:, :1]}]), ValueError, "no token to predict"),
        ((model, build(vocab_size=99), [batch]), ValueError, "need the same vocabulary"),
    ):
        with pytest.raises(kind, match=message):
            qat.compare(*arguments)
    assert not any("forward" in vars(module) for module in model.modules())
