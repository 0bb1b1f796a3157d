"""Rows of ids that grow a piece at a time, and the model's logits for what comes next in each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llama_small.generation.kv_cache import Cache
from llama_small.model.llama import Llama

PREFILL_TOKENS = 1024


class Decoder:
    def __init__(self, model: Llama, prompts: Sequence[Sequence[int]]) -> None:
        self._model, self._device, self._context = model, model.frequencies.device, model.architecture.context
        self._cache = Cache(model.architecture, len(prompts), self._device)
        self._windows: list[list[int]] = [[] for _ in prompts]  # what the model sees of each row
        self._uncached: set[int] = set()
        for row, prompt in enumerate(prompts):
            self.restart(row, prompt)

    def restart(self, row: int, prompt: Sequence[int]) -> None:
        self._windows[row] = list(prompt[-self._context :])
        self._uncached.add(row)

    def append(self, row: int, piece: int) -> None:
        """When a row's context is full, its last half is kept."""
        self._windows[row].append(piece)
        if len(self._windows[row]) > self._context:
            self.restart(row, self._windows[row][-max(1, self._context // 2) :])

    def rearrange(self, sources: Sequence[int]) -> None:
        """Row i becomes a copy of row sources[i]. The rows past those are dropped."""
        moved = [row for row, source in enumerate(sources) if row != source]
        self._cache.copy([sources[row] for row in moved], moved)
        self._cache.keep_first(len(sources))
        self._windows = [list(self._windows[source]) for source in sources]
        self._uncached = {row for row, source in enumerate(sources) if source in self._uncached}

    def logits(self) -> Tensor:
        """(rows, pieces). Call it once between appends."""
        if self._uncached:
            self._prefill()
        positions = [len(window) - 1 for window in self._windows]
        tokens, places = self._tensor([[window[-1] for window in self._windows], positions])[:, :, None]
        return self._model.logits(self._model(tokens, places, self._cache.extending(positions))[:, 0])

    def _prefill(self) -> None:
        """Cache all but the last id of each new window, equal windows once, and like lengths together."""
        first_with: dict[tuple[int, ...], int] = {}
        twins = {row: first_with.setdefault(tuple(self._windows[row]), row) for row in sorted(self._uncached)}
        waiting = sorted(first_with.values(), key=lambda row: -len(self._windows[row]))
        while waiting and (length := len(self._windows[waiting[0]]) - 1):
            count = max(1, PREFILL_TOKENS // length)
            rows, waiting = waiting[:count], waiting[count:]
            # Causal attention never looks at the padding, and later pieces overwrite it.
            padded = [(self._windows[row] + [0] * length)[:length] for row in rows]
            self._model(self._tensor(padded), None, self._cache.filling(rows, length))
        copies = [row for row, first in twins.items() if row != first]
        self._cache.copy([twins[row] for row in copies], copies)
        self._uncached.clear()

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, device=self._device)
