"""Times everyday eager jobs, whose tensors are so small that the GPU waits for the host."""

import copy
import functools
import importlib.util
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

import torch_ops
from benchmarks.models import Step, step_of
from benchmarks.timing import take_turns

ROUNDS = 60


class Job(NamedTuple):
    model: str  # a transformers class name without the suffix "Model", or a timm model name
    shape: tuple[int, ...]  # the shape of the batch of tokens or images
    trains: bool = False
    config: dict[str, Any] | None = None


_QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
_QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
JOBS = {
    "BERT-base, training, 16x128 tokens": Job("Bert", (16, 128), trains=True),
    "BERT-base, inference, 1x64 tokens": Job("Bert", (1, 64)),
    "GPT-2, one token": Job("GPT2", (1, 1)),
    "ViT-B, inference, one image": Job("vit_base_patch16_224", (1, 3, 224, 224)),
    "Swin-T, training, 16 images": Job("swin_tiny_patch4_window7_224", (16, 3, 224, 224), True),
    "Qwen3, one token": Job("Qwen3", (1, 1), config=_QWEN3),
}


def steps_of(job: Job, device: torch.device) -> dict[str, Step]:
    """Returns steps of a stock and an accelerated copy of one random model in bfloat16."""
    import timm
    import transformers

    is_text, options = len(job.shape) == 2, job.config or {}
    with device:
        if is_text:
            config = getattr(transformers, f"{job.model}Config")(**options)
            stock = getattr(transformers, f"{job.model}Model")(config)
            x = torch.randint(config.vocab_size, job.shape)
        else:
            stock = timm.create_model(job.model, **options)
            x = torch.randn(job.shape, dtype=torch.bfloat16)
    stock.to(torch.bfloat16).train(job.trains)

    def step(model: Module) -> Step:
        def forward() -> Any:
            return model(x)[0] if is_text else model(x)

        return step_of(model, forward) if job.trains else torch.no_grad()(forward)

    # Host time depends on where a model's Python objects lie in memory. Both models are therefore
    # deep copies, which lie alike.
    models = copy.deepcopy(stock), torch_ops.accelerate(copy.deepcopy(stock))
    return dict(zip(("stock", "torch_ops"), map(step, models), strict=True))


def _to_the_end(step: Step) -> None:
    step()
    torch.cuda.synchronize()


def measure_everyday(
    device: torch.device, wanted: re.Pattern[str]
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each job's wall times in microseconds. The filter "everyday" matches every job."""
    for name, job in JOBS.items():
        if not wanted.search(f"everyday {name}"):
            continue
        if not all(map(importlib.util.find_spec, ("timm", "transformers"))):
            print(f"{name}: skipped, because it needs timm and transformers", file=sys.stderr)
            continue
        print(name, file=sys.stderr, flush=True)
        steps = steps_of(job, device)
        runs = {who: functools.partial(_to_the_end, step) for who, step in steps.items()}
        yield name, take_turns(runs, ROUNDS, 1)
