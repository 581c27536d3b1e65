"""`python -m torch_ops info`: what is installed, and whether it works."""

import dataclasses
import json
from typing import Any

import torch_ops
from torch_ops._cli import self_check
from torch_ops._core import eager


def report(as_json: bool) -> int:
    """Returns the exit status: 1 if a check failed."""
    eager.load()
    settings, devices = torch_ops.settings(), torch_ops.list_devices()
    checks = {
        entry.device: self_check.run(entry.device, settings["cudnn"] is not None)
        for entry in devices
    }
    facts = {
        "settings": settings,
        "targets": torch_ops.list_targets(),
        "devices": [dataclasses.asdict(entry) for entry in devices],
        "self_check": checks,
    }
    print(json.dumps(facts, indent=2) if as_json else _as_text(facts))
    return int(any(result != "ok" for results in checks.values() for result in results.values()))


def _section(title: str, rows: dict[str, Any]) -> str:
    width = max(map(len, rows))
    lines = (f"  {name:{width}}  {value or 'none'}" for name, value in rows.items())
    return "\n".join([title, *lines])


def _as_text(facts: dict[str, Any]) -> str:
    sections = [
        _section("Settings", facts["settings"]),
        _section("Built for", {kind: " ".join(names) for kind, names in facts["targets"].items()}),
    ]
    for entry in facts["devices"]:
        traits = [entry["name"], f"{entry['memory'] / 2**30:.1f} GiB"]
        if entry["capability"]:
            traits.append("compute capability {}.{}".format(*entry["capability"]))
        if not entry["supported"]:
            traits.append("no kernels in this build")
        title = f"{entry['device']}: {', '.join(traits)}"
        sections.append(_section(title, facts["self_check"][entry["device"]]))
    return "\n\n".join(sections)
