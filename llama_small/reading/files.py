"""One data file: what its name says about its format, and its bytes as a stream."""

import io
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from compression.zstd import ZstdError
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import IO, Any, Literal, NamedTuple

from fsspec.compression import compr

from llama_small.console import short, some
from llama_small.errors import UserError
from llama_small.locations import without_secrets
from llama_small.reading.transfer.filesystems import errors_named
from llama_small.reading.transfer.web import WebFile

Kind = Literal["json", "csv", "parquet", "arrow", "text", "source", "binary", "unknown"]

RECORD_KINDS = ("json", "csv", "parquet", "arrow")
COLUMNAR_KINDS = ("parquet", "arrow")
COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}
_SUFFIXES: dict[Kind, str] = {
    "json": "json jsonl ndjson jsonlines",
    "csv": "csv tsv",
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather",
    "text": "txt text md markdown rst tex tokens raw",
    "source": "py pyi c h cc cpp hpp cu rs go java kt scala js jsx ts tsx rb php cs swift lua pl r jl "
    "hs ml sh sql css html xml yaml yml toml ini cfg",
}
KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
ZSTD_LONG_WINDOWS = {100: 31}  # ZSTD_d_windowLogMax, for dumps made with `zstd --long=31`
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, ZstdError)  # as the decompressors report it
BUFFER_BYTES = 1 << 16


class FileType(NamedTuple):
    stem: str
    suffix: str
    kind: Kind
    compression: str | None


@lru_cache(maxsize=1)  # Reading a file asks for its type many times.
def file_type(name: str) -> FileType:
    """dir/Part-1.JSONL.gz -> dir/part-1, jsonl, json, gzip"""
    stem = name.lower()
    rest, _, suffix = stem.rpartition(".")
    if compression := COMPRESSIONS.get(suffix):
        stem = rest
        rest, _, suffix = stem.rpartition(".")
    if rest and suffix in KINDS:
        return FileType(rest, suffix, KINDS[suffix], compression)
    return FileType(stem, "", "unknown", compression)


class DataFile(NamedTuple):
    filesystem: Any  # one of fsspec's, or a WebFile
    path: str
    size: int
    stamp: str  # changes when the content does; empty for what can't be read
    identity: object  # the same for every path that leads to the file

    @property
    def name(self) -> str:
        return without_secrets(self.path)

    @property
    def type(self) -> FileType:
        return file_type(self.name)

    @contextmanager
    def open(self, on_read: Callable[[int], None] = lambda size: None) -> Iterator[io.BufferedReader]:
        """The decompressed bytes. `on_read` is told how far each read advances in the file itself."""
        _, _, kind, compression = self.type
        with ExitStack() as stack:
            with errors_named(self.path, "read"):
                raw = stack.enter_context(self._open_raw())
            is_columnar = kind in COLUMNAR_KINDS
            stream: Any = io.BufferedReader(
                _Metered(self, raw, None if is_columnar else on_read), BUFFER_BYTES
            )
            start = stream.peek()
            if start.startswith(LFS_POINTER):
                raise UserError(f"{self.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            if not start and compression:
                raise UserError(f"{self.name} has no bytes, so its download was cut short. Fetch it again.")
            # pandas names a file .parquet.gzip when only its pages are compressed.
            is_packed = compression and not start.startswith(b"PAR1")
            if is_packed:
                options = {"options": ZSTD_LONG_WINDOWS} if compression == "zstd" else {}
                stream = stack.enter_context(compr[compression](stream, mode="rb", **options))
            if kind == "parquet" and (is_packed or not stream.seekable()):
                shutil.copyfileobj(stream, copy := stack.enter_context(tempfile.TemporaryFile()))
                copy.seek(0)
                stream = copy
            yield stream
            if is_columnar:
                on_read(self.size)

    def _open_raw(self) -> IO[bytes]:
        if isinstance(self.filesystem, WebFile):
            return self.filesystem.open()
        # A block size of 0 streams a file in one request, and the Hub limits requests. Parquet has to seek.
        is_streamed = self.filesystem.protocol == "hf" and self.type.kind != "parquet"
        raw: IO[bytes] = self.filesystem.open(self.path, block_size=0 if is_streamed else None)
        return raw


def describe(groups: Mapping[str, list[DataFile]]) -> str:
    """logs, 2.10kB (a.log, b.log); binary, 7B (c.png)"""
    return "; ".join(
        f"{group}, {short(sum(file.size for file in files), 'B')} ({some([*map(_last_name, files)])})"
        for group, files in groups.items()
        if files
    )


def _last_name(file: DataFile) -> str:
    return file.name[file.name.rstrip("/").rfind("/") + 1 :]


class _Metered(io.RawIOBase):
    """Tells `on_read`, if the file is read from start to end, and notices if it ends early."""

    def __init__(self, file: DataFile, raw: IO[bytes], on_read: Callable[[int], None] | None) -> None:
        self._file = file
        self._raw = raw
        self._on_read = on_read
        self._missing = file.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.type.kind == "parquet" and self._raw.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with errors_named(self._file.path, "read"):
            block = self._raw.read(len(buffer))
        buffer[: len(block)] = block
        if self._on_read:
            if not block and self._missing > 0:
                raise EOFError(f"it ended {self._missing:,} bytes early")
            self._missing -= len(block)
            self._on_read(len(block))
        return len(block)
