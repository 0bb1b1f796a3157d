"""Files to whole records with their fields."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from llama_small.config.data_settings import DataSettings
from llama_small.reading.documents import Tally
from llama_small.reading.faults import faults_named, not_text, refuse_unless_skipped
from llama_small.reading.files import DataFile
from llama_small.reading.formats import read_fields
from llama_small.reading.formats.records import BadRecord, RecordError

T = TypeVar("T")


def read_objects(
    file: DataFile,
    settings: DataSettings,
    tally: Tally,
    parse: Callable[[dict[str, Any]], T],
    telling_names: Sequence[str],
) -> Iterator[T]:
    """Whole records, through `parse`, which may raise `RecordError`."""
    line = 0
    with faults_named(file, settings, lambda: line):
        for line, record in read_fields(file, settings, telling_names):
            if not isinstance(record, BadRecord):
                try:
                    yield parse(record)
                    continue
                except RecordError as error:
                    record = BadRecord(str(error), line)
                except UnicodeEncodeError as error:
                    record = not_text(error.object[error.start], line, settings)
            refuse_unless_skipped(record, settings)
            tally.bad += 1
