import csv
import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from transformers import AutoTokenizer

from llama_small.api import load
from llama_small.config.settings import Settings
from llama_small.data.batches import IGNORED, Batch
from llama_small.data.examples.selected import as_batch
from llama_small.errors import UserError
from llama_small.execution.micro_batches import my_micro_batches
from llama_small.training.request import Request
from tests.support import make_documents, make_examples, make_trainer, run, write_records

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "The é?"},
    {"role": "assistant", "content": "A ba.\nThe di."},
    {"role": "user", "content": " And 12?"},
    {"role": "assistant", "content": "🙂"},
]
PROMPTS = {
    "prompt_inputs": 'Do "{instruction}" {{ 1 }}\r\non: {input}\n>',
    "prompt_noinputs": "é🙂 {instruction}\\\n>",
}


def opened(tuning, **changes):
    settings = Settings.of(**tuning | changes)
    return Request.of(settings).open_data()


def only_example(tuning, record, **changes):
    """Its ids, and the text of those that are scored, with | for an end piece."""
    validation = write_records("val.jsonl", [record])
    turns = [{"role": role, "content": "Another"} for role in ("user", "assistant")]
    other = {name: turns if isinstance(value, list) else "Another" for name, value in record.items()}
    data = opened(tuning, data=write_records("one.jsonl", [record, other]), val_data=validation, **changes)
    batch = as_batch([data.validation.tokens(0)], data.scores_prompt)
    ids = [*batch.inputs[0].tolist(), int(batch.targets[0, -1])]
    scored = batch.targets[batch.targets != IGNORED]
    turns = np.split(scored, np.flatnonzero(scored == data.tokenizer.eos_id) + 1)[:-1]
    return data.tokenizer, ids, "".join(data.tokenizer.decode([3, *turn])[1:] + "|" for turn in turns)


@pytest.mark.parametrize(
    ("record", "changes", "text", "scored"),
    [
        (
            {"instruction": "Add", "input": "1 2", "output": "3"},
            {},
            "### User:\nAdd\n\n1 2\n\n### Assistant:\n3",
            "3|",
        ),
        ({"Question ": "Sum?", "ANSWER": 3, "id": 7}, {}, "### User:\nSum?\n\n### Assistant:\n3", "3|"),
        (
            {"q": "Sum?", "a": "3"},
            {"prompt_field": "q", "response_field": "a"},
            "### User:\nSum?\n\n### Assistant:\n3",
            "3|",
        ),
        ({"prompt": "Th", "completion": "e di"}, {}, "The di", "e di|"),  # "The" is one piece
        ({"prompt": "", "completion": "di"}, {}, "di", " di|"),
        ({"prompt": "a </s> b", "completion": "<s></s>c"}, {}, "a </s> b<s></s>c", "<s></s>c|"),
        (
            {
                "conversations": [
                    {"from": "human", "value": "a"},
                    {"from": "gpt", "value": "b"},
                    {"from": "human", "value": "c"},
                ]
            },
            {},
            "### User:\na\n\n### Assistant:\nb",
            "b|",
        ),
    ],
)
def test_exactly_the_response_and_its_end_are_scored(tuning, record, changes, text, scored):
    tokenizer, ids, found = only_example(tuning, record, **changes)
    assert (tokenizer.decode(ids), found) == (text, scored)
    assert (ids.count(tokenizer.bos_id), ids.count(tokenizer.eos_id)) == (1, 1)


def test_a_prompts_ids_are_those_of_generation_even_where_a_piece_would_span_the_border(tuning):
    record = {"prompt": "Th", "completion": "e di"}
    tokenizer, ids, _ = only_example(tuning, record)
    assert len(tokenizer.encode("The")) == 1
    prompt = load(run(tuning, data="one.jsonl", val_data="val.jsonl", max_steps=1).folder).generator.encode(
        "Th"
    )
    assert ids[: len(prompt)] == prompt


def test_loss_on_prompt_scores_every_token_in_training(tuning):
    _, batches, _ = make_trainer(tuning | {"loss_on_prompt": True})
    assert (batches(0).targets != IGNORED).sum(1).tolist() == batches(0).lengths.tolist()


def test_transformers_template_gives_the_ids_that_we_trained_on_over_several_turns(tuning):
    _, ids, scored = only_example(tuning, {"messages": CHAT})
    assert scored == "A ba.\nThe di.|🙂|"
    folder = run(tuning, data="one.jsonl", val_data="val.jsonl", max_steps=1).folder
    theirs = AutoTokenizer.from_pretrained(folder / "best")
    assert theirs.apply_chat_template(CHAT).input_ids[: len(ids)] == ids
    asked = theirs.apply_chat_template(CHAT[:-1], add_generation_prompt=True).input_ids
    assert asked == ids[: len(asked)] == load(folder).generator.encode(CHAT[:-1])


@pytest.mark.parametrize("given_input", ["", "x {input}"])
def test_a_template_file_is_text_and_is_saved_with_the_model(tuning, given_input):
    Path("t.json").write_text(json.dumps(PROMPTS))
    tokenizer, ids, _ = only_example(
        tuning, {"instruction": "it", "input": given_input, "output": "ok"}, template="t.json"
    )
    expected = 'Do "it" {{ 1 }}\r\non: x {input}\n>' if given_input else "é🙂 it\\\n>"
    assert tokenizer.decode(ids) == expected + "ok"
    theirs = AutoTokenizer.from_pretrained(run(tuning, template="t.json", max_steps=1).folder / "best")
    turn = {"role": "user", "content": "it", "input": given_input}
    assert theirs.apply_chat_template([turn], add_generation_prompt=True, tokenize=False) == "<s>" + expected


def test_every_way_to_save_the_examples_gives_one_experiment(tuning):
    records = make_examples(90)
    Path("array.json").write_bytes(
        json.dumps(records, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    )
    write_records(
        "lines.txt", [*records, {"instruction": None, "output": "a"}, {"question": "a", "answer": " "}]
    )
    parquet.write_table(pyarrow.Table.from_pylist(records), "table.parquet")
    with open("sheet.csv", "w", newline="", encoding="utf-8-sig") as file:
        file.write("sep=;\nMy examples\n\n")
        csv.writer(file, delimiter=";").writerows([records[0], *(record.values() for record in records)])
    for name in ("array.json", "lines.txt", "table.parquet", "sheet.csv"):
        assert opened(tuning, data=name).fingerprints == opened(tuning).fingerprints


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": "a"}, "no fields"),
        ({"instruction": "a", "output": ["b"]}, "not text"),
        ({"instruction": "a", "output": "\ud800"}, "lone surrogate"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "role 'bot'"),
        ({"messages": [{"role": "assistant"}]}, "no content"),
    ],
)
def test_a_bad_record_is_named_by_its_line_or_skipped(tuning, record, cause):
    write_records("bad.jsonl", [*make_examples(90), record])
    with pytest.raises(UserError, match=f"bad.jsonl, line 91: .*{cause}"):
        opened(tuning, data="bad.jsonl")
    assert opened(tuning, data="bad.jsonl", skip_bad_records=True).fingerprints == opened(tuning).fingerprints


def test_overlong_examples_are_dropped_whole_and_counted_and_many_stop_the_run(tuning, capsys):
    long = [{"instruction": str(n), "output": "word " * 200} for n in range(5)]
    write_records("long.jsonl", make_examples(90) + long)
    write_records("val.jsonl", [{"instruction": "a", "output": "b"}])
    data = opened(tuning, data="long.jsonl", val_data="val.jsonl", seq_len=128)
    assert (data.size.examples, "5 of 95 training examples are longer" in capsys.readouterr().err) == (
        90,
        True,
    )
    with pytest.raises(UserError, match=r"Pass --seq-len \d+ to keep"):
        opened(tuning, seq_len=50)
    run(tuning, data="long.jsonl", max_steps=1)
    assert "pass the 64 that it was trained on" in capsys.readouterr().err


def test_an_epoch_has_each_example_once_and_none_that_is_held_out(tuning):
    _, batches, data = make_trainer(tuning | {"batch_size": 1, "dedup": True})
    seen = [tuple(batches(step).inputs[0]) for step in range(data.size.examples)]
    held_out = {
        tuple(row[:n])
        for batch in data.validation.batches()
        for row, n in zip(batch.inputs, batch.lengths, strict=True)
    }
    assert len({*seen, *held_out}) == len(seen) + len(held_out) == len(set(map(str, make_examples(90))))
    assert (
        opened(tuning, add_tokens=["Say"], seed=4).fingerprints["validation"]
        == data.fingerprints["validation"]
    )


@given(st.lists(st.integers(1, 90), min_size=1, max_size=12), st.integers(1, 200), st.integers(1, 4))
def test_packed_passes_hold_each_token_once_and_are_as_many_on_each_rank(lengths, pass_tokens, ranks):
    ids = np.arange(len(lengths) * 90).reshape(-1, 90)
    batch = Batch(ids, np.where(np.arange(90) < np.c_[lengths], ids, IGNORED), np.array(lengths))
    by_rank = [my_micro_batches(batch, pass_tokens, rank, ranks) for rank in range(ranks)]
    passes = [part for mine in by_rank for part in mine]
    assert len(set(map(len, by_rank))) == 1
    assert sorted(np.concatenate([p.inputs[p.targets >= 0] for p in passes])) == sorted(
        ids[batch.targets >= 0]
    )
    assert all(sum(p.lengths) == p.inputs.size <= pass_tokens + max(lengths) + 16 for p in passes)


@pytest.mark.parametrize(("prompts", "shared"), [(50, 0), (2, 2)])
def test_a_held_out_prompt_is_not_trained_on_unless_there_are_hardly_any_others(tuning, prompts, shared):
    records = [{"question": str(n % prompts), "answer": str(n)} for n in range(200)]
    data = opened(tuning, data=write_records("many.jsonl", records))
    held_out, trained = (
        {data.tokenizer.decode(~ids[ids < 0]) for ids in map(part.tokens, range(len(part.facts)))}
        for part in (data.validation, data.training[0])
    )
    assert (len(held_out & trained), len(data.validation.facts)) == (shared, 10)


def test_chats_get_turns_on_a_model_that_learned_bare_completions(tuning):
    write_records("bare.jsonl", [{"prompt": str(n), "completion": "a"} for n in range(9)])
    model = str(run(tuning, data="bare.jsonl", max_steps=1).folder)
    assert opened(tuning, model=model).fingerprints["data"] == opened(tuning).fingerprints["data"]


def test_naming_the_usual_fields_keeps_the_input(tuning):
    named = opened(tuning, prompt_field="instruction", response_field="output")
    assert named.fingerprints == opened(tuning).fingerprints


@pytest.mark.parametrize("first", [{"instruction": "a"}, {"id": 1}])
def test_a_broken_first_record_does_not_make_the_examples_plain_text(tuning, first):
    write_records("first.jsonl", [first, *make_examples(90)])
    with pytest.raises(UserError, match=r"line 1: no fields .* with its response"):
        opened(tuning, data="first.jsonl")
    skipping = opened(tuning, data="first.jsonl", skip_bad_records=True)
    assert skipping.fingerprints == opened(tuning).fingerprints


@pytest.mark.parametrize(
    "record",
    [lambda text: {"text": f"{text}</s> and on"}, lambda text: {"prompt": text, "completion": "a</s>"}],
)
def test_text_that_is_already_formatted_is_refused_unless_its_markers_are_literal(tuning, record):
    write_records("marked.jsonl", map(record, make_documents(40, sentences=2)))
    with pytest.raises(UserError, match=r"</s>.*--literal-markers"):
        opened(tuning, data="marked.jsonl", skip_bad_records=True)
    assert opened(tuning, data="marked.jsonl", literal_markers=True).size.tokens


def test_an_example_and_the_unused_fields_are_shown_also_from_a_warm_cache(tuning, capsys):
    write_records("shown.jsonl", [{"messages": CHAT, "id": 1, "category": "small talk"}])
    for _ in range(2):
        opened(tuning, data="shown.jsonl", val_data=tuning["data"])
        said = capsys.readouterr().err.replace("\n    ", "\n")
        assert "Unused fields: category, id" in said
        assert "### Assistant:\n\u27e6A ba.\nThe di.</s>\u27e7" in said
        assert "### User:\n And 12?\n\n### Assistant:\n\u27e6🙂</s>\u27e7" in said
