"""Rounds an output layer for the fused losses, which multiply by its weight and never call it.

TRL and Liger replace a model's `forward` by one that runs the base model and then reads the output
layer's `weight`. So during a call of the model, from the end of its base model on, that attribute
*lends* the rounded weight, whose gradient passes straight through to the parameter. At any other
time, and in any other thread, it is the parameter.

Where the rounded weight alone would not give the layer's result, nothing is lent. A training that
bypasses such a layer is stopped. Only running the model shows that: its base model is called again
and again, and the output layer never.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import compat
from torch_ops.qat import layers, select
from torch_ops.qat.layers.linear import PreparedLinear
from torch_ops.qat.modules import subclassing, wrappers
from torch_ops.qat.recording import Recording

_MOST_PASSES = 2  # of the base model in a row, since a loss may collect a few of them first


class _Passes:
    """Counts the base model's training passes since the last rounded use of the output layer."""

    def __init__(self) -> None:
        self.count = 0

    def __deepcopy__(self, _: object) -> "_Passes":
        return self  # PEFT's `modules_to_save` calls a copy of the output layer.

    def after_base_model(self, module: Module, *_: object) -> None:
        if _thread.call is not None:
            _thread.call.passes = self
        if not (module.training and torch.is_grad_enabled()):
            return
        self.count += 1
        if self.count > _MOST_PASSES:
            raise RuntimeError(
                "torch_ops.qat: the output layer is prepared, but the loss never calls it, so it "
                "would train unrounded. A fused loss, as of TRL or Liger, gets the rounded weight "
                "only inside a call of the model, if the layer has a weight-only recipe and no "
                "adapter, and not under FSDP1 or ZeRO-3. Otherwise leave the output layer out of "
                "the recipe, or train with the model's own loss"
            )

    def after_head(self, *_: object) -> None:
        self.count = 0


class _Call:
    """A call of a model that is under way."""

    def __init__(self, model: Module) -> None:
        self.model = model
        # This is set from the end of the base model until the output layer is called.
        self.passes: _Passes | None = None
        # A loss reads the weight several times. This has the parameter, the grad mode and the loan.
        self.lent: tuple[Tensor, bool, Tensor] | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: _Call | None = None


_thread = _Thread()


def stop_lending() -> None:
    """Makes `weight` the parameter again, for code that is about to round it by itself."""
    if (call := _thread.call) is not None:
        call.passes = call.lent = None


class WatchedModel(Recording):
    """A model whose output layer is prepared, or PEFT's wrapper of one.

    Hooks would not do: an interrupt skips them, and would leave the layer lending for good.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer, _thread.call = _thread.call, _Call(self)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _thread.call = outer


def _is_all_of_the_head(layer: Module, model: Module) -> bool:
    """Tells whether a call of the model's output layer would be no more than a call of `layer`."""
    head = select.output_layer_of(wrappers.innermost(model))
    if wrappers.is_a(head, "ModulesToSaveWrapper"):
        head = wrappers.wrapped_by(head)
    return head is layer


class PreparedHead(PreparedLinear):
    """A linear output layer."""

    def __getattr__(self, name: str) -> Any:
        found: Any = super().__getattr__(name)
        call = _thread.call if name == "weight" else None
        if call is None or call.passes is None or (preparation := self.active()) is None:
            return found
        # Offloading and ZeRO-3 bring the values in later, and need the parameter itself for that.
        is_absent = found.is_meta or hasattr(found, "ds_id")
        if is_absent or preparation.inputs or not _is_all_of_the_head(self, call.model):
            return found
        call.passes.count, learns = 0, torch.is_grad_enabled()
        if call.lent is None or call.lent[0] is not found or call.lent[1] != learns:
            quantizer = preparation.weights["weight"]
            call.lent = found, learns, quantizer.round(found, quantizer.amax_of(found))
        return call.lent[2]

    def forward(self, input: Tensor, **options: Any) -> Tensor:
        stop_lending()
        return super().forward(input, **options)


def _make_head(layer: Module) -> None:
    if vars(type(layer)).get("_mixed", (None,))[0] is PreparedLinear:
        subclassing.remove(layer)
        subclassing.add(layer, PreparedHead)


def _watch_calls(model: Module) -> None:
    if not isinstance(model, WatchedModel):
        subclassing.add(model, WatchedModel)


def watch(model: Module) -> None:
    """Watches each model of transformers in `model` whose output layer is prepared."""
    part: Any
    for part in filter(wrappers.is_pretrained, model.modules()):
        head = select.output_layer_of(part)
        if head is not None and layers.is_prepared(head) and part.base_model is not part:
            passes = _Passes()
            part.base_model.register_forward_hook(passes.after_base_model)
            _watch_calls(part)
            for layer, _ in layers.prepared_in(head):
                layer.register_forward_hook(passes.after_head)
                _make_head(layer)
    for part in model.modules():
        watch_wrapper(part, wrappers.innermost(part))


def watch_wrapper(wrapper: Module, inner: Module) -> None:
    """Watches a `PeftModel` around a watched model, whose `forward` it runs without calling it."""
    if wrappers.is_a(wrapper, "PeftModel") and isinstance(wrappers.innermost(inner), WatchedModel):
        _watch_calls(wrapper)


def watch_copy(copied: Module, head: Module) -> None:
    """Has a use of `copied` count as one of `head`, if that is a watched output layer."""
    for hook in compat.forward_hooks_of(head).values():
        if isinstance(getattr(hook, "__self__", None), _Passes):
            copied.register_forward_hook(hook)
            _make_head(copied)


def unwatch(model: Module) -> None:
    """Removes the hooks. The classes go with those that they derive from."""
    for module in model.modules():
        hooks = compat.forward_hooks_of(module)
        for key, hook in [*hooks.items()]:
            if isinstance(getattr(hook, "__self__", None), _Passes):
                del hooks[key]
