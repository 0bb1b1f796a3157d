"""First weights from counts of which token follows which. Counting is far cheaper than learning it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Counts say nothing reliable in more directions than this.
LARGEST_RANK = 128
# A token is taken to have been seen this many times more, followed by nothing in particular.
PRIOR_COUNT = 10
RIDGE = 0.1


class Bigrams:
    """A sparse matrix of how much likelier each token makes each successor, as a logarithm."""

    def __init__(self, pairs: np.ndarray, frequencies: np.ndarray) -> None:
        size = len(frequencies)
        keys, counts = np.unique(pairs[:, 0].astype(np.int64) * size + pairs[:, 1], return_counts=True)
        tokens, successors = np.divmod(keys, size)
        seen = np.bincount(tokens, counts, size)
        expected = (seen[tokens] + PRIOR_COUNT) * frequencies[successors]
        self._tokens = torch.from_numpy(tokens)
        self._successors = torch.from_numpy(successors)
        self._lifts = torch.from_numpy(np.log1p(counts / (2 * expected))).float()
        # Frequent tokens matter more to the loss, but must not crowd out all others.
        self._importance = F.normalize(torch.from_numpy(frequencies).float().sqrt(), p=1, dim=0)
        self.confidence = torch.from_numpy(seen / (seen + PRIOR_COUNT)).float()[:, None]

    def vectors(self, dim: int, generator: torch.Generator) -> Tensor:
        """Vectors of unit variance that are alike for tokens with like successors.

        They span the matrix's leading singular vectors. Subspace iteration finds those without the
        arbitrary signs of an SVD, which could differ between the ranks of a run.
        """
        size = len(self._importance)
        rank = min(dim, size, LARGEST_RANK)
        entries = self._lifts * self._importance[self._successors].sqrt()
        entries /= torch.bincount(self._tokens, entries.square(), size).sqrt()[self._tokens]
        forward = _SparseMatrix(self._tokens, self._successors, entries)
        backward = _SparseMatrix(self._successors, self._tokens, entries * self._importance[self._tokens])

        vectors = self._centred(forward @ torch.randn(size, rank, generator=generator))
        for _ in range(2):
            vectors = self._centred(forward @ torch.linalg.qr(backward @ vectors).Q)
        variances, directions = torch.linalg.eigh(self._covariance(vectors))
        evening = directions * (variances + 1e-4).pow(-0.25) @ directions.T
        spreading = torch.linalg.qr(torch.randn(dim, rank, generator=generator)).Q.T
        return F.rms_norm(vectors @ evening @ spreading, (dim,), eps=1e-6)

    def head(self, embedding: Tensor) -> Tensor:
        """What a head must add to read each token's successors off its embedding, by ridge regression."""
        dim = embedding.size(1)
        hidden = F.rms_norm(embedding, (dim,))
        centred = self._centred(hidden)
        lifts = _SparseMatrix(self._successors, self._tokens, self._lifts * self._importance[self._tokens])
        head: Tensor = (lifts @ centred) @ (self._covariance(centred) + RIDGE * torch.eye(dim)).inverse()
        # The direction that all embeddings share is kept for the tokens' frequencies.
        shared = F.normalize(self._importance @ hidden, dim=0)
        return head.addr_(head @ shared, shared, alpha=-1)

    def _centred(self, vectors: Tensor) -> Tensor:
        return vectors - self._importance @ vectors

    def _covariance(self, centred: Tensor) -> Tensor:
        return centred.T @ (centred * self._importance[:, None])


class _SparseMatrix:
    """Square. Its product sums each row in a fixed order, whatever the number of threads."""

    def __init__(self, rows: Tensor, columns: Tensor, entries: Tensor) -> None:
        self._rows, order = rows.sort(stable=True)
        self._columns = columns[order]
        self._entries = entries[order]

    def __matmul__(self, dense: Tensor) -> Tensor:
        starts = torch.searchsorted(self._rows, torch.arange(len(dense)))
        return F.embedding_bag(
            self._columns, dense.contiguous(), starts, mode="sum", per_sample_weights=self._entries
        )
