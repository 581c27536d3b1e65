"""Draws the README's chart from a results file: python -m benchmarks.chart RESULTS.json OUT.svg"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.report import percent

CASES = {
    "layer_norm 401408x96 bf16": "Layer norm, 96 wide",
    "layer_norm 4096x768 bf16": "Layer norm, 768 wide, 6 MB",
    "layer_norm 16384x4096 bf16": "Layer norm, 4096 wide",
    "layer_norm 16384x4097 bf16": "Layer norm, 4097 wide",
    "layer_norm 32x1048576 bf16": "Layer norm, a million wide",
    "layer_norm 128x96x56x56 bf16 nchw": "Layer norm over NCHW's channels",
    "rms_norm 16384x4096 bf16": "RMS norm, 4096 wide",
    "rms_norm 8192x32x128 bf16 qkv": "RMS norm of qkv[:, 0]",
    "per_channel 14336x4096 bf16": "Fake quantization per channel",
    "dynamic_int4 14336x4096 bf16": "Dynamic int4 in groups of 32",
}
PEERS = {"compile": "torch.compile", "liger": "Liger", "cudnn": "cuDNN", "quack": "QuACK"}
SERIES = {"torch_ops": "#1a5fb4", "fastest peer": "#e69f00", "eager torch or torchao": "#9a9996"}

WIDTH, LEFT, TOP = 800, 240, 88
BAR, GAP = 12, 8  # heights
PER_PERCENT = 4.2


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{" " * bool(attributes)}{attributes}>{words}</text>'


def _box(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{color}"/>'


def _bars(times: dict[str, Any]) -> list[tuple[float, str]]:
    """The length of each series' bar, and what follows its figure."""
    steps = {name: percent(times, name, "step") for name in times if "step" in times[name]}
    best = max(PEERS.keys() & steps.keys(), key=steps.__getitem__)
    return [(steps["torch_ops"], ""), (steps[best], f" {PEERS[best]}"), (steps["torch"], "")]


def draw(results: dict[str, Any]) -> str:
    pitch = len(SERIES) * BAR + GAP
    bottom, floor = TOP + len(CASES) * pitch, LEFT + 100 * PER_PERCENT
    setup = results["setup"]
    parts = [
        _box(0, 0, WIDTH, bottom + 8, "white"),
        _text(
            16,
            24,
            "Forward and backward pass, in percent of the speed of plain copies",
            'font-size="16" font-weight="bold"',
        ),
        _text(16, 43, f"bfloat16, {setup['device']}, torch {setup['torch']}"),
        _box(floor, TOP - 6, 1, bottom - TOP + 6, "#c0bfbc"),
        _text(floor, TOP - 11, "memory copy", 'text-anchor="middle"'),
    ]
    for index, (name, color) in enumerate(SERIES.items()):
        left = 16 + 120 * index
        parts += [_box(left, TOP - 21, BAR, BAR, color), _text(left + BAR + 5, TOP - 11, name)]
    for row, (case, label) in enumerate(CASES.items()):
        top = TOP + row * pitch
        parts.append(_text(LEFT - 8, top + 1.5 * BAR + 4, label, 'text-anchor="end"'))
        bars = zip(_bars(results["cases"][case]), SERIES.values(), strict=True)
        for index, ((figure, note), color) in enumerate(bars):
            y, length = top + index * BAR, figure * PER_PERCENT
            parts.append(_box(LEFT, y, length, BAR - 1, color))
            x, style = LEFT + length + 4, 'font-size="10"'
            if figure > 70:  # inside the bar, clear of the line
                x, style = x - 8, f'{style} text-anchor="end"' + ' fill="white"' * (index == 0)
            parts.append(_text(x, y + 9, f"{figure:.0f}{note}", style))
    frame = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 8}" '
        'font-family="sans-serif" font-size="12" fill="#241f31">'
    )
    return "\n".join([frame, *parts, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    Path(sys.argv[2]).write_text(draw(json.loads(Path(sys.argv[1]).read_text())))
