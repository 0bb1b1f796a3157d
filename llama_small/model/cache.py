"""Keys and values of the positions seen so far. Each row has a length of its own."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.model.layers import Attend, attend_causally

SPARE_POSITIONS = 128


class Cache:
    def __init__(
        self, architecture: Architecture, rows: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # For each layer: (keys or values, row, KV head, position, head_dim).
        shape = (2, rows, architecture.kv_heads, 0, architecture.head_dim)
        self._layers = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(architecture.layers)]
        self._context, self._device = architecture.context, device

    def filling(self, rows: Sequence[int], length: int) -> list[Attend]:
        """For a pass over the first `length` positions of these rows."""
        self._make_room(length)
        index = torch.tensor(rows, device=self._device)

        def attend(layer: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            layer[:, index, :, :length] = torch.stack([k, v]).to(layer.dtype)
            return attend_causally(q, k, v)

        return [partial(attend, layer) for layer in self._layers]

    def extending(self, positions: Sequence[int]) -> list[Attend]:
        """For a pass over one new position in each row."""
        length = max(positions) + 1
        self._make_room(length)
        rows: slice | Tensor = slice(None)
        places: int | Tensor = length - 1
        visible = None
        if min(positions) + 1 < length:
            rows = torch.arange(len(positions), device=self._device)
            places = torch.tensor(positions, device=self._device)
            visible = torch.arange(length, device=self._device) <= places.view(-1, 1, 1, 1)

        def attend(layer: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = layer[:, :, :, :length]
            keys[rows, :, places], values[rows, :, places] = k[:, :, 0], v[:, :, 0]
            # The queries that share a KV head pass for its positions, so the keys are read once.
            grouped = q.reshape(len(q), keys.size(1), -1, q.size(-1))
            return F.scaled_dot_product_attention(grouped, keys, values, visible).reshape(q.shape)

        return [partial(attend, layer) for layer in self._layers]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for layer in self._layers if sources else ():
            layer[:, targets] = layer[:, sources]

    def keep_first(self, rows: int) -> None:
        self._layers = [layer[:, :rows] for layer in self._layers]

    def _make_room(self, length: int) -> None:
        if (room := self._layers[0].size(3)) < length:
            more = min(self._context, length + max(SPARE_POSITIONS, length // 4)) - room
            for index, layer in enumerate(self._layers):
                self._layers[index] = F.pad(layer, (0, 0, 0, more))
