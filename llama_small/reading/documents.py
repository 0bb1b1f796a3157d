"""The one reader: files to a stream of checked documents, long ones in sections."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from llama_small.config.data_settings import DataSettings
from llama_small.reading.faults import faults_named, not_text, refuse_unless_skipped
from llama_small.reading.files import RECORD_KINDS, DataFile
from llama_small.reading.formats import kind_of, read_records
from llama_small.reading.formats.records import BadRecord, Documents, Section, Text, in_bulk

# When reading a share of each file, don't open one for less than this.
SMALLEST_READ_CHARS = 1 << 16


@dataclass
class Tally:
    """What a reading has met so far. At the end of a file, it is all that is needed to go on."""

    files: int = 0
    documents: int = 0
    empty: int = 0
    bad: int = 0
    duplicates: int = 0
    in_validation: int = 0  # documents, or stretches of them, that are validation or test text
    in_validation_chars: int = 0
    unspent_chars: float = 0.0


def digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def one_by_one(texts: Iterable[Text]) -> Iterator[Section]:
    for text in texts:
        if isinstance(text, Documents):
            yield from text.sections()
        else:
            yield text


class Reader:
    """Reads `files` in order, or with `char_budget` the start of each, in proportion to its size."""

    def __init__(
        self,
        files: Sequence[DataFile],
        settings: DataSettings,
        max_documents: int | None = None,
        char_budget: float | None = None,
        on_read: Callable[[int], None] = lambda size: None,
        fault_in: Callable[[str], str | None] | None = None,
    ) -> None:
        """`fault_in` gives a further cause for which a text is a bad record, such as a tokenizer's."""
        self.files = files
        self.settings = settings
        self.tally = Tally()
        self._max_documents = max_documents
        self._char_budget = char_budget
        self._on_read = on_read
        self._fault_in = fault_in

    def __iter__(self) -> Iterator[Section]:
        return one_by_one(self.in_bulk())

    def in_bulk(self) -> Iterator[Text]:
        for texts in self.by_file():
            yield from texts

    def by_file(self) -> Iterator[Iterator[Text]]:
        """The text of each file that the tally hasn't counted yet."""
        total_size = sum(file.size or 1 for file in self.files)
        while self.tally.files < len(self.files) and self.tally.documents != self._max_documents:
            file = self.files[self.tally.files]
            self.tally.files += 1
            if self._char_budget is not None:
                self.tally.unspent_chars += self._char_budget * (file.size or 1) / total_size
                is_last = self.tally.files == len(self.files)
                if self.tally.unspent_chars < min(SMALLEST_READ_CHARS, file.size) and not is_last:
                    continue
            yield self._counted(file)

    def _counted(self, file: DataFile) -> Iterator[Text]:
        tally = self.tally
        document_is_open = False
        for record in self._checked(file):
            if isinstance(record, BadRecord):
                tally.bad += 1
                document_is_open = False
                continue
            if isinstance(record, Documents):
                filled = list(filter(str.strip, record.texts))
                tally.empty += len(record.texts) - len(filled)
                tally.documents += len(filled)
                record = record if len(filled) == len(record.texts) else in_bulk(filled)
            elif not (record.continues and document_is_open):
                if tally.documents == self._max_documents:
                    return
                document_is_open = bool(record.text) and not record.text.isspace()
                if not document_is_open:
                    tally.empty += 1
                    continue
                tally.documents += 1
                record = Section(record.text)
            yield record
            if self._char_budget is not None:
                tally.unspent_chars -= len(record.text)
                if tally.unspent_chars <= 0:
                    return

    def _checked(self, file: DataFile) -> Iterator[Text | BadRecord]:
        line = 0
        is_text_file = kind_of(file) not in RECORD_KINDS
        with faults_named(file, self.settings, lambda: line):
            for record in self._records(file):
                line = record.line
                if isinstance(record, Section):
                    record = self._encoding_fault(record, is_text_file) or self._fault(record) or record
                if isinstance(record, BadRecord):
                    refuse_unless_skipped(record, self.settings)
                yield record

    def _records(self, file: DataFile) -> Iterator[Text | BadRecord]:
        for record in read_records(file, self.settings, self._on_read):
            if isinstance(record, Documents) and (self._reaches_a_limit(record) or self._fault(record)):
                yield from record.sections()
            else:
                yield record

    def _fault(self, text: Text) -> BadRecord | None:
        cause = self._fault_in and self._fault_in(text.text)
        return BadRecord(cause, line=0) if cause else None  # Documents in bulk have no lines of their own.

    def _reaches_a_limit(self, documents: Documents) -> bool:
        if self._max_documents and self.tally.documents + len(documents.texts) >= self._max_documents:
            return True
        return self._char_budget is not None and len(documents.text) >= self.tally.unspent_chars

    def _encoding_fault(self, section: Section, is_text_file: bool) -> BadRecord | None:
        text = section.text
        try:
            text.encode()
            position = text.find("\0") if is_text_file else -1
        except UnicodeEncodeError as error:
            position = error.start
        if position < 0:
            return None
        line = section.line + (text.count("\n", 0, position) if is_text_file else 0)
        return not_text(text[position], line, self.settings)
