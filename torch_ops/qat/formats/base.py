"""What every checkpoint format provides."""

import abc
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import Recipe


class Target(NamedTuple):
    """A model that is to be exported."""

    model: torch.nn.Module  # without wrappers
    shapes: Mapping[str, torch.Size]  # the prepared weights, by their keys


class Matrix(NamedTuple):
    """One weight of the files, as codes and scales."""

    parts: Tensors  # "codes", "scales" and so on, as `WeightQuantizer.encode` names them
    shape: torch.Size
    dtype: torch.dtype  # the dtype of the values that the codes stand for
    input_amax: float  # the running maximum of the layer's input, or 0 if there is none


class Options(NamedTuple):
    """What a format's config depends on, beside the recipe."""

    unpacked: list[str]  # the layers that are not packed, though a reader could expect them to be
    dequantize: bool  # whether transformers is to unpack the weights as it loads them
    has_plain_experts: bool  # whether the weights that transformers converts have 8 bits or more


class Format(abc.ABC):
    """Stores the weights of one recipe.

    A subclass needs `holds`, `write`, `read` and `config`. The other members describe exceptions,
    most of them limits of transformers' loader. A `name` is what the files would call the weight if
    it were not packed.
    """

    # Whether stacked experts stay one tensor, and so need no counterpart in linear layers.
    stacks_experts = False
    # Whether transformers builds some kinds of experts from separate linear layers as it loads.
    splits_experts = False

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @staticmethod
    @abc.abstractmethod
    def holds(recipe: Recipe) -> bool:
        """Tells whether the format can describe `recipe`."""

    @staticmethod
    def suits(target: Target) -> bool:
        """Tells whether the format is meant for this model."""
        return True

    def objection(self, matrix: Matrix) -> str | None:
        """Says why the format cannot hold `matrix` exactly, if it cannot."""
        return None

    @abc.abstractmethod
    def write(self, name: str, matrix: Matrix) -> Tensors:
        """Returns the tensors that stand for `matrix` in the files."""

    @abc.abstractmethod
    def read(self, name: str, tensors: Tensors) -> Tensors:
        """Undoes `write`, and returns the parts of the matrix."""

    def why_activations_stay(self, dtypes: Collection[torch.dtype]) -> str | None:
        """Says why transformers would not round activations beside weights of these dtypes."""
        return "it could do so for this format only on some GPUs"

    def is_exact_in_transformers(self, matrix: Matrix) -> bool:
        """Tells whether transformers decodes a linear layer to the very values of `matrix`."""
        return True

    def expert_for_transformers(
        self, name: str, matrix: Matrix, written: Tensors
    ) -> Tensors | None:
        """Adapts what `write` gave for an expert to transformers. Returns None if nothing would."""
        return written

    def passes_plain_tensors(self, packs_experts: bool) -> bool:
        """Tells whether transformers can still convert weights that are not packed."""
        return True

    @abc.abstractmethod
    def config(self, options: Options) -> dict[str, object]:
        """Returns the `quantization_config`."""
