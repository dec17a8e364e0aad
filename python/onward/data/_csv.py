"""Reads CSV and TSV through pandas, and refuses the quotes that would swallow rows."""

import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from onward.data._files import DELIMITERS, TITLE_ROWS, DataError, Source
from onward.data._rows import (
    ROWS_AT_ONCE,
    Row,
    as_name,
    below_header,
    too_many_fields,
    trimmed,
    with_header,
)

LOOK_AHEAD = 3  # pandas reads at most this many rows before it is asked for any.
SPARE_FIELDS = 4  # A row may end in this many delimiters more than the header does.
QUOTE_ADVICE = "if quotes are plain text in this file, pass --no-quotes"


class _Lines(io.TextIOBase):
    """An iterator of lines as a file, for pandas."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return next(self._lines, "")


class _Csv(NamedTuple):
    source: Source
    delimiter: str
    width: int  # No row may have more fields.
    has_quotes: bool

    def rows(self, line: int = 1, at_once: int = ROWS_AT_ONCE) -> Iterator[Row]:
        """The rows from this line on. pandas does not say on which line it fails, so a chunk that
        fails is read again a row at a time."""
        import pandas

        csv.field_size_limit(sys.maxsize)
        with self.source.open_text() as text:
            # pandas looks ahead at the first rows, and would take a wide one to hold an index.
            lines = chain(["\n"] * LOOK_AHEAD, islice(text, line - 1, None))
            frames = pandas.read_csv(
                _Lines(lines),
                engine="python",  # The C engine, like PyArrow, drops a misplaced quote silently.
                sep=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
                skipinitialspace=True,
                skip_blank_lines=False,
                header=None,
                names=range(self.width),
                dtype=object,
                na_filter=False,
                chunksize=at_once,
            )
            frames.get_chunk(LOOK_AHEAD)
            try:
                for frame in frames:
                    for cells in frame.to_numpy().tolist():
                        fields = [cell for cell in cells if isinstance(cell, str)]
                        whole = "".join(fields)
                        self.source.check_text(whole, line)
                        yield Row("line", line, fields)
                        line += 1 + whole.count("\n")
            except (csv.Error, pandas.errors.ParserError) as error:
                if at_once > 1:
                    yield from self.rows(line, 1)
                elif " fields " in str(error):
                    raise too_many_fields(line) from None
                else:
                    raise DataError(
                        f"line {line}: a quote is not closed where its field ends; {QUOTE_ADVICE}"
                    ) from None


def _refuse_swallowed_rows(rows: Iterator[Row], delimiter: str, label: str) -> Iterator[Row]:
    """Two stray quotes make one well-formed field of all the rows between them. The sign is a
    row of several lines, each of which has the fields of a row, with a label among them."""
    header = next(rows)
    yield header
    width, place = len(header.cells), list(map(as_name, header.cells)).index(as_name(label))
    labels: set[str] = set()
    suspects: dict[str, int] = {}  # What would be a label, and where its row starts.

    def refusal(line: int) -> DataError:
        return DataError(
            f"line {line}: a quote opens a field that takes in lines that look like rows; "
            f"{QUOTE_ADVICE}, and if that text does have such lines, pass --quotes"
        )

    for row in rows:
        if len(labels) < ROWS_AT_ONCE and place < len(row.cells):
            labels.add(row.cells[place].strip())
        may_hold_rows = any("\n" in cell and delimiter in cell for cell in row.cells)
        whole = delimiter.join(row.cells) if may_hold_rows else ""
        lines = [x.split(delimiter) for x in whole.split("\n") if x.strip()]
        whole_rows = [fields for fields in lines if len(fields) >= max(place + 1, 2)]
        if len(whole_rows) > max(1, len(lines) / 2):
            if delimiter == "\t":
                raise refusal(row.number)
            # The quoted field holds every label but one, which is before it or after it.
            is_after = any("\n" in cell for cell in row.cells[:place])
            for fields in whole_rows[:-1] if is_after else whole_rows[1:]:
                field = fields[place - width if is_after and len(fields) >= width else place]
                if re.fullmatch(r"-?\d{1,2}([.,]\d+)?|\d+\.\d+", field):
                    raise refusal(row.number)
                if len(field) < 100:
                    suspects.setdefault(field.strip(), row.number)
        yield row
    if swallowing := [suspects[name] for name in labels - {""} if name in suspects]:
        raise refusal(min(swallowing))


def read_csv(source: Source, columns: Sequence[str], quotes: bool | None) -> Iterator[Row]:
    """The delimiter is the one that parts the first row into the names that are wanted."""
    lines = list(islice(filter(str.strip, source.head().split("\n")), TITLE_ROWS))
    tops: dict[str, list[Row]] = {}
    for delimiter in DELIMITERS:
        width = 1 + max((line.count(delimiter) for line in lines), default=0)
        rows = trimmed(_Csv(source, delimiter, width, quotes is not False).rows(at_once=1))
        tops[delimiter] = []
        with suppress(DataError):  # A fault below the header is reported in its turn.
            for row in islice(rows, TITLE_ROWS):
                tops[delimiter].append(row)
    delimiter = with_header(tops, columns)[0]
    width = max(len(tops[delimiter][0].cells), 1 + lines[0].count(delimiter)) + SPARE_FIELDS
    rows = trimmed(_Csv(source, delimiter, width, quotes is not False).rows())
    if quotes is None:
        rows = _refuse_swallowed_rows(rows, delimiter, columns[-1])
    return below_header(rows, columns)
