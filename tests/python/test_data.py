"""`onward data`: what a spreadsheet saves gives a clean one's result, or names the cause."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from onward import data

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "good", "bad", "café", "very", ",", ";", '"', "\n"]
ROWS = [
    ("good", 1),
    ("bad, very bad", 0),
    ('very "good" café', 1),
    ("bad;\nbad", 0),
    ("very very very good", 1),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(" ", "removed"),
            pre_tokenizers.Split("\n", "isolated"),
            pre_tokenizers.Punctuation(),
        ]
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_padding(pad_id=3, length=50)  # Published files carry such settings.
    tokenizer.enable_truncation(4)
    tokenizer.save("tokenizer.json")


def table(rows=ROWS, header=("text", "label"), lineterminator="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator=lineterminator, **dialect).writerows([header, *rows])
    return text.getvalue()


def prepare(content, *flags, name="in.csv"):
    """Training data, and then validation data."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data.main([name, "--tokenizer", "tokenizer.json", "--out", "out", *flags])
    parts = [dict(np.load(f"out/{part}.npz")) for part in ("train", "validation")]
    return {key: [row for part in parts for row in part[key].tolist()] for key in parts[0]}


def relabelled(*names):
    return table([(text, names[label]) for text, label in ROWS])


def test_rows_keep_their_labels():
    result = prepare(table(), "--length", "5", "--validation", "0.4")
    assert sorted(zip(result["input_ids"], result["labels"], strict=True)) == [
        ([1, 4, 2, 3, 3], 1),
        ([1, 5, 8, 7, 2], 0),
        ([1, 5, 9, 11, 2], 0),
        ([1, 7, 7, 7, 2], 1),
        ([1, 7, 10, 4, 2], 1),
    ]
    assert np.array_equal(result["attention_mask"], np.array(result["input_ids"]) != 3)
    assert len(np.load("out/validation.npz")["labels"]) == 2


SAVED = {
    "mark": ("\ufeff" + table(quoting=csv.QUOTE_ALL),),
    "crlf": (table().replace("\n", "\r\n"),),
    "cr": (table(lineterminator="\r\n").replace("\r\n", "\r"),),
    "semicolons": (table(delimiter=";", quoting=csv.QUOTE_ALL),),
    "tabs": (table(delimiter="\t"),),
    "blank rows": (",\n\n" + table([ROWS[0], (), ("", " "), *ROWS[1:], ("", "", "")]),),
    "spaces": (table([(f" {t} ", f" {n}") for t, n in ROWS], (" Text ", "LABEL\xa0")),),
    "more columns": (table([(9, n, t, "") for t, n in ROWS], ("", "label", "text", "")),),
    "other names": (table(header=("a, b", "c"), delimiter=";"), "--text", "a, b", "--label", "c"),
    "cp1252": (table().encode("cp1252"), "--encoding", "cp1252"),
    "utf-16": (table(delimiter="\t").encode("utf-16"), "--encoding", "utf-16"),
    "words": (relabelled("no", "yes"),),
    "decimals": (relabelled("0.0", "1.00").replace("1.00", "1", 1),),
    "decimal commas": (relabelled("0,0", "1,00"),),
    "by value": (relabelled("9", "10"),),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_spreadsheet_gives_the_same(way):
    assert prepare(*SAVED[way]) == prepare(table())


REFUSED = {
    "not utf-8 text.*--encoding": (table().encode("cp1252"),),
    "zero bytes": (table(ROWS[:2]).encode("utf-16-le"),),
    "no text encoding": (table(), "--encoding", "elvish"),
    r"has \['sentence', 'label'\].*--text": (table(header=("sentence", "label"), delimiter=";"),),
    "first row must name": ("",),
    "more than one column": (table(header=("text", "label", "Label")),),
    "no rows": (table([]),),
    "line 8 has 3 fields": (table() + "good, very,1\n",),
    "line 8 has nothing in the column 'label'": (table() + "good\n",),
    "line 8: a quote.*--no-quotes": (table() + '"good,1\nbad,0\n',),
    "'No' is 'no' elsewhere": (relabelled("no", "yes") + "bad,No\n",),
    "--regression": (relabelled("0.5", "1"),),
    "'1,5' is not a number": (relabelled("1,5", "1"), "--regression"),
    "'nan' is not a number": (relabelled("nan", "1"), "--regression"),
    "nothing to learn": (relabelled("1", "1.0"),),
    "too few rows": (table(), "--validation", "0.99"),
    "no room": (table(), "--length", "2"),
    "as a tokenizer.json": (table(), "--tokenizer", "in.csv"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_cause(cause):
    with pytest.raises(SystemExit, match=cause):
        prepare(*REFUSED[cause])
    assert not Path("out").exists()


def test_classes_are_named():
    prepare(relabelled("sad", "glad"))
    assert json.loads(Path("out/classes.json").read_text()) == ["glad", "sad"]


def test_pairs_with_quantities():
    content = 'a\tb\tlabel\n"good\tbad\t0.5\n"good\tbad\t0.5\n'
    result = prepare(content, "--text", "a", "--text", "b", "--regression", "--no-quotes")
    assert result["input_ids"][0] == [1, 10, 4, 2, 5, 2]
    assert result["token_type_ids"][0] == [0, 0, 0, 0, 1, 1]
    assert result["labels"] == [[0.5], [0.5]]


def test_a_text_is_one_run_of_tokens():
    result = prepare("\ufeff" + "very good, café\r\n" * 9000, name="in.txt")
    assert result == {"input_ids": [7, 4, 8, 6, 11] * 9000}
