"""What every format's reader yields, and the words for its faults."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from llama_small.errors import UserError
from llama_small.reading.splits import SPLIT_WORDS

# A long document travels in sections of this many characters, so that memory doesn't grow with it.
SECTION_CHARS = 1 << 15
LARGEST_RECORD_CHARS = 1 << 26
TOO_LARGE = f"a record is longer than the limit of {LARGEST_RECORD_CHARS:,} characters"
USUAL_FIELDS = ("text", "content")
SPLIT_FIELD = "split"
REPEATED = object()  # the value of a name that a record has twice


class Section(NamedTuple):
    """A document, or a stretch of a long one. An empty text stands for an empty or null document."""

    text: str
    continues: bool = False  # the previous section's document
    line: int = 0


class Documents(NamedTuple):
    """Whole documents of at most a section each. Python's work on each would exceed the tokenizer's."""

    texts: list[str]
    text: str  # all of them, joined
    line: int = 0  # of the last

    def sections(self) -> Iterator[Section]:
        return (Section(text, line=self.line) for text in self.texts)

    def is_faultless(self) -> bool:
        """If not, they must be read one by one, so that the line at fault can be named."""
        try:
            return b"\0" not in self.text.encode()
        except UnicodeEncodeError:
            return False


class BadRecord(NamedTuple):
    """A record that can't be read, but after which reading can go on."""

    cause: str
    line: int


Text = Section | Documents
Record = Text | BadRecord
Objects = Iterator[tuple[int, dict[str, Any] | BadRecord]]  # records with their fields, after their line


class FormatError(UserError):
    """A fault that ends a file. The reader of documents adds the file's name."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line


class RecordError(Exception):
    """Raised about one record's fields. The reader adds its place, or skips it."""


def wrong_encoding(encoding: str) -> str:
    return (
        f"not {encoding} text. Save this file as UTF-8 (--encoding is only for when all files share another)"
    )


def damaged(error: Exception) -> str:
    return f"the file is cut short or damaged ({str(error).rstrip('.')}). Fetch it again"


def in_bulk(texts: list[str], line: int = 0) -> Documents:
    return Documents(texts, "".join(texts), line)


def sections(text: str, line: int, continues: bool = False) -> Iterator[Section]:
    for start in range(0, len(text) or 1, SECTION_CHARS):
        yield Section(text[start : start + SECTION_CHARS], continues or start > 0, line)


def find_field(names: list[str], wanted: str | None) -> str | None:
    """`wanted`, or else a usual field, as `names` spell it."""
    spellings = {name.strip().lower(): name for name in reversed(names)}
    for candidate in [wanted] if wanted else USUAL_FIELDS:
        if found := candidate if candidate in names else spellings.get(candidate.lower()):
            return found
    return None


def as_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        fields |= {name: REPEATED for name in counts if counts[name] > 1}
    return fields


def repeated(name: str) -> str:
    return f'two fields or columns are named "{name}". Rename one'


def no_field(wanted: str | None, names: list[str]) -> str:
    found = ", ".join(repr(name[:40])[1:-1] for name in names[:20]) or "none"
    return f'no field "{wanted or USUAL_FIELDS[0]}" (found: {found}). Pass --text-field with the right one'


class SplitField:
    """Refuses a file in which a field tells training records from validation or test records."""

    def __init__(self, has_splits: bool) -> None:
        self._has_splits = has_splits
        self._seen: set[str | None] = set()

    def check(self, record: dict[str, Any], line: int) -> None:
        if self._has_splits and SPLIT_FIELD in record:
            self._seen.add(SPLIT_WORDS.get(str(record[SPLIT_FIELD]).lower()))
            if "train" in self._seen and not self._seen.isdisjoint(["validation", "test"]):
                raise FormatError(
                    f'the field "{SPLIT_FIELD}" puts the records in several splits. Save each split as a '
                    "file of its own, or pass --no-splits to read them all alike",
                    line,
                )
