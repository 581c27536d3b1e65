"""examples/finetune_int4.py, on a tiny model with one token for each character."""

import runpy
import string

import pytest
import torch
from helpers import ROOT, native_calls

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
pytest.importorskip("compressed_tensors")


@pytest.fixture
def run(tmp_path, device):
    vocabulary = {character: index for index, character in enumerate(string.printable)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=len(vocabulary))
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("Pack my box with five dozen liquor jugs. " * 40)
    main = runpy.run_path(ROOT / "examples/finetune_int4.py")["main"]
    fixed = ["--model", str(tmp_path), "--length", "16", "--device", device]
    return lambda name, *more: main([str(tmp_path / name), *fixed, *more])


@pytest.mark.parametrize(
    "more", [[], ["--recipe", "nvfp4a16", "--lora", "8"], ["--recipe", "q4_0"]], ids=" ".join
)
def test_it_trains_exports_and_reports(run, tmp_path, capsys, more):
    output, folder = tmp_path / "int4.pt", tmp_path / "served"
    options = ["--steps", "30", "--learning-rate", "0.01", "--output", str(output), *more]
    calls, _ = native_calls(lambda: run("text.txt", *options, "--export", str(folder)))
    assert calls["scheme"] >= 7 * 30 and calls["norm_backward"] >= 2 * 30
    printed = capsys.readouterr()
    assert "with QAT: step 30/30" in printed.err and "without QAT: step 30/30" in printed.err
    pretrained, *tuned = (float(line.split()[-1]) for line in printed.out.splitlines()[-5:])
    assert max(tuned) < pretrained / (1.2 if "--lora" in more else 4)
    assert tuned[-1] == pytest.approx(tuned[-2], rel=0.02 if "--lora" in more else 0)
    assert len(torch.load(output)["model.layers.0.mlp.up_proj.weight"][0, :16].unique()) <= 16
    assert {"model.safetensors", "tokenizer.json"} <= {path.name for path in folder.iterdir()}


def test_it_does_not_write_over_a_model(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("text.txt", "--recipe", "q4_0", "--export", str(tmp_path))
    assert "holds a model already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "Cannot read .*missing.txt"),
        (["text.txt", "--length", "1000"], "has 1640 tokens, but these settings need 3000"),
        (["text.txt", "--group-size", "7"], "32 inputs, which blocks of 7 do not divide"),
    ],
)
def test_bad_input_is_explained(run, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(*arguments)
