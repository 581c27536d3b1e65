"""`python -m torch_ops quantize` and its benchmark, on tiny models."""

import collections
import copy
import json
import re
import shutil

import filelock
import pytest
import torch
from command_helpers import character_tokenizer, saved_model
from distillation_helpers import in_two_processes
from qat_helpers import assert_equal, build, contents, gpt2_or_falcon, load, transformers

import torch_ops
from torch_ops import qat
from torch_ops.__main__ import _main
from torch_ops._cli.quantize import budget, card, models, options, text, training, workspace
from torch_ops.qat import comparing, recipes, sampling

SMALL = ["--length", "16", "--batch-size", "8"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("source"))


def quantize(model, out, *more):
    return _main(["quantize", str(model), str(out), *SMALL, *map(str, more)])


def divergences_in(printed):
    rows = re.findall(r"\| (Plain rounding|This model) +\| (\S+)", printed)
    assert [name for name, _ in rows] == ["Plain rounding", "This model"]
    return [float(figure) for _, figure in rows]


def test_it_prints_what_the_folder_gives(source, tmp_path, capsys):
    out = tmp_path / "new/out"
    assert quantize(source, out, "--steps", 0) == 0
    printed = capsys.readouterr()
    assert all(
        f"{stage}: 100%" in printed.err for stage in ("Sampling", "Calibrating", "Measuring")
    )
    original, served = load(source), load(out)
    assert served.dtype == torch.bfloat16 and served.config.use_cache
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template
    assert not [path for path in out.iterdir() if path.name.startswith(".")]

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    original, served = models.placed(original, device), models.placed(served, device)
    sampler = torch_ops.accelerate(copy.deepcopy(original))  # In 16 bits, that changes the text.
    batches = sampling.sampled_batches(sampler, comparing.ROWS, 16, seed=comparing.SEED)
    result = qat.compare(served, original, batches).kl
    plain = qat.compare(qat.prepare(original, recipes.without_search("w4a16")), batches=batches).kl
    assert divergences_in(printed.out) == pytest.approx([plain, result], 0.01)
    assert result < plain
    written = (out / "README.md").read_text()
    assert divergences_in(written) == divergences_in(printed.out)
    assert "`w4a16`" in written and str(source.parent) not in written

    assert quantize(source, out, "--steps", 0, "--recipe", "nvfp4", "--ignore", "mlp") == 0
    assert "`nvfp4`" in (out / "README.md").read_text()
    assert_equal(
        load(out).model.layers[0].mlp.up_proj.weight,
        load(source).model.layers[0].mlp.up_proj.weight,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_figure_includes_the_rounding_of_activations(dtype, tmp_path, capsys):
    source = saved_model(tmp_path / "source", build("tied", dtype, num_hidden_layers=1))
    figures = []
    for recipe in ("mxfp4a16", "mxfp4"):
        assert quantize(source, tmp_path / "out", "--steps", 0, "--recipe", recipe) == 0
        figures.append(divergences_in(capsys.readouterr().out)[1])
    assert figures[1] > 1.3 * figures[0]


@pytest.mark.parametrize("way", ["full", "lora", "gpt2"])
def test_distilling_lowers_the_divergence(way, source, tmp_path, capsys):
    if way == "gpt2":  # It is stored in float32, and has dropout.
        source = saved_model(tmp_path / "source", gpt2_or_falcon("gpt2"))
    figures, more = (
        [],
        ["--recipe", "w2a16", "--learning-rate", 3e-4, *["--lora"] * (way == "lora")],
    )
    for steps in (0, 40):
        assert quantize(source, tmp_path / "out", "--steps", steps, *more) == 0
        figures.append(divergences_in(capsys.readouterr().out)[1])
    assert figures[1] < 0.85 * figures[0]
    served, original = load(tmp_path / "out"), load(source)
    assert served.dtype == original.dtype and served.config.use_cache
    assert served.generation_config == original.generation_config


@pytest.mark.parametrize(
    "more",
    [[], ["--lora"], ["--recipe", "nvfp4a16"], ["--recipe", "w8a16"]],
    ids=lambda more: " ".join(more),
)
def test_the_folder_holds_the_codes_that_were_trained(more, source, tmp_path, monkeypatch):
    distil, trained = training.distil, []

    def distil_and_keep(*arguments):
        model = distil(*arguments)
        trained.append(qat.bake(copy.deepcopy(model)))
        return model

    monkeypatch.setattr(training, "distil", distil_and_keep)
    assert quantize(source, tmp_path, "--steps", 3, *more) == 0
    assert_equal(load(tmp_path).state_dict(), trained[0].to("cpu", torch.bfloat16).state_dict())


@pytest.mark.parametrize("way", ["dense", "mixture", "lora"])
def test_a_run_that_is_cut_short_resumes_to_the_same_weights(way, tmp_path, monkeypatch, capsys):
    source = saved_model(tmp_path / "source", kind="mixture" if way == "mixture" else "tied")
    more = ["--steps", 4, "--save-every", 0, "--learning-rate", 0.01, *["--lora"] * (way == "lora")]
    assert quantize(source, tmp_path / "whole", *more) == 0
    keep, out = workspace.Workspace.keep_checkpoint, tmp_path / "out"

    def die_while_saving(self, step):
        if step == 3:
            (self.folder / "checkpoint-3/optimizer.pt").write_bytes(b"half")
            raise KeyboardInterrupt
        keep(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(workspace.Workspace, "keep_checkpoint", die_while_saving)
        assert quantize(source, out, *more) == 130
    before = contents(out)
    assert quantize(source, out, *more, "--recipe", "w3a16") == 1
    assert "unfinished run with another --recipe (w4a16, and now w3a16)" in capsys.readouterr().err
    assert contents(out) == before

    with monkeypatch.context() as patch:  # It is cut short again, after the last step.
        patch.setattr(qat, "export", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            quantize(source, out, *more)
    printed = capsys.readouterr().err
    assert "Resuming after step 2" in printed and "Sampling" not in printed
    assert quantize(source, out, *more) == 0
    assert_equal(load(out).state_dict(), load(tmp_path / "whole").state_dict())
    assert (out / "README.md").read_text() == (tmp_path / "whole/README.md").read_text()
    assert "Training has not helped" in capsys.readouterr().err  # at this rate
    assert not [name for name in torch_ops.report(qat.load(out)).unquantized if "proj" in name]


def test_the_default_rate_follows_the_rounding_error(tmp_path):
    def rate(recipe="w4a16", steps=200, factor=1, given=None):
        torch.manual_seed(0)
        model = qat.prepare(build().requires_grad_(False), recipe)
        for parameter in model.parameters():
            parameter *= factor
        settings = options.Options(
            "", tmp_path, recipe, [], None, None, steps, False, 32, 256, given, 0
        )
        return training.learning_rate(model, settings)

    assert rate(factor=8) == pytest.approx(8 * rate())
    assert rate("w3a16") == pytest.approx(2 * rate(), 0.1)
    assert rate(steps=1600) == pytest.approx(rate() / 2)
    assert rate(given=0.5) == 0.5


def test_a_run_that_diverges_stops_and_exports_nothing(source, tmp_path, capsys):
    assert quantize(source, tmp_path, "--steps", 9, "--learning-rate", 1e30) == 1
    assert "training has diverged at step" in capsys.readouterr().err
    assert not (tmp_path / "config.json").exists()


def test_two_processes_share_the_work(source, tmp_path, capsys):
    more = ["--steps", "10", "--recipe", "w2a16", "--learning-rate", "3e-4", "--save-every", "0"]
    command = ["-m", "torch_ops", "quantize", source, tmp_path / "two", *SMALL, *more]
    together = divergences_in(in_two_processes(command, tmp_path))
    assert quantize(source, tmp_path / "one", *more) == 0
    assert together == pytest.approx(divergences_in(capsys.readouterr().out), 0.1)
    assert contents(tmp_path / "two").keys() == contents(tmp_path / "one").keys()


def test_it_trains_on_a_file_and_measures_on_the_rest(source, tmp_path, monkeypatch, capsys):
    pytest.importorskip("datasets")
    file, seen = tmp_path / "`<b>[1].txt", []
    file.write_text("".join(f"Line {number:03} of it.\n" for number in range(40)))
    from_file = text.from_file
    monkeypatch.setattr(text, "from_file", lambda *a: seen.append(from_file(*a)) or seen[0])
    assert quantize(source, tmp_path / "out", "--data", file, "--steps", 6) == 0
    printed = capsys.readouterr()
    assert "Compared on 60 held-out tokens" in printed.out and "Sampling" not in printed.err
    learned, held_out = ({*map(tuple, rows.tolist())} for rows in seen[0])
    assert (len(learned), len(held_out)) == (36, 4) and not learned & held_out
    assert "- Text: `` `<b>[1].txt ``\n" in (tmp_path / "out/README.md").read_text()


def test_the_card_names_a_model_of_the_hub(tmp_path):
    settings = options.Options(
        "a/b: c", tmp_path, "w4a16", ["x\n# y"], None, None, 200, True, 32, 256, None, 0
    )
    result = qat.Comparison(0.1, 0.9, comparing.Perplexity(3.0, 2.0), {}, 10)
    card.write(tmp_path, settings, result, result)
    written = pytest.importorskip("huggingface_hub").ModelCard.load(tmp_path / "README.md")
    assert written.data.base_model == "a/b: c" and "`x # y`" in written.text
    assert "200 steps of 8,192 tokens, with LoRA" in written.text


@pytest.fixture
def refused(source, tmp_path, capsys, monkeypatch):
    """Checks that the command stops before it samples or calibrates, and changes no file."""
    monkeypatch.setattr(sampling, "sampled_rows", None)
    monkeypatch.setattr(qat, "calibrate", None)

    def check(message, *more, model=source, out=tmp_path / "out"):
        before = contents(tmp_path), sorted(tmp_path.rglob("*"))
        assert quantize(model, out, *more) == 1
        assert re.search(
            f"^python -m torch_ops quantize: .*{message}", capsys.readouterr().err, re.M
        )
        assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before

    return check


def test_an_out_that_may_not_be_written_is_refused_at_once(refused, source, tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    refused("holds a README.md that the model card would replace", out=tmp_path)
    refused("OUT .* is a file", out=tmp_path / "README.md")
    refused("OUT .* lies inside a file", out=tmp_path / "README.md/out")
    refused(
        "OUT .* holds a model that .* did not write", out=shutil.copytree(source, tmp_path / "a")
    )
    refused("OUT .* cannot be written", out=tmp_path / ("long" * 100))
    with filelock.FileLock(tmp_path / "busy" / workspace.NAME / "lock"):
        refused("is being written by another run", out=tmp_path / "busy")


def test_an_unusable_model_is_refused_at_once(refused, source, tmp_path):
    refused("MODEL .* cannot be loaded", model=tmp_path / "missing")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    refused("is a bert, which is not a causal language model", model=tmp_path / "bert")
    qat.export(qat.prepare(load(source), "w4a16"), tmp_path / "export")
    refused("is quantized already", model=tmp_path / "export")
    gpt2_or_falcon("gpt2").save_pretrained(gpt2 := tmp_path / "gpt2")
    refused(
        "96 inputs, which blocks of 128 do not divide.*with --ignore",
        "--recipe",
        "w4a8",
        model=gpt2,
    )
    refused("tokenizer", model=gpt2)
    character_tokenizer().save_pretrained(gpt2)
    (gpt2 / "model.safetensors").write_bytes(b"half")
    refused("the weights of .* cannot be loaded", model=gpt2)
    refused("matches no module", "--ignore", "nothing")
    refused("--column names a column of --data", "--column", "text")


def test_a_run_that_does_not_fit_is_refused_at_once(refused, source, tmp_path, monkeypatch):
    huge = transformers.LlamaConfig(hidden_size=2**16, intermediate_size=2**18, num_hidden_layers=8)
    huge.save_pretrained(tmp_path / "huge")
    refused(
        r"MODEL does not fit. The run needs about [\d.]+ GiB.* are free$", model=tmp_path / "huge"
    )
    with monkeypatch.context() as patch:
        patch.setattr(budget, "free_memory", lambda device: 2**20)
        refused("does not fit.*try --lora or --steps 0")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(9))
    refused("OUT needs about")


def test_an_unusable_file_is_refused_at_once(refused, tmp_path):
    pytest.importorskip("datasets")
    refused("--data .* is not a file", "--data", tmp_path / "missing.txt")


@pytest.mark.parametrize(
    "more",
    [["--steps", "-1"], ["--length", "1"], ["--learning-rate", "nan"], ["--recipe", "q4_0"]],
    ids=" ".join,
)
def test_a_bad_option_is_named(more, source, tmp_path, capsys):
    with pytest.raises(SystemExit):
        quantize(source, tmp_path, *more)
    assert f"argument {more[0]}" in capsys.readouterr().err


def test_the_benchmark_measures_the_folder_on_the_text(source, tmp_path, monkeypatch, capsys):
    from benchmarks import accuracy, report

    (file := tmp_path / "test.txt").write_text("Pack my box with five dozen liquor jugs. " * 30)
    monkeypatch.setattr(accuracy, "MODEL", str(source))
    monkeypatch.setattr(accuracy, "_main", lambda words: _main([*words, *SMALL]))
    output = tmp_path / "results.json"
    accuracy.main([str(file), "--recipes", "w4a16", "--steps", "0", "1", "--output", str(output)])
    printed, rows = capsys.readouterr().out, json.loads(output.read_text())["accuracy"].values()
    assert [(row["tokens"], row["target"]) for row in rows] == [(1022, 0.165), (1022, None)]
    report.main([str(output)])
    assert printed.partition("\n\n")[0] in capsys.readouterr().out

    quantize(source, tmp_path / "out", "--steps", 0)
    tokens = torch.tensor(character_tokenizer()(file.read_text()).input_ids[:1024]).view(2, 512)
    expected = qat.compare(
        load(tmp_path / "out").float(), load(source).float(), [{"input_ids": tokens}]
    )
    assert next(iter(rows))["kl"] == pytest.approx(expected.kl, 0.05)
    with pytest.raises(SystemExit, match="cannot be read"):
        accuracy.main([str(tmp_path / "missing.txt")])
