"""Bad input raises an exception that names the argument, whichever path handles the call."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import torch_ops
from torch_ops import lowlevel

ROUTES = {
    "eager": contextlib.nullcontext,
    "registered": lambda: FlopCounterMode(display=False),
    "reference": forward_ad.dual_level,
}
FUNCTIONS = {
    "norm": (
        torch_ops.layer_norm,
        {
            "input": torch.ones(3, 8),
            "normalized_shape": (8,),
            "weight": torch.ones(8),
            "bias": torch.ones(8),
        },
    ),
    "add": (
        torch_ops.add_layer_norm,
        {"input": torch.ones(3, 8), "residual": torch.ones(3, 8), "normalized_shape": (8,)},
    ),
    "rms": (
        torch_ops.rms_norm,
        {"input": torch.ones(3, 8), "normalized_shape": (8,), "weight": torch.ones(8)},
    ),
    "tensor": (
        torch_ops.fake_quantize_per_tensor_affine,
        {"input": torch.ones(3, 8), "scale": 0.1, "zero_point": 0, "quant_min": -8, "quant_max": 7},
    ),
    "general": (
        torch_ops.fake_quantize,
        {
            "input": torch.ones(3, 8),
            "scale": torch.ones(3, 1, requires_grad=True),
            "zero_point": 0,
            "quant_min": -8,
            "quant_max": 7,
        },
    ),
    "channel": (
        torch_ops.fake_quantize_per_channel_affine,
        {
            "input": torch.ones(3, 8),
            "scale": torch.ones(3),
            "zero_point": torch.zeros(3).int(),
            "axis": 0,
            "quant_min": -8,
            "quant_max": 7,
        },
    ),
}
BAD_VALUES = [
    ("norm", {"normalized_shape": (7,)}, r"normalized_shape \[7\] does not match .* \[3, 8\]"),
    ("norm", {"normalized_shape": (1, 3, 8)}, "normalized_shape .* does not match"),
    ("norm", {"normalized_shape": ()}, "normalized_shape must name at least one"),
    ("norm", {"input": torch.ones(())}, "normalized_shape .* does not match"),
    ("norm", {"weight": torch.ones(7)}, r"weight must have shape \[8\], got \[7\]"),
    ("norm", {"bias": torch.ones(2, 8)}, r"bias must have shape \[8\], got \[2, 8\]"),
    ("norm", {"input": torch.ones(3, 8).long()}, "input must be float16.* got torch.int64"),
    ("norm", {"input": torch.ones(3, 8).cfloat()}, "input .*complex"),
    ("norm", {"weight": torch.ones(8).double()}, "weight must have the input's dtype.*float64"),
    ("norm", {"weight": torch.ones(8).half()}, "weight must have the input's dtype.*float16"),
    (
        "norm",
        {"input": torch.ones(3, 8).half(), "bias": torch.ones(8).half()},
        "bias must have dtype torch.float32",
    ),
    ("norm", {"weight": torch.ones(8, device="meta")}, "weight is on .*meta"),
    ("norm", {"input": torch.ones(3, 8).to_sparse()}, "input must be .* strided .*sparse"),
    ("norm", {"bias": torch.ones(8).to_sparse()}, "bias must be .* strided .*sparse"),
    ("norm", {"out_dtype": torch.int32}, "out_dtype must be float16"),
    ("norm", {"out_dtype": torch.float64, "weight": torch.ones(8).long()}, "weight must"),
    ("norm", {"out_dtype": torch.float64, "weight": torch.ones(8).half()}, "weight must"),
    ("norm", {"eps": float("nan")}, "eps must be finite"),
    ("norm", {"eps": float("inf")}, "eps must be finite"),
    ("norm", {"dim": 0}, r"normalized_shape \[8\] does not match the dimensions from 0 on"),
    ("norm", {"dim": 1, "normalized_shape": (8, 1)}, "normalized_shape .* does not match"),
    ("norm", {"dim": 0, "normalized_shape": (3,)}, r"weight must have shape \[3\]"),
    ("norm", {"weight_offset": float("nan")}, "weight_offset must be finite"),
    ("rms", {"input": torch.ones(3, 8).long()}, "rms_norm: input must be float16"),
    ("rms", {"weight": torch.ones(8).long()}, "rms_norm: weight must have"),
    ("rms", {"weight": torch.ones(3)}, "rms_norm: weight must have shape"),
    ("add", {"residual": torch.ones(8)}, r"residual must have shape \[3, 8\], got \[8\]"),
    ("add", {"residual": torch.ones(3, 8).double()}, "residual must have the input's dtype"),
    (
        "add",
        {"input": torch.ones(3, 8).half(), "residual": torch.ones(3, 8).bfloat16()},
        "residual must have the input's dtype",
    ),
    ("add", {"residual": torch.ones(3, 8, device="meta")}, "residual is on .*meta"),
    ("add", {"residual": torch.ones(3, 8).to_sparse()}, "residual must be .* strided .*sparse"),
    *(
        ("tensor", {"scale": scale}, "scale must be positive and finite")
        for scale in (0, -0.1, float("inf"), float("nan"), 1e-60, 1e60)
    ),
    ("tensor", {"quant_min": 8}, r"quant_min \(8\) must not exceed quant_max \(7\)"),
    ("tensor", {"quant_max": 2**70}, "quant_max .* must fit in 64 bits"),
    ("tensor", {"zero_point": 8}, r"zero_point \(8\) must lie between"),
    ("tensor", {"input": torch.ones(3).int()}, "input must be float16.* got torch.int32"),
    ("tensor", {"input": torch.ones(3).to_sparse()}, "input must be .* strided .*sparse"),
    ("tensor", {"scale": torch.ones(2)}, "scale must have one element"),
    ("tensor", {"zero_point": torch.ones(0)}, "zero_point must have one element"),
    ("channel", {"quant_min": 8}, "quant_min .* must not exceed"),
    ("channel", {"scale": torch.ones(0)}, r"scale must have shape \[3\], got \[0\]"),
    ("channel", {"scale": torch.ones(3, 1)}, r"scale must have shape \[3\]"),
    ("channel", {"zero_point": torch.zeros(8).int()}, r"zero_point must have shape \[3\]"),
    ("channel", {"scale": torch.ones(3).long()}, "scale must be float16.* got torch.int64"),
    ("channel", {"zero_point": torch.ones(3).bool()}, "zero_point .*unsupported dtype"),
    ("channel", {"scale": torch.ones(3, device="meta")}, "scale is on .*meta"),
    ("general", {"scale": torch.ones(3)}, r"scale has shape \[3\], .* the input's, \[3, 8\]"),
    ("general", {"scale": torch.ones(0)}, "scale has shape .* does not broadcast"),
    ("general", {"zero_point": torch.ones(2, 3, 8)}, "zero_point has shape .* does not broadcast"),
    ("general", {"scale": torch.ones(3, 2), "group_size": 3}, r"the input's groups, \[3, 3\]"),
    ("general", {"group_size": 0}, "group_size must be positive"),
    ("general", {"group_size": 2**70}, "group_size must be positive and fit"),
    ("general", {"input": torch.ones(()), "scale": 1, "group_size": 2}, "group_size needs"),
    ("general", {"convention": "tflite"}, "convention must be one of .* got 'tflite'"),
    ("general", {"grad_factor": float("nan")}, "grad_factor must be finite"),
    ("general", {"scale": -1}, "scale must be positive and finite"),
    ("general", {"input": torch.ones(3, 8).to_sparse()}, "input must be .* strided .*sparse"),
]
BAD_TYPES = [
    ("general", "scale", [0.1]),
    ("general", "group_size", 4.0),
    ("general", "convention", None),
    ("general", "grad_factor", None),
    ("norm", "input", None),
    ("norm", "input", [1.0]),
    ("norm", "normalized_shape", None),
    ("norm", "weight", 1.0),
    ("norm", "eps", None),
    ("norm", "dim", 1.0),
    ("norm", "out_dtype", "float32"),
    ("norm", "weight_offset", None),
    ("rms", "input", None),
    ("rms", "eps", "small"),
    ("add", "residual", None),
    ("add", "residual", 1.0),
    ("tensor", "input", 1.0),
    ("tensor", "scale", None),
    ("tensor", "zero_point", "0"),
    ("tensor", "quant_max", 7.5),
    ("channel", "scale", 0.1),
    ("channel", "axis", None),
]


@pytest.fixture(params=ROUTES)
def call(request, device):
    def move(value):
        return value.to(device) if isinstance(value, torch.Tensor) and value.is_cpu else value

    def call(name, **changes):
        function, arguments = FUNCTIONS[name]
        arguments = {key: move(value) for key, value in (arguments | changes).items()}
        with ROUTES[request.param]():
            return function(**arguments)

    return call


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_unchanged_arguments_are_good(call, name):
    assert (call(name)[0] if name == "add" else call(name)).shape == (3, 8)


@pytest.mark.parametrize(("name", "changes", "message"), BAD_VALUES)
def test_bad_values(call, name, changes, message):
    with pytest.raises(RuntimeError, match=message):
        call(name, **changes)


@pytest.mark.parametrize(("name", "argument", "value"), BAD_TYPES)
def test_bad_types(call, name, argument, value):
    with pytest.raises(TypeError, match=f"{argument} must be"):
        call(name, **{argument: value})


@pytest.mark.parametrize("axis", [2, -3, 2**40, -(2**70)])
def test_axis_out_of_range(call, axis):
    with pytest.raises(IndexError, match=f"axis {axis} is out of range"):
        call("channel", axis=axis)
    with pytest.raises(IndexError, match=f"dim {axis} is out of range"):
        call("norm", dim=axis)


def test_a_freed_tensor_is_refused_before_it_is_copied(device):
    def freed(*sizes):
        tensor = torch.ones(*sizes, 2, device=device)[..., 1]
        tensor.untyped_storage().resize_(0)
        return tensor

    x, var = torch.ones(3, 8, device=device), torch.ones(3, 1, device=device)
    for name, run in [
        ("weight", lambda: torch_ops.layer_norm(x, (8,), freed(8))),
        ("input", lambda: torch_ops.layer_norm(freed(3, 8), (8,), out_dtype=torch.float64)),
        ("residual", lambda: torch_ops.add_rms_norm(x.half(), freed(3, 8), (8,))),
        ("mean", lambda: lowlevel.layer_norm_inference(x, None, None, freed(3, 1), var, 0.1)),
        ("mean", lambda: lowlevel.layer_norm_backward(x, x, None, freed(3, 1), var, 0.1)),
    ]:
        with pytest.raises(RuntimeError, match=f"{name} reaches past the end of its storage"):
            run()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("norm", "input"),
        ("norm", "bias"),
        ("add", "residual"),
        ("channel", "input"),
        ("channel", "zero_point"),
    ],
)
def test_mixed_devices(name, argument):
    function, arguments = FUNCTIONS[name]
    with pytest.raises(RuntimeError, match=r"is on (cpu|cuda:0), but input is on (cuda:0|cpu)"):
        function(**arguments | {argument: arguments[argument].cuda()})
