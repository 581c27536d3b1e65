"""Reads the file of `--data` through the datasets library, and turns it into rows of tokens."""

import glob
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_ops._cli.quantize.options import Refusal

COLUMNS = "messages", "conversations", "conversation", "chat", "text", "content"
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT's format calls them
_LINES_AT_ONCE = 1000


def _refuse(file: Path, reason: str) -> NoReturn:
    raise Refusal(f"--data {file} {reason}")


def _dataset(file: Path, cache: str) -> tuple[Any, bool]:
    """Also returns whether the file is plain text, whose lines are then the rows."""
    import datasets

    table = {
        "encoding": "utf-8-sig",
        "na_filter": False,
        "index_col": False,
        "skipinitialspace": True,
    }
    readers = {
        ".jsonl": (datasets.Dataset.from_json, {}),
        ".ndjson": (datasets.Dataset.from_json, {}),
        ".json": (datasets.Dataset.from_json, {}),
        ".csv": (datasets.Dataset.from_csv, table),
        ".tsv": (datasets.Dataset.from_csv, table | {"sep": "\t"}),
        ".parquet": (datasets.Dataset.from_parquet, {}),
    }
    text = datasets.Dataset.from_text, {"encoding": "utf-8-sig", "keep_linebreaks": True}
    read, settings = readers.get(_suffix(file), text)
    if not file.is_file():
        _refuse(file, "is not a file")
    if not file.stat().st_size:
        _refuse(file, "is empty")
    if zipfile.is_zipfile(file):  # The XML inside an office file would pass for text.
        _refuse(file, "is an archive or an office file: unpack it, or save it as text or CSV")
    try:
        with warnings.catch_warnings():
            # Pandas would drop the rest of a row that has more cells than the header.
            warnings.filterwarnings("error", "Length of header or names does not match")
            dataset = read(glob.escape(str(file.absolute())), cache_dir=cache, **settings)
    except Exception as error:  # Each format's parser has exceptions of its own.
        cause = error.__cause__ or error
        if isinstance(cause, UnicodeError):
            _refuse(file, f"cannot be read: {cause}. Save it as UTF-8")
        reason = (
            "a row has more cells than the header" if isinstance(cause, Warning) else str(cause)
        )
        _refuse(file, f"cannot be read: {reason.strip() or 'it has no rows'}.{_hint(file)}")
    return dataset, _suffix(file) not in readers


def _suffix(file: Path) -> str:
    """Returns the suffix that says the format. The datasets library unpacks a compressed file."""
    name = file.name.lower()
    for packing in (".gz", ".bz2", ".xz", ".zst"):
        name = name.removesuffix(packing)
    return Path(name).suffix


def _hint(file: Path) -> str:
    if _suffix(file) != ".csv":
        return ""
    return (
        " The first row must name the columns. Cells must be separated by commas, and be in quotes "
        "if they hold a comma."
    )


def _column(file: Path, names: list[str], wanted: str | None) -> str:
    if wanted in names:
        return wanted
    usual = {name.strip().lower(): name for name in names}
    if wanted is None and (found := next((usual[c] for c in COLUMNS if c in usual), None)):
        return found
    missing = f"no column {wanted!r}" if wanted else f"none of the columns {', '.join(COLUMNS)}"
    _refuse(file, f"has {missing}. Choose one with --column from {names}.{_hint(file)}")


def _as_chat(value: object) -> list[dict[str, Any]] | None:
    """Returns the messages of a chat, which a table holds as JSON, or None for any other value."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            if re.match(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]""", value):
                raise ValueError("looks like a chat, but is not valid JSON") from None
            return None
    if not isinstance(value, list) or not value or not all(isinstance(m, dict) for m in value):
        return None
    messages = [{key: part for key, part in each.items() if part is not None} for each in value]
    for message in messages:
        if message.keys() >= {"from", "value"}:
            role = message.pop("from")
            message.update(role=_ROLES.get(role, role), content=message.pop("value"))
    return messages if all("role" in message for message in messages) else None


def _tokens_of(value: object, tokenizer: Any) -> list[int]:
    """Tokenizes one document. Raises ValueError, with the rest of a sentence about its row."""
    if (chat := _as_chat(value)) is not None:
        if tokenizer.chat_template is None:
            raise ValueError("is a chat, but MODEL's tokenizer has no chat template")
        try:
            text = tokenizer.apply_chat_template(chat, tokenize=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"is a chat that MODEL's template refuses: {error}") from error
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    if not isinstance(value, str):
        raise ValueError(f"is neither text nor a list of messages with roles: {value!r:.80}")
    tokens = list(tokenizer(value.replace("\r\n", "\n"), verbose=False).input_ids)
    end = tokenizer.eos_token_id
    return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]


def _documents(file: Path, values: Any, tokenizer: Any) -> Iterator[list[int]]:
    """Yields the documents in a fixed random order. One that is blank or a repeat is left out."""
    rows: dict[int, int] = {}  # for each document's hash, its first row
    for row, value in enumerate(values):
        if value not in (None, []) and str(value).strip():
            rows.setdefault(hash(str(value)), row)
    distinct = [*rows.values()]
    for index in torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0)).tolist():
        try:
            yield _tokens_of(values[distinct[index]], tokenizer)
        except ValueError as error:
            _refuse(file, f"cannot be used, because row {distinct[index] + 1} {error}")


def _passages(file: Path, lines: Any, tokenizer: Any) -> Iterator[list[int]]:
    """Yields the tokens of a text file, which is one document, from its start."""
    for index, part in enumerate(lines.iter(_LINES_AT_ONCE)):
        text = "".join(part["text"])
        if "\0" in text:
            _refuse(file, "is not UTF-8 text: it holds a zero byte")
        yield tokenizer(text, add_special_tokens=not index, verbose=False).input_ids


def read_rows(file: Path, column: str | None, tokenizer: Any, rows: int, length: int) -> Tensor:
    """Joins the file's documents, and returns at most `rows` rows of `length` tokens from them."""
    tokens: list[int] = []
    with tempfile.TemporaryDirectory() as cache:
        dataset, is_text = _dataset(file, cache)
        name = _column(file, dataset.column_names, column)
        parts = (
            _passages(file, dataset, tokenizer)
            if is_text
            else _documents(file, dataset[name], tokenizer)
        )
        for part in parts:
            tokens += part
            if len(tokens) >= rows * length:
                break
    if len(tokens) < 2 * length:
        _refuse(
            file,
            f"has {len(tokens)} tokens. That is too few for a row of {length} to learn from and "
            "another to measure on",
        )
    rows = min(rows, len(tokens) // length)
    return torch.tensor(tokens[: rows * length]).view(rows, length)
