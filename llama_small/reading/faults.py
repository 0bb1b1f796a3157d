"""A fault in a file as an error that names the place, the cause and the way out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError
from llama_small.reading.files import DataFile
from llama_small.reading.formats.records import BadRecord, FormatError, wrong_encoding


def not_text(character: str, line: int, settings: DataSettings) -> BadRecord:
    if (code := ord(character)) == 0 or 0xDC80 <= code <= 0xDCFF:
        return BadRecord(f"byte 0x{code & 0xFF:02x}: {wrong_encoding(settings.encoding)}", line)
    return BadRecord(f"a lone surrogate (\\u{code:04x}), which is half of a character", line)


def refuse_unless_skipped(record: BadRecord, settings: DataSettings) -> None:
    if not settings.skip_bad_records:
        raise FormatError(
            f"{record.cause}. To go on without such records, pass --skip-bad-records", record.line
        )


@contextmanager
def faults_named(file: DataFile, settings: DataSettings, last_line: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise UserError(f"{_place(file, error.line)}: {error}.") from None
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(
            f"{_place(file, last_line() + 1)}: {wrong_encoding(settings.encoding)} ({error})."
        ) from None
    except PermissionError:
        raise UserError(f"{file.name}: no permission to read it.") from None
    except Exception as error:  # Each decompressor and network library has errors of its own.
        cause = str(error).replace(file.path, file.name).rstrip(".")
        raise UserError(
            f"{_place(file, last_line())}: the file is cut short or damaged ({cause}). Fetch it again."
        ) from None


def _place(file: DataFile, line: int) -> str:
    unit = "row" if file.type.kind == "parquet" else "line"
    return f"{file.name}, {unit} {line}" if line else file.name
