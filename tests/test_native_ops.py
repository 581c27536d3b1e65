"""The native ops check what they are handed, and write nothing but their outputs."""

import pytest
import torch
from torch.profiler import profile

import torch_ops

NATIVE = torch.ops.torch_ops


def good_arguments(op, device, shape=(6, 16), dtype=torch.float32, allocate=torch.ones):
    def new(*sizes, dtype=dtype):
        return allocate(sizes, dtype=dtype, device=device)

    rows, width = shape
    real = torch.promote_types(dtype, torch.float32)
    mask = new((rows * width + 7) // 8, dtype=torch.uint8)
    norm = {
        "input": new(*shape),
        "weight": new(width),
        "eps": 1e-5,
        "workspace": new(64 * (rows + width), dtype=real),
    }
    options = {
        "dim": -1,
        "dims": 1,
        "weight_offset": 0.0,
        "centered": True,
        "moments": new(2, rows, dtype=real),
    }
    statistics = {"mean": new(rows, 1, dtype=real), "var": new(rows, 1, dtype=real)}
    forward = norm | {"bias": new(width), "output": new(*shape)}
    backward = norm | {
        "grad_input": new(*shape),
        "grad_weight": new(width),
        "grad_bias": new(width),
    }
    grids = {
        "input": new(*shape),
        "scale": new(rows),
        "zero_point": new(rows),
        "scale_number": 0.0,
        "zero_point_number": 0.0,
        "axis": 0,
        "quant_min": -8,
        "quant_max": 7,
        "group_size": None,
        "rounding": 0,
        "enabled": new(1, dtype=torch.uint8),
    }
    scheme = {"input": new(*shape), "range": None, "group_size": None, "scale_dtype": 2}
    scheme |= {"quant_min": -8, "quant_max": 7, "floor": None, "ceiling": float("inf")}
    return {
        "_range_into": {
            "input": new(*shape),
            "range": new(2, dtype=real),
            "workspace": norm["workspace"],
        },
        "_scheme_into": scheme
        | {
            "codec": 0,
            "scale": None,
            "zero_point": None,
            "output": new(*shape),
            "mask": None if width % 8 else mask,
            "found_scale": new(rows, dtype=real),
            "found_zero_point": new(rows, dtype=torch.int32),
        },
        "_scheme_backward_into": scheme
        | {name: grids[name] for name in ("scale", "zero_point")}
        | {
            "codec": 6,
            "grad": new(*shape),
            "grad_input": new(*shape),
            "grad_scale": new(rows, dtype=real),
            "grad_zero_point": new(rows, dtype=real),
        },
        "_norm_into": forward | options | {"addend": new(*shape), "summed": new(*shape)},
        "_norm_backward_into": backward
        | options
        | {"grad_output": new(*shape), "grad_summed": new(*shape), "grad_addend": None},
        "_layer_norm_forward_into": forward | statistics,
        "_layer_norm_inference_into": forward | statistics,
        "_layer_norm_backward_into": backward | statistics | {"grad": new(*shape)},
        "_fake_quantize_into": grids | {"output": new(*shape), "mask": mask},
        "_fake_quantize_grads_into": grids
        | {
            "grad": new(*shape),
            "grad_factor": 1.0,
            "grad_input": new(*shape),
            "grad_scale": new(rows, dtype=real),
            "grad_zero_point": new(rows, dtype=real),
            "workspace": norm["workspace"],
        },
        "_observe_into": {
            name: new(rows, dtype=torch.float32) for name in ("min_val", "max_val", "scale")
        }
        | {name: new(1, dtype=torch.int64) for name in ("observing", "deriving")}
        | {name: grids[name] for name in ("input", "axis", "quant_min", "quant_max")}
        | {
            "eps": new(1, dtype=torch.float32),
            "zero_point": new(rows, dtype=torch.int32),
            "averaging_constant": 0.5,
            "rule": 0,
            "symmetric_zero_point": 0,
            "workspace": norm["workspace"],
        },
        "_fake_quantize_backward_into": {
            "grad_output": new(*shape),
            "mask": mask,
            "grad_input": new(*shape),
        },
    }[op]


OPS = [
    "_norm_into",
    "_norm_backward_into",
    "_fake_quantize_into",
    "_fake_quantize_backward_into",
    "_layer_norm_forward_into",
    "_layer_norm_inference_into",
    "_layer_norm_backward_into",
    "_fake_quantize_grads_into",
    "_observe_into",
    "_scheme_into",
    "_scheme_backward_into",
    "_range_into",
]
TENSOR_ARGUMENTS = [
    (op, name)
    for op in OPS
    for name, value in good_arguments(op, "cpu").items()
    if torch.is_tensor(value)
]


def without_storage(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


SPOILERS = {
    "short": lambda t: t[..., :-1].clone(),
    "bool": lambda t: t.bool(),
    "freed": without_storage,
    "meta": lambda t: t.to("meta"),
}


@pytest.mark.parametrize(("op", "name"), TENSOR_ARGUMENTS)
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_spoiled_tensors_are_refused(device, op, name, spoiler):
    arguments = good_arguments(op, device)
    arguments[name] = SPOILERS[spoiler](arguments[name])
    if (name, spoiler) == ("workspace", "short"):  # any size of workspace will do
        arguments[name] = arguments[name].double()
    if (op, name, spoiler) == ("_observe_into", "input", "short"):  # as will any length of row
        arguments[name] = arguments[name][:-1]
    if (op, name, spoiler) == ("_range_into", "input", "short"):  # and any shape at all
        arguments[name] = arguments[name].double()
    with pytest.raises(RuntimeError, match="torch_ops"):
        getattr(NATIVE, op)(**arguments)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (OPS[0], lambda a: {"output": a["input"]}, "output overlaps input"),
        (
            OPS[0],
            lambda a: {"output": torch._efficientzerotensor(6, 16, device=a["input"].device)},
            "output has no memory",
        ),
        (OPS[0], lambda a: {"dims": 3}, "has no 3 dims from dim -1"),
        (OPS[0], lambda a: {"dim": 2}, "has no 1 dims from dim 2"),
        (OPS[0], lambda a: {"summed": None}, "addend and summed must come together"),
        (OPS[0], lambda a: {"addend": a["addend"].double()}, "addend must have dtype"),
        (
            OPS[0],
            lambda a: {"addend": a["addend"].half(), "output": a["output"].bfloat16()},
            "output cannot be torch.bfloat16",
        ),
        (OPS[0], lambda a: {"centered": False}, r"moments must have shape \[1, 6\]"),
        (OPS[1], lambda a: {"grad_addend": a["input"].clone()}, "grad_addend must be a 16-bit"),
        (
            OPS[1],
            lambda a: {"grad_output": a["input"].half(), "weight": a["weight"].bfloat16()},
            "weight must have",
        ),
        (OPS[0], lambda a: {"output": a["output"].double()}, "output cannot be torch.float64"),
        (OPS[0], lambda a: {"output": a["output"][:1].expand(6, 16)}, "output overlaps itself"),
        (OPS[1], lambda a: {"grad_bias": a["grad_weight"]}, "grad_weight overlaps grad_bias"),
        (OPS[1], lambda a: {"grad_input": a["grad_output"]}, "grad_input overlaps grad_output"),
        (OPS[2], lambda a: {"axis": 2}, "axis must lie in"),
        (OPS[2], lambda a: {"quant_min": 9}, "quant_min"),
        (OPS[2], lambda a: {"scale": None}, "scale must be positive"),
        (OPS[2], lambda a: {"output": a["output"][:1].expand(6, 16)}, "output overlaps itself"),
        (OPS[2], lambda a: {"output": a["output"].repeat(1, 2)[:, :16]}, "output must be dense"),
        (OPS[2], lambda a: {"rounding": 4}, "rounding 4 is unknown"),
        (OPS[2], lambda a: {"group_size": 4}, "axis and group_size exclude each other"),
        (OPS[2], lambda a: {"axis": None, "group_size": 0}, "group_size must be positive"),
        (OPS[7], lambda a: {"grad_input": a["grad"]}, "grad overlaps grad_input"),
        (
            OPS[7],
            lambda a: (
                {"axis": None, "grad_zero_point": None, "grad_scale": a["grad_scale"][:1]}
                | {name: a[name][:, None] for name in ("scale", "zero_point")}
            ),
            "grad_scale must have an element for each pair",
        ),
        (OPS[9], lambda a: {"codec": 7}, "codec 7 is unknown"),
        (OPS[9], lambda a: {"codec": 6}, "scale and zero_point must come with the codec"),
        (OPS[9], lambda a: {"codec": 2}, "mask does not go with this codec"),
        (OPS[9], lambda a: {"codec": 3}, "found_scale does not go with this codec"),
        (OPS[9], lambda a: {"group_size": 0}, "group_size must be positive"),
        (OPS[9], lambda a: {"group_size": 4}, "mask needs groups that fill whole bytes"),
        (OPS[9], lambda a: {"group_size": 8}, "found_scale must have an element for each of"),
        (OPS[9], lambda a: {"quant_max": 256}, "quant_min and quant_max must hold 0"),
        (OPS[9], lambda a: {"scale_dtype": 3}, "scale_dtype 3 is unknown"),
        (OPS[9], lambda a: {"floor": -1.0}, "floor must lie between 0 and ceiling"),
        (OPS[9], lambda a: {"output": a["input"]}, "output overlaps input"),
        (OPS[9], lambda a: {"output": a["output"].mT.contiguous().mT}, "last dimension innermost"),
        (OPS[9], lambda a: {"range": a["input"].new_ones(3)}, r"range must have shape \[2\]"),
        (OPS[10], lambda a: {"range": a["input"].new_ones(2)}, "range does not go with"),
        (OPS[10], lambda a: {"scale": a["scale"].double()}, "scale may be float64 only"),
        (OPS[10], lambda a: {"grad_input": a["grad"]}, "grad_input overlaps grad"),
        (OPS[8], lambda a: {"rule": 5}, "rule 5 is unknown"),
        (OPS[8], lambda a: {"quant_max": 2**31}, "must fit in 32 bits"),
        (OPS[8], lambda a: {"max_val": a["min_val"]}, "min_val overlaps max_val"),
        (
            OPS[3],
            lambda a: {"grad_input": a["mask"].new_ones(97).float()[1:].view(6, 16)},
            "aligned",
        ),
    ],
)
def test_bad_combinations_are_refused(device, op, change, message):
    arguments = good_arguments(op, device)
    with pytest.raises(RuntimeError, match=message):
        getattr(NATIVE, op)(**arguments | change(arguments))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 7), (67, 24), (131, 1001), (9, 8200), (2, 400_009)], ids=str
)
def test_writes_stay_inside_the_buffers(device, dtype, op, shape):
    band, buffers = 64, []

    def between_bands(sizes, dtype, device):
        buffers.append(
            torch.full((torch.Size(sizes).numel() + 2 * band,), 77, dtype=dtype, device=device)
        )
        return buffers[-1][band:-band].view(sizes).fill_(1)

    assert not getattr(NATIVE, op)(**good_arguments(op, device, shape, dtype, between_bands))
    assert all((buffer[:band] == 77).all() and (buffer[-band:] == 77).all() for buffer in buffers)


def test_the_public_functions_run_the_native_ops_alone(device, dtype):
    x = torch.randn(4, 32, dtype=dtype, device=device, requires_grad=True)
    module = torch_ops.nn.LayerNorm(32, dtype=dtype, device=device)
    scale, zero_point = (
        torch.ones(4, device=device),
        torch.zeros(4, dtype=torch.int32, device=device),
    )
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        y = torch_ops.fake_quantize_per_tensor_affine(
            torch_ops.add_rms_norm(module(x), x.detach(), (32,))[0], 0.1, 0, -128, 127
        )
        y = torch_ops.fake_quantize_per_channel_affine(y, scale, zero_point, 0, -128, 127)
        torch.autograd.grad(y, [x, *module.parameters()], x.detach())
    names = {event.name for event in profiler.events()}
    assert {name for name in names if name.startswith("torch_ops::")} == {
        f"torch_ops::{op}" for op in OPS[:4]
    }
    harmless = ("empty", "detach", "promote_types")
    assert all(
        any(part in name for part in harmless) for name in names if name.startswith("aten::")
    )


@pytest.mark.cuda
@pytest.mark.parametrize("op", OPS[:2])
def test_a_workspace_that_is_too_small_is_reported_with_nothing_written(op):
    arguments = good_arguments(op, "cuda", (2, 400_009)) | {"workspace": None}
    needed = getattr(NATIVE, op)(**arguments)
    assert needed > 0
    assert all((value == 1).all() for value in arguments.values() if torch.is_tensor(value))
    assert getattr(NATIVE, op)(**arguments | {"workspace": torch.empty(needed, device="cuda")}) == 0
