"""What every checkpoint format provides."""

import abc
from typing import Any, NamedTuple

import torch

from torch_ops._core.passes import Tensors
from torch_ops.qat.recipes import Recipe


class Matrix(NamedTuple):
    """The codes of one weight of the files."""

    parts: Tensors  # as `quantize` names them
    shape: torch.Size
    dtype: torch.dtype  # of its values
    input_amax: float


class Options(NamedTuple):
    """What a format's config depends on, beside the recipe."""

    unpacked: list[str]  # the layers that a reader could take for packed ones, and that are not
    dequantize: bool  # whether transformers is to unpack the weights as it loads them
    has_plain_experts: bool  # whether the weights that transformers converts have 8 bits or more


class Format(abc.ABC):
    """Stores the weights of one recipe. A `name` is what the files would call the plain weight."""

    # Whether stacked experts stay one tensor, and so need no counterpart in linear layers.
    stacks_experts = False
    # Whether transformers can round the activations of a model that it loads from this format.
    rounds_activations = False
    # Whether transformers then builds some kinds of experts from separate linear layers.
    splits_experts = False

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def objection(self, matrix: Matrix) -> str | None:
        """Says why the format cannot hold `matrix` exactly, if it cannot."""
        return None

    @abc.abstractmethod
    def write(self, name: str, matrix: Matrix) -> Tensors:
        """Returns the tensors that stand for `matrix` in the files."""

    @abc.abstractmethod
    def read(self, name: str, tensors: Tensors) -> Tensors:
        """Undoes `write`, and returns the parts of the matrix."""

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
    def config(self, options: Options) -> dict[str, Any]:
        """Returns the `quantization_config`."""
