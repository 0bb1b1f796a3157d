"""Planning a run without training it, extending it, and keeping its weights along the way."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from llama_small.config.architecture import Architecture
from llama_small.config.saved import settings_from
from llama_small.config.settings import Settings
from llama_small.errors import UserError
from llama_small.execution.hardware import prepare_hardware
from llama_small.file_names import snapshots_of, step_of
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.run.start import dry_run, train
from llama_small.training import time_budget
from llama_small.training.request import Request
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.timing import Pace
from tests.support import curve, final_bytes, flags, load_model, make_trainer, run, stop_after

FLAT = {"scheduler": "constant", "warmup": 0, "lr": 3e-3, "recipe": "llama", "log_every": 1}


def extension(**values):
    return settings_from(None, values)


@pytest.mark.parametrize(
    ("text", "count"), [("10M", 10**7), ("1.5B", 15 * 10**8), ("34.6k", 34_600), ("1.1M", 1_100_000)]
)
def test_counts_are_read_as_we_print_them(text, count):
    assert Settings.of(max_tokens=text).length.max_tokens == count


def test_a_dry_run_gives_the_runs_plan_and_writes_no_run(command, small, monkeypatch):
    monkeypatch.setattr("llama_small.training.timing.TIMED_SECONDS", 0)
    planned = json.loads(command("train", *flags(small), "--dry-run", "--json")[1])
    assert not Path("runs").exists()
    result = run(small)
    assert (planned["folder"], planned["tokens"]) == (str(result.folder), result.summary["tokens"])
    assert planned["seconds"] > 0 < planned["memory_bytes"]


def test_with_a_flat_schedule_an_extended_run_is_an_unbroken_one(small):
    first = run(small | FLAT, max_steps=7).folder
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    extended = train(extension(extend=first, max_steps=12))
    unbroken = run(small | FLAT)
    assert final_bytes(extended.folder) == final_bytes(unbroken.folder)
    assert extended.summary["tokens"] == unbroken.summary["tokens"]
    assert {path: path.read_bytes() for path in first.rglob("*") if path.is_file()} == before


def test_an_extension_warms_up_again_resumes_exactly_and_can_be_extended(small):
    first = run(small, scheduler="linear", warmup=2, lr=0.01, log_every=1).folder
    settings = extension(extend=first, max_steps=18)
    unbroken = train(settings).folder
    assert curve(unbroken, "lr") == pytest.approx([0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025])
    stop_after(15, settings.flat() | {"out": "broken"})
    assert final_bytes(run(settings.flat(), out="broken").folder) == final_bytes(unbroken)
    assert train(extension(extend=unbroken, max_steps=24)).summary["steps"] == 24


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "needs the new total length"),
        ({"max_steps": 12}, "already has 12"),
        ({"epochs": 1, "dim": 64}, "--dim"),
    ],
)
def test_an_extension_that_cannot_be_is_refused(small, changes, message):
    with pytest.raises(UserError, match=message):
        train(extension(extend=run(small).folder, **changes))


def test_an_extension_never_validates_on_text_that_the_run_may_have_trained_on(small):
    first = run(small, data=shutil.copy(small["data"], "mine.jsonl")).folder
    Path("mine.jsonl").write_text("".join(Path("mine.jsonl").read_text().splitlines(keepends=True)[:60]))
    with pytest.raises(UserError, match="may have trained on it"):
        train(extension(extend=first, max_steps=20))


@pytest.mark.parametrize(("snapshots", "steps"), [("log", [0, 1, 2, 4, 8, 12]), (5, [0, 5, 10, 12])])
def test_snapshots_hold_the_weights_of_their_steps(small, snapshots, steps):
    values = small | FLAT | {"snapshots": snapshots, "out": "run"}
    stop_after(4, values)
    folders = snapshots_of(run(values).folder)
    assert [step_of(folder) for folder in folders] == steps
    assert_close(load_model(folders[0])[0].state_dict(), make_trainer(values)[0].weights)
    shorter = run(small | FLAT, max_steps=steps[2]).folder
    assert_close(load_model(folders[2])[0].state_dict(), load_model(shorter / "final")[0].state_dict())


@pytest.fixture
def timed(small, monkeypatch):
    """Settings with --time, on a machine whose steps take a second."""
    monkeypatch.setattr(
        "llama_small.training.time_budget.measure_pace",
        lambda experiment, *_: Pace(1.0, flops_per_token(experiment.plan, 0)),
    )
    monkeypatch.setattr("llama_small.training.time_budget.block_flops_per_second", lambda *_: 1e7)
    return {name: small[name] for name in ("data", "cache_dir", "device", "compile")} | {
        "time": "100s",
        "seq_len": 16,
        "batch_size": 4,
        "eval_every": 1000,
    }


def test_a_time_becomes_ordinary_flags_and_the_same_command_resumes_without_measuring(timed, monkeypatch):
    timed |= {"time": "8m", "layers": 1}
    stop_after(3, timed)
    (folder,) = Path("runs").iterdir()
    saved = json.loads((folder / "config.json").read_text())["settings"]
    assert (saved["layers"], saved["seq_len"], saved["time"]) == (1, 16, None)
    monkeypatch.setattr("llama_small.training.time_budget.measure_pace", None)
    assert run(timed).folder == folder
    assert final_bytes(train(settings_from(folder, {"out": "repeat"})).folder) == final_bytes(folder)
    assert settings_from(None, {"extend": folder, "max_steps": 999}).model.dim == saved["dim"]


def planned(values, capsys):
    result = dry_run(settings_from(None, values))
    return result.summary["settings"], capsys.readouterr().err


def test_more_time_buys_a_larger_model_until_the_corpus_is_used_up(timed, capsys, monkeypatch):
    monkeypatch.setattr("llama_small.training.timing.TIMED_SECONDS", 0)
    short, _ = planned(timed | {"time": "10m"}, capsys)
    long, told = planned(timed | {"time": "100d"}, capsys)
    assert short["dim"] <= long["dim"] <= 128
    assert short["max_steps"] < 600 < long["max_steps"]
    assert "ends early" in told
    named, _ = planned(timed | {"time": "10m", "preset": "tiny"}, capsys)
    assert (named["dim"], named["hidden_dim"]) == (256, 512)


@pytest.mark.parametrize("hours", [1, 8, 100])
def test_hours_on_a_large_gpu_stay_near_the_published_tokens_per_parameter(small, monkeypatch, hours):
    monkeypatch.setattr(time_budget, "block_flops_per_second", lambda *_: 4e14)
    monkeypatch.setattr(time_budget, "expected_tokens", lambda _: 1e12)
    monkeypatch.setattr(time_budget, "choose_micro_batch", lambda *_: 1)
    settings = settings_from(None, {"data": small["data"], "time": f"{hours}h"})
    cpu = torch.device("cpu")
    hardware = prepare_hardware(settings.execution, cpu)
    shape, tokens = time_budget._choose(Request.of(settings), hardware, Layout(World(cpu)), hours * 3600)
    parameters = Architecture(**shape, kv_heads=shape["heads"]).parameters
    assert 10 <= tokens / parameters <= 100
    assert shape["vocab_size"] >= 16384


def test_a_time_that_holds_no_step_is_refused(timed):
    with pytest.raises(UserError, match="--time is too short"):
        run(timed, time="1s")


def test_only_the_bare_command_is_a_timed_demo():
    assert settings_from(None, {"seed": 1}).length.time == "3m"
    assert not any(
        settings_from(None, given).length.time for given in ({"data": "a"}, {"preset": "tiny"}, {"epochs": 1})
    )
