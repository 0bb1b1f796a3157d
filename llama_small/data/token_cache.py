"""The cache folder. An entry is named by a hash of everything that it depends on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from llama_small import storage
from llama_small.console import say
from llama_small.file_names import CACHE_ENTRY
from llama_small.storage import fingerprint

# Raise this when the same files and settings come to give other text or tokens.
CACHE_VERSION = 1


class Cache:
    def __init__(self, folder: str | None) -> None:
        self.folder = Path(folder).expanduser() if folder else platformdirs.user_cache_path("llama_small")

    @contextmanager
    def entry(self, kind: str, *inputs: object) -> Iterator[Path]:
        """The entry's path, which may not exist yet. Other processes wait until the block ends."""
        path = self.folder / f"{kind}-{fingerprint(CACHE_VERSION, *inputs)}"
        with self._locked(path):
            yield path

    def entries(self) -> list[Path]:
        """Only what we wrote: --cache-dir may be a folder that holds other things."""
        return [path for path in sorted(self.folder.glob("*-*")) if CACHE_ENTRY.fullmatch(path.name)]

    def size(self) -> int:
        files = (file for entry in self.entries() for file in [entry, *entry.rglob("*")])
        return sum(file.stat().st_size for file in files if file.is_file())

    def clear(self) -> None:
        for entry in self.entries():
            with self._locked(entry):
                storage.remove(entry)

    @contextmanager
    def _locked(self, entry: Path) -> Iterator[None]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Tokens give back the user's text.
        lock = filelock.FileLock(entry.with_name(f".{entry.name}.lock"))
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            say(f"Waiting for another process, which is writing {entry}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
