"""Checks that a pretrained model follows the stock loss curve after `accelerate`.

It fine-tunes two copies of the model on the same batches, with float32 weights, and on a GPU under
bfloat16 autocast. It fails if their losses ever differ by more than 1%.
"""

import argparse
import copy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import torch_ops
from benchmarks import report
from benchmarks.environment import describe_setup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 5e-5
TOLERANCE = 0.01


def train(model: Any, batches: Tensor) -> Iterator[float]:
    """Trains on each batch of tokens in turn, and yields its loss."""
    optimizer = torch.optim.AdamW(model.train().parameters(), LEARNING_RATE, fused=True)
    for tokens in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def compare_curves(stock: Any, batches: Tensor) -> dict[str, Any]:
    """Trains `stock` and an accelerated copy, and returns both curves and how far they differ."""
    ours = torch_ops.accelerate(copy.deepcopy(stock))
    losses = []
    for step, pair in enumerate(zip(train(stock, batches), train(ours, batches), strict=True), 1):
        losses.append(pair)
        if step % 20 == 0:
            print(f"step {step}: {pair[0]:.4f} stock, {pair[1]:.4f} accelerated", file=sys.stderr)
    expected, found = torch.tensor(losses, dtype=torch.float64).T
    differences = (found / expected - 1).abs()
    return {
        "batches": list(batches.shape),
        "largest difference": differences.max().item(),
        "mean difference": differences.mean().item(),
        "stock": expected.round(decimals=5).tolist(),
        "accelerate": found.round(decimals=5).tolist(),
    }


def _batches(tokenizer: Any, steps: int, batch: int, length: int) -> Tensor:
    """Returns random windows of Python's reference manual, which every installation has."""
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(tokens) - length, (steps, batch, 1), generator=generator)
    return tokens[starts + torch.arange(length)]


def main(argv: Sequence[str] | None = None) -> None:
    import transformers

    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="its name on the Hub, or its folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4, help="the sequences in a batch")
    parser.add_argument("--length", type=int, default=256, help="the tokens in a sequence")
    parser.add_argument("--output", type=Path, help="a results file to write both curves to")
    arguments = parser.parse_args(argv)
    sizes = arguments.steps, arguments.batch, arguments.length
    if min(sizes) <= 0:
        parser.error("--steps, --batch and --length must be positive")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    batches = _batches(tokenizer, *sizes).to(arguments.device)
    curves = compare_curves(model.to(arguments.device), batches)
    if arguments.output:
        section = {Path(arguments.model).name: curves}
        setup = describe_setup(batches.device)
        report.write({"setup": setup, "convergence": section}, arguments.output)
    largest, mean = curves["largest difference"], curves["mean difference"]
    print(
        f"The losses differ by {100 * largest:.2g}% at most, and by {100 * mean:.2g}% on average."
    )
    if not largest <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
