"""Compiles the C++ eager layer for the running torch, into a cache that all processes share."""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import filelock
import torch

from torch_ops._core import native

SWITCH, COMMAND = "TORCH_OPS_EAGER_LAYER", "python -m torch_ops build"
NEWEST_TORCH = (2, 16)  # The newest that the tests have run with.
SOURCES = native.FOLDER / "_eager"
# After this long, a process stops waiting for another process's build and compiles for itself.
_PATIENCE_SECONDS = 180
_SAMPLE_HEADER = "include/ATen/ExpandUtils.h"
_KILLED = re.compile(rb"\b(Killed|Terminated)\b")


class Unavailable(Exception):
    """Says why the eager layer cannot be used, and what the user can do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")


def _torch_release() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


def _torch_roots() -> list[Path]:
    """Lists the folders that have torch's `include` and `lib`. Conda keeps some in its prefix."""
    own = Path(torch.__file__).parent
    holders = (root for root in (own, *own.parents) if (root / _SAMPLE_HEADER).is_file())
    return [*dict.fromkeys([own, next(holders, own)])]


def _options() -> list[str]:
    roots, standard = _torch_roots(), 17 if _torch_release() < (2, 12) else 20
    return [
        *(f"-std=c++{standard}", "-O2", "-DNDEBUG"),
        *("-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        *(f"-isystem{root / 'include'}" for root in roots),
        f"-isystem{sysconfig.get_path('include')}",
        *(f"-L{root / 'lib'}" for root in roots),
        *("-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"),
    ]


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def cache_folder() -> Path:
    """Returns the cache's folder for this torch, this Python and this version of the sources."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or f"{caches}/torch_extensions"
    versions = torch.__version__, torch.version.git_version, torch.version.cuda, torch.version.hip
    setup = repr((*versions, sysconfig.get_config_var("SOABI"))).encode()
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*"))]
    return Path(root, f"torch_ops-{_digest(setup, *sources)}")


def _find(folder: Path) -> Path | None:
    """Returns the cached library, if there is an intact one.

    A library is named after the digest of its contents, so one that a crash has truncated is
    ignored.
    """
    return next((p for p in folder.glob("*.so") if p.stem == _digest(p.read_bytes())), None)


def _command() -> list[str]:
    """Returns the command that compiles the layer, without the name of its output."""
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise Unavailable(f"CXX is not a command ({error})", "Correct it, or unset it") from error
    return [*compiler, str(SOURCES / "module.cpp"), *_options()]


def _run(command: list[str], **variables: str) -> subprocess.CompletedProcess[bytes]:
    environment = os.environ | variables
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
    )


def _try_out(library: Path) -> subprocess.CompletedProcess[bytes]:
    """Checks the ops on `library` in another process, which loads no other layer."""
    command = [sys.executable, "-m", "torch_ops._cli.eager_trial", str(library)]
    paths = os.pathsep.join([str(native.FOLDER.parent), *sys.path])
    return _run(command, PYTHONPATH=paths, **{SWITCH: "0"})


def _log_heading(command: list[str]) -> bytes:
    return os.fsencode(f"{shlex.join(command)}\n")


def _compile(command: list[str], folder: Path, log: Path) -> Path | None:
    """Compiles the library and returns its path. If that fails, writes `log` and returns None.

    The compiler writes into a temporary folder, so only a complete file ever enters the cache. With
    a torch that is newer than any tested one, the library must also pass a trial first.
    """
    if shutil.which(command[0]) is None:
        remedy = f"Install one or set CXX, and run `{COMMAND}`"
        raise Unavailable(f"there is no C++ compiler called {command[0]}", remedy)
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        remedy = f"Install them (python3-dev or python3-devel), and run `{COMMAND}`"
        raise Unavailable("Python's headers are missing", remedy)
    with tempfile.TemporaryDirectory(dir=folder) as private:
        print(
            f"torch_ops: compiling the eager layer for torch {torch.__version__}, once. "
            "That takes about half a minute.",
            file=sys.stderr,
            flush=True,
        )
        built = Path(private, "built.so")
        done = _run([*command, "-o", str(built)], LC_ALL="C")
        # A compiler's driver survives if one of its programs is killed, and then says so.
        if done.returncode < 0 or (done.returncode and _KILLED.search(done.stdout)):
            # The next attempt may succeed, so no failure is logged.
            raise Unavailable("its compiler was killed", f"Run `{COMMAND}`")
        if done.returncode == 0 and _torch_release() > NEWEST_TORCH:
            done = _try_out(built)
        if done.returncode == 0:
            log.unlink(missing_ok=True)
            return built.replace(folder / f"{_digest(built.read_bytes())}.so")
        ending = f"{shlex.join(done.args)} ended with status {done.returncode}\n"
        log.write_bytes(_log_heading(command) + done.stdout + os.fsencode(ending))
    return None


def ensure_built(retries: bool = False) -> Path:
    """Returns the path of the library, after compiling it if necessary, or raises `Unavailable`.

    A command that has failed before is tried again only if `retries` is set.
    """
    folder = cache_folder()
    log = folder / "failure.log"
    try:
        if library := _find(folder):
            return library
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            # The lock only avoids duplicate builds, so it is safe to go on without it, after a
            # timeout or on a file system that has none. It is released if its holder is killed.
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(filelock.FileLock(folder / "lock", _PATIENCE_SECONDS))
            library, command = _find(folder), _command()
            has_failed = log.exists() and log.read_bytes().startswith(_log_heading(command))
            if library is None and (retries or not has_failed):
                library = _compile(command, folder, log)
    except OSError as error:
        remedy = "Set TORCH_EXTENSIONS_DIR to a folder that can be written"
        raise Unavailable(f"its cache cannot be used ({error})", remedy) from error
    if library is None:
        raise Unavailable("its build failed", f"See {log}, and then run `{COMMAND}`")
    return library
