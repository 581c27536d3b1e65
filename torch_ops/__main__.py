"""The command line: `python -m torch_ops {build, demo, info, quantize, rnn}`."""

import argparse
import signal
import sys
from collections.abc import Sequence

import torch

from torch_ops._cli import build, info, quantize, rnn
from torch_ops._cli.demo import training


def _main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the C++ eager layer, so that no call has to")
    demo_parser = commands.add_parser(
        "demo", help="train a small transformer with torch's ops, with ours, and with 4-bit QAT"
    )
    demo_parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="where to train (default: cuda if it is usable)"
    )
    info_parser = commands.add_parser(
        "info", help="print versions, built targets and devices, and check each op on each device"
    )
    quantize_parser = commands.add_parser(
        "quantize", help="calibrate and distil a language model in a low-bit format, and export it"
    )
    quantize.add_arguments(quantize_parser)
    rnn_parser = commands.add_parser(
        "rnn", help="print the size and the layout of cuDNN's weight buffer for an RNN"
    )
    rnn.add_arguments(rnn_parser)
    for report in (info_parser, rnn_parser):
        report.add_argument("--json", action="store_true", help="print JSON instead of text")

    arguments = parser.parse_args(argv)
    if arguments.command == "build":
        return build.run()
    if arguments.command == "info":
        return info.run(arguments.json)
    if arguments.command == "quantize":
        return quantize.run(arguments)
    if arguments.command == "rnn":
        try:
            rnn.run(arguments)
        except ValueError as error:
            rnn_parser.error(str(error))
        return 0
    if arguments.device == "cuda" and not torch.cuda.is_available():
        demo_parser.error("--device cuda: torch sees no GPU")
    return training.run(arguments.device)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # a reader such as `head` may stop early
    sys.exit(_main())
