"""Folders that release 0.1.0 wrote, in a folder named /project. `format-1` is from before that release."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from llama_small.api import load, train
from tests.support import curve, events, make_documents, write_jsonl

COMMON = "--device cpu --precision fp32 --no-compile --cache-dir cache --keep 1"
SHAPE = "--data documents.jsonl --vocab-size 300 --dim 8 --layers 1 --heads 2 --hidden-dim 16 --seq-len 16"
TUNING = "--model finished --data examples.jsonl --batch-size 4 --epochs 1 --lr 0.01"
PRETRAINED = "runs/tiny-fast-wsd-d5dae8e5"
ADAPTED = "runs/lora-linear-dfda0c40"
# Each was stopped after step 5 of 10.
STOPPED = {
    PRETRAINED: f"train {SHAPE} --epochs 0.5 --batch-size 16 --eval-every 2",
    ADAPTED: f"finetune {TUNING} --lora --lora-rank 2 --eval-every 2",
    "tuning": f"finetune {TUNING} --out tuning",
}
FINISHED = f"train {SHAPE} --max-steps 6 --out finished"


@pytest.fixture(autouse=True)
def _project(_own_folders):
    shutil.copytree(Path(__file__).with_name("release-0.1.0"), ".", dirs_exist_ok=True)
    for file in Path().rglob("*.json"):
        file.write_text(file.read_text().replace("/project", Path.cwd().as_posix()))


@pytest.fixture
def again(command):
    return lambda line: command(*line.split(), *COMMON.split(), "--json")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("folder", STOPPED)
def test_the_same_command_goes_on_with_a_stopped_run_to_its_end(again, folder):
    tokenizer = Path(folder, "checkpoints/step-5/tokenizer.model").read_bytes()
    earlier_losses = curve(folder)
    code, output, errors = again(STOPPED[folder])
    assert code == 0, errors
    assert (json.loads(output)["folder"], json.loads(output)["steps"]) == (folder, 10)
    assert errors.count("Release 0.1.0 began this run") == errors.count("Resuming from step 5") == 1
    assert Path(folder, "final/tokenizer.model").read_bytes() == tokenizer
    assert curve(folder)[: len(earlier_losses)] == earlier_losses
    assert curve(folder)[-1] < earlier_losses[0]
    assert "already finished" in again(STOPPED[folder])[2]


def test_a_finished_run_is_reported_and_left_untouched(again):
    before = contents("finished")
    code, output, _ = again(FINISHED)
    assert code == 0
    assert (
        json.loads(output)["best_val_loss"]
        == json.loads(before[Path("finished/summary.json")])["best_val_loss"]
    )
    assert contents("finished") == before


def test_other_flags_or_other_data_never_get_the_old_result(again):
    assert "another experiment" in again(f"{FINISHED} --seed 1")[2]
    write_jsonl("documents.jsonl", make_documents(30, seed=1))
    assert "its data has been written to" in again(FINISHED)[2]
    _, output, errors = again(STOPPED[PRETRAINED])
    assert json.loads(output)["folder"] != PRETRAINED
    assert f"--config {PRETRAINED} --out {PRETRAINED} goes on with it" in errors


def test_best_is_scored_again_where_the_validation_text_has_changed():
    write_jsonl("documents.jsonl", make_documents(30, seed=1))
    recorded = events(PRETRAINED, "val_loss")
    result = train(PRETRAINED, out=PRETRAINED, eval_every=100)
    assert curve(PRETRAINED, "earlier_val_loss") == [event["val_loss"] for event in recorded]
    rescored, last = events(PRETRAINED, "val_loss")
    assert rescored["step"] == 4
    assert rescored["val_loss"] != rescored["earlier_val_loss"]
    assert result.summary["best_val_loss"] == min(rescored["val_loss"], last["val_loss"])


def test_a_lora_checkpoint_opens_on_its_base():
    merged = load(f"{ADAPTED}/checkpoints/step-5").stored.weights()
    base = load("finished").stored.weights()
    changed = {name.split(".")[-2] for name in base if not torch.equal(base[name], merged[name])}
    assert changed == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_a_study_is_reported_and_its_winner_opens(command):
    ranking = json.loads(Path("study/results.json").read_text())["ranking"]
    code, output, _ = command("report", "study", "--json")
    assert code == 0
    assert [row["mean"] for row in json.loads(output)["ranking"]] == [row["mean"] for row in ranking]
    assert load("study").complete("The", max_new_tokens=1)


def test_the_first_format_opens_and_resumes(capsys):
    folder = Path(shutil.copytree(Path(__file__).with_name("format-1"), "first"))
    write_jsonl("documents.jsonl", make_documents(20))
    assert load(folder).generate("The")
    assert train(folder, out=folder).summary["tokens"] == 256
    assert "Resuming from step 5" in capsys.readouterr().err


def test_a_file_that_was_moved_into_place_is_other_data(again):
    os.utime(write_jsonl("older.jsonl", make_documents(30, seed=1)), (1e9, 1e9))
    Path("older.jsonl").replace("documents.jsonl")
    assert "its data has been written to" in again(FINISHED)[2]


def test_an_edited_model_never_gets_the_old_result(again, monkeypatch):
    monkeypatch.setattr("llama_small.model.llama.rotate", lambda x, rope: x)
    assert "another experiment" in again(FINISHED)[2]
