"""The teacher of a distillation: which model it is, and how a resumed run finds it again."""

import contextlib
import copy
import re
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.nn import Module

from torch_ops.qat import modes, sampling
from torch_ops.qat.divergence import Prediction
from torch_ops.qat.modules import placement
from torch_ops.qat.predicting import Counted, Inputs, Predictor

# The parameters that a model does not use while its adapters are bypassed.
_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_delta)\.")
# The factor of a LoRA adapter that starts at zero.
_STARTS_AT_ZERO = re.compile(r"\.lora_(B|embedding_A)\.")


def refuse(reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat.DistillationTrainer: {reason}")


def fingerprint_of(model: Module) -> int:
    """Returns a checksum of the parameters, which is the same on any device."""
    sums = [int(p.detach().float().view(torch.int32).sum()) for p in model.parameters()]
    return zlib.crc32(repr(sorted(sums)).encode())


def _trains_only_new_adapters(model: Module) -> bool:
    """Tells whether the model without its adapters is, and stays, what the model is now."""
    named, place = dict(model.named_parameters()), placement.Placement(model)
    factors = [parameter for name, parameter in named.items() if _STARTS_AT_ZERO.search(name)]
    return (
        bool(factors)
        and all(_OF_AN_ADAPTER.search(name) for name, p in named.items() if p.requires_grad)
        and not any(place.stored(factor).any() for factor in factors)
    )


@contextlib.contextmanager
def _as_it_began(student: Module) -> Iterator[None]:
    with modes.rounding(student, False), modes.without_adapters(student):
        yield


class Teacher:
    """A model to learn from.

    Attributes:
        model: The teacher, or None if that is the student without its rounding and its adapters.
        record: What a checkpoint says about the teacher. Its "kind" is "given", "base" or "copy".
    """

    def __init__(self, model: Module | None, record: dict[str, Any]) -> None:
        self.model, self.record = model, record
        self._predictor = Predictor()

    @classmethod
    def given(cls, model: Module, student: Module) -> "Teacher":
        """Checks a teacher that the user has passed."""
        sampling.check_language_model("DistillationTrainer", "teacher", model)
        trained = {parameter for parameter in student.parameters() if parameter.requires_grad}
        if not trained.isdisjoint(model.parameters()):
            refuse("teacher shares parameters that model trains: pass a copy, or no teacher")
        if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            refuse("teacher is partitioned by ZeRO-3: load it before making the TrainingArguments")
        return cls(model, {"kind": "given"})

    @classmethod
    def of(cls, student: Module) -> "Teacher":
        """Returns the student as it is now, without its rounding."""
        if _trains_only_new_adapters(student):
            return cls(None, {"kind": "base"})
        if placement.is_spread(student) or any(p.is_meta for p in student.parameters()):
            refuse("model is sharded or offloaded already, so it cannot be copied: pass a teacher")
        with modes.rounding(student, False):
            copied = copy.deepcopy(student).requires_grad_(False)
        source = sampling.checked_language_model_in(student).name_or_path
        return cls(copied, {"kind": "copy", "source": source, "checksum": fingerprint_of(copied)})

    def resumed(self, record: dict[str, Any], student: Module) -> "Teacher":
        """Returns the teacher that `record` describes. The student may have trained since."""
        if self.record["kind"] == "given":
            return self
        if record["kind"] == "given":
            refuse("the checkpoint was trained with a teacher of your own: pass that teacher again")
        if record["kind"] == "base":
            return self if self.model is None else Teacher(None, record)
        if record["checksum"] == self.record.get("checksum"):
            return Teacher(self.model, record)
        inner, source, loaded = sampling.checked_language_model_in(student), record["source"], None
        with contextlib.suppress(OSError, ValueError):
            loaded = _stock_class_of(inner).from_pretrained(source, dtype=inner.dtype)
        if loaded is None or fingerprint_of(loaded) != record["checksum"]:
            refuse(
                f"the checkpoint's teacher is the model before training, which {source!r} does "
                "not hold: pass it as teacher"
            )
        return Teacher(loaded.requires_grad_(False), record)

    def predict(self, student: Module, batch: Inputs, counted: Counted) -> Prediction:
        if self.model is None:
            with _as_it_began(student):
                return self._predictor.predict(student, batch, counted)
        return self._predictor.predict(self.model, batch, counted)


def _stock_class_of(model: Module) -> Any:
    """Returns the class that a model had before `prepare` and FSDP gave it subclasses."""
    kinds = (k for k in type(model).__mro__ if hasattr(k, "from_pretrained"))
    return next(k for k in kinds if "_mixed" not in vars(k) and not k.__name__.startswith("FSDP"))
