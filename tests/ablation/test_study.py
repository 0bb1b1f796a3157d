import csv
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.plugins.hparams import metadata

from llama_small.ablation.axes import expand
from llama_small.ablation.grid import Earlier, make_grid
from llama_small.ablation.study import Study
from llama_small.ablation.sweep import ablate
from llama_small.api import load
from llama_small.parallel.world import World
from tests.parallel import worker
from tests.support import ROOT, environment, final_bytes, flags, make_documents, run, write_jsonl

pytestmark = pytest.mark.xdist_group("studies")
ABLATE = [sys.executable, "-m", "llama_small", "ablate"]
GRID = {"scheduler": ["cosine", "linear"], "lr": [3e-3, 1e9], "eval_every": 6}


def cells(study):
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(study).glob("cells/*/summary.json")}


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("studies")
    test_data = write_jsonl(folder / "unseen.jsonl", make_documents(5, seed=8))
    outcome = ablate(**small | GRID, seeds=2, test_data=test_data, out=folder / "study")
    return folder / "study", outcome.results


def test_a_cell_is_the_run_that_its_command_gives_and_divergence_stops_no_other(command, finished):
    _, results = finished
    assert [cell["status"] for cell in results["cells"]] == ["finished"] * 4 + ["diverged"] * 4
    cell = results["cells"][3]
    launcher, name, *arguments = shlex.split(cell["command"])
    assert (launcher, name) == ("llama-small", "train")
    assert final_bytes(json.loads(command("train", *arguments, "--json")[1])["folder"]) == final_bytes(
        cell["folder"]
    )


def test_best_is_the_winning_settings_best_run_and_is_scored_on_the_test_data(finished):
    study, results = finished
    first = results["cells"][:2]
    assert results["ranking"][0]["mean"] == pytest.approx(sum(cell["best_val_loss"] for cell in first) / 2)
    winner = Path(min(first, key=lambda cell: cell["best_val_loss"])["folder"])
    assert (study / "best/model.safetensors").read_bytes() == (winner / "best/model.safetensors").read_bytes()
    expected = load(study, precision="fp32").evaluate(study.parent / "unseen.jsonl").loss
    assert results["test_scores"]["loss"] == pytest.approx(expected)


def test_the_report_ends_with_a_command_that_trains_the_winner_for_longer(command, finished):
    study, results = finished
    arguments = shlex.split(command("report", study, "--out", "again")[1].splitlines()[-1])[2:]
    longer = json.loads(command("train", *arguments, "--json")[1])
    settings = json.loads(Path(longer["folder"], "config.json").read_text())["settings"]
    assert longer["tokens"] == 3 * results["cells"][0]["tokens"]
    assert (settings["scheduler"], settings["lr"]) == (results["cells"][0]["scheduler"], 3e-3)


def test_tensorboard_gets_each_cells_settings(finished):
    starts = [
        metadata.parse_session_start_info_plugin_data(value.metadata.plugin_data.content).hparams
        for file in finished[0].glob("hparams/*/events*")
        for event in EventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag == metadata.SESSION_START_INFO_TAG
    ]
    found = {
        (one["scheduler"].string_value, one["lr"].number_value, one["seed"].number_value) for one in starts
    }
    assert found == {(s, lr, seed) for s in GRID["scheduler"] for lr in GRID["lr"] for seed in (0, 1)}


def test_added_values_and_seeds_train_only_the_new_cells(command, small, finished):
    before = cells(shutil.copytree(finished[0], "study"))
    grown = small | GRID | {"lr": 3e-3, "max_steps": [12, 30], "seed": [1]}
    Path("study/best/mine.gguf").write_text("mine")
    code, _, errors = command("ablate", *flags(grown, seeds=1, out="study"))
    assert (code, "leaves out 6 earlier cells" in errors) == (0, True)
    assert next(Path("study").glob("earlier-*/best/mine.gguf")).read_text() == "mine"
    assert before.items() < cells("study").items()
    assert len(cells("study")) == len(before) + 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_earlier_best_is_kept_if_its_card_was_edited(finished, is_edited):
    study = Study(shutil.copytree(finished[0], Path("study")))
    if is_edited:
        Path("study/best/README.md").write_text("mine")
    study.keep_best(None)
    assert [card.read_text() for card in Path("study").glob("earlier-*/best/README.md")] == [
        "mine"
    ] * is_edited


def test_a_report_never_replaces_another_studys(command, finished):
    shutil.copytree(finished[0], "other")
    for runs in (finished[0], finished[0] / "cells"):
        assert "has its own report" in command("report", runs, "--out", "other")[2]
    assert command("report", "other", "--out", "other")[0] == 0


def grid_of(values, seeds=2, earlier=None):
    return make_grid(*expand(values, seeds), 1, earlier or Earlier())


def test_length_changes_no_batch_or_learning_rate_and_a_later_axis_keeps_them(small):
    values = small | {"batch_size": None, "max_steps": None, "max_tokens": [1e5, 1e7]}
    grid = grid_of(values)
    earlier = Earlier([grid.reference], {cell.experiment.identity for cell in grid.cells})
    later = grid_of(values | {"max_tokens": [1e5, 1e9]}, 2, earlier)
    plans = [cell.experiment.plan for cell in grid.cells + later.cells]
    assert len({(plan.batch_size, plan.lr) for plan in plans}) == 1
    assert [plan.seed for plan in plans[:4]] == [0, 0, 1, 1]
    unrelated = values | {"max_tokens": [1e9]}
    assert grid_of(unrelated, 1, earlier).reference == grid_of(unrelated, 1).reference


def test_cells_of_one_shape_are_compiled_if_together_they_repay_it(small):
    values = small | {"compile": None, "max_steps": None, "max_tokens": 2e6, "layers": [1, 2]}
    assert [cell.experiment.settings.execution.compile for cell in grid_of(values, 3).settings] == [
        None,
        True,
    ]
    assert not any(cell.experiment.settings.execution.compile for cell in grid_of(values, 1).settings)
    assert not any(
        c.experiment.settings.execution.compile for c in grid_of(values | {"compile": False}, 3).settings
    )


def test_the_plan_names_twins_skips_and_mostly_warmup_and_trains_nothing(command, small):
    axes = {"max_steps": [10, 20], "warmup": ["0", "2", "10%", "12"]}
    code, output, _ = command("ablate", *flags(small | axes, dry_run=True, out="study"))
    assert (code, Path("study").exists()) == (0, False)
    assert "Skipped, 10 steps, warmup 12" in output
    assert "The same experiment as 20 steps, warmup 2, so run once: 20 steps, warmup 10%" in output
    assert "Mostly warmup (60% of its steps): 20 steps, warmup 12" in output
    assert "6 settings x 3 seeds = 18 cells. To train: 18 cells, 270 steps, 34.6k tokens, " in output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_documents": [30, 60]}, "--max-documents give different validation text"),
        ({"heads": [4, 5]}, "with 5 heads: --dim"),
        ({"warmup": ["50", "60"]}, "every cell would be skipped"),
        ({"seeds": 3000}, "limit"),
        ({"test_data": "same"}, "all of the training data"),
        ({"test_data": "broken.jsonl"}, "broken.jsonl, line 2"),
        ({"out": "."}, "not a study's"),
    ],
)
def test_a_bad_grid_is_refused_before_training(command, small, changes, message):
    shutil.copy(small["data"], "same")
    Path("broken.jsonl").write_text('{"text": "Fine."}\n{"text": ')
    code, _, errors = command("ablate", *flags(small | changes))
    assert (code, message in errors, Path("runs").exists()) == (2, True, False)


def test_commands_share_a_study_and_go_on_after_a_stop_and_a_killed_cell(small):
    values = small | {"max_steps": 150, "seeds": 3, "jobs": 1, "out": "study", "log_every": 1}

    def wait_for(count):
        while (
            len([path for path in Path().glob("study/cells/*/metrics.jsonl") if path.stat().st_size]) < count
        ):
            assert first.poll() is None
            time.sleep(0.01)

    with subprocess.Popen([*ABLATE, *flags(values)]) as first:
        wait_for(1)
        psutil.Process(first.pid).children()[0].kill()
        wait_for(2)
        first.send_signal(signal.SIGTERM)
    assert (first.returncode, cells("study")) == (143, {})
    assert "ended with code -9" in next(Path().glob("study/logs/*seed0*.failed")).read_text()

    both = [subprocess.Popen([*ABLATE, *flags(values)], stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert sum(process.communicate()[1].count("the only setting, seed") for process in both) == 3
    assert json.loads(Path("study/results.json").read_text())["ranking"][0]["seeds"] == 3
    assert "Resuming from step" in next(Path().glob("study/logs/*seed1*.log")).read_text()
    assert final_bytes(next(Path().glob("study/cells/seed1*"))) == final_bytes(
        run(small, max_steps=150, seed=1).folder
    )


def test_a_fine_tuning_cell_can_span_processes(command, tuning):
    code, output, _ = command(
        "ablate", "finetune", *flags(tuning, lora=True, seeds=1, nproc_per_node=2), "--json"
    )
    (cell,) = json.loads(output)["cells"]
    assert (code, cell["command"].split()[:5]) == (
        0,
        ["torchrun", "--nproc-per-node", "2", "-m", "llama_small.finetune"],
    )
    assert cell["best_val_loss"] == pytest.approx(run(tuning, lora=True).summary["best_val_loss"], abs=1e-3)


def test_lora_can_be_an_axis_beside_its_rank(command, tuning):
    output = command(
        "ablate", "finetune", *flags(tuning, dry_run=True), "--lora", "true", "false", "--lora-rank", 2, 4
    )[1]
    assert "3 settings x 3 seeds" in output


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_any_runs_are_reported_in_bits_per_byte_and_their_text_stays_text(command, small):
    names = ["=1+1<script>$a_$", "plain", "stopped"]
    for name, vocab_size in zip(names[:2], (400, 350), strict=True):
        run(small, vocab_size=vocab_size, out=name)
    worker.train(World(torch.device("cpu")), small | {"scheduler": "linear", "out": "stopped"}, stop_after=3)
    for name in names[:2]:
        summary = Path(name, "summary.json")
        summary.write_text(json.dumps(json.loads(summary.read_text()) | {"sample": "</pre><img src=x>"}))

    results = json.loads(command("report", *names, "--out", "out", "--json")[1])
    assert (results["metric"], list(results["axes"])) == ("val_bits_per_byte", ["vocab_size", "scheduler"])
    assert [cell["status"] for cell in results["cells"]] == ["finished", "finished", "unfinished"]
    page = Page("out/report.html")
    assert {"svg", "table"} <= page.tags
    assert not {"script", "img", "link"} & page.tags
    assert all(link.startswith("#") for link in page.links)
    assert all(text in page.text for text in ("</pre><img src=x>", names[0]))
    assert f"'{names[0]}" in [
        row["folder"] for row in csv.DictReader(Path("out/results.csv").read_text().splitlines())
    ]

    Path("results.csv").write_text("mine")
    assert command("report", *names, "--out", ".")[0] == 2
    assert Path("results.csv").read_text() == "mine"


def test_the_scripts_pass_flags_on(small):
    def plan(script, *arguments):
        command = [
            ROOT / "experiments" / script,
            *flags(small, max_steps=None, dry_run=True),
            *arguments,
            "--json",
        ]
        return json.loads(subprocess.run(command, capture_output=True, check=True, env=environment()).stdout)

    assert len(plan("ablate.sh", "--seeds", "1")["cells"]) == 8
    classic = plan("schedule_study.sh", "--seeds", "1")
    assert len(classic["cells"]) + len(classic["skipped"]) == 16


def test_a_report_names_the_data_as_an_axis_and_names_what_changed_with_an_axis(command, small):
    files = [str(write_jsonl(f"{n}.jsonl", make_documents(n, seed=n))) for n in (8, 12, 3)]
    values = small | {"val_data": files[2], "max_steps": None, "epochs": 0.5}
    run(values, data=files[0], out="a")
    run(values, data=files[1], out="b")
    run(values, data=files[0], out="c", recipe="llama", epochs=1)
    assert list(json.loads(command("report", "a", "b", "--json")[1])["axes"]) == ["data"]
    assert re.search("differ in .*--epochs", command("report", "a", "c")[1])
