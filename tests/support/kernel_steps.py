"""Defines a training step for each family of CUDA kernels, and lists the kernels it launches."""

import torch
from elementwise_helpers import tables
from helpers import LAYOUTS, with_grads
from norm_helpers import Norm
from quant_helpers import problem_of
from torch.ao.quantization import MovingAveragePerChannelMinMaxObserver
from torch.profiler import ProfilerActivity, profile

import torch_ops
from torch_ops import schemes
from torch_ops._ops.gated_add.functional import gated_add


def kernels_launched(run, warm_up=True):
    if warm_up:
        run()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return [e.name for e in sorted(events, key=lambda e: e.time_range.start)]


# Each function below returns a function `build(device)`. That in turn returns a step to call, and
# the incoming gradient that the step reads.


def norm_step(shape, op="layer_norm", layout="contiguous", **keywords):
    def build(device):
        norm = Norm(op, shape, torch.bfloat16, device, **keywords).lay_out(LAYOUTS[layout], "input")
        return norm.step, norm.grad

    return build


def call_step(function, *shapes, format=torch.contiguous_format):
    """Calls `function` on tensors of these shapes. The output must have the first shape too."""

    def build(device):
        x, grad = (
            torch.randn(shapes[0], dtype=torch.bfloat16, device=device).contiguous(
                memory_format=format
            )
            for _ in range(2)
        )
        others = [torch.rand(shape, dtype=x.dtype, device=device) + 0.5 for shape in shapes[1:]]
        return lambda: with_grads(function, [x, *others], grad), grad

    return build


def rotation_step(function, *shapes):
    """Calls `function(x, cos, sin, *others)` on queries, with tables that get no gradient."""

    def build(device):
        cos, sin = tables((500, 1, 128), torch.bfloat16, device)
        with_tables = call_step(
            lambda x, *others: function(x, cos, sin, *others), (2, 500, 6, 128), *shapes
        )
        return with_tables(device)

    return build


def group_step(**options):
    return call_step(
        lambda x, *rest: torch_ops.group_norm(x, 4, *rest, activation="silu"),
        (5, 48, 64, 64),
        48,
        48,
        **options,
    )


def quant_step(granularity, step="step", layout="contiguous"):
    def build(device):
        problem = problem_of(granularity, torch.float32, device)
        problem.input = LAYOUTS[layout](problem.input)
        return getattr(problem, step), problem.grad

    return build


def module_step(name, *arguments, width=512, layout="contiguous", **options):
    """Calls a module of `torch_ops.nn` on a fixed input, so that an observer's range is steady."""

    def build(device):
        module = getattr(torch_ops.nn, name)(*arguments, **options).to(device)
        x, grad = (LAYOUTS[layout](torch.randn(64, width, device=device)) for _ in range(2))
        module(x)
        return lambda: with_grads(module, [x], grad), grad

    return build


def dynamic_step(scheme, **options):
    return module_step("DynamicFakeQuantize", scheme, **options)


def codes_step(scheme, layout="contiguous"):
    """Calls `quantize`. It has no backward pass, so its input is returned as the gradient."""

    def build(device):
        x = LAYOUTS[layout](torch.randn(256, 512, dtype=torch.bfloat16, device=device))

        def step():
            stored = torch_ops.quantize(x, scheme)
            return [stored.codes.view(torch.uint8), stored.scales.view(torch.uint8)]

        return step, x

    return build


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
    "small images": (
        norm_step((16, 768, 7, 7), dim=1),
        ["norm_forward_images", "norm_backward_images", DIRECT[2]],
    ),
    "gated": (
        call_step(
            lambda x, g, w: torch_ops.gated_rms_norm(x, g, 768, w), (1000, 768), (1000, 768), 768
        ),
        ["Gate<", "GateBackward", DIRECT[2]],
    ),
    "adaptive": (
        call_step(
            lambda x, *rest: torch_ops.layer_norm(x, 768, *rest),
            (3, 500, 768),
            (3, 1, 768),
            (3, 1, 768),
        ),
        DIRECT,
    ),
    "gated add and norm": (
        call_step(
            lambda x, residual, gate, *rest: torch_ops.add_layer_norm(
                x, residual, 768, *rest, gate=gate
            )[0],
            *[(3, 500, 768)] * 2,
            *[(3, 1, 768)] * 3,
        ),
        ["AddGatedResidual", "AddGatedResidualBackward", DIRECT[2]],
    ),
    "gated add": (
        call_step(gated_add, (3, 500, 768), (3, 1, 768), (3, 500, 768)),
        ["gated_add_forward", "gated_add_backward", "gated_add_partials"],
    ),
    "rope": (rotation_step(torch_ops.rope), ["rope_packs"] * 2),
    "norm and rope": (
        rotation_step(lambda x, cos, sin, w: torch_ops.rms_norm_rope(x, cos, sin, 128, w), 128),
        ["norm_forward_rotated", "FromRotated", DIRECT[2]],
    ),
    "act_and_mul": (
        call_step(torch_ops.act_and_mul, (1000, 768), (1000, 768)),
        ["act_and_mul_forward", "act_and_mul_backward"],
    ),
    "saving output": (
        call_step(
            lambda x, *rest: torch_ops.layer_norm(x, 768, *rest, save_output=True),
            (1000, 768),
            768,
            768,
        ),
        [DIRECT[0], "norm_keep_columns", "FromOutput", DIRECT[2]],
    ),
    "group norm": (group_step(), ["forward_resident", "backward_resident", "parameter_grads"]),
    "channels-last group norm": (
        group_step(format=torch.channels_last),
        [
            "measure",
            "statistics",
            "apply",
            "measure_backward",
            "pulls",
            "apply_backward",
            "parameter_grads",
        ],
    ),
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
    "mxfp4": (dynamic_step(schemes.MX()), ["quantize_resident"]),
    "searched int4": (
        dynamic_step(schemes.SymmetricInt(4, group_size=32, search=True)),
        ["quantize_search"],
    ),
    "searched mxfp4 codes": (codes_step(schemes.MX(search=True)), ["quantize_search"]),
    "transposed q4_0": (dynamic_step(schemes.Q4_0(), layout="transposed"), ["quantize_crosswise"]),
    "mxfp4 codes": (codes_step(schemes.MX()), ["quantize_resident"]),
    "transposed mxfp4 codes": (codes_step(schemes.MX(), "transposed"), ["quantize_crosswise"]),
    "fp8 tiles' codes": (codes_step(schemes.Float8(block=(128, 128))), ["quantize_tiles"]),
}
