"""Describes the device and the libraries of a run, for the "setup" section of its results."""

import contextlib
import datetime
import importlib.metadata
from typing import Any

import torch

from torch_ops import list_devices
from torch_ops._core import eager, native

PEER_DISTRIBUTIONS = (
    "diffusers",
    "fla-core",
    "liger-kernel",
    "nvidia-cudnn-frontend",
    "nvidia-modelopt",
    "peft",
    "quack-kernels",
    "timm",
    "torchao",
    "transformers",
)


def describe_setup(device: torch.device) -> dict[str, Any]:
    setup: dict[str, Any] = {"date": datetime.date.today().isoformat(), "torch": torch.__version__}
    if device.type == "cuda":
        setup |= {"device": torch.cuda.get_device_name(device), "nvcc": native.CUDA_TOOLKIT}
    else:
        setup |= {
            "device": list_devices()[0].name,
            "threads": torch.get_num_threads(),
            "instruction_set": native.CPU_INSTRUCTION_SET,
        }
    eager.load()
    setup["eager_layer"] = eager.problem is None
    for name in PEER_DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            setup[name] = importlib.metadata.version(name)
    return setup
