"""Writes the files beside it, which stand for what users wrote and stored with an earlier release.

Run it to add what is new: `python tests/stored/make.py`. It replaces nothing, since a file that no
longer works is a broken promise.
"""

import collections
import copy
import inspect
import re
from pathlib import Path

import torch
from torch.ao import quantization as ao

import torch_ops
from torch_ops import nn, qat, rnn, schemes

FOLDER = Path(__file__).parent
INTERFACE = FOLDER / "interface.txt"

PER_CHANNEL = {
    "observer": ao.MovingAveragePerChannelMinMaxObserver,
    "dtype": torch.qint8,
    "qscheme": torch.per_channel_symmetric,
    "quant_min": -8,
    "quant_max": 7,
}
SCHEMES = [
    schemes.AsymmetricInt(4, scale_dtype=None, eps=1e-3),
    schemes.SymmetricInt(3, per_tensor=True),
    schemes.MinMaxInt(3, group_size=4),
    schemes.Float8("e5m2", min_amax=0.1, max_amax=1.5),
    schemes.Float8ThenInt4(group_size=4),
]

BLOCK_SCHEMES = {
    "NVFP4": schemes.NVFP4(convention="torchao"),
    "MX": schemes.MX("e4m3", scale_rounding="rceil"),
    "Q4_0": schemes.Q4_0(),
    "tiles": schemes.Float8(block=(3, 2)),
    "narrow": schemes.SymmetricInt(4, group_size=4, narrow_range=True),
}


def accelerated():
    layers = torch.nn.LayerNorm(8), torch.nn.RMSNorm(8), ao.FakeQuantize()
    return torch_ops.accelerate(torch.nn.Sequential(*layers))


def accelerated_with_options():
    layers = torch.nn.GroupNorm(1, 3), torch.nn.LayerNorm(8), torch.nn.RMSNorm(8)
    options = {"low_precision_norms": True, "save_memory": True}
    return torch_ops.accelerate(torch.nn.Sequential(*layers), **options)


MODULES = {
    "LayerNorm": lambda: nn.LayerNorm(8, eps=1e-3),
    "LayerNorm2d": lambda: nn.LayerNorm2d(3),
    "GroupNorm": lambda: nn.GroupNorm(1, 3, activation="silu"),
    "RMSNorm": lambda: nn.RMSNorm(8),
    "FakeQuantize": lambda: nn.FakeQuantize(quant_min=0, quant_max=15),
    "FakeQuantize-per-channel": lambda: nn.FakeQuantize(**PER_CHANNEL),
    "FusedMovingAvgObsFakeQuantize": lambda: nn.FusedMovingAvgObsFakeQuantize(quant_max=15),
    "LearnableFakeQuantize": lambda: nn.LearnableFakeQuantize(quant_min=0, quant_max=15),
    "LearnableFakeQuantize-per-channel": lambda: nn.LearnableFakeQuantize(**PER_CHANNEL),
    **{
        f"DynamicFakeQuantize-{type(scheme).__name__}": lambda s=scheme: nn.DynamicFakeQuantize(s)
        for scheme in SCHEMES
    },
    **{
        f"DynamicFakeQuantize-{name}": lambda s=scheme: nn.DynamicFakeQuantize(s, dim=-2)
        for name, scheme in BLOCK_SCHEMES.items()
    },
    "accelerated": accelerated,
    "accelerated-guarded": accelerated,  # whose pickle also names the guard around each call
    "accelerated-options": accelerated_with_options,
}
SPEC = rnn.RNNSpec("lstm", 3, 4, 2, True, 2, "input", torch.float16)
VALUES = {
    "schemes": SCHEMES,
    "rnn": [SPEC, rnn.weight_layout(SPEC)],
    "TensorShape": torch_ops.TensorShape(torch.bfloat16, (None, 3)),
    # A stored torch.fx graph names them as a pickle does.
    "functions": [
        *(torch_ops.layer_norm, torch_ops.add_layer_norm),
        *(torch_ops.rms_norm, torch_ops.add_rms_norm),
        *(torch_ops.fake_quantize, torch_ops.dynamic_fake_quantize),
        torch_ops.fake_quantize_per_tensor_affine,
        torch_ops.fake_quantize_per_channel_affine,
    ],
    "functions-0.2": [torch_ops.group_norm, torch_ops.gated_rms_norm, torch_ops.quantize],
    "entry_points": [
        *(torch_ops.accelerate, torch_ops.restore, torch_ops.report),
        *(qat.prepare, qat.set_enabled, qat.bake, qat.export),
        *(getattr(torch_ops.lowlevel, name) for name in torch_ops.lowlevel.__all__),
    ],
    "recipes": [qat.Recipe(scheme, scheme) for scheme in BLOCK_SCHEMES.values()],
    # What the pickle of a mixture or of a PEFT model names. A whole one needs those libraries as
    # they were.
    "qat_classes": [
        *(qat.layers.PreparedExperts, qat.lora.MergingLora),
        qat.adapter_files.RunningMaxima,
    ],
}


def step(module, x):
    """The output and the gradients of one step of training."""
    x = x.clone().requires_grad_()
    output = module(x)
    grads = torch.autograd.grad(output, [x, *module.parameters()], x.detach().cos())
    return [output.detach(), *grads]


def store_module(name):
    """A module after some training, and what its next step gives."""
    torch.manual_seed(0)
    rows = 32 if name.partition("-")[2] in BLOCK_SCHEMES else 1
    module, (first, x) = MODULES[name](), torch.randn(2, 2, 3, rows, 8)
    module(first)
    for parameter in module.parameters():
        parameter.data *= 1 + torch.rand_like(parameter) / 4
        parameter.data += torch.rand_like(parameter) / 8
    torch.save(module, FOLDER / f"{name}.module.pt")
    saved = copy.deepcopy(module.state_dict())  # before the step moves it on
    record = {"state_dict": saved, "input": x.clone(), "results": step(module, x)}
    torch.save(record, FOLDER / f"{name}.state.pt")


def flat_gru():
    torch.manual_seed(0)
    return rnn.flatten_(torch.nn.GRU(3, 4, dtype=torch.bfloat16))


def accelerated_qat_linear():
    """The first release stored it, which also patched the linear layer."""
    from torchao.quantization import qat

    torch.manual_seed(0)
    config = qat.IntxFakeQuantizeConfig(torch.int8, group_size=4)
    return torch_ops.accelerate(qat.FakeQuantizedLinear(8, 4, weight_config=config))


def quantized():
    return torch_ops.quantize(torch.linspace(-3, 5, 64).view(16, 4), schemes.NVFP4(), dim=0)


def prepared(recipe="nvfp4"):
    """With fused layers and a calibrated scale."""
    torch.manual_seed(0)
    layers = {name: torch.nn.Linear(16, 16) for name in ("gate_proj", "up_proj")}
    model = qat.prepare(torch.nn.Sequential(collections.OrderedDict(layers)), recipe)
    model(torch.linspace(-3, 5, 32).view(2, 16))
    return model.eval()


def prepared_encoder(recipe="nvfp4"):
    """Has a hook on its linear layers, and one of them is switched off."""
    torch.manual_seed(0)
    model = qat.prepare(torch.nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), recipe)
    model(torch.linspace(-3, 5, 96).view(2, 3, 16))
    qat.set_enabled(model.linear2, False)
    return model.eval()


def prepared_sibling(recipe="nvfp4"):
    """Is pickled without its parent, and shares its amax with a sibling of larger weights."""
    model = prepared(recipe)
    model.gate_proj.weight.data *= 3
    return model.up_proj


def store_adapter(folder):
    """PEFT's files for LoRA on `prepared()`, and what the model then gives."""
    import peft

    config = peft.LoraConfig(r=2, target_modules=["gate_proj", "up_proj"], init_lora_weights=False)
    model, x = peft.get_peft_model(prepared(), config), torch.randn(4, 16) * 9
    model.train()(x)  # which raises the running maxima
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    torch.save({"input": x / 3, "output": model.eval()(x / 3).detach()}, folder / "results.pt")


def _signature(function):
    """Without annotations, or the module in which torch happens to keep a default's class."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", str(bare))


def _describe_class(path, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("torch_ops")]
    members = {name for base in ours for name in vars(base)}
    # Torch's own signatures vary with its version, and only the `create_` functions make the other.
    has_signature = members & {"__init__", "__new__"} and kind.__name__ != "TensorDescriptor"
    yield path + (_signature(kind) if has_signature else "")
    base = next(base for base in kind.__mro__[1:] if not base.__name__.startswith("_"))
    if base is not object:
        yield f"{path} extends {base.__name__}"
    fields = getattr(kind, "__dataclass_fields__", getattr(kind, "_fields", ()))
    for name in sorted(name for name in members - set(fields) if not name.startswith("_")):
        member = getattr(kind, name)
        yield f"{path}.{name}" + (_signature(member) if callable(member) else "")


def public_names(module=torch_ops):
    """Each with what it names."""
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from public_names(value)


def public_schemas():
    names = sorted(torch._C._dispatch_get_all_op_names())
    ours = (name for name in names if name.startswith("torch_ops::") and "::_" not in name)
    return [torch._C._get_schema(*name.partition(".")[::2]) for name in ours]


def interface():
    """A line for each public name, member of a class, key of a report, and op."""
    for path, value in public_names():
        if inspect.isclass(value):
            yield from _describe_class(path, value)
        else:
            yield path + (_signature(value) if callable(value) else "")
    yield from (f"torch_ops.list_devices has {key}" for key in vars(torch_ops.list_devices()[0]))
    yield from (f"torch_ops.list_targets has {key}" for key in torch_ops.list_targets())
    yield from (f"torch_ops.settings has {key}" for key in torch_ops.settings())
    fields = vars(torch_ops.report(torch.nn.Identity()))
    yield from (f"torch_ops.report has {key}" for key in fields if not key.startswith("_"))
    yield from (f"torch_ops.qat.prepare has {name}" for name in qat.recipes.NAMED)
    yield from map(str, public_schemas())


if __name__ == "__main__":
    for name in MODULES:
        if not (FOLDER / f"{name}.module.pt").exists():
            store_module(name)
    for name, value in VALUES.items():
        if not (FOLDER / f"{name}.pt").exists():
            torch.save(value, FOLDER / f"{name}.pt")
    prepared_models = prepared, prepared_encoder, prepared_sibling
    for build in (flat_gru, accelerated_qat_linear, quantized, *prepared_models):
        if not (FOLDER / f"{build.__name__}.pt").exists():
            torch.save(build(), FOLDER / f"{build.__name__}.pt")
    if not (FOLDER / "adapter").exists():
        store_adapter(FOLDER / "adapter")
    if not (FOLDER / "checkpoint").exists():
        qat.export(prepared(), FOLDER / "checkpoint")
    recorded = INTERFACE.read_text().splitlines() if INTERFACE.exists() else []
    INTERFACE.write_text("".join(f"{line}\n" for line in dict.fromkeys([*recorded, *interface()])))
