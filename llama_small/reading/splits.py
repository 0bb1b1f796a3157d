"""Which names make a file or folder a split."""

import re
from collections import defaultdict
from collections.abc import Collection

from llama_small.reading.files import file_type

SPLIT_WORDS = (
    dict.fromkeys(["train", "training"], "train")
    | dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation")
    | dict.fromkeys(["test", "testing", "devtest", "heldout", "holdout"], "test")
)
# These make no split, but as a whole name beside a train split they may well be one.
DOUBTFUL_NAMES = [("evaluation",), ("validate",), ("tests",), ("tst",), ("unseen",)]
# Numbers, sizes, hashes and filler, as in train_10M, testset or test-00000-of-00002-a09b74b3ef9c3b56.
NO_WORD = re.compile(r"[0-9a-f]{16,}|\d+(?:[kmb](?![a-z]))?|(?<![a-z])of(?![a-z])|data|set|split|part|shard")
WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")  # as in wikiTest
TWO_WORDS = re.compile(r"(h[eo]ld)[-_ ]out")


def with_folders(path: str) -> list[str]:
    """a/b/c.txt -> a/, a/b/, a/b/c.txt"""
    return [path[: name.end()] for name in re.finditer(r"[^/]+/?", path)]


def parent(path: str) -> str:
    return path[: path.rstrip("/").rfind("/") + 1]


def shared_folder(paths: Collection[str]) -> str:
    """Up to its last slash. `os.path.commonpath` would garble a URL."""
    folder = min(paths)[: min(paths).rfind("/") + 1]
    while not all(path.startswith(folder) for path in paths):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return folder


def name_splits(paths: Collection[str]) -> dict[str, str]:
    """The split of each file or folder/ that is one, and "unclear" for each that may be one."""
    words = {path: _split_and_other_words(path) for path in paths}
    alike = defaultdict(set)
    for path, (split, others) in words.items():
        alike[parent(path), others].add(split)
    at_the_top = {split for path, (split, _) in words.items() if not parent(path)}
    splits = {}
    for path, (split, others) in words.items():
        # A lone folder, such as docs/dev/, is too often something else.
        is_whole_name = not others and (split == "train" or not path.endswith("/"))
        tells_siblings_apart = len(alike[parent(path), others] - {""}) > 1
        is_all_there_is = not parent(path) and at_the_top == {split}
        if split and (is_whole_name or tells_siblings_apart or is_all_there_is):
            splits[path] = split
    with_train = {
        parent(path) for path in splits if splits[path] == "train" and file_type(path).kind != "source"
    }
    for path, (split, others) in words.items():
        if split in ("validation", "test") and (
            not others or "" in alike[parent(path), others] or parent(path) in with_train
        ):
            splits.setdefault(path, "unclear")
        elif not split and others in DOUBTFUL_NAMES and parent(path) in with_train:
            splits[path] = "unclear"
    return splits


def mentions_held_out(path: str) -> bool:
    return _split_and_other_words(path)[0] in ("validation", "test")


def _split_and_other_words(path: str) -> tuple[str, tuple[str, ...]]:
    name = WORD_START.sub(" ", path.removeprefix(parent(path)))
    stem = TWO_WORDS.sub(r"\1out", file_type(name).stem)
    words = re.findall(r"[^\W_]+", NO_WORD.sub(" ", stem))
    word = next((word for word in reversed(words) if word in SPLIT_WORDS), "")
    return SPLIT_WORDS.get(word, ""), tuple(other for other in words if other != word)
