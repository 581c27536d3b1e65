"""Wraps the layer norm of cuDNN's graph API (nvidia-cudnn-frontend) in an autograd Function."""

from collections.abc import Callable, Sequence
from typing import Any

import cudnn
import torch
from torch import Tensor

from benchmarks.cases import EPS, Case

# The rows, width and dtype of a matrix.
Matrix = tuple[int, int, torch.dtype]


class _Graph:
    """One cuDNN op from matrices to matrices. `define(graph, *inputs)` returns its outputs."""

    def __init__(
        self, inputs: list[Matrix], outputs: list[Matrix], define: Callable[..., Sequence[Any]]
    ) -> None:
        self.handle = cudnn.create_handle()
        fp32 = cudnn.data_type.FLOAT
        self.graph = cudnn.pygraph(
            handle=self.handle, intermediate_data_type=fp32, compute_data_type=fp32
        )
        self.nodes = [
            self.graph.tensor(dim=[rows, width, 1, 1], stride=[width, 1, 1, 1], data_type=dtype)
            for rows, width, dtype in inputs
        ]
        self.outputs = outputs
        self.constants: dict[Any, Tensor] = {}
        for node, (_, _, dtype) in zip(define(self, *self.nodes), outputs, strict=True):
            self.nodes.append(node.set_output(True).set_data_type(dtype))
        self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

    def constant(self, value: float) -> Any:
        ones = [1, 1, 1, 1]
        node = self.graph.tensor(
            dim=ones, stride=ones, data_type=torch.float32, is_pass_by_value=True
        )
        self.constants[node] = torch.full(ones, value)
        return node

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        outputs = [
            inputs[0].new_empty(rows, width, dtype=dtype) for rows, width, dtype in self.outputs
        ]
        workspace = inputs[0].new_empty(max(1, self.graph.get_workspace_size()), dtype=torch.uint8)
        cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        buffers = dict(zip(self.nodes, [*inputs, *outputs], strict=True))
        self.graph.execute(buffers | self.constants, workspace, handle=self.handle)
        return outputs


def build_layer_norm(case: Case) -> Callable[..., Tensor]:
    data: Matrix = (case.shape[0], case.width, case.dtype)
    parameter: Matrix = (1, case.width, case.dtype)
    statistic: Matrix = (case.shape[0], 1, torch.float32)
    forward = _Graph(
        [data, parameter, parameter],
        [data, statistic, statistic],
        lambda op, x, weight, bias: op.graph.layernorm(
            norm_forward_phase=cudnn.norm_forward_phase.TRAINING,
            input=x,
            scale=weight,
            bias=bias,
            epsilon=op.constant(EPS),
        ),
    )
    backward = _Graph(
        [data, data, parameter, statistic, statistic],
        [data, parameter, parameter],
        lambda op, grad, x, weight, mean, scale: op.graph.layernorm_backward(
            grad=grad, input=x, scale=weight, mean=mean, inv_variance=scale
        ),
    )

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            output, *statistics = forward(x, weight, bias)
            ctx.save_for_backward(x, weight, *statistics)
            return output

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            grad_input, grad_weight, grad_bias = backward(grad, *ctx.saved_tensors)
            return grad_input, grad_weight[0], grad_bias[0]

    apply: Callable[..., Tensor] = LayerNorm.apply
    return apply
