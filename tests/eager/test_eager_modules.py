"""The layer serves an accelerated norm's call by itself, unless other code could change it."""

import copy
import itertools

import pytest
import subjects
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

import torch_ops
from torch_ops._accelerate.norms import Norm
from torch_ops._core import eager

pytestmark = pytest.mark.versioned


def of_timm(name):
    return lambda width: getattr(pytest.importorskip("timm.layers"), name)(width)


def of_transformers(model, name):
    path = f"transformers.models.{model}.modeling_{model}"
    return lambda width: getattr(pytest.importorskip(path), name)(width)


LLAMA = of_transformers("llama", "LlamaRMSNorm")


def stock_and_ours(make, x):
    stock = make(8).to(x.device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours = torch_ops.accelerate(copy.deepcopy(stock))
    ours(x)
    return stock, ours


@pytest.mark.parametrize(
    "make",
    [
        nn.LayerNorm,
        nn.RMSNorm,
        lambda width: nn.LayerNorm((3, width), eps=0.5, bias=False),
        lambda width: nn.RMSNorm(width, elementwise_affine=False),
        of_timm("LayerNorm"),
        of_timm("RmsNorm"),
        LLAMA,
        of_transformers("gemma", "GemmaRMSNorm"),
        of_transformers("olmo2", "Olmo2RMSNorm"),
        of_transformers("t5", "T5LayerNorm"),
    ],
)
def test_one_step_from_the_module_to_the_layer(device, make, monkeypatch):
    if eager.layer is eager.ABSENT:
        pytest.skip(f"the eager layer is not in use: {eager.problem}")
    x = torch.randn(2, 3, 8, device=device)
    stock, ours = stock_and_ours(make, x)
    monkeypatch.setattr(Norm, "run", None)
    subjects.assert_close(*(subjects.step(m, x, m.parameters()) for m in (ours, stock)))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class DoublingDict(dict):
    def __getitem__(self, name):
        return 2 * super().__getitem__(name)


def doubling(function):
    return lambda *args: 2 * function(*args)


def double_first(_, values, *__):
    return (2 * values[0],)


def with_class(module, **members):
    module.__class__ = type("Changed", (type(module),), members)


def doubling_eps(module, name):
    return 2.0 if name == "eps" else object.__getattribute__(module, name)


CHANGES = {
    "eps": lambda m: setattr(m, "eps", 2.0),
    "weight": lambda m: setattr(m, "weight", nn.Parameter(2 * m.weight)),
    "weight as an attribute": lambda m: vars(m).update(weight=2 * m.weight),
    "parametrization": lambda m: parametrize.register_parametrization(m, "weight", Doubled()),
    "parameter dict": lambda m: vars(m).update(_parameters=DoublingDict(m._parameters)),
    "wrapper": lambda m: setattr(m, "forward", doubling(m.forward)),
    "class forward": lambda m: with_class(m, forward=doubling(nn.LayerNorm.forward)),
    "class call": lambda m: with_class(m, _call_impl=doubling(nn.Module._call_impl)),
    "getattr": lambda m: with_class(m, __getattr__=doubling(nn.Module.__getattr__)),
    "getattribute": lambda m: with_class(m, __getattribute__=doubling_eps),
    "property": lambda m: with_class(m, eps=property(lambda _: 2.0)),
    "hook": lambda m: m.register_forward_hook(lambda _, __, output: 2 * output),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: args[0] ** 2),
    "backward hook": lambda m: m.register_full_backward_hook(double_first),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(double_first),
}


def assert_follows(stock, ours, x, before):
    expected = subjects.step(stock, x, [])
    assert not all(map(torch.allclose, expected, before))
    for _ in range(2):  # the first call after a change takes another path
        subjects.assert_close(subjects.step(ours, x, []), expected)


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_the_module_counts(device, change):
    x = torch.randn(2, 3, 8, device=device)
    stock, ours = stock_and_ours(nn.LayerNorm, x)
    before = subjects.step(stock, x, [])
    for module in (stock, ours):
        CHANGES[change](module)
    assert_follows(stock, ours, x, before)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "variance_epsilon", 2.0),
        lambda m: setattr(m, "weight", nn.Parameter(m.weight[:1].clone())),
        lambda m: setattr(m, "weight", nn.Parameter(2 * m.weight.expand(3, 8))),
        lambda m: setattr(m, "weight", nn.Parameter(2 * m.weight.double())),
    ],
)
def test_a_later_change_to_a_handwritten_norm_counts(device, change):
    x = torch.randn(2, 3, 8, device=device)
    stock, ours = stock_and_ours(LLAMA, x)
    for module in (stock, ours):
        change(module)
    torch.testing.assert_close(ours(x), stock(x), rtol=1e-5, atol=1e-5)


def test_a_handwritten_norm_keeps_its_dtype_and_strides_under_autocast(device):
    x = torch.randn(8, 3, 2, device=device).permute(2, 1, 0)
    stock, ours = stock_and_ours(LLAMA, x)
    for of_input, of_weight in itertools.product((torch.float32, torch.bfloat16), repeat=2):
        with torch.autocast(device, torch.bfloat16):
            actual, expected = (m.to(of_weight)(x.to(of_input)) for m in (ours, stock))
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


def test_a_second_accelerate_changes_the_precision(device):
    x = torch.randn(2, 3, 8, device=device)
    ours = stock_and_ours(nn.LayerNorm, x)[1]
    for low_precision, dtype in [(True, torch.bfloat16), (False, torch.float32)] * 2:
        torch_ops.accelerate(ours, low_precision_norms=low_precision)
        with torch.autocast(device, torch.bfloat16):
            assert [ours(x).dtype for _ in range(2)] == [dtype] * 2


@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        ("forward", lambda _, __, output: 2 * output),
        ("forward_pre", lambda _, args: args[0] ** 2),
        ("full_backward", double_first),
        ("full_backward_pre", double_first),
    ],
)
def test_a_global_hook_counts(device, kind, hook, monkeypatch):
    # Torch leaves this flag set after a hook has been removed.
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)
    x = torch.randn(2, 3, 8, device=device)
    stock, ours = stock_and_ours(nn.LayerNorm, x)
    before = subjects.step(stock, x, [])
    with getattr(torch_module, f"register_module_{kind}_hook")(hook):
        assert_follows(stock, ours, x, before)
