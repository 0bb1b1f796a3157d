"""Files of fine-tuning records as conversations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from llama_small.config.data_settings import DataSettings
from llama_small.config.tuning_settings import Fields
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.reading.documents import Tally
from llama_small.reading.faults import faults_named
from llama_small.reading.files import DataFile
from llama_small.reading.formats import read_fields
from llama_small.reading.formats.records import USUAL_FIELDS
from llama_small.reading.formats.text_field import cell_may_be_text
from llama_small.reading.objects import read_objects
from llama_small.reading.schema.record_fields import Record, lost_fields
from llama_small.reading.schema.record_shapes import (
    PROMPT_FIELDS,
    RESPONSE_FIELDS,
    TURN_FIELDS,
    Conversation,
    conversation_in,
)

RECORDS_TO_RECOGNISE = 100


def tell_unused(names: Sequence[str]) -> None:
    if names:
        say(f"Unused fields: {', '.join(names[:20])}")


def header_names(fields: Fields) -> Sequence[str]:
    """A table's header has one of these."""
    return [fields.prompt] if fields.prompt else [*PROMPT_FIELDS, *TURN_FIELDS]


def holds_examples(file: DataFile, settings: DataSettings, fields: Fields | None) -> bool:
    """False for plain text. A few broken records at the top of the file don't decide it."""
    fields = fields or Fields()
    if fields.prompt:
        return True
    if settings.text_field:
        return False

    def is_example(values: dict[str, Any]) -> bool:
        record = Record(values, fields.ignored)
        if record.find([*TURN_FIELDS, "chosen"]):
            return True
        if record.find(USUAL_FIELDS):
            return bool(record.find(PROMPT_FIELDS) and record.find(RESPONSE_FIELDS))
        # With several unknown fields of text, the error must name the flags for examples too.
        texts = [value for _, value in record.unused() if isinstance(value, str) and cell_may_be_text(value)]
        return bool(record.find(PROMPT_FIELDS)) or len(texts) > 1

    return any(map(is_example, _first_records(file, settings, header_names(fields))))


def refuse_fields_beside_text(file: DataFile, settings: DataSettings, fields: Fields) -> None:
    """In a fine-tune, a summary or a label beside the text is likely what the model should learn."""
    if settings.text_field:
        return
    for values in _first_records(file, settings, USUAL_FIELDS):
        record = Record(values, fields.ignored)
        if text_field := record.find(USUAL_FIELDS):
            text = str(record.take(text_field))
            if lost := lost_fields(record.unused(), [text]):
                name = next(iter(lost))
                raise UserError(
                    f'{file.name} has the field "{name}" beside "{text_field}". If one answers the other, '
                    f"pass --prompt-field and --response-field. For the text alone, pass --text-field "
                    f"{text_field}."
                )


def _first_records(file: DataFile, settings: DataSettings, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    # A fault is reported by whichever reader then takes the file.
    with suppress(UserError), faults_named(file, settings, lambda: 0):
        records = (record for _, record in read_fields(file, settings, names) if isinstance(record, dict))
        yield from islice(records, RECORDS_TO_RECOGNISE)


def read_conversations(
    files: Sequence[DataFile],
    settings: DataSettings,
    fields: Fields | None,
    tally: Tally,
    convert: Callable[[Conversation], Any] = lambda conversation: conversation,
) -> Iterator[Any]:
    """Each ends with a response. A `RecordError` from `convert` is reported with its record's place."""
    fields = fields or Fields()

    def parse(record: dict[str, Any]) -> Any:
        conversation = conversation_in(record, fields)
        conversation.refuse_lost_fields()
        del conversation.messages[max(conversation.responses, default=-1) + 1 :]
        needed = ["assistant"] if conversation.is_completion else ["user", "assistant"]
        texts = [m["content"] + m.get("input", "") for m in conversation.messages if m["role"] in needed]
        if not texts or not all(map(str.strip, texts)):
            tally.empty += 1
            return None
        return convert(conversation)

    for file in files:
        yield from filter(None, read_objects(file, settings, tally, parse, header_names(fields)))
