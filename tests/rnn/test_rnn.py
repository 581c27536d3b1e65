"""Tests RNN specs, layouts and packing, none of which needs a GPU or cuDNN."""

import dataclasses
import math
import pickle

import numpy
import pytest
import torch
from rnn_helpers import MODULES, every_spec, module_of

from torch_ops import rnn
from torch_ops.rnn import RNNSpec

SPEC = RNNSpec("lstm", 3, 4, num_layers=2, bidirectional=True, proj_size=2)


@pytest.fixture
def tensors():
    return {name: torch.randn(slot.shape) for name, slot in rnn.weight_layout(SPEC).items()}


def test_slots_fill_the_buffer():
    for spec in every_spec():
        end = 0
        for offset, shape in rnn.weight_layout(spec).values():
            assert offset == end
            end += math.prod(shape)
        assert end == rnn.num_weights(spec)


def test_names_and_shapes_are_torchs():
    for spec in every_spec(bias_modes=("none", "double")):
        module = module_of(spec, "meta")
        assert RNNSpec.from_module(module) == spec
        shapes = {name: slot.shape for name, slot in rnn.weight_layout(spec).items()}
        assert shapes == {name: parameter.shape for name, parameter in module.named_parameters()}


@pytest.mark.parametrize(("mode", "bias"), [("input", "bias_ih"), ("recurrent", "bias_hh")])
def test_matrices_come_before_all_biases(mode, bias):
    spec = RNNSpec("gru", 2, 1, bidirectional=True, bias_mode=mode)
    assert list(rnn.weight_layout(spec).items()) == [
        ("weight_ih_l0", (0, (3, 2))),
        ("weight_hh_l0", (6, (3, 1))),
        ("weight_ih_l0_reverse", (9, (3, 2))),
        ("weight_hh_l0_reverse", (15, (3, 1))),
        (f"{bias}_l0", (18, (3,))),
        (f"{bias}_l0_reverse", (21, (3,))),
    ]


@pytest.mark.parametrize("integer", [int, numpy.int32])
def test_a_count_past_32_bits(integer):
    assert rnn.num_weights(RNNSpec("lstm", integer(16384), integer(16384), 2)) == 4_295_229_440


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("cell", "LSTM"),
        ("cell", ["lstm"]),
        ("input_size", 0),
        ("input_size", 2.0),
        ("hidden_size", -1),
        ("hidden_size", True),
        ("num_layers", 0),
        ("num_layers", 4097),
        ("num_layers", 10**30),
        ("bidirectional", "no"),
        ("proj_size", -1),
        ("proj_size", 4),
        ("bias_mode", True),
        ("dtype", torch.int8),
        ("dtype", "float32"),
    ],
)
def test_an_impossible_spec_names_the_field(field, value):
    with pytest.raises(ValueError, match=f"RNNSpec: {field} must be"):
        dataclasses.replace(SPEC, **{field: value})


def test_only_an_lstm_projects():
    with pytest.raises(ValueError, match="proj_size must be 0 unless"):
        dataclasses.replace(SPEC, cell="gru")


@pytest.mark.parametrize(
    "function",
    [rnn.num_weights, rnn.weight_layout, rnn.flatten_, rnn.why_not_flat, RNNSpec.from_module],
)
def test_an_argument_of_the_wrong_type(function):
    with pytest.raises(TypeError, match=r"(spec|module) must be an .*, got LSTMCell"):
        function(torch.nn.LSTMCell(2, 2))


def test_a_spec_pickles_under_its_public_name():
    assert pickle.loads(pickle.dumps(SPEC)) == SPEC
    assert b"ctorch_ops.rnn\nRNNSpec" in pickle.dumps(SPEC, 0)


def test_pack_puts_each_tensor_in_its_slot(device, tensors):
    shuffled = {name: tensors[name].t().contiguous().t().to(device) for name in sorted(tensors)}
    flat = rnn.pack(SPEC, shuffled).cpu()
    assert flat.shape == (rnn.num_weights(SPEC),)
    for name, (offset, shape) in rnn.weight_layout(SPEC).items():
        assert torch.equal(flat[offset : offset + math.prod(shape)], tensors[name].flatten())


@pytest.mark.parametrize("copy", [False, True])
def test_unpack_gives_views_or_copies(tensors, copy):
    flat = rnn.pack(SPEC, tensors)
    unpacked = rnn.unpack(SPEC, flat, copy=copy)
    torch.testing.assert_close(unpacked, tensors, rtol=0, atol=0)
    flat.zero_()
    assert all(tensor.any() == copy for tensor in unpacked.values())


@pytest.mark.parametrize("copy", [False, True])
def test_gradcheck(tensors, copy):
    spec = dataclasses.replace(SPEC, dtype=torch.float64)

    def round_trip(*values):
        flat = rnn.pack(spec, dict(zip(tensors, values, strict=True)))
        return tuple(rnn.unpack(spec, flat.square(), copy).values())

    leaves = [tensor.double().requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(round_trip, leaves, fast_mode=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias_hh_l1": None}, "tensors lacks bias_hh_l1$"),
        ({"weight_ih_l2": torch.ones(1)}, "tensors has weight_ih_l2, which the spec does not"),
        (
            {"weight_hr_l0": torch.ones(4, 2)},
            r"weight_hr_l0 must have shape \[2, 4\], got \[4, 2\]",
        ),
        ({"bias_ih_l0": torch.ones(16).half()}, "bias_ih_l0 must have dtype torch.float32"),
        ({"bias_ih_l0": torch.ones(16, device="meta")}, "bias_ih_l0 is on meta, but weight_ih_l0"),
        ({"bias_ih_l0": torch.ones(16).to_sparse()}, "bias_ih_l0 must be a strided tensor"),
    ],
)
def test_pack_names_a_bad_tensor(tensors, changes, message):
    changed = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        rnn.pack(SPEC, changed)


def test_pack_ignores_autocast(device, tensors):
    halves = {name: tensor.to(device, torch.float16) for name, tensor in tensors.items()}
    with torch.autocast(device, torch.bfloat16):
        assert (
            rnn.pack(dataclasses.replace(SPEC, dtype=torch.float16), halves).dtype == torch.float16
        )


def test_pack_takes_a_mapping_of_tensors(tensors):
    assert torch.equal(rnn.pack(SPEC, torch.nn.ParameterDict(tensors)), rnn.pack(SPEC, tensors))
    with pytest.raises(TypeError, match="tensors must be a mapping"):
        rnn.pack(SPEC, list(tensors.values()))
    with pytest.raises(TypeError, match="bias_ih_l0 must be a tensor"):
        rnn.pack(SPEC, tensors | {"bias_ih_l0": [0.0] * 16})


@pytest.mark.parametrize("spoil", [lambda t: t[1:], lambda t: t[None], lambda t: t.double()])
def test_unpack_refuses_another_buffer(tensors, spoil):
    with pytest.raises(ValueError, match="flat must have"):
        rnn.unpack(SPEC, spoil(rnn.pack(SPEC, tensors)))


def test_a_flattened_gru_goes_through_safetensors(device, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    module = rnn.flatten_(MODULES["gru"](3, 5, 2, device=device))
    spec = RNNSpec.from_module(module)
    flat = rnn.pack(spec, module.state_dict())
    files.save_file(rnn.unpack(spec, flat, copy=True), tmp_path / "gru.safetensors")
    loaded = MODULES["gru"](3, 5, 2, device=device)
    loaded.load_state_dict(files.load_file(tmp_path / "gru.safetensors"))
    x = torch.randn(4, 2, 3, device=device)
    assert torch.equal(loaded(x)[0], module(x)[0])
