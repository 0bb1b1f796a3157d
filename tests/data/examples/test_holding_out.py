import re
from pathlib import Path

import numpy as np
import pytest

from llama_small.config.settings import Settings
from llama_small.training.request import Request
from tests.support import write_records

THANKS = [{"role": "user", "content": "Thanks"}, {"role": "assistant", "content": "Welcome"}]


def opened(tuning, **changes):
    settings = Settings.of(**tuning | changes)
    return Request.of(settings).open_data()


def exchange(number):
    return [{"role": "user", "content": f"Q{number}?"}, {"role": "assistant", "content": f"A{number}."}]


def chat(*numbers, **fields):
    return {"messages": [turn for number in numbers for turn in exchange(number)], **fields}


def answers_in(examples, tokenizer):
    sequences = map(examples.tokens, range(len(examples.sequences)))
    text = "".join(tokenizer.decode(np.maximum(tokens, ~tokens).tolist()) for tokens in sequences)
    return set(map(int, re.findall(r"A(\d+)\.", text)))


@pytest.mark.parametrize(
    "records",
    [
        [chat(*range(start, start + length)) for start in range(0, 200, 5) for length in range(1, 6)],
        [chat(*range(start, start + length)) for start in range(0, 90, 30) for length in range(1, 31)],
        [chat(number, system=f"Be {mood}") for number in range(20) for mood in range(8)],
        [chat(number, number + 1, number + 2) for number in range(100)],
    ],
    ids=["beginnings", "few-long-conversations", "system-messages", "windows"],
)
def test_no_held_out_response_is_trained_on(tuning, records):
    data = opened(tuning, data=write_records("chats.jsonl", records[::-1]))
    assert not answers_in(data.validation, data.tokenizer) & answers_in(data.training[0], data.tokenizer)
    assert re.search(r"validation overlap: .* 0 of \d+ responses", data.describe(None)[-1])


@pytest.mark.parametrize("given_as", ["val_data", "held_out", "split"])
def test_given_examples_are_kept_out_under_other_system_messages_and_inside_conversations(tuning, given_as):
    Path("set").mkdir()
    repeats = [chat(100, system="Be kind"), chat(103), *(chat(200 + n, 101, 300 + n) for n in range(8))]
    write_records("set/train.jsonl", [*map(chat, range(40)), *repeats])
    given = write_records(
        "set/test.jsonl" if given_as == "split" else "given.jsonl", [chat(100), chat(101), chat(102, 103)]
    )
    data = opened(tuning, data="set", **({} if given_as == "split" else {given_as: given}))
    trained = answers_in(data.training[0], data.tokenizer)
    assert trained <= set(range(40))
    assert len(trained) >= 38


@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"question": f"Q{n}?", "answer": "yes"},
        lambda n: {
            "question": f"Q{n}?",
            "answer": "I am sorry, but that is not something that I can help with.",
        },
        lambda n: {"system": f"Text {n}", "question": "Is it true?", "answer": "yes"},
        lambda n: {"messages": [*exchange(n), *THANKS]},
        lambda n: {"messages": [*THANKS, *exchange(999), *exchange(n)]},
    ],
    ids=["short", "stock", "task-in-system", "closing", "opening"],
)
def test_common_responses_stay_in_training_and_are_reported(tuning, record):
    data = opened(tuning, data=write_records("common.jsonl", map(record, range(100))))
    assert data.size.examples == 95
    assert re.search(r" (5|10) of \d+ responses also occur in training", data.describe(None)[-1])


def test_validation_follows_the_weights_where_only_one_source_has_a_split(tuning):
    Path("a").mkdir()
    write_records("a/train.jsonl", map(chat, range(50)))
    write_records("a/val.jsonl", map(chat, range(50, 90)))
    write_records("b.jsonl", map(chat, range(100, 280)))

    def sizes(*weights):
        data = opened(tuning, data=["a", "b.jsonl"], weights=weights)
        assert len(data.training) == np.count_nonzero(weights)
        assert [one.name for one in data.validation_sets] == [one.label for one in data.validations]
        return {one.label: len(one.examples.facts) for one in data.validations}

    assert sizes(1, 9) == {"a": 1, "b.jsonl": 9}
    assert sizes(3, 1) == {"a": 27, "b.jsonl": 9}
    assert sizes(0, 1) == {"b.jsonl": 9}
    unweighted = opened(tuning, data=["a", "b.jsonl"])
    split, held_out = (answers_in(one.examples, unweighted.tokenizer) for one in unweighted.validations)
    assert max(split) < 90 < min(held_out)
    assert set(held_out).isdisjoint(answers_in(unweighted.training[0], unweighted.tokenizer))


def test_each_validation_path_is_sampled_from_all_of_its_file(tuning):
    paths = [write_records(f"{start}.jsonl", map(chat, range(start, start + 100))) for start in (100, 200)]
    data = opened(tuning, val_data=paths, val_documents=20)
    for validation, start in zip(data.validations, (100, 200), strict=True):
        numbers = answers_in(validation.examples, data.tokenizer)
        assert len(numbers) == 10
        assert min(numbers) < start + 50 < max(numbers)


def test_no_test_example_is_held_out_for_validation(tuning):
    path = write_records("all.jsonl", map(chat, range(200)))
    data = opened(tuning, data=path, held_out=write_records("unseen.jsonl", map(chat, range(150))))
    assert min(answers_in(data.validation, data.tokenizer)) >= 150
