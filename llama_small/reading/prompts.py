"""A file of prompts: a line each, or records as fine-tuning takes them."""

from typing import Any

from llama_small.config.data_settings import DataSettings
from llama_small.config.tuning_settings import Fields
from llama_small.errors import UserError
from llama_small.reading.conversations import tell_unused
from llama_small.reading.documents import Reader, Tally
from llama_small.reading.files import RECORD_KINDS
from llama_small.reading.formats.records import USUAL_FIELDS, RecordError, find_field
from llama_small.reading.objects import read_objects
from llama_small.reading.schema.record_fields import Record
from llama_small.reading.schema.record_shapes import PROMPT_FIELDS, TURN_FIELDS, Message, conversation_in
from llama_small.reading.sources import joined, sources_to_score


def read_prompts(settings: DataSettings) -> list[str | list[Message]]:
    prompts: list[Any] = []
    unused: set[str] = set()

    def prompt_in(record: dict[str, Any]) -> list[Message]:
        conversation = conversation_in(record, _prompt_field(record), needs_response=False)
        unused.update(name for name, _ in conversation.unused)
        messages = conversation.messages
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise RecordError("it has no prompt")
        return messages

    source = joined(sources_to_score(settings))
    for file in source.files:
        if file.type.kind in RECORD_KINDS:
            prompts += read_objects(file, settings, Tally(), prompt_in, [*PROMPT_FIELDS, *USUAL_FIELDS])
            continue
        for section in Reader([file], settings):
            prompts.append((prompts.pop() if section.continues else "") + section.text)
    if not prompts:
        raise UserError(f"{source.name} has no prompts.")
    tell_unused(sorted(unused))
    # A space at a line's end can't be seen, and would derail the model.
    return [prompt.rstrip() if isinstance(prompt, str) else prompt for prompt in prompts]


def _prompt_field(record: dict[str, Any]) -> Fields:
    if Record(record, ()).find([*TURN_FIELDS, *PROMPT_FIELDS]):
        return Fields()
    if text := find_field(list(record), None):
        return Fields(prompt=text)
    raise RecordError("no field prompt, question, instruction, messages or text")
