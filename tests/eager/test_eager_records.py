"""The C++ eager layer takes the order of operands and saved state from Python's records."""

import inspect
import pkgutil
import re
import shutil
from typing import NamedTuple

import pytest
import torch
from helpers import ROOT
from op_arguments import schema_of
from torch import Tensor

from torch_ops._core import eager, eager_build, eager_interface, records
from torch_ops._core.passes import Gradient
from torch_ops._ops.norm import options, passes
from torch_ops._ops.norm.group import reference as group
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops._ops.quant.static.options import Observation, QParams
from torch_ops._ops.rope import reference as rope

SOURCE = "".join(path.read_text() for path in sorted((ROOT / "csrc" / "eager").iterdir()))
CODE = re.sub(r"//.*", "", SOURCE)


@pytest.fixture
def load_afresh(tmp_path, monkeypatch):
    """Returns a function that loads a copy of the layer, which looks the records up again."""
    if eager.layer is eager.ABSENT:
        pytest.skip(f"the eager layer is not in use: {eager.problem}")
    library = shutil.copy(eager.layer.__file__, tmp_path)
    monkeypatch.setattr(eager_build, "ensure_built", lambda _: library)
    monkeypatch.setattr(eager, "_gradients", dict(eager._gradients))
    return eager.import_layer


def test_python_has_every_record_and_field_that_the_cpp_source_names():
    """This reads the source, so it needs no compiler."""
    declared = re.findall(r'TORCH_OPS_(PART_OF_)?RECORD\(\s*\w+,\s*"(.+?)",([\w\s,]+)\)', CODE)
    assert len(declared) == len(re.findall(r"^TORCH_OPS_\w*RECORD\(", CODE, re.MULTILINE)) > 0
    for is_part, path, names in declared:
        eager._locate_fields(path, re.findall(r"\w+", names), not is_part)
    for path in re.findall(r'"(torch_ops\.[\w.]+:[\w.]+)"', CODE):
        pkgutil.resolve_name(path)


def test_the_cpp_source_indexes_no_record_by_a_number():
    records = "arguments|inputs|needs|result|options|qparams|fields|shortcut|tensors|values"
    assert not re.findall(rf"\b(?:{records})\[\d+\]|saved\.\w+\(\d+\)", CODE)


def test_the_layer_has_the_functions_of_its_interface(load_afresh):
    def functions_of(owner):
        return {name for name in dir(owner) if not name.startswith("_")}

    assert functions_of(load_afresh()) - {"set_up"} == functions_of(eager_interface.Layer)


def test_a_missing_function_keeps_the_layer_from_loading(load_afresh, monkeypatch):
    monkeypatch.setattr(eager.Layer, "newer", lambda self: None, raising=False)
    with pytest.raises(eager.Unavailable, match="has no function newer"):
        load_afresh()


def test_the_layer_follows_a_signature_whose_order_has_changed(load_afresh, monkeypatch):
    def reversed_signature(self, *arguments):
        pass

    original = eager_interface.Layer.group_norm
    self, *parameters = inspect.signature(original).parameters.values()
    reversed_signature.__signature__ = inspect.Signature([self, *parameters[::-1]])
    reversed_signature.__annotations__ = original.__annotations__
    monkeypatch.setattr(eager_interface.Layer, "group_norm", reversed_signature)
    arguments = torch.randn(2, 4, 3), 2, torch.randn(4), torch.randn(4), 0.1, "silu", None
    output = load_afresh().group_norm(*arguments[::-1])
    assert torch.equal(output, eager.layer.group_norm(*arguments))


@pytest.mark.parametrize("create_graph", [False, True], ids=["in C++", "in Python"])
def test_the_layer_follows_inputs_and_saved_state_whose_order_has_changed(
    load_afresh, monkeypatch, create_graph
):
    fields = [*records.fields_of(passes.Saved).items()]
    tensors = passes.GRADIENT.tensor_count
    saved = NamedTuple("Saved", fields[:tensors][::-1] + fields[tensors:][::-1])
    x, residual, weight, bias = inputs = [
        torch.randn(4, 8, dtype=torch.bfloat16, requires_grad=True),
        *(torch.randn(shape, requires_grad=True) for shape in ((4, 8), 8, 8)),
    ]

    def gradients(layer):
        options = 0.1, None, None, 0.0, False, None, True
        output, summed = layer.norm(x, residual, 8, weight, bias, *options)
        loss = (output.sin() * summed).sum()
        return torch.autograd.grad(loss, inputs, create_graph=create_graph)

    expected = gradients(eager.layer)
    gradient = Gradient(passes.INPUTS[::-1], passes.GRADIENT.outputs, saved, passes._backward)
    for name, value in (("Saved", saved), ("INPUTS", gradient.inputs), ("GRADIENT", gradient)):
        monkeypatch.setattr(passes, name, value)
    assert all(map(torch.equal, gradients(load_afresh()), expected))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("INPUTS", ("input", "addend", "weight", "bias"), "INPUTS has no field residual"),
        ("INPUTS", (*passes.INPUTS, "gate"), "does not handle the field gate of .*INPUTS"),
        ("Saved", None, "Python has no torch_ops._ops.norm.passes:Saved"),
        ("GRADIENT", Gradient(tuple("abcdefghi"), {}, passes.Saved, None), "more inputs than"),
    ],
)
def test_a_mismatch_keeps_the_layer_from_loading(load_afresh, monkeypatch, name, value, message):
    if value is None:
        monkeypatch.delattr(passes, name)
    else:
        monkeypatch.setattr(passes, name, value)
    with pytest.raises(eager.Unavailable, match=message):
        load_afresh()


@pytest.mark.parametrize(
    ("record", "python_only", "native_ops"),
    [
        (options.Options, 1, "norm norm_backward keep_columns norm_backward_from_output"),
        (options.GateOptions, 0, "gated_norm gated_norm_backward"),
        (options.RopeOptions, 0, "rms_norm_rope rms_norm_rope_backward"),
        (rope.Options, 0, "rope"),
        (group.Options, 0, "group_norm group_norm_backward"),
        (QParams, 0, "fake_quantize fake_quantize_grads"),
        (Observation, 0, "observe"),
        (Spec, 1, "scheme scheme_backward codes"),
    ],
)
def test_the_native_ops_take_the_fields_of_a_record_in_its_order(record, python_only, native_ops):
    """Both languages pass these fields as one run, without the last `python_only` of them."""
    fields = [*records.fields_of(record).items()][: -python_only or None]
    expected = torch._C.parse_schema(f"{records.schema_of('op', dict(fields))} -> ()").arguments
    for op in native_ops.split():
        schema = schema_of(f"_{op}_into")
        run = [*schema.values()][[*schema].index(expected[0].name) :][: len(expected)]
        assert [(a.name, a.type) for a in run] == [(a.name, a.type) for a in expected]


def test_a_record_that_cannot_be_used_is_refused_where_it_is_declared():
    class TensorLast(NamedTuple):
        eps: float
        weight: Tensor | None

    with pytest.raises(TypeError, match="must come before its other fields"):
        Gradient((), {}, TensorLast, None)
    with pytest.raises(TypeError, match="no type for the field name"):
        records.schema_of("_op", {"name": bytes})
