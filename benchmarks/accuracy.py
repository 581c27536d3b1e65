"""Measures how accurate the models are that `python -m torch_ops quantize` writes.

For each recipe and number of steps, it runs that command with its defaults, and loads the folder.
The figure is the mean KL divergence from the original, in nats for each token, over the first 128
windows of 512 tokens of a text. The targets hold for the default model and for the test split of
WikiText-2 (raw), which is usually called wiki.test.raw.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.environment import describe_setup
from torch_ops import qat
from torch_ops.__main__ import _main
from torch_ops._cli.quantize.options import RECIPES, Refusal
from torch_ops.qat import sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH = 128, 512
# For each number of steps and each recipe, the most that the divergence should be.
TARGETS = {
    0: {"w4a16": 0.165, "nvfp4a16": 0.135, "w3a16": 0.62},
    200: {"w4a16": 0.078, "nvfp4a16": 0.064, "w3a16": 0.27},
    1000: {"w4a16": 0.059, "nvfp4a16": 0.043, "w3a16": 0.207},
}


def parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """Also returns the options after `--`, which go to the command."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy",
        description=__doc__,
        epilog="Options after -- go to the command, as in `-- --lora`.",
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text to measure on, which nothing trains on")
    add("--model", default=MODEL, help="its name on the hub, or its folder")
    add(
        "--recipes",
        nargs="+",
        choices=RECIPES,
        default=[*TARGETS[0]],
        metavar="NAME",
        help="(default: %(default)s)",
    )
    add(
        "--steps",
        nargs="+",
        type=int,
        default=[*TARGETS],
        metavar="N",
        help="(default: %(default)s)",
    )
    add(
        "--output",
        type=Path,
        default=Path("build/benchmarks/accuracy.json"),
        help="the results file to write (default: %(default)s)",
    )
    words = [*(sys.argv[1:] if argv is None else argv), "--"]
    arguments = parser.parse_args(words[: words.index("--")])
    if min(arguments.steps) < 0:
        parser.error("--steps must not be negative")
    return arguments, words[words.index("--") + 1 : -1]


def windows_of(file: Path, tokenizer: Any, length: int) -> torch.Tensor:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refusal(f"{file} cannot be read as UTF-8 text: {error}") from error
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if not (count := min(WINDOWS, len(tokens) // length)):
        raise Refusal(f"{file} has {len(tokens)} tokens, and a window needs {length}")
    return tokens[: count * length].view(count, length)


def measure(arguments: argparse.Namespace, passed: list[str]) -> dict[str, dict[str, Any]]:
    from torch_ops._cli.quantize import models  # which imports transformers

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    original = models.placed(models.load(arguments.model), device)
    tokenizer, length = (
        models.load_tokenizer(arguments.model),
        sampling.fitting_length(original, LENGTH),
    )
    batches = sampling.batches_of(original, windows_of(arguments.text, tokenizer, length))
    has_targets = arguments.model == MODEL and not passed
    rows: dict[str, dict[str, Any]] = {}
    for steps in arguments.steps:
        for recipe in arguments.recipes:
            with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
                options = ["--recipe", recipe, "--steps", str(steps), *passed]
                if status := _main(["quantize", arguments.model, out, *options]):
                    sys.exit(status)
                served = models.placed(models.load_export(out, recipe), device)
                result = qat.compare(served, original, batches)
            rows[f"{recipe}, {steps} steps"] = {
                "model": Path(arguments.model).name,
                "text": arguments.text.name,
                "tokens": result.tokens,
                "recipe": recipe,
                "steps": steps,
                "options": passed,
                "kl": result.kl,
                "target": TARGETS.get(steps, {}).get(recipe) if has_targets else None,
                "top1": result.top1,
                "perplexity": result.perplexity.model,
                "perplexity of the original": result.perplexity.original,
            }
            # An interrupted run keeps what it has measured.
            report.write({"setup": describe_setup(device), "accuracy": rows}, arguments.output)
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    arguments, passed = parse_arguments(argv)
    try:
        print(
            report.accuracy_table(measure(arguments, passed)),
            f"Wrote {arguments.output}",
            sep="\n\n",
        )
    except Refusal as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    main()
