"""Programs written against an earlier release, and what they stored, go on working.

`stored/make.py` wrote the records. A failure here is mended in the package, not in those.
"""

import json
import pickle
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, native_calls
from stored import make

import torch_ops
from torch_ops import _stored, schemes

RECORDED = make.INTERFACE.read_text().splitlines()


def load(name, weights_only=False):
    return torch.load(make.FOLDER / f"{name}.pt", weights_only=weights_only)


def extends(new, old):
    """Whether the line `new` is `old`, or has only optional parameters after those of `old`."""
    if new == old or not old.endswith(")") or not new.startswith(old[:-1]):
        return new == old
    added = new[len(old) - 1 : -1]
    return bool(re.fullmatch(r"(, (\*+\w*|\w+=[^,]*))+", f", {added}" if old[-2] == "(" else added))


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("f(a, b=1)", True),
        ("f(a, b=1, c=None, *, d=2)", True),
        ("f(a, b=1, *, c)", False),
        ("f(a, b=12)", False),
        ("f(a, *, b=1)", False),
        ("f(x, b=1)", False),
        ("f(a)", False),
    ],
)
def test_what_counts_as_an_addition(new, is_kept):
    assert extends(new, "f(a, b=1)") is is_kept


def test_names_and_signatures_are_kept():
    current = list(make.interface())
    names = [line for line in RECORDED if "::" not in line]
    assert names
    assert not [old for old in names if not any(extends(new, old) for new in current)]


def test_the_schemas_of_the_public_ops_are_kept():
    current = {(schema.name, schema.overload_name): schema for schema in make.public_schemas()}
    recorded = [torch._C.parse_schema(line) for line in RECORDED if "::" in line]
    assert recorded
    for old in recorded:
        assert current[old.name, old.overload_name].is_backward_compatible_with(old), str(old)


def test_nothing_is_public_without_being_in_the_manual():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = [path.rpartition(".")[2] for path, _ in make.public_names()]
    names += [schema.name.partition("::")[2] for schema in make.public_schemas()]
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", manual)]


def test_every_module_and_scheme_is_stored():
    assert {name.partition("-")[0] for name in make.MODULES} >= set(torch_ops.nn.__all__)
    modules = [load(f"{name}.module") for name in make.MODULES if name.startswith("Dynamic")]
    stored = {type(module.scheme).__name__ for module in modules}
    assert stored == set(torch_ops.schemes.__all__) - {"Scheme"}


def assert_takes_the_recorded_step(module, record):
    """On the CPU, like the record: a GPU's scales differ in the last bit, which decides ties."""
    calls, results = native_calls(lambda: make.step(module, record["input"]))
    torch.testing.assert_close(results, record["results"], rtol=1e-4, atol=1e-5)
    return calls


@pytest.mark.parametrize("name", make.MODULES)
def test_stored_state_dicts(name):
    module, record = make.MODULES[name](), load(f"{name}.state", weights_only=True)
    module.load_state_dict(record["state_dict"])
    assert_takes_the_recorded_step(module, record)


@pytest.mark.parametrize("name", make.MODULES)
def test_stored_modules(name):
    module, record = load(f"{name}.module"), load(f"{name}.state", weights_only=True)
    assert type(module) is type(make.MODULES[name]())
    assert assert_takes_the_recorded_step(module, record)


@pytest.mark.parametrize("name", ["accelerated", "accelerated-guarded"])
def test_a_stored_accelerated_model_runs_the_kernels_until_it_is_restored(name):
    model, record = load(f"{name}.module"), load(f"{name}.state")
    assert len(torch_ops.report(load(f"{name}.module")).accelerated) == 3
    calls = assert_takes_the_recorded_step(model, record)
    assert (calls["norm"], calls["observe"], calls["fake_quantize"]) == (2, 1, 1)
    restored = torch_ops.restore(load(f"{name}.module"))
    assert not assert_takes_the_recorded_step(restored, record)


def test_a_stored_accelerated_linear_layer_of_torchao(caplog):
    pytest.importorskip("torchao")
    layer, x = load("accelerated_qat_linear"), torch.randn(3, 8)
    calls, output = native_calls(lambda: layer(x))
    assert calls == {"scheme": 1} and "torch_ops" not in caplog.text
    assert torch_ops.report(layer).accelerated == ["weight_fake_quantizer"]
    assert torch.equal(output, torch_ops.restore(layer)(x))
    assert b"torch_ops" not in pickle.dumps(layer)


def test_stored_codes_and_scales():
    assert torch.equal(load("quantized").dequantize(), make.quantized().dequantize())


@pytest.mark.parametrize("name", ["prepared", "prepared_encoder", "prepared_sibling"])
@torch.no_grad()
def test_a_stored_prepared_model(name):
    """It keeps the rule that it trained with, which the changelog's recipe gives a new model."""
    recipe = torch_ops.qat.Recipe(schemes.NVFP4(), schemes.NVFP4(), exact_amax=True)
    stored, fresh, x = load(name), getattr(make, name)(recipe), torch.randn(2, 3, 16)
    torch.testing.assert_close(stored.state_dict(), fresh.state_dict())
    fresh.load_state_dict(stored.state_dict())
    assert torch.equal(stored(x), fresh(x))
    again = pickle.loads(pickle.dumps(stored))
    assert torch.equal(again.train()(x * 2), fresh.train()(x * 2))
    torch.testing.assert_close(again.state_dict(), fresh.state_dict(), rtol=0, atol=0)


def test_every_row_of_the_table_of_migrations_leads_somewhere():
    """A new process runs it, since there the pickle itself must import the package."""
    paths = [f"{module}\n{name}" for module, names in _stored.MOVED.items() for name in names]
    script = "import pickle, sys; [pickle.loads(f'c{p}\\n.'.encode()) for p in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", script, *paths], cwd=ROOT, check=True)


def test_no_row_of_the_table_is_hidden_by_a_real_module():
    assert not [module for module in _stored.MOVED if hasattr(sys.modules[module], "__file__")]


def test_the_table_makes_nothing_importable_but_its_rows():
    with pytest.raises(ImportError):
        from torch_ops.norm.modules import check_images  # noqa: F401


def test_a_stored_adapter_brings_its_running_maxima(tmp_path):
    peft, record = pytest.importorskip("peft"), load("adapter/results")
    model = peft.PeftModel.from_pretrained(make.prepared(), make.FOLDER / "adapter")
    assert model.gate_proj.base_layer.input_amax > make.prepared().gate_proj.input_amax
    torch.testing.assert_close(model(record["input"]), record["output"])
    model.save_pretrained(tmp_path)  # which must keep the rule too
    again = peft.PeftModel.from_pretrained(make.prepared(), tmp_path)
    torch.testing.assert_close(again(record["input"]), record["output"])


def test_a_stored_model_exports_the_stored_checkpoint(tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file

    def contents(folder):
        tensors = load_file(folder / "model.safetensors")
        values = {key: (tensor.dtype, tensor.float().tolist()) for key, tensor in tensors.items()}
        return json.loads((folder / "config.json").read_text()), values

    torch_ops.qat.export(load("prepared"), tmp_path)
    assert contents(tmp_path) == contents(make.FOLDER / "checkpoint")


def test_a_stored_accelerated_model_keeps_its_options():
    model, x = load("accelerated-options.module"), torch.randn(2, 3, 8, requires_grad=True)
    assert native_calls(lambda: model(x).sum().backward())[0]["norm_backward_from_output"]
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).dtype is torch.bfloat16


def test_a_stored_flat_rnn():
    gru = load("flat_gru")
    assert torch_ops.rnn.why_not_flat(gru) is None
    assert len({weight.untyped_storage().data_ptr() for weight in gru.state_dict().values()}) == 4


@pytest.mark.parametrize("name", make.VALUES)
def test_stored_values(name):
    assert load(name) == make.VALUES[name]


@pytest.mark.parametrize("name", make.MODULES)
def test_exported_programs_need_nothing_of_this_package(name):
    """So no release can break one. Their file format is torch's, and changes with it."""
    module, x = load(f"{name}.module").eval(), load(f"{name}.state")["input"]
    program = torch.export.export(module, (x,))
    graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
    targets = [node.target for graph in graphs for node in graph.nodes]
    assert {t.namespace for t in targets if isinstance(t, torch._ops.OpOverload)} == {"aten"}
    assert not any(getattr(t, "__module__", "").startswith("torch_ops") for t in targets)
