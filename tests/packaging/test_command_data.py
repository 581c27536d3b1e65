"""The files that `python -m torch_ops quantize --data` reads, as people save them."""

import csv
import gzip
import io
import json

import pytest
from command_helpers import CHARACTERS, character_tokenizer

from torch_ops._cli.quantize import data
from torch_ops._cli.quantize.options import Refusal

datasets = pytest.importorskip("datasets")

TEXTS = ["A café, and more.", 'She said "no".\nThen she left.', "NA", "[1] A note"]
CHATS = [
    [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in TEXTS
]


def read(file, content=None, column=None, tokenizer=None, rows=1000):
    if content is not None:
        file.write_bytes(content.encode() if isinstance(content, str) else content)
    tokens = data.read_rows(file, column, tokenizer or character_tokenizer(), rows, 1)
    return "".join(CHARACTERS[token] for token in tokens.flatten())


def lines(rows, end="\n"):
    return "".join(json.dumps(row) + end for row in rows)


def table(rows, **options):
    csv.writer(buffer := io.StringIO(), **options).writerows(rows)
    return buffer.getvalue()


DOCUMENTS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
CELLS = [["id", "text"], *enumerate(TEXTS)]
FILES = {
    "plain.jsonl": lines(DOCUMENTS),
    "windows.JSONL": "\ufeff" + lines(DOCUMENTS, "\r\n") + "\r\n",
    "gaps and repeats.jsonl": lines([*DOCUMENTS, {"id": 9}, {"text": " "}, DOCUMENTS[0]]),
    "packed.jsonl.gz": gzip.compress(lines(DOCUMENTS).encode()),
    "array.json": json.dumps(DOCUMENTS, indent=2),
    "plain [1].csv": table(CELLS),
    "excel.csv": "\ufeff" + table([["Text "], *([t.replace("\n", "\r\n")] for t in TEXTS), [""]]),
    "typed.csv": "id, text\n" + "".join(f"0, {table([[text]])}" for text in TEXTS),
    "tabs.tsv": table(CELLS, delimiter="\t"),
}


@pytest.mark.parametrize("name", [*FILES, "table.parquet"])
def test_every_form_gives_the_same_documents(name, tmp_path):
    datasets.Dataset.from_list(DOCUMENTS).to_parquet(tmp_path / "table.parquet")
    found = read(tmp_path / name, FILES.get(name))
    assert sorted(found.split("<end>")) == sorted(["", *TEXTS])
    assert found == read(tmp_path / "reference.jsonl", lines(DOCUMENTS))


def test_a_text_file_is_one_document(tmp_path):
    text = "".join(f"Café {number}\n\n" for number in range(700))
    windows = "\ufeff" + text.replace("\n", "\r\n")
    assert read(tmp_path / "wiki.raw", windows, rows=10**5) == text
    assert read(tmp_path / "wiki.raw", rows=9) == text[:9]


def test_chats_go_through_the_template(tmp_path):
    expected = read(tmp_path / "a.jsonl", lines({"messages": chat} for chat in CHATS))
    assert all(f"user: {text}<end>assistant: Yes.<end>" in expected for text in TEXTS)
    shared = [
        [{"from": "human", "value": text}, {"from": "gpt", "value": "Yes."}] for text in TEXTS
    ]
    assert read(tmp_path / "b.jsonl", lines({"conversations": chat} for chat in shared)) == expected
    cells = table([["dialogue"], *([json.dumps(chat)] for chat in CHATS)])
    assert read(tmp_path / "c.csv", cells, "dialogue") == expected
    datasets.Dataset.from_dict({"messages": CHATS}).to_parquet(tmp_path / "d.parquet")
    assert read(tmp_path / "d.parquet") == expected
    with pytest.raises(Refusal, match="has no chat template"):
        read(tmp_path / "a.jsonl", tokenizer=character_tokenizer(None))


UNUSABLE = {
    "empty.txt": ("", "is empty"),
    "short.txt": ("a", "has 1 tokens"),
    "latin.txt": ("café au lait".encode("cp1252"), "Save it as UTF-8"),
    "wide.txt": ("some text".encode("utf-16-le"), "is not UTF-8 text"),
    "header.csv": ("text\n", "cannot be read|has 0 tokens"),
    "semicolons.csv": (table(CELLS[:2], delimiter=";"), "separated by commas"),
    "unquoted.csv": ("text\nOne, two\nThree, four\n", "separated by commas"),
    "broken.jsonl": ('{"text": "one"}\n{"text": "tw', "cannot be read"),
    "other.jsonl": (lines([{"body": "one"}]), r"Choose one with --column from \['body'\]"),
    "numbers.jsonl": (lines([{"text": 1}]), "row 1 is neither text nor a list of messages"),
    "tools.jsonl": (lines([{"chat": [{"role": "tool", "content": ""}]}]), "refuses: No tools"),
    "pandas.csv": (table([["messages"], [CHATS[0]]]), "looks like a chat, but is not valid JSON"),
    "sheet.xlsx": (b"PK\x05\x06" + bytes(18), "is an archive or an office file"),
    "fake.parquet": ("text\none\n", "cannot be read"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_file_is_explained(name, tmp_path):
    content, message = UNUSABLE[name]
    with pytest.raises(Refusal, match=f"(?s){name} .*({message})"):
        read(tmp_path / name, content)
