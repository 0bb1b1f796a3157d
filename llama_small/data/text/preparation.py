"""From sources to a tokenizer and to stores of tokens, built once and then found in the cache."""

import shutil
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import filterfalse

import numpy as np

from llama_small.config.architecture import PRESET_VOCAB_SIZES
from llama_small.config.data_settings import DataSettings
from llama_small.console import Progress, say, short
from llama_small.data.origins import validation_shares
from llama_small.data.text.chunks import chunks, in_groups, spans, without_duplicates
from llama_small.data.text.passages import PASSAGE_CHARS, bundles, lowest_by_hash
from llama_small.data.text.sieve import Sieve
from llama_small.data.text.survey import NO_BUDGET, Budget, Surveyor, expected_tokens, far_exceeds
from llama_small.data.text.token_store import StoreWriter, TokenStore, token_type
from llama_small.data.text.validation import ValidationText
from llama_small.data.token_cache import Cache, Draft, Facts
from llama_small.errors import UserError
from llama_small.reading.documents import Reader, Tally, one_by_one
from llama_small.reading.files import DataFile
from llama_small.reading.formats.records import Section, Text
from llama_small.reading.sources import Source, Sources
from llama_small.tokenizer.alphabets import character_tokenizer
from llama_small.tokenizer.bpe_training import sample_bytes, supported_vocab_size, train_tokenizer
from llama_small.tokenizer.coverage import UnencodableError
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.sentence_piece import SentencePiece


class Preparation:
    def __init__(
        self, settings: DataSettings, sources: Sources, budget: Budget = NO_BUDGET, preset: str = "tiny"
    ) -> None:
        self._settings = settings
        self._sources = sources
        self._token_budget = budget.tokens
        self._preset = preset
        self.cache = Cache(settings.cache_dir)
        self._surveyor = Surveyor(self.cache, budget.surveyed_for)
        self.validation_text = ValidationText.of(sources, self._surveyor)
        self._held_out = self.validation_text.held_out()
        self._sieves = {source.key: self._sieve(source) for source in sources.training}

    def tokenizer(self) -> Tokenizer:
        """One that is made for this corpus."""
        if self._settings.tokenizer == "chars":
            return character_tokenizer(self._alphabet())
        return self.trained_tokenizer()

    def trained_tokenizer(self) -> SentencePiece:
        asked = self._settings.vocab_size
        largest = asked or PRESET_VOCAB_SIZES[self._preset]
        shares = zip(self._sources.training, validation_shares(self._sources.training), strict=True)
        mixture = [(source, share) for source, share in shares if share]

        def write(draft: Draft) -> Facts:
            sample = self._sample(mixture, sample_bytes(largest))
            vocab_size = asked or supported_vocab_size(sample, largest)
            say(f"Training a vocabulary of {vocab_size:,} on {short(sum(map(len, sample)))} characters")
            draft.append("tokenizer.model", train_tokenizer(sample, vocab_size).model)
            return {}

        origin = [(self._surveyor.key(source), share) for source, share in mixture]
        entry = self.cache.open("tokenizer", (origin, self._held_out.key, largest, asked), write)
        tokenizer = SentencePiece(entry.read("tokenizer.model"))
        if asked and tokenizer.vocab_size < asked:
            say(f"The text is too small for {asked:,} tokens: the tokenizer has {tokenizer.vocab_size:,}")
        return tokenizer

    def validation_store(self, tokenizer: Tokenizer) -> TokenStore:
        if self._settings.skip_bad_records:
            self.validation_text = self.validation_text.encodable(tokenizer, self.cache)

        def write(draft: Draft) -> Facts:
            writer = StoreWriter(draft, tokenizer)
            unwritten = [] if writer.tally.files else [spans(self.validation_text.sections(), tokenizer)]
            try:
                return writer.write(chunks(unwritten, Tally(files=1), self._settings.chunk_size))
            except UnencodableError:
                for part in self.validation_text.parts:
                    self._name_the_file(part.origin.source.files, tokenizer)
                raise

        inputs = (self.validation_text.fingerprint, tokenizer.fingerprint)
        return TokenStore(self.cache.open("tokens", inputs, write))

    def training_store(self, source: Source, tokenizer: Tokenizer) -> TokenStore:
        budget = max(1, round(self._token_budget * source.share)) if self._token_budget else None
        if budget and far_exceeds(source, budget):
            say(f"{source.name} far exceeds the run's {short(budget)} tokens: using the start of each file")
        else:
            budget = None

        def write(draft: Draft) -> Facts:
            return self._tokenize(source, tokenizer, StoreWriter(draft, tokenizer), budget)

        origin = (self._surveyor.key(source), self._settings.dedup, budget, self._held_out.key)
        store = TokenStore(self.cache.open("tokens", (origin, tokenizer.fingerprint), write))
        if not len(store.tokens):
            raise _nothing_left(source, store.tally.documents)
        return store

    def _sieve(self, source: Source) -> Sieve:
        return Sieve(self._held_out, lambda: self._surveyor.survey(source).texts)

    def _sample(self, mixture: list[tuple[Source, float]], budget: int) -> list[str]:
        """Training text in the shares of the mixture. As in training, a small source is repeated."""
        samples = []
        for source, share in mixture:
            survey = self._surveyor.survey(source)
            trainable = one_by_one(self._sieves[source.key].sift(map(Section, survey.texts), Tally()))
            passages = lowest_by_hash((section.text for section in trainable), PASSAGE_CHARS, budget * share)
            if not passages:
                raise _nothing_left(source, survey.documents)
            samples.append((passages, sum(len(passage.encode()) for passage in passages) / share))
        total = max(reach for _, reach in samples)
        return [passage for passages, reach in samples for passage in passages * round(total / reach)]

    def _alphabet(self) -> str:
        training, *given = self._sources
        limits = [(source, self._settings.max_documents) for source in training]
        limits += [(source, None) for sources in given for source in sources]

        def write(draft: Draft) -> Facts:
            occurs = np.zeros(sys.maxunicode + 1, bool)
            for source, limit in limits:
                for bundle in bundles(Reader(source.files, self._settings, limit).in_bulk()):
                    occurs[np.frombuffer("".join(bundle.texts).encode("utf-32-le"), "<u4")] = True
            return {"characters": "".join(map(chr, np.flatnonzero(occurs)))}

        inputs = ("chars", [(source.key, limit) for source, limit in limits])
        return str(self.cache.open("tokenizer", inputs, write).facts["characters"])

    def _tokenize(
        self, source: Source, tokenizer: Tokenizer, writer: StoreWriter, budget: int | None
    ) -> Facts:
        settings = self._settings
        finished = source.files[: writer.tally.files]
        finished_bytes = sum(file.size for file in finished)
        if not settings.max_documents:
            left = 1 - finished_bytes / (source.size or 1)
            self._check_space(left * (budget or expected_tokens(source)), tokenizer)
        if finished:
            say(f"Keeping the {len(finished):,} files that an earlier attempt finished")
        char_budget = self._chars_for(budget, source, tokenizer) if budget else None
        total = min(source.size, round(char_budget or source.size))
        with closing(Progress("Tokenizing", total, unit="B")) as progress:
            fault_in = tokenizer.fault_finder() if settings.skip_bad_records else None
            reader = Reader(
                source.files, settings, settings.max_documents, char_budget, progress.advance, fault_in
            )
            files = reader.by_file()
            if settings.dedup:  # Finding duplicates takes a second reading of the finished files.
                files = _deduplicated(reader)
                while reader.tally.files < len(finished):
                    deque(next(files), maxlen=0)
            else:
                progress.advance(min(total, finished_bytes))
            reader.tally = writer.tally
            sifted = (self._sieves[source.key].sift(group, reader.tally) for group in in_groups(files))
            encodable = (spans(texts, tokenizer) for texts in sifted)
            try:
                return writer.write(chunks(encodable, reader.tally, settings.chunk_size))
            except UnencodableError:
                self._name_the_file(source.files[writer.tally.files : reader.tally.files], tokenizer)
                raise

    def _chars_for(self, tokens: int, source: Source, tokenizer: Tokenizer) -> float:
        sample = lowest_by_hash(self._surveyor.survey(source).texts, PASSAGE_CHARS, 1 << 20)
        if fault_in := tokenizer.fault_finder():
            sample = list(filterfalse(fault_in, sample)) or sample
        chars_per_token = sum(map(len, sample)) / sum(map(len, tokenizer.encode_batch(sample)))
        # A little more, so that the run doesn't end on repeated text.
        return 1.1 * (tokens * chars_per_token + self.validation_text.text_bytes)

    def _check_space(self, tokens: float, tokenizer: Tokenizer) -> None:
        needed = tokens * token_type(tokenizer.vocab_size).itemsize
        free = shutil.disk_usage(self.cache.folder).free
        if needed > free:
            raise UserError(
                f"the tokens need about {short(needed, 'B')}, and {self.cache.folder} has {short(free, 'B')} "
                "free. Pass another --cache-dir or a --max-tokens, or run `llama-small cache --clear`."
            )

    def _name_the_file(self, files: Sequence[DataFile], tokenizer: Tokenizer) -> None:
        """A chunk mixes files, so they are read again, and the reader refuses the one at fault."""
        deque(Reader(files, self._settings, fault_in=tokenizer.fault_finder()).in_bulk(), maxlen=0)


def _deduplicated(reader: Reader) -> Iterator[Iterator[Text]]:
    seen: set[int] = set()
    return (without_duplicates(one_by_one(file), seen, reader.tally) for file in reader.by_file())


def _nothing_left(source: Source, documents: int) -> UserError:
    if not documents:
        return UserError(f"{source.name} has no text: every document is empty or unreadable.")
    return UserError(f"{source.name} has too little text: all of it is also validation or test text.")
