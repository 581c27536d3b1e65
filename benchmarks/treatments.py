"""Makes the contenders of a job out of its stock model.

A contender's name lists treatments, which are applied from left to right. For example,
"accelerate+compile" is the model after `accelerate`, with its blocks compiled afterwards.
"""

import contextlib
import copy
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_ops
from benchmarks.cases import INT4
from benchmarks.jobs import Job
from benchmarks.networks import Network, with_lora
from torch_ops.qat.recipes import without_search

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def build_stock(job: Job, device: torch.device) -> Network:
    """Builds the model and its inputs directly on the device and in the job's dtype.

    As after `from_pretrained`, buffers that a model computes in float32 stay in float32.
    """
    torch.manual_seed(0)
    usual_dtype = torch.get_default_dtype()
    torch.set_default_dtype(job.dtype)
    try:
        with device:
            model, (first, *others) = job.build(job.shape, **job.settings)
    finally:
        torch.set_default_dtype(usual_dtype)
    if job.channels_last:
        model.to(memory_format=torch.channels_last)
        first = first.contiguous(memory_format=torch.channels_last)
    return model.train(job.trains), (first, *others)


class Step:
    """One contender of a job. Calling it runs one step, or a forward pass if it does not train."""

    def __init__(self, job: Job, stock: Network, contender: str) -> None:
        model, self.inputs = stock
        self.job = job
        # Every contender gets a copy of the modules, because host time depends on where a model's
        # Python objects lie in memory. The copies share the weights' memory, which no step changes.
        shared = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
        self.model = copy.deepcopy(model, shared)
        # What Liger has replaced in the globals of the model's Python module.
        self.patches: dict[str, object] = {}
        for name in contender.split("+"):
            with self._patched():
                TREATMENTS[name](self)
        self._leaves = [t for t in (*self.model.parameters(), *self.inputs) if t.requires_grad]
        self._grad: Tensor | None = None

    @property
    def library_globals(self) -> dict[str, object]:
        return vars(sys.modules[type(self.model).__module__])

    @contextlib.contextmanager
    def _patched(self) -> Iterator[None]:
        """Applies this contender's global patches, and removes them before another one runs."""
        originals = {name: self.library_globals[name] for name in self.patches}
        self.library_globals.update(self.patches)
        try:
            yield
        finally:
            self.library_globals.update(originals)

    def _generate(self) -> Any:
        model: Any = self.model
        (prompt,), count = self.inputs, self.job.new_tokens
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(prompt)
        return model.generate(
            prompt, attention_mask=mask, use_cache=True, pad_token_id=0, **lengths
        )

    def _forward(self) -> Tensor:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._patched())
            stack.enter_context(torch.set_grad_enabled(self.job.trains))
            if self.job.autocast:
                stack.enter_context(torch.autocast(self.inputs[0].device.type, torch.bfloat16))
            if not self.job.cudnn_attention:
                stack.enter_context(sdpa_kernel(_WITHOUT_CUDNN))
            output = self._generate() if self.job.new_tokens else self.model(*self.inputs)
        result: Tensor = output if isinstance(output, Tensor) else output[0]
        return result

    def __call__(self) -> list[Tensor]:
        """Returns the output, followed by the first parameter's gradient if the job trains."""
        output = self._forward()
        results = [output.detach()]
        if self.job.trains:
            if self._grad is None:
                generator = torch.Generator(output.device).manual_seed(0)
                noise = torch.randn(output.shape, generator=generator, device=output.device)
                self._grad = torch.empty_like(output).copy_(noise)
            output.backward(self._grad)
            results.append(next(leaf.grad for leaf in self._leaves if leaf.grad is not None))
            for leaf in self._leaves:
                leaf.grad = None
        if self.job.waits and output.is_cuda:
            torch.cuda.synchronize()
        return results


def _accelerate(step: Step, save_memory: bool = False) -> None:
    torch_ops.accelerate(step.model, low_precision_norms=step.job.autocast, save_memory=save_memory)


def _add_lora(step: Step) -> None:
    step.model = with_lora(step.model, 16).train(step.job.trains)


def _compile(step: Step) -> None:
    blocks = [block for name in step.job.blocks for block in getattr(step.model, name)]
    for block in blocks or [step.model]:
        block.compile(dynamic=False)


def _use_our_modules(step: Step) -> None:
    for module in step.model.modules():
        if type(module) in (nn.LayerNorm, nn.RMSNorm):
            module.__class__ = getattr(torch_ops.nn, type(module).__name__)


def _apply_liger(step: Step) -> None:
    """Applies Liger's norms, RoPE and gated activation, and takes back its global patches."""
    import liger_kernel.transformers

    model: Any = step.model
    apply = getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{model.config.model_type}")
    before = dict(step.library_globals)
    try:
        apply(model=model, fused_linear_cross_entropy=False)
    finally:
        after = step.library_globals
        step.patches = {name: after[name] for name in before if after[name] is not before[name]}
        after.update(before)
    model.norm.in_place = False  # or it would overwrite the incoming gradient, which steps share


def _torchao_config(recipe: str) -> Any:
    from torchao import quantization as ao
    from torchao.prototype import mx_formats as mx
    from torchao.quantization.quantize_.common import KernelPreference

    fp4 = torch.float4_e2m1fn_x2
    return {
        "int8 x int4": ao.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=INT4, weight_granularity=ao.PerGroup(32)
        ),
        "int4": ao.Int4WeightOnlyConfig(group_size=128),
        "fp8": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
        "mxfp4": mx.MXDynamicActivationMXWeightConfig(
            activation_dtype=fp4, weight_dtype=fp4, kernel_preference=KernelPreference.EMULATED
        ),
        "nvfp4": mx.NVFP4DynamicActivationNVFP4WeightConfig(),
    }[recipe]


def _prepare_for_qat(step: Step, search: bool = True) -> None:
    if not step.job.recipe.startswith("torchao "):
        recipe = step.job.recipe if search else without_search(step.job.recipe)
        torch_ops.qat.prepare(step.model, dict.fromkeys((*step.job.also_rounded, "*"), recipe))
        return
    from torchao.quantization import qat, quantize_

    config = _torchao_config(step.job.recipe.removeprefix("torchao "))
    quantize_(step.model, qat.QATConfig(config, step="prepare"))


class _Loss(nn.Module):
    """Turns a language model into one whose output is a loss on its own input."""

    def __init__(self, model: nn.Module, loss_of: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.loss_of = model, loss_of

    def forward(self, tokens: Tensor) -> Tensor:
        return self.loss_of(self.model, tokens)


def _train_on_labels(step: Step) -> None:
    step.model = _Loss(step.model, lambda model, tokens: model(tokens, labels=tokens).loss)


def _distil(step: Step) -> None:
    """The trainer holds the teacher, whose weights therefore count in neither figure of memory."""
    from transformers import TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, use_cpu=not step.inputs[0].is_cuda, report_to="none")
        trainer = torch_ops.qat.DistillationTrainer(step.model, arguments)
    step.model = _Loss(step.model, lambda model, x: trainer.compute_loss(model, {"input_ids": x}))


TREATMENTS: dict[str, Callable[[Step], None]] = {
    "stock": lambda step: None,
    "accelerate": _accelerate,
    "save_memory": lambda step: _accelerate(step, save_memory=True),
    "compile": _compile,
    "liger": _apply_liger,
    "lora": _add_lora,
    "nn": _use_our_modules,
    "qat": _prepare_for_qat,
    "unsearched": lambda step: _prepare_for_qat(step, search=False),
    "labels": _train_on_labels,
    "distil": _distil,
}
