"""Models that are loaded with `from_pretrained` and trained by a trainer."""

import pytest
import torch
from accelerate_helpers import LLAMA_NORMS, save_llama
from helpers import downloaded, native_calls

import torch_ops

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

STEPS = 3


class CountingTrainer:
    """Notes how often each step calls the norm's two kernels."""

    def training_step(self, *args, **kwargs):
        run = super().training_step
        calls, loss = native_calls(lambda: run(*args, **kwargs))
        self.counts = [*getattr(self, "counts", []), (calls["norm"], calls["norm_backward"])]
        return loss


def train(kind, arguments, model, folder, device, dataset, options=(), **keywords):
    """Returns each step's kernel calls and loss. Evaluation between steps changes the mode."""
    settings = arguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        logging_steps=1,
        eval_strategy="steps",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=device == "cpu",
        **{"bf16": False} | dict(options),
    )
    trainer = type("Trainer", (CountingTrainer, kind), {})(
        model, settings, train_dataset=dataset, eval_dataset=dataset, **keywords
    )
    trainer.train()
    return trainer.counts, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.download
def test_smollm2_under_trainer(device, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = downloaded(transformers.AutoTokenizer.from_pretrained, name)
    tokens = tokenizer("The quick brown fox jumps over the lazy dog, and runs off. " * 2).input_ids
    dataset = [{"input_ids": part, "labels": part} for part in (tokens[:12], tokens[5:17])]
    results = []
    for change in (torch_ops.accelerate, torch_ops.restore):
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = change(downloaded(load, name, dtype=torch.float32))
        kinds = transformers.Trainer, transformers.TrainingArguments
        results.append(train(*kinds, model, tmp_path, device, dataset))
    (counts, losses), (stock_counts, stock_losses) = results
    assert (counts, stock_counts) == ([(61, 61)] * STEPS, [(0, 0)] * STEPS)
    assert losses == pytest.approx(stock_losses, rel=2e-3) and losses[-1] < losses[0]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_small_llama_under_trainer(device, tmp_path, checkpoints):
    save_llama(tmp_path)
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(99, (2, 9)).tolist()]
    results = []
    for change in (torch_ops.accelerate, torch_ops.restore):
        model = change(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
        kinds = transformers.Trainer, transformers.TrainingArguments
        options = {"gradient_checkpointing": checkpoints}
        results.append(train(*kinds, model, tmp_path, device, dataset, options))
    assert results[0][0] == [(LLAMA_NORMS + 4 * checkpoints, LLAMA_NORMS)] * STEPS
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-4)


@pytest.mark.parametrize("with_lora", [False, True])
def test_trl(device, tmp_path, with_lora):
    trl, peft, datasets, tokenizers = map(
        pytest.importorskip, ["trl", "peft", "datasets", "tokenizers"]
    )
    save_llama(tmp_path)
    words = tokenizers.models.WordLevel({str(index): index for index in range(99)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="2", pad_token="0"
    )
    dataset = datasets.Dataset.from_dict({"input_ids": torch.randint(3, 99, (2, 9)).tolist()})
    results = []
    for change in (torch_ops.accelerate, torch_ops.restore):
        torch.manual_seed(0)
        model = change(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
        adapters = peft.LoraConfig(task_type="CAUSAL_LM") if with_lora else None
        keywords = {"processing_class": tokenizer, "peft_config": adapters}
        options = {"gradient_checkpointing": False}
        kinds = trl.SFTTrainer, trl.SFTConfig
        results.append(train(*kinds, model, tmp_path, device, dataset, options, **keywords))
    assert [forward for forward, _ in results[0][0]] == [LLAMA_NORMS] * STEPS
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-4)
