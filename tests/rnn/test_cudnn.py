"""Tests `torch_ops.cudnn` with the real cuDNN. Only the queries about an RNN need a GPU."""

import copy
import ctypes
import gc
import math
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import run_python
from rnn_helpers import every_spec, module_of

import torch_ops
from torch_ops import TensorShape, cudnn, rnn
from torch_ops._core import cudnn_library as library
from torch_ops.rnn import RNNSpec
from torch_ops.rnn.spec import GATES

SPEC = RNNSpec("lstm", 16, 32, num_layers=2)
CREATORS = [cudnn.create_tensor_descriptor, cudnn.create_tensor_nd_descriptor]


@pytest.fixture(autouse=True, scope="module")
def has_cudnn():
    problem = torch_ops.settings()["cudnn_problem"]
    if problem:
        (pytest.fail if os.environ.get("TORCH_OPS_TEST_CUDNN") else pytest.skip)(problem)


def shape(*sizes, strides=None, dtype=torch.float32):
    return TensorShape(dtype, sizes, strides)


@pytest.mark.parametrize("rank", range(2, 9))
@pytest.mark.parametrize("format", ["nchw", "nhwc"])
def test_dense_descriptors(device, rank, format):
    x = torch.empty((2, 3, 5, 4, 2, 3, 2, 2)[:rank], device=device)
    if format == "nhwc":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for given in (x, TensorShape.from_tensor(x)):
        with cudnn.create_tensor_descriptor(given, format) as descriptor:
            assert (descriptor.sizes, descriptor.strides) == (x.shape, x.stride())


def test_the_stride_of_a_single_index_does_not_matter():
    odd = shape(1, 3, 1, 5, strides=(999, 5, 0, 1))
    assert cudnn.create_tensor_descriptor(odd).strides == (15, 5, 5, 1)
    assert cudnn.create_tensor_nd_descriptor(odd).strides == odd.strides


@pytest.mark.parametrize(
    "view", [lambda x: x.mT, lambda x: x[:, 1:], lambda x: x[0, :, ::2], lambda x: x[None, ..., 1]]
)
def test_only_the_nd_form_takes_other_strides(view):
    x = view(torch.empty(2, 3, 4, 5))
    descriptor = cudnn.create_tensor_nd_descriptor(x)
    assert (descriptor.sizes, descriptor.strides) == (x.shape, x.stride())
    for format in ("nchw", "nhwc"):
        with pytest.raises(ValueError, match=f"is not dense in format '{format}'"):
            cudnn.create_tensor_descriptor(x, format)


@pytest.mark.parametrize(
    "dtype",
    [torch.half, torch.bfloat16, torch.float, torch.double, torch.int8, torch.uint8, torch.int32],
    ids=str,
)
def test_the_raw_handle_is_cudnns(dtype):
    size = ctypes.c_size_t()
    with cudnn.create_tensor_descriptor(torch.empty(2, 3, 4, 5, dtype=dtype)) as descriptor:
        real = ctypes.CDLL("libcudnn.so.9", os.RTLD_NOLOAD)
        status = real.cudnnGetTensorSizeInBytes(
            ctypes.c_void_p(descriptor.value), ctypes.byref(size)
        )
    assert (status, size.value) == (0, 120 * dtype.itemsize)


@pytest.mark.parametrize("create", CREATORS)
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (shape(2, 2048, 1024, 1024), "above cuDNN's limit of 2147483647"),
        (shape(2, 1024, 1024, 1024), r"span in elements \(2147483648\) is above"),
        (shape(1, 1, 1, 2**32 + 5), r"size of the tensor's dimension 3 \(4294967301\) is above"),
        (shape(1, 2**64 + 5), "size of the tensor's dimension 1 .* is above cuDNN's limit"),
        (shape(2, 0, 3, 3), "size of the tensor's dimension 1 .* is below cuDNN's limit of 1"),
        (shape(5), r"rank \(1\) is below cuDNN's limit of 2"),
        (shape(), r"rank \(0\) is below"),
        (shape(*[1] * 9), r"rank \(9\) is above cuDNN's limit of 8"),
        (shape(None, 3), "unknown size"),
        (shape(2, 3, dtype=torch.int64), "dtype must be one of .*, got int64"),
        (torch.ones(2, 2).to_sparse(), "sparse"),
    ],
)
def test_limits(create, bad, message):
    with pytest.raises(ValueError, match=message):
        create(bad)


def test_the_largest_span():
    assert cudnn.create_tensor_descriptor(shape(1, 1, 1, 2**31 - 1)).sizes[3] == 2**31 - 1


def test_other_bad_arguments():
    with pytest.raises(ValueError, match=r"stride of the tensor's dimension 0 \(0\) is below"):
        cudnn.create_tensor_nd_descriptor(torch.ones(3).expand(2, 3))
    with pytest.raises(ValueError, match="format must be 'nchw' or 'nhwc', got 'nd'"):
        cudnn.create_tensor_descriptor(shape(2, 3), "nd")
    with pytest.raises(TypeError, match="tensor must be a tensor or a TensorShape"):
        cudnn.create_tensor_descriptor((2, 3))
    with pytest.raises(TypeError, match="spec must be an RNNSpec"):
        cudnn.get_num_weights(torch.nn.GRU(2, 2))
    with pytest.raises(TypeError, match="batch_size must be an integer"):
        cudnn.temp_space_sizes(SPEC, 3, 2.0, True)


def test_an_error_carries_cudnns_text():
    with pytest.raises(
        RuntimeError, match="cudnnGetTensorNdDescriptor failed with CUDNN_STATUS_BAD"
    ):
        library.call("sizes", "read_descriptor", None, ctypes.byref(library.Geometry()))


def test_a_descriptor_is_freed_exactly_once(monkeypatch):
    call, calls = library.call, []
    monkeypatch.setattr(library, "call", lambda *args: (calls.append(args[1]), call(*args)))
    with pytest.raises(KeyError), cudnn.create_tensor_descriptor(shape(2, 3)) as descriptor:
        raise KeyError
    descriptor.close()
    assert descriptor.closed and repr(descriptor) == "TensorDescriptor(closed)"
    for use in (lambda d: d.value, lambda d: d.sizes, lambda d: d.__enter__()):
        with pytest.raises(RuntimeError, match="has been closed"):
            use(descriptor)
    del descriptor
    cudnn.create_tensor_descriptor(shape(2, 3))
    gc.collect()
    assert calls == ["create_descriptor", "destroy_descriptor"] * 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_descriptor_has_one_owner(duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(cudnn.create_tensor_descriptor(shape(2, 3)))


def test_100000_descriptors_leak_nothing():
    script = """
import resource, torch
from torch_ops import TensorShape, cudnn
shape = TensorShape(torch.float32, (2, 3, 4, 5))
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
def churn(pairs):
    for _ in range(pairs):
        cudnn.create_tensor_nd_descriptor(shape)
        with cudnn.create_tensor_descriptor(shape):
            pass
churn(1000)
before = resident()
churn(50_000)
print(resident() - before)
"""
    done = run_python("-c", script)
    # A descriptor holds at least its sizes and strides, so a leak would be megabytes.
    assert done.returncode == 0 and int(done.stdout) < 500_000, done.text


def test_a_missing_cudnn_is_named():
    script = """
import torch, torch_ops
torch_ops._core.cudnn_library._find_cudnn = lambda: "absent/libcudnn.so.9"
torch_ops.cudnn.create_tensor_descriptor(torch.ones(2, 2))
"""
    assert "cuDNN 9 cannot be loaded: absent/libcudnn.so.9" in run_python("-c", script).stderr


def test_a_missing_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="get_num_weights: cuDNN needs a GPU"):
        cudnn.get_num_weights(SPEC)
    with pytest.raises(RuntimeError, match="temp_space_sizes: cuDNN needs a GPU"):
        cudnn.temp_space_sizes(SPEC, 5, 3, True)


@pytest.mark.parametrize(
    ("spec", "seq_len", "batch_size", "message"),
    [
        (SPEC, 65536, 1, r"seq_len \(65536\) is above cuDNN's limit of 65535"),
        (SPEC, 0, 1, r"seq_len \(0\) is below"),
        (SPEC, 1, 2**64 + 1, "batch_size .* is above"),
        (SPEC, 65535, 65535, "seq_len times batch_size .* is above"),
        (RNNSpec("gru", 2**32 + 5, 1), 1, 1, "input_size .* is above cuDNN's limit of 2147483647"),
    ],
)
def test_rnn_limits_are_checked_before_the_call(spec, seq_len, batch_size, message):
    with pytest.raises(ValueError, match=message):
        cudnn.temp_space_sizes(spec, seq_len, batch_size, True)


def places_in_cudnn(spec):
    """Asks cuDNN for the (offset, elements) of each gate of each tensor."""
    gates, directions = GATES[spec.cell], ["", "_reverse"][: 1 + spec.bidirectional]
    kinds = ["ih"] * gates + ["hh"] * gates + ["hr"] * bool(spec.proj_size)
    suffixes = [f"l{layer}{way}" for layer in range(spec.num_layers) for way in directions]
    found, places = (ctypes.c_int64 * 4)(), {}
    pointer = cudnn._pointer_to(spec)
    with library.handle("test") as handle:
        for pseudo_layer, suffix in enumerate(suffixes):
            for gate, kind in enumerate(kinds):
                library.call("test", "gate_places", handle, pointer, pseudo_layer, gate, found)
                for role, (first_byte, elements) in (("weight", found[:2]), ("bias", found[2:])):
                    if elements:
                        piece = first_byte / spec.dtype.itemsize, elements
                        places.setdefault(f"{role}_{kind}_{suffix}", []).append(piece)
    return places


@pytest.mark.cuda
def test_the_count_and_every_offset_are_cudnns():
    specs = every_spec()
    assert len(specs) >= 1000
    for spec in specs:
        assert cudnn.get_num_weights(spec) == rnn.num_weights(spec), spec
        expected = {}
        for name, (offset, sizes) in rnn.weight_layout(spec).items():
            pieces = 1 if "_hr_" in name else GATES[spec.cell]
            each = math.prod(sizes) // pieces
            expected[name] = [(offset + piece * each, each) for piece in range(pieces)]
        assert places_in_cudnn(spec) == expected, spec


@pytest.mark.cuda
def test_the_count_and_every_offset_are_those_of_torchs_flattened_modules():
    for spec in every_spec(bias_modes=("none", "double")):
        if spec.dtype is torch.bfloat16:  # Torch does not flatten bfloat16 weights.
            continue
        module = module_of(spec, "cuda")
        offsets = {
            name: parameter.storage_offset() for name, parameter in module.named_parameters()
        }
        assert offsets == {name: slot.offset for name, slot in rnn.weight_layout(spec).items()}
        assert rnn.why_not_flat(module) is None
        if spec.bias_mode == "double":
            size = module.weight_ih_l0.untyped_storage().nbytes()
            assert size == rnn.num_weights(spec) * spec.dtype.itemsize


@pytest.mark.cuda
@pytest.mark.parametrize("size", [4096, 11586, 16384, 30000, 2**20])
def test_a_huge_model_is_counted_rightly_or_refused(size):
    spec = RNNSpec("lstm", size, size, num_layers=2)
    try:
        assert cudnn.get_num_weights(spec) == rnn.num_weights(spec)
    except RuntimeError as error:
        assert size > 4096 and f"{rnn.num_weights(spec):,} weights, which overflows" in str(error)


@pytest.mark.cuda
def test_a_remainder_is_an_error(monkeypatch):
    def off_by_a_byte(op, function, *arguments, call=library.call):
        call(op, function, *arguments)
        if function == "weight_bytes":
            arguments[-1]._obj.value += 1

    monkeypatch.setattr(library, "call", off_by_a_byte)
    with pytest.raises(RuntimeError, match="not a whole number"):
        cudnn.get_num_weights(SPEC)


@pytest.mark.cuda
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_the_reserve_is_what_torch_keeps_for_the_backward_pass(cell, dtype):
    spec, saved = RNNSpec(cell, 160, 320, num_layers=2, dtype=dtype), []
    module = rnn.flatten_(module_of(spec, "cuda"))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        module(torch.randn(50, 200, 160, device="cuda", dtype=dtype))
    training, inference = (cudnn.temp_space_sizes(spec, 50, 200, mode) for mode in (True, False))
    assert [t.numel() for t in saved if t.dtype is torch.uint8 and t.numel()] == [training.reserve]
    assert inference.reserve == 0 and inference.workspace > 0 and training.workspace > 0


@pytest.mark.cuda
def test_temp_sizes_grow_with_the_batch_past_32_bits():
    spec = RNNSpec("lstm", 1024, 1024)
    small, large = (cudnn.temp_space_sizes(spec, steps, 1024, True) for steps in (64, 65535))
    assert large.reserve == pytest.approx(small.reserve * 1024, rel=0.05)
    assert large.workspace > small.workspace


@pytest.mark.cuda
def test_threads_share_the_handle():
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cudnn.get_num_weights, [SPEC] * 200)) == {rnn.num_weights(SPEC)}
