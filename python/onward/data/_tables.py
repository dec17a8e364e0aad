"""Reads the chosen columns of a table, in any format, as one stream of rows of strings."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice

from onward.data._csv import read_csv
from onward.data._files import NOT_TEXT, TITLE_ROWS, DataError, Source, read_as
from onward.data._json import read_json
from onward.data._rows import (
    CHAT_KEYS,
    ROWS_AT_ONCE,
    Row,
    as_name,
    as_text,
    below_header,
    column_places,
    lacks_columns,
    trimmed,
    with_header,
)


def _read_workbook(source: Source, columns: Sequence[str], sheet: str | None) -> Iterator[Row]:
    """openpyxl is the reader behind pandas, which would hold the whole sheet."""
    import openpyxl

    def rows(name: str) -> Iterator[Row]:
        book[name].reset_dimensions()  # Some programs state too small a range.
        return trimmed(
            # A cell of the type "e" holds an error, such as #NAME?, and no value.
            Row("row", number, [None if cell.data_type == "e" else cell.value for cell in cells])
            for number, cells in enumerate(book[name].rows, 1)
        )

    with (
        source.path.open("rb") as file,
        read_as("an .xlsx workbook"),
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        names = [page.title for page in book.worksheets]
        if sheet is not None and sheet not in names:
            raise DataError(f"it has no sheet {sheet!r}, but {names}")
        tops = {x: list(islice(rows(x), TITLE_ROWS)) for x in names if sheet in (None, x)}
        found = with_header(tops, columns)
        if len(found) > 1:
            raise DataError(f"the sheets {found} all have the columns; choose with --sheet")
        yield from below_header(rows(found[0]), columns)


def _read_parquet(source: Source, columns: Sequence[str]) -> Iterator[Row]:
    import pyarrow.parquet

    # Without these options a whole row group is read at once, which may be the whole file.
    options = {"buffer_size": 1 << 20, "pre_buffer": False}
    with read_as("Parquet"), pyarrow.parquet.ParquetFile(source.path, **options) as file:
        header = file.schema_arrow.names
        names = [header[place] for place in column_places("it", header, columns)]
        batches = file.iter_batches(ROWS_AT_ONCE, columns=names, use_threads=False)
        records = chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, record in enumerate(records, 1):
            yield Row("row", number, [record[name] for name in names])


def read_table(
    source: Source, format_: str, columns: Sequence[str], quotes: bool | None, sheet: str | None
) -> Iterator[Row]:
    """Each row's cells in these columns, of which the last is the label's. None is empty."""
    match format_:
        case "csv":
            rows = read_csv(source, columns, quotes)
        case "xlsx":
            rows = _read_workbook(source, columns, sheet)
        case "parquet":
            rows = _read_parquet(source, columns)
        case _:
            rows = read_json(source, columns)
    for row in rows:
        for place, (name, cell) in enumerate(zip(columns, row.cells, strict=True)):
            if isinstance(cell, list | dict):
                if as_name(name) in CHAT_KEYS:
                    raise lacks_columns(row.place, [name], columns)
                raise DataError(
                    f"{row.place} has {cell!r:.100} in the column {name!r}, which must hold one "
                    "text or one label"
                )
            row.cells[place] = text = as_text(cell)
            if not text:
                raise DataError(
                    f"{row.place} has nothing in the column {name!r}; fill it in, or delete the row"
                )
            if NOT_TEXT.search(text):
                raise DataError(f"{row.place} has a broken character in the column {name!r}")
        yield row
