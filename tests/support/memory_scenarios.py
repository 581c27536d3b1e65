"""Memory checks that each need a fresh process.

test_stress.py runs them as `python memory_scenarios.py NAME ARGUMENTS...`.
"""

import gc
import resource
import sys
from pathlib import Path

import torch
from kernel_steps import STEPS

import torch_ops
from torch_ops import nn, qat, schemes


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def train_long(device):
    """Checks that memory use stays flat. Garbage collection is off, so a cycle counts as a leak."""
    torch.set_num_threads(1)
    layers = torch.nn.Sequential(
        nn.LayerNorm(96),
        nn.FakeQuantize(),
        torch.nn.RMSNorm(96),
        nn.LearnableFakeQuantize(),
        nn.DynamicFakeQuantize(schemes.MinMaxInt(group_size=32)),
        nn.DynamicFakeQuantize(schemes.AsymmetricInt(per_tensor=True)),
        nn.GroupNorm(3, 96, activation="silu"),
        qat.prepare(torch.nn.Sequential(torch.nn.Linear(96, 96)), "nvfp4"),
    )
    torch_ops.accelerate(layers.to(device), save_memory=True)
    x = torch.randn(400 if device == "cuda" else 4, 96, device=device, requires_grad=True)
    tables = x.detach().cos(), x.detach().sin()

    def use_after(steps):
        for _ in range(steps):
            hidden = torch_ops.gated_rms_norm(layers(x), x, 96, x[:1])
            torch_ops.quantize(hidden, schemes.MX())
            hidden = torch_ops.rms_norm_rope(torch_ops.rope(hidden, *tables), *tables, 96, x[0])
            hidden = torch_ops.act_and_mul(*torch_ops.add_layer_norm(hidden, x, 96, gate=x[0]))
            sum(torch_ops.add_rms_norm(hidden, x, 96)).backward(x.detach())
        on_gpu = device == "cuda" and (torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
        return on_gpu, sys.getallocatedblocks(), resident_bytes()

    gc.disable()
    before, after = use_after(2500), use_after(10_000)  # Python's free lists fill first
    assert after[0] == before[0], (before, after)
    # A leak of one object a step, or of a few hundred bytes, would exceed these limits.
    assert after[1] - before[1] < 2000 and after[2] - before[2] < 2e6, (before, after)


# Autograd's worker thread would free a failed pass's tensors only some time after the exception.
@torch.autograd.set_multithreading_enabled(False)
def run_out_of_memory():
    """Checks that a step which runs out of GPU memory leaks nothing, and works when retried.

    The memory limit rises until the step fits, so that each of its allocations fails in turn.
    """
    total = torch.cuda.get_device_properties(0).total_memory
    failures = 0
    for name, (build, _) in STEPS.items():
        step = build("cuda")[0]
        expected = [result.cpu() for result in step()]
        torch.cuda.empty_cache()
        # The ballast fills the free space in the blocks that the allocator has already reserved.
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
        ballast = [*fill(1 << 20), *fill(1 << 14), *fill(512)]
        held, results = torch.cuda.memory_allocated(), None
        for megabytes in range(0, 1000, 2):
            limit = torch.cuda.memory_reserved() + (megabytes << 20)
            torch.cuda.set_per_process_memory_fraction(limit / total)
            try:
                results = [result.cpu() for result in step()]
                break
            except torch.OutOfMemoryError:
                failures += 1
            assert torch.cuda.memory_allocated() <= held, f"{name} kept memory"
            torch.cuda.empty_cache()
        assert all(map(torch.equal, results, expected)), name
        torch.cuda.set_per_process_memory_fraction(1.0)
        del ballast
    assert failures > len(STEPS)


def fill(size):
    while True:
        try:
            yield torch.empty(size, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            return


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("passed")
