"""Every registered op refuses a tensor of the wrong size, dtype, device, layout or place."""

import fnmatch
import itertools
import re

import pytest
import torch
from op_arguments import (
    CASES,
    REGISTERED,
    good_arguments,
    laid_out,
    schema_of,
    tensors_of,
    written_by,
)
from op_results import judge


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def retyped(of_floats, of_integers):
    return lambda t: t.to(of_floats if t.is_floating_point() else of_integers)


SPOILERS = {
    "shorter": lambda t: torch.atleast_1d(t)[..., :-1].clone(),
    "longer": lambda t: torch.cat([t := torch.atleast_1d(t), t[..., :1]], -1),
    "fewer rows": lambda t: torch.atleast_1d(t)[:-1].clone(),
    "higher rank": lambda t: torch.stack([t, t]),
    "rank 0": lambda t: t.flatten()[0].clone(),
    "empty": lambda t: torch.atleast_1d(t)[:0].clone(),
    "bool": lambda t: t.bool(),
    "complex": lambda t: t.cfloat(),
    "float8": lambda t: t.float().to(torch.float8_e4m3fn),
    "other kind": retyped(torch.int32, torch.float32),
    "wider": retyped(torch.float64, torch.int16),
    "narrower": retyped(torch.float16, torch.int8),
    "meta": lambda t: t.to("meta"),
    "sparse": lambda t: t.cpu().to_sparse().to(t.device),
    "freed": freed,
    "freed slice": lambda t: freed(t.new_empty(t.numel() + 1)[1:].view(t.shape)),
}
SIZES = {"shorter", "longer", "fewer rows", "higher rank", "rank 0", "empty"}
WIDTHS = {"wider", "narrower"}

# These changes are legal, and must give the right result. Each entry has patterns for the cases,
# the arguments that are changed, and the spoilers that change them.
LEGAL = [
    ("*", "workspace", SIZES),  # an op that needs more says so
    # The norms take any rows, and convert between float32 and 16 bits.
    ("layer_norm rms_norm", "input", {"fewer rows", "higher rank", "empty", "narrower"}),
    ("add_* _norm", "input residual", {"narrower"}),
    ("_norm_into", "addend output", {"narrower"}),
    ("_layer_norm_forward_into _layer_norm_inference_into", "input output", {"narrower"}),
    (
        "_norm_backward _norm_backward_into _layer_norm_backward_into",
        "grad grad_output",
        {"narrower"},
    ),
    ("_norm_backward_into/narrow", "grad_addend", {"narrower"}),
    ("gated_rms_norm", "input gate", {"narrower"}),
    ("_gated_norm_backward* _group_norm_backward*", "grad_output", {"narrower"}),
    ("_gated_norm_into _group_norm_into", "output", {"narrower"}),
    ("*group_norm _group_norm_into _group_norm_backward _keep_columns_into", "input", {"narrower"}),
    ("*group_norm", "input", {"fewer rows", "empty"}),
    ("_norm_saving_output", "input", {"fewer rows", "higher rank", "empty", "narrower"}),
    ("_keep_columns_into *from_output*", "kept", {"shorter", "longer"}),
    ("_keep_columns_into", "kept", {"narrower"}),
    ("*rms_norm", "weight", {"float8", *WIDTHS}),  # any floating weight, as in torch
    ("rms_norm", "input", {"wider"}),
    # Only the shape of this bias is read.
    ("_norm_backward _gated_add_norm_backward", "bias", {"freed", "freed slice"}),
    # RoPE and the gated adds mix float32 with 16 bits, and rotate the start of any head.
    ("*rope _rms_norm_rope_backward _*rope_into*", "input", {"narrower"}),
    ("_gated_add _gated_add_norm _gated_add*_backward", "input", {"narrower"}),
    ("_gated_add_into _gated_add_norm_into", "input", {"narrower"}),
    ("_gated_add_norm_backward", "summed", {"narrower"}),
    ("_gated_add_norm_backward* _rms_norm_rope_backward*", "grad_output", {"narrower"}),
    ("_*rope_into* _gated_add_norm_into", "output", {"narrower"}),
    ("_gated_add _gated_add_into", "residual", {"narrower"}),
    ("_gated_add _gated_add_into _gated_add_backward", "gate", {"narrower", "rank 0"}),
    ("rope", "input", {"shorter", "longer", "higher rank", "wider"}),
    ("_rope", "input", {"shorter"}),  # The strides still fit.
    ("*rms_norm_rope", "input", {"higher rank"}),
    ("rms_norm_rope", "input", {"wider"}),
    ("rms_norm_rope add_rms_norm/gate", "weight", {"float8", *WIDTHS}),
    # The quantizers read their parameters and switches in whatever dtype they have.
    ("fake_quantize* _fake_quantize*", "scale", WIDTHS),
    ("*/given _scheme_backward_into _dynamic*_backward", "scale", {"narrower"}),
    ("*quantize* *scheme*", "zero_point", {"other kind", *WIDTHS}),
    ("_observe*", "zero_point", {"other kind"}),
    ("_observe", "eps min_val scale zero_point", WIDTHS),  # The reference serves these.
    ("*", "enabled observing deriving", {"rank 0", *WIDTHS}),
    # A scale or a zero point that broadcasts.
    ("fake_quantize */groups", "scale zero_point", {"shorter", "rank 0"}),
    ("*.tensor_qparams", "scale zero_point", {"rank 0"}),
    # An input may change in any way that no other argument has to agree with.
    ("fake_quantize* _fake_quantize _fake_quantize_learned _observe", "input", WIDTHS),
    ("_dynamic_fake_quantize _dynamic*/given", "input", WIDTHS),
    ("_keep", "input", {*SPOILERS, "elsewhere"} - {"sparse", "freed", "freed slice"}),
    (
        "_copy_state _pin",
        "observing scale zero_point enabled",
        {*SPOILERS, "elsewhere"} - {"sparse", "freed", "freed slice", "meta"},
    ),
    ("_fake_quantize_backward", "grad_output", WIDTHS),
    ("_observe_into _range_into _amax_into", "input", {"narrower"}),
    ("*per_tensor* _range* _amax*", "input", SIZES),
    ("_dynamic_fake_quantize", "input", {"fewer rows", "empty"}),  # The strides still fit.
    ("_quantize", "input", {*SIZES, *WIDTHS, "elsewhere", "meta"}),
    ("_dynamic_fake_quantize/search", "input", {"fewer rows", "empty", "narrower"}),
    ("_quantize/search", "input", {"fewer rows", "higher rank", "empty", "narrower"}),
    ("_dynamic_fake_quantize/amax _quantize/amax _codes_into*", "input", {"narrower"}),
    ("_dynamic*/amax _quantize/amax _scheme*/amax _amax_into", "amax running", {"rank 0"}),
    ("_codes_into/range", "scales zero_points", {"rank 0"}),
    ("*per_channel* _observe*", "input", {"shorter", "longer"}),
    ("fake_quantize", "input", {"shorter", "higher rank"}),
    ("_fake_quantize_learned", "input", {"shorter"}),  # with no mask, its output may have gaps
    ("fake_quantize_per_tensor_affine _dynamic_fake_quantize", "input", {"elsewhere", "meta"}),
]
# An op compares its other tensors with the first of these that it has. If that one is spoiled, the
# error may name any of the others.
YARDSTICKS = ("input", "gate", "output", "grad_output", "observing")
# These ops have a second such tensor.
SECOND_YARDSTICKS = {
    "*rope*": "cos",
    "_gated_add_norm*backward*": "summed",
    "_gated_add_n*": "residual",
}
# These outputs may be the very same view as an input.
IN_PLACE = {
    ("_layer_norm_forward_into", "output", "input"),
    ("_layer_norm_inference_into", "output", "input"),
    ("_layer_norm_backward_into", "grad_input", "grad"),
    ("_fake_quantize_into", "output", "input"),
    ("_divergence_into", "grad_input", "input"),
    ("_act_and_mul_backward_into", "grad_up", "grad_output"),
}
WRITING_CASES = [case for case in CASES if written_by(case)]


def is_legal(case, name, spoiler):
    return any(
        spoiler in spoilers
        and name in names.split()
        and any(fnmatch.fnmatchcase(case, pattern) for pattern in patterns.split())
        for patterns, names, spoilers in LEGAL
    )


def test_every_registered_op_has_a_case():
    assert sorted({case.partition("/")[0] for case in CASES}) == REGISTERED


@pytest.mark.parametrize("op", REGISTERED)
def test_every_tensor_argument_has_a_case(op):
    cases = [case for case in CASES if case.partition("/")[0] == op]
    given = {name for case in cases for name in tensors_of(good_arguments(case, "cpu"))}
    assert given == {name for name, a in schema_of(op).items() if "Tensor" in str(a.type)}


@pytest.mark.parametrize("case", CASES)
def test_the_unchanged_arguments_are_good(device, case):
    assert judge(case, good_arguments(case, device), "") == "right"


def surprises(case, device, spoilers):
    names = list(tensors_of(good_arguments(case, device)))
    yardsticks = [next(name for name in YARDSTICKS if name in names)]
    yardsticks += [name for ops, name in SECOND_YARDSTICKS.items() if fnmatch.fnmatch(case, ops)]
    found = {}
    for name, (spoiler, spoil) in itertools.product(names, spoilers.items()):
        arguments = good_arguments(case, device)
        arguments[name] = spoil(arguments[name])
        is_relative = name in yardsticks and spoiler in SIZES | WIDTHS
        culprits = "|".join(schema_of(case)) if is_relative else name
        if (name, spoiler) == ("weight", "narrower"):  # the two must share a dtype
            culprits += "|bias"
        if (name, spoiler) == ("amax", "rank 0"):  # Such an amax gives one global scale.
            culprits += "|global_scale"
        if "act_and_mul" in case and name == "input":  # The native op calls it the gate.
            culprits += "|gate"
        outcome = judge(case, arguments, culprits)
        # On a GPU, a fusion with a norm is composed if its output is narrower than its input.
        is_fusion = re.fullmatch(r"_(gated_norm|gated_add_norm|rms_norm_rope)\w*_into", case)
        is_composed = device == "cuda" and is_fusion and "output" in name
        if outcome != ("right" if is_legal(case, name, spoiler) and not is_composed else "refused"):
            found[name, spoiler] = outcome
    return found


@pytest.mark.parametrize("case", CASES)
def test_spoiled_tensors(device, case):
    assert not surprises(case, device, SPOILERS)


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("home", "away"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_one_tensor_on_another_device(case, home, away):
    assert not surprises(case, home, {"elsewhere": lambda t: t.to(away)})


@pytest.mark.parametrize("case", CASES)
def test_none_for_a_required_tensor(device, case):
    required = [name for name, a in schema_of(case).items() if str(a.type) == "Tensor"]
    outcomes = {n: judge(case, good_arguments(case, device) | {n: None}, n) for n in required}
    assert outcomes == dict.fromkeys(required, "refused")


def test_arguments_that_size_an_allocation(device):
    """Python reads these before the native op can."""
    case = "_fake_quantize_learned_backward"
    arguments = good_arguments(case, device) | {"scale": None, "zero_point": None}
    assert judge(case, arguments, "scale and zero_point") == "refused"
    large = laid_out("_norm_backward", device, torch.ones, (3, 11_000))
    for moments in (large["moments"][0], large["moments"][:, :0]):
        assert judge("_norm_backward", large | {"moments": moments}, "moments") == "refused"


def overlapped(first, second, at_the_end):
    """Returns views like these two that overlap, at their starts or at the end of `first`."""
    start = (first.nbytes - 1) // second.itemsize * second.itemsize if at_the_end else 0
    buffer = first.new_zeros(first.nbytes + second.nbytes, dtype=torch.uint8)
    return [
        buffer[offset : offset + t.nbytes].view(t.dtype).view(t.shape)
        for t, offset in ((first, 0), (second, start))
    ]


@pytest.mark.parametrize("case", WRITING_CASES)
def test_what_is_written_overlaps_nothing(device, case):
    names, found = list(tensors_of(good_arguments(case, device))), {}
    for first, second, at_the_end in itertools.product(names, names, (False, True)):
        if first == second or not {first, second} & set(written_by(case)):
            continue
        arguments = good_arguments(case, device)
        values = {name: arguments[name] for name in (first, second)}
        arguments[first], arguments[second] = overlapped(*values.values(), at_the_end)
        for name in sorted(values, key=lambda name: name not in written_by(case)):
            arguments[name].copy_(values[name])  # what is read comes last
        op = case.partition("/")[0]
        in_place = not at_the_end and {(op, first, second), (op, second, first)} & IN_PLACE
        outcome = judge(case, arguments, f"{first} overlaps {second}|{second} overlaps {first}")
        if outcome != ("right" if in_place else "refused"):
            found[first, second, at_the_end] = outcome
    assert not found


@pytest.mark.parametrize("case", WRITING_CASES)
def test_what_is_written_does_not_overlap_itself(device, case):
    outcomes = {}
    for name in tensors_of(good_arguments(case, device)).keys() & written_by(case):
        for step in (0, 1):
            arguments = good_arguments(case, device)
            tensor = arguments[name]
            strides = [step] * tensor.ndim
            if sum(size > 1 for size in tensor.shape) > step:
                arguments[name] = tensor.as_strided(tensor.shape, strides)
                outcomes[name, step] = judge(case, arguments, name)
    assert set(outcomes.values()) == {"refused"}, outcomes
