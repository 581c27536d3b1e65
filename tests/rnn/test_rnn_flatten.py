"""Tests `flatten_` and `why_not_flat`. On a GPU they must agree with torch's own warning."""

import copy
import warnings

import pytest
import torch
from rnn_helpers import module_of
from torch.nn import Parameter
from torch.nn.utils import parametrizations

from torch_ops import rnn
from torch_ops.rnn import RNNSpec

pytestmark = pytest.mark.filterwarnings(
    "ignore:RNN module weights are not part",
    "ignore:LSTM with projections",
    "ignore::FutureWarning",
)

KINDS = {
    "lstm": {"cell": "lstm", "num_layers": 2},
    "projected": {"cell": "lstm", "proj_size": 3, "bidirectional": True},
    "projected, no bias": {"cell": "lstm", "proj_size": 3, "num_layers": 2, "bias_mode": "none"},
    "gru, no bias": {"cell": "gru", "bias_mode": "none", "bidirectional": True},
    "relu": {"cell": "relu", "num_layers": 3},
}


def scattered(kind, device, dtype=torch.float32):
    module = module_of(RNNSpec(input_size=5, hidden_size=8, dtype=dtype, **KINDS[kind]), device)
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()
    return module


def step(module, function=None):
    """Returns the output and the gradients, and whether torch warned that it copied the weights."""
    parameters = list(module.parameters())
    x = torch.arange(60).view(4, 3, 5).sin().to(parameters[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output, _ = (function or module)(x)
        results = [output, *torch.autograd.grad(output.sum(), parameters)]
    return results, any("single contiguous chunk" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("kind", KINDS)
def test_flatten_changes_no_result_and_ends_the_warning(device, dtype, kind):
    module = scattered(kind, device, dtype)
    expected, warned = step(module)
    assert warned == (device == "cuda")
    assert "weight_hh_l0 is not in the same buffer as weight_ih_l0" in rnn.why_not_flat(module)
    assert rnn.flatten_(module) is module and rnn.why_not_flat(module) is None
    results, warned = step(module)
    assert not warned
    torch.testing.assert_close(results, expected)


@pytest.mark.cuda
def test_torch_leaves_bfloat16_scattered():
    module = torch.nn.LSTM(5, 8).to("cuda", torch.bfloat16)
    if not step(module)[1]:
        pytest.skip("this torch flattens bfloat16 by itself")
    assert "torch does not flatten bfloat16" in rnn.why_not_flat(module)
    assert not step(rnn.flatten_(module))[1]


def test_an_optimizer_goes_on_working(device):
    modules = [scattered("lstm", device)]
    modules.append(copy.deepcopy(modules[0]))
    optimizers = [torch.optim.Adam(module.parameters(), 0.1) for module in modules]
    x = torch.randn(4, 3, 5, device=device)
    for turn in range(3):
        for module, optimizer in zip(modules, optimizers, strict=True):
            optimizer.zero_grad()
            module(x)[0].square().sum().backward()
            if turn == 1 and module is modules[0]:
                with torch.inference_mode():
                    rnn.flatten_(module)
            optimizer.step()
    assert rnn.why_not_flat(modules[0]) is None
    torch.testing.assert_close(*(module.state_dict() for module in modules))


def test_a_flat_module_is_left_alone(device):
    module = rnn.flatten_(scattered("lstm", device))
    address = module.weight_ih_l0.data_ptr()
    assert rnn.flatten_(module).weight_ih_l0.data_ptr() == address


def test_shared_memory_stays_shared():
    assert rnn.flatten_(scattered("lstm", "cpu").share_memory()).weight_hh_l1.is_shared()


def test_the_meta_device():
    assert rnn.why_not_flat(rnn.flatten_(scattered("lstm", "meta"))) is None


def swap_biases(module):
    module.bias_ih_l0.data, module.bias_hh_l0.data = module.bias_hh_l0.data, module.bias_ih_l0.data


def transpose(module):
    module.weight_hh_l0.data = module.weight_hh_l0.data.t()


def pack_without_biases(module):
    spec = RNNSpec.from_module(module)
    for name, view in rnn.unpack(spec, rnn.pack(spec, module.state_dict())).items():
        getattr(module, name).data = view


@pytest.mark.parametrize(
    ("kind", "disturb", "reason"),
    [
        ("lstm", swap_biases, "bias_ih_l0 starts at element 960 of the buffer, not at 928"),
        ("relu", transpose, "weight_hh_l0 is not contiguous"),
        ("gru, no bias", pack_without_biases, "the buffer has 624 elements, and torch wants 720"),
    ],
)
def test_other_displacements(device, kind, disturb, reason):
    module = rnn.flatten_(scattered(kind, device))
    disturb(module)
    values = copy.deepcopy(module.state_dict())
    assert reason in rnn.why_not_flat(module)
    assert rnn.why_not_flat(rnn.flatten_(module)) is None
    torch.testing.assert_close(module.state_dict(), values, rtol=0, atol=0)


def drop_weights(module):
    """Applies weight dropout, as AWD-LSTM does."""
    module.raw = module._parameters.pop("weight_hh_l0")
    module.weight_hh_l0 = torch.nn.functional.dropout(module.raw)


def change_dtype(module):
    module.bias_hh_l1.data = module.bias_hh_l1.data.double()


COMPUTED = "weight_hh_l0 is not a parameter"
OBSTACLES = {
    "weight_norm": (lambda m: torch.nn.utils.weight_norm(m, "weight_hh_l0"), COMPUTED),
    "parametrization": (lambda m: parametrizations.weight_norm(m, "weight_hh_l0"), COMPUTED),
    "weight dropout": (drop_weights, COMPUTED),
    "deleted": (lambda m: delattr(m, "weight_hh_l0"), COMPUTED),
    "tied": (lambda m: setattr(m, "bias_hh_l0", m.bias_ih_l0), "bias_hh_l0 is tied to bias_ih_l0"),
    "dtype": (change_dtype, "bias_hh_l1 must have dtype torch.float32"),
    "shape": (lambda m: setattr(m, "bias_hh_l1", Parameter(m.bias_hh_l1[1:])), "must have shape"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_flatten_cannot_mend_is_named(device, obstacle):
    module, (apply, reason) = scattered("lstm", device), OBSTACLES[obstacle]
    apply(module)
    addresses = [parameter.data_ptr() for parameter in module.parameters()]
    assert reason in rnn.why_not_flat(module)
    with pytest.raises(ValueError, match=reason):
        rnn.flatten_(module)
    assert addresses == [parameter.data_ptr() for parameter in module.parameters()]


@pytest.mark.parametrize("kind", ["lstm", "projected"])
def test_computed_weights_run_packed_without_the_warning(device, dtype, kind):
    module = scattered(kind, device, dtype)
    spec, kept = RNNSpec.from_module(module), torch.rand_like(module.weight_hh_l0) < 0.5

    def dropped():
        return dict(module.named_parameters()) | {"weight_hh_l0": module.weight_hh_l0 * kept}

    def packed(x):
        weights = rnn.unpack(spec, rnn.pack(spec, dropped()))
        return torch.func.functional_call(module, weights, x)

    twin = copy.deepcopy(module)
    twin.load_state_dict(dropped())
    expected, _ = step(twin)
    expected[2] *= kept
    results, warned = step(module, packed)
    assert not warned
    torch.testing.assert_close(results, expected)


def model_with_rnns(device, dtype=torch.float32):
    rnns = {
        "encoder": scattered("lstm", device, dtype),
        "decoder": scattered("relu", device, dtype),
    }
    return torch.nn.ModuleDict(rnns | {"head": torch.nn.Linear(8, 2, device=device)})


def test_a_whole_model(device):
    model = model_with_rnns(device)
    values = copy.deepcopy(model.state_dict())
    assert rnn.why_not_flat(model).startswith("encoder.weight_hh_l0 is not in the same buffer")
    assert rnn.flatten_(model) is model
    assert [rnn.why_not_flat(m) for m in (model, model.encoder, model.decoder)] == [None] * 3
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)


def test_a_model_with_one_obstacle_is_left_whole():
    model = model_with_rnns("cpu")
    drop_weights(model.decoder)
    with pytest.raises(ValueError, match=r"decoder\.weight_hh_l0 is not a parameter"):
        rnn.flatten_(model)
    assert rnn.why_not_flat(model.encoder)


def test_two_rnns_share_all_their_weights_or_none():
    model = torch.nn.ModuleList(scattered("lstm", "cpu") for _ in range(2))
    model[1].weight_hh_l0 = model[0].weight_hh_l0
    with pytest.raises(ValueError, match=r"0\.weight_hh_l0 is tied to 1\.weight_hh_l0"):
        rnn.flatten_(model)
    for name, parameter in model[0].named_parameters():
        setattr(model[1], name, parameter)
    assert rnn.why_not_flat(rnn.flatten_(model)) is None


def tie_whole(ih, hh):
    hh.data = ih.data


def tie_transposed(ih, hh):
    hh.data = ih.data.view(6, 18).t()


def tie_one_element(ih, hh):
    both = torch.cat([ih.data.flatten(), hh.data.flatten()])
    ih.data, hh.data = both[:108].view(18, 6), both[107:215].view(18, 6)


def tie_one_column(ih, hh):
    both = torch.cat([ih.data, hh.data], 1)
    ih.data, hh.data = both[:, :6], both[:, 5:11]


def tie_in_another_storage(ih, hh):
    hh.data = ih.new_empty(0).set_(ih.untyped_storage()[0 : ih.nbytes], 0, ih.shape, ih.stride())


def tie_rows(ih, hh):
    hh.data = hh.data[:1].expand(18, 6)


def assert_refused_unchanged(model, reason):
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    with pytest.raises(ValueError, match=reason):
        rnn.flatten_(model)
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]


def scattered_gru(device):
    module = torch.nn.GRU(6, 6, device=device)
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()
    return module


@pytest.mark.parametrize(
    "tie",
    [tie_whole, tie_transposed, tie_one_element, tie_one_column, tie_in_another_storage, tie_rows],
)
def test_weights_that_share_memory_are_refused(device, tie):
    model = torch.nn.ModuleList(scattered_gru(device) for _ in range(2))
    tie(model[1].weight_ih_l0, model[1].weight_hh_l0)
    reason = r"1\.weight_hh_l0 (is tied to weight_ih_l0|has elements that are tied)"
    assert_refused_unchanged(model, reason)
    assert "tied" in rnn.why_not_flat(model[1])


@pytest.mark.parametrize("twin", ["other.weight_ih_l0", "head.weight", "head.table"])
def test_a_weight_that_shares_memory_with_another_module_is_refused(device, twin):
    head = torch.nn.Linear(6, 18, device=device)
    head.register_buffer("table", torch.zeros(18, 6, device=device))
    members = {"head": head, "gru": scattered_gru(device), "other": scattered_gru(device)}
    model, (owner, name) = torch.nn.ModuleDict(members), twin.split(".")
    getattr(model[owner], name).data = model.gru.weight_hh_l0.data
    assert_refused_unchanged(model, rf"gru\.weight_hh_l0 is tied to {twin}")


def test_neighbours_in_memory_and_a_parameter_that_moves_along_are_no_obstacle(device):
    gru, head = scattered_gru(device), torch.nn.Linear(6, 18)
    both = torch.randn(18, 12, device=device)
    gru.weight_ih_l0.data, gru.weight_hh_l0.data = both[:, :6], both[:, 6:]
    head.weight = gru.weight_hh_l0
    model = rnn.flatten_(torch.nn.ModuleList([head, gru, torch.nn.LazyLinear(3)]))
    assert rnn.why_not_flat(model) is None
    assert torch.equal(torch.cat([gru.weight_ih_l0, head.weight], 1), both)


def through_safetensors(source, target, folder):
    files = pytest.importorskip("safetensors.torch")
    files.save_model(source, folder / "model.safetensors")
    files.load_model(target, folder / "model.safetensors")


def through_accelerate(source, target, folder):
    accelerate = pytest.importorskip("accelerate")
    for model, method in ((source, "save_state"), (target, "load_state")):
        accelerator = accelerate.Accelerator(device_placement=False)
        accelerator.prepare(model)
        getattr(accelerator, method)(folder)


def through_a_pickle_and_safetensors(source, target, folder):
    torch.save(source, folder / "model.pt")
    through_safetensors(torch.load(folder / "model.pt", weights_only=False), target, folder)


def through_torch_save(source, target, folder):
    torch.save(source.state_dict(), folder / "model.pt")
    target.load_state_dict(torch.load(folder / "model.pt"))


@pytest.mark.parametrize(
    "move",
    [through_safetensors, through_accelerate, through_a_pickle_and_safetensors, through_torch_save],
)
def test_a_flattened_model_survives_a_checkpoint(device, move, tmp_path):
    def build():
        gru = torch.nn.GRU(5, 8).to(device, torch.bfloat16)
        return rnn.flatten_(torch.nn.Sequential(gru, model_with_rnns(device)))

    source, target = build(), build()
    move(source, target, tmp_path)
    assert rnn.why_not_flat(target) is None
    torch.testing.assert_close(*(list(m.parameters()) for m in (source, target)), rtol=0, atol=0)


def test_a_state_dict_still_shares_the_weights_memory(device):
    module = rnn.flatten_(rnn.flatten_(scattered("lstm", device)))
    assert len(module._state_dict_hooks) == 1
    state = module.state_dict()
    state["bias_hh_l1"].fill_(3)
    assert (module.bias_hh_l1 == 3).all()
    assert module.state_dict(keep_vars=True)["bias_hh_l1"] is module.bias_hh_l1
    del module
    assert (state["bias_hh_l1"] == 3).all()


# The position in ONNX of each of torch's gates, as docs/rnn.md gives it.
ONNX_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}


@pytest.mark.parametrize("cell", ONNX_GATES)
def test_the_order_of_onnxs_gates(cell):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    module, x, places = getattr(torch.nn, cell)(5, 8), torch.randn(4, 3, 5), ONNX_GATES[cell]
    ih, hh, *biases = stored = [torch.randn_like(p) for p in module.parameters()]
    for parameter, values in zip(module.parameters(), stored, strict=True):
        parameter.data = values.unflatten(0, (-1, 8))[places].flatten(0, 1)
    inputs = {"X": x, "W": ih[None], "R": hh[None], "B": torch.cat(biases)[None]}
    option = ", linear_before_reset = 1" * (cell == "GRU")
    declared = ", ".join(f"float{list(tensor.shape)} {name}" for name, tensor in inputs.items())
    graph = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 14]> g ({declared}) => (float[4, 1, 3, 8] Y) '
        f"{{ Y = {cell} <hidden_size = 8{option}> (X, W, R, B) }}"
    )
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (output,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(output)[:, 0], module(x)[0], rtol=1e-4, atol=1e-5)
