"""What users do with a model keeps working after `accelerate` has fused its statements."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from helpers import native_calls
from pattern_census import error
from torch._dynamo.testing import CompileCounter

import torch_ops

transformers = pytest.importorskip("transformers")

SETTINGS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 99,
}
TOKENS = torch.arange(22).view(2, 11)
FUSED = {"rms_norm_rope": 4, "act_and_mul": 2}
LAYER = "model.layers.0"


def qwen3():
    torch.manual_seed(0)
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SETTINGS))


def fused_calls(model, tokens=TOKENS):
    model(tokens)
    calls = native_calls(lambda: model(tokens))[0]
    return {name: calls[name] for name in FUSED}


def gradients(model, between=lambda: None):
    model.zero_grad()
    loss = model(TOKENS, labels=TOKENS).loss
    between()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_trains_like(model, stock):
    assert error(gradients(model), gradients(stock)) < 1e-5


def test_report_lists_the_fusions_before_and_after_a_call():
    model = qwen3()
    assert "call accelerate" in torch_ops.report(model).unfused[f"{LAYER}.mlp"]
    before = torch_ops.report(torch_ops.accelerate(model))
    assert fused_calls(model) == FUSED
    after = torch_ops.report(model)
    assert before.fused.keys() == after.fused.keys() and not after.unfused
    assert after.fused[LAYER] == ["add and norm"]
    assert after.fused[f"{LAYER}.self_attn"] == ["norm and rope"]
    assert "Qwen3MLP" in repr(after) and "fused: gated activation" in repr(after)


def test_restore_and_other_models_run_the_stock_code():
    model, other = qwen3(), qwen3()
    expected, attributes = other(TOKENS).logits, [set(vars(m)) for m in model.modules()]
    signature = inspect.signature(model.model.layers[0].forward)
    torch_ops.accelerate(model)(TOKENS)
    assert inspect.signature(model.model.layers[0].forward) == signature
    assert not native_calls(lambda: other(TOKENS))[0]
    torch_ops.restore(model)
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert torch.equal(model(TOKENS).logits, expected)


@pytest.mark.parametrize("name", ["post_attention_layernorm", "self_attn.q_norm", "mlp.act_fn"])
def test_a_hook_sees_and_changes_what_it_would_in_the_stock_model(name):
    model, stock, seen = torch_ops.accelerate(qwen3()), qwen3(), []
    fused_calls(model)
    handles = [
        each.get_submodule(f"{LAYER}.{name}").register_forward_hook(
            lambda _, args, output: seen.append((args[0], output)) or output * 2
        )
        for each in (model, stock)
    ]
    assert_trains_like(model, stock)
    torch.testing.assert_close(*seen)
    assert ["hook" in reason for reason in torch_ops.report(model).unfused.values()] == [True]
    handles[0].remove()
    assert fused_calls(model) == FUSED and not torch_ops.report(model).unfused


def test_a_global_hook_sees_every_module():
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        qwen3()(TOKENS)
        count = len(seen)
        torch_ops.accelerate(qwen3())(TOKENS)
    assert sorted(map(str, seen[:count])) == sorted(map(str, seen[count:]))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    model, expected = torch_ops.accelerate(qwen3()), gradients(qwen3())
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert error(gradients(model), expected) < 1e-5
    # A hook that comes or goes between the two passes must not change what is recomputed.
    norm, handles = model.model.layers[0].self_attn.q_norm, []
    found = gradients(model, lambda: handles.append(norm.register_forward_hook(lambda *_: None)))
    assert error(found, expected) < 1e-5
    assert error(gradients(model, handles[0].remove), expected) < 1e-5
    unpickled = pickle.loads(pickle.dumps(torch_ops.accelerate(qwen3())))
    unpickled.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert error(gradients(unpickled), expected) < 1e-5


def test_hidden_states_and_their_gradients():
    results = []
    for model in (qwen3(), torch_ops.accelerate(qwen3())):
        output = model(TOKENS, labels=TOKENS, output_hidden_states=True)
        results.append(
            (output.hidden_states, torch.autograd.grad(output.loss, output.hidden_states))
        )
    torch.testing.assert_close(*results)
    assert fused_calls(model) == FUSED


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_cache(device, cache):
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    model, tokens = qwen3().to(device).eval(), TOKENS.to(device)
    expected = model.generate(tokens, **options).logits
    torch_ops.accelerate(model).generate(tokens, **options)
    calls, output = native_calls(lambda: model.generate(tokens, **options))
    torch.testing.assert_close(output.logits, expected)
    assert calls["rms_norm_rope"] == 6 * FUSED["rms_norm_rope"]


@pytest.mark.parametrize("make", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_independent(make):
    model = torch_ops.accelerate(qwen3())
    model(TOKENS)
    copied = make(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    torch_ops.restore(model)
    assert fused_calls(copied) == FUSED
    assert_trains_like(copied, qwen3())


def test_a_model_is_freed_without_the_garbage_collector():
    model = torch_ops.accelerate(qwen3())
    gradients(model)
    gc.collect()
    gc.disable()
    try:
        references = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("change", ["lora", "qat", "offload"])
def test_with_adapters_rounding_and_offloading(change, is_first):
    def changed(model):
        torch.manual_seed(0)
        if change == "qat":
            return torch_ops.qat.prepare(model, "w8a8")
        if change == "offload":
            return pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock = changed(qwen3())
    model = changed(torch_ops.accelerate(qwen3())) if is_first else changed(qwen3())
    model = model if is_first else torch_ops.accelerate(model)
    tolerance = 0.02 if change == "qat" else 1e-5  # A last bit can tip the rounding of an input.
    assert error(model(TOKENS).logits, stock(TOKENS).logits) < tolerance
    calls = native_calls(lambda: model(TOKENS))[0]
    # Offloading wraps each module that has a weight, and so the norms.
    assert (
        calls["act_and_mul"] == 2 and calls["rope" if change == "offload" else "rms_norm_rope"] == 4
    )


def test_a_changed_formula_is_followed(monkeypatch):
    model, stock = torch_ops.accelerate(qwen3()), qwen3()
    model(TOKENS)
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, 2 * k))
    monkeypatch.setattr(module.Qwen3MLP, "forward", lambda m, x: m.act_fn(x) * x.cos())
    monkeypatch.setattr(type(model.model.norm), "forward", lambda m, x: x.tanh() * m.weight)
    assert_trains_like(model, stock)


def test_a_compiled_model_has_the_stock_graph(fresh_compiler):
    counts = []
    for model in (qwen3(), torch_ops.accelerate(qwen3())):
        counter = CompileCounter()
        for layer in model.model.layers:
            layer.compile(backend=counter, fullgraph=True)
        model(TOKENS, use_cache=False)
        counts.append((counter.frame_count, counter.op_count))
    assert counts[0] == counts[1]
    assert "Inductor" in torch_ops.report(model).unfused[LAYER]


@pytest.mark.parametrize("order", ["before", "after"])
def test_sharding_with_fsdp2(tmp_path, order):
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, mesh = qwen3(), init_device_mesh("cpu", (1,))
        torch_ops.accelerate(model) if order == "before" else None
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        torch_ops.accelerate(model) if order == "after" else None
        model(TOKENS, labels=TOKENS).loss.backward()
        found = torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()])
        assert error(found, gradients(qwen3())) < 1e-5
        assert fused_calls(model) == FUSED and LAYER in torch_ops.report(model).fused
    finally:
        distributed.destroy_process_group()


# Liger changes transformers for the whole process.
BESIDE_LIGER = """
import torch, torch_ops, transformers
from liger_kernel.transformers import apply_liger_kernel_to_llama as liger

def build():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{settings})).to({device!r})

def step(model):
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return output, torch.cat([p.grad.flatten() for p in model.parameters()])

tokens = torch.arange(22, device={device!r}).view(2, 11)
_, expected = step(build())
options = {{}} if tokens.is_cuda else {{"rope": False, "fused_linear_cross_entropy": False}}
{steps}
step(model), model.zero_grad()
with torch.profiler.profile() as profiler:
    output, found = step(model)
names = {{event.name for event in profiler.events()}}
assert (found - expected).norm() < 1e-4 * expected.norm()
assert {{f"torch_ops::_{{op}}_into" for op in ("norm", "rope", "act_and_mul")}} <= names, names
ligers = {{name for name in names if name.startswith("Liger") and "CrossEntropy" not in name}}
assert not ligers, (ligers, torch_ops.report(model))
assert (output.logits is None) == tokens.is_cuda  # Liger's fused loss makes no logits.
"""
LIGER_ORDERS = {
    "first": "model = build(); liger(model=model, **options); torch_ops.accelerate(model)",
    "second": "model = torch_ops.accelerate(build()); liger(model=model, **options)",
    "classes": "liger(**options); model = torch_ops.accelerate(build())",
}


@pytest.mark.versioned
@pytest.mark.parametrize("order", LIGER_ORDERS)
def test_beside_liger(device, order):
    pytest.importorskip("liger_kernel")
    if (device, order) == ("cpu", "classes"):
        pytest.skip("Liger's own modules need a GPU")
    script = BESIDE_LIGER.format(settings=SETTINGS, device=device, steps=LIGER_ORDERS[order])
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
