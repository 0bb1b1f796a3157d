"""Grids that choose values, add seeds, mix data, or rank by something other than the whole loss."""

import json
from html import unescape
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from llama_small.ablation import runner
from llama_small.ablation.axes import expand
from llama_small.ablation.grid import Earlier, make_grid
from llama_small.ablation.rounds import rounds
from llama_small.ablation.sweep import ablate
from llama_small.api import load
from llama_small.comparison.findings import analyse
from llama_small.comparison.measures import Question
from llama_small.config.grid_settings import GridSettings
from llama_small.config.settings import Settings
from llama_small.errors import UserError
from llama_small.training.experiment import Experiment
from llama_small.training.request import Request
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.timing import Pace
from tests.comparison.support import trial
from tests.support import flags, make_documents, write_jsonl, write_records

pytestmark = pytest.mark.xdist_group("questions")


def played(small, axes, loss_of, **question):
    """The findings of a grid whose cells get made-up losses."""
    grid = make_grid(*expand(small | axes, 3), 1, Earlier())
    settings = GridSettings(**question)

    def judge(cells):
        trials = [trial(c.points[0], c.seed, loss_of(c.points[0], c.seed), chooses=c.chooses) for c in cells]
        return analyse(trials, [], Question(best_of=list(settings.best_of), resolve=settings.resolve))

    *_, cells = rounds(grid, settings, judge)
    return judge(cells)


def noise(point, seed):
    return 0.003 * np.random.default_rng([seed, *str(point).encode()]).normal()


def test_each_setting_is_judged_at_its_own_best_value_on_seeds_that_didnt_choose_it(small):
    losses = {"cosine": {"0.001": 5.2, "0.01": 5.3}, "linear": {"0.001": 5.4, "0.01": 5.1}}

    def loss_of(point, seed):
        luck = -1 if (point["scheduler"], seed) == ("cosine", 0) else 0
        return losses[point["scheduler"]][point["lr"]] + luck + noise(point, seed)

    findings = played(small, {"scheduler": list(losses), "lr": [0.001, 0.01]}, loss_of, best_of="lr")
    assert [setting.label for setting in findings.ranked] == ["linear, lr 0.01", "cosine, lr 0.001"]
    assert [[trial.seed for trial in setting.trials] for setting in findings.ranked] == [[1, 2, 3]] * 2
    (effect,) = findings.effects
    assert (effect.better, effect.gain.is_real) == ("linear", True)
    assert effect.gain.estimate == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(("distance", "is_resolved"), [(0.01, True), (0.001, False)])
def test_seeds_go_only_where_the_question_is_open_and_stop_at_the_limit(small, distance, is_resolved):
    losses = {"0": 5.0, "1": 5.0, "2": 5.2, "3": 5.3}

    def loss_of(point, seed):
        return losses[point["warmup"]] + noise(point, seed)

    findings = played(small, {"warmup": list(losses)}, loss_of, resolve=distance, max_seeds=15)
    first, second, *lost = [len(setting.trials) for setting in findings.ranked]
    assert (lost, first == second > 3, first < 15) == ([3, 3], True, is_resolved)
    assert (not findings.unresolved(distance)) == is_resolved


def test_a_long_cell_has_the_regularization_that_it_would_have_alone(small):
    values = small | {"max_steps": None, "batch_size": None}
    short, long = make_grid(*expand(values | {"epochs": [1, 20]}, 1), 1, Earlier()).cells
    request = Request.of(Settings.of(**values, epochs=20))
    alone = Experiment(request, long.experiment.data).plan
    assert (long.experiment.plan.weight_decay, long.experiment.plan.dropout) == (
        alone.weight_decay,
        alone.dropout,
    )
    assert long.experiment.plan.weight_decay > short.experiment.plan.weight_decay


def test_a_time_gives_slower_settings_fewer_steps_and_is_measured_once(small):
    def pace(experiment, *_):
        return Pace(experiment.architecture.dim / 320, flops_per_token(experiment.plan, 0))

    values = small | {"max_steps": None, "time": "10m", "dim": [32, 64], "lr": [0.001, 0.01], "seeds": 1}
    with (
        mock.patch("llama_small.ablation.equal_time.measure_pace", side_effect=pace) as measure,
        mock.patch("llama_small.ablation.runner.Runner.train"),
    ):
        ablate(**values)
        steps = [cell["steps"] for cell in ablate(**values, dry_run=True).cells]
    assert measure.call_count == 2
    assert (steps[0], steps[2]) == (steps[1], steps[3])
    assert steps[::2] == pytest.approx([6000, 3000], rel=0.1)


@pytest.mark.parametrize(("dim", "batch_size", "jobs"), [(32, 8, 8), (1024, 1024, 2)])
def test_small_cells_share_a_gpu(small, monkeypatch, dim, batch_size, jobs):
    cells = make_grid(
        *expand(small | {"dim": dim, "layers": 12, "batch_size": batch_size}, 20), 1, Earlier()
    ).cells
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr("torch.get_num_threads", lambda: 16)
    monkeypatch.setattr(runner, "choose_device", lambda name: "cuda")
    monkeypatch.setattr(runner, "free_memory", lambda device: 80e9)
    monkeypatch.setattr(runner, "_how_many_fit", lambda *arguments: 30)
    machine = runner.share_machine(GridSettings(), cells, is_timed=False)
    gpus = [machine.environment(job)["CUDA_VISIBLE_DEVICES"] for job in range(machine.jobs)]
    assert gpus == ["4", "5"] * (jobs // 2)


@pytest.fixture(scope="module")
def mixed(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    loud = write_jsonl(folder / "loud.jsonl", [text.upper() for text in make_documents(40, seed=3)])
    pairs = [
        {"sentence_good": text[:40], "sentence_bad": text[:40].upper()} for text in make_documents(20, seed=4)
    ]
    return small | {
        "data": [small["data"], str(loud)],
        "weights": ["1:0", "0:1"],
        "max_steps": None,
        "epochs": 0.2,
        "seeds": 1,
        "jobs": 1,
        "task": "pairs",
        "task_data": write_records(folder / "pairs.jsonl", pairs),
        "out": str(folder / "study"),
    }


def test_mixtures_get_equal_tokens_one_validation_text_and_a_loss_for_each_source(command, mixed):
    code, output, errors = command("ablate", *flags(mixed, rank_by="loud.jsonl"), "--json")
    assert code == 0, errors
    results = json.loads(output)
    assert results["metric"] == "val_loss/loud.jsonl"
    assert [row["setting"] for row in results["ranking"]] == [{"weights": "0:1"}, {"weights": "1:0"}]
    loud, plain = results["cells"]
    assert loud["tokens"] == plain["tokens"]
    assert plain["best_val_loss/documents.jsonl"] < loud["best_val_loss/documents.jsonl"]
    other = json.loads(command("report", mixed["out"], "--rank-by", "documents.jsonl", "--json")[1])
    assert other["ranking"][0]["setting"] == {"weights": "1:0"}
    assert "choose from loss, documents.jsonl, loud.jsonl" in command("ablate", *flags(mixed, rank_by="x"))[2]


def test_a_study_from_python_ranks_by_its_task_and_shows_itself_in_a_notebook(mixed):
    study = ablate(**mixed | {"weights": [[1, 0], [0, 1]]})
    assert [row["weights"] for row in study.ranking] == ["1:0", "0:1"]
    assert study.ranking[0]["mean"] == load(study).evaluate(mixed["task_data"], task="pairs")["accuracy"]
    assert study.verdict.startswith("No verdict yet: weights 1:0 leads")
    with pytest.raises(UserError, match="is also trained on"):
        ablate(**mixed | {"data": [mixed["data"][0], mixed["task_data"]]})
    assert not any(isinstance(v, dict | list) for row in study.ranking + study.cells for v in row.values())
    page = Path(study, "report.html").read_text("utf-8")
    assert page in unescape(study._repr_html_())
    assert all(
        words in page for words in ("documents.jsonl, loud.jsonl", "training loss", "higher is better")
    )
    assert Path(mixed["out"]).parent.parent.name not in page


def test_best_of_and_resolve_train_their_rounds_and_the_same_command_trains_nothing(command, small):
    axes = {"scheduler": ["constant", "linear"], "lr": [1e9, 0.003], "max_steps": 4}
    arguments = flags(small | axes, best_of="lr", resolve=1e-5, seeds=1, max_seeds=2, jobs=1, json=True)
    results = json.loads(command("ablate", *arguments)[1])
    assert [(row["setting"]["lr"], row["seeds"]) for row in results["ranking"]] == [("0.003", 2)] * 2
    assert (len(results["cells"]), results["is_resolved"]) == (8, False)
    _, output, errors = command("ablate", *arguments)
    assert (json.loads(output), "To train: 0 cells" in errors) == (results, True)
    assert json.loads(command("report", "runs/study", "--json")[1]) == results

    with (
        mock.patch("llama_small.config.identity.__version__", "9.0"),
        mock.patch.dict("llama_small.config.source_hashes.SOURCE_HASHES", {"model/llama.py": "newer"}),
    ):
        for more, is_done in [([], True), (["--resolve", "0.5"], False)]:
            cells = json.loads(command("ablate", *arguments, *more, "--dry-run")[1])["cells"]
            assert {cell["is_done"] for cell in cells} == {is_done}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"best_of": "lr", "dim": [32, 64]}, "give --lr several values"),
        ({"best_of": "lr", "lr": [0.1, 0.2]}, "no axis to compare"),
        ({"best_of": "seed"}, "the name of an axis"),
        ({"weights": ["1:0", "1"]}, "one mixture, such as 3 1, or several"),
        ({"task": "pairs"}, "--task and --task-data go together"),
        ({"rank_by": "documents.jsonl"}, "and there is one"),
    ],
)
def test_a_question_that_the_grid_cant_answer_is_refused_before_training(command, small, changes, message):
    code, _, errors = command("ablate", *flags(small | changes))
    assert (code, message in errors, Path("runs").exists()) == (2, True, False)
