"""Merges runs into the recorded results of their device, and updates the manual.

A row of a run replaces the recorded row as a whole, so that the figures of a row always come from
one run. The other recorded rows stay.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import manual, report

Results = dict[str, Any]


def merge(recorded: Results, run: Results) -> Results:
    """Returns the recorded results with the rows of `run` in them.

    The recorded setup stays. Its list of "updates" has an entry for each merged run that still has
    rows in the results. An entry names those rows, and says how the run's setup differed.
    """
    sections = {title: rows for title, rows in run.items() if title != "setup"}
    names = [f"{title}: {name}" for title, rows in sections.items() for name in rows]
    setup = recorded["setup"]
    updates = [
        update | {"rows": [name for name in update["rows"] if name not in names]}
        for update in setup.get("updates", [])
    ]
    differences = {key: value for key, value in run["setup"].items() if setup.get(key) != value}
    updates.append(differences | {"rows": names})
    merged = recorded | {title: recorded.get(title, {}) | rows for title, rows in sections.items()}
    return merged | {"setup": setup | {"updates": [update for update in updates if update["rows"]]}}


def _times(entry: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    """Yields each time in the results, with the keys that lead to it."""
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _times(value, (*path, key))
        elif key in ("ms", "no_grad", *report.PHASES):
            yield (*path, key), value


def changes(recorded: Results, run: Results) -> list[list[str]]:
    """Tabulates each time of `run` beside the recorded time that it replaces."""
    before = dict(_times(recorded))
    rows = [["Figure", "Recorded", "New", "Ratio"]]
    for path, new in _times(run):
        if old := before.get(path):
            rows.append([" / ".join(path), f"{old:.2f}", f"{new:.2f}", f"{new / old:.3f}"])
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.merge", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the JSON files that the runs wrote")
    parser.add_argument(
        "--dry-run", action="store_true", help="print how the times differ, and write nothing"
    )
    arguments = parser.parse_args(argv)
    try:
        runs = [json.loads(path.read_text()) for path in arguments.runs]
        paths = [manual.RESULTS / report.file_name(run["setup"]["device"]) for run in runs]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"runs: each must be a results file of the benchmark ({error!r})")
    for run, path in zip(runs, paths, strict=True):
        if path.exists():
            recorded = json.loads(path.read_text())
            print(report.markdown(changes(recorded, run)), end="\n\n")
            run = merge(recorded, run)
        if not arguments.dry_run:
            report.write(run, path)
            print(f"Wrote {path}")
    if not arguments.dry_run:
        manual.main()


if __name__ == "__main__":
    main()
