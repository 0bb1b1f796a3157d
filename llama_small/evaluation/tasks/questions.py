"""Reading the files of a task that is scored by likelihood. This needs no model."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llama_small.config.data_settings import DataSettings
from llama_small.console import say, some
from llama_small.errors import UserError
from llama_small.evaluation.tasks.question_shapes import (
    QUESTION_FIELDS,
    Question,
    Record,
    choice_in,
    last_word_in,
    numbers_of,
    pair_in,
    right_choice,
)
from llama_small.locations import short_name
from llama_small.reading.documents import Tally
from llama_small.reading.faults import faults_named
from llama_small.reading.files import describe
from llama_small.reading.formats.records import FormatError
from llama_small.reading.listing import Found, list_files
from llama_small.reading.objects import read_objects
from llama_small.reading.selection import LeftOut, select
from llama_small.reading.splits import shared_folder
from llama_small.storage import fingerprint

# PIQA's valid.jsonl has its labels in valid-labels.lst. A URL's query may follow.
LABELS_ENDING = "-labels.lst"
JSON_ENDING = re.compile(r"\.jsonl?(\.\w+)?(?=$|\?)")


@dataclass(frozen=True)
class Questions:
    task: str
    label: str  # short, and no path
    by_file: dict[str, list[Question]]

    @property
    def key(self) -> str:
        """Changes whenever a score could."""
        return fingerprint(self.task, self.by_file)


def read_questions(task: str, data: DataSettings) -> Questions:
    """--max-documents applies to each file."""
    files = _choose_files(data)
    root = len(shared_folder([found.file.name for found in files]))
    by_file = {found.file.name[root:]: _read_file(task, found, data)[: data.max_documents] for found in files}
    return Questions(task, some([short_name(location) for location in data.data], 2), by_file)


def _choose_files(data: DataSettings) -> list[Found]:
    """Of each path, the test split, or else the validation split, or else all: the Hub calls BLiMP train."""
    if not data.data:
        raise UserError("no data was named.")
    chosen = {}
    left_out: LeftOut = defaultdict(list)
    for location in data.data:
        files = select([location], data.splits, left_out)
        splits = {found.split for found in files}
        best = next((split for split in ("test", "validation") if split in splits), None)
        for found in files:
            if found.file.name.endswith(LABELS_ENDING):
                continue
            if best and found.split != best:
                left_out[f"not of the {best} split"].append(found.file)
            else:
                chosen[found.file.identity] = found
    if reasons := describe(left_out):
        say(f"Left out: {reasons}. A file that is named is always read.")
    if not chosen:
        raise UserError(f"{some([short_name(location) for location in data.data])} has no file of questions.")
    return list(chosen.values())


def _read_file(task: str, found: Found, data: DataSettings) -> list[Question]:
    text_field = data.text_field or "text"
    shapes: dict[str, Callable[[Record], Question]] = {
        "pairs": pair_in,
        "choice": choice_in,
        "last-word": partial(last_word_in, field=text_field),
    }
    tally = Tally()
    header_names = ["sentence_good", text_field, *QUESTION_FIELDS]
    questions = list(read_objects(found.file, data, tally, shapes[task], header_names))
    if not questions:
        raise UserError(f"{found.file.name} has no questions.")
    if unlabelled := sum(question.right is None for question in questions):
        if unlabelled < len(questions):
            raise UserError(f"{unlabelled:,} questions of {found.file.name} have no label. Give each one.")
        if tally.bad:
            raise UserError(f"{found.file.name} has bad records, so no labels line up with it. Mend them.")
        return _labelled(questions, found, data)
    if tally.bad:
        say(f"Skipped {tally.bad:,} bad records of {found.file.name}")
    return questions


def _labelled(questions: list[Question], found: Found, data: DataSettings) -> list[Question]:
    name = JSON_ENDING.sub("", found.file.name) + LABELS_ENDING
    lack = f'{found.file.name} has no labels. Give each record a "label", or put one on each line of {name}'
    try:
        beside = {
            one.file.name: one.file for one in list_files(JSON_ENDING.sub(LABELS_ENDING, found.location))
        }
    except UserError as error:
        raise UserError(f"{lack}: {error}") from None
    if name not in beside:
        raise UserError(f"{lack}.")
    labelled: list[Question] = []
    with faults_named(beside[name], data, lambda: len(labelled)), beside[name].open() as stream:
        labels = stream.read().decode("utf-8-sig").split()
        if len(labels) != len(questions):
            raise FormatError(f"{len(labels):,} labels for {len(questions):,} questions. Give one for each")
        for line, (question, label) in enumerate(zip(questions, labels, strict=True), 1):
            try:
                labelled.append(question._replace(right=right_choice(label, numbers_of(question.choices))))
            except FormatError as error:
                raise FormatError(str(error), line) from None
    return labelled
