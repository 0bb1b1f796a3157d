import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from llama_small.tokenizer.loading import load_tokenizer
from tests.support import ROOT, environment, events, final_bytes, flags, run, wait_for_step

# One node's worth of Slurm. srun notes its process, as a job step does.
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >scontrol.log; fi',
    "srun": 'echo $$ >step.pid; echo "$2" >srun.log; shift 2; '
    'exec "${@/--nproc-per-node=auto/--local-addr=127.0.0.1}"',
    "scancel": 'kill -s "${1#--signal=}" "$(cat step.pid)"',
}


def test_the_slurm_script_saves_and_requeues_before_its_time_limit(small):
    for name, body in STAND_INS.items():
        Path(name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        Path(name).chmod(0o755)
    job_id = str(os.getpid())
    values = small | {"max_steps": 300, "log_every": 1, "out": "job"}
    job = environment(
        SLURM_JOB_ID=job_id, SLURM_JOB_NUM_NODES="1", SLURM_JOB_NODELIST="here", SLURM_CPUS_PER_TASK="16"
    )
    with subprocess.Popen([ROOT / "experiments/slurm.sh", *flags(values)], env=job) as script:
        wait_for_step("job", 3, script)
        script.send_signal(signal.SIGUSR1)
    assert Path("srun.log").read_text() == "--cpus-per-task=16\n"
    assert Path("scontrol.log").read_text() == f"requeue {job_id}\n"
    assert Path(f"job/checkpoints/step-{events('job', 'loss')[-1]['step']}").is_dir()
    assert final_bytes(run(values).folder) == final_bytes(run(values, out="unbroken").folder)


def test_the_tokenizer_script_trains_a_model(corpus_file):
    arguments = flags({"data": corpus_file, "vocab_size": 333, "cache_dir": "cache", "out": "mine.model"})
    subprocess.run([ROOT / "tokenizer/train.sh", *arguments], env=environment(), check=True)
    assert load_tokenizer(Path("mine.model")).vocab_size == 333


# An interpreter that notes its calls. It has no torch, and only the sources in $SOURCES have a CPU build.
NOTING_PYTHON = """#!/bin/bash
echo "$*" >>"$CALLS"
case "$*" in
"-m venv"*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && cp "$0" "$3/bin/pip" ;;
*--index-url*) [[ $SOURCES == *pytorch* ]] ;;
*+cpu) [[ $SOURCES == *own* ]] ;;
*"import sys, torch"*) false ;;
esac
"""


@pytest.mark.parametrize(
    ("has_gpu", "sources", "tries"),
    [(True, "own", 0), (False, "own", 1), (False, "pytorch", 2), (False, "", 2)],
)
def test_run_sh_installs_once_from_any_folder_and_prefers_a_cpu_build_without_a_gpu(has_gpu, sources, tries):
    Path("my checkout").mkdir()
    for name in ("run.sh", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, "my checkout")
    programs = {"python3": NOTING_PYTHON, "nvidia-smi": f"exit {int(not has_gpu)}", "uname": "echo Linux"}
    for name, text in programs.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    for name in ("bash", "cat", "cksum", "cp", "dirname", "grep", "mkdir"):
        Path(name).symlink_to(shutil.which(name))
    values = {"PATH": str(Path.cwd()), "CALLS": str(Path("calls").resolve()), "SOURCES": sources}
    for _ in range(2):
        subprocess.run(["my checkout/run.sh", "--seed", "1"], env=values, check=True)
    calls = Path("calls").read_text()
    assert (calls.count("+cpu"), calls.count("--editable")) == (tries, 1)
    assert calls.endswith("-m llama_small.train --seed 1\n" * 2)
