"""Asks a `vllm_worker.py` what vLLM holds once it has loaded a checkpoint."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

VARIABLE = "TORCH_OPS_TEST_VLLM"  # names the folder in which vLLM is installed


class Layer(NamedTuple):
    """A layer that vLLM holds as codes."""

    scheme: str  # the name of vLLM's class for it
    inputs: str | None  # what the kernel of a linear layer rounds its inputs to
    input_scales: list[float]  # NVFP4's tensor scales for the inputs


class Loaded(NamedTuple):
    """A model in vLLM, whose names it goes by."""

    tensors: dict[str, torch.Tensor]  # with decoded weights in the place of codes and scales
    layers: dict[str, Layer]


class Refusal(Exception):
    """vLLM raised an error, and this holds its traceback."""


class Reader:
    """A process in which vLLM takes the machine for a card of the given compute capability."""

    def __init__(self, capability, scratch):
        self.scratch = scratch
        worker = Path(__file__).with_name("vllm_worker.py")
        # The tests are of vLLM's default settings.
        variables = {k: value for k, value in os.environ.items() if not k.startswith("VLLM_")}
        with (scratch / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, worker, str(capability), scratch],
                env=variables | {"PYTHONPATH": os.path.abspath(os.environ[VARIABLE])},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def _ask(self, path):
        if self.process.poll() is None:
            self.process.stdin.write(os.fsencode(path) + b"\n")
        if not self.process.stdout.readline():
            raise RuntimeError(f"vLLM's process ended:\n{(self.scratch / 'log').read_text()}")
        result = torch.load(self.scratch / "result.pt")
        if isinstance(result, str):
            raise Refusal(f"{path}\n{result}")
        return result

    def round(self, x, codes, scales):
        """Has vLLM round `x` as an input, and the tiles with these codes and scales once more."""
        torch.save((x, codes, scales), self.scratch / "tensors.pt")
        return self._ask(self.scratch / "tensors.pt")

    def load(self, folder):
        tensors, layers = self._ask(folder)
        return Loaded(tensors, {name: Layer(*fields) for name, fields in layers.items()})

    def close(self):
        self.process.kill()
        self.process.communicate()
