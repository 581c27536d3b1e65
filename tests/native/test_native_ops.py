"""The native ops refuse arguments that do not go together, and write only their outputs."""

import math

import pytest
import torch
from op_arguments import NATIVE_OPS, laid_out, overload
from torch.profiler import profile

import torch_ops

E2M1 = {"exponent_bits": 2, "mantissa_bits": 1, "quant_min": -6, "quant_max": 6}
E2M1 |= {"scale_rule": 2, "scaling": 1}

BAD_COMBINATIONS = {
    "_norm_into": [
        (
            lambda a: {"output": torch._efficientzerotensor(6, 16, device=a["input"].device)},
            "output has no memory",
        ),
        (lambda a: {"dims": 3}, "has no 3 dims from dim -1"),
        (lambda a: {"dim": 2}, "has no 1 dims from dim 2"),
        (lambda a: {"summed": None}, "addend and summed must come together"),
        (lambda a: {"addend": a["addend"].double()}, "addend must have dtype"),
        (
            lambda a: {"addend": a["addend"].half(), "output": a["output"].bfloat16()},
            "output cannot be torch.bfloat16",
        ),
        (lambda a: {"centered": False}, r"moments must have shape \[1, 6\]"),
        (lambda a: {"output": a["output"].double()}, "output cannot be torch.float64"),
    ],
    "_norm_backward_into": [
        (lambda a: {"grad_addend": a["input"].clone()}, "grad_addend must be a 16-bit"),
        (
            lambda a: {"grad_output": a["input"].half(), "weight": a["weight"].bfloat16()},
            "weight must have",
        ),
    ],
    "_fake_quantize_into": [
        (lambda a: {"axis": 2}, "axis must lie in"),
        (lambda a: {"quant_min": 9}, "quant_min"),
        (lambda a: {"scale": None}, "scale must be positive"),
        (lambda a: {"output": a["output"].repeat(1, 2)[:, :16]}, "output must be dense"),
        (lambda a: {"rounding": 4}, "rounding 4 is unknown"),
        (lambda a: {"group_size": 4}, "axis and group_size exclude each other"),
        (lambda a: {"axis": None, "group_size": 0}, "group_size must be positive"),
    ],
    "_fake_quantize_grads_into": [
        (
            lambda a: (
                {"axis": None, "grad_zero_point": None, "grad_scale": a["grad_scale"][:1]}
                | {name: a[name][:, None] for name in ("scale", "zero_point")}
            ),
            "grad_scale must have an element for each pair",
        ),
    ],
    "_scheme_into": [
        (lambda a: {"scale_rule": 70}, "scale_rule 70 is unknown"),
        (lambda a: {"scaling": 3}, "scaling 3 is unknown"),
        (lambda a: {"scale_rule": 4}, "scale and zero_point must come with the scale_rule"),
        (lambda a: {"scale_rule": 3}, "no kernel is built for this scale_rule, scaling"),
        (lambda a: {"scale_rule": 3, "scaling": 1}, "mask does not go with this scheme"),
        (lambda a: E2M1, "found_scale does not go with this scheme"),
        (lambda a: E2M1 | {"scale_rule": 0}, "no kernel is built"),
        (lambda a: E2M1 | {"quant_min": 0}, "and its negative as quant_min"),
        (lambda a: E2M1 | {"mantissa_bits": 0}, "mantissa_bits must both be 0, or"),
        (lambda a: {"after_float8": True}, "after_float8 needs integers, and"),
        (lambda a: {"group_size": 0}, "group_size must be positive"),
        (lambda a: {"group_size": 4}, "mask needs groups that fill whole bytes"),
        (lambda a: {"group_size": 8}, "found_scale must have an element for each of"),
        (lambda a: {"quant_max": 256}, "quant_min and quant_max must hold 0"),
        (lambda a: {"scale_dtype": 3}, "scale_dtype 3 is unknown"),
        (lambda a: {"min_range": -1.0}, "min_range must be finite, and lie between 0 and max"),
        (lambda a: {"output": a["output"].mT.contiguous().mT}, "last dimension innermost"),
        (lambda a: {"range": a["input"].new_ones(3)}, r"range must have shape \[2\]"),
        (lambda a: {"min_scale": math.inf}, "min_scale must be finite"),
        (
            lambda a: {name: a[name][:, :0] for name in ("input", "output")} | {"mask": None},
            "input has rows without elements",
        ),
    ],
    "_scheme_into/amax": [
        (lambda a: {"range": a["input"].new_ones(2)}, "amax does not go with a range"),
        (lambda a: {"amax": a["input"].clone()}, "amax must have the leading sizes of input"),
        (lambda a: {"group_size": 8}, "amax does not go with a group_size"),
    ],
    "_scheme_into/search": [
        (lambda a: {"search": False}, "importance needs a scheme that searches"),
        (lambda a: {"importance": a["importance"][1:]}, "importance must have the leading sizes"),
        (lambda a: {"importance": a["importance"].double()}, "importance must"),
        (lambda a: {"scale_rule": 2, "scaling": 1}, "search needs a block format, or symmetric"),
    ],
    "_scheme_into/tiles": [
        (lambda a: {"tile_rows": 0}, "tile_rows must be positive"),
        (lambda a: {"group_size": None}, "needs a group_size"),
        (lambda a: {"scale_rule": 6, "scaling": 0}, "floats with a plain scale"),
    ],
    "_codes_into/amax": [
        (lambda a: {"amax": None}, "needs a range or an amax"),
        (lambda a: {"global_scale": None}, "global_scale must come with"),
        (lambda a: {"group_size": 1}, "codes of 4 bits need an even group_size"),
        (lambda a: {"exponent_bits": 3}, "must make codes of 4 or 8 bits"),
        (lambda a: {"max_range": 2.0}, "max_range does not go with this scheme"),
        (lambda a: {"scaling": 0}, "no kernel is built"),
    ],
    "_scheme_backward_into/amax": [
        (lambda a: {"scale_rule": 1, "scaling": 1}, "have no backward pass"),
    ],
    "_scheme_backward_into": [
        (lambda a: {"range": a["input"].new_ones(2)}, "range does not go with"),
        (lambda a: {"scale": a["scale"].double()}, "scale may be float64 only"),
    ],
    "_fake_quantize_into/numbers": [
        (lambda a: {"zero_point_number": math.nan}, "zero_point must be finite"),
    ],
    "_observe_into": [
        (lambda a: {"rule": 5}, "rule 5 is unknown"),
        (lambda a: {"quant_max": 2**31}, "must fit in 32 bits"),
    ],
    "_fake_quantize_backward_into": [
        (lambda a: {"grad_input": a["mask"].new_ones(97).float()[1:].view(6, 16)}, "aligned"),
    ],
}


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [(op, *entry) for op, entries in BAD_COMBINATIONS.items() for entry in entries],
)
def test_bad_combinations_are_refused(device, op, change, message):
    arguments = laid_out(op, device, torch.ones)
    with pytest.raises(RuntimeError, match=message):
        overload(op)(**arguments | change(arguments))


@pytest.mark.parametrize("op", NATIVE_OPS)
@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 7), (67, 24), (67, 64), (131, 1001), (9, 8200), (2, 400_009)], ids=str
)
def test_writes_stay_inside_the_buffers(device, dtype, op, shape):
    band, buffers = 64, []

    def between_bands(sizes, dtype, device):
        buffers.append(
            torch.full((torch.Size(sizes).numel() + 2 * band,), 77, dtype=dtype, device=device)
        )
        return buffers[-1][band:-band].view(sizes).fill_(1)

    arguments = laid_out(op, device, between_bands, shape, dtype)
    if ((outcome := overload(op)(**arguments)) or 0) > 0:
        workspace = between_bands((outcome,), arguments["workspace"].dtype, device)
        outcome = overload(op)(**arguments | {"workspace": workspace})
    is_direct = shape[1] % 8 == 0 and dtype is not torch.float64
    may_compose = device == "cuda" and not is_direct and ("gated" in op or "from_output" in op)
    if "norm_rope" in op:
        # The CPU fuses a row that has a pair and is not cut into parts. A GPU needs whole packs.
        is_fused = 1 < shape[1] < 10_000 if device == "cpu" else is_direct and shape[1] == 64
        may_compose = not is_fused
    assert not outcome or (may_compose and outcome == -1)
    assert all((buffer[:band] == 77).all() and (buffer[-band:] == 77).all() for buffer in buffers)


@pytest.mark.parametrize("name", ["grad_weight", "grad_bias"])
def test_a_parameter_gradient_may_start_anywhere(device, dtype, name):
    def noise(sizes, dtype, device):
        return torch.rand(sizes, device=device).to(dtype)

    op = "_norm_backward_into"
    arguments = laid_out(op, device, noise, (6, 65536), dtype)
    shifted = arguments[name].new_zeros(65537)[1:]
    assert not overload(op)(**arguments)
    assert not overload(op)(**arguments | {name: shifted})
    assert torch.equal(shifted, arguments[name])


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
        f"torch_ops::_{op}{part}_into"
        for op in ("norm", "fake_quantize")
        for part in ("", "_backward")
    }
    harmless = ("empty", "detach", "promote_types")
    assert all(
        any(part in name for part in harmless) for name in names if name.startswith("aten::")
    )


@pytest.mark.cuda
@pytest.mark.parametrize("op", ["_norm_into", "_norm_backward_into"])
def test_a_workspace_that_is_too_small_is_reported_with_nothing_written(op):
    arguments = laid_out(op, "cuda", torch.ones, (2, 400_009))
    sizes = [0]
    while needed := overload(op)(
        **arguments | {"workspace": torch.empty(sizes[-1], device="cuda")}
    ):
        assert all((value == 1).all() for value in arguments.values() if torch.is_tensor(value))
        assert needed > sizes[-1]
        sizes.append(needed)
    assert len(sizes) in (2, 3)  # for the all-reduce, and then for the streaming kernels
