import csv
import json
from pathlib import Path

import pytest

from llama_small.config.data_settings import DataSettings
from llama_small.config.settings import Settings
from llama_small.config.tuning_settings import Fields
from llama_small.errors import UserError
from llama_small.reading.conversations import read_conversations
from llama_small.reading.documents import Tally
from llama_small.reading.sources import choose_sources
from llama_small.training.request import Request
from tests.support import make_documents, run, write_records

PAIR = {"instruction": "Q", "output": "A"}


def user(content="Q", **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content="A", **fields):
    return {"role": "assistant", "content": content, **fields}


def read(path, ignored=()):
    """The texts of the only conversation, with a star before each that is scored."""
    settings = DataSettings(data=path, skip_bad_records=True)
    files = choose_sources(settings).training[0].files
    (conversation,) = read_conversations(files, settings, Fields(ignored=ignored), Tally())
    return [
        ("*" if index in conversation.responses else "") + "+".join(list(message.values())[1:])
        for index, message in enumerate(conversation.messages)
    ]


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        (PAIR | {"question": "B", "input": "", "context": "C"}, ["Q+C\n\nB", "*A"]),
        ({"system_prompt": "S", "question": "Q", "response": True}, ["S", "Q", "*true"]),
        ({"instruction": None, "output": None, "question": "Q", "answer": 0}, ["Q", "*0"]),
        ({"query": "Q", "target": "A", "toxic": False}, ["Q", "*A"]),
        (PAIR | {"history": [["B", "C"]]}, ["B", "C", "Q", "*A"]),
        (PAIR | {"history": [user("B"), assistant("C")]}, ["B", "C", "Q", "*A"]),
        (
            PAIR | {"history": [], "images": None, "label": True, "meta": {"url": "http://a/" + "b" * 99}},
            ["Q", "*A"],
        ),
        ({"prompt": [user(), assistant("B"), user()], "completion": [assistant()]}, ["Q", "B", "Q", "*A"]),
        ({"prompt": "Q", "response": [user(), assistant()]}, ["Q", "*A"]),
        ({"messages": [user(), assistant("B"), user()], "response": "A"}, ["Q", "B", "Q", "*A"]),
        ({"messages": [user(), assistant()], "prompt": "Q", "answer": "A"}, ["Q", "*A"]),
        ({"messages": [user([{"type": "text", "text": t} for t in "QR"]), assistant()]}, ["QR", "*A"]),
        (
            {"messages": [user(), assistant("B", weight=0), user(), assistant(weight=1)]},
            ["Q", "B", "Q", "*A"],
        ),
        ({"messages": [user(loss=False), assistant(), user(), assistant("B", loss=False)]}, ["Q", "*A"]),
        ({"messages": [user(), assistant(thinking="R")]}, ["Q", "*A+R"]),
    ],
)
def test_fields_that_carry_the_task_are_used(record, texts):
    assert read(write_records("a.jsonl", [record])) == texts


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (PAIR | {"choices": "x|y"}, "choices"),
        (PAIR | {"Label": False}, "Label"),
        (PAIR | {"rejected": "B"}, "rejected"),
        (PAIR | {"score": 0.2}, "score"),
        (PAIR | {"user_rating": 2}, "user_rating"),
        (PAIR | {"toxic": True}, "toxic"),
        ({"messages": [user(), assistant(skip=True)]}, "skip"),
        (PAIR | {"passed": False}, "passed"),
        (PAIR | {"meta": {"reward": -1}}, "meta"),
        (PAIR | {"option_a": "x"}, "option_a"),
        (PAIR | {"response": "B"}, "response"),
        (PAIR | {"reasoning": "B"}, "reasoning"),
        (PAIR | {"tools": [{"name": "add"}]}, "tools"),
        (PAIR | {"image": "a.png"}, "image"),
        (PAIR | {"history": "B"}, "history"),
        (PAIR | {"article": "The mill stood by a river"}, "article"),
        (PAIR | {"tip": "Add them."}, "tip"),
        (PAIR | {"article": "川のそばに水車小屋があった"}, "article"),
        (PAIR | {"steps": [1, 2]}, "steps"),
        (PAIR | {"meta": {"notes": "The mill stood by a river"}}, "meta"),
        ({"messages": [user(), assistant()], "answer": "B"}, "answer"),
        ({"messages": [user(), assistant(weight=0.5)]}, "weight"),
        ({"messages": [user(train=True), assistant()]}, "train"),
        ({"messages": [user(), assistant(masked=True)]}, "masked"),
        ({"messages": [user(), assistant(tool_calls=[{"name": "add"}])]}, "tool_calls"),
        ({"messages": [user(attachment="The mill stood by a river"), assistant()]}, "attachment"),
        ({"messages": [user([{"type": "image"}, {"type": "text", "text": "Q"}]), assistant()]}, "image"),
    ],
)
def test_a_field_that_would_be_lost_is_refused_by_name_and_never_skipped(record, name):
    path = write_records("a.jsonl", [record])
    with pytest.raises(UserError, match=f'a.jsonl, line 1: the field "{name}" .* --ignore-fields {name}'):
        read(path)
    assert read(path, ignored=(name.upper(),)) == ["Q", "*A"]


def test_preference_data_is_refused_as_what_it_is():
    with pytest.raises(UserError, match='"chosen" holds preference data'):
        read(write_records("a.jsonl", [{"prompt": "Q", "chosen": "A", "rejected": "B"}]))


def test_a_response_in_the_prompt_is_never_scored_in_place_of_the_completion():
    with pytest.raises(UserError, match='"completion" has no prompt to answer'):
        read(write_records("a.jsonl", [{"prompt": [user(), assistant("B")], "completion": "A"}]))


def test_a_table_can_hold_turns_as_json():
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps([user(), assistant()])]])
    assert read("a.csv") == ["Q", "*A"]


def test_two_columns_of_one_name_are_refused_as_such(tuning):
    Path("a.csv").write_text("question,answer,answer\nQ,A,B\n")
    with pytest.raises(UserError, match='two fields or columns are named "answer"'):
        run(tuning, data="a.csv")


@pytest.mark.parametrize("other", [{"summary": "The mill stood by a river"}, {"label": "sad"}])
def test_a_fine_tune_on_text_never_drops_the_field_beside_it(tuning, other):
    path = write_records("a.jsonl", [{"id": 1, "text": text} | other for text in make_documents(30)])
    with pytest.raises(UserError, match=f'"{next(iter(other))}" beside "text".*--text-field text'):
        run(tuning, data=path)
    settings = Settings.of(**tuning | {"data": path, "text_field": "text"})
    assert Request.of(settings).open_data().size.tokens


def test_unknown_fields_get_the_advice_for_examples(tuning):
    with pytest.raises(UserError, match=r"'english', 'french'.*--prompt-field and --response-field"):
        run(tuning, data=write_records("a.jsonl", [{"english": "cat", "french": "chat"}]))


def test_examples_of_several_splits_in_one_file_are_refused():
    with pytest.raises(UserError, match='line 2: the field "split"'):
        read(write_records("a.jsonl", [PAIR | {"split": "train"}, PAIR | {"split": "test"}]))
