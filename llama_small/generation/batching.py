"""Continuing many prompts at once. A row that ends gives its place to the next prompt."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

import torch

from llama_small.config.generation_settings import GenerationSettings
from llama_small.generation.beams import beam_search
from llama_small.generation.decoder import Decoder, Predictor
from llama_small.generation.sampling import choose, penalize_
from llama_small.generation.text_stream import TextStream
from llama_small.tokenizer.interface import Tokenizer

Ending = Literal["end", "stop", "length"]  # the model's end token, a stop text, or --max-new-tokens


class Update(NamedTuple):
    """One more token of a completion."""

    number: int  # of the completion: the prompt's times --num-samples, plus the sample's
    token: int
    text: str
    ending: Ending | None


class _Row:
    def __init__(
        self, number: int, prompt: list[int], tokenizer: Tokenizer, settings: GenerationSettings
    ) -> None:
        self.number = number
        self.ids = list(prompt)
        self._room = settings.max_new_tokens
        self._stop_ids = tokenizer.stop_ids
        self._text = TextStream(tokenizer, prompt, settings.stop)
        self.draws = random.Random(f"{settings.seed} {number % settings.num_samples} {prompt}")

    def add(self, token: int) -> Update:
        self.ids.append(token)
        self._room -= 1
        if token in self._stop_ids:
            return Update(self.number, token, self._text.rest(), "end")
        text = self._text.add(token)
        if self._text.has_stopped:
            return Update(self.number, token, text, "stop")
        if not self._room:
            return Update(self.number, token, text + self._text.rest(), "length")
        return Update(self.number, token, text, None)


def generate(
    predictor: Predictor, tokenizer: Tokenizer, prompts: Iterable[list[int]], settings: GenerationSettings
) -> Iterator[Update]:
    """Updates as they come, those of different completions interleaved."""
    return (_drawn if settings.num_beams == 1 else _searched)(predictor, tokenizer, prompts, settings)


@torch.inference_mode()
def _drawn(
    predictor: Predictor, tokenizer: Tokenizer, prompts: Iterable[list[int]], settings: GenerationSettings
) -> Iterator[Update]:
    repeated = (prompt for prompt in prompts for _ in range(settings.num_samples))
    waiting = (_Row(number, prompt, tokenizer, settings) for number, prompt in enumerate(repeated))
    rows = list(islice(waiting, settings.batch_size))
    decoder = Decoder(predictor, [row.ids for row in rows])
    while rows:
        logits = penalize_(decoder.logits(), [row.ids for row in rows], settings.repetition_penalty)
        empty = []
        for index, token in enumerate(choose(logits, settings, [row.draws.random() for row in rows])):
            yield (update := rows[index].add(token))
            if not update.ending:
                decoder.append(index, token)
            elif successor := next(waiting, None):
                rows[index] = successor
                decoder.restart(index, successor.ids)
            else:
                empty.append(index)
        if empty:  # The last rows fill the gaps, so that little of the cache moves.
            sources = list(range(len(rows)))
            for index in reversed(empty):
                sources[index] = sources[-1]
                sources.pop()
            rows = [rows[source] for source in sources]
            decoder.rearrange(sources)


def _searched(
    predictor: Predictor, tokenizer: Tokenizer, prompts: Iterable[list[int]], settings: GenerationSettings
) -> Iterator[Update]:
    def has_stop_text(ids: list[int]) -> bool:
        return any(stop in tokenizer.decode(ids) for stop in settings.stop)

    for index, prompt in enumerate(prompts):
        best = beam_search(predictor, prompt, tokenizer.stop_ids, has_stop_text, settings)
        for number, ids in enumerate(best[: settings.num_samples], index * settings.num_samples):
            for update in map(_Row(number, prompt, tokenizer, settings).add, ids):
                yield update
                if update.ending:
                    break


def in_order(updates: Iterable[Update]) -> Iterator[Update]:
    """One completion after another. The earliest unfinished one streams, and the others wait their turn."""
    current = 0
    held: dict[int, list[Update]] = {}
    for update in updates:
        held.setdefault(update.number, []).append(update)
        while ready := held.pop(current, None):
            yield from ready
            if ready[-1].ending:
                current += 1
