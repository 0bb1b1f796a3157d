"""A fault in a file as an error that names the place, the cause and the way out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError
from llama_small.reading.files import COLUMNAR_KINDS, DAMAGE, DataFile
from llama_small.reading.formats.records import BadRecord, FormatError, damaged, wrong_encoding


def not_text(character: str, line: int, settings: DataSettings) -> BadRecord:
    if (code := ord(character)) == 0:
        return BadRecord(
            "byte 0x00, as in a binary file or in UTF-16. Save this file as UTF-8 without it", line
        )
    if 0xDC80 <= code <= 0xDCFF:
        return BadRecord(f"byte 0x{code & 0xFF:02x}: {wrong_encoding(settings.encoding)}", line)
    return BadRecord(f"a lone surrogate (\\u{code:04x}), which is half of a character", line)


def refuse_unless_skipped(record: BadRecord, settings: DataSettings) -> None:
    if not settings.skip_bad_records:
        raise FormatError(
            f"{record.cause}. To go on without such records, pass --skip-bad-records", record.line
        )


@contextmanager
def faults_named(file: DataFile, settings: DataSettings, last_line: Callable[[], int]) -> Iterator[None]:
    """Any other exception is a bug of ours, and keeps its traceback."""
    try:
        yield
    except FormatError as error:
        raise UserError(f"{_place(file, error.line)}: {error}.") from None
    except UnicodeError as error:
        raise UserError(
            f"{_place(file, last_line() + 1)}: {error}, so it is {wrong_encoding(settings.encoding)}."
        ) from None
    except (*DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # The system's, such as a full disk. gzip's and bz2's have none.
            raise
        raise UserError(f"{_place(file, last_line())}: {damaged(error)}.") from None


def _place(file: DataFile, line: int) -> str:
    unit = "row" if file.type.kind in COLUMNAR_KINDS else "line"
    return f"{file.name}, {unit} {line}" if line else file.name
