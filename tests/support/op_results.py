"""Computes each registered op's expected results from the references, and checks calls of it."""

import re

import elementwise_helpers as formulas
import torch
from op_arguments import call, tensors_of, written_by

from torch_ops._ops import divergence
from torch_ops._ops.norm import reference as norm
from torch_ops._ops.norm.gated import reference as gated
from torch_ops._ops.norm.group import reference as group
from torch_ops._ops.norm.options import ACTIVATIONS, GateOptions, Options
from torch_ops._ops.quant.dynamic import codes, magnitudes
from torch_ops._ops.quant.dynamic import reference as dynamic
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops._ops.quant.static import observer_reference
from torch_ops._ops.quant.static import reference as quant
from torch_ops._ops.quant.static.checks import torch_rounding
from torch_ops._ops.quant.static.options import Observation, QParams


def _norm(op, a):
    term, x = a.get("residual", a.get("addend")), a["input"]
    if a.get("gate") is not None:
        x = x * a["gate"]
    x = x if term is None else x + term
    dims = a.get("dims", len(a.get("normalized_shape", [None])))
    centered, offset = "rms" not in op, a.get("weight_offset", 0.0)
    options = Options(a.get("dim", -1), dims, a["eps"], offset, centered, True)
    mean = x.float().mean(-1)
    var = (x - mean[..., None]).square().mean(-1)
    results = {"summed": x, "mean": mean, "var": var, "moments": torch.stack([mean, var])}
    if (grad := a.get("grad", a.get("grad_output"))) is None:
        return results | {"output": norm.norm(x, a["weight"], a.get("bias"), options, x.dtype)}
    of_x, of_weight, of_bias = norm.norm_backward(grad, x, a["weight"], options, [True] * 3)
    of_x = of_x if a.get("grad_summed") is None else of_x + a["grad_summed"]
    return {"grad_input": of_x, "grad_addend": of_x, "grad_weight": of_weight, "grad_bias": of_bias}


def _gated_add(op, a):
    if "grad_output" not in a:
        return {"output": a["residual"] + a["input"].float() * a["gate"]}
    grad = a["grad_output"].float()
    of_gate = (grad * a["input"]).sum_to_size(a["gate"].shape)
    return {"grad_input": grad * a["gate"], "grad_gate": of_gate}


def _gated_add_norm(op, a):
    if "grad_output" not in a:
        return _norm(op, a)
    of_norm = _norm(op, a | {"input": a["summed"], "gate": None})
    of_sum = of_norm["grad_input"]
    return of_norm | _gated_add(op, a | {"grad_output": of_sum}) | {"grad_residual": of_sum}


def _rotated(x, a, transposed):
    def rotate(x):
        return formulas.exact_rope(x, a["cos"], a["sin"], a["interleaved"], a.get("per_pair"))

    x = x.double()
    return torch.autograd.functional.vjp(rotate, x, x)[1] if transposed else rotate(x)


def _rope(op, a):
    return {"output": _rotated(a["input"], a, a.get("transposed"))}


def _norm_rope(op, a):
    if "grad_output" in a:
        return _norm(op, a | {"grad_output": _rotated(a["grad_output"], a, True).float()})
    moments = a["input"].float().square().mean(-1)
    return {"output": _rotated(_norm(op, a)["output"], a, False), "moments": moments}


def _act_and_mul(op, a):
    activations = formulas.ACTIVATIONS | dict(enumerate(formulas.ACTIVATIONS.values()))
    factors = a.get("gate", a.get("input")).double(), a["up"].double()
    output, grads = torch.autograd.functional.vjp(
        lambda gate, up: activations[a["activation"]](gate) * up,
        factors,
        a.get("grad_output", factors[0]).double(),
    )
    return {"output": output, "grad_gate": grads[0], "grad_up": grads[1]}


def _gated(op, a):
    activation = ACTIVATIONS.get(a["activation"], a["activation"])
    options = GateOptions(
        a.get("dims", 1), a["eps"], a["weight_offset"], activation, a["gate_first"]
    )
    operands = a["input"], a["gate"], a["weight"], options
    if "grad_output" in a:
        grads = gated.gated_backward(a["grad_output"], *operands, True)
        return dict(zip(("grad_input", "grad_gate", "grad_weight"), grads, strict=True))
    moments = (a["input"] * norm.activate(a["gate"].float(), activation)[0]).square().mean(-1)
    return {"output": gated.gated(*operands, a["input"].dtype), "moments": moments}


def _group(op, a):
    # A backward op takes no eps, since that is already part of the saved statistics.
    options = group.Options(a["num_groups"], 1e-5 if "grad_output" in a else a["eps"], True)
    operands = a["input"], a["weight"], a["bias"], options
    if "grad_output" in a:
        grads = group.group_norm_backward(a["grad_output"], *operands, [True] * 3)
        return dict(zip(("grad_input", "grad_weight", "grad_bias"), grads, strict=True))
    var, mean = torch.var_mean(options.in_groups(a["input"].float()).flatten(2), -1, correction=0)
    statistics = torch.stack([mean, (var + a["eps"]).rsqrt(), 0 * mean], -1)
    return {"output": group.group_norm(*operands, a["input"].dtype), "statistics": statistics}


def _keep(op, a):
    normal = (a["input"] - a["moments"][0, :, None]) * (a["moments"][1, :, None] + a["eps"]).rsqrt()
    keeps = a["bias"].abs() + 2.0**-100 > 8 * (a["weight"] + a["weight_offset"]).abs()
    kept, values = a["kept"].clone(), normal[:, keeps][:, : a["kept"].shape[1]]
    kept[:, : values.shape[1]] = values
    return {"slots": torch.where(keeps, keeps.cumsum(0) - 1, -1), "kept": kept}


def _from_output(op, a):
    normal = (a["output"] - a["bias"]) / (a["weight"] + a["weight_offset"])
    normal[:, 0] = a["kept"][:, 0]
    grad = a["grad_output"].float()
    g = grad * (a["weight"] + a["weight_offset"])
    of_x = g - g.mean(-1, keepdim=True) - normal * (g * normal).mean(-1, keepdim=True)
    of_x *= (a["moments"][1, :, None] + a["eps"]).rsqrt()
    return {"grad_input": of_x, "grad_weight": (grad * normal).sum(0), "grad_bias": grad.sum(0)}


def _bits(device):
    return 1 << torch.arange(8, device=device)


def _mask(inside):
    flat = torch.nn.functional.pad(inside.flatten().long(), (0, -inside.numel() % 8))
    return (flat.view(-1, 8) * _bits(inside.device)).sum(-1)


def _select(op, a):
    inside = (a["mask"][:, None] & _bits(a["mask"].device)) != 0
    return {"grad_input": a["grad_output"] * inside.view(a["grad_output"].shape)}


def _quantize(op, a):
    fields = dict.fromkeys(("axis", "scale_number", "zero_point_number")) | a
    for name in ("scale", "zero_point"):
        if isinstance(a[name], int | float):
            fields |= {name: None, f"{name}_number": a[name]}
    if "rounding" not in a:
        fields["rounding"] = torch_rounding(fields["zero_point"], fields["axis"])
    qparams = QParams(**{name: fields[name] for name in QParams._fields if name in fields})
    x = a["input"]
    inside = quant.backward(torch.ones_like(x), x, qparams, 1.0)[0]
    results = {"output": quant.fake_quantize(x, qparams), "mask": _mask(inside)}
    if "grad" in a:
        scale, zero_point = torch.broadcast_tensors(qparams.scale, qparams.zero_point)
        pairs = qparams._replace(scale=scale, zero_point=zero_point)
        grads = quant.backward(a["grad"], x, pairs, a["grad_factor"])
        results |= zip(("grad_input", "grad_scale", "grad_zero_point"), grads, strict=True)
    return results


def _observe(op, a):
    step = Observation(**{name: a[name] for name in Observation._fields})
    if a["input"].numel():
        observer_reference.observe(a["input"], step)
    return a


def _divergence(op, a):
    output, grad = divergence.reference(a["input"], a["target"])
    return {"output": output, "grad_input": grad}


def _range(op, a):
    x = a["input"]
    if x.numel() == 0:  # the native op writes nothing
        return {"range": a["range"]}
    return {"range": torch.stack(x.aminmax())}


def _amax(op, a):
    if not a["input"].numel():  # the native op writes nothing
        return {name: a[name].clone() for name in ("amax", "running", "outliers")}
    amax = magnitudes.reference(a["input"], a["headroom"])
    running, outliers = a["running"].clone(), a["outliers"].clone()
    magnitudes.track(amax, running, outliers)
    return {"amax": amax, "running": running, "outliers": outliers}


def _spec_and_amax(a):
    fields, amax = {name: a[name] for name in Spec._fields[:-1]}, a["amax"]
    if amax is not None and amax.ndim:
        amax = amax.reshape(*amax.shape, *[1] * (a["input"].ndim - amax.ndim))
    return Spec(**fields, per_tensor=a.get("range") is not None or amax is not None), amax


def _codes(op, a):
    results = codes.encode(a["input"], *_spec_and_amax(a), a["importance"])
    return {name: t.view(torch.uint8) if t.itemsize == 1 else t for name, t in results.items()}


def _scheme(op, a):
    spec, amax = _spec_and_amax(a)
    x = a["input"].requires_grad_()
    given, learned = [], []
    if a["scale"] is not None and spec.exponent_bits:
        given = [a["scale"].reshape(spec.shape_of_scales(x))]
    elif a["scale"] is not None:
        shape = spec.shape_of_scales(x)
        given = [a[name].reshape(shape) for name in ("scale", "zero_point")]
        learned = given = [given[0].requires_grad_(), given[1].float().requires_grad_()]
    output = dynamic.fake_quantize(x, spec, *given, amax=amax, importance=a.get("importance"))
    grads = torch.autograd.grad(output, [x, *learned], a.get("grad", torch.ones_like(x)))
    results = {"output": output, "mask": _mask(grads[0] != 0)}
    results |= zip(("grad_input", "grad_scale", "grad_zero_point"), grads, strict=False)
    found = [x.new_empty(0)] * 2
    if x.numel() and not given:
        found = dynamic.find_qparams(dynamic.in_groups(x, spec), spec, amax)
    return results | {"found_scale": found[0], "found_zero_point": found[1]}


# An op's reference is the first one whose pattern matches a part of the op's name.
_REFERENCES = {
    "gated_add_norm": _gated_add_norm,
    "gated_add": _gated_add,
    "norm_rope": _norm_rope,
    "rope": _rope,
    "act_and_mul": _act_and_mul,
    "gated": _gated,
    "group_norm": _group,
    "keep_columns": _keep,
    "from_output": _from_output,
    "norm": _norm,
    "codes|^_quantize": _codes,
    "dynamic|scheme": _scheme,
    "_fake_quantize_backward": _select,
    "fake_quantize": _quantize,
    "observe": _observe,
    "divergence": _divergence,
    "range": _range,
    "amax": _amax,
    "_keep": lambda op, a: {"output": a["input"]},
    "_copy_state|_pin": lambda op, a: a,
}
# The names of the results, for the ops that return more than `output`. None marks an unchecked one.
_RETURNED = {
    "add_layer_norm": ["output", "summed"],
    "add_rms_norm": ["output", "summed"],
    "add_layer_norm/gate": ["output", "summed"],
    "add_rms_norm/gate": ["output", "summed"],
    "_norm": ["output", "summed", "moments"],
    "_norm_backward": ["grad_input", "grad_weight", "grad_bias"],
    "_gated_norm": ["output", "moments"],
    "_gated_norm_backward": ["grad_input", "grad_gate", "grad_weight"],
    "_gated_add_norm": ["output", "summed", "moments"],
    "_gated_add_norm_backward": [
        f"grad_{name}" for name in ("input", "residual", "gate", "weight", "bias")
    ],
    "_gated_add_backward": ["grad_input", "grad_gate"],
    "_rms_norm_rope": ["output", "moments"],
    "_rms_norm_rope_backward": ["grad_input", "grad_weight"],
    "_act_and_mul_backward": ["grad_gate", "grad_up"],
    "_group_norm": ["output", "statistics"],
    "_group_norm_backward": ["grad_input", "grad_weight", "grad_bias"],
    # The case of `_keep_columns_into` checks the last two.
    "_norm_saving_output": ["output", None, "moments", None, None],
    "_norm_backward_from_output": ["grad_input", "grad_weight", "grad_bias"],
    "_fake_quantize": ["output", "mask"],
    "_fake_quantize_backward": ["grad_input"],
    "_fake_quantize_learned_backward": ["grad_input", "grad_scale", "grad_zero_point"],
    "_copy_state": ["scale", "zero_point", "enabled"],
    "_pin": ["scale", "zero_point", "enabled"],
    "_dynamic_fake_quantize": ["output", "mask", "found_scale", "found_zero_point"],
    "_dynamic_fake_quantize/given": ["output", "mask"],
    "_dynamic_fake_quantize/amax": ["output", "mask"],
    "_dynamic_fake_quantize_backward/amax": ["grad_input"],
    "_quantize": ["codes", "scales", "zero_points"],
    "_quantize/search": ["codes", "scales"],
    "_quantize/amax": ["codes", "scales", "global_scale"],
    "_dynamic_fake_quantize_backward": ["grad_input", "grad_scale", "grad_zero_point"],
}


def _copy(tensor):
    """Returns a copy, or an empty tensor if there is no memory to read, which would crash torch."""
    if tensor.layout is not torch.strided:
        return tensor.cpu().to_dense()
    is_freed = tensor.numel() and not tensor.untyped_storage().nbytes()
    return torch.empty(0) if is_freed or tensor.is_meta else tensor.clone()


def _bytes(tensor):
    return _copy(tensor).cpu().contiguous().flatten().view(torch.uint8).tolist()


def _assert_right(case, arguments, results):
    op = case.partition("/")[0]
    reference = next(f for pattern, f in _REFERENCES.items() if re.search(pattern, op))
    expected = reference(op, arguments)
    written = [n for n in written_by(case) if n != "workspace" and arguments[n] is not None]
    for name, result in zip(written or _RETURNED.get(case, ["output"]), results, strict=True):
        if name is None:
            continue
        wanted = expected[name].detach().double().flatten()
        tolerance = 1e-2 if result.itemsize == 2 or _has_half(arguments) else 1e-4
        if not result.is_floating_point():
            tolerance = 0
        largest = max(wanted.nan_to_num(0, 0, 0).abs().tolist(), default=0)
        torch.testing.assert_close(
            result.double().flatten(),
            wanted,
            rtol=0,
            atol=tolerance * largest,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def _has_half(arguments):
    return any(tensor.dtype is torch.float16 for tensor in tensors_of(arguments).values())


def judge(case, arguments, culprits):
    """Calls the op, and returns "refused", "right", or a description of what went wrong.

    If the op raises, its message must match the pattern `culprits`, and every tensor must be
    unchanged. Otherwise its results must be the reference's. This returns a string instead of
    asserting, because pytest's traceback would print tensors whose memory has been freed.
    """
    tensors = tensors_of(arguments)
    copies = {name: _copy(tensor) for name, tensor in tensors.items()}
    before = {name: _bytes(tensor) for name, tensor in tensors.items()}
    try:
        results, message = call(case, arguments), None
    except (RuntimeError, IndexError, TypeError) as error:
        results, message = None, re.sub(r"^torch_ops[\w.]*: ", "", str(error))
    except Exception as error:
        return f"raised {error!r}"
    changed = [name for name, tensor in tensors.items() if _bytes(tensor) != before[name]]
    if message is not None:
        if changed:
            return f"refused, but changed {changed}"
        names_culprit = re.search(rf"(?<![a-z])({culprits})(?![a-z])", message.partition("\n")[0])
        return "refused" if names_culprit else f"refused with {message[:200]!r}"
    written = {tensors[name].data_ptr() for name in written_by(case) if name in tensors}
    if strays := [name for name in changed if tensors[name].data_ptr() not in written]:
        return f"changed {strays}"
    if results and all(t.is_meta for t in (*results, *tensors.values())):
        return "right"
    try:
        _assert_right(case, arguments | copies, results)
    except Exception as error:
        return f"accepted, but {' '.join(str(error).split())[:200]}"
    return "right"
