"""Turns a table or a text, and a tokenizer.json, into training and validation data.

A table (CSV, TSV, JSON Lines, Parquet or xlsx) gives one padded row of tokens and one label for
each example. A text gives one flat run of tokens, for `onward train --window N`.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from onward.data._files import ENCODING_ADVICE, FORMATS, DataError, Source, format_of, opened
from onward.data._labels import Classes, Quantities
from onward.data._output import CLASSES, TRAIN, VALIDATION, Tensor, check_outputs, write_outputs
from onward.data._rows import as_name
from onward.data._tables import read_table
from onward.data._tokens import TokenizedRows, TokenizedText, Tokenizer, tokenizer_files

__all__ = ["DataError", "main"]


def _write(
    args: argparse.Namespace,
    tensors: Mapping[str, Tensor],
    order: Any,  # noqa: ANN401
    unit: str,
    classes: list[str] | None = None,
) -> None:
    """The examples that come last in `order` are held out."""
    count = len(order)
    cut = count - (max(1, round(count * args.validation)) if args.validation else 0)
    if cut < 1:
        raise DataError(f"it has too few {unit} ({count}) to train on those that are not held out")
    parts = {TRAIN: order[:cut]} | ({VALIDATION: order[cut:]} if cut < count else {})
    write_outputs(args.out, tensors, parts, classes)
    print(f"{args.out}:", ", ".join(f"{len(x)} {unit} in {name}" for name, x in parts.items()))


def _prepare_table(
    args: argparse.Namespace, source: Source, format_: str, spill: IO[bytes]
) -> None:
    tokens = TokenizedRows(Tokenizer(args.tokenizer), args.length, spill)
    labels = Quantities() if args.regression else Classes(args.columns[-1], args.classes)

    def texts() -> Iterator[list[str]]:
        for row in read_table(source, format_, args.columns, args.quotes, args.sheet):
            labels.add(row)
            yield row.cells[:-1]

    tokens.extend(texts())
    if not len(tokens):
        raise DataError("it has no rows of data")
    values, classes = labels.finish()
    tensors = {
        "input_ids": Tensor(np.int32, (tokens.width,), tokens.ids),
        "attention_mask": Tensor(np.int32, (tokens.width,), tokens.mask),
        "token_type_ids": Tensor(np.int32, (tokens.width,), tokens.types),
        "labels": Tensor(np.int64 if classes else np.float32, values.shape[1:], values.__getitem__),
    }
    order = np.arange(len(tokens), dtype=np.uint32)
    np.random.RandomState(args.seed).shuffle(order)  # The same in every NumPy.
    _write(args, tensors, order, "rows", classes)
    if classes:
        print(f"{len(classes)} classes, in {CLASSES}: {classes!a:.300}")


def _prepare(args: argparse.Namespace) -> None:
    check_outputs(args.out, [args.file, *tokenizer_files(args.tokenizer)])
    with opened(args.file, args.encoding) as source, tempfile.TemporaryFile() as spill:
        format_ = args.format or format_of(source, args.has_columns)
        if format_ == "text":
            text = TokenizedText(Tokenizer(args.tokenizer), source, spill)
            _write(args, {"input_ids": Tensor(np.int32, (), text.ids)}, range(len(text)), "tokens")
            return
        try:
            _prepare_table(args, source, format_, spill)
        except DataError as error:
            if args.format or args.has_columns or source.suffix in FORMATS:
                raise
            kind = "JSON" if format_ == "json" else "a table"
            raise DataError(
                f"it looks like {kind}, and {error}; or, if it is prose, pass --format text"
            ) from None


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("onward data", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("file", type=Path, help="a table or a text, which may be compressed")
    add("--tokenizer", type=Path, required=True, help="a tokenizer.json, or its folder")
    add("--out", type=Path, required=True, help="the folder for train.npz and validation.npz")
    add("--validation", type=float, default=0.1, help="the share that is held out (0.1)")
    add("--encoding", default="utf-8", help="the file's (utf-8)")
    formats = ["text", *dict.fromkeys(FORMATS.values())]
    add("--format", choices=formats, help="the file's (by its name, or else its first lines)")
    add = parser.add_argument_group("tables").add_argument
    add("--text", action="append", help="the column of texts, twice for pairs (text)")
    add("--label", action="append", help="the column of labels (label)")
    add("--classes", nargs="+", metavar="NAME", help="all the classes, in order (the labels)")
    add("--regression", action="store_true", help="labels are quantities, not classes")
    add("--length", type=int, default=128, help="longer rows are cut to this many tokens (128)")
    add("--sheet", help="a workbook's sheet (the one that has the columns)")
    add(
        "--quotes",
        action=argparse.BooleanOptionalAction,
        help="quotes enclose fields, whatever lies between them; or are plain text, as in GLUE",
    )
    add("--seed", type=int, default=0, help="decides which rows are held out (0)")
    args = parser.parse_args(argv)
    args.columns = [*(args.text or ["text"]), *(args.label or ["label"])]
    args.has_columns = bool(args.text or args.label or args.classes or args.regression)
    if not 0 <= args.validation < 1:
        parser.error("--validation must be from 0, and below 1")
    if not (0 <= args.seed < 1 << 32 and 0 < args.length < 1 << 32):
        parser.error("--seed must be from 0, and --length from 1, and both below 2^32")
    if len(args.text or []) > 2:
        parser.error("--text takes one column, or two for pairs")
    if len(args.label or []) > 1:
        parser.error("--label takes one column")
    if as_name(args.columns[-1]) in map(as_name, args.columns[:-1]):
        parser.error("--text and --label name the same column")
    if args.classes and args.regression:
        parser.error("--classes and --regression exclude each other")
    if args.format == "text" and args.has_columns:
        parser.error("--format text has no columns and no labels")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse_arguments(argv)
    try:
        _prepare(args)
    except DataError as error:
        sys.exit(f"onward: {str(args.file)!r}: {error}")
    except UnicodeError as error:
        sys.exit(
            f"onward: {str(args.file)!r}: it is not {args.encoding} text ({error}); "
            f"{ENCODING_ADVICE}"
        )
    except ImportError as error:
        sys.exit(f"onward: {error}; `onward data` needs the package's extra [data]")
    except OSError as error:
        sys.exit(f"onward: {error}")
    return 0
