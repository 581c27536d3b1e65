"""TRL's trainers, with their default settings, train the rounded model against a rounded one."""

import copy
import math
import pickle

import pytest
import torch
from qat_helpers import assert_equal, build, export, load, logits, rounded_copy, tokenizer, tokens

import torch_ops
from torch_ops import qat

trl, datasets, peft = map(pytest.importorskip, ["trl", "datasets", "peft"])

ROWS = {
    "SFT": [{"text": "a few words"}, {"text": "few words a few"}],
    "DPO": [
        {"prompt": "a ", "chosen": "few", "rejected": "words a"},
        {"prompt": "few ", "chosen": "words words", "rejected": "a"},
    ],
    "GRPO": [{"prompt": "a few"}, {"prompt": "words"}],
}
each_order = pytest.mark.parametrize("order", ["trainer first", "prepare first"])
each_adapter = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@pytest.fixture
def model(tmp_path):
    """A model from a folder, whose large weights make the rounding show in any loss."""
    build(initializer_range=0.3, num_hidden_layers=1).save_pretrained(tmp_path / "model")
    return load(tmp_path / "model")


def reward(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def trainer_for(name, model, folder, lora=False, reference=None, **settings):
    settings.setdefault("max_steps", 2)
    settings |= {"logging_steps": 1, "learning_rate": 1e-3, "use_cpu": True}
    arguments = {} if reference is None else {"ref_model": reference}
    if name == "GRPO":
        settings["max_completion_length"], arguments["reward_funcs"] = 3, reward
    if lora:
        arguments["peft_config"] = peft.LoraConfig(lora_dropout=0.05, task_type="CAUSAL_LM")
    (words := tokenizer()).eos_token = "[SEP]"
    return getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(folder / "run", **settings),
        train_dataset=datasets.Dataset.from_list(ROWS[name]),
        processing_class=words,
        **arguments,
    )


def prepared_trainer(name, model, folder, recipe, order, **options):
    if order == "prepare first":
        return trainer_for(name, qat.prepare(model, recipe), folder, **options)
    return qat.prepare(trainer_for(name, model, folder, **options), recipe)


def first_step(trainer):
    trainer.train()
    return trainer.state.log_history[0]


@each_order
@each_adapter
@pytest.mark.parametrize("name", ROWS)
def test_it_starts_as_the_rounded_model_and_exports_what_it_trained(
    tmp_path, model, name, lora, order
):
    options = {"lora": lora} | ({"beta": 0.1} if name == "GRPO" else {})
    rounded_copy(model, "w4a16").save_pretrained(tmp_path / "rounded")
    torch.manual_seed(0)
    expected = first_step(trainer_for(name, load(tmp_path / "rounded"), tmp_path, **options))
    torch.manual_seed(0)
    trainer = prepared_trainer(name, model, tmp_path, "w4a16", order, **options)
    assert trainer.args.gradient_checkpointing and trainer.args.bf16
    before = logits(trainer.model)
    found = first_step(trainer)
    for key in expected.keys() & {"loss", "entropy", "kl", "reward", "logps/chosen"}:
        assert found[key] == pytest.approx(expected[key], rel=1e-6, abs=1e-9), key
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.01)  # in bfloat16
    assert name != "DPO" or found["loss"] == pytest.approx(math.log(2))
    assert name != "GRPO" or found["kl"] == 0
    trained = logits(trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False))
    assert not torch.equal(trained, before)
    export(trainer, tmp_path / "out")
    assert_equal(logits(load(tmp_path / "out")), trained)


@each_order
@each_adapter
@pytest.mark.parametrize("name", ROWS)
def test_a_rounded_head(tmp_path, model, name, lora, order):
    recipes = {"lm_head": "w3a16", "*": "w4a16"}
    options = {"lora": lora, "max_steps": 4} | ({"beta": 0.1} if name == "GRPO" else {})
    qat.bake(qat.prepare(copy.deepcopy(model), recipes)).save_pretrained(tmp_path / "rounded")
    torch.manual_seed(0)
    expected = first_step(trainer_for(name, load(tmp_path / "rounded"), tmp_path, **options))
    torch.manual_seed(0)
    found = first_step(prepared_trainer(name, model, tmp_path, recipes, order, **options))
    for key in expected.keys() & {"loss", "entropy", "kl", "reward", "logps/chosen"}:
        assert found[key] == pytest.approx(expected[key], rel=1e-6, abs=1e-9), key
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.01)  # in bfloat16


@each_order
@each_adapter
def test_a_reference_with_rounded_activations_and_mixed_recipes(tmp_path, model, lora, order):
    recipes = {"down_proj": None, "embed_tokens": "w8a16", "mlp": "w8a8", "*": "nvfp4"}
    trainer = prepared_trainer("DPO", model, tmp_path, recipes, order, lora=lora)
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2))


def test_an_adapter_that_has_trained_before_is_its_own_reference(tmp_path, model):
    config = peft.LoraConfig(use_dora=True, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(qat.prepare(model, "nvfp4"), config)
    assert first_step(trainer_for("DPO", model, tmp_path))["loss"] == pytest.approx(math.log(2))


@each_order
def test_a_reference_of_ones_own(tmp_path, model, order):
    own, other = copy.deepcopy(model), build(intermediate_size=48, num_hidden_layers=1)
    for reference in (own, other):
        prepared_trainer("DPO", copy.deepcopy(model), tmp_path, "w4a16", order, reference=reference)
    assert len(torch_ops.report(own).quantized) == 7
    assert not torch_ops.report(other).quantized


def test_precomputed_log_probabilities(tmp_path, model):
    trainer = trainer_for("DPO", copy.deepcopy(model), tmp_path, precompute_ref_log_probs=True)
    with pytest.raises(ValueError, match="prepare the model before you make the trainer"):
        qat.prepare(trainer, "w4a16")
    assert not torch_ops.report(trainer.model).quantized
    model = qat.prepare(model, "w4a16")
    trainer = trainer_for("DPO", model, tmp_path, precompute_ref_log_probs=True, bf16=False)
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), rel=1e-4)


def test_the_switch_reaches_the_reference(tmp_path, model):
    stock = logits(model)
    qat.set_enabled(qat.prepare(model, "w4a16"), False)
    trainer = trainer_for("DPO", model, tmp_path, bf16=False)
    assert_equal(logits(trainer.ref_model), stock)
    qat.set_enabled(trainer, True)
    assert_equal(trainer.ref_model(tokens()).logits, logits(model))


@each_order
def test_the_reference_is_calibrated_like_the_model(tmp_path, model, order):
    if order == "prepare first":
        qat.calibrate(qat.prepare(model, "w4a16"), [tokens()])
    trainer = trainer_for("DPO", model, tmp_path, bf16=False)
    if order != "prepare first":
        qat.calibrate(qat.prepare(trainer, "w4a16"), [tokens()])
    assert trainer.ref_model.model.layers[0].mlp.up_proj.input_importance is not None
    assert_equal(logits(trainer.ref_model), logits(model))


def test_copies_notice_their_trainer_and_a_baked_model_is_stock(tmp_path, model):
    attributes = set(vars(model))
    qat.prepare(model, "w4a16")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch_ops.report(trainer_for("DPO", twin, tmp_path).ref_model).quantized
        assert "dpo" in twin.model_tags and not model.model_tags
    assert set(vars(qat.bake(model))) == attributes
