"""Builds fake-quantization problems, and compares their results with the reference."""

import dataclasses
import math

import torch
from helpers import assert_same_bits, with_grads

import torch_ops
from torch_ops._ops.quant.static import checks, reference

CONVENTIONS = ["torch", "onnx", "megengine"]
INF, NAN = float("inf"), float("nan")


def fake_quantize(library, x, scale, zero_point, axis, quant_min=-128, quant_max=127):
    """Calls `library`'s per-tensor function if `axis` is None, else its per-channel one."""
    if axis is None:
        return library.fake_quantize_per_tensor_affine(x, scale, zero_point, quant_min, quant_max)
    return library.fake_quantize_per_channel_affine(
        x, scale, zero_point, axis, quant_min, quant_max
    )


def quant_parameters(x, axis):
    """Returns an int8 scale and zero point that clip some elements of standard normal noise."""
    if axis is None:
        return 0.013, 3
    count = x.shape[axis]
    scale = 0.005 + 0.02 * torch.rand(count, device=x.device)
    return scale, torch.randint(-20, 20, (count,), dtype=torch.int32, device=x.device)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_against_reference(function, qparams, x, grad):
    """Checks that the output and the input's gradient equal the reference's, and returns them."""
    before = x.clone()
    results = with_grads(function, [x], grad)
    assert_equal(results, with_grads(lambda x: reference.fake_quantize(x, qparams), [x], grad))
    assert_same_bits(function(x), results[0])
    assert_same_bits(x, before)
    return results


def check_fake_quantize(x, scale, zero_point, axis, bounds=(-128, 127), grad=None):
    """Checks one of the functions that have torch's signatures against the reference."""
    if axis is None:
        qparams = checks.per_tensor_qparams(x, scale, zero_point, *bounds)
    else:
        qparams = checks.per_channel_qparams(x, scale, zero_point, axis, *bounds)
    return check_against_reference(
        lambda x: fake_quantize(torch_ops, x, scale, zero_point, axis, *bounds),
        qparams,
        x,
        torch.randn_like(x) if grad is None else grad,
    )


@dataclasses.dataclass
class Problem:
    """A call of `torch_ops.fake_quantize`, in int4 with about a fifth of the input clipped."""

    input: torch.Tensor
    grad: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor
    group_size: int | None = None
    convention: str = "torch"
    bounds: tuple[int, int] = (-8, 7)

    @classmethod
    def random(cls, shape, dims, dtype, device, group_size=None, convention="torch"):
        """Returns a random problem whose scale and zero point vary along `dims`."""
        segments = [size if dim in dims else 1 for dim, size in enumerate(shape)]
        if group_size and shape:
            segments[-1] = math.ceil(segments[-1] / group_size)
        x, grad = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
        real = {"dtype": torch.promote_types(dtype, torch.float32), "device": device}
        scale, zero_point = (
            0.1 + 0.2 * torch.rand(segments, **real),
            4 * torch.rand(segments, **real) - 2,
        )
        return cls(x, grad, scale, zero_point, group_size, convention)

    @property
    def keywords(self):
        return {"group_size": self.group_size, "convention": self.convention}

    @property
    def operands(self):
        return self.input, self.scale, self.zero_point

    def __call__(self, x, scale, zero_point, **keywords):
        return torch_ops.fake_quantize(
            x, scale, zero_point, *self.bounds, **self.keywords, **keywords
        )

    def qparams(self, scale, zero_point):
        return checks.general_qparams(self.input, scale, zero_point, *self.bounds, **self.keywords)

    def step(self):
        return with_grads(lambda x: self(x, self.scale, self.zero_point), [self.input], self.grad)

    def learned_step(self):
        return with_grads(self, self.operands, self.grad)

    def check(self):
        """Checks the call under autograd, and the two `lowlevel` passes, against the reference."""
        parameters = self.scale, self.zero_point
        results = check_against_reference(
            lambda x: self(x, *parameters), self.qparams(*parameters), self.input, self.grad
        )
        arguments = (*self.operands, *self.bounds)
        passes = [
            torch_ops.lowlevel.fake_quantize_forward(*arguments, **self.keywords),
            torch_ops.lowlevel.fake_quantize_backward(self.grad, *arguments, **self.keywords),
        ]
        assert_equal(passes, results)
        return results

    def check_learned(self):
        """Checks the gradients of the scale and the zero point against sums in float64."""
        results = self.learned_step()
        assert_equal(results[:2], self.step())
        assert_equal(results, self.learned_step())

        leaves = [t.detach().double().requires_grad_() for t in (self.scale, self.zero_point)]
        spread = [self.spread(leaf) for leaf in leaves]
        terms = self.exact_terms(*(t.detach() for t in spread))
        eps = 1e-13 if self.input.dtype is torch.float64 else torch.finfo(torch.float32).eps
        for actual, leaf, each, term in zip(results[2:], leaves, spread, terms, strict=True):
            (exact,) = torch.autograd.grad(each, leaf, term, retain_graph=True)
            (squares,) = torch.autograd.grad(
                each, leaf, term.square() + self.grad.double().square()
            )
            # Rounding errors usually add up like noise. If the terms are all alike, the errors grow
            # in proportion to the sum.
            stored = torch.finfo(actual.dtype)
            limit = (
                32 * eps * (squares.sqrt() + exact.abs()) + stored.eps * exact.abs() + stored.tiny
            )
            assert actual.shape == leaf.shape and ((actual - exact).abs() <= limit).all()
        return results

    def exact_terms(self, scale, zero_point):
        """Returns each element's float64 term of the two gradients, from the reference's codes."""
        real = torch.promote_types(self.input.dtype, torch.float32)
        scale, zero_point = scale.to(real), zero_point.to(real)
        if self.convention != "megengine":
            zero_point = zero_point.round()
        rounding = self.qparams(scale, zero_point).rounding
        codes = reference._codes(self.input.to(real), scale, zero_point, rounding)
        steps = (codes.clamp(*self.bounds) - zero_point).double()
        x, grad, scale = self.input.double(), self.grad.double(), scale.double()
        clipped = (codes < self.bounds[0]) | (codes > self.bounds[1])
        by_scale = torch.where(clipped, steps, steps - x / scale).nan_to_num(0)
        return grad * by_scale, torch.where(clipped, -grad * scale, 0)

    def spread(self, parameter):
        if self.group_size and parameter.ndim and parameter.shape[-1] > 1:
            groups = torch.arange(self.input.shape[-1], device=parameter.device) // self.group_size
            parameter = parameter[..., groups]
        return parameter.expand(self.input.shape)


# Each entry has a shape, the dimensions along which the qparams vary, and a group size.
GRANULARITIES = {
    "tensor": ((37, 1001), (), None),
    "rows": ((67, 1024), (0,), None),
    "odd rows": ((19, 1001), (0,), None),
    "short rows": ((301, 3, 3, 3), (0,), None),
    "columns": ((531, 96), (1,), None),
    "odd columns": ((531, 33), (1,), None),
    "few long columns": ((3, 2056), (1,), None),
    "channels": ((9, 24, 8, 8), (1,), None),
    "odd channels": ((9, 5, 7, 7), (1,), None),
    "samples and channels": ((5, 32, 16), (0, 2), None),
    "elements": ((13, 40), (0, 1), None),
    "groups": ((24, 256), (0, 1), 32),
    "odd groups": ((16, 105), (0, 1), 7),
    "short last group": ((24, 200), (0, 1), 64),
    "odd short last group": ((2, 7, 101), (1, 2), 16),
    "groups shared by rows": ((70, 100), (1,), 32),
    "one group": ((5, 24), (0, 1), 128),
}


def problem_of(granularity, dtype, device, convention="torch"):
    shape, dims, group_size = GRANULARITIES[granularity]
    return Problem.random(shape, dims, dtype, device, group_size, convention)
