"""Tokens to rows and rows to batches. A batch is a function of its step and nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llama_small.data.shuffle import keyed, permute

IGNORED = -100
# Sources take turns in a fixed pattern of this many rows.
MIXING_PERIOD = 10_000


class Batch(NamedTuple):
    inputs: np.ndarray  # (rows, seq_len)
    targets: np.ndarray  # (rows, seq_len), with IGNORED where nothing is scored


def row_count(tokens: int, seq_len: int) -> int:
    """Whole rows. Neighbours share a token, so that each one but the first is a target once."""
    return (tokens - 1) // seq_len


def rows_at(tokens: np.ndarray, rows: np.ndarray, seq_len: int) -> Batch:
    """Positions past the end of `tokens` are padding."""
    positions = rows[:, None] * seq_len + np.arange(seq_len + 1)
    windows = np.asarray(tokens.take(positions, mode="clip"), np.int64)
    return Batch(windows[:, :-1], np.where(positions[:, 1:] < len(tokens), windows[:, 1:], IGNORED))


class TrainingBatches:
    """Each source's rows come in a new order in each of its epochs, at its share of the whole."""

    def __init__(
        self, sources: Sequence[np.ndarray], shares: Sequence[float], seq_len: int, batch_size: int, seed: int
    ) -> None:
        self._sources, self._seq_len, self._batch_size, self._seed = sources, seq_len, batch_size, seed
        self._turns = [max(1, round(share * MIXING_PERIOD)) for share in shares]
        # Each source's turns lie evenly over the period, so that every batch is close to the shares.
        times = np.concatenate([(np.arange(turns) + 0.5) / turns for turns in self._turns])
        order = np.argsort(times, kind="stable")
        self._source_at = np.repeat(np.arange(len(shares)), self._turns)[order]
        self._turn_at = np.concatenate([np.arange(turns) for turns in self._turns])[order]

    def at(self, step: int) -> Batch:
        period, place = np.divmod(step * self._batch_size + np.arange(self._batch_size), sum(self._turns))
        batch = Batch(*np.empty((2, self._batch_size, self._seq_len), np.int64))
        for source, tokens in enumerate(self._sources):
            mine = self._source_at[place] == source
            size = row_count(len(tokens), self._seq_len)
            epoch, index = np.divmod(period[mine] * self._turns[source] + self._turn_at[place[mine]], size)
            rows = permute(index, size, keyed(self._seed, source, epoch))
            batch.inputs[mine], batch.targets[mine] = rows_at(tokens, rows, self._seq_len)
        return batch
