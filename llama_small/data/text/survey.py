"""A bounded sample of a source, for choices that come before tokenizing it."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from llama_small.console import Progress
from llama_small.data.shuffle import mix
from llama_small.data.text.passages import Bundle, bundles
from llama_small.data.token_cache import Cache, Draft, Entry, Facts
from llama_small.errors import UserError
from llama_small.reading.documents import Reader
from llama_small.reading.sources import Source

# The most that a survey keeps.
SURVEY_CHARS = 1 << 25
SURVEY_SECTIONS = 1 << 19
SEPARATOR = b"\xff"  # No UTF-8 text holds it.
# A source is read only in part if it is this large on disk and this many times what the run needs.
HUGE_BYTES = 10**9
FAR_MORE = 2
# Cautious guesses, for decisions that come before any reading.
COMPRESSION_RATIO = 2.5
BYTES_PER_TOKEN = 4.5


class Budget(NamedTuple):
    """The tokens that a run will train on, if that is known without the corpus."""

    tokens: int | None = None
    # They decide the survey, and so the held-out text. An extension keeps those of the first run.
    surveyed_for: int | None = None


NO_BUDGET = Budget()


class Survey:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.documents: int = entry.facts["documents"]  # that were read
        self.chars: int = entry.facts["chars"]  # that were read

    @cached_property
    def texts(self) -> list[str]:
        """Distinct documents, or sections of long ones."""
        return list(map(bytes.decode, self._entry.read("texts").split(SEPARATOR)))


@dataclass(frozen=True)
class Surveyor:
    cache: Cache
    token_budget: int | None = None  # what the run will train on, if that is known without the corpus

    def key(self, source: Source) -> tuple[object, ...]:
        """Changes whenever the survey could."""
        return source.key, source.settings.max_documents, far_exceeds(source, self.token_budget)

    def survey(self, source: Source) -> Survey:
        """All of the text, or an even sample of it. Of a source that is read in part, each file's start."""
        entry = self.cache.open(
            "validation", ("survey", self.key(source)), lambda to: self._write(source, to)
        )
        return Survey(entry)

    def _write(self, source: Source, draft: Draft) -> Facts:
        settings = source.settings
        char_budget = SURVEY_CHARS if far_exceeds(source, self.token_budget) else None
        with closing(Progress("Surveying", char_budget or source.size, unit="B")) as progress:
            reader = Reader(source.files, settings, settings.max_documents, char_budget, progress.advance)
            texts, chars = _even_sample(bundles(reader.in_bulk()))
        if not chars:
            raise UserError(f"{source.name} has no text: every document is empty or unreadable.")
        draft.append("texts", SEPARATOR.join(map(str.encode, dict.fromkeys(texts))))
        return {"documents": reader.tally.documents, "chars": chars}


def expected_tokens(source: Source) -> float:
    is_compressed = source.files[0].type.compression or source.files[0].type.kind == "parquet"
    return source.size * (COMPRESSION_RATIO if is_compressed else 1) / BYTES_PER_TOKEN


def surveyed_tokens(source: Source) -> float:
    """Closer than `expected_tokens`, where reading the text is quick. The run then reuses the survey."""
    if source.size > SURVEY_CHARS and not source.settings.max_documents:
        return expected_tokens(source)
    survey = Surveyor(Cache(source.settings.cache_dir)).survey(source)
    sample = "".join(survey.texts)
    return survey.chars * len(sample.encode()) / len(sample) / BYTES_PER_TOKEN


def far_exceeds(source: Source, tokens: float | None) -> bool:
    if not tokens or source.size < HUGE_BYTES or source.settings.max_documents:
        return False
    return expected_tokens(source) >= FAR_MORE * tokens


def _even_sample(stream: Iterable[Bundle]) -> tuple[list[str], int]:
    """The sections whose number has a hash under a limit, which sinks as they come. And all characters."""
    kept: list[str] = []
    hashes: list[np.ndarray] = []
    limit = (1 << 64) - 1
    kept_chars = sections = chars = 0
    for bundle in stream:
        new_hashes = mix(np.arange(sections, sections + len(bundle.texts), dtype=np.uint64))
        sections += len(bundle.texts)
        chars += bundle.chars
        chosen = np.flatnonzero(new_hashes <= limit)
        new = list(map(bundle.texts.__getitem__, chosen.tolist()))
        kept += new
        kept_chars += sum(map(len, new))
        hashes.append(new_hashes[chosen])
        while kept_chars > SURVEY_CHARS or len(kept) > SURVEY_SECTIONS:
            limit = limit * 3 // 4
            all_hashes = np.concatenate(hashes)
            kept = list(compress(kept, (all_hashes <= limit).tolist()))
            kept_chars = sum(map(len, kept))
            hashes = [all_hashes[all_hashes <= limit]]
    return kept, chars
