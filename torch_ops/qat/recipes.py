"""What a model's weights and activations are rounded to. Pickles name `Recipe` by this path."""

from dataclasses import KW_ONLY, dataclass

import torch

from torch_ops._core import checks
from torch_ops._ops.quant.dynamic.spec import Spec, number_of
from torch_ops.schemes import MX, NVFP4, Q4_0, Float8, Scheme, SymmetricInt


@dataclass(frozen=True)
class Recipe:
    """Two of `torch_ops.schemes`, whose groups run along a layer's inputs.

    Args:
        weights: For the weights.
        activations: For the layers' inputs, or None to leave them as they are.
        exact_amax: Derives NVFP4's tensor scales from the exact largest magnitude, which layers
            that a server fuses must then share, and not from a power of two.
    """

    weights: Scheme
    activations: Scheme | None = None
    _: KW_ONLY
    exact_amax: bool = False

    def __post_init__(self) -> None:
        expected = "an instance of a subclass in torch_ops.schemes"
        for name, scheme in (("weights", self.weights), ("activations", self.activations)):
            is_scheme = isinstance(scheme, Scheme) and type(scheme) is not Scheme
            if not is_scheme and not (name == "activations" and scheme is None):
                checks.reject_type("qat.Recipe", name, expected, scheme)
        if not isinstance(self.exact_amax, bool):
            checks.reject_type("qat.Recipe", "exact_amax", "a bool", self.exact_amax)

    def _weight_headroom(self) -> int | None:
        """Returns the `headroom` of `magnitudes.amax_of`, or None if the weights need no amax.

        A weight's block scales stay 16 times below their limit. `export` can then shift them
        exactly to a tensor scale that the weight shares with one that is up to 16 times larger.
        """
        return self._headroom(self.weights, 16)

    def _input_headroom(self) -> int | None:
        """Returns the same for the inputs, whose outliers need the whole range of the scales."""
        return self._headroom(self.activations, 1)

    def _headroom(self, scheme: Scheme | None, usual: int) -> int | None:
        if not isinstance(scheme, NVFP4):
            return None
        # Torchao's own conversion goes by the exact magnitude.
        return 0 if self.exact_amax or scheme.convention == "torchao" else usual

    def _weight_spec(self) -> Spec:
        spec = self.weights._spec()
        if isinstance(self.weights, Float8):  # whose scales are served in bfloat16
            return spec._replace(scale_dtype=number_of(torch.bfloat16))
        return spec


_INT8 = SymmetricInt(8, scale_dtype=torch.bfloat16, narrow_range=True)
NAMED = {
    "w4a16": Recipe(SymmetricInt(4, group_size=32, scale_dtype=torch.bfloat16, narrow_range=True)),
    "w8a8": Recipe(_INT8, SymmetricInt(8, narrow_range=True)),
    "fp8": Recipe(Float8(), Float8()),
    "fp8-block": Recipe(Float8(block=(128, 128)), Float8(group_size=128)),
    "nvfp4a16": Recipe(NVFP4()),
    "mxfp4a16": Recipe(MX()),
    "nvfp4": Recipe(NVFP4(), NVFP4()),
    "mxfp4": Recipe(MX(), MX()),
    "q4_0": Recipe(Q4_0()),
}


def recipe_of(recipe: object) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        checks.reject_type("qat.prepare", "recipe", "a name or a qat.Recipe", recipe)
    if recipe not in NAMED:
        raise ValueError(
            f"torch_ops.qat.prepare: recipe {recipe!r} is unknown: pass a qat.Recipe, or one of "
            f"{', '.join(NAMED)}"
        )
    return NAMED[recipe]
