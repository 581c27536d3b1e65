"""What in a model runs on the kernels, and what does not."""

import collections
import dataclasses

from torch.nn import Module

from torch_ops._accelerate import match as nomination
from torch_ops._accelerate import patch as takeover
from torch_ops._accelerate import pipelines
from torch_ops._accelerate.candidates import candidates, class_name, delegates
from torch_ops._accelerate.formula import Objection
from torch_ops._accelerate.models import is_our_own
from torch_ops._core import compat, devices
from torch_ops.qat import survey

_NOT_ASKED = Objection("it has not been taken over", "call accelerate")
_SHALLOW_COPY = Objection("it is a shallow copy, and runs its original", "call accelerate")
_COMPILED = Objection("it is compiled, where Inductor fuses its stock forward")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Modules have the names that `named_modules` gives them."""

    accelerated: list[str]
    skipped: dict[str, str]
    _classes: dict[str, str]
    # After `qat.prepare`: the names of weights, and the share of all parameters that is rounded.
    quantized: list[str] = dataclasses.field(default_factory=list)
    unquantized: dict[str, str] = dataclasses.field(default_factory=dict)
    quantized_share: float = 0.0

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
        states = dict.fromkeys(self.accelerated, "accelerated")
        states |= {name: f"skipped: {reason}" for name, reason in self.skipped.items()}
        counts = collections.Counter((self._classes[name], state) for name, state in states.items())
        rows = [("Class", "Modules", "State"), *((c, str(n), s) for (c, s), n in counts.items())]
        width = max(len(kind) for kind, _, _ in rows)
        return "\n".join(f"{kind:<{width}}  {count:>7}  {state}" for kind, count, state in rows)


def report(model: object) -> Report:
    """Which norms and fake quantizers of `model` run on torch_ops's kernels, as it is now.

    Args:
        model: Whatever `accelerate` takes, before or after that call.

    Returns:
        A record that prints as a table by class. `accelerated` is a list of module names, and
        `skipped` a dict from the names of the others to the reason. After `qat.prepare`,
        `quantized` and `unquantized` say the same of the weights, beside the `quantized_share`.
    """
    model = pipelines.as_one_model("report", model)
    compiled = {
        inner for outer in model.modules() if compat.is_compiled(outer) for inner in outer.modules()
    }
    result = Report([], {}, {})
    for name, module in candidates(model):
        objection = _find_objection(module, module in compiled)
        if objection is not None and delegates(module):
            continue
        result._classes[name] = class_name(module)
        if objection := objection or _find_device_objection(module):
            result.skipped[name] = str(objection)
        else:
            result.accelerated.append(name)
    return _with_weights(result, model) if survey.is_prepared(model) else result


def _with_weights(result: Report, model: Module) -> Report:
    rounded = 0
    for weight in survey.weights(model):
        if reason := survey.state_of(weight):
            result.unquantized[weight.name] = reason
        else:
            result.quantized.append(weight.name)
            rounded += weight.shape.numel()
    share = rounded / survey.count_parameters(model)
    return dataclasses.replace(result, quantized_share=share)


def _find_objection(module: Module, is_compiled: bool) -> Objection | None:
    installed = takeover.installed_in(module)
    if installed is None:
        if is_our_own(module):
            return takeover.find_slot_objection(module)
        found = nomination.examine(module)
        if isinstance(found, Objection):
            return found
        return takeover.find_slot_objection(module) or _NOT_ASKED
    if installed.module is not module:
        return _SHALLOW_COPY
    installed.review()  # as its next call would
    objection = installed.why_not() or installed.formula.objection(module)
    if objection is None and is_compiled and not installed.formula.gains_when_compiled:
        return _COMPILED
    return objection


def _find_device_objection(module: Module) -> Objection | None:
    """Offloaded weights are on the meta device between their calls."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not tensor.is_meta and not devices.has_kernels(tensor.device):
            return Objection(f"this build has no kernels for {tensor.device}")
    return None
