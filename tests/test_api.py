import json
import shutil
from pathlib import Path

import pytest

from llama_small.api import UserError, ablate, evaluate, load, train
from llama_small.data.token_cache import Cache
from tests.support import ROOT, during_step, final_bytes, make_documents, make_examples, write_records


def without_data(settings):
    return {name: value for name, value in settings.items() if name != "data"}


def test_a_run_on_texts_in_memory_is_the_run_on_their_file_and_keeps_them_in_the_cache(small):
    texts = make_documents(120)
    settings = without_data(small) | {"max_steps": 3, "cache_dir": "cache"}

    def interrupt(trainer):
        raise KeyboardInterrupt

    with during_step(2, interrupt), pytest.raises(KeyboardInterrupt):
        train(texts=texts, save_every=1, **settings)
    run = train(texts=iter(texts), **settings)
    assert [*Path("runs").iterdir()] == [run.folder]
    assert train(data=small["data"], **settings).folder == run.folder
    assert final_bytes(train(run, out="again").folder) == final_bytes(run.folder)
    assert load(run).score("The a")[0].logprob < 0

    def files_with_text():
        sentence = texts[0].splitlines()[0][:30].encode()
        return [path for path in Path().rglob("*") if path.is_file() and sentence in path.read_bytes()]

    assert {path.parts[0] for path in files_with_text()} == {"cache"}
    Cache("cache").clear()
    assert not files_with_text()


def test_records_in_memory_fine_tune_as_their_files_do(tuning):
    records = make_examples(20)
    files = {
        "data": write_records("a.jsonl", records[:15]),
        "val_data": write_records("b.jsonl", records[15:]),
    }
    settings = without_data(tuning) | {"max_steps": 1}
    run = train(texts=records[:15], val_texts=records[15:], **settings)
    assert train(**files, **settings).folder == run.folder
    assert train(**files | settings | {"model": run}, dry_run=True).summary["steps"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": ["Once upon a time", "The end"]}, r"as texts=\["),
        ({"val_data": [{"text": "a"}]}, r"as val_texts=\["),
        ({"texts": ["a"], "data": "a.txt"}, "only one"),
        ({"texts": ["a", None]}, r"texts\[1\] is a NoneType"),
        ({"texts": [{"text": b"a"}]}, r"texts\[0\]"),
        ({"texts": {"text": ["a", "b"]}}, "not a dict"),
        ({"texts": {"a", "b"}}, "not a set"),
        ({"texts": []}, "empty"),
    ],
)
def test_texts_that_would_be_misread_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        train(**settings)


@pytest.fixture
def with_snapshots(pretrained):
    """Steps whose names sort in another order than their numbers, and which hold different models."""
    shutil.copytree(ROOT / "tests/stored/format-1/best", "run/snapshots/step-2")
    shutil.copytree(pretrained / "best", "run/snapshots/step-10")
    return ["run/snapshots/step-2", "run/snapshots/step-10"]


def test_several_models_and_snapshots_are_each_scored_as_they_are_alone(command, with_snapshots):
    data = ["--data", write_records("a.jsonl", [{"text": "The a, and 12"}])]
    alone = [vars(load(name).evaluate("a.jsonl")) for name in with_snapshots]
    assert alone[0] != alone[1]
    assert evaluate(with_snapshots, "a.jsonl") == [
        {"model": name} | scores for name, scores in zip(with_snapshots, alone, strict=True)
    ]
    assert json.loads(command("evaluate", "run", "--snapshots", *data, "--json")[1]) == [
        {"model": "run", "step": step} | scores for step, scores in zip([2, 10], alone, strict=True)
    ]
    _, table, messages = command("evaluate", with_snapshots[1], "run/snapshots/", *data)
    header, other, *rows = (line.split() for line in table.splitlines())
    assert header[:3] == ["model", "step", "loss"] and other[0] == with_snapshots[1]
    assert [row[1:3] for row in rows] == [["2", f"{alone[0]['loss']:.4f}"], ["10", f"{alone[1]['loss']:.4f}"]]
    assert "different tokenizers" in messages
    assert "has no snapshots" in command("evaluate", with_snapshots[0], "--snapshots", *data)[2]


def test_a_table_of_snapshots_on_a_task_ends_with_their_scores_on_all_files(command, with_snapshots):
    files = [write_records(name, [{"text": "The a, and"}]) for name in ("a.jsonl", "b.jsonl")]
    lines = command("evaluate", "run/snapshots", "--task", "last-word", "--data", *files)[1].splitlines()
    assert lines[0].split()[:4] == ["file", "model", "step", "questions"]
    rows = [line.replace("all files", "all").split() for line in lines[1:]]
    assert [(row[0], row[2]) for row in rows] == [
        (file, step) for file in [*files, "all"] for step in ("2", "10")
    ]


def test_each_model_gets_its_own_file_of_predictions(with_snapshots):
    file = write_records("a.jsonl", [{"question": "1 + 1?", "answer": "#### 2"}])
    records = evaluate(with_snapshots, file, task="gsm8k", max_new_tokens=1)
    assert len({record["predictions"] for record in records}) == 2


def test_a_baseline_stays_plain_beside_a_variants_model(small, pretrained):
    Path("idea.py").write_text(
        "def loud(model):\n    model.norm.register_forward_hook(lambda *call: 2 * call[2])\n"
    )
    run = train(**small | {"variant": "idea.py:loud", "max_steps": 1})
    file = write_records("a.jsonl", [{"text": "The a, and 12"}])
    baseline, changed = evaluate([pretrained, run], file, variant="idea.py:loud")
    assert baseline["loss"] == load(pretrained).evaluate(file).loss
    assert changed["loss"] == load(run, variant="idea.py:loud").evaluate(file).loss


def test_a_grid_takes_lists_and_texts_in_memory(small):
    plan = ablate(texts=make_documents(120), lr=[0.01, 0.02], seeds=1, dry_run=True, **without_data(small))
    assert [float(cell["lr"]) for cell in plan.results["cells"]] == [0.01, 0.02]
