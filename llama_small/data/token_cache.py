"""The cache folder. An entry is named by a hash of everything that it depends on.

Losing an entry costs time only: one that fails its checksums is written anew, and one that is open
stays readable after its files are deleted.
"""

import json
import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import numpy.typing as npt
import platformdirs

from llama_small import storage
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.file_names import CACHE_ENTRY
from llama_small.storage import fingerprint

# Raise this when the same files and settings come to give other text or tokens.
CACHE_VERSION = 3
MANIFEST = "manifest.json"
BLOCK_BYTES = 1 << 22
# To keep reopening quick, a larger file is read for its checksum only if its times have changed.
ALWAYS_CHECKED_BYTES = 1 << 24

Facts = dict[str, Any]


class _Written(NamedTuple):
    size: int = 0
    checksum: int = 0
    times: str = ""


class Entry:
    """Facts, and files that are mapped into memory."""

    def __init__(self, folder: Path) -> None:
        """Raises OSError or ValueError unless the folder holds what was last saved."""
        self.folder = folder
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if not isinstance(manifest, dict) or manifest.pop("checksum", None) != fingerprint(manifest):
            raise ValueError("the manifest is damaged")
        self.facts: Facts = manifest["facts"]
        self.is_finished: bool = manifest["is_finished"]
        self.files = {name: _Written(*written) for name, written in manifest["files"].items()}
        self._maps = {name: _mapped(folder / name, file.size) for name, file in self.files.items()}
        for name, file in self.files.items():
            if file.size <= ALWAYS_CHECKED_BYTES or file.times != _times(folder / name):
                checksum = 0
                for block in self.blocks(name, np.uint8):
                    checksum = zlib.crc32(block.data, checksum)
                if checksum != file.checksum:
                    raise ValueError(f"{name} is damaged")

    def array(self, name: str, dtype: npt.DTypeLike) -> np.ndarray:
        return np.frombuffer(self._maps[name], dtype)

    def read(self, name: str) -> bytes:
        return self._maps[name][:]

    def blocks(self, name: str, dtype: npt.DTypeLike) -> Iterator[np.ndarray]:
        """All of a file in order, in flat memory."""
        values = self.array(name, dtype)
        length = BLOCK_BYTES // values.itemsize
        for start in range(0, len(values), length):
            yield values[start : start + length]
            if hasattr(mapped := self._maps[name], "madvise"):  # Windows has none.
                mapped.madvise(mmap.MADV_DONTNEED)


class Draft:
    """An entry that is being written. It starts from the last `save` of an interrupted attempt."""

    def __init__(self, folder: Path, saved: Entry | None) -> None:
        self._folder = folder
        self.facts: Facts = saved.facts if saved else {}
        self._files = saved.files if saved else {}

    def append(self, name: str, content: bytes | np.ndarray) -> None:
        data = content if isinstance(content, bytes) else content.tobytes()
        size, checksum, _ = self._files.get(name, _Written())
        with (self._folder / name).open("ab") as file:
            if file.tell() != size:  # An interrupted attempt wrote on after it had saved.
                file.truncate(size)
            file.write(data)
        self._files[name] = _Written(size + len(data), zlib.crc32(data, checksum))

    def save(self, facts: Facts, is_finished: bool = False) -> None:
        for name, written in self._files.items():
            with (self._folder / name).open("ab") as file:
                os.fsync(file.fileno())
            self._files[name] = written._replace(times=_times(self._folder / name))
        self.facts = facts
        manifest = {"facts": facts, "is_finished": is_finished, "files": self._files}
        with storage.atomically(self._folder / MANIFEST) as path:
            path.write_text(json.dumps({**manifest, "checksum": fingerprint(manifest)}), encoding="utf-8")

    def saved(self) -> Entry:
        return Entry(self._folder)


class Cache:
    def __init__(self, folder: str | None) -> None:
        self.folder = Path(folder).expanduser() if folder else platformdirs.user_cache_path("llama_small")

    def open(self, kind: str, inputs: object, write: Callable[[Draft], Facts]) -> Entry:
        """If the entry is missing or damaged, `write` appends its files and returns its facts."""
        folder = self.folder / f"{kind}-{fingerprint(CACHE_VERSION, inputs)}"
        entry = _intact(folder)  # With no lock, so that a read-only cache works.
        if entry and entry.is_finished:
            return entry
        with self._locked(folder):
            entry = _intact(folder)
            if entry and entry.is_finished:
                return entry
            if not entry:
                if folder.exists():
                    storage.remove(folder)
                folder.mkdir()
            draft = Draft(folder, entry)
            del entry  # Windows can't shorten a file that is mapped.
            draft.save(write(draft), is_finished=True)
            return draft.saved()

    def entries(self) -> list[Path]:
        """Only what we wrote: --cache-dir may be a folder that holds other things."""
        return [path for path in sorted(self.folder.glob("*-*")) if CACHE_ENTRY.fullmatch(path.name)]

    def size(self) -> int:
        files = (file for entry in self.entries() for file in [entry, *entry.rglob("*")])
        return sum(file.stat().st_size for file in files if file.is_file())

    def clear(self) -> None:
        for entry in self.entries():
            with self._locked(entry):
                if entry.exists():
                    storage.remove(entry)

    @contextmanager
    def _locked(self, entry: Path) -> Iterator[None]:
        lock = filelock.FileLock(entry.with_name(f".{entry.name}.lock"))
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Tokens give back the user's text.
            lock.acquire(timeout=2)
        except filelock.Timeout:
            say(f"Waiting for another process, which is writing {entry}")
            lock.acquire()
        except OSError as error:
            raise UserError(
                f"the cache in {self.folder} can't be written ({error.strerror}). Pass another --cache-dir."
            ) from None
        try:
            yield
        finally:
            lock.release()


def _intact(folder: Path) -> Entry | None:
    try:
        return Entry(folder)
    except (OSError, ValueError):
        return None


def _mapped(path: Path, size: int) -> mmap.mmap | bytes:
    """The first `size` bytes. A shorter file raises ValueError."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b""


def _times(path: Path) -> str:
    status = path.stat()
    return f"{status.st_mtime_ns} {status.st_ctime_ns}"
