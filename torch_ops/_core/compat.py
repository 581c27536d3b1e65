"""Every private or deprecated API of torch that the package uses, so that a rename ends here.

Each but FSDP's has a fallback that is right but slower.
`PRIVATE_APIS` lists those that are looked up by name.
"""

import concurrent.futures
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Result = TypeVar("Result")

PRIVATE_APIS: list[str] = []


def _find(name: str) -> Any:
    """None if this torch lacks it."""
    PRIVATE_APIS.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


class _WithoutTransformRules(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def _is_refused(probe: Callable[[], object]) -> bool:
    try:
        probe()
    except RuntimeError:
        return True
    return False


def _constant(function: Callable[[], bool]) -> Callable[[], bool]:
    """Dynamo calls it while it traces, and does not look inside."""
    marked: Callable[[], bool] = torch.compiler.assume_constant_result(function)
    return marked


# Torch.func refuses a Function that has no `setup_context`.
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


# Whether it is one of the gradients of `is_grads_batched`. Those have no storage.
is_legacy_batched: Callable[[Tensor], bool] = _find(
    "torch._C._functorch:is_legacy_batchedtensor"
) or (lambda tensor: _is_refused(tensor.untyped_storage))

count_dispatch_modes: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack") or (lambda: 1)

# What a compiler traces under once autograd, checkpointing and every other mode have had their say.
FUNCTIONALIZATION: Any = _find("torch._subclasses.functional_tensor:FunctionalTensorMode")

# How many owners it has in C++, where Python counts as one and so does each autograd node.
count_owners: Callable[[Tensor], int] = _find("torch:Tensor._use_count") or (lambda _: 2)

is_exporting: Callable[[], bool]
if _find("torch.compiler:_is_exporting_flag") is None:
    is_exporting = torch.compiler.is_exporting
else:

    def is_exporting() -> bool:
        """In torch 2.11, the public function is true under any torch.compile."""
        return bool(vars(torch.compiler)["_is_exporting_flag"])


# What is left of TorchScript.
is_jit_tracing: Callable[[], bool] = _find("torch.jit:is_tracing") or (lambda: False)
jit_export: Callable[[Result], Result] = _find("torch.jit:export") or (lambda method: method)
SCRIPT_MODULES: Any = _find("torch.jit:ScriptModule") or ()

_has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")
# CUDA autocast runs rms_norm in float32 in torch 2.13 and later, and not in 2.11.
AUTOCASTS_RMS_NORM: bool = _has_kernel is None or _has_kernel("aten::rms_norm", "AutocastCUDA")

_suggest_memory_format = _find("torch._prims_common:suggest_memory_format")


def is_channels_last(images: Tensor) -> bool:
    """As torch's ops judge a tensor of 4 or 5 dimensions. The fallback misses those with gaps."""
    if _suggest_memory_format is None:
        return images.movedim(1, -1).is_contiguous()
    return _suggest_memory_format(images) is not torch.contiguous_format


_disable_modes = _find("torch.utils._python_dispatch:_disable_current_modes")


def without_dispatch_modes(work: Callable[[], Result]) -> Result:
    if _disable_modes is not None:
        with _disable_modes():
            return work()
    # Modes belong to a thread, and so do these.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def elsewhere() -> Result:
        if stream is not None:
            torch.cuda.set_stream(stream)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            return work()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(elsewhere).result()


def argument_names(overload: Any) -> list[str]:
    """For messages."""
    schema = getattr(overload, "_schema", None)
    if schema is None:
        return [f"argument {position}" for position in range(1, 64)]
    return [argument.name for argument in schema.arguments]


_is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_ExcludeKeys = _find("torch._C:_ExcludeDispatchKeyGuard")


def zero_tensor_kernel(overload: Any) -> Callable[..., Any] | None:
    """For zeros without memory, such as sgn's gradient. Torch's own passes them with stride 0."""
    if _is_zero_tensor is None or _ExcludeKeys is None or not hasattr(overload, "_schema"):
        return None

    def fill_in_zeros(*values: Any) -> Any:
        filled = [
            v.clone() if isinstance(v, Tensor) and _is_zero_tensor(v) and not a.is_write else v
            for a, v in zip(overload._schema.arguments, values, strict=False)
        ]
        with _ExcludeKeys(torch.DispatchKeySet(torch.DispatchKey.ZeroTensor)):
            return overload(*filled)

    return fill_in_zeros


# Methods of Module that an instance can override. If torch stops calling the first, a takeover that
# something removes stays removed. Without the second, DataParallel has another way to copy.
CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)` or by `module.compile()`."""
    is_wrapper = type(module).__name__ == "OptimizedModule"
    return is_wrapper or getattr(module, "_compiled_call_impl", None) is not None


def may_have_forward_hooks(module: Any) -> bool:
    return bool(
        getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True)
    )


def graph_being_recorded() -> Any:
    """That of make_fx, which torch.compile and torch.export use too. Otherwise None."""
    if not count_dispatch_modes():
        return None
    # It takes long to import.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return None if mode is None else mode.tracer.graph


_top_saved_tensor_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")


def has_saved_tensor_hooks() -> bool:
    """Or True, if this torch does not tell."""
    return _top_saved_tensor_hooks is None or _top_saved_tensor_hooks(False) is not None


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return getattr(tensor, "_version", 0)


def fsdp_param_dtype(module: Any, inherited: torch.dtype | None) -> torch.dtype | None:
    """What FSDP casts the module's parameters to. A wrong guess would be a wrong result."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "FullyShardedDataParallel" in kinds:
        of_unit: torch.dtype | None = module.mixed_precision.param_dtype
        return of_unit
    if "FSDPModule" not in kinds:
        return inherited
    dtype: torch.dtype | None = module._get_fsdp_state()._mp_policy.param_dtype
    return dtype


# The method of Module through which `to`, `cuda` and the like replace buffers. If torch stops
# calling it, a quantizer that has been moved checks its buffers in every call.
CONVERT = "_apply"

# It is false while the forward pass of any autograd Function runs, and in inference mode.
is_forward_grad_enabled: Callable[[], bool] = (
    _find("torch._C:_is_fwd_grad_enabled") or torch.is_grad_enabled
)

# What a checkpoint that is not reentrant keeps from its forward pass until its graph is freed.
_CheckpointFrame: Any = _find("torch.utils.checkpoint:_CheckpointFrame") or ()
_CHECKPOINTING = "torch.utils.checkpoint"


class Scope(NamedTuple):
    """Something on the call stack that bears on whether a call is, or will be, run again.

    The kinds are "checkpoint" (torch's own, reentrant or not), "compiled" (a graph of
    torch.compile), "function" (any other autograd Function), "engine" (the start of a backward
    pass) and "cuda graph" (one that Inductor is warming up or capturing).
    """

    kind: str
    # The same object in the forward and the backward pass. It lives as long as the autograd graph.
    owner: Any = None
    # None in the forward pass. Else the locals of a frame that lasts for this one recomputation.
    rerun: Any = None


def _kind_of_function(context: Any) -> str:
    module = getattr(context, "_forward_cls", type(context)).__module__
    if module == _CHECKPOINTING:
        return "checkpoint"
    return "compiled" if module.startswith("torch._functorch") else "function"


def _checkpoint_among(values: Iterable[Any]) -> Any:
    return next((value for value in values if isinstance(value, _CheckpointFrame)), None)


def _scope_of(frame: FrameType, module: str | None, name: str) -> Scope | None:
    if name == "forward" or module == "torch.autograd.function":
        code = frame.f_code
        first = code.co_varnames[0] if code.co_argcount else "self"
        if name == "forward" and first == "self":  # a module's, whose locals take long to read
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
        return owner and Scope("checkpoint", owner, frame.f_locals)
    for value in frame.f_locals.values():  # a generator waits around the checkpointed function
        if isinstance(value, GeneratorType) and value.gi_frame is not None:
            owner = _checkpoint_among(value.gi_frame.f_locals.values())
            return owner and Scope("checkpoint", owner)
    return None


_SCOPE_MODULES = frozenset(
    {_CHECKPOINTING, "torch.autograd", "torch.autograd.function", "torch._inductor.cudagraph_trees"}
)


def scopes() -> Iterator[Scope]:
    """Those around the caller, from the innermost outwards. Torch has no way to ask for them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        is_candidate = name == "forward" or module in _SCOPE_MODULES
        if is_candidate and (scope := _scope_of(frame, module, name)):
            yield scope
        frame = frame.f_back


def owner_of_saved_tensor_hooks() -> tuple[bool, Any]:
    """Whether the innermost hooks are not torch's checkpoint's, and the owner of their `Scope`.

    The owner is None unless they belong to a checkpoint's forward pass. This finds a checkpoint
    that module hooks have begun, which the call stack does not show.
    """
    if _top_saved_tensor_hooks is None:
        return True, None
    if (hooks := _top_saved_tensor_hooks(False)) is None:
        return False, None
    if not _CheckpointFrame or getattr(hooks[0], "__module__", None) != _CHECKPOINTING:
        return True, None
    return False, _checkpoint_among(cell.cell_contents for cell in hooks[0].__closure__ or ())
