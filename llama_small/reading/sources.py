"""From the data flags to the files that are trained on and the files that are validated on."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from llama_small.config.data_settings import DataSettings
from llama_small.console import say, short
from llama_small.errors import UserError
from llama_small.locations import short_name
from llama_small.reading.files import DataFile
from llama_small.reading.listing import standard_library
from llama_small.reading.selection import Selection, select, some
from llama_small.storage import fingerprint


@dataclass(frozen=True)
class Source:
    """Files that are read into one stream of tokens."""

    name: str
    files: list[DataFile]
    settings: DataSettings
    share: float = 1.0  # of the training tokens; 0 for a source that is only validated on
    label: str = ""  # short, unique in its list, and no path
    split_of: str | None = None  # the label of the training source beside which it was found

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def key(self) -> str:
        """Changes whenever the documents could."""
        files = "//".join([f"{file.path} {file.size} {file.stamp}" for file in self.files])
        s = self.settings
        return fingerprint(files, s.text_field, s.split_on, s.csv_quotes, s.encoding, s.skip_bad_records)


class Sources(NamedTuple):
    training: list[Source]  # one, or with --weights one for each --data path
    validation: list[Source]  # one for each --val-data path, or else the training sources' own splits


def choose_sources(settings: DataSettings) -> Sources:
    for_training = [select(location) for location in settings.data]
    for_validation = [select(location) for location in settings.val_data]
    taken: set[object] = set()
    validation = _one_each(for_validation, [one.for_validation() for one in for_validation], settings, taken)
    found = [[] if validation else _distinct(one.splits.pop("validation", []), taken) for one in for_training]
    groups = [_training_files(selection, taken) for selection in for_training]
    _tell_passed_over(for_training + for_validation)
    names = [selection.location for selection in for_training]
    if not settings.data:
        training = [Source("Python's standard library", standard_library(), settings, label="python")]
    elif settings.weights:
        training = [
            Source(name, files, settings, weight / sum(settings.weights), label)
            for name, files, weight, label in zip(
                names, groups, settings.weights, _labels(names), strict=True
            )
        ]
    else:
        training = [Source(some(names, 2), [*chain(*groups)], settings, label=some(_labels(names), 2))]
        found = [[*chain(*found)]]
    for source, split in zip(training, found, strict=False):
        if split:
            name = some([file.name for file in split])
            validation.append(Source(name, split, settings, source.share, source.label, source.label))
            say(f"Validating on the split found beside the data: {name}")
    for source in training:
        if not source.files:
            raise UserError(f"{source.name} has no file left to train on: each is named elsewhere too.")
        files = f"{len(source.files):,} file{'s' * (len(source.files) > 1)}"
        say(f"Reading {source.name}: {files}, {short(source.size, 'B')}")
    return Sources(training, validation)


def sources_to_score(settings: DataSettings) -> list[Source]:
    """One for each path that a model is scored on or prompted with: of several splits, the test split."""
    if not settings.data:
        raise UserError("no data was named.")
    selections = [select(location) for location in settings.data]
    sources = _one_each(selections, [selection.for_testing() for selection in selections], settings, set())
    _tell_passed_over(selections)
    return sources


def joined(sources: list[Source]) -> Source:
    files = [file for source in sources for file in source.files]
    label = some([source.label for source in sources], 2)
    return Source(some([source.name for source in sources], 2), files, sources[0].settings, label=label)


def find_sources(settings: DataSettings) -> tuple[list[Source], Source | None]:
    training, validation = choose_sources(settings)
    return training, joined(validation) if validation else None


def source_to_score(settings: DataSettings) -> Source:
    return joined(sources_to_score(settings))


def _one_each(
    selections: list[Selection], groups: list[list[DataFile]], settings: DataSettings, taken: set[object]
) -> list[Source]:
    names = [selection.location for selection in selections]
    return [
        Source(name, distinct, settings, label=label)
        for name, files, label in zip(names, groups, _labels(names), strict=True)
        if (distinct := _distinct(files, taken))
    ]


def _labels(locations: list[str]) -> list[str]:
    names = [short_name(location) for location in locations]
    return [name if names.count(name) == 1 else f"{name}-{n}" for n, name in enumerate(names, 1)]


def _tell_passed_over(selections: list[Selection]) -> None:
    for selection in selections:
        if selection.passed_over:
            say(f"In {selection.location}, {selection.describe_passed_over()}")


def _training_files(selection: Selection, taken: set[object]) -> list[DataFile]:
    files = selection.for_training()
    distinct = _distinct(files, taken)
    if len(distinct) < len(files):
        kept = {file.path for file in distinct}
        reason = "named twice, or also validation data"
        selection.passed_over[reason] = [file.name for file in files if file.path not in kept]
    return distinct


def _distinct(files: list[DataFile], taken: set[object]) -> list[DataFile]:
    distinct = []
    for file in files:
        if file.identity not in taken:
            taken.add(file.identity)
            distinct.append(file)
    return distinct
