"""Tokenized examples in the cache, written a chunk at a time and then memory-mapped."""

import dataclasses
import json
from array import array
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llama_small import storage
from llama_small.console import Progress
from llama_small.data.token_cache import Cache
from llama_small.errors import UserError
from llama_small.reading.conversations import Conversation, Fields, read_conversations
from llama_small.reading.documents import Tally, digest
from llama_small.reading.formats.records import RecordError
from llama_small.reading.sources import Source
from llama_small.tokenizer.chat import Chat, Part
from llama_small.tokenizer.json_tokenizer import JsonTokenizer

CHUNK_CHARS = 1 << 20
FACTS = np.dtype(
    [(name, "<i8") for name in ("start", "length", "digest", "prompt", "bytes", "response_bytes")]
)


class _Example(NamedTuple):
    parts: list[Part]
    digest: int
    prompt: int  # the digest of all but the responses
    bytes: int
    response_bytes: int


class ExampleStore:
    """`tokens` holds a response's ids as they are, and any other id as its bitwise complement."""

    def __init__(self, folder: Path) -> None:
        self.tally = Tally(**storage.read_json(folder / "store.json"))
        self.facts: np.ndarray = np.load(folder / "facts.npy", mmap_mode="r")
        self.tokens: np.ndarray = np.memmap(folder / "tokens.bin", "<i4", "r")


def example_store(source: Source, tokenizer: JsonTokenizer, fields: Fields, most: int | None) -> ExampleStore:
    inputs = (
        "examples",
        FACTS.names,
        source.key,
        fields,
        most,
        tokenizer.fingerprint,
        tokenizer.chat_template,
    )
    with Cache(source.settings.cache_dir).entry("tokens", *inputs) as folder:
        if not folder.exists():
            with storage.atomically(folder) as aside:
                aside.mkdir()
                _write(aside, source, Chat(tokenizer), fields, most)
        return ExampleStore(folder)


def _write(folder: Path, source: Source, chat: Chat, fields: Fields, most: int | None) -> None:
    def with_parts(conversation: Conversation) -> _Example:
        try:
            parts = chat.parts(messages := conversation.messages)
        except UserError as error:
            raise RecordError(str(error).rstrip(".")) from None
        if not parts:
            raise RecordError("the chat template has no prompt for a conversation's opening response")
        sizes = [(turn["role"], len((turn["content"] + turn.get("input", "")).encode())) for turn in messages]
        responses = sum(size for role, size in sizes if role == "assistant")
        asked = [turn for turn in messages if turn["role"] != "assistant"]
        digests = digest(json.dumps(messages)) >> 1, digest(json.dumps(asked)) >> 1
        return _Example(parts, *digests, sum(size for _, size in sizes), responses)

    tally, facts, written = Tally(), array("q"), 0
    examples = islice(read_conversations(source.files, source.settings, fields, tally, with_parts), most)
    with (folder / "tokens.bin").open("wb") as file, closing(Progress("Examples", 0, "example")) as progress:
        for chunk in _chunks(examples):
            for example, encoded in zip(chunk, chat.encode([one.parts for one in chunk]), strict=True):
                ids = np.array(encoded.ids, "<i4")
                file.write(np.where(encoded.is_response, ids, ~ids).data)
                facts.extend([written, len(ids) - 1, *example[1:]])
                written += len(ids)
            progress.advance(len(chunk))
    if not written:
        raise UserError(f"{source.name} has no example with a response.")
    np.save(folder / "facts.npy", np.frombuffer(facts, FACTS))
    storage.write_json(folder / "store.json", dataclasses.asdict(tally))


def _chunks(examples: Iterator[_Example]) -> Iterator[list[_Example]]:
    chunk, chars = [], 0
    for example in examples:
        chunk.append(example)
        if (chars := chars + sum(len(part.text) for part in example.parts)) >= CHUNK_CHARS:
            yield chunk
            chunk, chars = [], 0
    yield chunk
