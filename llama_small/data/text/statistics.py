"""What `prepare` says about a corpus, computed from its tokens a block at a time."""

import hashlib
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from llama_small.data.shuffle import mix
from llama_small.data.text.corpus import Corpus
from llama_small.data.text.token_store import TokenStore

OVERLAP_TOKENS = 16  # a power of two
FILTER_BITS = 24


def describe(corpus: Corpus) -> dict[str, Any]:
    lengths, digests = array("q"), array("Q")
    for store in corpus.training:
        for length, hashed in _documents(store, corpus.tokenizer.eos_id):
            lengths.append(length)
            digests.append(hashed)
    text_bytes = sum(store.text_bytes for store in corpus.training)
    tallies = [store.tally for store in corpus.training]
    quantiles = np.quantile(lengths, [0, 0.5, 0.9, 0.99, 1], method="nearest").tolist()
    return {
        "documents": len(lengths),
        "tokens": corpus.tokens,
        "text_bytes": text_bytes,
        "bytes_per_token": text_bytes / corpus.tokens,
        "vocab_size": corpus.tokenizer.vocab_size,
        "document_tokens": dict(zip(["shortest", "median", "p90", "p99", "longest"], quantiles, strict=True)),
        "duplicates": len(digests) - len(np.unique(digests)),
        "left_out": {
            reason: sum(getattr(tally, reason) for tally in tallies)
            for reason in ("empty", "bad", "duplicates", "in_validation")
        },
        "validation_tokens": len(corpus.validation.tokens),
        "validation_bytes": corpus.validation.text_bytes,
        "validation_overlap": _overlap(corpus),
        "fingerprints": corpus.fingerprints,
    }


def _documents(store: TokenStore, eos_id: int) -> Iterator[tuple[int, int]]:
    """The length and the hash of each document."""
    hashed, length = hashlib.sha256(), 0
    for block in store.blocks():
        *finished, unfinished = np.split(block, np.flatnonzero(block == eos_id) + 1)
        for end in finished:
            hashed.update(end.data)
            if length + len(end) > 1:  # A tokenizer without a start piece opens with the end piece.
                yield length + len(end), int.from_bytes(hashed.digest()[:8])
            hashed, length = hashlib.sha256(), 0
        hashed.update(unfinished.data)
        length += len(unfinished)


def _overlap(corpus: Corpus) -> float:
    """The share of the validation chunk's runs of OVERLAP_TOKENS tokens that also occur in training."""
    runs, repeats = np.unique(np.concatenate([*_run_hashes(corpus.validation)]), return_counts=True)
    # A table of the hashes' top bits spares nearly all training runs the binary search.
    shift, may_match = np.uint64(64 - FILTER_BITS), np.zeros(1 << FILTER_BITS, bool)
    may_match[runs >> shift] = True
    occurs = np.zeros(len(runs), bool)
    for store in corpus.training:
        for hashes in _run_hashes(store):
            suspects = hashes[may_match[(hashes >> shift).view(np.int64)]]
            places = np.searchsorted(runs, suspects).clip(max=len(runs) - 1)
            occurs[places[runs[places] == suspects]] = True
    return float(repeats[occurs].sum() / max(1, repeats.sum()))


def _run_hashes(store: TokenStore) -> Iterator[np.ndarray]:
    piece_hashes, tail = mix(np.arange(len(store.counts), dtype=np.uint64)), store.tokens[:0]
    for block in store.blocks():
        for part in np.array_split(block, 1 + len(block) // (1 << 16)):  # Small enough for the CPU's cache.
            tokens = np.concatenate([tail, part])
            hashes, width, tail = piece_hashes[tokens], 1, tokens[1 - OVERLAP_TOKENS :]
            while width < OVERLAP_TOKENS:
                hashes = hashes[:-width] * (piece_hashes[width] | np.uint64(1)) + hashes[width:]
                width = 2 * width
            yield hashes
