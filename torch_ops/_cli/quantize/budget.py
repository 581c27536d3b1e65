"""Estimates the memory and the disk space that a run needs, and sizes its batches to fit."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

import torch_ops
from torch_ops._cli.quantize import models
from torch_ops._cli.quantize.options import Options, Refusal
from torch_ops._cli.quantize.processes import Process
from torch_ops.qat import divergence, layers

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# More tokens than these in one pass take more memory, and are no faster.
_ENOUGH_TOKENS = {"cpu": 1024, "cuda": 8192}


class Budget(NamedTuple):
    rows_in_a_pass: int  # of one process, while it trains
    rows_sampled_at_once: int


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # The file says "max" if there is no limit.
        free = min(free, int(_CONTAINER_LIMIT.read_text()))
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def _widths(model: Any) -> list[int]:
    """Returns the inputs plus the outputs of each matrix that a token passes through."""
    experts = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    return [
        sum(weight.shape[-2:]) * (experts if weight.ndim == 3 else 1)
        for layer, preparation in layers.prepared_in(model)
        for weight in (getattr(layer, name) for name in preparation.weights)
    ]


def _trained(model: Any, options: Options) -> int:
    """Returns the number of parameters that train."""
    if not options.steps:
        return 0
    return models.LORA_RANK * sum(_widths(model)) if options.lora else int(model.num_parameters())


def plan(model: Any, options: Options, process: Process) -> Budget:
    """Refuses a run that does not fit. `model` is the prepared model on the meta device."""
    config, device = model.config.get_text_config(), process.device
    size = 4 if device.type == "cpu" else model.dtype.itemsize
    weights, trained = model.num_parameters() * size, _trained(model, options)
    # A trained parameter has a value, a gradient and two moments in float32. Beside those lies the
    # teacher, or under LoRA the frozen model.
    training = (16 * trained + weights) // process.shards
    if trained and not options.lora:
        # The model is whole in float32 before it is sharded, and autocast keeps a copy in 16 bits.
        training = max(4 * trained, training + (weights if size < 4 else 0) // process.shards)
    logits = min(divergence.LOGITS_IN_A_CHUNK, _ENOUGH_TOKENS[device.type] * config.vocab_size)
    fixed = max(weights, training) + 3 * 4 * logits
    row = options.length * sum(_widths(model)) * size * 3 // 2 if trained else 0
    free = free_memory(device)
    if fixed + row > free:
        ways = ["--lora"] * bool(trained and not options.lora) + ["--steps 0"] * bool(trained)
        ways += ["more GPUs under torchrun"] * bool(trained and device.type == "cuda")
        advice = f": try {' or '.join(ways)}" if ways and weights < free else ""
        raise Refusal(
            f"MODEL does not fit. The run needs about {_gib(fixed + row)} of memory on {device}, "
            f"and {_gib(free)} are free{advice}"
        )
    share = options.batch_size // process.total
    most = min(_ENOUGH_TOKENS[device.type] // options.length, (free - fixed) // max(1, 2 * row))
    rows = max(count for count in range(1, max(1, min(share, most)) + 1) if share % count == 0)
    # No model caches more than a key and a value of its own width for each layer and token.
    cache = (
        2 * getattr(config, "num_hidden_layers", 1) * model.get_input_embeddings().weight.shape[1]
    )
    return Budget(rows, max(1, (free - weights) // (2 * cache * size * options.length)))


def check_disk(model: Any, options: Options, folder: Path) -> None:
    """Counts the export and two checkpoints, less what an interrupted run has written already."""
    rounded = torch_ops.report(model).quantized_share
    export = model.num_parameters() * (rounded + (1 - rounded) * model.dtype.itemsize)
    written = sum(file.stat().st_size for file in folder.rglob("*"))
    needed = export + 2 * 12 * _trained(model, options) - written
    if needed > (free := shutil.disk_usage(folder).free):
        raise Refusal(f"OUT needs about {_gib(needed)} while it runs, and {_gib(free)} are free")
