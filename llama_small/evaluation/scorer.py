"""The surprisal of each token of many texts, each of which may follow a context."""

import re
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.config.execution_settings import ExecutionSettings
from llama_small.console import Progress, say
from llama_small.errors import UserError
from llama_small.evaluation.prefix_trees import (
    Tree,
    Window,
    ancestor_mask,
    batches_of,
    common_length,
    prefix_trees,
)
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.execution.memory import out_of_memory_named
from llama_small.generation.matmuls import Product, product_of_many_rows
from llama_small.generation.text_stream import TextStream
from llama_small.model.argmax import best_tokens
from llama_small.model.building import fill
from llama_small.model.fused_loss import chunk_logits
from llama_small.model.llama import EMBEDDING, HEAD, Llama
from llama_small.model_io.stored_model import StoredModel

# In bf16. In fp32, half as many fill the same caches.
MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 1 << 15}
TEXTS_SORTED_AT_ONCE = 2048
MEMORY_ADVICE = "Use shorter texts, a smaller model, or another --device."
LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")

Encoded = tuple[list[int], list[int]]  # the ids before a text, and its own


@dataclass(frozen=True)
class TextScore:
    logprob: float  # in nats
    tokens: list[str]  # each one's text; a character of several tokens belongs to the last of them
    surprisals: list[float]  # of each token, in nats


class Scored(NamedTuple):
    before: list[int]  # the start token and the context
    ids: list[int]
    surprisals: list[float]
    is_greedy: bool  # whether every token was the model's first guess


class _Guesses(NamedTuple):
    surprisals: list[float]
    is_greedy: bool


class Scorer:
    def __init__(self, stored: StoredModel, execution: ExecutionSettings) -> None:
        self.tokenizer = stored.tokenizer
        self._name = stored.name
        self._context = stored.architecture.context
        # Trees and padding rely on what only the plain model promises.
        self._is_plain = stored.is_plain
        model = stored.model()
        # Rounding decides close calls, so weights are not rounded further unless that was asked for.
        if execution.precision == "auto" and next(model.parameters()).dtype != torch.bfloat16:
            execution = replace(execution, precision="fp32")
        device = torch.device(choose_device(execution.device))
        self._hardware = prepare_hardware(replace(execution, compile=False), device)
        cast_products(model, self._hardware.dtype if stored.is_plain else torch.float32, but=[HEAD])
        with out_of_memory_named(MEMORY_ADVICE):
            self._model = model.to(device)
        self._logits: Product = model.logits
        if stored.is_plain:
            self._logits = product_of_many_rows(model.head_layer.weight)
            for layer in model.layers.modules():
                if isinstance(layer, torch.nn.Linear):
                    layer.forward = product_of_many_rows(layer.weight)  # type: ignore[assignment]

    def score(self, continuations: Sequence[tuple[str, str]]) -> Generator[Scored, None, None]:
        """Of each (context, text), in order. The context may be empty."""
        has_told = False
        with closing(Progress("Text", len(continuations), "")) as progress:
            for start in range(0, len(continuations), TEXTS_SORTED_AT_ONCE):
                encoded = self._encode(continuations[start : start + TEXTS_SORTED_AT_ONCE])
                most_inputs = max(len(before) + len(ids) - 1 for before, ids in encoded)
                if most_inputs > self._context and not has_told:
                    say(f"The context of {self._context:,} tokens slides along texts that are longer.")
                    has_told = True
                yield from self._score_ids(encoded, progress)

    def spelled(self, scored: Scored) -> TextScore:
        stream = TextStream(self.tokenizer, scored.before, stops=())
        return TextScore(-sum(scored.surprisals, 0.0), list(map(stream.add, scored.ids)), scored.surprisals)

    def _encode(self, continuations: Sequence[tuple[str, str]]) -> list[Encoded]:
        """A token that joins context and text is the text's."""
        tokenizer = self.tokenizer
        contexts = list(dict.fromkeys(context for context, _ in continuations))
        context_ids = dict(zip(contexts, tokenizer.encode_batch(contexts), strict=True))
        wholes = tokenizer.encode_batch([context + text for context, text in continuations])
        encoded = []
        for (context, _), whole in zip(continuations, wholes, strict=True):
            ids = whole.tolist()
            start = common_length(context_ids[context].tolist(), ids)
            encoded.append(([*tokenizer.opening, *ids[:start]] or [tokenizer.bos_id], ids[start:]))
        return encoded

    def _score_ids(self, encoded: list[Encoded], progress: Progress) -> Iterator[Scored]:
        windows = [windows_of(before, ids, self._context) for before, ids in encoded]
        texts_ending_in = Counter(of_text[-1] for of_text in windows if of_text)
        trees = prefix_trees(chain.from_iterable(windows), may_share=self._is_plain)
        batch_tokens = MICRO_BATCH_TOKENS[self._hardware.device.type] * 2 // self._hardware.dtype.itemsize
        guesses: dict[Window, _Guesses] = {}
        for batch in batches_of(trees, batch_tokens, may_pad=self._is_plain):
            new = self._guess(batch)
            guesses |= new
            progress.advance(sum(texts_ending_in[window] for window in new))
        for (before, ids), of_text in zip(encoded, windows, strict=True):
            surprisals = [one for window in of_text for one in guesses[window].surprisals]
            yield Scored(before, ids, surprisals, all(guesses[window].is_greedy for window in of_text))

    @out_of_memory_named(MEMORY_ADVICE)
    @torch.inference_mode()
    def _guess(self, trees: list[Tree]) -> dict[Window, _Guesses]:
        self._hardware.set_rounding()  # Generating or training may have changed it.
        predictors: list[int] = []
        targets: list[int] = []
        places = {}
        for number, tree in enumerate(trees):
            offset = number * len(trees[0])
            for window, indices in tree.predictors.items():
                places[window] = slice(len(targets), len(targets) + len(indices))
                predictors += [offset + index for index in indices]
                targets += window.targets
        surprisals, are_first = self._head(self._hidden(trees), *self._tensor([predictors, targets]))
        return {
            window: _Guesses(surprisals[place], all(are_first[place])) for window, place in places.items()
        }

    def _hidden(self, trees: list[Tree]) -> Tensor:
        """The head's input for every token of the trees, which are padded to the first one's size."""
        paddings = [[0] * (len(trees[0]) - len(tree)) for tree in trees]
        tokens = self._tensor([tree.tokens + padding for tree, padding in zip(trees, paddings, strict=True)])
        with self._hardware.autocast():
            if not any(tree.has_branches for tree in trees):
                return self._model(tokens).flatten(0, 1)
            positions = self._tensor(
                [tree.positions + padding for tree, padding in zip(trees, paddings, strict=True)]
            )
            mask = ancestor_mask(positions)
            attend = partial(F.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
            return self._model(tokens, positions, [attend] * len(self._model.layers)).flatten(0, 1)

    def _head(self, hidden: Tensor, predictors: Tensor, targets: Tensor) -> tuple[list[float], list[bool]]:
        """Each target's surprisal, and whether it is the first guess. Logits are made only where needed."""
        needed, sources = predictors.unique(return_inverse=True)
        surprisals = torch.empty_like(targets, dtype=torch.float32)
        are_first = torch.empty_like(targets, dtype=torch.bool)
        # That limit is for bf16, and these logits are fp32.
        count = max(1, chunk_logits(hidden.device) // 2 // self._model.architecture.vocab_size)
        for start in range(0, len(needed), count):
            logits = self._logits(hidden[needed[start : start + count]].float())
            is_here = (start <= sources) & (sources < start + count)
            rows = sources[is_here] - start
            are_first[is_here] = best_tokens(logits)[rows] == targets[is_here]
            # In place, since a second tensor of this size would not stay in a CPU's cache.
            surprisals[is_here] = -torch.log_softmax(logits, -1, out=logits)[rows, targets[is_here]]
        if surprisals.isnan().any():
            raise not_finite(self._name, self._hardware.dtype)
        return surprisals.tolist(), are_first.tolist()

    def _tensor(self, values: list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self._hardware.device)


def with_contexts(texts: Iterable[str], context: str | Iterable[str]) -> list[tuple[str, str]]:
    """What a user passed, checked, as `Scorer.score` takes it."""
    listed = [texts] if isinstance(texts, str) else list(texts)
    contexts = [context] * len(listed) if isinstance(context, str) else list(context)
    if len(contexts) != len(listed):
        raise UserError(f"{len(contexts):,} contexts for {len(listed):,} texts. Give one, or one for each.")
    for name, values in {"texts": listed, "context": contexts}.items():
        for index, value in enumerate(values):
            if not isinstance(value, str) or LONE_SURROGATE.search(value):
                raise UserError(f"{name}[{index}] must be text, and is {value!a:.60}.")
    return list(zip(contexts, listed, strict=True))


def windows_of(before: list[int], ids: list[int], context: int) -> list[Window]:
    """Each of `ids` is a target once. Past the first `context` tokens, it sees at least half that many."""
    whole = (*before, *ids)
    windows = []
    start = len(before)
    while start < len(whole):
        end = min(len(whole), max(context + 1, start + (context + 1) // 2))
        windows.append(Window(whole[max(0, end - 1 - context) : end - 1], whole[start:end]))
        start = end
    return windows


def not_finite(name: str, dtype: torch.dtype) -> UserError:
    if dtype == torch.float16:
        return UserError(f"the values of {name} are too large for fp16. Pass --precision fp32.")
    return UserError(f"{name} gives scores that are not numbers. If its run diverged, take an earlier model.")


def cast_products(model: Llama, dtype: torch.dtype, but: Collection[str] = ()) -> None:
    """The matrices that are multiplied go to `dtype`, which spares autocast the work. All else is fp32."""
    for name, weight in model.named_parameters():
        is_product = weight.ndim == 2 and name != EMBEDDING and name not in but
        fill(model, {name: weight.detach().to(dtype if is_product else torch.float32)})
