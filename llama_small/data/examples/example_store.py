"""Tokenized examples in the cache, written a chunk at a time and then memory-mapped."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import numpy as np

from llama_small.config.tuning_settings import Fields
from llama_small.console import Progress
from llama_small.data.examples.overlap import MARKS, Kind, digest_of, marks_of
from llama_small.data.token_cache import Cache, Draft, Entry, Facts
from llama_small.errors import UserError
from llama_small.reading.conversations import read_conversations
from llama_small.reading.documents import Tally, digest
from llama_small.reading.formats.records import FormatError, RecordError
from llama_small.reading.schema.record_shapes import Conversation, Message
from llama_small.reading.sources import Source
from llama_small.tokenizer.chat import Chat, LostTextError, Part
from llama_small.tokenizer.json_tokenizer import JsonTokenizer
from llama_small.tokenizer.templates import FIXED_DATE

CHUNK_CHARS = 1 << 20
TOKENS_FILE = "tokens.bin"
STARTS_FILE = "starts.bin"
FACTS_FILE = "facts.bin"
MARKS_FILE = "marks.bin"
FACTS = np.dtype(
    [
        ("number", "<i8"),
        ("first_sequence", "<i8"),
        ("sequences", "<i8"),
        ("length", "<i8"),  # of its longest sequence
        ("digest", "<i8"),
        ("prompt", "<i8"),  # the digest of its opening prompt
        ("bytes", "<i8"),
        ("response_bytes", "<i8"),
    ]
)


class _Example(NamedTuple):
    sequences: list[list[Part]]
    marks: list[tuple[int, Kind]]
    content_facts: tuple[int, int, int, int]  # the last four of FACTS


class ExampleStore:
    """`tokens` holds a response's ids as they are, and any other id as its bitwise complement."""

    def __init__(self, entry: Entry) -> None:
        self.tally = Tally(**entry.facts["tally"])
        self.unused_fields: list[str] = entry.facts["unused_fields"]
        self.facts = entry.array(FACTS_FILE, FACTS)
        self.marks = entry.array(MARKS_FILE, MARKS)
        self.tokens = entry.array(TOKENS_FILE, "<i4")
        self.starts = entry.array(STARTS_FILE, "<i8")  # of each sequence, and then the end of the last


def example_store(source: Source, tokenizer: JsonTokenizer, fields: Fields, most: int | None) -> ExampleStore:
    inputs = (
        "examples",
        FACTS.names,
        source.key,
        fields,
        most,
        tokenizer.fingerprint,
        tokenizer.chat_template,
        sorted(tokenizer.stop_ids),
    )
    cache = Cache(source.settings.cache_dir)
    return ExampleStore(
        cache.open("tokens", inputs, lambda draft: _write(draft, source, tokenizer, fields, most))
    )


def _write(draft: Draft, source: Source, tokenizer: JsonTokenizer, fields: Fields, most: int | None) -> Facts:
    chat = Chat(tokenizer, FIXED_DATE)
    markers = () if fields.literal_markers else tuple(tokenizer.markers)
    unused: set[str] = set()
    fault_in = tokenizer.fault_finder()

    def as_example(conversation: Conversation) -> _Example:
        unused.update(name for name, _ in conversation.unused)
        _refuse_formatted(conversation.messages, markers)
        for message in conversation.messages:
            if fault_in and (fault := fault_in(message["content"]) or fault_in(message.get("input", ""))):
                raise RecordError(fault)
        return _example(conversation, chat)

    tally = Tally()
    examples = islice(read_conversations(source.files, source.settings, fields, tally, as_example), most)
    example_count = sequence_count = token_count = 0
    draft.append(STARTS_FILE, np.zeros(1, "<i8"))
    with closing(Progress("Examples", 0, "example")) as progress:
        for chunk in _chunks(examples):
            encoded = chat.encode([parts for example in chunk for parts in example.sequences])
            lengths = [len(sequence.ids) for sequence in encoded]
            ids = np.concatenate([sequence.ids for sequence in encoded]).astype("<i4")
            is_response = np.concatenate([sequence.is_response for sequence in encoded])
            draft.append(TOKENS_FILE, np.where(is_response, ids, ~ids))
            draft.append(STARTS_FILE, token_count + np.cumsum(lengths, dtype="<i8"))

            facts = []
            marks = []
            first = 0
            for number, example in enumerate(chunk, example_count):
                count = len(example.sequences)
                longest = max(lengths[first : first + count]) - 1
                facts.append((number, sequence_count + first, count, longest, *example.content_facts))
                marks += [(number, key, kind) for key, kind in example.marks]
                first += count
            draft.append(FACTS_FILE, np.array(facts, FACTS))
            draft.append(MARKS_FILE, np.array(marks, MARKS))
            example_count += len(chunk)
            sequence_count += len(encoded)
            token_count += len(ids)
            progress.advance(len(chunk))
    if not example_count:
        raise UserError(f"{source.name} has no example with a response.")
    return {"tally": dataclasses.asdict(tally), "unused_fields": sorted(unused)}


def _example(conversation: Conversation, chat: Chat) -> _Example:
    messages = conversation.messages
    try:
        sequences = chat.sequences(messages, conversation.responses)
    except LostTextError as error:  # Skipping these would drop a whole kind of record.
        raise FormatError(str(error)) from None
    except UserError as error:
        raise RecordError(str(error).rstrip(".")) from None
    if not sequences:
        raise RecordError("the chat template has no prompt for a conversation's opening response")
    sizes = [sum(len(text.encode()) for key, text in m.items() if key != "role") for m in messages]
    opening_prompt = [message for message in messages if message["role"] == "user"][:1]
    content_facts = (
        digest_of(conversation),
        digest(json.dumps(opening_prompt)) >> 1,
        sum(sizes),
        sum(sizes[index] for index in conversation.responses),
    )
    return _Example(sequences, list(marks_of(messages)), content_facts)


def _refuse_formatted(messages: list[Message], markers: tuple[str, ...]) -> None:
    """A marker inside a message is a mention of it. At its edge, it was most likely meant as the token."""
    for message in messages:
        text = message["content"].strip()
        if text.endswith(markers) or (message["role"] == "user" and text.startswith(markers)):
            marker = next(one for one in markers if text.startswith(one) or text.endswith(one))
            raise FormatError(
                f"a message starts or ends with the special token {marker}, as if it were formatted already. "
                "Remove such tokens, which the template adds, or pass --literal-markers to spell them out"
            )


def _chunks(examples: Iterator[_Example]) -> Iterator[list[_Example]]:
    chunk = []
    chars = 0
    for example in examples:
        chunk.append(example)
        chars += sum(len(part.text) for parts in example.sequences for part in parts)
        if chars >= CHUNK_CHARS:
            yield chunk
            chunk = []
            chars = 0
    if chunk:
        yield chunk
