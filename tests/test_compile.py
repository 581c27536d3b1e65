"""The registered ops, under opcheck and torch.compile."""

import pytest
import torch
from helpers import LAYOUTS, norm_operands, quant_parameters, with_grads
from torch._dynamo.testing import CompileCounterWithBackend
from torch.library import opcheck

import torch_ops

OPS = torch.ops.torch_ops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_opcheck(op, *args, **kwargs):
    assert set(opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "row gaps"])
def test_opcheck_layer_norm(device, layout):
    x, weight, bias = norm_operands((3, 5, 16), 1, torch.bfloat16, device, torch.float32)
    x, grad = LAYOUTS[layout](x), torch.randn_like(x)
    moments = OPS._layer_norm(x, 1, weight, bias, 1e-5, x.dtype)[1]
    for wanted in ([True, True, True], [False, False, True]):
        assert_opcheck(
            OPS._layer_norm_backward.default, grad, x, 1, weight, bias, moments, 1e-5, wanted
        )
    x, weight, bias = (t.requires_grad_() for t in (x, weight, bias))
    assert_opcheck(OPS._layer_norm.default, x, 1, weight, bias, 1e-5, torch.float32)
    assert_opcheck(OPS.layer_norm.default, x, [16], weight, bias)
    assert_opcheck(OPS.layer_norm.default, x, [5, 16], out_dtype=torch.float32)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "row gaps"])
def test_opcheck_fake_quantize(device, layout):
    x = LAYOUTS[layout](torch.randn(3, 5, 16, device=device)).requires_grad_()
    scale, zero_point = quant_parameters(x, 1)
    per_tensor = OPS.fake_quantize_per_tensor_affine
    assert_opcheck(per_tensor.default, x, 0.01, 1, -128, 127)
    assert_opcheck(per_tensor.tensor_qparams, x, scale[:1], zero_point[:1], -128, 127)
    assert_opcheck(OPS.fake_quantize_per_channel_affine.default, x, scale, zero_point, 1, -128, 127)
    arguments = (x, [1, 3, 15], scale, zero_point, 0.0, 0.0, 1, -128, 127)
    assert_opcheck(OPS._fake_quantize.default, *arguments)
    assert_opcheck(
        OPS._fake_quantize_backward.default, x, OPS._fake_quantize(*arguments)[1], [1, 3, 15]
    )


def every_op(x, weight, bias, scale, zero_point):
    x = torch_ops.fake_quantize_per_channel_affine(x, scale, zero_point, -1, -128, 127)
    x = torch_ops.fake_quantize_per_tensor_affine(x, 0.01, 2, -128, 127)
    return torch_ops.layer_norm(x, weight.shape, weight, bias)


def assert_same_as_eager(compiled, x):
    _, weight, bias = norm_operands(x.shape, 1, x.dtype, x.device)
    parameters, grad = quant_parameters(x, -1), torch.randn_like(x)
    actual, expected = (
        with_grads(lambda *operands, f=f: f(*operands, *parameters), (x, weight, bias), grad)
        for f in (compiled, every_op)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert actual[0].stride() == expected[0].stride()


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_inductor_sees_our_ops_in_one_graph(device, layout):
    backend = CompileCounterWithBackend("inductor")
    x = LAYOUTS[layout](torch.randn(6, 9, 32, device=device))
    assert_same_as_eager(torch.compile(every_op, backend=backend, fullgraph=True), x)
    (graph,) = backend.graphs
    assert graph.code.count("torch.ops.torch_ops._") == 3


def test_dynamic_shapes_compile_once(device):
    compiled = torch.compile(every_op, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_as_eager(compiled, torch.randn(5, 32, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (7, 2000):
            assert_same_as_eager(compiled, torch.randn(batch, 32, device=device))


def test_changing_numbers(device):
    def function(x, scale, zero_point, eps):
        x = torch_ops.fake_quantize_per_tensor_affine(x, scale, zero_point, -128, 127)
        return torch_ops.layer_norm(x, (8,), eps=eps)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    x = torch.randn(3, 8, device=device)
    for numbers in [(0.1, 0, 1e-5), (0.02, 3, 0.1), (0.005, 100, 0.5)]:
        assert torch.equal(compiled(x, *numbers), function(x, *numbers))


def test_module_under_autocast(device):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch_ops.nn.LayerNorm(16, bias=False)).to(
        device
    )
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    x = torch.randn(4, 16, device=device)
    results = []
    for module in (compiled, model):
        with torch.autocast(device, torch.bfloat16):
            output = module(x)
        results.append([output, *torch.autograd.grad(output.sin().sum(), list(model.parameters()))])
    torch.testing.assert_close(*results)
