"""From the data flags to the files that are trained on and the files that are validated on."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from llama_small.config.data_settings import DataSettings
from llama_small.console import say, short
from llama_small.errors import UserError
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
    share: float = 1.0

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def key(self) -> str:
        """Changes whenever the documents could."""
        files = "//".join([f"{file.path} {file.size} {file.stamp}" for file in self.files])
        s = self.settings
        return fingerprint(files, s.text_field, s.split_on, s.csv_quotes, s.encoding, s.skip_bad_records)


def find_sources(settings: DataSettings) -> tuple[list[Source], Source | None]:
    """The training sources (one, unless --weights mixes several) and the validation source, if any."""
    for_training = [select(location) for location in settings.data]
    for_validation = [select(location) for location in settings.val_data]
    found = [selection.for_validation() for selection in for_validation]
    if not for_validation:
        found = [selection.splits.pop("validation", []) for selection in for_training]
    validation_files = _distinct([*chain(*found)], taken=set())
    validation = Source(some([file.name for file in validation_files]), validation_files, settings)
    if validation.files and not for_validation:
        say(f"Validating on the split found beside the data: {validation.name}")

    taken: set[object] = {file.identity for file in validation_files}
    groups = [_training_files(selection, taken) for selection in for_training]
    _tell_passed_over(for_training + for_validation)
    names = [selection.location for selection in for_training]
    if not settings.data:
        sources = [Source("Python's standard library", standard_library(), settings)]
    elif settings.weights:
        shares = [weight / sum(settings.weights) for weight in settings.weights]
        sources = [Source(n, files, settings, s) for n, files, s in zip(names, groups, shares, strict=True)]
    else:
        sources = [Source(some(names, 2), [*chain(*groups)], settings)]
    for source in sources:
        if not source.files:
            raise UserError(f"{source.name} has no file left to train on: each is named elsewhere too.")
        files = f"{len(source.files):,} file{'s' * (len(source.files) > 1)}"
        say(f"Reading {source.name}: {files}, {short(source.size, 'B')}")
    return sources, validation if validation.files else None


def source_to_score(settings: DataSettings) -> Source:
    """The files that a model is scored on or prompted with: of several splits, the test split."""
    if not settings.data:
        raise UserError("no data was named.")
    selections = [select(location) for location in settings.data]
    files = _distinct([file for selection in selections for file in selection.for_testing()], taken=set())
    _tell_passed_over(selections)
    return Source(some([selection.location for selection in selections], 2), files, settings)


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
