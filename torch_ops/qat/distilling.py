"""`DistillationTrainer`. This file imports transformers, so `qat` imports it only on demand."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, fsdp2_prepare_model
from torch import Tensor
from torch.nn import Module
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from torch_ops.qat import divergence, sampling
from torch_ops.qat.modules import placement
from torch_ops.qat.predicting import IGNORED, Counted, Inputs, Predictor, targets_of
from torch_ops.qat.teaching import Teacher, refuse


class TeacherRecord(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Has each checkpoint's `trainer_state.json` say which model the teacher was."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record

    def state(self) -> dict[str, Any]:
        return {"args": {"record": self.record}, "attributes": {}}


def _count(batch: Inputs) -> Tensor:
    return (targets_of(batch) != IGNORED).sum()


class DistillationTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` that teaches a causal language model to predict what its teacher predicts.

    The loss is the KL divergence from the teacher's distribution of the next token to the model's,
    averaged over the tokens of a step. Rows need only `input_ids`. Padding does not count, and
    neither do the tokens whose `labels` are -100. The logits are computed a chunk at a time.

    Args:
        model: The student, which is usually prepared.
        args: The `TrainingArguments`.
        teacher: A causal language model with the same vocabulary. By default it is `model` as it
            is now, without the rounding. That takes a copy, unless only new LoRA adapters train.
        options: The other arguments of `Trainer`, such as `train_dataset`.

    Example:
        >>> import torch, transformers
        >>> from torch_ops import qat
        >>> config = transformers.LlamaConfig(
        ...     vocab_size=99, hidden_size=64, intermediate_size=64, num_hidden_layers=1
        ... )
        >>> model = qat.prepare(transformers.LlamaForCausalLM(config), "w4a16")
        >>> args = transformers.TrainingArguments("run", max_steps=2, save_strategy="no")
        >>> rows = [{"input_ids": row} for row in torch.randint(99, (16, 12))]
        >>> qat.DistillationTrainer(model, args, train_dataset=rows).train()  # doctest: +SKIP
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self, model: Module, args: Any = None, *, teacher: Module | None = None, **options: Any
    ) -> None:
        sampling.check_language_model("DistillationTrainer", "model", model)
        if options.get("compute_loss_func") is not None:
            refuse("compute_loss_func would have no effect: override compute_loss instead")
        # The copy is made before the model moves to its device, where there may be no room for it.
        self._teacher = Teacher.of(model) if teacher is None else Teacher.given(teacher, model)
        self._student = Predictor()
        self._placed: Module | None = None
        super().__init__(model, args, **options)
        if self.args.n_gpu > 1:
            refuse("it cannot use DataParallel: start it with torchrun, or show it only one GPU")
        if self.get_cp_size() * self.get_sp_size() > 1:
            refuse("it cannot split a sequence over processes: turn that parallelism off in args")
        # Under FSDP, only the first process may have loaded the weights.
        self._teacher.record = broadcast_object_list([self._teacher.record])[0]
        self.add_callback(TeacherRecord(self._teacher.record))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as `Trainer` does. A resumed run gets the teacher that it began with."""
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint:
            state = TrainerState.load_from_json(Path(checkpoint, TRAINER_STATE_NAME))
            if (saved := state.stateful_callbacks.get(TeacherRecord.__name__)) is None:
                refuse(f"{checkpoint} is another trainer's: start anew from qat.load(checkpoint)")
            self._teacher = self._teacher.resumed(saved["args"]["record"], self.model)
            self.remove_callback(TeacherRecord)
            self.add_callback(TeacherRecord(self._teacher.record))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _placed_teacher(self) -> Teacher:
        """Returns the teacher. The first call moves it to the device, or under FSDP2 shards it."""
        model = self._teacher.model
        if model is not None and model is not self._placed:
            if placement.is_spread(model) or getattr(model, "hf_device_map", None):
                pass  # Whoever loaded it has decided where it lies.
            elif self.accelerator.is_fsdp2:
                model = fsdp2_prepare_model(self.accelerator, model.requires_grad_(False))
            else:
                model = model.to(self.args.device)
            self._teacher.model = self._placed = model
        return self._teacher

    def get_batch_samples(
        self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor]:
        """Returns the batches of a step, and how many of their tokens count in a mean process."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        count = sum((_count(batch).to(device) for batch in batches), torch.zeros((), device=device))
        if self.args.average_tokens_across_devices:
            count = self.accelerator.reduce(count, "mean")
        return batches, count

    def compute_loss(
        self,
        model: Module,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        """Returns the divergence of a batch. `return_outputs` costs a pass with all the logits."""
        teacher, counted = self._placed_teacher(), Counted.in_batch(inputs)
        with self.accelerator.autocast():
            expected = teacher.predict(model, inputs, counted)
        measure = functools.partial(divergence.summed, teacher=expected)
        total = self._student.apply(model, inputs, measure, counted).to(self.args.device)
        count = (
            _count(inputs) if num_items_in_batch is None or return_outputs else num_items_in_batch
        )
        loss = total / torch.where(count > 0, count, 1)
        return (loss, model(**inputs)) if return_outputs else loss

    def prediction_step(
        self, model: Module, inputs: Inputs, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        """Evaluates a batch. Its loss is the divergence, with or without labels."""
        loss, logits, labels = None, None, None
        if not prediction_loss_only:
            loss, logits, labels = super().prediction_step(model, inputs, False, ignore_keys)
        if loss is None:
            with torch.no_grad():
                loss = self.compute_loss(model, self._prepare_inputs(inputs))
        return loss, logits, labels
