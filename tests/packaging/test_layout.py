"""The package's top level shows only what users import, and its imports run one way."""

import ast
import graphlib
from pathlib import Path

import pytest

import torch_ops

PACKAGE = Path(torch_ops.__file__).parent

# A part may import itself and the parts of earlier lines, but no other part of its own line.
LEVELS = [
    ["_core"],
    ["_ops", "rnn"],
    ["schemes", "lowlevel", "cudnn", "_torch_ao"],
    ["nn", "_accelerate", "qat", "_introspection"],
    ["_report", "_stored"],
    ["__init__"],
    ["_cli"],
    ["__main__"],
]
QAT_LEVELS = [
    ["basis", "pieces"],
    ["modules", "quantizers", "merging", "divergence"],
    ["fixed", "keeping", "recipes", "matmul", "substitution"],
    ["generating", "layers", "formats", "records"],
    ["modes", "recording", "select"],
    ["heads"],
    ["lora", "sampling"],
    ["siblings", "arguments", "predicting", "trained"],
    ["comparing", "references", "teaching"],
    ["adapter_files", "baking", "calibrating", "distilling", "exporting", "planning"],
    ["additions", "gguf_export"],
    ["preparing"],
    ["loading"],
    ["__init__"],
]


def file_of(name):
    """Returns the file of the module `name`, or None if that is no module of the package."""
    first, *parts = name.split(".")
    path = PACKAGE.joinpath(*parts)
    files = (path / "__init__.py", path.with_suffix(".py")) if first == "torch_ops" else ()
    return next((file.relative_to(PACKAGE) for file in files if file.is_file()), None)


def imports_of(file):
    """Yields the files that `file` imports, inside functions too."""
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import):
            yield from filter(None, (file_of(alias.name) for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            found = (file_of(f"{node.module}.{a.name}") or file_of(node.module) for a in node.names)
            yield from filter(None, found)


FILES = [file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py")]
IMPORTS = {file: set(imports_of(file)) for file in FILES}


@pytest.mark.parametrize(("folder", "levels"), [(".", LEVELS), ("qat", QAT_LEVELS)])
def test_imports_run_one_way(folder, levels):
    level = {part: number for number, parts in enumerate(levels) for part in parts}
    part = {
        file: file.relative_to(folder).parts[0].removesuffix(".py")
        for file in FILES
        if file.is_relative_to(folder)
    }
    assert set(part.values()) == set(level)
    assert not [
        f"{file} imports {other}"
        for file in part
        for other in IMPORTS[file] & part.keys()
        if part[other] != part[file] and level[part[other]] >= level[part[file]]
    ]


def test_no_files_import_each_other():
    assert len([*graphlib.TopologicalSorter(IMPORTS).static_order()]) == len(FILES)


def test_whatever_looks_public_at_the_top_is():
    names = {file.parts[0].removesuffix(".py") for file in FILES}
    assert {name for name in names if not name.startswith("_")} <= set(torch_ops.__all__)


def test_qat_never_asks_for_the_class_of_a_scheme():
    schemes = set(torch_ops.schemes.__all__) - {"Scheme"}
    for file in (PACKAGE / "qat").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
                named = {
                    getattr(part, "id", getattr(part, "attr", None))
                    for part in ast.walk(node.args[1])
                }
                assert not named & schemes, f"{file}:{node.lineno}"
