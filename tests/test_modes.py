"""Modes that the kernels do not serve still give torch's results."""

import pytest
import torch
from helpers import with_grads
from norm_helpers import OPS, Norm
from quant_helpers import fake_quantize, quant_parameters
from torch.utils.checkpoint import checkpoint

import torch_ops


class Model(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.norm, self.library = library.nn.LayerNorm(8), library
        self.register_buffer("scale", torch.linspace(0.005, 0.02, 8))
        self.register_buffer("zero_point", torch.arange(8, dtype=torch.int32))

    def forward(self, x):
        x = fake_quantize(self.library, x, self.scale, self.zero_point, x.ndim - 1)
        return self.norm(fake_quantize(self.library, x, 0.01, 0, None))


@pytest.fixture
def models(device):
    return Model(torch_ops).to(device), Model(torch).to(device)


@pytest.fixture
def x(device):
    return torch.randn(3, 8, device=device)


def test_torch_func(models, x):
    ours, stock = models
    jacobian = torch.autograd.functional.jacobian(stock, x)
    torch.testing.assert_close(torch.func.vmap(ours)(x), stock(x))
    torch.testing.assert_close(torch.func.jacrev(ours)(x), jacobian)
    torch.testing.assert_close(torch.func.jacfwd(ours)(x), jacobian)


def test_batched_gradients(models, x):
    ours, stock = models
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(ours, x, vectorize=True), jacobian(stock, x))


def test_checkpointing(models, x):
    ours, stock = models
    actual = with_grads(lambda x: checkpoint(ours, x, use_reentrant=False), [x], x.cos())
    torch.testing.assert_close(actual, with_grads(stock, [x], x.cos()))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_stock_ops(models, x, strict):
    ours, stock = models
    program = torch.export.export(ours, (x,), strict=strict)
    assert all("torch_ops" not in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x * 2), stock(x * 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_trace_follows_a_new_input(models, x):
    ours, stock = models
    torch.testing.assert_close(torch.jit.trace(ours, x)(x * 2), stock(x * 2))


def test_meta_device():
    x = torch.empty(3, 8, device="meta", dtype=torch.bfloat16)
    for output in (
        torch_ops.nn.LayerNorm(8, device="meta")(x),
        fake_quantize(torch_ops, x, *quant_parameters(x, 0), 0),
    ):
        assert (output.is_meta, output.shape, output.dtype) == (True, x.shape, x.dtype)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(models, x, layout):
    ours, stock = models
    nested = torch.nested.nested_tensor([x, x[:2]], layout=layout)
    torch.testing.assert_close(ours.norm(nested).unbind(), stock.norm(nested).unbind())


class NormCall(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, *operands):
        given = iter(operands)
        return self.norm(*(None if t is None else next(given) for t in self.norm.operands))


MODES = {
    "export": lambda module, operands: torch.export.export(module, operands).module(),
    "trace": torch.jit.trace,
    "func": lambda module, _: lambda *operands: torch.func.vjp(module, *operands)[0],
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("keywords", [{}, {"dim": 1, "weight_offset": 1.0}], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_every_norm_in_modes_without_a_kernel(device, op, keywords, mode):
    norm = Norm(op, (2, 8, 3, 5), torch.bfloat16, device, residual_dtype=torch.float32, **keywords)
    operands = tuple(t for t in norm.operands if t is not None)
    converted = MODES[mode](NormCall(norm), tuple(t.cos() for t in operands))
    torch.testing.assert_close(converted(*operands), norm(*norm.operands), check_stride=True)
