"""`calibrate` measures each weight's inputs, and what it finds stays with the model."""

import collections
import copy
import functools
import io
import warnings

import pytest
import torch
from qat_helpers import (
    assert_equal,
    build,
    contents,
    export,
    gpt2_or_falcon,
    gradients,
    load,
    logits,
    power_amax,
    sd3,
    tokens,
    transformers,
    with_lora,
)
from torch import nn
from torch.nn.functional import linear

from torch_ops import dynamic_fake_quantize, qat, report, schemes
from torch_ops.qat import sampling

INT4 = qat.Recipe(schemes.SymmetricInt(4, group_size=32, scale_dtype=torch.bfloat16, search=True))
NVFP4 = qat.Recipe(schemes.NVFP4(search=True), schemes.NVFP4())
RECIPES = {"int4": INT4, "nvfp4": qat.Recipe(NVFP4.weights)}
RECIPES["mxfp4"] = qat.Recipe(schemes.MX(search=True))
BATCHES = [{"input_ids": tokens(seed=seed)} for seed in (2, 3)]


def llama4():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "intermediate_size_mlp": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = transformers.Llama4TextConfig(
        vocab_size=96, num_hidden_layers=1, num_local_experts=3, pad_token_id=0, **sizes
    )
    return transformers.Llama4ForCausalLM(config)


def make(kind, **options):
    if kind == "llama4":
        return llama4()
    return gpt2_or_falcon(kind) if kind in ("gpt2", "falcon") else build(kind, **options)


def calibrated(kind="dense", recipe=INT4, **options):
    return qat.calibrate(qat.prepare(make(kind, **options), recipe), BATCHES)


def importances(model):
    return {key: value for key, value in model.state_dict().items() if key.endswith("importance")}


def assert_close(found, expected):
    assert expected
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0, check_dtype=False)


def uneven(*shape):
    """Inputs whose sizes differ so much that they decide many scales."""
    return torch.randn(shape) * torch.randn(shape[-1]).mul(2).exp()


class Products(torch.overrides.TorchFunctionMode):
    """Notes what a stock model multiplies each of its matrices by, one expert at a time."""

    def __init__(self, model):
        super().__init__()
        self.inputs, self.names = collections.defaultdict(list), {}
        for name, weight in model.named_parameters():
            for expert, matrix in enumerate(weight) if weight.ndim == 3 else [(None, weight)]:
                self.names[matrix.data_ptr()] = name, expert

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("linear", "matmul", "addmm", "bmm"):
            x, weight = args[function.__name__ == "addmm" :][:2]
            for rows, matrix in zip(x, weight, strict=True) if weight.ndim == 3 else [(x, weight)]:
                rows = rows.reshape(-1, rows.shape[-1]).double()
                rows = rows[rows.any(-1)] if weight.ndim == 3 else rows  # Llama 4's router zeroes.
                self.inputs[self.names.get(matrix.data_ptr())].append(rows)
        return function(*args, **kwargs or {})


@torch.no_grad()
def mean_squares(stock, batches, like):
    """Computes the importances that `like` has, in float64."""
    stock.config._experts_implementation = "eager"
    with Products(stock) as products:
        for batch in batches:
            stock.eval()(**batch)
    found = {key: torch.ones_like(value, dtype=torch.float64) for key, value in like.items()}
    for (name, expert), inputs in filter(lambda item: item[0], products.inputs.items()):
        layer, _, weight = name.rpartition(".")
        key = f"{layer}.{'inner' if weight == 'down_proj' else 'input'}_importance"
        if key in found and len(torch.cat(inputs)):
            found[key][... if expert is None else expert] = torch.cat(inputs).square().mean(0)
    return found


KINDS = ["dense", "gpt2", "falcon", "mixture", "transposed mixture", "llama4"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_importance_is_the_mean_square_of_the_unrounded_inputs(kind):
    stock = make(kind)
    model = qat.prepare(copy.deepcopy(stock), INT4).train()
    assert not importances(model)
    found = importances(qat.calibrate(model, iter(BATCHES)))
    assert len(found) == len(report(model).quantized)
    assert all(each.dtype is torch.float32 for each in found.values())
    assert_close(found, mean_squares(stock, BATCHES, found))
    assert all(module.training for module in model.modules())
    assert_equal(importances(qat.calibrate(model, BATCHES)), found)


def test_an_expert_without_tokens_stays_as_it_was():
    model, one = qat.prepare(build("mixture"), INT4), [tokens()[:1, :1]]
    experts = qat.calibrate(model, one).model.layers[0].mlp.experts
    is_unused = (experts.input_importance == 1).all(-1)
    assert is_unused.sum() == 2 and (experts.inner_importance == 1).all(-1).equal(is_unused)
    before = qat.calibrate(model, BATCHES).model.layers[0].mlp.experts.input_importance
    qat.calibrate(model, one)
    assert (experts.input_importance == before).all(-1).equal(is_unused)


@pytest.mark.parametrize("kind", ["dense", "gpt2", "mixture", "llama4"])
def test_padding_does_not_count(kind):
    model, rows = qat.prepare(make(kind), INT4), tokens()
    expected = importances(qat.calibrate(model, [rows[:1], rows[1:, :4]]))
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    batch = transformers.BatchEncoding({"input_ids": rows, "attention_mask": mask.long()})
    assert_close(importances(qat.calibrate(model, [batch])), expected)


def test_an_encoder_and_a_decoder_each_have_their_own_padding():
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=64, num_heads=2)
    config.num_layers = config.num_decoder_layers = 1
    model = transformers.T5ForConditionalGeneration(config)
    qat.prepare(model, {"*": INT4, "lm_head": INT4})
    source, target, lengths = tokens(), tokens(seed=2), [(9, 3), (4, 7)]
    alone = [
        {"input_ids": source[None, row, :first], "decoder_input_ids": target[None, row, :second]}
        for row, (first, second) in enumerate(lengths)
    ]
    expected = importances(qat.calibrate(model, alone))
    masks = torch.arange(9) < torch.tensor(lengths).T[..., None]
    batch = {"input_ids": source, "decoder_input_ids": target}
    batch |= {"attention_mask": masks[0], "decoder_attention_mask": masks[1]}
    assert_close(importances(qat.calibrate(model, [batch])), expected)


def test_a_language_model_samples_its_own_text():
    model = qat.prepare(build(num_hidden_layers=1, max_position_embeddings=8), INT4)
    state = torch.get_rng_state()
    found = importances(qat.calibrate(model))
    assert torch.get_rng_state().equal(state)
    text = sampling.sampled_batches(model, 64, 8, seed=0)
    assert found
    assert_equal(importances(qat.calibrate(model, text)), found)


def test_the_ranges_of_activations_let_an_untrained_model_be_exported(tmp_path):
    layer, batches = qat.prepare(nn.Linear(64, 8), NVFP4), [uneven(3, 64), uneven(3, 64) * 100]
    layer(batches[1] * 1000)
    qat.calibrate(layer, batches)
    assert layer.input_amax == power_amax(torch.cat(batches), 1)
    model = calibrated("mixture", qat.Recipe(schemes.NVFP4(), schemes.NVFP4()))
    assert not importances(model)
    assert all(value > 0 for key, value in model.state_dict().items() if key.endswith("amax"))
    assert not [note for note in export(model, tmp_path) if "no batch" in note]


@pytest.mark.versioned
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_layer_rounds_by_its_importance_in_both_passes(recipe, device):
    layer, x = qat.prepare(nn.Linear(96, 37), recipe), uneven(50, 96)
    nn.init.normal_(layer.weight)
    exact, uniform = linear(x, layer.weight, layer.bias), layer(x)
    qat.calibrate(layer.to(device), [x])
    assert (layer.cpu()(x) - exact).norm() < (uniform - exact).norm()
    layer, x = layer.to(device), x.to(device).requires_grad_()
    amax = power_amax(layer.weight, 16) if recipe is RECIPES["nvfp4"] else None
    options = {"amax": amax, "importance": layer.input_importance}
    weight = dynamic_fake_quantize(layer.weight, recipe.weights, **options)
    expected, found = linear(x, weight, layer.bias), layer(x)
    assert_equal(found, expected)
    qat.calibrate(layer, [uneven(5, 96)])  # The backward pass must not go by this.
    grads = [torch.autograd.grad(y.square().sum(), (x, layer.weight)) for y in (found, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("kind", ["mixture", "transposed mixture"])
def test_each_expert_is_rounded_by_its_own_importance(kind):
    model = calibrated(kind)
    experts, dim = model.model.layers[0].mlp.experts, -1 if kind == "mixture" else -2
    pairs = zip(experts.down_proj.detach(), experts.inner_importance, strict=True)
    expected = [dynamic_fake_quantize(w, INT4.weights, dim=dim, importance=i) for w, i in pairs]
    qat.bake(model)
    assert_equal(experts.down_proj.detach(), torch.stack(expected))


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (None, ValueError, "only a causal language model can sample its own text: pass batches"),
        ([], ValueError, "batches is empty"),
        (torch.ones(2, 64), TypeError, "batches must be a list"),
        ({"input": torch.ones(2, 64)}, TypeError, "batches must be a list"),
        (3, TypeError, "batches must be a list"),
        (["some text"], TypeError, "each of batches must be"),
        ([torch.ones(2, 64), torch.full((2, 64), torch.nan)], ValueError, "0: .* NaN"),
        ([torch.ones(2, 64), torch.ones(2, 48)], RuntimeError, "cannot run batch 1 of batches"),
    ],
)
def test_bad_batches_change_nothing(batches, error, message):
    model, x = qat.prepare(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), NVFP4), uneven(4, 64)
    qat.set_enabled(qat.calibrate(model, [x]).eval()[1], False)
    state, output = copy.deepcopy(model.state_dict()), model(x)
    with pytest.raises(error, match=message):
        qat.calibrate(model, batches)
    assert_equal(model.state_dict(), state)
    assert_equal(model(x), output)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_model_must_be_prepared_but_need_not_search():
    with pytest.raises(ValueError, match="calibrate: model is not prepared"):
        qat.calibrate(nn.Linear(64, 8), [torch.ones(64)])
    layer = qat.prepare(nn.Linear(64, 8), "fp8")
    assert not importances(qat.calibrate(layer, [torch.ones(64)]))
    assert not importances(calibrated(recipe="q4_0"))


@pytest.mark.versioned
def test_importances_survive_copies_casts_and_the_meta_device():
    def fresh():
        return qat.prepare(nn.Sequential(nn.Linear(64, 8)), INT4)

    model, x = fresh(), uneven(4, 64)
    uncalibrated = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        qat.calibrate(model, [(x,)])
    expected, state = model(x), model.state_dict()
    torch.save(model, file := io.BytesIO())
    with torch.device("meta"):
        empty, assigned = fresh(), fresh()
    loaded = fresh(), empty.to_empty(device="cpu")
    for each in loaded:
        each.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    emptied = copy.deepcopy(model).to("meta")
    assert emptied(x.to("meta")).shape == expected.shape
    emptied.to_empty(device="cpu").load_state_dict(uncalibrated)
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (*loaded, assigned, emptied, unpickled, copy.deepcopy(model)):
        assert_equal(each(x), expected)
    assert_equal(torch.func.functional_call(other := fresh(), state, x), expected)
    assert not importances(other)
    other.load_state_dict(uncalibrated)
    assert not other(x).equal(expected)
    kept = copy.deepcopy(importances(model))
    assert_equal(importances(model.half().double()), kept)


@pytest.mark.parametrize("value", [torch.ones(32), -torch.ones(64), torch.ones(64) / 0])
def test_a_state_dict_with_a_bad_importance_is_refused(value):
    layer = qat.prepare(nn.Linear(64, 8), INT4)
    with pytest.raises(RuntimeError, match=r"input_importance (is not a tensor of|has values)"):
        layer.load_state_dict(layer.state_dict() | {"input_importance": value})
    assert layer.input_importance is None


@pytest.mark.versioned
def test_a_compiled_model_follows_each_calibration():
    model, x = qat.prepare(nn.Sequential(nn.Linear(64, 8)), INT4), uneven(4, 64).requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    outputs = [compiled(x)]
    for _ in range(2):
        qat.calibrate(compiled, [uneven(4, 64)])
        pair = compiled(x), model(x)
        assert_equal(*pair)
        assert_equal(*(torch.autograd.grad(y.sum(), x) for y in pair))
        assert not outputs[-1].equal(pair[0])
        outputs.append(pair[0])


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *(("mixture", recipe) for recipe in RECIPES),
        *((kind, "int4") for kind in ("gpt2", "renamed mixture", "llama4")),
    ],
)
def test_checkpoints_exports_and_baking_give_what_was_trained(tmp_path, kind, recipe):
    model = qat.calibrate(qat.prepare(make(kind).bfloat16(), RECIPES[recipe]), BATCHES)
    expected = logits(model)
    model.save_pretrained(tmp_path / "saved")
    resumed = qat.load(tmp_path / "saved")
    assert_equal(importances(resumed), importances(model))
    export(resumed, tmp_path / "out")
    assert_equal(logits(load(tmp_path / "out")), logits(resumed))
    assert_equal(logits(qat.load(tmp_path / "out")), logits(resumed))
    assert not any(b"_importance" in file for file in contents(tmp_path / "out").values())
    assert not importances(load(tmp_path / "saved"))
    assert_equal(logits(qat.bake(model)), expected)
    assert not importances(model)


def test_a_tied_embedding_follows_the_output_layer_and_stays_tied():
    model = calibrated("tied", dict.fromkeys(["*", "embed_tokens", "lm_head"], INT4))
    assert_equal(model.model.embed_tokens.input_importance, model.lm_head.input_importance)
    expected = logits(model)
    assert_equal(logits(qat.bake(model)), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("order", ["lora first", "calibrate first", "lora between"])
def test_an_adapter_brings_its_importances(tmp_path, order):
    peft = pytest.importorskip("peft")
    build("mixture").save_pretrained(tmp_path / "base")
    add = functools.partial(with_lora, modules_to_save=["k_proj"], use_dora=True)
    steps = [lambda m: qat.prepare(m, INT4), lambda m: qat.calibrate(m, BATCHES)]
    steps.insert(["lora first", "lora between", "calibrate first"].index(order), add)
    model = functools.reduce(lambda m, step: step(m), steps, load(tmp_path / "base"))
    assert gradients(model)
    model.save_pretrained(tmp_path / "adapter")
    base = qat.prepare(load(tmp_path / "base"), INT4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        by_peft = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    for each in (by_peft, qat.load(tmp_path / "adapter")):
        assert_equal(logits(each), logits(model))
    export(model, tmp_path / "out")
    assert_equal(logits(load(tmp_path / "out")), logits(model))
    other = qat.prepare(load(tmp_path / "base"), INT4, ignore=["o_proj"])
    with pytest.raises(ValueError, match="the adapter has importances for"):
        peft.PeftModel.from_pretrained(other, tmp_path / "adapter")


@pytest.mark.parametrize("copied", ["k_proj", "mlp"])
def test_an_uncalibrated_adapter_is_a_stock_one_and_loads_into_a_calibrated_model(copied):
    peft = pytest.importorskip("peft")
    options = {"modules_to_save": [copied], "target_modules": ["q_proj"]}
    model, stock = (with_lora(m, **options) for m in (qat.prepare(build(), INT4), build()))
    ours, theirs = map(peft.get_peft_model_state_dict, (model, stock))
    assert ours.keys() == theirs.keys()
    expected = copy.deepcopy(importances(qat.calibrate(model, BATCHES)))
    assert len(peft.get_peft_model_state_dict(model)) == len(theirs) + 1
    peft.set_peft_model_state_dict(model, theirs)
    model.load_state_dict(stock.state_dict())
    assert_equal(importances(model), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_a_trainer_resumes_with_the_importances_of_its_checkpoint(tmp_path, lora):
    pytest.importorskip("accelerate")

    def trainer():
        torch.manual_seed(0)
        model = qat.prepare(build(num_hidden_layers=1), INT4)
        options = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "learning_rate": 1e-2}
        rows = [{"input_ids": row, "labels": row} for row in tokens()]
        args = transformers.TrainingArguments(tmp_path, **options)
        return transformers.Trainer(with_lora(model) if lora else model, args, train_dataset=rows)

    first = trainer()
    assert qat.calibrate(first, first.get_train_dataloader()) is first
    first.train()
    (second := trainer()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert importances(first.model)
    assert_equal(second.model.state_dict(), first.model.state_dict())


def test_projections_that_are_fused_later_keep_their_importance():
    model, run = sd3()
    inputs = torch.randn(2, 16, 8, 8), uneven(2, 5, 32), uneven(2, 32), torch.ones(2)
    expected = run(qat.calibrate(qat.prepare(model, INT4), [inputs]))
    model.fuse_qkv_projections()
    attention = model.transformer_blocks[0].attn
    assert_equal(attention.to_qkv.input_importance, attention.to_q.input_importance)
    torch.testing.assert_close(run(model), expected)
