"""Draws the README's chart: the time of whole jobs, relative to the stock model's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

WIDTH, LEFT, STOCK_LENGTH, TOP = 800, 300, 340, 58
PITCH, BAR, HEADING = 21, 15, 30  # the heights of a row, a bar and a heading
OURS, STOCK, FAINT = "#1a5fb4", "#deddda", "#5e5c64"


class Bar(NamedTuple):
    label: str
    stock_ms: float
    our_ms: float


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{" " * bool(attributes)}{attributes}>{words}</text>'


def _box(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{color}"/>'


def _row(bar: Bar, top: int) -> list[str]:
    ratio, baseline = bar.our_ms / bar.stock_ms, top + BAR - 3
    end, stock_end = LEFT + ratio * STOCK_LENGTH, LEFT + STOCK_LENGTH
    times = f"{bar.stock_ms:.1f} → {bar.our_ms:.1f} ms"
    return [
        _text(LEFT - 8, baseline, bar.label, 'text-anchor="end"'),
        _box(LEFT, top, STOCK_LENGTH, BAR, STOCK),
        _box(LEFT, top, end - LEFT, BAR, OURS),
        _box(stock_end, top - 3, 1, PITCH, FAINT),
        _text(min(end, stock_end) - 5, baseline, f"{ratio:.2f}", 'text-anchor="end" fill="white"'),
        _text(WIDTH - 16, baseline, times, f'text-anchor="end" fill="{FAINT}"'),
    ]


def draw(groups: Mapping[str, Sequence[Bar]], subtitle: str) -> str:
    title = "Time of an eager step, relative to the stock model's (shorter is faster)"
    parts = [
        _text(16, 24, title, 'font-size="16" font-weight="bold"'),
        _text(16, 43, subtitle, f'fill="{FAINT}"'),
        _text(LEFT + STOCK_LENGTH, TOP + HEADING - 10, "stock", 'text-anchor="middle"'),
    ]
    top = TOP
    for heading, bars in groups.items():
        top += HEADING
        parts.append(_text(16, top - 10, heading, 'font-weight="bold"'))
        for bar in bars:
            parts += _row(bar, top)
            top += PITCH
    height = top + 8
    frame = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#241f31">'
    )
    return "\n".join([frame, _box(0, 0, WIDTH, height, "white"), *parts, "</svg>\n"])
