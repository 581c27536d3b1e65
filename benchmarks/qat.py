"""Times a step after `qat.prepare` and `accelerate`, against the stock model without QAT."""

import functools
import importlib.util
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

import torch_ops
from benchmarks.models import LLAMA, TOKENS, Figures, Step, measure_steps, step_of

MIXTURE = LLAMA | {
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
WEIGHT_ONLY = ("w4a16", "nvfp4a16", "mxfp4a16")
RECIPES = {
    "llama": (*WEIGHT_ONLY, "q4_0", "nvfp4", "mxfp4", "w8a8", "fp8", "fp8-block"),
    "mixture": (*WEIGHT_ONLY, "nvfp4", "mxfp4"),
    "llama with lora": WEIGHT_ONLY,
}


def qat_step(kind: str, recipe: str | None, device: torch.device) -> Step:
    import transformers

    config: Any = (
        transformers.Qwen3MoeConfig(**MIXTURE)
        if kind == "mixture"
        else transformers.LlamaConfig(**LLAMA)
    )
    with device:
        model: Any = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    if kind.endswith("lora"):
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        )
    if recipe is not None:
        torch_ops.accelerate(torch_ops.qat.prepare(model, recipe))
    tokens = torch.randint(LLAMA["vocab_size"], TOKENS, device=device)
    return step_of(model, lambda: model(tokens, use_cache=False).last_hidden_state)


def measure_qat(device: torch.device, wanted: re.Pattern[str]) -> Iterator[tuple[str, Figures]]:
    """Yields the figures of each recipe. A model's recipes are timed in turn with one baseline."""
    for kind, recipes in RECIPES.items():
        names = {f"qat {kind}, {recipe}": recipe for recipe in recipes}
        chosen = {name: recipe for name, recipe in names.items() if wanted.search(name)}
        package = "peft" if kind.endswith("lora") else "transformers"
        if not chosen:
            continue
        if not importlib.util.find_spec(package):
            print(f"qat {kind}: skipped, because it needs {package}", file=sys.stderr)
            continue
        print(f"qat {kind}", file=sys.stderr, flush=True)
        builders = {
            name: functools.partial(qat_step, kind, recipe, device)
            for name, recipe in {"stock": None, **chosen}.items()
        }
        figures = measure_steps(builders)
        yield from (
            (name, {"stock": figures["stock"], "torch_ops": figures[name]}) for name in chosen
        )
