"""Parquet and Arrow."""

import io
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from llama_small.reading.formats.records import SPLIT_FIELD, FormatError, Objects, as_fields, damaged

ROWS_AT_A_TIME = 128
ARROW_FILE_START = b"ARROW1\0\0"  # What follows is the stream that `datasets` saves by itself.
ChooseColumn = Callable[[dict[str, bool]], str]  # given whether each column holds strings


def columnar_objects(stream: io.BufferedReader, kind: str, choose: ChooseColumn | None) -> Objects:
    """With `choose`, only that column and the split's are read."""
    try:
        import pyarrow
    except ImportError:
        raise FormatError(
            f'{kind.title()} needs pyarrow. Run `pip install ".[parquet]"` in the checkout'
        ) from None
    try:
        yield from enumerate(chain.from_iterable(map(_as_objects, _batches(stream, kind, choose))), 1)
    except MemoryError:
        raise
    except pyarrow.ArrowNotImplementedError as error:
        raise FormatError(f"pyarrow can't read it ({error}). Save it as JSON Lines") from None
    except pyarrow.ArrowException as error:
        raise FormatError(damaged(error)) from None


def _batches(stream: io.BufferedReader, kind: str, choose: ChooseColumn | None) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    def chosen(schema: Any) -> list[str] | None:
        if not choose:
            return None
        text = choose({column.name: "string" in str(column.type) for column in schema})
        return [name for name in dict.fromkeys(schema.names) if name in (text, SPLIT_FIELD)]

    if kind == "parquet":
        # With these, memory follows the pages being read, not the size of a row group.
        table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        yield from table.iter_batches(ROWS_AT_A_TIME, columns=chosen(table.schema_arrow), use_threads=False)
        return
    if stream.peek(len(ARROW_FILE_START)).startswith(ARROW_FILE_START):
        stream.read(len(ARROW_FILE_START))
    reader = ipc.open_stream(stream)
    columns = chosen(reader.schema)
    indices = [index for index, name in enumerate(reader.schema.names) if not columns or name in columns]
    for batch in reader:
        wanted = batch.select(indices)
        wanted.validate(full=True)  # Arrow trusts its offsets, and a damaged one would crash Python.
        for start in range(0, len(wanted), ROWS_AT_A_TIME):
            yield wanted.slice(start, ROWS_AT_A_TIME)


def _as_objects(batch: Any) -> list[dict[str, Any]]:
    names = batch.schema.names
    columns = map(_values, batch.columns)
    return [as_fields(list(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def _values(column: Any) -> Any:
    if getattr(column.type, "unit", None) == "ns":  # Python's times can't hold nanoseconds.
        column = column.cast("string")
    return column.to_pylist()
