"""Puts the recorded results into the manual: python -m benchmarks.manual

It draws docs/speed.svg, and fills each table of docs/performance.md that follows a comment with
the table's name. The figures in the prose must be updated by hand.
"""

import json
import re
from pathlib import Path
from typing import Any

from benchmarks import chart, jobs, patterns, report, targets

Results = dict[str, Any]
Rows = list[list[str]]

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
# The manual's kernels are timed on one card, and most of its whole models on another.
GPU_RESULTS = RESULTS / "nvidia-h100-80gb-hbm3.json"
MODEL_RESULTS = RESULTS / "nvidia-h200.json"
CPU_RESULTS = RESULTS / "amd-epyc.json"

# Maps each job's label in the manual to its section and its name in the results file.
JOBS = {
    "Stable Diffusion VAE, channels-last": ("models", "vae, channels-last"),
    "Stable Diffusion VAE, NCHW": ("models", "vae, nchw"),
    "Qwen3, one token": ("everyday", "Qwen3, one token"),
    "Stable Diffusion UNet, training": ("models", "unet"),
    "ConvNeXt-T, training": ("models", "convnext_tiny"),
    "Swin-T, training": ("models", "swin_tiny_patch4_window7_224"),
    "Llama 1B, training": ("models", "llama"),
    "ViT-B, training": ("models", "vit_base_patch16_224"),
    "Wan 1.3B, training": ("models", "wan"),
    "GPT-2, one token": ("everyday", "GPT-2, one token"),
    "BERT-base, training on 2,048 tokens": ("everyday", "BERT-base, training, 16x128 tokens"),
    "Swin-T, training on 16 images": ("everyday", "Swin-T, training, 16 images"),
}
QAT_JOBS = {
    "Llama 1B with LoRA, int4 weights": ("qat", "qat llama with lora, w4a16"),
    "Llama 1B, int4 weights": ("qat", "qat llama, w4a16"),
    "Llama 1B, NVFP4 weights and activations": ("qat", "qat llama, nvfp4"),
    "Qwen3 MoE, NVFP4 weights and activations": ("qat", "qat mixture, nvfp4"),
}
NORMS = [
    "layer_norm 401408x96 bf16",
    "layer_norm 4096x768 bf16",
    "layer_norm 32768x768 bf16",
    "layer_norm 16384x4096 bf16",
    "layer_norm 16384x4097 bf16",
    "layer_norm 32x1048576 bf16",
    "layer_norm 128x96x56x56 bf16 nchw",
    "rms_norm 16384x4096 bf16",
    "add_rms_norm 16384x4096 bf16",
    "gated_rms_norm 16384x4096 bf16",
    "adaptive_layer_norm 4x4608x3072 bf16",
    "group_norm_silu 32x320x64x64 bf16",
    "group_norm_silu 32x320x64x64 bf16 channels_last",
]
QUANTIZERS = [
    "per_tensor 8192x8192 bf16",
    "per_channel 14336x4096 bf16",
    "learned 14336x4096 fp32",
    "fused_observing 64x256x56x56 fp32",
    "dynamic_int8 16384x4096 bf16",
    "dynamic_int4 14336x4096 bf16",
    "nvfp4 14336x4096 bf16",
    "nvfp4_amax 14336x4096 bf16",
    "mxfp4 14336x4096 bf16",
    "fp8_tiles 14336x4096 bf16",
]
QAT_MODELS = {
    "llama": "Llama",
    "mixture": "Mixture of experts",
    "llama with lora": "Llama with LoRA",
}
# The jobs and the contenders of the table that compares `accelerate` with its peers.
RIVALLED_JOBS = {
    "Llama 1B": ("models", "llama"),
    "Qwen3 1.7B": ("models", "qwen3"),
    "Wan 1.3B": ("models", "wan"),
    "Flux": ("models", "flux"),
    "DiT-XL": ("models", "dit"),
    "Gemma 3": ("untuned", "gemma3"),
    "Stable Diffusion 3": ("untuned", "sd3"),
    "EVA-02": ("untuned", "eva02"),
}
RIVALS = {
    "stock": "Stock",
    "accelerate": "`accelerate`",
    "liger": "Liger",
    "liger+accelerate": "Liger and `accelerate`",
    "compile": "Compiled",
    "accelerate+compile": "Compiled after `accelerate`",
}
# The jobs, and the contenders, of the table of compiled models. It also has each of `jobs.BLOCKS`.
COMPILED_JOBS = ["vae, channels-last", "vae, nchw", "gated block"]
COMPILED = {
    "accelerate+compile": "After `accelerate`",
    "nn+compile": "With `torch_ops.nn`",
    "nn+accelerate+compile": "With both",
}
TORCHAO = {
    "qat": "Eager",
    "qat+accelerate": "Eager after `accelerate`",
    "qat+compile": "Compiled",
    "qat+accelerate+compile": "Compiled after `accelerate`",
}
CPU_OPS = ["layer_norm", "rms_norm", "per_channel", "dynamic_int4", "mxfp4"]


def _bar(results: Results, label: str, section: str, name: str) -> chart.Bar:
    figures = results[section][name]
    ours = figures["qat+accelerate" if section == "qat" else "accelerate"]
    return chart.Bar(label, figures["stock"]["ms"], ours["ms"])


def _chart(results: Results) -> str:
    groups = {
        "After accelerate": JOBS,
        "QAT (qat.prepare and accelerate), compared with stock training without QAT": QAT_JOBS,
    }
    bars = {
        heading: [_bar(results, label, *place) for label, place in places.items()]
        for heading, places in groups.items()
    }
    return chart.draw(bars, "{device}, torch {torch}".format(**results["setup"]))


def _job_rows(results: Results) -> Rows:
    rows = [["Job", "Stock time (ms)", "Relative time", "Relative peak memory"]]
    for label, (section, name) in JOBS.items():
        bar, figures = _bar(results, label, section, name), results[section][name]
        memory = ""
        if section != "everyday":
            memory = f"{figures['accelerate']['GiB'] / figures['stock']['GiB']:.2f}"
        rows.append([label, f"{bar.stock_ms:.1f}", f"{bar.our_ms / bar.stock_ms:.2f}", memory])
    return rows


def _rival_rows(results: Results) -> Rows:
    def cell(entry: dict[str, float]) -> str:
        is_measured = targets.ABOVE_WEIGHTS in entry
        return f"{entry['ms']:.1f}/{entry[targets.ABOVE_WEIGHTS]:.1f}" if is_measured else ""

    rows = [["Job (ms/GiB)", *RIVALS.values()]]
    for label, (section, name) in RIVALLED_JOBS.items():
        figures = results.get(section, {}).get(name, {})
        rows.append([label, *(cell(figures.get(who, {})) for who in RIVALS)])
    return rows


def _relative_rows(
    heading: list[str], section: Results, baseline: str, columns: dict[str, str]
) -> Rows:
    """Tabulates the time of each job's baseline, and the other contenders' as multiples of it."""
    rows = [[*heading, *columns.values()]]
    for name, figures in section.items():
        base = figures[baseline]["ms"]
        times = (figures.get(who, {}).get("ms") for who in columns)
        rows.append([name, f"{base:.1f}", *(f"{ms / base:.2f}" if ms else "" for ms in times)])
    return rows


def _compiled_rows(results: Results) -> Rows:
    section = {name: results["models"][name] for name in COMPILED_JOBS} | results["blocks"]
    section = {name: row for name, row in section.items() if "ms" in row.get("compile", {})}
    return _relative_rows(["Job", "Compiled stock time (ms)"], section, "compile", COMPILED)


def _torchao_rows(results: Results) -> Rows:
    section = {
        job.recipe.removeprefix("torchao "): results["torchao"][name]
        for name, job in jobs.TORCHAO.items()
        if job.recipe
    }
    return _relative_rows(["Recipe of torchao", "Time without QAT (ms)"], section, "stock", TORCHAO)


def _host_rows(results: Results) -> Rows:
    calls = {"no_grad": "Forward pass without gradients", "step": "Step"}
    ours, stock = results["host"]["torch_ops"], results["host"]["torch"]
    rows = ([label, f"{ours[phase]:.0f}", f"{stock[phase]:.0f}"] for phase, label in calls.items())
    return [["Call", "torch_ops (µs)", "torch (µs)"], *rows]


def _run_rows(*files: Results) -> Rows:
    libraries = ["torch", "transformers", "diffusers", "torchao", "liger-kernel"]
    rows = [["Card", "Date", "Rows of the results file", *libraries]]
    setups: list[Results] = [results["setup"] for results in files]
    first: Results = {}  # The first run of a file changes nothing in its setup.
    for setup, update in [(s, update) for s in setups for update in [first, *s.get("updates", [])]]:
        titles = dict.fromkeys(name.partition(":")[0] for name in update.get("rows", []))
        covered = (
            f"{len(update['rows'])}, in {', '.join(titles)}"
            if update
            else "All that no later run has"
        )
        run = setup | update
        rows.append([run["device"], run["date"], covered, *(run[library] for library in libraries)])
    return rows


def _qat_rows(results: Results) -> Rows:
    def ratios(figures: Any) -> str:
        units = ("ms", "GiB") if figures else ()
        return "/".join(f"{figures['qat+accelerate'][u] / figures['stock'][u]:.2f}" for u in units)

    rows = [["Recipe", *(f"{model} (time/memory)" for model in QAT_MODELS.values())]]
    for recipe in jobs.QAT_RECIPES:
        found = (results["qat"].get(f"qat {kind}, {recipe}") for kind in QAT_MODELS)
        rows.append([recipe, *map(ratios, found)])
    return rows


def _kernel_rows(results: Results, names: list[str]) -> Rows:
    columns = ("torch_ops", "torch", "Fastest peer")
    rows = [["Op and shape", *(f"{who} (forward/step, %)" for who in columns)]]
    for name in names:
        times = results["cases"][name]
        phase = list(times["floor"])[-1]
        peers = [who for who in times if who not in ("floor", "torch_ops", "torch")]
        timed = (who for who in peers if phase in times[who])
        best = min(timed, key=lambda who: times[who][phase], default="")
        cells = (report.cell(times, who).replace(" ", "") for who in ("torch_ops", "torch", best))
        rows.append([name.replace(" bf16", ""), *cells])
        rows[-1][-1] += f" {best}".rstrip()
    return rows


def _cpu_rows(results: Results) -> Rows:
    rows = [["Op", "Time in ms (forward/step)", "Speed-up over torch (forward/step)"]]
    for op in CPU_OPS:
        ours, stock = (results["cases"][f"{op} 4096x1024 bf16"][w] for w in ("torch_ops", "torch"))
        times = "/".join(f"{time / 1e3:.1f}" for time in ours.values())
        rows.append([op, times, "/".join(f"{stock[phase] / ours[phase]:.1f}" for phase in ours)])
    return rows


def _cpu_job_rows(results: Results) -> Rows:
    heading, section = ["Job", "Stock time (ms)"], results.get("models", {})
    return _relative_rows(heading, section, "stock", {"accelerate": "Relative time"})


def _missed_rows(gpu: Results, models: Results, cpu: Results) -> Rows:
    """Takes a kernel from `gpu` if that has it, and all other rows of a GPU from `models`."""
    others = {name: times for name, times in models["cases"].items() if name not in gpu["cases"]}
    files = {"setup": gpu["setup"], "cases": gpu["cases"]}, models | {"cases": others}, cpu
    rows = [[*report.target_rows({})[0][:-1], "Device"]]
    for results in files:
        missed = (outcome for outcome in targets.compare(results) if not outcome.is_met)
        rows += [[*outcome[:-1], results["setup"]["device"]] for outcome in missed]
    return rows


def _kind_rows(results: Results) -> Rows:
    section = {name.removeprefix("qat of "): row for name, row in results["kinds"].items()}
    heading = ["Kind of layer", "Time without QAT (ms)"]
    return _relative_rows(heading, section, "accelerate", {"qat+accelerate": "Relative time"})


def _unpadded(rows: Rows) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(row)} |\n".replace("  ", " ") for row in rows)


def pages() -> dict[Path, str]:
    """Returns the up-to-date content of each generated file, by its path."""
    files = GPU_RESULTS, MODEL_RESULTS, CPU_RESULTS
    gpu, models, cpu = (json.loads(path.read_text()) for path in files)
    tables = {
        "jobs": _job_rows(models),
        "rivals": _rival_rows(models),
        "qat": _qat_rows(models),
        "kinds": _kind_rows(models),
        "torchao": _torchao_rows(gpu),
        "compiled": _compiled_rows(models),
        "host": _host_rows(gpu),
        "norms": _kernel_rows(gpu, NORMS),
        "patterns": _kernel_rows(
            gpu, [c.name for c in patterns.GPU_CASES if c.name in gpu["cases"]]
        ),
        "quantizers": _kernel_rows(gpu, QUANTIZERS),
        "cpu": _cpu_rows(cpu),
        "cpu_jobs": _cpu_job_rows(cpu),
        "missed": _missed_rows(gpu, models, cpu),
        "convergence": report.convergence_rows(gpu.get("convergence", {})),
        "runs": _run_rows(gpu, models),
    }
    page = ROOT / "docs/performance.md"
    text = re.sub(
        r"(<!--(\w+)-->\n)(?:\|.*\n)*",
        lambda found: found[1] + _unpadded(tables[found[2]]),
        page.read_text(),
    )
    return {page: text, ROOT / "docs/speed.svg": _chart(models)}


def main() -> None:
    for path, content in pages().items():
        path.write_text(content)


if __name__ == "__main__":
    main()
