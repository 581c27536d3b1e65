"""Tests the norms on strided tensors, and over dimensions other than the last."""

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, allocated_bytes
from norm_helpers import OPS, Norm

import torch_ops

FORMATS = {
    "nchw": lambda x: x.contiguous(),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "cropped": lambda x: F.pad(x, (8, 8, 1, 1), value=torch.nan)[..., 1:-1, 8:-8],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operand", ["input", "weight", "bias", "grad"])
def test_one_operand_of_two_normalized_dims(device, dtype, operand, layout):
    norm = Norm("layer_norm", (5, 7, 4, 16), dtype, device, 2).lay_out(LAYOUTS[layout], operand)
    assert norm.check()[0].stride() == norm(*norm.operands, library=F).stride()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operand", ["input", "grad"])
@pytest.mark.parametrize("shape", [(24, 40, 72), (7, 41, 333), (24, 4104), (3, 150_000)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_operand(device, dtype, shape, operand, layout):
    Norm("layer_norm", shape, dtype, device).lay_out(LAYOUTS[layout], operand).check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operand", ["input", "residual", "grad_summed"])
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_operand_of_a_fused_add(device, residual_dtype, operand, layout):
    norm = Norm(
        "add_layer_norm", (8, 24, 200), torch.bfloat16, device, residual_dtype=residual_dtype
    )
    norm.lay_out(LAYOUTS[layout], operand).check()


@pytest.mark.parametrize("op", OPS[:2])
def test_queries_of_a_fused_projection(device, dtype, op):
    norm = Norm(op, (67, 12, 64), dtype, device)
    norm.lay_out(lambda q: torch.stack([q * torch.nan, q, q * torch.nan], 1)[:, 1], "input").check()


def test_many_dimensions_that_do_not_merge(device):
    for dims in (1, 4):
        Norm("layer_norm", (3,) * 8, torch.float32, device, dims).lay_out(
            LAYOUTS["transposed"], "input"
        ).check()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "shape",
    [
        (3, 96, 8, 16),
        (5, 40, 14, 14),
        (3, 768, 7, 7),
        (2, 3, 32, 32),
        (2, 1024, 4, 6),
        (1, 9000, 2, 8),
        (4, 64, 1, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "add_layer_norm"])
def test_channels_keep_their_format(device, dtype, op, shape, format):
    norm = Norm(op, shape, dtype, device, dim=1).lay_out(FORMATS[format])
    expected = torch.empty_like(norm.input).stride()
    assert all(result.stride() == expected for result in norm.check()[: 2 * len(norm.grads)])


@pytest.mark.parametrize("grad_format", ["nchw", "channels last"])
@pytest.mark.parametrize("format", ["nchw", "channels last"])
@pytest.mark.parametrize(
    ("dtype", "parameter_dtype", "out_dtype"),
    [
        (torch.bfloat16, torch.float32, None),
        (torch.float16, None, torch.float32),
        (torch.float32, None, torch.bfloat16),
    ],
    ids=str,
)
def test_channels_with_mixed_formats_and_dtypes(
    device, dtype, parameter_dtype, out_dtype, format, grad_format
):
    norm = Norm(
        "layer_norm",
        (37, 72, 12, 20),
        dtype,
        device,
        dim=1,
        parameter_dtype=parameter_dtype,
        out_dtype=out_dtype,
        weight_offset=1.0,
    )
    norm.lay_out(FORMATS[format], "input").lay_out(FORMATS[grad_format], "grad").check()


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("dim", [0, 1, -3])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "first dim innermost"])
def test_dim_is_torchs_norm_of_the_moved_dimensions(device, layout, dim, dims):
    norm = Norm("layer_norm", (8, 5, 16, 3), torch.float32, device, dims, dim=dim).lay_out(
        LAYOUTS[layout]
    )
    axes, last = [dim % 4 + i for i in range(dims)], list(range(-dims, 0))
    moved = F.layer_norm(
        norm.input.movedim(axes, last), norm.normalized_shape, norm.weight, norm.bias
    )
    output = norm.check()[0]
    torch.testing.assert_close(output, moved.movedim(last, axes))
    assert output.stride() == norm.input.stride()


@pytest.mark.parametrize(
    "layout", [*LAYOUTS.values(), FORMATS["channels last"]], ids=[*LAYOUTS, "channels last"]
)
def test_rms_norm_has_torchs_strides(device, layout):
    norm = Norm("rms_norm", (2, 3, 4, 8), torch.float32, device).lay_out(layout)
    assert norm.check()[0].stride() == norm(*norm.operands, library=F).stride()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("op", "dim"), [("layer_norm", None), ("add_rms_norm", None), ("layer_norm", 1)]
)
def test_no_operand_is_copied(device, op, dim, layout):
    # On a GPU the tensors must be large enough to dwarf the workspace, whose size is bounded.
    rows = 1024 if device == "cuda" else 8
    norm = Norm(op, (rows, 128, 256), torch.float32, device, dim=dim).lay_out(LAYOUTS[layout])
    allocated, results = allocated_bytes(norm.step, device)
    one_tensor, needed = results[0].nbytes, len(norm.grads) + 1
    assert needed * one_tensor <= allocated < (needed + 0.25) * one_tensor


def test_a_view_works_after_a_transposed_input(device):
    x = torch.randn(16, 8, device=device).t()
    assert torch_ops.layer_norm(x, (16,)).view(-1).shape == (128,)


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(
    "shape",
    [(3, 768, 7, 7), (300, 176, 7, 7), (2, 384, 14, 14), (1, 1000, 3, 3), (5, 40, 15, 17)],
    ids=str,
)
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        (torch.bfloat16, None),
        (torch.float32, None),
        (torch.float16, torch.float32),
        (torch.float32, torch.bfloat16),
    ],
)
def test_the_channels_of_small_images(device, op, shape, dtype, out_dtype):
    Norm(op, shape, dtype, device, dim=1, out_dtype=out_dtype).check()
