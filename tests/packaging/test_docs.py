"""Checks the manual's samples, signatures, commands, links and paths.

The words after an opening fence say how its block is checked:

    python             runs, after the page's earlier blocks and in their namespace. A `print`
                       shows its output in a comment on its line, where `...` stands for any text
    python cuda        the same, but only on a GPU
    python download    the same, but it loads a pretrained model from huggingface.co
    python signatures  is compared with the code, as is a table headed like `torch_ops.rnn.`
    sh                 its `python -m torch_ops` commands run
"""

import doctest
import functools
import importlib
import inspect
import io
import linecache
import os
import pkgutil
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from helpers import ROOT, downloaded

import torch_ops
from torch_ops.__main__ import _main
from torch_ops._cli import quantize
from torch_ops._cli.demo import training

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(.*)\n((?:.*\n)*?)```$", re.M)
OPTIONAL_LIBRARIES = ("diffusers", "onnxruntime", "timm", "torchao", "transformers")


class Block(NamedTuple):
    kind: str
    line: int
    text: str


def blocks(page, *kinds):
    text = page.read_text()
    found = (Block(m[1], text.count("\n", 0, m.start(2)), m[2]) for m in FENCE.finditer(text))
    return [block for block in found if not kinds or block.kind in kinds]


def prose(page):
    return FENCE.sub("", page.read_text())


def name_of(value):
    return getattr(value, "name", None)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes_the_checks(page):
    known = {"python", "python cuda", "python download", "python signatures", "sh", "text"}
    assert {block.kind for block in blocks(page)} <= known
    assert "```" not in prose(page), "a fence is indented or left open"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_opens_with_a_sample(page):
    opening = page.read_text().partition("\n## ")[0]
    assert FENCE.search(opening)[1] in {"python", "python download", "sh"}


def sample_runs():
    for page in PAGES:
        if on_cpu := blocks(page, "python"):
            yield pytest.param(page, on_cpu, id=page.name)
        for need in ("cuda", "download"):
            if blocks(page, f"python {need}"):
                samples, mark = blocks(page, "python", f"python {need}"), getattr(pytest.mark, need)
                yield pytest.param(page, samples, id=f"{page.name}-{need}", marks=mark)


def require_what_it_uses(code):
    for library in OPTIONAL_LIBRARIES:
        if re.search(rf"^(from|import) {library}\b", code, re.M):
            pytest.importorskip(library)
    for name in re.findall(r'from_pretrained\("([\w-]+/[\w.-]+)"', code):
        downloaded(importlib.import_module("transformers").AutoConfig.from_pretrained, name)
    if "cudnn." in code and (problem := torch_ops.settings()["cudnn_problem"]):
        (pytest.fail if os.environ.get("TORCH_OPS_TEST_CUDNN") else pytest.skip)(problem)


@pytest.mark.parametrize(("page", "samples"), list(sample_runs()))
def test_samples_run_and_print_what_they_show(page, samples, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # for the files that they write
    namespace = {"__name__": "__main__"}
    for _, line, code in samples:
        require_what_it_uses(code)
        output = io.StringIO()  # apart from what the libraries log
        namespace["print"] = functools.partial(print, file=output)
        # As a notebook does, this lets tracebacks and `accelerate` find the sample's source.
        source, name = "\n" * line + code, f"<{page.name}:{line}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), namespace)
        printed = output.getvalue()
        shown = "".join(re.findall(r"^ *print\(.*\)  # (.*\n)", code, re.M))
        matches = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
        assert matches, f"{page.name}:{line} shows {shown!r}, but prints {printed!r}"


def tabled(page, heading):
    """Yields each row, with its table's first heading, of the tables where that heading matches."""
    for prefix, body in re.findall(rf"^\| `({heading})` \|.*\n((?:\|.*\n)+)", prose(page), re.M):
        for row in body.splitlines()[1:]:
            yield prefix, row


def stated_signatures():
    for page in PAGES:
        for block in blocks(page, "python signatures"):
            for entry in re.split(r"\n(?! )", block.text.strip()):
                yield entry.partition(" -> ")[0]
        for prefix, row in tabled(page, r"torch_ops\.[\w.]*"):
            if call := re.match(r"\| `(\w+\(.*?\))`", row):
                yield prefix + call[1]


def parameters_of(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("stated", list(stated_signatures()), ids=lambda s: s.partition("(")[0])
def test_signatures_are_those_of_the_code(stated):
    name, parameters = re.fullmatch(r"([\w.]+)\((.*)\)", stated, re.S).groups()
    stand_in = eval(f"lambda {' '.join(parameters.split())}: None", {"torch": torch})
    assert parameters_of(stand_in) == parameters_of(pkgutil.resolve_name(name))


def test_schemas_are_those_of_the_ops():
    rows = [row for _, row in tabled(ROOT / "docs/api.md", r"torch\.ops\.torch_ops\.")]
    listed = {name for row in rows for name in re.findall(r"`(.+?)`", row.split("|")[1])}
    registered = torch._C._dispatch_get_all_op_names()
    assert {f"torch_ops::{name}" for name in listed} == {
        name for name in registered if re.match("torch_ops::[a-z]", name)
    }
    spelled_out = re.findall(r"^\| `(\w+)` \| `(\(.*)` \|$", "\n".join(rows), re.M)
    assert spelled_out
    for name, schema in spelled_out:
        actual = getattr(torch.ops.torch_ops, name).default._schema
        assert actual == torch._C.parse_schema(f"torch_ops::{name}{schema}")


def test_every_public_name_is_in_the_reference():
    pages = "api norms elementwise accelerate quantization schemes qat resuming export gguf rnn"
    pages += " distillation"
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages.split())
    members = [getattr(torch_ops, name) for name in torch_ops.__all__]
    modules = [torch_ops, *filter(inspect.ismodule, members)]
    names = {name for module in modules for name in module.__all__}
    assert not names - set(re.findall(r"(?<=[`.])\w+(?=[`(])", text))


def public_callables(owner=torch_ops, path="torch_ops"):
    """Yields the public functions, classes and methods, except methods that torch defines."""
    if inspect.ismodule(owner):
        names = owner.__all__
    else:
        inherited = {name for base in owner.__mro__[1:] for name in vars(base)}
        names = [name for name in vars(owner) if name[0] != "_" and name not in inherited]
    for name in names:
        member = getattr(owner, name)
        if callable(member) or isinstance(member, property):
            yield pytest.param(member, id=f"{path}.{name}")
        if inspect.ismodule(member) or inspect.isclass(member):
            yield from public_callables(member, f"{path}.{name}")


@pytest.mark.parametrize("member", list(public_callables()))
def test_every_public_name_describes_its_arguments(member):
    assert member.__doc__
    if isinstance(member, property) or member is torch_ops.cudnn.TensorDescriptor:
        return  # users do not call these with arguments
    described = re.findall(r"^    (\w+): ", inspect.cleandoc(member.__doc__), re.M)
    assert described == [name for name in inspect.signature(member).parameters if name != "self"]


def stated_commands():
    scripts = "".join(block.text for page in PAGES for block in blocks(page, "sh"))
    found = re.findall(r"python3? -m torch_ops\b([^#|>\n]*)", scripts.replace("\\\n", ""))
    return sorted({arguments.strip() for arguments in found})


@pytest.mark.parametrize("arguments", stated_commands())
def test_commands_run(arguments, monkeypatch):
    monkeypatch.setattr(training, "run", lambda device: 0)  # test_demo.py does the training
    monkeypatch.setattr(quantize, "run", lambda arguments: 0)  # and so does test_command.py
    assert _main(shlex.split(arguments)) == 0


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    found = set()
    for heading in re.findall(r"^#+ (.+)", prose(page), re.M):
        slug = anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        found.add(anchor)
    return found


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", prose(page))
    assert not [link for link in links if not resolves(page, link)]


def exists(path):
    """The package is looked for where it is installed, since the tests may run on a wheel."""
    root = Path(torch_ops.__file__).parents[1] if path.startswith("torch_ops/") else ROOT
    return any(root.glob(path.rstrip("/")))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_paths_exist(page):
    paths = re.findall(
        r"`((?:benchmarks|csrc|docs|examples|tests|torch_ops)/[\w./*-]+)`", prose(page)
    )
    assert not [path for path in paths if not exists(path)]
