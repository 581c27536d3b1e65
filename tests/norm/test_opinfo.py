"""Runs the norms on torch's own sample and error inputs. Torch has none for fake quantization."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import native_calls, with_grads

import torch_ops

OPS = {
    "nn.functional.layer_norm": "layer_norm",
    "native_layer_norm": "layer_norm",
    "nn.functional.rms_norm": "rms_norm",
}


@pytest.fixture(scope="module")
def databases():
    pytest.importorskip("expecttest")
    # These imports freeze the flags of torch.backends. The context unfreezes them when it ends.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    ops = {info.name: info for info in op_db if not info.variant_test_name}
    return ops, {info.module_cls: info for info in module_db}


def assert_near_float64(actual, expected, dtype):
    rounding = max(4 * torch.finfo(dtype).eps, 1e-4 if dtype is torch.float32 else 1e-12)
    for result, exact in zip(actual, expected, strict=True):
        assert result.dtype is dtype
        slack = rounding * max(exact.nan_to_num().abs().amax().item() if exact.numel() else 0, 1)
        torch.testing.assert_close(result.double(), exact, rtol=0, atol=slack, equal_nan=True)


@pytest.mark.parametrize("name", OPS)
def test_sample_inputs(databases, device, dtype, name):
    samples = list(databases[0][name].sample_inputs(device, dtype))
    assert len(samples) >= 5
    for sample in [*samples, *(sample.noncontiguous() for sample in samples)]:
        shape, *rest = sample.args
        parameters = [value for value in rest if not isinstance(value, float)]
        operands, grad = [sample.input, *parameters], torch.randn_like(sample.input)

        def step(library, operands, shape=shape, rest=rest, sample=sample, grad=grad):
            def call(x, *given):
                numbers = rest[len(given) :]
                return getattr(library, OPS[name])(x, shape, *given, *numbers, **sample.kwargs)

            return with_grads(call, operands, grad)

        wide = [t if t is None else t.cpu().double() for t in operands]
        expected = [t.to(device) for t in step(F, wide, grad=grad.cpu())]
        assert_near_float64(step(torch_ops, operands), expected, dtype)


def test_the_group_norms_sample_inputs(databases, device, dtype):
    samples = list(databases[0]["nn.functional.group_norm"].reference_inputs(device, dtype))
    assert len(samples) >= 20
    for sample in [*samples, *(sample.noncontiguous() for sample in samples)]:
        if 0 in sample.input.shape[1:]:  # Only older versions of torch accept such an input.
            continue
        named = {"weight": None, "bias": None} | sample.kwargs
        operands, grad = (
            [sample.input, named.pop("weight"), named.pop("bias")],
            torch.randn_like(sample.input),
        )

        def ours(x, *parameters, sample=sample, named=named):
            return torch_ops.group_norm(x, *sample.args, *parameters, **named)

        def stock(x, weight, bias, sample=sample, named=named):
            """Older torch cannot differentiate a bias without a weight, or an empty input."""
            output = (
                F.group_norm(x, *sample.args, **named).movedim(1, -1)
                if x.numel()
                else x.movedim(1, -1)
            )
            output = output if weight is None else output * weight
            return (output if bias is None else output + bias).movedim(-1, 1)

        wide = [t if t is None else t.cpu().double() for t in operands]
        expected = [t.to(device) for t in with_grads(stock, wide, grad.cpu())]
        assert_near_float64(with_grads(ours, operands, grad), expected, dtype)


def test_the_group_norms_error_inputs(databases, device):
    errors = list(databases[0]["nn.functional.group_norm"].error_inputs(device))
    assert len(errors) >= 2
    for error in errors:
        with pytest.raises(error.error_type, match=error.error_regex):
            torch_ops.group_norm(error.sample_input.input, *error.sample_input.args)


@pytest.mark.parametrize("name", ["native_layer_norm", "nn.functional.rms_norm"])
def test_error_inputs(databases, device, name):
    errors = list(databases[0][name].error_inputs(device))
    assert len(errors) >= 3
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            getattr(torch_ops, OPS[name])(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm, torch.nn.GroupNorm])
def test_module_inputs(databases, device, dtype, kind):
    info = databases[1][kind]
    inputs = info.module_inputs_func(info, device, dtype, requires_grad=False, training=True)
    assert len(inputs) >= 5
    for case in inputs:
        arguments, (x,) = case.constructor_input, case.forward_input.args
        stock, ours = (
            cls(*arguments.args, **arguments.kwargs).to(device, dtype)
            for cls in (kind, getattr(torch_ops.nn, kind.__name__))
        )
        grad = torch.randn_like(x)
        expected = with_grads(copy.deepcopy(stock).double(), [x.double()], grad)
        for module in (ours, torch_ops.accelerate(stock)):
            calls, actual = native_calls(lambda m=module, x=x, g=grad: with_grads(m, [x], g))
            assert calls["group_norm"] if kind is torch.nn.GroupNorm else calls["norm"] == 1
            assert_near_float64(actual, expected, dtype)
