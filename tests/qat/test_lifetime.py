"""`prepare` leaves nothing behind in the process, and is safe in several threads."""

import concurrent.futures
import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from qat_helpers import assert_equal, build, logits, loss_of, with_lora
from torch import nn

from torch_ops import qat, schemes

EXACT = qat.Recipe(schemes.NVFP4(), schemes.NVFP4(), exact_amax=True)


def global_hooks():
    """Counts the hooks that torch keeps for all modules and for all optimizers."""
    from torch.optim import optimizer

    tables = {**vars(nn.modules.module), **vars(optimizer)}
    return sum(len(v) for k, v in tables.items() if k.startswith("_global") and isinstance(v, dict))


@pytest.fixture
def without_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def siblings():
    return nn.ModuleDict({"w1": nn.Linear(32, 32), "w3": nn.Linear(32, 32)})


@pytest.mark.parametrize("recipe", ["w4a16", "nvfp4", EXACT], ids=["w4a16", "nvfp4", "exact"])
@pytest.mark.parametrize("kind", ["dense", "mixture", "lora before", "lora after"])
def test_a_deleted_model_is_freed_at_once(without_collector, kind, recipe):
    model = build("mixture" if kind == "mixture" else "dense", num_hidden_layers=1)
    model = qat.prepare(with_lora(model) if kind == "lora before" else model, recipe)
    model = with_lora(model) if kind == "lora after" else model
    loss_of(model.train()).backward()
    layers = [weakref.ref(module) for module in model.modules() if isinstance(module, nn.Linear)]
    del model
    assert layers and not [layer for layer in layers if layer() is not None]


@pytest.mark.filterwarnings("ignore:torch_ops.qat.bake")
@pytest.mark.parametrize("last_step", ["export", "bake"])
def test_export_and_bake_keep_no_weight_alive(tmp_path, without_collector, last_step):
    model = qat.prepare(siblings(), EXACT)
    [layer(torch.randn(2, 32)) for layer in model.values()]
    qat.export(model, tmp_path) if last_step == "export" else qat.bake(model)
    weight = weakref.ref(model["w1"].weight)
    del model
    assert weight() is None


def test_bake_and_del_leave_the_process_as_it_was():
    """A new process runs it, since other tests may still hold prepared models."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], check=True, env=environment)


def check_the_hooks():
    gc.disable()
    before = global_hooks()
    first, second = (qat.prepare(siblings(), recipe) for recipe in (EXACT, "w4a16"))
    stored, copied = pickle.dumps(first), copy.deepcopy(first)
    del first
    qat.bake(second)
    assert global_hooks() == before + 1  # The copy is still prepared.
    del copied
    assert global_hooks() == before
    loaded = pickle.loads(stored)
    assert global_hooks() == before + 1
    del loaded
    assert global_hooks() == before


@pytest.mark.parametrize("how", ["copy", "pickle"])
def test_a_copy_takes_lora_after_the_original_is_gone(how):
    model = qat.prepare(build(), "w4a16")
    model = copy.deepcopy(model) if how == "copy" else pickle.loads(pickle.dumps(model))
    model = with_lora(model)
    assert_equal(logits(model), logits(model.merge_and_unload()))


def test_a_layer_that_outlives_its_parent_rounds_as_before():
    model, x = qat.prepare(siblings(), EXACT), torch.randn(3, 32)
    model["w3"].weight.data *= 3
    layer, expected = model["w1"], model["w1"](x)
    del model
    for each in (layer, copy.deepcopy(layer)):
        assert_equal(each(x), expected)


def test_several_threads_prepare_train_and_bake_at_once():
    def work(original):
        outputs = []
        for _ in range(10):
            model = qat.prepare(copy.deepcopy(original), "nvfp4a16")
            outputs.append(model["w1"](x))
            outputs[-1].sum().backward()
            outputs.append(qat.bake(model)["w1"](x))
        return outputs

    originals, x = [siblings() for _ in range(8)], torch.randn(3, 32)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(work, originals))
    assert_equal(found, [work(original) for original in originals])


if __name__ == "__main__":
    check_the_hooks()
