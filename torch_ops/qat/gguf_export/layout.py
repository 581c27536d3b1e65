"""Decides which tensors the file has: their names, their types, and the rows that each holds.

Each tensor of the file is a choice of rows from one tensor of the model. A row is a whole number of
blocks, so the same choice serves for floats, for packed bytes and for checksums.
"""

import collections
import dataclasses
import re
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops.qat.exporting import checkpoint
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.gguf_export import architectures, blocks
from torch_ops.qat.gguf_export.architectures import Architecture, refuse

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_FLOAT_TYPES = {torch.float16: "F16", torch.bfloat16: "BF16"}
# Llama.cpp reads vectors as float32, and these matrices too.
_ALWAYS_FLOAT32 = re.compile(r".*\.bias|.*ffn_gate_inp.*|position_embd\.weight")
# A multimodal model keeps these in a second file, which llama.cpp calls the projector.
_IN_THE_PROJECTOR = "model.vision_tower.", "model.multi_modal_projector."
# The names that the gguf package does not know by the keys of transformers, without their layer.
_EXPERTS = {
    "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "experts.down_proj_bias": ("ffn_down_exps.bias",),
    "router.weight": ("ffn_gate_inp.weight",),
    "sinks": ("attn_sinks.weight",),
}


class Entry(NamedTuple):
    """A tensor of the file. Its shape has the inputs last, which is the reverse of GGUF's order."""

    name: str
    shape: tuple[int, ...]
    rows: Tensor | slice  # the outputs that it holds of its source

    @property
    def scale_name(self) -> str:
        return f"{self.name.removesuffix('weight')}scale"


class Source(NamedTuple):
    """A tensor of the model, and the tensors of the file that are cut from it."""

    key: str
    type: str
    is_packed: bool
    axis: int  # the dimension that runs over the outputs: the last of a bias, and else a row's
    entries: list[Entry]

    def cut(self, tensor: Tensor, entry: Entry) -> Tensor:
        return tensor[..., entry.rows] if self.axis == -1 else tensor[..., entry.rows, :]


@dataclasses.dataclass
class Layout:
    """The tensors of the file, in their order, and what the user must be told about them."""

    snapshot: Snapshot
    architecture: Architecture
    sources: list[Source]
    notes: list[str]

    def floats(self, source: Source) -> Tensor:
        """Returns the values of a source as llama.cpp must see them, before they are cut."""
        values = self.snapshot.values(source.key).detach()
        if source.key.endswith(self.architecture.transposed):
            values = values.mT
        if source.type == "F32":
            if values.dtype is torch.float64:
                refuse(source.key, "it is in float64, which llama.cpp does not compute in")
            values = values.float()
        is_offset = self.architecture.offsets_norms and source.key.endswith("norm.weight")
        return values + 1 if is_offset else values


def _is_tied(snapshot: Snapshot, head: str, embedding: str) -> bool:
    """Tells whether two weights have the same values, be they rounded or not."""
    rounded = [snapshot.weights[key] for key in (head, embedding) if key in snapshot.weights]
    if rounded:
        return len(rounded) == 2 and rounded[0].checksums.equal(rounded[1].checksums)
    first, second = snapshot.tensors[head], snapshot.tensors[embedding]
    return first is second or first.cpu().equal(second.cpu())


def _names(snapshot: Snapshot, architecture: Architecture) -> dict[str, tuple[str, ...]]:
    """Returns the names in the file for each key of the model that is written."""
    import gguf

    number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    depth = snapshot.model.config.get_text_config().num_hidden_layers
    known = gguf.get_tensor_name_map(number, depth)
    found: dict[str, tuple[str, ...]] = {}
    for key in snapshot.tensors:
        in_layer = re.fullmatch(r".*?\.(\d+)\.\w+\.(.*)", key)
        if key.startswith(_IN_THE_PROJECTOR):
            continue
        if key == "lm_head.weight":
            found[key] = (HEAD,)
        elif in_layer and in_layer[2] in _EXPERTS:
            found[key] = tuple(f"blk.{in_layer[1]}.{name}" for name in _EXPERTS[in_layer[2]])
        elif name := known.get_name(key.replace("language_model.", ""), (".weight", ".bias")):
            found[key] = (name,)
        else:
            refuse(key, f"llama.cpp's {architecture.name} has no place for this tensor")
    embedding = next(key for key, names in found.items() if names == (EMBEDDING,))
    if _is_tied(snapshot, "lm_head.weight", embedding):
        if architecture.head != "required":
            del found["lm_head.weight"]
    elif architecture.head == "never":
        reason = f"llama.cpp's {architecture.name} always uses the embedding in its place"
        refuse("lm_head.weight", f"it differs from the embedding, but {reason}")
    return found


def _rows(
    name: str, count: int, architecture: Architecture, head_size: int, tokens: int
) -> Tensor | slice:
    """Returns the outputs that the tensor `name` takes from a source that has `count` of them."""
    kind = name.split(".")[-2]
    if kind in ("attn_q", "attn_k") and architecture.pairs_neighbours:
        return torch.arange(count).view(-1, 2, head_size // 2).mT.flatten()
    if kind in ("ffn_gate_exps", "ffn_up_exps"):
        half = int(kind == "ffn_up_exps")
        if architecture.interleaves_gate:
            return slice(half, count, 2)
        return slice(half * count // 2, (half + 1) * count // 2)
    is_trimmed = name in (EMBEDDING, HEAD) and architecture.trims_vocabulary
    return slice(tokens if is_trimmed else count)


def _encoding(
    snapshot: Snapshot, key: str, name: str, architecture: Architecture
) -> blocks.Encoding:
    """Chooses the blocks of a rounded weight, given how llama.cpp uses the tensor `name`."""
    type, obstacle = blocks.encoding_of(key, snapshot.weights[key], snapshot.device)
    if type == "NVFP4" and architecture.name not in architectures.WITH_TENSOR_SCALES:
        reason = f"llama.cpp ignores some of NVFP4's tensor scales in {architecture.name} models"
        blocks.refuse_recipe(key, reason)
    if type == "NVFP4" and f"{key.removesuffix('weight')}bias" in snapshot.tensors:
        obstacle = "llama.cpp would apply NVFP4's tensor scale to their biases too"
    if type == "NVFP4" and name in (EMBEDDING, HEAD):
        obstacle = "llama.cpp applies NVFP4's tensor scale only inside the layers"
    if _ALWAYS_FLOAT32.fullmatch(name):
        obstacle = "llama.cpp needs them in float32"
    return blocks.Encoding(type, obstacle)


def plan(snapshot: Snapshot, architecture: Architecture, tokens: int) -> Layout:
    """Lays out the file of a model whose tokenizer has this many tokens."""
    head_size = architectures.head_size(snapshot.model.config.get_text_config())
    sources, unpacked = [], collections.defaultdict(list)
    for key, names in _names(snapshot, architecture).items():
        tensor = snapshot.tensors[key]
        shape = [*(tensor.mT if key.endswith(architecture.transposed) else tensor).shape]
        is_wide = tensor.ndim == 1 or _ALWAYS_FLOAT32.fullmatch(names[0])
        type, is_packed = "F32" if is_wide else _FLOAT_TYPES.get(tensor.dtype, "F32"), False
        if key in snapshot.weights:
            encoding = _encoding(snapshot, key, names[0], architecture)
            if encoding.obstacle:
                unpacked[encoding.obstacle].append(key)
            else:
                type, is_packed = encoding.type, True
        axis = -1 if tensor.ndim == 1 or names[0].endswith(".bias") else -2
        entries, count = [], shape[axis]
        for name in names:
            rows = _rows(name, count, architecture, head_size, tokens)
            shape[axis] = len(torch.arange(count)[rows])
            entries.append(Entry(name, tuple(shape), rows))
        sources.append(Source(key, type, is_packed, axis, entries))
    notes = [checkpoint.note(reason, keys, "as floats") for reason, keys in unpacked.items()]
    if any(key.startswith(_IN_THE_PROJECTOR) for key in snapshot.tensors):
        notes.append(
            "only the language model is written. Llama.cpp reads the vision tower and the "
            "projector from a second file, which lacks whatever training has changed in them."
        )
    return Layout(snapshot, architecture, sources, notes)
