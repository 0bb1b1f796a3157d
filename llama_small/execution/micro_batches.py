"""A global batch to one rank's micro-batches. Every rank gets the same number of them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from llama_small.data.batches import IGNORED, Batch
from llama_small.execution.hardware import Hardware
from llama_small.model.attention import Packing

# Packed examples are padded to a multiple of this, which bounds the shapes that kernels are made for.
PACKED_MULTIPLE = 16
# Each size needs a CUDA graph of its own.
GRAPHED_MULTIPLE = 256
GRAPHED_SIZES_PER_DOUBLING = 4

Padding = Callable[[int], list[int]]  # from the examples' tokens to the lengths of unscored examples to add


class MicroBatch(NamedTuple):
    """What the model and the loss get, on the device."""

    inputs: Tensor
    targets: Tensor
    packing: Packing | None = None
    scored: Tensor | None = None  # the tokens that have a target, where the head should skip the others
    dropout_keys: Tensor | None = None
    # The sampled softmax scores only these tokens, and adds an offset to the logit of each.
    candidates: Tensor | None = None
    offsets: Tensor | None = None


class Slice(NamedTuple):
    """A micro-batch's share of the batch, still on the host."""

    inputs: np.ndarray
    targets: np.ndarray
    places: np.ndarray  # a number for each sequence, or each packed token, that no split of the batch changes
    lengths: tuple[int, ...] = ()  # of the examples that lie end to end in the only sequence

    def on_device(self, hardware: Hardware) -> MicroBatch:
        micro_batch = MicroBatch(hardware.to_device(self.inputs), hardware.to_device(self.targets))
        if not self.lengths:
            return micro_batch
        scored = hardware.to_device(np.flatnonzero(self.targets >= 0))
        return micro_batch._replace(packing=Packing.of(self.lengths, hardware.to_device), scored=scored)


def least_padding(tokens: int) -> list[int]:
    spare = -tokens % PACKED_MULTIPLE if tokens else PACKED_MULTIPLE
    return [spare] if spare else []


def padding_for_graphs(tokens: int, seq_len: int) -> list[int]:
    """Up to one of a few sizes. Like any example, each piece has from 1 to `seq_len` tokens."""
    power_of_two = 1 << (max(1, tokens).bit_length() - 1)
    multiple = max(GRAPHED_MULTIPLE, power_of_two // GRAPHED_SIZES_PER_DOUBLING)
    pieces = 2 * math.ceil(multiple / seq_len)
    spare = pieces + -(tokens + pieces) % multiple
    return [(spare + piece) // pieces for piece in range(pieces)]


def my_micro_batches(
    batch: Batch, micro_batch_tokens: int, rank: int, ranks: int, padding: Padding = least_padding
) -> list[Slice]:
    if batch.lengths is None:
        size = max(1, micro_batch_tokens // batch.inputs.shape[1])
        count = ranks * math.ceil(len(batch.inputs) / (size * ranks))
        return [_sequences(batch, number * size + np.arange(size)) for number in range(rank, count, ranks)]

    needed = min(len(batch.lengths), batch.lengths.sum() / micro_batch_tokens)
    groups: list[list[int]] = [[] for _ in range(ranks * math.ceil(needed / ranks))]
    loads = np.zeros(len(groups), np.int64)
    for example in np.argsort(-batch.lengths, kind="stable"):  # The longest first, each into the lightest.
        lightest = loads.argmin()
        groups[lightest].append(int(example))
        loads[lightest] += batch.lengths[example]
    return [_packed(batch, batch.lengths, sorted(examples), padding) for examples in groups[rank::ranks]]


def _sequences(batch: Batch, numbers: np.ndarray) -> Slice:
    """One compiled shape serves the run. Sequences past the batch's end are padding."""
    inputs = batch.inputs.take(numbers, axis=0, mode="clip")
    targets = batch.targets.take(numbers, axis=0, mode="clip")
    return Slice(inputs, np.where(numbers[:, None] < len(batch.inputs), targets, IGNORED), numbers)


def _packed(batch: Batch, lengths: np.ndarray, examples: list[int], padding: Padding) -> Slice:
    used = np.arange(batch.inputs.shape[1]) < lengths[examples, None]
    added = padding(int(used.sum()))
    places = (np.array(examples, np.int64)[:, None] << 32) + np.arange(used.shape[1])

    def end_to_end(values: np.ndarray, filler: int) -> np.ndarray:
        return np.pad(values[used], (0, sum(added)), constant_values=filler)[None]

    return Slice(
        end_to_end(batch.inputs[examples], 0),
        end_to_end(batch.targets[examples], IGNORED),
        end_to_end(places, 0),
        tuple(filter(None, [*lengths[examples].tolist(), *added])),
    )
