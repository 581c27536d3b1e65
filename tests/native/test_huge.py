"""Tensors of more than 2^32 elements, through every family of CUDA kernels."""

import math

import pytest
import torch
from helpers import with_grads
from kernel_steps import kernels_launched

import torch_ops
from torch_ops import gated_rms_norm, layer_norm, schemes
from torch_ops._ops.gated_add.functional import gated_add

pytestmark = pytest.mark.cuda

COUNT = 2**32 + 2**22
CHUNKS = 8


def dense(width):
    return lambda flat: flat[: COUNT // width * width].view(-1, width)


def images(flat):
    return flat[:COUNT].view(-1, 512, 1024)


def transposed(flat):
    return images(flat).mT


def norm(x, _):
    return layer_norm(x, x.shape[-1])


def quantize(shape_of_scales, learns=False):
    def function(x, part):
        shape = shape_of_scales(x)
        rows = torch.arange(part.start, part.start + shape[0], device="cuda") * (shape[0] > 1)
        others = torch.arange(torch.Size(shape[1:]).numel(), device="cuda")
        scale = (0.1 + 0.01 * ((rows[:, None] + others) % 13)).view(shape)
        return torch_ops.fake_quantize(x, scale.requires_grad_(learns), 0, -8, 7)

    return function


def per_row(x):
    return x.shape[0], 1


def per_column(x):
    return 1, x.shape[1]


def dynamic(scheme, amax=None):
    def function(x, _):
        given = amax and torch.tensor(amax, device=x.device)
        return torch_ops.dynamic_fake_quantize(x, scheme, amax=given)

    return function


def shaped(*sizes):
    return lambda flat: dense(math.prod(sizes))(flat).view(-1, *sizes)


def channels_last(flat):
    return shaped(32, 32, 64)(flat).permute(0, 3, 1, 2)


def saving_output(x, _):
    weight = torch.ones(x.shape[-1], dtype=x.dtype, device=x.device)
    weight[::1000] = 0  # columns that are kept apart
    return layer_norm(x, weight.shape, weight, save_output=True)


def rotated(function, *arguments):
    def rotate(x, _):
        angles = torch.arange(x.shape[-1], dtype=x.dtype, device=x.device)
        return function(x, angles.cos(), angles.sin(), *arguments)

    return rotate


def gate_of(x):
    return torch.linspace(-1, 1, x.shape[-1], dtype=x.dtype, device=x.device)


def group_norm(x, _):
    return torch_ops.group_norm(x, 8, activation="silu")


# Each entry has a function that takes some rows and their place in the tensor, the views of its
# input and of its incoming gradient, and the kernels that it must launch.
FAMILIES = [
    (norm, dense(4096), None, ["DirectRow", "DirectPipeline"]),
    (norm, dense(4097), None, ["PeeledRow", "DirectPipeline"]),
    (norm, dense(17), None, ["StagedRow", "StagedPipeline"]),
    (norm, transposed, None, ["norm_forward_crosswise", "norm_backward_crosswise"]),
    (norm, dense(1 << 20), None, ["SpreadForward", "SpreadBackward"]),
    (norm, dense(1_000_001), None, ["norm_apply_moments", "norm_apply_gradient"]),
    (quantize(per_row), dense(4096), None, ["forward_packs", "fake_quantize_backward<"]),
    (quantize(per_row), dense(4097), None, ["forward_runs"]),
    (quantize(per_column), dense(4096), None, ["forward_repeats"]),
    (
        quantize(lambda x: (1, 1, 1)),
        transposed,
        lambda flat: flat[:COUNT].view(-1, 1024, 512),
        ["fake_quantize_backward_crosswise"],
    ),
    (quantize(per_row, learns=True), dense(4097), None, ["GradientSums"]),
    (quantize(per_column, learns=True), dense(4096), None, ["GradientSums"]),
    (dynamic(schemes.AsymmetricInt()), dense(4096), None, ["quantize_resident"]),
    (dynamic(schemes.MinMaxInt(group_size=None)), dense(4097), None, ["quantize_resident"]),
    (dynamic(schemes.SymmetricInt()), transposed, None, ["quantize_streaming"]),
    (dynamic(schemes.NVFP4(), amax=6.0), dense(4096), None, ["quantize_resident"]),
    (dynamic(schemes.Q4_0()), dense(4096), None, ["quantize_resident"]),
    (dynamic(schemes.MX()), transposed, None, ["quantize_crosswise"]),
    (dynamic(schemes.Float8(block=(128, 128))), images, None, ["quantize_tiles"]),
    (rotated(torch_ops.rope), dense(128), None, ["rope_"]),
    (
        rotated(torch_ops.rms_norm_rope, 128),
        dense(128),
        None,
        ["norm_forward_rotated", "FromRotated"],
    ),
    # One gradient at a time, which saves the memory of two more such tensors.
    (lambda x, _: gated_rms_norm(x, x.detach(), 4096), dense(4096), None, ["GateBackward"]),
    (lambda x, _: gated_rms_norm(x.detach(), x, 4096), dense(4096), None, ["GateBackward"]),
    (lambda x, _: torch_ops.act_and_mul(x, x.detach()), dense(4096), None, ["act_and_mul_"]),
    (lambda x, _: gated_add(x, gate_of(x), x.detach()), dense(4096), None, ["gated_add_"]),
    (lambda x, _: layer_norm(x, 1024, x[:, :1].detach()), images, None, ["DirectPipeline"]),
    (saving_output, dense(4096), None, ["norm_keep_columns", "FromOutput"]),
    (
        lambda x, _: layer_norm(x, 768, dim=1),
        shaped(768, 7, 7),
        None,
        ["norm_forward_images", "norm_backward_images"],
    ),
    (group_norm, shaped(64, 32, 32), None, ["forward_resident", "backward_resident"]),
]


def check_in_chunks(function, x, grad, kernels, same=torch.equal):
    whole = []

    def run():
        whole[:] = with_grads(lambda x: function(x, slice(0, len(x))), [x], grad)

    launched = " ".join(kernels_launched(run, warm_up=False))
    assert x.numel() > 2**32 and all(name in launched for name in kernels), launched
    # Rows of an odd width repeat their alignment, and so their order of additions, every 8 rows.
    rows = -(-len(x) // (8 * CHUNKS)) * 8
    for start in range(0, len(x), rows):
        part = slice(start, start + rows)
        pieces = with_grads(lambda x, part=part: function(x, part), [x[part]], grad[part])
        assert all(same(a[part], b) for a, b in zip(whole, pieces, strict=True)), kernels


def within_a_rounding(a, b):
    """The streaming group norm cuts a channel into parts by the size of the batch."""
    return torch.allclose(a, b, rtol=2**-10, atol=1e-5)


def check_codes(x, scheme):
    """A byte holds two 4-bit codes, so only those of 8 bits pass 2^32 bytes."""
    whole = torch_ops.quantize(x, scheme)
    for part in (slice(0, 8), slice(-8, None)):
        piece = torch_ops.quantize(x[part], scheme)
        for a, b in ((whole.codes, piece.codes), (whole.scales, piece.scales)):
            assert torch.equal(a[part].view(torch.uint8), b.view(torch.uint8)), scheme


def check_sums_over_rows(x, grad):
    bias = torch.zeros(x.shape[-1], device="cuda", requires_grad=True)
    layer_norm(x, bias.shape, None, bias).backward(grad)
    expected = sum(part.sum(0, dtype=torch.float64) for part in grad.chunk(8 * CHUNKS))
    torch.testing.assert_close(bias.grad.double(), expected, rtol=0, atol=0.05)


def check_as_one_row(x):
    """The tensor's far end stands out, which exposes a sum or a search that stops short."""
    x[-(2**20) :] += 50
    x[-1] = 77
    parts = x.chunk(8 * CHUNKS)
    mean = sum(part.sum(dtype=torch.float64) for part in parts) / len(x)
    variance = sum((part.double() - mean).square().sum() for part in parts) / len(x)
    ends = torch.cat([x[:999], x[-999:]])

    def ends_of(result):
        return torch.cat([result[:999], result[-999:]])

    expected = (ends.double() - mean) * (variance + 1e-5).rsqrt()
    torch.testing.assert_close(ends_of(layer_norm(x, x.shape)), expected.half())
    for scheme in (schemes.Float8(), schemes.Float8(per_tensor=True)):
        quantized = ends_of(torch_ops.dynamic_fake_quantize(x, scheme))
        assert torch.equal(quantized, torch_ops.dynamic_fake_quantize(ends, scheme))
    observing = torch_ops.nn.FakeQuantize().cuda()
    observing(x)
    assert observing.activation_post_process.max_val == 77


def test_more_than_2_to_the_32_elements():
    """This is a single test, so that parallel workers never hold several such tensors at once."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 50e9:
        pytest.skip("needs 50 GB of free GPU memory")
    x, grad = (torch.randn(COUNT, dtype=torch.float16, device="cuda") for _ in range(2))
    for function, view, grad_view, kernels in FAMILIES:
        check_in_chunks(function, view(x), (grad_view or view)(grad), kernels)
        torch.cuda.empty_cache()
    kernels = ["measure_backward", "apply_backward"]
    check_in_chunks(group_norm, channels_last(x), channels_last(grad), kernels, within_a_rounding)
    for scheme in (schemes.MX(), schemes.MX("e4m3"), schemes.Float8(block=(128, 128))):
        check_codes(images(x), scheme)
    for width in (4096, 4097, 1 << 20):
        check_sums_over_rows(dense(width)(x), dense(width)(grad))
    check_as_one_row(x)
    del x, grad
    torch.cuda.empty_cache()
