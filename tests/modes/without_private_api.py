"""Runs a round of tests with each of torch's private APIs hidden from the package, then with all.

Torch needs these APIs itself, so they are hidden only from the function with which the package
looks them up. Each round runs in a forked process, so that torch is imported only once.
"""

import os
import pkgutil
import re
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.ao.quantization

NAMES = ["layer_norm", "rms_norm", "learned", "min_max", "accelerated LayerNorm", "FakeQuantize"]


def check(compiles):
    import subjects
    import test_modes
    import test_quant_state
    import test_recomputation

    x = torch.randn(subjects.SHAPE)
    for name in NAMES:
        ours, stock = pair = subjects.build(name, "cpu")
        subjects.assert_close(*(subjects.step(module, x, module.parameters()) for module in pair))
        test_modes.test_grad_and_vmap(pair, x)
        test_modes.test_jvp_and_forward_ad(pair, x)
        ours(x.clone().requires_grad_()).sgn().sum().backward()
        leaf, grads = x.clone().requires_grad_(), torch.stack([x, x.cos()])
        batched = (torch.autograd.grad(m(leaf), leaf, grads, is_grads_batched=True) for m in pair)
        subjects.assert_close(*batched)
        with torch.autocast("cpu"):
            assert ours(x.bfloat16()).dtype is stock(x.bfloat16()).dtype
        images = x.contiguous(memory_format=torch.channels_last)
        assert name != "rms_norm" or ours(images).stride() == stock(images).stride()
    for name in ("observing channels", "learning", "histogram", "symmetric"):
        test_recomputation.test_eager("cpu", name, "saving everything")
        test_quant_state.test_a_dry_run_changes_nothing(
            "cpu", name, test_quant_state.on_fake_tensors
        )
    test_quant_state.test_a_saved_scale_outlasts_a_frozen_call_and_no_other(
        "cpu", "observing", torch.enable_grad
    )
    if compiles:
        ours, stock = subjects.build_together(NAMES, "cpu")
        expected = subjects.step(stock, x, stock.parameters())
        compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
        subjects.assert_close(subjects.step(compiled, x, ours.parameters()), expected)
        program = torch.export.export(ours, (x,))
        assert "torch_ops" not in str([node.target for node in program.graph.nodes])


def passes_without(hidden):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    resolve = pkgutil.resolve_name
    pkgutil.resolve_name = lambda name: resolve("torch:gone" if name in hidden else name)
    try:
        from torch_ops._core import compat

        assert set(hidden) <= set(compat.PRIVATE_APIS) == set(every_name)
        check(compiles=len(hidden) > 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    every_name = re.findall(r'_find\(\s*"(.+?)"', Path(sys.argv[1]).read_text())
    for hidden in (*([name] for name in every_name), every_name):
        print("passed" if passes_without(hidden) else "FAILED", *hidden, flush=True)
