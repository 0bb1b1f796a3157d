"""A run is never lost, never mixed with another, and never changed by being interrupted."""

import errno
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import filelock
import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from llama_small.config.saved import settings_from_config
from llama_small.errors import DivergedError, UserError
from llama_small.model_io import writing as model_folder
from llama_small.model_io.stored_model import read_record
from llama_small.run import recorder as run_module
from llama_small.run.start import train
from llama_small.training.signals import StoppedError
from llama_small.training.step import Trainer
from tests.support import (
    TRAIN,
    curve,
    during_step,
    events,
    final_bytes,
    flags,
    load_model,
    run,
    wait_for_step,
)


def stop_after(step, values, number=signal.SIGTERM):
    """The signal comes between two micro-batches."""
    with (
        during_step(step, lambda trainer: signal.raise_signal(number)),
        pytest.raises(StoppedError, match=f"after step {step}") as stop,
    ):
        run(values)
    assert stop.value.exit_code == 128 + number


def checkpoints(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def snapshot(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }


@pytest.fixture
def values(small):
    return small | {"out": "broken", "micro_batch_size": 4, "log_every": 1, "eval_every": 4}


@pytest.mark.parametrize(
    "changes",
    [
        {"recipe": "llama"},
        {"dropout": 0.1, "precision": "bf16", "dim": 8, "layers": 1, "heads": 1},
        {"tie_embeddings": True},
    ],
)
def test_a_run_stopped_twice_across_epochs_ends_with_the_bytes_of_an_unbroken_one(
    values, changes, monkeypatch
):
    values |= changes | {"max_documents": 5, "max_steps": None, "epochs": 4}
    unbroken = run(values, out="unbroken")
    assert unbroken.summary["steps"] > 12
    stop_after(3, values, signal.SIGINT)
    assert checkpoints("broken") == [3]
    stop_after(9, values)
    run(values)
    assert final_bytes("broken") == final_bytes("unbroken")
    for name in ("loss", "val_loss"):
        assert curve("broken", name) == curve("unbroken", name)


def test_a_stop_during_the_last_validation_is_validated_on_resume(values, monkeypatch):
    with monkeypatch.context() as patch:
        original = Trainer.validate
        patch.setattr(
            Trainer, "validate", lambda *args: signal.raise_signal(signal.SIGTERM) or original(*args)
        )
        with pytest.raises(StoppedError):
            run(values, eval_every=100)
    assert run(values).summary["final_val_loss"] == run(values, out="unbroken").summary["final_val_loss"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_killed_process_resumes_to_the_same_bytes(values, compiled):
    values |= {
        "max_steps": 60,
        "save_every": 7,
        "eval_every": 10,
        "compile": compiled,
        "precision": "auto",
        "dropout": 0.1,
    }
    run(values, out="unbroken")
    with subprocess.Popen([*TRAIN, *flags(values)]) as process:
        wait_for_step("broken", 20, process)
        process.kill()
    assert not Path("broken/summary.json").exists()
    load_model(Path("broken/best"))
    run(values)
    assert final_bytes("broken") == final_bytes("unbroken")
    assert curve("broken") == curve("unbroken")
    board = EventAccumulator("broken/tensorboard").Reload()
    assert [point.value for point in board.Scalars("validation/loss")][-1] == pytest.approx(
        curve("broken", "val_loss")[-1]
    )
    assert board.Tags()["tensors"] == ["sample/text_summary"]
    if compiled:
        run(values, out="eager", compile=False)
        assert curve("eager") == pytest.approx(curve("unbroken"), abs=0.05)


@pytest.mark.parametrize("failing_write", range(9))
def test_a_full_disk_at_any_write_loses_nothing(values, failing_write, monkeypatch):
    values |= {"save_every": 6, "keep": 1}
    original, written = model_folder.save_file, []

    def save_file(tensors, path, metadata):
        if len(written) == failing_write:
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.append(path)
        original(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(model_folder, "save_file", save_file)
        if failing_write == 8:  # All writes have succeeded by then.
            run(values)
        else:
            with pytest.raises(OSError, match="No space"):
                run(values)
    for path in Path("broken").rglob("*.safetensors"):
        assert load_file(path)
    assert len(checkpoints("broken")) == (failing_write > 2)
    assert final_bytes(run(values).folder) == final_bytes(run(values, out="unbroken").folder)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(values, name, monkeypatch, capsys):
    stop_after(7, values | {"save_every": 5})
    damaged = Path("broken/checkpoints/step-7", name)
    damaged.write_bytes(damaged.read_bytes()[:-3] + b"\1\2\3")
    assert final_bytes(run(values).folder) == final_bytes(run(values, out="unbroken").folder)
    assert "Resuming from step 5" in capsys.readouterr().err
    assert list(Path("broken/checkpoints").glob("damaged-*/step-7"))


def test_the_best_model_and_the_latest_checkpoint_survive_rotation_and_a_resume(values, monkeypatch):
    values |= {"keep": 1, "save_every": 2, "eval_every": 2}
    with during_step(6, lambda trainer: trainer.weights["norm.weight"].neg_()):
        stop_after(9, values)
    summary = run(values).summary
    assert checkpoints("broken") == [12]
    assert summary["best_step"] == 6
    assert summary["best_val_loss"] == min(curve("broken", "val_loss")) < summary["final_val_loss"]
    assert read_record(Path("broken/best") / "model.safetensors") == {
        "step": 6,
        "val_loss": summary["best_val_loss"],
    }


def test_a_closed_terminal_does_not_end_a_run(values, monkeypatch):
    def write(*arguments, **options):
        raise BrokenPipeError

    monkeypatch.setattr("tqdm.tqdm.write", write)
    assert run(values).summary["steps"] == 12


def test_checkpoints_come_by_the_clock_too(values, monkeypatch):
    with during_step(9, lambda trainer: monkeypatch.setattr(run_module, "SECONDS_BETWEEN_CHECKPOINTS", 0)):
        assert checkpoints(run(values, keep=99).folder) == [10, 11, 12]


def test_a_diverged_run_says_so_and_saves_nothing_after(values, monkeypatch):
    with (
        during_step(5, lambda trainer: trainer.gradients()["norm.weight"].fill_(float("nan"))),
        pytest.raises(DivergedError, match="step 6 is not finite"),
    ):
        run(values, save_every=1)
    assert checkpoints("broken") == [4, 5]
    assert not Path("broken/final").exists()


@pytest.mark.parametrize("recipe", ["llama", "fast"])
def test_an_absurd_rate_is_reported_as_divergence(values, recipe):
    with pytest.raises(DivergedError):
        run(values, recipe=recipe, lr=100)


def test_a_finished_run_is_reported_whatever_its_paths_and_execution_flags(small, capsys):
    first = run(small)
    before = snapshot(first.folder)
    again = run(
        small, data=shutil.copy(small["data"], "copy.jsonl"), micro_batch_size=2, log_every=3, chunk_size=9
    )
    assert again == first
    assert snapshot(first.folder) == before
    assert "already finished" in capsys.readouterr().err
    assert run(small, seed=1).folder != first.folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, "--lr"),
        ({"dim": 64}, "--dim"),
        ({"max_steps": 13}, r"steps \(12 there, 13"),
        ({"max_documents": 50}, "tokens"),
    ],
)
def test_another_experiment_in_the_same_folder_is_refused(values, change, named):
    before = snapshot(run(values).folder)
    with pytest.raises(UserError, match=f"another experiment.*{named}"):
        run(values, **change)
    assert snapshot("broken") == before


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_folder_of_other_files_is_left_alone(values, name):
    Path("broken").mkdir()
    Path("broken", name).write_text("{}")
    with pytest.raises(UserError, match="not a run's"):
        run(values)
    assert os.listdir("broken") == [name]


def test_two_processes_cannot_share_a_folder(values):
    Path("broken").mkdir()
    with filelock.FileLock("broken/run.lock"), pytest.raises(UserError, match="another process"):
        run(values)


def test_a_config_repeats_a_run_from_another_folder_and_flags_change_it(values, monkeypatch):
    config = run(values, data=shutil.copy(values["data"], "relative.jsonl")).folder.resolve() / "config.json"
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert final_bytes(train(settings_from_config(config, {})).folder) == final_bytes(config.parent)
    longer = train(settings_from_config(config, {"max_tokens": 20 * 8 * 16}))
    assert events(longer.folder, "loss")[-1]["step"] == 20


def test_derived_values_follow_a_flag_after_a_repeat_too(values):
    first = run(values, scheduler="cosine", hidden_dim=None).folder
    repeat = train(settings_from_config(first, {"out": "repeat"})).folder
    changes = {"scheduler": "wsd", "dim": 64}
    assert settings_from_config(repeat, changes) == settings_from_config(first, changes)
    assert settings_from_config(repeat, changes).optimization.decay_fraction is None


def test_a_file_system_that_cannot_sync_still_gets_its_run(values, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("os.fsync", refuse)
    assert (run(values).folder / "final").is_dir()


def test_a_newer_format_is_refused_and_left_alone(values, monkeypatch):
    stop_after(3, values)
    state = Path("broken/checkpoints/step-3/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="newer llama_small"):
        run(values)
    assert state.exists()


def test_any_error_saves_the_last_whole_step(values):
    with during_step(7, lambda trainer: {}["a bug"]), pytest.raises(KeyError):
        run(values)
    assert checkpoints("broken") == [7]
    assert final_bytes(run(values).folder) == final_bytes(run(values, out="unbroken").folder)


def test_an_error_inside_the_update_saves_no_half_of_a_step(values):
    def break_last_optimizer(trainer):
        trainer.optimizers[-1].step = None

    with during_step(7, break_last_optimizer), pytest.raises(TypeError):
        run(values, save_every=5)
    assert checkpoints("broken") == [5]


def test_a_run_whose_best_model_was_removed_ends_with_its_last(values):
    run(values)
    shutil.rmtree("broken/best")
    Path("broken/summary.json").unlink()
    summary = run(values).summary
    assert (summary["best_step"], summary["best_val_loss"]) == (12, summary["final_val_loss"])


def test_reporting_a_finished_run_writes_nothing(values):
    run(values)
    Path("broken/run.lock").unlink()
    assert run(values).summary["steps"] == 12
    assert not Path("broken/run.lock").exists()
