"""The table of results, and the model card that holds it."""

import json
import os
import re
from pathlib import Path

from torch_ops import qat
from torch_ops._cli.quantize.options import Options, Refusal

FILE = "README.md"
_MARK = "<!-- python -m torch_ops quantize wrote this card, and replaces it when it runs again. -->"


def check_replaceable(out: Path) -> None:
    if (file := out / FILE).exists() and _MARK.encode() not in file.read_bytes():
        raise Refusal(f"OUT {out} holds a {FILE} that the model card would replace: move it away")


def table(plain: qat.Comparison, result: qat.Comparison) -> str:
    """Returns a table in Markdown, which also reads well as plain text."""
    rows = [
        ["", "KL divergence", "Same top token", "Perplexity"],
        ["Original", "0", "100.0%", f"{result.perplexity.original:.2f}"],
        *(
            [name, f"{each.kl:.3g}", f"{each.top1:.1%}", f"{each.perplexity.model:.2f}"]
            for name, each in (("Plain rounding", plain), ("This model", result))
        ),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _code(text: str) -> str:
    """Returns a span of Markdown that shows the user's text as it is, on one line."""
    shown = "".join(character if character.isprintable() else " " for character in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"{fence} {shown} {fence}" if "`" in shown else f"`{shown}`"


def write(out: Path, options: Options, plain: qat.Comparison, result: qat.Comparison) -> None:
    """Writes the card. It may be published, so it names local files without their folders."""
    is_local = os.path.isdir(options.model)
    name = Path(options.model).resolve().name if is_local else options.model
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    if not is_local:
        metadata |= {"base_model": name, "base_model_relation": "quantized"}
    text = "text that the original sampled itself"
    training = f"{options.steps:,} steps of {options.batch_size * options.length:,} tokens"
    settings = {
        "Recipe": _code(options.recipe),
        "Left unrounded on request": ", ".join(map(_code, options.ignore)),
        "Text": text if options.data is None else _code(options.data.name),
        "Distillation": training + ", with LoRA" * options.lora if options.steps else "none",
    }
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()),
        "---",
        _MARK,
        "",
        f"# {_code(name)} in {options.recipe}",
        "",
        "This model was quantized with `python -m torch_ops quantize`.",
        "The original's licence applies to it.",
        "To load it with transformers, install `compressed-tensors`.",
        "",
        *(f"- {key}: {value}" for key, value in settings.items() if value),
        "",
        "## Accuracy",
        "",
        f"These figures were measured with this folder's files, on {result.tokens:,} tokens.",
        "That part of the text was held out from calibration and training.",
        "The KL divergence from the original is in nats for each token, and less is better.",
        "Plain rounding is the same format without searched scales and without training.",
        "",
        table(plain, result),
    ]
    (out / FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
