"""Tokens to sequences and sequences to batches. A batch is a function of its step and nothing else."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llama_small.data.epochs import Epochs, Tokens
from llama_small.data.shuffle import keyed, permute

IGNORED = -100
# Sources take turns in a fixed pattern of this many sequences.
MIXING_PERIOD = 10_000


class Batch(NamedTuple):
    inputs: np.ndarray  # (sequences, seq_len)
    targets: np.ndarray  # (sequences, seq_len), with IGNORED where nothing is scored
    lengths: np.ndarray | None = None  # of each sequence, if they are examples; the rest is padding

    @property
    def tokens(self) -> int:
        return self.inputs.size if self.lengths is None else int(self.lengths.sum())


Batches = Callable[[int], Batch]  # of a step


def sequence_count(tokens: int, seq_len: int) -> int:
    """Whole sequences. Neighbours share a token, so that each one but the first is a target once."""
    return (tokens - 1) // seq_len


def sequences_in_order(blocks: Iterable[np.ndarray], seq_len: int, tokens_at_once: int) -> Iterator[Batch]:
    """Every token of a stream but the first as a target once, in flat memory."""
    sequences = max(1, tokens_at_once // seq_len)
    pending = np.empty(0, np.int64)
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) > sequences * seq_len:
            yield _first_sequences(pending, sequences, seq_len)
            pending = pending[sequences * seq_len :]
    if len(pending) > 1:
        yield _first_sequences(pending, -(-(len(pending) - 1) // seq_len), seq_len)


def _first_sequences(tokens: np.ndarray, count: int, seq_len: int) -> Batch:
    """Positions past the end of `tokens` are padding."""
    positions = np.arange(count)[:, None] * seq_len + np.arange(seq_len + 1)
    windows = np.asarray(tokens.take(positions, mode="clip"), np.int64)
    return Batch(windows[:, :-1], np.where(positions[:, 1:] < len(tokens), windows[:, 1:], IGNORED))


def text_batches(
    sources: Sequence[Tokens], shares: Sequence[float], seq_len: int, batch_size: int, seed: int
) -> Batches:
    sizes = [sequence_count(len(tokens.ids), seq_len) for tokens in sources]
    order = SequenceOrder(sizes, shares, batch_size, seed)
    epochs = [Epochs(tokens, keyed(source, seed)) for source, tokens in enumerate(sources)]

    def at(step: int) -> Batch:
        source_of, epoch_of, sequences = order.with_epochs(step)
        windows = np.empty((batch_size, seq_len + 1), np.int64)
        for source, epoch in sorted(set(zip(source_of.tolist(), epoch_of.tolist(), strict=True))):
            mine = (source_of == source) & (epoch_of == epoch)
            windows[mine] = epochs[source].read(epoch, sequences[mine] * seq_len, seq_len + 1)
        return Batch(windows[:, :-1].copy(), windows[:, 1:].copy())

    return at


class SequenceOrder:
    """Each source's sequences or examples come in a new order in each of its epochs, at its share."""

    def __init__(self, sizes: Sequence[int], shares: Sequence[float], batch_size: int, seed: int) -> None:
        self._sizes = sizes
        self._batch_size = batch_size
        self._seed = seed
        self._turns = [max(1, round(share * MIXING_PERIOD)) if share else 0 for share in shares]
        # Each source's turns lie evenly over the period, so that every batch is close to the shares.
        times = np.concatenate([(np.arange(turns) + 0.5) / turns for turns in self._turns])
        order = np.argsort(times, kind="stable")
        self._source_at = np.repeat(np.arange(len(shares)), self._turns)[order]
        self._turn_at = np.concatenate([np.arange(turns) for turns in self._turns])[order]

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """For each sequence of the step, its source and its number there."""
        sources, _, numbers = self.with_epochs(step)
        return sources, numbers

    def with_epochs(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each sequence of the step, its source, that source's epoch, and its number there."""
        period, place = np.divmod(step * self._batch_size + np.arange(self._batch_size), sum(self._turns))
        sources = self._source_at[place]
        epochs, numbers = np.empty((2, self._batch_size), np.int64)
        for source in set(sources.tolist()):
            mine = sources == source
            drawn = period[mine] * self._turns[source] + self._turn_at[place[mine]]
            epochs[mine], index = np.divmod(drawn, self._sizes[source])
            numbers[mine] = permute(index, self._sizes[source], keyed(self._seed, source, epochs[mine]))
        return sources, epochs, numbers
