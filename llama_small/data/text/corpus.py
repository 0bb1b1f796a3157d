"""From the data flags to everything that training reads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from llama_small.config.data_settings import DataSettings
from llama_small.config.plan import Plan, Size
from llama_small.console import say, short, some
from llama_small.data.augmentation import augmented
from llama_small.data.batches import Batch, Batches, sequence_count, sequences_in_order, text_batches
from llama_small.data.dataset import ValidationSet
from llama_small.data.epochs import Tokens
from llama_small.data.hashes import shared_runs, small_blocks
from llama_small.data.text.preparation import Preparation
from llama_small.data.text.survey import NO_BUDGET, Budget
from llama_small.data.text.token_store import TokenStore
from llama_small.data.text.validation import ValidationText
from llama_small.data.token_cache import Draft, Facts
from llama_small.data.vocabulary import Vocabulary
from llama_small.errors import UserError
from llama_small.hub import tokenizer_path
from llama_small.reading.sources import Source, Sources, choose_sources
from llama_small.storage import fingerprint
from llama_small.tokenizer.alphabets import byte_tokenizer
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.loading import load_tokenizer

PROMPT_TOKENS = 12
OVERLAP_TOKENS = 16
SCARCE_VALIDATION_BYTES = 20_000


@dataclass(frozen=True)
class Corpus:
    """A `Dataset` of plain text."""

    tokenizer: Tokenizer
    sources: list[Source]  # those that are trained on
    training: list[TokenStore]  # one for each source
    validation: TokenStore  # the validation sets, one after the other
    validation_text: ValidationText
    overlap: float  # the share of the validation text's runs of OVERLAP_TOKENS that occur in training

    @property
    def tokens(self) -> int:
        return sum(len(store.tokens) for store in self.training)

    @property
    def shares(self) -> list[float]:
        return [source.share for source in self.sources]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        smoothed = np.stack([store.counts + 1.0 for store in self.training])
        frequencies = self.shares @ (smoothed / smoothed.sum(axis=1, keepdims=True))
        texts = [(store.tokens, share) for store, share in zip(self.training, self.shares, strict=True)]
        return Vocabulary(self.tokenizer, frequencies, texts)

    @property
    def sample_prompt(self) -> list[int]:
        """Ids for a sample to continue: the validation text's first, or for the built-in corpus a def."""
        if self.sources[0].settings.data:
            return list(self.validation.tokens[:PROMPT_TOKENS].tolist())
        return [*self.tokenizer.opening, *self.tokenizer.encode("def parse(self, text):")]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {
            "data": fingerprint([store.fingerprint for store in self.training], self.shares),
            "tokenizer": self.tokenizer.fingerprint[:24],
            "validation": self.validation_text.fingerprint,
        }

    @property
    def size(self) -> Size:
        return Size(self.tokens)

    @property
    def validation_sets(self) -> list[ValidationSet]:
        def batches(tokens: np.ndarray, seq_len: int, batch_tokens: int) -> Iterator[Batch]:
            return sequences_in_order(small_blocks([tokens]), seq_len, batch_tokens)

        sets = []
        first = 0
        for origin, _, documents, text_bytes in self.validation_text.parts:
            start, stop = self.validation.bounds[[first, first + documents]]
            first += documents
            if len(tokens := self.validation.tokens[start:stop]):
                sets.append(
                    ValidationSet(origin.source.label, len(tokens), text_bytes, partial(batches, tokens))
                )
        return sets

    def check_sequence_length(self, seq_len: int) -> None:
        for source, store in zip(self.sources, self.training, strict=True):
            if not sequence_count(len(store.tokens), seq_len):
                raise UserError(
                    f"{source.name} has too little text: {len(store.tokens):,} tokens, where one sequence "
                    f"needs {seq_len + 1:,}. Add text or lower --seq-len."
                )

    def batches(self, plan: Plan) -> Batches:
        sources = [Tokens(store.tokens, store.bounds) for store in self.training]
        plain = text_batches(sources, self.shares, plan.architecture.seq_len, plan.batch_size, plan.seed)
        return augmented(plain, plan, self.vocabulary)

    def describe(self, plan: Plan) -> list[str]:
        sizes = f"{short(self.tokens)} tokens; validation on {short(len(self.validation.tokens))}"
        is_held_out = all(part.origin.is_held_out for part in self.validation_text.parts)
        lines = [f"{sizes}, held out" if is_held_out else sizes]
        if chars := sum(store.tally.in_validation_chars for store in self.training):
            lines.append(f"{short(chars)} characters are left out of training as validation or test text")
        lines.append(f"{self.overlap:.1%} of validation's {OVERLAP_TOKENS}-token runs also occur in training")
        if len(self.sources) > 1:
            for source, store in zip(self.sources, self.training, strict=True):
                repeats = source.share * plan.tokens / len(store.tokens)
                lines.append(f"{source.share:.0%} from {source.label}, which is read {repeats:.2f} times")
        return lines


def open_corpus(
    settings: DataSettings,
    budget: Budget = NO_BUDGET,
    given: Tokenizer | None = None,
    found: Sources | None = None,
    preset: str = "tiny",
) -> Corpus:
    """A `given` tokenizer overrules the settings."""
    found = found or choose_sources(settings)
    tokenizer = given or _ready_tokenizer(settings.tokenizer)
    preparation = Preparation(settings, found, budget, preset)
    tokenizer = tokenizer or preparation.tokenizer()
    validation = preparation.validation_store(tokenizer)
    if bad_records := preparation.validation_text.bad_records:
        say(f"Skipped {bad_records:,} bad validation records")
    sources = [source for source in found.training if source.share]
    training = [preparation.training_store(source, tokenizer) for source in sources]
    for source, store in zip(sources, training, strict=True):
        _report_left_out(source, store)
    _report_scarce_validation(preparation.validation_text, training, settings)

    def measure_overlap(draft: Draft) -> Facts:
        streams = (store.blocks() for store in training)
        return {"overlap": shared_runs(validation.blocks(), streams, OVERLAP_TOKENS)}

    stores = [store.fingerprint for store in (validation, *training)]
    overlap = preparation.cache.open("validation", ("overlap", stores), measure_overlap).facts["overlap"]
    return Corpus(tokenizer, sources, training, validation, preparation.validation_text, overlap)


def _ready_tokenizer(name: str | None) -> Tokenizer | None:
    """One that needs no corpus. It is opened first, so that a mistake in its name comes out at once."""
    if not name or name == "chars":
        return None
    return byte_tokenizer() if name == "bytes" else load_tokenizer(tokenizer_path(name)).for_new_model()


def _report_scarce_validation(
    text: ValidationText, training: list[TokenStore], settings: DataSettings
) -> None:
    limit = settings.val_bytes if isinstance(settings.val_bytes, int) else math.inf
    expected = min(SCARCE_VALIDATION_BYTES, limit / 2, sum(store.text_bytes for store in training) / 100)
    if len(settings.weights) > 1 and not settings.val_data and text.text_bytes < expected:
        say(
            f"Validation has only {short(text.text_bytes, 'B')}, so its loss is noisy. It follows the "
            "weights, and a small source can give little: for more, pass --val-weights or --val-data"
        )


def _report_left_out(source: Source, store: TokenStore) -> None:
    tally = store.tally
    counts = {"empty": tally.empty, "bad": tally.bad, "duplicate": tally.duplicates}
    if any(counts.values()):
        say("Documents left out: " + ", ".join(f"{n:,} {reason}" for reason, n in counts.items() if n))
    if unread := source.files[tally.files :]:
        size = short(sum(file.size for file in unread), "B")
        say(f"--max-documents ends before {some([file.name for file in unread])} ({size}), which is not read")
