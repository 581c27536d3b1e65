"""Wraps every private or deprecated API of torch that the package uses.

If torch renames one, only this file has to change. Each has a fallback that is correct but slower,
except for FSDP's settings and a module's own tables. `PRIVATE_APIS` lists those that are looked up
by name, and the tests run with each of them hidden.
"""

import concurrent.futures
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

Result = TypeVar("Result")

PRIVATE_APIS: list[str] = []


def _find(name: str) -> Any:
    """Returns the object called "module:attribute", or None if this torch lacks it."""
    PRIVATE_APIS.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


class _WithoutTransformRules(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object) -> None:
        pass


def _is_refused(probe: Callable[[], object]) -> bool:
    try:
        probe()
    except RuntimeError:
        return True
    return False


def _constant(function: Callable[[], bool]) -> Callable[[], bool]:
    """Makes Dynamo call `function` once while tracing, and treat its result as a constant."""
    marked: Callable[[], bool] = torch.compiler.assume_constant_result(function)
    return marked


def run_while_tracing(function: Callable[..., Result]) -> Callable[..., Result | None]:
    """Returns a function that Dynamo runs instead of tracing it, on arguments that are constants.

    Torch's decorator for this imports Dynamo, which takes seconds. If Dynamo stops heeding the mark
    that it sets, the result is None.
    """

    def run(*constants: object) -> Result | None:
        return None if torch.compiler.is_dynamo_compiling() else function(*constants)

    vars(run)["_dynamo_marked_constant"] = True
    return run


# Whether a transform of torch.func is running. The fallback relies on those transforms refusing an
# autograd Function that has no `setup_context`.
is_functorch_active: Callable[[], bool] = _find(
    "torch._C:_are_functorch_transforms_active"
) or _constant(lambda: _is_refused(_WithoutTransformRules.apply))

is_forward_ad_active: Callable[[], bool]
if _find("torch.autograd.forward_ad:_current_level") is None:
    is_forward_ad_active = _constant(
        lambda: not _is_refused(lambda: forward_ad.make_dual(torch.empty(0), torch.empty(0)))
    )
else:

    def is_forward_ad_active() -> bool:
        return forward_ad._current_level >= 0


# Whether a tensor is a batched gradient of `autograd.grad(is_grads_batched=True)`. The fallback
# relies on such a tensor having no storage.
is_legacy_batched: Callable[[Tensor], bool] = _find(
    "torch._C._functorch:is_legacy_batchedtensor"
) or (lambda tensor: _is_refused(tensor.untyped_storage))

count_dispatch_modes: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack") or (lambda: 1)

# The dispatch mode that functionalizes a graph. It is the last to see an op before a compiler does,
# after autograd, checkpointing and every other mode.
FUNCTIONALIZATION: Any = _find("torch._subclasses.functional_tensor:FunctionalTensorMode")

# The C++ reference count of a tensor. Python holds one reference, and so does each autograd node
# that has saved the tensor.
count_owners: Callable[[Tensor], int] = _find("torch:Tensor._use_count") or (lambda _: 2)

is_exporting: Callable[[], bool]
if _find("torch.compiler:_is_exporting_flag") is None:
    is_exporting = torch.compiler.is_exporting
else:

    def is_exporting() -> bool:
        # In torch 2.11, the public function also returns True under torch.compile.
        return bool(vars(torch.compiler)["_is_exporting_flag"])


# TorchScript is deprecated, so these may disappear.
is_jit_tracing: Callable[[], bool] = _find("torch.jit:is_tracing") or (lambda: False)
jit_export: Callable[[Result], Result] = _find("torch.jit:export") or (lambda method: method)
SCRIPT_MODULES: Any = _find("torch.jit:ScriptModule") or ()

_has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")
# CUDA autocast runs rms_norm in float32 in torch 2.13 and later, and not in 2.11.
AUTOCASTS_RMS_NORM: bool = _has_kernel is None or _has_kernel("aten::rms_norm", "AutocastCUDA")

_suggest_memory_format = _find("torch._prims_common:suggest_memory_format")


def is_channels_last(images: Tensor) -> bool:
    """Returns whether torch's ops treat a tensor of 4 or 5 dimensions as channels-last.

    The fallback does not recognize such a tensor if it has gaps between its elements.
    """
    if _suggest_memory_format is None:
        return images.movedim(1, -1).is_contiguous()
    return _suggest_memory_format(images) is not torch.contiguous_format


_disable_modes = _find("torch.utils._python_dispatch:_disable_current_modes")


def without_dispatch_modes(work: Callable[[], Result]) -> Result:
    """Calls `work` with every dispatch mode switched off, and returns its result."""
    if _disable_modes is not None:
        with _disable_modes():
            return work()
    # Modes are thread-local, so the fallback runs `work` in a new thread. The current stream and
    # the grad modes are thread-local too, and have to be carried over.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def elsewhere() -> Result:
        if stream is not None:
            torch.cuda.set_stream(stream)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            return work()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(elsewhere).result()


def original_of(tensor: Tensor) -> Tensor | None:
    """Returns the real tensor that export has replaced by a fake one, or None if that is unknown.

    A tensor that is not fake is its own original.
    """
    if type(tensor).__name__ != "FakeTensor":
        return tensor
    try:
        converter = cast(Any, tensor).fake_mode.fake_tensor_converter.meta_converter
        numbers = {number for number, fake in converter.tensor_memo.items() if fake is tensor}
        originals = converter.describer.lookup_tensor.items()
    except AttributeError:
        return None
    found = next((real for real, number in originals if number in numbers), None)
    return None if found is None else original_of(found)


def argument_names(overload: object) -> list[str]:
    """Returns the names of an op's arguments, for use in error messages."""
    schema = getattr(overload, "_schema", None)
    if schema is None:
        return [f"argument {position}" for position in range(1, 64)]
    return [argument.name for argument in schema.arguments]


_is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_ExcludeKeys = _find("torch._C:_ExcludeDispatchKeyGuard")


def zero_tensor_kernel(overload: Any) -> Callable[..., object] | None:
    """Returns a kernel for the op's ZeroTensor dispatch key, or None if torch lacks the APIs.

    A ZeroTensor is all zeros and has no memory; the gradient of `sgn` is one. Torch's own fallback
    passes such a tensor on with strides of 0. This kernel passes real, dense zeros.
    """
    if _is_zero_tensor is None or _ExcludeKeys is None or not hasattr(overload, "_schema"):
        return None

    def fill_in_zeros(*values: object) -> object:
        filled = [
            v.clone() if isinstance(v, Tensor) and _is_zero_tensor(v) and not a.is_write else v
            for a, v in zip(overload._schema.arguments, values, strict=False)
        ]
        with _ExcludeKeys(torch.DispatchKeySet(torch.DispatchKey.ZeroTensor)):
            return overload(*filled)

    return fill_in_zeros


# `accelerate` overrides these two methods of Module on the instances that it patches. If torch
# stops calling the first, a patch that another library removes is not put back. If it stops calling
# the second, DataParallel must be copying modules in another way.
CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"


def is_compiled(module: torch.nn.Module) -> bool:
    """Returns whether `module` came from `torch.compile` or has had `module.compile()` called."""
    is_wrapper = type(module).__name__ == "OptimizedModule"
    return is_wrapper or getattr(module, "_compiled_call_impl", None) is not None


def may_have_forward_hooks(module: object) -> bool:
    """Returns whether `module` has forward hooks or pre-hooks, or True if torch does not tell."""
    return bool(
        getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True)
    )


_GLOBAL_HOOKS = [
    _find("torch.nn.modules.module:_global_forward_hooks"),
    _find("torch.nn.modules.module:_global_forward_pre_hooks"),
    _find("torch.nn.modules.module:_global_backward_hooks"),
    _find("torch.nn.modules.module:_global_backward_pre_hooks"),
]
_KNOWS_GLOBAL_HOOKS = None not in _GLOBAL_HOOKS
_forward_hooks, _forward_pre_hooks, _backward_hooks, _backward_pre_hooks = _GLOBAL_HOOKS


def is_plain_call(module: torch.nn.Module) -> bool:
    """Returns whether calling `module` only runs its `forward`, or False if torch does not tell.

    That is so if neither the module nor the process has hooks, and `module.compile()` has not been
    called.
    """
    try:
        return _KNOWS_GLOBAL_HOOKS and not (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _forward_hooks
            or _forward_pre_hooks
            or _backward_hooks
            or _backward_pre_hooks
            or module._compiled_call_impl is not None
        )
    except AttributeError:
        return False


_current_graph_task = _find("torch._C:_current_graph_task_id")


def is_in_backward() -> bool:
    """Returns whether this thread is running a backward pass, or False if torch does not tell."""
    return _current_graph_task is not None and _current_graph_task() != -1


def graph_being_recorded() -> torch.fx.Graph | None:
    """Returns the graph that `make_fx` is recording, or None. Compile and export use it too."""
    if not count_dispatch_modes():
        return None
    # This module is slow to import, so it is imported only when it is needed.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return None if mode is None else mode.tracer.graph


_top_saved_tensor_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")


def has_saved_tensor_hooks() -> bool:
    """Returns whether saved-tensor hooks are active, or True if this torch does not tell."""
    return _top_saved_tensor_hooks is None or _top_saved_tensor_hooks(False) is not None


# Returns a tensor's version counter, which grows with each change in place.
version_of: Callable[[Tensor], int] = (
    operator.attrgetter("_version") if hasattr(Tensor, "_version") else lambda _: 0
)


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Tells whether `module.compile()` was called, after which a graph includes its hooks."""
    return getattr(module, "_compiled_call_impl", None) is not None


def fsdp_param_dtype(module: Any, inherited: torch.dtype | None) -> torch.dtype | None:
    """Returns the dtype that FSDP casts the module's parameters to, or None if it does not cast.

    A module that FSDP does not wrap has the `inherited` dtype of its parent. There is no fallback,
    because a wrong guess would give wrong results.
    """
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "FullyShardedDataParallel" in kinds:
        unit_dtype: torch.dtype | None = module.mixed_precision.param_dtype
        return unit_dtype
    if "FSDPModule" not in kinds:
        return inherited
    dtype: torch.dtype | None = module._get_fsdp_state()._mp_policy.param_dtype
    return dtype


class ModuleTables(NamedTuple):
    """The dicts in which a module keeps its own parts. Writing to them runs no hook or check."""

    parameters: dict[str, torch.nn.Parameter | None]
    buffers: dict[str, Tensor | None]
    children: dict[str, torch.nn.Module | None]
    pre_hooks: dict[int, Any]


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """Returns the `children` of `tables_of`, in a fraction of the time."""
    return module._modules


def attribute_of(module: torch.nn.Module, name: str) -> Any:
    """Does as `getattr` does, but finds a parameter several times faster."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def shortest_call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """Returns the module, or its `forward` if it has no forward hooks. This is for `no_grad`."""
    return module if module._forward_hooks or module._forward_pre_hooks else module.forward


def tables_of(module: torch.nn.Module) -> ModuleTables:
    hooks = module._forward_pre_hooks
    return ModuleTables(module._parameters, module._buffers, module._modules, hooks)


def forward_hooks_of(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def shallow_copy(
    module: torch.nn.Module, kind: type[torch.nn.Module], tables: ModuleTables
) -> torch.nn.Module:
    """Returns a module of class `kind` that has the attributes of `module`, but these `tables`."""
    copied = object.__new__(kind)
    state = vars(module).items()
    vars(copied).update({name: v.copy() if type(v) in (list, set) else v for name, v in state})
    names = "_parameters", "_buffers", "_modules", "_forward_pre_hooks"
    vars(copied).update(zip(names, tables, strict=True))
    return copied


# The method of Module through which `to`, `cuda` and the like replace buffers. If torch stops
# calling it, a quantizer that has been moved checks its buffers in every call.
CONVERT = "_apply"

# This returns False while the forward pass of any autograd Function runs, and in inference mode.
is_forward_grad_enabled: Callable[[], bool] = (
    _find("torch._C:_is_fwd_grad_enabled") or torch.is_grad_enabled
)

# A non-reentrant checkpoint keeps an object of this class from its forward pass until its autograd
# graph is freed.
_CheckpointFrame: Any = _find("torch.utils.checkpoint:_CheckpointFrame") or ()
_CHECKPOINTING = "torch.utils.checkpoint"


class Scope(NamedTuple):
    """A caller on the stack that decides whether the current call is, or will be, recomputed.

    Its `kind` is one of these:

    - "checkpoint": torch's activation checkpointing, reentrant or not.
    - "compiled": a graph of torch.compile.
    - "function": any other autograd Function.
    - "engine": the start of a backward pass.
    - "cuda graph": a CUDA graph that Inductor is warming up or capturing.
    """

    kind: str
    # An object that identifies the scope in both the forward and the backward pass. It lives as
    # long as the autograd graph.
    owner: object = None
    # This is None in the forward pass. In a recomputation it holds the local variables of a stack
    # frame that lasts exactly as long as that recomputation.
    rerun: Any = None


def _kind_of_function(context: object) -> str:
    module = getattr(context, "_forward_cls", type(context)).__module__
    if module == _CHECKPOINTING:
        return "checkpoint"
    return "compiled" if module.startswith("torch._functorch") else "function"


def _checkpoint_among(values: Iterable[object]) -> object:
    return next((value for value in values if isinstance(value, _CheckpointFrame)), None)


def _scope_of(frame: FrameType, module: str | None, name: str) -> Scope | None:
    """Returns the scope that a frame of the function `name` in `module` stands for, or None."""
    if name == "forward" or module == "torch.autograd.function":
        code = frame.f_code
        first = code.co_varnames[0] if code.co_argcount else "self"
        # A `forward(self, ...)` belongs to a module. It is skipped because `f_locals` is slow.
        if name == "forward" and first == "self":
            return None
        context = frame.f_locals.get(first)
        if not isinstance(context, torch.autograd.function.BackwardCFunction):
            return None
        rerun = None if name == "forward" else frame.f_locals
        return Scope(_kind_of_function(context), context, rerun)
    if module == "torch.autograd":
        return Scope("engine")
    if module == "torch._inductor.cudagraph_trees":
        return Scope("cuda graph")
    if name == "unpack_hook":
        owner = _checkpoint_among(frame.f_locals.values())
        return None if owner is None else Scope("checkpoint", owner, frame.f_locals)
    # In the forward pass, the owner is a local variable of a generator that is suspended while the
    # checkpointed function runs.
    for value in frame.f_locals.values():
        if isinstance(value, GeneratorType) and value.gi_frame is not None:
            owner = _checkpoint_among(value.gi_frame.f_locals.values())
            return None if owner is None else Scope("checkpoint", owner)
    return None


_SCOPE_MODULES = frozenset(
    {_CHECKPOINTING, "torch.autograd", "torch.autograd.function", "torch._inductor.cudagraph_trees"}
)


def scopes() -> Iterator[Scope]:
    """Yields the scopes around the caller, from the innermost outwards.

    Torch has no API for this, so the function walks the Python call stack.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        is_candidate = name == "forward" or module in _SCOPE_MODULES
        if is_candidate and (scope := _scope_of(frame, module, name)):
            yield scope
        frame = frame.f_back


def owner_of_saved_tensor_hooks() -> tuple[bool, object]:
    """Inspects the innermost saved-tensor hooks, and returns `(are_unknown, owner)`.

    `are_unknown` is True if there may be hooks other than those of torch's checkpoint. `owner` is
    the owner of the checkpoint's `Scope` if the hooks belong to its forward pass, and else None.
    This finds a checkpoint that module hooks have begun, which the call stack does not show.
    """
    if _top_saved_tensor_hooks is None:
        return True, None
    if (hooks := _top_saved_tensor_hooks(False)) is None:
        return False, None
    if not _CheckpointFrame or getattr(hooks[0], "__module__", None) != _CHECKPOINTING:
        return True, None
    return False, _checkpoint_among(cell.cell_contents for cell in hooks[0].__closure__ or ())
