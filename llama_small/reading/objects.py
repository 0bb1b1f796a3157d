"""Files to whole records with their fields."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llama_small.config.data_settings import DataSettings
from llama_small.reading.documents import Tally
from llama_small.reading.faults import faults_named, not_text, refuse_unless_skipped
from llama_small.reading.files import DataFile
from llama_small.reading.formats import read_fields
from llama_small.reading.formats.records import (
    REPEATED,
    BadRecord,
    FormatError,
    RecordError,
    SplitField,
    repeated,
)


def read_objects[T](
    file: DataFile,
    settings: DataSettings,
    tally: Tally,
    parse: Callable[[dict[str, Any]], T],
    telling_names: Sequence[str],
) -> Iterator[T]:
    """Whole records, through `parse`, which may raise `RecordError`."""
    line = 0
    split_field = SplitField(settings.splits)
    with faults_named(file, settings, lambda: line):
        for line, record in read_fields(file, settings, telling_names):
            if not isinstance(record, BadRecord):
                split_field.check(record, line)
                try:
                    _refuse_repeated_names(record)
                    yield parse(record)
                    continue
                except RecordError as error:
                    record = BadRecord(str(error), line)
                except FormatError as error:  # No flag skips this one.
                    raise FormatError(str(error), line) from None
                except UnicodeEncodeError as error:
                    record = not_text(error.object[error.start], line, settings)
            refuse_unless_skipped(record, settings)
            tally.bad += 1


def _refuse_repeated_names(record: dict[str, Any]) -> None:
    pending: list[Any] = [record]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if names := [name for name in value if value[name] is REPEATED]:
                raise RecordError(repeated(names[0]))
            pending += value.values()
