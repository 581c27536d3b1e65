"""Llama.cpp loads what `export_gguf` writes, and computes what the model was trained to.

`make llama-cpp` installs llama.cpp and runs these tests.
"""

import json
import math
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from gguf_helpers import (
    CASES,
    assert_holds,
    build,
    config_of,
    convert,
    export,
    gguf,
    multimodal,
    transformers,
)
from helpers import downloaded

from torch_ops import qat, schemes
from torch_ops.qat.gguf_export.architectures import ARCHITECTURES, WITH_TENSOR_SCALES

PROGRAMS = os.environ.get("TORCH_OPS_TEST_LLAMA_CPP")
pytestmark = pytest.mark.skipif(
    not PROGRAMS, reason="TORCH_OPS_TEST_LLAMA_CPP does not name the folder of llama.cpp's programs"
)

# These 48 tokens overrun the sliding windows. The program llama-results needs a multiple of 4.
PROMPT = "Sphinx_of_black_quartz,_judge_my_vow:_012345678"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256
# From 32 tokens on, conda-forge's build decodes the blocks for a BLAS. Below, its own kernels run.
SMALL_BATCH = 16


def run(program, *arguments):
    threads = () if program == "llama-quantize" else ("--threads", torch.get_num_threads())
    command = [*map(str, (Path(PROGRAMS, program), *threads, *arguments))]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def error_of(file, model, batch):
    """Returns how far llama.cpp's logits are from the model's, relative to their size.

    This takes the median over the tokens, because a tie may send a few to another expert.
    """
    results = file.with_name("results.gguf")
    options = "--prompt", PROMPT, "--ubatch-size", batch, "--output", results
    run("llama-results", "--model", file, *options)
    stored = {t.name: torch.tensor(t.data) for t in gguf.GGUFReader(results).tensors}
    with torch.no_grad():
        expected = model(stored["tokens"].long()[None]).logits[0].float()
    logits = stored["logits"].view(len(expected), -1)
    expected = expected[:, : logits.shape[1]]
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())


def check(model, recipe, folder, warned=0, batch=64, **options):
    """Exports a model, and returns llama.cpp's error on that file and on the unrounded one."""
    like = convert(model, folder / "like.gguf", **options)
    qat.prepare(model, recipe)
    assert len(export(model, folder / "new.gguf", like)) == warned
    error, unrounded = (error_of(file, model, batch) for file in (folder / "new.gguf", like))
    print(f"\nThe error is {error:.4f}, and {unrounded:.4f} with the unrounded weights")
    assert error < 0.03  # Llama.cpp's own kernels round their inputs to 8 bits.
    return error, unrounded


@pytest.mark.parametrize("case", CASES)
def test_each_architecture(case, tmp_path):
    error, unrounded = check(build(case), "w4a16", tmp_path)
    assert error < unrounded / 10


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][1] in WITH_TENSOR_SCALES])
def test_nvfp4s_tensor_scales_are_applied(case, tmp_path):
    recipe = {"embed_tokens": "nvfp4a16", "lm_head": "nvfp4a16", "*": "nvfp4a16"}
    check(build(case), recipe, tmp_path, warned=2 if case == "llama" else 1)


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case in ARCHITECTURES and ARCHITECTURES[case].head != "never"],
)
def test_a_head_that_is_tied_the_other_way(case, tmp_path):
    check(
        build(case, tie_word_embeddings=not config_of(case).tie_word_embeddings), "q4_0", tmp_path
    )


ASYMMETRIC = qat.Recipe(schemes.AsymmetricInt(4, group_size=64, scale_dtype=torch.bfloat16))
MIXED = {"embed_tokens": "w8a16", "lm_head": "q4_0", "self_attn": "nvfp4a16", "*": "w3a16"}


@pytest.mark.parametrize("case", ["mistral", "qwen3_moe"])
@pytest.mark.parametrize("recipe", ["q4_0", "w2a16", "w8a16", "mxfp4a16", ASYMMETRIC, MIXED])
def test_each_type_of_block(case, recipe, tmp_path):
    check(build(case), recipe, tmp_path, batch=SMALL_BATCH)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["gemma3_text", "gpt2", "gpt_oss"])
def test_models_of_16_bits(case, dtype, tmp_path):
    check(build(case, dtype), "mxfp4a16", tmp_path)


def test_the_language_model_of_gemma_3_with_its_padding_trimmed(tmp_path):
    check(multimodal(), {"language_model": "q4_0"}, tmp_path, warned=1, tokens=280)


def test_the_output_of_llama_quantize_serves_as_like_and_is_never_replaced(tmp_path):
    model, smaller = build("qwen3", hidden_size=256), tmp_path / "Q4_K_M.gguf"
    like = convert(model, tmp_path / "like.gguf")
    export(qat.prepare(model, "w8a16"), tmp_path / "new.gguf", like)
    run("llama-quantize", "--allow-requantize", tmp_path / "new.gguf", smaller, "Q4_K_M")
    with pytest.raises(ValueError, match="is not as this function wrote it"):
        export(model, smaller, like)
    export(model, tmp_path / "new.gguf", smaller)
    assert error_of(tmp_path / "new.gguf", model, 64) < 0.005


def add_smollm_tokenizer(writer, tokenizer):
    vocabulary, state = tokenizer.get_vocab(), json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [3 if token in tokenizer.added_tokens_encoder else 1 for token in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in state["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def python_reference():
    from pydoc_data.topics import topics

    return " ".join(dict.fromkeys(topics.values()))


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """Returns SmolLM2's tokenizer, its GGUF file, and a file of text to measure it on."""
    folder = tmp_path_factory.mktemp("smollm")
    tokenizer = downloaded(transformers.AutoTokenizer.from_pretrained, SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    add = lambda writer, _: add_smollm_tokenizer(writer, tokenizer)  # noqa: E731
    text = os.environ.get("TORCH_OPS_TEST_TEXT")
    held_out = Path(text).read_text() if text else python_reference()[100_000:]
    (folder / "text").write_text(held_out[:50_000])
    yield tokenizer, convert(model, folder / "like.gguf", add_tokenizer=add), folder / "text"
    (folder / "like.gguf").unlink()


@torch.no_grad()
def perplexity(model, chunks):
    """Scores the second half of each chunk, as llama-perplexity does."""
    losses = [
        torch.nn.functional.cross_entropy(
            model(chunk[None], logits_to_keep=CONTEXT // 2).logits[0, :-1],
            chunk[CONTEXT // 2 + 1 :],
        )
        for chunk in chunks
    ]
    return math.exp(torch.stack(losses).mean())


@pytest.mark.download
@pytest.mark.parametrize("recipe", ["w4a16", "q4_0", "w8a16", "mxfp4a16", "nvfp4a16"])
def test_smollm2_has_the_trained_perplexity(smollm, recipe, tmp_path):
    tokenizer, like, text = smollm
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    rows = torch.tensor(tokenizer(python_reference()[:10_000]).input_ids[:512]).view(4, -1)
    options = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        save_strategy="no",
        use_cpu=True,
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows.tolist()]
    trainer = transformers.Trainer(model, options, None, dataset, processing_class=tokenizer)
    qat.prepare(trainer, recipe)
    trainer.train()
    file, count = tmp_path / "new.gguf", 16
    assert not export(trainer, file, like)

    tokens = torch.tensor(tokenizer(text.read_text()).input_ids[: count * CONTEXT])
    trained = perplexity(model.eval(), tokens.view(count, CONTEXT))
    sizes = "--ctx-size", CONTEXT, "--batch-size", CONTEXT, "--chunks", count
    # Small batches take minutes, so only one recipe is measured with them.
    for batch in (CONTEXT, SMALL_BATCH) if recipe == "w4a16" else (CONTEXT,):
        options = "--file", text, "--no-escape", "--ubatch-size", batch, *sizes
        log = run("llama-perplexity", "--model", file, *options)
        served = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
        print(
            f"\n{recipe}, {file.stat().st_size} bytes, by {batch}: {served:.3f} for {trained:.3f}"
        )
        assert served == pytest.approx(trained, rel=0.01)
    assert_holds(file, qat.bake(model))
    file.unlink()
