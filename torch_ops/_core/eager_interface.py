"""The signatures of the functions in csrc/eager/.

The C++ code finds each argument by its name here, and Python must pass all of them by position. A
function returns None to decline a call. The methods below decline every call, so an instance of
`Layer` stands in for the compiled module while that is not loaded.
"""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Shortcut(NamedTuple):
    """What `module_norm` has to know about a norm module that `accelerate` has patched."""

    get_module: Callable[[], torch.nn.Module | None]  # a weak reference
    # The shortcut holds only while these three are unchanged.
    own_forward: object  # the `forward` in the instance's dict
    module_class: type
    class_forward: object
    centered: bool  # False for an RMS norm, which has no bias
    disabling_flag: str | None  # the name of an attribute of the module that must be False
    eps_name: str  # the name of the attribute that holds eps
    weight_offset: float
    # If so, the module has no `normalized_shape`. It normalizes the last dimension, and its result
    # has the input's dtype even under autocast.
    is_handwritten: bool


class BlockShortcut(NamedTuple):
    """What `is_bare_block` has to know about a module whose `forward` has been rewritten."""

    own_forward: object  # These three are as in `Shortcut`.
    module_class: type
    class_forward: object
    originals: dict[Any, CodeType]  # each function that was rewritten, with its code at that time
    run: Callable[..., object]  # the rewritten `forward`


class Layer:
    def takes(self, input: Tensor) -> bool:
        """Tells whether the input and torch's current modes allow the layer to serve a call."""
        return False

    def are_alike(self, input: object, other: object) -> bool:
        """Tells whether the layer takes two contiguous tensors of one shape, dtype and device."""
        return False

    def norm(
        self,
        input: Tensor,
        residual: Tensor | None,
        normalized_shape: Sequence[int] | int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float | None,
        dim: int | None,
        out_dtype: torch.dtype | None,
        weight_offset: float,
        save_output: bool,
        gate: Tensor | None,
        centered: bool,
    ) -> Any:
        """Returns a layer norm or an RMS norm. With a residual, it returns the sum as well."""

    def rms_norm_rope(
        self,
        input: Tensor,
        cos: Tensor,
        sin: Tensor,
        dims: int | None,
        weight: Tensor | None,
        eps: float | None,
        weight_offset: float,
        interleaved: bool,
        per_pair: bool,
        out_dtype: torch.dtype | None,
        normalized_shape: Sequence[int] | int | None,
    ) -> Tensor | None:
        """Computes `torch_ops.rms_norm_rope`. One of `dims` and `normalized_shape` is None."""

    def gated_norm(
        self,
        input: Tensor,
        gate: Tensor,
        normalized_shape: Sequence[int] | int,
        weight: Tensor | None,
        eps: float | None,
        activation: str,
        gate_first: bool,
        out_dtype: torch.dtype | None,
        weight_offset: float,
    ) -> Tensor | None:
        """Computes `torch_ops.gated_rms_norm`."""

    def group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        activation: str | None,
        out_dtype: torch.dtype | None,
    ) -> Tensor | None:
        """Computes `torch_ops.group_norm`."""

    def rope(
        self,
        input: Tensor,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        per_pair: bool,
        out_dtype: torch.dtype | None,
    ) -> Tensor | None:
        """Computes `torch_ops.rope`."""

    def act_and_mul(
        self, input: Tensor, up: Tensor | None, activation: str, gate_first: bool | None
    ) -> Tensor | None:
        """Computes `torch_ops.act_and_mul`. One of `up` and `gate_first` is None.

        With `up`, the input is the gate. With `gate_first`, its halves are the two factors.
        """

    def gated_add(self, input: Tensor, gate: Tensor, residual: Tensor) -> Tensor | None:
        """Computes `residual + input * gate`."""

    def module_norm(self, input: object, residual: Tensor | None, shortcut: Shortcut) -> Any:
        """Computes the forward pass of a norm module, from the module's own attributes.

        With a residual that `are_alike` accepts, it returns the output and the sum.
        """

    def rms_operands(self, input: object, shortcut: Shortcut) -> tuple[Tensor, Any] | None:
        """Returns the weight and the eps of an RMS norm that keeps dtype and strides."""

    def is_bare_block(self, module: object, shortcut: BlockShortcut) -> bool:
        """Tells whether the module is unchanged, and no hook, tracer or mode would see its call."""
        return False

    def fake_quantize(
        self, input: Tensor, qparams: tuple[object, ...], grad_factor: float | None
    ) -> Tensor | None:
        """Rounds to a `QParams`. Without `grad_factor`, scale and zero point get no gradient."""

    def per_tensor(
        self,
        input: Tensor,
        scale: Tensor | float,
        zero_point: Tensor | int,
        quant_min: int,
        quant_max: int,
    ) -> Tensor | None:
        """Computes `torch_ops.fake_quantize_per_tensor_affine`."""

    def per_channel(
        self,
        input: Tensor,
        scale: Tensor,
        zero_point: Tensor,
        axis: int,
        quant_min: int,
        quant_max: int,
    ) -> Tensor | None:
        """Computes `torch_ops.fake_quantize_per_channel_affine`."""

    def observed(
        self,
        input: Tensor,
        module_dict: dict[str, object],
        observer_dict: dict[str, object],
        is_fused: bool,
        numbers: tuple[object, ...],
    ) -> Tensor | None:
        """Updates the observer of a `FakeQuantize` module, and then rounds the input.

        `numbers` are the fields of an `Observation` that follow its tensors.
        """

    def dynamic(
        self,
        input: Tensor,
        spec: tuple[object, ...],
        scale: Tensor | None,
        zero_point: Tensor | None,
        qparams_have_group_dim: bool | None,
        amax: Tensor | None,
        importance: Tensor | None,
    ) -> Any:
        """Rounds by a dynamic scheme's `Spec`, and returns the output.

        Unless `qparams_have_group_dim` is None, it also returns the scales and the zero points that
        it found. The flag says whether those have a last dimension that counts the groups of a row.
        """

    def amax(
        self, input: Tensor, headroom: int, running: Tensor | None, outliers: Tensor | None
    ) -> Tensor | None:
        """Computes `amax_of` of torch_ops/_ops/quant/dynamic/magnitudes.py."""

    def rounded_linear(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        spec: tuple[object, ...],
        amax: Tensor | None,
        importance: Tensor | None,
    ) -> Tensor | None:
        """Computes a linear layer whose weight is rounded by a dynamic scheme's `Spec`."""
