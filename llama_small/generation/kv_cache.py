"""Keys and values of the positions seen so far. Each row has a length of its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.model.attention import Attend, attend_causally

SPARE_POSITIONS = 128


class KvCache:
    def __init__(
        self, architecture: Architecture, layers: int, rows: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        # For each layer: (keys or values, row, KV head, position, head_dim).
        shape = (2, rows, architecture.kv_heads, 0, architecture.head_dim)
        self._layers = [torch.zeros(shape, device=device, dtype=dtype) for _ in range(layers)]
        self._context = architecture.context
        self._device = device

    def filling(self, rows: Sequence[int], length: int) -> list[Attend]:
        """For a pass over the first `length` positions of these rows."""
        self._make_room(length)
        index = torch.tensor(rows, device=self._device)

        def attend(layer: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            layer[:, index, :, :length] = torch.stack([k, v])
            return attend_causally(q, k, v)

        return [partial(attend, layer) for layer in self._layers]

    def extending(self, positions: Sequence[int]) -> list[Attend]:
        """For a pass over one new position in each row."""
        length = max(positions) + 1
        self._make_room(length)
        place: Any = (..., length - 1, slice(None))
        mask = None
        if min(positions) < max(positions):
            rows, places = torch.tensor([range(len(positions)), positions], device=self._device)
            is_later = torch.arange(length, device=self._device) > places.view(-1, 1, 1, 1)
            place = (rows, slice(None), places)
            mask = torch.where(is_later, -torch.inf, 0).to(self._layers[0].dtype)
        return [partial(_attend_next, layer, length, place, mask) for layer in self._layers]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if sources:
            for layer in self._layers:
                layer[:, targets] = layer[:, sources]

    def keep_first(self, rows: int) -> None:
        self._layers = [layer[:, :rows] for layer in self._layers]

    def _make_room(self, length: int) -> None:
        if (room := self._layers[0].size(3)) < length:
            more = min(self._context, length + max(SPARE_POSITIONS, length // 4)) - room
            for index, layer in enumerate(self._layers):
                # Not F.pad, which corrupts five-dimensional tensors on MPS.
                spare = layer.new_zeros(*layer.shape[:3], more, layer.size(4))
                self._layers[index] = torch.cat([layer, spare], dim=3)


def _attend_next(
    layer: Tensor, length: int, place: Any, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    keys, values = layer.narrow(3, 0, length).unbind()
    keys[place] = k.squeeze(2)
    values[place] = v.squeeze(2)
    # The queries that share a KV head pass for its positions, so the keys are read once.
    grouped = q.reshape(*keys.shape[:2], -1, q.size(-1))
    return F.scaled_dot_product_attention(grouped, keys, values, mask).reshape(q.shape)
