"""What `accelerate` and `restore` change in a model, and all that they leave as it is."""

import copy
import functools
import inspect
import io
import logging
import pickle

import pytest
import torch
from accelerate_helpers import build, norms_on_kernels
from helpers import native_calls, needs_torchscript, run_python, with_grads
from subjects import ChannelNorm, assert_close, step
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.ao import quantization as ao
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.nn.utils import parametrize

import torch_ops
from torch_ops import accelerate, report, restore


def test_it_changes_nothing_but_the_kernels(device):
    model, x = build(device), torch.randn(3, 8, device=device)
    expected = step(model, x, model.parameters())

    def describe():
        identities = [id(thing) for thing in (*model.modules(), *model.parameters())]
        signature = inspect.signature(model[1].forward)
        return (
            identities,
            [type(m) for m in model],
            list(model.state_dict()),
            repr(model),
            signature,
        )

    before = describe()
    assert accelerate(model) is model
    assert describe() == before
    assert norms_on_kernels(model, device) == 3
    assert_close(step(model, x, model.parameters()), expected)
    assert_close(model[1](input=x), model[1](x))
    with pytest.raises(TypeError, match="unexpected keyword argument"):
        model[1](other=x)


def test_a_second_call_changes_nothing_and_restore_undoes_both():
    model = build()
    attributes = [list(vars(module)) for module in model]
    assert norms_on_kernels(accelerate(accelerate(model))) == 3
    assert restore(restore(model)) is model
    assert norms_on_kernels(model) == 0
    assert [list(vars(module)) for module in model] == attributes
    assert b"torch_ops" not in pickle.dumps(model)


def test_hooks_run_once():
    model, seen = build(), []
    model[1].register_forward_pre_hook(lambda *_: seen.append("before"))
    accelerate(model)
    model[1].register_forward_hook(lambda *_: seen.append("after"))
    model[1].register_full_backward_hook(lambda *_: seen.append("backward"))
    model(torch.randn(3, 8)).sum().backward()
    assert seen == ["before", "after", "backward"]


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def as_a_replica(model):
    """Makes the copy that DataParallel makes for each GPU."""
    replicas = [module._replicate_for_data_parallel() for module in model]
    for replica, module in zip(replicas, model, strict=True):
        for name, parameter in module._parameters.items():
            setattr(replica, name, parameter if parameter is None else parameter.detach().clone())
    return nn.Sequential(*replicas)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file, as_a_replica])
def test_a_copy_is_accelerated_and_independent(duplicate):
    model, x = accelerate(build(), low_precision_norms=True), torch.randn(3, 8)
    clone, expected = duplicate(model), model(x)
    nn.init.zeros_(model[1].weight)
    assert torch.equal(clone(x), expected)
    assert norms_on_kernels(clone) == 3
    with torch.autocast("cpu"):
        assert clone[1](x).dtype is torch.bfloat16
    assert (norms_on_kernels(restore(clone)), norms_on_kernels(model)) == (0, 3)


def test_the_names_in_stored_pickles_resolve():
    revive = pickle.loads(b"ctorch_ops.integrations.takeover\nrevive\n.")
    patch = revive(nn.LayerNorm(8), False)
    assert callable(patch.replicate) and callable(patch.call)
    unknown, x = ChannelNorm(2), torch.randn(1, 2, 3, 4)
    assert torch.equal(revive(unknown, True).forward(x), unknown(x))


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = accelerate(build("meta"), low_precision_norms=True)
        assert model(torch.empty(3, 8)).shape == (3, 8)
    stock, x = build(), torch.randn(3, 8)
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert norms_on_kernels(model) == 3
    assert_close(model(x), stock(x))


@pytest.mark.parametrize("first", [True, False])
def test_parametrizations(first):
    model, stock, x = accelerate(build()) if first else build(), build(), torch.randn(3, 8)
    for each in (model, stock):
        parametrize.register_parametrization(each[2], "weight", nn.Softplus())
    assert_close(accelerate(model)(x), stock(x))
    parametrize.remove_parametrizations(model[2], "weight")
    assert norms_on_kernels(model) == 3
    assert_close(model(x), stock(x))


def test_a_wrapper_around_forward_survives_restore():
    model = accelerate(build())
    norm = model[1]
    norm._old_forward = norm.forward
    norm.forward = functools.partial(lambda norm, x: norm._old_forward(x) * 0, norm)
    assert norms_on_kernels(accelerate(model)) == 3
    assert norms_on_kernels(restore(model)) == 0
    assert not norm(torch.randn(3, 8)).any()


def test_restore_reaches_a_forward_inside_a_closure():
    model = accelerate(build())
    model[1].forward = functools.partial(model[1].forward)
    assert norms_on_kernels(restore(model)) == 0


def test_a_later_change_of_class_is_followed():
    norm, x = accelerate(nn.LayerNorm(8)), torch.randn(3, 8)
    norm.__class__ = Disguised
    assert norm(x) is x


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_children_are_skipped():
    model = nn.Sequential(*map(torch.jit.script, build()[:2]), nn.LayerNorm(8))
    assert norms_on_kernels(restore(accelerate(model))) == 0
    assert norms_on_kernels(accelerate(model)) == 1
    assert report(model).skipped == {"1": "it is compiled to TorchScript"}


def test_a_norm_whose_eps_is_a_tensor_is_left_alone(caplog):
    norm, x = nn.LayerNorm(8, eps=torch.tensor(0.5)), torch.randn(3, 8)
    expected = norm(x)
    assert torch.equal(accelerate(norm)(x), expected)
    assert "its eps is a tensor" in caplog.text


class Renamed(nn.LayerNorm):
    pass


class Disguised(nn.LayerNorm):
    @functools.wraps(nn.LayerNorm.forward)
    def forward(self, input):
        return input


def test_unknown_forwards_are_left_alone_and_logged(caplog):
    patched = nn.LayerNorm(8)
    patched.forward = lambda x: x
    model = nn.Sequential(Renamed(8), Renamed(8), Disguised(8), patched, nn.BatchNorm1d(8))
    with caplog.at_level(logging.INFO, "torch_ops"):
        accelerate(model)
    assert norms_on_kernels(model) == 2
    assert [(r.levelname, r.getMessage().partition(" ")[2]) for r in caplog.records] == [
        ("INFO", "has 2 Renamed (0, 1) on the kernels"),
        ("INFO", "skipped 1 Disguised (2): its forward is not one that torch_ops knows"),
        ("WARNING", f"skipped 1 LayerNorm (3): {report(patched).skipped['']}"),
        ("INFO", "skipped 1 BatchNorm1d (4): there is no kernel for this kind of norm"),
    ]


@pytest.mark.parametrize("library", [nn, torch_ops.nn], ids=["torch", "ours"])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16], ids=str)
def test_low_precision_norms(device, library, kind, precision):
    norm, x = getattr(library, kind)(8, device=device), torch.randn(3, 8, device=device)
    expected = norm(x)
    accelerate(norm, low_precision_norms=True)
    torch.compiler.reset()
    with torch.autocast(device, precision):
        for module in (norm, torch.compile(norm, backend="aot_eager", fullgraph=True)):
            torch.testing.assert_close(module(x), expected.to(precision))
        assert norm(x.to(precision)).dtype is precision
        assert copy.deepcopy(norm).double()(x.double()).dtype is torch.float64
        assert accelerate(norm)(x).dtype is torch.float32
    assert accelerate(norm, low_precision_norms=True)(x).dtype is torch.float32


def test_inductor_gets_the_stock_graph_and_compiles_each_layer_once():
    graphs = []

    def record(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = build()

        def forward(self, x):
            return self.norms(x)

    for change in (restore, accelerate):
        torch.compiler.reset()
        for _ in range(3):
            torch.compile(change(Layer()), backend=backend, fullgraph=True)(torch.ones(3, 8))
    stock, ours = graphs
    assert ours == stock


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"accelerate: model must be a torch\.nn\.Module.* got str"):
        accelerate("gpt2")
    with pytest.raises(TypeError, match=r"restore: model must be a torch\.nn\.Module"):
        restore(None)
    with pytest.raises(TypeError, match="low_precision_norms must be a bool"):
        accelerate(build(), low_precision_norms="no")


def test_no_other_library_is_imported():
    script = (
        "import sys, torch, torch_ops;"
        "torch_ops.accelerate(torch.nn.LayerNorm(2))(torch.ones(2));"
        "others = 'diffusers kernels timm torchao torchvision transformers'.split();"
        "print(sys.modules.keys() & others)"
    )
    assert run_python("-c", script).text.strip() == "set()"


def quantizers(library):
    """`library` has torch.ao's classes, or torchao's copies of them."""
    per_channel = {"qscheme": torch.per_channel_symmetric, "dtype": torch.int8}
    per_channel |= {"observer": library.MovingAveragePerChannelMinMaxObserver}
    return {
        "plain": lambda: library.FakeQuantize(),
        "per channel": lambda: library.FakeQuantize(**per_channel, ch_axis=1),
        "histogram": lambda: library.FakeQuantize(library.HistogramObserver),
        "fused": lambda: library.FusedMovingAvgObsFakeQuantize(),
        "fixed": lambda: library.FixedQParamsFakeQuantize(
            library.FixedQParamsObserver.with_args(scale=0.1, zero_point=9)
        ),
    }


@pytest.mark.parametrize("name", quantizers(ao))
@pytest.mark.parametrize("library", ["torch.ao.quantization", "torchao.quantization.pt2e"])
def test_observing_quantizers(device, library, name):
    stock = quantizers(pytest.importorskip(library))[name]().to(device)
    ours = accelerate(copy.deepcopy(stock))
    for switch in ("enable_observer", "enable_observer", "disable_observer", "disable_fake_quant"):
        x = torch.randn(4, 6, 5, device=device) * 2
        for module in (ours, stock):
            getattr(module, switch)()
        calls, actual = native_calls(lambda x=x: with_grads(ours, [x], x.abs()))
        assert calls["fake_quantize"] == 1
        torch.testing.assert_close(actual, with_grads(stock, [x], x.abs()), rtol=0, atol=0)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("library", ["torch.ao.quantization", "torchao.quantization.pt2e"])
def test_learnable_quantizers(device, library, per_channel):
    library = pytest.importorskip(library)
    observer = library.PerChannelMinMaxObserver if per_channel else library.MinMaxObserver
    if library is ao:
        stock = _LearnableFakeQuantize(
            observer, 0, 15, channel_len=4 if per_channel else -1, use_grad_scaling=True
        )
    else:
        stock = library.learnable_fake_quantize.LearnableFakeQuantize(observer, 0, 15, True)
    ours, x = accelerate(copy.deepcopy(stock.to(device))), torch.randn(4, 30, device=device)
    for module in (ours, stock):
        module(x)
        (module.enable_param_learning if library is ao else module.enable_range_learning)()
    calls, actual = native_calls(lambda: step(ours, x * 0.9, ours.parameters()))
    assert calls == {"fake_quantize": 1, "fake_quantize_grads": 1}
    assert_close(actual, step(stock, x * 0.9, stock.parameters()))


def test_a_quantizer_with_its_own_qparams_is_left_alone():
    class PowersOfTwo(ao.FakeQuantize):
        def calculate_qparams(self):
            scale, zero_point = super().calculate_qparams()
            return scale.log2().ceil().exp2(), zero_point

    assert "forward" not in vars(accelerate(PowersOfTwo()))
    assert "its calculate_qparams is not one" in report(PowersOfTwo()).skipped[""]


def test_hooks_on_an_observer_run():
    module, seen = accelerate(ao.FakeQuantize()), []
    module.activation_post_process.register_forward_hook(lambda *_: seen.append(1))
    module(torch.randn(4))
    assert seen == [1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_torch_aos_convert_still_finds_every_module():
    results, x = [], torch.randn(16, 8)
    for change in (accelerate, restore):
        model = nn.Sequential(ao.QuantStub(), *build()[:2], ao.DeQuantStub())
        model.qconfig = ao.get_default_qat_qconfig()
        model = change(ao.prepare_qat(model))
        model(x)
        results.append(ao.convert(model.eval()))
    assert type(results[0][2]) is torch.ao.nn.quantized.LayerNorm
    assert_close(results[0](x), results[1](x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, pytest.param(False, marks=needs_torchscript)])
def test_a_frozen_model_with_the_default_fused_quantizers_exports_to_onnx(dynamo, tmp_path):
    runtime, x = pytest.importorskip("onnxruntime"), torch.randn(4, 8)
    model = nn.Sequential(ao.QuantStub(), nn.Linear(8, 8), ao.DeQuantStub())
    model.qconfig = ao.get_default_qat_qconfig("qnnpack")
    model = accelerate(ao.prepare_qat(model))
    model(x)
    model.eval().apply(ao.disable_observer)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo, input_names=["x"])
    options = runtime.SessionOptions()  # Its integer kernels would round the bias too.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (output,) = runtime.InferenceSession(tmp_path / "model.onnx", options).run(
        None, {"x": x.numpy()}
    )
    assert_close(torch.from_numpy(output), model(x).detach())
