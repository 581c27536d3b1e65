"""QAT and its export in two real processes, which run this file."""

import copy
import datetime
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def test_ddp_and_fsdp2(tmp_path):
    import os

    import pytest
    from helpers import ROOT

    import torch_ops

    for name in ("transformers", "peft", "compressed_tensors"):
        pytest.importorskip(name)
    paths = f"{torch_ops.__path__[0]}/..:{ROOT / 'tests'}:{ROOT / 'tests/support'}"
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), tmp_path],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    errors = [worker.communicate(timeout=400)[1][-3000:] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(errors)


def check(folder, kind, recipe, wrap, lora=False, dtype=torch.bfloat16):
    from qat_helpers import build, gradients, logits, with_lora

    from torch_ops import qat

    torch.manual_seed(0)
    model = qat.prepare(build(kind, dtype), recipe)
    model = with_lora(model) if lora else model
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    alone = copy.deepcopy(model)
    for parameter in alone.parameters():
        parameter.data = parameter.data.bfloat16()
    expected = gradients(alone)
    wrapped = wrap(model)
    for name, grad in zip(expected, gradients(wrapped).values(), strict=True):
        whole = grad.full_tensor() if hasattr(grad, "full_tensor") else grad
        assert (whole - expected[name]).norm() <= 0.05 * expected[name].norm(), name
    torch.optim.SGD(wrapped.parameters(), 0.1).step()
    trained = logits(wrapped)
    qat.export(wrapped, folder)
    assert torch.equal(logits(qat.bake(wrapped)), trained), (kind, recipe)
    return folder, trained


def sharded(model, each_linear=False, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    settings = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(**options)}
    for name, module in reversed([*model.named_modules()]):
        if type(module).__name__.endswith("DecoderLayer") or (
            each_linear and name.endswith("_proj")
        ):
            fully_shard(module, **settings)
    return fully_shard(model, **settings)


def check_running_maxima(rank):
    from qat_helpers import build, loss_of

    from torch_ops import qat
    from torch_ops.qat.calibration import maxima_of

    torch.manual_seed(0)
    model = sharded(qat.prepare(build("mixture"), "nvfp4"))
    loss_of(model.train(), seed=rank).backward()
    each = [torch.stack(maxima_of(model)) for _ in range(2)]
    dist.all_gather(each, each[rank].clone())
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not torch.equal(*each)
    assert torch.equal(torch.stack(maxima_of(model)), torch.maximum(*each))


def main(rank, folder):
    from qat_helpers import logits, transformers

    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    check_running_maxima(rank)
    exported = [
        check(folder / "ddp", "tied", "nvfp4a16", torch.nn.parallel.DistributedDataParallel),
        check(folder / "experts", "mixture", "w4a16", sharded),
        check(folder / "lora", "tied", "nvfp4a16", sharded, lora=True),
        check(folder / "each", "dense", "nvfp4a16", lambda model: sharded(model, each_linear=True)),
        check(
            folder / "mixed",
            "dense",
            "w4a16",
            lambda model: sharded(model, param_dtype=torch.bfloat16),
            dtype=torch.float32,
        ),
    ]
    dist.barrier()
    dist.destroy_process_group()  # within which compressed-tensors does not load
    for path, trained in exported:
        served = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        assert torch.equal(logits(served), trained), path


if __name__ == "__main__":
    from conftest import let_torchvision_import

    let_torchvision_import()
    main(int(sys.argv[1]), Path(sys.argv[2]))
