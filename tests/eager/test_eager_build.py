"""How the eager layer is compiled and cached, and what happens where it cannot be."""

import concurrent.futures
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch
from helpers import ROOT, run_python

import torch_ops
from torch_ops.__main__ import _main
from torch_ops._core import eager, eager_build

CALL = """
import torch, torch_ops
assert torch_ops.layer_norm(torch.tensor([1.0, 3.0]), 2, eps=0).tolist() == [-1, 1]
print("problem:", torch_ops.settings()["eager_layer_problem"])
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets up an empty cache, and a fake compiler that copies the real library.

    Half way through the copy, the compiler runs the shell script `hook` if that exists.
    """
    if eager.layer is eager.ABSENT:
        pytest.skip(f"the eager layer is not in use: {eager.problem}")
    script = tmp_path / "c++"
    script.write_text(f"""#!/bin/sh
for output; do :; done
echo run >> {tmp_path}/runs
head -c 9999 {eager.layer.__file__} > "$output"
[ ! -e {tmp_path}/hook ] || . {tmp_path}/hook
cat {eager.layer.__file__} > "$output"
""")
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv(eager.SWITCH, raising=False)
    return tmp_path


def runs_of(compiler):
    return (compiler / "runs").read_text().count("run") if (compiler / "runs").exists() else 0


def start_anew(monkeypatch, call=lambda x: torch_ops.layer_norm(x, 2, eps=0)):
    """Makes three calls as if in a new process, and returns their warnings."""
    for name, value in (("layer", eager.ABSENT), ("problem", "untried"), ("_is_tried", False)):
        monkeypatch.setattr(eager, name, value)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert call(torch.tensor([1.0, 3.0])).tolist() == [-1, 1]
    return [str(warning.message) for warning in caught]


def test_importing_and_tracing_compile_nothing(compiler):
    script = "import torch, torch_ops; torch_ops.layer_norm(torch.ones(2, device='meta'), 2)"
    assert run_python("-c", script).returncode == 0
    assert not (compiler / "cache").exists()


def test_the_first_call_compiles_once_and_says_so(compiler, monkeypatch, capsys):
    for lines in (1, 0):
        assert not start_anew(monkeypatch)
        assert capsys.readouterr().err.count("compiling the eager layer") == lines
        assert torch_ops.settings()["eager_layer"].startswith(str(compiler))
    assert runs_of(compiler) == 1


def test_the_variable_turns_it_off(compiler, monkeypatch, capsys):
    monkeypatch.setenv(eager.SWITCH, "0")
    assert not start_anew(monkeypatch) and not runs_of(compiler)
    assert _main(["info"]) == 0
    assert "eager_layer_problem  TORCH_OPS_EAGER_LAYER is 0" in capsys.readouterr().out


def block_the_cache(compiler, monkeypatch):
    (compiler / "cache").write_text("a file, in which not even root can make a folder")


OBSTACLES = {
    r"no C\+\+ compiler called absent. Install one": lambda _, m: m.setenv("CXX", "absent"),
    "cache cannot be used .* Set TORCH_EXTENSIONS_DIR": block_the_cache,
    "build failed. See .*failure.log": lambda c, _: (c / "hook").write_text("exit 1"),
    "compiler was killed": lambda c, _: (c / "hook").write_text("kill -9 $$"),
    "does not load .* Delete": lambda c, _: (c / "hook").write_text('echo no > "$output"; exit'),
    "CXX is not a command .* Correct it": lambda _, m: m.setenv("CXX", "'c++"),
    "headers are missing. Install": lambda _, m: m.setattr("sysconfig.get_path", lambda _: "/no"),
}


@pytest.mark.parametrize("message", OBSTACLES)
def test_an_obstacle_gives_one_warning_with_its_remedy(compiler, monkeypatch, capsys, message):
    OBSTACLES[message](compiler, monkeypatch)
    (warning,) = start_anew(monkeypatch)
    with pytest.raises(eager.Unavailable, match=message):
        eager.import_layer()
    assert torch_ops.settings()["eager_layer"] is None
    assert torch_ops.settings()["eager_layer_problem"] in warning
    assert _main(["build"]) == 1 and "cannot use its eager layer" in capsys.readouterr().err


def test_accelerate_does_not_hide_the_warning(compiler, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    norm = torch.nn.LayerNorm(2, eps=0)
    assert len(start_anew(monkeypatch, lambda x: torch_ops.accelerate(norm)(x))) == 1


def test_with_an_untested_torch_the_layer_is_used_if_it_works(compiler, monkeypatch):
    monkeypatch.setattr(eager_build, "NEWEST_TORCH", (2, 0))
    assert not start_anew(monkeypatch) and eager.problem is None


def test_with_an_untested_torch_a_layer_that_crashes_is_not_loaded(compiler, monkeypatch):
    monkeypatch.setattr(eager_build, "NEWEST_TORCH", (2, 0))
    (compiler / "hook").write_text("exit 0")  # Loading the first part of a library crashes.
    assert "build failed" in start_anew(monkeypatch)[0]
    assert "eager_trial" in (eager_build.cache_folder() / "failure.log").read_text()
    assert not [*eager_build.cache_folder().glob("*.so")]


def test_a_compiler_whose_program_was_killed_is_tried_again(compiler, monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("there is no g++")
    (script := compiler / "killed").write_text("#!/bin/sh\nkill -9 $$")
    script.chmod(0o755)
    (compiler / "hook").write_text(f'exec g++ -wrapper {script} "$@"')
    assert "compiler was killed" in start_anew(monkeypatch)[0]
    (compiler / "hook").unlink()
    assert not start_anew(monkeypatch)


def test_a_failure_does_not_count_against_another_compiler(compiler, monkeypatch):
    with monkeypatch.context() as failing:
        failing.setenv("CXX", "false")
        assert "build failed" in start_anew(monkeypatch)[0]
    assert not start_anew(monkeypatch)


def test_a_blank_cxx_means_the_usual_compiler(compiler, monkeypatch):
    monkeypatch.setenv("CXX", " ")
    monkeypatch.setenv("PATH", str(compiler), prepend=os.pathsep)
    assert not start_anew(monkeypatch) and runs_of(compiler) == 1


def test_a_file_system_without_locks(compiler, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", flock)
    assert not start_anew(monkeypatch) and runs_of(compiler) == 1


def test_headers_and_libraries_in_condas_prefix(compiler, monkeypatch):
    prefix = compiler / "conda"
    (prefix / "include/ATen").mkdir(parents=True)
    (prefix / "include/ATen/ExpandUtils.h").touch()
    monkeypatch.setattr(torch, "__file__", f"{prefix}/lib/python3/site-packages/torch/__init__.py")
    (compiler / "hook").write_text(f'echo "$@" > {compiler}/arguments')
    eager_build.ensure_built()
    arguments = (compiler / "arguments").read_text().split()
    assert {f"-isystem{prefix}/include", f"-L{prefix}/lib"} <= set(arguments)


def test_only_the_command_repeats_a_build_that_failed(compiler, monkeypatch, capsys):
    (compiler / "hook").write_text("echo the cause; exit 1")
    assert start_anew(monkeypatch) and start_anew(monkeypatch) and runs_of(compiler) == 1
    assert "the cause" in (eager_build.cache_folder() / "failure.log").read_text()
    (compiler / "hook").unlink()
    assert _main(["build"]) == 0 and "is ready" in capsys.readouterr().out
    assert not start_anew(monkeypatch) and runs_of(compiler) == 2


def test_another_torch_or_source_has_another_folder(compiler, monkeypatch):
    folders = {eager_build.cache_folder()}
    for target, value in (
        ("torch.__version__", "2.12.9"),
        (f"{eager_build.__name__}.SOURCES", compiler),
    ):
        monkeypatch.setattr(target, value)
        folders.add(eager_build.cache_folder())
    assert len(folders) == 3


def test_half_a_file_is_never_loaded(compiler):
    library = eager_build.ensure_built()
    library.write_bytes(library.read_bytes()[:9999])
    assert run_python("-c", CALL).stdout == "problem: None\n"
    assert runs_of(compiler) == 2


def test_eight_processes_share_one_build(compiler):
    (compiler / "hook").write_text("sleep 3")
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        done = list(pool.map(lambda _: run_python("-c", CALL), range(8)))
    assert [process.stdout for process in done] == ["problem: None\n"] * 8, done[0].text
    assert runs_of(compiler) == 1


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_build_that_never_ends_holds_nobody_up(compiler, monkeypatch, stop):
    (compiler / "hook").write_text(f"rm {compiler}/hook; sleep 600")
    first = subprocess.Popen([sys.executable, "-c", CALL], cwd=ROOT, start_new_session=True)
    try:
        while (compiler / "hook").exists() and first.poll() is None:
            time.sleep(0.1)
        first.send_signal(stop)  # its compiler lives on
        if stop is signal.SIGSTOP:
            monkeypatch.setattr(eager_build, "_PATIENCE_SECONDS", 1)
        start = time.monotonic()
        assert not start_anew(monkeypatch) and eager.problem is None
        assert time.monotonic() - start < 60 and runs_of(compiler) == 2
    finally:
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
