"""Finds the formula for a module: its name or its code nominates one, and a trial decides."""

import importlib
import re

from torch.nn import Module

from torch_ops._accelerate import verify as trial
from torch_ops._accelerate.formula import Formula, Objection, qualified
from torch_ops._accelerate.slots import stock_class
from torch_ops._core import compat

# By the package that a `forward` comes from. Each of these modules has a `find`, and loads only
# once a module of its library has turned up.
_INTEGRATIONS = {
    "torch.nn": "torch_nn",
    "torch.ao": "ao_quantization",
    "torch_ops": "torch_nn",
    "torchao": "torchao",
    "timm": "timm",
    "torchvision": "torchvision",
    "diffusers": "diffusers",
    "diffusers_modules": "diffusers",  # code that came with a checkpoint
    "transformers": "transformers",
    "transformers_modules": "transformers",
}
_WITHOUT_KERNEL = re.compile(r"(Batch|Instance|Response)Norm")


def nominate(kind: type[Module]) -> Formula | Objection:
    """From the class alone."""
    if issubclass(kind, compat.SCRIPT_MODULES):
        return Objection("it is compiled to TorchScript")
    kind = stock_class(kind)
    name, found = qualified(kind.forward), None
    if _WITHOUT_KERNEL.search(name):
        return Objection("there is no kernel for this kind of norm")
    for package, integration in _INTEGRATIONS.items():
        if name.startswith(f"{package}."):
            try:
                library = importlib.import_module(f"torch_ops._accelerate.libraries.{integration}")
                found = library.find(kind)
            except ImportError as error:
                return Objection(
                    f"this version of {package} is not known ({error})", Formula.advice
                )
    if found is None:
        return Objection("its forward is not one that torch_ops knows")
    formula: Formula = found(kind.forward)
    return formula


def examine(module: Module) -> Formula | Objection:
    formula = nominate(type(module))
    if isinstance(formula, Objection):
        return formula
    for name in formula.stock.__code__.co_names:
        if name != "forward" and name in vars(module) and callable(getattr(type(module), name, 0)):
            return Objection(f"its {name} is not one that torch_ops knows")
    return formula.objection(module) or trial.verdict(formula, module) or formula
