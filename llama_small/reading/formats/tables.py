"""CSV, TSV and Parquet."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any, Literal

from llama_small.reading.formats.records import (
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
NO_TEXT = re.compile(r"[-+\d.,\s]*(?:\d[eE][-+]?\d+)?")  # a number, or nothing
COLUMN_NAME = re.compile(r"\s*\w+([- ]\w+)?\s*")


def read_csv(stream: IO[str], wanted: str | None, quotes: bool | None, tabs_first: bool) -> Iterator[Record]:
    rows = _header_and_rows(stream, [wanted], quotes, tabs_first)
    (header_line, header), column = next(rows, (0, list[str]())), None
    is_guess = not find_field(header, wanted)
    for line, row in rows:
        if not any(map(str.strip, row)):
            yield from field_text("", "", line) if row else ()
        elif row != header:  # Joined files repeat their header.
            column = _text_column(header, row, wanted, header_line) if column is None else column
            if misfit := _misfit(row, header, line):
                yield misfit
            elif is_guess and not all(map(NO_TEXT.fullmatch, row[:column] + row[column + 1 :])):
                raise FormatError(no_field(wanted, header), line)
            else:
                yield from field_text(row[column], header[column], line)


def csv_objects(
    stream: IO[str], telling_names: Sequence[str], quotes: bool | None, tabs_first: bool
) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
    rows = _header_and_rows(stream, telling_names, quotes, tabs_first)
    _, header = next(rows, (0, list[str]()))
    for line, row in rows:
        if any(map(str.strip, row)) and row != header:
            yield line, _misfit(row, header, line) or dict(zip(header, row, strict=False))


def _misfit(row: list[str], header: list[str], line: int) -> BadRecord | None:
    fits = len(row) >= len(header) - _trailing_blanks(header) and not any(row[len(header) :])
    return None if fits else BadRecord(f"{len(row)} cells under a header of {len(header)}", line)


def _header_and_rows(
    stream: IO[str], wanted: Sequence[str | None], quotes: bool | None, tabs_first: bool
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(LARGEST_RECORD_CHARS)
    lines = _bounded_lines(stream)
    top = list(islice(lines, LINES_TO_FIND_HEADER))
    if not "".join(top).strip():
        return iter(())
    titles, delimiter = _find_header(top, wanted, "\t,;|" if tabs_first else ",;\t|")
    return _rows(chain(top[titles:], lines), titles + 1, delimiter, f"{delimiter} " in top[titles], quotes)


def _rows(
    lines: Iterator[str], first_line: int, delimiter: str, is_padded: bool, quotes: bool | None
) -> Iterator[tuple[int, list[str]]]:
    """Each row, and the line on which it starts."""
    quoting: Literal[0, 3] = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, quoting=quoting, strict=True)
    line = first_line
    try:
        for row in reader:
            # Many TSV files have no quoting. There, speech over several rows would pass for one cell.
            if quotes is None and delimiter == "\t" and first_line + reader.line_num > line + 1:
                tabs = {part.count("\t") for part in "\t".join(row).split("\n")}
                if len(row) > 1 and tabs == {len(row) - 1}:
                    cause = "quotes enclose what could be one cell or several rows"
                    raise FormatError(f"{cause}. Pass --csv-quotes or --no-csv-quotes", line)
            yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        cause = f"broken CSV ({str(error)!r}). If quotes in this file are only text, pass --no-csv-quotes"
        raise FormatError(TOO_LARGE if "field limit" in str(error) else cause, line) from None


def _bounded_lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(LARGEST_RECORD_CHARS + 1), ""), 1):
        if len(line) > LARGEST_RECORD_CHARS:
            raise FormatError(TOO_LARGE, number)
        yield line


def _find_header(top: list[str], wanted: Sequence[str | None], delimiters: str) -> tuple[int, str]:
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
        is_named = any(find_field(names, name) for name in wanted)
        if is_named and all(width < max(2, len(names)) for width in above):
            return index, delimiter
    return filled[0], widest(top[filled[0]])


def _text_column(header: list[str], row: list[str], wanted: str | None, line: int) -> int:
    holds_text = {
        name: not (cell and NO_TEXT.fullmatch(cell)) for name, cell in zip(header, row, strict=False) if name
    }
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


def _open_parquet(stream: IO[bytes]) -> Any:
    try:
        from pyarrow import parquet
    except ImportError:
        raise FormatError('Parquet needs pyarrow. Run `pip install ".[parquet]"` in the checkout') from None
    # With these, memory follows the pages being read, not the size of a row group.
    return parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)


def parquet_objects(stream: IO[bytes]) -> Iterator[tuple[int, dict[str, Any]]]:
    batches = _open_parquet(stream).iter_batches(batch_size=128, use_threads=False)
    return enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)


def read_parquet(stream: IO[bytes], wanted: str | None) -> Iterator[Record]:
    table = _open_parquet(stream)
    holds_text = {column.name: "string" in str(column.type) for column in table.schema_arrow}
    field = choose_field(holds_text, wanted)
    if field is None:
        raise FormatError(no_field(wanted, list(holds_text)))
    batches = table.iter_batches(batch_size=128, columns=[field], use_threads=False)
    values = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
    for row, value in enumerate(values, 1):
        yield from field_text(value, field, row)
