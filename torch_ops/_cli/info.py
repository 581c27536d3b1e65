"""`python -m torch_ops info`: prints what is installed, and checks that it works."""

import dataclasses
import json
from collections.abc import Mapping

import torch_ops
from torch_ops._cli import self_check
from torch_ops._core import eager
from torch_ops._introspection import DeviceInfo


def run(as_json: bool) -> int:
    """Prints the report, and returns the exit status, which is 1 if a check failed."""
    eager.load()
    settings, targets = torch_ops.settings(), torch_ops.list_targets()
    devices, has_cudnn = torch_ops.list_devices(), settings["cudnn"] is not None
    checks = {entry.device: self_check.run(entry.device, has_cudnn) for entry in devices}
    if as_json:
        facts = {
            "settings": settings,
            "targets": targets,
            "devices": [dataclasses.asdict(entry) for entry in devices],
            "self_check": checks,
        }
        print(json.dumps(facts, indent=2))
    else:
        print(
            _section("Settings", settings),
            _section("Built for", {kind: " ".join(names) for kind, names in targets.items()}),
            *(_section(_device_title(entry), checks[entry.device]) for entry in devices),
            sep="\n\n",
        )
    return int(any(result != "ok" for results in checks.values() for result in results.values()))


def _section(title: str, rows: Mapping[str, object]) -> str:
    width = max(map(len, rows))
    lines = (f"  {name:{width}}  {value or 'none'}" for name, value in rows.items())
    return "\n".join([title, *lines])


def _device_title(entry: DeviceInfo) -> str:
    traits = [entry.name, f"{entry.memory / 2**30:.1f} GiB"]
    if entry.capability:
        traits.append("compute capability {}.{}".format(*entry.capability))
    if not entry.supported:
        traits.append("no kernels in this build")
    return f"{entry.device}: {', '.join(traits)}"
