"""Fine-tunes a causal language model on a text file for a low-bit format, with and without QAT.

The first run uses quantization-aware training (QAT), in which the forward pass rounds as the format
will. The second run trains as usual on the same batches, and is quantized afterwards. Both models
are exported and loaded again. The script then prints their perplexity on the end of the file, which
is held out from training.

    pip install transformers compressed-tensors peft
    python examples/finetune_int4.py book.txt --recipe nvfp4a16 --lora 16 --export out
"""

import argparse
import copy
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_ops
from torch_ops import qat, schemes

RECIPES = (
    *("w2a16", "w3a16", "w4a16", "w8a16", "w4a8", "w4afp8", "w8a8", "fp8", "fp8-block", "mxfp8"),
    *("nvfp4a16", "mxfp4a16", "nvfp4", "mxfp4", "q4_0"),
)
HELD_OUT_SHARE = 0.1


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--recipe", choices=RECIPES, default="w4a16", help="the format to train for")
    add("--lora", type=positive, nargs="?", const=16, metavar="RANK", help="train only adapters")
    add("--steps", type=positive, default=100, help="training steps in each of the two runs")
    add("--batch-size", type=positive, default=2, help="sequences in a step")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--learning-rate", type=float, default=1e-4, help="the peak rate, after the warm-up")
    add("--group-size", type=positive, default=32, help="weights that share a scale in w4a16")
    add("--held-out", type=positive, default=32, help="the most sequences to evaluate on")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to train")
    add("--output", type=Path, help="a file for the QAT model's state_dict, with rounded weights")
    add("--export", type=Path, help="a folder in which to keep the QAT model's checkpoint")
    arguments = parser.parse_args(argv)
    if arguments.length < 2:
        parser.error("--length: a sequence needs two tokens, to predict one from the other")
    if not 0 < arguments.learning_rate < math.inf:
        parser.error("--learning-rate: must be positive")
    if arguments.output and (arguments.output.is_dir() or not arguments.output.parent.is_dir()):
        parser.error(f"--output: cannot write a file at {arguments.output}")
    if arguments.export and any(arguments.export.glob("*config.json")):
        parser.error(f"--export: {arguments.export} holds a model already")
    return arguments


def load_sequences(arguments: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Tokenizes the text, and returns the training sequences and the held-out sequences."""
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {arguments.text} as UTF-8 text: {error}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {arguments.model}: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.long)
    count = len(tokens) // arguments.length
    if count <= arguments.batch_size:
        needed = (arguments.batch_size + 1) * arguments.length
        sys.exit(f"{arguments.text} has {len(tokens)} tokens, but these settings need {needed}.")
    sequences = tokens[: count * arguments.length].view(count, -1).to(arguments.device)
    held_out = min(math.ceil(count * HELD_OUT_SHARE), arguments.held_out)
    return sequences[:-held_out], sequences[-held_out:]


def load_model(arguments: argparse.Namespace) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if arguments.lora:
        import peft

        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=arguments.lora, lora_alpha=2 * arguments.lora, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, config)
    return torch_ops.accelerate(model.to(arguments.device))


def prepare(model: Any, arguments: argparse.Namespace) -> None:
    recipe = arguments.recipe
    if recipe == "w4a16":
        size, dtype = arguments.group_size, torch.bfloat16
        recipe = qat.Recipe(
            schemes.SymmetricInt(4, group_size=size, scale_dtype=dtype, search=True)
        )
    try:
        qat.prepare(model, recipe)
    except ValueError as error:
        sys.exit(str(error))


def save_and_load(model: Any, folder: Path, arguments: argparse.Namespace) -> Any:
    """Saves the prepared model in its format, and returns what transformers loads from that."""
    if arguments.recipe == "q4_0":
        # Q4_0 is a GGUF format, and llama.cpp's converter starts from an ordinary checkpoint. So
        # the weights are saved as floating-point numbers that have been rounded already.
        baked: Any = qat.bake(copy.deepcopy(model))
        baked.save_pretrained(folder)
    else:
        qat.export(model, folder)
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(folder)
    loaded: Any = AutoModelForCausalLM.from_pretrained(folder)
    return loaded.to(arguments.device)


def train(model: Any, sequences: Tensor, arguments: argparse.Namespace, title: str) -> None:
    steps, warm_up = arguments.steps, math.ceil(arguments.steps / 10)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))
    )
    torch.manual_seed(0)
    needed = steps * arguments.batch_size
    epochs = [torch.randperm(len(sequences)) for _ in range(math.ceil(needed / len(sequences)))]
    model.train()
    start = time.perf_counter()
    for step, chosen in enumerate(torch.cat(epochs)[:needed].view(steps, -1), 1):
        loss = model(sequences[chosen], labels=sequences[chosen], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step in (1, steps) or step % warm_up == 0:
            pace = (time.perf_counter() - start) / step
            progress = f"{title}: step {step}/{steps}, loss {loss.item():.3f}, {pace:.2f} s a step"
            print(progress, file=sys.stderr, flush=True)


@torch.no_grad()
def perplexity(model: Any, sequences: Tensor) -> float:
    model.eval()
    total = sum(model(part, labels=part).loss.item() * len(part) for part in sequences.split(4))
    return math.exp(total / len(sequences))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    training, held_out = load_sequences(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        model = load_model(arguments)
        prepare(model, arguments)
        print(torch_ops.report(model), file=sys.stderr)
        train(model, training, arguments, "with QAT")
        trained = perplexity(model, held_out)
        folder = arguments.export or Path(scratch)
        with_qat = perplexity(save_and_load(model, folder, arguments), held_out)
        if arguments.output:
            torch.save(qat.bake(model).state_dict(), arguments.output)

        model = load_model(arguments)
        results = {"pretrained, float32": perplexity(model, held_out)}
        train(model, training, arguments, "without QAT")
        results["fine-tuned, float32"] = perplexity(model, held_out)
        prepare(model, arguments)
        with torch.no_grad():  # one batch in training mode calibrates NVFP4's activation scales
            model.train()(training[: 4 * arguments.batch_size], use_cache=False)
        afterwards = perplexity(save_and_load(model, Path(scratch), arguments), held_out)
    results[f"fine-tuned, then quantized to {arguments.recipe}"] = afterwards
    results["fine-tuned with QAT, as trained"] = trained
    results["fine-tuned with QAT, loaded from its files"] = with_qat

    print(f"Perplexity on {held_out.numel()} held-out tokens")
    for name, value in results.items():
        print(f"  {name:<44}{value:8.2f}")


if __name__ == "__main__":
    main()
