"""A source's examples under a template, and any subset of them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from llama_small.config.tuning_settings import Fields
from llama_small.console import say
from llama_small.data.batches import IGNORED, Batch
from llama_small.data.examples.example_store import ExampleStore, example_store
from llama_small.errors import UserError
from llama_small.reading.conversations import read_conversations, tell_unused
from llama_small.reading.documents import Tally
from llama_small.reading.sources import Source
from llama_small.tokenizer import templates
from llama_small.tokenizer.json_tokenizer import JsonTokenizer

LONGEST_DEFAULT_EXAMPLE = 2048
SEQUENCES_AT_ONCE = 256


@dataclass(frozen=True)
class Selected:
    """Some examples of a store. Each is one sequence, unless the template rewrites earlier turns."""

    store: ExampleStore
    facts: np.ndarray

    def where(self, kept: np.ndarray | slice) -> "Selected":
        return Selected(self.store, self.facts[kept])

    @cached_property
    def sequences(self) -> np.ndarray:
        """Their numbers in the store."""
        counts = self.facts["sequences"]
        offsets = self.facts["first_sequence"] - (counts.cumsum() - counts)
        return np.repeat(offsets, counts) + np.arange(counts.sum())

    @property
    def token_count(self) -> int:
        """A sequence's last token is only a target."""
        return int((self.store.starts[self.sequences + 1] - self.store.starts[self.sequences] - 1).sum())

    @property
    def response_bytes(self) -> int:
        return int(self.facts["response_bytes"].sum())

    @property
    def marks(self) -> np.ndarray:
        return self.store.marks[np.isin(self.store.marks["example"], self.facts["number"])]

    def tokens(self, sequence: int) -> np.ndarray:
        number = self.sequences[sequence]
        return self.store.tokens[self.store.starts[number] : self.store.starts[number + 1]]

    def batches(self, *sizes: int) -> Iterator[Batch]:
        """Examples are packed later, so the sizes of text's batches don't matter."""
        for start in range(0, len(self.sequences), SEQUENCES_AT_ONCE):
            numbers = range(start, min(start + SEQUENCES_AT_ONCE, len(self.sequences)))
            yield as_batch([self.tokens(number) for number in numbers], scores_prompt=False)


def fingerprint_of(parts: Sequence[Selected]) -> str:
    return hashlib.sha256(b"".join(part.facts["digest"].tobytes() for part in parts)).hexdigest()[:24]


def as_batch(sequences: Sequence[np.ndarray], scores_prompt: bool) -> Batch:
    lengths = np.array([len(tokens) - 1 for tokens in sequences])
    stored = np.full((len(sequences), lengths.max() + 1), ~0, np.int64)
    for padded, tokens in zip(stored, sequences, strict=True):
        padded[: len(tokens)] = tokens
    ids = np.maximum(stored, ~stored)
    is_scored = np.arange(lengths.max()) < lengths[:, None] if scores_prompt else stored[:, 1:] >= 0
    return Batch(ids[:, :-1], np.where(is_scored, ids[:, 1:], IGNORED), lengths)


def with_template(
    tokenizer: JsonTokenizer, source: Source, fields: Fields, file: str | None = None
) -> JsonTokenizer:
    """That of `file`, or else the model's own, or else ours for the first record's kind."""
    adds_bos = bool(tokenizer.opening)
    bare = templates.bare_template(adds_bos)
    if file:
        name = file
        template = templates.template_from_file(Path(file).expanduser(), adds_bos)
    elif tokenizer.chat_template and tokenizer.chat_template != bare:  # That can't tell turns apart.
        name = "the model's own"
        template = tokenizer.chat_template
    elif _holds_completions(source, fields):
        name = "none, a completion follows its prompt"
        template = bare
    else:
        name = "### User and ### Assistant"
        template = templates.turn_template(adds_bos)
    dated = templates.with_fixed_date(template)
    if dated != template:
        name += f", with {templates.FIXED_DATE:%Y-%m-%d} as the date"
    say(f"Template: {name}")
    return tokenizer.with_template(dated)


def _holds_completions(source: Source, fields: Fields) -> bool:
    first = next(read_conversations(source.files, source.settings, fields, Tally()), None)
    return bool(first and first.is_completion)


def all_examples(source: Source, tokenizer: JsonTokenizer, fields: Fields, most: int | None) -> Selected:
    store = example_store(source, tokenizer, fields, most)
    tell_unused(store.unused_fields)
    if store.tally.empty or store.tally.bad:
        say(
            f"Examples left out: {store.tally.empty:,} with an empty prompt or no response to score, "
            f"{store.tally.bad:,} bad"
        )
    return Selected(store, store.facts)


def fitting(selected: Selected, seq_len: int | None, max_dropped: float, purpose: str) -> Selected:
    """A response that was cut short would teach the model never to end."""
    lengths = selected.facts["length"]
    limit = seq_len or LONGEST_DEFAULT_EXAMPLE
    dropped = int((lengths > limit).sum())
    told = f"{dropped:,} of {len(lengths):,} {purpose} examples are longer than {limit:,} tokens"
    if dropped == len(lengths) or dropped > max_dropped * len(lengths):
        raise UserError(
            f"{told}. Pass --seq-len {int(np.quantile(lengths, 0.99, method='higher'))} to keep nearly all"
            + (", or a higher --max-dropped to go on without them." if dropped < len(lengths) else ".")
        )
    if dropped:
        say(f"{told}, and are left out (see --seq-len)")
    return selected.where(lengths <= limit)
