"""A global batch to one rank's passes. Every rank makes the same number of them."""

import math
from typing import NamedTuple

import numpy as np

from llama_small.data.batches import IGNORED, Batch

# Packed passes are padded to a multiple of this, which bounds the shapes that kernels are made for.
PACKED_MULTIPLE = 16


class Pass(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    places: np.ndarray  # a number for each row, or each packed token, that no split of the batch changes
    lengths: tuple[int, ...] = ()  # of the examples that lie end to end in the only row


def my_passes(batch: Batch, pass_tokens: int, rank: int, ranks: int) -> list[Pass]:
    if batch.lengths is None:
        size = max(1, pass_tokens // batch.inputs.shape[1])
        starts = range(
            rank * size, math.ceil(len(batch.inputs) / (size * ranks)) * size * ranks, size * ranks
        )
        return [_equal_rows(batch, start + np.arange(size)) for start in starts]
    count = ranks * math.ceil(min(len(batch.lengths), batch.lengths.sum() / pass_tokens) / ranks)
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = np.zeros(count, np.int64)
    for row in np.argsort(-batch.lengths, kind="stable"):  # The longest first, each into the lightest pass.
        groups[lightest := loads.argmin()].append(int(row))
        loads[lightest] += batch.lengths[row]
    return [_packed(batch, batch.lengths, sorted(rows)) for rows in groups[rank::ranks]]


def _equal_rows(batch: Batch, rows: np.ndarray) -> Pass:
    """One compiled shape serves the run. Rows past the batch's end are padding."""
    inputs, targets = (array.take(rows, axis=0, mode="clip") for array in (batch.inputs, batch.targets))
    return Pass(inputs, np.where(rows[:, None] < len(batch.inputs), targets, IGNORED), rows)


def _packed(batch: Batch, lengths: np.ndarray, rows: list[int]) -> Pass:
    used = np.arange(batch.inputs.shape[1]) < lengths[rows, None]
    padding = -int(used.sum()) % PACKED_MULTIPLE if rows else PACKED_MULTIPLE
    places = (np.array(rows, np.int64)[:, None] << 32) + np.arange(used.shape[1])

    def in_one_row(values: np.ndarray, filler: int) -> np.ndarray:
        return np.pad(values[used], (0, padding), constant_values=filler)[None]

    return Pass(
        in_one_row(batch.inputs[rows], 0),
        in_one_row(batch.targets[rows], IGNORED),
        in_one_row(places, 0),
        tuple(filter(None, [*lengths[rows].tolist(), padding])),
    )
