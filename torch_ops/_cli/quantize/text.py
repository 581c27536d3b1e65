"""The rows of tokens that a run calibrates, trains and measures on."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops._cli.quantize import data
from torch_ops._cli.quantize.options import Options
from torch_ops._cli.quantize.processes import Process
from torch_ops._cli.quantize.workspace import Workspace
from torch_ops.qat import comparing, sampling

CALIBRATION_ROWS = 64
# The share of random tokens in the training text. A model's own text is narrower than people's.
NOISE = 0.03
# Sampled rows are stored in blocks of this many, so a kill loses one block at most.
_ROWS_IN_A_BLOCK = {"cpu": 64, "cuda": 1024}


class Text(NamedTuple):
    training: Tensor  # whose first rows also calibrate
    held_out: Tensor

    @property
    def calibration(self) -> Tensor:
        return self.training[:CALIBRATION_ROWS]


def _training_rows(options: Options) -> int:
    """Each step gets rows of its own, if there are enough."""
    return max(options.steps * options.batch_size, CALIBRATION_ROWS)


def from_file(options: Options, tokenizer: Any) -> Text:
    """Holds out the last rows, but no more than a tenth of them."""
    assert options.data is not None
    wanted = max(_training_rows(options) + comparing.ROWS, 10 * comparing.ROWS)
    rows = data.read_rows(options.data, options.column, tokenizer, wanted, options.length)
    held_out = min(comparing.ROWS, math.ceil(len(rows) / 10))
    return Text(rows[:-held_out][: _training_rows(options)], rows[-held_out:])


def sampled(model: Any, options: Options, at_once: int, space: Workspace, process: Process) -> Text:
    """Has the processes share the sampling of whatever an earlier run has not stored."""
    total, size = _training_rows(options), _ROWS_IN_A_BLOCK[process.device.type]
    # The number of rows for each seed. The first block is the one that is held out.
    blocks = {comparing.SEED: comparing.ROWS}
    blocks |= {start: min(size, total - start) for start in range(0, total, size)}
    names = {seed: f"rows-{seed}-{rows}" for seed, rows in blocks.items()}
    missing = process.agreed([seed for seed in blocks if not space.rows_file(names[seed]).exists()])
    if own := missing[process.rank :: process.total]:
        tokens = sum(blocks[seed] for seed in own) * options.length
        with process.progress("Sampling", total=tokens, unit="token", unit_scale=True) as bar:
            for seed in own:
                rows = sampling.sampled_rows(
                    model,
                    blocks[seed],
                    options.length,
                    seed=seed,
                    noise=0.0 if seed == comparing.SEED else NOISE,
                    at_once=at_once,
                    on_progress=bar.update,
                )
                space.keep_rows(names[seed], rows)
    process.wait()
    held_out, *training = (torch.load(space.rows_file(name)) for name in names.values())
    return Text(torch.cat(training), held_out)
