"""Which files of a folder are training text, which are a validation split, and which are neither."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from llama_small.errors import UserError
from llama_small.file_names import CACHE_ENTRY, LOCK_FILE
from llama_small.locations import without_secrets
from llama_small.reading.files import DataFile, FileType, file_type
from llama_small.reading.formats import sniff
from llama_small.reading.listing import list_files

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
    r"readme.*|(licen[sc]e|copying|notice|citation|(sha\d*|md5)sums?|checksums?|metadata)(\.\w+)?"
    r"|_success|desktop\.ini|requirements\.txt|.*\.(crc|lock|md5|sha256|ipynb)|(dataset_(infos?|dict)"
    r"|dataset-metadata|config|state|manifest|stats|croissant|datapackage|package(-lock)?)\.json"
    r"|(gsm8k|game24)-\d{8}-\d{6}\.jsonl",  # Our predictions hold test questions.
    re.IGNORECASE,
)
# The files that tell a run or a report. On Windows a lock's file goes when the lock is released.
OUR_FOLDERS = {
    LOCK_FILE: LOCK_FILE,
    "metrics.jsonl": "config.json",
    "report.html": "results.json",
}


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

    def for_testing(self) -> list[DataFile]:
        return self._first_of("test", "validation", "train")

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

    runs = tuple(
        folder + slash
        for folder, slash, name in (path.rpartition("/") for path in listing.files)
        if name in OUR_FOLDERS and folder + slash + OUR_FOLDERS[name] in listing.files
    )
    types: dict[str, FileType] = {}
    for name, file in listing.files.items():
        named_as = file_type(name)
        if HIDDEN.search(name):
            selection.passed_over["hidden"].append(name)
        elif METADATA.fullmatch(name.rpartition("/")[2]) or name.startswith(runs) or CACHE_ENTRY.search(name):
            selection.passed_over["metadata"].append(name)
        elif named_as.kind == "unknown" and sniff(file) == "binary":
            selection.passed_over["binary"].append(name)
        else:
            types[name] = named_as

    for name in _side_files(types, listing.files):
        selection.passed_over["beside the data"].append(name)
        del types[name]

    # A glob such as test-* names its split outright.
    splits = {} if _SPLIT_WORD.search(listing.pattern.lower()) else _splits(types)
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
        others = {name: t for name, t in types.items() if t.kind not in RECORD_KINDS}
        return [
            name
            for name, t in others.items()
            if t.kind == "source"
            or t.suffix in ("md", "rst")
            or files[name].size < min(size["records"] / 10, 1 << 16)
        ]
    if size["source"] > size["records"] + size["text"]:
        return [name for name, t in types.items() if t.kind == "csv" or t.suffix == "json"]
    if size["text"] > 10 * size["source"]:
        return [name for name, t in types.items() if t.kind == "source"]
    return []


_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?:set|data)?(?![a-z])")
_ONLY_NUMBERS = re.compile(r"(?:[-_. \d]|of|set|data)*(?:/|$)")


def _splits(types: dict[str, FileType]) -> dict[str, str]:
    """The split that each file is named as, if any."""
    # The last word counts: the-test-corpus/train.jsonl is for training.
    words = {}
    for name, (stem, _, kind, _) in types.items():
        for word in _SPLIT_WORD.finditer(stem):
            if kind != "source" or "/" in stem[word.end() :]:
                words[name] = word
    siblings = defaultdict(set)
    for word in words.values():
        siblings[word.string[: word.start()]].add(SPLIT_WORDS[word[1]])
    splits = {}
    for name, word in words.items():
        before, after, kind = word.string[: word.start()], word.string[word.end() :], types[name].kind
        # wiki.test.txt beside wiki.train.txt is a split; the-turing-test.txt is a book.
        has_siblings = "train" in siblings[before] and len(siblings[before]) > 1
        stands_alone = before[-1:] in ("", "/") and _ONLY_NUMBERS.match(after)
        if kind == "source":  # train.py and test/ are a program's, unless there is a train/ too.
            is_split = has_siblings
        else:  # docs/dev/ is no split either.
            is_split = (
                kind in RECORD_KINDS
                or has_siblings
                or bool(stands_alone and not (before and word[1] in ("dev", "eval")))
            )
        if is_split:
            splits[name] = SPLIT_WORDS[word[1]]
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
    first_with_stem: dict[str, str] = {}
    for name, named_as in types.items():
        if named_as.kind != "source" and (twin := first_with_stem.setdefault(named_as.stem, name)) != name:
            is_copy = (types[twin].kind, types[twin].compression) != (named_as.kind, named_as.compression)
            refuse("copies of one file", [twin, name] if is_copy else [])
