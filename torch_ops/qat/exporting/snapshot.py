"""Takes the state of a prepared model out of its wrappers and shards, with the weights as codes."""

import copy
import dataclasses
import io
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed
from torch.nn import Module, Parameter

from torch_ops._core import compat
from torch_ops.qat import arguments, layers, trained
from torch_ops.qat.exporting import proof
from torch_ops.qat.modules import computed, placement, wrappers
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import Recipe
from torch_ops.qat.trained import Site

T = TypeVar("T")


class Trained(NamedTuple):
    """A weight as training rounded it, on the CPU, with its inputs along the last dimension."""

    recipe: Recipe
    parts: Tensors  # the codes and scales, or only "values" if the codes fill no whole bytes
    checksums: Tensor  # one for each row, of the values that a forward pass multiplies by
    shape: torch.Size
    dtype: torch.dtype
    is_transposed: bool  # whether the model stores it the other way round
    input_amax: float  # the running maximum of its input, or 0 if there is none

    def values(self, device: torch.device) -> Tensor:
        """Returns the rounded weight as the model stores it."""
        found = self.parts.get("values")
        if found is None:
            found = self.recipe._weight_quantizer().decode(self.parts, self.dtype, device).cpu()
        return found.mT if self.is_transposed else found


@dataclasses.dataclass
class Snapshot:
    """All that an export stores, under the keys of the stock model's state_dict."""

    model: Any  # a stock model that shares the tensors. Its prepared weights are on the meta device
    device: torch.device  # where the weights were rounded
    tensors: Tensors  # the state_dict of `model`
    weights: dict[str, Trained]
    objects: list[str]  # the keys of extra state that is no tensor, and so is not in `tensors`
    is_part: bool = False  # whether another library's model holds this one

    @property
    def recipes(self) -> set[Recipe]:
        return {weight.recipe for weight in self.weights.values()}

    def layer_of(self, key: str) -> Module | None:
        """Returns the layer that has this tensor, or None if another stage of a pipeline does."""
        try:
            layer: Module = self.model.get_submodule(key.rpartition(".")[0])
        except AttributeError:
            return None
        return layer

    def is_embedding(self, key: str) -> bool:
        return isinstance(self.layer_of(key), torch.nn.Embedding)

    def part(self, module: Module) -> "Snapshot":
        """Returns the snapshot of one of the model's modules."""
        prefix = next(f"{name}." for name, child in self.model.named_modules() if child is module)

        def inside(named: dict[str, T]) -> dict[str, T]:
            return {k.removeprefix(prefix): v for k, v in named.items() if k.startswith(prefix)}

        parts = inside(self.tensors), inside(self.weights)
        return Snapshot(module, self.device, *parts, [], is_part=True)

    def values(self, key: str) -> Tensor:
        """Returns a tensor of the state. A prepared weight is decoded, and checked."""
        if key not in self.weights:
            return self.tensors[key]
        weight = self.weights[key]
        values = weight.values(self.device)
        proof.check_rows(key, values.mT if weight.is_transposed else values, weight.checksums)
        return values


class _Taker:
    """Builds the stock model while it walks the prepared one."""

    def __init__(self, keeps: bool, is_spread: bool, advance: Callable[[], object]) -> None:
        """`keeps` says that this process needs the values, and does not only help gather them."""
        self.keeps, self.is_spread, self.advance = keeps, is_spread, advance
        self.twins: dict[str, Module] = {}  # the stock copy of each module
        self.weights: dict[int, Trained] = {}  # by the `id` of the tensor that stands in for each
        self.maxima: dict[str, float] = {}
        self.problems: list[tuple[str, str]] = []
        self.device = torch.device("cpu")
        self._configs: dict[int, object] = {}  # so that shared configs stay shared
        self._read: dict[Tensor, Parameter] = {}  # so that tied tensors stay tied

    def visit(self, site: Site) -> None:
        module = site.module
        effective = {} if site.is_stock else trained.effective_tensors(site)

        def read(parameter: Parameter) -> Parameter:
            if effective:  # That takes the parameter's place below.
                return parameter
            if parameter not in self._read:
                self._read[parameter] = self._kept(site.placement.read(parameter))
            return self._read[parameter]

        twin = trained.local_copy(module, read, site.placement)
        if preparation := vars(twin).pop("_preparation", None):
            self.maxima |= {site.key(name): 0.0 for name in preparation.weights}
            for name, quantizer in preparation.inputs.items():
                if (maximum := quantizer.running_maximum(twin)) is not None:
                    self.maxima[site.key(name)] = float(maximum)
                quantizer.remove_state(twin)
            for name in preparation.weights:
                effective[name] = self._quantize(site, name, preparation, effective[name])
            self.advance()
        if effective:
            computed.replace(twin, effective)
        for name, tensor in effective.items():  # Only the stand-ins are parameters already.
            compat.tables_of(twin).parameters[name] = (
                tensor if isinstance(tensor, Parameter) else self._kept(tensor)
            )
        if wrappers.is_pretrained(twin):  # Saving writes to the config.
            twin.config = copy.deepcopy(twin.config, self._configs)
        self.twins[site.name] = twin
        if site.name:
            parent, _, child = site.name.rpartition(".")
            compat.tables_of(self.twins[parent]).children[child] = twin

    def _kept(self, tensor: Tensor) -> Parameter:
        """Copies a gathered tensor off the GPU, before FSDP frees it."""
        if self.is_spread:
            tensor = tensor.to("cpu" if self.keeps else "meta", copy=True)
        return Parameter(tensor, requires_grad=False)

    def _quantize(
        self, site: Site, name: str, preparation: layers.Preparation, stored: Tensor
    ) -> Parameter:
        """Records a weight's codes, and returns a tensor without values to stand in for it."""
        stand_in = Parameter(stored.to("meta"), requires_grad=False)
        quantizer = preparation.weights[name]
        if objection := trained.objection(stored):
            self.problems.append((site.key(name), objection))
            return stand_in
        amax = quantizer.amax_of(stored, site.placement.read)  # Every process must take part.
        if not self.keeps:
            return stand_in
        weight = site.turned(stored)
        rounded = quantizer.round(weight, amax)
        parts = quantizer.encode(weight, amax) or {"values": rounded}
        self.device = weight.device
        self.weights[id(stand_in)] = Trained(
            preparation.recipe,
            {part: tensor.cpu() for part, tensor in parts.items()},
            proof.checksums(rounded),
            weight.shape,
            weight.dtype,
            site.is_transposed,
            self.maxima[site.key(name)],
        )
        return stand_in


def _from_every_process(value: T) -> list[T]:
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _from_every_stage(value: T, receives: bool) -> list[T]:
    """Sends tensors to the first process. A plain pickle could not hold 8-bit floats."""
    torch.save(value, buffer := io.BytesIO())
    parts = [b""] * distributed.get_world_size() if receives else None
    distributed.gather_object(buffer.getvalue(), parts)
    return [torch.load(io.BytesIO(part), weights_only=False) for part in parts or ()]


def take(model: Module, writes: bool, op: str = "export") -> Snapshot:
    """Returns the model's state, which is whole only in the process that `writes`.

    If the model is spread over processes, each of them must call this, and all refuse alike.
    """
    from tqdm.auto import tqdm

    is_spread = placement.is_spread(model)
    is_staged = "_pp_stage" in vars(wrappers.innermost(model))  # Each process has its own layers.
    count = len([*layers.prepared_in(model)])
    with (
        tqdm(desc="Quantizing", total=count, unit="layer") if writes else tqdm(disable=True) as bar
    ):
        taker = _Taker(writes or is_staged, is_spread, bar.update)
        trained.walk(model, taker.visit)
    stock = taker.twins[""]
    everything = stock.state_dict(keep_vars=True)
    state = {key: value for key, value in everything.items() if torch.is_tensor(value)}
    weights = {key: taker.weights[id(t)] for key, t in state.items() if id(t) in taker.weights}
    for key in state.keys() - weights.keys() if taker.keeps else ():
        if state[key].is_meta:
            taker.problems.append((key, trained.WITHOUT_VALUES))
    shared = [(taker.problems, taker.maxima)]
    if is_spread:
        shared = _from_every_process(shared[0])
    for problems, _ in shared:
        for key, problem in problems:
            arguments.refuse(op, key, problem)
    if is_staged:
        for stage_state, stage_weights in _from_every_stage((state, weights), writes):
            state, weights = stage_state | state, stage_weights | weights
    for key, weight in weights.items():  # Each process has seen batches of its own.
        largest = max(maxima.get(key, 0.0) for _, maxima in shared)
        weights[key] = weight._replace(input_amax=max(weight.input_amax, largest))
    return Snapshot(stock, taker.device, state, weights, sorted(everything.keys() - state.keys()))
