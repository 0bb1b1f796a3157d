"""Planning a run without training it, extending it, and keeping its weights along the way."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from llama_small.config.architecture import Architecture
from llama_small.config.saved import settings_from
from llama_small.config.settings import Settings
from llama_small.data.text import survey
from llama_small.errors import UserError
from llama_small.execution.hardware import prepare_hardware
from llama_small.file_names import snapshots_of, step_of
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.run.narration import describe_result
from llama_small.run.start import dry_run, train
from llama_small.training import time_budget
from llama_small.training.request import Request
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.step import Trainer
from llama_small.training.timing import Pace, measure_pace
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


@pytest.mark.parametrize(("steps", "factor"), [(13, 1 / 3), (24, 1 / 2), (48, 3 / 4)])
def test_an_extension_slows_the_blocks_and_not_the_tables(small, steps, factor):
    extended = train(extension(extend=run(small).folder, max_steps=steps)).folder
    plan = json.loads((extended / "config.json").read_text())["settings"]
    usual = make_trainer(small | {"max_steps": steps})[0].plan
    assert plan["scheduler"] == "linear"
    assert plan["lr"] == pytest.approx(factor * usual.lr, rel=0.05)
    assert plan["lr"] * plan["table_lr_ratio"] == pytest.approx(usual.lr * usual.table_lr_ratio, rel=0.1)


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
    monkeypatch.setattr("llama_small.training.timing.TIMED_SECONDS", 0)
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


def test_more_time_buys_a_larger_model_until_the_corpus_is_used_up(timed, capsys):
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
    monkeypatch.setattr(time_budget, "surveyed_tokens", lambda _: 1e12)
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


def test_an_extension_of_a_huge_corpus_keeps_its_held_out_text(small, monkeypatch):
    monkeypatch.setattr(survey, "HUGE_BYTES", 1000)
    monkeypatch.setattr(survey, "SURVEY_CHARS", 5000)
    corpus_tokens = round(Path(small["data"]).stat().st_size / survey.BYTES_PER_TOKEN)
    folders = [run(small, max_steps=None, max_tokens=corpus_tokens // 3, cache_dir="own").folder]
    for tokens in (2 * corpus_tokens // 3, corpus_tokens):
        folders.append(train(extension(extend=folders[-1], max_tokens=tokens)).folder)
    fingerprints = [json.loads((folder / "config.json").read_text())["fingerprints"] for folder in folders]
    assert fingerprints[0]["data"] != fingerprints[1]["data"]
    assert len({one["validation"] for one in fingerprints}) == 1


def test_adapters_are_not_extended_on_another_base(small, tuning):
    shutil.copytree(Path(tuning["model"], "best"), "base")
    first = run(tuning, model="base", lora=True, max_steps=2).folder
    other = run(small | {"kv_heads": 2, "hidden_dim": 64, "seq_len": 64}, max_steps=1).folder
    shutil.copy(other / "best/model.safetensors", "base")
    with pytest.raises(UserError, match="adapters suit no other weights"):
        train(extension(extend=first, max_steps=4))


def test_an_extensions_time_is_its_total(small):
    with pytest.raises(UserError, match="has already taken"):
        train(extension(extend=run(small).folder, time="0.001s"))


def test_the_advice_against_overfitting_is_a_shorter_run(small):
    experiment = make_trainer(small | {"max_steps": None, "epochs": 3, "dropout": 0.1})[0].experiment
    summary = run(small, max_steps=1).summary | {"best_step": 5, "best_val_loss": 1.0, "final_val_loss": 2.0}
    advice = describe_result(summary, experiment, Path("run"))
    assert advice.endswith(f"--config run --max-tokens {5 * 8 * 16}")


@pytest.mark.parametrize(("threshold", "compiles"), [(601, False), (600, True)])
def test_a_timed_run_compiles_as_it_was_measured(timed, monkeypatch, threshold, compiles):
    monkeypatch.setattr("llama_small.execution.compiling.SECONDS_TO_REPAY", threshold)
    monkeypatch.setattr("llama_small.execution.hardware.prepare_compiler", lambda *_: None)
    measure = mock.Mock(wraps=time_budget.measure_pace)
    monkeypatch.setattr(time_budget, "measure_pace", measure)
    monkeypatch.setattr("llama_small.run.start.measure_pace", measure)
    dry_run(settings_from(None, timed | {"time": "10m", "compile": None}))
    assert [call.args[1].compiles for call in measure.call_args_list] == [compiles, compiles]


@pytest.mark.parametrize("given", [{"heads": 6}, {"dim": 40}])
def test_a_time_finds_a_shape_for_flags_that_the_default_preset_would_refuse(timed, capsys, given):
    assert given.items() <= planned(timed | given | {"time": "1h"}, capsys)[0].items()


def test_a_time_keeps_the_preset_of_a_config():
    Path("flags.json").write_text(json.dumps({"preset": "small", "time": "1h"}))
    assert settings_from(Path("flags.json"), {}).model.dim == 512


def test_another_seed_of_a_timed_run_has_its_shape_and_length(timed, monkeypatch):
    first = run(timed, time="8m", layers=1)
    monkeypatch.setattr("llama_small.training.time_budget.measure_pace", None)
    assert train(settings_from(first.folder, {"seed": 1})).summary["tokens"] == first.summary["tokens"]


def test_a_time_goes_by_the_documents_that_are_used(timed, capsys):
    Path("large.jsonl").write_text(Path(timed["data"]).read_text() * 100)
    values = timed | {"data": "large.jsonl", "max_documents": 100, "time": "1h"}
    assert "--vocab-size 512" in planned(values, capsys)[1]


def test_one_micro_batch_stands_for_a_large_step(small, monkeypatch):
    clock = mock.Mock(now=0.0)
    accumulate = Trainer.accumulate_gradients

    def a_second_a_sequence(trainer, batch, *rest):
        clock.now += len(batch.inputs)
        return accumulate(trainer, batch, *rest)

    monkeypatch.setattr(Trainer, "accumulate_gradients", a_second_a_sequence)
    monkeypatch.setattr("llama_small.training.timing.time", mock.Mock(perf_counter=lambda: clock.now))
    trainer = make_trainer(small | {"batch_size": 100})[0]
    assert measure_pace(trainer.experiment, trainer.hardware, trainer.layout, 2).step_seconds == 100
    assert clock.now < 20
