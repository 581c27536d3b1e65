"""The eager layer serves the usual calls without Python, and gives what Python would."""

import contextlib
import copy
import functools
import gc
import itertools
import weakref

import pytest
import subjects
import torch
from elementwise_helpers import ACTIVATIONS, LETTERS, attention_operands
from fusion_helpers import noise
from helpers import DTYPES, assert_same_bits, native_calls, with_grads
from random_problems import Dice
from subjects import EVERYTHING, SHAPE
from torch._dynamo import compiled_autograd
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ops
from torch_ops import schemes
from torch_ops._core import eager, passes
from torch_ops._ops.activation.functional import act_and_mul_halves
from torch_ops._ops.gated_add.functional import gated_add
from torch_ops._ops.norm.functional import norm as modulated_norm
from torch_ops._ops.norm.rope.functional import normalize_and_rotate
from torch_ops._ops.rope.functional import rotate


@pytest.fixture(autouse=True)
def needs_the_layer():
    if eager.layer is eager.ABSENT:
        pytest.skip(f"the eager layer is not in use: {eager.problem}")


@contextlib.contextmanager
def in_python():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eager, "layer", eager.ABSENT)
        yield


@contextlib.contextmanager
def without_python():
    def refuse(*_):
        raise AssertionError("the call has reached Python")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes.Pass, "run", refuse)
        patch.setattr(passes.Gradient, "compute", refuse)
        yield


def assert_identical(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs is not None:
            assert_same_bits(ours, theirs)
            assert ours.stride() == theirs.stride()


def train(model, x):
    output = model(x.requires_grad_())
    grads = torch.autograd.grad(output, [x, *model.parameters()], output.detach().cos())
    return [output, *grads, *model.state_dict().values()]


# Only Python computes the gradients of RoPE's tables.
@pytest.mark.parametrize("name", [name for name in EVERYTHING if name != "rope in learned pairs"])
def test_no_python_serves_a_usual_step_and_the_bits_are_the_same(device, name):
    model = subjects.in_a_network(name, device)
    model(torch.randn(SHAPE, device=device))  # The first call sizes an observer's state.
    twin = copy.deepcopy(model)
    for size in (1, 3):
        x = torch.randn(SHAPE, device=device) * size
        with without_python():
            results = train(model, x)
            with torch.inference_mode():
                results.append(model(x))
        with in_python():
            expected = train(twin, x)
            with torch.inference_mode():
                expected.append(twin(x))
        assert_identical(results, expected)


@pytest.mark.parametrize("name", ["observing", "fused channels", "accelerated channels"])
def test_an_observer_takes_its_step_in_the_layer(device, name, monkeypatch):
    module, x = subjects.FRESH[name]().to(device), torch.randn(SHAPE, device=device)
    module(x)
    monkeypatch.setattr("torch_ops._core.native.observe_into", None)
    before, version = module.scale.clone(), module.scale._version
    assert native_calls(lambda: module(3 * x))[0] == {"observe": 1, "fake_quantize": 1}
    assert (module.scale > before).all() and module.scale._version > version


def test_copy_on_write_state_is_copied_before_a_step_and_the_input_is_not(device):
    module, x = torch_ops.nn.FakeQuantize().to(device), torch.randn(SHAPE, device=device)
    module(x)
    shared, before = torch._lazy_clone(module.scale), module.scale.clone()
    x = torch._lazy_clone(3 * x)
    with without_python():
        module(x)
    assert torch.equal(shared, before) and not torch.equal(module.scale, before)
    assert torch._C._is_cow_tensor(x)


def test_a_profile_shows_the_shapes_of_a_call(device):
    x = torch.randn(4, 8, device=device)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        torch_ops.layer_norm(x, 8)
    (event,) = (e for e in profiler.events() if e.name == "torch_ops::_norm_into")
    assert event.input_shapes[0] == [4, 8]


@pytest.mark.parametrize("seed", range(40))
def test_random_problems_give_the_same_bits(device, seed):
    dice = Dice(seed, device, 1_000_000 if device == "cuda" else 50_000)
    learned = dice.quantizer(special=False)
    for step in (dice.norm().step, dice.quantizer(special=True).step, learned.learned_step):
        results = step()
        with in_python():
            assert_identical(results, step())


@pytest.mark.parametrize("seed", range(40))
def test_random_rotations_and_gates_give_the_same_bits(device, seed):
    dice = Dice(seed, device, 1_000_000 if device == "cuda" else 50_000)
    x, cos, sin, grad, options = dice.rotation()
    dims, activation = dice.choice([1, 2]), dice.choice([*ACTIVATIONS])
    *terms, weight, bias, grad_output, grad_summed = dice.gated_add()

    def add_norm(x, gate, residual, weight, bias):
        return modulated_norm(x, residual, gate, weight, bias, 0.1, 1.0, seed % 2 == 0, None)

    def norm_rope(x, weight):
        return normalize_and_rotate(x, cos, sin, dims, weight, 0.1, 0.0, *options.values())

    half = x.shape[-1] // 2
    for step in (
        (lambda x: rotate(x, cos, sin, *options.values()), [x], grad),
        (norm_rope, [x, torch.randn(x.shape[-dims:], dtype=cos.dtype, device=device)], grad),
        (functools.partial(torch_ops.act_and_mul, activation=activation), [x, grad], grad),
        (
            lambda x: act_and_mul_halves(x, activation, dims == 1),
            [x[..., : 2 * half]],
            x[..., :half],
        ),
        (gated_add, terms, grad_summed),
        (add_norm, [*terms, weight, bias], grad_output, grad_summed),
    ):
        results = with_grads(*step)
        with in_python():
            assert_identical(results, with_grads(*step))


@pytest.mark.parametrize("model", ["Flux", "Wan", "Llama", "Qwen3"])
def test_no_python_serves_the_rope_of_a_model(device, model):
    (x, cos, sin, grad), options = attention_operands(model, device, 5)
    flags = "interleaved" in options, "per_pair" in options, None
    with without_python():
        calls, _ = native_calls(
            lambda: with_grads(lambda x: rotate(x, cos, sin, *flags), [x], grad)
        )
    assert calls == {"rope": 2}


@pytest.mark.parametrize("model", ["Flux", "Wan", "Qwen3"])
def test_no_python_serves_the_query_norm_of_a_model(device, model):
    (x, cos, sin, grad), options = attention_operands(model, device, 5)
    dims = 2 if model == "Wan" else 1
    rest = 1e-6, 0.0, "interleaved" in options, "per_pair" in options, None

    def norm_rope(x, weight):
        return normalize_and_rotate(x, cos, sin, dims, weight, *rest)

    with without_python():
        with_grads(norm_rope, [x, x.new_ones(x.shape[-dims:])], grad)


@pytest.mark.parametrize("centered", [False, True], ids=["RMS", "layer"])
@pytest.mark.parametrize("terms", range(3), ids=["alone", "added", "gated"])
@pytest.mark.parametrize("dtypes", ["bbb", "bfb", "bff", "fff"])
def test_no_python_serves_a_modulation_and_nothing_copies_it(device, dtypes, terms, centered):
    """The letters are the dtypes of the input, the modulation and the residual."""
    of_input, of_modulation, of_residual = map(LETTERS.get, dtypes)
    x, residual, grad = (noise((3, 40, 256), d, device) for d in (of_input, of_residual, of_input))
    shift, scale, gate, *_ = noise((3, 6, 256), of_modulation, device).chunk(6, 1)
    tensors = [x, residual if terms else None, gate if terms == 2 else None, scale, shift]

    def step():
        return with_grads(
            lambda *t: modulated_norm(*t, 1e-6, 1.0, centered, None)[0], tensors, grad
        )

    with without_python(), profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    assert "aten::copy_" not in {event.name for event in profiler.events()}


def outcome(call):
    try:
        return call()
    except (RuntimeError, TypeError, IndexError) as error:
        return type(error), str(error)


def assert_same_outcome(call):
    actual = outcome(call)
    with in_python():
        expected = outcome(call)
    if isinstance(expected, list):
        assert_identical(actual, expected)
    else:
        assert actual == expected
    return isinstance(expected, list)


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"])
def test_every_mix_of_dtypes_gives_the_same_result_or_error(device, op, autocasts):
    adds, centered, served = op.startswith("add"), op.endswith("layer_norm"), 0
    values = torch.randn(5, 3, 8, device=device)
    for dtype, of_residual, of_weight, of_bias, out_dtype in itertools.product(
        DTYPES,
        DTYPES if adds else [None],
        [None, *DTYPES],
        [None, torch.float32, torch.bfloat16] if centered else [None],
        [None, *DTYPES],
    ):
        parts = (values[0], values[1], values[2, 0], values[3, 0])
        dtypes = dtype, of_residual, of_weight, of_bias
        operands = [kind and part.to(kind) for part, kind in zip(parts, dtypes, strict=True)]

        def norm(x, residual, weight, bias, out_dtype=out_dtype):
            arguments = *[x, residual][: 1 + adds], [8], *[weight, bias][: 1 + centered]
            with torch.autocast(device, enabled=autocasts):
                return getattr(torch_ops, op)(*arguments, out_dtype=out_dtype)

        grads = [values[4]] * (1 + adds)
        served += assert_same_outcome(lambda o=operands, g=grads: with_grads(norm, o, *g))
    assert served > 40


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b, dtype: torch_ops.rope(x, a, a, out_dtype=dtype) * b,
        lambda x, a, b, dtype: torch_ops.rms_norm_rope(x, a, a, 8, b[0], out_dtype=dtype),
        lambda x, a, b, dtype: torch_ops.add_layer_norm(x, a, 8, gate=b[0], out_dtype=dtype)[0],
        lambda x, a, b, dtype: gated_add(x, a[0], b),
        lambda x, a, b, dtype: torch_ops.act_and_mul(x, a) * b,
    ],
    ids=["rope", "rms_norm_rope", "add_layer_norm", "gated_add", "act_and_mul"],
)
def test_rope_and_the_gates_in_every_mix_of_dtypes(device, function, autocasts):
    values, served = torch.randn(4, 3, 8, device=device), 0
    for *dtypes, out_dtype in itertools.product(DTYPES, DTYPES, DTYPES, [None, *DTYPES[:2]]):
        x, *others = map(torch.Tensor.to, values, dtypes)

        def call(x, rest=(*others, out_dtype)):
            with torch.autocast(device, enabled=autocasts):
                return function(x, *rest)

        served += assert_same_outcome(lambda f=call, x=x: with_grads(f, [x], values[3]))
    assert served > 20


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *itertools.product([6, [5, 6], (4, 5, 6), (), (5,), (2, 3, 4, 5, 6, 7), 6.0, True], [{}]),
        *(((4,), {"dim": dim}) for dim in (1, -3, 0, 4, -5, 1.0, 2**70)),
        *(((6,), {"eps": eps}) for eps in (None, 0, -0.5, 1, 1e300, float("nan"), "1")),
        *(((6,), {"weight_offset": offset}) for offset in (1, float("inf"), None)),
        ((4, 5), {"dim": 1, "out_dtype": torch.int32}),
        ((6,), {"out_dtype": "float"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("op", [torch_ops.layer_norm, torch_ops.rms_norm])
def test_odd_arguments_give_the_same_result_or_error(device, op, shape, options):
    x = torch.randn(3, 4, 5, 6, device=device).contiguous(memory_format=torch.channels_last)
    assert_same_outcome(lambda: with_grads(lambda x: op(x, shape, **options), [x], x.cos()))


def test_odd_qparams_give_the_same_result_or_error(device):
    x, ones = torch.randn(3, 4, device=device), torch.ones(4, device=device)
    numbers = [0.1, 1, 0, -1, 1e-40, 1e39, 9, float("nan"), None, ones, ones[:1], ones.int()[0]]
    for scale, zero_point in itertools.product(numbers, numbers):

        def per_tensor(x, qparams=(scale, zero_point)):
            return torch_ops.fake_quantize_per_tensor_affine(x, *qparams, -8, 7)

        assert_same_outcome(lambda f=per_tensor: with_grads(f, [x], x))
    for axis, zero_point in itertools.product(range(-6, 3), (ones / 3, ones.int(), ones[:3], 0)):

        def per_channel(x, rest=(zero_point, axis)):
            return torch_ops.fake_quantize_per_channel_affine(x, ones / 7, *rest, -8, 7)

        assert_same_outcome(lambda f=per_channel: with_grads(f, [x], x))


@pytest.mark.parametrize("name", subjects.SUBJECTS)
@pytest.mark.parametrize("in_layer", ["forward", "backward"])
def test_a_checkpoint_may_be_recomputed_on_the_other_path(device, name, in_layer):
    model, x = subjects.in_a_network(name, device), torch.randn(SHAPE, device=device)
    expected = train(model, x)
    first, second = (contextlib.nullcontext, in_python)[:: 1 if in_layer == "forward" else -1]
    with first():
        output = checkpoint(model, x.requires_grad_(), use_reentrant=False)
    with second():
        grads = torch.autograd.grad(output, [x, *model.parameters()], output.detach().cos())
    assert_identical(grads, expected[1 : 1 + len(grads)])


@pytest.mark.parametrize("name", subjects.SUBJECTS)
def test_a_dispatch_mode_around_the_backward_pass_alone(device, name):
    module, x = subjects.build(name, device)[0], torch.randn(SHAPE, device=device)
    expected = subjects.step(module, x, module.parameters())
    output = module(x.requires_grad_())
    with FlopCounterMode(display=False):
        grads = torch.autograd.grad(output, [x, *module.parameters()], (x.detach() * 3).cos())
    assert_identical(grads, expected[1:])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_autograd_takes_every_node_in_one_graph(device, backend):
    names = ["layer_norm", "add_rms_norm", "per_tensor", "learned", "min_max", "float8"]
    names += ["gated add_layer_norm", "rms_norm_rope", "rope", "act_and_mul of halves", "gated_add"]
    model = subjects.build_together(names, device)[0]
    torch.compiler.reset()
    compiler = torch.compile(backend=backend, fullgraph=True)
    for rows in (4, 4, 3):
        x = torch.randn(rows, *SHAPE[1:], device=device, requires_grad=True)
        results = []
        for context in (contextlib.nullcontext(), compiled_autograd._enable(compiler)):
            loss = sum(output.sin().sum() for output in model(x))
            with context:
                loss.backward()
            results.append([x.grad, *(parameter.grad for parameter in model.parameters())])
            x.grad = model.zero_grad()
        subjects.assert_close(*results)


def test_a_node_is_named_and_a_second_backward_pass_is_refused(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    output = torch_ops.layer_norm(x, 8)
    assert output.grad_fn.name() == "TorchOpsNormBackward"
    torch.autograd.grad(output, x, x)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(output, x, x)


def test_a_long_chain_of_nodes_is_freed_without_recursion():
    hidden = torch.randn(1, 8, requires_grad=True)
    first = weakref.ref(hidden)
    for _ in range(100_000):
        hidden = torch_ops.layer_norm(hidden, 8)
    del hidden
    assert first() is None


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="this torch has no such hook"
)
def test_a_creation_hook_sees_the_node():
    x, seen = torch.randn(4, 8, requires_grad=True), []
    with torch.autograd.graph.node_creation_hook(seen.append):
        output = torch_ops.layer_norm(x, 8)
    assert seen.count(output.grad_fn) == 1


def test_a_sum_of_frozen_terms_needs_no_gradient(device):
    x, weight = torch.randn(4, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    output, summed = torch_ops.add_rms_norm(x, x, 8, weight)
    assert output.requires_grad and not summed.requires_grad


def test_an_error_in_a_python_backward_pass_keeps_its_type(device, monkeypatch):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    output = torch_ops.layer_norm(x, 8)
    monkeypatch.setattr("torch_ops._ops.norm.reference.norm_backward", lambda *_: {}["absent"])
    with pytest.raises(KeyError, match="absent"):
        torch.autograd.grad(output, x, x, create_graph=True)


def test_nothing_outlives_a_call_that_is_served_refused_or_never_differentiated(device):
    calls = [
        lambda x: torch_ops.add_layer_norm(x, x, 8)[1],
        lambda x: torch_ops.layer_norm(x, 8, x),
        lambda x: torch_ops.add_rms_norm(x, x, 8, gate=x[0])[1],
        lambda x: torch_ops.rms_norm_rope(x, x, x, 8),
        lambda x: torch_ops.rope(x, x[:3], x[:3]),
        lambda x: torch_ops.act_and_mul(x, x),
        lambda x: torch_ops.fake_quantize(x, x.abs(), 0, -8, 7),
        lambda x: torch_ops.dynamic_fake_quantize(x, schemes.MinMaxInt(group_size=4)),
        lambda x: torch_ops.dynamic_fake_quantize(x, schemes.SymmetricInt(group_size=3, eps=1)),
    ]
    for call in calls:
        x = torch.randn(4, 8, device=device, requires_grad=True)
        memory = weakref.ref(x.untyped_storage())
        with contextlib.suppress(RuntimeError):
            call(x)
        del x
        gc.collect()
        assert memory() is None
