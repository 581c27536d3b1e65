"""The public function `report`, which joins what `accelerate` and QAT say about a model."""

import collections
import dataclasses

from torch_ops._accelerate import pipelines
from torch_ops._accelerate.report import block_states, module_states
from torch_ops.qat import select


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `report`. Modules have the names that `named_modules` gives them."""

    accelerated: list[str]
    skipped: dict[str, str]
    _classes: dict[str, str]  # the name of each module's class, for the table
    # These three describe the weights, and are filled in only after `qat.prepare`.
    quantized: list[str] = dataclasses.field(default_factory=list)
    unquantized: dict[str, str] = dataclasses.field(default_factory=dict)
    quantized_share: float = 0.0
    # These two describe the modules whose `forward` has something to fuse.
    fused: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    unfused: dict[str, str] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        if not (self.quantized or self.unquantized):
            return self._table()
        lines = [
            f"QAT rounds {len(self.quantized)} weights, {self.quantized_share:.1%} of the "
            "parameters."
        ]
        for reason, count in collections.Counter(self.unquantized.values()).items():
            example = next(name for name, own in self.unquantized.items() if own == reason)
            lines.append(
                f"It leaves out {example}{f' and {count - 1} more' * (count > 1)}: {reason}."
            )
        return "\n".join([self._table(), "", *lines] if self._classes else lines)

    def _table(self) -> str:
        if not self._classes:
            return "The model has no norm and no fake quantizer."
        states = [(name, "accelerated") for name in self.accelerated]
        states += [(name, f"fused: {', '.join(patterns)}") for name, patterns in self.fused.items()]
        states += [(name, f"skipped: {reason}") for name, reason in self.skipped.items()]
        states += [(name, f"not fused: {reason}") for name, reason in self.unfused.items()]
        counts = collections.Counter((self._classes[name], state) for name, state in states)
        rows = [("Class", "Modules", "State"), *((c, str(n), s) for (c, s), n in counts.items())]
        width = max(len(kind) for kind, _, _ in rows)
        return "\n".join(f"{kind:<{width}}  {count:>7}  {state}" for kind, count, state in rows)


def report(model: object) -> Report:
    """Tells which parts of `model` run on torch_ops's kernels at present.

    Args:
        model: Anything that `accelerate` takes, before or after that call.

    Returns:
        A record that prints as a table by class. Its `accelerated` lists the names of the norms and
        fake quantizers on the kernels, and its `skipped` maps the name of each other one to the
        reason. `fused` maps the name of each module with fusions to their names, and `unfused` says
        why others were not made. After `qat.prepare`, `quantized` lists the weights that are
        rounded, `unquantized` maps each other one to the reason, and `quantized_share` is the
        fraction of all parameters that is rounded.

    Example:
        >>> import torch, torch_ops
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.BatchNorm1d(8))
        >>> torch_ops.report(torch_ops.accelerate(model))
        Class        Modules  State
        LayerNorm          1  accelerated
        BatchNorm1d        1  skipped: there is no kernel for this kind of norm
    """
    model = pipelines.as_one_model("report", model)
    result = Report([], {}, {})
    for name, class_name, skip_reason in module_states(model):
        result._classes[name] = class_name
        if skip_reason is None:
            result.accelerated.append(name)
        else:
            result.skipped[name] = str(skip_reason)
    for name, class_name, patterns, reasons in block_states(model):
        result._classes[name] = class_name
        if patterns:
            result.fused[name] = patterns
        if reasons:
            result.unfused[name] = "; ".join(reasons)
    quantized, unquantized, share = select.summarize(model)
    return dataclasses.replace(
        result, quantized=quantized, unquantized=unquantized, quantized_share=share
    )
