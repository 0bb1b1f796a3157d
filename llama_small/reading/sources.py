"""From the data flags to the files that are trained on, validated on or scored."""

import glob
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from llama_small.config.data_settings import DataSettings
from llama_small.console import say, short, some
from llama_small.errors import UserError
from llama_small.locations import short_name, without_secrets
from llama_small.reading.files import DataFile, describe
from llama_small.reading.listing import Found, standard_library
from llama_small.reading.selection import LeftOut, of_one_kind, select
from llama_small.reading.splits import mentions_held_out, parent
from llama_small.storage import fingerprint

# A validation split that is below both of these is likelier a note, and no verdict should rest on it.
SMALLEST_SPLIT_BYTES = 2_000
SMALLEST_SPLIT_SHARE = 0.05
# More --val-data paths than this are the files of one set, and no longer each a set with a loss of its own.
MOST_VALIDATION_SETS = 16


@dataclass(frozen=True)
class Source:
    """Files that are read into one stream of tokens."""

    name: str
    files: list[DataFile]
    settings: DataSettings
    share: float = 1.0  # of the training tokens; 0 for a source that is only validated on
    label: str = ""  # short, unique in its list, and no path
    split_of: str | None = None  # the label of the training source beside which it was found
    split_in: tuple[str, ...] = ()  # the folders of that source whose validation split it is

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def key(self) -> str:
        """Changes whenever the documents could."""
        files = "//".join([f"{file.path} {file.size} {file.stamp}" for file in self.files])
        names = ("splits", "text_field", "split_on", "csv_quotes", "encoding", "skip_bad_records")
        return fingerprint(files, *(getattr(self.settings, name) for name in names))


class Sources(NamedTuple):
    training: list[Source]  # one, or with --weights one for each --data path
    validation: list[Source]  # one for each --val-data path, or else the training sources' own splits
    test: list[Source]  # what is neither trained nor validated on: --held-out, and the other splits


def choose_sources(settings: DataSettings) -> Sources:
    validation, unused_test = _held_out_sources(settings.val_data, settings, ("validation", "test"))
    if len(validation) > MOST_VALIDATION_SETS:
        validation = [joined(validation)]
    test, unused_validation = _held_out_sources(settings.held_out, settings, ("test", "validation"))
    set_aside = unused_test + unused_validation
    taken = {file.identity for source in validation + test for file in source.files}
    groups = [(path,) for path in settings.data] if settings.weights else [settings.data]
    weights = settings.weights or (1.0,)
    left_outs: list[LeftOut] = [defaultdict(list) for _ in groups]
    selected = [
        select(paths, settings.splits, left_out, taken) if paths else standard_library()
        for paths, left_out in zip(groups, left_outs, strict=True)
    ]
    # Every validation split is taken first, since another path may lead to it too.
    own_splits = [
        [] if validation else _distinct(_of_splits(files, "validation"), taken, left_out)
        for files, left_out in zip(selected, left_outs, strict=True)
    ]
    kept = []
    for paths, files, own_split, left_out in zip(groups, selected, own_splits, left_outs, strict=True):
        for found in _of_splits(files, "validation", "test"):
            if found.file.identity not in taken:
                left_out[f"{found.split} split"].append(found.file)
                set_aside.append(found.file)
        kept.append(_distinct(_of_splits(files, "", "train"), taken, left_out))
        if not kept[-1]:
            raise _nothing_left(paths, "train on", left_out | {"validation split": _files(own_split)})
    training = [
        replace(source, share=weight / sum(weights))
        for source, weight in zip(_as_sources(kept, settings), weights, strict=True)
    ]
    for source, paths, own_split, left_out in zip(training, groups, own_splits, left_outs, strict=True):
        _tell_read(source)
        _tell_left_out(paths, left_out)
        if own_split:
            validation.append(_own_split(source, own_split))
    if unused := list({file.identity: file for file in set_aside if file.identity not in taken}.values()):
        test.append(Source(some([file.name for file in unused]), unused, settings, label="set aside"))
    return Sources(training, validation, test)


def sources_to_score(settings: DataSettings) -> list[Source]:
    """One for each path that a model is scored on or prompted with: of several splits, the test split."""
    if not settings.data:
        raise UserError("no data was named.")
    return _held_out_sources(settings.data, settings, ("test", "validation"))[0]


def joined(sources: list[Source]) -> Source:
    files = [file for source in sources for file in source.files]
    label = some([source.label for source in sources], 2)
    return Source(some([source.name for source in sources], 2), files, sources[0].settings, label=label)


def _held_out_sources(
    paths: Sequence[str], settings: DataSettings, wanted: tuple[str, str]
) -> tuple[list[Source], list[DataFile]]:
    """Of several splits, the first of `wanted` that is there; and the files of the second, if it lost."""
    if not paths:
        return [], []
    left_out: LeftOut = defaultdict(list)
    data_sets = defaultdict(list)
    for found in select(paths, settings.splits, left_out):
        data_sets[_data_set(found)].append(found)
    chosen = defaultdict(list)
    for files in data_sets.values():
        splits = {found.split for found in files}
        best = next((split for split in wanted if split in splits), "")
        if not best and "train" in splits:
            names = some([found.file.name for found in _of_splits(files, "train")])
            raise UserError(
                f"{names} is a train split, with no test or validation split beside it. To score or "
                "validate on it all the same, name one file alone, or pass --no-splits."
            )
        for found in files:
            if found.split == best:
                chosen[found.location].append(found)
            elif splits == {best, ""} and best and not found.folder:
                raise UserError(
                    f"{found.file.name} is named beside a {best} split, so it may be training text. Name "
                    "only the split, or pass --no-splits to read both."
                )
            else:
                left_out[f"{found.split or 'train'} split"].append(found.file)
    if not chosen:
        raise _nothing_left(paths, "score or validate on", left_out)
    taken: set[object] = set()
    matches = defaultdict(list)
    for path in dict.fromkeys(paths):
        for found in _distinct(chosen[path], taken, left_out):
            # Each match of a glob is a path of its own, as it would be if the shell had expanded it.
            match = (found.folder or found.file.name) if glob.has_magic(path) else path
            matches[match].append(found._replace(location=match))
    _tell_left_out(paths, left_out)
    return _as_sources(list(matches.values()), settings), left_out[f"{wanted[1]} split"]


def _as_sources(groups: list[list[Found]], settings: DataSettings) -> list[Source]:
    """Each is named after the paths that gave it a file."""
    paths = [list(dict.fromkeys(found.location for found in files if found.location)) for files in groups]
    labels = [some([*map(short_name, locations)], 2) or "python" for locations in paths]
    if len(set(labels)) < len(labels):
        labels = [f"{number}-{label}" for number, label in enumerate(labels, 1)]
    return [
        Source(_name(locations), _files(files), settings, label=label)
        for locations, files, label in zip(paths, groups, labels, strict=True)
    ]


def _files(files: list[Found]) -> list[DataFile]:
    return [found.file for found in files]


def _of_splits(files: list[Found], *splits: str) -> list[Found]:
    return [found for found in files if found.split in splits]


def _data_set(found: Found) -> str:
    """The folder whose splits are alternatives to one another."""
    if found.split and not (found.folder and found.split_in.startswith(found.folder)):
        return found.split_in
    return found.folder or parent(found.file.name)


def _own_split(source: Source, files: list[Found]) -> Source:
    name = some([found.file.name for found in files])
    folders = tuple(sorted({found.split_in for found in files}))
    split = replace(source, name=name, files=_files(files), split_of=source.label, split_in=folders)
    if split.size < min(SMALLEST_SPLIT_BYTES, SMALLEST_SPLIT_SHARE * source.size):
        raise UserError(
            f"{name} is named as a validation split, but has only {split.size:,} bytes. Pass --no-splits if "
            "no file is a split, or give it to --val-data to validate on it all the same."
        )
    say(f"Validating on the split found beside the data: {name}")
    return split


def _distinct(files: list[Found], taken: set[object], left_out: LeftOut) -> list[Found]:
    """The files that aren't `taken`, which they now are."""
    distinct = []
    for found in files:
        if not found.file.stamp:
            raise UserError(f"{found.file.name} is a link to nothing. Fetch its file, or delete it.")
        if found.file.identity in taken:
            left_out["named twice, or also validation data"].append(found.file)
        else:
            taken.add(found.file.identity)
            distinct.append(found)
    return of_one_kind(distinct, left_out)


def _name(paths: Sequence[str]) -> str:
    return some([without_secrets(path) for path in paths], 2) or "Python's standard library"


def _tell_read(source: Source) -> None:
    kinds: dict[str, list[DataFile]] = defaultdict(list)
    for file in source.files:
        kinds["other" if file.type.kind == "unknown" else file.type.kind].append(file)
    count = f"{len(source.files):,} files" if len(source.files) > 1 else "1 file"
    mixture = f": {describe(kinds)}" if len(kinds) > 1 else ""
    say(f"Reading {source.name}: {count}, {short(source.size, 'B')}{mixture}")
    names = [file.name for file in source.files if file.type.kind != "source"]
    if doubtful := [short_name(name) for name in names if mentions_held_out(name)]:
        say(f"Training on {some(doubtful)}: a word such as test makes no split here")


def _tell_left_out(paths: Sequence[str], left_out: LeftOut) -> None:
    if size_and_reasons := describe(left_out):
        size = sum(file.size for files in left_out.values() for file in files)
        say(f"Left out {short(size, 'B')} of {_name(paths)}: {size_and_reasons}.{_no_splits(left_out)}")
    if left_out.get("logs"):
        say("To train on logs beside other text, give them a --data path of their own, with --weights")


def _nothing_left(paths: Sequence[str], purpose: str, left_out: dict[str, list[DataFile]]) -> UserError:
    return UserError(
        f"{_name(paths)} has no file left to {purpose}. Left out: {describe(left_out)}. "
        f"A file that is named alone is always read.{_no_splits(left_out)}"
    )


def _no_splits(left_out: dict[str, list[DataFile]]) -> str:
    has_splits = any(reason.endswith(" split") and files for reason, files in left_out.items())
    return " With --no-splits, no file is a split." if has_splits else ""
