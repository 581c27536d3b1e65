"""examples/finetune_int4.py, on a tiny model with one token for each character."""

import runpy
import string

import pytest
import torch
from helpers import ROOT, native_calls

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
pytest.importorskip("torchao")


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


def test_it_trains_converts_and_reports(run, tmp_path, capsys):
    output = tmp_path / "int4.pt"
    options = ["--steps", "30", "--learning-rate", "0.01", "--output", str(output)]
    calls, _ = native_calls(lambda: run("text.txt", *options))
    assert calls["scheme"] == 7 * 30 and calls["norm_backward"] >= 3 * 30
    printed = capsys.readouterr()
    assert "with QAT: step 30/30" in printed.err and "without QAT: step 30/30" in printed.err
    pretrained, *tuned = (float(line.split()[-1]) for line in printed.out.splitlines()[-4:])
    assert max(tuned) < pretrained / 4
    weight = torch.load(output, weights_only=False)["model.layers.0.mlp.up_proj.weight"]
    assert weight.qdata.min() == -8 and weight.qdata.max() == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "Cannot read .*missing.txt"),
        (["text.txt", "--length", "1000"], "has 1640 tokens, but these settings need 3000"),
        (["text.txt", "--group-size", "7"], "no nn.Linear whose inputs divide into groups of 7"),
    ],
)
def test_bad_input_is_explained(run, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(*arguments)
