"""Every registered op answers an extreme number with an exception or with the right result."""

import math

import pytest
import torch
from op_arguments import CASES, good_arguments, schema_of
from op_results import judge

INTEGERS = [-(2**63), -(2**31) - 1, -3, -1, 0, 2**31, 2**62, 2**63 - 1]
FLOATS = [-math.inf, -(2.0**63), -1.0, 0.0, 2.0**31, 2.0**62, math.inf, math.nan]

# An error about one of these arguments may name a listed one, which it replaces or must agree with.
CLASHES = {
    "dim": ["weight", "normalized_shape"],
    "axis": ["scale"],
    "group_size": ["scale"],
    "scale_dtype": ["found_scale", "scales"],
    "scale_number": ["scale"],
    "zero_point_number": ["zero_point"],
}


def extremes(argument, value):
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    if kind.startswith("List["):
        wrong_lengths = [[], value[:-1], [*value, value[-1]], value * 100]
        # Strides of 2**31 are possible, and only ask for more memory than a test should.
        numbers = [] if kind == "List[bool" else [-(2**63), -1, 0, 2**62]
        return wrong_lengths + [[number] * len(value) for number in numbers]
    return {
        "int": INTEGERS,
        "float": FLOATS,
        "ScalarType": [torch.bool, torch.int32, torch.complex64, torch.float8_e5m2],
        "str": ["", "Torch"],
        "bool": [],
        "Tensor": [],
    }[kind]


@pytest.mark.parametrize("case", CASES)
def test_extreme_numbers(device, case):
    found = {}
    for name, argument in schema_of(case).items():
        for value in extremes(argument, good_arguments(case, device)[name]):
            arguments = good_arguments(case, device) | {name: value}
            outcome = judge(case, arguments, "|".join([name, *CLASHES.get(name, ())]))
            if outcome not in ("refused", "right"):
                found[name, str(value)[:40]] = outcome
    assert not found
