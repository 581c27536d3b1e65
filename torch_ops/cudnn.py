"""Asks cuDNN how much memory an RNN needs, and creates cuDNN tensor descriptors.

These functions call the cuDNN 9 that torch loaded. Descriptors need no GPU. The sizes do, and are
those for the current GPU. An argument beyond cuDNN's limits raises ValueError. RuntimeError means
that cuDNN failed, or that cuDNN, the compiled helper library or a GPU is missing.
"""

import ctypes
import threading
import weakref
from typing import NamedTuple, NoReturn

from torch import Tensor

from torch_ops._core import checks
from torch_ops._core import cudnn_library as _library
from torch_ops._core.tensor_shape import TensorShape, dense_strides
from torch_ops.rnn.layout import num_weights
from torch_ops.rnn.spec import RNNSpec, check_spec

__all__ = [
    "TempSpaceSizes",
    "TensorDescriptor",
    "create_tensor_descriptor",
    "create_tensor_nd_descriptor",
    "get_num_weights",
    "temp_space_sizes",
]


class TempSpaceSizes(NamedTuple):
    """The scratch memory that an RNN needs, as `temp_space_sizes` returns it.

    Attributes:
        workspace: The bytes that a pass needs while it runs.
        reserve: The bytes that carry results from the forward pass to the backward pass.

    Example:
        >>> sizes = torch_ops.cudnn.TempSpaceSizes(workspace=4096, reserve=1024)
        >>> sum(sizes)
        5120
    """

    workspace: int
    reserve: int


_SPEC_NUMBERS = ("input_size", "hidden_size", "num_layers", "bidirectional", "proj_size")


class _NativeSpec(ctypes.Structure):
    """Mirrors the struct in which csrc/cudnn/ takes an `RNNSpec`."""

    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("cell", "bias_mode", "dtype")),
        *((name, ctypes.c_int64) for name in _SPEC_NUMBERS),
    )


def _pointer_to(spec: RNNSpec) -> object:
    """Returns a C pointer to a copy of `spec`. The pointer keeps the copy alive."""
    names = (spec.cell, spec.bias_mode, _library.dtype_name(spec.dtype))
    numbers = (_library.saturated(getattr(spec, name)) for name in _SPEC_NUMBERS)
    return ctypes.byref(_NativeSpec(*(name.encode() for name in names), *numbers))


def get_num_weights(spec: RNNSpec) -> int:
    """Asks cuDNN for the number of elements in an RNN's weight buffer. This needs a GPU.

    `torch_ops.rnn.num_weights` computes the same number without cuDNN.

    Args:
        spec: A `torch_ops.rnn.RNNSpec`.

    Example:
        >>> spec = torch_ops.rnn.RNNSpec("gru", input_size=10, hidden_size=20)
        >>> torch_ops.cudnn.get_num_weights(spec)  # doctest: +SKIP
        1920
    """
    return _count_weights("get_num_weights", spec)


def _count_weights(op: str, spec: RNNSpec) -> int:
    check_spec(f"cudnn.{op}", spec)
    _library.call(op, "check_limits", _pointer_to(spec), 1, 1)
    size = ctypes.c_size_t()
    with _library.handle(op) as handle:
        _library.call(op, "weight_bytes", handle, _pointer_to(spec), ctypes.byref(size))
    count, remainder = divmod(size.value, spec.dtype.itemsize)
    needed = num_weights(spec)
    if count != needed and needed * spec.dtype.itemsize >= 2**31:
        checks.reject(
            f"cudnn.{op}",
            f"spec has {needed:,} weights, which overflows cuDNN {_library.version()}'s 32-bit "
            f"arithmetic: it reports {size.value:,} bytes",
        )
    if remainder:
        checks.reject(
            f"cudnn.{op}", f"cuDNN reports {size.value} bytes, not a whole number of {spec.dtype}"
        )
    return count


def temp_space_sizes(
    spec: RNNSpec, seq_len: int, batch_size: int, training: bool
) -> TempSpaceSizes:
    """Asks cuDNN how much scratch memory an RNN needs for a padded batch. This needs a GPU.

    The sizes are those for an RNN without dropout.

    Args:
        spec: A `torch_ops.rnn.RNNSpec`.
        seq_len: The number of time steps, at most 65,535.
        batch_size: The number of sequences.
        training: Whether a backward pass follows.

    Example:
        >>> spec = torch_ops.rnn.RNNSpec("lstm", input_size=128, hidden_size=256)
        >>> torch_ops.cudnn.temp_space_sizes(spec, 50, 8, True).reserve > 0  # doctest: +SKIP
        True
    """
    op = "temp_space_sizes"
    check_spec(f"cudnn.{op}", spec)
    for name, value in (("seq_len", seq_len), ("batch_size", batch_size)):
        if not checks.is_integer(value):
            checks.reject_type(f"cudnn.{op}", name, "an integer", value)
    if not isinstance(training, bool):
        checks.reject_type(f"cudnn.{op}", "training", "a bool", training)
    batch = int(seq_len), int(batch_size)
    _library.call(op, "check_limits", _pointer_to(spec), *batch)
    _count_weights(op, spec)  # This rejects a model that overflows cuDNN's arithmetic.
    sizes = (ctypes.c_size_t * 2)()
    with _library.handle(op) as handle:
        _library.call(op, "temp_bytes", handle, _pointer_to(spec), *batch, training, sizes)
    return TempSpaceSizes(*sizes)


class TensorDescriptor:
    """Owns a `cudnnTensorDescriptor_t`.

    Get one from `create_tensor_descriptor` or `create_tensor_nd_descriptor`. The handle is freed
    exactly once: by `close`, at the end of a `with` block, or when the object is collected.

    Example:
        >>> with torch_ops.cudnn.create_tensor_descriptor(torch.empty(2, 3, 4, 5)) as descriptor:
        ...     handle = descriptor.value  # to pass to cuDNN
        >>> descriptor.closed
        True
    """

    def __init__(self, shape: TensorShape, format: str, op: str) -> None:
        sizes, strides = (
            (ctypes.c_int64 * _library.MAX_RANK)(
                *(_library.saturated(number or 0) for number in numbers[: _library.MAX_RANK])
            )
            for numbers in (shape.sizes, shape.strides)
        )
        geometry, self._raw = _library.Geometry(shape.ndim, sizes, strides), ctypes.c_void_p()
        arguments = _library.dtype_name(shape.dtype), format, ctypes.byref(geometry)
        _library.call(op, "create_descriptor", *arguments, ctypes.byref(self._raw))
        self._free = weakref.finalize(self, _library.call, "close", "destroy_descriptor", self._raw)
        self._lock = threading.RLock()

    @property
    def value(self) -> int:
        """The raw handle. It is valid for as long as this object is alive and open."""
        if self.closed or self._raw.value is None:
            raise RuntimeError("torch_ops.cudnn: the descriptor has been closed")
        return self._raw.value

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes, as cuDNN reports them."""
        return self._read("sizes")

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides in elements, as cuDNN reports them."""
        return self._read("strides")

    def _read(self, field: str) -> tuple[int, ...]:
        geometry = _library.Geometry()
        with self._lock:
            raw = ctypes.c_void_p(self.value)
            _library.call(field, "read_descriptor", raw, ctypes.byref(geometry))
        return tuple(getattr(geometry, field)[: geometry.rank])

    @property
    def closed(self) -> bool:
        """Whether the handle has been freed."""
        return not self._free.alive

    def close(self) -> None:
        """Frees the handle. A second call does nothing."""
        with self._lock:
            self._free()

    def __enter__(self) -> "TensorDescriptor":
        _ = self.value  # This raises if the descriptor has been closed.
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a TensorDescriptor owns its handle, and cannot be copied or pickled")

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"sizes={self.sizes}, strides={self.strides}"
        return f"TensorDescriptor({state})"


def _known_shape(op: str, tensor: Tensor | TensorShape) -> TensorShape:
    if not isinstance(tensor, Tensor | TensorShape):
        checks.reject_type(f"cudnn.{op}", "tensor", "a tensor or a TensorShape", tensor)
    shape = tensor if isinstance(tensor, TensorShape) else TensorShape.from_tensor(tensor)
    if None in shape.sizes or None in shape.strides:
        raise ValueError(f"torch_ops.cudnn.{op}: tensor has an unknown size or stride: {shape}")
    return shape


def create_tensor_descriptor(
    tensor: Tensor | TensorShape, format: str = "nchw"
) -> TensorDescriptor:
    """Creates a cuDNN descriptor for a tensor of 2 to 8 dimensions that is dense in `format`.

    Args:
        tensor: A tensor or a `TensorShape`. Its sizes are in torch's order, (N, C, ...), for both
            formats.
        format: "nchw" for row-major, or "nhwc" for dimension 1 innermost, as in torch's
            channels-last format.

    Example:
        >>> images = torch.empty(2, 3, 4, 5, memory_format=torch.channels_last)
        >>> torch_ops.cudnn.create_tensor_descriptor(images, "nhwc")
        TensorDescriptor(sizes=(2, 3, 4, 5), strides=(60, 1, 15, 3))
    """
    op = "create_tensor_descriptor"
    shape = _known_shape(op, tensor)
    if format not in ("nchw", "nhwc"):
        raise ValueError(f"torch_ops.cudnn.{op}: format must be 'nchw' or 'nhwc', got {format!r}")
    channels_last = format == "nhwc"
    if not shape._is_dense(channels_last):
        raise ValueError(
            f"torch_ops.cudnn.{op}: tensor, with sizes {shape.sizes} and strides {shape.strides}, "
            f"is not dense in format {format!r}. create_tensor_nd_descriptor takes any strides."
        )
    dense = TensorShape(shape.dtype, shape.sizes, dense_strides(shape.sizes, channels_last))
    return TensorDescriptor(dense, format if shape.ndim == 4 else "nd", op)


def create_tensor_nd_descriptor(tensor: Tensor | TensorShape) -> TensorDescriptor:
    """Creates a cuDNN descriptor for a tensor of 2 to 8 dimensions, with its own strides.

    Args:
        tensor: A tensor or a `TensorShape`.

    Example:
        >>> every_other_column = torch.empty(2, 3, 4, 10)[..., ::2]
        >>> torch_ops.cudnn.create_tensor_nd_descriptor(every_other_column)
        TensorDescriptor(sizes=(2, 3, 4, 5), strides=(120, 40, 10, 2))
    """
    op = "create_tensor_nd_descriptor"
    return TensorDescriptor(_known_shape(op, tensor), "nd", op)
