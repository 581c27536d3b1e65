"""Runs the native ops on copies of their tensors, between guard bands and with poisoned outputs."""

import itertools

import torch

from torch_ops._core import eager, native

BAND = 1024  # bytes; a multiple of every alignment that a kernel could ask about
# As a float of any width, the first is a NaN and the second is huge.
POISONS = (0xFF, 0x7B)
# Written, but read first.
STATE = {
    "_observe_into": {"min_val", "max_val", "scale", "zero_point"},
    "_amax_into": {"running", "outliers"},
}


class Guarded:
    """A tensor with the layout and the alignment of `original`, amid poison."""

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
        """Whether every byte that the op had no business writing is as it was."""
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
    """Returns a list that grows by the name of each op that ran. The poison changes every call."""
    monkeypatch.setattr(eager, "layer", eager.ABSENT)  # which calls the native ops by itself
    poisons, calls = itertools.cycle(POISONS), []
    for name, op in list(vars(native).items()):
        if name.endswith("_into"):
            monkeypatch.setattr(native, name, _guarded(f"_{name}", op, poisons, calls))
    return calls
