"""The steps of the command, from the checks to the model card."""

import contextlib
import dataclasses
import types
import zlib
from typing import Any

import torch
from torch import Tensor

import torch_ops
from torch_ops import qat
from torch_ops._cli.quantize import budget, card, models, narrowing, text, training
from torch_ops._cli.quantize.options import Options, Refusal
from torch_ops._cli.quantize.processes import Process
from torch_ops._cli.quantize.workspace import Workspace
from torch_ops.qat import comparing, recipes, sampling, teaching


def _settings(options: Options, model: Any, given: text.Text | None) -> dict[str, Any]:
    """Returns all that a resumed run must have in common with the one that it continues."""
    rows = None if given is None else torch.cat(given).numpy().tobytes()
    return {
        "checksum of MODEL": teaching.fingerprint_of(model),
        "--recipe": options.recipe,
        "--ignore": options.ignore,
        "--steps": options.steps,
        "--lora": options.lora,
        "--batch-size": options.batch_size,
        "--length": options.length,
        "--learning-rate": options.learning_rate,
        "checksum of --data": None if rows is None else zlib.crc32(rows),
    }


def _quantize(options: Options, outline: Any, space: Workspace, process: Process) -> Tensor:
    """Writes the export, and returns the rows that were held out."""
    sizes = process.agreed(budget.plan(outline, options, process))
    if process.is_first:
        budget.check_disk(outline, options, space.folder)
    tokenizer = models.load_tokenizer(options.model)
    rows = None if options.data is None else text.from_file(options, tokenizer)
    model = models.load(options.model)
    if process.is_first:
        space.start(_settings(options, model, rows))
    process.wait()
    stored = {parameter: parameter.dtype for parameter in model.parameters()}
    qat.prepare(models.placed(model, process.device), options.recipe, ignore=options.ignore)
    torch_ops.accelerate(model)
    rows = rows or text.sampled(model, options, sizes.rows_sampled_at_once, space, process)
    batches = sampling.batches_of(model, rows.calibration)
    qat.calibrate(model, process.progress("Calibrating", batches, unit="batch"))
    if options.steps and process.shards > 1:
        stored.clear()  # FSDP replaces the parameters, and both trains and exports in 16 bits.
    if options.steps:
        model = training.distil(model, rows.training, options, sizes.rows_in_a_pass, space, process)
        model = narrowing.narrowed(model, stored)
    else:
        narrowing.cast(stored)  # which loses nothing
    process.say("Exporting")
    qat.export(types.SimpleNamespace(model=model, tokenizer=tokenizer), space.out)
    if process.is_first:
        (space.out / card.FILE).unlink(missing_ok=True)  # It describes an earlier export.
    return rows.held_out


def _measure(options: Options, rows: Tensor, process: Process) -> list[qat.Comparison]:
    """Compares plain rounding, and then the export, with the original. It holds one at a time."""
    model = models.placed(models.load(options.model), process.device)
    batches, predict = sampling.batches_of(model, rows), comparing.reference_of(model, None)
    with process.progress("Measuring", total=3 * len(batches), unit="batch") as bar:
        expected = {}
        for batch in batches:
            expected[id(batch)] = predict(batch)
            bar.update()

        def reference(batch: Any) -> Any:
            bar.update()
            return expected[id(batch)]

        qat.prepare(model, recipes.without_search(options.recipe), ignore=options.ignore)
        plain = comparing.measure(model, reference, batches)
        del model, predict
        models.release_memory()
        served = models.placed(models.load_export(options.out, options.recipe), process.device)
        return [plain, comparing.measure(served, reference, batches)]


def run(options: Options) -> None:
    process, space = Process.current(), Workspace(options.out)
    if options.batch_size % process.total:
        raise Refusal(f"--batch-size must be a multiple of the {process.total} processes")
    with space.claimed() if process.is_first else contextlib.nullcontext():
        outline = models.outline(options)
        length = sampling.fitting_length(outline, options.length)
        options = dataclasses.replace(options, length=length)
        # Compressed-tensors does not load inside a process group, so the first goes on alone.
        with process.joined():
            held_out = _quantize(options, outline, space, process)
        if not process.is_first:
            return
        models.release_memory()
        plain, result = _measure(options, held_out, process)
        card.write(space.out, options, plain, result)
    print(f"Compared on {result.tokens:,} held-out tokens", card.table(plain, result), sep="\n\n")
    print(f"\nWrote {options.out}")
    if options.steps and not result.kl < plain.kl:
        process.say("Training has not helped. Try a lower --learning-rate, or --steps 0.")
