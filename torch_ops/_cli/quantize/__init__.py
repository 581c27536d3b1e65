"""`python -m torch_ops quantize`: makes an accurate low-bit model from a pretrained one."""

import argparse
import dataclasses
import importlib.util
import sys

from torch_ops._cli.quantize.options import Options, Refusal, add_arguments

__all__ = ["add_arguments", "run"]


def _check(options: Options) -> None:
    if options.column is not None and options.data is None:
        raise Refusal("--column names a column of --data, which is not given")
    needed = ["accelerate", "compressed_tensors", "transformers"]
    needed += ["datasets"] * (options.data is not None) + ["peft"] * options.lora
    if missing := [name.replace("_", "-") for name in needed if not importlib.util.find_spec(name)]:
        raise Refusal(f"it needs more packages: pip install {' '.join(missing)}")


def run(arguments: argparse.Namespace) -> int:
    """Runs the command, and returns the exit status."""
    options = Options(**{f.name: getattr(arguments, f.name) for f in dataclasses.fields(Options)})
    try:
        _check(options)
        from torch_ops._cli.quantize import pipeline  # which imports transformers

        pipeline.run(options)
    except Refusal as refusal:
        print(f"python -m torch_ops quantize: {refusal}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to resume.", file=sys.stderr)
        return 130
    return 0
