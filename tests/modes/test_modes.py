"""Runs every op in each of torch's eager modes, and compares with torch's op or the reference."""

import shutil

import pytest
import subjects
import torch
from helpers import native_calls
from subjects import SHAPE, assert_close, step
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_ops
from torch_ops._core import devices, eager, eager_build


@pytest.fixture(params=subjects.SUBJECTS)
def name(request):
    return request.param


@pytest.fixture
def pair(name, device):
    return subjects.build(name, device)


@pytest.fixture
def x(device):
    return torch.randn(SHAPE, device=device)


def assert_same_on_kernels(run, pair):
    (calls, actual), expected = native_calls(lambda: run(pair[0])), run(pair[1])
    assert calls
    assert_close(actual, expected)


def loss_of(module):
    return lambda x: module(x).sin().sum()


def test_eager(pair, x):
    assert_same_on_kernels(lambda module: step(module, x, module.parameters()), pair)


def test_autocast(pair, x, device, name):
    def run(module):
        with torch.autocast(device, torch.bfloat16):
            return module(x.bfloat16()), step(module, x, module.parameters())

    (calls, (narrow, wide)), (stock_narrow, stock_wide) = (
        native_calls(lambda: run(pair[0])),
        run(pair[1]),
    )
    assert calls
    assert_close(wide, stock_wide)
    is_quantizer = name not in subjects.NORMS | subjects.ELEMENTWISE
    torch.testing.assert_close(narrow, stock_narrow, rtol=0.02, atol=0 if is_quantizer else 0.02)


def test_inference_mode(pair, x):
    assert_same_on_kernels(torch.inference_mode()(lambda module: module(x.clone())), pair)
    assert_same_on_kernels(lambda module: step(module, x, module.parameters()), pair)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(pair, x, reentrant):
    def run(module):
        leaf = x.clone().requires_grad_()
        checkpoint(module, leaf, use_reentrant=reentrant).backward(x.cos())
        return [leaf.grad, *(parameter.grad for parameter in module.parameters())]

    assert_same_on_kernels(run, pair)


def test_deterministic_mode(pair, x):
    """Deterministic mode fills new tensors with NaN, which exposes any element left unwritten."""
    ours, stock = pair
    expected = step(stock, x, stock.parameters())
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (step(ours, x, ours.parameters()) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, expected)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def test_a_dispatch_mode(pair, x):
    with Passing():
        assert_same_on_kernels(lambda module: step(module, x, module.parameters()), pair)


def test_double_backward(pair, x):
    def run(module):
        leaves = [x.clone().requires_grad_(), *module.parameters()]
        (grad,) = torch.autograd.grad(loss_of(module)(leaves[0]), leaves[0], create_graph=True)
        return torch.autograd.grad(grad.square().mean(), leaves)

    assert_same_on_kernels(run, pair)


def test_batched_gradients(pair, x):
    def run(module):
        leaf = x.clone().requires_grad_()
        grads = torch.stack([x, x.cos()])
        return torch.autograd.grad(module(leaf), leaf, grads, is_grads_batched=True)

    assert_same_on_kernels(run, pair)


def test_grad_and_vmap(pair, x):
    ours, stock = pair
    assert_close(func.grad(loss_of(ours))(x), torch.autograd.functional.vjp(loss_of(stock), x)[1])
    assert_close(func.vmap(ours)(torch.stack([x, 2 * x])), torch.stack([stock(x), stock(2 * x)]))


def test_per_sample_gradients(pair, x):
    ours, stock = pair

    def loss(parameters, sample):
        return func.functional_call(ours, parameters, (sample[None],)).sin().sum()

    gradients = func.vmap(func.grad(loss, (0, 1)), (None, 0))(dict(ours.named_parameters()), x)
    for index, sample in enumerate(x):
        leaves = [*stock.parameters(), sample.clone().requires_grad_()]
        expected = torch.autograd.grad(loss_of(stock)(leaves[-1][None]), leaves)
        assert_close([t[index] for t in (*gradients[0].values(), gradients[1])], list(expected))


def test_jvp_and_forward_ad(pair, x):
    ours, stock = pair
    expected = torch.autograd.functional.jvp(stock, x, x.cos())
    assert_close(func.jvp(ours, (x,), (x.cos(),)), expected)
    with forward_ad.dual_level():
        assert_close(
            tuple(forward_ad.unpack_dual(ours(forward_ad.make_dual(x, x.cos())))), expected
        )


def test_hessian(pair, x):
    ours, stock = pair
    small = x[:1, :, :1]
    expected = torch.autograd.functional.hessian(loss_of(stock), small)
    assert_close(func.hessian(loss_of(ours))(small), expected)


def test_a_device_without_kernels(name):
    ours, x = subjects.build(name, "meta")[0], torch.empty(SHAPE, device="meta")
    output, grad, *_ = step(ours, x, ours.parameters())
    assert [(t.is_meta, t.shape) for t in (output, grad)] == [(True, SHAPE)] * 2


def test_the_path_of_other_devices_gives_the_same_values(pair, x, monkeypatch, without_layer):
    routing = torch_ops._core.routing
    monkeypatch.setattr(routing, "count_dispatch_modes", lambda: 1)
    monkeypatch.setattr(routing, "route", lambda *_: routing.Route.REFERENCE)
    ours, stock = pair
    calls, actual = native_calls(lambda: step(ours, x, ours.parameters()))
    assert not calls
    assert_close(actual, step(stock, x, stock.parameters()))


@pytest.fixture
def rocm(monkeypatch, tmp_path):
    if eager.layer is not eager.ABSENT:  # the layer caches facts about GPUs, so load a new copy
        library = shutil.copy(eager.layer.__file__, tmp_path)
        monkeypatch.setattr(eager_build, "ensure_built", lambda _: library)
        monkeypatch.setattr(eager, "layer", eager.import_layer())
    if torch.cuda.is_available():
        torch.cuda.init()  # after the patch below, this would look for AMD's libraries
    monkeypatch.setattr(torch.version, "hip", "7.0")
    devices.gpu_has_kernels.cache_clear()
    yield
    devices.gpu_has_kernels.cache_clear()


def test_a_rocm_device_has_no_kernels(rocm):
    assert not devices.has_kernels(torch.device("cuda", 0))
    assert devices.has_kernels(torch.device("cpu"))


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:torch_ops")
def test_a_rocm_device_gets_the_primitives(rocm, name):
    (ours, stock), x = subjects.build(name, "cuda"), torch.randn(SHAPE, device="cuda")
    calls, actual = native_calls(lambda: step(ours, x, ours.parameters()))
    assert not calls
    assert_close(actual, step(stock, x, stock.parameters()))


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass(pair, x):
    output = pair[0](x.as_subclass(Tagged))
    assert type(output) is Tagged
    assert_close(output.as_subclass(torch.Tensor), pair[1](x))


# These subjects cannot take a nested tensor. They share a scale between its components, or they use
# the argument `dim` or `amax`.
NOT_NESTED = ("float8_per_tensor", "nvfp4", "nvfp4_amax", "mx", "q4_0")
NESTED = [
    *("layer_norm", "accelerated LayerNorm", *subjects.STATIC_QUANTIZERS),
    *(name for name in subjects.DYNAMIC_QUANTIZERS if name not in NOT_NESTED),
]
JAGGED_ONLY = [
    "nvfp4",
    "rms_norm",
    "add_layer_norm",
    "add_rms_norm",
    "act_and_mul",
    "accelerated Llama",
    "float8_per_tensor",
]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("subject", "layout"),
    [(name, torch.strided) for name in NESTED]
    + [(name, torch.jagged) for name in NESTED + JAGGED_ONLY],
    ids=str,
)
def test_nested_tensors(device, x, subject, layout):
    ours, stock = subjects.build(subject, device)

    def nested(x):
        components = ours(torch.nested.as_nested_tensor([x[0, :4], x[0, 4:]], layout=layout))
        return torch.cat(components.unbind())[None]

    assert_close(step(nested, x[:1], ours.parameters()), step(stock, x[:1], stock.parameters()))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, vector: torch_ops.rope(x, vector[:8], vector[8:]),
        lambda x, vector: torch_ops.rms_norm_rope(x, vector, vector.cos(), 16, vector),
        lambda x, vector: torch_ops.add_rms_norm(x, x.cos(), 16, gate=vector)[0],
    ],
    ids=["rope", "rms_norm_rope", "gate"],
)
def test_rope_and_a_gate_on_a_jagged_tensor(x, function):
    vector = torch.randn(16, device=x.device)
    jagged = torch.nested.as_nested_tensor([x[0, :4], x[0, 4:]], layout=torch.jagged)
    assert_close(function(jagged, vector).values(), function(x[0], vector))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_scales_cannot_span_the_components_of_a_nested_tensor():
    nested = torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)])
    with pytest.raises(RuntimeError, match="must not vary along a nested input's first two"):
        torch_ops.fake_quantize(nested, torch.ones(2, 1), 0, -8, 7)
    with pytest.raises(RuntimeError, match="whole tensor needs a nested input to be jagged"):
        torch_ops.dynamic_fake_quantize(nested, torch_ops.schemes.Float8(per_tensor=True))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("change", ["accelerate", "replace"])
def test_transformer_encoder(device, change):
    """In evaluation mode the encoder takes a fused path, and gives its last norm a padded batch."""

    def build(norm):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        layer.norm1, layer.norm2 = norm(16), norm(16)
        return nn.TransformerEncoder(layer, 2, norm(16)).to(device)

    stock = build(nn.LayerNorm)
    ours = build(torch_ops.nn.LayerNorm if change == "replace" else nn.LayerNorm)
    torch_ops.accelerate(ours)
    x, padding = (
        torch.randn(3, 5, 16, device=device),
        torch.ones(3, 5, device=device).triu(3).bool(),
    )
    calls, actual = native_calls(lambda: step(ours, x, ours.parameters()))
    assert calls == {"norm": 5, "norm_backward": 5}
    assert_close(actual, step(stock, x, stock.parameters()))
    with torch.no_grad():
        assert_close(*(model.eval()(x, src_key_padding_mask=padding) for model in (ours, stock)))
