"""A tiny pretrained model, as `python -m torch_ops quantize` finds one in a folder."""

import string

import pytest
import torch
from distillation_helpers import peaked
from qat_helpers import build, transformers

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("compressed_tensors")

END = "<end>"
CHARACTERS = [END, "é", *string.printable[:-8], " ", "\n"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<end>{% endfor %}"
)


def character_tokenizer(template=TEMPLATE):
    model = tokenizers.models.BPE({each: index for index, each in enumerate(CHARACTERS)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), eos_token=END, chat_template=template
    )


def saved_model(folder, model=None, kind="tied"):
    torch.manual_seed(0)
    model = model or build(kind, torch.bfloat16, num_hidden_layers=1, use_cache=True)
    peaked(model).save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)
    return folder
