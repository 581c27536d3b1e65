"""Catches native ops that access memory outside their tensors, or leave an output unwritten.

Each op runs on copies of its tensors. The bytes around each copy (its guard bands), and the outputs
themselves, are first filled with a conspicuous value (the poison).
"""

import itertools

import torch

from torch_ops._core import eager, native

BAND = 1024  # bytes in a guard band; a multiple of every alignment that a kernel tests for
# Repeated to fill a float of any width, the first byte gives a NaN and the second a huge number.
POISONS = (0xFF, 0x7B)
# The arguments that an op reads before it writes them, and which must therefore not be poisoned.
STATE = {
    "_observe_into": {"min_val", "max_val", "scale", "zero_point"},
    "_amax_into": {"running", "outliers"},
}


class Guarded:
    """A tensor with the layout and the alignment of `original`, surrounded by poison."""

    def __init__(self, original, poison, is_read):
        last = sum(
            (n - 1) * step for n, step in zip(original.shape, original.stride(), strict=True)
        )
        self.start = BAND + original.data_ptr() % BAND
        size = self.start + (last + 1) * original.itemsize + BAND
        self.original = original.detach()
        self.bytes = torch.full((size,), poison, dtype=torch.uint8, device=original.device)
        self.tensor = self.view_of(self.bytes)
        if is_read:
            _distinct(self.tensor).copy_(_distinct(self.original))
        self.before = self.bytes.clone()

    def view_of(self, memory):
        like = self.original
        offset = self.start // like.itemsize
        return memory.view(like.dtype).as_strided(like.shape, like.stride(), offset)

    def is_intact(self, is_written):
        """Returns whether the op left unchanged every byte that it was not meant to write."""
        if is_written:
            self.view_of(self.before).copy_(self.tensor)
        return torch.equal(self.bytes, self.before)


def _distinct(tensor):
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def _guarded(name, op, poisons, calls):
    schema = getattr(torch.ops.torch_ops, name).default._schema

    def call(*values):
        poison, guards = next(poisons), {}
        for argument, value in zip(schema.arguments, values, strict=True):
            if torch.is_tensor(value) and value.numel():
                is_read = not argument.is_write or argument.name in STATE.get(name, ())
                guards[argument.name] = argument.is_write, Guarded(value, poison, is_read)
        needed = op(
            *(
                guards[argument.name][1].tensor if argument.name in guards else value
                for argument, value in zip(schema.arguments, values, strict=True)
            )
        )
        for argument, (is_written, guard) in guards.items():
            assert guard.is_intact(is_written and not needed), f"{name} spoiled {argument}"
            if is_written:
                guard.original.data.copy_(guard.tensor)
        calls.append(name)
        return needed

    return call


def guard_native_ops(monkeypatch):
    """Guards every native op, and returns a list to which each call appends the op's name.

    Successive calls alternate between the two poisons.
    """
    monkeypatch.setattr(eager, "layer", eager.ABSENT)  # the C++ layer would bypass the guards
    poisons, calls = itertools.cycle(POISONS), []
    for name, op in list(vars(native).items()):
        if name.endswith("_into"):
            monkeypatch.setattr(native, name, _guarded(f"_{name}", op, poisons, calls))
    return calls
