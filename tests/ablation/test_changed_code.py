"""Grids over own code, and what becomes of a study when code, data or the release changes."""

import json
import os
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest

from llama_small.ablation import grid, runner
from llama_small.ablation.axes import expand
from llama_small.ablation.sweep import ablate
from llama_small.api import load
from tests.support import ROOT, make_documents, run, write_jsonl

pytestmark = pytest.mark.xdist_group("changed code")
IDEAS = """
import torch

def louder(model):
    model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)

def falling(progress):
    return 1 - progress
"""
OLD_GRID = (
    "ablate --data documents.jsonl --vocab-size 300 --dim 8 --layers 1 --heads 2 --hidden-dim 16 "
    "--seq-len 16 --device cpu --precision fp32 --no-compile --cache-dir cache --keep 1 "
    "--max-steps 4 --scheduler cosine linear --seeds 2 --out study --json"
)


def to_train(**values):
    return [cell for cell in ablate(**values, dry_run=True).cells if not cell["is_done"]]


def test_a_variant_wins_is_tested_and_is_trained_again_only_after_an_edit(command, small):
    Path("ideas.py").write_text(IDEAS)
    test_data = write_jsonl(Path("unseen.jsonl").resolve(), make_documents(5, seed=8))
    variant = f"{Path.cwd()}/ideas.py:louder"
    values = small | {
        "variant": variant,
        "scheduler": ["constant", "ideas.py:falling"],
        "seeds": 1,
        "jobs": 1,
    }
    values["test_data"] = test_data
    outcome = ablate(**values)
    assert outcome.results["axes"] == {"scheduler": ["constant", "ideas.py:falling"]}
    expected = load(outcome, variant=variant, precision="fp32").evaluate(test_data).loss
    assert outcome.results["test_scores"]["loss"] == pytest.approx(expected)
    use, _, longer = outcome.text.splitlines()[-3:]
    assert command(*shlex.split(use)[1:], "--max-new-tokens", 1)[0] == 0
    assert command("train", *shlex.split(longer)[2:])[0] == 0
    for name in ("report.html", "results.csv", "results.json"):
        assert str(Path.cwd().parent) not in (outcome.folder / name).read_text()

    assert not to_train(**values)
    with mock.patch.dict("llama_small.config.source_hashes.SOURCE_HASHES", {"model/llama.py": "edited"}):
        assert len(to_train(**values)) == 2
    Path("ideas.py").write_text("raise SystemExit")
    assert command("report", outcome.folder)[0] == 0


def test_an_edit_changes_the_cells_that_use_its_file_and_each_idea_is_rehearsed_once(tuning):
    for name in ("a", "b"):
        Path(name).mkdir()
        Path(name, "ideas.py").write_text(IDEAS)
    axes = {"scheduler": ["linear", "a/ideas.py:falling", "b/ideas.py:falling"], "lr": [0.01, 0.02]}

    def identities():
        cells = grid.make_grid(*expand(tuning | axes, 1), 1, grid.Earlier()).cells
        return {(cell.points[0]["scheduler"], cell.experiment.identity) for cell in cells}

    Path("b/ideas.py").write_text(IDEAS + "# another")
    with mock.patch.object(grid, "rehearse", wraps=grid.rehearse) as rehearse:
        before = identities()
    assert (len(before), rehearse.call_count) == (6, 2)
    Path("a/ideas.py").write_text(IDEAS.replace("1 - progress", "1 - progress**2"))
    assert [name for name, _ in identities() - before] == ["a/ideas.py:falling"] * 2


def test_a_cell_whose_code_changed_after_planning_fails_by_name_and_stores_nothing(small):
    Path("ideas.py").write_text(IDEAS)
    train = runner.Runner.train

    def edit_then_train(self, cells):
        Path("ideas.py").write_text(IDEAS.replace("1 - progress", "1"))
        train(self, cells)

    with mock.patch.object(runner.Runner, "train", edit_then_train):
        (cell,) = ablate(**small, scheduler="ideas.py:falling", seeds=1).cells
    assert cell["status"] == "failed"
    assert cell["message"].startswith("the source of --scheduler changed after the grid was planned")
    assert not Path(cell["folder"], "config.json").exists()


def test_runs_of_other_source_are_neither_pooled_nor_dropped(command, small):
    run(small, max_steps=2, out="stock/run")
    shutil.copytree("stock", "twin")
    with mock.patch.dict("llama_small.config.source_hashes.SOURCE_HASHES", {"model/llama.py": "edited"}):
        run(small, max_steps=2, out="fork/run")

    def axes(*runs):
        results = json.loads(command("report", *runs, "--json")[1])
        assert len(results["cells"]) == len(runs)
        return results["axes"]

    assert axes("stock", "fork") == {"source": ["stock", "fork"]}
    assert axes("stock", "twin") == {}
    assert axes("base=stock", "mine=twin") == {"name": ["base", "mine"]}
    assert list(axes("base=stock", "mine=twin", "mine=fork")) == ["name", "source"]
    log = Path("twin/run/metrics.jsonl")
    log.write_text(log.read_text().replace('"val_loss": ', '"val_loss": 1'))
    assert axes("stock", "twin") == {"name": ["stock", "twin"]}


@pytest.fixture
def old_study():
    shutil.copytree(ROOT / "tests/stored/release-0.1.0", ".", dirs_exist_ok=True)
    for file in Path().rglob("*.json"):
        file.write_text(file.read_text().replace("/project", Path.cwd().as_posix()))
    os.utime("documents.jsonl", (1.6e9, 1.6e9))
    study = json.loads(Path("study/study.json").read_text())
    Path("study/study.json").write_text(json.dumps(study | {"validation": "as that release drew it"}))
    return set(study["cells"])


def test_a_complete_study_of_an_earlier_release_is_reported_as_it_is(command, old_study):
    before = json.loads(Path("study/results.json").read_text())["ranking"]
    code, output, errors = command(*OLD_GRID.split())
    assert (code, "Release 0.1.0 completed this study" in errors) == (0, True)
    assert [row["mean"] for row in json.loads(output)["ranking"]] == [row["mean"] for row in before]
    assert set(os.listdir("study/cells")) == old_study
    assert all(cell["is_done"] for cell in json.loads(command(*OLD_GRID.split(), "--dry-run")[1])["cells"])


@pytest.mark.parametrize("more", ["--seeds 3", "--lr 0.01", "--max-steps 5"])
def test_a_grid_that_needs_new_cells_takes_none_from_an_earlier_release(command, old_study, more):
    cells = json.loads(command(*OLD_GRID.split(), *more.split(), "--dry-run")[1])["cells"]
    assert len(cells) >= 4
    assert not any(cell["is_done"] for cell in cells)
