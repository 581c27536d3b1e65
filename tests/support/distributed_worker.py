"""One of the two processes of test_distributed.py: `python distributed_worker.py RANK FOLDER`."""

import copy
import datetime
import json
import re
import sys
import traceback
from pathlib import Path

import subjects
import torch
import torch.distributed as dist
from helpers import native_calls
from subjects import SHAPE, assert_close, step
from torch import nn
from torch.ao import quantization as ao
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import torch_ops
from torch_ops import schemes


def whole(tensors):
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def data_parallel(wrap, mesh):
    """Checks that two processes with half of a batch each get the gradients of the whole batch.

    The scheme with one scale for a whole tensor is left out, since each half would get its own.
    """
    names = [name for name in subjects.SUBJECTS if name != "float8_per_tensor"]
    ours, stock = subjects.build_together(names, "cpu")
    x = torch.randn(SHAPE)

    def run(model, x):
        sum(output.sin().mean() for output in model(x)).backward()

    run(stock, x)
    wrapped = wrap(ours)
    calls, _ = native_calls(lambda: run(wrapped, x.chunk(2)[mesh.get_rank()]))
    forward = sum(count for op, count in calls.items() if not re.search("backward|grads", op))
    assert forward >= len(names), calls
    assert_close(whole(p.grad for p in ours.parameters()), [p.grad for p in stock.parameters()])


def check_ddp(mesh):
    data_parallel(nn.parallel.DistributedDataParallel, mesh)


def check_fsdp2(mesh):
    def wrap(model):
        for member in model.members:
            fully_shard(member[0] if isinstance(member[0], nn.LayerNorm) else member, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    data_parallel(wrap, mesh)


def check_accelerate_after_fsdp2(mesh):
    norm, x = nn.LayerNorm(16), torch.randn(3, 16)
    expected = norm(x)
    torch_ops.accelerate(fully_shard(norm, mesh=mesh))
    calls, output = native_calls(lambda: norm(x))
    assert calls == {"norm": 1}
    assert_close(output, expected)


def sharded_step(module, x, placement, mesh):
    sharded = distribute_tensor(x, mesh, [placement]).requires_grad_()
    output = module(sharded)
    grad = distribute_tensor((x * 3).cos(), mesh, output.placements)
    module.zero_grad()
    output.backward(grad)
    return [output, sharded.grad, *(parameter.grad for parameter in module.parameters())]


def check_every_op_on_shards(mesh):
    """Shards the input along each dimension. Dimension 2 has size 5, so its shards are uneven."""
    x = torch.randn(SHAPE)
    for name in subjects.SUBJECTS:
        ours, stock = subjects.build(name, "cpu")
        expected = step(stock, x, stock.parameters())
        distribute_module(ours, mesh)
        for placement in (Shard(0), Shard(1), Shard(2), Shard(3), Replicate()):
            assert_close(whole(sharded_step(ours, x, placement, mesh)), expected)


def check_sequence_shards_need_no_gather(mesh):
    """Checks that an op does not communicate unless it reduces across the sharded dimension.

    The op's input is not a leaf, just as in a model. In torch 2.11, `to_local` gives the gradient
    of uneven shards the wrong strides, and autograd then gathers a leaf's gradient to mend them.
    """
    x = distribute_tensor(torch.randn(SHAPE), mesh, [Shard(2)]).requires_grad_()
    names = subjects.SUBJECTS.keys() - subjects.QUANTIZER_MODULES.keys()
    for name in sorted(
        names
        - {"float8_per_tensor", "nvfp4", "float8_tiles", "group_norm", "accelerated GroupNorm"}
    ):
        ours = distribute_module(subjects.build(name, "cpu")[0], mesh)
        with CommDebugMode() as communication:
            ours(x * 2).backward(x.detach())
        calls, output = native_calls(lambda ours=ours: ours(x))
        assert communication.get_total_counts() == 0, name
        assert calls and output.placements == x.placements, name


def check_quantize_on_shards(mesh):
    x, amax = torch.randn(4, 6, 64), torch.rand(4) + 2
    cases = (schemes.NVFP4(), amax), (schemes.NVFP4(), None), (schemes.MX(), None)
    for dim in range(3):
        for scheme, given in (*cases, (schemes.Float8(block=(4, 48)), None)):
            found = torch_ops.quantize(distribute_tensor(x, mesh, [Shard(dim)]), scheme, amax=given)
            expected = torch_ops.quantize(x, scheme, amax=given)
            for name in ("codes", "scales"):
                part = getattr(found, name)
                local = part.to_local().view(torch.uint8) if part.itemsize == 1 else part.to_local()
                part = DTensor.from_local(local, mesh, part.placements).full_tensor()
                assert torch.equal(part, getattr(expected, name).view(part.dtype)), (scheme, name)


def check_plain_parameters_and_partial_inputs(mesh):
    x = torch.randn(SHAPE)
    for name in ("layer_norm", "learned", "per_channel"):
        ours, stock = subjects.build(name, "cpu")
        assert_close(
            whole(sharded_step(ours, x, Shard(2), mesh)), step(stock, x, stock.parameters())
        )
        assert_close(ours(DTensor.from_local(x / 2, mesh, [Partial()])).full_tensor(), stock(x))


def check_observers_see_every_shard(mesh):
    x = torch.randn(SHAPE)
    for keywords in ({}, {"observer": ao.MovingAveragePerChannelMinMaxObserver, "ch_axis": 1}):
        for placement in (Shard(1), Shard(2)):
            ours, stock = torch_ops.nn.FakeQuantize(**keywords), ao.FakeQuantize(**keywords)
            assert_close(ours(distribute_tensor(x, mesh, [placement])).full_tensor(), stock(x))
            assert_close(ours.state_dict(), stock.state_dict())


def check_sequence_parallelism(mesh):
    stock = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16), nn.RMSNorm(16))
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
        "3": SequenceParallel(),
    }
    ours = torch_ops.accelerate(parallelize_module(copy.deepcopy(stock), mesh, plan))
    x = torch.randn(2, 6, 16)
    calls, results = native_calls(lambda: sharded_step(ours, x, Shard(1), mesh))
    assert calls["norm"] == 2 <= calls["norm_backward"], calls
    assert_close(whole(results), step(stock, x, stock.parameters()))


def check_compiled_shards(mesh):
    x = torch.randn(SHAPE)
    for name in ("layer_norm", "accelerated RMSNorm", "learned", "min_max", "rope"):
        ours, stock = subjects.build(name, "cpu")
        torch.compiler.reset()
        compiled = torch.compile(distribute_module(ours, mesh), backend="aot_eager", fullgraph=True)
        assert_close(
            whole(sharded_step(compiled, x, Shard(1), mesh)), step(stock, x, stock.parameters())
        )


def main(rank, folder):
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    mesh, failures = init_device_mesh("cpu", (2,)), {}
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            try:
                check(mesh)
                failures[name] = None
            except Exception:
                failures[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    from conftest import let_torchvision_import

    let_torchvision_import()
    main(int(sys.argv[1]), sys.argv[2])
