"""Launch plans: within the limits of modelled cards, right when forced, and fitted by the tuner."""

import dataclasses
import random
import re
import subprocess

import pytest
import torch
from helpers import LAYOUTS, ROOT, run_python
from kernel_steps import kernels_launched
from norm_helpers import Norm
from torch.utils import cpp_extension

from benchmarks import plans, tune

# From NVIDIA's programming guide and data sheets: the SMs, an SM's threads, the KB of shared memory
# for a block and for an SM, and the SMs that a cluster can span. Those last vary from chip to chip.
CARDS = {
    "T4": (40, 1024, 64, 64, 1),
    "A10": (72, 1536, 99, 100, 1),
    "A100": (108, 2048, 163, 164, 1),
    "A100, a seventh": (14, 2048, 163, 164, 1),
    "L4": (58, 1536, 99, 100, 1),
    "RTX 4090": (128, 1536, 99, 100, 1),
    "H100 PCIe": (114, 2048, 227, 228, 14),
    "H100 SXM": (132, 2048, 227, 228, 16),
    "RTX 5090": (170, 1536, 99, 100, 8),
    "B200": (148, 2048, 227, 228, 18),
}


@pytest.fixture(scope="module")
def planners(tmp_path_factory):
    program = tmp_path_factory.mktemp("plans") / "modelled_cards"
    flags = ["-std=c++17", "-O1", "-fsanitize=undefined", f"-I{ROOT / 'csrc'}"]
    source = ROOT / "tests/native/modelled_cards.cpp"
    subprocess.run([cpp_extension.get_cxx_compiler(), *flags, source, "-o", program], check=True)
    return program


def run_on(planners, card):
    done = subprocess.run([planners, *map(str, card)], capture_output=True, text=True, check=True)
    lines = (done.stderr + done.stdout).splitlines()
    counts = [int(line.split()[-1]) for line in lines if line.startswith("saw ")]
    return [line for line in lines if not line.startswith("saw ")], counts


def test_plans_keep_within_the_limits_of_every_card(planners):
    for name, card in CARDS.items():
        broken, counts = run_on(planners, card)
        assert not broken[:10], name
        assert len(counts) == 17 and min(counts) > 50, name
    # The checks can fail: this card claims more shared memory for a block than its SMs have.
    assert run_on(planners, (132, 2048, 227, 64, 16))[0]


def test_the_tuner_knows_every_table():
    sources = "".join(path.read_text() for path in (ROOT / "csrc").rglob("*plan.h"))
    names = re.findall(r'(\w+)\{\s*"(\w+)",', sources)
    assert sorted(names) == sorted((table, table) for table in tune.TABLES)


def test_the_tuner_learns_to_choose_from_made_up_times():
    dice, truth = random.Random(0), {"padding": 12.0, "cluster": -3.0, "narrow": 0.0}
    built_in = {"padding": 1.0, "cluster": 5.0, "narrow": 0.0, "unused": 7.0}

    def case():
        base, timings = dice.uniform(20, 80), {}
        for number in range(12):
            amounts = {name: dice.random() for name in truth} | {"unused": 0.0}
            cost = sum(truth[name] * amounts[name] for name in truth)
            timings[plans.Plan("kTable", str(number), built_in, amounts)] = base * (1 + cost / 100)
        return timings

    cases = [case() for _ in range(10)]
    costs = tune.fit(cases, built_in)
    assert costs["padding"] / costs["cluster"] == pytest.approx(12 / -3, rel=0.2)
    text = tune.describe("kTable", cases)
    now, fitted = map(float, re.search(r"built in (\S+)%.* fitted (\S+)%", text).groups())
    assert fitted < now / 10
    assert re.search(r'kTable\{"kTable", \{\n +\.padding = \S+, .*\.unused = 7\}\};$', text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--filter", "none"], "matches none of"), (["--megabytes", "0"], "must be positive")],
)
def test_the_tuner_refuses_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        tune.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize("width", [40, 200, 1001, 1536, 5000, 12289, 40960])
@pytest.mark.parametrize(
    ("op", "dtype", "layout"),
    [
        ("layer_norm", torch.bfloat16, "contiguous"),
        ("layer_norm", torch.float32, "contiguous"),
        ("add_rms_norm", torch.bfloat16, "contiguous"),
        ("layer_norm", torch.bfloat16, "misaligned"),
        ("rms_norm", torch.float32, "transposed"),
    ],
)
def test_every_candidate_gives_the_right_result(op, dtype, layout, width):
    norm = Norm(op, (104, width), dtype, "cuda").lay_out(LAYOUTS[layout], "input")
    offered = plans.candidates(norm.step)
    assert offered or width > 8192
    for plan in offered:
        with plans.forced(plan):
            norm.check()


@pytest.mark.cuda
def test_a_forced_plan_is_the_one_that_runs():
    norm = Norm("layer_norm", (1000, 1024), torch.bfloat16, "cuda")
    forward = [plan for plan in plans.candidates(norm.step) if plan.table == "kLongPackForward"]
    assert len(forward) == 7
    for plan in forward:
        with plans.forced(plan):
            name = kernels_launched(norm.step)[0]
        assert re.search(rf"BFloat16, {plan.shape[len('packs=')]}, false", name)
    with (
        pytest.raises(ValueError, match="no norm was offered"),
        plans.forced(dataclasses.replace(forward[0], shape="packs=9")),
    ):
        norm.step()


@pytest.mark.cuda
def test_the_tuner_prints_tables():
    done = run_python("-m", "benchmarks.tune", "--filter", "Crosswise", "--megabytes", "32")
    assert done.returncode == 0, done.text
    assert re.findall(r"^(\w+)\{", done.stdout, re.M) == ["kCrosswiseForward", "kCrosswiseBackward"]
