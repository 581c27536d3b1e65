"""Torchao's MX and NVFP4 QAT layers after `accelerate`, against what `convert` makes."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same_bits, native_calls, with_grads
from torch.nn.functional import linear

import torch_ops

quantization = pytest.importorskip("torchao.quantization")
qat = pytest.importorskip("torchao.prototype.qat")
formats = pytest.importorskip("torchao.prototype.mx_formats")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
pytestmark = pytest.mark.versioned

MX, NVFP4, Mode = qat.MXFakeQuantizeConfig, qat.NVFP4FakeQuantizeConfig, mx.ScaleCalculationMode
CONFIGS = {
    "mxfp4": (MX(), MX()),
    "mxfp8 by mxfp4": (MX(torch.float8_e4m3fn, 32, Mode.FLOOR), MX(scaling_mode=Mode.EVEN)),
    "e5m2 in 16s": (MX(torch.float8_e5m2, 16, Mode.CEIL),) * 2,
    "nvfp4": (NVFP4(), NVFP4(use_swizzled_scales=True)),
    "nvfp4, one level": (NVFP4(use_per_tensor_scale=False),) * 2,
}
each_config = pytest.mark.parametrize("configs", CONFIGS.values(), ids=CONFIGS.keys())


def layer_for(configs, **options):
    kind = qat.MXFakeQuantizedLinear if isinstance(configs[0], MX) else qat.NVFP4FakeQuantizedLinear
    return kind(64, 48, True, *copy.deepcopy(configs), **options)


def converted(tensor, config):
    """Rounds as torchao's `convert` does, with a straight-through gradient."""
    value = tensor.detach().flatten(0, -2)
    if isinstance(config, MX):
        stored = mx.MXTensor.to_mx(value, config.dtype, config.block_size, config.scaling_mode)
    else:
        scale = nvfp4.per_tensor_amax_to_scale(value.abs().max())
        stored = nvfp4.NVFP4Tensor.to_nvfp4(
            value, per_tensor_scale=scale if config.use_per_tensor_scale else None
        )
    return stored.dequantize(value.dtype).view(tensor.shape) + (tensor - tensor.detach())


def step(forward, layer, x):
    layer.zero_grad()
    results = with_grads(lambda x: forward(x), [x], x[..., :48].cos())
    forward(x).backward(x[..., :48].cos())
    return [*results, layer.weight.grad, layer.bias.grad]


@each_config
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_operands_are_rounded_as_convert_rounds_them(device, dtype, configs):
    layer = torch_ops.accelerate(layer_for(configs, device=device, dtype=dtype))
    assert torch_ops.report(layer).accelerated == [""]
    x = torch.randn(3, 5, 64, device=device, dtype=dtype)

    def expected(x):
        return linear(converted(x, configs[0]), converted(layer.weight, configs[1]), layer.bias)

    assert native_calls(lambda: layer(x))[0]["scheme"] == 2
    torch.testing.assert_close(step(layer, layer, x), step(expected, layer, x), rtol=0, atol=0)


def test_mx_is_the_stock_layer_but_for_the_gradient_of_the_bias(device):
    stock, x = layer_for(CONFIGS["mxfp4"], device=device), torch.randn(7, 64, device=device)
    ours = torch_ops.accelerate(copy.deepcopy(stock))
    *results, grad_bias = step(ours, ours, x)
    torch.testing.assert_close(results, step(stock, stock, x)[:3])
    torch.testing.assert_close(grad_bias, x[:, :48].cos().sum(0))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "nvfp4, one level"])
def test_compiled_pickled_and_under_autocast(device, name):
    torch.compiler.reset()
    layer = torch_ops.accelerate(layer_for(CONFIGS[name], device=device))
    x = torch.randn(7, 64, device=device)
    compiled = torch.compile(torch.nn.Sequential(layer), backend="aot_eager", fullgraph=True)
    step(compiled, layer, x)
    calls, results = native_calls(lambda: step(compiled, layer, x))
    assert calls["scheme"] == 4
    torch.testing.assert_close(results, step(layer, layer, x))
    assert_same_bits(pickle.loads(pickle.dumps(layer))(x), layer(x))
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype is torch.bfloat16


def test_a_changed_config_is_followed():
    layer, x = torch_ops.accelerate(layer_for(CONFIGS["mxfp4"])), torch.randn(7, 64)
    stock = torch_ops.restore(copy.deepcopy(layer))
    for dtype, kernels in ((torch.float8_e4m3fn, 2), ("fp6_e3m2", 0)):
        layer.weight_config.dtype = stock.weight_config.dtype = dtype
        calls, output = native_calls(lambda: layer(x))
        assert calls["scheme"] == kernels and torch.equal(output, stock(x))
    assert (
        "there is no kernel for fp6_e3m2"
        in torch_ops.report(torch_ops.accelerate(stock)).skipped[""]
    )


@pytest.mark.parametrize(
    ("name", "owner", "constant"), [("mxfp4", mx, "F4_E2M1_MAX"), ("nvfp4", nvfp4, "F4_E2M1_MAX")]
)
def test_a_release_that_rounds_differently_is_left_alone(monkeypatch, name, owner, constant):
    monkeypatch.setattr(owner, constant, 4.0)
    layer = torch_ops.accelerate(layer_for(CONFIGS[name]))
    assert "in verification, its output differed" in torch_ops.report(layer).skipped[""]


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
def test_a_llama_trains(device, recipe):
    transformers = pytest.importorskip("transformers")
    fp4 = torch.float4_e2m1fn_x2
    base = {
        "mxfp4": formats.MXDynamicActivationMXWeightConfig(activation_dtype=fp4, weight_dtype=fp4),
        "nvfp4": formats.NVFP4DynamicActivationNVFP4WeightConfig(),
    }[recipe]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config).to(device)
    quantization.quantize_(model, quantization.qat.QATConfig(base, step="prepare"))
    assert not torch_ops.report(torch_ops.accelerate(model)).skipped
    tokens, losses = torch.randint(64, (2, 16), device=device), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4
