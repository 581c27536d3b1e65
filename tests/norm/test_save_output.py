"""The backward pass that works from the output."""

import weakref

import pytest
import torch
from fusion_helpers import check_rows, noise
from helpers import LAYOUTS, with_grads
from torch.autograd import gradcheck, gradgradcheck

import torch_ops

OPS = pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
FUSED = {"norm": 1, "keep_columns": 1, "norm_backward_from_output": 1}


def operands(shape, dtype, device, dim=-1):
    """With the weights that the output cannot be divided by."""
    x, grad = noise(shape, dtype, device, 2, 0.5), noise(shape, dtype, device)
    weight, bias = (noise([shape[dim]], dtype, device, 0.2, mean).clamp(-1, 2) for mean in (1, 0))
    weight[[0, 3, -1]] = torch.tensor([0, -1e-7, 1e-3], dtype=dtype, device=device)
    bias[-1] = 2
    return x, weight, bias, grad


def check(op, *tensors, out_dtype=None, **keywords):
    """The manual allows two of the output's ulps, by the largest element of a gradient."""
    slack = 2 * torch.finfo(out_dtype or tensors[0].dtype).eps
    return check_rows(op, *tensors, slack=slack, save_output=True, out_dtype=out_dtype, **keywords)


@OPS
@pytest.mark.parametrize("shape", [(3, 8), (700, 128), (3, 99, 768), (40, 5000), (33, 77)], ids=str)
def test_gradients(device, dtype, op, shape):
    tensors = operands(shape, dtype, device)
    (output, *_), calls = check(op, *tensors)
    assert torch.equal(output, check_rows(op, *tensors)[0][0])
    is_direct = shape[-1] % 8 == 0 and dtype is not torch.float64
    assert calls == FUSED if device == "cpu" or is_direct else calls["keep_columns"] == 1


@OPS
@pytest.mark.parametrize(
    ("dtype", "of_parameters", "out_dtype"),
    [
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float32, torch.float32, torch.float16),
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, torch.float32),
    ],
)
@pytest.mark.parametrize("width", [264, 45])
def test_mixed_dtypes(device, op, width, dtype, of_parameters, out_dtype):
    x, weight, bias, grad = operands((130, width), of_parameters, device)
    _, calls = check(op, x.to(dtype), weight, bias, grad, out_dtype=out_dtype)
    assert calls == FUSED if width == 264 else calls["keep_columns"] == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [None, 1])
def test_layouts_offsets_and_missing_parameters(device, layout, dim):
    x, weight, bias, grad = operands((3, 16, 5, 16), torch.float32, device)
    x = x if "last dim" in layout else LAYOUTS[layout](x)
    for parameters in ((weight - 1, bias), (None, bias * 5), (weight - 1, None), (None, None)):
        check("layer_norm", x, *parameters, LAYOUTS[layout](grad), dim=dim, weight_offset=1.0)


@OPS
def test_the_input_is_freed(device, op):
    leaf, weight, _, grad = operands((64, 256), torch.float32, device)
    for save_output in (False, True, True):  # the eager layer serves the last at the latest
        x = leaf.requires_grad_() * 2
        storage = weakref.ref(x.untyped_storage())
        output = getattr(torch_ops, op)(x, 256, weight, save_output=save_output)
        del x
        assert (storage() is None) is save_output
        output.backward(grad)


def test_more_weights_near_zero_than_there_is_room_for(device, capfd):
    x, weight, bias, grad = operands((20, 256), torch.float32, device)
    weight[:15] = 0
    assert check("layer_norm", x, weight, bias, grad)[1] == FUSED
    weight[15] = 0
    if device == "cpu":
        assert check("layer_norm", x, weight * 0, bias, grad)[1]["norm_backward"] == 1
        return
    _, of_x = with_grads(
        lambda x: torch_ops.layer_norm(x, 256, weight, bias, save_output=True), [x], grad
    )
    assert of_x.isnan().all()
    assert (
        "17 of its weights are near zero, and save_output has room for 16" in capfd.readouterr().out
    )


@pytest.mark.cuda
def test_it_does_not_wait_for_the_gpu():
    *tensors, grad = operands((64, 256), torch.bfloat16, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = with_grads(
            lambda x, *rest: torch_ops.layer_norm(x, 256, *rest, save_output=True), tensors, grad
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


def test_parameters_that_broadcast_keep_the_input(device):
    x, weight, bias, grad = operands((3, 5, 16), torch.float32, device)
    parameters = (p.repeat(3, 1, 1) for p in (weight, bias))
    assert check("layer_norm", x, *parameters, grad)[1] == {"norm": 1, "norm_backward": 1}


@pytest.mark.parametrize("dim", [None, 0])
def test_gradcheck(device, dim):
    leaves = [t.requires_grad_() for t in operands((6, 6), torch.float64, device)[:3]]

    def norms(x, weight, bias):
        keywords = {"dim": dim, "save_output": True}
        return torch_ops.layer_norm(x, 6, weight, bias, **keywords), torch_ops.rms_norm(
            x, 6, weight, **keywords
        )

    assert gradcheck(norms, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(norms, leaves, check_fwd_over_rev=True)


def test_a_changed_output_and_a_bad_flag_are_refused():
    x = torch.randn(2, 8, requires_grad=True)
    output = torch_ops.layer_norm(x, 8, save_output=True).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    with pytest.raises(TypeError, match="save_output must be a bool"):
        torch_ops.rms_norm(x, 8, save_output="yes")
