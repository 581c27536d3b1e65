"""What every checkpoint format provides."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import Recipe


class Target(NamedTuple):
    """A model that is to be exported."""

    model: torch.nn.Module  # without wrappers
    shapes: Mapping[str, torch.Size]  # the prepared weights, by their keys


class Matrix(NamedTuple):
    """One weight of the files, as codes and scales."""

    recipe: Recipe
    parts: Tensors  # "codes", "scales" and so on, as `WeightQuantizer.encode` names them
    shape: torch.Size
    dtype: torch.dtype  # the dtype of the values that the codes stand for
    input_amax: float  # the running maximum of the layer's input, or 0 if there is none


class Options(NamedTuple):
    """What a format's config depends on."""

    # The packed layers of each recipe. If transformers unpacks as it loads, it goes by the first.
    layers: dict[Recipe, list[str]]
    not_linear: list[str]  # those of them that a server has no plain linear layer for
    stacked_recipes: set[Recipe]  # the recipes whose packed layers are all stacked experts
    unpacked: list[str]  # the layers that are not packed, though a reader could expect them to be
    dequantize: bool  # whether transformers is to unpack the weights as it loads them
    experts: Recipe | None  # the recipe of the experts that transformers gets packed
    has_plain_experts: bool  # whether the weights that transformers converts have 8 bits or more


class Layer(NamedTuple):
    """What a config may know a layer by."""

    names: list[str]  # in the files and in the model
    kind: str  # "Linear" or "Embedding"


class Format(abc.ABC):
    """Stores weights as codes and scales.

    A subclass needs `holds`, `write`, `read` and `config`. For `qat.load` it also needs `method`,
    `suffixes` and `recipe_in`. The other members describe exceptions, most of them limits of
    transformers' loader. A `name` is what the files would call the weight if it were not packed.
    """

    method: str | None = None  # the `quant_method` of its config
    # What the names of a matrix's tensors add to its `name`. Every matrix has the first.
    suffixes: tuple[str, ...] = ()

    # Whether stacked experts stay one tensor, and so need no counterpart in linear layers.
    stacks_experts = False
    # Whether transformers builds some kinds of experts from separate linear layers as it loads.
    splits_experts = False

    @staticmethod
    @abc.abstractmethod
    def holds(recipe: Recipe) -> bool:
        """Tells whether the format can describe `recipe`, beside any others that it holds."""

    @staticmethod
    def suits(target: Target) -> bool:
        """Tells whether the format is meant for this model."""
        return True

    def objection(self, matrix: Matrix) -> str | None:
        """Says why the format cannot hold `matrix` exactly, if it cannot."""
        return None

    def holds_embedding(self, recipe: Recipe) -> bool:
        """Tells whether the format's readers can look up rows that are packed by `recipe`."""
        return False

    def renames_codes(self, recipe: Recipe) -> bool:
        """Tells whether the codes are stored under another name than the weight's own."""
        return False

    @abc.abstractmethod
    def write(self, name: str, matrix: Matrix) -> Tensors:
        """Returns the tensors that stand for `matrix` in the files."""

    @abc.abstractmethod
    def read(self, name: str, tensors: Tensors, recipe: Recipe) -> Tensors:
        """Undoes `write`, and returns the parts of the matrix."""

    def recipe_in(self, config: Mapping[str, Any], layer: Layer) -> Recipe:
        """Returns the recipe that a `quantization_config` gives a packed layer.

        The config may be another tool's. If no recipe fits, a `ValueError` says what it has.
        """
        raise NotImplementedError

    def why_layers_cannot_stay_packed(self, recipe: Recipe, dtype: torch.dtype) -> str | None:
        """Says why transformers must unpack such a layer as it loads, and so rounds no inputs."""
        return "it could do so for this format only on some GPUs"

    def is_exact_in_transformers(self, matrix: Matrix) -> bool:
        """Tells whether transformers decodes a linear layer to the very values of `matrix`."""
        return True

    def expert_for_transformers(
        self, name: str, matrix: Matrix, written: Tensors
    ) -> Tensors | None:
        """Adapts what `write` gave for an expert to transformers. Returns None if nothing would."""
        return written

    def passes_plain_tensors(self, experts: Recipe | None) -> bool:
        """Tells whether transformers can convert unpacked weights, beside such packed experts."""
        return True

    @abc.abstractmethod
    def config(self, options: Options) -> dict[str, object]:
        """Returns the `quantization_config`."""
