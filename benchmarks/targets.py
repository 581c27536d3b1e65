"""States the figures that torch_ops aims for, and compares them with the measured ones."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import cases, jobs, patterns

ABOVE_WEIGHTS = "GiB above weights"
COPIES = "float copies beside the model"
_QAT = "qat+accelerate"
# The least percentage of the floor that these cases should reach on a GPU.
OF_THE_FLOOR = {case.name: {"forward": 95, "step": 92} for case in patterns.GPU_CASES}
OF_THE_FLOOR |= {cases.Case(op, (14336, 4096)).name: {"forward": 40} for op in cases.SEARCHES}


class Target(NamedTuple):
    """The most that a contender's figure may be, as a multiple of its baseline's."""

    job: str
    contender: str
    baseline: str
    most: float
    unit: str = "ms"
    other_job: str | None = None  # the job of the baseline, if it is not `job`
    per: str | None = None  # a contender of both jobs, by whose figure each side is divided first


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
    *(
        Target(f"qat of {kind}", _QAT, _QAT, 1.05, other_job=f"qat of {nearest}", per="accelerate")
        for kind, nearest in jobs.NEAREST_KINDS.items()
    ),
    *(Target(job, _QAT, "unsearched+accelerate", 1.06) for job in jobs.SEARCH),
    Target("distillation", f"{_QAT}+distil", f"{_QAT}+labels", 1.45),
    Target("distillation", f"{_QAT}+distil", f"{_QAT}+labels", 1, ABOVE_WEIGHTS),
    *(
        Target(name, who, "stock", most)
        for group, most in ((jobs.DECODING, 1), (jobs.CPU_DECODING, 1.5))
        for name, job in group.items()
        for who in job.contenders[1:]
    ),
    *(Target(job, "accelerate", "stock", 1) for job in jobs.UNTUNED | jobs.CPU),
]
# Each figure of an export or a load should stay under these.
CHECKPOINT_LIMITS = {"s": 60, COPIES: 1}


def compare(results: dict[str, Any]) -> Iterator[Outcome]:
    """Yields the outcome of each target whose figures are in the results."""
    rows = {name: row for section in results.values() for name, row in section.items()}
    for name, wanted in OF_THE_FLOOR.items():
        if times := rows.get(name):
            reached = {p: 100 * times["floor"][p] / times["torch_ops"][p] for p in wanted}
            yield Outcome(
                name,
                f"% of the floor, {'/'.join(wanted)}",
                "at least " + "/".join(map(str, wanted.values())),
                "/".join(f"{percent:.1f}" for percent in reached.values()),
                all(reached[phase] >= least for phase, least in wanted.items()),
            )

    def figure_of(job: str, contender: str, unit: str, per: str | None) -> float | None:
        own, divisor = (rows.get(job, {}).get(who, {}).get(unit) for who in (contender, per))
        found: float | None = own if per is None else own and divisor and own / divisor
        return found

    for job, contender, baseline, most, unit, other_job, per in TARGETS:
        sides = (job, contender), (other_job or job, baseline)
        ours, theirs = (figure_of(name, who, unit, per) for name, who in sides)
        if ours and theirs:
            kind = "Slowdown" if per else "Time" if unit == "ms" else "Memory"
            figure = f"{kind} of {contender} over {other_job or baseline}"
            ratio = ours / theirs
            yield Outcome(job, figure, f"at most {most}", f"{ratio:.3f}", ratio <= most)
    for name, steps in results.get("checkpoints", {}).items():
        for step, (unit, limit) in itertools.product(steps, CHECKPOINT_LIMITS.items()):
            measured = steps[step][unit]
            yield Outcome(
                name, f"{step}, {unit}", f"under {limit}", str(measured), measured < limit
            )
