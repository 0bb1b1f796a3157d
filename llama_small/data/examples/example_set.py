"""From the flags of a fine-tune to its examples: which are trained on, held out and left out."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from llama_small.config.data_settings import DataSettings
from llama_small.config.plan import Plan, Size
from llama_small.config.tuning_settings import TuningSettings
from llama_small.console import say, short
from llama_small.data.batches import IGNORED, Batch, Batches, RowOrder
from llama_small.data.dataset import ValidationSet
from llama_small.data.examples.example_store import ExampleStore, example_store
from llama_small.data.text.validation import HELD_OUT_SHARE
from llama_small.data.vocabulary import Vocabulary
from llama_small.errors import UserError
from llama_small.reading.conversations import read_conversations
from llama_small.reading.documents import Tally
from llama_small.reading.sources import Source
from llama_small.storage import fingerprint
from llama_small.tokenizer import templates
from llama_small.tokenizer.json_tokenizer import JsonTokenizer

LONGEST_DEFAULT_EXAMPLE = 2048
EXAMPLES_AT_ONCE = 256


@dataclass(frozen=True)
class Selected:
    """Some examples of a store."""

    store: ExampleStore
    facts: np.ndarray

    def where(self, kept: np.ndarray) -> "Selected":
        return Selected(self.store, self.facts[kept])

    def tokens(self, row: int) -> np.ndarray:
        start, length = self.facts["start"][row], self.facts["length"][row]
        return self.store.tokens[start : start + length + 1]

    def batches(self) -> Iterator[Batch]:
        for start in range(0, len(self.facts), EXAMPLES_AT_ONCE):
            rows = range(start, min(start + EXAMPLES_AT_ONCE, len(self.facts)))
            yield as_batch([self.tokens(row) for row in rows], scores_prompt=False)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.facts["digest"].tobytes()).hexdigest()[:24]


def as_batch(examples: Sequence[np.ndarray], scores_prompt: bool) -> Batch:
    lengths = np.array([len(tokens) - 1 for tokens in examples])
    stored = np.full((len(examples), lengths.max() + 1), ~0, np.int64)
    for row, tokens in zip(stored, examples, strict=True):
        row[: len(tokens)] = tokens
    ids = np.maximum(stored, ~stored)
    is_scored = np.arange(lengths.max()) < lengths[:, None] if scores_prompt else stored[:, 1:] >= 0
    return Batch(ids[:, :-1], np.where(is_scored, ids[:, 1:], IGNORED), lengths)


@dataclass(frozen=True)
class Examples:
    """A `Dataset`. Validation scores the responses alone, whatever training scores."""

    tokenizer: JsonTokenizer
    sources: list[Source]
    training: list[Selected]  # one for each source
    validation: Selected
    is_held_out: bool
    scores_prompt: bool

    @cached_property
    def size(self) -> Size:
        lengths = np.concatenate([selected.facts["length"] for selected in self.training])
        return Size(
            int(lengths.sum()), len(lengths), int(max(lengths.max(), self.validation.facts["length"].max()))
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        counts = np.ones(self.tokenizer.vocab_size)
        for selected in self.training:
            tokens = selected.store.tokens[: 1 << 24]
            counts += np.bincount(tokens[tokens >= 0], minlength=len(counts))
        return Vocabulary(self.tokenizer, counts / counts.sum())

    @property
    def sample_prompt(self) -> list[int]:
        tokens = self.validation.tokens(0)
        return list((~tokens[: np.argmax(tokens >= 0)]).tolist())

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        training = [
            (one.fingerprint, source.share) for one, source in zip(self.training, self.sources, strict=True)
        ]
        return {
            "data": fingerprint(training, self.tokenizer.chat_template, self.scores_prompt),
            "tokenizer": self.tokenizer.fingerprint[:24],
            "validation": self.validation.fingerprint,
        }

    @property
    def validation_sets(self) -> list[ValidationSet]:
        tokens = int(self.validation.facts["length"].sum())
        text_bytes = int(self.validation.facts["response_bytes"].sum())
        return [ValidationSet("validation", tokens, text_bytes, lambda *sizes: self.validation.batches())]

    def check_sequence_length(self, seq_len: int) -> None:
        """Examples that don't fit are already gone."""

    def batches(self, plan: Plan) -> Batches:
        sizes, shares = [len(selected.facts) for selected in self.training], [s.share for s in self.sources]
        order = RowOrder(sizes, shares, plan.batch_size, plan.seed)
        return lambda step: as_batch(
            [self.training[source].tokens(row) for source, row in zip(*order.at(step), strict=True)],
            self.scores_prompt,
        )

    def describe(self, plan: Plan) -> list[str]:
        return [
            f"{self.size.examples:,} examples, {short(self.size.tokens)} tokens, the longest "
            f"{self.size.longest_example:,}; validation on {len(self.validation.facts):,}"
            + ", held out"
            * self.is_held_out
        ]


def with_template(tokenizer: JsonTokenizer, source: Source, tuning: TuningSettings) -> JsonTokenizer:
    """--template, or else the model's own, or else ours for the first record's kind."""
    adds_bos = bool(tokenizer.opening)
    if tuning.template:
        say(f"Template: {tuning.template}")
        return tokenizer.with_template(
            templates.template_from_file(Path(tuning.template).expanduser(), adds_bos)
        )
    first = next(read_conversations(source.files, source.settings, tuning.fields, Tally()), None)
    is_completion, bare = first and first.is_completion, templates.bare_template(adds_bos)
    if tokenizer.chat_template not in (None, bare):  # The bare one has no way to tell turns apart.
        say("Template: the model's own")
        return tokenizer
    say(
        "Template: "
        + ("none, a completion follows its prompt" if is_completion else "### User and ### Assistant")
    )
    return tokenizer.with_template(bare if is_completion else templates.turn_template(adds_bos))


def open_examples(
    sources: list[Source],
    validation_source: Source | None,
    tokenizer: JsonTokenizer,
    tuning: TuningSettings,
    seq_len: int | None,
) -> Examples:
    settings, tokenizer = sources[0].settings, with_template(tokenizer, sources[0], tuning)
    training = [all_examples(source, tokenizer, tuning, settings.max_documents) for source in sources]
    if validation_source:
        offered, key = all_examples(validation_source, tokenizer, tuning, settings.val_documents), "digest"
        validation = _lowest_by_hash(offered, key, len(offered.facts), settings)
    else:
        candidates, key = _rare_prompts(training[0])
        offered = validation = _lowest_by_hash(
            candidates, key, HELD_OUT_SHARE * len(training[0].facts), settings
        )

    for index, (source, selected) in enumerate(zip(sources, training, strict=True)):
        unseen = selected.where(~np.isin(selected.facts[key], offered.facts[key]))
        if validation_source and (count := len(selected.facts) - len(unseen.facts)):
            say(f"Examples left out: {count:,} also in the validation data")
        if settings.dedup:
            unseen = unseen.where(np.sort(np.unique(unseen.facts["digest"], return_index=True)[1]))
        if not len(unseen.facts):
            raise UserError(f"{source.name} has too few examples: none is left besides those for validation.")
        training[index] = fitting(unseen, seq_len, tuning.max_dropped, "training")
    validation = fitting(validation, seq_len, 1.0, "validation")
    return Examples(tokenizer, sources, training, validation, not validation_source, tuning.loss_on_prompt)


def all_examples(
    source: Source, tokenizer: JsonTokenizer, tuning: TuningSettings, most: int | None
) -> Selected:
    store = example_store(source, tokenizer, tuning.fields, most)
    if store.tally.empty or store.tally.bad:
        say(
            f"Examples left out: {store.tally.empty:,} with an empty prompt or response, "
            f"{store.tally.bad:,} bad"
        )
    return Selected(store, store.facts)


def fitting(selected: Selected, seq_len: int | None, max_dropped: float, purpose: str) -> Selected:
    """A response that was cut short would teach the model never to end."""
    lengths, limit = selected.facts["length"], seq_len or LONGEST_DEFAULT_EXAMPLE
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


def _rare_prompts(selected: Selected) -> tuple[Selected, str]:
    """What can be held out, and by which key. A prompt's other responses must not be trained on."""
    _, which, counts = np.unique(selected.facts["prompt"], return_inverse=True, return_counts=True)
    is_rare = counts[which] <= max(1, HELD_OUT_SHARE * len(which))
    # Where a few prompts have most of the responses, holding one out would cost too much of the data.
    return (selected.where(is_rare), "prompt") if is_rare.mean() >= 0.5 else (selected, "digest")


def _lowest_by_hash(selected: Selected, key: str, most: float, settings: DataSettings) -> Selected:
    """The same examples for every seed, tokenizer and template."""
    distinct = np.unique(selected.facts["digest"], return_index=True)[1]
    distinct = distinct[np.argsort(selected.facts[key][distinct], kind="stable")]
    chosen = distinct[: min(math.ceil(most), settings.val_documents)]
    if isinstance(settings.val_bytes, int):
        chosen = chosen[: max(1, (selected.facts["bytes"][chosen].cumsum() <= settings.val_bytes).sum())]
    return selected.where(chosen)
