"""The public gated activation, its registered op, and the form for a fused projection."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager, fx, scripting
from torch_ops._core.registration import define_public_op
from torch_ops._ops.activation.op import multiply, multiply_halves


@scripting.scripted_as(scripting.act_and_mul)
def act_and_mul(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """Computes the gated activation of an MLP, such as SwiGLU or GeGLU, in one pass over memory.

        output = activation(gate) * up

    The arithmetic is done in float32, or in float64 for float64 tensors. The backward pass saves
    only `gate` and `up`.

    Args:
        gate: A float16, bfloat16, float32 or float64 tensor with any strides.
        up: A tensor of the gate's shape and dtype, with any strides. The two may be the halves of
            one tensor, and are not copied.
        activation: "silu", "gelu", or "gelu_tanh" for the approximation of GELU by a tanh.

    Returns:
        A tensor of the gate's shape and dtype. It has the gate's strides if the gate is dense, and
        is contiguous otherwise.

    Example:
        >>> gate, up = torch.tensor([[0.0, 1.0, 5.0, 2.0]]).chunk(2, dim=-1)
        >>> torch_ops.act_and_mul(gate, up)
        tensor([[0.0000, 1.4621]])
    """
    output = None if is_dynamo_compiling() else eager.layer.act_and_mul(gate, up, activation, None)
    return multiply(gate, up, activation) if output is None else output


def act_and_mul_halves(input: Tensor, activation: str, gate_first: bool) -> Tensor:
    """Computes `act_and_mul` of the halves of the last dimension of `input`.

    The backward pass writes one gradient for the whole input, so that autograd need not join two.
    """
    call = input, activation, gate_first
    output = None if is_dynamo_compiling() else eager.layer.act_and_mul(input, None, *call[1:])
    if output is None:
        return fx.record_or_serve(act_and_mul_halves, multiply_halves, call)
    return output


define_public_op(
    'act_and_mul(Tensor gate, Tensor up, *, str activation="silu") -> Tensor', multiply
)
