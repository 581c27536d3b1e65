"""Makes valid arguments for every registered op, and calls an op to collect what it wrote."""

import math

import torch

import torch_ops._torch_ao.observing  # noqa: F401 (it registers the ops that load on first use)
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.static import options
from torch_ops.schemes import MX, NVFP4, Float8

REGISTERED = sorted(
    name.removeprefix("torch_ops::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("torch_ops::")
)


def overload(case):
    """Returns the op of a case. A case is an op's name, optionally followed by "/" and a label."""
    name, _, variant = case.partition("/")[0].partition(".")
    return getattr(getattr(torch.ops.torch_ops, name), variant or "default")


def schema_of(case):
    return {argument.name: argument for argument in overload(case)._schema.arguments}


def _table(shape, dtype):
    """Returns each case's arguments by name, with a pair of sizes and dtype for each tensor.

    An entry may have more names than the op's schema, and the others are then ignored.
    """
    rows, width = shape
    real = torch.promote_types(dtype, torch.float32)
    whole, columns, per_row = (shape, dtype), ((width,), dtype), ((rows,), real)
    codes, mask = ((rows,), torch.int32), ((math.ceil(rows * width / 8),), torch.uint8)
    common = {"workspace": ((64 * (rows + width),), real), "strides": [width, 1]}
    common |= dict.fromkeys(("input", "output", "grad", "grad_output", "grad_input"), whole)
    common |= {"wanted": [True] * 3, "quant_min": -8, "quant_max": 7, "group_size": None}

    norm = common | dict.fromkeys(("residual", "addend", "summed", "grad_summed"), whole)
    norm |= dict.fromkeys(("weight", "bias", "grad_weight", "grad_bias"), columns)
    norm |= dict.fromkeys(("mean", "var"), ((rows, 1), real)) | {"moments": ((2, rows), real)}
    norm |= {"normalized_shape": [width], "dim": -1, "dims": 1, "eps": 1e-5, "weight_offset": 0.0}
    norm |= {"centered": True, "trailing": True, "out_dtype": dtype}
    norm |= {"narrow_dtype": None, "grad_addend": None}

    gated = norm | {"gate": whole, "grad_gate": whole, "moments": ((1, rows), real)}
    gated |= {"activation": 1, "gate_first": True, "with_weight": True}
    added = norm | {"gate": columns, "grad_gate": columns, "grad_residual": whole}
    rotated = norm | dict.fromkeys(("cos", "sin"), ((rows, width // 4 * 2), dtype))
    rotated |= {"interleaved": False, "per_pair": False, "transposed": False}
    rotated |= {"moments": ((1, rows), real), "with_weight": True}
    in_pairs = rotated | dict.fromkeys(("cos", "sin"), ((width // 2,), real))
    in_pairs |= {"interleaved": True, "per_pair": True, "transposed": True}
    activated = common | dict.fromkeys(("gate", "up", "grad_gate", "grad_up"), whole)
    activated |= {"activation": 2, "gate_first": False, "wanted": [True] * 2}
    saving = norm | {
        "slots": ((width,), torch.int32),
        "kept": ((rows, width), dtype),
        "input_dtype": dtype,
    }
    norm |= {"save_output": False}
    count = 1 + (width % 2 == 0)
    grouped = norm | {"num_groups": count, "statistics": ((rows, count, 3), real), "silu": True}
    grouped |= {"activation": "silu", "channels_last": False}

    channels = common | dict.fromkeys(("scale", "grad_scale", "grad_zero_point"), per_row)
    channels |= {"zero_point": codes, "scale_number": 0.0, "zero_point_number": 0.0, "axis": 0}
    channels |= {"rounding": options.TORCH, "convention": "torch", "grad_factor": 1.0}
    channels |= {"enabled": ((1,), torch.uint8), "mask": mask}
    numbers = channels | {"scale": None, "zero_point": None, "scale_number": 0.3, "axis": None}
    per_group = (rows, math.ceil(width / 8))
    groups = channels | {"axis": None, "group_size": 8, "zero_point": (per_group, torch.int32)}
    groups |= dict.fromkeys(("scale", "grad_scale", "grad_zero_point"), (per_group, real))

    observer = channels | dict.fromkeys(("min_val", "max_val", "scale"), ((rows,), torch.float32))
    observer |= dict.fromkeys(("observing", "deriving"), ((1,), torch.int64))
    observer |= {"eps": ((1,), torch.float32), "averaging_constant": 0.5}
    observer |= {"rule": options.SYMMETRIC, "symmetric_zero_point": 0, "records_grad": True}

    found = common | {"scale_rule": rules.ASYMMETRIC, "scaling": rules.RECIPROCAL}
    found |= {"exponent_bits": 0, "mantissa_bits": 0, "scale_dtype": 2, "min_scale": None}
    found |= {"min_range": 0.0, "max_range": math.inf, "after_float8": False}
    found |= {"per_tensor": False, "with_found": True, "tile_rows": None, "amax": None}
    found |= {"search": False, "importance": None}
    found |= dict.fromkeys(("range", "scale", "zero_point", "grad_scale", "grad_zero_point"))
    found |= {"with_mask": width % 8 == 0, "wanted": [False] * 2}
    found |= {"mask": None if width % 8 else mask}
    found |= {"found_scale": per_row, "found_zero_point": codes}
    none_found = found | {"found_scale": None, "found_zero_point": None, "with_found": False}
    ranged = none_found | {"range": ((2,), real)}
    given = none_found | {"scale_rule": rules.GIVEN, "zero_point": codes, "wanted": [True] * 2}
    given |= dict.fromkeys(("scale", "grad_scale", "grad_zero_point"), per_row)
    shared = none_found | {"amax": ((rows, 1), real), "per_tensor": True}

    coded = none_found | {"quant_min": -128, "quant_max": 127, "codes": (shape, torch.uint8)}
    coded |= {"scales": per_row, "zero_points": codes, "global_scale": None}
    nvfp4 = shared | dict(zip(rules.Spec._fields, NVFP4()._spec(), strict=True))
    nvfp4 |= {"codes": ((rows, width // 2), torch.uint8), "zero_points": None}
    nvfp4 |= {"scales": ((rows, width // 16), torch.uint8), "global_scale": per_row}
    searched = none_found | dict(zip(rules.Spec._fields, MX(search=True)._spec(), strict=True))
    searched |= {"group_size": 8, "importance": ((width,), real), "mask": None, "with_mask": False}
    searched |= {"codes": nvfp4["codes"], "scales": ((rows, width // 8), torch.uint8)}
    searched |= {"zero_points": None, "global_scale": None}
    tiles = none_found | dict(zip(rules.Spec._fields, Float8(block=(4, 8))._spec(), strict=True))
    tiles["mask"] = None
    scaled = tiles | {"scale_rule": rules.GIVEN, "tile_rows": None, "group_size": None}
    scaled["scale"] = per_row

    return {
        "layer_norm": norm,
        "rms_norm": norm,
        "add_layer_norm": norm | {"gate": None},
        "add_layer_norm/gate": added,
        "add_rms_norm": norm | {"gate": None},
        "add_rms_norm/gate": added,
        "_norm": norm,
        "_norm_backward": norm,
        "_norm_into": norm,
        "_norm_backward_into": norm,
        "_norm_backward_into/narrow": norm | {"grad_addend": (shape, torch.bfloat16)},
        "gated_rms_norm": gated | {"activation": "silu"},
        "_gated_norm": gated,
        "_gated_norm_backward": gated,
        "_gated_norm_into": gated,
        "_gated_norm_backward_into": gated,
        "_gated_add_norm": added,
        "_gated_add_norm_backward": added,
        "_gated_add_norm_into": added,
        "_gated_add_norm_backward_into": added,
        "_gated_add": added,
        "_gated_add_backward": added | {"wanted": [True] * 2},
        "_gated_add_into": added,
        "_gated_add_backward_into": added,
        "rope": rotated,
        "_rope": rotated,
        "_rope_into": rotated,
        "_rope_into/pairs": in_pairs,
        "rms_norm_rope": rotated,
        "_rms_norm_rope": rotated,
        "_rms_norm_rope_backward": rotated,
        "_rms_norm_rope_into": rotated,
        "_rms_norm_rope_backward_into": rotated,
        "act_and_mul": activated | {"activation": "gelu"},
        "_act_and_mul": activated,
        "_act_and_mul_backward": activated,
        "_act_and_mul_into": activated,
        "_act_and_mul_backward_into": activated,
        "_norm_saving_output": saving,
        "_norm_backward_from_output": saving,
        "_keep_columns_into": saving,
        "_norm_backward_from_output_into": saving,
        "group_norm": grouped,
        "_group_norm": grouped,
        "_group_norm_backward": grouped,
        "_group_norm_into": grouped,
        "_group_norm_backward_into": grouped,
        "_layer_norm_forward_into": norm,
        "_layer_norm_inference_into": norm,
        "_layer_norm_backward_into": norm,
        "fake_quantize": groups,
        "fake_quantize_per_tensor_affine": numbers | {"scale": 0.3, "zero_point": 1},
        "fake_quantize_per_tensor_affine.tensor_qparams": numbers
        | {"scale": ((1,), real), "zero_point": ((1,), torch.int32)},
        "fake_quantize_per_channel_affine": channels,
        "_fake_quantize": channels,
        "_fake_quantize_backward": channels,
        "_fake_quantize_learned": channels,
        "_fake_quantize_learned_backward": channels,
        "_fake_quantize_into": channels,
        "_fake_quantize_into/numbers": numbers,
        "_fake_quantize_into/groups": groups,
        "_fake_quantize_backward_into": channels,
        "_fake_quantize_grads_into": channels,
        "_fake_quantize_grads_into/groups": groups,
        "_observe": observer,
        "_observe_into": observer,
        "_copy_state": observer | {"site": 0},
        "_pin": observer,
        "_keep": common,
        "_divergence_into": common | {"target": whole, "output": per_row},
        "_range_into": ranged,
        "_amax_into": common
        | {
            "headroom": 2,
            "amax": ((), real),
            "running": ((), real),
            "outliers": ((2,), torch.int32),
        },
        "_dynamic_fake_quantize": found,
        "_dynamic_fake_quantize/given": given,
        "_dynamic_fake_quantize/amax": shared,
        "_dynamic_fake_quantize_backward": given,
        "_dynamic_fake_quantize_backward/amax": shared,
        "_quantize": coded,
        "_quantize/amax": nvfp4,
        "_codes_into": coded,
        "_codes_into/range": coded
        | {"range": ((2,), real), "scales": ((1,), real), "zero_points": ((1,), torch.int32)},
        "_codes_into/amax": nvfp4,
        "_scheme_into/amax": shared,
        "_dynamic_fake_quantize/search": searched,
        "_quantize/search": searched,
        "_codes_into/search": searched,
        "_scheme_into/search": searched,
        "_scheme_into/given floats": scaled,
        "_scheme_into/tiles": tiles,
        "_scheme_backward_into/amax": shared,
        "_scheme_into": found,
        "_scheme_into/range": ranged,
        "_scheme_into/given": given,
        "_scheme_backward_into": given,
        "_scheme_backward_into/range": ranged,
    }


CASES = list(_table((6, 16), torch.float32))
NATIVE_OPS = [case for case in CASES if case.endswith("_into")]


def laid_out(case, device, allocate, shape=(6, 16), dtype=torch.float32):
    """Returns the arguments, with each tensor from `allocate(sizes, dtype=..., device=...)`."""
    table = _table(shape, dtype)[case]
    return {
        name: allocate(value[0], dtype=value[1], device=device)
        if isinstance(value := table[name], tuple)
        else value
        for name in schema_of(case)
    }


def _random(sizes, dtype, device):
    if dtype.is_floating_point:
        return torch.randn(sizes, dtype=dtype, device=device)
    return torch.randint(1, 4, sizes, dtype=dtype, device=device)


def good_arguments(case, device):
    """Returns arguments with random values that are consistent with each other."""
    arguments = laid_out(case, device, _random)
    tensors = tensors_of(arguments)
    if "scale" in tensors:
        tensors["scale"].uniform_(0.1, 0.3)
    if "importance" in tensors:
        tensors["importance"].abs_()
    if case == "_keep_columns_into":  # a weight of zero makes the op keep every column
        tensors["weight"].zero_()
    if "from_output" in case:  # imitates a forward pass that kept only the first column
        normal = torch.nn.functional.layer_norm(tensors["output"], tensors["weight"].shape, eps=0)
        normal /= (1 + arguments["eps"]) ** 0.5
        tensors["output"].copy_(normal * tensors["weight"].uniform_(1, 2) + tensors["bias"])
        tensors["moments"].fill_(1)
        tensors["slots"].fill_(-1)[0] = 0
        tensors["kept"].copy_(normal)
    if "eps" in tensors:
        tensors["eps"].fill_(1e-7)
    if (x := tensors.get("input")) is not None:
        if "gated_add_norm_backward" in case:  # the moments are those of the sum
            x = tensors["summed"]
        if "range" in tensors:  # a float16 copy of the input must have the same range
            x.copy_(x.half())
        var, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        facts = {"mean": mean, "var": var, "moments": torch.stack([mean, var])[..., 0]}
        if "rope" in case:
            facts["moments"] = x.square().mean(-1)[None]
        if "gate_first" in arguments and "gate" in tensors:
            product = x * torch.nn.functional.silu(tensors["gate"])
            facts["moments"] = product.square().mean(-1)[None]
        if "statistics" in tensors:
            var, mean = torch.var_mean(
                x.view(len(x), arguments["num_groups"], -1), -1, correction=0
            )
            facts["statistics"] = torch.stack(
                [mean, (var + arguments["eps"]).rsqrt(), 0 * mean], -1
            )
        facts["range"] = torch.stack(x.aminmax())
        for name in tensors.keys() & facts.keys() - set(written_by(case)):
            tensors[name].copy_(facts[name])
    return arguments


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def written_by(case):
    return [name for name, argument in schema_of(case).items() if argument.is_write]


def call(case, arguments):
    """Calls the op, and returns its results or the tensors that it wrote, except its workspace."""
    returned = overload(case)(**arguments)
    if not written_by(case):
        return [returned] if torch.is_tensor(returned) else list(returned)
    if returned == -1:  # no CUDA kernel fuses this call, so Python would compose it from others
        raise RuntimeError(f"no kernel takes this {' or '.join(tensors_of(arguments))}")
    if returned:  # the CUDA kernel needs a workspace of this size
        return call(case, arguments | {"workspace": arguments["workspace"].new_empty(returned)})
    results = (arguments[name] for name in written_by(case) if name != "workspace")
    return [result for result in results if result is not None]
