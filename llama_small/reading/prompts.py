"""A file of prompts: a line each, or records as fine-tuning takes them."""

from typing import Any

from llama_small.config.data_settings import DataSettings
from llama_small.errors import UserError
from llama_small.reading.conversations import PROMPT_FIELDS, conversation_in
from llama_small.reading.documents import Reader, Tally
from llama_small.reading.formats.records import USUAL_FIELDS, RecordError, find_field
from llama_small.reading.objects import read_objects
from llama_small.reading.selection import RECORD_KINDS
from llama_small.reading.sources import source_to_score


def read_prompts(settings: DataSettings) -> list[str | list[dict[str, str]]]:
    prompts: list[Any] = []
    source = source_to_score(settings)
    for file in source.files:
        if file.type.kind in RECORD_KINDS:
            prompts += read_objects(file, settings, Tally(), _prompt_in, [*PROMPT_FIELDS, *USUAL_FIELDS])
            continue
        for section in Reader([file], settings):
            prompts.append((prompts.pop() if section.continues else "") + section.text)
    if not prompts:
        raise UserError(f"{source.name} has no prompts.")
    # A space at a line's end can't be seen, and would derail the model.
    return [prompt.rstrip() if isinstance(prompt, str) else prompt for prompt in prompts]


def _prompt_in(record: dict[str, Any]) -> list[dict[str, str]]:
    text = find_field(list(record), None)
    try:
        messages = conversation_in(record, needs_response=False).messages
    except RecordError:
        if not text:
            raise RecordError("no field prompt, question, instruction, messages or text") from None
        messages = conversation_in({"prompt": record[text]}, needs_response=False).messages
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise RecordError("it has no prompt")
    return messages
