"""Writes results files, and prints them as tables."""

import argparse
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import jobs, sweeps, targets
from benchmarks.cases import Case

# Case name -> contender or "floor" -> phase -> microseconds.
Section = dict[str, dict[str, dict[str, Any]]]

PHASES = ("forward", "step")


def markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def percent(times: dict[str, dict[str, Any]], name: str, phase: str) -> float:
    return float(100 * times["floor"][phase] / times[name][phase])


def cell(times: dict[str, dict[str, Any]], name: str) -> str:
    if name not in times:
        return ""
    if "failed" in times[name]:
        return "fails"
    return " / ".join(f"{percent(times, name, p):.0f}" for p in times["floor"])


def case_table(section: Section) -> str:
    names = list(dict.fromkeys(name for times in section.values() for name in times))[1:]
    rows = [["Forward / step, % of the floor", "floor, µs", *names]]
    for case, times in section.items():
        floor = " / ".join(f"{time:.0f}" for time in times["floor"].values())
        rows.append([case, floor, *(cell(times, name) for name in names)])
    return markdown(rows)


def sweep_table(section: Section, groups: dict[str, list[Case]]) -> str:
    """Tabulates our median and our worst percentage of the floor in each group of shapes."""
    rows = [
        [
            "% of the floor",
            "shapes",
            *(f"{p}: {what}" for p in PHASES for what in ("median", "worst")),
        ]
    ]
    for group, members in groups.items():
        if not (cases := [case.name for case in members if case.name in section]):
            continue
        row = [group, str(len(cases))]
        for phase in PHASES:
            ranked = sorted((percent(section[case], "torch_ops", phase), case) for case in cases)
            worst, worst_case = ranked[0]
            row += [f"{ranked[len(ranked) // 2][0]:.1f}", f"{worst:.1f} at {worst_case.split()[1]}"]
        rows.append(row)
    return markdown(rows)


def rows_table(section: Section, groups: dict[str, list[Case]]) -> str:
    counts = sorted({case.shape[0] for group in groups.values() for case in group})
    rows = [["Step in µs, ours (torch's), by number of rows", *(f"{count:,}" for count in counts)]]
    for group, members in groups.items():
        cells = dict.fromkeys(counts, "")
        for case in members:
            times = section.get(case.name, {})
            steps = (times.get(name, {}).get("step") for name in ("torch_ops", "torch"))
            forms = zip(("{:.1f}", " ({:.1f})"), steps, strict=True)
            cells[case.shape[0]] = "".join(form.format(step) for form, step in forms if step)
        if any(cells.values()):
            rows.append([group, *cells.values()])
    return markdown(rows)


def host_table(times: dict[str, dict[str, float]]) -> str:
    rows = [["Host time of a layer norm, µs", "torch_ops", "torch", "ratio"]]
    for phase, ours in times["torch_ops"].items():
        stock = times["torch"][phase]
        rows.append([phase, f"{ours:.1f}", f"{stock:.1f}", f"{ours / stock:.2f}"])
    return markdown(rows)


def flatten_table(section: dict[str, dict[str, float]]) -> str:
    rows = [["Step of a bfloat16 LSTM, µs", "before flatten_", "after", "ratio"]]
    for name, times in section.items():
        before, after = times["before"], times["after"]
        rows.append([name, f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}"])
    return markdown(rows)


def job_table(section: Section) -> str:
    """Tabulates each contender, and its time relative to that of the job's first contender."""
    forms = {
        "ms": ".2f",
        "relative": ".3f",
        "GiB": ".2f",
        targets.ABOVE_WEIGHTS: ".2f",
        "error": "",
    }
    rows = [["Job", "Contender", *forms]]
    for job, figures in section.items():
        baseline = next((entry["ms"] for entry in figures.values() if "ms" in entry), None)
        for who, entry in figures.items():
            if "failed" in entry:
                rows.append([job, who, "fails", *[""] * (len(forms) - 1)])
                continue
            shown = entry | {"relative": entry["ms"] / baseline}
            cells = (
                format(shown[key], form) if key in shown else "" for key, form in forms.items()
            )
            rows.append([job, who, *cells])
    return markdown(rows)


def checkpoint_table(section: Section) -> str:
    rows = [["Model", "Step", *targets.CHECKPOINT_LIMITS]]
    for name, steps in section.items():
        for step, figures in steps.items():
            rows.append([name, step, *(f"{figures[unit]:.2f}" for unit in rows[0][2:])])
    return markdown(rows)


def convergence_rows(section: dict[str, dict[str, Any]]) -> list[list[str]]:
    losses = [f"{which} loss (stock/ours)" for which in ("First", "Last")]
    rows = [["Model", "Steps", *losses, "Largest difference (%)", "Mean difference (%)"]]
    for model, curves in section.items():
        stock, ours = curves["stock"], curves["accelerate"]
        losses = [f"{stock[step]:.4f}/{ours[step]:.4f}" for step in (0, -1)]
        differences = (f"{100 * curves[f'{k} difference']:.2g}" for k in ("largest", "mean"))
        rows.append([model, str(len(stock)), *losses, *differences])
    return rows


def accuracy_table(section: dict[str, dict[str, Any]]) -> str:
    cells = [["Recipe", "Steps", "KL divergence", "Target", "Met", "Same top token", "Perplexity"]]
    for row in section.values():
        most = row["target"]
        verdict = ["", ""] if most is None else [str(most), "yes" if row["kl"] <= most else "no"]
        others = f"{row['top1']:.1%}", f"{row['perplexity']:.2f}"
        cells.append([row["recipe"], str(row["steps"]), f"{row['kl']:.4g}", *verdict, *others])
    return markdown(cells)


def target_rows(results: dict[str, Any]) -> list[list[str]]:
    rows = [[*cells, "yes" if is_met else "no"] for *cells, is_met in targets.compare(results)]
    return [["Row", "Figure", "Target", "Measured", "Met"], *(list(map(str, row)) for row in rows)]


# The first word of a section's title says what it holds.
_TABLES: dict[str, Callable[[Any], str]] = {
    "host": host_table,
    "flatten": flatten_table,
    **dict.fromkeys(jobs.SECTIONS["cuda"], job_table),
    "rows": lambda section: rows_table(section, sweeps.over_rows()),
    "checkpoints": checkpoint_table,
    "cases": case_table,
    "accuracy": accuracy_table,
    "convergence": lambda section: markdown(convergence_rows(section)),
}


def tables(results: dict[str, Any], wanted: re.Pattern[str] | None = None) -> Iterator[str]:
    """Yields a titled table for each section of the results, and last for their targets.

    With `wanted`, only the matching cases appear, and a sweep lists them instead of a summary.
    """
    for title, section in results.items():
        kind, *rest = title.replace(",", "").split()
        if wanted:
            section = {name: entry for name, entry in section.items() if wanted.search(name)}
        if kind == "setup" or not section or (wanted and kind == "host"):
            continue
        if kind != "sweep":
            table = _TABLES[kind](section)
        elif wanted:
            table = case_table(section)
        else:
            table = sweep_table(section, sweeps.over_widths(int(rest[0])))
        yield f"## {title}\n\n{table}"
    heading, *rows = target_rows(results)
    if rows := [row for row in rows if not wanted or wanted.search(row[0])]:
        yield f"## targets\n\n{markdown([heading, *rows])}"


def file_name(device_name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", device_name.lower()).strip("-") + ".json"


def write(results: dict[str, Any], path: Path) -> None:
    """Writes JSON with one line for each case, which keeps the file's diffs readable."""

    def section(entries: dict[str, Any]) -> str:
        lines = (f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        return "{\n" + ",\n".join(lines) + "\n  }"

    path.parent.mkdir(parents=True, exist_ok=True)
    sections = (f"  {json.dumps(name)}: {section(entries)}" for name, entries in results.items())
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def _describe_runs(setup: dict[str, Any]) -> str:
    """Returns a line for the setup, and one for each run that `merge.py` has added."""

    def settings(run: dict[str, Any]) -> str:
        return ", ".join(f"{key} {run[key]}" for key in run if key not in ("updates", "rows"))

    updates = (
        f"{len(update['rows'])} rows are from a later run: {settings(update) or 'the same setup'}"
        for update in setup.get("updates", [])
    )
    return "\n".join([settings(setup), *updates])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report", description="Prints a results file as tables."
    )
    parser.add_argument("results", type=Path)
    parser.add_argument(
        "--filter",
        type=re.compile,
        metavar="REGEX",
        help="print only the cases whose names match, including the single shapes of the sweeps",
    )
    arguments = parser.parse_args(argv)
    results = json.loads(arguments.results.read_text())
    print(_describe_runs(results["setup"]), *tables(results, arguments.filter), sep="\n\n")


if __name__ == "__main__":
    main()
