"""A patch stays in effect beside libraries that also change `forward`, in either order."""

import copy
import functools
import gc
import pickle
import sys
import types
import weakref

import pytest
import torch
from accelerate_helpers import (
    LLAMA_NORMS,
    build,
    norms_on_kernels,
    randomized,
    run_llama,
    save_llama,
)
from helpers import native_calls
from subjects import assert_close, step
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_ops import accelerate, report, restore

either_order = pytest.mark.parametrize("first", [True, False], ids=["before", "after"])


def in_order(first, model, other):
    """Applies `accelerate` before `other` if `first` is set, and otherwise after it."""
    return other(accelerate(model)) if first else accelerate(other(model))


@pytest.fixture
def llama(tmp_path):
    """Returns a function that loads a tiny Llama, and that model's stock logits."""
    expected = run_llama(save_llama(tmp_path))[1]
    transformers = pytest.importorskip("transformers")
    return functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path), expected


def assert_stays_accelerated(model, expected):
    for mode in (model.training, True, False, True):
        model.train(mode)
        assert (len(report(copy.copy(model)).accelerated), report(model).skipped) == (5, {})
        model.train(not mode).train(mode)  # undoes any repair that the report has made
        calls, logits = run_llama(model)
        assert calls == LLAMA_NORMS
        assert_close(logits, expected)


def test_every_mode_of_a_pretrained_model(llama, caplog):
    load, expected = llama
    model = accelerate(load())
    assert_stays_accelerated(model, expected)
    assert_stays_accelerated(copy.deepcopy(model.eval()), expected)
    assert run_llama(restore(model).eval())[0] == 0
    assert b"torch_ops" not in pickle.dumps(model.model.norm)
    assert "torch_ops" not in caplog.text


class HubNorm(nn.Module):
    """Stands for a layer from the Hub."""

    def forward(self, hidden_states):
        self.hub_calls = getattr(self, "hub_calls", 0) + 1
        shape = self.weight.shape
        return nn.functional.rms_norm(hidden_states, shape, self.weight, self.variance_epsilon)


class HubRepository:
    layer_name = "HubNorm"

    def load(self):
        return HubNorm


@pytest.fixture
def hub_layers():
    kernels = pytest.importorskip("kernels")
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": HubRepository()}}):
        yield lambda model: kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")


@either_order
def test_it_wins_over_a_layer_of_kernels_and_gives_that_back(llama, hub_layers, first):
    load, expected = llama
    model = in_order(first, load(), hub_layers)
    assert_stays_accelerated(model, expected)
    assert not hasattr(model.model.norm, "hub_calls")
    for each in (copy.deepcopy(model), model):
        assert run_llama(restore(each))[0] == 0
        assert each.model.norm.hub_calls == 1


@pytest.mark.parametrize("with_hub_layers", [False, True])
def test_a_device_map_with_a_layer_on_disk(llama, tmp_path, request, with_hub_layers, caplog):
    pytest.importorskip("accelerate")
    if with_hub_layers:
        request.getfixturevalue("hub_layers")
    load, expected = llama
    parts = ["embed_tokens", "layers.0", "norm", "rotary_emb"]
    places = {f"model.{part}": "cpu" for part in parts} | {
        "lm_head": "cpu",
        "model.layers.1": "disk",
    }
    model = accelerate(load(device_map=places, offload_folder=tmp_path / "offload"))
    assert model.model.layers[1].input_layernorm.weight.is_meta
    assert_stays_accelerated(model, expected)
    calls, logits = run_llama(restore(model))
    assert calls == 0 and "torch_ops" not in caplog.text
    assert_close(logits, expected)


def offload_with_accelerate(model):
    return pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


def stop_accelerates_offloading(model):
    pytest.importorskip("accelerate.hooks").remove_hook_from_module(model, recurse=True)


def offload_with_compressed_tensors(model):
    for module in model:
        pytest.importorskip("compressed_tensors.offload.module").offload_module(
            module, "cpu", "cpu"
        )
    return model


def stop_compressed_tensors_offloading(model):
    for module in model:
        pytest.importorskip("compressed_tensors.offload.module").remove_module_offload(module, True)


def offload_both_ways(model):
    hooks = pytest.importorskip("accelerate.hooks")
    for module in offload_with_compressed_tensors(model):
        hooks.add_hook_to_module(module, hooks.ModelHook())
    return model


def stop_both(model):
    stop_accelerates_offloading(model)
    stop_compressed_tensors_offloading(model)


@either_order
@pytest.mark.parametrize("restores_first", [True, False])
@pytest.mark.parametrize(
    ("start", "stop"),
    [
        (offload_with_accelerate, stop_accelerates_offloading),
        (offload_with_compressed_tensors, stop_compressed_tensors_offloading),
        (offload_both_ways, stop_both),
    ],
    ids=["Accelerate", "compressed-tensors", "both"],
)
def test_offloading(first, restores_first, start, stop, caplog):
    x = torch.randn(3, 8)
    expected, model = randomized(build())(x), in_order(first, randomized(build()), start)
    remaining = [(restore, 0), (stop, 0)] if restores_first else [(stop, 3), (restore, 0)]
    for change, count in [(lambda _: None, 3), *remaining]:
        change(model)
        assert norms_on_kernels(model) == len(report(model).accelerated) == count
        assert_close(model(x), expected)
    assert "torch_ops" not in caplog.text


@either_order
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.filterwarnings("ignore:Received a module with monkey patched forward")
def test_modelopt(first, hooked, caplog):
    quantization, x = pytest.importorskip("modelopt.torch.quantization"), torch.randn(3, 8)
    hooks = pytest.importorskip("accelerate.hooks")

    def quantize(model):
        if hooked:
            hooks.add_hook_to_module(model[1], hooks.ModelHook())
        config = copy.deepcopy(quantization.INT8_DEFAULT_CFG)
        quantization.quantize(model, config, lambda model: model(x))
        model[1].input_quantizer.enable()  # so that it shows if ModelOpt's own forward is left out
        return model

    stock, model = quantize(build()), in_order(first, build(), quantize)
    assert type(model[1]) is not nn.LayerNorm
    for change, count in [(lambda model: model, 3), (copy.deepcopy, 3), (restore, 0)]:
        if not (hooked and change is copy.deepcopy):  # a copied hook would call the original
            changed = change(model)
            assert norms_on_kernels(changed) == len(report(changed).accelerated) == count
            assert_close(step(changed, x, changed.parameters()), step(stock, x, stock.parameters()))
    assert "0.weight_quantizer" in report(model).skipped
    assert "torch_ops" not in caplog.text


@either_order
def test_peft(llama, first):
    peft, (load, expected) = pytest.importorskip("peft"), llama
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["model.norm"])
    model = in_order(first, load(), lambda model: peft.get_peft_model(model, config)).train()
    calls, logits = run_llama(model)
    assert calls == LLAMA_NORMS and not report(model).skipped
    assert_close(logits, expected)
    logits.square().sum().backward()
    wrapper = model.get_base_model().model.norm
    assert wrapper.modules_to_save["default"].weight.grad.any()
    assert wrapper.original_module.weight.grad is None
    assert run_llama(model.merge_and_unload())[0] == LLAMA_NORMS


@either_order
def test_a_hook_of_diffusers(first, caplog):
    hooks = pytest.importorskip("diffusers.hooks")

    def add_hook(model):
        registry = hooks.HookRegistry.check_if_exists_or_initialize(model[1])
        registry.register_hook(hooks.ModelHook(), "nothing")
        return model

    model = in_order(first, build(), add_hook)
    assert len(report(model).accelerated) == norms_on_kernels(model) == (3 if first else 2)
    assert ("call accelerate before it" in caplog.text) is not first


def partition(module):
    """Imitates DeepSpeed's ZeRO-3: parameters are empty outside the module's own two passes."""
    whole = {p: p.data.clone() for p in module.parameters()}

    def gather(*_):
        for parameter, values in whole.items():
            parameter.data = values.clone()

    def release(*_):
        for parameter, values in whole.items():
            parameter.data, parameter.ds_shape = values.new_empty(0), values.shape

    def after_forward(module, inputs, output):
        release()
        if output.requires_grad:
            output.register_hook(gather)

    module.register_forward_pre_hook(gather)
    module.register_forward_hook(after_forward)
    release()
    return module


@either_order
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", ["GemmaRMSNorm", "LayerNorm"])
def test_partitioned_parameters(device, name, frozen, first):
    gemma = pytest.importorskip("transformers.models.gemma.modeling_gemma")
    stock = randomized(getattr(gemma, name, nn.LayerNorm)(8)).to(device).requires_grad_(not frozen)
    norm, x = in_order(first, copy.deepcopy(stock), partition), torch.randn(3, 8, device=device)

    def checkpointed(x):
        return checkpoint(lambda x: norm(x).sin(), x, use_reentrant=False)

    calls, actual = native_calls(lambda: step(checkpointed, x, []))
    assert calls == {"norm": 2, "norm_backward": 1}
    assert_close(actual, step(lambda x: stock(x).sin(), x, []))


def test_a_removed_forward_comes_back_and_so_does_a_removed_guard():
    model = accelerate(build())
    attributes = set(vars(model[1])) - set(vars(build()[1]))
    for removed in (["forward"], ["forward", "_call_impl"], attributes):
        for name in removed:
            del vars(model[1])[name]
        assert norms_on_kernels(model) == (3 if removed == ["forward"] else 2)
        assert len(report(model).accelerated) == norms_on_kernels(model)
        assert norms_on_kernels(accelerate(model)) == 3
        assert set(vars(model[1])) >= attributes


def test_low_precision_holds_in_a_graph_that_is_compiled_after_a_change_of_mode(llama):
    norm = accelerate(llama[0](), low_precision_norms=True).train().model.norm
    torch.compiler.reset()
    with torch.autocast("cpu"):
        compiled = torch.compile(lambda x: norm(x), backend="aot_eager", fullgraph=True)
        assert compiled(torch.randn(3, 32)).dtype is torch.bfloat16


@pytest.mark.parametrize("keeps_the_old", [False, True])
def test_a_foreign_forward_wins_and_gives_a_warning(keeps_the_old, caplog):
    class Patched(nn.LayerNorm):
        pass

    Patched.__name__ += str(keeps_the_old)  # a warning comes once for each name
    norm, x = accelerate(Patched(8)), torch.randn(3, 8)
    if keeps_the_old:
        norm.unused = norm.forward
    norm.forward = types.MethodType(lambda self, x: x, norm)
    assert norm(x) is x and norm(x) is x
    assert caplog.text.count("has left the kernels: something has replaced its forward") == 1
    assert "replaced its forward" in report(norm).skipped[""]
    del norm.forward
    assert report(norm).accelerated == [""] and norms_on_kernels(norm) == 1


def test_the_forward_of_another_accelerated_module_is_foreign():
    model, x = accelerate(randomized(build())), torch.randn(3, 8)
    model[3].forward = model[1].forward
    for change in (accelerate, lambda model: restore(model[3])):
        change(model)
        assert_close(model[3](x), model[1](x))


def test_a_change_of_the_class_is_followed_and_so_is_its_undoing(monkeypatch):
    model, x = accelerate(build()), torch.randn(3, 8)
    with monkeypatch.context() as patch:
        patch.setattr(nn.RMSNorm, "forward", lambda self, x: x)
        assert model[2].forward(x) is x and model[2](x) is x
        assert list(report(model).skipped) == ["2"]
    assert norms_on_kernels(model) == 3


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, restore])
def test_a_deleted_model_is_freed_at_once(duplicate):
    model = duplicate(accelerate(build()))
    model(torch.randn(3, 8)).sum().backward()
    remains = [weakref.ref(thing) for thing in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model
        assert not [thing for thing in remains if thing() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize("keep", [lambda norm: norm.forward, copy.copy])
def test_what_is_kept_of_a_deleted_module_goes_on_working(keep):
    norm, x = accelerate(randomized(nn.LayerNorm(8))), torch.randn(3, 8)
    kept, norm.eps = keep(norm), 0.5
    expected = norm(x)
    assert sys.getrefcount(norm) <= 2
    del norm
    assert torch.equal(kept(x), expected) and norms_on_kernels(kept) == 1


def test_a_shallow_copy_gets_a_patch_of_its_own():
    norm, x = accelerate(nn.LayerNorm(8)), torch.randn(3, 8)
    other = copy.copy(norm)
    other.eps = 0.5
    assert "shallow copy" in report(other).skipped[""]
    assert_close(accelerate(other)(x), nn.functional.layer_norm(x, (8,), eps=0.5))
    assert_close(norm(x), nn.functional.layer_norm(x, (8,)))
    assert norms_on_kernels(norm) == norms_on_kernels(other) == 1
