"""Checks the arguments of dynamic quantization, and converts them to what the kernels take."""

from torch import Tensor

from torch_ops._core import checks, routing
from torch_ops._ops.quant.dynamic.spec import SCALE_DTYPES, Spec


def check_input(op: str, input: Tensor, spec: Spec, dim: int = -1) -> None:
    """Checks that `input` is a floating tensor that can be split into the groups of `spec`."""
    checks.check_strided(op, input=input)
    checks.check_floating(op, "input", input.dtype)
    if spec.scale_dtype not in (None, *range(len(SCALE_DTYPES))):
        checks.reject(op, f"scale_dtype {spec.scale_dtype} is unknown")
    for name, size in (("group_size", spec.group_size), ("tile_rows", spec.tile_rows)):
        if size is not None and size < 1:
            checks.reject(op, f"{name} must be positive, got {size}")
    if spec.tile_rows is not None:
        if input.ndim < 2:
            checks.reject(
                op, f"input needs two dimensions for a block, got shape {list(input.shape)}"
            )
    elif spec.group_size is not None and _width(input, dim) % spec.group_size:
        checks.reject(op, f"group_size {spec.group_size} does not divide {_describe(input, dim)}")


def check_packable(op: str, input: Tensor, spec: Spec, dim: int = -1) -> None:
    """Checks that groups of 4-bit codes have an even size, since two groups cannot share a byte."""
    if spec.packs_codes() and (spec.group_size or _width(input, dim)) % 2:
        what = f"group_size {spec.group_size}" if spec.group_size else _describe(input, dim)
        checks.reject(op, f"codes of 4 bits are packed in pairs, so {what} must be even")


def _width(input: Tensor, dim: int) -> int:
    return input.shape[dim] if input.ndim else 1


def _describe(input: Tensor, dim: int) -> str:
    which = "the last dimension" if dim == -1 else f"dimension {dim}"
    return f"{which} of input, whose shape is {list(input.shape)}"


def check_dim_type(op: str, dim: object) -> None:
    if not checks.is_integer(dim):
        checks.reject_type(op, "dim", "an integer", dim)


def checked_dim(op: str, input: Tensor, dim: int) -> int:
    """Checks that `dim` is a dimension of `input`, and returns its negative form."""
    check_dim_type(op, dim)
    rank = max(input.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"torch_ops.{op}: dim must lie in [{-rank}, {rank - 1}], got {dim}")
    dim = int(dim) % rank - rank
    if input.is_nested and dim != -1:
        checks.reject(op, "dim must be the last one for a nested input")
    return dim


def checked_amax(op: str, input: Tensor, amax: Tensor, spec: Spec, dim: int) -> Tensor:
    """Checks `amax`, and returns it detached, with no dimensions or with as many as `input`."""
    checks.check_tensor(op, "amax", amax)
    if not spec.per_tensor:
        checks.reject(
            op, "amax needs a scheme with a scale for the whole tensor: NVFP4, or per_tensor=True"
        )
    checks.check_strided(op, amax=amax)
    checks.check_floating(op, "amax", amax.dtype)
    checks.check_beside(op, "amax", amax, input)
    if amax.requires_grad:
        amax = amax.detach()
    if amax.dtype is not input.dtype:
        amax = amax.to(checks.compute_dtype(input.dtype))
    if amax.ndim == 0:
        return amax
    if input.is_nested:
        checks.reject(
            op, f"amax must have no dimension for a nested input, got shape {list(amax.shape)}"
        )
    # An amax with fewer dimensions must have the input's leading sizes exactly. If it could
    # broadcast, it would be unclear which end of the input's shape it lines up with.
    is_leading = amax.numel() == 1 or amax.shape == input.shape[: amax.ndim]
    sizes = (*amax.shape, *[1] * (input.ndim - amax.ndim))
    if not (
        (amax.ndim == input.ndim or (amax.ndim < input.ndim and is_leading))
        and all(size == 1 or size == whole for size, whole in zip(sizes, input.shape, strict=True))
        and sizes[dim] == 1
    ):
        checks.reject(
            op,
            "amax must have one element, or the leading sizes of input, or broadcast to it with "
            "as many dimensions, and must not vary along dim: "
            f"got shape {list(amax.shape)} for an input of {list(input.shape)}",
        )
    return amax if amax.ndim == input.ndim else amax.reshape(sizes)


def spread_over_leading(amax: Tensor, input: Tensor) -> Tensor:
    """Expands `amax` for the kernels: contiguous, with the input's leading sizes and then ones."""
    if amax.ndim == 0:
        return amax
    leading = max([0, *(dim + 1 for dim, size in enumerate(amax.shape) if size != 1)])
    return amax.expand(*input.shape[:leading], *amax.shape[leading:]).contiguous()


def check_importance(op: str, input: Tensor, importance: Tensor, spec: Spec, dim: int) -> None:
    """Checks `importance`. Its values are checked only where that need not wait for a GPU."""
    checks.check_tensor(op, "importance", importance)
    if not spec.search:
        checks.reject(op, "importance needs a scheme with search=True")
    checks.check_strided(op, importance=importance)
    checks.check_floating(op, "importance", importance.dtype)
    checks.check_beside(op, "importance", importance, input)
    if input.ndim == 0:
        checks.reject(op, "importance needs an input with at least one dimension")
    if importance.ndim != 1 or (not input.is_nested and len(importance) != _width(input, dim)):
        where = "the last dimension of input" if input.is_nested else _describe(input, dim)
        checks.reject(
            op,
            f"importance must be a vector with one value for each position along {where}: "
            f"got shape {list(importance.shape)}",
        )
    if importance.is_cpu and routing.runs_eagerly(importance):
        is_valid = (importance >= 0) & importance.isfinite()
        if not is_valid.all():
            bad = importance[~is_valid][0].item()
            checks.reject(op, f"importance must be finite and not negative, got {bad}")


def spread_importance(importance: Tensor, input: Tensor) -> Tensor:
    """Converts an importance to the form that the kernels take, which broadcasts to the input.

    It is either a vector, or has one row for each matrix of an input with three dimensions.
    """
    if importance.ndim == 2 and input.ndim == 3:
        importance = importance.unsqueeze(1)
    if importance.requires_grad:
        importance = importance.detach()
    real = checks.compute_dtype(input.dtype)
    return (importance if importance.dtype is real else importance.to(real)).contiguous()
