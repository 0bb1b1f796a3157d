"""Sequences of ids that grow a token at a time, and the model's logits for what comes next in each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llama_small.generation.fused_decoder import FusedLlama
from llama_small.generation.kv_cache import KvCache
from llama_small.model.llama import Llama
from llama_small.model.probes import agree, probe_tokens

PREFILL_TOKENS = 1024
LONGEST_PROBE = 2048


class Predictor(NamedTuple):
    """A model, and whether a KV cache gives what its whole forward pass does."""

    model: Llama | FusedLlama
    uses_cache: bool = True


@torch.inference_mode()
def checked_predictor(model: Llama) -> Predictor:
    """For a model that may be no plain LLaMA. Its tokens may reach each other past the cache."""
    prompt = probe_tokens(model.eval(), LONGEST_PROBE)[0].tolist()
    whole = Decoder(Predictor(model, uses_cache=False), [prompt]).logits()
    try:
        return Predictor(model, uses_cache=agree(Decoder(Predictor(model), [prompt]).logits(), whole))
    except Exception:  # It attends with other shapes than the cache has, or its forward takes only tokens.
        return Predictor(model, uses_cache=False)


class Decoder:
    def __init__(self, predictor: Predictor, prompts: Sequence[Sequence[int]]) -> None:
        self._model, self._uses_cache = predictor
        architecture = self._model.architecture
        self._device = self._model.frequencies.device
        self._context = architecture.context
        layers = len(self._model.layers) if isinstance(self._model, Llama) else architecture.layers
        dtype = torch.float32 if isinstance(self._model, Llama) else self._model.attention_dtype
        self._cache = KvCache(architecture, layers, len(prompts), self._device, dtype)
        self._windows: list[list[int]] = [[] for _ in prompts]  # what the model sees of each sequence
        self._uncached: set[int] = set()
        for row, prompt in enumerate(prompts):
            self.restart(row, prompt)

    def restart(self, row: int, prompt: Sequence[int]) -> None:
        self._windows[row] = list(prompt[-self._context :])
        self._uncached.add(row)

    def append(self, row: int, token: int) -> None:
        """When a sequence's context is full, its last half is kept."""
        self._windows[row].append(token)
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
        """(rows, vocabulary). Call it once between appends."""
        model = self._model
        if isinstance(model, Llama) and not self._uses_cache:
            return model.logits(torch.cat([model(self._tensor([window]))[:, -1] for window in self._windows]))
        if self._uncached:
            self._prefill()
        last_tokens = [window[-1] for window in self._windows]
        positions = [len(window) - 1 for window in self._windows]
        tokens, places = self._tensor([last_tokens, positions])[:, :, None]
        return model.logits(model(tokens, places, self._cache.extending(positions))[:, 0])

    def _prefill(self) -> None:
        """Cache all but the last id of each new window, equal windows once, and like lengths together."""
        first_with: dict[tuple[int, ...], int] = {}
        twins = {row: first_with.setdefault(tuple(self._windows[row]), row) for row in sorted(self._uncached)}
        waiting = sorted(first_with.values(), key=lambda row: -len(self._windows[row]))
        while waiting and (length := len(self._windows[waiting[0]]) - 1):
            count = max(1, PREFILL_TOKENS // length)
            rows = waiting[:count]
            waiting = waiting[count:]
            # Causal attention never looks at the padding, and later tokens overwrite it.
            padded = [(self._windows[row] + [0] * length)[:length] for row in rows]
            self._model(self._tensor(padded), None, self._cache.filling(rows, length))
        copies = [row for row, first in twins.items() if row != first]
        self._cache.copy([twins[row] for row in copies], copies)
        self._uncached.clear()

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, device=self._device)
