"""CSV, TSV and Parquet."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from llama_small.data.formats.records import (
    LARGEST_RECORD_CHARS,
    TOO_LARGE,
    BadRecord,
    FormatError,
    Record,
    choose_field,
    field_text,
    find_field,
    no_field,
)

LINES_TO_FIND_HEADER = 20
NUMBER = re.compile(r"[-+\d.,eE ]*\d")
COLUMN_NAME = re.compile(r"\s*\w+([- ]\w+)?\s*")


def read_csv(stream: IO[str], wanted: str | None, tabs_first: bool) -> Iterator[Record]:
    csv.field_size_limit(LARGEST_RECORD_CHARS)
    lines = _bounded_lines(stream)
    top = list(islice(lines, LINES_TO_FIND_HEADER))
    if not "".join(top).strip():
        return
    titles, delimiter = _find_header(top, wanted, "\t,;|" if tabs_first else ",;\t|")
    rows = csv.reader(chain(top[titles:], lines), delimiter=delimiter, strict=True)
    column, line = None, titles + 1
    try:
        header = next(rows)
        line = titles + rows.line_num + 1
        for row in rows:
            if any(row) and row != header:  # Joined files repeat their header.
                column = _text_column(header, row, wanted, titles + 1) if column is None else column
                if len(row) < len(header) - _trailing_blanks(header) or any(row[len(header) :]):
                    yield BadRecord(f"{len(row)} cells under a header of {len(header)}", line)
                else:
                    yield from field_text(row[column], header[column], line)
            elif row and not any(row):
                yield from field_text("", "", line)
            line = titles + rows.line_num + 1
    except csv.Error as error:
        cause = f"broken CSV ({error}). A cell with a quote in it must be quoted, with that quote doubled"
        raise FormatError(TOO_LARGE if "field limit" in str(error) else cause, line) from None


def _bounded_lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(LARGEST_RECORD_CHARS + 1), ""), 1):
        if len(line) > LARGEST_RECORD_CHARS:
            raise FormatError(TOO_LARGE, number)
        yield line


def _find_header(top: list[str], wanted: str | None, delimiters: str) -> tuple[int, str]:
    """The number of title lines above the header, and the delimiter."""

    def cells(line: str, delimiter: str) -> list[str]:
        return [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]

    def widest(line: str) -> str:
        return max(delimiters, key=lambda mark: len(next(csv.reader([line], delimiter=mark), [])))

    filled = [index for index, line in enumerate(top) if line.strip(delimiters + ' "\n')] or [0]
    for index in filled:
        delimiter = widest(top[index])
        names = cells(top[index], delimiter)
        # Below a row as wide as this one, a cell that says "text" is data, not a header.
        above = (len(cells(line, delimiter)) for line in top[:index])
        if find_field(names, wanted) and all(width < max(2, len(names)) for width in above):
            return index, delimiter
    return filled[0], widest(top[filled[0]])


def _text_column(header: list[str], row: list[str], wanted: str | None, line: int) -> int:
    holds_text = {name: not NUMBER.fullmatch(cell) for name, cell in zip(header, row, strict=False) if name}
    field = find_field(header, wanted)
    if field is None and not (len(row) <= len(header) and all(map(COLUMN_NAME.fullmatch, holds_text))):
        cause = "this line should name the columns, but looks like a title or data"
        raise FormatError(f"{cause}: {no_field(wanted, header)}", line)
    field = field or choose_field(holds_text, wanted)
    if field is None:
        raise FormatError(no_field(wanted, header), line)
    if header.count(field) > 1:
        raise FormatError(f'two columns are named "{field}". Rename one', line)
    return header.index(field)


def _trailing_blanks(header: list[str]) -> int:
    return next((count for count, name in enumerate(reversed(header)) if name), 0)


def read_parquet(stream: IO[bytes], wanted: str | None) -> Iterator[Record]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise FormatError('Parquet needs pyarrow. Run `pip install ".[parquet]"` in the checkout') from None
    # With these, memory follows the pages being read, not the size of a row group.
    table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    holds_text = {column.name: "string" in str(column.type) for column in table.schema_arrow}
    field = choose_field(holds_text, wanted)
    if field is None:
        raise FormatError(no_field(wanted, list(holds_text)))
    batches = table.iter_batches(batch_size=128, columns=[field], use_threads=False)
    values = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
    for row, value in enumerate(values, 1):
        yield from field_text(value, field, row)
