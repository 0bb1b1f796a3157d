"""What `prepare` says about a corpus, computed from its tokens a block at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from llama_small.data.hashes import BASE, MODULUS, RunHashes, small_blocks
from llama_small.data.text.corpus import Corpus
from llama_small.data.text.token_store import TokenStore


def describe(corpus: Corpus) -> dict[str, Any]:
    lengths = np.concatenate([np.diff(store.bounds) for store in corpus.training])
    hashes = np.concatenate([block for store in corpus.training for block in _document_hashes(store)])
    hashes.sort()
    text_bytes = sum(store.text_bytes for store in corpus.training)
    tallies = [store.tally for store in corpus.training]
    quantiles = np.quantile(lengths, [0, 0.5, 0.9, 0.99, 1], method="nearest", overwrite_input=True).tolist()
    return {
        "documents": len(lengths),
        "tokens": corpus.tokens,
        "text_bytes": text_bytes,
        "bytes_per_token": text_bytes / corpus.tokens,
        "vocab_size": corpus.tokenizer.vocab_size,
        "document_tokens": dict(zip(["shortest", "median", "p90", "p99", "longest"], quantiles, strict=True)),
        "duplicates": int((hashes[1:] == hashes[:-1]).sum()),
        "left_out": {
            reason: sum(getattr(tally, reason) for tally in tallies)
            for reason in ("empty", "bad", "duplicates", "in_validation", "in_validation_chars")
        },
        "validation_tokens": len(corpus.validation.tokens),
        "validation_bytes": corpus.validation.text_bytes,
        "validation_overlap": corpus.overlap,
        "fingerprints": corpus.fingerprints,
    }


def _document_hashes(store: TokenStore) -> Iterator[np.ndarray]:
    start = finished = 0
    open_hash = 0  # of the document that began in an earlier block
    for block in small_blocks(store.blocks()):
        last = int(np.searchsorted(store.bounds, start + len(block), side="right")) - 1
        edges = np.concatenate([[0], store.bounds[finished + 1 : last + 1] - start, [len(block)]])
        hashes = RunHashes(block).at(edges[:-1], np.diff(edges))
        shift = pow(BASE, start - int(store.bounds[finished]), MODULUS)
        hashes[0] = (open_hash + int(hashes[0]) * shift) % MODULUS
        yield hashes[:-1]
        open_hash = int(hashes[-1])
        finished = last
        start += len(block)
