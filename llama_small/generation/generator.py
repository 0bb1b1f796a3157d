"""Prompts to completions, for a stored model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from llama_small.config.generation_settings import GenerationSettings
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.execution.hardware import Hardware
from llama_small.execution.memory import out_of_memory_named
from llama_small.generation.batching import Ending, Update, generate, in_order
from llama_small.generation.decoder import Predictor, checked_predictor
from llama_small.generation.fused_decoder import FusedLlama
from llama_small.model_io.stored_model import StoredModel
from llama_small.tokenizer.json_tokenizer import JsonTokenizer

if TYPE_CHECKING:
    from llama_small.tokenizer.chat import Chat

# Text, which a model with a template takes as the user's turn, or a whole conversation.
Prompt = str | list[dict[str, str]]


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: int
    ending: Ending


class Generator:
    def __init__(self, stored: StoredModel, hardware: Hardware) -> None:
        self.tokenizer = stored.tokenizer
        self._name = stored.name
        self.has_template = isinstance(self.tokenizer, JsonTokenizer) and bool(self.tokenizer.chat_template)
        with out_of_memory_named("Use a smaller model, or another --device."):
            if stored.is_plain:
                self.predictor = Predictor(FusedLlama(stored.model(), hardware))
            else:
                self.predictor = checked_predictor(stored.model().to(hardware.device, torch.float32))

    def stream(
        self, prompts: Iterable[Prompt], settings: GenerationSettings, raw: bool = False
    ) -> Iterator[Update]:
        """Each prompt's samples in turn. `raw` continues the text itself, whatever template the model has."""
        ids = (self.encode(prompt, raw) for prompt in prompts)
        with out_of_memory_named("Pass a smaller --batch-size, --num-beams or --max-new-tokens."):
            yield from in_order(generate(self.predictor, self.tokenizer, ids, settings))

    def complete(
        self, prompts: Iterable[Prompt], settings: GenerationSettings, raw: bool = False
    ) -> Iterator[Completion]:
        texts = []
        for update in self.stream(prompts, settings, raw):
            texts.append(update.text)
            if update.ending:
                yield Completion("".join(texts), len(texts), update.ending)
                texts = []

    def encode(self, prompt: Prompt, raw: bool = False) -> list[int]:
        if not (
            isinstance(prompt, str) or (isinstance(prompt, list) and prompt and all(map(_is_turn, prompt)))
        ):
            raise UserError(f"a prompt is text or a list of turns with role and content, not {prompt!r:.60}.")
        if self.has_template and not raw:
            ids = self._chat.prompt(
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            )
        elif isinstance(prompt, str):
            ids = [*self.tokenizer.opening, *self.tokenizer.encode(prompt)] or [self.tokenizer.bos_id]
        else:
            raise UserError(f"a conversation needs a chat template, and {self._name} is used without one.")
        if len(ids) > (context := self.predictor.model.architecture.context):
            say(f"A prompt has {len(ids):,} tokens; the model sees only the last {context:,}.")
        return ids

    @cached_property
    def _chat(self) -> "Chat":
        from llama_small.tokenizer.chat import Chat  # Jinja would delay the first text of a plain model.

        assert isinstance(self.tokenizer, JsonTokenizer)
        return Chat(self.tokenizer)


def _is_turn(turn: object) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))
