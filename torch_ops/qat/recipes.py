"""The recipes, which say what a model's weights and activations are rounded to."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from torch_ops._core import checks
from torch_ops.qat.quantizers import InputQuantizer, WeightQuantizer
from torch_ops.schemes import MX, NVFP4, Q4_0, Float8, Scheme, SymmetricInt

# NVFP4's block scales for a weight stay this many times below their limit. `export` can then shift
# them exactly to a tensor scale that the weight shares with one that is up to 16 times larger, or 8
# times after a search. An input has no headroom, because its outliers need the whole range.
_WEIGHT_HEADROOM = 16


@dataclass(frozen=True)
class Recipe:
    """The schemes that a prepared layer rounds its weight and its input with.

    The layer computes `linear(Qa(input), Qw(weight), bias)`. The groups of both schemes run along
    the layer's input features.

    Args:
        weights: One of `torch_ops.schemes`, which gives `Qw`.
        activations: The scheme that gives `Qa`, or None to leave the inputs as they are.
        exact_amax: Derives NVFP4's tensor scales from the exact largest magnitude, and not from a
            power of two. Layers that a server fuses must then share that magnitude as they train.

    Example:
        >>> import torch
        >>> from torch_ops import qat, schemes
        >>> recipe = qat.Recipe(schemes.SymmetricInt(4, group_size=64), schemes.SymmetricInt(8))
        >>> layer = qat.prepare(torch.nn.Linear(128, 16), recipe)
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

    def _weight_quantizer(self) -> WeightQuantizer:
        headroom = self.weights._amax_headroom(0 if self.exact_amax else _WEIGHT_HEADROOM)
        return WeightQuantizer(self.weights, headroom)

    def _input_quantizer(self, buffer: str = "input_amax") -> InputQuantizer | None:
        if self.activations is None:
            return None
        headroom = self.activations._amax_headroom(0 if self.exact_amax else 1)
        return InputQuantizer(self.activations, headroom, buffer)

    def _needs_calibration(self) -> bool:
        """Tells whether a checkpoint must hold a running maximum for each input."""
        quantizer = self._input_quantizer()
        return quantizer is not None and quantizer.headroom is not None


def _integers(bits: int, group_size: int | None) -> SymmetricInt:
    return SymmetricInt(bits, group_size=group_size, scale_dtype=torch.bfloat16, search=True)


_INT8_TOKENS = SymmetricInt(8, narrow_range=True, convention="vllm")
_FP8_TOKENS = Float8(convention="vllm")
NAMED = {
    "w2a16": Recipe(_integers(2, 32)),
    "w3a16": Recipe(_integers(3, 32)),
    "w4a16": Recipe(_integers(4, 32)),
    "w8a16": Recipe(_integers(8, None)),
    "w4a8": Recipe(_integers(4, 128), _INT8_TOKENS),
    # vLLM rounds this recipe's scales again, to e4m3, which would undo a search.
    "w4afp8": Recipe(replace(_integers(4, 128), narrow_range=True, search=False), _FP8_TOKENS),
    "w8a8": Recipe(_integers(8, None), _INT8_TOKENS),
    "fp8": Recipe(Float8(), _FP8_TOKENS),
    "mxfp8": Recipe(MX("e4m3", search=True), MX("e4m3", scale_rounding="rceil")),
    "fp8-block": Recipe(
        Float8(block=(128, 128), convention="deepgemm"),
        Float8(group_size=128, convention="deepgemm"),
    ),
    "nvfp4a16": Recipe(NVFP4(search=True)),
    "mxfp4a16": Recipe(MX(search=True)),
    "nvfp4": Recipe(NVFP4(search=True), NVFP4()),
    "mxfp4": Recipe(MX(search=True), MX(scale_rounding="rceil")),
    "q4_0": Recipe(Q4_0()),
}


def recipe_of(recipe: object, argument: str) -> Recipe:
    """Checks a recipe that `prepare` was given, and looks it up if it is a name."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        checks.reject_type("qat.prepare", argument, "a name or a qat.Recipe", recipe)
    if recipe not in NAMED:
        raise ValueError(
            f"torch_ops.qat.prepare: recipe {recipe!r} is unknown: pass a qat.Recipe, or one of "
            f"{', '.join(NAMED)}"
        )
    return NAMED[recipe]


def without_search(name: str) -> Recipe:
    """Returns the recipe of this name, with each scale taken from its group's largest value."""
    recipe = NAMED[name]
    plain: dict[str, Any] = {"search": False} if recipe.weights._spec().search else {}
    return replace(recipe, weights=replace(recipe.weights, **plain))
