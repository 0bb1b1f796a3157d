"""The fixed validation chunk, chosen as text so that it is the same for every tokenizer and seed."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from llama_small import storage
from llama_small.config.data_settings import DataSettings
from llama_small.data.text.passages import (
    PASSAGE_CHARS,
    keep_passages,
    lowest_by_hash,
    passage_digest,
    spread_evenly,
)
from llama_small.data.text.survey import survey
from llama_small.data.token_cache import Cache
from llama_small.errors import UserError
from llama_small.reading.documents import Reader, Tally
from llama_small.reading.formats.records import SECTION_CHARS, Section
from llama_small.reading.sources import Source
from llama_small.storage import fingerprint

HELD_OUT_SHARE = 0.05
# With fewer documents than this, passages are held out: a handful of whole ones would be a poor sample.
MANY_DOCUMENTS = 1000


@dataclass(frozen=True)
class ValidationChunk:
    folder: Path
    fingerprint: str
    text_bytes: int
    is_held_out: bool
    bad_records: int
    passage_chars: int  # the unit in which training text is compared with it

    def sections(self) -> Iterator[Section]:
        with (self.folder / "text.jsonl").open("rb") as lines:
            yield from (Section(**json.loads(line)) for line in lines)

    def remove_from(self, sections: Iterable[Section], tally: Tally) -> Iterator[Section]:
        """Training text without the documents or passages that are validation text."""

        def is_trainable(passage: str) -> bool:
            is_validation = passage_digest(passage) in self._digests
            tally.in_validation += is_validation
            return not is_validation

        return keep_passages(sections, self.passage_chars, is_trainable)

    @cached_property
    def removal_key(self) -> str:
        """Changes whenever `remove_from` could give another result."""
        return fingerprint(sorted(self._digests), self.passage_chars)

    @cached_property
    def _digests(self) -> frozenset[int]:
        return frozenset(np.load(self.folder / "digests.npy").tolist())


def validation_chunk(
    training: list[Source], validation: Source | None, settings: DataSettings, cache: Cache
) -> ValidationChunk:
    origin = validation.key if validation else ([(s.key, s.share) for s in training], settings.max_documents)
    with cache.entry("validation", origin, settings.val_documents, settings.val_bytes) as folder:
        if not folder.exists():
            with storage.atomically(folder) as aside:
                aside.mkdir()
                _build(aside, training, validation, settings)
        return ValidationChunk(folder, **storage.read_json(folder / "chunk.json"))


def _build(folder: Path, training: list[Source], validation: Source | None, settings: DataSettings) -> None:
    budget = settings.val_bytes if isinstance(settings.val_bytes, int) else 1 << 62
    documents: Callable[[], Reader | list[Section]]
    if validation:
        passage_chars = SECTION_CHARS
        documents = lambda: Reader(validation.files, settings, settings.val_documents)  # noqa: E731
    else:
        passage_chars, held_out = _hold_out(training, budget, settings.val_documents)
        documents = held_out.copy

    document_bytes: list[int] = []
    digests = set()
    for section in (first_pass := documents()):
        earlier = document_bytes.pop() if section.continues else 0
        document_bytes.append(earlier + len(section.text.encode()))
        digests.add(passage_digest(section.text))
    np.save(folder / "digests.npy", np.array(sorted(digests), dtype=np.uint64))

    is_too_long = sum(document_bytes) > budget
    hashed, text_bytes = hashlib.sha256(), 0
    with (folder / "text.jsonl").open("wb") as lines:
        for section in spread_evenly(documents(), document_bytes, budget) if is_too_long else documents():
            line = json.dumps({"text": section.text, "continues": section.continues}).encode() + b"\n"
            lines.write(line)
            hashed.update(line)
            text_bytes += len(section.text.encode())
    if not text_bytes:
        raise UserError(f"there is no validation text in {(validation or training[0]).name}.")
    description = {
        "fingerprint": hashed.hexdigest()[:24],
        "text_bytes": text_bytes,
        "is_held_out": validation is None,
        "bad_records": first_pass.tally.bad if isinstance(first_pass, Reader) else 0,
        "passage_chars": passage_chars,
    }
    storage.write_json(folder / "chunk.json", description)


def _hold_out(training: list[Source], budget: int, most: int) -> tuple[int, list[Section]]:
    """The size of a passage, and the passages or documents with the lowest hashes."""
    surveyed = [section for source in training for section in survey(source)]
    chars = sum(len(section.text) for section in surveyed)
    has_many = sum(not section.continues for section in surveyed) >= MANY_DOCUMENTS
    if has_many:
        size = min(max(chars // 100, 1024), SECTION_CHARS)
    else:
        size = min(max(chars // MANY_DOCUMENTS, 128), PASSAGE_CHARS)
    held_out = []
    for source in training:
        source_budget = min(HELD_OUT_SHARE * sum(len(s.text) for s in survey(source)), budget * source.share)
        held_out += lowest_by_hash(survey(source), size, source_budget)[: max(1, int(most * source.share))]
    return size, [Section(text) for text in held_out]
