"""Which files of a folder are training text, which are a validation split, and which are neither."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from llama_small.data.files import DataFile, FileType, file_type
from llama_small.data.formats import sniff
from llama_small.data.listing import list_files
from llama_small.errors import UserError
from llama_small.locations import without_secrets

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "eval": "validation",
    "test": "test",
}
RECORD_KINDS = ("json", "csv", "parquet")
HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|__pycache__/|~\$)|~$")
METADATA = re.compile(
    r"(^|/)((readme|licen[sc]e|copying|notice|citation|(sha\d*|md5)sums?|checksums?)(\.\w+)?"
    r"|_success|desktop\.ini|[^/]*\.(crc|lock|md5|sha256)"
    r"|(dataset_(infos?|dict)|state|metadata|manifest|stats|croissant|datapackage|dataset-metadata)\.json)$",
    re.IGNORECASE,
)
RUN_FOLDER_MARK = "run.lock"


@dataclass
class Selection:
    """The files of one --data or --val-data path, by split. Files of no split are "train"."""

    location: str
    splits: dict[str, list[DataFile]] = field(default_factory=lambda: defaultdict(list))
    passed_over: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def for_training(self) -> list[DataFile]:
        return self._first_of("train")

    def for_validation(self) -> list[DataFile]:
        return self._first_of("validation", "test", "train")

    def _first_of(self, *splits: str) -> list[DataFile]:
        chosen = next((split for split in splits if self.splits[split]), None)
        for split, files in self.splits.items():
            if split != chosen and files:
                self.passed_over[f"{split} split"] = [file.name.rpartition("/")[2] for file in files]
        if chosen is None:
            raise UserError(f"{self.location} has no text to use ({self.describe_passed_over()}).")
        return self.splits[chosen]

    def describe_passed_over(self) -> str:
        reasons = [f"{reason}: {some(names)}" for reason, names in self.passed_over.items()]
        return "passed over " + "; ".join(reasons)


def select(location: str) -> Selection:
    listing, selection = list_files(location), Selection(without_secrets(location))
    if listing.named_outright:
        selection.splits["train"] = list(listing.files.values())
        return selection

    runs = tuple(n.removesuffix(RUN_FOLDER_MARK) for n in listing.files if n.endswith(RUN_FOLDER_MARK))
    types: dict[str, FileType] = {}
    for name, file in listing.files.items():
        named_as = file_type(name)
        if HIDDEN.search(name):
            selection.passed_over["hidden"].append(name)
        elif METADATA.search(name) or name.startswith(runs):
            selection.passed_over["metadata"].append(name)
        elif named_as.kind == "unknown" and sniff(file) == "binary":
            selection.passed_over["binary"].append(name)
        else:
            types[name] = named_as

    for name in _side_files(types, listing.files):
        selection.passed_over["beside the data"].append(name)
        del types[name]

    # A glob such as test-* names its split outright.
    splits = {} if _split_in(listing.pattern.lower()) else _splits(types)
    training = {name: types[name] for name in types if splits.get(name, "train") == "train"}
    _refuse_copies(selection.location, training, [name for name in splits if splits[name] == "train"])
    for name in types:
        selection.splits[splits.get(name, "train")].append(listing.files[name])
    return selection


def some(names: list[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def _side_files(types: dict[str, FileType], files: dict[str, DataFile]) -> list[str]:
    """Scripts and notes beside shards, or JSON and CSV files in a source tree."""
    size: Counter[str] = Counter()
    for name, named_as in types.items():
        size["records" if named_as.kind in RECORD_KINDS else named_as.kind] += files[name].size
    if size["records"] > size["source"] + size["text"]:
        return [name for name, t in types.items() if t.kind == "source" or t.suffix in ("md", "rst")]
    if size["source"] > size["records"] + size["text"]:
        return [name for name, t in types.items() if t.kind == "csv" or t.suffix == "json"]
    return []


_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])")
_ONLY_A_SPLIT_WORD = re.compile(rf"(?:^|/)({'|'.join(SPLIT_WORDS)})(?:[-_. \d]|of|set|data)*(?=/|$)")


def _split_in(stem: str, pattern: re.Pattern[str] = _SPLIT_WORD) -> str | None:
    words = pattern.findall(stem)
    return SPLIT_WORDS[words[-1]] if words else None


def _splits(types: dict[str, FileType]) -> dict[str, str]:
    """The split that each file is named as, if any."""
    candidates = {name: t for name, t in types.items() if t.kind != "source" and _SPLIT_WORD.search(t.stem)}
    stems = {t.stem for t in candidates.values()}
    splits = {}
    for name, named_as in candidates.items():
        # wiki.test.txt beside wiki.train.txt is a split; the-turing-test.txt is a book.
        twins = {_SPLIT_WORD.sub(word, named_as.stem) for word in SPLIT_WORDS} & stems
        loosely = named_as.kind in RECORD_KINDS or len(twins) > 1
        if split := _split_in(named_as.stem, _SPLIT_WORD if loosely else _ONLY_A_SPLIT_WORD):
            splits[name] = split
    return splits


def _refuse_copies(location: str, types: dict[str, FileType], named_train: list[str]) -> None:
    def refuse(what: str, names: list[str]) -> None:
        if len(names) > 1:
            raise UserError(f"{location} holds several {what}: {some(names, 8)}. Name the one to use.")

    def parent(name: str) -> str:
        before = _SPLIT_WORD.split(types[name].stem, maxsplit=1)[0]
        return name[: before.rfind("/") + 1] or "./"

    refuse("configurations of a data set", sorted({parent(name) for name in named_train}))
    refuse("copies of the training split", list({types[name].kind: name for name in named_train}.values()))
    by_stem = defaultdict(list)
    for name, named_as in types.items():
        if named_as.kind != "source":
            by_stem[named_as.stem].append(name)
    for names in by_stem.values():
        if len({(types[name].kind, types[name].compression) for name in names}) > 1:
            refuse("copies of one file", names)
