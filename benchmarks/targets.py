"""States the figures that torch_ops aims for, and compares them with the measured ones."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import jobs, patterns

ABOVE_WEIGHTS = "GiB above weights"
_QAT = "qat+accelerate"
# The least percentage of the floor that each case of `patterns.py` should reach on a GPU.
OF_THE_FLOOR = {"forward": 95, "step": 92}


class Target(NamedTuple):
    """The most that a contender's figure may be, as a multiple of its baseline's."""

    job: str
    contender: str
    baseline: str
    most: float
    unit: str = "ms"
    other_job: str | None = None  # the job of the baseline, if it is not `job`


class Outcome(NamedTuple):
    row: str
    figure: str
    target: str
    measured: str
    is_met: bool


def _diffusion(job: str, eager: float, compiled: float) -> list[Target]:
    return [
        Target(job, "accelerate", "stock", eager),
        Target(job, "accelerate", "compile", 1, ABOVE_WEIGHTS),
        Target(job, "accelerate+compile", "compile", compiled),
    ]


TARGETS = [
    Target("llama", "accelerate", "liger", 0.98),
    Target("llama", "accelerate", "liger", 1, ABOVE_WEIGHTS),
    Target("qwen3", "accelerate", "liger", 0.91),
    Target("qwen3", "accelerate", "compile", 0.98),
    *_diffusion("wan", 0.80, 0.96),
    *_diffusion("flux", 0.85, 0.98),
    *_diffusion("dit", 0.83, 0.95),
    Target("vae, channels-last", "accelerate", "stock", 0.235),
    Target("vae, nchw", "accelerate", "stock", 0.45),
    Target("unet", "accelerate", "stock", 0.78),
    *(
        Target(job, "accelerate", "stock", 0.5 if job == "Qwen3, one token" else 1.02)
        for job in jobs.SMALL
    ),
    *(
        Target(job, contender, "compile", 1.01)
        for job in jobs.BLOCKS
        for contender in ("nn+compile", "nn+accelerate+compile")
    ),
    *(
        Target(f"qat llama, {recipe}", _QAT, _QAT, 1.05, other_job=f"qat llama, {nearest}")
        for recipe, nearest in jobs.NEAREST_RECIPES.items()
    ),
    *(Target(job, "accelerate", "stock", 1) for job in jobs.UNTUNED | jobs.CPU),
]


def compare(results: dict[str, Any]) -> Iterator[Outcome]:
    """Yields the outcome of each target whose figures are in the results."""
    rows = {name: row for section in results.values() for name, row in section.items()}
    for case in patterns.GPU_CASES:
        if times := rows.get(case.name):
            reached = {p: 100 * times["floor"][p] / times["torch_ops"][p] for p in OF_THE_FLOOR}
            yield Outcome(
                case.name,
                "% of the floor, forward/step",
                "at least " + "/".join(map(str, OF_THE_FLOOR.values())),
                "/".join(f"{percent:.1f}" for percent in reached.values()),
                all(reached[phase] >= least for phase, least in OF_THE_FLOOR.items()),
            )
    for job, contender, baseline, most, unit, other_job in TARGETS:
        sides = (job, contender), (other_job or job, baseline)
        ours, theirs = (rows.get(name, {}).get(who, {}).get(unit) for name, who in sides)
        if ours and theirs:
            kind = "Time" if unit == "ms" else "Memory"
            figure = f"{kind} of {contender} over {other_job or baseline}"
            ratio = ours / theirs
            yield Outcome(job, figure, f"at most {most}", f"{ratio:.3f}", ratio <= most)
