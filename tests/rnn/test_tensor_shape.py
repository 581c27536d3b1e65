"""Tests `torch_ops.TensorShape`."""

import pickle

import pytest
import torch
from helpers import LAYOUTS

from torch_ops import TensorShape

FORMATS = [torch.contiguous_format, torch.channels_last, torch.channels_last_3d]


@pytest.mark.parametrize("sizes", [(), (5,), (2, 3, 4), (3, 0, 2), (1, 1, 7, 1)], ids=str)
def test_the_default_strides_are_torchs(dtype, sizes):
    assert TensorShape(dtype, sizes) == TensorShape.from_tensor(torch.empty(sizes, dtype=dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", FORMATS[:2], ids=str)
@pytest.mark.parametrize("sizes", [(2, 3, 4, 5), (2, 1, 4, 5), (1, 3, 1, 1)], ids=str)
def test_it_answers_as_a_tensor_does(layout, format, sizes):
    dense = torch.empty(sizes, dtype=torch.float16, memory_format=format)
    for x in (dense, LAYOUTS[layout](dense), dense[0], dense[:, :, None]):
        shape = TensorShape.from_tensor(x)
        assert (shape.ndim, shape.numel(), shape.nbytes) == (x.ndim, x.numel(), x.nbytes)
        for asked in FORMATS:
            assert shape.is_contiguous(asked) == x.is_contiguous(memory_format=asked)


def test_unknown_sizes():
    shape = TensorShape(torch.int8, [2, None, 4, 5])
    assert shape.strides == (None, 20, 5, 1)
    assert (shape.numel(), shape.nbytes, shape.is_contiguous()) == (None, None, True)
    assert not TensorShape(torch.int8, [None, 4], [8, 1]).is_contiguous()
    assert TensorShape(torch.int8, [None, 0]).nbytes == 0


def test_it_is_a_value():
    shape = TensorShape(torch.float32, [2, 3])
    assert {shape} == {
        TensorShape(torch.float32, (2, 3), [3, 1]),
        pickle.loads(pickle.dumps(shape)),
    }
    with pytest.raises(AttributeError):
        shape.sizes = (6,)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("float32", [2]), TypeError, "dtype must be"),
        ((torch.int8, 2), TypeError, "sizes must be a sequence"),
        ((torch.int8, [2.0]), TypeError, "each of sizes must be"),
        ((torch.int8, [-1]), ValueError, "sizes must not be negative"),
        ((torch.int8, [2], [-1]), ValueError, "strides must not be negative"),
        ((torch.int8, [2], [1, 1]), ValueError, "strides .* must be as many as the sizes"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        TensorShape(*arguments)
