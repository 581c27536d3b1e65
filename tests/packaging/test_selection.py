"""Checks the lists by which conftest.py picks tests, which a renamed file would drop out of."""

from conftest import QUICK_CASES, SLOW, VERSIONED
from helpers import ROOT


def test_the_lists_name_existing_tests():
    files = list(ROOT.glob("tests/*/test_*.py"))
    assert not (VERSIONED | SLOW) - {file.stem.removeprefix("test_") for file in files}
    assert not set(QUICK_CASES) - {file.parent.name for file in files}
