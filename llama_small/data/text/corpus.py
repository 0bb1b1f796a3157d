"""From the data flags to everything that training reads, built once and then found in the cache."""

import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llama_small import storage
from llama_small.config.data_settings import DataSettings
from llama_small.config.plan import Plan, Size
from llama_small.console import Progress, say, short
from llama_small.data.batches import Batch, Batches, row_count, rows_in_order, text_batches
from llama_small.data.dataset import ValidationSet
from llama_small.data.text.chunks import Span, chunks, spans, without_duplicates
from llama_small.data.text.passages import PASSAGE_CHARS, lowest_by_hash
from llama_small.data.text.survey import survey
from llama_small.data.text.token_store import StoreWriter, TokenStore, token_type
from llama_small.data.text.validation import ValidationChunk, validation_chunk
from llama_small.data.token_cache import Cache
from llama_small.data.vocabulary import Vocabulary
from llama_small.errors import UserError
from llama_small.hub import tokenizer_path
from llama_small.reading.documents import Reader, Tally
from llama_small.reading.sources import Source, find_sources
from llama_small.storage import fingerprint
from llama_small.tokenizer.bpe_training import DEFAULT_VOCAB_SIZE, sample_bytes, train_tokenizer
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.json_tokenizer import JsonTokenizer
from llama_small.tokenizer.loading import load_tokenizer
from llama_small.tokenizer.sentence_piece import SentencePiece

# A source is read only in part if it is this large on disk and this many times what the run needs.
HUGE_BYTES = 10**9
FAR_MORE = 2
# Cautious guesses, for decisions that come before any reading.
COMPRESSION_RATIO = 2.5
BYTES_PER_TOKEN = 4.5
PROMPT_TOKENS = 12


@dataclass(frozen=True)
class Corpus:
    """A `Dataset` of plain text."""

    tokenizer: Tokenizer
    sources: list[Source]
    training: list[TokenStore]  # one for each source
    validation: TokenStore
    validation_chunk: ValidationChunk

    @property
    def tokens(self) -> int:
        return sum(len(store.tokens) for store in self.training)

    @property
    def shares(self) -> list[float]:
        return [source.share for source in self.sources]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        smoothed = np.stack([store.counts + 1.0 for store in self.training])
        return Vocabulary(self.tokenizer, self.shares @ (smoothed / smoothed.sum(axis=1, keepdims=True)))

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
            "validation": self.validation_chunk.fingerprint,
        }

    @property
    def size(self) -> Size:
        return Size(self.tokens)

    @property
    def validation_sets(self) -> list[ValidationSet]:
        def batches(seq_len: int, batch_tokens: int) -> Iterator[Batch]:
            return rows_in_order(self.validation.blocks(), seq_len, batch_tokens)

        return [ValidationSet("validation", len(self.validation.tokens), self.validation.text_bytes, batches)]

    def check_sequence_length(self, seq_len: int) -> None:
        for source, store in zip(self.sources, self.training, strict=True):
            if not row_count(len(store.tokens), seq_len):
                raise UserError(
                    f"{source.name} has too little text: {len(store.tokens):,} tokens, where one row needs "
                    f"{seq_len + 1:,}. Add text or lower --seq-len."
                )

    def batches(self, plan: Plan) -> Batches:
        sources = [store.tokens for store in self.training]
        return text_batches(sources, self.shares, plan.architecture.seq_len, plan.batch_size, plan.seed)

    def describe(self, plan: Plan) -> list[str]:
        held_out = ", held out" * self.validation_chunk.is_held_out
        lines = [f"{short(self.tokens)} tokens; validation on {short(len(self.validation.tokens))}{held_out}"]
        for source, store in zip(self.sources, self.training, strict=True) if len(self.sources) > 1 else ():
            repeats = source.share * plan.tokens / len(store.tokens)
            lines.append(f"{source.share:.0%} from {source.name}, which is read {repeats:.2f} times")
        return lines


def open_corpus(
    settings: DataSettings,
    token_budget: int | None = None,
    given: Tokenizer | None = None,
    found: tuple[list[Source], Source | None] | None = None,
) -> Corpus:
    """`token_budget` is what the run will train on, if that is known without the corpus."""
    if settings.tokenizer and not given:
        given = load_tokenizer(tokenizer_path(settings.tokenizer))
        if isinstance(given, JsonTokenizer):  # A new model has never seen the template of its tokenizer.
            given = given.with_template(None)
    cache = Cache(settings.cache_dir)
    sources, validation_source = found or find_sources(settings)
    chunk = validation_chunk(sources, validation_source, settings, cache)
    tokenizer = given or corpus_tokenizer(sources, chunk, settings, cache)
    training = [_training_store(source, chunk, tokenizer, cache, token_budget) for source in sources]
    with cache.entry("tokens", chunk.fingerprint, tokenizer.fingerprint) as folder:
        if not (writer := StoreWriter(folder, tokenizer)).is_finished:
            unwritten = [] if writer.tally.files else [spans(chunk.sections(), tokenizer)]
            writer.write(chunks(unwritten, Tally(files=1), settings.chunk_size))
        validation = TokenStore(folder)
    if chunk.bad_records:
        say(f"Skipped {chunk.bad_records:,} bad validation records")
    return Corpus(tokenizer, sources, training, validation, chunk)


def corpus_tokenizer(
    sources: list[Source], chunk: ValidationChunk, settings: DataSettings, cache: Cache
) -> SentencePiece:
    """A tokenizer trained on a sample of the training text."""
    vocab_size = settings.vocab_size or DEFAULT_VOCAB_SIZE
    origin = [(source.key, source.share) for source in sources]
    with cache.entry("tokenizer", origin, settings.max_documents, chunk.removal_key, vocab_size) as path:
        if not path.exists():
            sample = []
            for source in sources:
                trainable = chunk.remove_from(survey(source), Tally())
                sample += lowest_by_hash(trainable, PASSAGE_CHARS, sample_bytes(vocab_size) * source.share)
            if not sample:
                raise _nothing_left(sources[0])
            say(f"Training a tokenizer of {vocab_size:,} pieces on {short(sum(map(len, sample)))} characters")
            with storage.atomically(path) as aside:
                aside.write_bytes(train_tokenizer(sample, vocab_size).model)
        tokenizer = SentencePiece(path.read_bytes())
    if tokenizer.vocab_size < vocab_size:
        say(f"The text is too small for {vocab_size:,} pieces: the tokenizer has {tokenizer.vocab_size:,}")
    return tokenizer


def _training_store(
    source: Source, chunk: ValidationChunk, tokenizer: Tokenizer, cache: Cache, token_budget: int | None
) -> TokenStore:
    settings = source.settings
    is_compressed = source.files[0].type.compression or source.files[0].type.kind == "parquet"
    expected_tokens = source.size * (COMPRESSION_RATIO if is_compressed else 1) / BYTES_PER_TOKEN
    budget = round(token_budget * source.share) if token_budget else None
    if (
        not budget
        or source.size < HUGE_BYTES
        or expected_tokens < FAR_MORE * budget
        or settings.max_documents
    ):
        budget = None
    else:
        say(f"{source.name} far exceeds the run's {short(budget)} tokens: using the start of each file")

    inputs = (source.key, settings.max_documents, settings.dedup, budget, chunk.removal_key)
    with cache.entry("tokens", *inputs, tokenizer.fingerprint) as folder:
        if not (writer := StoreWriter(folder, tokenizer)).is_finished:
            if not settings.max_documents:
                left = sum(file.size for file in source.files[writer.tally.files :]) / (source.size or 1)
                _check_space(cache, left * (budget or expected_tokens), tokenizer)
            _tokenize(source, chunk, tokenizer, writer, budget)
        store = TokenStore(folder)
    if not len(store.tokens):
        raise _nothing_left(source)
    _report_left_out(store.tally, chunk)
    return store


def _tokenize(
    source: Source, chunk: ValidationChunk, tokenizer: Tokenizer, writer: StoreWriter, budget: int | None
) -> None:
    settings, finished_files = source.settings, writer.tally.files
    char_budget = None
    if budget:
        sample = lowest_by_hash(survey(source), PASSAGE_CHARS, 1 << 20)
        chars_per_token = sum(map(len, sample)) / sum(map(len, tokenizer.encode_batch(sample)))
        # A little more, so that the run doesn't end on repeated text.
        char_budget = 1.1 * (budget * chars_per_token + chunk.text_bytes)
    if finished_files:
        say(f"Keeping the {finished_files:,} files that an earlier pass finished")
    total = min(source.size, round(char_budget or source.size))
    with closing(Progress("Tokenizing", total, unit="B")) as progress:
        reader = Reader(source.files, settings, settings.max_documents, char_budget, progress.advance)
        if not settings.dedup:  # Finding duplicates takes a second reading of the finished files.
            reader.tally = writer.tally
            progress.advance(min(total, sum(file.size for file in source.files[:finished_files])))

        def files() -> Iterator[Iterator[Span]]:
            seen: set[int] = set()
            for sections in reader.by_file():
                if settings.dedup:
                    sections = without_duplicates(sections, seen, reader.tally)
                sections = chunk.remove_from(sections, reader.tally)
                if reader.tally.files <= finished_files:
                    deque(sections, maxlen=0)
                yield spans(sections, tokenizer)

        writer.write(chunks(files(), reader.tally, settings.chunk_size))


def _check_space(cache: Cache, tokens: float, tokenizer: Tokenizer) -> None:
    needed, free = tokens * token_type(tokenizer.vocab_size).itemsize, shutil.disk_usage(cache.folder).free
    if needed > free:
        raise UserError(
            f"the tokens need about {short(needed, 'B')}, and {cache.folder} has {short(free, 'B')} free. "
            "Pass another --cache-dir or a --max-tokens, or run `llama-small cache --clear`."
        )


def _nothing_left(source: Source) -> UserError:
    return UserError(f"{source.name} has too little text: none is left besides the validation text.")


def _report_left_out(tally: Tally, chunk: ValidationChunk) -> None:
    counts = {
        "empty": tally.empty,
        "bad": tally.bad,
        "duplicate": tally.duplicates,
        "also in the validation data": 0 if chunk.is_held_out else tally.in_validation,
    }
    if any(counts.values()):
        say("Documents left out: " + ", ".join(f"{n:,} {reason}" for reason, n in counts.items() if n))
