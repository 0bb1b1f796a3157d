"""Real processes, killed at seeded moments or starved of disk. `--kills 200` is the whole campaign."""

import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import pytest

from llama_small.api import load
from tests.support import ROOT, curve, flags, make_documents, run, write_jsonl

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups and resource limits")

# What is on disk when each phase begins, and when it is over.
PHASES = {
    "tokenizing": ("cache/*", "out/config.json"),
    "training": ("out/config.json", "out/summary.json"),
    "saving": ("out/checkpoints", "out/final"),
    "grid": ("out/study.json", "out/report.html"),
    "measuring": ("cache/*", "out/config.json"),
    "extending": ("out/config.json", "out/summary.json"),
    "variant": ("out/config.json", "out/summary.json"),
    "resolving": ("out/study.json", "out/report.html"),
}
GRIDS = ("grid", "resolving")


def pytest_generate_tests(metafunc):
    if "phase" in metafunc.fixturenames:
        kills = [(list(PHASES)[seed % len(PHASES)], seed) for seed in range(metafunc.config.option.kills)]
        metafunc.parametrize(("phase", "seed"), kills)


@pytest.fixture(scope="module")
def arguments_for(small, tmp_path_factory):
    corpus = tmp_path_factory.mktemp("shards")
    for shard in range(12):
        write_jsonl(corpus / f"part-{shard}.jsonl", make_documents(100, seed=shard))
    values = small | {"data": corpus, "cache_dir": "cache", "out": "out", "chunk_size": 30, "val_bytes": 2000}
    values |= {"max_steps": 30, "log_every": 1, "eval_every": 5, "save_every": 4, "keep": 1, "dropout": 0.1}
    grid = ["ablate", *flags(values), "--scheduler", "cosine", "linear", "--seeds", "2"]
    elsewhere = tmp_path_factory.mktemp("first")

    @functools.cache
    def arguments(phase):
        if phase == "extending":
            first = run(values, cache_dir=elsewhere / "cache", out=elsewhere / "run").folder
            return ["train", *flags(values, extend=first, max_steps=60)]
        return {
            "grid": grid,
            "resolving": [*grid, "--resolve", "1e-6", "--max-seeds", "4"],
            "measuring": [
                "train",
                *flags(values, max_steps=None, time="20s", eval_every=None, save_every=None),
            ],
            "variant": ["train", *flags(values, variant=f"{ROOT}/experiments/ideas.py:qk_norm")],
        }.get(phase, ["train", *flags(values)])

    return arguments


@pytest.fixture(scope="module")
def unbroken(arguments_for, tmp_path_factory):
    """A command's results, and the seconds that each of its phases takes."""
    known = {}

    def of(phase):
        if phase not in known:
            folder, times = tmp_path_factory.mktemp("unbroken"), {}
            alike = [other for other in PHASES if arguments_for(other) == arguments_for(phase)]
            marks = {mark for other in alike for mark in PHASES[other]}
            with started(arguments_for(phase), folder) as process:
                while process.poll() is None:
                    times |= {mark: time.monotonic() for mark in marks - set(times) if any(folder.glob(mark))}
                    time.sleep(0.002)
            assert process.returncode == 0
            for other in alike:
                begins, ends = PHASES[other]
                known[other] = results(folder), abs(times.get(ends, time.monotonic()) - times[begins])
        return known[phase]

    return of


@contextmanager
def started(arguments, folder=".", **options):
    command = [sys.executable, "-m", "llama_small", *arguments]
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(pattern, process):
    while process.poll() is None and not any(Path().glob(pattern)):
        time.sleep(0.0002)


def results(folder):
    out = Path(folder, "out")
    weights = [*out.glob("**/final/model.safetensors"), *out.glob("**/best/model.safetensors")]
    found = {file.relative_to(out): file.read_bytes() for file in weights}
    for one in (file.parent for file in out.glob("**/metrics.jsonl")):
        found[one.relative_to(out)] = curve(one), curve(one, "val_loss")
    if (out / "study.json").exists():
        found["verdict"] = json.loads((out / "results.json").read_text())["verdict"]
    assert weights
    return found


def check_recovery(command, arguments, expected):
    for best in [*Path().glob("out/best"), *Path().glob("out/cells/*/best")]:
        variant = arguments[arguments.index("--variant") + 1] if "--variant" in arguments else "none"
        assert load(best, precision="fp32", variant=variant).complete("The", max_new_tokens=1)
    code, _, errors = command(*arguments)
    assert code == 0, errors
    if "--time" in arguments:  # Each measurement gives another length, so the run is held to its own plan.
        assert command("train", "--config", "out", "--out", "again/out")[0] == 0
        expected = results("again")
    assert results(".") == expected
    assert not list(Path().glob("out/**/*.partial"))


def killed_in(phase, arguments, delay, draw):
    """Whether the kill came before the phase was over."""
    with started(arguments) as process:
        wait_for(PHASES[phase][0], process)
        time.sleep(delay)
        if phase == "saving":
            wait_for(draw.choice(["out/checkpoints/.*", "out/best/.*", "out/.final*"]), process)
            time.sleep(draw.uniform(0, 0.002))
        if any(Path().glob(PHASES[phase][1])):
            return False
        if phase in GRIDS and draw.random() < 0.5:  # Its workers outlive it, until they have saved.
            process.kill()
            process.wait()
            for lock in Path().glob("out/cells/*/run.lock"):
                with filelock.FileLock(lock, timeout=60):
                    pass
    return process.returncode == -signal.SIGKILL


def test_after_a_kill_the_same_command_ends_as_an_unbroken_one(phase, seed, arguments_for, unbroken, command):
    (expected, seconds), draw = unbroken(phase), random.Random(seed)
    for attempt in range(10):
        if killed_in(phase, arguments_for(phase), draw.uniform(0, seconds) / 2**attempt, draw):
            break
        for folder in ("out", "cache"):
            shutil.rmtree(folder, ignore_errors=True)
    else:
        pytest.fail("no kill landed")
    check_recovery(command, arguments_for(phase), expected)


@pytest.mark.parametrize("largest_file", [3_000, 30_000, 100_000])
def test_a_write_that_the_disk_refuses_is_one_line_and_loses_nothing(
    largest_file, arguments_for, unbroken, command
):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    arguments = arguments_for("training")
    with started(arguments, preexec_fn=limit, stderr=subprocess.PIPE, text=True) as process:
        errors = process.communicate()[1]
    assert process.returncode == 1
    assert "File too large" in errors.splitlines()[-1]
    assert "Traceback" not in errors
    check_recovery(command, arguments, unbroken("training")[0])
