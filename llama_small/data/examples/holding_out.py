"""Which examples are validated on, and what that and the test sets take out of training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from llama_small.config.data_settings import DataSettings
from llama_small.config.tuning_settings import Fields
from llama_small.console import say
from llama_small.data.examples.overlap import MARKS, digest_of, marks_of, repeating
from llama_small.data.examples.selected import Selected
from llama_small.data.origins import HELD_OUT_SHARE, validation_origins
from llama_small.reading.conversations import header_names, holds_examples
from llama_small.reading.documents import Tally
from llama_small.reading.objects import read_objects
from llama_small.reading.schema.record_shapes import Conversation, conversation_in
from llama_small.reading.sources import Source, Sources

NO_DIGESTS = np.empty(0, np.int64)


class Unseen(NamedTuple):
    """What training must not repeat."""

    marks: np.ndarray
    digests: np.ndarray
    prompts: np.ndarray = NO_DIGESTS  # opening prompts, with whatever response


class Validation(NamedTuple):
    label: str
    examples: Selected
    offered: Selected | None  # all of the file that they were chosen from; None if they are held out
    key: str = "digest"  # the fact by which they were chosen

    @property
    def unseen(self) -> Unseen:
        examples = self.offered or self.examples
        prompts = examples.facts["prompt"] if self.key == "prompt" else NO_DIGESTS
        return Unseen(examples.marks, examples.facts["digest"], prompts)


def choose_validation(
    sources: Sources,
    training: Sequence[Selected],
    tests: Sequence[Unseen],
    read: Callable[[Source], Selected],
) -> list[Validation]:
    """In sizes that follow the weights. `training` has the examples of each training source."""
    settings = sources.training[0].settings
    known = {source.label: examples for source, examples in zip(sources.training, training, strict=True)}
    origins = validation_origins(sources)
    if settings.val_data:
        return [_from_file(source.label, read(source), 1 / len(origins), settings) for source, *_ in origins]
    shares = [origin.share or 0 for origin in origins]
    chosen = []
    for (source, _, is_held_out), share in zip(origins, shares, strict=True):
        if is_held_out:
            examples = known.get(source.label) or read(source)
            # Test examples must play no part in choosing the best model either.
            candidates = without(examples, tests) if tests else examples
            chosen.append(_held_out(source.label, candidates, share, settings))
        else:
            chosen.append(_from_file(source.label, read(source), share, settings))
    # The scarcest source sets the total, since more of the others would outweigh it in the loss.
    total = min(len(one.examples.facts) / share for one, share in zip(chosen, shares, strict=True) if share)
    counts = [max(1, round(total * share)) if share else 0 for share in shares]
    return [
        one._replace(examples=one.examples.where(slice(count)))
        for one, count in zip(chosen, counts, strict=True)
    ]


def unseen_in_test(source: Source, fields: Fields) -> Unseen:
    """They are only compared, so they need no response, and no field of theirs is refused."""

    def parse(record: dict[str, object]) -> Conversation:
        return conversation_in(record, fields, needs_response=False)

    marks: list[tuple[int, int, int]] = []
    digests: list[int] = []
    tally = Tally()
    lenient = replace(source.settings, skip_bad_records=True)
    for file in source.files:
        if not holds_examples(file, lenient, fields):
            say(f"{file.name} holds no examples, so training can't be checked against it")
            continue
        for conversation in read_objects(file, lenient, tally, parse, header_names(fields)):
            marks += [(len(digests), key, kind) for key, kind in marks_of(conversation.messages)]
            digests.append(digest_of(conversation))
    if tally.bad:
        say(f"{source.name} has {tally.bad:,} bad records, which training can't be checked against")
    return Unseen(np.array(marks, MARKS), np.array(digests, np.int64))


def without(examples: Selected, unseen: Sequence[Unseen]) -> Selected:
    marks, digests, prompts = (np.concatenate(arrays) for arrays in zip(*unseen, strict=True))
    is_held_out = np.isin(examples.facts["digest"], digests) | np.isin(examples.facts["prompt"], prompts)
    others = examples.where(~is_held_out)
    return others.where(~np.isin(others.facts["number"], repeating(others.marks, marks)))


def _from_file(label: str, offered: Selected, share: float, settings: DataSettings) -> Validation:
    return Validation(label, _lowest_by_hash(offered, "digest", share, settings), offered)


def _held_out(label: str, examples: Selected, share: float, settings: DataSettings) -> Validation:
    """By their opening prompts, so that a conversation's beginnings and other responses go with it."""
    most = HELD_OUT_SHARE * len(examples.facts)
    _, which, counts = np.unique(examples.facts["prompt"], return_inverse=True, return_counts=True)
    is_rare = counts[which] <= max(1, most)
    # Where a few prompts have most of the responses, holding one out would cost too much of the data.
    key = "prompt" if is_rare.sum() >= len(is_rare) / 2 else "digest"
    candidates = examples.where(is_rare) if key == "prompt" else examples
    chosen = _lowest_by_hash(candidates, key, share, settings)
    return Validation(label, chosen.where(slice(math.ceil(most))), None, key)


def _lowest_by_hash(examples: Selected, key: str, share: float, settings: DataSettings) -> Selected:
    """The same examples for every seed, tokenizer and template, within `share` of the limits."""
    facts = examples.facts
    distinct = np.unique(facts["digest"], return_index=True)[1]
    chosen = distinct[np.argsort(facts[key][distinct], kind="stable")]
    chosen = chosen[: math.ceil(share * settings.val_documents)]
    if isinstance(settings.val_bytes, int):
        chosen = chosen[: max(1, (facts["bytes"][chosen].cumsum() <= share * settings.val_bytes).sum())]
    return examples.where(chosen)
