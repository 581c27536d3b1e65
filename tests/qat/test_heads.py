"""Output layers: which they are, and how the fused losses of TRL and Liger round them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from architectures import tiny
from qat_helpers import assert_equal, build, export, gradients, load, loss_of, tokens, with_lora
from torch.nn.functional import cross_entropy, linear

import torch_ops
from torch_ops import qat
from torch_ops.qat.predicting import Predictor

RULES = {"lm_head": "w4a16", "*": "w4a16"}


def with_fused_loss(model):
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(inner)
    return model.train()


def fused_loss(model):
    return model(tokens(), labels=tokens(), fused_lm_head=True).loss


def assert_trains_as_with_its_own_loss(model, loss=fused_loss, wrap=lambda model: model):
    expected, expected_loss = gradients(model), loss_of(model)
    called = wrap(model)
    for _ in range(4):  # The guard would have raised by the last.
        model.zero_grad()
        (found := loss(called)).backward()
    torch.testing.assert_close(found, expected_loss)
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(grads, expected)


@pytest.mark.parametrize(
    ("model_type", "head"),
    [("bert", "cls.predictions.decoder"), ("xlm", "pred_layer.proj"), ("albert", "decoder")],
)
def test_an_output_layer_inside_a_larger_head(tmp_path, model_type, head):
    stock = tiny(model_type, tie_word_embeddings=False)
    report = torch_ops.report(qat.prepare(copy.deepcopy(stock), "w4a16"))
    (key,) = [key for key in report.unquantized if key.endswith(f"{head}.weight")]
    assert report.unquantized[key] == "it is the output layer"

    model = qat.prepare(stock, {head: "w8a16", "*": "w4a16"}).train()
    assert {*torch_ops.report(model).quantized} == {*report.quantized, key}
    for _ in range(4):
        model(tokens())
    export(model, tmp_path)
    assert_equal(load(tmp_path, type(model))(tokens()).logits, model.eval()(tokens()).logits)
    with pytest.raises(RuntimeError, match="the loss never calls it"):
        for _ in range(3):
            model.train().base_model(tokens())


@pytest.mark.parametrize("kind", ["dense", "tied"])
@pytest.mark.parametrize("recipe", ["w3a16", "nvfp4a16"])
def test_trls_loss_trains_the_rounded_head(kind, recipe):
    model = qat.prepare(build(kind), {"lm_head": recipe, "*": "w4a16"})
    for form in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        assert_trains_as_with_its_own_loss(with_fused_loss(form))
    qat.set_enabled(model, False)
    torch.testing.assert_close(fused_loss(model), loss_of(model))


@pytest.mark.parametrize("order", ["adapter first", "prepare first"])
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_trls_loss_with_lora(order, saved):
    steps = [lambda m: with_lora(m, task_type="CAUSAL_LM", modules_to_save=saved)]
    steps.insert(order == "adapter first", lambda m: qat.prepare(m, RULES))
    model = steps[1](steps[0](build()))
    assert_trains_as_with_its_own_loss(with_fused_loss(model))


def test_trls_loss_with_the_scales_of_a_checkpoint(tmp_path):
    export(qat.prepare(build(), RULES | {"lm_head": "w2a16"}), tmp_path)
    (tmp_path / "torch_ops_qat.json").unlink()  # It now passes for another tool's.
    model = qat.load(tmp_path)
    assert not qat.layers.preparation_of(model.lm_head).weights["weight"].derives_scales
    model.lm_head.weight.detach().mul_(1.2)
    assert_trains_as_with_its_own_loss(with_fused_loss(model))


@pytest.mark.versioned
def test_a_compiled_fused_loss(fresh_compiler):
    model = with_fused_loss(qat.prepare(build(num_hidden_layers=1), RULES))
    assert_trains_as_with_its_own_loss(model, wrap=torch.compile(backend="eager"))


def test_a_model_that_reads_the_dtype_of_its_head_compiles_whole(fresh_compiler):
    model = qat.prepare(tiny("mamba2", torch.float32, use_cache=False), {"lm_head": "w4a16"})
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_equal(compiled(tokens()).logits, model(tokens()).logits)


def test_ligers_forward(device, monkeypatch):
    llama = pytest.importorskip("liger_kernel.transformers.model.llama")

    def in_torch(hidden_states, lm_head_weight, labels, **_):
        logits = linear(hidden_states, lm_head_weight)
        return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    if torch.device(device).type == "cpu":  # Its kernel needs a GPU.
        monkeypatch.setattr(llama, "LigerForCausalLMLoss", in_torch)
    model, batch = qat.prepare(build(device=device), RULES), tokens(device)

    def loss(model):
        output = model(batch, labels=batch, skip_logits=True)
        assert output.logits is None
        return output.loss

    stock = model.forward
    liger = llama.lce_forward.__get__(model)
    model.forward = lambda *args, **kwargs: (liger if "skip_logits" in kwargs else stock)(
        *args, **kwargs
    )
    assert_trains_as_with_its_own_loss(model, loss)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_distillation_rounds_the_head_once_and_before_autocast(dtype):
    model = qat.prepare(build(), {"lm_head": "w2a16"})
    with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
        found = Predictor().predict(model, {"input_ids": tokens()}).weight
    assert_equal(found, qat.bake(model).lm_head.weight.to(dtype))


def test_an_offloaded_head(tmp_path):
    build().save_pretrained(tmp_path)
    expected = loss_of(qat.prepare(load(tmp_path), RULES))
    places = {"model": "cpu", "lm_head": "disk"}
    model = qat.prepare(load(tmp_path, device_map=places, offload_folder=tmp_path / "off"), RULES)
    for loss in (fused_loss, loss_of, fused_loss):
        torch.testing.assert_close(loss(with_fused_loss(model)), expected)
    assert model.lm_head.weight.is_meta


def test_the_weight_is_the_parameter_in_other_threads_and_after_an_interrupt():
    model = qat.prepare(build(), RULES)
    parameter, seen = model.lm_head.weight, []

    def forward(batch):
        model.model(batch)
        with ThreadPoolExecutor() as pool:
            seen.extend([model.lm_head.weight, pool.submit(lambda: model.lm_head.weight).result()])
        raise KeyboardInterrupt

    model.forward = forward
    with pytest.raises(KeyboardInterrupt):
        model(tokens())
    assert seen[1] is parameter and model.lm_head.weight is parameter
    assert_equal(seen[0], qat.bake(model).lm_head.weight)
    assert type(model).__call__ is torch.nn.Module.__call__


@pytest.mark.parametrize("cause", ["activations", "adapter", "no call"])
def test_a_loss_cannot_bypass_what_is_not_lent(cause):
    model = qat.prepare(build(), {"lm_head": "w8a8" if cause == "activations" else "w4a16"})
    if cause == "adapter":
        model = with_lora(model, target_modules=["lm_head"])
    model = with_fused_loss(model)
    for _ in range(4):
        loss_of(model)
    with pytest.raises(RuntimeError, match="the loss never calls it"):
        for _ in range(3):
            fused_loss(model.forward if cause == "no call" else model)
