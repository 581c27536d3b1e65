"""Tests the registered ops with opcheck and under torch.compile."""

import pytest
import torch
from helpers import LAYOUTS, with_grads
from norm_helpers import OPS as NORMS
from norm_helpers import Norm, norm_operands
from quant_helpers import quant_parameters
from torch._dynamo.testing import CompileCounterWithBackend
from torch.library import opcheck

import torch_ops

pytestmark = pytest.mark.usefixtures("fresh_compiler")

OPS = torch.ops.torch_ops


def assert_opcheck(op, *args, **kwargs):
    assert set(opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "row gaps"])
@pytest.mark.parametrize("dim", [None, 1])
def test_opcheck_the_private_norm_ops(device, layout, dim):
    norm = Norm(
        "add_layer_norm", (3, 5, 16), torch.bfloat16, device, residual_dtype=torch.float32, dim=dim
    )
    x, residual, weight, bias = norm.lay_out(LAYOUTS[layout]).operands
    _, summed, moments = OPS._norm(x, residual, weight, bias, x.dtype, *norm.options)
    for wanted in ([True, True, True], [False, False, True]):
        tensors = (*norm.grads, summed, weight, bias, moments)
        assert_opcheck(OPS._norm_backward.default, *tensors, x.dtype, wanted, *norm.options)
    x, residual, weight, bias = (t.requires_grad_() for t in norm.operands)
    for term in (residual, None):
        assert_opcheck(OPS._norm.default, x, term, weight, bias, torch.float32, *norm.options)


def test_opcheck_the_public_norm_ops(device):
    operands = norm_operands((3, 5, 16), 1, torch.bfloat16, device, torch.float32)
    x, weight, bias = (t.requires_grad_() for t in operands)
    assert_opcheck(OPS.layer_norm.default, x, [16], weight, bias)
    assert_opcheck(OPS.layer_norm.default, x, [5, 16], out_dtype=torch.float32)
    assert_opcheck(OPS.rms_norm.default, x, [5], dim=1)
    assert_opcheck(OPS.add_layer_norm.default, x, x.detach().float(), [16], weight, bias)
    assert_opcheck(OPS.add_rms_norm.default, x, x.detach().cos(), [16], weight, weight_offset=1.0)


@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("dim", [None, 1])
def test_each_norm_compiles_to_the_same_results_and_strides(device, op, dim):
    norm = Norm(op, (2, 8, 4, 16), torch.bfloat16, device, residual_dtype=torch.float32, dim=dim)
    norm.lay_out(lambda x: x.contiguous(memory_format=torch.channels_last))
    compiled = torch.compile(norm.__call__, backend="aot_eager", fullgraph=True, dynamic=True)
    actual, expected = with_grads(compiled, norm.operands, *norm.grads), norm.step()
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert torch.equal(actual[0], expected[0])


def test_inductor_on_a_convnext_block_with_a_fused_add(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = torch.nn.Conv2d(8, 8, 3, padding=1, groups=8)
            self.inner, self.outer = torch_ops.nn.LayerNorm(8), torch_ops.nn.LayerNorm2d(8)

        def forward(self, x):
            y = self.inner(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            y, summed = torch_ops.add_rms_norm(y, x, (8,), dim=1)
            return self.outer(y) * summed

    block, x = Block().to(device), torch.randn(2, 8, 6, 4, device=device)
    backend = CompileCounterWithBackend("inductor")
    with torch.backends.cudnn.flags(allow_tf32=False):
        actual = with_grads(torch.compile(block, backend=backend, fullgraph=True), [x], x.cos())
        torch.testing.assert_close(actual, with_grads(block, [x], x.cos()), rtol=1e-4, atol=1e-4)
    assert backend.frame_count == 1


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "row gaps"])
def test_opcheck_fake_quantize(device, layout):
    x = LAYOUTS[layout](torch.randn(3, 5, 16, device=device)).requires_grad_()
    scale, zero_point = quant_parameters(x, 1)
    per_tensor = OPS.fake_quantize_per_tensor_affine
    assert_opcheck(per_tensor.default, x, 0.01, 1, -128, 127)
    assert_opcheck(per_tensor.tensor_qparams, x, scale[:1], zero_point[:1], -128, 127)
    assert_opcheck(OPS.fake_quantize_per_channel_affine.default, x, scale, zero_point, 1, -128, 127)
    arguments = (x, [1, 3, 15], scale, zero_point, 0.0, 0.0, 1, -128, 127, None, 0, None)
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
