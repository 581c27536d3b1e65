"""`generate` rounds each weight once, and gives what rounding it for each token gives."""

import contextlib
import copy
import gc
import inspect
import threading
import weakref

import pytest
import torch
from qat_helpers import (
    TOKENS,
    assert_equal,
    build,
    generate,
    gpt2_or_falcon,
    tokens,
    transformers,
    with_lora,
    without_copies,
)

from torch_ops import qat, schemes
from torch_ops.qat import keeping, quantizers
from torch_ops.qat.modules import memory

EXACT = qat.Recipe(schemes.NVFP4(), exact_amax=True)
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@contextlib.contextmanager
def copies():
    """Lists a weak reference to each copy that is kept in the block."""
    made, stock = [], keeping._Copy.__init__

    def note(self, tensors, *args):
        made.extend(map(weakref.ref, tensors.values()))
        stock(self, tensors, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keeping._Copy, "__init__", note)
        yield made


def alive(made):
    return [tensor for reference in made if (tensor := reference()) is not None]


def count_weights(model):
    return sum(len(preparation.weights) for _, preparation in qat.layers.prepared_in(model))


def check(model, **options):
    """Checks that each weight is rounded once, and that nothing is left afterwards."""
    expected, rounded, stock = (
        without_copies(model, **options),
        [],
        quantizers.WeightQuantizer.round,
    )
    with copies() as made, pytest.MonkeyPatch.context() as patch:
        counted = lambda self, *args: rounded.append(self) or stock(self, *args)  # noqa: E731
        patch.setattr(quantizers.WeightQuantizer, "round", counted)
        assert_equal(generate(model, **options), expected)
    assert len(made) == len(rounded) == count_weights(model)
    assert not alive(made) and keeping.thread.span is None


@pytest.mark.versioned
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "recipe", "lora"),
    [
        ("biased", "w4a16", None),
        ("dense", "nvfp4", {}),
        ("dense", "fp8-block", {"use_dora": True}),
        ("dense", EXACT, {}),
        ("tied", {"lm_head": "w8a16", "embed_tokens": "fp8-block", "*": "w4a8"}, None),
        ("mixture", "nvfp4a16", None),
        ("mixture", "w4a16", EXPERTS),
        ("transposed mixture", "mxfp4", EXPERTS),
    ],
)
def test_each_weight_is_rounded_once(device, kind, recipe, lora, dtype):
    model = qat.prepare(build(kind, dtype, device), recipe)
    check((model if lora is None else with_lora(model, **lora)).eval())


@pytest.mark.parametrize("name", ["gpt2", "falcon"])
def test_other_linear_layers(name):
    model = qat.prepare(gpt2_or_falcon(name), "w4a16").eval()
    check(model)
    check(with_lora(model, target_modules="all-linear", fan_in_fan_out=name == "gpt2").eval())


def test_the_experts_of_llama_4():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "intermediate_size_mlp": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    config = transformers.Llama4TextConfig(
        vocab_size=96, num_hidden_layers=1, num_local_experts=2, **sizes
    )
    check(qat.prepare(transformers.Llama4ForCausalLM(config), "fp8").eval())


def test_the_rows_of_an_embedding():
    model = qat.prepare(build(), {"embed_tokens": "nvfp4a16"}).eval()
    with copies() as made:
        assert_equal(generate(model), without_copies(model))
    assert len(made) == 1


def test_adapters_that_came_first_and_are_disabled():
    model = qat.prepare(with_lora(build("mixture"), **EXPERTS), "w4a16").eval()
    check(model)
    with model.disable_adapter():
        check(model)


@pytest.mark.parametrize("recipe", ["w4a16", "fp8"])
def test_autocast_dropout_and_sampling(device, recipe):
    model = with_lora(qat.prepare(build("biased", device=device), recipe), lora_dropout=0.3)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        check(model.train(), do_sample=True)
    check(model, num_beams=2)


def test_inference_mode():
    with torch.inference_mode():
        check(qat.prepare(build(), "w4a16").eval())


def layer_in(model, name="k_proj"):
    return getattr(model.get_base_model().model.layers[0].self_attn, name)


def replace_weight(model):
    layer_in(model).weight = torch.nn.Parameter(layer_in(model).weight * 2)


def replace_data(model):
    layer_in(model).weight.data = layer_in(model).weight.flip(0)


CHANGES = {
    "in place": lambda model: layer_in(model).weight.mul_(2),
    "an adapter in place": lambda model: layer_in(model, "q_proj").lora_B.default.weight.mul_(9),
    "a new parameter": replace_weight,
    "new data": replace_data,
    "another adapter": lambda model: model.set_adapter("other"),
    "no adapter": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: (model.merge_adapter(), model.base_model.disable_adapter_layers()),
    "scaling": lambda model: layer_in(model, "v_proj").scale_layer(30),
    "switched off": lambda model: qat.set_enabled(model, False),
    "baked": qat.bake,
    "autocast": lambda model: torch.set_autocast_enabled("cpu", True),
}
# A version counter does not show these.
WRITES = {
    "data": lambda model: layer_in(model).weight.data.neg_(),
    "an adapter's data": lambda model: layer_in(model, "v_proj").lora_A.default.weight.data.add_(1),
    "numpy": lambda model: layer_in(model).weight.detach().numpy()[3].fill(1),
}


def two_adapters(recipe):
    model = with_lora(qat.prepare(build(), recipe))
    model.add_adapter("other", model.peft_config["default"])
    return model.eval()


def at_third_call(action):
    calls = []

    def call():
        calls.append(None)
        if len(calls) == 3:
            action()

    return call


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_by_a_hook_counts_at_once(change):
    def run(generate, model, action):
        call = at_third_call(lambda: action(model))
        model.get_input_embeddings().register_forward_hook(lambda *_: call())
        with torch.autocast("cpu", torch.bfloat16, enabled=False):
            return generate(model)

    model, action = two_adapters(EXACT), CHANGES[change]
    unchanged, expected = generate(model), run(without_copies, copy.deepcopy(model), action)
    assert_equal(run(generate, model, action), expected)
    assert torch.equal(expected[2], unchanged[2]) == (change == "baked")


def test_a_new_importance_counts_at_once():
    def run(generate, model):
        call = at_third_call(lambda: layer_in(model).set_importance("weight", torch.rand(128) ** 8))
        model.get_input_embeddings().register_forward_hook(lambda *_: call())
        return generate(model)

    model = two_adapters("w4a16")
    unchanged, expected = generate(model), run(without_copies, copy.deepcopy(model))
    assert_equal(run(generate, model), expected)
    assert not torch.equal(expected[2], unchanged[2])


class Streamer:
    def __init__(self, call):
        self.put, self.end = lambda _: call(), lambda: None


CALLBACKS = {
    "logits_processor": lambda call: [lambda ids, scores: call() or scores],
    "stopping_criteria": lambda call: [lambda ids, scores: call() or ids[:, 0] < 0],
    "streamer": Streamer,
}


@pytest.mark.parametrize(("callback", "write"), [*zip(CALLBACKS, WRITES, strict=True)])
def test_any_write_by_a_callback_counts_at_once(callback, write):
    def run(generate, model):
        call = at_third_call(lambda: WRITES[write](model))
        return generate(model, **{callback: CALLBACKS[callback](call)})

    model = two_adapters("w4a16")
    unchanged, expected = generate(model), run(without_copies, copy.deepcopy(model))
    assert_equal(run(generate, model), expected)
    assert not torch.equal(expected[-1], unchanged[-1])
    assert not model.get_base_model()._forward_pre_hooks


def test_a_callback_that_writes_nothing_costs_no_rounding(device):
    model = with_lora(qat.prepare(build(device=device), "w4a16")).eval()
    check(model, logits_processor=[lambda ids, scores: scores])


def test_a_write_between_two_calls():
    model = two_adapters("w4a16")
    before = generate(model)
    WRITES["data"](model)
    assert_equal(generate(model), without_copies(model))
    assert not torch.equal(generate(model)[0], before[0])


def test_a_batch_still_cannot_mix_adapters():
    with pytest.raises(ValueError, match="cannot mix adapters"):
        generate(two_adapters("w4a16"), adapter_names=["default", "other"])


def test_other_threads_nested_calls_and_gradients_get_no_copies():
    model, found = qat.prepare(build(), "w4a16").eval(), []
    expected = generate(model)

    def interrupt():
        thread = threading.Thread(target=lambda: found.append(generate(model)))
        thread.start()
        thread.join()
        found.append(generate(model))
        with torch.enable_grad():
            model(tokens()).logits.sum().backward()

    call = at_third_call(interrupt)
    assert_equal(generate(model, streamer=Streamer(call)), expected)
    assert_equal(found, [expected, expected])
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_an_interrupt_drops_the_copies():
    def interrupt():
        raise KeyboardInterrupt

    model = qat.prepare(build(), "w4a16").eval()
    with copies() as made, pytest.raises(KeyboardInterrupt) as caught:
        generate(model, streamer=Streamer(at_third_call(interrupt)))
    assert caught.traceback and made and not alive(made)
    assert keeping.thread.span is None and not model._forward_hooks


def test_offloaded_weights_are_not_kept():
    accelerate = pytest.importorskip("accelerate")
    model = with_lora(qat.prepare(build(), "w4a16")).eval()
    expected = generate(model)
    accelerate.cpu_offload(model.get_base_model().model.layers[1], "cpu")
    with copies() as made:
        assert_equal(generate(model), expected)
    assert len(made) == count_weights(model) // 2


def test_a_compiled_step_keeps_nothing(fresh_compiler):
    model = qat.prepare(build(num_hidden_layers=1), "w4a16").eval()
    config = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True)
    config._compile_all_devices = True
    expected = generate(model, cache_implementation="static")
    with copies() as made:
        found = generate(model, cache_implementation="static", compile_config=config)
    torch.testing.assert_close(found, expected)  # A compiled attention adds in another order.
    assert not made


def test_the_model_looks_as_it_did():
    model = build()
    signature = inspect.signature(model.generate)
    assert inspect.signature(qat.prepare(model, "w4a16").generate) == signature
    assert not hasattr(qat.prepare(build().model, "w4a16"), "generate")


def test_the_copies_make_room_as_the_memory_fills(monkeypatch):
    model, seen = qat.prepare(build(), "w4a16").eval(), []
    expected, total = generate(model), [400_000]
    monkeypatch.setattr(keeping, "_USES_BETWEEN_CHECKS", 4)

    def after_step(*_):
        seen.append((sum(tensor.nbytes for tensor in alive(made)), total[0]))
        total[0] -= 100_000

    model.register_forward_hook(after_step)
    with copies() as made:
        monkeypatch.setattr(
            memory, "available", lambda _: total[0] - sum(t.nbytes for t in alive(made))
        )
        assert_equal(generate(model), expected)
    assert all(2 * kept <= whole for kept, whole in seen)
    assert seen[0][0] > seen[2][0] > seen[-1][0] == 0


def test_a_long_prompt_is_read_without_copies(monkeypatch):
    monkeypatch.setattr(keeping, "_LARGE_INPUT", 1000)
    model, seen = qat.prepare(build(), "w4a16").eval(), []
    model.register_forward_hook(lambda *_: seen.append(len(alive(made))))
    with copies() as made:
        generate(model)
    assert seen == [0] + [count_weights(model)] * (TOKENS - 1)


def test_it_starts_again_without_copies_if_the_memory_runs_out():
    model, steps = qat.prepare(build(), "w4a16").eval(), []
    expected = generate(model, do_sample=True)

    def allocate(*_):
        steps.append(None)
        if len(steps) >= 3 and alive(made):
            raise torch.OutOfMemoryError

    model.lm_head.register_forward_hook(allocate)
    with copies() as made:
        assert_equal(generate(model, do_sample=True), expected)
        assert len(steps) == 3 + TOKENS
        with pytest.raises(torch.OutOfMemoryError):  # It would get some tokens twice.
            generate(model, streamer=Streamer(lambda: None))


@pytest.mark.cuda
def test_a_model_that_barely_fits_its_gpu():
    model = build(device="cuda", hidden_size=2048, intermediate_size=8192)
    model = qat.prepare(model, "w4a16").eval()
    expected = without_copies(model)
    gc.collect()
    torch.cuda.empty_cache()
    # The copies would take 400 MB, and one of them takes 67 MB.
    limit = torch.cuda.memory_reserved() + 200 * 10**6
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        assert_equal(generate(model), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("max", "current", "inactive_file")),
        ("4:memory:/job", "memory", ("limit_in_bytes", "usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_limit_of_a_container_counts(monkeypatch, tmp_path, line, folder, names):
    assert memory.available(torch.device("cpu")) > 0
    files = {
        "meminfo": "MemFree: 1 kB\nMemAvailable:    50 kB\n",
        "self/cgroup": f"2:cpu:/\n{line}\n",
    }
    files |= {f"{folder}/memory.{names[0]}": "9000\n", f"{folder}/memory.{names[1]}": "7000\n"}
    files |= {f"{folder}/memory.stat": f"anon 5\n{names[2]} 300\n", "job/step/memory.max": "max\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.available(torch.device("cpu")) == 2300
    (tmp_path / folder / f"memory.{names[0]}").write_text("max\n")
    assert memory.available(torch.device("cpu")) == 50 * 1024
