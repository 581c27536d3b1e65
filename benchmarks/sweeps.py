"""Generates the sweeps, which cover the widths, dtypes and row counts between the listed cases."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.cases import FORMATS, NORMS, SCHEMES, Case

Precision = dict[str, Any]  # the dtype arguments of a `Case`

USUAL: list[Precision] = [{"dtype": torch.bfloat16}, {"dtype": torch.float32}]
OTHER: list[Precision] = [{"dtype": torch.float16}, {"dtype": torch.float64}]
MIXED: list[Precision] = [
    {"dtype": torch.bfloat16, "parameter_dtype": torch.float32},
    {"dtype": torch.float32, "out_dtype": torch.bfloat16},
    {"dtype": torch.bfloat16, "parameter_dtype": torch.float32, "out_dtype": torch.float32},
]


def _spread(first: int, last: int, multiple: int, remainder: int, per_octave: int = 3) -> list[int]:
    """Returns geometrically spaced widths that leave `remainder` when divided by `multiple`."""
    steps = round(per_octave * math.log2(last / first))
    points = (first * (last / first) ** (step / steps) for step in range(steps + 1))
    return sorted(
        {round((point - remainder) / multiple) * multiple + remainder for point in points}
    )


DENSE = range(128, 16384 + 1, 128)
SOME_DENSE = _spread(128, 16384, 128, 0)
POWERS_OF_TWO = [2**power for power in range(4, 19)]
# Each group has an op, a name for its widths, the widths, and the dtypes.
GROUPS: list[tuple[str, str, Sequence[int], list[Precision]]] = [
    *((op, "multiples of 128", DENSE, USUAL) for op in NORMS[:2]),
    *((op, "multiples of 128", SOME_DENSE, USUAL) for op in NORMS[2:]),
    *((op, "multiples of 128", SOME_DENSE, OTHER + MIXED) for op in NORMS[:2]),
    ("layer_norm", "powers of two", POWERS_OF_TWO, USUAL + OTHER + MIXED),
    ("layer_norm", "multiples of 8 to 16K", _spread(24, 16376, 16, 8), USUAL),
    ("layer_norm", "multiples of 8 to 256K", _spread(20488, 262136, 16, 8), USUAL),
    ("layer_norm", "odd to 16K", _spread(17, 16383, 2, 1), USUAL),
    ("layer_norm", "odd to 16K", _spread(17, 16383, 2, 1, per_octave=1), OTHER + MIXED),
    ("layer_norm", "odd to 256K", _spread(20481, 262143, 2, 1), USUAL),
    ("layer_norm", "to 1M", _spread(330000, 1048576, 8, 0), USUAL),
    ("per_tensor", "", [4096], USUAL + OTHER),
    ("per_channel", "", [16, 128, 1001, 4096, 16384, 262144], USUAL + OTHER),
    ("groups", "", [128, 4096], USUAL + OTHER),
    ("learned", "", [128, 1001, 4096, 16384], USUAL),
    ("observing", "", [4096], USUAL),
    *((op, "", [128, 768, 2048, 11008, 28672], USUAL) for op in SCHEMES if op not in FORMATS),
    ("dynamic_int8", "odd", [1001, 4097], USUAL),
]

# Each of these cases is timed with 1, 10, 100... rows.
ROW_CASES = [
    *(Case("layer_norm", (1, width)) for width in (128, 768, 4096, 4097, 65536)),
    Case("rms_norm", (1, 4096)),
    Case("per_channel", (1, 4096)),
    Case("learned", (1, 4096), torch.float32),
    Case("dynamic_int8", (1, 4096)),
]
MOST_ROWS, MOST_BYTES = 10**6, 2e9


def over_widths(megabytes: int) -> dict[str, list[Case]]:
    """Returns named groups of cases that differ in width, with inputs of this many megabytes."""
    groups = {}
    for op, name, widths, precisions in GROUPS:
        for precision in precisions:
            elements = megabytes * 1e6 / precision["dtype"].itemsize
            cases = [Case(op, (math.ceil(elements / w), w), **precision) for w in widths]
            groups[f"{op} {cases[0].precision}{', ' * bool(name)}{name}"] = cases
    return groups


def over_rows() -> dict[str, list[Case]]:
    """Returns named groups of cases, in which each case has ten times the rows of the last."""
    counts = [10**power for power in range(round(math.log10(MOST_ROWS)) + 1)]
    return {
        f"{case.op} {case.width} {case.precision}": [
            dataclasses.replace(case, shape=(rows, case.width))
            for rows in counts
            if rows * case.width * case.dtype.itemsize <= MOST_BYTES
        ]
        for case in ROW_CASES
    }
