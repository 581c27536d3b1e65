"""`python -m torch_ops build`: compiles the eager layer ahead of time."""

import sys

from torch_ops._core import eager


def run() -> int:
    """Builds the eager layer unless it is cached, and returns the exit status."""
    try:
        print(f"The eager layer is ready: {eager.import_layer(retries=True).__file__}")
    except eager.Unavailable as error:
        print(f"torch_ops cannot use its eager layer, because {error}.", file=sys.stderr)
        return 1
    return 0
