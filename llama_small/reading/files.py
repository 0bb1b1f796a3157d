"""One data file: what its name says about its format, and its bytes as a stream."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, Literal, NamedTuple

from fsspec.compression import compr

from llama_small.errors import UserError
from llama_small.locations import without_secrets

Kind = Literal["json", "csv", "parquet", "text", "source", "unknown"]

COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}
_SUFFIXES: dict[Kind, str] = {
    "json": "json jsonl ndjson jsonlines",
    "csv": "csv tsv",
    "parquet": "parquet parq pq",
    "text": "txt text md markdown rst tex tokens raw",
    "source": "py pyi c h cc cpp hpp cu rs go java kt scala js jsx ts tsx rb php cs swift lua pl r jl "
    "hs ml sh sql css html xml yaml yml toml ini cfg",
}
KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
ZSTD_LONG_WINDOWS = {100: 31}  # ZSTD_d_windowLogMax, for dumps made with `zstd --long=31`
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class FileType(NamedTuple):
    stem: str
    suffix: str
    kind: Kind
    compression: str | None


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
    filesystem: Any
    path: str
    size: int  # 0 if a server doesn't say
    stamp: str  # changes when the content does
    identity: object  # the same for every path that leads to the file

    @property
    def name(self) -> str:
        return without_secrets(self.path)

    @property
    def type(self) -> FileType:
        return file_type(self.name)

    @contextmanager
    def open(self, on_read: Callable[[int], None] = lambda size: None) -> Iterator[io.BufferedReader]:
        """The decompressed bytes. `on_read` is told the size of each read from the file itself."""
        _, _, kind, compression = self.type
        with ExitStack() as stack:
            # A block size of 0 streams a URL in one request. Parquet has to seek.
            streamed = self.path.startswith("http") and kind != "parquet"
            raw = stack.enter_context(self.filesystem.open(self.path, block_size=0 if streamed else None))
            if kind == "parquet":
                self._check_start(start := raw.read(len(LFS_POINTER)))
                raw.seek(0)
            # pandas names a file .parquet.gzip when only its pages are compressed.
            if kind == "parquet" and (start.startswith(b"PAR1") or not compression):
                yield raw
                on_read(self.size)
                return
            stream = io.BufferedReader(_Metered(raw, self.size, on_read), 1 << 16)
            self._check_start(stream.peek())
            options = {"options": ZSTD_LONG_WINDOWS} if compression == "zstd" else {}
            content = stack.enter_context(compr[compression](stream, mode="rb", **options))
            if kind == "parquet":
                shutil.copyfileobj(content, seekable := stack.enter_context(tempfile.TemporaryFile()))
                content = seekable
            yield content

    def _check_start(self, start: bytes) -> None:
        if start.startswith(LFS_POINTER):
            raise UserError(f"{self.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if not start and self.type.compression:
            raise UserError(f"{self.name} has no bytes, so its download was cut short. Fetch it again.")


class _Metered(io.RawIOBase):
    def __init__(self, file: IO[bytes], size: int, on_read: Callable[[int], None]) -> None:
        self._file, self._missing, self._on_read = file, size, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(len(buffer))
        if not block and self._missing > 0:
            raise EOFError(f"it ended {self._missing:,} bytes early")
        buffer[: len(block)] = block
        self._missing -= len(block)
        self._on_read(len(block))
        return len(block)
