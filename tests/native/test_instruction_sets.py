"""The CPU kernels of the instruction sets that this processor would not choose by itself."""

import pytest
import torch
from helpers import run_python

from torch_ops._core import native

ORDER = ["portable", "avx2", "avx512"]
KERNEL_TESTS = [
    "tests/norm/test_norm_values.py",
    "tests/norm/test_norm_add.py",
    "tests/quant/test_fake_quantize.py",
    "tests/quant/test_quant_conventions.py",
    "tests/quant/test_quant_layouts.py::test_granularities",
    "tests/quant/test_quant_layouts.py::test_random_problems",
    "tests/quant/test_quant_modules.py::test_ranges_on_any_axis_and_layout",
    "tests/native/test_native_ops.py",
    "tests/dynamic/test_dynamic.py::test_widths",
    "tests/dynamic/test_dynamic.py::test_extreme_values",
    "tests/dynamic/test_dynamic.py::test_random_schemes",
    "tests/dynamic/test_search.py::test_rows_of_any_width",
    "tests/dynamic/test_search.py::test_extreme_importances",
]


def test_the_choice_follows_torchs():
    stock = torch.backends.cpu.get_cpu_capability().lower()
    assert (stock if stock in ORDER else "portable") == native.CPU_INSTRUCTION_SET


@pytest.mark.parametrize(("name", "capability"), [("portable", "default"), ("avx2", "avx2")])
def test_older_instruction_set(name, capability):
    if ORDER.index(name) >= ORDER.index(native.CPU_INSTRUCTION_SET):
        pytest.skip(f"{name} is not older than this processor's own choice")
    script = (
        "import sys, pytest, torch, torch_ops;"
        f"assert torch_ops._core.native.CPU_INSTRUCTION_SET == {name!r};"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    # Torch's own kernels for these sets round a floating zero point differently. How rows are
    # shared among threads does not depend on the set.
    wanted = "not floating_zero_point and not row_counts"
    selection = ["-m", "not cuda", "-k", wanted, "-q", "-x", "-p", "no:cacheprovider"]
    done = run_python("-c", script, *KERNEL_TESTS, *selection, ATEN_CPU_CAPABILITY=capability)
    assert done.returncode == 0, done.text
