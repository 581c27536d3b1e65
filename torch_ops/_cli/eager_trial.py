"""Checks each op on a newly built eager layer, whose path is the only argument.

`_core/eager_build.py` runs this in a process of its own, because a layer that does not fit an
untested torch may crash.
"""

import sys
from pathlib import Path

from torch_ops._cli import self_check
from torch_ops._core import eager

if __name__ == "__main__":
    eager.layer = eager.import_library(Path(sys.argv[1]))
    results = self_check.run("cpu", has_cudnn=False).items()
    sys.exit("\n".join(f"{op}: {result}" for op, result in results if result != "ok") or 0)
