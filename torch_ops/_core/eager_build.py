"""Compiles the C++ eager layer for the running torch, into a cache that all processes share."""

import contextlib
import hashlib
import os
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
NEWEST_TORCH = (2, 16)
SOURCES = native.FOLDER / "_eager"
# After this long, a process stops waiting for another process's build and compiles for itself.
_PATIENCE_SECONDS = 180


class Unavailable(Exception):
    """Says why the eager layer cannot be used, and what the user can do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")


def _torch_release() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


def _options() -> list[str]:
    root, standard = Path(torch.__file__).parent, 17 if _torch_release() < (2, 12) else 20
    return [
        *(f"-std=c++{standard}", "-O2", "-DNDEBUG"),
        *("-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        *("-isystem", str(root / "include"), "-isystem", sysconfig.get_path("include")),
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"),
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


def _compile(folder: Path, log: Path) -> Path | None:
    """Compiles the library and returns its path. If that fails, writes `log` and returns None.

    The compiler writes into a temporary folder, so only a complete file ever enters the cache.
    """
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        remedy = f"Install one or set CXX, and run `{COMMAND}`"
        raise Unavailable(f"there is no C++ compiler called {compiler[0]}", remedy)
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
        built = Path(private, "built")
        command = [*compiler, str(SOURCES / "module.cpp"), *_options(), "-o", str(built)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode == 0:
            log.unlink(missing_ok=True)
            return built.replace(folder / f"{_digest(built.read_bytes())}.so")
        if done.returncode < 0:  # The next attempt may succeed, so no failure is logged.
            raise Unavailable("its compiler was killed", f"Run `{COMMAND}`")
        log.write_bytes(f"{shlex.join(command)}\n".encode() + done.stdout)
    return None


def ensure_built(retries: bool = False) -> Path:
    """Returns the path of the library, after compiling it if necessary, or raises `Unavailable`.

    A build that has failed before is tried again only if `retries` is set.
    """
    if _torch_release() > NEWEST_TORCH and os.environ.get(SWITCH) != "1":
        remedy = f"Update torch_ops, or set {SWITCH}=1 to compile it all the same"
        raise Unavailable(f"it has not been tested with torch {torch.__version__}", remedy)
    folder = cache_folder()
    log = folder / "failure.log"
    try:
        if library := _find(folder):
            return library
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            # The lock only avoids duplicate builds, so it is safe to go on without it. The
            # operating system releases it if its holder is killed.
            with contextlib.suppress(filelock.Timeout, NotImplementedError):
                stack.enter_context(filelock.FileLock(folder / "lock", _PATIENCE_SECONDS))
            library = _find(folder)
            if library is None and (retries or not log.exists()):
                library = _compile(folder, log)
    except OSError as error:
        remedy = "Set TORCH_EXTENSIONS_DIR to a folder that can be written"
        raise Unavailable(f"its cache cannot be used ({error})", remedy) from error
    if library is None:
        raise Unavailable("its build failed", f"See {log}, and then run `{COMMAND}`")
    return library
