"""Puts the recorded results into the manual: python -m benchmarks.manual

It draws docs/speed.svg, and fills each table of docs/performance.md that follows a comment with
the table's name. The figures in the prose must be updated by hand.
"""

import json
import re
from pathlib import Path
from typing import Any

from benchmarks import chart, qat, report

Results = dict[str, Any]
Rows = list[list[str]]

ROOT = Path(__file__).parents[1]
GPU_RESULTS = ROOT / "benchmarks/results/nvidia-h100-80gb-hbm3.json"
CPU_RESULTS = ROOT / "benchmarks/results/amd-epyc.json"

# Maps each job's label in the manual to its section and its name in the results file.
JOBS = {
    "Stable Diffusion VAE, channels-last": ("diffusion", "vae, channels-last"),
    "Stable Diffusion VAE, NCHW": ("diffusion", "vae, nchw"),
    "Qwen3, one token": ("everyday", "Qwen3, one token"),
    "Stable Diffusion UNet, training": ("diffusion", "unet"),
    "ConvNeXt-T, training": ("models", "convnext_tiny"),
    "Swin-T, training": ("models", "swin_tiny_patch4_window7_224"),
    "Llama 1B, training": ("models", "llama, no QAT"),
    "ViT-B, training": ("models", "vit_base_patch16_224"),
    "Wan 1.3B, training": ("diffusion", "wan"),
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
QAT_MODELS = ["Llama", "Mixture of experts", "Llama with LoRA"]  # in the order of `qat.RECIPES`
CPU_OPS = ["layer_norm", "rms_norm", "per_channel", "dynamic_int4", "mxfp4"]


def _bar(results: Results, label: str, section: str, name: str) -> chart.Bar:
    figures = (results[section][name][who] for who in ("stock", "torch_ops"))
    return chart.Bar(label, *(f / 1e3 if section == "everyday" else f["ms"] for f in figures))


def _chart(results: Results) -> str:
    groups = {
        "After accelerate": JOBS,
        "QAT (qat.prepare and accelerate), compared with stock training without QAT": QAT_JOBS,
    }
    bars = {
        heading: [_bar(results, label, *place) for label, place in jobs.items()]
        for heading, jobs in groups.items()
    }
    return chart.draw(bars, "{device}, torch {torch}".format(**results["setup"]))


def _job_rows(results: Results) -> Rows:
    rows = [["Job", "Stock time (ms)", "Relative time", "Relative peak memory"]]
    for label, (section, name) in JOBS.items():
        bar, figures = _bar(results, label, section, name), results[section][name]
        memory = ""
        if section != "everyday":
            memory = f"{figures['torch_ops']['GiB'] / figures['stock']['GiB']:.2f}"
        rows.append([label, f"{bar.stock_ms:.1f}", f"{bar.our_ms / bar.stock_ms:.2f}", memory])
    return rows


def _qat_rows(results: Results) -> Rows:
    def ratios(figures: Any) -> str:
        units = ("ms", "GiB") if figures else ()
        return "/".join(f"{figures['torch_ops'][u] / figures['stock'][u]:.2f}" for u in units)

    rows = [["Recipe", *(f"{model} (time/memory)" for model in QAT_MODELS)]]
    for recipe in qat.RECIPES["llama"]:
        found = (results["qat"].get(f"qat {kind}, {recipe}") for kind in qat.RECIPES)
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


def _unpadded(rows: Rows) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(row)} |\n".replace("  ", " ") for row in rows)


def pages() -> dict[Path, str]:
    """Returns the up-to-date content of each generated file, by its path."""
    gpu, cpu = (json.loads(path.read_text()) for path in (GPU_RESULTS, CPU_RESULTS))
    tables = {
        "jobs": _job_rows(gpu),
        "qat": _qat_rows(gpu),
        "norms": _kernel_rows(gpu, NORMS),
        "quantizers": _kernel_rows(gpu, QUANTIZERS),
        "cpu": _cpu_rows(cpu),
    }
    page = ROOT / "docs/performance.md"
    text = re.sub(
        r"(<!--(\w+)-->\n)(?:\|.*\n)*",
        lambda found: found[1] + _unpadded(tables[found[2]]),
        page.read_text(),
    )
    return {page: text, ROOT / "docs/speed.svg": _chart(gpu)}


if __name__ == "__main__":
    for path, content in pages().items():
        path.write_text(content)
