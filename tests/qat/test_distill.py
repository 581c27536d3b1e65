"""`qat.DistillationTrainer`, against the gradient of the divergence in float64."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from distillation_helpers import (
    ENDINGS,
    after_one_step,
    assert_took_that_step,
    divergences,
    in_two_processes,
    padded_batch,
    peaked,
    rows_of,
    trainer_of,
)
from qat_helpers import assert_equal, build, load, transformers, with_lora
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ops
from torch_ops import qat
from torch_ops.qat import divergence, sampling

peft = pytest.importorskip("peft")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(divergence, "LOGITS_IN_A_CHUNK", 5 * 96)


def new_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | options))


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def check_a_step(student, original, folder, teacher=None, tolerance=1e-3, **settings):
    batch, counts = padded_batch(original.device)
    loss, expected = after_one_step(student, original, batch, counts)
    settings = {"per_device_train_batch_size": 3} | settings
    trainer = trainer_of(student, folder, rows_of(batch), teacher, **settings)
    assert trainer.train().training_loss == pytest.approx(loss, tolerance)
    assert_took_that_step(dict(student.named_parameters()), expected, tolerance)
    return trainer


@pytest.mark.parametrize("name", ENDINGS)
def test_a_step_follows_the_gradient_of_the_divergence(name, device, tmp_path):
    original = without_dropout(ENDINGS[name]()).to(device)
    check_a_step(qat.prepare(copy.deepcopy(original), "w3a16"), original, tmp_path)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("dense", {"lm_head": "w4a16", "*": "w4a16"}),
        ("dense", {"lm_head": "w8a8"}),
        ("tied", {"lm_head": "nvfp4a16", "embed_tokens": "w4a16", "*": "w4a16"}),
        ("mixture", "w4a16"),
    ],
    ids=str,
)
def test_rounded_heads_and_experts(kind, recipe, tmp_path):
    original = peaked(build(kind))
    student = qat.prepare(copy.deepcopy(original), recipe)
    trainer = check_a_step(student, original, tmp_path, tolerance=5e-3)
    trainer.args.max_steps, trainer.args.learning_rate = 4, 0.0
    assert (
        trainer.train().global_step == 4
    )  # The loss does not count as one that bypasses the head.


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 5},
        {"activation_checkpointing": True},
    ],
    ids=lambda settings: " ".join(map(str, settings.items())),
)
def test_settings_that_do_not_change_the_step(settings, tmp_path):
    original = peaked(build(num_hidden_layers=1))
    student = torch_ops.accelerate(qat.prepare(copy.deepcopy(original), "w3a16"))
    check_a_step(student, original, tmp_path, **settings)


def test_autocast(device, tmp_path):
    teacher = peaked(build(device=device))
    check_a_step(peaked(build(device=device)), teacher, tmp_path, teacher, 0.05, bf16=True)


def test_under_autocast_a_head_is_rounded_before_it_is_cast(tmp_path):
    teacher, (batch, counts) = peaked(build()), padded_batch()
    model = qat.prepare(copy.deepcopy(teacher), {"lm_head": "w3a16"})
    with torch.autocast("cpu", torch.bfloat16):
        expected = divergences(model, teacher, batch)[counts].mean().item()
        loss = trainer_of(model, tmp_path, teacher=teacher).compute_loss(model, batch)
    assert loss.item() == pytest.approx(expected, 1e-4)


def test_a_teacher_of_another_architecture(tmp_path):
    teacher = ENDINGS["tied"]()
    check_a_step(qat.prepare(ENDINGS["capped"](), "w4a16"), teacher, tmp_path, teacher.train())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["lm_head", "q_proj"]},
    ],
    ids=str,
)
def test_lora_learns_from_the_base_model_without_a_copy(options, tmp_path):
    original = peaked(build())
    student = new_lora(qat.prepare(copy.deepcopy(original), "w3a16"), **options)
    trainer = check_a_step(student, original, tmp_path)
    assert trainer._teacher.model is None
    batch, counts = padded_batch()
    expected = divergences(student.eval(), original, batch)[counts].mean().item()
    assert trainer.evaluate(rows_of(batch))["eval_loss"] == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("way", ["trained adapter", "trainable biases"])
def test_lora_gets_a_copy_where_the_base_model_is_not_the_teacher(way, tmp_path):
    base = peaked(build("biased"))
    original = with_lora(base) if way == "trained adapter" else new_lora(base, bias="all")
    student = qat.prepare(copy.deepcopy(original), "w3a16")
    assert check_a_step(student, original, tmp_path)._teacher.model is not None


class Widest(TorchDispatchMode):
    """Notes the most rows of any result whose last dimension is the vocabulary."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.shape[-1:] == (96,) and not function.is_view:
            self.rows = max(self.rows, result.numel() // 96)
        return result


@pytest.mark.parametrize("name", ["plain", "biased", "capped", "multiplied", "divided", "lora"])
def test_it_never_holds_more_logits_than_a_chunk(name, tmp_path):
    model = new_lora(build()) if name == "lora" else ENDINGS[name]()
    trainer = trainer_of(qat.prepare(model, "w4a16"), tmp_path)
    with Widest() as seen:
        trainer.compute_loss(model, padded_batch()[0]).backward()
    assert seen.rows == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["plain", "capped", "divided"])
def test_it_keeps_to_chunks_where_fsdp_would_cast_the_logits(name, dtype, tmp_path):
    model, teacher, (batch, counts) = ENDINGS[name](), ENDINGS[name](), padded_batch()
    expected = divergences(model, teacher, batch)[counts].mean().item()
    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits.to(dtype))
    trainer = trainer_of(model, tmp_path, teacher=teacher)
    with Widest() as seen:
        loss = trainer.compute_loss(model, batch)
    assert seen.rows == 5 and loss.item() == pytest.approx(expected, 0.01)


def test_a_step_without_any_label_changes_nothing(tmp_path):
    model, (batch, _) = qat.prepare(build(), "w4a16"), padded_batch()
    before = copy.deepcopy(model.state_dict())
    batch["labels"].fill_(-100)
    assert trainer_of(model, tmp_path, rows_of(batch)).train().training_loss == 0
    assert_equal(model.state_dict(), before)


def test_evaluation_gives_the_divergence_and_on_request_the_logits(tmp_path):
    original, (batch, counts) = peaked(build()), padded_batch()
    model = qat.prepare(copy.deepcopy(original), "w3a16")
    trainer, unlabelled = trainer_of(model, tmp_path), {"input_ids": batch["input_ids"]}
    expected = divergences(model, original, unlabelled).mean().item()
    assert trainer.evaluate(rows_of(unlabelled))["eval_loss"] == pytest.approx(expected, 1e-3)
    predicted, expected = trainer.predict(rows_of(batch)), divergences(model, original, batch)
    assert predicted.metrics["test_loss"] == pytest.approx(expected[counts].mean().item(), 1e-3)
    assert_equal(torch.from_numpy(predicted.predictions), model(**batch).logits)


def test_distilling_lowers_the_divergence_on_other_text(tmp_path):
    original = peaked(build(num_hidden_layers=1))
    model = qat.prepare(copy.deepcopy(original), "w3a16")
    rows = [{"input_ids": row} for row in sampling.sampled_rows(model, 640, 16, seed=0)]
    held_out = sampling.sampled_batches(model, 64, 16, seed=1)
    before = qat.compare(model, original, held_out).kl
    settings = {"optim": "adamw_torch", "learning_rate": 5e-4, "lr_scheduler_type": "linear"}
    trainer = trainer_of(
        model, tmp_path, rows, max_steps=40, per_device_train_batch_size=16, **settings
    )
    trainer.train()
    assert qat.compare(trainer, original, held_out).kl < 0.8 * before


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_resumed_run_has_the_teacher_that_it_began_with(lora, tmp_path):
    peaked(build()).save_pretrained(tmp_path / "source")
    rows = rows_of({"input_ids": torch.randint(96, (24, 9))})
    settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}

    def start():
        model = qat.prepare(load(tmp_path / "source"), "w3a16")
        return new_lora(model) if lora else model

    def train(model, folder, checkpoint=None, teacher=None):
        trainer_of(model, tmp_path / folder, rows, teacher, **settings).train(checkpoint)
        return model.state_dict()

    expected, first = train(start(), "run"), str(tmp_path / "run/checkpoint-1")
    assert_equal(train(start(), "anew", first), expected)
    assert_equal(train(qat.load(first), "loaded", first), expected)
    second = str(tmp_path / "loaded/checkpoint-2")
    assert_equal(train(qat.load(second), "twice", second), expected)
    if not lora:
        original = load(tmp_path / "source")
        build().save_pretrained(tmp_path / "source")
        with pytest.raises(ValueError, match=r"model before training.*pass it as teacher"):
            train(qat.load(first), "changed", first)
        assert_equal(train(qat.load(first), "given", first, original), expected)
        with pytest.raises(ValueError, match="pass that teacher again"):
            train(qat.load(first), "given", True)


def test_bad_input_is_explained(tmp_path):
    model, rows = qat.prepare(build(), "w4a16"), rows_of(padded_batch()[0])
    with pytest.raises(TypeError, match="model must be a causal language model"):
        trainer_of(torch.nn.Linear(2, 2), tmp_path)
    with pytest.raises(TypeError, match="teacher must be a causal language model"):
        trainer_of(model, tmp_path, teacher="gpt2")
    with pytest.raises(ValueError, match="teacher shares parameters"):
        trainer_of(model, tmp_path, teacher=model)
    with pytest.raises(ValueError, match="compute_loss_func would have no effect"):
        qat.DistillationTrainer(model, compute_loss_func=print)
    with pytest.raises(ValueError, match="need the same vocabulary"):
        trainer_of(model, tmp_path, rows, build(vocab_size=99)).train()
    args = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True)
    transformers.Trainer(model, args, train_dataset=rows).train()
    with pytest.raises(ValueError, match="is another trainer's"):
        trainer_of(model, tmp_path, rows).train(True)


def test_two_processes(tmp_path):
    assert in_two_processes([__file__, tmp_path], tmp_path).count("checked") == 2 * 7


def use_fsdp2(trainer):
    """Accelerate offers FSDP only on accelerators, although its code for it runs on the CPU too."""
    import accelerate

    state = trainer.accelerator.state
    state.distributed_type = accelerate.PartialState().distributed_type = (
        accelerate.DistributedType.FSDP
    )
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    state.parallelism_config = accelerate.ParallelismConfig(dp_shard_size=2)
    state.device_mesh = state.parallelism_config.get_device_mesh("cpu")
    trainer.is_fsdp_enabled = True


def in_each_process(folder):
    """The processes get different numbers of tokens, and together take the step of one process."""
    cases = [("ddp", "tied"), ("ddp", "lora")]
    cases += [("fsdp2", kind) for kind in ("dense", "tied", "rounded head", "lora", "capped")]
    for way, kind in cases:
        torch.manual_seed(0)
        original = (
            ENDINGS[kind]()
            if kind == "capped"
            else peaked(build("tied" if kind == "tied" else "dense"))
        )
        recipe = {"*": "w3a16"} | ({"lm_head": "w4a16"} if kind == "rounded head" else {})
        student = qat.prepare(copy.deepcopy(original), recipe)
        student = new_lora(student) if kind == "lora" else student
        batch, counts = padded_batch()
        batch, counts = {k: v[[0, 1, 2, 2]] for k, v in batch.items()}, counts[[0, 1, 2, 2]]
        loss, expected = after_one_step(student, original, batch, counts)
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        trainer = trainer_of(student, folder, rows_of(batch), logging_steps=1, **sizes)
        if way == "fsdp2":
            use_fsdp2(trainer)
        trainer.train()
        assert trainer.state.log_history[0]["loss"] == pytest.approx(loss, 1e-3), (way, kind)
        found = dict(student.named_parameters())
        if way == "fsdp2":
            found = {name: p.full_tensor() for name, p in found.items()}
            teacher = trainer._teacher.model
            assert kind == "lora" or isinstance(teacher, torch.distributed.fsdp.FSDPModule)
        assert_took_that_step(found, expected)
        compared = qat.compare(trainer, original, [batch]).kl
        assert trainer.evaluate(rows_of(batch) * 4)["eval_loss"] == pytest.approx(compared, 0.2)
        trainer.accelerator.state._reset_state(reset_partial_state=True)
        print("checked", way, kind, flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    in_each_process(Path(sys.argv[1]))
