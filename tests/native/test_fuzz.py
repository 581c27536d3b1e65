"""Random calls against the references, between guard bands and with poisoned outputs.

TORCH_OPS_FUZZ_SEEDS sets how long the run is.
"""

import math
import os

import pytest
import torch
from dynamic_helpers import check_dynamic
from elementwise_helpers import (
    ACTIVATIONS,
    check_act_and_mul,
    check_gated_add,
    check_gated_add_norm,
    check_norm_rope,
    check_rope,
)
from fusion_helpers import check_gated, check_group, check_rows, noise
from guards import POISONS, guard_native_ops
from helpers import assert_same_bits
from random_problems import Dice
from torch.ao import quantization as ao

import torch_ops
from torch_ops._core import native, workspace
from torch_ops._ops.quant.dynamic import magnitudes
from torch_ops.schemes import MinMaxInt

each_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("TORCH_OPS_FUZZ_SEEDS", 60))))


@pytest.fixture
def dice(device, seed, monkeypatch):
    # Guard bands and poison would hide from compute-sanitizer what it looks for.
    is_sanitized = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ
    calls = None if is_sanitized else guard_native_ops(monkeypatch)
    yield Dice(seed, device, 6_000_000 if device == "cuda" else 200_000)
    assert calls != []


@each_seed
def test_norms(dice):
    norm = dice.norm()
    clean = norm.check()
    if 0 in norm.input.stride():
        return
    # A NaN or an infinity may spoil its own row, but must not change any bit of another.
    place = tuple(dice.randrange(size) for size in norm.input.shape)
    row = tuple(
        slice(None) if d in norm.options.axes(norm.input) else i for d, i in enumerate(place)
    )
    norm.input[place] = dice.choice([math.nan, math.inf, -math.inf])
    spoiled = norm.step()
    for index in (0, len(norm.grads)):
        clean[index][row] = math.nan
        assert_same_bits(spoiled[index], clean[index])


@each_seed
def test_group_norms(dice):
    shape, groups = dice.images()
    x, grad, *parameters = dice.operands(shape, 2, [shape[1:2]] * 2)
    if dice.random() < 0.4:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    check_group(x, groups, *parameters, grad, 0.1, activation=dice.choice([None, "silu"]))


@each_seed
def test_gated_norms(dice):
    outer, inner = dice.shape(1, 200_000)
    x, gate, grad, weight = dice.operands([*outer, *inner], 3, [dice.broadcast([*outer, *inner])])
    options = {"activation": dice.choice(["silu", "sigmoid"]), "gate_first": dice.random() < 0.5}
    check_gated(x, gate, weight, grad, eps=0.1, weight_offset=dice.choice([0.0, 1.0]), **options)


@each_seed
def test_parameters_that_broadcast(dice):
    outer, inner = dice.shape(1, 200_000)
    shapes = [dice.broadcast([*outer, *inner]) for _ in range(2)]
    x, residual, grad, *parameters = dice.operands(
        [*outer, *inner], 3, dice.choice([shapes, shapes[:1] * 2])
    )
    check_rows(
        dice.choice(["layer_norm", "rms_norm"]),
        x,
        *parameters,
        grad,
        dice.choice([None, residual]),
        eps=0.1,
    )


@each_seed
def test_saved_outputs(dice):
    outer, inner = dice.shape(1, 60_000)
    dim = dice.choice([len(outer), dice.randint(0, len(outer))])
    x, grad, weight, bias = dice.operands([*outer[:dim], *inner, *outer[dim:]], 2, [inner] * 2)
    weight = (
        None
        if weight is None
        else dice.sprinkle(weight.abs().contiguous() + 0.5, [0.0, 1e-6, -1e-3])
    )
    options = {"dim": dim, "eps": 0.1, "slack": 4 * torch.finfo(x.dtype).eps, "save_output": True}
    check_rows(dice.choice(["layer_norm", "rms_norm"]), x, weight, bias, grad, **options)


@each_seed
def test_rope_alone_and_after_a_norm(dice):
    x, cos, sin, grad, options = dice.rotation()
    check_rope(x, cos, sin, grad, **options)
    dims = dice.choice([1, 2])
    weight = dice.layout()(noise(x.shape[-dims:], cos.dtype, dice.device))
    options |= {"dims": dims, "eps": 0.1, "weight_offset": dice.choice([0.0, 1.0])}
    check_norm_rope(x, cos, sin, dice.choice([weight, weight, None]), grad, **options)


@each_seed
def test_gated_activations(dice):
    outer, inner = dice.shape(1, 200_000)
    check_act_and_mul(*dice.operands([*outer, *inner], 3, []), dice.choice([*ACTIVATIONS]))


@each_seed
def test_gated_adds(dice):
    tensors = dice.gated_add()
    check_gated_add(*tensors[:3], tensors[-1])
    check_gated_add_norm(dice.choice(["add_layer_norm", "add_rms_norm"]), *tensors, eps=0.1)


@each_seed
def test_given_scales(dice):
    dice.quantizer(special=True).check()


@each_seed
def test_learned_scales(dice):
    dice.quantizer(special=False).check_learned()


@each_seed
def test_observers(dice):
    x = dice.quantizer(special=False).input
    axis = dice.choice([None, dice.randrange(x.ndim)])
    per_channel = {"observer": ao.MovingAveragePerChannelMinMaxObserver, "ch_axis": axis}
    module = torch_ops.nn.FakeQuantize(**({} if axis is None else per_channel)).to(dice.device)
    module(x)
    segments = x.reshape(-1) if axis is None else x.movedim(axis, 0).reshape(x.shape[axis], -1)
    observer = module.activation_post_process
    assert torch.equal(observer.min_val, segments.amin(-1).float())
    assert torch.equal(observer.max_val, segments.amax(-1).float())


@each_seed
def test_largest_magnitudes(dice):
    x, headroom = dice.quantizer(special=dice.random() < 0.3).input, dice.choice([0, 1, 16])
    expected = magnitudes.reference(x, headroom)
    running = expected.nan_to_num(1, 1) * dice.choice([0, 1 / 32, 1 / 16, 1, 16, 32, torch.nan])
    counts = [dice.choice([0, 3, 4]), dice.choice([0, 62, 63])]
    state = running, torch.tensor(counts, dtype=torch.int32, device=x.device)
    amax, moved = torch.empty_like(expected), [tensor.clone() for tensor in state]
    assert workspace.run(native.amax_into, x, None, x, headroom, amax, *moved)
    magnitudes.track(expected, *state)
    assert_same_bits(amax, expected)
    assert_same_bits(moved[0], state[0])
    assert torch.equal(moved[1], state[1])


@each_seed
@pytest.mark.parametrize("in_blocks", [False, True], ids=["rows", "blocks"])
def test_dynamic_schemes(dice, in_blocks):
    x, scheme, grad, options = dice.dynamic(in_blocks)
    if isinstance(scheme, MinMaxInt) and grad.stride(options["dim"]) == 0:
        grad = torch.randn_like(x)  # the bound on a group's sum counts on terms of either sign
    check_dynamic(x, scheme, grad, **options)


@pytest.mark.parametrize("fault", ["past the end", "into the input", "one element short"])
def test_the_guards_catch_a_faulty_kernel(monkeypatch, fault):
    def faulty(grad, mask, grad_input):
        grad_input[1:] = grad[1:]
        if fault != "one element short":
            victim = grad_input.as_strided((9,), (1,)) if fault == "past the end" else grad
            grad_input[0], victim[-1] = grad[0], 0

    monkeypatch.setattr(native, "fake_quantize_backward_into", faulty)
    guard_native_ops(monkeypatch)
    x = torch.zeros(8, requires_grad=True)
    output = torch_ops.fake_quantize(x, 1.0, 0, -8, 7)
    if fault == "one element short":  # The unwritten element still holds the poison.
        output.backward(torch.ones(8))
        assert x.grad[:1].view(torch.uint8).tolist() in ([poison] * 4 for poison in POISONS)
        assert x.grad[1:].tolist() == [1] * 7
    else:
        spoiled = "grad_input" if fault == "past the end" else "grad_output"
        with pytest.raises(AssertionError, match=f"spoiled {spoiled}"):
            output.backward(torch.ones(8))
