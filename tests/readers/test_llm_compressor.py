"""`qat.load` starts at exactly the weights that the real llm-compressor has written, and trains on.

`make llm-compressor` installs the tool and runs these tests.
"""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from architectures import tiny
from qat_helpers import KINDS, assert_equal, build, export, gradients, load, logits, tokenizer

import torch_ops
from torch_ops import qat

VARIABLE = "TORCH_OPS_TEST_LLM_COMPRESSOR"
pytestmark = [
    pytest.mark.skipif(
        not os.environ.get(VARIABLE),
        reason=f"{VARIABLE} does not name a folder with llm-compressor: `make llm-compressor`",
    ),
    pytest.mark.filterwarnings("error:torch_ops.qat.load", "ignore:torch_ops.qat.bake"),
]

_ROUNDED = "W4A16", "W4AFP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8"
# Each case has a kind of model, a method with its default settings, and a scheme or several.
CASES = [
    *(("dense", "RTN", scheme) for scheme in _ROUNDED),
    *(("dense", "GPTQ", scheme) for scheme in ("W4A16", "W4A8", "NVFP4A16")),
    ("dense", "AWQ", "W4A16_ASYM"),
    ("dense", "SmoothQuant", "W8A8"),
    ("dense", "RTN", {"re:.*self_attn.*_proj": "FP8_BLOCK", "re:.*mlp.*_proj": "NVFP4"}),
    ("dense", "RTN", {"Linear": "W4A16", "Embedding": "W8A16"}),
    ("tied", "GPTQ", "W4A16"),
    ("phi3", "RTN", "NVFP4"),
    ("mixture", "GPTQ", "W4A16"),
    ("mixture", "AWQ", "W4A16_ASYM"),
    *(("mixture", "RTN", scheme) for scheme in ("W8A8", "FP8_BLOCK", "NVFP4")),
    *((kind, "RTN", "W4A16") for kind in ("deepseek_v3", "qwen3_next", "nemotron_h")),
    # Transformers does not know the names that the tool gives these experts.
    *(("renamed mixture", "RTN", scheme) for scheme in ("W4A16", "FP8_BLOCK", "NVFP4")),
    *((kind, "RTN", "W4A16") for kind in ("transposed mixture", "granitemoe", "lfm2_moe")),
]
STATIC = "dense", "RTN", "FP8"
EXPERTS_LEFT = "renamed mixture", "RTN", {"re:.*self_attn.*_proj": "W4A16"}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("llm-compressor"), [*CASES, STATIC, EXPERTS_LEFT]
    for number, (kind, *_) in enumerate(cases):
        torch.manual_seed(0)
        if kind in KINDS:  # With four heads for k and v, those fill a tile.
            model = build(kind, torch.bfloat16, num_key_value_heads=4)
        else:
            model = tiny(kind, width=128)
        for part in (model, tokenizer()):
            part.save_pretrained(root / f"{number}/float")
    jobs = [(str(root / str(number)), *case[1:]) for number, case in enumerate(cases)]
    worker = Path(__file__).with_name("llm_compressor_worker.py")
    variables = {"PYTHONPATH": os.path.abspath(os.environ[VARIABLE]), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, worker, json.dumps(jobs)],
        env=os.environ | variables,
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return lambda case: root / str(cases.index(case))


def baked(model):
    return qat.bake(copy.deepcopy(model))


@pytest.mark.parametrize("case", [*CASES, EXPERTS_LEFT], ids=str)
def test_it_starts_at_the_tools_weights_and_trains_on(tmp_path, folder_of, case):
    folder = folder_of(case)
    model = qat.load(folder / "packed")
    start, stock = baked(model).state_dict(), load(folder / "float").state_dict()
    assert_equal(start, load(folder / "values").state_dict())
    rounded = torch_ops.report(model).quantized
    if case[1] == "RTN":  # The other methods also change weights that they do not round.
        changed = [key for key in stock if not torch.equal(stock[key], start[key])]
        assert {key for key in changed if "proj" in key} <= {*rounded} <= {*changed}

    gradients(model)
    torch.optim.SGD(model.parameters(), 0.5).step()
    trained = baked(model).state_dict()
    assert any(not torch.equal(trained[key], start[key]) for key in rounded)
    notes = export(model, tmp_path)
    assert not [note for note in notes if "carried over" in note]
    if case[0] == "transposed mixture":  # An export stores the experts of gpt-oss unpacked.
        assert_equal(logits(load(tmp_path)), logits(model))
    else:
        assert_equal(logits(qat.load(tmp_path)), logits(model))


def test_an_export_has_no_stale_copy_of_unrounded_experts(tmp_path, folder_of):
    from safetensors.torch import load_file

    export(qat.load(folder_of(EXPERTS_LEFT) / "packed"), tmp_path)
    keys = [key for key in load_file(tmp_path / "model.safetensors") if ".experts." in key]
    assert keys and all(key.endswith(("w1.weight", "w2.weight", "w3.weight")) for key in keys)


def test_static_scales_for_activations_become_dynamic(folder_of):
    with pytest.warns(UserWarning, match="have a static scale for their inputs"):
        model = qat.load(folder_of(STATIC) / "packed")
    assert_equal(baked(model).state_dict(), load(folder_of(STATIC) / "values").state_dict())
