"""Tokens to rows and rows to batches. A batch is a function of its step and nothing else."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llama_small.data.shuffle import keyed, permute

IGNORED = -100
# Sources take turns in a fixed pattern of this many rows.
MIXING_PERIOD = 10_000


class Batch(NamedTuple):
    inputs: np.ndarray  # (rows, seq_len)
    targets: np.ndarray  # (rows, seq_len), with IGNORED where nothing is scored
    lengths: np.ndarray | None = None  # of each row, if the rows are examples; the rest is padding

    @property
    def tokens(self) -> int:
        return self.inputs.size if self.lengths is None else int(self.lengths.sum())


Batches = Callable[[int], Batch]  # of a step


def row_count(tokens: int, seq_len: int) -> int:
    """Whole rows. Neighbours share a token, so that each one but the first is a target once."""
    return (tokens - 1) // seq_len


def rows_at(tokens: np.ndarray, rows: np.ndarray, seq_len: int) -> Batch:
    """Positions past the end of `tokens` are padding."""
    positions = rows[:, None] * seq_len + np.arange(seq_len + 1)
    windows = np.asarray(tokens.take(positions, mode="clip"), np.int64)
    return Batch(windows[:, :-1], np.where(positions[:, 1:] < len(tokens), windows[:, 1:], IGNORED))


def rows_in_order(blocks: Iterable[np.ndarray], seq_len: int, tokens_at_once: int) -> Iterator[Batch]:
    """Every token of a stream but the first as a target once, in flat memory."""
    rows, pending = np.arange(max(1, tokens_at_once // seq_len)), np.empty(0, np.int64)
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) > len(rows) * seq_len:
            yield rows_at(pending, rows, seq_len)
            pending = pending[len(rows) * seq_len :]
    if len(pending) > 1:
        yield rows_at(pending, rows[: -(-(len(pending) - 1) // seq_len)], seq_len)


def text_batches(
    sources: Sequence[np.ndarray], shares: Sequence[float], seq_len: int, batch_size: int, seed: int
) -> Batches:
    order = RowOrder([row_count(len(tokens), seq_len) for tokens in sources], shares, batch_size, seed)

    def at(step: int) -> Batch:
        (source_of, rows), (inputs, targets) = order.at(step), np.empty((2, batch_size, seq_len), np.int64)
        for source, tokens in enumerate(sources):
            mine = source_of == source
            inputs[mine], targets[mine], _ = rows_at(tokens, rows[mine], seq_len)
        return Batch(inputs, targets)

    return at


class RowOrder:
    """Each source's rows come in a new order in each of its epochs, at its share of the whole."""

    def __init__(self, sizes: Sequence[int], shares: Sequence[float], batch_size: int, seed: int) -> None:
        self._sizes, self._batch_size, self._seed = sizes, batch_size, seed
        self._turns = [max(1, round(share * MIXING_PERIOD)) for share in shares]
        # Each source's turns lie evenly over the period, so that every batch is close to the shares.
        times = np.concatenate([(np.arange(turns) + 0.5) / turns for turns in self._turns])
        order = np.argsort(times, kind="stable")
        self._source_at = np.repeat(np.arange(len(shares)), self._turns)[order]
        self._turn_at = np.concatenate([np.arange(turns) for turns in self._turns])[order]

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row of the step, its source and its number there."""
        period, place = np.divmod(step * self._batch_size + np.arange(self._batch_size), sum(self._turns))
        sources, rows = self._source_at[place], np.empty(self._batch_size, np.int64)
        for source, size in enumerate(self._sizes):
            mine = sources == source
            epoch, index = np.divmod(period[mine] * self._turns[source] + self._turn_at[place[mine]], size)
            rows[mine] = permute(index, size, keyed(self._seed, source, epoch))
        return sources, rows
