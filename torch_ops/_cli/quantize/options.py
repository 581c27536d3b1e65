"""The command's options, and the exception with which it refuses to start."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch_ops.qat.recipes import NAMED

RECIPES = [name for name in NAMED if name != "q4_0"]  # which only a GGUF file holds


class Refusal(Exception):
    """Says what is wrong with the user's input. It is printed without a traceback."""


@dataclass(frozen=True)
class Options:
    model: str
    out: Path
    recipe: str
    ignore: list[str]
    data: Path | None
    column: str | None
    steps: int
    lora: bool
    batch_size: int
    length: int
    learning_rate: float | None
    save_every: int


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be an integer from {least} up, got {text!r}")
        return int(text)

    return parse


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive, got {text!r}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a causal language model: its name on the hub, or a folder")
    add("out", metavar="OUT", type=Path, help="the folder to write")
    add(
        "--recipe",
        choices=RECIPES,
        default="w4a16",
        metavar="NAME",
        help="one of %(choices)s (default: %(default)s)",
    )
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave these layers unrounded; may be repeated",
    )
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="text, JSON Lines, CSV or Parquet (default: text that the model samples itself)",
    )
    add("--column", metavar="NAME", help="the column of --data that holds the text or the chats")
    add(
        "--steps",
        type=_at_least(0),
        default=200,
        metavar="N",
        help="steps of distillation, or 0 to skip it (default: %(default)s)",
    )
    add("--lora", action="store_true", help="train only LoRA adapters, which takes less memory")
    add(
        "--batch-size",
        type=_at_least(1),
        default=32,
        metavar="ROWS",
        help="rows in a step, over all processes (default: %(default)s)",
    )
    add(
        "--length",
        type=_at_least(2),
        default=256,
        metavar="TOKENS",
        help="tokens in a row (default: %(default)s)",
    )
    add(
        "--learning-rate",
        type=rate,
        metavar="RATE",
        help="the peak rate (default: one that suits the size of the rounding errors)",
    )
    add(
        "--save-every",
        type=_at_least(0),
        default=600,
        metavar="SECONDS",
        help="the time between checkpoints (default: %(default)s)",
    )
