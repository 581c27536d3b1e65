"""Generates calls of every op, with shapes, strides, dtypes and values drawn from a seed."""

import math
import random

import torch
from elementwise_helpers import tables
from fusion_helpers import noise
from helpers import DTYPES
from norm_helpers import OPS, Norm
from quant_helpers import CONVENTIONS, Problem

from torch_ops import schemes


class Dice(random.Random):
    def __init__(self, seed, device, most_elements):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device, self.most_elements = device, most_elements

    def size(self, most):
        """Draws a size log-uniformly, and often moves it onto or next to a round number."""
        size = int((most + 1) ** self.random())
        unit = self.choice([1, 1, 4, 8, 8, 128, 1 << size.bit_length() - 1])
        return max(1, min(size // unit * unit or size, most) + self.choice([0] * 6 + [-1, 1]))

    def factors(self, total, count):
        """Draws `count` sizes whose product is about `total`."""
        sizes = []
        for _ in range(count - 1):
            sizes.append(self.size(total))
            total = max(1, total // sizes[-1])
        return self.sample([*sizes, total], count) if count else []

    def shape(self, inner_dims, most_width):
        """Draws the sizes of the outer dimensions, and those of the inner dimensions."""
        width = self.size(min(most_width, self.most_elements))
        most_rows = max(1, self.most_elements // width)
        rows = self.choice([self.size(most_rows), self.randint(1, most_rows)])
        return self.factors(rows, self.choice([0, 1, 1, 1, 2, 3])), self.factors(width, inner_dims)

    def layout(self):
        """Returns a function that copies tensors into one random layout, with NaN in any gaps."""
        seed, quirk = self.random(), self.choice([0, 0, 0.15, 0.5])

        def lay_out(x):
            rng = random.Random(seed)
            order = list(range(x.ndim))
            if rng.random() < 2 * quirk:
                rng.shuffle(order)
            strides, span = [0] * x.ndim, 2 if rng.random() < quirk / 2 else 1
            for dim in reversed(order):
                strides[dim] = span
                span = span * x.shape[dim] + (rng.choice([1, 8, 16]) if rng.random() < quirk else 0)
            offset = rng.choice([1, 2, 4, 8]) if rng.random() < quirk else 0
            memory = x.new_full((offset + span,), math.nan)
            result = memory.as_strided(x.shape, strides, offset).copy_(x)
            if x.ndim and rng.random() < quirk / 2:
                result = result.narrow(rng.randrange(x.ndim), 0, 1).expand(x.shape)
            return result

        return lay_out

    def layouts(self):
        """Yields a layout for each tensor. In half of the calls they all match, as in a model."""
        shared, shares = self.layout(), self.random() < 0.5
        while True:
            yield shared if shares else self.layout()

    def sprinkle(self, x, values):
        """Puts some of `values` at random places of a dense tensor."""
        for value in self.sample(values, self.randint(0, len(values))):
            x.view(-1)[self.randrange(x.numel())] = value
        return x

    def norm(self):
        dims, dtype = self.choice([1, 1, 1, 2, 3]), self.choice(DTYPES)
        outer, inner = self.shape(dims, 1_200_000)
        first = self.choice([len(outer), len(outer), self.randint(0, len(outer))])
        wider = [dtype, torch.promote_types(dtype, torch.float32)]
        norm = Norm(
            self.choice(OPS[:2] + OPS),
            (*outer[:first], *inner, *outer[first:]),
            dtype,
            self.device,
            dims,
            parameter_dtype=self.choice(wider),
            residual_dtype=self.choice(wider),
            dim=self.choice([first, *[None] * 4 * (first == len(outer))]),
            eps=self.choice([1e-5, 1e-2]),
            out_dtype=self.choice([None] * 6 + DTYPES),
            weight_offset=self.choice([0.0, 0.0, 1.0]),
        )
        norm.input = norm.input * self.choice([1, 1, 1e-3, 300]) + self.choice([0, 0, 0, 500])
        self.sprinkle(norm.input, [0.0, -0.0, torch.finfo(dtype).tiny / 4, 3000.0])
        layouts = self.layouts()
        for name in ("input", "residual", "grad", "grad_summed"):
            norm.lay_out(next(layouts), name)
        for name in ("weight", "bias"):
            norm.lay_out(self.choice([self.layout()] * 5 + [lambda _: None]), name)
        return norm

    def operands(self, shape, count, parameter_shapes):
        """Draws `count` tensors of `shape`, and a parameter or None for each parameter shape."""
        dtype, layouts = self.choice(DTYPES), self.layouts()
        wholes = [next(layouts)(noise(shape, dtype, self.device)) for _ in range(count)]
        dtype = self.choice([dtype, torch.promote_types(dtype, torch.float32)])
        return *wholes, *(
            self.choice([self.layout()] * 5 + [lambda _: None])(noise(own, dtype, self.device))
            for own in parameter_shapes
        )

    def broadcast(self, shape):
        """Draws a broadcastable shape for a parameter of a norm over the last dimension."""
        return self.choice(
            [shape[-1:], *[[*(self.choice([1, n]) for n in shape[:-1]), shape[-1]]] * 2]
        )

    def rotation(self):
        """Draws an input, its tables, an incoming gradient, and the options of RoPE."""
        head = self.choice([64, 128, 8 * self.randint(1, 40), self.size(600) + 1])
        rows = self.size(max(1, self.most_elements // (4 * head)))
        shape = *self.factors(rows, self.randint(1, 3)), head
        pairs = self.choice([head // 2, head // 2, max(1, head // 8), self.size(head // 2)])
        pairs, per_pair = min(pairs, head // 2), self.random() < 0.3
        leading = [self.choice([1, size]) for size in shape[self.choice([0, 0, 1]) : -1]]
        x, grad = self.operands(shape, 2, [])
        wider = [x.dtype, torch.promote_types(x.dtype, torch.float32)]
        both = tables([*leading, pairs * (2 - per_pair)], self.choice(wider), self.device)
        options = {"interleaved": self.random() < 0.5, "per_pair": per_pair}
        options["out_dtype"] = self.choice([None, *wider])
        layouts = self.layouts()
        return x, *(next(layouts)(table) for table in both), grad, options

    def gated_add(self):
        """Draws an input, a gate, a residual, a weight, a bias and two incoming gradients."""
        outer, (width,) = self.shape(1, 20_000)
        shape = [*outer, self.choice([width, -(-width // 8) * 8])]
        of_gate = self.broadcast(shape)
        of_weight = self.choice([of_gate, of_gate, shape[-1:], self.broadcast(shape)])
        x, residual, *grads, weight, bias = self.operands(shape, 4, [of_weight] * 2)
        wider = [x.dtype, x.dtype, torch.promote_types(x.dtype, torch.float32)]
        gate = self.layout()(noise(of_gate, self.choice(wider), self.device))
        return x, gate, residual.to(self.choice(wider)), weight, bias, *grads

    def images(self):
        """Draws a group norm's shape and number of groups, with several elements in each group."""
        groups, size = self.size(32), self.size(40) + 1
        most = max(1, self.most_elements // (groups * size))
        batch = self.size(min(most, 300))
        return (
            batch,
            groups * size,
            *self.factors(self.size(most // batch or 1), self.choice([0, 1, 2, 2, 2, 3])),
        ), groups

    def quantizer(self, special):
        """Draws a `Problem`. With `special`, its input and gradient may have infinities and NaN."""
        outer, inner = self.shape(self.choice([1, 1, 2]), 300_000)
        shape, dtype = (*outer, *inner), self.choice(DTYPES)
        dims = [dim for dim in range(len(shape)) if self.random() < 0.4]
        group_size = self.choice([None, None, self.size(shape[-1])])
        problem = Problem.random(
            shape, dims, dtype, self.device, group_size, self.choice(CONVENTIONS)
        )
        self.sprinkle(problem.input, [0.0, -0.0, torch.finfo(dtype).tiny / 4])
        if special:
            self.sprinkle(problem.input, [math.nan, math.inf, -math.inf, torch.finfo(dtype).max])
            self.sprinkle(problem.grad, [math.nan, math.inf])
        layouts = self.layouts()
        problem.input, problem.grad = next(layouts)(problem.input), next(layouts)(problem.grad)
        problem.scale = self.layout()(problem.scale)
        return problem

    def block_format(self):
        format = self.choice(["e2m1", "e4m3", "e5m2"])
        tile = [self.choice([128, self.size(300)]) for _ in range(2)]
        return self.choice(
            [
                schemes.NVFP4(),
                schemes.NVFP4(convention="torchao"),
                schemes.MX(format, scale_rounding=self.choice(["floor", "ceil", "rceil", "even"])),
                schemes.Q4_0(),
                self.choice([schemes.NVFP4(search=True), schemes.MX(format, search=True)]),
                schemes.SymmetricInt(self.randint(2, 8), group_size=32, search=True),
                schemes.Float8(block=tile, convention="deepgemm"),
                schemes.Float8(block=tile, max_amax=self.choice([None, None, 2.0])),
                schemes.SymmetricInt(
                    self.choice([4, 8]),
                    group_size=32,
                    scale_dtype=self.choice([None, *DTYPES[:3]]),
                    narrow_range=True,
                ),
            ]
        )

    def dynamic(self, in_blocks):
        """Draws an input, a scheme, an incoming gradient, and the call's options."""
        outer, (width,) = self.shape(1, 100_000)
        size = self.choice([None, self.size(width)])
        width = max(1, width // size) * size if size else width
        whole = {"group_size": size, "per_tensor": size is None and self.random() < 0.3}
        bits, scale_dtype = self.randint(2, 8), self.choice([None, *DTYPES[:3]])
        scheme = self.choice(
            [
                schemes.AsymmetricInt(bits, scale_dtype=scale_dtype, **whole),
                schemes.SymmetricInt(bits, scale_dtype=scale_dtype, **whole),
                schemes.SymmetricInt(bits, narrow_range=True, convention="vllm", **whole),
                schemes.SymmetricInt(bits, group_size=size, scale_dtype=scale_dtype, search=True),
                schemes.Float8(convention=self.choice(["vllm", "deepgemm"]), **whole),
                schemes.MinMaxInt(bits, group_size=size),
                schemes.Float8(
                    self.choice(["e4m3", "e5m2"]), max_amax=self.choice([None, 2.0]), **whole
                ),
                schemes.Float8ThenInt4(group_size=size),
            ]
        )
        if in_blocks:
            scheme, outer = self.block_format(), outer or [1]
            width = width if getattr(scheme, "block", None) else max(1, width // 32) * 32
        dtype, layouts = self.choice(DTYPES), self.layouts()
        x, grad = (torch.randn(*outer, width, dtype=dtype, device=self.device) for _ in range(2))
        specials = [0.0, -0.0, 100.0] + [math.nan, math.inf, -math.inf] * (self.random() < 0.3)
        self.sprinkle(x.mul_(self.choice([1, 0.02, 30])), specials)
        dim, amax = self.choice([x.ndim - 1, self.randrange(x.ndim)]), None
        if scheme._spec().per_tensor and self.random() < 0.5:
            sizes = [self.choice([1, size]) for size in outer]
            amax = (torch.rand(*sizes, 1, device=self.device) * 30).movedim(-1, dim)
        x, grad = (next(layouts)(t.movedim(-1, dim).contiguous()) for t in (x, grad))
        options = {"dim": dim, "amax": amax}
        if scheme._spec().search and self.random() < 0.7:
            options["importance"] = torch.rand(width, device=self.device) ** 4
        return x, scheme, grad, options
