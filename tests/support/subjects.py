"""Wraps every op of the package in a module, for the tests that run all ops in some mode.

A *subject* is a pair of modules: ours, and a stock one that computes the same with torch alone.
"""

import copy

import torch
import torch.nn.functional as F
from elementwise_helpers import tables
from torch import nn
from torch.ao import quantization as ao

import torch_ops
from torch_ops import schemes
from torch_ops._ops.activation.functional import act_and_mul_halves
from torch_ops._ops.gated_add.functional import gated_add
from torch_ops._ops.norm.rope.functional import normalize_and_rotate
from torch_ops._ops.quant.dynamic import reference as dynamic_reference
from torch_ops._ops.quant.static import options
from torch_ops._ops.quant.static import reference as quant_reference
from torch_ops._ops.rope.functional import rotate

SHAPE = (4, 6, 5, 16)
CHANNELS, WIDTH = SHAPE[1], SHAPE[-1]


class Call(nn.Module):
    """Computes `function(x, *tensors)`. The tensors that require grad become parameters."""

    def __init__(self, function, *tensors):
        super().__init__()
        self.function, self.names = function, [f"tensor{i}" for i in range(len(tensors))]
        for name, tensor in zip(self.names, tensors, strict=True):
            if tensor.requires_grad:
                self.register_parameter(name, nn.Parameter(tensor.detach().clone()))
            else:
                self.register_buffer(name, tensor.clone())

    def forward(self, x):
        return self.function(x, *[getattr(self, name) for name in self.names])


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _calls(ours, stock, *tensors):
    return Call(ours, *tensors), Call(stock, *tensors)


def _randomized(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return module


def _modules(ours, stock):
    ours.load_state_dict(_randomized(stock).state_dict())
    return ours, stock


def _accelerated(stock):
    return torch_ops.accelerate(copy.deepcopy(stock)), stock


def _with_add(op):
    def ours(x, weight):
        normalized, summed = getattr(torch_ops, f"add_{op}")(x, x.cos(), (WIDTH,), weight)
        return normalized * summed

    def stock(x, weight):
        return getattr(F, op)(x + x.cos(), (WIDTH,), weight) * (x + x.cos())

    return _calls(ours, stock, torch.randn(WIDTH, requires_grad=True))


def _gated(gate_first):
    def ours(x, weight):
        return torch_ops.gated_rms_norm(x, x.cos(), (WIDTH,), weight, gate_first=gate_first)

    def stock(x, weight):
        gate = F.silu(x.cos())
        normal = F.rms_norm(x * gate if gate_first else x, (WIDTH,), None, 2.0**-23) * weight
        return (normal if gate_first else normal * gate).to(F.rms_norm(x, (WIDTH,)).dtype)

    shape = (1, CHANNELS, 1, WIDTH) if gate_first else (WIDTH,)
    return _calls(ours, stock, torch.randn(shape, requires_grad=True))


def _adaptive():
    return _calls(
        lambda x, w, b: torch_ops.layer_norm(x, (WIDTH,), w, b, weight_offset=1.0),
        lambda x, w, b: ((normal := F.layer_norm(x, (WIDTH,))) * (1 + w) + b).to(normal.dtype),
        *(torch.randn(1, CHANNELS, 1, WIDTH, requires_grad=True) for _ in range(2)),
    )


def _saving_output():
    return _calls(
        lambda x, w, b: torch_ops.layer_norm(x, (WIDTH,), w, b, save_output=True),
        lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b),
        *(torch.linspace(0, 2, WIDTH).roll(shift).requires_grad_() for shift in range(2)),
    )


def _with_gated_add():
    def ours(x, gate, weight, bias):
        normalized, summed = torch_ops.add_layer_norm(
            x, x.cos(), (WIDTH,), weight, bias, gate=gate, weight_offset=1.0
        )
        return normalized * summed

    def stock(x, gate, weight, bias):
        summed = (x.cos() + x * gate).to(x.dtype)
        normal = F.layer_norm(summed, (WIDTH,))
        return (normal * (1 + weight) + bias).to(normal.dtype) * summed

    shape = (1, CHANNELS, 1, WIDTH)
    return _calls(ours, stock, *((torch.randn(shape) / 4).requires_grad_() for _ in range(3)))


def _gated_add():
    return _calls(
        lambda x, gate: gated_add(x, gate, x.cos()),
        lambda x, gate: (x.cos() + x * gate).to(x.dtype),
        torch.randn(CHANNELS, 1, WIDTH, requires_grad=True),
    )


def _rotate_halves(x, cos, sin):
    """Rotates the first half of each head, and passes the second half."""
    a, b, rest = x.split([WIDTH // 4, WIDTH // 4, WIDTH // 2], -1)
    return torch.cat([torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin, rest], -1)


def _rotate_neighbours(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def _tables(learns=False):
    both = tables((CHANNELS, 1, WIDTH // 2), torch.float32, "cpu")
    return [table.requires_grad_(learns) for table in both]


def _rope(ours, rotation, learns=False):
    return _calls(ours, lambda x, *both: rotation(x.float(), *both).to(x.dtype), *_tables(learns))


def _norm_rope(ours, rotation):
    def stock(x, weight, cos, sin):
        return rotation(F.rms_norm(x.float(), (WIDTH,), weight, 1e-3), cos, sin).to(x.dtype)

    return _calls(ours, stock, torch.randn(WIDTH, requires_grad=True), *_tables())


def _gated_activation():
    return _calls(
        lambda x: torch_ops.act_and_mul(x, x.cos()),
        lambda x: (F.silu(x.float()) * x.cos()).to(x.dtype),
    )


def _gated_halves():
    return _calls(
        lambda x: act_and_mul_halves(torch.cat([x.cos(), x], -1), "gelu_tanh", False),
        lambda x: (F.gelu(x.float(), approximate="tanh") * x.cos()).to(x.dtype),
    )


class GroupNormSiLU(nn.GroupNorm):
    def forward(self, x):
        return F.silu(F.group_norm(x, self.num_groups, self.weight, self.bias))


def _per_tensor(library):
    return lambda x: library.fake_quantize_per_tensor_affine(x, 0.013, 3, -128, 127)


def _per_channel(library):
    return lambda x, s, z: library.fake_quantize_per_channel_affine(x, s, z, 3, -128, 127)


def _in_groups(learns):
    def ours(x, scale):
        return torch_ops.fake_quantize(x, scale, 1, -8, 7, group_size=8, convention="onnx")

    def stock(x, scale):
        qparams = options.QParams(scale, None, 0.0, 1.0, None, -8, 7, 8, options.ONNX)
        return quant_reference.fake_quantize(x, qparams, 1.0)

    return _calls(ours, stock, torch.tensor([0.17, 0.23], requires_grad=learns))


def _dynamic(scheme):
    stock = Call(lambda x: dynamic_reference.fake_quantize(x, scheme._spec()))
    return torch_ops.nn.DynamicFakeQuantize(scheme), stock


class ShortMX(schemes.MX):
    """An MX scheme whose blocks are short enough for the channels of `SHAPE`."""

    def _spec(self):
        return super()._spec()._replace(group_size=CHANNELS)


class ShortQ4(schemes.Q4_0):
    def _spec(self):
        return super()._spec()._replace(group_size=CHANNELS)


def _along_channels(scheme):
    def stock(x):
        return dynamic_reference.fake_quantize(x.movedim(1, 3), scheme._spec()).movedim(3, 1)

    return torch_ops.nn.DynamicFakeQuantize(scheme, dim=1), Call(stock)


def _with_amax(scheme):
    return _calls(
        lambda x, amax: torch_ops.dynamic_fake_quantize(x, scheme, amax=amax),
        lambda x, amax: dynamic_reference.fake_quantize(x, scheme._spec(), amax=amax),
        torch.linspace(1, 4, CHANNELS).view(1, -1, 1, 1),
    )


def _with_importance(scheme):
    return _calls(
        lambda x, given: torch_ops.dynamic_fake_quantize(x, scheme, importance=given),
        lambda x, given: dynamic_reference.fake_quantize(x, scheme._spec(), importance=given),
        torch.linspace(0.1, 3, WIDTH).square(),
    )


def _frozen(module):
    module(torch.linspace(-1.3, 1.9, 64))
    module.disable_observer()
    return module


def _like_frozen(module):
    """Pairs a frozen quantizer with a call of torch's function on the same scale and zero point.

    Torch.ao's own modules cannot serve, because they branch on buffers and so work in few modes.
    """
    bounds = module.quant_min, module.quant_max

    def stock(x, scale, zero_point):
        return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *bounds)

    return module, Call(stock, module.scale, module.zero_point)


def _learnable():
    ours = _frozen(torch_ops.nn.LearnableFakeQuantize(use_grad_scaling=False))

    def stock(x, scale, zero_point):
        qparams = options.QParams(scale, zero_point, 0.0, 0.0, None, 0, 255)
        return quant_reference.fake_quantize(x, qparams, 1.0)

    return nn.Sequential(ours), Call(stock, ours.scale, ours.zero_point)


def _llama_norm():
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return _accelerated(_randomized(LlamaRMSNorm(WIDTH)))


def _torchao():
    from torchao.quantization import qat

    config = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    return torch_ops.accelerate(qat.IntxFakeQuantizer(config)), _dynamic(schemes.AsymmetricInt())[1]


NORMS = {
    "layer_norm": lambda: _modules(torch_ops.nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)),
    "layer_norm_2d": lambda: _modules(torch_ops.nn.LayerNorm2d(CHANNELS), ChannelNorm(CHANNELS)),
    "rms_norm": lambda: _modules(torch_ops.nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)),
    "add_layer_norm": lambda: _with_add("layer_norm"),
    "add_rms_norm": lambda: _with_add("rms_norm"),
    "gated": lambda: _gated(False),
    "gate first": lambda: _gated(True),
    "gated add_layer_norm": _with_gated_add,
    "rms_norm_rope": lambda: _norm_rope(
        lambda x, w, cos, sin: torch_ops.rms_norm_rope(x, cos, sin, (WIDTH,), w, 1e-3),
        _rotate_halves,
    ),
    "rms_norm_rope in pairs": lambda: _norm_rope(
        lambda x, w, *both: normalize_and_rotate(x, *both, 1, w, 1e-3, 0.0, True, True, None),
        _rotate_neighbours,
    ),
    "adaptive": _adaptive,
    "saving its output": _saving_output,
    "group_norm": lambda: _modules(
        torch_ops.nn.GroupNorm(2, CHANNELS, activation="silu"), GroupNormSiLU(2, CHANNELS)
    ),
    "accelerated GroupNorm": lambda: _accelerated(_randomized(nn.GroupNorm(3, CHANNELS))),
    "accelerated LayerNorm": lambda: _accelerated(_randomized(nn.LayerNorm(WIDTH))),
    "accelerated RMSNorm": lambda: _accelerated(_randomized(nn.RMSNorm(WIDTH))),
    "accelerated Llama": _llama_norm,
}
ELEMENTWISE = {
    "rope": lambda: _rope(torch_ops.rope, _rotate_halves),
    "rope in learned pairs": lambda: _rope(
        lambda x, cos, sin: rotate(x, cos, sin, True, True, None), _rotate_neighbours, learns=True
    ),
    "act_and_mul": _gated_activation,
    "act_and_mul of halves": _gated_halves,
    "gated_add": _gated_add,
}
STATIC_QUANTIZERS = {
    "per_tensor": lambda: _calls(_per_tensor(torch_ops), _per_tensor(torch)),
    "per_channel": lambda: _calls(
        _per_channel(torch_ops),
        _per_channel(torch),
        torch.linspace(0.005, 0.02, WIDTH),
        torch.arange(WIDTH, dtype=torch.int32),
    ),
    "groups": lambda: _in_groups(False),
    "learned": lambda: _in_groups(True),
}
DYNAMIC_QUANTIZERS = {
    "asymmetric": lambda: _dynamic(schemes.AsymmetricInt()),
    "symmetric": lambda: _dynamic(schemes.SymmetricInt(4, group_size=4)),
    "min_max": lambda: _dynamic(schemes.MinMaxInt(group_size=8)),
    "float8": lambda: _dynamic(schemes.Float8()),
    "float8_per_tensor": lambda: _dynamic(schemes.Float8("e5m2", per_tensor=True, max_amax=2.0)),
    "float8_then_int4": lambda: _dynamic(schemes.Float8ThenInt4(group_size=8)),
    "narrow": lambda: _dynamic(schemes.SymmetricInt(4, group_size=8, narrow_range=True)),
    "searched": lambda: _with_importance(schemes.SymmetricInt(4, group_size=8, search=True)),
    "float8_tiles": lambda: _dynamic(schemes.Float8(block=(2, 12))),
    "nvfp4": lambda: _dynamic(schemes.NVFP4()),
    "nvfp4_amax": lambda: _with_amax(schemes.NVFP4(convention="torchao")),
    "mx": lambda: _along_channels(ShortMX()),
    "q4_0": lambda: _along_channels(ShortQ4()),
    "accelerated torchao": _torchao,
}
QUANTIZER_MODULES = {
    "FakeQuantize": lambda: _like_frozen(_frozen(torch_ops.nn.FakeQuantize())),
    "Fused": lambda: _like_frozen(_frozen(torch_ops.nn.FusedMovingAvgObsFakeQuantize())),
    "Learnable": _learnable,
    "accelerated FakeQuantize": lambda: _like_frozen(
        torch_ops.accelerate(_frozen(ao.FakeQuantize()))
    ),
}
SUBJECTS = NORMS | ELEMENTWISE | STATIC_QUANTIZERS | DYNAMIC_QUANTIZERS | QUANTIZER_MODULES


def _static_torchao():
    from torchao.quantization import qat

    config = qat.IntxFakeQuantizeConfig(torch.int4, group_size=8, is_dynamic=False)
    return nn.Sequential(nn.Flatten(0, 2), torch_ops.accelerate(qat.IntxFakeQuantizer(config)))


# With a fast-moving average and few codes, one extra observation changes every gradient.
_MOVING = {"averaging_constant": 0.5, "quant_min": 0, "quant_max": 15}
_CHANNELS = _MOVING | {"observer": ao.MovingAveragePerChannelMinMaxObserver, "ch_axis": 1}
# Quantizers that have not seen a batch yet. A test of a mode compares them with their own eager
# calls. Other tests compare those eager calls with torch.ao.
FRESH = {
    "observing": lambda: torch_ops.nn.FakeQuantize(**_MOVING),
    "observing channels": lambda: torch_ops.nn.FakeQuantize(**_CHANNELS),
    "observing in float64": lambda: torch_ops.nn.FakeQuantize(**_MOVING).double(),
    "histogram": lambda: torch_ops.nn.FakeQuantize(ao.HistogramObserver, 0, 15, bins=16),
    "fused": lambda: torch_ops.nn.FusedMovingAvgObsFakeQuantize(**_MOVING),
    "fused channels": lambda: torch_ops.nn.FusedMovingAvgObsFakeQuantize(**_CHANNELS),
    "learning": lambda: torch_ops.nn.LearnableFakeQuantize(quant_min=0, quant_max=15),
    "learning channels": lambda: torch_ops.nn.LearnableFakeQuantize(**_CHANNELS),
    "accelerated observing": lambda: torch_ops.accelerate(ao.FakeQuantize(**_MOVING)),
    "accelerated channels": lambda: torch_ops.accelerate(ao.FakeQuantize(**_CHANNELS)),
    "accelerated fused": lambda: torch_ops.accelerate(ao.FusedMovingAvgObsFakeQuantize(**_MOVING)),
    "accelerated static torchao": _static_torchao,
}
EVERYTHING = [*SUBJECTS, *FRESH]


def in_a_network(name, device):
    """Puts our module between layers whose gradients depend on its forward and backward pass."""
    subject = FRESH[name]() if name in FRESH else SUBJECTS[name]()[0]
    layers = (
        nn.Linear(WIDTH, WIDTH),
        subject,
        nn.Linear(WIDTH, WIDTH),
        nn.GELU(),
        nn.Linear(WIDTH, 3),
    )
    return nn.Sequential(*layers).to(device)


def build(name, device):
    """Returns our module and the stock one, each inside a parent module as in a real model."""
    return [nn.Sequential(module).to(device) for module in SUBJECTS[name]()]


class Together(nn.Module):
    """Runs several modules on one input, so that a slow mode has to be set up only once."""

    def __init__(self, modules):
        super().__init__()
        self.members = nn.ModuleList(modules)

    def forward(self, x):
        return tuple([member(x) for member in self.members])


def build_together(names, device):
    return [Together(side) for side in zip(*(build(name, device) for name in names), strict=True)]


def step(function, x, parameters):
    """Returns the outputs, and the gradients of the input and of the parameters."""
    x = x.detach().requires_grad_()
    outputs = function(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = [(x.detach() * 3).cos().to(output.dtype) for output in outputs]
    results = torch.autograd.grad(outputs, [x, *parameters], grads)
    return [tensor.detach().clone() for tensor in (*outputs, *results)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def assert_trains_like_its_twin(run, model, twin, device, sizes=(4, 7, 5)):
    """Checks that `run`, which calls `model`, gives the results and state of an eager `twin`.

    The range of the batches grows, so that an observer changes in every step.
    """
    for turn, size in enumerate(sizes):
        x = torch.randn(size, *SHAPE[1:], device=device) * (1 + turn)
        results = []
        for function, owner in ((run, model), (twin, twin)):
            owner.zero_grad()
            outputs = function(leaf := x.clone().requires_grad_())
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            sum(output.sin().sum() for output in outputs).backward()
            grads = [leaf.grad, *(parameter.grad for parameter in owner.parameters())]
            results.append([outputs, grads, owner.state_dict()])
        assert_close(*results)
