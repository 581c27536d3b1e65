"""Makes operands for the norms, and compares their results with the float64 reference."""

import torch
from helpers import with_grads

import torch_ops
from torch_ops._ops.norm import reference
from torch_ops._ops.norm.options import Options

OPS = ["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"]


def norm_operands(shape, dims, dtype, device, parameter_dtype=None):
    x = (torch.randn(shape, device=device) * 2 + 0.5).to(dtype)
    weight, bias = (
        torch.randn(shape[-dims:], device=device).to(parameter_dtype or dtype) for _ in range(2)
    )
    return x, weight, bias


class Norm:
    """Describes a call of one of the four norms, with random operands that a test may replace."""

    def __init__(
        self,
        op,
        shape,
        dtype,
        device,
        dims=1,
        *,
        parameter_dtype=None,
        residual_dtype=None,
        **keywords,
    ):
        def noise(shape, dtype):
            return torch.randn(tuple(shape), device=device).to(dtype)

        self.op, self.keywords = op, {"eps": 1e-5} | keywords
        dim = keywords.get("dim")
        self.normalized_shape = tuple(shape[-dims if dim is None else dim :][:dims])
        self.options = Options(
            -dims if dim is None else dim,
            dims,
            self.keywords["eps"],
            keywords.get("weight_offset", 0.0),
            op.endswith("layer_norm"),
            dim is None,
        )
        self.out_dtype = keywords.get("out_dtype") or dtype
        self.input = (noise(shape, torch.float32) * 2 + 0.5).to(dtype)
        self.weight = noise(self.normalized_shape, parameter_dtype or dtype)
        self.grad = noise(shape, self.out_dtype)
        self.bias = self.residual = self.grad_summed = None
        if self.options.centered:
            self.bias = noise(self.normalized_shape, parameter_dtype or dtype)
        if op.startswith("add"):
            self.residual = noise(shape, residual_dtype or dtype)
            self.grad_summed = noise(shape, torch.promote_types(dtype, self.residual.dtype))

    @property
    def operands(self):
        return [self.input, self.residual, self.weight, self.bias]

    @property
    def grads(self):
        return [self.grad] if self.residual is None else [self.grad, self.grad_summed]

    def lay_out(self, layout, *names):
        """Applies `layout` to the named tensors, or by default to all of the input's shape."""
        for name in names or ("input", "residual", "grad", "grad_summed"):
            if getattr(self, name) is not None:
                setattr(self, name, layout(getattr(self, name)))
        return self

    def __call__(self, input, residual, weight, bias, library=torch_ops):
        terms = [input] if residual is None else [input, residual]
        parameters = [weight, bias] if self.options.centered else [weight]
        return getattr(library, self.op)(
            *terms, self.normalized_shape, *parameters, **self.keywords
        )

    def step(self):
        """Runs the forward and the backward pass, and returns the outputs and the gradients."""
        return with_grads(self, self.operands, *self.grads)

    def exact_step(self):
        """Does what `step` does in float64. A fused add starts from the sum after its rounding."""
        operands = [self._normalized(), self.weight, self.bias]
        output, grad, *parameter_grads = with_grads(
            lambda x, w, b: reference.norm(x, w, b, self.options, torch.float64),
            [None if t is None else t.double() for t in operands],
            self.grad,
        )
        if self.residual is None:
            return [output, grad, *parameter_grads]
        grad = grad + self.grad_summed
        return [output, operands[0].double(), grad, grad, *parameter_grads]

    def check(self):
        """Compares the outputs and every gradient with the float64 reference, and returns them."""
        tensors = [t for t in (*self.operands, *self.grads) if t is not None]
        before = [t.clone() for t in tensors]
        results = self.step()
        plain = self(*self.operands)
        plain = plain if self.residual is not None else [plain]
        assert all(map(torch.equal, plain, results)), "the output depends on requires_grad"
        assert all(map(torch.equal, before, tensors)), "an operand was changed"
        assert results[0].dtype == self.out_dtype
        if self.residual is not None:
            torch.testing.assert_close(results[1], self._normalized(), rtol=0, atol=0)
        if self.options.trailing and self.options.centered:
            assert results[0].is_contiguous()

        real = torch.float64 if self._is_wide() else torch.float32
        for actual, exact, terms in zip(results, self.exact_step(), self._terms(), strict=True):
            assert_rounded_from(actual, exact, terms, real)
        return results

    def _is_wide(self):
        return torch.float64 in (self.input.dtype, self.out_dtype)

    def _normalized(self):
        return self.input if self.residual is None else self.input + self.residual

    def _terms(self):
        """Returns, for each result, the size of the terms that are added up to give it.

        The tolerance is proportional to that size. The saved mean is rounded, which adds to the
        gradients' error in rows whose mean is large compared with their standard deviation.
        """
        x, axes = self._normalized().double(), self.options.axes(self.input)
        spread = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        mean = x.mean(axes, keepdim=True) * self.options.centered
        scale = ((x - mean).square().mean(axes, keepdim=True) + self.options.eps).rsqrt()
        normal = (x - mean).abs() * scale + 1
        blurred = normal + mean.abs() * scale
        w, b, g = 1, 0, self.grad.double().abs()
        if self.weight is not None:
            w = (self.weight.double() + self.options.weight_offset).abs().reshape(spread)
        if self.bias is not None:
            b = self.bias.abs().reshape(spread)

        # In a float64 call the reference's mean has as large a rounding error as the kernel's.
        terms = [(blurred if self._is_wide() else normal) * w + b]
        grad_terms = scale * (g * w + normal * (g * w * blurred).mean(axes, keepdim=True))
        if self.residual is None:
            terms += [grad_terms]
        else:
            grad_terms = grad_terms + self.grad_summed.abs()
            if self.out_dtype == torch.float64:
                # This call is not fused, so both gradients are rounded to the sum's dtype.
                ulps = torch.finfo(self.grad_summed.dtype).eps / torch.finfo(torch.float64).eps
                grad_terms = grad_terms * max(1, ulps / 8)
            terms += [1, grad_terms, grad_terms]
        for parameter, summands in ((self.weight, g * blurred), (self.bias, g)):
            if parameter is not None:
                terms += [summands.sum_to_size(spread).reshape(parameter.shape)]
        return terms


def assert_rounded_from(actual, exact, terms, compute_dtype):
    """Asserts that `actual` is `exact` rounded once, give or take a few ulps of `terms`."""
    assert actual.shape == exact.shape
    info = torch.finfo(actual.dtype)
    allowed = info.eps / 2 * exact.abs().clamp_min(info.tiny)
    if actual.itemsize == 2 and compute_dtype is torch.float64:  # Torch casts through float32.
        allowed = allowed + torch.finfo(torch.float32).eps / 2 * exact.abs()
    allowed = allowed + 8 * torch.finfo(compute_dtype).eps * terms
    overflows = actual.isinf() & (actual == exact.to(actual.dtype))
    error = (actual.double() - exact).abs().masked_fill(overflows, 0)
    assert (error <= allowed).all(), (
        f"the error is {(error / allowed).max():.3g} times what is allowed"
    )


def check_layer_norm(x, dims, weight, bias, grad=None, **keywords):
    norm = Norm("layer_norm", x.shape, x.dtype, x.device, dims, **keywords)
    norm.input, norm.weight, norm.bias = x, weight, bias
    norm.grad = norm.grad if grad is None else grad
    return norm.check()
