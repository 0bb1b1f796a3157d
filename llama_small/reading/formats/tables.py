"""CSV and TSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Literal

from llama_small.reading.formats.records import (
    LARGEST_RECORD_CHARS,
    TOO_LARGE,
    BadRecord,
    FormatError,
    Objects,
    as_fields,
    find_field,
    no_field,
)

LINES_TO_FIND_HEADER = 20
COLUMN_NAME = re.compile(r"\s*(\w+([- ]\w+)?)?\s*")


def csv_objects(
    stream: IO[str], telling_names: Sequence[str | None], quotes: bool | None, tabs_first: bool
) -> Objects:
    """The header is the row with one of `telling_names`, or else the first."""
    csv.field_size_limit(LARGEST_RECORD_CHARS)
    lines = _bounded_lines(stream)
    top = list(islice(lines, LINES_TO_FIND_HEADER))
    if not "".join(top).strip():
        return
    titles, delimiter = _find_header(top, telling_names, "\t,;|" if tabs_first else ",;\t|")
    rows = _rows(chain(top[titles:], lines), titles + 1, delimiter, f"{delimiter} " in top[titles], quotes)
    header_line, header = next(rows)
    width = max((number for number, name in enumerate(header, 1) if name.strip()), default=0)
    names = [name or f"column {number}" for number, name in enumerate(header[:width], 1)]
    is_named = any(find_field(header, name) for name in telling_names)
    if not is_named and _is_title_or_data(header[:width], top[titles + 1 :]):
        cause = "this line should name the columns, but looks like a title or data"
        raise FormatError(f"{cause}: {no_field(telling_names[0], header)}", header_line)
    for line, row in rows:
        if row == header or not any(map(str.strip, row)):  # Joined files repeat their header.
            continue
        if len(row) < width or any(row[width:]):
            yield line, BadRecord(f"{len(row)} cells under a header of {width}", line)
        else:
            yield line, as_fields(list(zip(names, row, strict=False)))


def _is_title_or_data(names: list[str], lines_below: list[str]) -> bool:
    below = re.split(r"[,;\t|]", next(filter(str.strip, lines_below), "").rstrip(",;\t|\n"))
    has_header_below = len(below) > len(names) and all(map(COLUMN_NAME.fullmatch, below))
    return has_header_below or not all(map(COLUMN_NAME.fullmatch, names))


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
