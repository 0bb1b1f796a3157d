"""The validation text, chosen before tokenizing so that it is the same for every tokenizer and seed."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, islice
from typing import NamedTuple, Self

import numpy as np

from llama_small.data.origins import HELD_OUT_SHARE, Origin, validation_origins
from llama_small.data.shuffle import keyed, permute
from llama_small.data.text.passages import (
    PASSAGE_CHARS,
    first_within,
    lowest_by_hash,
    spread_evenly,
    water_level,
)
from llama_small.data.text.recurrence import COMMON, RUN_LETTERS, Runs
from llama_small.data.text.sieve import HeldOutText
from llama_small.data.text.survey import Surveyor
from llama_small.data.token_cache import Cache, Draft, Entry, Facts
from llama_small.errors import UserError
from llama_small.reading.documents import Reader
from llama_small.reading.formats.records import SECTION_CHARS, Section
from llama_small.reading.sources import Source, Sources
from llama_small.storage import fingerprint
from llama_small.tokenizer.interface import Tokenizer

# With fewer documents than this, passages are held out: a handful of whole ones would be a poor sample.
MANY_DOCUMENTS = 1000
SHORTEST_PASSAGE_CHARS = 128


class Part(NamedTuple):
    """The text of one validation set."""

    origin: Origin
    sections: int
    documents: int
    text_bytes: int


class ValidationText:
    def __init__(self, entry: Entry, origins: list[Origin], given: list[Source]) -> None:
        self._entry = entry
        self._given = given  # the validation and test files
        facts = entry.facts
        self.fingerprint: str = facts["fingerprint"]
        self.bad_records: int = facts["bad_records"]
        self.parts = [Part(origin, *sizes) for origin, sizes in zip(origins, facts["parts"], strict=True)]
        self.text_bytes = sum(part.text_bytes for part in self.parts)

    @classmethod
    def of(cls, sources: Sources, surveyor: Surveyor) -> Self:
        settings = sources.training[0].settings
        origins = [origin for origin in validation_origins(sources) if origin.share != 0]
        keys = [(surveyor.key(s) if is_held_out else s.key, share) for s, share, is_held_out in origins]
        tests = sources.test if any(origin.is_held_out for origin in origins) else []
        inputs = (keys, [source.key for source in tests], settings.val_documents, settings.val_bytes)
        entry = surveyor.cache.open("validation", inputs, partial(_write, origins, tests, surveyor))
        return cls(entry, origins, [*sources.validation, *sources.test])

    def encodable(self, tokenizer: Tokenizer, cache: Cache) -> Self:
        """Without the sections that `tokenizer` can't encode, which count as bad records."""
        if not (fault_in := tokenizer.fault_finder()):
            return self

        def kept(sections: Iterator[Section]) -> Iterator[Section]:
            is_unbroken = False
            for section in sections:
                if is_kept := not fault_in(section.text):
                    yield Section(section.text, continues=section.continues and is_unbroken)
                is_unbroken = is_kept

        def write(draft: Draft) -> Facts:
            sections = self.sections()
            facts = _write_parts((kept(islice(sections, part.sections)) for part in self.parts), draft)
            if not (count := sum(count for count, _, _ in facts["parts"])):
                raise UserError(
                    f"none of the validation text is left: {fault_in(next(self.sections()).text)}."
                )
            skipped = sum(part.sections for part in self.parts) - count
            return self._entry.facts | facts | {"bad_records": self.bad_records + skipped}

        entry = cache.open("validation", (self._entry.facts, tokenizer.fingerprint), write)
        return type(self)(entry, [part.origin for part in self.parts], self._given)

    def sections(self) -> Iterator[Section]:
        return (Section(**json.loads(line)) for line in self._entry.read("text.jsonl").splitlines())

    def held_out(self) -> HeldOutText:
        """The passages that were held out, and all of the validation and test files."""
        passages: list[str] = []
        if any(part.origin.is_held_out for part in self.parts):
            sections = self.sections()
            for part in self.parts:
                texts = [section.text for section in islice(sections, part.sections)]
                if part.origin.is_held_out:
                    passages += texts

        size = self._entry.facts["passage_chars"]
        key = fingerprint([source.key for source in self._given], passages, size)
        return HeldOutText(key, partial(_texts_of, self._given), passages, size)


def _texts_of(sources: list[Source]) -> Iterator[str]:
    return (section.text for source in sources for section in Reader(source.files, source.settings))


class _Files:
    """What validation files have to offer."""

    def __init__(self, source: Source) -> None:
        self._source = source
        sizes = array("q")
        for section in (reader := Reader(source.files, source.settings)):
            earlier = sizes.pop() if section.continues else 0
            sizes.append(earlier + len(section.text.encode()))
        if not sizes:
            raise UserError(f"there is no validation text in {source.name}.")
        self.bad_records = reader.tally.bad
        self.documents = len(sizes)
        self._sizes = np.array(sizes)
        self._is_chosen = np.full(len(sizes), True)

    def limit_documents(self, most: int) -> int:
        """Returns the bytes that are left."""
        self._is_chosen = permute(np.arange(self.documents), self.documents, keyed(0)) < most
        return int(self._sizes[self._is_chosen].sum())

    def within(self, budget: int) -> Iterator[Section]:
        sizes = self._sizes[self._is_chosen]
        return spread_evenly(self._chosen(), sizes, budget) if sizes.sum() > budget else self._chosen()

    def _chosen(self) -> Iterator[Section]:
        document = -1
        for section in Reader(self._source.files, self._source.settings):
            document += not section.continues
            if self._is_chosen[document]:
                yield section


class _Passages:
    """What a training source has to offer: its passages or documents with the lowest hashes."""

    bad_records = 0

    def __init__(self, survey: list[str], size: int, budget: float, tests: list[Source]) -> None:
        allowed = HELD_OUT_SHARE * sum(map(len, survey))
        candidates = lowest_by_hash(survey, size, min(allowed, budget))
        # Holding out boilerplate, or a twentieth of each of many copies, would gut the training text.
        runs = Runs(candidates)
        copies = runs.census(survey).copies
        usual = float(np.median(copies))
        # Test text must play no part in choosing the best model either.
        is_fit = (copies < COMMON * usual) & ~runs.mostly_in(_texts_of(tests))
        short = {text.strip() for text in _texts_of(tests) if len(text) < RUN_LETTERS}
        fit = (text for text in compress(candidates, is_fit) if text.strip() not in short)
        self._texts = first_within(fit, allowed / usual)
        self.documents = len(self._texts)

    def limit_documents(self, most: int) -> int:
        """Returns the bytes that are left."""
        del self._texts[most:]
        return sum(len(text.encode()) for text in self._texts)

    def within(self, budget: int) -> Iterator[Section]:
        return map(Section, first_within(self._texts, budget))


def _write(origins: list[Origin], tests: list[Source], surveyor: Surveyor, draft: Draft) -> Facts:
    settings = origins[0].source.settings
    budget = settings.val_bytes if isinstance(settings.val_bytes, int) else 1 << 62
    sizes = [_passage_chars(origin, surveyor, budget) for origin in origins if origin.is_held_out]
    size = min([SECTION_CHARS, *sizes])
    offers = [
        _Passages(surveyor.survey(source).texts, size, budget * (share or 1), tests)
        if is_held_out
        else _Files(source)
        for source, share, is_held_out in origins
    ]
    budgets = _divide(offers, [origin.share for origin in origins], settings.val_documents, budget)

    parts = (offer.within(max(1, round(most))) for offer, most in zip(offers, budgets, strict=True))
    facts = _write_parts(parts, draft)
    if not any(count for count, _, _ in facts["parts"]):
        raise UserError(
            f"there is no validation text in {origins[0].source.name}. Raise --val-bytes, or pass --val-data."
        )
    return facts | {"bad_records": sum(offer.bad_records for offer in offers), "passage_chars": size}


def _write_parts(parts: Iterable[Iterator[Section]], draft: Draft) -> Facts:
    hashed = hashlib.sha256()
    sizes = []
    for sections in parts:
        count = documents = text_bytes = 0
        while some := list(islice(sections, 256)):
            lines = "".join(json.dumps({"text": s.text, "continues": s.continues}) + "\n" for s in some)
            draft.append("text.jsonl", lines.encode())
            hashed.update(lines.encode())
            count += len(some)
            documents += sum(not section.continues for section in some)
            text_bytes += sum(len(section.text.encode()) for section in some)
        sizes.append((count, documents, text_bytes))
    return {"fingerprint": hashed.hexdigest()[:24], "parts": sizes}


def _divide(
    offers: Sequence[_Files | _Passages], shares: list[float | None], documents: int, budget: int
) -> list[float]:
    """Divides the documents among the offers, and returns the bytes that each may give."""
    if weights := [share for share in shares if share]:
        pairs = list(zip(offers, weights, strict=True))
        # The scarcest source sets the total, since more of the others would outweigh it in the loss.
        totals = [offer.limit_documents(max(1, int(documents * share))) / share for offer, share in pairs]
        return [min(budget, *totals) * share for share in weights]
    # --val-data paths get equal parts, and what a small one leaves goes to the others.
    most = max(1, int(water_level(np.array([offer.documents for offer in offers]), documents)))
    sizes = np.array([offer.limit_documents(most) for offer in offers])
    return [water_level(sizes, budget)] * len(offers)


def _passage_chars(origin: Origin, surveyor: Surveyor, budget: int) -> int:
    survey = surveyor.survey(origin.source)
    if survey.documents >= MANY_DOCUMENTS:
        size = max(survey.chars // 100, 1024)
    else:
        size = min(survey.chars // MANY_DOCUMENTS, PASSAGE_CHARS)
    if origin.share and origin.share < 1:  # It takes many passages to meet a share closely.
        size = min(size, int(budget * origin.share) // 32)
    return min(max(size, SHORTEST_PASSAGE_CHARS), budget)
