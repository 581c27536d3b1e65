"""Runs the examples in the docstrings of the public interface.

Each example starts with `torch` and `torch_ops` imported, in an empty folder. A line that needs a
GPU or a download is marked `# doctest: +SKIP`.
"""

import doctest
import inspect
import os
import re

import pytest
import torch

import torch_ops

OPTIONAL_LIBRARIES = ("diffusers", "peft", "safetensors", "timm", "torchao", "transformers")


def public_names(module=torch_ops):
    """Yields the path and the value of each name in `__all__`, and in those of its modules."""
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from public_names(value)


def docstrings():
    """Yields the path and the docstring of each public name, and of each class's own methods."""
    yield "torch_ops", torch_ops.__doc__
    for path, value in public_names():
        yield path, value.__doc__
        for name in vars(value) if inspect.isclass(value) else ():
            if not name.startswith("_"):
                yield f"{path}.{name}", getattr(value, name).__doc__


CALLABLES = {path: value for path, value in public_names() if callable(value)}
WITH_EXAMPLES = {path: text for path, text in docstrings() if ">>>" in (text or "")}


@pytest.mark.parametrize("path", CALLABLES)
def test_every_public_function_and_class_has_an_example(path):
    assert doctest.DocTestParser().get_examples(CALLABLES[path].__doc__ or "")


def require_what_it_uses(code):
    for library in OPTIONAL_LIBRARIES:
        if re.search(rf"^(from|import) {library}\b", code, re.M):
            pytest.importorskip(library)
    if "cudnn.create_" in code and (problem := torch_ops.settings()["cudnn_problem"]):
        (pytest.fail if os.environ.get("TORCH_OPS_TEST_CUDNN") else pytest.skip)(problem)


@pytest.mark.parametrize("path", WITH_EXAMPLES)
def test_examples_run_and_print_what_they_show(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__", "torch": torch, "torch_ops": torch_ops}
    test = doctest.DocTestParser().get_doctest(WITH_EXAMPLES[path], namespace, path, None, None)
    run = [example for example in test.examples if not example.options.get(doctest.SKIP)]
    require_what_it_uses("".join(example.source for example in run))
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(test, out=report.append).failed, "".join(report)
