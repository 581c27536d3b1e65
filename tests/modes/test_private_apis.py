"""Checks that only compat.py uses torch's private APIs, and that each has a working fallback."""

import ast
from pathlib import Path
from types import SimpleNamespace

import torch
from helpers import ROOT, run_python

from torch_ops._core import compat


def private_names_in(path):
    """Yields the private torch names in a file, including attributes of modules, tensors, ops."""
    theirs = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(torch.ops.aten.add.Tensor)}
    # Torch documents these two as methods that subclasses may override.
    theirs -= {"_load_from_state_dict", "_save_to_state_dict"}
    for node in ast.walk(ast.parse(path.read_text())):
        dotted = []
        if isinstance(node, ast.ImportFrom):
            dotted = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            dotted = [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            dotted = [f"torch.{node.attr}" if node.attr in theirs else text]
        for name in dotted:
            first, *rest = name.split(".")
            is_private = any(part.startswith("_") and not part.endswith("__") for part in rest)
            if first == "torch" and is_private and not name.startswith("torch.ops.torch_ops"):
                yield name


def test_no_other_module_names_one():
    package = Path(compat.__file__).parents[1]
    found = {
        path.name: names for path in package.rglob("*.py") if (names := [*private_names_in(path)])
    }
    assert found.keys() == {"compat.py"}, found


def test_the_package_works_without_each_and_without_all():
    folders = f"{Path(compat.__file__).parents[2]}:{ROOT / 'tests/support'}"
    paths = {"PYTHONPATH": folders, "OMP_NUM_THREADS": "1"}
    script = ROOT / "tests/modes/without_private_api.py"
    done = run_python(script, compat.__file__, CUDA_VISIBLE_DEVICES="", **paths)
    outcomes = [line.split()[0] for line in done.stdout.splitlines()]
    assert outcomes == ["passed"] * (len(compat.PRIVATE_APIS) + 1), done.text


def test_objects_without_their_private_attributes():
    bare = SimpleNamespace()
    assert compat.argument_names(bare)[0] == "argument 1"
    assert compat.zero_tensor_kernel(bare) is None
    assert compat.may_have_forward_hooks(bare)
    assert compat.original_of(type("FakeTensor", (), {})()) is None
