"""`accelerate` on modules that a user has written, one for each way to spell a pattern."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate_helpers import randomized
from helpers import native_calls
from pattern_census import error
from torch import nn

import torch_ops
from torch_ops._accelerate.fusion.operands import SMALLEST_COMPILED
from torch_ops._accelerate.fusion.values import Pattern

BATCH, TOKENS, HEADS, HEAD = 3, 37, 5, 24
WIDTH = HEADS * HEAD


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def apply_rope(q, k, cos, sin):
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def modulate(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


class Base(nn.Module):
    """Its subclasses take two sequences and a condition for each sample."""

    def __init__(self):
        super().__init__()
        self.layer, self.rms = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
        self.bare = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.head, self.ours = nn.RMSNorm(HEAD, eps=1e-5), torch_ops.nn.LayerNorm(WIDTH)
        self.group, self.gamma = nn.GroupNorm(1, TOKENS), nn.Parameter(torch.ones(WIDTH))
        self.silu, self.gelu, self.in_place = nn.SiLU(), nn.GELU("tanh"), nn.SiLU(inplace=True)
        self.identity = nn.Identity()
        self.register_buffer("cos", torch.randn(TOKENS, HEAD))
        self.register_buffer("sin", torch.randn(TOKENS, HEAD))


class AddNorm(Base):
    fusions, ops = ["add and norm"], {"norm": 1}

    def forward(self, x, y, c):
        x = x + y
        return x + self.rms(x).tanh()


class AddOurNorm(Base):
    fusions, ops = ["add and norm"], {"norm": 1}

    def forward(self, x, y, c):
        return self.ours(x + y)


class LayerScale(Base):
    fusions, ops = ["add and norm", "gated add"], {"gated_add_norm": 1, "gated_add": 1}

    def forward(self, x, y, c):
        x = x + self.gamma * y
        return x + self.layer(x).tanh() * self.gamma


class Modulated(Base):
    fusions, ops = ["modulated norm"], {"norm": 1}

    def forward(self, x, y, c):
        scale, shift, _ = c[:, None].chunk(3, dim=-1)
        return self.bare(x) * (1 + scale) + shift


class ModulatedWithWeights(Base):
    fusions, ops = ["modulated norm"], {"norm": 2}

    def forward(self, x, y, c):
        scale, shift, _ = c[:, None].chunk(3, dim=-1)
        return torch.cat([shift + (scale + 1.0) * self.layer(x), self.rms(y) * (1 + scale) + shift])


class ModulatedByFunction(Base):
    fusions, ops = ["modulated norm"], {"norm": 1}

    def forward(self, x, y, c):
        scale, shift, _ = c.chunk(3, dim=-1)
        return modulate(self.bare(x), shift, scale)


class InFloat32(Base):
    fusions, ops = ["add and norm", "modulated norm"], {"gated_add_norm": 1}

    def forward(self, x, y, c):
        wide = torch.promote_types(x.dtype, torch.float32)
        scale, shift, gate = c[:, None].to(wide).chunk(3, dim=-1)
        x = (x.to(wide) + y * gate).type_as(x)
        return (self.bare(x.to(wide)) * (1 + scale) + shift).type_as(x) - x


class SwiGLU(Base):
    fusions, ops = ["gated activation"], {"act_and_mul": 2}

    def forward(self, x, y, c):
        return self.silu(x) * y - y * F.gelu(x, approximate="none")


class FusedProjection(Base):
    fusions, ops = ["gated activation"], {"act_and_mul": 1}

    def forward(self, x, y, c):
        up, gate = (x - y).chunk(2, dim=-1)
        return up * self.gelu(gate)


def swish(x):
    return x * torch.sigmoid(x)


class WrittenOut(Base):
    fusions, ops = ["gated activation", "written-out activation"], {"act_and_mul": 1}

    def forward(self, x, y, c):
        return swish(swish(x) * y)


class GroupNormSiLU(Base):
    fusions, ops = ["group norm and SiLU"], {}

    def forward(self, x, y, c):
        h = self.group(x)
        self.in_place(h)
        return F.silu(self.group(y)) - h


class Rope(Base):
    fusions, ops = ["rope"], {"rope": 1}

    def forward(self, x, y, c):
        x = x.view(BATCH, TOKENS, HEADS, HEAD).transpose(1, 2)
        return x * self.cos + rotate_half(x) * self.sin


class HeadNormRope(Base):
    fusions, ops = ["norm and rope"], {"rms_norm_rope": 2}

    def forward(self, x, y, c):
        q = self.head(x.view(BATCH, TOKENS, HEADS, HEAD)).transpose(1, 2)
        k = self.rms(y).view(BATCH, TOKENS, HEADS, HEAD).permute(0, 2, 1, 3)
        q, k = apply_rope(q, k, self.cos, self.sin)
        return q - k


CASES = [
    *(AddNorm, AddOurNorm, LayerScale, Modulated, ModulatedWithWeights, ModulatedByFunction),
    *(InFloat32, SwiGLU, FusedProjection, WrittenOut, GroupNormSiLU, Rope, HeadNormRope),
]


def inputs(device="cpu", dtype=torch.float32):
    shapes = (BATCH, TOKENS, WIDTH), (BATCH, TOKENS, WIDTH), (BATCH, 3 * WIDTH)
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def step(module, operands, call=None):
    """Returns the output and every gradient that there is."""
    output = (module if call is None else call)(*operands)
    grad = torch.arange(output.numel(), device=output.device).cos().view(output.shape).bfloat16()
    leaves = [*operands, *module.parameters()]
    grads = torch.autograd.grad(output, leaves, grad.to(output.dtype), allow_unused=True)
    return [output, *(grad for grad in grads if grad is not None)]


def assert_like_stock(module, operands, tolerance=1e-5):
    ours = torch_ops.accelerate(copy.deepcopy(module))
    for found, stock in zip(step(ours, operands), step(module, operands), strict=True):
        assert found.dtype is stock.dtype and error(found, stock) <= tolerance
    assert ours(*operands).stride() == module(*operands).stride()
    return torch_ops.report(ours)


@pytest.mark.parametrize("kind", CASES)
def test_a_pattern_runs_on_its_kernel_and_matches_float64(device, dtype, kind):
    module, operands = randomized(kind()).to(device, dtype), inputs(device, dtype)
    exact = step(
        copy.deepcopy(module).double(), [x.detach().double().requires_grad_() for x in operands]
    )
    stock = module(*operands)
    torch_ops.accelerate(module)(*operands)
    calls, output = native_calls(lambda: module(*operands))
    assert torch_ops.report(module).fused == {"": kind.fusions}
    # On CUDA, a first call may only ask for the size of a workspace.
    assert all(n <= calls[op] <= n * (1 + output.is_cuda) for op, n in kind.ops.items()), calls
    assert (output.dtype, output.stride()) == (stock.dtype, stock.stride())
    for found, expected in zip(step(module, operands), exact, strict=True):
        assert error(found, expected) <= 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("kind", CASES)
def test_results_keep_their_dtypes_under_autocast(device, kind):
    x, y, c = inputs(device)
    operands = [x, *(t.detach().bfloat16().requires_grad_() for t in (y, c))]
    with torch.autocast(device, torch.bfloat16):
        assert_like_stock(randomized(kind()).to(device), operands, tolerance=0.02)


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("transposed", [0, 1])
def test_results_keep_their_strides(kind, transposed):
    operands = inputs()
    operands[transposed] = torch.randn(TOKENS, BATCH, WIDTH).transpose(0, 1).requires_grad_()
    assert_like_stock(randomized(kind()), operands)


@pytest.mark.parametrize("kind", CASES)
def test_second_derivatives(kind):
    module, (x, y, c) = randomized(kind()).double(), inputs(dtype=torch.float64)

    def curvature():
        (slope,) = torch.autograd.grad(module(x, y, c).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    expected = curvature()
    torch_ops.accelerate(module)
    torch.testing.assert_close(curvature(), expected)


@pytest.mark.versioned
@pytest.mark.parametrize("kind", CASES)
def test_only_some_patterns_stay_on_the_kernels_when_compiled(
    device, kind, compiled_norms_of_any_size
):
    module, operands = randomized(kind()).to(device), inputs(device)
    expected = step(module, operands)
    compiled = torch.compile(torch_ops.accelerate(module), fullgraph=True, backend="aot_eager")
    step(module, operands, compiled)
    calls, results = native_calls(lambda: step(module, operands, compiled))
    kept = {"modulated norm", "norm and rope", "group norm and SiLU"}
    assert bool(calls) == bool(kept & {*kind.fusions})
    assert all(error(*pair) < 1e-5 for pair in zip(results, expected, strict=True))


@pytest.mark.versioned
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", [Modulated, ModulatedByFunction, InFloat32, HeadNormRope])
def test_a_small_fused_norm_is_left_to_the_compiler(kind, dynamic, fresh_compiler):
    module, operands = randomized(kind()).bfloat16(), inputs(dtype=torch.bfloat16)
    expected = module(*operands)
    torch_ops.accelerate(module).compile(fullgraph=True, backend="aot_eager", dynamic=dynamic)
    calls, output = native_calls(lambda: module(*operands))
    assert not calls and torch.equal(output, expected)


@pytest.mark.versioned
@pytest.mark.parametrize(
    ("kind", "other"),
    [(InFloat32, Pattern.NORM_ROPE), (HeadNormRope, Pattern.MODULATED_NORM)],
)
def test_each_compiled_pattern_has_a_limit_of_its_own(kind, other, monkeypatch, fresh_compiler):
    monkeypatch.setitem(SMALLEST_COMPILED, other, 0)
    module, operands = randomized(kind()).bfloat16(), inputs(dtype=torch.bfloat16)
    expected = module(*operands)
    torch_ops.accelerate(module).compile(fullgraph=True, backend="aot_eager")
    calls, output = native_calls(lambda: module(*operands))
    assert not calls and torch.equal(output, expected)


@pytest.mark.versioned
@pytest.mark.parametrize("kind", CASES)
def test_export_and_torch_func_get_the_stock_ops(kind):
    module, operands = randomized(kind()), [x.detach() for x in inputs()]
    expected = module(*operands)
    torch_ops.accelerate(module)
    for strict in (False, True):
        program = torch.export.export(module, tuple(operands), strict=strict)
        assert "torch_ops" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
        torch.testing.assert_close(program.module()(*operands), expected)
    torch.testing.assert_close(torch.func.vjp(module, *operands)[0], expected)


class ChangesAnOperand(Base):
    def forward(self, x, y, c):
        y = y.clone()
        total = x + y
        y.mul_(2)
        return self.rms(total) + y


class ChangesAView(Base):
    def forward(self, x, y, c):
        y = y.clone()
        first = y[0]
        total = x + y
        self.in_place(first)
        return self.rms(total) + y


class ChangesAnItem(Base):
    def forward(self, x, y, c):
        y = y.clone()
        total = x + y
        y[0] = 1
        return self.rms(total) + y


class AddsInPlace(Base):
    def forward(self, x, y, c):
        total = x + y
        alias = total
        alias += y
        return self.rms(total)


class LeavesNoGrad(Base):
    def forward(self, x, y, c):
        with torch.no_grad():
            total = x + y
        return self.rms(total) + x


class DifferentiatesTheSum(Base):
    def forward(self, x, y, c):
        total = x + y
        output = self.rms(total)
        return torch.autograd.grad(output.sin().sum(), total, create_graph=True)[0]


class ClosesOverTheSum(Base):
    def forward(self, x, y, c):
        total = x + y
        return self.rms(total) + sum(total * i for i in range(3))


class ReadsItsVariables(Base):
    def forward(self, x, y, c):
        total = x + y
        return self.rms(total) + locals()["total"]


class UsesEveryStep(Base):
    def forward(self, x, y, c):
        scale = 1 + c[:, None, :WIDTH]
        normed = self.layer(x)
        scaled = normed * scale
        activated = self.silu(y)
        return (scaled + scale) + (activated * x) + normed + scaled + activated


class Broadcasts(Base):
    def forward(self, x, y, c):
        return self.rms(x + y[:1]) * (1 + y) + self.silu(x) * y[:, :1] + x * c[:, None, :1]


class ChangesAnAlias(Base):
    def forward(self, x, y, c):
        y = y.clone()
        alias = self.identity(y)
        total = x + y
        F.relu(alias, True)
        return self.rms(total) + y


class ChangesItsState(Base):
    def reset(self):
        self.state.zero_()

    def forward(self, x, y, c):
        self.state = y.detach().clone()
        total = x + self.state
        self.reset()
        return self.rms(total)


class ActivatesInPlace(Base):
    def forward(self, x, y, c):
        x = x.detach().clone()
        first = self.silu(x)
        second = self.in_place(x)
        return first * y + second


class SwitchesGradMode(Base):
    def forward(self, x, y, c):
        total = x + y
        torch.set_grad_enabled(False)
        normed = self.rms(total)
        torch.set_grad_enabled(True)
        return total + normed


class HidesAGlobal(Base):
    def modulate(self, x, c):
        return modulate(self.layer(x), c[:, :WIDTH], c[:, -WIDTH:])

    def forward(self, x, y, c):
        return self.modulate(x, c)


class Divides(Base):
    one, two = 1.0, 2

    def forward(self, x, y, c):
        normed = self.rms(x + y)
        return ((x + normed) / self.one).mul_(3) + (y - normed) / self.two


class Loops(Base):
    def forward(self, x, y, c):
        for index in range(3):
            x = x + y
            if index == 1:
                continue
            y = self.rms(x)
        return x + y


@pytest.mark.parametrize(
    "kind",
    [
        *(ChangesAnOperand, ChangesAView, ChangesAnItem, AddsInPlace, LeavesNoGrad, Loops),
        *(DifferentiatesTheSum, ClosesOverTheSum, ReadsItsVariables, UsesEveryStep, Broadcasts),
        *(ChangesAnAlias, ChangesItsState, ActivatesInPlace, SwitchesGradMode, HidesAGlobal),
        Divides,
    ],
)
def test_code_that_could_tell_a_deferred_value_gets_the_stock_results(kind):
    assert_like_stock(randomized(kind()), inputs())


@pytest.mark.versioned
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_trace_is_the_same_each_time():
    class Outer(nn.Module):
        def forward(self, *operands):
            return self.inner(*operands)

    model, operands = Outer(), tuple(x.detach() for x in inputs())
    model.inner = AddNorm()
    traced = torch.jit.trace(torch_ops.accelerate(model), operands, check_trace=True)
    torch.testing.assert_close(traced(*operands), model(*operands))


def test_code_that_is_reloaded_in_place_is_followed(monkeypatch):
    module, operands = torch_ops.accelerate(AddNorm()), inputs()
    module(*operands)
    monkeypatch.setattr(AddNorm.forward, "__code__", AddOurNorm.forward.__code__)
    torch.testing.assert_close(module(*operands), AddOurNorm()(*operands))


class KeepsAnAlias(Base):
    def forward(self, x, y, c):
        y = y.clone()
        h = x + y
        for _ in range(2):
            earlier = h
            h = earlier.cos() + y
            kept = h
            h = x + y
            normed = self.layer(h)
            torch.Tensor.mul_(y, 2)
            h = kept + normed
        return h


def test_only_the_aliases_of_a_normalized_sum_count_as_computed():
    assert_like_stock(randomized(KeepsAnAlias()), inputs())


@pytest.mark.versioned
def test_a_block_that_has_run_notices_hooks_and_a_new_forward(monkeypatch):
    module, operands, seen = torch_ops.accelerate(Gated(nn.SiLU())), inputs(), []
    module(*operands)
    for register in (module.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda called, *_: seen.append(called)):
            module(*operands)
    assert seen.count(module) == 2
    monkeypatch.setattr(Gated, "forward", lambda self, x, y, c: c)
    assert module(*operands) is operands[2]


def test_a_norm_with_a_call_of_its_own_is_called():
    class Doubled(nn.RMSNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    module = AddNorm()
    module.rms = Doubled(WIDTH)
    assert not assert_like_stock(module, inputs()).fused


def test_an_error_names_the_line_of_the_model():
    module, (x, y, c) = torch_ops.accelerate(AddNorm()), inputs()
    with pytest.raises(RuntimeError, match="size of tensor") as caught:
        module(x, y[..., 1:], c)
    assert "x = x + y" in [str(entry.statement).strip() for entry in caught.traceback]


def test_a_sequential_fuses_its_group_norm_and_silu():
    model = nn.Sequential(
        nn.Conv1d(TOKENS, 6, 1), nn.GroupNorm(2, 6), nn.SiLU(), nn.Conv1d(6, 2, 1)
    )
    assert assert_like_stock(randomized(model), inputs()[:1], 1e-4).fused == {
        "": ["group norm and SiLU"]
    }


def test_nothing_random_is_tried():
    models = [nn.Sequential(nn.GroupNorm(1, 2), nn.Dropout(), nn.SiLU()), Gated(nn.RReLU())]
    state = torch.get_rng_state()
    assert not any(torch_ops.report(torch_ops.accelerate(model)).fused for model in models)
    assert torch.equal(state, torch.get_rng_state())


class Clipped(nn.SiLU):
    def forward(self, x):
        return super().forward(x).clamp(max=1000)


class Straight(nn.SiLU):
    def forward(self, x):
        return x + (super().forward(x) - x).detach()


class Recording(nn.SiLU):
    def forward(self, x):
        self.last = F.silu(x)
        return self.last


class Swish(nn.Module):
    beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


class SteepSwish(Swish):
    beta = 1.702


class Gated(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x, y, c):
        return self.act(x) * y


@pytest.mark.parametrize(
    "act", [Clipped(), Straight(), Recording(), nn.ReLU(), nn.Mish()], ids=repr
)
def test_an_activation_with_another_formula_is_left_alone(act):
    report = assert_like_stock(Gated(act), inputs())
    assert not report.fused and report.unfused == {"": "there is no kernel for its activation"}


def test_an_activation_that_is_changed_later_is_verified_again():
    module, operands = torch_ops.accelerate(Gated(nn.GELU())), inputs()
    for act in (nn.GELU("tanh"), nn.ReLU(), Swish(), SteepSwish(), nn.SiLU()):
        module.act = act
        torch.testing.assert_close(module(*operands), act(operands[0]) * operands[1])


class Activating(Gated):
    def forward(self, x, y, c):
        return self.act(x)


@pytest.mark.parametrize(
    ("act", "is_one_op"), [(Swish(), True), (SteepSwish(), False), (Straight(), False)], ids=repr
)
def test_a_written_out_activation_runs_as_one_op_while_nobody_watches_it(act, is_one_op):
    module, operands, seen = Activating(copy.deepcopy(act)), inputs(), []
    assert bool(assert_like_stock(module, operands).fused) == is_one_op
    output = torch_ops.accelerate(module)(*operands)
    assert (output.grad_fn.name() == "SiluBackward0") == is_one_op
    module.act.register_forward_hook(lambda *call: seen.append(call[-1]))
    assert module(*operands) is seen[0]


def test_a_module_without_source_keeps_its_norms_accelerated():
    scope = {}
    exec("def forward(self, x, y, c): return self.rms(x + y)", scope)
    report = assert_like_stock(type("Typed", (Base,), {"forward": scope["forward"]})(), inputs())
    assert "rms" in report.accelerated
    assert report.unfused == {"": "the source of its forward cannot be read"}


def test_a_source_that_was_edited_after_the_import_is_not_used(tmp_path, monkeypatch):
    source = "from torch import nn\nclass M(nn.Module):\n def forward(s, x): return s.n(x + x)\n"
    (path := tmp_path / "edited_model.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("edited_model").M()
    module.n = nn.LayerNorm(WIDTH)
    path.write_text(source.replace("x + x", "x + x.exp()"))
    assert not assert_like_stock(module, inputs()[:1], 1e-4).fused
