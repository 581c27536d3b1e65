"""Times every launch plan of the norms on this GPU, and prints cost tables fitted to the times."""

import argparse
import dataclasses
import math
import re
import statistics
import sys
import textwrap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import plans
from benchmarks.cases import Case
from benchmarks.contenders import OURS
from benchmarks.measure import Workload
from benchmarks.timing import Clock

# The microseconds that each candidate takes on one case.
Timings = dict[plans.Plan, float]
Costs = dict[str, float]

WIDTHS = (64, 96, 128, 192, 320, 512, 768, 1024, 1536, 2048, 2560, 3584, 4096, 5120, 7168, 8192)
WIDTHS_IN_CLUSTERS = (12288, 16384, 24576, 36864, 49152, 65536)
_ALL = (*WIDTHS, *WIDTHS_IN_CLUSTERS)
_ODD = [width + 1 for width in _ALL if width > 150]
_NORM, _FP32 = Case("layer_norm", ()), Case("layer_norm", (), torch.float32)
# For each cost table: a case that uses it (the shape is filled in later), and the widths to fit on.
TABLES: dict[str, tuple[Case, Sequence[int]]] = {
    "kLongPackForward": (_NORM, _ALL),
    "kWideParameterForward": (dataclasses.replace(_NORM, parameter_dtype=torch.float32), _ALL),
    "kShortPackForward": (_FP32, [width for width in _ALL if width <= 32768]),
    "kShortPackClusterForward": (_FP32, range(36864, 131073, 8192)),
    "kAddForward": (Case("add_rms_norm", ()), _ALL),
    "kPeeledForward": (_NORM, _ODD),
    "kStagedForward": (dataclasses.replace(_NORM, layout="transposed"), [w + 1 for w in WIDTHS]),
    "kCrosswiseForward": (dataclasses.replace(_NORM, layout="transposed"), WIDTHS[:12]),
    "kDirectBackward": (_NORM, _ALL),
    "kPeeledBackward": (_NORM, _ODD),
    "kStagedBackward": (dataclasses.replace(_NORM, layout="transposed"), [w + 1 for w in WIDTHS]),
    "kCrosswiseBackward": (dataclasses.replace(_NORM, layout="transposed"), WIDTHS[:12]),
}


def time_candidates(table: str, case: Case, clock: Clock) -> Timings:
    workload, function = Workload(case, clock), OURS.build(case)
    outputs = [function(*operands) for operands in workload.operands]

    def forward(index: int) -> object:
        return function(*workload.operands[index])

    def backward(index: int) -> object:
        operands, grads = workload.operands[index], workload.grads[index]
        return torch.autograd.grad(outputs[index], operands, grads, retain_graph=True)

    run: Callable[[int], object] = backward if table.endswith("Backward") else forward
    timings = {}
    for plan in plans.candidates(lambda: run(0)):
        if plan.table == table:
            with plans.forced(plan):
                timings[plan] = workload.time(run, range(workload.sets))
    return timings


def chosen(timings: Timings, costs: Costs) -> plans.Plan:
    return min(timings, key=lambda plan: sum(costs[k] * plan.amounts[k] for k in costs))


def excess(timings: Timings, plan: plans.Plan) -> float:
    """Returns by how many percent the plan is slower than the fastest candidate."""
    return 100 * (timings[plan] / min(timings.values()) - 1)


def fit(cases: Sequence[Timings], built_in: Costs) -> Costs:
    """Returns costs under which the fastest plan of each case is the cheapest.

    A plan that is p percent slower than the fastest should cost at least min(p, 10) more. The loss
    is a smooth hinge, because it does no harm if a slow plan costs even more than that. A slight
    pull towards the built-in costs settles the terms that the cases do not determine.
    """
    prior = torch.tensor(list(built_in.values()), dtype=torch.float64)
    amounts, margins = [], []
    for timings in cases:
        table = prior.new_tensor([[*p.amounts.values(), excess(timings, p)] for p in timings])
        amounts.append(table[:, :-1] - table[table[:, -1].argmin(), :-1])
        margins.append(table[:, -1].clamp(max=10))
    units = torch.cat(amounts).square().mean(0).rsqrt().nan_to_num(posinf=0)
    all_amounts = pad_sequence(amounts, batch_first=True)
    all_margins = pad_sequence(margins, batch_first=True, padding_value=-math.inf)
    change = torch.zeros_like(prior, requires_grad=True)

    def loss() -> Tensor:
        shortfalls = all_margins - all_amounts @ (prior + change * units)
        total = shortfalls.logsumexp(1).mean() + 0.02 * change.square().sum()
        (change.grad,) = torch.autograd.grad(total, change)
        return total.detach()

    torch.optim.LBFGS([change], max_iter=25, line_search_fn="strong_wolfe").step(loss)
    costs = [float(f"{cost:.3g}") for cost in (prior + change * units).tolist()]
    return dict(zip(built_in, costs, strict=True))


def describe(table: str, cases: Sequence[Timings]) -> str:
    """Returns the fitted table as C++, under a comment that compares it with the built-in one."""
    built_in = next(iter(cases[0])).costs
    now = [excess(timings, chosen(timings, built_in)) for timings in cases]
    # Each case is judged by a table that was fitted without it.
    others = ([other for other in cases if other is not timings] or cases for timings in cases)
    held_out = (fit(rest, built_in) for rest in others)
    fitted = [excess(t, chosen(t, costs)) for t, costs in zip(cases, held_out, strict=True)]
    verdicts = (
        f"{name} {statistics.mean(losses):.1f}% (at worst {max(losses):.1f}%)"
        for name, losses in (("built in", now), ("fitted", fitted))
    )
    fields = ", ".join(f".{k}\0=\0{v:g}" for k, v in fit(cases, built_in).items() if abs(v) > 1e-6)
    body = textwrap.indent(textwrap.fill(fields + "}};", 96), "    ").replace("\0", " ")
    comment = f"// Slower than the fastest plan, on {len(cases)} widths: {', '.join(verdicts)}."
    return f'{comment}\n{table}{{"{table}", {{\n{body}'


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument(
        "--filter", default="", metavar="REGEX", help="fit only the matching tables"
    )
    parser.add_argument(
        "--megabytes", type=int, default=64, help="size of each input (default: 64)"
    )
    parser.add_argument("--verbose", action="store_true", help="also print each candidate's time")
    arguments = parser.parse_args(argv)
    try:
        tables = [table for table in TABLES if re.search(arguments.filter, table)]
    except re.error as error:
        parser.error(f"--filter: {error}")
    if not tables:
        parser.error(f"--filter: matches none of {', '.join(TABLES)}")
    if arguments.megabytes <= 0:
        parser.error("--megabytes: must be positive")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    clock = Clock(torch.device("cuda"))
    print(f"// {torch.cuda.get_device_name()}, inputs of {arguments.megabytes} MB")
    for table in tables:
        template, widths = TABLES[table]
        cases = []
        for width in widths:
            rows = 8 * math.ceil(arguments.megabytes * 1e6 / (8 * width * template.dtype.itemsize))
            case = dataclasses.replace(template, shape=(rows, width))
            # A card without clusters has no candidates for the widest rows.
            if timings := time_candidates(table, case, clock):
                cases.append(timings)
            for plan, time in timings.items() if arguments.verbose else ():
                print(f"{table}  {case.name}  {plan.shape}  {time:.1f} us", file=sys.stderr)
        print(
            describe(table, cases) if cases else f"// This card does not use {table}.", flush=True
        )


if __name__ == "__main__":
    main()
