"""Which training examples repeat something of the held-out ones.

An example leaves marks: hashes of its exchanges (a prompt and its response), of its responses and of its
opening prompt, all without the system message, letter case and spacing. A training example is left out if
it shares a mark with a held-out one, unless that is a stock phrase, as "Thanks" and "You're welcome" are.
"""

import json
from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from llama_small.reading.documents import digest
from llama_small.reading.schema.record_shapes import Conversation, Message

MARKS = np.dtype([("example", "<i8"), ("key", "<i8"), ("kind", "i1")])
# A prompt or a response of fewer characters, such as "yes", recurs by chance.
LONG_TEXT = 48
LONG_EXCHANGE = 96
# A phrase is stock once more conversations than this have it.
FEW_CONVERSATIONS = 4
# A whole example or a long exchange is stock only if it is in this many (or half), and in this share.
MANY_CONVERSATIONS = 20
MANY_SHARE = 0.05


class Kind(IntEnum):
    SHORT_PROMPT = 0
    SHORT_RESPONSE = 1
    PROMPT = 2
    RESPONSE = 3
    EXCHANGE = 4
    BEGINNING = 5  # the exchanges up to one that isn't the last
    LONG_EXCHANGE = 6
    WHOLE = 7


def digest_of(conversation: Conversation) -> int:
    """Equal only for exact copies."""
    unscored = [
        index
        for index, message in enumerate(conversation.messages)
        if message["role"] == "assistant" and index not in conversation.responses
    ]
    return digest(json.dumps([*conversation.messages, *unscored])) >> 1


def marks_of(messages: Sequence[Message]) -> Iterator[tuple[int, Kind]]:
    turns = [message for message in messages if message["role"] != "system"]
    asked = ""
    so_far = 0
    for number, turn in enumerate(turns, 1):
        text = " ".join(f"{turn['content']} {turn.get('input', '')}".casefold().split())
        is_long = len(text) >= LONG_TEXT
        if turn["role"] != "assistant":
            asked += text
            if number == 1:
                yield _key("prompt", text), Kind.PROMPT if is_long else Kind.SHORT_PROMPT
            continue
        yield _key("response", text), Kind.RESPONSE if is_long else Kind.SHORT_RESPONSE
        exchange = _key(asked, text)
        yield exchange, Kind.LONG_EXCHANGE if len(asked) + len(text) >= LONG_EXCHANGE else Kind.EXCHANGE
        so_far = _key(so_far, exchange) if so_far else exchange
        yield so_far, Kind.WHOLE if number == len(turns) else Kind.BEGINNING
        asked = ""


def repeating(training: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Given the marks of both, the training examples that have to be left out."""
    held_out = held_out[held_out["kind"] >= Kind.PROMPT]
    shared = training[np.isin(training["key"], held_out["key"])]

    # A conversation counts once, however many of its beginnings are examples too.
    wholes = training[training["kind"] == Kind.WHOLE]
    is_continued = np.isin(wholes["key"], training["key"][training["kind"] == Kind.BEGINNING])
    conversations = np.unique(wholes["example"][~is_continued])
    counted = shared[np.isin(shared["example"], conversations)]
    pairs = np.unique(np.column_stack([counted["key"], counted["example"]]), axis=0)
    keys, counts = np.unique(pairs[:, 0], return_counts=True)

    both = np.concatenate([shared, held_out])
    is_distinctive = np.isin(keys, both["key"][both["kind"] >= Kind.LONG_EXCHANGE])
    total = len(conversations)
    many = max(FEW_CONVERSATIONS, min(MANY_CONVERSATIONS, total / 2), MANY_SHARE * total)
    stock = keys[counts > np.where(is_distinctive, many, FEW_CONVERSATIONS)]
    return np.unique(shared["example"][~np.isin(shared["key"], stock)])


def describe_overlap(training: np.ndarray, held_out: np.ndarray) -> str:
    is_trained_on = np.isin(held_out["key"], training["key"])

    def share(*kinds: Kind) -> str:
        is_of_kind = np.isin(held_out["kind"], kinds)
        return f"{is_trained_on[is_of_kind].sum():,} of {is_of_kind.sum():,}"

    return (
        f"{share(Kind.SHORT_PROMPT, Kind.PROMPT)} opening prompts and "
        f"{share(Kind.SHORT_RESPONSE, Kind.RESPONSE)} responses also occur in training, "
        f"{share(Kind.EXCHANGE, Kind.LONG_EXCHANGE)} after the same prompt"
    )


def _key(first: object, second: object) -> int:
    return digest(f"{first}\0{second}") >> 1
