"""A stream of tokens in the cache: one flat file, written a chunk at a time and then memory-mapped."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from llama_small.data.epochs import Tokens
from llama_small.data.text.chunks import Chunk, encode_with_bounds
from llama_small.data.token_cache import Draft, Entry, Facts
from llama_small.reading.documents import Tally
from llama_small.tokenizer.interface import Tokenizer

TOKENS = "tokens.bin"
BOUNDS = "bounds.bin"
COUNTS = "counts.bin"
CHUNKS_AT_ONCE = 2


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class TokenStore:
    """A finished store."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.file = entry.folder / TOKENS
        self.fingerprint: str = entry.facts["fingerprint"]
        self.text_bytes: int = entry.facts["text_bytes"]
        self.tally = Tally(**entry.facts["tally"])
        self.counts = entry.array(COUNTS, "<i8")  # of each token of the vocabulary
        self.tokens = entry.array(TOKENS, token_type(len(self.counts)))
        self.bounds = entry.array(BOUNDS, "<i8")  # document i is tokens[bounds[i] : bounds[i + 1]]

    def blocks(self) -> Iterator[np.ndarray]:
        """All tokens in order, in flat memory."""
        return self._entry.blocks(TOKENS, self.tokens.dtype)


class StoreWriter:
    """Builds a store, or goes on after the last file that an interrupted attempt finished."""

    def __init__(self, draft: Draft, tokenizer: Tokenizer) -> None:
        self._draft = draft
        self._tokenizer = tokenizer
        self._type = token_type(tokenizer.vocab_size)
        self._tokens: int = draft.facts.get("tokens", 0)
        self._text_bytes: int = draft.facts.get("text_bytes", 0)
        if not draft.facts:
            draft.append(BOUNDS, np.zeros(1, "<i8"))

    @property
    def tally(self) -> Tally:
        """As of the last save."""
        return Tally(**self._draft.facts.get("tally", {}))

    def write(self, chunks: Iterable[Chunk]) -> Facts:
        # A tokenizer keeps all cores busy only for part of a chunk's time, so two chunks overlap.
        with ThreadPoolExecutor(CHUNKS_AT_ONCE) as encoders:
            pending: deque[tuple[Chunk, Future[Tokens]]] = deque()
            for chunk in chunks:
                pending.append((chunk, encoders.submit(encode_with_bounds, chunk.spans, self._tokenizer)))
                if len(pending) > CHUNKS_AT_ONCE:
                    self._append(*pending.popleft())
            while pending:
                self._append(*pending.popleft())
        return self._finish()

    def _append(self, chunk: Chunk, encoded: Future[Tokens]) -> None:
        ids, bounds = encoded.result()
        self._draft.append(TOKENS, ids.astype(self._type))
        self._draft.append(BOUNDS, (self._tokens + bounds[1:]).astype("<i8"))
        self._tokens += len(ids)
        self._text_bytes += sum(len(span.text.encode()) for span in chunk.spans)
        if chunk.tally:
            tally = dataclasses.asdict(chunk.tally)
            self._draft.save({"tokens": self._tokens, "text_bytes": self._text_bytes, "tally": tally})

    def _finish(self) -> Facts:
        hashed = hashlib.sha256()
        counts = np.zeros(self._tokenizer.vocab_size, "<i8")
        for block in self._draft.saved().blocks(TOKENS, self._type):
            hashed.update(block.data)
            counts += np.bincount(block, minlength=len(counts))
        self._draft.append(COUNTS, counts)
        return self._draft.facts | {"fingerprint": hashed.hexdigest()[:24]}
