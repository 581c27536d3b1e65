"""Torchao's fake quantizers after `accelerate`, against themselves."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from helpers import DTYPES, assert_same_bits, native_calls, with_grads
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import torch_ops
from torch_ops import schemes

quantization = pytest.importorskip("torchao.quantization")
qat = pytest.importorskip("torchao.quantization.qat")
configs = pytest.importorskip("torchao.quantization.qat.fake_quantize_config")

Intx, Float8 = configs.IntxFakeQuantizeConfig, configs.Float8FakeQuantizeConfig
Int4 = configs.Int4WeightFakeQuantizeConfig
PER_TOKEN = {"granularity": "per_token", "is_symmetric": False}

# Each config comes with the equivalent scheme, if there is one.
CONFIGS = {
    "int8 token": (Intx(torch.int8, **PER_TOKEN), schemes.AsymmetricInt()),
    "int8 token, own dtype": (
        Intx(torch.int8, **PER_TOKEN, scale_precision=None),
        schemes.AsymmetricInt(scale_dtype=None),
    ),
    "uint4 token, bf16 scale": (
        Intx(torch.uint4, **PER_TOKEN, scale_precision=torch.bfloat16, eps=1e-3),
        schemes.AsymmetricInt(4, scale_dtype=torch.bfloat16, eps=1e-3),
    ),
    "uint8 token, float zero": (
        Intx(torch.uint8, **PER_TOKEN, scale_precision=None, zero_point_precision=torch.float32),
        None,
    ),
    "int8 rows": (Intx(torch.int8, "per_channel"), schemes.SymmetricInt()),
    "int4 groups, own dtype": (
        Intx(torch.int4, group_size=32, scale_precision=None),
        schemes.SymmetricInt(4, group_size=32, scale_dtype=None),
    ),
    "int2 groups": (Intx(torch.int2, group_size=16), schemes.SymmetricInt(2, group_size=16)),
    "int6 groups, fp16 scale": (
        Intx(torch.int6, group_size=256, scale_precision=torch.float16),
        schemes.SymmetricInt(6, group_size=256, scale_dtype=torch.float16),
    ),
    "int4 min/max": (Int4(128, torch.bfloat16), schemes.MinMaxInt()),
    "fp8 then int4": (Int4(128), schemes.Float8ThenInt4()),
    "fp8 rows": (Float8(), schemes.Float8()),
    "e5m2 tensor": (
        Float8(torch.float8_e5m2, quantization.PerTensor()),
        schemes.Float8("e5m2", per_tensor=True),
    ),
    "fp8 bounded": (
        Float8(hp_value_lb=0.3, hp_value_ub=2.7),
        schemes.Float8(min_amax=0.3, max_amax=2.7),
    ),
}
RECIPES = {
    "int8 x int4": quantization.Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=quantization.PerGroup(32)
    ),
    "int4": quantization.Int4WeightOnlyConfig(group_size=128),
    "fp8": quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow()
    ),
    "fp8 x int4": quantization.Float8DynamicActivationInt4WeightConfig(),
}

three_dtypes = pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
compares_gradients = pytest.mark.skipif(
    torch.__version__ >= "2.14", reason="under this torch, torchao loses gradients at the bounds"
)


def pair(config):
    stock = qat.FakeQuantizerBase.from_config(copy.copy(config))
    return torch_ops.accelerate(copy.deepcopy(stock)), stock


def noise(dtype, device, rows=96):
    return (torch.randn(rows, 768) * 10 ** torch.linspace(-1.5, 1, rows)[:, None]).to(device, dtype)


def assert_same_qparams(ours, stock):
    for name in ("scale", "zero_point"):
        torch.testing.assert_close(
            getattr(ours, name, None), getattr(stock, name, None), rtol=0, atol=0
        )


@three_dtypes
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_forward_is_bit_equal(device, dtype, name, autocast):
    config, scheme = CONFIGS[name]
    (ours, stock), x = pair(config), noise(dtype, device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        calls, output = native_calls(lambda: ours(x))
        assert_same_bits(output, stock(x))
    assert calls["scheme"] >= 1
    assert_same_qparams(ours, stock)
    if scheme is not None and not autocast:
        assert_same_bits(torch_ops.dynamic_fake_quantize(x, scheme), output)


@three_dtypes
def test_compiled_forward_is_bit_equal_to_eager_torchao(device, dtype):
    torch.compiler.reset()
    pairs = [pair(config) for config, _ in CONFIGS.values()]
    compiled = torch.compile(lambda x: [ours(x) for ours, _ in pairs], fullgraph=True)
    x = noise(dtype, device).requires_grad_()
    compiled(x.detach().cos().requires_grad_())
    with torch.compiler.set_stance("fail_on_recompile"):
        outputs = compiled(x)
    for (ours, stock), output in zip(pairs, outputs, strict=True):
        assert_same_bits(output, stock(x))
        assert_same_qparams(ours, stock)


@compares_gradients
@three_dtypes
@pytest.mark.parametrize("name", [name for name in CONFIGS if "int" in name and "fp8" not in name])
def test_gradients_agree(device, dtype, name):
    x = noise(dtype, device)
    # Torchao multiplies it by the scale on the way, and so would lose a small one in float16.
    grad = (torch.rand_like(x) + 1) * 64
    actual, expected = (with_grads(module, [x], grad)[1] for module in pair(CONFIGS[name][0]))
    rounding = max(
        torch.finfo(t).eps
        for t in (dtype, getattr(CONFIGS[name][0], "scale_precision", None) or dtype)
    )
    torch.testing.assert_close(actual, expected, rtol=max(4 * rounding, 1e-4), atol=0)


STATIC = [
    {"dtype": torch.int4, "group_size": 32},
    {"dtype": torch.int8, "granularity": "per_channel"},
    {"dtype": torch.int8, **PER_TOKEN},
]


@three_dtypes
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("scale_precision", [torch.float32, None], ids=str)
@pytest.mark.parametrize("arguments", STATIC, ids=str)
def test_static_scales_come_from_the_first_batch(
    device, dtype, arguments, scale_precision, autocast
):
    ours, stock = pair(Intx(**arguments, is_dynamic=False, scale_precision=scale_precision))
    for factor in (1, 1.3):
        x = noise(dtype, device) * factor
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert_same_bits(ours(x), stock(x))
        assert_same_qparams(ours, stock)
    calls, (_, grad) = native_calls(lambda: with_grads(ours, [x], torch.ones_like(x)))
    assert calls == {"scheme": 1, "fake_quantize_backward": 1}
    assert 0 < (grad == 0).sum() < x.numel() / 4


@compares_gradients
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "zero_point_dtype"),
    [
        (torch.float32, torch.float32, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16, torch.float32),
        (torch.float32, torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("arguments", STATIC, ids=str)
def test_range_learning(device, arguments, transposed, dtype, scale_dtype, zero_point_dtype):
    precisions = {"scale_precision": scale_dtype, "zero_point_precision": zero_point_dtype}
    ours, stock = pair(Intx(**arguments, **precisions, is_dynamic=False, range_learning=True))
    x = noise(dtype, device)
    x = x.mT.contiguous().mT if transposed else x
    with pytest.raises(ValueError, match="initialize_fake_quantizers"):
        ours(x)
    for module in (ours, stock):
        qat.initialize_fake_quantizers(module, (x,))
        for parameter in module.parameters():  # as after some training
            parameter.data *= 0.83
    assert ours.state_dict().keys() == stock.state_dict().keys()
    assert_same_qparams(ours, stock)

    grad = torch.randn_like(x)
    calls, (output, grad_input) = native_calls(lambda: with_grads(ours, [x], grad))
    assert calls == {"scheme": 1, "scheme_backward": 1}
    assert_same_bits(output, stock(x))
    assert torch.equal(grad_input != 0, with_grads(stock, [x], grad.sign() * 64)[1] != 0)
    # Torchao subtracts two sums as large as the codes, each rounded as coarsely as any operand.
    rounding = max(torch.finfo(t).eps for t in (dtype, scale_dtype))
    limit = max(rounding * (32 if arguments["dtype"] is torch.int8 else 4), 1e-4)
    grads = [torch.autograd.grad(m(x), list(m.parameters()), grad) for m in (ours, stock)]
    for actual, expected in zip(*grads, strict=True):
        assert (actual - expected).double().norm() <= limit * expected.double().norm()


def test_asymmetric_groups_are_right_where_torchao_is_not(device):
    ours, stock = pair(Intx(torch.uint4, group_size=32, is_symmetric=False))
    x = noise(torch.float32, device)
    errors = [(module(x) - x).abs().view(96, -1, 32).amax(-1) for module in (ours, stock)]
    assert (errors[0] <= ours.scale * 0.5001).all()
    assert (errors[1] > stock.scale).any()


def test_config_and_enabled_keep_working(device):
    ours, stock = pair(Intx(torch.int4, group_size=32))
    x = noise(torch.float32, device)
    for module in (ours, stock):
        module.config.group_size, module.config.dtype = 64, torch.int3
    assert_same_bits(ours(x), stock(x))
    assert_same_bits(pickle.loads(pickle.dumps(ours))(x), stock(x))
    for module in (ours, stock):
        module.config.zero_point_domain = quantization.quant_primitives.ZeroPointDomain.FLOAT
    assert_same_bits(ours(x), stock(x))
    ours.enabled = False
    assert ours(x) is x
    with pytest.raises(RuntimeError, match="group_size 100 does not divide"):
        pair(Int4(100))[0](x)


class OwnRange(qat.IntxFakeQuantizer):
    def _should_compute_qparams(self):
        return self.training


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (qat.IntxFakeQuantizer(Intx(torch.int8, "per_token")), "no symmetric quantization"),
        (
            qat.IntxFakeQuantizer(Intx(torch.int4, group_size=32, scale_precision=torch.float64)),
            "float64",
        ),
        (qat.FakeQuantizerBase.from_config(Float8(torch.float8_e4m3fnuz)), "float8_e4m3fnuz"),
        (qat.FakeQuantizerBase.from_config(Float8(hp_value_lb=2, hp_value_ub=1)), "hp_value_lb"),
        (OwnRange(Intx(torch.int4, group_size=32)), "_should_compute_qparams is not"),
    ],
    ids=["symmetric tokens", "float64 scales", "fnuz", "crossed bounds", "subclass"],
)
def test_what_cannot_be_reproduced_is_left_and_reported(module, reason):
    torch_ops.accelerate(module)
    assert "forward" not in vars(module)
    assert reason in torch_ops.report(module).skipped[""]


def test_a_deleted_model_frees_its_tensors_at_once():
    model = small_model("cpu")
    quantization.quantize_(model, qat.QATConfig(RECIPES["int8 x int4"], step="prepare"))
    model = torch_ops.accelerate(copy.deepcopy(torch_ops.accelerate(model)))
    model(torch.arange(5)).sum().backward()
    tensors = [weakref.ref(t) for t in (model[1].weight, model[1].weight_fake_quantizer.scale)]
    gc.disable()
    try:
        del model
        assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(32, 32)

        def forward(self, x):
            return self.linear(x)

    torch.compiler.reset()
    model = torch.nn.Sequential(Layer(), Layer(), Layer())
    quantization.quantize_(model, qat.QATConfig(RECIPES["int8 x int4"], step="prepare"))
    x, backend = torch.randn(4, 32, requires_grad=True), CompileCounterWithBackend("aot_eager")
    expected = model(x)
    for layer in torch_ops.accelerate(model):
        layer.compile(backend=backend, fullgraph=True)
    assert_same_bits(model(x), expected)
    assert backend.frame_count == 1


def small_model(device, dtype=torch.float32):
    layers = torch.nn.Embedding(50, 128), torch.nn.Linear(128, 256), torch.nn.Linear(256, 16)
    return torch.nn.Sequential(*layers).to(device, dtype)


@pytest.mark.parametrize("recipe", RECIPES)
def test_prepared_models(device, recipe):
    stock, tokens = small_model(device, torch.bfloat16), torch.arange(50, device=device).view(2, 25)
    quantization.quantize_(stock, qat.QATConfig(RECIPES[recipe], step="prepare"))
    on_embedding = qat.QATConfig(weight_config=Intx(torch.int4, group_size=32), step="prepare")
    quantization.quantize_(stock, on_embedding, lambda m, _: isinstance(m, torch.nn.Embedding))
    ours = torch_ops.accelerate(copy.deepcopy(stock))
    calls, output = native_calls(lambda: ours(tokens))
    assert calls["scheme"] == sum(isinstance(m, qat.FakeQuantizerBase) for m in stock.modules())
    assert_same_bits(output, stock(tokens))


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_gradient_of_the_input_alone_takes_stocks_matrix_products(device, recipe):
    stock = torch.nn.Sequential(torch.nn.Linear(128, 16, device=device))
    quantization.quantize_(stock, qat.QATConfig(RECIPES[recipe], step="prepare"))
    x, flops = torch.randn(5, 128, device=device, requires_grad=True), []
    for model in (torch_ops.accelerate(copy.deepcopy(stock)), stock):
        loss = model(x).sum()
        with FlopCounterMode(display=False) as counter:
            torch.autograd.grad(loss, x)
        flops.append(counter.get_total_flops())
    assert flops == [2 * 5 * 128 * 16] * 2


@pytest.mark.parametrize("learns", [False, True])
def test_train_and_convert(device, learns):
    recipe = quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32))
    prepare = qat.QATConfig(recipe, step="prepare")
    if learns:
        config = Intx(torch.int4, group_size=32, is_dynamic=False, range_learning=True)
        prepare = qat.QATConfig(weight_config=config, step="prepare")
    model, tokens = small_model(device), torch.arange(50, device=device)
    quantization.quantize_(model, prepare)
    qat.initialize_fake_quantizers(torch_ops.accelerate(model), (tokens,))
    optimizer, losses = torch.optim.Adam(model.parameters(), 2e-4), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens), tokens % 16)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    trained = model(tokens)
    quantization.quantize_(model, qat.QATConfig(recipe, step="convert"))
    assert type(model[1].weight).__name__ == "IntxUnpackedToInt8Tensor"
    torch.testing.assert_close(model(tokens), trained)


def test_pt2e_flow():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    x = torch.randn(4, 3, 8, 8)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 2, 1))
    results = []
    for change in (torch_ops.accelerate, lambda model: model):
        config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
        # Under torch 2.11 the quantizer finds no layers in another export.
        exported = torch.export.export(copy.deepcopy(model), (x,), strict=True).module()
        prepared = pt2e.prepare_qat_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
        change(prepared)(x * 2)
        calls, step = native_calls(lambda m=prepared: with_grads(m, [x], torch.ones(4, 2, 6, 6)))
        results.append((calls["observe"], [*step, pt2e.convert_pt2e(prepared)(x)]))
    assert (results[0][0] >= 4, results[1][0]) == (True, 0)
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)
