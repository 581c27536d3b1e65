"""The command line: `python -m torch_ops demo`."""

import argparse
import sys
from collections.abc import Sequence

import torch

from torch_ops._demo import training


def _main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="train a small quantized transformer on torch's ops and on ours, and compare"
    )
    demo.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if it can be used")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        demo.error("--device cuda: torch sees no GPU")
    return training.compare(arguments.device)


if __name__ == "__main__":
    sys.exit(_main())
