import json
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.stats import binomtest
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_small.api import UserError, load
from llama_small.config.data_settings import DataSettings
from llama_small.evaluation.tasks.questions import read_questions
from llama_small.evaluation.tasks.ranked_answers import wilson_interval
from tests.support import make_documents, write_records

WORDS = make_documents(1, seed=3, sentences=200)[0].split()
ASKED = ("Question: Why?\nAnswer:", (" no", " yes"), 1)
PIQA = {"goal": "Why?", "sol1": "no", "sol2": "yes"}
PAIR = {"sentence_good": "It is.", "sentence_bad": "It are."}


def phrase(number, length):
    return " ".join(WORDS[number : number + length])


def read(task, *paths, **settings):
    return read_questions(task, DataSettings(data=paths, **settings)).by_file


def write_parquet(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), path)


@pytest.fixture(scope="module")
def theirs(pretrained):
    """By transformers: a text's log-probability after a context, and whether it is the greedy one."""
    tokenizer = AutoTokenizer.from_pretrained(pretrained / "best")
    model = AutoModelForCausalLM.from_pretrained(pretrained / "best")

    @torch.no_grad()
    def likelihood(context, text):
        start = len(tokenizer(context).input_ids)
        ids = torch.tensor(tokenizer(context + text).input_ids)
        logits = model(ids[None]).logits[0, start - 1 : -1]
        logprob = -torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item()
        return logprob, torch.equal(logits.argmax(1), ids[start:])

    return likelihood


def test_pairs_have_a_row_for_each_file_and_one_for_all(command, pretrained, theirs):
    Path("set").mkdir()
    right = {}
    for name, numbers in {"a.jsonl": range(20), "b.jsonl": range(30, 40)}.items():
        pairs = [{"sentence_good": phrase(n, 4), "sentence_bad": phrase(n, 2) + " The a"} for n in numbers]
        write_records(f"set/{name}", pairs)
        right[name] = [theirs("", pair["sentence_good"]) > theirs("", pair["sentence_bad"]) for pair in pairs]
    arguments = ["evaluate", pretrained, "--task", "pairs", "--data", "set"]
    scores = json.loads(command(*arguments, "--json")[1])
    for name, rights in right.items():
        assert scores["files"][name]["accuracy"] == pytest.approx(sum(rights) / len(rights))
    assert 0 < scores["accuracy"] == pytest.approx(sum(map(sum, right.values())) / 30)
    assert (scores["questions"], scores["chance"]) == (30, 0.5)
    header, *rows = command(*arguments)[1].splitlines()
    assert header.split() == ["file", "questions", "accuracy", "95%", "interval", "chance"]
    assert [row.split()[0] for row in rows] == ["a.jsonl", "b.jsonl", "all"]
    assert f"{scores['accuracy']:.1%}" in rows[-1]


def test_choices_are_ranked_by_likelihood_and_by_likelihood_per_character(pretrained, theirs):
    records = [
        {
            "question": phrase(n, 3),
            "choices": [phrase(n + 9 * k, 1 + k) for k in range(2 + n % 2)],
            "gold": n % 2,
        }
        for n in range(20)
    ]
    plain = []
    normalized = []
    for record in records:
        context = f"Question: {record['question']}\nAnswer:"
        logprobs = {choice: theirs(context, f" {choice}")[0] for choice in record["choices"]}
        right = record["choices"][record["gold"]]
        plain.append(max(logprobs, key=logprobs.get) == right)
        normalized.append(
            max((value / len(choice), choice) for choice, value in logprobs.items())[1] == right
        )
    scores = load(pretrained).evaluate(write_records("a.jsonl", records), task="choice")
    assert plain != normalized
    assert scores["accuracy"] == pytest.approx(sum(plain) / 20)
    assert scores["normalized_accuracy"] == pytest.approx(sum(normalized) / 20)
    assert scores["chance"] == pytest.approx((1 / 2 + 1 / 3) / 2)


def test_a_last_word_is_right_only_if_all_its_tokens_are_first_guesses(pretrained, theirs):
    passages = [(phrase(n, 6), f" {WORDS[n + 6]}") for n in range(40)]
    logprobs, rights = zip(*(theirs(*passage) for passage in passages), strict=True)
    file = write_records("a.jsonl", [{"text": context + word} for context, word in passages])
    scores = load(pretrained).check_answers("last-word", file)
    assert 0 < scores["accuracy"] == pytest.approx(sum(rights) / 40)
    assert scores["perplexity"] == pytest.approx(math.exp(-sum(logprobs) / 40), rel=1e-4)


def test_a_model_that_knows_nothing_is_at_chance(pretrained, tmp_path):
    (tmp_path / "idea.py").write_text("def blank(model):\n    model.norm.weight.data.zero_()\n")
    model = load(pretrained, variant="idea.py:blank")
    pairs = write_records("pairs.jsonl", [{"sentence_good": "The a", "sentence_bad": "a The"}])
    assert model.check_answers("pairs", pairs)["accuracy"] == 0.5
    assert model.check_answers("last-word", write_records("a.jsonl", [{"text": "The a"}]))["accuracy"] == 0


@pytest.mark.parametrize(("right", "count"), [(0, 50), (1, 7), (520, 1000), (9, 9)])
def test_the_interval_is_scipys(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(list(expected))


@pytest.mark.parametrize(
    "record",
    [
        {"query": "Question: Why?", "choices": ["no", "yes"], "gold": 1},
        {"query": "Question: Why?\nAnswer: ", "choices": ["no", "yes"], "gold": 1},
        {"question": "Why?", "choices": {"text": ["no", "yes"], "label": ["A", "B"]}, "answerKey": "B"},
        {"question": "Why?", "choices": {"text": ["no", "yes"], "label": ["1", "2"]}, "answerKey": "2"},
        {
            "question": {
                "stem": "Why?",
                "choices": [{"text": "no", "label": "A"}, {"text": "yes", "label": "B"}],
            },
            "answerKey": "B",
        },
        {"question": "Why?", "choices": ["no", "yes"], "answer": 1},
        {"question": "Why?", "choices": ["no", "yes"], "answer": "yes"},
        PIQA | {"label": 1},
        PIQA | {"label": "1"},  # as a CSV file has it
    ],
)
def test_every_form_of_a_question_is_asked_alike(record):
    write_parquet("a.parquet", [record])
    assert read("choice", write_records("a.jsonl", [record]), "a.parquet") == {
        "a.jsonl": [ASKED],
        "a.parquet": [ASKED],
    }


@pytest.mark.parametrize("paths", [["piqa"], ["piqa/valid.jsonl"], ["piqa/v*.jsonl"], ["piqa/valid*"]])
def test_labels_are_found_beside_their_file(paths):
    Path("piqa").mkdir()
    for split, labels in {"train": "0\n0\n0\n", "valid": "1\r\n0\r\n1"}.items():
        write_records(f"piqa/{split}.jsonl", [PIQA] * 3)
        Path(f"piqa/{split}-labels.lst").write_text(labels)
    assert read("choice", *paths, max_documents=2) == {"valid.jsonl": [ASKED, (*ASKED[:2], 0)]}


def test_the_hubs_folders_give_their_test_split_or_their_only_one():
    for name in ("one", "two"):
        write_parquet(f"blimp/{name}/train-00000-of-00001.parquet", [PAIR])
        for split in ("train", "validation", "test"):
            write_parquet(f"arc/{name}/{split}-00000-of-00001.parquet", [PIQA | {"label": 0}])
    Path("blimp/README.md").write_text("About this set")
    assert [*read("pairs", "blimp")] == [f"{name}/train-00000-of-00001.parquet" for name in ("one", "two")]
    assert [*read("choice", "arc")] == [f"{name}/test-00000-of-00001.parquet" for name in ("one", "two")]


@pytest.mark.parametrize(
    ("task", "records", "labels", "message"),
    [
        ("pairs", [PIQA], None, r'line 1: no field "sentence_good" \(found: goal'),
        ("choice", [PIQA], None, "no labels.*a-labels.lst"),
        ("choice", [PIQA] * 2, "1\n", "1 labels for 2 questions"),
        ("choice", [PIQA] * 2, "1\n2\n", "a-labels.lst, line 2: its label '2' is none of 0, 1"),
        ("choice", [PIQA, PIQA | {"sol1": None}, PIQA], "1\n0\n", "no labels line up"),
        ("choice", [PIQA | {"label": -1}], None, "withheld"),
        ("choice", [PIQA | {"label": 0}, PIQA], None, "1 questions of .* have no label"),
        ("last-word", [{"text": "alone"}], None, "has no questions"),
    ],
)
def test_files_that_would_give_a_wrong_score_are_refused(task, records, labels, message):
    if labels:
        Path("a-labels.lst").write_text(labels)
    with pytest.raises(UserError, match=message):
        read(task, write_records("a.jsonl", records), skip_bad_records=True)
