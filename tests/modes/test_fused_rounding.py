"""Checks that the quantizers' references round in the same way when Inductor compiles them.

Inductor computes 16-bit ops in float32, and drops the casts between ops that it fuses.
"""

import copy

import pytest
import torch
from dynamic_helpers import noise
from helpers import assert_same_bits
from subjects import Call
from torch.ao import quantization as ao
from torch.utils._pytree import tree_map_only

import torch_ops
from torch_ops import qat, schemes
from torch_ops._ops.quant import precision
from torch_ops._ops.quant.dynamic import op, reference
from torch_ops._ops.quant.dynamic.spec import GIVEN
from torch_ops._ops.quant.static import observer_reference
from torch_ops._ops.quant.static.options import Observation
from torch_ops._torch_ao import observers, observing
from torch_ops.qat.recipes import NAMED

pytestmark = pytest.mark.usefixtures("fresh_compiler")

HALVES = [torch.bfloat16, torch.float16]


def around_every_boundary(dtype, device):
    """Returns every number of the dtype, every tie between two, and their float32 neighbours."""
    numbers = torch.arange(2**15, dtype=torch.int16).view(dtype).double()
    numbers = numbers[numbers.isfinite()]
    following = torch.cat([numbers[1:], 2 * numbers[-1:] - numbers[-2:-1]])
    x = torch.cat([numbers, (numbers + following) / 2]).float()
    extremes = torch.tensor([torch.finfo(torch.float32).max, torch.inf, torch.nan])
    x = torch.cat([x, x.nextafter(2 * x + 1), x.nextafter(-x), extremes])
    return torch.cat([x, -x]).to(device)


def test_a_fused_cast_rounds_every_number_as_an_eager_one(device):
    def there_and_back(*tensors):
        return [precision.cast(x, dtype).float() for x, dtype in zip(tensors, HALVES, strict=True)]

    inputs = [around_every_boundary(dtype, device) for dtype in HALVES]
    results = torch.compile(there_and_back, fullgraph=True)(*inputs)
    for actual, x, dtype in zip(results, inputs, HALVES, strict=True):
        assert_same_bits(actual, x.to(dtype).float())


@pytest.mark.parametrize("scheme", [schemes.SymmetricInt(4), schemes.MinMaxInt(group_size=16)])
@pytest.mark.parametrize("dtype", HALVES)
def test_an_exported_program_keeps_its_gradient(device, dtype, scheme):
    x = noise((8, 32), dtype, device)
    spec, leaf = scheme._spec(), x.clone().requires_grad_()
    primitives = Call(lambda x: reference.fake_quantize(x, spec))
    exported = torch.export.export(primitives, (x,)).module()
    grads = [torch.autograd.grad(run(leaf), leaf, x.cos())[0] for run in (exported, primitives)]
    assert torch.equal(*grads)


class Each(torch.nn.Module):
    """Calls each member on its own input. The cast to float32 lets Inductor drop a final cast."""

    def __init__(self, members):
        super().__init__()
        self.members = torch.nn.ModuleList(members)

    def forward(self, *inputs):
        return [member(x).float() for member, x in zip(self.members, inputs, strict=True)]


def assert_compiles_to_the_same_bits(cases, folder):
    """Compares AOTInductor with eager mode. `cases` maps each name to a module and its input."""
    model, inputs = Each([case[0] for case in cases.values()]), [c[1] for c in cases.values()]
    with torch.no_grad():
        expected = copy.deepcopy(model)(*inputs)
        program = torch.export.export(model, tuple(inputs))
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(call, "namespace", "aten") for call in calls} == {"aten"}
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    actual = torch._inductor.aoti_load_package(path)(*inputs)
    named = zip(cases, actual, expected, strict=True)
    assert [name for name, ours, eager in named if not torch.equal(ours, eager)] == []


def recipe_case(name, dtype, device, width=32):
    """Returns a prepared layer and a diagonal input, for which the order of sums cannot matter."""
    layer = qat.prepare(torch.nn.Linear(width, width, bias=False, device=device, dtype=dtype), name)
    x = torch.eye(width, device=device, dtype=dtype)
    if NAMED[name].activations is not None:
        x = x * noise((width, 1), dtype, device)
    layer(x)
    return layer.eval(), x


def scheme_case(scheme, dtype, device):
    return torch_ops.nn.DynamicFakeQuantize(scheme), noise((64, 32), dtype, device)


def after_a_cast(function, dtype, device):
    """Puts a cast to `dtype` before the function, as autocast does, for Inductor to fuse too."""
    return Call(lambda x: function(x.to(dtype))), noise((64, 32), torch.float32, device)


def through_codes(scheme, x):
    return torch_ops.quantize(x, scheme).dequantize()


def test_aot_inductor_gives_the_eager_bits(device, tmp_path):
    recipes = {"w4a16": torch.float32, "fp8": torch.float32, "q4_0": torch.float32}
    cases = {name: recipe_case(name, dtype, device) for name, dtype in recipes.items()}
    cases["int8"] = scheme_case(schemes.SymmetricInt(8, scale_dtype=None), torch.bfloat16, device)
    cases["min-max"] = scheme_case(schemes.MinMaxInt(group_size=16), torch.float16, device)
    assert_compiles_to_the_same_bits(cases, tmp_path)


class InFloat32(torch.fx.Interpreter):
    """Runs a graph with its 16-bit casts dropped, as Inductor may, without waiting to compile."""

    def run_node(self, node):
        result = super().run_node(node)
        return result.float() if getattr(result, "dtype", None) in HALVES else result

    def call_function(self, target, args, kwargs):
        if "_assert" in str(target):
            return None
        widened = tree_map_only(
            torch.dtype, lambda dtype: torch.float32 if dtype in HALVES else dtype, (args, kwargs)
        )
        return super().call_function(target, *widened)


def assert_needs_no_cast(module, x, rounds_result=False):
    with torch.no_grad():
        expected = module(x)
        exported = torch.export.export(module, (x,)).module(check_guards=False)
        assert_same_bits(exported(x), expected)
        actual = InFloat32(exported).run(x)
    actual = actual.to(expected.dtype) if rounds_result else actual
    assert_same_bits(actual.float(), expected.float())


each_dtype = pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
SCHEMES = [
    *(
        kind(bits, group_size=16, scale_dtype=scale_dtype, eps=2e-5, **options)
        for kind, bits, options in [
            (schemes.AsymmetricInt, 8, {}),
            (schemes.SymmetricInt, 8, {}),
            (schemes.SymmetricInt, 4, {"narrow_range": True}),
        ]
        for scale_dtype in (None, torch.float32, *HALVES)
    ),
    schemes.MinMaxInt(group_size=16),
    schemes.Float8(),
    schemes.Float8("e5m2", min_amax=0.3, max_amax=2.1),
    schemes.Float8(block=(16, 16)),
    schemes.Float8ThenInt4(group_size=16),
    schemes.NVFP4(),
    schemes.NVFP4(convention="torchao"),
    schemes.MX(),
    schemes.MX("e4m3", scale_rounding="rceil"),
    schemes.Q4_0(),
    schemes.SymmetricInt(8, narrow_range=True, convention="vllm"),
    schemes.Float8(group_size=16, convention="deepgemm"),
    schemes.SymmetricInt(4, group_size=32, scale_dtype=torch.bfloat16, search=True),
]


@each_dtype
@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_every_scheme(device, scheme, dtype):
    def both_ways(x):
        return torch.stack([torch_ops.dynamic_fake_quantize(x, scheme), through_codes(scheme, x)])

    assert_needs_no_cast(*after_a_cast(both_ways, dtype, device))


@each_dtype
@pytest.mark.parametrize("name", NAMED)
def test_every_recipe(device, name, dtype):
    assert_needs_no_cast(*recipe_case(name, dtype, device, 128), rounds_result=True)


@each_dtype
@pytest.mark.parametrize("kind", [schemes.AsymmetricInt, schemes.Float8])
def test_a_given_amax(device, kind, dtype):
    def run(x):
        amax = precision.rounded(x).float().abs().amax() * 0.7
        return torch_ops.dynamic_fake_quantize(x, kind(per_tensor=True), amax=amax)

    assert_needs_no_cast(*after_a_cast(run, dtype, device))


@each_dtype
def test_given_scales_and_zero_points(device, dtype):
    spec = schemes.AsymmetricInt(8)._spec()._replace(scale_rule=GIVEN)

    def run(x):
        size = precision.rounded(x).float().abs().amax(-1, keepdim=True)
        return op.fake_quantize(x, spec, (size / 99).to(dtype), (size * 1.7).to(dtype))

    assert_needs_no_cast(*after_a_cast(run, dtype, device))


@each_dtype
@pytest.mark.parametrize("convention", ["torch", "onnx", "megengine"])
def test_static_quantization(device, convention, dtype):
    def run(x):
        scale = (precision.rounded(x).float().abs().amax(-1, keepdim=True) / 99).to(dtype)
        return torch_ops.fake_quantize(x, scale, 3, -128, 127, convention=convention)

    assert_needs_no_cast(*after_a_cast(run, dtype, device))


@each_dtype
@pytest.mark.parametrize("qscheme", [torch.per_channel_affine, torch.per_channel_symmetric])
def test_an_observers_step(device, qscheme, dtype):
    observer = ao.MovingAveragePerChannelMinMaxObserver
    module = torch_ops.nn.FakeQuantize(observer, averaging_constant=0.3, qscheme=qscheme)
    module.to(device, dtype)(noise((64, 32), dtype, device))

    def step(x):
        copied = observing._make_step(module, 0, rule, module.observer_enabled)
        copied = Observation(*copied[:3], *(t.clone() for t in copied.state), *copied[7:])
        observer_reference.observe(x, copied)
        return torch.stack([tensor.float() for tensor in copied.state])

    rule = observers.qparams_rule(module.activation_post_process)
    assert_needs_no_cast(*after_a_cast(step, dtype, device))
