"""A keyed permutation that takes no memory: a Feistel network, walked until it lands in range."""

import numpy as np

ROUNDS = 6


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's step on an array of uint64: each output bit depends on every input bit."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


def keyed(*parts: int | np.ndarray) -> np.ndarray:
    """A uint64 hash of `parts`, broadcast against each other."""
    key = np.zeros(1, np.uint64)
    for part in parts:
        key = mix(key ^ np.asarray(part).astype(np.uint64))
    return key


def permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each index lands in the permutation of range(size) that its key selects."""
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = keyed(np.broadcast_to(keys, indices.shape), np.arange(ROUNDS)[:, None])
    positions, walking = indices.astype(np.uint64), np.arange(len(indices))
    while len(walking):
        left, right = positions[walking] >> half_bits, positions[walking] & mask
        for key in round_keys[:, walking]:
            left, right = right, (left + mix(right ^ key)) & mask
        positions[walking] = left << half_bits | right
        walking = walking[positions[walking] >= size]
    return positions.astype(np.int64)
