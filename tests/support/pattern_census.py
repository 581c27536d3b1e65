"""Counts the classes that have a pattern to fuse, and those of them that `accelerate` fuses.

The patterns are found without torch_ops, by watching the tensors in a run of the stock model. Run
this file to sweep all architectures of transformers and print the counts: `make census`.
"""

import argparse
import collections
import contextlib
import linecache
import re
import sys
import traceback
import warnings

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

import torch_ops

# The names that `report` may give to a fusion of each pattern.
FUSIONS = {
    "rope": {"rope", "norm and rope"},
    "gated activation": {"gated activation"},
    "add and norm": {"add and norm"},
    "modulated norm": {"modulated norm"},
    "group norm and SiLU": {"group norm and SiLU"},
}
_ROPE_FUNCTION = re.compile(r"appl.*(rot|rope)")
_ROPE_LINE = re.compile(r"rotate_\w+\(")
_ACTIVATION = re.compile(r"GELU|SiLU")


def _is_in_rope(frame):
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return _ROPE_FUNCTION.search(frame.f_code.co_name) or _ROPE_LINE.search(line)


class Patterns(TorchFunctionMode):
    """Collects in `found` the name of each module that computes a pattern, with that pattern."""

    def __init__(self, model):
        super().__init__()
        self.found, self.stack, self.origins = set(), [], WeakTensorKeyDictionary()
        self.handles = []
        for name, module in model.named_modules():
            self.handles += [
                module.register_forward_pre_hook(lambda *_, name=name: self.stack.append(name)),
                module.register_forward_hook(self.leave),
            ]

    def __exit__(self, *error):
        for handle in self.handles:
            handle.remove()
        return super().__exit__(*error)

    def origin(self, x):
        """Returns what made `x`, if the module that is running did."""
        kind, owner = self.origins.get(x, (None, None)) if torch.is_tensor(x) else (None, None)
        return kind if self.stack and owner == self.stack[-1] else None

    def leave(self, module, args, output):
        self.stack.pop()
        is_leaf = next(module.children(), None) is None
        if not (self.stack and is_leaf and len(args) == 1 and torch.is_tensor(output)):
            return
        name, kind = type(module).__name__, None
        if isinstance(module, torch.nn.GroupNorm):
            kind = "group norm"
        elif re.search(r"(Layer|RMS)Norm$", name):
            kind = "norm"
            self.note("add and norm", self.origin(args[0]) == "sum")
        elif _ACTIVATION.search(name) and not re.search("Quick|Clipped", name):
            kind = "activation"
            is_silu = "SiLU" in name
            self.note("group norm and SiLU", is_silu and self.origin(args[0]) == "group norm")
        if kind:
            self.origins[output] = kind, self.stack[-1]

    def note(self, pattern, is_found):
        if is_found:
            self.found.add((self.stack[-1], pattern))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not (self.stack and args and torch.is_tensor(result)):
            return result
        name, kind = function.__name__.strip("_"), None
        are_tensors = len(args) == 2 and all(map(torch.is_tensor, args))
        are_alike = are_tensors and args[0].shape == args[1].shape
        if name in ("to", "float", "type_as"):
            kind = self.origin(args[0])
        elif name in ("silu", "gelu"):
            kind = "activation"
            is_after_norm = self.origin(args[0]) == "group norm"
            self.note("group norm and SiLU", name == "silu" and is_after_norm)
        elif name == "add" and are_alike and not _is_in_rope(sys._getframe(1)):
            kind = "sum"
        elif name == "mul" and are_tensors:
            origins = set(map(self.origin, args))
            self.note("rope", _is_in_rope(sys._getframe(1)))
            self.note("gated activation", are_alike and "activation" in origins)
            is_per_sample = args[1].ndim == 3 and args[1].shape[1] == 1 < args[1].shape[2]
            self.note("modulated norm", "norm" in origins and is_per_sample)
        if kind:
            self.origins[result] = kind, self.stack[-1]
        return result


def step(model, run):
    """Returns the output, and all the gradients in one vector."""
    torch.manual_seed(0)
    output = run(model)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    parameters = [p for p in model.parameters() if p.requires_grad]
    loss = (output * weights.to(output)).sum()
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True, retain_graph=True)
    return output.detach(), torch.cat([grad.flatten() for grad in grads])


def error(ours, stock):
    return ((ours.double() - stock.double()).norm() / stock.double().norm()).item()


def census(model, run, tolerance=1e-4):
    """Compares `model` before and after `accelerate`, and tells which patterns are fused."""
    with Patterns(model) as patterns:
        run(model)
    expected = step(model, run)
    results = step(torch_ops.accelerate(model), run)
    report, states = torch_ops.report(model), {}
    torch_ops.restore(model)
    for found, stock in zip(results, expected, strict=True):
        assert found.dtype is stock.dtype and found.stride() == stock.stride()
        assert error(found, stock) < tolerance, error(found, stock)
    for name, pattern in patterns.found:
        key = type(model.get_submodule(name)).__name__, pattern
        # A gated norm's own kernel includes its activation.
        is_fused = name in report.accelerated or FUSIONS[pattern] & {*report.fused.get(name, ())}
        states[key] = states.get(key, False) or bool(is_fused)
    return states


def away_from_kinks(model, run):
    """Tries other weights, and then float64, since a rounding error can flip a ReLU's gradient."""
    for _ in range(3):
        with contextlib.suppress(AssertionError):
            return census(model, run)
        model.train().eval()  # Some models cache values that depend on their weights.
        for parameter in model.parameters():
            parameter.data += 1e-3 * torch.randn_like(parameter)
    return census(model.double(), run)


def sweep():
    import transformers
    from architectures import TRIES, architectures, batch_for, output_of, tiny
    from conftest import let_torchvision_import

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="by default, all")
    let_torchvision_import()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    def run(model):
        return output_of(model, batch_for(model, model.dtype))

    states, outcomes = {}, collections.Counter()
    for model_type in parser.parse_args().model_types or architectures():
        for kept in TRIES:
            try:
                model = tiny(model_type, torch.float32, kept=kept)
                assert all(result.isfinite().all() for result in step(model, run))
                break
            except Exception:
                model = None
        try:
            found = away_from_kinks(model, run) if model else {}
            outcome = "right" if model else "not built"
        except Exception:
            found, outcome = {}, "WRONG"
            traceback.print_exc()
        outcomes[outcome] += 1
        states |= found
        print(model_type, outcome, *(key for key in found if not found[key]), flush=True)
    print(dict(outcomes))
    for pattern in FUSIONS:
        own = [is_fused for (_, kind), is_fused in states.items() if kind == pattern]
        print(f"{pattern}: {sum(own)} of {len(own)} classes")
    return outcomes["WRONG"] > 0


if __name__ == "__main__":
    raise SystemExit(sweep())
