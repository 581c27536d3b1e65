import dataclasses
import functools
import json
import re

import pytest
import torch
from helpers import ROOT, native_calls, run_python

import torch_ops
from benchmarks import __main__ as command
from benchmarks import (
    blocks,
    cases,
    contenders,
    diffusion,
    everyday,
    host,
    manual,
    measure,
    models,
    qat,
    report,
    sweeps,
    timing,
)
from benchmarks.cases import Case
from benchmarks.timing import Clock


def test_command_prints_a_table_and_writes_json(device, tmp_path):
    arguments = ["--device", device, "--filter", "per_tensor.*bf16$", "--skip", "compile"]
    done = run_python("-m", "benchmarks", *arguments, "--output", tmp_path)
    assert done.returncode == 0, done.text
    assert "[1/1] per_tensor" in done.stderr and "% of the floor" in done.stdout
    (path,) = tmp_path.iterdir()
    (times,) = json.loads(path.read_text())["cases"].values()
    assert list(times) == ["floor", "torch_ops", "torch"]
    assert all(entry["forward"] > 0 and entry["step"] > 0 for entry in times.values())


def test_wrong_results_are_not_timed(monkeypatch):
    wrong = contenders.Contender("wrong", lambda case: lambda x, weight, bias: x * weight - bias)
    case, clock = Case("layer_norm", (8, 64)), Clock(torch.device("cpu"))
    assert "output 0 is off" in measure.measure_case(case, [wrong], clock)["wrong"]["failed"]
    monkeypatch.setattr(measure, "OURS", wrong)
    with pytest.raises(measure.WrongResult):
        measure.measure_case(case, [], clock)


def test_an_interrupted_run_keeps_what_it_measured(monkeypatch, tmp_path):
    def measure_until_interrupted(case, peers, clock):
        if case.op != "per_tensor":
            raise KeyboardInterrupt
        return {"floor": {"forward": 1, "step": 2}}

    monkeypatch.setattr(command, "measure_case", measure_until_interrupted)
    path = tmp_path / "results.json"
    with pytest.raises(KeyboardInterrupt):
        command.main(["--device", "cpu", "--filter", "per_.*bf16", "--output", str(path)])
    assert list(json.loads(path.read_text())["cases"]) == ["per_tensor 4096x1024 bf16"]


@pytest.mark.parametrize("listed", cases.GPU_CASES, ids=lambda case: case.name)
def test_ours_and_torchs_agree_on_a_small_form_of_each_case(listed, monkeypatch):
    monkeypatch.setattr(measure, "CPU_SETS", 2)  # so that a backward pass follows another's forward
    largest = 128 if listed.op in cases.SCHEMES else 32 if "group_norm" in listed.op else 8
    case = dataclasses.replace(listed, shape=tuple(min(size, largest) for size in listed.shape))
    times = measure.measure_case(case, [contenders.TORCH], Clock(torch.device("cpu")))
    phases = ["forward", "step"] if case.has_step else ["forward"]
    assert all(list(entry) == phases for entry in times.values()), times


def test_the_floor_of_a_fused_add_counts_each_tensor_once():
    plain, same, mixed = (
        Case(op, (1, 1), residual_dtype=dtype)
        for op, dtype in [
            ("rms_norm", None),
            ("add_rms_norm", None),
            ("add_rms_norm", torch.float32),
        ]
    )
    assert [(c.forward_bytes, c.backward_bytes) for c in (plain, same, mixed)] == [
        (4, 6),
        (8, 8),
        (12, 16),
    ]


@pytest.mark.parametrize("recipe", models.RECIPES)
def test_a_small_form_of_the_llama_steps(monkeypatch, recipe):
    pytest.importorskip("torchao")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 9}
    monkeypatch.setattr(models, "LLAMA", models.LLAMA | sizes)
    monkeypatch.setattr(models, "TOKENS", (1, 4))
    ours = native_calls(models.llama_step(recipe, True, False, torch.device("cpu")))[0]
    # Torchao's own NVFP4 needs a Blackwell GPU.
    stock_recipe = "no QAT" if recipe == "nvfp4" else recipe
    stock = native_calls(models.llama_step(stock_recipe, False, False, torch.device("cpu")))[0]
    quantizers = {"no QAT": 0, "int4": 7}.get(recipe, 14)
    assert (ours["norm"], ours["norm_backward"], ours["scheme"], stock) == (3, 3, quantizers, {})


@pytest.mark.parametrize("kind", qat.RECIPES)
def test_a_small_form_of_each_qat_step(monkeypatch, kind):
    pytest.importorskip("peft")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8}
    monkeypatch.setattr(qat, "LLAMA", qat.LLAMA | sizes)
    monkeypatch.setattr(qat, "MIXTURE", qat.MIXTURE | sizes | {"moe_intermediate_size": 32})
    monkeypatch.setattr(qat, "TOKENS", (1, 4))
    ours, stock = (
        native_calls(qat.qat_step(kind, recipe, torch.device("cpu")))[0]
        for recipe in ("nvfp4a16", None)
    )
    assert ours["scheme"] > 7 and ours["norm"] >= 3 and not stock
    figures = {"stock": {"ms": 2, "GiB": 4}, "torch_ops": {"ms": 3, "GiB": 1}}
    assert "| 1.50 | 0.25" in report.qat_table({kind: figures})


@pytest.mark.parametrize("name", everyday.JOBS)
def test_a_small_form_of_each_everyday_job(name):
    pytest.importorskip("timm")
    job = everyday.JOBS[name]
    small = {"vit": {"depth": 1}, "swi": {"depths": (1, 1, 1, 1)}}.get(job.model[:3])
    small = small or (job.config or {}) | {"num_hidden_layers": 1, "vocab_size": 9}
    job = job._replace(shape=(1, *job.shape[1:]), config=small)
    steps = everyday.steps_of(job, torch.device("cpu"))
    ours, stock = (native_calls(steps[who])[0] for who in ("torch_ops", "stock"))
    assert ours["norm"] >= 3 and ours["norm_backward"] == job.trains * ours["norm"] and not stock


def test_a_small_form_of_a_vision_step(monkeypatch):
    pytest.importorskip("timm")
    monkeypatch.setattr(models, "IMAGES", (1, 3, 32, 32))
    calls, _ = native_calls(models.vision_step("convnext_tiny", True, torch.device("cpu")))
    assert calls == {"norm": 23, "norm_backward": 23}


@pytest.mark.parametrize("name", diffusion.JOBS)
def test_every_norm_of_a_diffusion_job_is_taken_over(name):
    package, job, _ = diffusion.JOBS[name]
    pytest.importorskip(package)
    with torch.device("meta"):
        found = torch_ops.report(torch_ops.accelerate(job()[0]))
    assert found.accelerated and not found.skipped


@pytest.mark.parametrize("kind", [blocks.TransformerBlock, blocks.ConvNeXtBlock])
def test_the_blocks_keep_their_inputs_shape(kind):
    x = torch.randn((2, 3, 64) if kind is blocks.TransformerBlock else (2, 3, 3, 64))
    assert kind(64, torch.nn.LayerNorm)(x).shape == x.shape


def test_the_manual_shows_the_recorded_results():
    stale = [path for path, content in manual.pages().items() if path.read_text() != content]
    assert not stale, "run python -m benchmarks.manual"


def test_each_card_has_one_results_file_that_prints(capsys):
    for path in (ROOT / "benchmarks/results").iterdir():
        setup, *titles = results = json.loads(path.read_text())
        assert path.name == report.file_name(results[setup]["device"])
        report.main([str(path)])
        assert re.findall("^## (.*)", capsys.readouterr().out, re.M) == titles


def test_a_filter_prints_the_shapes_of_a_sweep(capsys):
    report.main([str(manual.GPU_RESULTS), "--filter", "^rms_norm 3907x4096 bf16$"])
    _, title, table = capsys.readouterr().out.strip().split("\n\n")
    assert title == "## sweep 32 MB" and table.splitlines()[2].startswith("| rms_norm 3907x4096")


def test_all_forward_passes_come_first_and_a_kernel_follows_each_pass(monkeypatch):
    clock, order = Clock(torch.device("cpu")), []
    monkeypatch.setattr(clock, "_separate", lambda: order.append("|"))

    def forward(name):
        order.append(name)
        return name.upper()

    clock.time([functools.partial(forward, name) for name in "abc"], [order.append] * 3)
    assert "".join(order) == "a|A|" + "a|b|c|A|B|C|" * (1 + timing.REPEATS)


@pytest.mark.cuda
def test_only_a_call_that_waits_for_the_gpu_is_timed_without_a_graph():
    x, captured = torch.ones(8, device="cuda"), set()

    def call(name):
        if torch.cuda.is_current_stream_capturing():
            captured.add(name)
        return getattr(x.sum(), name)()

    with torch.cuda.stream(torch.cuda.Stream()):  # a clock changes the stream
        clock = Clock(x.device)
        assert all(clock.time([functools.partial(call, name)]) > 0 for name in ("item", "neg"))
    assert captured == {"neg"}


def test_host_time_stands_beside_torchs(monkeypatch):
    monkeypatch.setattr(host, "ROUNDS", 1)
    times = host.measure_host_time(torch.device("cpu"))
    assert all(entry["step"] > 0 for entry in times.values())
    assert "| torch_ops | torch | ratio |" in report.host_table(times)


def test_a_small_form_of_each_sweep_is_timed_and_tabled():
    clock = Clock(torch.device("cpu"))
    for groups, table in [
        (sweeps.over_widths(1), report.sweep_table),
        (sweeps.over_rows(), report.rows_table),
    ]:
        small = {name: [dataclasses.replace(g[0], shape=(64, 256))] for name, g in groups.items()}
        section = {case.name: measure.measure_case(case, [], clock) for (case,) in small.values()}
        assert len(table(section, small).splitlines()) == 2 + len(groups)
