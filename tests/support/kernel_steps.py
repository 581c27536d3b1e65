"""A training step for each family of CUDA kernels, and the kernels that it launches."""

import torch
from helpers import LAYOUTS, with_grads
from norm_helpers import Norm
from quant_helpers import problem_of
from torch.ao.quantization import MovingAveragePerChannelMinMaxObserver
from torch.profiler import ProfilerActivity, profile

import torch_ops
from torch_ops import schemes


def kernels_launched(run, warm_up=True):
    if warm_up:
        run()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return [e.name for e in sorted(events, key=lambda e: e.time_range.start)]


# Each of these gives `build(device)`, which returns a step and the incoming gradient that it reads.


def norm_step(shape, op="layer_norm", layout="contiguous", **keywords):
    def build(device):
        norm = Norm(op, shape, torch.bfloat16, device, **keywords).lay_out(LAYOUTS[layout], "input")
        return norm.step, norm.grad

    return build


def quant_step(granularity, step="step", layout="contiguous"):
    def build(device):
        problem = problem_of(granularity, torch.float32, device)
        problem.input = LAYOUTS[layout](problem.input)
        return getattr(problem, step), problem.grad

    return build


def module_step(name, *arguments, width=512, layout="contiguous", **options):
    """Every step sees the same input, so an observer's statistics stay those of the first."""

    def build(device):
        module = getattr(torch_ops.nn, name)(*arguments, **options).to(device)
        x, grad = (LAYOUTS[layout](torch.randn(64, width, device=device)) for _ in range(2))
        module(x)
        return lambda: with_grads(module, [x], grad), grad

    return build


def dynamic_step(scheme, **options):
    return module_step("DynamicFakeQuantize", scheme, **options)


DIRECT = ["DirectRow", "DirectPipeline", "norm_add_partials"]
CROSSWISE = ["norm_forward_crosswise", "norm_backward_crosswise", "norm_add_partials"]
STAGED = ["StagedRow", "StagedPipeline", "norm_add_partials"]
QUANT = ["fake_quantize_forward_packs", "fake_quantize_backward<"]
OBSERVING = ["Range", "fake_quantize_finish", *QUANT]
ROWS = {"observer": MovingAveragePerChannelMinMaxObserver}
SPREAD = ["norm_clear_all_reduce", "SpreadForward", "norm_clear_all_reduce", "SpreadBackward"]
STEPS = {
    "small norm": (norm_step((8, 1024)), DIRECT[:2]),
    "norm": (norm_step((1000, 768)), DIRECT),
    "wide norm": (norm_step((100, 65536), "rms_norm"), DIRECT),
    "spread norm": (norm_step((9, 1 << 20)), SPREAD),
    "add": (norm_step((1000, 768), "add_rms_norm", residual_dtype=torch.float32), DIRECT),
    "row gaps": (norm_step((1000, 768), layout="row gaps"), DIRECT),
    "odd norm": (norm_step((1000, 769)), ["PeeledRow", *DIRECT[1:]]),
    "misaligned": (norm_step((1000, 768), layout="misaligned"), STAGED),
    "transposed": (norm_step((1000, 768), layout="transposed"), CROSSWISE),
    "nchw": (norm_step((16, 96, 14, 14), dim=1), CROSSWISE),
    "odd nchw": (norm_step((16, 96, 7, 7), dim=1), STAGED),
    "huge rows": (
        norm_step((3, 1_000_001)),
        [
            "norm_measure_parts",
            "norm_merge_moments",
            "norm_apply_moments",
            "norm_sum_gradient_parts",
            "norm_merge_gradient_sums",
            "norm_apply_gradient",
        ],
    ),
    "per tensor": (quant_step("tensor"), QUANT),
    "groups": (quant_step("groups"), QUANT),
    "sliced": (quant_step("rows", layout="row gaps"), QUANT),
    "columns": (quant_step("columns"), ["forward_repeats", QUANT[1]]),
    "odd rows": (quant_step("odd rows"), ["forward_runs", QUANT[1]]),
    "transposed groups": (
        quant_step("groups", layout="transposed"),
        ["forward_repeats", "backward_crosswise"],
    ),
    "learned rows": (quant_step("rows", "learned_step"), [QUANT[0], "GradientSums"]),
    "learned tensor": (
        quant_step("tensor", "learned_step"),
        [QUANT[0], "GradientSums", "fake_quantize_finish"],
    ),
    "observing": (module_step("FakeQuantize"), OBSERVING),
    "observing rows": (module_step("FusedMovingAvgObsFakeQuantize", **ROWS), OBSERVING),
    "dynamic rows": (dynamic_step(schemes.AsymmetricInt()), ["quantize_resident", QUANT[1]]),
    "dynamic odd rows": (
        dynamic_step(schemes.SymmetricInt(), width=1001),
        ["quantize_resident"] * 2,
    ),
    "dynamic transposed": (
        dynamic_step(schemes.MinMaxInt(), layout="transposed"),
        ["quantize_crosswise"] * 2,
    ),
    "dynamic transposed rows": (
        dynamic_step(schemes.MinMaxInt(group_size=None), width=1024, layout="transposed"),
        ["quantize_streaming"] * 2,
    ),
    "nvfp4": (
        dynamic_step(schemes.NVFP4()),
        ["fake_quantize_reduce", "fake_quantize_finish", "quantize_resident"],
    ),
    "fp8 tiles": (dynamic_step(schemes.Float8(block=(128, 128))), ["quantize_tiles"]),
}
