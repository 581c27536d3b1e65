"""Tests the registered ops with opcheck and under torch.compile."""

import re

import pytest
import torch
from elementwise_helpers import LETTERS, tables
from functorch.compile import make_boxed_func
from helpers import LAYOUTS, with_grads
from norm_helpers import OPS as NORMS
from norm_helpers import Norm, norm_operands
from quant_helpers import quant_parameters
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.library import opcheck

import torch_ops
from torch_ops._ops.activation.functional import act_and_mul_halves
from torch_ops._ops.gated_add.functional import gated_add
from torch_ops._ops.norm.functional import norm as modulated_norm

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


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "row gaps"])
def test_opcheck_rope_and_the_gates(device, layout):
    x, other = (
        LAYOUTS[layout](torch.randn(3, 5, 16, device=device).bfloat16()).requires_grad_()
        for _ in range(2)
    )
    cos, sin = tables((5, 8), torch.float32, device)
    weight, gate = (torch.randn(n, device=device, requires_grad=True) for n in (16, (3, 1, 16)))
    assert_opcheck(OPS.rope.default, x, cos, sin, interleaved=True, out_dtype=torch.float32)
    assert_opcheck(OPS.rms_norm_rope.default, x, cos, sin, [16], weight)
    assert_opcheck(OPS.act_and_mul.default, x, other, activation="gelu")
    assert_opcheck(OPS.add_rms_norm.default, x, other, [16], weight, gate=gate)


@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("dim", [None, 1])
def test_each_norm_compiles_to_the_same_results_and_strides(device, op, dim):
    norm = Norm(op, (2, 8, 4, 16), torch.bfloat16, device, residual_dtype=torch.float32, dim=dim)
    norm.lay_out(lambda x: x.contiguous(memory_format=torch.channels_last))
    compiled = torch.compile(norm.__call__, backend="aot_eager", fullgraph=True, dynamic=True)
    actual, expected = with_grads(compiled, norm.operands, *norm.grads), norm.step()
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert torch.equal(actual[0], expected[0])


def compile_and_record(function, **options):
    """Returns the compiled function, and a list that collects the ops of its two graphs."""
    called = []

    def record(graph, inputs):
        called.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record)
    return torch.compile(function, backend=backend, fullgraph=True, **options), called


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("centered", [False, True], ids=["RMS", "layer"])
@pytest.mark.parametrize("terms", range(3), ids=["alone", "added", "gated"])
def test_a_modulated_norm_compiles_without_copies(device, terms, centered, dynamic):
    x, residual, grad = torch.randn(3, 2, 5, 64, device=device).bfloat16()
    modulation = torch.randn(2, 6, 64, device=device)

    def function(x, modulation, residual):
        shift, scale, gate, *_ = modulation.chunk(6, 1)
        gate = gate if terms == 2 else None
        return modulated_norm(x, residual, gate, scale, shift, 1e-6, 1.0, centered, None)[0]

    operands = [x.clone(), modulation, residual.clone() if terms else None]
    compiled, called = compile_and_record(function, dynamic=dynamic)
    torch.testing.assert_close(
        *(with_grads(f, operands, grad) for f in (compiled, function)), rtol=0, atol=0
    )
    assert sum(name.startswith("torch_ops.") for name in called) == 2
    assert not [name for name in called if re.search("clone|copy|expand", name)]


def test_inductor_on_rope_and_the_gates(device):
    cos, sin = tables((5, 1, 16), torch.float32, device)

    def function(x, weight, gate):
        q, k, v = x.unflatten(-1, (3, 2, 16)).unbind(2)
        q = torch_ops.rms_norm_rope(q, cos, sin, 16, weight)
        k = torch_ops.rope(k.transpose(1, 2), cos[:, 0], sin[:, 0], interleaved=True)
        hidden = torch_ops.act_and_mul(q, k.transpose(1, 2), activation="gelu_tanh")
        hidden, summed = torch_ops.add_layer_norm(hidden, v, 16, gate=gate)
        return act_and_mul_halves(gated_add(hidden, gate, summed), "silu", True)

    operands = [torch.randn(shape, device=device) for shape in ((3, 5, 96), (16,), (3, 1, 1, 16))]
    grad = torch.randn(3, 5, 2, 8, device=device)
    actual = with_grads(torch.compile(function, fullgraph=True), operands, grad)
    torch.testing.assert_close(actual, with_grads(function, operands, grad))


@pytest.mark.parametrize("name", ["LayerNorm", "LayerNorm2d", "RMSNorm"])
@pytest.mark.parametrize("layout", ["contiguous", "channels last", "transposed"])
@pytest.mark.parametrize("dtypes", ["ff", "bb", "bf"])
@pytest.mark.parametrize("autocasts", [False, True], ids=["plain", "autocast"])
def test_the_modules_give_the_compiler_torchs_op(device, name, layout, dtypes, autocasts):
    """The letters are the dtypes of the input and the parameters."""
    of_input, of_parameters = map(LETTERS.get, dtypes)
    module = getattr(torch_ops.nn, name)(8, device=device, dtype=of_parameters)
    layouts = LAYOUTS | {"channels last": lambda x: x.contiguous(memory_format=torch.channels_last)}
    x = layouts[layout](torch.randn(2, 8, 3, 8, device=device).to(of_input))
    compiled, called = compile_and_record(module)
    with torch.autocast(device, torch.bfloat16, enabled=autocasts):
        actual, expected = compiled(x), module(x)
    torch.testing.assert_close(actual, expected, check_stride=True)
    keeps_the_kernel = (name, layout) == ("LayerNorm2d", "transposed")
    assert any(op.startswith("torch_ops.") for op in called) == keeps_the_kernel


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
