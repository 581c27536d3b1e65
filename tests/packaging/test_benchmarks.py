import ctypes
import dataclasses
import functools
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from benchmark_helpers import small_case, small_job
from helpers import ROOT, native_calls, run_python

import torch_ops
from benchmarks import __main__ as command
from benchmarks import (
    checkpoints,
    contenders,
    convergence,
    host,
    jobs,
    manual,
    measure,
    merge,
    models,
    patterns,
    report,
    sweeps,
    targets,
    timing,
    treatments,
)
from benchmarks.cases import Case
from benchmarks.timing import Clock

CPU = torch.device("cpu")
GPU_JOBS = {name: job for group in jobs.SECTIONS["cuda"].values() for name, job in group.items()}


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


@pytest.mark.parametrize("listed", command.CASES["cuda"], ids=lambda case: case.name)
def test_ours_and_torchs_agree_on_a_small_form_of_each_case(listed, monkeypatch):
    monkeypatch.setattr(measure, "CPU_SETS", 2)  # so that a backward pass follows another's forward
    case = small_case(listed)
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


@pytest.mark.parametrize("listed", patterns.GPU_CASES, ids=lambda case: case.name)
def test_the_floor_of_a_pattern_counts_the_tensors_of_its_forward_pass(listed):
    meta = torch.device("meta")
    tensors = (*listed.inputs(meta), *listed.grads(meta))
    # The memory between the entries of a table with a stride of 2 is read too.
    assert listed.forward_bytes == sum(tensor.nbytes * tensor.stride(-1) for tensor in tensors)


def stock_of(job):
    try:
        return treatments.build_stock(job, CPU)
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")


def calls_of(job, *names):
    stock = stock_of(job)
    return [native_calls(treatments.Step(job, stock, name))[0] for name in names]


@pytest.mark.parametrize("name", [name for name, job in GPU_JOBS.items() if not job.recipe])
def test_only_the_accelerated_form_of_each_job_runs_our_kernels(name):
    job = small_job(GPU_JOBS[name])
    ours, stock = calls_of(job, "accelerate", "stock")
    assert any("norm" in op for op in ours) and not stock
    assert any("backward" in op for op in ours) == job.trains


@pytest.mark.parametrize("name", [name for name, job in jobs.TORCHAO.items() if job.recipe])
def test_accelerate_takes_over_the_quantizers_of_torchaos_recipes(name):
    pytest.importorskip("torchao")
    ours, stock = calls_of(small_job(GPU_JOBS[name]), "qat+accelerate", "stock")
    assert ours["scheme"] == (7 if name == "llama, int4" else 14) and not stock


@pytest.mark.parametrize("name", [name for name in jobs.QAT if name.endswith("nvfp4a16")])
def test_a_small_form_of_each_qat_job(name):
    ours, stock = calls_of(small_job(GPU_JOBS[name]), "qat+accelerate", "stock")
    assert ours["scheme"] > 7 and any("norm" in op for op in ours) and not stock


@pytest.mark.parametrize("name", ["search, w4a16", "distillation"])
def test_the_contenders_of_a_search_or_a_distillation_train_differently(name):
    job = small_job(GPU_JOBS[name])
    stock = stock_of(job)
    first, second = (treatments.Step(job, stock, who)() for who in job.contenders)
    assert all(result.isfinite().all() and result.any() for result in (*first, *second))
    assert not first[0].equal(second[0])


def test_a_step_of_decoding_rounds_each_weight_once():
    job = small_job(jobs.DECODING["decoding, w4a16"])
    stock, *ours = calls_of(job, *job.contenders)
    assert not stock and [calls["scheme"] for calls in ours] == [7] * 4


@pytest.mark.parametrize("name", jobs.KINDS)
def test_the_job_of_each_layer_kind_rounds_that_kind(name):
    job = small_job(GPU_JOBS[name])
    step = treatments.Step(job, stock_of(job), "qat+accelerate")
    assert all(result.isfinite().all() for result in step())
    kinds = {"Conv1D": "c_attn", "Falcon's linear": "query_key_value", "embedding": "embed_tokens"}
    kinds |= {"head": "lm_head", "linear": "q_proj"}
    wanted = kinds.get(name.removeprefix("qat of "), "experts")
    assert any(wanted in key for key in torch_ops.report(step.model).quantized)


def test_a_layer_kinds_target_compares_what_qat_adds():
    def job(plain, rounded):
        return {"accelerate": {"ms": plain}, "qat+accelerate": {"ms": rounded}}

    kinds = {"qat of linear": job(100, 110), "qat of Conv1D": job(50, 56), "qat of head": job(5, 6)}
    found = [(each.measured, each.is_met) for each in targets.compare({"kinds": kinds})]
    assert found == [("1.018", True), ("1.091", False)]


class Heap(ctypes.Structure):
    """Glibc's `struct mallinfo2`. Of its ten numbers, the fifth and the eighth are bytes in use."""

    _fields_ = (("numbers", ctypes.c_size_t * 10),)


def test_export_and_load_hold_no_second_float_copy(monkeypatch):
    pytest.importorskip("transformers")
    if (heap := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        pytest.skip("needs glibc 2.33")
    heap.restype = Heap
    assert checkpoints._host_bytes() > 0
    # The bytes in use do not depend on what was freed before, so no new process is needed.
    monkeypatch.setattr(checkpoints, "_host_bytes", lambda: sum(heap().numbers[4::3]))
    monkeypatch.setattr(checkpoints, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    job = jobs.CHECKPOINTS["cpu"]["llama 250M, fp8"]
    checkpoints.measure_checkpoint(small_job(job), CPU)  # which imports all that they need
    job = job.with_settings(hidden_size=512, intermediate_size=512, num_hidden_layers=24)
    job = job.with_settings(vocab_size=1000)
    results = {"checkpoints": {"small": checkpoints.measure_checkpoint(job, CPU)}}
    memory = [each for each in targets.compare(results) if targets.COPIES in each.figure]
    assert len(memory) == 2 and all(each.is_met for each in memory), memory
    assert results["checkpoints"]["small"]["export"][targets.COPIES] > 0.4  # for the codes
    assert "| small | load " in next(report.tables(results))


def test_contenders_share_their_weights_and_keep_no_gradients():
    job = small_job(next(iter(jobs.BLOCKS.values())))
    stock = stock_of(job)
    first, second = (treatments.Step(job, stock, name) for name in ("stock", "nn"))
    assert native_calls(second)[0]["norm"] == 4 and not native_calls(first)[0]
    for a, b in zip(first.model.parameters(), second.model.parameters(), strict=True):
        assert a is not b and a.data_ptr() == b.data_ptr() and a.grad is None and b.grad is None


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_ligers_patches_hold_only_while_its_own_step_runs(name):
    rope = pytest.importorskip("liger_kernel.transformers.rope")
    job = small_job(GPU_JOBS[name])
    stock = stock_of(job)
    library = sys.modules[type(stock[0]).__module__]
    before = dict(vars(library))
    step = treatments.Step(job, stock, "liger+accelerate")
    assert vars(library) == before

    def interrupt(module, inputs):  # Liger's kernels need a GPU
        assert library.apply_rotary_pos_emb is rope.liger_rotary_pos_emb
        raise InterruptedError

    step.model.register_forward_pre_hook(interrupt)
    with pytest.raises(InterruptedError):
        step()
    assert vars(library) == before
    assert treatments.Step(job, stock, "stock")()[0].isfinite().all()


def test_a_failing_peer_of_a_job_is_recorded_but_our_failure_is_raised(monkeypatch):
    def fail(step):
        raise ValueError("refused")

    job = small_job(next(iter(jobs.BLOCKS.values())))
    for name in ("compile", "accelerate"):
        monkeypatch.setitem(treatments.TREATMENTS, name, fail)
    figures = models.measure_job(job, ["stock", "compile"], CPU, seconds=0)
    assert figures["compile"] == {"failed": "ValueError: refused"}
    assert "fails" in report.job_table({"job": figures})
    with pytest.raises(ValueError, match="refused"):
        models.measure_job(job, ["stock", "accelerate"], CPU, seconds=0)


@pytest.mark.cuda
def test_the_peak_memory_of_a_job_is_measured_with_and_without_its_weights():
    job = dataclasses.replace(jobs.MODELS["gated block"], shape=(1024, 2048))
    pytest.importorskip("transformers")
    stock, ours = models.measure_job(job, jobs.EAGER, torch.device("cuda"), seconds=0).values()
    assert 0 < ours[targets.ABOVE_WEIGHTS] < stock[targets.ABOVE_WEIGHTS]
    assert ours["GiB"] - ours[targets.ABOVE_WEIGHTS] == pytest.approx(52 / 1024, abs=0.011)
    assert ours["ms"] > 0 and ours["error"] < 0.02


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], ["stock", "accelerate"]), (["--contenders", "accelerate", "liger"], ["accelerate"])],
)
def test_the_command_times_the_chosen_contenders_of_a_job(options, expected, tmp_path, capsys):
    pytest.importorskip("transformers")
    name, path = "small gpt-2, one token", tmp_path / "results.json"
    arguments = ["--device", "cpu", "--models", "--seconds", "0", "--filter", name]
    command.main([*arguments, "--output", str(path), *options])
    figures = json.loads(path.read_text())["models"][name]
    assert list(figures) == expected and figures["accelerate"].get("error", 0) < 1e-5
    assert ("## targets" in capsys.readouterr().out) == ("stock" in expected)


def test_skipping_a_peer_leaves_out_every_contender_that_uses_it():
    left = command.parse_arguments(["--skip", "compile"]).contenders
    assert "liger+accelerate" in left and not any("compile" in name for name in left)


def test_each_target_names_contenders_of_its_job():
    for target in targets.TARGETS:
        known = GPU_JOBS | jobs.CPU | jobs.CPU_DECODING
        assert target.contender in known[target.job].contenders
        assert target.baseline in known[target.other_job or target.job].contenders


def test_a_target_is_met_only_if_the_figure_reaches_it():
    memory = targets.ABOVE_WEIGHTS
    llama = {"liger": {"ms": 100, memory: 9.6}, "accelerate": {"ms": 97, memory: 9.7}}
    times = {"floor": {"forward": 96, "step": 91}, "torch_ops": {"forward": 100, "step": 100}}
    results = {"models": {"llama": llama}, "cases": {patterns.GPU_CASES[0].name: times}}
    times_of = {"w3a16": 106, "w4a16": 100}.items()
    results["qat"] = {f"qat llama, {name}": {"qat+accelerate": {"ms": ms}} for name, ms in times_of}
    found = [(outcome.measured, outcome.is_met) for outcome in targets.compare(results)]
    assert found == [("96.0/91.0", False), ("0.970", True), ("1.010", False), ("1.060", False)]


def test_a_small_llama_follows_the_stock_loss_curve():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2))
    batches = torch.randint(9, (1, 2, 8)).expand(10, 2, 8)
    calls, curves = native_calls(lambda: convergence.compare_curves(model, batches))
    assert calls and curves["largest difference"] < 1e-4
    assert curves["accelerate"][-1] < curves["accelerate"][0]


def test_the_manual_shows_the_recorded_results():
    stale = [path for path, content in manual.pages().items() if path.read_text() != content]
    assert not stale, "run python -m benchmarks.manual"


def test_a_merged_row_replaces_the_recorded_one_and_names_its_run():
    def run(date, *names):
        rows = {name: {f"contender of day {date}": {"ms": 1}} for name in names}
        return {"setup": {"device": "card", "date": date}, "models": rows}

    merged = functools.reduce(merge.merge, [run(1, *"abc"), run(2, *"bd"), run(3, "a")])
    assert (
        merged["models"] == run(1, "c")["models"] | run(2, *"bd")["models"] | run(3, "a")["models"]
    )
    assert merge.merge(merged, run(4, *"ab"))["setup"]["updates"] == [
        {"date": 2, "rows": ["models: d"]},
        {"date": 4, "rows": ["models: a", "models: b"]},
    ]


def test_merging_a_run_updates_the_results_and_the_manual(monkeypatch, tmp_path, capsys):
    results = shutil.copytree(manual.RESULTS, tmp_path / "results")
    recorded, page = results / manual.MODEL_RESULTS.name, tmp_path / "docs/performance.md"
    page.parent.mkdir()
    page.write_text("<!--compiled-->\n\n<!--convergence-->\n\n<!--runs-->\n")
    paths = {"ROOT": tmp_path, "RESULTS": results}
    for name, path in (paths | dict.fromkeys(("GPU_RESULTS", "MODEL_RESULTS"), recorded)).items():
        monkeypatch.setattr(manual, name, path)
    before = json.loads(recorded.read_text())
    ms = 2 * before["models"]["gated block"]["compile"]["ms"]
    curves = {"stock": [2, 1], "accelerate": [2, 1.002]}
    run = {
        "setup": {"device": before["setup"]["device"], "date": "some day"},
        "models": {"gated block": {"compile": {"ms": ms}, "accelerate+compile": {"ms": ms / 4}}},
        "convergence": {"tiny": curves | {"largest difference": 0.002, "mean difference": 0.001}},
    }
    report.write(run, tmp_path / "run.json")
    merge.main([str(tmp_path / "run.json"), "--dry-run"])
    assert re.search(r"gated block / compile / ms .* 2.000", capsys.readouterr().out)
    assert json.loads(recorded.read_text()) == before
    merge.main([str(tmp_path / "run.json")])
    assert json.loads(recorded.read_text())["cases"] == before["cases"]
    for text in (f"| gated block | {ms:.1f} | 0.25 |", "1.0000/1.0020 | 0.2 | 0.1 |", "some day"):
        assert text in page.read_text()
    report.main([str(recorded)])
    assert "2 rows are from a later run: date some day" in capsys.readouterr().out


def test_merging_refuses_a_file_that_holds_no_results(tmp_path, capsys):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(SystemExit):
        merge.main([str(tmp_path / "other.json")])
    assert "each must be a results file" in capsys.readouterr().err


def test_each_card_has_one_results_file_that_prints(capsys):
    for path in (ROOT / "benchmarks/results").iterdir():
        setup, *titles = results = json.loads(path.read_text())
        assert path.name == report.file_name(results[setup]["device"])
        report.main([str(path)])
        printed = re.findall("^## (.*)", capsys.readouterr().out, re.M)
        assert printed == titles + ["targets"] * any(targets.compare(results))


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
