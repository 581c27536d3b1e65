"""What the formulas of all norms share."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torch_ops._accelerate import verify as trial
from torch_ops._accelerate.formula import Formula, Objection
from torch_ops._accelerate.sample import Specimen
from torch_ops._core import eager, routing
from torch_ops._core.checks import FLOATING_DTYPES
from torch_ops._core.routing import Route

_FLOAT32 = torch.float32, torch.float32


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would make of `x` for a matrix product, if it is on."""
    device = "cuda" if x.is_cuda else x.device.type
    if x.dtype is torch.float64 or device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


class Norm(Formula):
    depends_on_shapes = True
    # Inductor does better with the stock primitives, which it fuses with their neighbours.
    gains_when_compiled = False
    weight_offset = 0.0

    def eps(self, module: Any) -> Any:
        return module.eps

    def weight(self, module: Any) -> Any:
        return module.weight

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        """In the stock dtype unless `out_dtype` is given. None if it would mean something else."""
        raise NotImplementedError

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        """That of an input for the trial, without its batch dimension."""
        raise NotImplementedError

    def sample_others(self, x: Tensor) -> tuple[Tensor, ...]:
        """The further inputs of the trial, which `normalize` then takes after `out_dtype`."""
        return ()

    def saves_output(self, x: Tensor) -> bool:
        """Under autocast, the next layer keeps no float32 output, but a cast of it."""
        settings = self.settings
        return settings.save_memory and (settings.low_precision or autocast_dtype(x) is None)

    def objection(self, module: Any) -> Objection | None:
        if any(
            isinstance(getattr(module, name, 0), Tensor) for name in ("eps", "variance_epsilon")
        ):
            return Objection("its eps is a tensor", "make that a float")
        return None

    def _gains(self, module: Any, x: Tensor) -> bool:
        if not isinstance(x, Tensor) or x.dtype not in FLOATING_DTYPES:
            return False
        if self.gains_when_compiled or routing.runs_eagerly(x):
            return True
        routes = Route.REGISTERED, Route.SHARDED
        return not is_compiling() and routing.route(x, self.weight(module)) in routes

    def run(self, module: Any, x: Tensor, *others: Any) -> Tensor:
        if (not is_dynamo_compiling() and eager.layer.takes(x)) or self._gains(module, x):
            out_dtype = autocast_dtype(x) if self.settings.low_precision else None
            output = self.normalize(module, x, out_dtype, *others)
            if output is not None:
                return output
        output = self.stock(module, x, *others)
        return (
            self.cast(output) if self.settings.low_precision and isinstance(x, Tensor) else output
        )

    def cast(self, output: Tensor) -> Tensor:
        return output.to(autocast_dtype(output) or output.dtype)

    def compare(self, specimen: Specimen) -> Objection | None:
        """In the module's dtype, and in those that a later cast or autocast would bring."""
        own = [dtype for _, dtype in specimen.tensors.values() if dtype in FLOATING_DTYPES]
        pairs = [_FLOAT32, *((dtype, dtype) for dtype in (*own, torch.bfloat16))]
        pairs += [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
        cases = [(_FLOAT32, False), *((pair, True) for pair in dict.fromkeys(pairs))]
        for (of_input, of_weight), training in cases:
            module, learned = specimen.build(of_weight).train(training), list(specimen.tensors)
            x = trial.noise([0, *trial.decades(of_input)], self.sample_shape(module), of_input)
            others = self.sample_others(x)
            try:
                stock = trial.step(self.stock, module, x, learned, others)
            except RuntimeError:
                if (of_input, of_weight) == _FLOAT32:
                    raise
                continue  # torch's layer norm mixes few dtypes
            if (of_input, of_weight) == _FLOAT32 and self.normalize(
                module, x, None, *others
            ) is None:
                return Objection("there is no kernel for a weight of its shape")
            ours = trial.step(self.run, module, x, learned, others)
            _check_step(
                x,
                ours,
                stock,
                learned + ["its gate"] * len(others),
                trial.rounding(of_input, of_weight),
            )
        return None


def _check_step(
    x: Tensor, ours: list[Tensor], stock: list[Tensor], learned: list[str], share: float
) -> None:
    size = trial.largest_in_rows(stock[0])
    trial.check("output", ours[0], stock[0], share * size)
    # In a narrow row the gradient's terms all but cancel, so their own size counts too.
    terms = (size / trial.largest_in_rows(x)).nan_to_num(0)
    trial.check("gradient", ours[1], stock[1], share * (trial.largest_in_rows(stock[1]) + terms))
    for name, *grads in zip(learned, ours[2:], stock[2:], strict=True):
        trial.check_sums(name, grads[0], grads[1], share)
