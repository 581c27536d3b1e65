"""`python -m torch_ops rnn`: prints the size and the layout of an RNN's weight buffer."""

import argparse
import dataclasses
import json

import torch

from torch_ops import rnn
from torch_ops._core import checks
from torch_ops._core.cudnn_library import dtype_name
from torch_ops.rnn.spec import BIASES, GATES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cell", choices=list(GATES), required=True)
    parser.add_argument("--input-size", type=int, required=True)
    parser.add_argument("--hidden-size", type=int, required=True)
    parser.add_argument("--num-layers", type=int, default=1)
    parser.add_argument("--bidirectional", action="store_true")
    parser.add_argument("--proj-size", type=int, default=0)
    parser.add_argument("--bias-mode", choices=list(BIASES), default="double")
    dtypes = [dtype_name(dtype) for dtype in checks.FLOATING_DTYPES]
    parser.add_argument("--dtype", choices=dtypes, default="float32")


def run(arguments: argparse.Namespace) -> None:
    """Prints the report. Raises ValueError if the arguments describe no valid RNN."""
    given = {f.name: getattr(arguments, f.name) for f in dataclasses.fields(rnn.RNNSpec)}
    spec = rnn.RNNSpec(**given | {"dtype": getattr(torch, arguments.dtype)})
    count, layout = rnn.num_weights(spec), rnn.weight_layout(spec)
    size = count * spec.dtype.itemsize
    if arguments.json:
        slots = {name: slot._asdict() for name, slot in layout.items()}
        facts = {"spec": given, "num_weights": count, "bytes": size, "layout": slots}
        print(json.dumps(facts, indent=2))
        return
    print(f"{count:,} weights, {size:,} bytes in {arguments.dtype}\n")
    rows = [("name", "offset", "shape")]
    rows += [(name, f"{at:,}", " x ".join(map(str, shape))) for name, (at, shape) in layout.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, offset, shape in rows:
        print(f"{name:{widths[0]}}  {offset:>{widths[1]}}  {shape}")
