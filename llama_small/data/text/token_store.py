"""A stream of tokens in the cache: one flat file, written a chunk at a time and then memory-mapped."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from llama_small import storage
from llama_small.data.text.chunks import Chunk, encode
from llama_small.reading.documents import Tally
from llama_small.tokenizer.interface import Tokenizer

BLOCK_TOKENS = 1 << 21


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class TokenStore:
    """A finished store."""

    def __init__(self, folder: Path) -> None:
        description = storage.read_json(folder / "store.json")
        self.fingerprint: str = description["fingerprint"]
        self.text_bytes: int = description["text_bytes"]
        self.tally = Tally(**description["tally"])
        self.counts: np.ndarray = np.load(folder / "counts.npy")  # of each piece
        self.file, kind = folder / "tokens.bin", token_type(len(self.counts))
        self.tokens: np.ndarray = np.memmap(self.file, kind, "r") if self.counts.any() else np.empty(0, kind)

    def blocks(self) -> Iterator[np.ndarray]:
        """All tokens in order, in flat memory."""
        return _blocks(self.file, self.tokens.dtype)


class StoreWriter:
    """Builds a store, or goes on after the last file that an interrupted pass finished."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._file, self._type = folder / "tokens.bin", token_type(tokenizer.vocab_size)
        self._stored_bytes, self._text_bytes, self.tally = 0, 0, Tally()
        self.is_finished = False
        if (folder / "progress.json").exists() and self._file.exists():
            saved = storage.read_json(folder / "progress.json")
            if saved["stored_bytes"] <= self._file.stat().st_size:
                self._stored_bytes, self._text_bytes = saved["stored_bytes"], saved["text_bytes"]
                self.tally = Tally(**saved["tally"])
                self.is_finished = (folder / "store.json").exists()

    def write(self, chunks: Iterable[Chunk]) -> None:
        self._folder.mkdir(exist_ok=True)
        (self._folder / "store.json").unlink(missing_ok=True)
        self._file.touch()
        os.truncate(self._file, self._stored_bytes)
        # The next chunk is read while this one is encoded.
        with ThreadPoolExecutor(1) as encoder:
            previous = encoder.submit(lambda: None)
            for chunk in chunks:
                previous.result()
                previous = encoder.submit(self._append, chunk)
            previous.result()
        self._finish()

    def _append(self, chunk: Chunk) -> None:
        self._text_bytes += sum(len(span.text.encode()) for span in chunk.spans)
        with self._file.open("ab") as file:
            self._stored_bytes += file.write(encode(chunk.spans, self._tokenizer).astype(self._type).data)
            if chunk.tally:
                file.flush()
                os.fsync(file.fileno())
                self._saved = {"text_bytes": self._text_bytes, "tally": dataclasses.asdict(chunk.tally)}
                storage.write_json(
                    self._folder / "progress.json", {"stored_bytes": self._stored_bytes, **self._saved}
                )

    def _finish(self) -> None:
        hashed, counts = hashlib.sha256(), np.zeros(self._tokenizer.vocab_size, np.int64)
        for block in _blocks(self._file, self._type):
            hashed.update(block.data)
            counts += np.bincount(block, minlength=len(counts))
        with storage.atomically(self._folder / "counts.npy") as path, path.open("wb") as file:
            np.save(file, counts)
        storage.write_json(
            self._folder / "store.json", {"fingerprint": hashed.hexdigest()[:24], **self._saved}
        )


def _blocks(path: Path, kind: np.dtype) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while len(block := np.fromfile(file, kind, BLOCK_TOKENS)):
            yield block
