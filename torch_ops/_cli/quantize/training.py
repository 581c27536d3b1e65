"""Distils the original into the prepared model, from where an earlier run stopped."""

import dataclasses
import math
import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_ops
from torch_ops import qat
from torch_ops._cli.quantize import models
from torch_ops._cli.quantize.options import Options, Refusal
from torch_ops._cli.quantize.processes import Process
from torch_ops._cli.quantize.workspace import Workspace
from torch_ops.qat import layers

_WARM_UP_STEPS = 10
_RATE_OVER_ERROR = 0.05


@torch.no_grad()
def _rounding_error(model: Any) -> float:
    """Returns the root mean square of the rounding's error, for the median weight."""
    errors: list[float] = []
    for layer, preparation in layers.prepared_in(model):
        for name, quantizer in preparation.weights.items():
            weight = getattr(layer, name)
            weight = weight.mT if layer.stores_transposed(layer) else weight
            error = quantizer.round(weight, quantizer.amax_of(weight)) - weight
            errors.append(torch.linalg.vector_norm(error).item() / math.sqrt(weight.numel()))
    return statistics.median(errors)


def learning_rate(model: Any, options: Options) -> float:
    """Returns the peak rate. By default it follows how far a weight must move to get another code.

    That distance differs tenfold between models, and doubles with each bit that a recipe saves.
    """
    if options.learning_rate:
        return options.learning_rate
    if options.lora:
        return 2e-4 if options.recipe in ("w2a16", "w3a16") else 1e-4
    return float(_RATE_OVER_ERROR * _rounding_error(model) / options.steps ** (1 / 3))


class _Supervisor(transformers.TrainerCallback):  # type: ignore[misc]
    """Shows the progress, and has a checkpoint saved whenever enough time has passed."""

    def __init__(self, options: Options, space: Workspace, process: Process) -> None:
        self.options, self.space, self.process = options, space, process
        self.saved = time.monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        steps = {"total": state.max_steps, "initial": state.global_step}
        self.bar = self.process.progress("Distilling", unit="step", **steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = time.monotonic() - self.saved >= self.options.save_every
        control.should_save = self.process.agreed(is_due or state.global_step == state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise Refusal(
                    f"training has diverged at step {state.global_step}: delete "
                    f"{self.space.folder}, and try a lower --learning-rate"
                )
            self.bar.set_postfix_str(f"KL {logs['loss']:.3g}", refresh=False)
            self.bar.update()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.process.wait()
        if self.process.is_first:
            self.space.keep_checkpoint(state.global_step)
        self.saved = time.monotonic()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()


def _turn_dropout_off(model: Any) -> None:
    """The model that is served has none, and its noise would swamp that of the rounding."""
    for module in model.modules():
        rates = [name for name, value in vars(module).items() if isinstance(value, float)]
        is_dropout = isinstance(module, torch.nn.Dropout)
        for name in rates:
            if is_dropout or "dropout" in name or name == "layerdrop":
                setattr(module, name, 0.0)


def _arguments(
    options: Options, rows_in_a_pass: int, dtype: torch.dtype, space: Workspace, process: Process
) -> Any:
    on_gpu = process.device.type == "cuda"
    arguments = transformers.TrainingArguments(
        str(space.folder),
        max_steps=options.steps,
        per_device_train_batch_size=rows_in_a_pass,
        gradient_accumulation_steps=options.batch_size // (rows_in_a_pass * process.total),
        learning_rate=options.learning_rate,
        warmup_steps=min(_WARM_UP_STEPS, options.steps // 10),
        adam_beta2=0.95,
        bf16=on_gpu and dtype == torch.bfloat16,
        fp16=on_gpu and dtype == torch.float16,
        use_cpu=not on_gpu,
        fsdp=process.shards > 1,
        ddp_find_unused_parameters=True,
        dataloader_pin_memory=False,
        save_strategy="no",
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )
    # Without torchrun, the Trainer would spread each batch over all GPUs with DataParallel.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def distil(
    model: Any,
    rows: Tensor,
    options: Options,
    rows_in_a_pass: int,
    space: Workspace,
    process: Process,
) -> Any:
    """Returns the trained model, which may have adapters or be sharded."""
    dtype, teacher, config = model.dtype, None, model.config
    uses_cache = getattr(config, "use_cache", None)
    checkpoint = space.last_checkpoint()
    options = dataclasses.replace(options, learning_rate=learning_rate(model, options))
    if options.lora:
        model = models.with_adapters(model)
    else:
        # The trainer moves the teacher to the device, or shards it.
        teacher = models.load(options.model)
        teacher = torch_ops.accelerate(teacher if dtype == teacher.dtype else teacher.to(dtype))
        models.widen(model)
        if checkpoint is not None and process.shards == 1:
            # The Trainer does not restore experts that its checkpoints store one by one.
            model.load_state_dict(qat.load(checkpoint).state_dict())
    _turn_dropout_off(model)
    if checkpoint is not None:
        process.say(f"Resuming after {checkpoint.name.replace('-', ' ')}")
    # With whole steps in an epoch, every step has the same size.
    repeated = rows[torch.arange(options.steps * options.batch_size) % len(rows)]
    trainer = qat.DistillationTrainer(
        model,
        _arguments(options, rows_in_a_pass, dtype, space, process),
        teacher=teacher,
        train_dataset=[{"input_ids": row} for row in repeated],
        callbacks=[_Supervisor(options, space, process)],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(None if checkpoint is None else str(checkpoint))
    # The Trainer has turned the cache off, which would make the export slow to generate.
    if uses_cache is None:
        del config.use_cache
    else:
        config.use_cache = uses_cache
    return trainer.model
