"""`calibrate`, which measures what the prepared layers of a model get as inputs."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from torch_ops._core import checks
from torch_ops.qat import arguments, layers, references, sampling
from torch_ops.qat.calibrating import measuring, statistics
from torch_ops.qat.calibrating.statistics import Key, Statistics
from torch_ops.qat.modules import placement, wrappers

Model = TypeVar("Model")

# The text that a language model samples for itself.
_ROWS, _LENGTH, _SEED = 64, 256, 0


def _check_batches(model: nn.Module, batches: object) -> None:
    if batches is None:
        if sampling.language_model_in(model) is None:
            reason = "only a causal language model can sample its own text: pass batches"
            arguments.refuse("calibrate", "", reason)
    elif isinstance(batches, Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        expected = "a list or another iterable of batches, such as [batch]"
        checks.reject_type("qat.calibrate", "batches", expected, batches)


def _share_with_embeddings(model: nn.Module, found: dict[Key, Statistics]) -> None:
    """Has an embedding follow the output layer whose weight and scheme it has, to stay tied."""
    users: dict[object, list[Key]] = {}
    for name, (*_, (layer, preparation)) in layers.prepared_by_name(model).items():
        for weight, quantizer in preparation.weights.items():
            users.setdefault((getattr(layer, weight), quantizer.scheme), []).append((name, weight))
    for keys in users.values():
        if measured := next((found[key] for key in keys if key in found), None):
            found |= {key: measured for key in keys if key not in found}


def _store(model: nn.Module, found: dict[Key, Statistics]) -> None:
    named = layers.prepared_by_name(model)
    for (name, weight), measured in found.items():
        for layer, preparation in named.get(name, ()):
            if preparation.importance_shapes.get(weight) == measured.squares.shape:
                layer.set_importance(weight, measured.importance(layer.importances().get(weight)))
            if quantizer := preparation.inputs.get(weight):
                quantizer.set_range(layer, measured.largest)


def calibrate(model: Model, batches: Iterable[object] | None = None) -> Model:
    """Measures the inputs of the prepared layers, so that their rounding does less harm.

    A weight whose scales are searched gets the mean square of each of its inputs as its importance,
    and each expert gets its own. NVFP4's activations get their range. The model runs unrounded and
    in evaluation mode, and tokens that an `attention_mask` marks as padding do not count. A layer
    or an expert that no token reaches stays as it was. Under `torch.distributed` every process must
    call this, and all of them get the statistics of all the batches.

    Args:
        model: A prepared model, or a `Trainer` that holds one. It is changed in place, unless this
            raises an exception.
        batches: What to run the model on. A dict holds its keyword arguments, a tuple or a list its
            positional ones, and a tensor is its only one. Tensors are moved to the
            model's device. With None, a causal language model samples its own text.

    Returns:
        `model`.

    Example:
        >>> import torch
        >>> from torch_ops import qat, schemes
        >>> recipe = qat.Recipe(schemes.SymmetricInt(4, group_size=32, search=True))
        >>> layer = qat.prepare(torch.nn.Linear(64, 8), recipe)
        >>> qat.calibrate(layer, [torch.full((5, 64), 3.0)]).input_importance[:3]
        tensor([9., 9., 9.])
    """
    root = arguments.prepared_model_in("calibrate", model)
    if placement.lacks_its_root(root):
        arguments.check_readable("calibrate", root)
    # These wrappers would need the same number of batches in each process, or run in threads.
    while wrappers.is_a(root, "DistributedDataParallel") or isinstance(root, nn.DataParallel):
        root = root.get_submodule("module")
    _check_batches(root, batches)
    if batches is None and not any(measuring.needed(p) for _, p in layers.prepared_in(root)):
        return model
    with torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        # Every process samples the same text, which tensor parallelism needs.
        if batches is None:
            batches = sampling.sampled_batches(root, _ROWS, _LENGTH, seed=_SEED)
        found = statistics.of_all_processes(lambda: measuring.measure(root, batches))
        _share_with_embeddings(root, found)
        for part in (root, references.reference_of(model)):
            if part is not None:
                _store(part, found)
    return model
