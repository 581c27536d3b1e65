"""Transformers serves each recipe as the manual's table says."""

import pytest
import torch
from qat_helpers import build, export, load, logits, loss_of
from serving_table import TABLE, WEIGHTS, WITH_INPUTS

from torch_ops import qat
from torch_ops.qat import formats
from torch_ops.qat.recipes import NAMED

pytest.importorskip("compressed_tensors")


def test_the_table_has_each_recipe_that_can_be_exported():
    held = {name for name in NAMED if any(each.holds(NAMED[name]) for each in formats.FORMATS)}
    assert TABLE.keys() == held


@pytest.mark.parametrize("recipe", TABLE)
@pytest.mark.parametrize("column", ["Transformers", "Transformers, experts"])
@pytest.mark.filterwarnings("ignore:torch_ops.qat.bake")
def test_the_manuals_table(tmp_path, column, recipe):
    sizes = {"hidden_size": 256, "num_key_value_heads": 4}
    if column == "Transformers":
        model = qat.prepare(build("dense", torch.bfloat16, **sizes), recipe)
    else:
        model = build("mixture", torch.bfloat16, moe_intermediate_size=256, **sizes)
        qat.prepare(model, {"experts": recipe})
    loss_of(model.train())
    notes = export(model, tmp_path)
    served, baked = load(tmp_path), qat.bake(model)
    cell = WEIGHTS if torch.equal(logits(served), logits(baked)) else WITH_INPUTS
    assert all(torch.equal(served.state_dict()[key], t) for key, t in baked.state_dict().items())
    assert not any("stored unpacked" in note for note in notes)
    is_doubled = any("both packed and unpacked" in note for note in notes)
    assert TABLE[recipe][column] == cell + ", from a second copy" * is_doubled
