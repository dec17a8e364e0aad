"""Turns a CSV or text file and a tokenizer.json into training and validation data.

A table gives one padded row of tokens and one label for each example. A text gives one flat run of
tokens, for `onward train --window N`.
"""

import argparse
import csv
import io
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, Any]

DELIMITERS = ",;\t"
PAD_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>")
WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(\.0*|,00?)?")  # Also as 1.0, or 1,0 in some locales.
FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+")
WORD_START = re.compile(r"\s\S")
# The tokenizer's own results are far larger than their ids, so it gets this much at a time.
ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 1024, 1 << 16


class DataError(Exception):
    """Something in the user's files that the user can put right."""


class Row(NamedTuple):
    line: int
    fields: list[str]


# ---- Reading


def read_text(path: Path, encoding: str) -> str:
    """Drops a byte-order mark, and reads any line end as a newline."""
    advice = "save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        text = path.read_text(encoding=encoding)
    except LookupError:
        raise DataError(f"there is no text encoding {encoding!r}") from None
    except UnicodeError as error:
        raise DataError(f"it is not {encoding} text ({error}); {advice}") from None
    if "\0" in text:
        raise DataError(f"it has zero bytes, so it is not {encoding} text; {advice}")
    return text.removeprefix("\ufeff")


def parse_rows(text: str, delimiter: str, has_quotes: bool) -> Iterator[Row]:
    """Those that are not blank, without spaces around fields or empty fields at the end."""
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            fields = [cell.strip() for cell in cells]
            while fields and not fields[-1]:
                fields.pop()
            if fields:
                yield Row(line, fields)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"line {line}: a quote is not closed where its field ends ({error}); "
            "if quotes are plain text in this file, pass --no-quotes"
        ) from None


def find_header(text: str, columns: list[str], has_quotes: bool) -> tuple[list[str], Iterator[Row]]:
    """The delimiter is the one that parts the first row into the names that are wanted."""
    headers = []
    for delimiter in DELIMITERS:
        rows = parse_rows(text, delimiter, has_quotes)
        try:
            header = next(rows, Row(0, [])).fields
        except DataError:  # Its quotes may close under another delimiter.
            continue
        names = [name.casefold() for name in header]
        if set(columns) <= set(names):
            return names, rows
        headers.append(header)
    raise DataError(
        f"its first row must name the columns {columns}, but has "
        f"{max(headers, key=len, default='a stray quote')!s:.300}; choose with --text and --label"
    )


def read_table(text: str, columns: Sequence[str], has_quotes: bool) -> list[Row]:
    """The named columns of each row."""
    wanted = [name.strip().casefold() for name in columns]
    header, rows = find_header(text, wanted, has_quotes)
    for name in wanted:
        if header.count(name) > 1:
            raise DataError(f"more than one column is named {name!r}")
    places = [header.index(name) for name in wanted]
    table = []
    for line, fields in rows:
        if len(fields) > len(header):
            raise DataError(
                f"line {line} has {len(fields)} fields, but the header has {len(header)}; "
                "put quotes around a text that holds the delimiter"
            )
        chosen = [fields[place] if place < len(fields) else "" for place in places]
        if "" in chosen:
            raise DataError(f"line {line} has nothing in the column {columns[chosen.index('')]!r}")
        table.append(Row(line, chosen))
    return table


# ---- Labels, which are each row's last field


def as_number(row: Row) -> float:
    try:
        number = float(row.fields[-1])
    except ValueError:
        number = math.nan
    if not abs(number) <= float(np.finfo(np.float32).max):
        raise DataError(f"line {row.line}: the label {row.fields[-1]!r} is not a number like 1.5")
    return number


def as_class(row: Row) -> int | str:
    label = row.fields[-1]
    if whole := WHOLE_NUMBER.fullmatch(label):
        return int(whole[1])
    if FRACTION.fullmatch(label):
        raise DataError(f"line {row.line}: the label {label!r} is no class; try --regression")
    return label


def number_classes(rows: list[Row]) -> tuple[list[int], list[str]]:
    """Each row's class, and the classes' names: numbers by value, then words by alphabet."""
    labels = [as_class(row) for row in rows]
    spellings: dict[str, int | str] = {}
    for row, label in zip(rows, labels, strict=True):
        first = spellings.setdefault(str(label).casefold(), label)
        if first != label:
            raise DataError(f"line {row.line}: the label {label!r} is {first!r} elsewhere")
    classes = sorted(spellings.values(), key=lambda label: (isinstance(label, str), label))
    if len(classes) == 1:
        raise DataError(f"every row has the label {classes[0]!r}, so there is nothing to learn")
    numbers = {label: number for number, label in enumerate(classes)}
    return [numbers[label] for label in labels], [str(label) for label in classes]


# ---- Tokens


def load_tokenizer(path: Path) -> Any:  # noqa: ANN401
    try:
        from tokenizers import Tokenizer
    except ImportError:
        Tokenizer = None
    if not hasattr(Tokenizer, "encode_batch"):
        sys.exit("onward: this needs version 0 of 'tokenizers': pip install 'tokenizers<1'")
    try:
        return Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    except Exception as error:  # It raises nothing narrower.
        sys.exit(f"onward: cannot read {str(path)!r} as a tokenizer.json: {error}")


def tokenize_rows(tokenizer: Any, rows: list[Row], length: int) -> Arrays:  # noqa: ANN401
    texts = [row.fields[0] if len(row.fields) == 2 else tuple(row.fields[:2]) for row in rows]
    if length <= tokenizer.num_special_tokens_to_add(len(rows[0].fields) > 2):
        raise DataError(f"--length {length} leaves no room beside the tokenizer's own tokens")
    known = (id_ for id_ in map(tokenizer.token_to_id, PAD_TOKENS) if id_ is not None)
    pad = tokenizer.padding["pad_id"] if tokenizer.padding else next(known, 0)
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    ids, types = [], []
    for start in range(0, len(texts), ROWS_AT_ONCE):
        for tokens in tokenizer.encode_batch(texts[start : start + ROWS_AT_ONCE]):
            ids.append(np.array(tokens.ids, np.int32))
            types.append(np.array(tokens.type_ids, np.int32))
    lengths = np.array([len(row) for row in ids])
    is_real = np.arange(lengths.max()) < lengths[:, None]

    def padded(ragged: list[Any], filler: int) -> Any:  # noqa: ANN401
        matrix = np.full(is_real.shape, filler, np.int32)
        matrix[is_real] = np.concatenate(ragged)
        return matrix

    return {
        "input_ids": padded(ids, pad),
        "attention_mask": is_real.astype(np.int32),
        "token_type_ids": padded(types, 0),
    }


def tokenize_text(tokenizer: Any, text: str) -> Arrays:  # noqa: ANN401
    tokenizer.no_padding()
    tokenizer.no_truncation()
    pieces, start = [np.empty(0, np.int32)], 0
    while start < len(text):
        cut = WORD_START.search(text, start + CHARACTERS_AT_ONCE)
        end = cut.start() if cut else len(text)
        tokens = tokenizer.encode(text[start:end], add_special_tokens=False)
        pieces.append(np.array(tokens.ids, np.int32))
        start = end
    return {"input_ids": np.concatenate(pieces)}


# ---- The command


def write_file(path: Path, content: Arrays | str) -> None:
    """It appears whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            else:
                np.savez(file, **content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_parts(args: argparse.Namespace, data: Arrays, unit: str) -> None:
    """The end of the data is held out."""
    count = len(data["input_ids"])
    cut = count - max(1, round(count * args.validation))
    if cut < 1:
        raise DataError(f"it has too few {unit} ({count}) to hold some out and train on the rest")
    args.out.mkdir(parents=True, exist_ok=True)
    for name, part in {"train": slice(cut), "validation": slice(cut, None)}.items():
        write_file(args.out / f"{name}.npz", {key: array[part] for key, array in data.items()})
    print(f"{args.out}: {cut} {unit} in train.npz, {count - cut} in validation.npz")


def prepare_table(args: argparse.Namespace, text: str) -> None:
    columns = [*(args.text or ["text"]), args.label or "label"]
    rows = read_table(text, columns, not args.no_quotes)
    if not rows:
        raise DataError("it has no rows below the header")
    if args.regression:
        labels, classes = np.array([[as_number(row)] for row in rows], np.float32), None
    else:
        numbers, classes = number_classes(rows)
        labels = np.array(numbers, np.int64)
    data = {**tokenize_rows(load_tokenizer(args.tokenizer), rows, args.length), "labels": labels}
    order = np.random.RandomState(args.seed).permutation(len(rows))  # The same in every NumPy.
    write_parts(args, {name: array[order] for name, array in data.items()}, "rows")
    if classes:
        write_file(args.out / "classes.json", json.dumps(classes) + "\n")
        print(f"{len(classes)} classes, in classes.json: {classes!s:.300}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("onward data", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("file", type=Path, help="a table, if it is .csv or .tsv or a column is named; else a text")
    add("--tokenizer", type=Path, required=True, help="a tokenizer.json, or its folder")
    add("--out", type=Path, required=True, help="the folder for train.npz and validation.npz")
    add("--validation", type=float, default=0.1, help="the share that is held out (0.1)")
    add("--encoding", default="utf-8", help="the file's (utf-8)")
    add = parser.add_argument_group("tables").add_argument
    add("--text", action="append", help="the column of texts, twice for pairs (text)")
    add("--label", help="the column of labels (label)")
    add("--regression", action="store_true", help="labels are quantities, not classes")
    add("--length", type=int, default=128, help="longer rows are cut to this many tokens (128)")
    add("--no-quotes", action="store_true", help="a quote is plain text, as in GLUE's files")
    add("--seed", type=int, default=0, help="decides which rows are held out (0)")
    args = parser.parse_args(argv)
    if not 0 < args.validation < 1:
        parser.error("--validation must be between 0 and 1")
    if not (0 <= args.seed < 1 << 32 and 0 < args.length < 1 << 32):
        parser.error("--seed must be from 0, and --length from 1, and both below 2^32")
    if len(args.text or []) > 2:
        parser.error("--text takes one column, or two for pairs")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        text = read_text(args.file, args.encoding)
        if args.file.suffix.lower() in (".csv", ".tsv") or args.text or args.label:
            prepare_table(args, text)
        else:
            write_parts(args, tokenize_text(load_tokenizer(args.tokenizer), text), "tokens")
    except DataError as error:
        sys.exit(f"onward: {str(args.file)!r}: {error}")
    except OSError as error:
        sys.exit(f"onward: {error}")
    return 0
