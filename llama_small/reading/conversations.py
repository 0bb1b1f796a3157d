"""Files of fine-tuning records as conversations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from llama_small.config.data_settings import DataSettings
from llama_small.config.tuning_settings import Fields
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.reading.documents import Tally
from llama_small.reading.files import DataFile
from llama_small.reading.formats.records import USUAL_FIELDS
from llama_small.reading.objects import read_objects
from llama_small.reading.schema.record_fields import (
    Record,
)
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
        return bool(record.find(PROMPT_FIELDS))

    lenient = replace(settings, skip_bad_records=True)
    with suppress(UserError):  # The reader of text then says what is wrong.
        verdicts = read_objects(file, lenient, Tally(), is_example, header_names(fields))
        return any(islice(verdicts, RECORDS_TO_RECOGNISE))
    return False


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
