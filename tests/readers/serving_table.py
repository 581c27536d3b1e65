"""Reads the manual's table of which reader serves which recipe, so that tests can check it."""

from pathlib import Path

CARDS = {"A100": 80, "H100": 90, "B200": 100}  # with their compute capabilities
WEIGHTS, WITH_INPUTS = "Weights", "Weights and inputs"


def _read():
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    lines = page[page.index("| Recipe |") :].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0].strip('`"'): dict(zip(headings, row, strict=True)) for row in rows}


TABLE = _read()  # the cells by their recipes, and then by their headings
