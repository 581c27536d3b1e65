"""Sums up the inputs of a weight, over the batches and then over the processes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from torch_ops.qat import arguments

Key = tuple[str, str]  # the name of a layer in the stock model, and that of one of its weights


class Statistics(NamedTuple):
    """What a weight's inputs add up to. For a stack, the first two have a row for each expert."""

    squares: Tensor  # the sum of the squares, for each input
    count: Tensor  # type: ignore[assignment]  # the number of tokens
    largest: Tensor  # the largest magnitude

    @staticmethod
    def empty(shape: tuple[int, ...], device: torch.device) -> "Statistics":
        return Statistics(
            torch.zeros(shape, dtype=torch.float32, device=device),
            torch.zeros((*shape[:-1], 1), dtype=torch.int64, device=device),
            torch.zeros((), dtype=torch.float32, device=device),
        )

    def add(self, tokens: Tensor, expert: int | None) -> None:
        """Takes a matrix with a row for each token."""
        place = ... if expert is None else expert
        squares = tokens.to(self.squares.device, torch.float32).square()
        self.squares[place] += squares.sum(0)
        self.count[place] += len(tokens)
        self.largest.clamp_(min=tokens.abs().max().to(self.largest))

    def importance(self, before: Tensor | None) -> Tensor:
        """Returns the mean squares. Where every input was 0, those of `before` stay, or ones."""
        kept = torch.ones_like(self.squares) if before is None else before.to(self.squares.device)
        return torch.where(self.squares.any(-1, keepdim=True), self.squares / self.count, kept)


class Measured(NamedTuple):
    batches: int
    weights: dict[Key, Statistics]  # only for those that a token has reached


def _device_for_collectives() -> torch.device:
    """Reads a configuration such as "cpu:gloo,cuda:nccl"."""
    return torch.device(distributed.get_backend_config().partition(":")[0])


def _combined(measure: Callable[[], Measured]) -> Measured:
    """Runs `measure` in each process. If one of them fails, all do."""
    own, failure = Measured(0, {}), None
    try:
        own = measure()
    except Exception as error:
        failure = error
    shapes = {key: tuple(each.squares.shape) for key, each in own.weights.items()}
    reports = [(failure and repr(failure), own.batches, shapes)] * distributed.get_world_size()
    distributed.all_gather_object(reports, reports[0])
    if failure is not None:
        raise failure
    for rank, (message, _, theirs) in enumerate(reports):
        if message:
            raise RuntimeError(f"torch_ops.qat.calibrate failed in process {rank}: {message}")
        shapes = shapes | theirs  # A process may not have reached a layer, or may not hold it.
    device, weights = _device_for_collectives(), {}
    for key in sorted(shapes):
        found = own.weights.get(key) or Statistics.empty(shapes[key], device)
        weights[key] = found = Statistics(*(tensor.to(device) for tensor in found))
        distributed.all_reduce(found.squares)
        distributed.all_reduce(found.count)
        distributed.all_reduce(found.largest, distributed.ReduceOp.MAX)
    return Measured(sum(batches for _, batches, _ in reports), weights)


def of_all_processes(measure: Callable[[], Measured]) -> dict[Key, Statistics]:
    """Returns the same statistics in every process, or refuses them in every process."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    batches, weights = _combined(measure) if is_distributed else measure()
    if not batches:
        raise ValueError("torch_ops.qat.calibrate: batches is empty")
    for (layer, _), found in weights.items():
        if not found.squares.isfinite().all():
            reason = "batches give it inputs that are NaN, infinite or too large to square"
            arguments.refuse("calibrate", layer, reason)
    return weights
